"""Sufficient statistics that can be merged: their base classes, and those of scalar rows."""

import abc
from functools import reduce
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.data.averages import trailing_like, weighted
from prmljax.data.inputs import Shape
from prmljax.data.moments import moments
from prmljax.data.pytree import Pytree, assemble, fields_of, replace
from prmljax.data.rows import Rows
from prmljax.kernels import device_arrays
from prmljax.numerics.elementary import mask_invalid, share
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.special.evidence import rate_pooling_loss, split_pooling_loss
from prmljax.numerics.special.saddle import binomial_log_peak, poisson_log_pmf, split_deviance

EventShapes = tuple[tuple[str, Shape], ...]
"""The name of each statistic, and its shape for one member."""


def all_finite(tree: Any, rank: int) -> Array:
    """Return the members that are finite in every leaf, whose first `rank` axes are the batch."""
    each = (jnp.isfinite(x).all(tuple(range(rank, x.ndim))) for x in jax.tree.leaves(tree))
    return reduce(jnp.logical_and, each)


class Statistics(Pytree):
    """The statistics of each member's rows. Every field is a `Total` of shape (*batch, *event)."""

    count: Total
    """The total weight of the rows."""
    ranks: ClassVar[dict[str, int]] = {}
    """The number of event axes of each field that has any."""
    averages: ClassVar[tuple[str, ...]] = ()
    """The fields that do not grow with the weights."""
    nonnegative: ClassVar[tuple[str, ...]] = ()
    """The fields, besides `count`, that are sums of terms which cannot be negative."""
    centred: ClassVar[int] = 0
    """The number of leading columns that the fields `mean` and `scatter` describe, if any."""

    @classmethod
    @abc.abstractmethod
    def of_rows(cls, rows: Rows) -> Self:
        """Return the statistics of rows that lie on one device."""

    @classmethod
    def of(cls, rows: Rows) -> Self:
        """Return the statistics of any rows.

        A bad row makes its member NaN, and an id out of range makes every member NaN.
        """
        stats = rows.by_shard(cls.of_rows, cls.merged)
        unchecked_ids = rows.ids is not None and rows.count is None
        return mask_invalid(rows.ids_in_range(), stats) if unchecked_ids else stats

    @classmethod
    def arranged(cls, block: Rows, place: Any) -> Rows:
        """Return a block of a concrete table in the order that is quickest to sum at `place`."""
        return block

    @classmethod
    def empty(cls, batch: Shape, events: EventShapes, dtype: np.dtype) -> Self:
        """Return the statistics of no rows, which are all 0."""
        zeros = iter(device_arrays(*[(0, batch + e, dtype) for _, e in events for _ in range(2)]))
        return cls.from_totals({name: Total(next(zeros), next(zeros)) for name, _ in events})

    @classmethod
    def from_totals(cls, totals: dict[str, Total]) -> Self:
        return assemble(cls, **totals)

    def totals(self) -> dict[str, Total]:
        """Return the statistics under their names in a saved file."""
        return fields_of(self)

    def merged(self, other: Self) -> Self:
        """Return the statistics of both sets of rows together."""
        return self.from_totals({k: t.plus(other.totals()[k]) for k, t in self.totals().items()})

    def negated(self) -> Self:
        """Return the statistics with the sign of every weight changed."""
        totals = self.totals()
        sums = {k: t for k, t in totals.items() if k not in self.averages}
        return self.from_totals(totals | jax.tree.map(jnp.negative, sums))

    def minus(self, other: Self) -> Self:
        """Return the inverse of `merged`, with no check that `other`'s rows were among these."""
        return self.merged(other.negated())

    def discounted(self, factor: Array) -> Self:
        """Return the statistics with every weight multiplied by `factor`, of shape (*batch)."""
        totals = self.totals()
        for name in [name for name in totals if name not in self.averages]:
            totals[name] = totals[name].scaled(trailing_like(factor, totals[name].value))
        return self.from_totals(totals)

    def is_finite(self) -> Array:
        """Return which members have only finite statistics."""
        return all_finite([total.value for total in self.totals().values()], self.count.value.ndim)

    @staticmethod
    def by_column(mean: Any) -> tuple:
        """Split a value of the field `mean` into the means of the `centred` columns."""
        return (mean,)

    def shifted(self, *offsets: Array) -> Self:
        """Return the statistics of the same rows, with an offset added to each `centred` column."""
        return replace(self, mean=self.totals()["mean"].plus(offsets[0]))


class CountStatistics(Statistics):
    """Sums of counts, and the rows' `log_likelihood` at the maximum-likelihood estimate.

    The evidence needs the rows' factorials. Their plain sum would cancel against the rest of it,
    whereas the maximised log-likelihood stays small.
    """

    @abc.abstractmethod
    def pooling_loss(self, other: Self) -> Array:
        """Return the log-likelihood that two sets of rows lose by sharing one parameter."""

    def _plus_log_likelihood(self, change: Array) -> Self:
        return replace(self, log_likelihood=self.totals()["log_likelihood"].plus(change))

    def merged(self, other: Self) -> Self:
        return super().merged(other)._plus_log_likelihood(-self.pooling_loss(other))

    def minus(self, other: Self) -> Self:
        left = super().merged(other.negated())
        clipped = jax.tree.map(lambda x: jnp.where(x < 0, 0, x), left)
        return left._plus_log_likelihood(clipped.pooling_loss(other))


class Outcomes(Statistics):
    """The weights of the ones and of the zeros among binary rows."""

    successes: Total
    failures: Total
    nonnegative: ClassVar = "successes", "failures"

    @classmethod
    def of_rows(cls, rows: Rows) -> Self:
        successes, failures = rows.sum(lambda w, x: (w * x, w * (1 - x)))
        return cls(successes.plus(failures), successes, failures)


class BinomialCounts(CountStatistics):
    """The successes and the failures in rows of (successes, trials)."""

    successes: Total
    failures: Total
    log_likelihood: Total
    nonnegative: ClassVar = "successes", "failures"

    @classmethod
    def of_rows(cls, rows: Rows) -> Self:
        def log_pmf(w: Array, x: Array, n: Array, p: Array, q: Array) -> tuple[Array]:
            return (weighted(w, binomial_log_peak(x, n - x) - split_deviance(x, n - x, p, q)),)

        count, successes, failures = rows.count_and_sum(lambda w, x, n: (w * x, w * (n - x)))
        trials = successes.value + failures.value
        chances = share(successes.value, trials), share(failures.value, trials)
        return cls(count, successes, failures, *rows.sum(log_pmf, *chances))

    def pooling_loss(self, other: Self) -> Array:
        counts = (total.value for s in (self, other) for total in (s.successes, s.failures))
        return split_pooling_loss(*counts)


class PoissonCounts(CountStatistics):
    """The sums of rows of (events, exposure)."""

    events: Total
    exposure: Total
    log_likelihood: Total
    nonnegative: ClassVar = "events", "exposure"

    @classmethod
    def of_rows(cls, rows: Rows) -> Self:
        def log_pmf(w: Array, x: Array, exposure: Array, rate: Array) -> tuple[Array]:
            return (weighted(w, poisson_log_pmf(x, rate * exposure)),)

        count, events, exposure = rows.count_and_sum(lambda w, x, e: (w * x, w * e))
        return cls(count, events, exposure, *rows.sum(log_pmf, share(events.value, exposure.value)))

    def pooling_loss(self, other: Self) -> Array:
        sums = (total.value for s in (self, other) for total in (s.events, s.exposure))
        return rate_pooling_loss(*sums)


class Durations(Statistics):
    """The sum of waiting times. Rows that have a `censored` column give `CensoredDurations`."""

    total: Total
    nonnegative: ClassVar[tuple[str, ...]] = ("total",)

    @classmethod
    def of_rows(cls, rows: Rows) -> Any:
        if len(rows.columns) == 1:
            return cls(*rows.count_and_sum(lambda w, x: (w * x,)))
        # The count is built from its parts, so that with no event it equals `censored` exactly.
        total, events, censored = rows.sum(lambda w, x, c: (w * x, w * (1 - c), w * c))
        return CensoredDurations(censored.plus(events), total, censored)

    @property
    def events(self) -> Array:
        """The weight of the rows that are not censored."""
        return self.count.value

    def censorable(self) -> "CensoredDurations":
        """Return the same statistics, with a field for the weight of censored rows."""
        none = Total.of(jnp.zeros_like(self.count.value))
        return CensoredDurations(self.count, self.total, none)

    def merged(self, other: "Durations") -> Any:
        if type(self) is type(other):
            return super().merged(other)
        return self.censorable().merged(other.censorable())


class CensoredDurations(Durations):
    """The sum of waiting times, and the weight of those that had not ended."""

    censored: Total
    nonnegative: ClassVar = "total", "censored"

    @property
    def events(self) -> Array:
        return self.count.minus(self.censored)

    def censorable(self) -> Self:
        return self


def pooled_mean(mean: Total, weight: Array, other: Total, other_weight: Array) -> Total:
    """Return the weighted mean of two means, as a short step from the heavier one."""
    total, gap = weight + other_weight, other.minus(mean)
    first = weight >= other_weight
    step = gap * share(jnp.where(first, other_weight, -weight), total)
    return mean.where(first, other).plus(step)


class Moments(Statistics):
    """The mean of the rows, and their scatter: for scalars, Σ w (x − mean)²."""

    mean: Total
    scatter: Total
    averages: ClassVar[tuple[str, ...]] = ("mean",)
    centred: ClassVar[int] = 1

    @classmethod
    def of_rows(cls, rows: Rows) -> Self:
        count, mean, scatter = moments(rows)
        if rows.schema.summarised:
            (within,) = rows.sum(lambda n, x, variance: (jnp.where(n == 0, 0, n - 1) * variance,))
            scatter = scatter.plus(within)
        return cls(count, mean, scatter)

    def merged(self, other: Self) -> Self:
        """Pool the moments by the formula of Chan, Golub and LeVeque (1979)."""
        n, m, gap = self.count.value, other.count.value, other.mean.minus(self.mean)
        count = self.count.plus(other.count)
        scatter = self.scatter.plus(other.scatter).plus((gap * n) * (gap * share(m, count.value)))
        return type(self)(count, pooled_mean(self.mean, n, other.mean, m), scatter)

    def offset_from(self, loc: Array) -> Array:
        """Return the mean less `loc`, from all the digits of the mean."""
        return self.mean.minus(Total.of(loc))
