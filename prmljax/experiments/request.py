"""What to compute from a frame of events, whichever library computes it."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from prmljax.experiments.metrics import Mean, Metric, Rate, Ratio
from prmljax.tables.keys.keys import Keys

Y, D, X = range(3)
"""The places of a metric's numerator, denominator and covariate among its variables."""


def as_number(x: Any) -> float:
    """Return an option as a float; or NaN, which lies in no range, if it is not one number."""
    return float(x) if isinstance(x, numbers.Real) else np.nan


class UnitValue(NamedTuple):
    """One number for each unit, from its rows of a column."""

    kind: Literal["any", "total", "constant"]
    column: str


class Variable(NamedTuple):
    """A unit's `value` less `origin`, or less `origin` times its value `per`."""

    value: UnitValue
    origin: float = 0.0
    per: UnitValue | None = None

    def read(self, units: Mapping[UnitValue, Any]) -> Any:
        """Return its array or its expression, from those of the units' values."""
        shift = self.origin * units[self.per] if self.per else self.origin
        return units[self.value] - shift if self.origin else units[self.value]


class Variables(NamedTuple):
    """The values of a unit that one metric depends on."""

    numerator: UnitValue
    denominator: UnitValue | None
    """It is None where every unit's is 1."""
    covariate: UnitValue | None
    ratio_origin: float = 0.0
    """Y is taken as Y − `ratio_origin` D, which keeps the digits of values that are far from 0."""
    covariate_origin: float = 0.0

    @classmethod
    def of(cls, metric: Metric) -> Self:
        covariate = None if metric.covariate is None else UnitValue("constant", metric.covariate)
        if isinstance(metric, Ratio):
            totals = UnitValue("total", metric.numerator), UnitValue("total", metric.denominator)
            return cls(*totals, covariate)
        assert isinstance(metric, Rate | Mean)
        numerator = UnitValue("any" if isinstance(metric, Rate) else "total", metric.column)
        return cls(numerator, None, covariate)

    @property
    def by_place(self) -> dict[int, Variable]:
        """Those of Y, D and X that the metric has."""
        per = self.denominator if self.ratio_origin else None
        found = {Y: Variable(self.numerator, self.ratio_origin, per)}
        if self.denominator is not None:
            found[D] = Variable(self.denominator)
        if self.covariate is not None:
            found[X] = Variable(self.covariate, self.covariate_origin)
        return found


class UnitMoments(NamedTuple):
    """The statistics of one metric's variables Y, D and X, for each of some groups of units."""

    count: np.ndarray  # type: ignore[assignment]
    mean: np.ndarray
    """It has shape (groups, 3)."""
    scatter: np.ndarray
    """Σ (v − mean)(v − mean)ᵀ over the units' variables v, of shape (groups, 3, 3)."""

    @classmethod
    def of_constants(cls, count: np.ndarray) -> Self:
        """Return the statistics of D = 1 and Y = X = 0, to be filled in where a metric differs."""
        return cls(count, np.tile([0.0, 1.0, 0.0], (len(count), 1)), np.zeros((len(count), 3, 3)))


class Groups(NamedTuple):
    """Units, grouped by segment, by variant, and by which covariates they lack."""

    keys: Keys
    """The segment and the variant of each group."""
    backend: str
    lacks: Mapping[UnitValue, np.ndarray]
    """For each covariate, which groups lack it. Their X is any one constant."""
    moments: list[UnitMoments]
    """One for each metric."""


@dataclass(frozen=True)
class Request:
    """The columns that give the segments, the variants, the units and the metrics."""

    by: tuple[str, ...]
    variant: str | None
    unit: str | None
    metrics: tuple[Variables, ...]

    @property
    def keys(self) -> tuple[str, ...]:
        return self.by if self.variant is None else (*self.by, self.variant)

    @property
    def variables(self) -> list[Variable]:
        """The variables of all the metrics, each once."""
        return list(dict.fromkeys(x for metric in self.metrics for x in metric.by_place.values()))

    @property
    def values(self) -> list[UnitValue]:
        return list(dict.fromkeys(x.value for x in self.variables))

    @property
    def covariates(self) -> list[UnitValue]:
        return [value for value in self.values if value.kind == "constant"]

    @property
    def columns(self) -> list[str]:
        unit = [] if self.unit is None else [self.unit]
        return [*self.keys, *unit, *(value.column for value in self.values)]

    def no_unit(self, row: str) -> ValueError:
        return ValueError(
            f"the unit column {self.unit!r} is null in {row}; fill it in, or leave such rows out"
        )

    def no_variant(self, example: str) -> ValueError:
        return ValueError(
            f"the variant column {self.variant!r} is null for {example}; leave out the rows that "
            "are not in the experiment"
        )

    def two_variants(self, unit: Any, first: Any, second: Any) -> ValueError:
        return ValueError(
            f"a unit must be in one variant, but {self.unit} {unit!r} is in both {first!r} and "
            f"{second!r}; leave such units out, or if the rows are of several experiments, name "
            "the column that tells those apart in `by`"
        )

    def two_covariates(self, column: str, unit: Any, first: Any, second: Any) -> ValueError:
        return ValueError(
            f"the covariate {column!r} must have one value for each unit, but {self.unit} "
            f"{unit!r} has both {first} and {second}; use a value from before the experiment"
        )
