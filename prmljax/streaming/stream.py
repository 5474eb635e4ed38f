"""Fold a table that is larger than memory into a model, a chunk at a time."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from prmljax.conjugate.model import ConjugateModel
from prmljax.kernels import require_concrete
from prmljax.storage.archive import FilePath
from prmljax.streaming.buffer import RowBuffer
from prmljax.streaming.checkpoint import AFRESH, Checkpoint, Position
from prmljax.streaming.frames import FrameBuffer, TableCheckpoint
from prmljax.tables.keyed import KeyedModel

M = TypeVar("M", bound=ConjugateModel | KeyedModel)


@contextmanager
def _naming_chunk(number: int) -> Iterator[None]:
    """Put the chunk's number at the start of any error that its rows cause."""
    try:
        yield
    except (ValueError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"chunk {number}: {error}") from error


def _skip_covered(buffer: Any, chunks: Iterator, covered: Position, bar: Any) -> Position:
    """Pass over the chunks that a checkpoint covers, if they are the same ones."""
    seen = Position()
    for chunk in itertools.islice(chunks, covered.chunks):
        with _naming_chunk(seen.chunks):
            seen = buffer.position_after(seen, buffer.read(chunk))
        bar.set_postfix_str(f"skipping chunk {seen.chunks} of {covered.chunks}", refresh=False)
        bar.update(0)
    if not covered.covers(seen):
        found = "other values" if seen[:2] == covered[:2] else f"{seen.chunks} of {seen.rows} rows"
        raise ValueError(
            f"the checkpoint covers {covered.chunks} chunks of {covered.rows} rows in all, but the "
            f"stream starts with {found}. To resume, give the same chunks in the same order, "
            f"from the first{AFRESH}"
        )
    bar.set_postfix_str("", refresh=False)
    bar.unpause()
    return seen


def _check_arguments(model: Any, chunks: Any, every: Any, arguments: dict[str, Any]) -> None:
    """Raise if the arguments of `stream` do not suit the kind of model."""
    keyed = isinstance(model, KeyedModel)
    if not keyed and not isinstance(model, ConjugateModel):
        raise TypeError(f"stream needs a conjugate model, not a {type(model).__name__}")
    if arguments and not keyed:
        raise TypeError(
            f"stream takes {min(arguments)}= for a KeyedModel only; put it in the chunks"
        )
    if keyed and (isinstance(chunks, Mapping) or hasattr(chunks, "columns")):
        raise TypeError("chunks must be an iterable of frames; for one frame, use `update`")
    require_concrete("stream into", model)
    if isinstance(chunks, Mapping):
        raise TypeError("chunks must be an iterable of dicts; for one dict, use `update(**chunk)`")
    if not isinstance(every, numbers.Integral) or every < 1:
        raise ValueError(f"every must be a positive number of chunks, but is {every!r}")


def stream(
    model: M,
    chunks: Iterable[Any],
    *,
    progress: bool = True,
    checkpoint: FilePath | None = None,
    every: int = 100,
    **arguments: Any,
) -> M:
    """Apply `model.update(**chunk)` for each chunk in turn, in constant memory.

    The rows are repacked into the blocks that `update` uses, so the chunks' lengths cause no
    compiling, and the next block is read while one is being summed. A bad chunk raises with its
    number and row, both from 0.

    The manual's page "Large data" has the rules for checkpoints.

    Args:
        model: A conjugate model, or a `KeyedModel`.
        chunks: Any iterable of dicts of `update`'s arguments; for a `KeyedModel`, of frames.
        progress: Show the rows so far, and the rows per second.
        checkpoint: A file to keep the model in. If it exists, the stream resumes from it: give
            the same `model` and the same `chunks`, and those that it covers are skipped.
        every: The number of chunks between checkpoints. One is also written at the end.
        **arguments: For a `KeyedModel`, those of its `update`, such as `x="clicked"`.

    Returns:
        The model or the table after the last chunk.

    >>> chunks = ({"x": [1, 0, 1][:size]} for size in (3, 1, 2))
    >>> pj.stream(pj.BernoulliModel(pj.Beta(1.0, 1.0)), chunks, progress=False).posterior()
    Beta(alpha=5., beta=3.)
    """
    _check_arguments(model, chunks, every, arguments)

    from tqdm import tqdm

    keyed = isinstance(model, KeyedModel)
    chunks, kind = iter(chunks), TableCheckpoint if keyed else Checkpoint
    file = None if checkpoint is None else kind(checkpoint, model)
    start: Any
    start, written = file.resume() if file else (model, Position())
    buffer: Any = FrameBuffer(start, arguments) if keyed else RowBuffer(start)
    position = written
    with tqdm(initial=position.rows, unit="row", unit_scale=True, disable=not progress) as bar:
        if position.chunks:
            position = written = _skip_covered(buffer, chunks, position, bar)
        for chunk in chunks:
            with _naming_chunk(position.chunks):
                rows = buffer.read(chunk)
            buffer.add(rows, position.chunks)
            if file:
                position = buffer.position_after(position, rows)
            else:  # which needs no checksums
                position = Position(position.chunks + 1)
            bar.update(len(rows))
            if file and position.chunks % every == 0:
                file.write(buffer.result(), written := position)
        result = buffer.result()
    if file and position != written:
        file.write(result, position)
    return result
