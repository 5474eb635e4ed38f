"""Give a model more members, for groups that it has not yet seen."""

from typing import Any, TypeVar

import jax
import numpy as np

from prmljax.conjugate.state import ModelState
from prmljax.core.batched import astype, dtype_of
from prmljax.data.pytree import replace
from prmljax.data.table import Table
from prmljax.kernels import array_namespace, extend_axis, if_concrete
from prmljax.numerics.reductions.summation import MAX_GROUPS

M = TypeVar("M", bound=ModelState)


def grown(model: M, size: int) -> M:
    """Return `model.grow(size)`. Under a trace, the new members are NaN if the old ones differ."""
    batch, axis = model.batch_shape, len(model.batch_shape) - 1
    if not batch or not 0 < batch[-1] <= size <= MAX_GROUPS:
        raise ValueError(f"a batch of shape {batch} cannot grow to {size} members")
    if size == batch[-1]:
        return model
    shared = replace(model, _stats=None, _peak_sums=None)
    alike = _is_constant(shared, axis)
    _require_alike(alike, size)
    stats, peaks = extend_axis((model._stats, model._peak_sums), axis, size, "constant")
    model = replace(extend_axis(shared, axis, size, "edge"), _stats=stats, _peak_sums=peaks)
    return model._nan_unless(alike | (np.arange(size) < batch[-1]))


def _is_constant(tree: Any, axis: int) -> Any:
    """Return whether every leaf is the same all along an axis."""
    xp = array_namespace(tree)
    leaves = (xp.moveaxis(xp.asarray(x), axis, 0) for x in jax.tree.leaves(tree))
    return xp.stack([(x == x[:1]).all() for x in leaves]).all()


@if_concrete
def _require_alike(alike: Any, size: int) -> None:
    if not alike:
        raise ValueError(
            f"to grow to {size}, the members must share their prior and known parameters, "
            "but those differ; set one prior with `with_prior` first"
        )


def _at_least(model: M, size: int) -> M:
    """Grow the model to this size if it is shorter. One with no batch axis is left to broadcast."""
    return grown(model, size) if model.batch_shape and model.batch_shape[-1] < size else model


def grown_for_table(model: M, table: Table) -> M:
    """Return the model in the table's float type, and with a member for each of its groups."""
    return _at_least(astype(model, table.dtype), table.num_groups or 0)


def with_data_of(other: ModelState, model: M) -> M:
    """Return `model`, with the batch and the data of `other` in place of its own."""
    dtype, batch = max(dtype_of(model), dtype_of(other)), other.batch_shape
    model = _at_least(astype(model, dtype), batch[-1] if batch else 0).broadcast_to(batch)
    other = astype(other, dtype)
    return replace(model, _stats=other._stats, _peak_sums=other._peak_sums)
