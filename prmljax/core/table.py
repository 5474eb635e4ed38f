"""Read a user's columns into `Rows`, and say in the user's terms what is wrong with them."""

import numbers
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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
from prmljax.numerics.summation import MAX_GROUPS, MAX_ROWS

_ENCODE = "; encode them first, as in `groups, keys = pandas.factorize(column)`"


def _read_ids(groups: Numbers, omit: bool) -> Any:
    try:
        ids = as_array("groups", groups)
    except ValueError as error:
        raise ValueError(str(error).replace("real numbers", "integer ids") + _ENCODE) from None
    if ids.dtype.kind not in "biu":
        # An integer column with gaps. pandas and Polars declare a `dtype`, and PyArrow a `type`.
        declared = getattr(groups, "dtype", getattr(groups, "type", None))
        if ids.size and not str(declared).lower().startswith(("int", "uint")):
            # pandas turns plain integers into float64 once they have a gap.
            widened = isinstance(ids, np.ndarray) and ids.dtype == np.float64
            if not (widened and omit):
                hint = OMIT_HINT if widened and np.isnan(ids).any() else _ENCODE
                raise ValueError(f"groups must hold integer ids, but holds {ids.dtype}{hint}")
            whole = np.isnan(ids) | ((ids == np.floor(ids)) & (abs(ids) < 2**53))
            require("groups", "integer ids", whole, ids, _ENCODE)
        ids = np.where(np.isnan(ids), -1, ids).astype(np.int64)
    return ids


def _narrow(ids: Any, count: int) -> Any:
    """As int32. An id that does not fit stays out of range."""
    if ids.dtype == np.int32:
        return ids
    fits = isinstance(ids, np.ndarray) and -2 <= ids.min(initial=0) <= ids.max(initial=0) <= count
    if ids.dtype.itemsize >= 4 and not fits:
        ids = ids.clip(-2 if ids.dtype.kind == "i" else 0, count)
    return ids.astype(np.int32)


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


def _aligned(name: str, column: Any, lead: Shape, event: Shape) -> Any:
    """A column beside `x`, with axes of length 1 for the batch axes that it lacks."""
    if event and column.shape != lead + event:
        raise ValueError(f"{name} must have shape {lead + event}, but has {column.shape}")
    if event or column.ndim == 0:
        return column
    if len(column) != lead[0]:
        raise ValueError(f"{name} has {len(column)} rows, but x has {lead[0]}")
    shape = column.shape + (1,) * (len(lead) - 1) * (column.ndim == 1)
    if len(shape) != len(lead) or any(a not in (1, b) for a, b in zip(shape, lead, strict=True)):
        raise ValueError(f"{name} must have shape (), {lead[:1]} or {lead}, but has {column.shape}")
    return column.reshape(shape)


def _host(x: Any) -> Any:
    return x if x is None or is_traced(x) else np.asarray(x)


@dataclass(frozen=True)
class Table:
    """Rows, beside the arrays that they were cast from. The weights are the last of those."""

    rows: Rows
    names: list[str]
    given: list[Any]
    given_ids: Any

    @classmethod
    def read(
        cls,
        schema: Schema,
        columns: tuple[Numbers, ...],
        *,
        event: Shape = (),
        batch: Shape = (),
        dtypes: tuple[np.dtype, ...] = (),
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
    ) -> "Table":
        """`batch` and `dtypes` are those of the object that the rows are for."""
        omit = omits(missing)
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
        events = {name: event[:1] * rule.ndim for name, rule in schema.columns}
        for i, name in enumerate(names[1:], 1):
            given[i] = _aligned(name, given[i], lead, events.get(name, ()))

        given_ids = ids = None
        if groups is not None:
            given_ids, num_groups = _read_ids(groups, omit), _read_num_groups(num_groups, batch)
            if len(lead) > 1:
                raise ValueError(f"with groups, x must have shape {lead[:1] + event}, not {shape}")
            if given_ids.shape != lead:
                raise ValueError(f"groups has shape {given_ids.shape}, but x has {lead[0]} rows")
            ids = _narrow(given_ids, num_groups)
        elif num_groups is not None:
            raise ValueError("num_groups was given without groups")

        arrays = [cast(x, dtype) for x in given]
        shared = arrays.pop() if weights is not None else None
        rows = Rows(tuple(arrays), shared, ids, schema, omit, num_groups)
        return cls(rows, names, given, given_ids)

    def head(self, count: int) -> "Table":
        """A copy of the first rows, on the host."""
        arrays = self.rows, self.given, self.given_ids
        rows, given, ids = jax.tree.map(lambda x: np.array(x[:count] if x.ndim else x), arrays)
        return Table(rows, self.names, given, ids)

    def _skipped(self) -> Any:
        rows = self.rows
        skip = rows.schema.skipped(tuple(map(_host, rows.columns)), _host(rows.weights), rows.omit)
        return skip | (_host(rows.ids) == -1) if rows.omit and rows.ids is not None else skip

    def verify(self, finite: Array | bool, single: bool = False) -> None:
        """Raise for the first bad row that is concrete.

        `finite` says whether the statistics came out finite. If they did, the rows are good,
        and are not read again. A `single` row is reported as `observe` was given it.
        """
        if not is_traced(finite) and finite:
            return
        if self.rows.spans_hosts():
            if is_traced(finite):
                return
            raise ValueError(
                "a row on one of the hosts is bad, or the statistics overflow; "
                "to find it, make the same call on each host's own rows"
            )
        rows, skip = self.rows, self._skipped()
        if rows.ids is not None:
            ids = _host(rows.ids)
            ok = skip | ((ids >= 0) & (ids < rows.num_groups))
            rule = f"ids from 0 to {(rows.num_groups or 0) - 1} (or -1 with missing='omit')"
            require("groups", rule, ok | (ids == -1), self.given_ids, _ENCODE)
            require("groups", rule, ok, self.given_ids)
        with np.errstate(all="ignore"):
            tests = rows.schema.tests(tuple(map(_host, rows.columns)), _host(rows.weights))
        for column, words, ok in tests:
            name, values = self.names[column], self.given[column]
            if not is_traced(ok, skip, values):
                ok, values = np.asarray(ok | skip), np.asarray(values)
                if single:
                    name, ok, values = name.removesuffix("s"), ok[0], values[0]
                axes, dtype = tuple(range(ok.ndim, values.ndim)), rows.columns[0].dtype
                huge = np.isfinite(values) & np.isinf(cast(values, dtype))
                for cause, hint in (
                    (np.isnan(values), OMIT_HINT),
                    (huge, f", which {dtype} cannot hold"),
                ):
                    require(name, words, ok | ~cause.any(axes), values, hint)
                require(name, words, ok, values)
        if not is_traced(finite):
            raise ValueError(
                f"the statistics of x overflow {rows.columns[0].dtype}; "
                "rescale the data, or turn on jax_enable_x64"
            )

    def verify_on_host(self) -> None:
        """`verify`, for NumPy rows whose statistics are not yet known."""
        rows, skip = self.rows, None
        with np.errstate(all="ignore"):
            tests = [ok for _, _, ok in rows.schema.tests(rows.columns, rows.weights)]
        if rows.ids is not None and rows.num_groups is not None:
            tests.append(rows.ids.view(np.uint32) < rows.num_groups)
        for ok in tests:
            if not ok.all():
                skip = self._skipped() if skip is None else skip
                self.verify(bool((ok | skip).all()))

    def warn_if_blurred(self, narrow: Array) -> None:
        """Warn if the cast lost the spread of x. `narrow` marks the members where it may have."""
        given, x = self.given[0], self.rows.columns[0]
        if is_traced(narrow, self.rows) or given.dtype == x.dtype or self.rows.spans_hosts():
            return
        if not np.asarray(narrow).any():
            return
        ids = np.zeros(len(x), int) if self.rows.ids is None else np.asarray(self.rows.ids)
        marked = np.asarray(narrow).reshape(self.rows.num_groups or 1, -1)
        used = ~np.asarray(self._skipped())
        used = np.broadcast_to(used.reshape(used.shape + (1,) * (x.ndim - used.ndim)), x.shape)
        row, column = np.nonzero(marked.take(ids, 0, mode="clip") & used.reshape(len(x), -1))
        exact, rounded = (
            np.reshape(a, (len(x), -1))[row, column].astype(float) for a in (given, x)
        )
        _, first, member = np.unique(ids[row] * marked.shape[1] + column, True, True)
        size, shifted = np.bincount(member), exact - exact[first][member]
        scatter = np.bincount(member, shifted**2) - np.bincount(member, shifted) ** 2 / size
        blurred = np.bincount(member, (exact - rounded) ** 2) > 1e-4 * scatter
        blurred &= scatter > size * (1e-14 * exact[first]) ** 2
        # Among many small groups, a few have two or three close values by chance.
        if (blurred & (size >= 5)).any() or blurred.sum() > 0.01 * marked.size:
            warn(
                f"x loses its spread when cast to {jnp.dtype(x.dtype)}: values near "
                f"{exact[first][blurred][0]:.9g} differ by little more than their rounding. "
                "Subtract an offset first, or turn on jax_enable_x64."
            )
