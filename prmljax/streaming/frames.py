"""Stream frames into a `KeyedModel`."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prmljax.data.table import Table
from prmljax.streaming.buffer import read_chunk
from prmljax.streaming.checkpoint import AFRESH, Checkpoint, Position
from prmljax.tables.frames import Frame, listed
from prmljax.tables.keyed import KeyedModel
from prmljax.tables.keys import Keys, at_rows
from prmljax.tables.rows import KeyedRows

_ROWS = 2**20  # that wait at the least


@dataclass(frozen=True)
class Chunk:
    """Good rows, in the terms of a `KeyedModel` and in those of its model."""

    rows: KeyedRows
    table: Table

    def __len__(self) -> int:
        return len(self.table)


class FrameBuffer:
    """A table, and the rows that are on their way into it.

    An update hashes all the table's keys, so rows wait until they outnumber those.
    """

    def __init__(self, table: KeyedModel, call: dict[str, Any]) -> None:
        if "x" not in call:
            raise TypeError("to stream into a KeyedModel, name the observations' column with x=")
        self.table, self.call, self.blank = table, call, table._priors.blanks[0]
        self.waiting: list[KeyedRows] = []
        self.rows = 0
        self.example = table._keys.take(np.arange(min(len(table), 1)))
        """A key of the kinds that later ones must have."""

    def read(self, frame: Frame) -> Chunk:
        rows = self.table._read(frame, **self.call)
        groups = at_rows(np.zeros(len(rows.keys), np.int32), rows.present)
        with rows.naming_columns():
            chunk = rows.arguments | {"groups": groups, "num_groups": 1}
            table = read_chunk(self.blank, chunk)
        # In arrays of their own, as a reader may fill the frame's again.
        keys = Keys.concat([self.example, rows.keys], rows.backend)
        own = keys.take(np.arange(len(self.example), len(keys)))
        self.example = keys.take(np.arange(min(len(keys), 1)))
        arguments = {k: np.array(x) if k in rows.names else x for k, x in rows.arguments.items()}
        return Chunk(replace(rows, frame=rows.frame.head(0), keys=own, arguments=arguments), table)

    def add(self, piece: Chunk, chunk: int) -> None:
        self.waiting.append(piece.rows)
        self.rows += len(piece)
        if self.rows >= max(_ROWS, len(self.table)):
            self.flushed()

    def after(self, position: Position, piece: Chunk) -> Position:
        position = position.after(piece.table)
        digest = position.digest or 0
        for *words, array in piece.rows.keys.saved():
            digest = zlib.crc32(array.tobytes(), zlib.crc32(ascii(words).encode(), digest))
        return position._replace(digest=digest)

    def flushed(self) -> KeyedModel:
        """The table with every row so far."""
        if self.waiting:
            self.table = self.table._plus(KeyedRows.concat(self.waiting))
            self.waiting, self.rows = [], 0
        return self.table


class TableCheckpoint(Checkpoint):
    """The file for a stream that started from a `KeyedModel`."""

    @staticmethod
    def _members(table: Any) -> Any:
        return table.model

    def _resumed(self, saved: KeyedModel) -> KeyedModel:
        ours, theirs, file = self.model._keys, saved._keys, f"the checkpoint {self.path}"
        if ours.names != theirs.names:
            both = f"{listed(theirs.names)}, not {listed(ours.names)}"
            raise ValueError(f"{file} has the key columns {both}{AFRESH}")
        if (theirs.find(ours, self.model._backend) != np.arange(len(ours))).any():
            raise ValueError(f"{file} is of a stream whose table started with other keys{AFRESH}")
        return self.model._at(np.arange(0)).merge(saved)
