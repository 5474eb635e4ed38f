"""The statistics of a table. Concrete rows are summed in blocks of a few fixed lengths."""

import math
from typing import Any

import jax
from jax import Array

from prmljax.data.inputs import Shape
from prmljax.data.rows import Rows
from prmljax.data.statistics import Events, Statistics
from prmljax.data.table import Table
from prmljax.data.verification import verify, verify_ids
from prmljax.numerics.elementary import any_true
from prmljax.numerics.modes import jit
from prmljax.numerics.reductions.padding import Placement, floor_power, padded_size

_PER_STATISTIC = 8  # the fewest numbers in a full block for each that its statistics hold


@jit(static_argnums=0)
def _of_block(kind: type[Statistics], rows: Rows) -> tuple[Statistics, Array]:
    stats = kind.of(rows)
    return stats, ~any_true(~stats.is_finite())


@jit
def _merged(first: Statistics, second: Statistics) -> tuple[Statistics, Array]:
    stats = first.merged(second)
    return stats, ~any_true(~stats.is_finite())


class Accumulator:
    """Sums tables of one layout. The device works on a block while the host fills the next."""

    def __init__(
        self, kind: type[Statistics], events: Events, table: Table, place: Placement
    ) -> None:
        each = max(math.prod(event) for _, event in events)
        self.kind, self.place, self.batch_shape = kind, place, table.batch_shape
        self.padded_batch: Shape = table.padded_batch(each)
        members = math.prod(self.padded_batch)
        self.width = table.width
        if table.ids is None:
            self.width = self.width // math.prod(table.batch_shape) * members
        numbers = max(place.strategy.table_block, _PER_STATISTIC * members * each)
        self.rows = floor_power(numbers // self.width)
        """In a full block."""
        self.length, self.grouped = 0, table.ids is not None
        self.stats: Any = None
        self.finite: Any = True

    def add(self, table: Table, count: int) -> None:
        """The first `count` rows, which are in use until `finite` is ready. Ids are not checked."""
        size = padded_size(count, self.width, cheap=2**16)
        if self.place.strategy.branches and size > max(self.rows // 16, 16):
            size = self.rows  # padding is skipped, so this length serves every long block
        self.length = max(self.length, size)
        length = min(self.length, self.rows)
        for start in range(0, count, length):
            stop = min(start + length, count)
            block = table.block(self.place, start, stop, length, self.padded_batch)
            earlier = self.finite
            stats, self.finite = _of_block(self.kind, self.kind.arranged(block, self.place))
            if self.stats is not None:
                stats, self.finite = _merged(self.stats, stats)
            self.stats = stats
            if self.place.on_host:  # or copies of every block would pile up in its memory
                jax.block_until_ready(earlier)

    def result(self) -> Any:
        """The statistics so far."""
        if not self.batch_shape:
            return self.stats
        return self.place.trimmed(self.stats, self.batch_shape)


@jit(static_argnums=(0, 1))
def _summed(kind: type[Statistics], events: Events, rows: Rows) -> tuple[Statistics, Array]:
    """The statistics of rows in their own shape, and whether they are finite."""
    if len(rows.columns[0]) == 0 or 0 in rows.batch_shape:
        return kind.empty(rows.batch_shape, events, rows.columns[0].dtype), rows.ids_in_range()
    stats = kind.of(rows)
    return stats, stats.is_finite().all()


def statistics_of(kind: type[Statistics], events: Events, table: Table) -> Statistics:
    """Of the whole table, after every check of its rows."""
    place = Placement.of(table.arrays)
    if place and len(table) and 0 not in table.batch_shape:
        accumulator = Accumulator(kind, events, table, place)
        accumulator.add(table, len(table))
        verify_ids(table, place)  # while the device sums the last blocks
        stats, finite = accumulator.result(), accumulator.finite
    else:
        stats, finite = _summed(kind, events, table.rows())
    verify(table, finite)
    stats.warn_if_rounded(table)
    return stats
