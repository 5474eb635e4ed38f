"""Repack chunks of any lengths into blocks of a few fixed lengths."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from prmljax.core.rows import Rows

_NUMBERS = 2**23  # in the widest column of a block
_PER_STATISTIC = 8  # the fewest such numbers for each that an update must merge
_SHORTER = (512, 64, 16, 4, 2, 1)  # a block that is not full is cut to one of these fractions
_ALIGNMENT = 64  # bytes; JAX on a CPU uses memory so aligned without copying it


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _layout(rows: Rows) -> Any:
    return jax.tree.structure(rows), [(x.shape[1:], x.dtype) for x in jax.tree.leaves(rows)]


def _spread(rows: Rows) -> Rows:
    """With a row axis on the scalars, which may differ from one chunk to the next."""
    x, rule = rows.columns[0], rows.schema.columns[0][1]
    shape = (len(x),) + (1,) * (x.ndim - rule.ndim - 1)
    return jax.tree.map(lambda x: x if x.ndim else np.broadcast_to(x, shape), rows)


class Packer:
    """Copies rows on the host into two buffers by turns, one filling while the other is in use.

    So a block must be done with by the time that the one after it has been taken.
    """

    def __init__(self) -> None:
        self.buffers: list[Rows] = []
        self.filled = self.length = 0

    def _allocate(self, rows: Rows, statistics: int) -> None:
        width = max(1, *(math.prod(x.shape[1:]) for x in jax.tree.leaves(rows)))
        wanted = max(_NUMBERS, _PER_STATISTIC * statistics) // width
        self.length = 1 << (max(wanted, 1).bit_length() - 1)
        self.buffers = [
            jax.tree.map(lambda x: _aligned((self.length, *x.shape[1:]), x.dtype), rows)
            for _ in range(2)
        ]

    def add(self, rows: Rows, statistics: int) -> Iterator[Rows]:
        """The blocks that these rows complete. `statistics` is how many numbers the model keeps."""
        rows = _spread(rows)
        if not self.buffers or _layout(rows) != _layout(self.buffers[0]):
            yield from self.flush()
            self._allocate(rows, statistics)
        start, count = 0, len(rows.columns[0])
        while start < count:
            size = min(count - start, self.length - self.filled)
            for buffer, x in zip(*map(jax.tree.leaves, (self.buffers[0], rows)), strict=True):
                buffer[self.filled : self.filled + size] = x[start : start + size]
            start, self.filled = start + size, self.filled + size
            if self.filled == self.length:
                yield from self.flush()

    def flush(self) -> Iterator[Rows]:
        """The rows so far, if any, padded with rows of weight 0."""
        if not self.filled:
            return
        block, filled, self.filled = self.buffers[0], self.filled, 0
        self.buffers.reverse()
        if filled < self.length:
            length = next(self.length // k for k in _SHORTER if self.length // k >= filled)
            block = jax.tree.map(lambda x: x[:length], block)
            if block.weights is None:
                block = _spread(block._replace(weights=np.ones((), block.columns[0].dtype)))
                block = block._replace(weights=np.array(block.weights))
            for x in jax.tree.leaves(block._replace(ids=None)):
                x[filled:] = 0
            if block.ids is not None:
                np.asarray(block.ids)[filled:] = -1
        yield block
