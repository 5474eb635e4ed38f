"""Users' frames on their way in and out, through Narwhals."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

Frame = Any
"""A frame of pandas or Polars, or a table or a record batch of Arrow."""

LIBRARIES = "pandas", "polars", "pyarrow"


def library_of(x: Any) -> str:
    return type(x).__module__.partition(".")[0]


def read_backend(backend: Any) -> str:
    name = getattr(backend, "__name__", backend)
    name = "pyarrow" if name == "arrow" else name
    if name not in LIBRARIES:
        raise ValueError(f"backend must be one of {listed(LIBRARIES)}, but is {backend!r}")
    return name


def read_frame(frame: Frame) -> nw.DataFrame:
    if library_of(frame) == "pyarrow" and type(frame).__name__ == "RecordBatch":
        return nw.from_arrow(frame, backend="pyarrow")
    if library_of(frame) == "pandas" and hasattr(frame, "assign"):  # a groupby's keys are its index
        levels = (k for k in frame.index.names if isinstance(k, str) and k not in frame.columns)
        frame = frame.assign(**{k: frame.index.get_level_values(k) for k in levels})
    found = nw.from_native(frame, pass_through=True)
    if not isinstance(found, nw.DataFrame) or found.implementation.value not in LIBRARIES:
        hint = "; call its `collect()` first" * hasattr(frame, "collect")
        kind = type(frame).__name__
        raise TypeError(f"frame must be a frame of pandas, Polars or Arrow, not a {kind}{hint}")
    return found


def read_names(argument: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not names or not all(isinstance(name, str) for name in names):
        kind = repr(given) if isinstance(given, list | tuple) else f"a {type(given).__name__}"
        raise TypeError(f"{argument} must be the name of a column, or a list of names, not {kind}")
    if len(set(names)) < len(names):
        raise ValueError(f"{argument} names the column {max(names, key=names.count)!r} twice")
    return names


def listed(items: Sequence[Any], total: int = 0) -> str:
    """For a message. `total` counts the items, if these are only the first."""
    shown = items[:50]
    left = max(total, len(items)) - len(shown)
    return (", ".join(map(repr, shown)) or "none") + f" and {left:,} more" * (left > 0)


def column(frame: nw.DataFrame, name: str) -> nw.Series:
    if name not in frame.columns:
        raise ValueError(f"the frame has no column {name!r}; it has {listed(frame.columns)}")
    return frame.get_column(name)


def row_name(rows: nw.DataFrame | nw.Series, row: int) -> str:
    """Its position from 0, with its label if a pandas index gives it another."""
    index = nw.maybe_get_index(rows)
    label = row if index is None else index[row : row + 1].tolist()[0]
    return f"row {row}" + f" (index {label!r})" * (repr(label) != repr(int(row)))


def to_frame(columns: Mapping[str, Any], backend: str) -> Frame:
    """From series of that library, and from arrays, whose NaN becomes a null."""

    def series(name: str, x: Any) -> nw.Series:
        if isinstance(x, nw.Series):
            return x
        made = nw.new_series(name, np.array(x), backend=backend)  # type: ignore[arg-type]
        return made.fill_nan(None) if x.dtype.kind == "f" and np.isnan(x).any() else made

    made = {name: series(name, x).to_native() for name, x in columns.items()}
    return nw.from_dict(made, backend=backend).to_native()  # type: ignore[arg-type]
