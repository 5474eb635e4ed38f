"""Read a frame's column as keys, whatever type its library holds them in."""

import datetime as dt
import numbers
import re
from collections.abc import Callable
from decimal import Decimal
from itertools import repeat
from operator import attrgetter
from typing import Any, NoReturn

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.tables.frames import library_of, row_name
from prmljax.tables.key_column import KeyColumn, narrowest

_ALLOWED = "strings, integers, booleans, dates, times or categories of those"
_OBJECTS: tuple[tuple[Any, str], ...] = (
    (str, "strings"),
    (bool | np.bool_, "booleans"),
    (dt.timedelta | np.timedelta64, "durations"),
    (numbers.Real | Decimal, "integers"),
    (dt.datetime | np.datetime64, "datetimes"),
    (dt.date, "dates"),
    (dt.time, "times of day"),
)
Where = Callable[[int], str]
"""Names a row among those that are left once the gaps are out."""


def decoded(series: nw.Series) -> nw.Series:
    """Arrow's and Polars' categories as their values, since a category may itself be null."""
    x = series.to_native()
    if hasattr(getattr(x, "dtype", None), "pyarrow_dtype") and series.dtype != nw.String:
        x = nw.from_native(series.to_frame().to_arrow())[series.name].to_native()
    if library_of(x) == "pyarrow":
        x = x.cast(x.type.value_type) if str(x.type).startswith("dictionary") else x
        x = x.cast("string") if str(x.type) == "string_view" else x
    elif library_of(x) == "polars" and series.dtype in (nw.Categorical, nw.Enum):
        x = x.cast(str)
    return nw.from_native(x, series_only=True).alias(series.name)


def gaps_of(series: nw.Series) -> np.ndarray:
    if series.dtype.is_float():
        return np.isnan(series.cast(nw.Float64).to_numpy())
    return series.is_null().to_numpy()


def read_column(series: nw.Series, where: Where) -> KeyColumn:
    """From a `decoded` series without gaps."""
    name, x = series.name, series.to_native()
    if not len(series):
        return KeyColumn(name)
    if library_of(x) == "pandas":
        if hasattr(x, "cat"):
            x = x.astype(x.cat.categories.dtype)
        if str(x.dtype).startswith(("period", "interval")):  # from `to_period` and `cut`
            codes, distinct = x.factorize()
            x = distinct.astype(str).take(codes).to_series()
        if x.dtype == object:
            return _from_objects(name, x, where)
        if zone := getattr(x.dtype, "tz", None):  # Narwhals does not know dateutil's
            instants = x.dt.tz_convert(None).to_numpy()
            return KeyColumn(name, "zoned datetimes", instants, _zone_name(name, str(zone)))
        series = nw.from_native(x, series_only=True)
    dtype = series.dtype
    if dtype == nw.String:
        plain = series.cast(nw.String).to_native() if library_of(x) != "pandas" else x.astype(str)
        return KeyColumn(name, "strings", plain)
    if dtype == nw.Boolean:
        return KeyColumn(name, "booleans", series.to_numpy().astype(bool))
    if dtype.is_float():
        return _from_floats(name, series.to_numpy(), where)
    if dtype in (nw.Int128, nw.UInt128) or dtype.is_decimal():
        return _from_numbers(name, np.array(series.to_list(), object), where)
    if dtype.is_integer():
        return KeyColumn(name, "integers", narrowest(np.asarray(series.to_numpy())))
    if dtype == nw.Time:
        ticks = series.cast(nw.Time).cast(nw.Int64).to_numpy()
        return KeyColumn(name, "times of day", ticks.astype("m8[ns]"))
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return KeyColumn(name, "zoned datetimes", instants, _zone_name(name, dtype.time_zone))
    if dtype == nw.Date or str(getattr(x, "type", "")).startswith("date64"):
        return KeyColumn(name, "dates", np.asarray(x).astype("M8[D]"))
    if dtype.is_temporal():
        kind = "durations" if dtype == nw.Duration else "datetimes"
        return KeyColumn(name, kind, series.to_numpy())
    _refuse(name, series[:1].to_list()[0], where(0))


def _refuse(name: str, value: Any, row: str, why: str = "") -> NoReturn:
    raise ValueError(f"the key column {name!r} must hold {_ALLOWED}, but {row} is {value!r}{why}")


def _zone_name(name: str, zone: str) -> str:
    """The name or the offset within what pandas calls a zone of `datetime` or of dateutil."""
    if zone == "tzutc()":
        return "UTC"
    if found := re.fullmatch(r"(?:UTC|tzfile\('(?:.*zoneinfo/)?)?([\w/+:-]+?)(?:'\))?", zone):
        return found[1]
    raise ValueError(f"the key column {name!r} has the zone {zone}; convert it to a named one")


def _from_floats(name: str, x: np.ndarray, where: Where) -> KeyColumn:
    """pandas turns integers into floats once they have a gap."""
    whole = (x == np.floor(x)) & (abs(x) < 2.0 ** (np.finfo(x.dtype).nmant + 1))
    if not whole.all():
        row = int(whole.argmin())
        why = ", a float that may have lost its last digits" * bool(x[row] == np.floor(x[row]))
        _refuse(name, float(x[row]), where(row), why)
    return KeyColumn(name, "integers", x.astype(np.int64))


def _from_numbers(name: str, x: np.ndarray, where: Where) -> KeyColumn:
    inexact = np.fromiter(map(isinstance, x, repeat(float | np.floating)), bool)
    _from_floats(name, np.where(inexact, x, 0).astype(float), where)
    integers = np.frompyfunc(int, 1, 1)(x)
    if not (whole := integers == x).all():
        _refuse(name, x[whole.argmin()], where(int(whole.argmin())))
    return KeyColumn(name, "integers", narrowest(integers))


def _from_objects(name: str, series: Any, where: Where) -> KeyColumn:
    """A pandas column of Python's objects, which would hash 1, 1.0 and True alike."""
    x = series.to_numpy()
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
    if kind == "strings":
        return KeyColumn(name, kind, series.astype(str))
    if kind == "integers":
        return _from_numbers(name, x, where)
    if kind == "dates":
        codes, distinct = series.factorize()
        return KeyColumn(name, kind, np.asarray(distinct).astype("M8[D]")[codes])
    if kind == "times of day":
        for row in np.flatnonzero(list(map(attrgetter("tzinfo"), x)))[:1].tolist():
            _refuse(name, x[row], where(row), ", whose zone has no date")
        clocks = ("1970-01-01T" + series.astype(str)).to_numpy().astype("M8[ns]")
        return KeyColumn(name, kind, clocks - np.datetime64(0, "ns"))
    typed = series.infer_objects()
    if typed.dtype == object:
        raise ValueError(
            f"the key column {name!r} mixes time zones, or has {kind} that pandas has no type "
            "for; convert it to one type, as with `pandas.to_datetime(column, utc=True)`"
        )
    return read_column(nw.from_native(typed, series_only=True).alias(name), where)


def read_columns(columns: list[nw.Series]) -> tuple[list[KeyColumn], list[np.ndarray]]:
    """The keys of the rows that have no gap, and each column's gaps."""
    plain = list(map(decoded, columns))
    gaps = list(map(gaps_of, plain))
    present = ~np.logical_or.reduce(gaps)
    if not present.all():
        rows = np.flatnonzero(present)
        plain = [series[rows] if len(rows) else series.head(0) for series in plain]

    def where(row: int) -> str:
        return row_name(columns[0], int(np.flatnonzero(present)[row]))

    return [read_column(series, where) for series in plain], gaps
