"""A saved model, and how far into its stream it has got."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prmljax.conjugate.model import ConjugateModel, with_data_of
from prmljax.data.inputs import cast
from prmljax.storage import archive, objects
from prmljax.storage.archive import FilePath

_CHECKED = 256  # numbers at the start of each chunk; this is part of the format
AFRESH = "; to start afresh, delete it or give another path"


class Position(NamedTuple):
    chunks: int = 0
    rows: int = 0
    checksum: int = 0
    """It tells other chunks of the same lengths apart, or the same ones in another order."""

    def after(self, x: np.ndarray) -> "Position":
        first = cast(x.flat[:_CHECKED], np.dtype("<f4"))
        first[np.isnan(first)] = 0  # a NaN has many bit patterns
        return Position(self.chunks + 1, self.rows + len(x), zlib.crc32(first, self.checksum))


def _total_count(model: ConjugateModel) -> float:
    return float(np.nansum(np.asarray(model.count), dtype=float))


class Checkpoint:
    """The file for a stream that started from `model`."""

    def __init__(self, path: FilePath, model: ConjugateModel) -> None:
        self.path, self.model, self.start_count = path, model, _total_count(model)

    def write(self, model: ConjugateModel, position: Position) -> None:
        note = position._asdict() | {"start_count": self.start_count}
        objects.write(self.path, model, stream=note)

    def resume(self) -> tuple[Any, Position]:
        """The model with the data that the file covers, and where to go on."""
        archive.discard_drafts(self.path)
        if Path(self.path).exists():
            saved, header = objects.read(self.path)
            position, start_count = self._read_note(saved, header.get("stream"))
            if position.chunks:
                self._require_same_start(saved, start_count)
                self.start_count = start_count
                return with_data_of(saved, self.model), position
        self.write(self.model, Position())  # so that a path that is unusable fails before any work
        return self.model, Position()

    def _read_note(self, saved: Any, note: Any) -> tuple[Position, float]:
        try:
            return Position(*(int(note[k]) for k in Position._fields)), float(note["start_count"])
        except (TypeError, KeyError, ValueError):
            raise ValueError(
                f"{self.path} is a saved {type(saved).__name__}, not a checkpoint of a stream"
            ) from None

    def _require_same_start(self, saved: Any, start_count: float) -> None:
        """The model must be the one that the stream started from, or the file's own."""
        model, file = self.model, f"the checkpoint {self.path}"
        if type(saved) is not type(model):
            raise ValueError(
                f"{file} holds a {type(saved).__name__}, not a {type(model).__name__}{AFRESH}"
            )
        ours, theirs = model.batch_shape, saved.batch_shape
        pairs = zip(ours[::-1], theirs[::-1], strict=False)
        fits = len(ours) <= len(theirs) and all(a in (1, b) for a, b in pairs)
        if saved._dim != model._dim or not fits:
            raise ValueError(
                f"{file} has the batch shape {theirs} and dimension {saved._dim}, "
                f"but the model has {ours} and {model._dim}{AFRESH}"
            )
        if not np.isclose([start_count, _total_count(saved)], self.start_count, 1e-7, 0).any():
            raise ValueError(
                f"{file} is of a stream that started with a count of {start_count:g}, but the "
                f"model has {self.start_count:g}. To resume, pass the model that it started "
                f"from{AFRESH}"
            )
