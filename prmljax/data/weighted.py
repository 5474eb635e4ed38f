"""Rows with a weight for each, for the methods that need more than sums of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.data.constraints import nonnegative
from prmljax.data.inputs import cast
from prmljax.data.table import Table
from prmljax.data.verification import verify_rows
from prmljax.kernels.padding import Placement, padded_size
from prmljax.kernels.tracing import is_traced
from prmljax.numerics.elementary import nan_unless, trailing
from prmljax.numerics.reductions.sharding import take_rows


class Weighted(NamedTuple):
    """Columns of (N, ...) and their weights. A row of weight 0 may hold anything, even NaN."""

    columns: tuple
    weights: Any
    """Their shape is (N,) or (N, *batch)."""
    real: Any = None
    """How many rows are real, if padding of weight 0 follows them."""

    @classmethod
    def of(cls, table: Table, weights: Any, *others: Any, cheap: int | None = 2**12) -> "Weighted":
        """Return the rows of a table with these weights, for a call that also takes `others`.

        If that call is on concrete arrays, the rows have a `padded_size`, unless `cheap` is None.
        """
        rows, dtype = len(table), table.dtype
        place = Placement.of(table.arrays, weights, others) if rows and cheap is not None else None
        weights = np.ones(rows, dtype) if weights is None else weights
        if place is None:
            return cls(tuple(cast(x, dtype) for x in table.columns), weights)
        fewest = min((cheap or 0) // table.width, 256)  # fewer would save no time
        length = padded_size(max(rows, fewest), table.width, cheap or 0)
        whole = (cast(x, dtype) if length == rows else x for x in table.columns)  # or `cut` copies
        columns = tuple(place.cut(x, 0, rows, (length,), dtype) for x in whole)
        weights = place.padded(weights, (rows,), length, "zeros")
        columns, weights = place.put((columns, weights))
        return cls(columns, weights, np.int32(rows))

    def imputed(self) -> "Weighted":
        columns, weights = imputed(self.columns, self.weights)
        return self._replace(columns=columns, weights=weights)


def frequencies(table: Table) -> Any:
    """Return each row's weight, which is 0 if it is skipped; or None if all would be 1."""
    if table.weights is None and not table.omit:
        return None
    if is_traced(table.arrays):
        rows = table.rows()
        columns, weights = rows.columns, rows.weights
        skip = table.schema.skipped(columns, weights, table.omit)
        weights = jnp.ones((), table.dtype) if weights is None else weights
        weights = jnp.where(skip & (weights != 0), 0, weights)  # a 0 keeps its derivative
        return weights if weights.ndim else jnp.full(len(table), weights)
    parts = []
    for part in table.slices():
        _, given, skip = part.on_host()
        kept = np.where(skip, 0, np.ones((), table.dtype) if given is None else given)
        parts.append(kept if kept.ndim else np.full(len(part), kept))
    return np.concatenate(parts) if parts else np.ones(0, table.dtype)


def checked_frequencies(table: Table, axis: int = 0) -> Any:
    """Return `frequencies`, after checking the rows, and that some along `axis` have weight."""
    verify_rows(table)
    weights = frequencies(table)
    if weights is not None and not is_traced(weights) and not weights.any(axis).all():
        raise ValueError("every weight is 0, or its row is missing, so there is nothing to fit")
    return weights


def imputed(x: Any, weights: Array) -> tuple[Any, Array]:
    """Replace each row of weight 0, which may hold NaN, by one that has weight.

    A bad weight becomes NaN, and one of 0 has no derivative.
    """
    # Not `argmax`, which a CPU does not vectorise.
    numbers = trailing(jnp.arange(len(weights), dtype=jnp.int32), weights.ndim - 1)
    counted = jnp.where(weights > 0, numbers, 0).max(0)

    def clean(part: Array) -> Array:
        event = part.ndim - weights.ndim
        if counted.ndim:
            stand_in = jnp.take_along_axis(part, trailing(counted[None], event), 0)
        else:
            stand_in = take_rows(part, counted)
        return jnp.where(trailing(weights == 0, event), stand_in, part)

    checked = nan_unless(nonnegative.contains(weights), jnp.where(weights == 0, 0, weights))
    return jax.tree.map(clean, x), checked
