"""What every distribution has."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import Batched, astype, dtype_of, each_member, guarded
from prmljax.core.registry import is_builtin
from prmljax.data.constraints import Constraint
from prmljax.data.inputs import (
    Numbers,
    Shape,
    as_floats,
    as_shape,
    batch_of,
    check_key,
    common_shape,
    is_traced,
    require,
    snapped,
)
from prmljax.data.rounding import warn_if_rounded
from prmljax.data.rows import Schema
from prmljax.data.table import Table
from prmljax.data.verification import verify_rows
from prmljax.data.weighted import checked_frequencies, frequencies
from prmljax.numerics.elementary import mask_invalid, nan_unless, trailing
from prmljax.numerics.linalg.matrices import sum_last
from prmljax.numerics.modes import broadcasting, jit
from prmljax.numerics.random.rejection import counts_draws
from prmljax.numerics.reductions.members import elementwise
from prmljax.numerics.reductions.padding import Placement, keeps_shape, padded_size

T = TypeVar("T")
D = TypeVar("D", bound="Density")
_MOST_PADDED = 2**25  # draws; past it, padding can take longer than compiling


class Density(Batched):
    """A `Distribution` without its fit."""

    support: eqx.AbstractVar[Any]
    _rank: ClassVar[int] = 0
    """The number of axes of one value, for a family whose support depends on its parameters."""
    _value_names: ClassVar = "value[0]", "value[1]"
    """Of a plot's two axes."""
    _from_scipy: ClassVar[dict[str, Callable[..., Any]]] = {}
    """By SciPy's name: a function of the shapes, `loc` and `scale` that the family has room for,
    or for a family of arrays, of the frozen distribution."""

    def __init_subclass__(cls) -> None:
        """The summaries that a family defines are `guarded`."""
        for name in {"mean", "variance", "std", "mode", "covariance", "entropy"} & vars(cls).keys():
            member = vars(cls)[name]
            if isinstance(member, property) and member.fget:
                setattr(cls, name, property(guarded(member.fget)))
            elif name == "entropy" and callable(member):
                setattr(cls, name, guarded(member))

    @property
    def batch_shape(self) -> Shape:
        for name, constraint in self._constraints().items():
            if (value := getattr(self, name)) is not None:
                shape = np.shape(value)
                return shape[: len(shape) - constraint.ndim]
        raise NotImplementedError(f"{type(self).__name__} must define batch_shape")

    @property
    def event_shape(self) -> Any:
        """The shape of one value. Its axes are as long as the vectors among the parameters."""
        ranks, size = value_ranks(type(self)), ()
        if any(ranks):
            arrays = [getattr(self, k) for k, rule in self._constraints().items() if rule.ndim]
            if not (sizes := [x.shape[-1:] for x in arrays if x is not None]):
                raise NotImplementedError(f"{type(self).__name__} must define event_shape")
            size = sizes[0]
        return tuple(size * rank for rank in ranks) if len(ranks) > 1 else size * ranks[0]

    @property
    def _value_dtype(self) -> np.dtype:
        return dtype_of(self)

    @property
    def _circular(self) -> bool:
        """Whether the values are angles."""
        return False

    @property
    def _reparameterized(self) -> bool:
        """Whether the draws have a derivative in every parameter."""
        return not parts_of(self, self.support)[0].integer

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no closed form for {what}")

    @property
    def mean(self) -> Any:
        """E[x]: NaN where it does not exist, and inf where it diverges."""
        raise self._lacks("its mean")

    @property
    def variance(self) -> Any:
        """var[x], for each coordinate of the value."""
        raise self._lacks("its variance")

    @property
    def std(self) -> Any:
        """The square root of the variance."""
        return jax.tree.map(partial(elementwise, jnp.sqrt), self.variance)

    @property
    def mode(self) -> Any:
        """The most probable value."""
        raise self._lacks("its mode")

    def entropy(self) -> Array:
        """−E[ln p(x)], in nats."""
        raise self._lacks("its entropy")

    def _log_prob(self, x: Any) -> Array:
        """The log density at values that are in the support."""
        raise self._lacks("its density")

    def _log_prob_table(self, x: Any) -> Array | None:
        """(K, N), for K members and N rows, if the family has a quicker way than broadcasting."""
        return None

    def _scalar_marginals(self) -> tuple[Any, str]:
        """A distribution of scalars, with any coordinates on a last batch axis; and their name."""
        if self.event_shape:
            name = type(self).__name__
            raise ValueError(f"a {name} of shape {self.event_shape} has no marginals to draw")
        return self, "value"

    def _to_scipy(self, stats: Any) -> Any:
        """The frozen distribution of `scipy.stats`. The leaves of `self` are NumPy's float64."""
        raise TypeError(f"SciPy has no distribution that equals this {type(self).__name__}")

    def _sample(self, key: Array) -> Any:
        """One draw for each member."""
        raise NotImplementedError(f"{type(self).__name__} has no sampler")

    def _draw(self, key: Array, shape: Shape) -> Any:
        """Draws of (*shape, *batch). A family with large parameters avoids this repetition."""
        return self.broadcast_to(shape + self.batch_shape)._sample(key)

    def _kl(self, other: Self) -> Array:
        raise self._lacks("the KL divergence")

    def _check_comparable(self, other: Self) -> None:
        """Raise if the KL divergence from `other` is not defined, or has no closed form."""
        if self.event_shape != other.event_shape:
            raise ValueError(f"event shapes differ: {self.event_shape} and {other.event_shape}")

    def _require_same(self, other: "Density", name: str) -> None:
        """For a KL divergence that has a closed form only if a fixed parameter agrees."""
        ours, theirs = getattr(self, name), getattr(other, name)
        if not is_traced(ours, theirs):
            rule = "the same in both distributions"
            require(
                name,
                rule,
                np.isclose(np.asarray(ours), np.asarray(theirs), 0, 0, equal_nan=True),
                theirs,
                " in the second",
            )

    def _is_separable(self) -> bool:
        return bool(self._constraints()) and super()._is_separable()

    def log_prob(self, x: Numbers) -> Array:
        """ln p(x): −inf off the support, and NaN at NaN."""
        d, x = read_value(self, x)
        return at_value(d, partial(on_support, type(self)._log_prob), x, light=True)

    def prob(self, x: Numbers) -> Array:
        """The density, or the probability of a discrete value."""
        return elementwise(jnp.exp, self.log_prob(x))

    def sample(self, key: Array, shape: int | Shape = ()) -> Any:
        """Independent draws, (*shape, *batch, *event). Continuous ones are reparameterised."""
        check_key(key)
        shape, batch = as_shape(shape), self.batch_shape
        draws, members = math.prod(shape), math.prod(batch)
        total = draws * members
        exact = not 1 < total <= _MOST_PADDED or keeps_shape((type(self), shape, batch), total)
        place = Placement.of(self, key) if not exact and counts_draws(key) else None
        if place is None or not self._pads_draws():
            return _sample(self._padded(0), key, shape)
        # A draw's random bits depend on its place in row-major order alone, so padding that
        # follows all the draws changes none of them.
        event = math.prod(parts_of(self, self.event_shape)[-1])
        width = max(x.size for x in jax.tree.leaves(self)) // members
        if members > 1 and self._is_separable() and (draws == 1 or width <= event):
            size = padded_size(total, max(width, event))
            each = place.padded(self.broadcast_to(shape + batch), shape + batch, size)
            return place.trimmed(_sample(each, key, ()), shape + batch)
        size = padded_size(draws, members * event)
        return place.trimmed(_sample(self._padded(0), key, (size,)), shape)

    def _pads_draws(self) -> bool:
        """Whether the sampler keeps its draws on the leading axes, as all of this library's do."""
        return is_builtin(type(self))


@jax.custom_jvp
def _with_nan_tangents(d: Density, ok: Array) -> Density:
    """`d`, with NaN derivatives where not `ok`. Unlike `_masked`, it costs the value nothing."""
    return d


@_with_nan_tangents.defjvp
@broadcasting
def _with_nan_tangents_jvp(primals: tuple, tangents: tuple) -> tuple[Density, Density]:
    return primals[0]._masked(primals[1]), tangents[0]._masked(primals[1])


def masked_log_density(log_density: Callable[[Any, Any], Array], d: Density, x: Any) -> Array:
    """`log_density(d, x)`, but −inf off the support, and NaN at NaN or with bad parameters."""
    ok = d._valid()
    d = _with_nan_tangents(d, ok)
    inside, size, parts = jnp.ones_like(ok), jnp.zeros((), dtype_of(d)), []
    support: Constraint
    for support, part in zip(parts_of(d, d.support), parts_of(d, x), strict=True):
        has = support.contains(part)
        parts.append(jnp.where(trailing(has, support.ndim), part, support._inner_point(part)))
        inside &= has
        size += functools.reduce(lambda x, _: sum_last(x), range(support.ndim), abs(part))
    value, ok = (
        jnp.where(inside, log_density(d, value_of(d, parts)), -jnp.inf),
        ok & ~jnp.isnan(size),
    )
    # Adding `size` takes the NaN to the derivative in x, which the masks would otherwise zero.
    return nan_unless(ok, jnp.where(ok, value, size + value))


on_support = jit(masked_log_density, static_argnums=0)


@jit(static_argnames="shape")
def _sample(d: Density, key: Array, shape: Shape) -> Any:
    ok = d._valid()
    return mask_invalid(jnp.broadcast_to(ok, shape + ok.shape), d._masked(ok)._draw(key, shape))


@jit
def _kl(p: Density, q: Density) -> Array:
    good_p, good_q = p._valid(), q._valid()
    return nan_unless(good_p & good_q, p._masked(good_p)._kl(q._masked(good_q)))


def kl_divergence(p: Density, q: Density) -> Array:
    """KL(p ‖ q) = E_p[ln p(x) − ln q(x)] for two distributions of one family (PRML 1.6.1)."""
    if type(p) is not type(q) or not isinstance(p, Density):
        names = f"{type(p).__name__} and {type(q).__name__}"
        raise TypeError(f"kl_divergence needs two distributions of one family, but got {names}")
    common_shape(p=p.batch_shape, q=q.batch_shape)
    p._check_comparable(q)
    dtype = max(dtype_of(p), dtype_of(q))
    return each_member(astype(p, dtype), _kl, (astype(q, dtype), q.batch_shape), light=True)


def value_ranks(cls: Any) -> list[int]:
    """The number of axes of each part of a family's values."""
    supports = given if isinstance(given := getattr(cls, "support", None), tuple) else [given]
    return [getattr(rule, "ndim", cls._rank) for rule in supports]


def parts_of(d: Density, x: Any) -> tuple:
    """A value, a support or an event shape, as a tuple with one entry for each part."""
    return tuple(x) if isinstance(d.support, tuple) else (x,)


def value_of(d: Density, parts: Any) -> Any:
    return tuple(parts) if isinstance(d.support, tuple) else parts[0]


def named_parts(d: Density, x: Numbers, name: str) -> dict[str, Numbers]:
    """The parts of a value, under the names that an error gives them."""
    if not isinstance(d.support, tuple):
        return {name: x}
    count = len(d.support)
    if not (isinstance(x, tuple | list) and len(x) == count):
        raise ValueError(f"a value of {type(d).__name__} is a tuple of {count} arrays")
    return {f"{name}[{i}]": part for i, part in enumerate(x)}


def read_value(d: D, x: Numbers, name: str = "x") -> tuple[D, Any]:
    """The distribution and a value in one dtype, after a check of the value's shape."""
    events, names = parts_of(d, d.event_shape), named_parts(d, x, name)
    parts = as_floats(names, dtype_of(d))
    if any(events):
        parts = list(map(snapped, names.values(), parts, parts_of(d, d.support)))
    shape = batch_of(dict(zip(names, parts, strict=True)), events)
    common_shape(**{name: shape}, distribution=d.batch_shape)
    return astype(d, parts[0].dtype), value_of(d, parts)


def at_value(d: Density, kernel: Callable[..., T], x: Any, light: bool = False) -> T:
    """`kernel(d, x)`, as `each_member`, for a value from `read_value`."""
    pairs = zip(parts_of(d, x), parts_of(d, d.event_shape), strict=True)
    parts = [(part, part.shape[: part.ndim - len(event)]) for part, event in pairs]
    return each_member(d, lambda d, *x: kernel(d, value_of(d, x)), *parts, light=light)


def has_spread(d: Density) -> bool:
    """Whether a fit of this family depends on how far the rows lie from each other."""
    return not parts_of(d, d.support)[0].integer and len(jax.tree.leaves(d)) > 1


def read_rows(
    d: D, x: Numbers, weights: Numbers, missing: str, least: int = 1, quiet: bool = False
) -> tuple[D, Table, Any]:
    """The distribution, a table of rows (N, *batch, *event), and its `frequencies`.

    The rows of positive weight are in the support.
    """
    given = named_parts(d, x, "x")
    rules = parts_of(d, d.support)
    if not is_traced(rules):  # bounds that are arrays
        rules = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, Array) else x, rules)
    table = Table.read(
        Schema(tuple(zip(given, rules, strict=True))),
        tuple(given.values()),
        events=parts_of(d, d.event_shape),
        dtypes=(dtype_of(d),),
        weights=weights,
        missing=missing,
    )
    if len(table.lead) != 1 + len(d.batch_shape) or len(table) < least:
        wanted = (f"N ≥ {least}", *d.batch_shape, *parts_of(d, d.event_shape)[0])
        raise ValueError(f"x must have shape {wanted}, but has shape {table.columns[0].shape}")
    common_shape(x=table.lead, distribution=d.batch_shape)
    if not least:
        verify_rows(table)
    weights = checked_frequencies(table) if least else frequencies(table)
    if has_spread(d) and not quiet:
        warn_if_rounded(table)
    return astype(d, table.dtype), table, weights
