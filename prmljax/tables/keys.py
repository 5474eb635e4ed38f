"""The keys of a table, matched by the hashing of the frame's own library."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.tables.frames import column, listed
from prmljax.tables.key_column import KeyColumn
from prmljax.tables.key_reader import read_columns


def _factorize(series: nw.Series) -> np.ndarray:
    """Ids from 0, in order of first appearance.

    Each library has its own call, as a join or a window through Narwhals takes two to six times
    as long on pandas and Arrow.
    """
    x = series.to_native()
    if series.implementation.is_pandas():
        return x.factorize()[0]
    if series.implementation.is_pyarrow():
        return np.concatenate([part.indices for part in x.dictionary_encode().chunks])
    numbered = series.alias("key").to_frame().with_row_index("row")
    first = numbered.select(nw.col("row").min().over("key"))["row"].to_numpy()
    return (np.cumsum(first == np.arange(len(x), dtype=first.dtype), dtype=np.int32) - 1)[first]


def first_rows(ids: np.ndarray) -> np.ndarray:
    """Where each of the ids that `factorize` gives first appears."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(ids), prepend=np.int32(-1)))


@dataclass(frozen=True, eq=False)
class Keys:
    """Rows of one or more key columns."""

    columns: tuple[KeyColumn, ...]

    @classmethod
    def empty(cls, names: Sequence[str]) -> Self:
        return cls(tuple(map(KeyColumn, names)))

    @classmethod
    def read(cls, frame: nw.DataFrame, names: Sequence[str]) -> tuple[Self, np.ndarray]:
        """The keys of the rows that have no null among them, and which rows those are."""
        columns, gaps = read_columns([column(frame, name) for name in names])
        return cls(tuple(columns)), ~np.logical_or.reduce(gaps)

    @classmethod
    def concat(cls, parts: Sequence[Self], backend: str) -> Self:
        """The parts have the same columns, in any order."""
        by_column = zip(*(part.select(parts[0].names).columns for part in parts), strict=True)
        return cls(tuple(KeyColumn.concat(columns, backend) for columns in by_column))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(c.name for c in self.columns)

    def __len__(self) -> int:
        return len(self.columns[0])

    def select(self, names: Sequence[str]) -> Self:
        return type(self)(tuple(self.columns[self.names.index(name)] for name in names))

    def take(self, rows: np.ndarray) -> Self:
        if not len(rows):
            return self.empty(self.names)
        return type(self)(tuple(c.take(rows) for c in self.columns))

    def series(self, backend: str) -> dict[str, nw.Series]:
        return {c.name: c.series(backend) for c in self.columns}

    def labels(self, most: int) -> list[Any]:
        """For each of the first rows, its one key or a tuple of them."""
        each = [c.labels(most) for c in self.columns]
        return each[0] if len(each) == 1 else list(zip(*each, strict=True))

    def some(self, most: int = 5) -> str:
        """The first rows, for a message."""
        return listed(self.labels(most), len(self))

    def factorize(self, backend: Any) -> np.ndarray:
        """Each row's id from 0, in order of first appearance."""
        if not len(self):
            return np.zeros(0, np.int32)
        ids, *others = (_factorize(c.hashable(backend)) for c in self.columns)
        for more in others:  # one at a time, as a product of all their sizes could overflow
            pairs = ids.astype(np.int64) * (int(more.max()) + 1) + more
            ids = _factorize(nw.new_series("pair", pairs, backend=backend))
        return ids.astype(np.int32, copy=False)

    def union(self, other: Self, backend: str) -> tuple[Self, np.ndarray]:
        """These distinct keys and then the new ones of `other`; and where each of its rows is."""
        both = self.concat([self, other], backend)
        ids = both.factorize(backend)
        return both.take(first_rows(ids)), ids[len(self) :]

    def find(self, other: Self, backend: str) -> np.ndarray:
        """Where each row of `other` is among these distinct keys, or −1."""
        ids = self.concat([self, other], backend).factorize(backend)[len(self) :]
        return np.where(ids < len(self), ids, -1)

    def saved(self) -> tuple[tuple, ...]:
        return tuple(c.saved() for c in self.columns)

    @classmethod
    def from_saved(cls, parts: tuple[tuple, ...]) -> Self:
        columns = tuple(KeyColumn.from_saved(*part) for part in parts)
        if len(set(map(len, columns))) != 1:
            raise ValueError("its key columns differ in length")
        return cls(columns)


def at_rows(ids: np.ndarray, present: np.ndarray) -> np.ndarray:
    """The ids of the rows that are present, with −1 for the others."""
    if len(ids) == len(present):
        return ids
    full = np.full(len(present), -1, np.int32)
    full[present] = ids
    return full
