"""Compare each variant's posterior with its baseline's, and with its rivals', through `pj.compare`.

The rows are variants of one or more metrics. A function returns `COMPARE_COLUMNS`, of shape
(7, rows), with NaN where a row cannot be compared.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from prmljax.distributions.continuous.beta import Beta
from prmljax.distributions.continuous.student_t import StudentT
from prmljax.experiments.estimates import Estimates
from prmljax.tables.batches import float64_if, on_host, repeat_if_few
from prmljax.tables.readouts.comparisons import chances_and_losses, lifts
from prmljax.tables.readouts.posteriors import Posteriors
from prmljax.tables.readouts.readout import COMPARE_COLUMNS, ConditionalPosteriors

_LEAST_FACTOR = 1e-3  # of 1 − β in `_relative_lifts`, which divides by it


class Rivals(NamedTuple):
    """Which rows are compared with which."""

    baseline: np.ndarray
    """The row of each row's baseline, or −1 if its segment has none."""
    least_is_best: np.ndarray

    def taking_part(self, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the usable variants of a usable baseline, and the rows of both as a mask."""
        others = self.baseline != np.arange(len(usable))
        rows = np.flatnonzero(usable & others & (self.baseline >= 0) & usable[self.baseline])
        taking_part = np.zeros(len(usable), bool)
        taking_part[rows] = taking_part[self.baseline[rows]] = True
        return rows, taking_part


class Options(NamedTuple):
    """The arguments of `pj.compare`."""

    mass: float
    relative: bool
    rope: Any


def _independent(family: Any, parameters: Any) -> ConditionalPosteriors:
    """Return a family's members as the posteriors of rows that share no uncertain prior."""
    rows = np.arange(len(parameters[0]))
    with float64_if(True):
        batch = on_host(family(*(x[repeat_if_few(rows)] for x in parameters)))
    return ConditionalPosteriors(Posteriors.of(batch, True), rows[:, None], np.ones(1))


def _lifts(family: Any, ours: Any, theirs: Any, options: Options) -> np.ndarray:
    """Compare pairs of a family's members, given the parameters of each side."""
    rows = np.arange(len(ours[0]))
    both = _independent(family, np.concatenate([ours, theirs], 1))
    return lifts(both, rows, rows + len(rows), **options._asdict())


def _chances(family: Any, parameters: Any, experiment: np.ndarray) -> np.ndarray:
    """Return `prob_best` and `expected_loss` among the members of each experiment."""
    members, every = _independent(family, parameters), np.ones(len(experiment), bool)
    return chances_and_losses(members, experiment, every, "max")


def compare_rates(
    successes: np.ndarray, failures: np.ndarray, rivals: Rivals, options: Options
) -> np.ndarray:
    """Compare rates by their posteriors under Jeffreys' prior."""
    shapes = np.stack([successes, failures]) + 0.5
    found = np.full((len(COMPARE_COLUMNS), len(successes)), np.nan)
    rows, part = rivals.taking_part(np.ones(len(successes), bool))
    if len(rows):
        found[:-2, rows] = _lifts(Beta, shapes[:, rows], shapes[:, rivals.baseline[rows]], options)
        # The least rate of success is the greatest rate of failure.
        shapes = np.where(rivals.least_is_best, shapes[::-1], shapes)
        found[-2:, part] = _chances(Beta, shapes[:, part], rivals.baseline[part])
    return found


def compare_estimates(estimates: Estimates, rivals: Rivals, options: Options) -> np.ndarray:
    """Compare means, ratios and adjusted rates by their t posteriors."""
    found = np.full((len(COMPARE_COLUMNS), len(estimates.value)), np.nan)
    rows, part = rivals.taking_part(estimates.usable)
    if not len(rows):
        return found
    # About the baseline's value, float32 resolves the posteriors however far from 0 they lie.
    offset, baselines = estimates.value - estimates.value[rivals.baseline], rivals.baseline[rows]
    scale = np.sqrt(np.where(part, estimates.variance, 1))
    if options.relative:
        found[:-2, rows] = _relative_lifts(estimates, rows, baselines, options)
    else:
        ours, theirs = ((estimates.df[i], offset[i], scale[i]) for i in (rows, baselines))
        found[:-2, rows] = _lifts(StudentT, ours, theirs, options)
    gain = np.where(rivals.least_is_best, -offset, offset)
    parameters = estimates.df[part], gain[part], scale[part]
    found[-2:, part] = _chances(StudentT, parameters, rivals.baseline[part])
    return found


def _relative_lifts(
    estimates: Estimates, rows: np.ndarray, baselines: np.ndarray, options: Options
) -> np.ndarray:
    """Return the columns of (B − A) / |A|, for values B and baselines A that may be correlated.

    With β = cov(A, B) / var A, the variable C = (B − β A) / (1 − β) is independent of A, and the
    lift of B is 1 − β times the lift of C.
    """
    a, b = estimates.take(baselines), estimates.take(rows)
    variance, gap = a.whole_variance, b.value - a.value
    slope = (a.variance + a.covariance - b.covariance) / variance  # −cov(B − A, A) / var A
    factor = np.copysign(abs(slope).clip(_LEAST_FACTOR), slope)
    # What is left of var(B − A) given A. Rounding could make it negative where it is tiny.
    left = (a.variance + b.variance - slope**2 * variance).clip(1e-6 * b.variance)
    ours = b.df, a.value + gap / factor, np.sqrt(left) / abs(factor)
    options = options._replace(rope=options.rope / abs(factor))
    greater, *ends, equivalent = _lifts(StudentT, ours, (a.df, a.value, np.sqrt(variance)), options)
    median, low, high = factor * np.array(ends)
    greater = np.where(factor > 0, greater, 1 - greater)
    lift = np.array([median, np.minimum(low, high), np.maximum(low, high), equivalent])
    return np.vstack([greater, np.where(a.value == 0, np.nan, lift)])


def baselines_near_zero(estimates: Estimates, rivals: Rivals, mass: float) -> np.ndarray:
    """Return the baselines that are compared with, and whose interval holds 0."""
    rows = np.unique(rivals.baseline[rivals.taking_part(estimates.usable)[0]])
    own = estimates.take(rows)
    reach = special.stdtrit(own.df, (1 + mass) / 2) * np.sqrt(own.whole_variance)
    return rows[abs(own.value) < reach]
