"""A frame's rows as the arguments of a model's `update`, with errors in the frame's terms."""

import inspect
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.data.inputs import OMIT_HINT, as_array, omits, require_concrete
from prmljax.tables.frames import Frame, column, listed, read_frame, read_names, row_name
from prmljax.tables.key_reader import decoded, gaps_of
from prmljax.tables.keys import Keys

Names = Mapping[str, tuple[str, ...]]
"""For each argument of `update`, the columns that it was given."""


def _is_number(item: Any) -> bool:
    try:
        float(item)
    except (TypeError, ValueError):
        return False
    return True


def _is_scalar(x: Any) -> bool:
    return not isinstance(x, str) and (isinstance(x, numbers.Real) or getattr(x, "ndim", 1) == 0)


def _numbers(frame: nw.DataFrame, name: str) -> np.ndarray:
    series = column(frame, name)
    try:
        return as_array(name, series.to_native())
    except ValueError:
        items, rows = series.to_list(), np.flatnonzero(~gaps_of(decoded(series))).tolist()
        if not rows:
            return np.full(len(series), np.nan, np.float32)
        # The cell that kept a reader of text from making the column numeric, if there is one.
        odd = (i for i in rows if not _is_number(items[i]))
        row = next(odd, next((i for i in rows if isinstance(items[i], str)), rows[0]))
        if series.dtype.is_temporal():
            cure = "divide a time span by its unit first"
        elif _is_number(items[row]):
            cure = "cast the column to numbers"
        else:
            cure = "first map each label to a number, or to null"
        raise ValueError(
            f"the column {name!r} must hold numbers, but {row_name(frame, row)} is "
            f"{items[row]!r}; {cure}"
        ) from None


def _read_arguments(model: ConjugateModel, given: dict[str, Any], earlier: Names) -> Names:
    """A vector's columns come in the order that they had the first time."""
    known = inspect.signature(model.update).parameters
    for name in given.keys() & {"groups", "num_groups"}:
        raise TypeError(f"a KeyedModel takes no {name}=, as its key columns give the groups")
    if not any(p.kind == p.VAR_KEYWORD for p in known.values()):
        takes = [k for k in known if k not in ("groups", "num_groups")]
        for name in given.keys() - known.keys():
            raise TypeError(f"{type(model).__name__} takes no {name}=; it takes {listed(takes)}")
        for name in (k for k in takes if known[k].default is known[k].empty and k not in given):
            raise TypeError(f"{type(model).__name__} needs {name}=")
    plain = {k for k, x in given.items() if k != "x" and _is_scalar(x)}
    names = {k: read_names(k, x) for k, x in given.items() if k not in plain}
    for name, columns in names.items():
        if name not in vector_arguments(model) and len(columns) > 1:
            kind = type(model).__name__
            raise ValueError(f"{name} of {kind} is one column, but was given {listed(columns)}")
        if set(earlier.get(name, columns)) != set(columns):
            raise ValueError(
                f"{name} must name the table's columns {listed(earlier[name])}, "
                f"but names {listed(columns)}"
            )
    return {name: earlier.get(name, columns) for name, columns in names.items()}


def vector_arguments(model: ConjugateModel) -> dict[str, int]:
    """The arguments of `update` whose rows are vectors, and their lengths."""
    pairs = zip(model._schema.columns, model._column_events, strict=False)
    return {name: event[-1] for (name, _), event in pairs if event}


@dataclass(frozen=True, eq=False)
class KeyedRows:
    frame: nw.DataFrame
    keys: Keys
    """Of the rows that are `present`. The others have a null key, and are skipped."""
    present: np.ndarray
    arguments: dict[str, Any]
    names: Names

    @classmethod
    def read(
        cls, given: Frame, by: tuple[str, ...], model: ConjugateModel, earlier: Names, **call: Any
    ) -> Self:
        """`call` has the arguments of `KeyedModel.update`."""
        frame, missing = read_frame(given), call.pop("missing", "raise")
        arguments = {k: x for k, x in call.items() if x is not None or k == "x"}
        require_concrete("update a KeyedModel with", arguments)
        names = _read_arguments(model, arguments, earlier)
        keys, present = Keys.read(frame, by)
        for name, columns in names.items():
            arrays = [_numbers(frame, each) for each in columns]
            stack = name in vector_arguments(model) and arrays[0].ndim == 1
            arguments[name] = np.stack(arrays, -1) if stack else arrays[0]
            if stack and (size := vector_arguments(model)[name]) != len(columns):
                raise ValueError(
                    f"{name} needs {size} column{'s' * (size > 1)}, but names {listed(columns)}"
                )
        if not omits(missing) and not present.all():
            lost = ~present & (arguments.get("weights", 1) != 0)
            for row in np.flatnonzero(lost)[:1].tolist():
                name = next(k for k in by if gaps_of(decoded(frame[k]))[row])
                place = row_name(frame, row)
                raise ValueError(f"the key column {name!r} has a gap in {place}{OMIT_HINT}")
        return cls(frame, keys, present, arguments | {"missing": missing}, names)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Of good rows that were read with the same arguments."""
        last = parts[-1]
        keys = Keys.concat([part.keys for part in parts], last.backend)
        present = np.concatenate([part.present for part in parts])
        filled = [part for part in parts if len(part.present)] or [last]
        columns = {k: np.concatenate([part.arguments[k] for part in filled]) for k in last.names}
        return cls(last.frame, keys, present, last.arguments | columns, last.names)

    @property
    def backend(self) -> str:
        return self.frame.implementation.value

    @contextmanager
    def naming_columns(self) -> Iterator[None]:
        """A model speaks of `x[3]`, where the user knows a column and a row."""
        try:
            yield
        except ValueError as error:
            name, rule, place, found = getattr(error, "offence", ("", "", (), ""))
            if name not in self.names or not place:
                raise
            columns, row = self.names[name], row_name(self.frame, place[0])
            if len(place) > 1 and len(columns) > 1:
                columns = columns[place[1] : place[1] + 1]
            subject = f"the column{'s' * (len(columns) > 1)} {listed(columns)}"
            raise ValueError(f"{subject} must be {rule}, but {row} is {found}") from None
