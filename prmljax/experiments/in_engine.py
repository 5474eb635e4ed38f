"""Reduce events in the engine that holds them, which sends back only a row for each group.

The query's columns have names of our own, so that none can clash with a user's.
"""

from itertools import combinations_with_replacement, product
from typing import Any

import narwhals.stable.v2 as nw

from prmljax.experiments.request import Groups, Request, UnitMoments, UnitValue, Variables
from prmljax.tables.frames import collect, holds_numbers, renamed, totals_column
from prmljax.tables.keys.keys import Keys


def _column(name: str, dtypes: Any) -> nw.Expr:
    """Return a column with null in the place of NaN."""
    return nw.col(name).fill_nan(None) if dtypes[name].is_float() else nw.col(name)


def _row_value(value: UnitValue, dtypes: Any) -> nw.Expr:
    """Return what each row gives to a value of its unit: a boolean, or a float64."""
    if not holds_numbers(dtype := dtypes[value.column]):
        found = f"holds {dtype}; cast it, or make it a test that is true or false"
        raise ValueError(f"the column {value.column!r} must hold numbers, but {found}")
    x = _column(value.column, dtypes)
    if value.kind == "any":
        return x if dtype == nw.Boolean else x != 0
    return x.cast(nw.Float64)


def _as_enum(frame: nw.LazyFrame, name: str) -> nw.Expr:
    """Return text as an Enum, whose least value in a unit Polars finds twice as fast."""
    levels = collect(frame.select(name).unique())[name].cast(nw.String).drop_nulls()
    return nw.col(name).cast(nw.Enum(levels.sort().to_list()))


class Query:
    """The query for one request, in three stages: `rows`, `units` and `moments`."""

    def __init__(self, frame: nw.LazyFrame, request: Request) -> None:
        self.frame, self.request = frame, request
        self.segments = [f"by_{i}" for i in range(len(request.by))]
        self.names = {value: f"value_{i}" for i, value in enumerate(request.values)}
        self.variables = {x: f"x{i}" for i, x in enumerate(request.variables)}
        self.constants = ["variant", *(self.names[value] for value in request.covariates)]
        """The columns that must not vary within a unit."""

    def rows(self) -> nw.LazyFrame:
        """Select the events' columns, with null for NaN. With no variant, all have the same one."""
        request, dtypes = self.request, self.frame.collect_schema()
        columns = {k: _column(x, dtypes) for k, x in zip(self.segments, request.by, strict=True)}
        columns |= {name: _row_value(value, dtypes) for value, name in self.names.items()}
        columns["variant"] = nw.lit(0, nw.Int32())
        if request.variant is not None:
            columns["variant"] = _column(request.variant, dtypes)
        if request.unit is not None:
            columns["unit"] = _column(request.unit, dtypes)
            text = request.variant and dtypes[request.variant] in (nw.String, nw.Categorical)
            if request.variant and text and self.frame.implementation.is_polars():
                columns["variant"] = _as_enum(self.frame, request.variant)
        return self.frame.select(**columns)

    def units(self) -> nw.LazyFrame:
        """Reduce the rows to units. Each of the `constants` has its least and greatest value."""
        rows = self.rows()
        if self.request.unit is None:
            return rows
        totals = {
            name: nw.col(name).any() if value.kind == "any" else nw.col(name).sum()
            for value, name in self.names.items()
            if value.kind != "constant"
        }
        if not rows.implementation.is_polars():
            # SQL engines group by a column sooner than they find its extremes.
            rows = rows.group_by(*self.segments, "unit", *self.constants).agg(**totals)
        least = {name: nw.col(name).min() for name in self.constants}
        most = {f"most_{name}": nw.col(name).max() for name in self.constants}
        return rows.group_by(*self.segments, "unit").agg(**totals, **least, **most)

    def faults(self) -> dict[str, nw.Expr]:
        """Return tests that are true for a unit that breaks a rule, named for their column."""
        tests = {"no_variant": nw.col("variant").is_null()}
        if self.request.unit is not None:
            varies = {
                k: (nw.col(k) != nw.col(f"most_{k}")).fill_null(False) for k in self.constants
            }
            tests = {"unit": nw.col("unit").is_null()} | tests | varies
        return tests

    def error(self, fault: str) -> ValueError:
        """Return the error for a fault. A second query finds an example of it."""
        request = self.request
        if fault == "unit":
            return request.no_unit("some rows")
        if request.unit is None:
            return request.no_variant("some rows")
        example = collect(self.units().filter(self.faults()[fault]).sort("unit").head(1))
        unit = Keys.read(example, ["unit"])[0].label(0)
        if fault == "no_variant":
            return request.no_variant(f"{request.unit} {unit!r}")
        both = (example[name].to_list()[0] for name in (fault, f"most_{fault}"))
        if fault == "variant":
            return request.two_variants(unit, *both)
        column = next(value.column for value, name in self.names.items() if name == fault)
        return request.two_covariates(column, unit, *both)

    def moments(self) -> nw.LazyFrame:
        """Reduce the units to groups, with their means, covariances and faults."""
        values = {k: nw.col(x).cast(nw.Float64).fill_null(0.0) for k, x in self.names.items()}
        variables = {name: x.read(values) for x, name in self.variables.items()}
        lacks = {f"lacks_{name}": nw.col(name).is_null() for name in self.constants[1:]}
        flags = {f"fault_{name}": test.cast(nw.Int32) for name, test in self.faults().items()}
        totals = {name: nw.col(name).mean() for name in variables}
        totals |= {name: nw.col(name).max() for name in flags}
        for metric in self.request.metrics:  # those that share a pair of variables share its total
            names = sorted(self.variables[x] for x in metric.by_place.values())
            totals |= {
                a + b: nw.cov(a, b, ddof=0) for a, b in combinations_with_replacement(names, 2)
            }
        units = self.units().select(*self.segments, "variant", **lacks, **flags, **variables)
        return units.group_by(*self.segments, "variant", *lacks).agg(count=nw.len(), **totals)

    def run(self) -> Groups:
        """Return the moments of each group, or raise if a unit breaks a rule."""
        request, found = self.request, collect(self.moments())
        for fault in self.faults():
            if totals_column(found, f"fault_{fault}").any():
                raise self.error(fault)
        lacks = {k: totals_column(found, f"lacks_{self.names[k]}") > 0 for k in request.covariates}
        moments = [self._read_moments(found, metric) for metric in request.metrics]
        named = renamed(found, [*self.segments, "variant"], request.keys)
        keys = Keys.read(named, request.keys, keep_nulls=True)[0]
        return Groups(keys, found.implementation.value, lacks, moments)

    def _read_moments(self, found: nw.DataFrame, metric: Variables) -> UnitMoments:
        """Return one metric's moments from the means and covariances in the query's result."""
        moments = UnitMoments.of_constants(totals_column(found, "count"))
        names = {place: self.variables[x] for place, x in metric.by_place.items()}
        for i, name in names.items():
            moments.mean[:, i] = totals_column(found, name)
        for (i, a), (j, b) in product(names.items(), repeat=2):
            moments.scatter[:, i, j] = moments.count * totals_column(found, min(a, b) + max(a, b))
        return moments
