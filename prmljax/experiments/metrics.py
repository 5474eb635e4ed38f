"""The three kinds of metric, each of which names columns of the events."""

from dataclasses import KW_ONLY, dataclass
from typing import final

from prmljax.decisions.variants import check_best


class Metric:
    """What the three kinds share. Every field but `best` names a column."""

    covariate: str | None
    best: str

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            is_optional = name == "best" or (name == "covariate" and given is None)
            if not (is_optional or isinstance(given, str)):
                kind = type(given).__name__
                raise TypeError(f"{name} must be the name of a column, not a {kind}")
        check_best(self.best)


@final
@dataclass(frozen=True)
class Rate(Metric):
    """The share of units that have any row in which a column is true, such as a conversion rate.

    With no covariate, a variant with k such units out of n has the posterior Beta(k + ½, n − k + ½)
    (PRML 2.18). With one, it is treated as a `Mean` of zeros and ones.

    Args:
        column: Booleans, or numbers, of which any but 0 is true. A null is false.
        covariate: A column that was fixed before the experiment, as for `Mean`.
        best: `"max"` or `"min"`, for `prob_best` and `expected_loss`.

    >>> pj.metrics.Rate("cancelled", best="min")
    Rate(column='cancelled', covariate=None, best='min')
    """

    column: str
    _: KW_ONLY
    covariate: str | None = None
    best: str = "max"


@final
@dataclass(frozen=True)
class Mean(Metric):
    """The mean over units of each unit's total Y, such as revenue for each user.

    A covariate X narrows the interval by CUPED (Deng et al. 2013): Y becomes Y − θ (X − mean X),
    where θ = cov(Y, X) / var X within the variants, and the mean is over all of them.

    Args:
        column: Numbers or booleans. A null adds nothing, so a unit with only nulls has 0.
        covariate: A column that was fixed before the experiment, with one value for each unit. A
            unit that has only nulls gets the mean of the others.
        best: `"max"` or `"min"`, for `prob_best` and `expected_loss`.

    >>> pj.metrics.Mean("revenue", covariate="revenue_before").covariate
    'revenue_before'
    """

    column: str
    _: KW_ONLY
    covariate: str | None = None
    best: str = "max"


@final
@dataclass(frozen=True)
class Ratio(Metric):
    """A ratio of totals, R = Σ Y / Σ D, such as revenue for each order.

    Its variance comes from the units' totals by the delta method (Deng et al. 2018), so it allows
    for a unit's rows being alike.

    Args:
        numerator: Numbers or booleans. A null adds nothing.
        denominator: The same. A variant in which they add up to 0 has no value.
        covariate: A column that was fixed before the experiment, as for `Mean`.
        best: `"max"` or `"min"`, for `prob_best` and `expected_loss`.

    >>> pj.metrics.Ratio("revenue", "orders").denominator
    'orders'
    """

    numerator: str
    denominator: str
    _: KW_ONLY
    covariate: str | None = None
    best: str = "max"
