"""Everything that a `KeyedModel` holds, and the operations that its methods are made of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.tables.frames import Frame, column_names, frame_in_memory, quoted_list, wrap_frame
from prmljax.tables.keys.keys import Keys
from prmljax.tables.matching import aligned_statistics, matching_keys
from prmljax.tables.priors.base import Priors
from prmljax.tables.priors.given import GivenPriors
from prmljax.tables.readouts.readout import Readout
from prmljax.tables.statistics.key_statistics import KeyedSums, KeyStatistics
from prmljax.tables.statistics.removal import subtract
from prmljax.tables.summing.arguments import ColumnLayout, UpdateCall, vector_arguments


@dataclass(frozen=True, eq=False)
class TableState:
    """Distinct keys, a row of statistics for each, and the priors that make those posteriors."""

    keys: Keys
    statistics: KeyStatistics
    priors: Priors
    layout: ColumnLayout
    backend: str
    """The library of the frame that the table was last given."""

    @classmethod
    def start(cls, model: ConjugateModel, by: Sequence[str], classes: tuple = ()) -> Self:
        """Return a table with no data. With no key column, it has its one member already."""
        empty = jax.tree.map(lambda x: np.asarray(x)[None], model)
        keys = Keys.empty(by) if by else Keys((), 1)
        statistics = KeyStatistics.of_model(empty).take(np.arange(len(keys)))
        return cls(keys, statistics, GivenPriors(empty), ColumnLayout(classes=classes), "pandas")

    @property
    def sums(self) -> KeyedSums:
        return KeyedSums(self.keys, self.statistics, self.backend)

    @property
    def empty_model(self) -> ConjugateModel:
        """The model with no batch and no data."""
        return jax.tree.map(lambda x: x[0, ...], self.priors.empty_models)

    def read_call(self, **arguments: Any) -> UpdateCall:
        """Check the arguments of `update` or `remove`, other than the frame."""
        return UpdateCall.read(self.empty_model, self.layout, **arguments)

    def with_attributes_from(self, frame: Frame, backend: str) -> Self:
        """Record what a frame of observations says of its new keys, if the priors depend on it."""
        return replace(self, priors=self.priors.with_attributes_from(frame, backend))

    def plus(self, sums: KeyedSums, layout: ColumnLayout) -> Self:
        """Add the sums of some rows. New keys go at the end."""
        if not len(sums.keys):
            return replace(self, backend=sums.backend)
        keys, ids = self.keys.union(sums.keys, sums.backend)
        statistics = self.statistics.plus(sums.statistics, ids, len(keys))
        if len(lost := ids[~statistics.take(ids).is_finite()]):
            whose = keys.mention(np.isin(np.arange(len(keys)), lost))
            raise ValueError(f"the statistics overflow float64{whose}; rescale the data")
        return type(self)(keys, statistics, self.priors, layout, sums.backend)

    def minus(self, sums: KeyedSums) -> Self:
        """Take out the sums of rows that were added before. Every key stays."""
        sums = KeyedSums.merged([sums])
        rows = np.flatnonzero(sums.statistics.count > 0)
        ids, removed = self.keys.find(sums.keys, sums.backend)[rows], sums.take(rows)
        left = subtract(self.statistics.take(ids), removed.statistics, removed.keys)
        statistics = self.statistics.replaced(ids, left, len(self.keys))
        return replace(self, statistics=statistics, backend=sums.backend)

    def merged(self, other: Self) -> Self:
        """Add another table's data, under this table's priors."""
        if set(other.keys.names) != set(self.keys.names):
            both = f"{quoted_list(self.keys.names)} and {quoted_list(other.keys.names)}"
            raise ValueError(f"the tables have different key columns: {both}")
        ours, theirs = (self.empty_model, self.layout), (other.empty_model, other.layout)
        statistics = aligned_statistics(*ours, *theirs, other.statistics)
        backend = self.backend if len(self.keys) else other.backend
        table = replace(self, priors=self.priors.with_attributes_of(other.priors, backend))
        sums = KeyedSums(other.keys, statistics, backend)
        return table.plus(sums, self.layout.joined(other.layout))

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, keys=self.keys.take(rows), statistics=self.statistics.take(rows))

    def without_keys(self, frame: Frame) -> Self:
        """Leave out the keys that match a row of the frame, and every record of them."""
        gone, backend = matching_keys(self.keys, frame)
        left = self.take(np.flatnonzero(~gone))
        priors = self.priors.without_keys(self.keys.take(np.flatnonzero(gone)), left.keys, backend)
        return replace(left, priors=priors, backend=backend)

    def look_up(self, frame: Frame, *columns: str) -> tuple[KeyedSums, nw.DataFrame]:
        """Return the statistics of each row's key, and the frame in memory with these columns."""
        wanted = self.priors.attribute_columns
        known = column_names(wrap_frame(frame)) if wanted else ()
        attributes = [name for name in wanted if name in known]
        rows = frame_in_memory(frame, [*self.keys.names, *columns, *attributes])
        keys = Keys.read(rows, self.keys.names, keep_nulls=True)[0]
        backend = rows.implementation.value
        return KeyedSums(keys, self.statistics.take(self.keys.find(keys, backend)), backend), rows

    def readout(self, parameter: str | None = None) -> Readout:
        """Return the posterior of one unknown, by default the first, for every key."""
        return self.priors.readout(self.sums, parameter, self.term_names)

    def term_names(self, size: int) -> Sequence[str]:
        """Name the entries of a vector unknown by their classes or columns, or else number them."""
        if self.layout.classes:
            return list(map(str, self.layout.classes))
        lengths = vector_arguments(self.empty_model)
        columns = {name: tuple(map(str, range(length))) for name, length in lengths.items()}
        columns |= self.layout.names
        if "features" in columns:
            return ["intercept"] * (size - len(columns["features"])) + list(columns["features"])
        return columns["x"] if lengths.get("x") == size else list(map(str, range(size)))
