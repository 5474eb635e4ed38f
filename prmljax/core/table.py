"""The one reader of rows: a user's columns, what is wrong with them, and `Rows` made of them.

Nothing is cast as it is read. A concrete table is cast as it is cut into blocks, or padded, so
the whole of it is copied once at most.
"""

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.constraints import Each
from prmljax.core.inputs import (
    OMIT_HINT,
    Numbers,
    Shape,
    as_array,
    cast,
    float_dtype,
    is_traced,
    omits,
    require,
    warn,
)
from prmljax.core.rows import Rows, Schema
from prmljax.numerics.padding import Placement, padded_size
from prmljax.numerics.summation import MAX_GROUPS, MAX_ROWS

ENCODE_HINT = "; encode them first, as in `groups, keys = pandas.factorize(column)`"
_CHECKED = 2**18  # numbers that the host looks at in one go
_SAMPLED = 4096  # rows that are looked at for a loss of spread


def _read_ids(groups: Numbers, omit: bool) -> Any:
    try:
        ids = as_array("groups", groups)
    except ValueError as error:
        raise ValueError(str(error).replace("real numbers", "integer ids") + ENCODE_HINT) from None
    if ids.dtype.kind not in "biu":
        # An integer column with gaps. pandas and Polars declare a `dtype`, and PyArrow a `type`.
        declared = getattr(groups, "dtype", getattr(groups, "type", None))
        if ids.size and not str(declared).lower().startswith(("int", "uint")):
            # pandas turns plain integers into float64 once they have a gap.
            widened = isinstance(ids, np.ndarray) and ids.dtype == np.float64
            if not (widened and omit):
                hint = OMIT_HINT if widened and np.isnan(ids).any() else ENCODE_HINT
                raise ValueError(f"groups must hold integer ids, but holds {ids.dtype}{hint}")
            whole = np.isnan(ids) | ((ids == np.floor(ids)) & (abs(ids) < 2**53))
            require("groups", "integer ids", whole, ids, ENCODE_HINT)
        ids = np.where(np.isnan(ids), -1, ids).astype(np.int64)
    return ids


def _narrow(ids: Any, count: int) -> Any:
    """As int32. An id that does not fit stays out of range."""
    if ids.dtype != np.int32 and ids.dtype.itemsize >= 4:
        ids = ids.clip(-2 if ids.dtype.kind == "i" else 0, count)
    return ids.astype(np.int32, copy=False)


def _read_num_groups(num_groups: Any, batch: Shape) -> int:
    if num_groups is None:
        if not batch:
            raise ValueError("groups needs num_groups, the number of ids, such as `len(keys)`")
        return batch[-1]
    if isinstance(num_groups, Array | np.ndarray) and not is_traced(num_groups):
        num_groups = num_groups.tolist()
    if not isinstance(num_groups, numbers.Integral) or not 0 <= int(num_groups) <= MAX_GROUPS:
        raise ValueError(f"num_groups must be a static integer up to 2**30, but is {num_groups}")
    return int(num_groups)


def _aligned(name: str, column: Any, lead: Shape, event: Shape, first: str) -> Any:
    """A column beside the first, with axes of length 1 for the batch axes that it lacks."""
    if event and column.shape != lead + event:
        raise ValueError(f"{name} must have shape {lead + event}, but has {column.shape}")
    if event or column.ndim == 0:
        return column
    if len(column) != lead[0]:
        raise ValueError(f"{name} has {len(column)} rows, but {first} has {lead[0]} rows")
    shape = column.shape + (1,) * (len(lead) - 1) * (column.ndim == 1)
    if len(shape) != len(lead) or any(a not in (1, b) for a, b in zip(shape, lead, strict=True)):
        raise ValueError(f"{name} must have shape (), {lead[:1]} or {lead}, but has {column.shape}")
    return column if shape == column.shape else column.reshape(shape)


@dataclass(frozen=True)
class Table:
    """Columns as they were given, with the row on axis 0. A scalar holds for every row."""

    schema: Schema
    columns: tuple
    weights: Any
    ids: Any
    num_groups: int | None
    omit: bool
    dtype: np.dtype
    """The float type that they are cast to."""
    hint: str = OMIT_HINT
    """What to say of a gap."""

    @classmethod
    def read(
        cls,
        schema: Schema,
        columns: tuple[Numbers, ...],
        *,
        events: tuple[Shape, ...] = ((),),
        batch: Shape = (),
        dtypes: tuple[np.dtype, ...] = (),
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
    ) -> "Table":
        """`events` are the shapes of one row of the first columns. The others hold scalars.

        `batch` and `dtypes` are those of the object that the rows are for.
        """
        omit, event = omits(missing), events[0]
        names = [name for name, _ in schema.columns] + ["weights"] * (weights is not None)
        raw = [*columns, weights][: len(names)]
        given = list(map(as_array, names, raw))
        dtype = float_dtype(zip(raw, given, strict=True), *dtypes)
        if given[0].shape == (0,):
            given[0] = given[0].reshape(0, *event)
        shape = given[0].shape
        lead = shape[: len(shape) - len(event)]
        if not lead or lead + event != shape:
            wanted = ", ".join(["rows", "*batch", *map(str, event)])
            hint = "; for a single observation use `observe`" * (shape == event)
            raise ValueError(f"x must have shape ({wanted}), but has shape {shape}{hint}")
        if lead[0] > MAX_ROWS:
            raise ValueError(f"x has {lead[0]} rows; one call takes at most {MAX_ROWS}")
        for i, name in enumerate(names[1:], 1):
            own = events[i] if i < len(events) else ()
            given[i] = _aligned(name, given[i], lead, own, names[0])

        ids = None
        if groups is not None:
            ids, num_groups = _read_ids(groups, omit), _read_num_groups(num_groups, batch)
            if len(lead) > 1:
                raise ValueError(f"with groups, x must have shape {lead[:1] + event}, not {shape}")
            if ids.shape != lead:
                raise ValueError(f"groups has shape {ids.shape}, but x has {lead[0]} rows")
        elif num_groups is not None:
            raise ValueError("num_groups was given without groups")
        shared = given.pop() if weights is not None else None
        return cls(schema, tuple(given), shared, ids, num_groups, omit, dtype)

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def arrays(self) -> tuple:
        return self.columns, self.weights, self.ids

    @property
    def lead(self) -> Shape:
        """(rows, *batch), without groups."""
        x, (_, rule) = self.columns[0], self.schema.columns[0]
        return x.shape[: x.ndim - rule.ndim]

    @property
    def batch_shape(self) -> Shape:
        """The shape of a sum over the rows."""
        return self.lead[1:] if self.num_groups is None else (self.num_groups,)

    @property
    def width(self) -> int:
        """The numbers in a row of the widest column."""
        return max(1, *(math.prod(x.shape[1:]) for x in self.columns))

    def map(self, f: Any) -> "Table":
        """With `f` applied to each array that has rows."""
        columns, weights, ids = jax.tree.map(lambda x: f(x) if x.ndim else x, self.arrays)
        return replace(self, columns=columns, weights=weights, ids=ids)

    def slices(self) -> Iterator["Table"]:
        """Short runs of the rows, on the host."""
        step, host = max(_CHECKED // self.width, 1), self.map(np.asarray)
        for start in range(0, len(self), step):
            yield host.map(lambda x, start=start: x[start : start + step])

    def spans_hosts(self) -> bool:
        """Whether some of the rows are concrete, but out of this process's reach."""
        leaves = jax.tree.leaves(self.arrays)
        arrays = [x for x in leaves if isinstance(x, Array) and not is_traced(x)]
        return not all(x.is_fully_addressable or x.is_fully_replicated for x in arrays)

    def rows(self) -> Rows:
        """All the rows in their own shape, as a traced or sharded call needs them."""
        columns, weights = jax.tree.map(lambda x: cast(x, self.dtype), self.arrays[:2])
        ids = None if self.ids is None else _narrow(self.ids, self.num_groups or 0)
        return Rows(columns, weights, ids, self.schema, self.omit, self.num_groups)

    def padded_batch(self, width: int = 1) -> Shape:
        """The batch of a block: one axis at most, for members of `width` numbers each."""
        members = math.prod(self.batch_shape)
        size = padded_size(members, width * (len(self) if self.ids is None else 1))
        return (size if size * width <= MAX_GROUPS else members,) if self.batch_shape else ()

    def block(self, place: Placement, start: int, stop: int, length: int, batch: Shape) -> Rows:
        """Rows `start` to `stop` in arrays of this length, with the `padded_batch`.

        An id that is out of range must be that of a row that is skipped.
        """
        lead = self.lead

        def column(x: Any, dtype: Any = self.dtype) -> Any:
            x, shape = place.view(x), (length,)
            if not x.ndim:
                return cast(x, dtype)
            if len(lead) > 1:
                own, event = x.shape[1 : len(lead)], x.shape[len(lead) :]
                if math.prod(own) > 1 or own == lead[1:]:
                    x, shape = x.__array_namespace__().broadcast_to(x, lead + event), shape + batch
                x = x.reshape(lead[0], -1, *event)
            return place.cut(x, start, stop, shape, dtype, fill="any")

        columns, weights = jax.tree.map(column, self.arrays[:2])
        ids, groups = (None, None) if self.ids is None else (column(self.ids, np.int32), batch[0])
        real_groups = None if self.num_groups is None else np.int32(self.num_groups)
        extent = np.int32(stop - start), real_groups
        return Rows(columns, weights, ids, self.schema, self.omit, groups, *extent)

    def _on_host(self) -> tuple[tuple, Any, Any]:
        """The concrete columns and weights cast by NumPy, and the rows that are skipped."""

        def host(x: Any) -> Any:
            return cast(x if is_traced(x) else np.asarray(x), self.dtype)

        columns, weights = jax.tree.map(host, self.arrays[:2])
        skip = self.schema.skipped(columns, weights, self.omit)
        if self.omit and self.ids is not None:
            ids = self.ids if is_traced(self.ids) else np.asarray(self.ids)
            skip = skip if ids.dtype.kind != "i" else skip | (ids == -1)
        return columns, weights, skip

    def _tests(self, columns: tuple, weights: Any) -> list[tuple[int, object, Any]]:
        with np.errstate(all="ignore"):
            if is_traced(columns, weights, self.schema):
                return self.schema.tests(columns, weights)
            with jax.ensure_compile_time_eval():
                return self.schema.tests(columns, weights)

    def _raise_for_ids(self, skip: Any) -> None:
        if self.ids is not None and not is_traced(self.ids, skip):
            ids = np.asarray(self.ids)
            ok = skip | ((ids >= 0) & (ids < self.num_groups))
            rule = f"ids from 0 to {(self.num_groups or 0) - 1} (or -1 with missing='omit')"
            require("groups", rule, ok | (ids == -1), ids, ENCODE_HINT)
            require("groups", rule, ok, ids)

    def _raise_for_rows(self, single: bool = False) -> None:
        """Raise for the first bad row that is concrete, if there is one."""
        columns, weights, skip = self._on_host()
        self._raise_for_ids(skip)
        names = [name for name, _ in self.schema.columns] + ["weights"]
        for column, rule, ok in self._tests(columns, weights):
            name, values = names[column], (*self.columns, self.weights)[column]
            if is_traced(ok, skip, values):
                continue
            ok, values = np.asarray(ok) | skip, np.asarray(values)
            if isinstance(rule, Each) and not ok.all():  # name the entry
                entries, rule = np.asarray(rule.base.contains(columns[column])), rule.base
                ok = (entries.T | ok.T).T
            if single:
                name, ok, values = name.removesuffix("s"), ok[0], values[0]
            axes = tuple(range(ok.ndim, values.ndim))
            huge = np.isfinite(values) & np.isinf(cast(values, self.dtype))
            for cause, hint in (
                (np.isnan(values), self.hint),
                (huge, f", which {self.dtype} cannot hold"),
            ):
                require(name, rule, ok | ~cause.any(axes), values, hint)
            require(name, rule, ok, values)

    def verify_ids(self, place: Placement | None = None) -> None:
        """Raise for the first id that is out of range. They must be concrete."""
        if self.ids is not None and len(self):
            ids = place.view(self.ids) if place else np.asarray(self.ids)
            if int(ids.min()) < -self.omit or int(ids.max()) >= (self.num_groups or 0):
                self._raise_for_ids(self._on_host()[2])

    def verify_rows(self) -> None:
        """Raise for the first bad row that is concrete, in little memory if there is none."""
        if is_traced(self.arrays, self.schema):
            return self._raise_for_rows()
        self.verify_ids()
        for part in self.slices():
            columns, weights, skip = part._on_host()
            if not all((np.asarray(ok) | skip).all() for *_, ok in part._tests(columns, weights)):
                self._raise_for_rows()

    def verify(self, finite: Array | bool, single: bool = False) -> None:
        """Raise for the first bad row that is concrete.

        `finite` says whether the statistics came out finite. If they did, the rows are good,
        and are not read again. A `single` row is reported as `observe` was given it.
        """
        if not is_traced(finite) and finite:
            return
        if self.spans_hosts():
            if is_traced(finite):
                return
            raise ValueError(
                "a row on one of the hosts is bad, or the statistics overflow; "
                "to find it, make the same call on each host's own rows"
            )
        self._raise_for_rows(single)
        if not is_traced(finite):
            raise ValueError(
                f"the statistics of x overflow {self.dtype}; "
                "rescale the data, or turn on jax_enable_x64"
            )

    def frequencies(self) -> Any:
        """The weights, which are 0 for a row that is skipped. None if all would be 1."""
        if self.weights is None and not self.omit:
            return None
        if is_traced(self.arrays):
            columns, weights = self.rows().columns, self.rows().weights
            skip = self.schema.skipped(columns, weights, self.omit)
            weights = jnp.where(skip, 0, jnp.ones((), self.dtype) if weights is None else weights)
            return weights if weights.ndim else jnp.full(len(self), weights)
        parts = []
        for part in self.slices():
            _, weights, skip = part._on_host()
            weights = np.where(skip, 0, np.ones((), self.dtype) if weights is None else weights)
            parts.append(weights if weights.ndim else np.full(len(part), weights))
        return np.concatenate(parts) if parts else np.ones(0, self.dtype)

    @property
    def is_rounded(self) -> bool:
        """Whether the cast can change the first column, and this process can tell."""
        exact = np.can_cast(self.columns[0].dtype, self.dtype) or self.columns[0].itemsize < 4
        return not (exact or is_traced(self.arrays) or self.spans_hosts())

    def warn_if_rounded(self, narrow: Any = None) -> None:
        """Warn if the cast loses the spread of the first column.

        `narrow` marks the members where it may. Without it, evenly spaced rows are looked at.
        """
        if not self.is_rounded or is_traced(narrow) or not len(self):
            return
        table, shape = self, (self.num_groups or 1, math.prod(self.columns[0].shape[1:]))
        if narrow is None:
            step, narrow = -(-len(self) // _SAMPLED), np.ones(shape, bool)
            table = self.map(lambda x: np.asarray(x)[::step])
        marked = np.asarray(narrow).reshape(shape)
        if not marked.any():
            return
        pieces = zip(*(part._marked_entries(marked) for part in table.slices()), strict=True)
        members, exact, rounded = map(np.concatenate, pieces)
        _, first, member = np.unique(members, True, True)
        size, shifted = np.bincount(member), exact - exact[first][member]
        scatter = np.bincount(member, shifted**2) - np.bincount(member, shifted) ** 2 / size
        lost = np.bincount(member, (exact - rounded) ** 2) > 1e-4 * scatter
        lost &= scatter > size * (1e-14 * exact[first]) ** 2
        # Among many small groups, a few have two or three close values by chance.
        if (lost & (size >= 5)).any() or lost.sum() > 0.01 * marked.size:
            warn(
                f"{self.schema.columns[0][0]} loses its spread when cast to {self.dtype}: values "
                f"near {exact[first][lost][0]:.9g} differ by little more than their rounding. "
                "Subtract an offset first, or turn on jax_enable_x64."
            )

    def _marked_entries(self, marked: np.ndarray) -> tuple[np.ndarray, ...]:
        """For the entries of the marked members that count: which, as given, and as cast."""
        (x, *_), _, skip = self._on_host()
        ids = np.zeros(len(x), int) if self.ids is None else self.ids.astype(int)
        used = ~np.asarray(skip)
        used = np.broadcast_to(used.reshape(used.shape + (1,) * (x.ndim - used.ndim)), x.shape)
        row, column = np.nonzero(marked.take(ids, 0, mode="clip") & used.reshape(len(x), -1))
        values = (a.reshape(len(x), -1)[row, column].astype(float) for a in (self.columns[0], x))
        return ids[row] * marked.shape[1] + column, *values
