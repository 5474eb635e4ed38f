"""One column of keys, held by value, so that it is the same whichever library it came from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any, Self
from zoneinfo import ZoneInfo

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.core.registry import UnknownError
from prmljax.tables.frames import library_of

_TYPES = {
    "strings": "",
    "integers": "iu",
    "booleans": "b",
    "dates": "M",
    "datetimes": "M",
    "zoned datetimes": "M",
    "times of day": "m",
    "durations": "m",
}
"""The kinds of key, with NumPy's kinds for their values. The names are part of the file format."""


def narrowest(integers: np.ndarray) -> np.ndarray:
    """As int64 or else uint64 if they all fit, and otherwise as Python's integers."""
    if integers.dtype.kind == "i" or not len(integers):
        return integers.astype(np.int64, copy=False)
    least, most = int(integers.min()), int(integers.max())
    fits = (
        t for t in (np.int64, np.uint64) if np.iinfo(t).min <= least and most <= np.iinfo(t).max
    )
    return integers.astype(next(fits, object))


@dataclass(frozen=True, eq=False)
class KeyColumn:
    """Keys with no gap. A column of no keys has no kind that counts."""

    name: str
    kind: str = "strings"
    values: Any = ()
    """A NumPy array, in UTC for a zone. Strings stay in a library's own column, or are a list."""
    zone: str = ""

    def __len__(self) -> int:
        return len(self.values)

    def _with(self, values: Any) -> Self:
        return type(self)(self.name, self.kind, values, self.zone)

    def _strings(self) -> nw.Series:
        return nw.from_native(self.values, series_only=True)

    def tolist(self) -> list:
        own = isinstance(self.values, list | tuple | np.ndarray)
        if self.kind == "strings":
            return list(self.values) if own else self._strings().to_list()
        return self.values.tolist()

    def take(self, rows: np.ndarray) -> Self:
        if isinstance(self.values, np.ndarray):
            return self._with(self.values[rows])
        if isinstance(self.values, list | tuple):
            return self._with(list(map(self.values.__getitem__, rows.tolist())))
        return self._with(nw.maybe_reset_index(self._strings()[rows]).to_native())

    def series(self, backend: Any) -> nw.Series:
        """As a column of that library."""
        name, x, kind = self.name, self.values, self.kind

        def new(values: Any, dtype: Any = None) -> nw.Series:
            return nw.new_series(name, values, dtype, backend=backend)

        if kind == "strings":
            own = library_of(x) == backend
            return self._strings().alias(name) if own else new(self.tolist(), nw.String)
        x = x.copy()  # pandas would share it, and its columns can be written to
        if x.dtype == object and backend != "pandas":
            wide = nw.Int128() if backend == "polars" else nw.Decimal(38, 0)
            return new(x.tolist(), wide)
        if kind == "dates" and backend == "pandas":
            return new(x.astype(object))
        if kind == "times of day":
            if backend == "pandas":
                clock = new(x + np.datetime64(0, "ns")).to_native().dt.time
                return nw.from_native(clock, series_only=True).alias(name)
            return new(x.view(np.int64)).cast(nw.Time)
        if backend == "polars" and x.dtype.name.endswith("[s]"):  # a unit that it lacks
            x = x.astype(x.dtype.name.replace("[s]", "[ms]"))
        if self.zone:
            odd = backend == "polars" and self.zone[0] in "+-" and not self.zone.endswith("00")
            zone = "UTC" if odd else self.zone  # Polars has offsets of whole hours only
            return new(x).dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
        return new(x)

    def hashable(self, backend: Any) -> nw.Series:
        """A column of that library whose entries are equal just where the keys are."""
        x = self.values
        if self.kind == "strings":
            return self.series(backend)
        if x.dtype == object:
            return nw.new_series(self.name, list(map(str, x)), nw.String, backend=backend)
        bits = x.astype(np.int64) if x.dtype == bool else x.view(np.int64)
        return nw.new_series(self.name, bits, backend=backend)

    def _conformed(self, other: Self) -> Any:
        """The values of `other` as keys of this kind. A date is the same key as its midnight."""
        x, kinds = other.values, {self.kind, other.kind}
        if kinds == {"dates", "datetimes"}:
            days = x.astype("M8[D]")
            if self.kind == "datetimes" or (days == x).all():
                return days
        elif len(kinds) == 1:
            return x
        raise ValueError(
            f"the key column {self.name!r} holds {other.kind}, such as {other.labels(1)[0]!r}, but "
            f"the table's holds {self.kind}, such as {self.labels(1)[0]!r}; cast it to that type"
        )

    @classmethod
    def concat(cls, columns: Sequence[Self], backend: str) -> Self:
        """In the kind and the zone of the first that has keys."""
        first, *rest = [c for c in columns if len(c)] or columns[:1]
        parts = [first.values, *map(first._conformed, rest)]
        if not len(first):
            return first
        if first.kind == "strings":
            frames = [first._with(x).series(backend).to_frame() for x in parts]
            return first._with(nw.maybe_reset_index(nw.concat(frames))[first.name].to_native())
        if first.kind == "integers" and len({x.dtype for x in parts}) > 1:
            return first._with(narrowest(np.concatenate(parts, dtype=object)))
        finest = np.result_type(*parts)
        for x in (x for x in parts if x.dtype != finest):
            if not (fits := x.astype(finest).astype(x.dtype) == x).all():
                raise ValueError(
                    f"the key column {first.name!r} has {x[fits.argmin()]}, which {finest} cannot "
                    "hold beside the other keys; cast the frame's column to a coarser unit"
                )
        return first._with(np.concatenate(parts))

    def labels(self, most: int) -> list[Any]:
        """The first keys as a person would write them: text, but for integers and booleans."""
        head = self.take(np.arange(min(most, len(self))))
        x = head.values
        if self.kind == "times of day":
            clocks = np.datetime_as_string(x + np.datetime64(0, "ns"))
            return [text[11:].rstrip("0").rstrip(".") for text in clocks.tolist()]
        if self.kind == "durations":
            return list(map(str, x.astype("m8[us]").tolist()))
        if _TYPES[self.kind] != "M":
            return head.tolist()
        zone: Any = _tzinfo(self.zone) if self.zone else "naive"
        unit: Any = "D" if self.kind == "dates" else "s" if (x.astype("M8[s]") == x).all() else None
        return [str(np.datetime_as_string(t, unit, zone)).replace("T", " ") for t in x]

    def saved(self) -> tuple[str, str, str, str, np.ndarray]:
        """(name, kind, zone, encoding, array). The encoding is `json`, or a dtype of NumPy's."""
        x, head = self.values, (self.name, self.kind, self.zone)
        if self.kind == "strings" or x.dtype == object:
            text = json.dumps(self.tolist(), separators=(",", ":"))
            return *head, "json", np.frombuffer(text.encode("ascii"), np.uint8)
        return *head, x.dtype.name, x.view(np.int64) if x.dtype.kind in "mM" else x

    @classmethod
    def from_saved(cls, name: str, kind: str, zone: str, encoding: str, x: np.ndarray) -> Self:
        if kind not in _TYPES:
            raise UnknownError(f"keys of the kind {kind!r}", "")
        if encoding == "json":
            values = json.loads(x.tobytes())
            wanted = {"strings": str, "integers": int}.get(kind)
            if isinstance(values, list) and wanted and set(map(type, values)) <= {wanted}:
                return cls(name, kind, values if wanted is str else np.array(values, object))
        elif x.ndim == 1 and (dtype := np.dtype(encoding)).kind in _TYPES[kind]:
            return cls(name, kind, x.astype(dtype), zone)
        raise ValueError(f"the key column {name!r} does not hold {kind}")


def _tzinfo(zone: str) -> tzinfo | None:
    return datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)
