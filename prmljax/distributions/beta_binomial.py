"""The beta-binomial distribution."""

from typing import final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import guarded, parameter
from prmljax.core.constraints import Interval, count, positive, up_to
from prmljax.core.distribution import Distribution
from prmljax.core.inputs import Numbers
from prmljax.numerics.elementary import divide
from prmljax.numerics.evidence import beta_penalty
from prmljax.numerics.saddle import binomial_log_peak
from prmljax.numerics.samplers import beta_draw, binomial_draw


@final
class BetaBinomial(Distribution):
    """A binomial of `total_count` trials whose chance is a Beta(`alpha`, `beta`) (PRML 2.1.1).

    >>> pj.BetaBinomial(8, 1.0, 3.0).mean
    Array(2., dtype=float32)
    """

    total_count: Array = parameter(count)
    alpha: Array = parameter(positive)
    beta: Array = parameter(positive)

    def __init__(self, total_count: Numbers, alpha: Numbers, beta: Numbers) -> None:
        self._store(total_count=total_count, alpha=alpha, beta=beta)

    @property
    def support(self) -> Interval:
        return up_to(self.total_count)

    @property
    @guarded
    def mean(self) -> Array:
        return self.total_count * divide(self.alpha, self.alpha + self.beta)

    @property
    @guarded
    def variance(self) -> Array:
        total = self.alpha + self.beta
        return self.mean * divide(self.beta, total) * divide(total + self.total_count, total + 1)

    @property
    @guarded
    def mode(self) -> Array:
        n, a, b = self.total_count, self.alpha, self.beta
        peak = jnp.floor((n + 1) * divide(a - 1, jnp.where(a + b > 2, a + b - 2, 1)))
        return jnp.where(a + b > 2, jnp.clip(peak, 0, n), jnp.where(a > b, n, 0))

    def _log_prob(self, x: Array) -> Array:
        failures = self.total_count - x
        return binomial_log_peak(x, failures) - beta_penalty(self.alpha, self.beta, x, failures)

    def _sample(self, key: Array) -> Array:
        first, second = jax.random.split(key)
        chances = beta_draw(first, *jax.lax.stop_gradient((self.alpha, self.beta)))
        return binomial_draw(second, self.total_count, *chances)
