"""Estimate a metric in each variant, with its variance, from the moments of the units.

Every metric is a ratio R = Σ Y / Σ D, in which D is 1 for a mean or a rate. By the delta method,
its error is that of a mean of the residuals e = (Y − R D) / mean D. CUPED subtracts θ X from those.
"""

from typing import NamedTuple

import numpy as np

from prmljax.experiments.moments import ratio_of_totals, residual_scatter
from prmljax.experiments.request import D, UnitMoments, Variables, X, Y
from prmljax.tables.statistics.by_id import ratio, sum_by

_CANCELLED = 1e-12  # a difference of scatters below this share of them is only rounding
_ROUNDING = 1e-14  # and so is a spread below this share of the values
_LEAST_DF = 1.5  # with 1 or fewer, a t distribution has no mean


class Estimates(NamedTuple):
    """A metric's value in each variant, whose posterior is a t distribution.

    Under CUPED each value has an error of its own, and one that its whole segment shares: that of
    θ mean X. The shared error cancels in a difference, but not in a ratio.
    """

    value: np.ndarray
    variance: np.ndarray
    """The variance of the value's own error, which is the squared scale of the t."""
    df: np.ndarray
    shared_variance: np.ndarray
    covariance: np.ndarray
    """The covariance of the own error with the shared one."""

    def take(self, rows: np.ndarray) -> "Estimates":
        return Estimates(*(x[rows] for x in self))

    @property
    def whole_variance(self) -> np.ndarray:
        """The variance of the own and the shared error together."""
        whole = self.variance + 2 * self.covariance + self.shared_variance
        return np.maximum(whole, 1e-6 * self.variance)

    @property
    def usable(self) -> np.ndarray:
        """Which variants have enough units, and enough spread, to be compared."""
        return (self.df >= _LEAST_DF) & (self.variance > 0)


@np.errstate(all="ignore")  # a variant with one unit, or with Σ D = 0, gets NaN
def estimate(variables: Variables, moments: UnitMoments, segment: np.ndarray) -> Estimates:
    """Return a metric's estimates, given the id of each variant's segment."""

    def in_segment(x: np.ndarray) -> np.ndarray:
        return sum_by(segment, segment.max() + 1, np.where(np.isnan(x), 0, x))[segment]

    count, mean, scatter = moments
    r, d = ratio_of_totals(moments), mean[:, D]
    ee = residual_scatter(moments) / d**2
    ex, xx = (scatter[:, Y, X] - r * scatter[:, D, X]) / d, scatter[:, X, X]
    xx = np.where(xx > count * (_ROUNDING * mean[:, X]) ** 2, xx, 0)
    theta = ratio(in_segment(ex), in_segment(np.where(np.isnan(r), 0, xx)))
    share = count / in_segment(count)
    value = variables.ratio_origin + r - theta * (mean[:, X] - in_segment(share * mean[:, X]))

    residual = ee - 2 * theta * ex + theta**2 * xx
    noise = _CANCELLED * scatter[:, Y, Y] / d**2 + count * (_ROUNDING * value) ** 2
    residual = np.where(residual <= noise, 0, residual)
    # Kish's effective number of units, (Σ D)² / Σ D², is small if a few have most of the orders.
    effective = np.where(np.isnan(r), np.nan, count / (1 + scatter[:, D, D] / (count * d**2)))
    df = (effective - 1) * (1 - (theta != 0) / in_segment(effective - 1).clip(1))
    # A variant whose units are all alike, as with no order yet, takes its segment's spread.
    pooled = in_segment(residual / count**2 * effective**2) / in_segment(df)
    variance = np.where(residual > 0, residual / count**2 * effective / df, pooled / effective)
    shared = theta**2 * in_segment(xx) / in_segment(count) ** 2
    covariance = theta * share * (ex - theta * xx) / count**2
    return Estimates(value, variance, df, shared, covariance)
