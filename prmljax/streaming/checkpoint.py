"""Save a stream's model with its position, and resume from that file."""

import itertools
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from prmljax.conjugate.growth import with_data_of
from prmljax.conjugate.model import ConjugateModel
from prmljax.data.table import Table
from prmljax.storage import archive, objects
from prmljax.storage.archive import FilePath

_CHECKED = 256  # numbers at the start of each chunk; this is part of the format
AFRESH = "; to start afresh, delete it or give another path"


class Position(NamedTuple):
    """How much of a stream has been read, with CRCs that identify those rows."""

    chunks: int = 0
    rows: int = 0
    checksum: int = 0
    """The CRC of the start of each chunk's `x`. The first release's files have only this."""
    digest: int | None = 0
    """The CRC of every value, weight and id."""

    def after(self, table: Table) -> "Position":
        """Return the position after one more chunk."""
        x = table.columns[0]
        checksum = _crc(x.flat[:_CHECKED], "<f4", self.checksum)
        arrays = [*table.columns, table.weights, table.ids]
        layout = [None if x is None else x.shape for x in arrays], table.omit
        digest = zlib.crc32(repr(layout).encode(), self.digest or 0)
        for part in table.slices():
            for values in jax.tree.leaves(part.arrays):
                digest = _crc(values, "<f8", digest)
        return Position(self.chunks + 1, self.rows + len(x), checksum, digest)

    def covers(self, seen: "Position") -> bool:
        """Return whether a checkpoint at this position holds just the rows that were `seen`."""
        return self[:3] == seen[:3] and self.digest in (None, seen.digest)


def _crc(x: np.ndarray, dtype: str, earlier: int) -> int:
    """Continue the CRC-32 `earlier` over the values, after casting them to `dtype`."""
    with np.errstate(over="ignore"):
        values = np.array(x, dtype, order="C", ndmin=1)
    values[np.isnan(values)] = 0 if dtype == "<f4" else np.nan  # a NaN has many bit patterns
    return zlib.crc32(values.data, earlier)


def _fingerprint(model: ConjugateModel) -> list[float]:
    """Return numbers that tell a model's data from other data of the same count."""
    totals = [np.asarray(x, float).ravel() for x in model.statistics.values()]
    return [float(np.nansum(abs(x) * np.sqrt(1 + np.arange(x.size)))) for x in totals]


def _total_count(model: ConjugateModel) -> float:
    return float(np.nansum(np.asarray(model.count), dtype=float))


class Checkpoint:
    """The file for a stream that started from `model`."""

    def __init__(self, path: FilePath, model: Any) -> None:
        self.path, self.model = path, model
        self.start: dict[str, Any] = {
            "start_count": _total_count(self._as_model(model)),
            "start_sums": _fingerprint(self._as_model(model)),
        }

    @staticmethod
    def _as_model(model: Any) -> ConjugateModel:
        """Return the batched conjugate model whose data identify the stream's start."""
        return model

    def _resumed(self, saved: Any) -> Any:
        """Return the file's data under the prior of the model that was given."""
        return with_data_of(saved, self.model)

    def write(self, model: Any, position: Position) -> None:
        note = position._asdict() | self.start
        objects.write(self.path, model, stream=note)

    def resume(self) -> tuple[Any, Position]:
        """Return the model with the file's data, and the position that it has reached."""
        archive.discard_drafts(self.path)
        if Path(self.path).exists():
            saved, header = objects.read(self.path)
            position, start = self._read_note(saved, header.get("stream"))
            if position.chunks:
                self._require_same_start(saved, **start)
                self.start = start
                return self._resumed(saved), position
        self.write(self.model, Position())  # so that a path that is unusable fails before any work
        return self.model, Position()

    def _read_note(self, saved: Any, note: Any) -> tuple[Position, dict[str, Any]]:
        """Return the position and the start that the file's header records."""
        try:
            chunks, rows, checksum = (int(note[k]) for k in Position._fields[:3])
            position = Position(chunks, rows, checksum, note.get("digest"))
            return position, {
                "start_count": float(note["start_count"]),
                "start_sums": note.get("start_sums"),
            }
        except (TypeError, KeyError, ValueError):
            raise ValueError(
                f"{self.path} is a saved {type(saved).__name__}, not a checkpoint of a stream"
            ) from None

    def _require_same_class(self, saved: Any, model: Any) -> None:
        if type(saved) is not type(model):
            kinds = f"a {type(saved).__name__}, not a {type(model).__name__}"
            raise ValueError(f"the checkpoint {self.path} holds {kinds}{AFRESH}")

    def _require_same_start(self, saved: Any, start_count: float, start_sums: Any) -> None:
        """Raise unless the model is the one that the stream started from, or the file's."""
        file = f"the checkpoint {self.path}"
        self._require_same_class(saved, self.model)
        saved, model = self._as_model(saved), self._as_model(self.model)
        self._require_same_class(saved, model)
        ours, theirs = model.batch_shape, saved.batch_shape
        axes = zip(ours[-2::-1], theirs[-2::-1], strict=False)
        fits = len(ours) <= len(theirs) and all(a in (1, b) for a, b in axes)
        fits &= ours[-1:] <= theirs[-1:]  # the stream may have grown it
        if saved._dim != model._dim or not fits:
            raise ValueError(
                f"{file} has the batch shape {theirs} and dimension {saved._dim}, "
                f"but the model has {ours} and {model._dim}{AFRESH}"
            )
        count, sums = self.start.values()
        if not np.isclose([start_count, _total_count(saved)], count, 1e-7, 0).any():
            raise ValueError(
                f"{file} is of a stream that started with a count of {start_count:g}, but the "
                f"model has {count:g}. To resume, pass the model that it started from{AFRESH}"
            )
        known = [sums if start_sums is None else start_sums, _fingerprint(saved)]
        # The stream may have added a statistic, as censored rows do.
        pairs = (np.transpose([*itertools.zip_longest(x, sums, fillvalue=0)]) for x in known)
        if count and not any(np.allclose(a, b, 1e-5, 0) for a, b in pairs):
            raise ValueError(f"{file} is of a stream whose model started with other data{AFRESH}")
