"""Check and sum the rows of a frame that is in memory, with errors in the frame's terms."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np

from prmljax.data.constraints import Each, Interval, nonnegative, sample_size
from prmljax.data.inputs import OMIT_HINT
from prmljax.tables.batches import on_device
from prmljax.tables.frames import quoted_list, row_name
from prmljax.tables.keys.keys import Keys
from prmljax.tables.keys.numbering import spread_ids
from prmljax.tables.keys.reading import RowNamer, decode_categories, missing_rows
from prmljax.tables.statistics.by_id import sum_by, sum_terms
from prmljax.tables.statistics.key_statistics import KeyedSums, KeyStatistics, sums_for
from prmljax.tables.statistics.sums import ClassSums, MomentSums, NamedArrays
from prmljax.tables.summing.arguments import UpdateCall, name_columns, vector_arguments
from prmljax.tables.summing.values import class_codes, read_numbers

_CLASSES_HINT = ", or give the table `classes`"
KEEP_HINT = f"{OMIT_HINT}, or missing='keep' to make null a key"


def _all_within(x: np.ndarray, rule: Any) -> bool:
    """Return true if the two extremes show that every value keeps a rule."""
    rule = rule.base if isinstance(rule, Each) else rule
    if not isinstance(rule, Interval) or not x.size:
        return False
    whole = not rule.integer or x.dtype.kind in "biu" or (x == np.floor(x)).all()
    return bool(whole and np.all(rule.contains(np.array([x.min(), x.max()], float))))


@dataclass(frozen=True, eq=False)
class CheckedRows:
    """A frame's keys, and its values as NumPy arrays that have passed every check."""

    call: UpdateCall
    backend: str
    keys: Keys
    """The keys of the rows that are `present`."""
    present: np.ndarray
    """Which rows have a key. The others have a null one, and are skipped."""
    columns: tuple[np.ndarray, ...]
    """The values, in the order of the call's schema. One number for all the rows has shape ()."""
    weights: np.ndarray | None
    skipped: np.ndarray | None
    """Which rows have a missing value or no weight, or None if no row has."""

    @classmethod
    def read(
        cls, frame: nw.DataFrame, by: Sequence[str], call: UpdateCall, where: RowNamer | None = None
    ) -> Self:
        """Read and check the rows. `where` names a bad one, by default by its position."""
        where, vectors = where or partial(row_name, frame), vector_arguments(call.model)
        keys, present = Keys.read(frame, by, keep_nulls=call.missing == "keep")
        values = {name: np.asarray(x) for name, x in call.numbers.items()}
        for name, columns in call.names.items():
            if name == "x" and call.layout.classes:
                values[name] = class_codes(frame, columns[0], call.layout.classes)
            else:
                values[name] = read_numbers(frame, columns, name in vectors, where, _CLASSES_HINT)
            if values[name].shape[1:][-1:] != ((vectors[name],) if name in vectors else ()):
                if name in vectors:
                    call.require_length(name)
                shape = values[name].shape[1:]
                raise ValueError(f"{name_columns(columns)} has cells of the wrong shape, {shape}")
        weights = values.get("weights")
        if not call.omit and not present.all():
            gaps = ~present if weights is None else ~present & (weights != 0)
            if gaps.any():
                row = int(gaps.argmax())
                name = next(k for k in by if missing_rows(decode_categories(frame[k]))[row])
                raise ValueError(f"the key column {name!r} has a gap in {where(row)}{KEEP_HINT}")
        arrays = tuple(values[name] for name, _ in call.schema.columns)
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            skipped = _check_rows(frame, call, arrays, weights, present, where)
        return cls(call, frame.implementation.value, keys, present, arrays, weights, skipped)

    def __len__(self) -> int:
        return len(self.present)

    def summed(self) -> KeyedSums:
        """Sum the rows by key, with the keys in order of first appearance."""
        keys, ids = self.keys.distinct(self.backend)
        ids, weights = spread_ids(ids, self.present), self.weights
        columns = self.call.schema.used(self.columns, weights)
        weights = None if weights is None else np.broadcast_to(weights, ids.shape)
        if self.skipped is not None:
            rows = np.flatnonzero(~self.skipped)
            ids, weights, columns = jax.tree.map(
                lambda x: x[rows] if x.ndim else x, (ids, weights, columns)
            )
        with np.errstate(over="ignore", invalid="ignore"):
            arrays = statistics_by_id(self.call, ids, len(keys), weights, columns)
        return KeyedSums(keys, KeyStatistics(sums_for(self.call.model), arrays), self.backend)


def _check_rows(
    frame: nw.DataFrame,
    call: UpdateCall,
    columns: tuple,
    weights: Any,
    present: np.ndarray,
    where: RowNamer,
) -> np.ndarray | None:
    """Raise for the first bad row. Return which rows are skipped, or None if none is."""
    schema = call.schema
    rules = [rule for _, rule in schema.columns]
    rules.append(sample_size if schema.summarised else nonnegative)
    pairs = zip((*columns, weights), rules, strict=True)
    good = present.all() and all(x is None or _all_within(x, rule) for x, rule in pairs)
    if good and (not schema.relation or schema.relation[1](*columns).all()):
        return None
    columns, weights = jax.tree.map(lambda x: np.asarray(x, float), (columns, weights))
    skipped = ~present | schema.skipped(columns, weights, call.omit)
    arguments = [*(name for name, _ in schema.columns), "weights"]
    for number, rule, ok in schema.tests(columns, weights):
        if (bad := ~(np.asarray(ok) | skipped)).any():
            argument, values = arguments[number], (*columns, weights)[number]
            if argument not in call.names:
                raise ValueError(f"{argument} must be {rule}, but is {values}")
            if argument == "x" and call.layout.classes:
                rule = f"one of {quoted_list(call.layout.classes)}"
            raise _row_error(frame, call.names[argument], rule, values, int(bad.argmax()), where)
    return skipped


def _row_error(
    frame: nw.DataFrame, names: tuple, rule: Any, values: np.ndarray, row: int, where: RowNamer
) -> ValueError:
    """Return the error for a row of `values`, read from the columns `names`, that breaks a rule."""
    value = values[row]
    if isinstance(rule, Each) and len(names) == len(value):  # so one column is at fault
        entry = int(np.argmin(rule.base.contains(value)))
        names, value, rule = names[entry : entry + 1], value[entry], rule.base
    cell = frame[names[0]][row : row + 1].to_list()[0] if value.ndim == 0 else value
    found = repr(cell) if isinstance(cell, str) else cell
    found = f"nan{OMIT_HINT}" if np.isnan(value).any() else found
    return ValueError(f"{name_columns(names)} must be {rule}, but {where(row)} is {found}")


def statistics_by_id(
    call: UpdateCall, ids: np.ndarray, size: int, weights: Any, columns: tuple
) -> NamedArrays:
    """Return the statistics of good rows, for the ids from 0 up to `size`."""
    sums = sums_for(call.model)
    entries = [list(x.T) if x.ndim == 2 else x for x in columns]
    if isinstance(sums, MomentSums):
        stats = sums.of_rows(ids, size, weights, sums.variables(*entries))
        if call.schema.summarised:
            stats["scatter"] += sum_by(ids, size, (weights - 1.0) * columns[-1].astype(float))
        return stats
    if isinstance(sums, ClassSums):
        classes = call.model._dim
        cells = ids * np.intp(classes) + columns[0].astype(np.intp)
        counts = sum_by(cells, size * classes, weights).reshape(size, classes)
        return {"count": counts.sum(1), "counts": counts}
    if not sums.built_in:
        given = dict(zip((name for name, _ in call.schema.columns), columns, strict=True))
        model = on_device(call.model).update(**given, weights=weights, groups=ids, num_groups=size)
        return KeyStatistics.of_model(model).arrays | {"count": sum_by(ids, size, weights)}

    def terms(_: Any, w: Any, entries: list) -> OrderedDict:
        each = OrderedDict(count=1.0, **sums.terms(w is not None, *entries))
        return each if w is None else jax.tree.map(lambda x: w * x, each)

    found = sum_terms(ids, size, terms, weights, entries).items()
    return sums.finish({k: np.stack(x, -1) if isinstance(x, list) else x for k, x in found})
