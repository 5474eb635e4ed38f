"""The keys of a table or of a frame: rows of key columns, which are matched by value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.tables.frames import get_column, quoted_list
from prmljax.tables.keys.column import KeyColumn
from prmljax.tables.keys.concatenation import concat_columns
from prmljax.tables.keys.numbering import column_ids, first_rows, pair_ids
from prmljax.tables.keys.reading import read_columns


@dataclass(frozen=True, eq=False)
class Keys:
    """Rows of key columns. With no column, all the rows have the same key.

    A `backend` is the name of the library whose hash table is used to match the keys.
    """

    columns: tuple[KeyColumn, ...]
    rows: int = 0
    """The number of rows, which is read only if there is no column."""

    @classmethod
    def empty(cls, names: Sequence[str]) -> Self:
        return cls(tuple(map(KeyColumn, names)))

    @classmethod
    def read(
        cls, frame: nw.DataFrame, names: Sequence[str], *, keep_nulls: bool = False
    ) -> tuple[Self, np.ndarray]:
        """Return the keys of the rows that have no null among them, and which rows those are.

        With `keep_nulls`, null and NaN are one key of each column, and every row is present.
        """
        if not names:
            return cls((), len(frame)), np.ones(len(frame), bool)
        columns, present = read_columns([get_column(frame, name) for name in names], keep_nulls)
        return cls(tuple(columns)), present

    @classmethod
    def concat(cls, parts: Sequence[Self], backend: str) -> Self:
        """Lay the rows end to end. The parts must have the same columns, in any order."""
        by_column = zip(*(part.select(parts[0].names).columns for part in parts), strict=True)
        return cls(tuple(concat_columns(c, backend) for c in by_column), sum(map(len, parts)))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(c.name for c in self.columns)

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else self.rows

    def select(self, names: Sequence[str]) -> Self:
        return type(self)(tuple(self.columns[self.names.index(name)] for name in names), len(self))

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(tuple(c.take(rows) for c in self.columns), len(rows))

    def series(self, backend: str) -> dict[str, nw.Series]:
        return {c.name: c.series(backend) for c in self.columns}

    def labels(self, most: int) -> list[Any]:
        """Return the first `most` keys for display, as tuples if there are several columns."""
        each = [c.labels(most) for c in self.columns]
        return each[0] if len(each) == 1 else list(zip(*each, strict=True))

    def label(self, row: Any) -> Any:
        """Return one row's key for display."""
        return self.take(np.array([row])).labels(1)[0]

    def listing(self, most: int = 5) -> str:
        """Write the first keys, and the number of the rest, for a message."""
        return quoted_list(self.labels(most), len(self))

    def mention(self, chosen: np.ndarray) -> str:
        """Write " for the keys ..." about the rows where `chosen` is true, for a message."""
        keys = self.take(np.flatnonzero(chosen))
        return f" for the key{'s' * (len(keys) > 1)} {keys.listing()}" * bool(self.columns)

    def factorize(self, backend: Any) -> np.ndarray:
        """Return each row's id. Distinct keys are numbered from 0, as they first appear."""
        if not len(self) or not self.columns:
            return np.zeros(len(self), np.int32)
        ids, *others = (column_ids(c, backend) for c in self.columns)
        for more in others:  # one at a time, as a product of all their sizes could overflow
            ids = pair_ids(ids, more, backend)
        return ids.astype(np.int32, copy=False)

    def distinct(self, backend: Any) -> tuple[Self, np.ndarray]:
        """Return each key once, as they first appear, and each row's index among those."""
        ids = self.factorize(backend)
        return self.take(first_rows(ids)), ids

    def sort_order(self, backend: str) -> np.ndarray:
        """Return the indices that sort the rows by their values, with nulls last."""
        ranks: list[Any] = []
        for column in self.columns:
            values = column.values
            if not isinstance(values, np.ndarray):
                values = column.hashable(backend).rank("dense").to_numpy() if len(values) else []
            elif values.dtype == object:
                values = np.unique(values, return_inverse=True)[1]
            filled = np.zeros(len(column), np.asarray(values).dtype)
            filled[~column.is_null()] = values
            ranks += [filled] if column.nulls is None else [column.nulls, filled]
        if not ranks:
            return np.arange(len(self))
        return np.argsort(ranks[0]) if len(ranks) == 1 else np.lexsort(ranks[::-1])

    def union(self, other: Self, backend: str) -> tuple[Self, np.ndarray]:
        """Append the new keys of `other` to these, which must be distinct.

        It returns all the keys, and the index among them of each row of `other`.
        """
        keys, ids = self.concat([self, other], backend).distinct(backend)
        return keys, ids[len(self) :]

    def find(self, other: Self, backend: str) -> np.ndarray:
        """Return the index of each row of `other` among these distinct keys, or −1."""
        ids = self.concat([self, other], backend).factorize(backend)[len(self) :]
        return np.where(ids < len(self), ids, -1)

    def saved(self) -> tuple[tuple, ...]:
        return tuple(c.saved() for c in self.columns)

    @classmethod
    def from_saved(cls, parts: tuple[tuple, ...]) -> Self:
        columns = tuple(KeyColumn.from_saved(*part) for part in parts)
        if len(set(map(len, columns))) > 1:
            raise ValueError("its key columns differ in length")
        return cls(columns, 1)
