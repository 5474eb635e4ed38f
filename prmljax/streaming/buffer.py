"""Repack chunks of any lengths into full blocks, and fold those into a model."""

import inspect
from collections import deque
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from prmljax.conjugate.growth import grown_for_table
from prmljax.conjugate.model import ConjugateModel
from prmljax.conjugate.updates import accumulator_for, plus_groups, read_table
from prmljax.core.batched import dtype_of
from prmljax.data.accumulator import Accumulator
from prmljax.data.inputs import common_shape
from prmljax.data.pytree import replace
from prmljax.data.table import Table
from prmljax.data.verification import verify_rows
from prmljax.data.wide import has_large_counts, is_wide
from prmljax.kernels import require_concrete
from prmljax.kernels.padding import Placement, aligned
from prmljax.kernels.queues import CORES
from prmljax.streaming.checkpoint import Position


def _with_row_axes(table: Table) -> Table:
    """Give each scalar argument a row axis, as its value may differ in the next chunk."""
    shape = (len(table),) + (1,) * (len(table.lead) - 1)
    columns, weights = jax.tree.map(
        lambda x: x if x.ndim else np.broadcast_to(x, shape), table.arrays[:2]
    )
    return replace(table, columns=columns, weights=weights)


def _layout(table: Table) -> tuple:
    """Return what two chunks must have in common for their rows to share a buffer."""
    leaves, structure = jax.tree.flatten(table.arrays)
    return structure, [x.shape[1:] for x in leaves], table.num_groups, table.omit, table.dtype


def _empty_like(table: Table, length: int, dtype: np.dtype) -> Table:
    """Return uninitialised arrays like the table's, with this length and float type."""
    columns, weights = jax.tree.map(
        lambda x: aligned((length, *x.shape[1:]), dtype), table.arrays[:2]
    )
    ids = None if table.ids is None else aligned((length,), np.int32)
    return replace(table, columns=columns, weights=weights, ids=ids)


class RowBuffer:
    """A model, and the rows that have not been added to it yet."""

    def __init__(self, model: ConjugateModel) -> None:
        self.model = model
        self.place = Placement.of(model) or Placement(jax.default_backend(), None)
        self.accumulator: Accumulator | None = None
        self.buffers: deque[Table] = deque()
        """Blocks of rows. The first is filled while the others are summed."""
        self.filled = self.chunk = 0
        self.wide = False
        """Whether the buffers are float64, as some rows must be centred or summed before a cast."""
        self.running: deque[tuple[Any, int]] = deque()
        """Whether each block that is being summed stays finite, and its last chunk's number."""

    def read(self, chunk: Mapping[str, Any]) -> Table:
        """Return a chunk's rows. They are checked now, as later they are mixed with others."""
        if not isinstance(chunk, Mapping):
            raise TypeError(
                "a chunk must be a dict of `update`'s arguments, such as {'x': values}, "
                f"but is a {type(chunk).__name__}"
            )
        require_concrete("stream", list(chunk.values()))
        call = inspect.signature(self.model.update).bind(**chunk)
        call.apply_defaults()
        given: dict[str, Any] = {
            k: np.asarray(x) if isinstance(x, Array) else x for k, x in call.arguments.items()
        }
        columns = self.model._columns(given)
        options = {k: given[k] for k in ("weights", "groups", "num_groups", "missing")}
        table = read_table(self.model, columns, **options)
        verify_rows(table)
        return table

    def position_after(self, position: Position, table: Table) -> Position:
        return position.after(table)

    def add(self, table: Table, chunk: int) -> None:
        """Copy checked rows into the buffers. The caller may then reuse their arrays."""
        measured = table.columns[: self.model._stats_type.centred]
        wide = any(is_wide(x, table.dtype) for x in measured)
        wide = wide or self.wide or has_large_counts(table)
        table = _with_row_axes(table)
        if self.buffers and (_layout(table), wide) != (_layout(self.buffers[0]), self.wide):
            self.result()
            self.buffers.clear()
        self.wide = wide
        model = grown_for_table(self.model, table)
        if table.ids is None or not model.batch_shape:
            batch = common_shape(model=model.batch_shape, data=table.batch_shape)
            model = model.broadcast_to(batch)
        self.model, self.chunk = model, chunk
        if not table.columns[0].size or 0 in table.batch_shape:
            return
        if self.accumulator is None or not self.buffers:
            self.accumulator = accumulator_for(self.model, table, self.place)
            dtype = np.dtype(np.float64) if wide else table.dtype
            for _ in range(1 + (CORES if self.place.on_host else 1)):
                self.buffers.append(_empty_like(table, self.accumulator.rows, dtype))
        self._copy_in(table, self.accumulator)

    def _copy_in(self, table: Table, accumulator: Accumulator) -> None:
        """Append the rows to the first buffer, and sum it whenever it is full."""
        start = 0
        while start < len(table):
            size = min(len(table) - start, accumulator.rows - self.filled)
            pairs = zip(*map(jax.tree.leaves, (self.buffers[0].arrays, table.arrays)), strict=True)
            with np.errstate(over="ignore"):  # in a row that is skipped
                for buffer, x in pairs:
                    buffer[self.filled : self.filled + size] = x[start : start + size]
            start, self.filled = start + size, self.filled + size
            if self.filled == accumulator.rows:
                self._flush(accumulator)

    def result(self) -> Any:
        """Return the model with every row so far."""
        if self.accumulator is not None:
            self._flush(self.accumulator)
            self._wait(0)
            if self.accumulator.stats is not None:
                stats, self.accumulator.stats = self.accumulator.result(), None
                self.model = plus_groups(self.model, stats, self.accumulator.grouped)
        return self.model

    def _flush(self, accumulator: Accumulator) -> None:
        """Start to sum the buffer that is being filled, and switch to the next one."""
        if not self.filled:
            return
        accumulator.add(self.buffers[0], self.filled)
        self.running.append((accumulator.finite, self.chunk))
        self.buffers.rotate(-1)
        self.filled = 0
        self._wait(len(self.buffers) - 1)

    def _wait(self, left: int) -> None:
        """Wait for all but the last `left` blocks, and raise if the statistics overflowed."""
        while len(self.running) > left:
            finite, chunk = self.running.popleft()
            if not finite:
                raise ValueError(
                    f"by chunk {chunk}, the statistics of x overflow {dtype_of(self.model)}; "
                    "rescale the data, or turn on jax_enable_x64"
                )
