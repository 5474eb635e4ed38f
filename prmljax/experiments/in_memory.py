"""Reduce the events of a pandas or Arrow frame, whose columns are already arrays, in NumPy."""

from functools import partial, reduce

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.experiments.request import Groups, Request, UnitMoments, UnitValue
from prmljax.tables.frames import row_name
from prmljax.tables.keys.keys import Keys
from prmljax.tables.keys.numbering import first_rows, pair_ids
from prmljax.tables.statistics.by_id import sum_by
from prmljax.tables.statistics.sums import MomentSums
from prmljax.tables.summing.values import read_numbers


class _Units:
    """The units of a frame. One that is in several segments counts once in each."""

    def __init__(self, frame: nw.DataFrame, request: Request, segment: np.ndarray) -> None:
        self.frame, self.request = frame, request
        self.ids, backend = np.arange(len(frame)), frame.implementation.value
        """The unit of each row."""
        if request.unit is not None:
            self.keys, present = Keys.read(frame, [request.unit])
            if not present.all():
                raise request.no_unit(row_name(frame, int(present.argmin())))
            self.ids = self.keys.factorize(backend)
            self.ids = pair_ids(segment, self.ids, backend) if request.by else self.ids
        self.first_rows = first_rows(self.ids)

    def _rows_with(self, x: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a row of each unit, with `x` present if possible; and the rows that differ."""
        rows = self.first_rows.copy()
        if not present.all():
            rows[self.ids[present]] = np.flatnonzero(present)
        return rows, np.flatnonzero(present & (x != x[rows][self.ids]))

    def variant_rows(self, variants: Keys, ids: np.ndarray) -> np.ndarray:
        """Return a row of each unit that holds its variant, given each row's variant and its id."""
        present = ~variants.columns[0].is_null()
        rows, others = self._rows_with(ids, present)
        if len(others):
            row = others[0]
            both = variants.label(rows[self.ids[row]]), variants.label(row)
            raise self.request.two_variants(self.keys.label(row), *both)
        if len(lacking := rows[~present[rows]]):
            row = lacking[0]
            if self.request.unit is None:
                raise self.request.no_variant(row_name(self.frame, int(row)))
            raise self.request.no_variant(f"{self.request.unit} {self.keys.label(row)!r}")
        return rows

    def read(self, value: UnitValue) -> np.ndarray:
        """Return a value of each unit. A covariate is NaN where the unit lacks it."""
        x = read_numbers(self.frame, [value.column], False, partial(row_name, self.frame))
        if x.ndim > 1:
            raise ValueError(f"the column {value.column!r} must hold numbers, but holds lists")
        x = x.astype(float, copy=False)
        present = ~np.isnan(x)
        if value.kind == "constant":
            rows, others = self._rows_with(x, present)
            if len(others):
                row = others[0]
                both = x[rows[self.ids[row]]], x[row]
                raise self.request.two_covariates(value.column, self.keys.label(row), *both)
            return x[rows]
        if value.kind == "any":
            return np.sign(sum_by(self.ids[present & (x != 0)], len(self.first_rows)))
        return sum_by(self.ids, len(self.first_rows), np.where(present, x, 0))


def reduce_in_memory(frame: nw.DataFrame, request: Request) -> Groups:
    """Reduce the rows to units, and the units to the moments of each group."""
    backend, keys = frame.implementation.value, Keys.read(frame, request.keys, keep_nulls=True)[0]
    segment = keys.select(request.by).factorize(backend)
    units = _Units(frame, request, segment)
    rows, labels = units.first_rows, [segment]
    if request.variant is not None:
        variants = keys.select([request.variant])
        labels.append(variants.factorize(backend))
        rows = units.variant_rows(variants, labels[-1])
    values = {value: units.read(value) for value in request.values}
    lacks = {value: np.isnan(values[value]) for value in request.covariates}
    values |= {value: np.where(lacking, 0, values[value]) for value, lacking in lacks.items()}
    labels = [*(ids[rows] for ids in labels), *lacks.values()]
    group = reduce(partial(pair_ids, backend=backend), labels, np.zeros(len(rows), np.int32))
    firsts, moments = first_rows(group), []
    for metric in request.metrics:
        places, columns = (
            np.array([*metric.by_place]),
            [x.read(values) for x in metric.by_place.values()],
        )
        found = MomentSums(scalar=False).of_rows(group, len(firsts), None, columns)
        moments.append(own := UnitMoments.of_constants(found["count"]))
        own.mean[:, places] = found["mean"]
        own.scatter[:, places[:, None], places] = found["scatter"]
    return Groups(
        keys.take(rows[firsts]), backend, {k: x[firsts] for k, x in lacks.items()}, moments
    )
