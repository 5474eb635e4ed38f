"""The statistics of a table. Concrete rows are summed in blocks of a few fixed lengths."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from prmljax.data.inputs import Shape
from prmljax.data.pytree import replace
from prmljax.data.rounding import refuse_if_rounded
from prmljax.data.rows import Rows
from prmljax.data.statistics import EventShapes, Statistics
from prmljax.data.table import Table
from prmljax.data.verification import verify, verify_ids, verify_rows
from prmljax.data.wide import centred, has_large_counts, in_float64, is_wide, two_parts
from prmljax.kernels import jit
from prmljax.kernels.padding import Placement, floor_power, padded_size
from prmljax.kernels.queues import Queues
from prmljax.numerics.elementary import any_true

# To round and merge a block's statistics takes as long as to add about 8 numbers to each. So a full
# block has that many at least, and more while it is small.
_FEWEST_PER_STATISTIC, _BEST_PER_STATISTIC = 8, 32
_FAR = 256  # standard deviations from 0, at which a cast costs a row 1e-5 of one


@jit(static_argnums=0)
def _of_block(kind: type[Statistics], rows: Rows) -> tuple[Statistics, Array]:
    """Return the statistics of a block, or of traced or sharded rows; and if they are finite."""
    stats = kind.of(rows)
    return stats, ~any_true(~stats.is_finite())


@jit
def _merged(first: Statistics, second: Statistics) -> tuple[Statistics, Array]:
    stats = first.merged(second)
    return stats, ~any_true(~stats.is_finite())


class Accumulator:
    """Running statistics of concrete tables that share their columns and their batch shape.

    The device sums blocks of rows while the host copies the next, and a CPU gives each its own
    core. They are merged in their order, so neither timing nor the number of cores changes a bit.

    Attributes:
        rows: The number of rows in a full block.
        length: The padded length of the blocks so far. It never shrinks, so few are compiled.
        finite: Whether the statistics are finite. If not, some row is bad, or a sum overflowed.
    """

    def __init__(
        self, kind: type[Statistics], events: EventShapes, table: Table, place: Placement
    ) -> None:
        each = max(math.prod(event) for _, event in events)
        self.kind, self.place, self.batch_shape = kind, place, table.batch_shape
        self.padded_batch: Shape = table.padded_batch(each)
        members = math.prod(self.padded_batch)
        self.width = table.width
        if table.ids is None:
            self.width = self.width // math.prod(table.batch_shape) * members
        usual, statistics = place.strategy.table_block, members * each
        least = max(usual, _FEWEST_PER_STATISTIC * statistics)
        best = min(_BEST_PER_STATISTIC * statistics, 2 * usual)
        self.rows = floor_power(max(least, best) // self.width)
        self._short = max(floor_power(least // self.width) // 16, 16)
        self.length, self.grouped = 0, table.ids is not None
        self.stats: Any = None
        self.finite: Any = True
        self._start: Any = Queues().start if place.on_host else operator.call

    def add(self, table: Table, count: int) -> None:
        """Add the first `count` rows, which are read until `finite` is ready. Ids go unchecked."""
        size = padded_size(count, self.width, cheap=2**16)
        if self.place.strategy.branches and size > self._short:
            size = self.rows  # padding is skipped, so this length serves every long block
        self.length = min(max(self.length, size), self.rows)
        used = table.map(lambda x: x[:count]) if count < len(table) else table
        # A user's terms are never run in another precision, and a TPU has no float64.
        if table.schema.terms is None and self.place.strategy.float64 and has_large_counts(used):
            stats = self._summed_in_float64(table, count)
        else:
            stats = self._summed([(table, count)])
            if any(is_wide(x, table.dtype) for x in table.columns[: self.kind.centred]):
                stats = self._recentred(used, stats)
        if self.stats is not None:
            stats, self.finite = _merged(self.stats, stats)
        self.stats = stats

    def _summed(self, parts: Iterable[tuple[Table, int]]) -> Any:
        """Return the statistics of each (table, number of rows) together, and set `finite`."""
        total = None
        for table, count in parts:
            for start in range(0, count, self.length):
                stop = min(start + self.length, count)
                block = table.block(self.place, start, stop, self.length, self.padded_batch)
                found = self._start(_of_block, self.kind, self.kind.arranged(block, self.place))
                total, self.finite = found if total is None else _merged(total, found[0])
        return total

    def _summed_in_float64(self, table: Table, count: int) -> Any:
        """Sum counts that float32 would round, and keep each total in its two parts."""
        with jax.enable_x64():
            stats = jax.device_get(self._summed([(in_float64(table), count)]))
        totals = {k: two_parts(t.value + t.error, table.dtype) for k, t in stats.totals().items()}
        self.finite = np.bool_(all(np.isfinite(t.value).all() for t in totals.values()))
        return self.place.put(stats.from_totals(totals))

    def _recentred(self, table: Table, stats: Any) -> Any:
        """Correct the statistics of the members whose float64 rows lie far from 0.

        A cast to float32 loses the spread of such rows. So they are summed a second time, after
        the mean from the first pass has been subtracted in float64.
        """
        old = jax.tree.map(np.asarray, stats)
        count, pivot, scatter = old.count.value, old.mean.value, old.scatter.value
        squares = scatter if scatter.ndim == pivot.ndim else scatter.diagonal(0, -2, -1)
        with np.errstate(all="ignore"):
            far = abs(pivot) / _FAR > np.sqrt(squares.T / count.T).T
        if not far.any():
            return stats
        chosen, pivot = far.reshape(*count.shape, -1).any(-1), np.where(far, pivot, 0)
        table, rows = table.map(np.asarray), None
        if table.ids is not None:
            rows = np.flatnonzero(chosen.take(table.ids.astype(np.intp, copy=False), mode="clip"))
        event = pivot.shape[count.ndim :]
        unpadded = pivot.reshape(-1, *event)[: math.prod(self.batch_shape)]
        pivots = self.kind.by_column(unpadded.reshape(self.batch_shape + event))

        def part(start: int) -> tuple[Table, int]:
            span = slice(start, start + self.length)
            own = table.map(lambda x: x[span if rows is None else rows[span]])
            return centred(own, pivots), len(own)

        finite, starts = self.finite, range(0, len(table if rows is None else rows), self.length)
        new = jax.tree.map(np.asarray, self._summed(map(part, starts)))
        mean = pivot.astype(float) + new.mean.value + new.mean.error
        new, self.finite = replace(new, mean=two_parts(mean, table.dtype)), finite
        return self.place.put(jax.tree.map(lambda x, y: np.where(chosen.T, x.T, y.T).T, new, old))

    def result(self) -> Any:
        """Return the statistics so far, in the table's batch shape."""
        if not self.batch_shape:
            return self.stats
        return self.place.trimmed(self.stats, self.batch_shape)


def statistics_of(kind: type[Statistics], events: EventShapes, table: Table) -> Statistics:
    """Return the statistics of a table, or raise for its first bad row."""
    if not len(table) or 0 in table.batch_shape:
        verify_rows(table)
        return kind.empty(table.batch_shape, events, table.dtype)
    if place := Placement.of(table.arrays):
        accumulator = Accumulator(kind, events, table, place)
        accumulator.add(table, len(table))
        verify_ids(table, place)  # while the device sums the last blocks
        stats, finite = accumulator.result(), accumulator.finite
    else:
        stats, finite = _of_block(kind, table.rows())
        if kind.centred:
            refuse_if_rounded(table)
    verify(table, finite)
    return stats
