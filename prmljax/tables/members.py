"""Rearrange the members of a batch on the host, so that a new number of keys compiles nothing."""

from typing import Any, TypeVar

import jax
import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.batched import astype, dtype_of
from prmljax.data.pytree import replace
from prmljax.tables.key_column import KeyColumn
from prmljax.tables.keys import Keys, first_rows

T = TypeVar("T")
M = TypeVar("M", bound=ConjugateModel)
_HASHED = 2**16  # members; fewer take no time worth saving


def take(index: np.ndarray, *batches: T) -> T:
    """Members of the batches laid end to end, each of which has one axis."""

    def leaf(*parts: Any) -> Any:
        return np.concatenate(parts).take(index, 0)

    return jax.device_put(jax.tree.map(leaf, *batches))


def flattened(batch: Any) -> Any:
    """With one batch axis."""
    rank = len(batch.batch_shape)
    if rank == 1:
        return batch
    size = int(np.prod(batch.batch_shape))
    return jax.device_put(
        jax.tree.map(lambda x: np.asarray(x).reshape(size, *x.shape[rank:]), batch)
    )


def distinct(batch: T, backend: str) -> tuple[T, Any]:
    """The members that differ, and an index that restores the batch.

    Keys with the same counts have the same posterior, and hashing one is quicker than a quantile.
    It is tried where a member is one 64-bit word, as a Beta or a Gamma is in float32.
    """
    leaves = [np.asarray(x) for x in jax.tree.leaves(batch)]
    if len(leaves[0]) < _HASHED or sum(x[0].nbytes for x in leaves) != 8:
        return batch, slice(None)
    bits = np.column_stack([x.reshape(len(x), -1) for x in leaves]).view(np.int64)
    ids = Keys((KeyColumn("bits", "integers", bits.ravel()),)).factorize(backend)
    return take(first_rows(ids), batch), ids


def arranged(model: M, index: np.ndarray, blanks: M, kinds: np.ndarray) -> M:
    """The members at `index`. For each −1 there, `kinds` has the blank that takes its place."""
    size, dtype = model.batch_shape[0], max(dtype_of(model), dtype_of(blanks))
    if len(index) == size and (index == np.arange(size)).all():
        return model
    model, blanks, index = astype(model, dtype), astype(blanks, dtype), index.copy()
    index[index < 0] = size + kinds
    # A model may have gained a statistic since its blanks were made, as for censored rows.
    shape = blanks.batch_shape
    empty = jax.tree.map(lambda x: np.zeros(shape + x.shape[1:], x.dtype), model._stats)
    return take(index, model, replace(blanks, _stats=empty))
