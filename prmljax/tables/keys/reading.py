"""Read a frame's column as keys, whatever type its library holds them in."""

import datetime as dt
import numbers
import re
from collections.abc import Callable
from decimal import Decimal
from itertools import repeat
from typing import Any, NoReturn
from uuid import UUID

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.tables.frames import library_of, row_name
from prmljax.tables.keys.column import KeyColumn, decimal_text, narrowest_integers, standard_zone

_ALLOWED = "strings, numbers, booleans, dates, times, UUIDs, bytes or categories of those"
_OBJECTS: tuple[tuple[Any, str], ...] = (
    (str, "strings"),
    (bytes | bytearray, "bytes"),
    (UUID, "UUIDs"),
    (bool | np.bool_, "booleans"),
    (dt.timedelta | np.timedelta64, "durations"),
    (numbers.Real | Decimal, "numbers"),
    (dt.datetime | np.datetime64, "datetimes"),
    (dt.date, "dates"),
    (dt.time, "times of day"),
)
RowNamer = Callable[[int], str]
"""A function that names a row by its index, for an error message."""


def decode_categories(series: nw.Series) -> nw.Series:
    """Replace Arrow's and Polars' categories by their values, any of which may be null."""
    x = series.to_native()
    if hasattr(getattr(x, "dtype", None), "pyarrow_dtype") and series.dtype != nw.String:
        x = nw.from_native(series.to_frame().to_arrow())[series.name].to_native()
    if library_of(x) == "pyarrow":
        x = _plain_arrow(x)
    elif library_of(x) == "polars" and series.dtype in (nw.Categorical, nw.Enum):
        x = x.cast(str)
    return nw.from_native(x, series_only=True).alias(series.name)


def _plain_arrow(x: Any) -> Any:
    """Decode Arrow's dictionaries, and cast its view types, which few of its functions take."""
    pa = nw.Implementation.PYARROW.to_native_namespace()
    coded = pa.types.is_dictionary(x.type)
    given = x.type.value_type if coded else x.type
    plain = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(given))
    if coded:
        parts = [part.dictionary.cast(plain or given).take(part.indices) for part in x.chunks]
        x = pa.chunked_array(parts, plain or given)
    elif plain:
        x = x.cast(plain)
    return x.to_pandas() if str(given).startswith("extension<pandas.") else x  # periods, intervals


def missing_rows(series: nw.Series) -> np.ndarray:
    """Return which rows are null or NaN."""
    if series.dtype.is_float():
        return np.isnan(series.cast(nw.Float64).to_numpy())
    return series.is_null().to_numpy()


def _read_column(series: nw.Series, where: RowNamer) -> KeyColumn:
    """Read a series with no missing rows, and its categories decoded. `where` names a bad row."""
    name, x = series.name, series.to_native()
    if not len(series):
        return KeyColumn(name)
    if library_of(x) == "pandas":
        return _from_pandas(name, x, where)
    return _from_typed(name, series, where)


def _from_pandas(name: str, x: Any, where: RowNamer) -> KeyColumn:
    """Read a pandas series, which may have a type that Narwhals does not know."""
    if hasattr(x, "cat"):
        x = x.cat.categories.take(x.cat.codes).to_series()
    if x.dtype == object and hasattr(x.iloc[0], "closed_left"):
        x = x.infer_objects()
    if str(x.dtype).startswith(("period", "interval")):  # from `to_period` and `cut`
        codes, distinct = x.factorize()
        kind = "intervals" if str(x.dtype).startswith("interval") else "strings"
        return KeyColumn(name, kind, distinct.astype(str).take(codes).to_series())
    if x.dtype == object:
        return _from_objects(name, x.to_numpy(), where, x)
    if zone := getattr(x.dtype, "tz", None):  # Narwhals does not know dateutil's zones
        instants = x.dt.tz_convert(None).to_numpy()
        return KeyColumn(name, "zoned datetimes", instants, _zone_name(name, zone))
    return _from_typed(name, nw.from_native(x, series_only=True), where)


def _from_typed(name: str, series: nw.Series, where: RowNamer) -> KeyColumn:
    """Read a series of any library by its Narwhals type."""
    x, dtype = series.to_native(), series.dtype
    if dtype == nw.String:
        plain = series.cast(nw.String).to_native() if library_of(x) != "pandas" else x.astype(str)
        return KeyColumn(name, "strings", plain)
    if dtype == nw.Boolean:
        return KeyColumn(name, "booleans", series.to_numpy().astype(bool))
    if dtype.is_float():
        return _from_floats(name, series.to_numpy(), where)
    if dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128):
        return KeyColumn(name, "integers", narrowest_integers(np.asarray(series.to_numpy())))
    if dtype == nw.Time:
        ticks = series.cast(nw.Time).cast(nw.Int64).to_numpy()
        return KeyColumn(name, "times of day", ticks.astype("m8[ns]"))
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return KeyColumn(name, "zoned datetimes", instants, standard_zone(dtype.time_zone))
    if dtype == nw.Date or str(getattr(x, "type", "")).startswith("date64"):
        return KeyColumn(name, "dates", np.asarray(x).astype("M8[D]"))
    if dtype.is_temporal():
        kind = "durations" if dtype == nw.Duration else "datetimes"
        return KeyColumn(name, kind, series.to_numpy())
    return _from_objects(name, np.fromiter(series.to_list(), object), where)


def _refuse(name: str, value: Any, row: str, why: str = "") -> NoReturn:
    raise ValueError(f"the key column {name!r} must hold {_ALLOWED}, but {row} is {value!r}{why}")


def _zone_name(name: str, zone: dt.tzinfo) -> str:
    """Return the offset of a fixed zone, or the name of one from zoneinfo, pytz or dateutil."""
    if found := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.+)'\)", str(zone)):
        return standard_zone(found[1])
    if named := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return standard_zone(named)
    if (offset := zone.utcoffset(None)) is None:
        raise ValueError(f"the key column {name!r} has the zone {zone}; convert it to a named one")
    return standard_zone(str(dt.timezone(offset)).removeprefix("UTC") or "UTC")


def _from_floats(name: str, x: np.ndarray, where: RowNamer) -> KeyColumn:
    """Read floats, as integers if all are whole: pandas makes floats of integers with a gap."""
    finite = np.isfinite(x)
    if (inexact := finite & (abs(x) >= 2.0 ** (np.finfo(x.dtype).nmant + 1))).any():
        row = int(inexact.argmax())
        raise ValueError(
            f"the key column {name!r} cannot tell its keys apart: {where(row)} is {x[row]}, a "
            "float that may have lost its last digits; read the column as integers or as text"
        )
    if (finite & (x == np.floor(x))).all():
        return KeyColumn(name, "integers", x.astype(np.int64))
    wide = x if x.itemsize > 2 else x.astype(str).astype(np.float64)
    return KeyColumn(name, "floats", wide + 0)  # the sum turns −0 into 0


def _from_numbers(name: str, x: np.ndarray, where: RowNamer) -> KeyColumn:
    """Read Python's numbers as integers if all are whole, and else as decimals or floats."""
    exact = np.fromiter(map(isinstance, x, repeat(numbers.Integral | Decimal)), bool)
    floats = _from_floats(name, np.where(exact, 0, x).astype(float), where)
    finite = abs(x) != np.inf
    if floats.kind == "integers" and finite.all():
        integers = np.frompyfunc(int, 1, 1)(x)
        if (integers == x).all():
            return KeyColumn(name, "integers", narrowest_integers(integers))
    if finite.all() and any(map(isinstance, x, repeat(Decimal))):
        return KeyColumn(name, "decimals", list(map(decimal_text, x)))
    return _from_floats(name, x.astype(float), where)


def _from_objects(name: str, x: np.ndarray, where: RowNamer, series: Any = None) -> KeyColumn:
    """Read Python's objects, which would hash 1, 1.0 and True alike.

    `series` is the column of pandas that holds them, if one does.
    """
    kinds = {
        cls: next((kind for base, kind in _OBJECTS if issubclass(cls, base)), None)
        for cls in set(map(type, x))
    }
    kind = kinds[type(x[0])]
    if kind is None or len(set(kinds.values())) > 1:
        row = next(i for i, item in enumerate(x) if kind is None or kinds[type(item)] != kind)
        if kinds[type(x[row])] is None:
            _refuse(name, x[row], where(row))
        raise ValueError(
            f"the key column {name!r} mixes kinds of key: {where(0)} is {x[0]!r}, and "
            f"{where(row)} is {x[row]!r}; cast it to one type"
        )
    if kind == "numbers":
        return _from_numbers(name, x, where)
    if kind == "bytes":
        return KeyColumn(name, kind, [item.hex() for item in x])
    if kind == "UUIDs" or (kind == "strings" and series is None):
        return KeyColumn(name, kind, list(map(str, x)))
    if series is None:
        _refuse(name, x[0], where(0), ", in a column of Python's objects")
    if kind == "strings":
        return KeyColumn(name, kind, series.astype(str))
    return _from_time_objects(name, kind, series, where)


def _from_time_objects(name: str, kind: str, series: Any, where: RowNamer) -> KeyColumn:
    """Read a pandas series of Python's dates, times, datetimes or durations."""
    x = series.to_numpy()
    if kind == "dates":
        codes, distinct = series.factorize()
        return KeyColumn(name, kind, np.asarray(distinct).astype("M8[D]")[codes])
    if kind == "times of day":
        if zoned := [row for row, time in enumerate(x) if time.tzinfo]:
            _refuse(name, x[zoned[0]], where(zoned[0]), ", whose zone has no date")
        clocks = ("1970-01-01T" + series.astype(str)).to_numpy().astype("M8[ns]")
        return KeyColumn(name, kind, clocks - np.datetime64(0, "ns"))
    typed = series.infer_objects()
    if typed.dtype == object and all(type(t) is dt.datetime and not t.tzinfo for t in x):
        return KeyColumn(name, kind, x.astype("M8[us]"))  # pandas 2 infers only nanoseconds
    if typed.dtype == object:
        raise ValueError(
            f"the key column {name!r} mixes time zones, or has {kind} that pandas has no type "
            "for; convert it to one type, as with `pandas.to_datetime(column, utc=True)`"
        )
    return _from_pandas(name, typed, where)


def read_columns(columns: list[nw.Series], keep_nulls: bool) -> tuple[list[KeyColumn], np.ndarray]:
    """Return key columns, and which rows are in them: those with no null, or all."""
    plain = list(map(decode_categories, columns))
    gaps = list(map(missing_rows, plain))

    def read(series: nw.Series, present: np.ndarray) -> KeyColumn:
        if not present.all():
            series = series[np.flatnonzero(present)] if present.any() else series.head(0)
        return _read_column(series, lambda i: row_name(columns[0], int(np.flatnonzero(present)[i])))

    if keep_nulls:
        keys = [read(series, ~gap).with_nulls(gap) for series, gap in zip(plain, gaps, strict=True)]
        return keys, np.ones(len(gaps[0]), bool)
    present = ~np.logical_or.reduce(gaps)
    return [read(series, present) for series in plain], present
