"""Maximum likelihood from a table of rows: what `fit` does for every family (PRML 2.4.1)."""

import abc
import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import spoil
from prmljax.core.constraints import Constraint
from prmljax.core.distribution import Distribution
from prmljax.core.inputs import Numbers, as_array, float_dtype, is_traced, warn
from prmljax.core.rounding import warn_if_rounded
from prmljax.core.rows import Rows, Schema
from prmljax.core.table import Table
from prmljax.core.verification import verify, verify_ids
from prmljax.numerics.elementary import epsilon, nan_unless
from prmljax.numerics.padding import Placement, padded_size

T = TypeVar("T")
Frozen = frozenset[str]
"""The stored fields that an estimator leaves as they are."""
_SPREADS = ("scale_tril", "scale")


class Estimate(NamedTuple):
    value: Any
    weight: Array
    """The rows' total weight: NaN after a bad row, or if a sum has overflowed."""
    converged: Any = True
    attained: Any = True
    """False where the likelihood is greatest in a limit, which `value` then stands next to."""


def if_finite(count: Array, *sums: Array) -> Array:
    finite = [jnp.isfinite(x).all(tuple(range(count.ndim, x.ndim))) for x in sums]
    return nan_unless(jnp.stack(finite).all(0), count)


def least_scale(floor: Array, loc: Array) -> Array:
    """The floor on a scale, raised where it would be under the rounding of the location."""
    return jnp.maximum(floor, jax.lax.stop_gradient(epsilon(loc) * abs(loc)))


@cache
def schema_of(support: Constraint | tuple[Constraint, ...]) -> Schema:
    """One object for each support, since a schema is part of the key of compiled code."""
    if isinstance(support, tuple):
        return Schema(tuple((f"x[{i}]", part) for i, part in enumerate(support)))
    return Schema((("x", support),))


class Estimable(Distribution):
    """A family with an estimator. The instance that it runs on holds the fixed parameters."""

    _rank: ClassVar[int] = 0
    """The number of axes of one value, or of its first part."""
    _limit: ClassVar[str] = ""
    """Why the likelihood may be greatest in a limit, and what that is."""

    @abc.abstractmethod
    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        """The best member for each of the batch. Its frozen fields may hold anything."""

    @property
    def _schema(self) -> Schema:
        return schema_of(self.support)

    def _known(self, rows: Rows) -> tuple[Array, ...]:
        """The schema's columns that these rows leave to the parameters."""
        return ()

    def _narrow(self) -> Array | None:
        """For a location family, where the spread is NaN or near the rounding of the location."""
        fields = self._fields()
        if set(fields) - {"df"} not in ({"loc", "scale"}, {"loc", "scale_tril"}):
            return None
        scale = fields["scale"] if "scale" in fields else abs(fields["scale_tril"]).max(-1)
        return ~(scale > 64 * epsilon(scale) * abs(fields["loc"]))

    def _refit(self, rows: Rows, frozen: Frozen, floor: Array, warm: Array) -> tuple[Self, Array]:
        """EM's M step, and where it has collapsed onto a point.

        A location family keeps its scale above `floor`. `warm` says that `self` is a good start.
        """
        new = self._estimate(rows, frozen).value
        if self._parts(self.support)[0].integer:
            return new, jnp.zeros(self.batch_shape, bool)
        std, mean = self._parts(new.std)[-1], self._parts(new.mean)[-1]
        point = (std < 64 * epsilon(std) * abs(mean)).reshape(*self.batch_shape, -1).any(-1)
        return spoil(~point, new), point

    def _holding(self, frozen: Frozen, new: Self) -> Self:
        return new._replace(**{name: getattr(self, name) for name in frozen})

    @classmethod
    def _field_of(cls, keyword: str) -> str:
        """The stored field that a constructor's keyword sets."""
        keywords, fields = list(inspect.signature(cls.__init__).parameters)[1:], cls._constraints()
        if keyword not in keywords:
            known = ", ".join(keywords)
            raise TypeError(f"{cls.__name__} has no parameter {keyword!r} to fix; it has {known}")
        return next(name for name in (keyword, f"_{keyword}", *_SPREADS) if name in fields)

    @classmethod
    def _size(cls, x: Any, fixed: dict[str, Numbers]) -> int:
        """The length of the vectors among the parameters. It may take its own out of `fixed`."""
        return x.shape[-1] if cls._rank else 1

    @classmethod
    def _template(cls, x: Numbers, fixed: dict[str, Numbers]) -> tuple[Self, Frozen]:
        """Some member that has the fixed parameters, and the event shape and dtype of `x`."""
        paired = isinstance(cls.support, tuple)
        if paired and not (isinstance(x, tuple | list) and len(x) == 2):
            raise ValueError(f"x must be a pair of arrays, as a value of {cls.__name__} is")
        first, fixed = x[0] if paired else x, {k: v for k, v in fixed.items() if v is not None}
        array = as_array("x", first)
        if array.ndim <= cls._rank or not len(array):
            wanted = ", ".join(["rows ≥ 1", "*batch", *"D" * cls._rank])
            raise ValueError(f"x must have shape ({wanted}), but has shape {array.shape}")
        size = cls._size(array, fixed)
        frozen = frozenset(map(cls._field_of, fixed))
        dtype = float_dtype([(first, array), *((v, as_array(k, v)) for k, v in fixed.items())])
        taken = frozen | {"_probs"} | ({"_logits"} if "_probs" in frozen else set())
        stand_ins = {
            name.lstrip("_"): np.eye(size, dtype=dtype)
            if rule.ndim == 2
            else np.full((size,) * rule.ndim, size, dtype)
            for name, rule in cls._constraints().items()
            if name not in taken
        }
        return cls(**stand_ins, **fixed)._astype(dtype), frozen

    @classmethod
    def fit(
        cls,
        x: Numbers,
        *,
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
        **fixed: Numbers,
    ) -> Self:
        """The distribution of greatest likelihood, differentiable in the data and the weights.

        A member whose likelihood has no maximum, as with constant data, is NaN, with a warning.

        Args:
            x: `(N, *batch, *event)`, or with `groups` a long table `(N, *event)`.
            weights: Non-negative frequencies. A row of weight 0 has no effect, whatever it holds.
            groups: Each row's integer id, in any order. The batch is then `(num_groups,)`.
            num_groups: The number of ids.
            missing: `"omit"` skips rows that hold a NaN or the id −1. `"raise"` refuses them.
            **fixed: Parameters to hold, by the constructor's keywords.
        """
        template, frozen = cls._template(x, fixed)
        options = {"groups": groups, "num_groups": num_groups, "missing": missing}
        table = template._read(template._parts(x), weights=weights, **options)
        return template._fit(table, frozen)

    def _read(self, columns: tuple, **options: Any) -> Table:
        events, batch = self._parts(self.event_shape), self.batch_shape
        return Table.read(
            self._schema, columns, events=events, batch=batch, dtypes=(self._dtype,), **options
        )

    def _fit(self, table: Table, frozen: Frozen) -> Self:
        template = self._astype(table.dtype).broadcast_to(table.batch_shape)
        found, valid, narrow = on_rows(partial(_fitted, frozen=frozen), table, template)
        count = found.weight
        verify(table, (jnp if is_traced(count) else np).isfinite(count).all())
        if narrow is not None or self._has_spread:
            warn_if_rounded(table, narrow)
        if not is_traced(valid):
            self._report(*(np.asarray(x) for x in (valid, *found[1:])))
        return found.value

    def _report(self, valid: Any, count: Any, converged: Any, attained: Any) -> None:
        if count.size and not count.any():
            raise ValueError("there is nothing to fit: every row has weight 0, or is missing")
        unbounded = "the likelihood has no finite maximum"
        for flags, cause in (
            (count == 0, "there are no rows of positive weight, so the result is NaN"),
            (
                ~valid & (count > 0),
                f"{unbounded}, as the data are constant, collinear or too few rows, "
                "so the result is NaN",
            ),
            (valid & ~attained, f"{unbounded}, as {self._limit}"),
            (valid & attained & ~converged, "the estimate has not converged"),
        ):
            if flags.any():
                first = ", ".join(map(str, np.argwhere(flags)[0]))
                where = f" for {flags.sum()} of {flags.size} members, first [{first}]"
                warn(f"{type(self).__name__}.fit{where * bool(flags.ndim)}: {cause}")


def on_rows(kernel: Callable[..., T], table: Table, *members: Any) -> T:
    """`kernel(rows, *members)`. The leaves of those, and of the result, have the table's batch.

    A concrete table goes in as one padded block, which an iterative estimator can read again.
    """
    batch = table.batch_shape
    place = Placement.of(table.arrays, members) if 0 not in batch else None
    if place is None:
        return kernel(table.rows(), *members)
    verify_ids(table, place)
    sizes = [x.size // math.prod(batch) for x in jax.tree.leaves(members)]
    padded = table.padded_batch(max(sizes, default=1))
    length = padded_size(len(table), table.width, cheap=2**16)
    rows = table.block(place, 0, len(table), length, padded)
    if not batch:
        return kernel(rows, *members)
    return place.trimmed(kernel(rows, *place.padded(members, batch, padded[0])), batch)


@jax.jit(static_argnames="frozen")
def _fitted(rows: Rows, template: Estimable, frozen: Frozen) -> tuple[Estimate, Array, Any]:
    found = template._estimate(rows, frozen)
    count = nan_unless(rows.ids_in_range(), found.weight)
    value = template._holding(frozen, found.value)
    valid = value._valid() & (count > 0)
    flags = (jnp.broadcast_to(flag, count.shape) for flag in found[2:])
    results = Estimate(spoil(valid, value), count, *flags), valid, value._narrow()
    return rows.without_padded_groups(results)
