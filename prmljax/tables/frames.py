"""Take users' frames in, and give results back, through Narwhals."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

Frame = Any
"""A frame of pandas, Polars or Arrow; or a lazy one of Polars, DuckDB, PySpark or Ibis."""

LIBRARIES = "pandas", "polars", "pyarrow"
_ENGINES = "polars", "duckdb", "ibis", "pyspark", "pyspark[connect]"


def library_of(x: Any) -> str:
    """Return the name of the package that defines the type of `x`, without importing any."""
    return type(x).__module__.partition(".")[0]


def read_backend(backend: Any) -> str:
    """Return the name of the library that a user gave as `backend`, by name or as a module."""
    name = getattr(backend, "__name__", backend)
    name = "pyarrow" if name == "arrow" else name
    if name not in LIBRARIES:
        raise ValueError(f"backend must be one of {quoted_list(LIBRARIES)}, but is {backend!r}")
    return name


def _without_repeats(frame: Frame, used: Sequence[str]) -> Frame:
    """Leave out the columns of pandas or Arrow that share a name, as Narwhals refuses them."""
    names = list(frame.columns if library_of(frame) == "pandas" else frame.column_names)
    if len(set(names)) == len(names):
        return frame
    for name in used:
        if names.count(name) > 1:
            raise ValueError(f"the frame has {names.count(name)} columns called {name!r}")
    kept = [i for i, name in enumerate(names) if names.count(name) == 1]
    return frame.iloc[:, kept] if library_of(frame) == "pandas" else frame.select(kept)


def _require_columns(used: Sequence[str], names: Sequence[str]) -> None:
    if lacking := [name for name in used if name not in names]:
        raise ValueError(f"the frame has no column {lacking[0]!r}; it has {quoted_list(names)}")


def wrap_frame(frame: Frame, used: Sequence[str] = ()) -> nw.DataFrame | nw.LazyFrame:
    """Wrap a user's frame for Narwhals, and check that it has the columns that are `used`.

    The named levels of a pandas index count as columns. A lazy frame stays lazy.
    """
    found: Any = frame
    if library_of(frame) == "pyarrow" and hasattr(frame, "column_names"):
        found = _without_repeats(frame, used)
        if type(frame).__name__ == "RecordBatch":
            found = nw.from_arrow(found, backend="pyarrow")
    if library_of(frame) == "pandas" and hasattr(frame, "assign"):  # a groupby's keys are its index
        levels = (k for k in frame.index.names if isinstance(k, str) and k not in frame.columns)
        index = {k: frame.index.get_level_values(k) for k in levels}
        found = _without_repeats(frame.assign(**index) if index else frame, used)
    found = nw.from_native(found, pass_through=True)
    known = LIBRARIES if isinstance(found, nw.DataFrame) else _ENGINES
    is_frame = isinstance(found, nw.DataFrame | nw.LazyFrame)
    if not is_frame or found.implementation.value not in known:
        raise TypeError(
            "frame must be a frame of pandas, Polars, Arrow, DuckDB, PySpark or Ibis, "
            f"not a {type(frame).__name__}"
        )
    _require_columns(used, column_names(found))
    return found


def column_names(frame: nw.DataFrame | nw.LazyFrame) -> list[str]:
    """Return the names of a frame's columns, without the warning that lazy Polars would give."""
    lazy_polars = isinstance(frame, nw.LazyFrame) and frame.implementation.is_polars()
    return frame.collect_schema().names() if lazy_polars else frame.columns


def collect(frame: nw.LazyFrame) -> nw.DataFrame:
    """Run a query. Polars streams it, so that its input need not fit in memory."""
    if frame.implementation.is_polars():
        return frame.collect(engine="streaming")
    return frame.collect()


def frame_in_memory(frame: Frame, used: Sequence[str] = ()) -> nw.DataFrame:
    """Wrap a user's frame, and collect it if it is lazy: only the `used` columns, if given."""
    found = wrap_frame(frame, used)
    if isinstance(found, nw.DataFrame):
        return found
    return collect(found.select(*dict.fromkeys(used)) if used else found)


def read_names(argument: str, given: Any) -> tuple[str, ...]:
    """Return the column names that a user gave as one string or as a list."""
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not names or not all(isinstance(name, str) for name in names):
        kind = repr(given) if isinstance(given, list | tuple) else f"a {type(given).__name__}"
        raise TypeError(f"{argument} must be the name of a column, or a list of names, not {kind}")
    if len(set(names)) < len(names):
        raise ValueError(f"{argument} names the column {max(names, key=names.count)!r} twice")
    return names


def read_by(by: Any) -> tuple[str, ...]:
    """Return the key columns that a user gave as `by`, which may be an empty list."""
    return () if isinstance(by, list | tuple) and not by else read_names("by", by)


def quoted_list(items: Sequence[Any], total: int = 0) -> str:
    """Write up to 50 items for a message. `total` is their number, if these are only a few."""
    shown = items[:50]
    left = max(total, len(items)) - len(shown)
    return (", ".join(map(repr, shown)) or "none") + f" and {left:,} more" * (left > 0)


def get_column(frame: nw.DataFrame, name: str) -> nw.Series:
    """Return a column, or raise an error that lists those that the frame has."""
    _require_columns([name], frame.columns)
    return frame.get_column(name)


def totals_column(frame: nw.DataFrame, name: str) -> np.ndarray:
    """Return a column of a query's result in float64, with 0 for the null of no rows."""
    return np.asarray(frame[name].cast(nw.Float64).fill_null(0.0).to_numpy(), float)


def renamed(frame: nw.DataFrame, ours: Sequence[str], theirs: Sequence[str]) -> nw.DataFrame:
    """Return a query's key columns under the user's names. A constant key has no such name."""
    return frame.select(ours).rename(dict(zip(ours, theirs, strict=False)))


def holds_numbers(dtype: Any) -> bool:
    return bool(dtype.is_numeric() or dtype == nw.Boolean)


def row_name(rows: nw.DataFrame | nw.Series, row: int) -> str:
    """Name a row for a message: by its position, and by its pandas label if that differs."""
    index = nw.maybe_get_index(rows)
    label = row if index is None else index[row : row + 1].tolist()[0]
    return f"row {row}" + f" (index {label!r})" * (repr(label) != repr(int(row)))


def to_frame(columns: Mapping[str, Any], backend: str) -> Frame:
    """Make a frame of the library `backend` from its own series and from NumPy arrays.

    A NaN in an array becomes a null.
    """

    def series(name: str, x: Any) -> nw.Series:
        if isinstance(x, nw.Series):
            return x
        made = nw.new_series(name, np.array(x), backend=backend)  # type: ignore[arg-type]
        return made.fill_nan(None) if x.dtype.kind == "f" and np.isnan(x).any() else made

    made = {name: series(name, x).to_native() for name, x in columns.items()}
    return nw.from_dict(made, backend=backend).to_native()  # type: ignore[arg-type]
