"""The Weibull distribution."""

from typing import Any, ClassVar, Self, final

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.censoring import Events, by_event, maximize_censored
from prmljax.core.estimation import Estimate, if_finite, schema_of
from prmljax.core.link_scale import LinkScale
from prmljax.core.registry import register
from prmljax.core.univariate import Univariate
from prmljax.data.averages import means
from prmljax.data.constraints import nonnegative, positive
from prmljax.data.inputs import Frozen, Numbers
from prmljax.data.rows import Rows
from prmljax.distributions.continuous.link_scales import WeibullLog
from prmljax.numerics.elementary import (
    divide,
    epsilon,
    exp_excess,
    log_ratio,
    nan_unless,
    times_exp,
    times_log,
)
from prmljax.numerics.random.samplers import exponential_draw, keep_positive
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import bracketed
from prmljax.numerics.special.log_gamma import log_gamma_excess
from prmljax.numerics.special.quantiles import log_levels
from prmljax.numerics.special.tails import Tails


@register("Weibull")
@final
class Weibull(Univariate):
    """P(X > x) = exp(−(x / λ)ᵏ), the law of a lifetime whose hazard is a power of its age.

    Args:
        concentration: k. The hazard rises with age if it is over 1, and falls if it is under.
        scale: λ, the age by which 63% have failed.

    >>> d = pj.Weibull.fit([81, 90, 94, 99, 97, 100], censored=[0, 0, 0, 0, 1, 1])
    >>> round(float(d.concentration), 2), round(float(d.scale), 2)
    (14.36, 98.44)
    """

    concentration: Array = parameter(positive)
    scale: Array = parameter(positive)
    support = nonnegative
    _schema: ClassVar = schema_of(positive)
    _from_scipy: ClassVar = {"weibull_min": lambda c, scale: Weibull(c, scale)}
    _scaled_by: ClassVar = "scale", 1
    _strengths: ClassVar = ({"concentration": 0.5},)

    def __init__(self, concentration: Numbers, scale: Numbers) -> None:
        self._store(concentration=concentration, scale=scale)

    def _at_cumulative_hazard(self, hazard: Array) -> Array:
        """Return the x at which −ln P(X > x) is `hazard`."""
        return times_exp(self.scale, divide(jnp.log(hazard), self.concentration))

    def _sample(self, key: Array) -> Array:
        return keep_positive(self._at_cumulative_hazard(exponential_draw(key, self.scale)))

    def _log_prob(self, x: Array) -> Array:
        k, t = self.concentration, _precise_log_ratio(x, self.scale)
        hazard = jnp.exp(times_log(k, t))
        value = log_ratio(k, self.scale) + times_log(k - 1, t) - hazard
        return jnp.where(hazard == jnp.inf, -jnp.inf, value)

    def _tails(self, x: Array) -> Tails:
        z = times_log(self.concentration, _precise_log_ratio(x, self.scale))
        lower, hazard = z < -1, jnp.exp(jnp.where(z < -40, -40, z))
        # 1 − exp(−H) is H less a small part of it, which holds where H underflows.
        small = jnp.where(lower, hazard, 1)
        below = z + jnp.log1p(-divide(exp_excess(-small), small))
        edge = jnp.where((x == 0) & (self.concentration == 1), divide(x, self.scale), 0)
        return Tails(jnp.where(lower, below, -hazard), lower, edge=edge)

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        return self._at_cumulative_hazard(-log_levels(p, q)[1])

    @property
    def _link_scale(self) -> LinkScale:
        return WeibullLog(self)

    @guarded
    def entropy(self) -> Array:
        k = self.concentration
        return 1 + np.euler_gamma * divide(k - 1, k) + log_ratio(self.scale, k)

    def _kl(self, other: Self) -> Array:
        # Two terms that are never negative, so nothing cancels between close distributions.
        k, theirs = self.concentration, other.concentration
        ratio, gap = divide(theirs, k), divide(theirs - k, k)
        bend = log_gamma_excess(ratio, gap)
        log_moment = bend - np.euler_gamma * gap + _precise_log_ratio(theirs, k)
        return bend + exp_excess(theirs * _precise_log_ratio(self.scale, other.scale) + log_moment)

    @property
    @guarded
    def mean(self) -> Array:
        h = divide(1.0, self.concentration)
        return times_exp(self.scale, log_gamma_excess(1 + h, h) - np.euler_gamma * h)

    @property
    @guarded
    def variance(self) -> Array:
        return self.std**2

    @property
    @guarded
    def std(self) -> Array:
        # E[xⁿ] = λⁿ Γ(1 + n / k). In ln(E[x²] / E[x]²), the tangents of ln Γ cancel exactly.
        h = divide(1.0, self.concentration)
        both = jnp.stack([h, 2 * h])
        first, second = log_gamma_excess(1 + both, both)
        share = -jnp.expm1(2 * first - second)
        return times_exp(self.scale, second / 2 - np.euler_gamma * h) * jnp.sqrt(share)

    @property
    @guarded
    def mode(self) -> Array:
        peaked = self.concentration > 1
        k = jnp.where(peaked, self.concentration, 2)
        return jnp.where(peaked, self.scale * jnp.exp(-jnp.log1p(divide(1.0, k - 1)) / k), 0)

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        return self._estimate_censored(rows, frozen, Events.of(rows))

    def _estimate_censored(self, rows: Rows, frozen: Frozen, events: Events) -> Estimate:
        k, last = self.concentration, events.last
        if "concentration" not in frozen:
            term = by_event(rows, lambda x, event, last: (event * _log_over_last(x, last),))
            depth = divide(-means(rows, term, last)[1][0], events.share)
            if "scale" in frozen:
                k = lax.stop_gradient(1 / (depth + abs(_precise_log_ratio(last, self.scale))))
                start = from_params(type(self), concentration=k, scale=self.scale)
                return maximize_censored(start, rows, frozen, events)
            k = _best_concentration(rows, last, nan_unless(~events.tied, depth))
        hazard = divide(_tilted_moments(rows, last, k)[0], events.share)
        scale = times_exp(last, divide(jnp.log(hazard), k))
        value = from_params(type(self), concentration=k, scale=scale)
        return Estimate(value, if_finite(events.weight, events.share))

    def _to_scipy(self, stats: Any) -> Any:
        return stats.weibull_min(self.concentration, scale=self.scale)


def _precise_log_ratio(x: Array, y: Array) -> Array:
    """Return ln(x / y) to full relative precision, as a large k multiplies it."""
    near = abs(x - y) < y / 2
    return jnp.where(near, jnp.log1p(divide(jnp.where(near, x - y, 0), y)), log_ratio(x, y))


def _log_over_last(x: Array, last: Array) -> Array:
    """Return ln(x / last). Only a row of weight 0 can lie beyond `last`."""
    return _precise_log_ratio(jnp.where(x > last, last, x), last)


def _tilted_moments(rows: Rows, last: Array, k: Array) -> tuple[Array, ...]:
    """Return the means of eᶻ, z eᶻ and z² eᶻ for z = k ln(x / last), which is never positive."""

    def term(x: Array, _: Array, last: Array, k: Array) -> tuple[Array, ...]:
        z = k * _log_over_last(x, last)
        power = jnp.exp(z)
        return power, z * power, z * (z * power)

    return means(rows, by_event(rows, term), last, k)[1]


def _best_concentration(rows: Rows, last: Array, depth: Array) -> Array:
    """Return the k at which the likelihood, at its best scale, is greatest.

    `depth` is the mean of ln(last / x) over the events. With u = ln(k × depth), the score is 1 − eᵘ
    − E[z] under weights tilted by eᶻ. It falls, and −E[z] lies between 0 and the logarithm of the
    total weight over the last row's, which brackets its one root.
    """

    def residual(u: Array, rows: Rows, last: Array, depth: Array) -> tuple[Array, Array]:
        mass, first, second = _tilted_moments(rows, last, divide(jnp.exp(u), depth))
        mean = divide(first, mass)
        level = jnp.exp(u) + mean
        return level - 1, level + (divide(second, mass) - mean**2)

    def propose(u: Array) -> tuple[Array, Array]:
        value, slope = residual(u, *lax.stop_gradient((rows, last, depth)))
        step = -value / jnp.maximum(slope, epsilon(u))
        return step, abs(step) < epsilon(u) ** 0.5

    ones = jnp.ones_like(depth)
    u = bracketed(propose, 0.7 * ones, -0.1 * ones, 7 * ones)
    return divide(jnp.exp(implicit(residual, u, (rows, last, depth))), depth)
