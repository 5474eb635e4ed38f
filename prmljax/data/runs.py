"""A block of rows, sorted on the host into runs of one length that each belong to one group.

A CPU scatters one number at a time. For a term as wide as an outer product, it is quicker to sum
each run by a matrix product, and to scatter only those sums.
"""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from prmljax.data.pytree import assemble, fields_of
from prmljax.data.rows import Rows
from prmljax.kernels.padding import Placement, aligned, floor_power

_SHORTEST, _LONGEST = 8, 256


class Runs(Rows):
    """Each run starts with a row of its group. Rows with the id −1 fill a group's last run."""

    length: int = eqx.field(static=True, default=1)


def in_runs(block: Rows, place: Placement) -> Rows:
    """Return the block as `Runs`, if it is on a CPU and has room for several rows of each group."""
    if block.ids is None or not block.num_groups or not place.on_host:
        return block
    groups, room = block.num_groups, len(block.ids)
    length = min(floor_power(room // groups) // 2, _LONGEST)
    if length < _SHORTEST:
        return block
    # NumPy sorts short integers by radix. An id out of range is that of a row that is skipped.
    keys = np.minimum(np.asarray(block.ids)[: block.count].view(np.uint32), groups)
    sizes = np.bincount(keys, minlength=groups)[:groups]
    order = np.argsort(keys.astype(np.min_scalar_type(groups)), kind="stable")[: sizes.sum()]
    spans = np.stack([sizes, -sizes % length], 1).ravel()
    labels = np.stack([np.arange(groups), np.full(groups, -1)], 1).astype(np.int32).ravel()
    ids = labels.repeat(spans)
    index = np.zeros(len(ids), np.intp)
    index[ids >= 0] = order

    def gathered(x: Any) -> Any:
        if not x.ndim:
            return x
        out = aligned((room + room // 2, *x.shape[1:]), x.dtype)
        np.asarray(x).take(index, 0, out[: len(index)], "clip")
        return out

    columns, weights = jax.tree.map(gathered, (block.columns, block.weights))
    padded = aligned((room + room // 2,), np.int32)
    padded[: len(ids)] = ids
    arrays = place.put({"columns": columns, "weights": weights, "ids": padded})
    fields = fields_of(block) | arrays | {"count": np.int32(len(ids))}
    return assemble(Runs, length=length, **fields)
