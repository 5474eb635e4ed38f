"""Keep the device summing one block of rows while the host fills the next."""

from collections.abc import Iterable
from typing import Any

import jax

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.inputs import common_shape
from prmljax.core.rows import Rows
from prmljax.core.table import Table
from prmljax.runtime.blocks import Packer

_WITNESS = 2**18  # numbers that are kept, to tell whether the cast has blurred a block


class Fold:
    """A model, and the rows that are on their way into it."""

    def __init__(self, model: ConjugateModel) -> None:
        self.model, self.packer, self.blocks, self.chunk = model, Packer(), 0, 0
        self.witness: Table | None = None
        self.running: tuple[Any, int] = True, 0

    def add(self, table: Table, chunk: int) -> None:
        """Take good rows that are on the host. Their arrays are not needed afterwards."""
        x = table.rows.columns[0]
        # Giving the model its final shape now saves compiling the first update apart.
        batch = common_shape(model=self.model.batch_shape, data=table.rows.batch_shape)
        self.model, self.chunk = self.model._astype(x.dtype).broadcast_to(batch), chunk
        if x.size:
            self._keep_witness(table)
            statistics = sum(leaf.size for leaf in jax.tree.leaves(self.model._stats)) // 2
            self._run(self.packer.add(table.rows, statistics))

    def settled(self) -> Any:
        """The model with every row so far."""
        self._run(self.packer.flush())
        self._wait()
        return self.model

    def _keep_witness(self, table: Table) -> None:
        """From the longest chunk of blocks 1, 2, 4 and so on, since the check stalls the device."""
        x = table.rows.columns[0]
        count = min(len(x), max(8, _WITNESS // x[0].size))
        due = (self.blocks + 1).bit_count() == 1 and table.given[0].dtype != x.dtype
        if due and (self.witness is None or count > len(self.witness.given[0])):
            self.witness = table.head(count)

    def _run(self, blocks: Iterable[Rows]) -> None:
        for block in blocks:
            self.model, finite, narrow = self.model._absorb(jax.device_put(block))
            self._wait()
            self.running, self.blocks = (finite, self.chunk), self.blocks + 1
            witness, self.witness = self.witness, None
            if witness and narrow is not None and witness.rows.batch_shape == block.batch_shape:
                witness.warn_if_blurred(narrow)

    def _wait(self) -> None:
        finite, chunk = self.running
        if not finite:
            raise ValueError(
                f"by chunk {chunk}, the statistics of x overflow {self.model._dtype}; "
                "rescale the data, or turn on jax_enable_x64"
            )
