"""Choose where a frame's rows are grouped and summed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.tables.frames import Frame, collect, frame_in_memory, holds_numbers, wrap_frame
from prmljax.tables.keys.keys import Keys
from prmljax.tables.keys.numbering import is_dense
from prmljax.tables.statistics.key_statistics import KeyedSums, sums_for
from prmljax.tables.summing.arguments import UpdateCall
from prmljax.tables.summing.in_engine import Query, needs_pivots
from prmljax.tables.summing.in_memory import CheckedRows

_BATCH = 2**18  # rows that a user's model gets at a time
_WORTH_A_QUERY = 2**14  # the fewest rows that Polars sums sooner than NumPy does


def group_and_sum(given: Frame, by: Sequence[str], call: UpdateCall) -> KeyedSums:
    """Sum a frame's rows by key.

    An engine sums its own rows. Those of pandas and Arrow are already arrays, which NumPy sums
    sooner than either does.
    """
    frame = wrap_frame(given, [*by, *call.columns])
    built_in = sums_for(call.model).built_in
    if isinstance(frame, nw.LazyFrame):
        return Query(frame, by, call).run().sorted() if built_in else _sum_batches(frame, by, call)
    if built_in and _suits_polars(frame, by, call):
        order = nw.generate_temporary_column_name(8, frame.columns)
        numbered = nw.from_native(frame.to_native().lazy().with_row_index(order))
        with suppress(ValueError):  # the rows are read again below, to name the bad one
            return Query(numbered, by, call, order).run()
    return CheckedRows.read(frame, by, call).summed()


def _suits_polars(frame: nw.DataFrame, by: Sequence[str], call: UpdateCall) -> bool:
    """Return whether this is a Polars frame that its own engine sums sooner than NumPy."""
    if not frame.implementation.is_polars() or len(frame) < _WORTH_A_QUERY or needs_pivots(call):
        return False
    dtypes = frame.schema
    if len(by) == 1 and dtypes[by[0]].is_integer():  # NumPy then needs no hashing
        least, most = frame[by[0]].min(), frame[by[0]].max()
        if least is None or is_dense(least, most, len(frame) // 8):
            return False
    numbers = call.layout.classes or all(holds_numbers(dtypes[name]) for name in call.columns)
    return bool(numbers) and all(dtypes[name] != nw.Object for name in by)


def _batches(frame: nw.LazyFrame) -> Iterator[Any]:
    """Yield a lazy frame's rows as frames in memory, for which Narwhals has no call."""
    native, engine = frame.to_native(), frame.implementation
    if engine.is_polars():
        yield from native.collect_batches(chunk_size=_BATCH)
    elif engine.is_duckdb():
        yield from native.to_arrow_reader(_BATCH)
    elif engine.is_ibis():  # Ibis 12 cannot stream batches from DuckDB 2, its default backend
        yield from native.to_pyarrow().to_batches(_BATCH)
    else:
        empty, rows = collect(frame.head(0)).to_native(), native.toLocalIterator()
        while batch := [row.asDict() for row in islice(rows, _BATCH)]:
            yield empty.from_pylist(batch, empty.schema)


def _row_of_key(frame: nw.DataFrame, by: Sequence[str], row: int) -> str:
    """Name a row of a batch by its key, as its position in a lazy frame means nothing."""
    key = Keys.read(frame[row : row + 1], by, keep_nulls=True)[0]
    return f"a row of the key {key.listing()}" if by else "a row"


def _sum_batches(frame: nw.LazyFrame, by: Sequence[str], call: UpdateCall) -> KeyedSums:
    """Sum a lazy frame for a user's model, whose terms are JAX code that no engine can run."""
    frame = frame.select(*dict.fromkeys([*by, *call.columns]))
    parts: list[KeyedSums] = []
    for batch in map(frame_in_memory, _batches(frame)):
        parts.append(CheckedRows.read(batch, by, call, partial(_row_of_key, batch, by)).summed())
        sizes = np.array([len(part.keys) for part in parts])
        if sizes[1:].sum() > max(sizes[0], _BATCH):
            parts = [KeyedSums.merged(parts)]
    parts = parts or [CheckedRows.read(collect(frame.head(0)), by, call).summed()]
    return KeyedSums.merged(parts).sorted()
