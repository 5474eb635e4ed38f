"""Subtract the statistics of some rows, and tell rounding from rows that cannot have been there.

A difference keeps the rounding errors of every larger sum that came before it. So a member that
has shrunk is judged against the largest sums that it has held, which are its `Peaks`.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.data.averages import trailing_like
from prmljax.data.statistics import CountStatistics, Durations, Statistics
from prmljax.kernels import device_arrays
from prmljax.numerics.elementary import epsilon, trailing
from prmljax.numerics.linalg import matrices
from prmljax.numerics.reductions.compensated import Total

_DRIFT = 2.0**-12  # the share of its peak that millions of float32 roundings may move a sum by
_EXACT = 2.0**22  # below this, float32 adds whole numbers exactly

Faults = OrderedDict[str, Any]
"""Each reason to refuse a removal, in words, and a mask of (*batch, ...) of where it holds."""


class Peaks(NamedTuple):
    """The largest statistics from which each member has had rows removed, or else zeros."""

    weight: Array
    """The largest `count`."""
    size: Array
    """The scatter's diagonal, or without a scatter, the summed magnitudes of the other fields."""
    fall: Array
    """The most that one removal has changed the scatter's diagonal, `total` or `log_likelihood`."""

    @classmethod
    def empty(cls, stats: Statistics) -> Self:
        count, size = stats.count.value, stats.totals()["mean" if stats.centred else "count"].value
        return cls(*device_arrays(*((0, x.shape, x.dtype) for x in (count, size, size))))

    def including(self, stats: Statistics, left: Statistics) -> Self:
        """Return the peaks after a removal from `stats` that leaves `left`."""
        count, totals, fall = stats.count.value, stats.totals(), self.fall
        if stats.centred:
            size = _diagonal(totals["scatter"].value, count)
            fall = size - _diagonal(left.totals()["scatter"].value, count).clip(0)
        else:
            others = (abs(total.value) for name, total in totals.items() if name != "count")
            size = sum(x.sum(tuple(range(count.ndim, x.ndim))) for x in others)  # type: ignore[assignment]
        if isinstance(stats, Durations | CountStatistics):
            name = "total" if isinstance(stats, Durations) else "log_likelihood"
            fall = abs(totals[name].minus(left.totals()[name]))
        new = jax.tree.map(jnp.maximum, (*self,), (count, size, fall))
        return type(self)(*jax.lax.stop_gradient(new))

    @property
    def rounding(self) -> Array:
        """The error that removals may have left in the scatter's diagonal.

        A running total adds exactly, so only its steps are rounded, and the largest step dominates.
        """
        return 4 * epsilon(self.fall) * self.fall


def impossible_sums(left: Mapping[str, Any], slack: Mapping[str, Any], emptied: Any) -> Faults:
    """Return the faults of non-negative sums after a subtraction, for NumPy or JAX arrays.

    Args:
        left: What is left of `count` and of each such sum, as (*batch, ...).
        slack: How far rounding may have moved each.
        emptied: Which members have no rows left, (*batch).
    """
    faults: Faults = OrderedDict()
    for name, x in left.items():
        faults[f"its {name} would be negative"] = x < -slack[name]
        if name != "count":
            stray = trailing_like(emptied, x) & (x > slack[name])
            faults[f"it would have {name} but no rows"] = stray
    if "censored" in left:
        excess = left["censored"] - left["count"]
        faults["more would be censored than it has"] = excess > slack["count"] + slack["censored"]
    if "events" in left:
        unexposed = (left["events"] > slack["events"]) & (left["exposure"] <= 0)
        faults["events would have no exposure"] = unexposed
    return faults


def subtract(
    before: Statistics, removed: Statistics, peaks: Peaks
) -> tuple[Statistics, Peaks, Faults]:
    """Return the statistics less those of some of their rows, the new peaks, and any faults.

    All have one batch shape. A sum that rounding has made negative becomes 0, as does all of a
    member that has no rows left.
    """
    left = before.minus(removed)
    peaks = peaks.including(before, left)
    count, rounding = left.count.value, 8 * epsilon(peaks.weight) * peaks.weight
    emptied = count <= jnp.where(_is_whole(count), 0, rounding)
    faults = _faults_of_sums(left, peaks, emptied)
    totals = left.totals()
    for name in left.nonnegative:
        totals[name] = totals[name].zeroed(totals[name].value < 0)
    if "censored" in left.nonnegative:
        ended = left.count.minus(totals["censored"])
        none_ended = ended <= jnp.where(_is_whole(ended), 0, rounding)
        totals["censored"] = left.count.where(none_ended, totals["censored"])
    if left.centred:
        faults |= _faults_of_moments(before, removed, left, peaks, emptied)
        totals["scatter"], peaks = _settled_scatter(left, peaks)
    kept = left.from_totals(totals), peaks
    stats, peaks = jax.tree.map(lambda x: jnp.where(trailing_like(emptied, x), 0, x), kept)
    for why, wrong in faults.items():
        faults[why] = wrong.any(tuple(range(count.ndim, wrong.ndim)))
    return stats, peaks, faults


def _is_whole(x: Array) -> Array:
    return x == x.round()


def _diagonal(scatter: Array, count: Array) -> Array:
    """Return the sums of squares in the scatter of vectors, or that of scalars as it is."""
    return matrices.stored_diagonal(scatter) if scatter.ndim > count.ndim else scatter


def _faults_of_sums(left: Statistics, peaks: Peaks, emptied: Array) -> Faults:
    """Return the faults of all but the mean and the scatter. Whole numbers get no slack."""

    def slack(name: str, x: Array) -> Array:
        peak = trailing_like(peaks.weight if name == "count" else peaks.size, x)
        return jnp.where(_is_whole(x) & (peak < _EXACT), 0, _DRIFT * peak)

    values = {name: total.value for name, total in left.totals().items()}
    sums = {name: values.pop(name) for name in ("count", *left.nonnegative)}
    faults = impossible_sums(sums, {name: slack(name, x) for name, x in sums.items()}, emptied)
    for name, x in () if left.centred else values.items():
        stray = trailing_like(emptied, x) & (abs(x) > _DRIFT * trailing_like(peaks.size, x))
        faults[f"its last rows had another {name}"] = stray
    return faults


def _faults_of_moments(
    before: Any, removed: Any, left: Any, peaks: Peaks, emptied: Array
) -> dict[str, Array]:
    """Return the faults of the mean and the scatter, as masks of the mean's shape."""
    count, mean = before.count.value, before.mean.value
    # A row may have come with all its digits and leave without them, or the other way round.
    shift = epsilon(mean) * abs(mean) * trailing_like(jnp.sqrt(peaks.weight), mean)
    slack = _DRIFT * peaks.size + shift * (shift + 2 * jnp.sqrt(peaks.size))
    misfit = abs(_diagonal(before.scatter.minus(removed.scatter), count))
    misfit += trailing_like(count, mean) * before.mean.minus(removed.mean) ** 2
    negative = _diagonal(left.scatter.value, count) < -slack
    if mean.ndim > count.ndim:  # in some direction, though perhaps along no axis
        unit = jnp.sqrt(jnp.where(slack > 0, slack, 1))
        scaled = left.scatter.value / unit[..., None] / unit[..., None, :]
        factor = matrices.cholesky(scaled + mean.shape[-1] * matrices.identity_like(scaled))
        negative |= jnp.isnan(matrices.diagonal(factor)) & trailing(left.is_finite(), 1)
    # A count that is only just above 0 may be that of a row of next to no weight.
    none_left = trailing_like(left.count.value <= 0, mean)
    return {
        "its last rows had other values": none_left & (misfit > slack),
        "its variance would be negative": trailing_like(~emptied, mean) & negative,
    }


def _settled_scatter(left: Any, peaks: Peaks) -> tuple[Total, Peaks]:
    """Return the scatter with 0 for a column of which only rounding is left, and the peaks."""
    count = left.count.value
    constant = _diagonal(left.scatter.value, count) <= peaks.rounding
    # For one row that 0 is exact. What stays is the square of its mean's error, which is far less.
    single = constant & trailing_like(count == 1, constant)
    peaks = peaks._replace(fall=jnp.where(single, 16 * epsilon(count) * peaks.fall, peaks.fall))
    if constant.ndim > count.ndim:
        constant = constant[..., None] | constant[..., None, :]
    return left.scatter.zeroed(constant), peaks


def lost_total(stats: Durations, peaks: Peaks, prior_total: Array) -> Array:
    """Return where rounding may have moved the rate by a quarter of its standard error."""
    rounding = epsilon(peaks.fall) / 2 * peaks.fall
    margin = 4 * jnp.sqrt(stats.count.value.clip(1, 2**16))
    return stats.total.value + prior_total < margin * rounding


def lost_likelihood(log_likelihood: Array, fall: Array) -> Array:
    """Return where removals may have left an error in the log-likelihood of counts that matters.

    That is a tenth of a nat, beyond 100 of its own roundings. `fall` is that of the `Peaks`.
    """
    return epsilon(fall) * (fall - 100 * abs(log_likelihood)) > 0.1


def lost_spread(stats: Any, peaks: Peaks, others: Array) -> tuple[Array, Array]:
    """Return the columns whose spread removals have rounded away, and those that pass as ties.

    A column is lost if its rounding may move the variance by about a quarter of its standard error.
    A constant one with no `others` is not, as ties look the same, and it has no posterior.

    Args:
        stats: What `subtract` has left, with a scatter.
        peaks: Its peaks.
        others: What the prior and the known parameters add to the scatter's diagonal.
    """
    squares = _diagonal(stats.scatter.value, stats.count.value)
    count = trailing_like(stats.count.value, squares)
    doubtful = squares + others < jnp.sqrt(8 * count).clip(8, 1024) * peaks.rounding
    excused = (others == 0) & ((squares == 0) | (count <= 1))
    return doubtful & ~excused, doubtful & excused & (count > 1)
