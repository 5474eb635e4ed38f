"""Repack chunks of any lengths into full blocks, and fold those into a model."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.inputs import common_shape
from prmljax.core.rounding import is_rounded
from prmljax.core.table import Table
from prmljax.core.tally import Tally
from prmljax.numerics.padding import Placement, aligned

_WITNESS = 2**18  # numbers that are kept, to tell whether the cast has lost a block's spread


def _spread(table: Table) -> Table:
    """With a row axis on the scalars, which may differ from one chunk to the next."""
    shape = (len(table),) + (1,) * (len(table.lead) - 1)
    columns, weights = jax.tree.map(
        lambda x: x if x.ndim else np.broadcast_to(x, shape), table.arrays[:2]
    )
    return replace(table, columns=columns, weights=weights)


def _layout(table: Table) -> tuple:
    leaves, structure = jax.tree.flatten(table.arrays)
    return structure, [x.shape[1:] for x in leaves], table.num_groups, table.omit, table.dtype


def _empty_like(table: Table, length: int) -> Table:
    """Arrays of this many rows, in the types that a block has."""
    columns, weights = jax.tree.map(
        lambda x: aligned((length, *x.shape[1:]), table.dtype), table.arrays[:2]
    )
    ids = None if table.ids is None else aligned((length,), np.int32)
    return replace(table, columns=columns, weights=weights, ids=ids)


class Fold:
    """A model, and the rows that are on their way into it."""

    def __init__(self, model: ConjugateModel) -> None:
        self.model = model
        self.place = Placement.of(model) or Placement(jax.default_backend(), None)
        self.tally: Tally | None = None
        self.buffers: list[Table] = []
        """One fills while the other is summed."""
        self.filled = self.blocks = self.chunk = 0
        self.witness: Table | None = None
        self.running: tuple[Any, int] = True, 0

    def add(self, table: Table, chunk: int) -> None:
        """Take good rows that are on the host. Their arrays are not needed afterwards."""
        table = _spread(table)
        if self.buffers and len(table) and _layout(table) != _layout(self.buffers[0]):
            self.settled()
            self.buffers = []
        batch = common_shape(model=self.model.batch_shape, data=table.batch_shape)
        self.model, self.chunk = self.model._astype(table.dtype).broadcast_to(batch), chunk
        if not table.columns[0].size or 0 in table.batch_shape:
            return
        if self.tally is None or not self.buffers:
            self.tally = self.model._tally(table, self.place)
            self.buffers = [_empty_like(table, self.tally.rows) for _ in range(2)]
        self._keep_witness(table)
        start = 0
        while start < len(table):
            size = min(len(table) - start, self.tally.rows - self.filled)
            pairs = zip(*map(jax.tree.leaves, (self.buffers[0].arrays, table.arrays)), strict=True)
            with np.errstate(over="ignore"):  # in a row that is skipped
                for buffer, x in pairs:
                    buffer[self.filled : self.filled + size] = x[start : start + size]
            start, self.filled = start + size, self.filled + size
            if self.filled == self.tally.rows:
                self._flush(self.tally)

    def settled(self) -> Any:
        """The model with every row so far."""
        if self.tally is not None:
            self._flush(self.tally)
            self._wait()
            if self.tally.stats is not None:
                self.model, self.tally.stats = self.model._plus(self.tally.result()), None
        return self.model

    def _keep_witness(self, table: Table) -> None:
        """From the longest chunk of blocks 1, 2, 4 and so on, since the check stalls the device."""
        count = min(len(table), max(8, _WITNESS // table.width))
        due = (self.blocks + 1).bit_count() == 1 and is_rounded(table)
        if due and (self.witness is None or count > len(self.witness)):
            self.witness = table.map(lambda x: np.array(x[:count]))

    def _flush(self, tally: Tally) -> None:
        if not self.filled:
            return
        tally.add(self.buffers[0], self.filled)
        self.buffers.reverse()
        self._wait()
        self.running, self.blocks, self.filled = (tally.finite, self.chunk), self.blocks + 1, 0
        if self.witness is not None:
            tally.result().warn_if_rounded(self.witness)
            self.witness = None

    def _wait(self) -> None:
        finite, chunk = self.running
        if not finite:
            raise ValueError(
                f"by chunk {chunk}, the statistics of x overflow {self.model._dtype}; "
                "rescale the data, or turn on jax_enable_x64"
            )
