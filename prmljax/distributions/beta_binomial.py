"""The beta-binomial distribution."""

from typing import ClassVar, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.averages import Range, balance, means
from prmljax.core.batched import guarded, parameter
from prmljax.core.constraints import Interval, count, positive, up_to
from prmljax.core.estimation import Estimate, Frozen, if_finite
from prmljax.core.exponential_family import Arrays
from prmljax.core.inputs import Numbers
from prmljax.core.rows import Rows
from prmljax.distributions import polya
from prmljax.distributions.totals import SUCCESSES, Totalled
from prmljax.numerics.elementary import (
    divide,
    epsilon,
)
from prmljax.numerics.evidence import beta_penalty
from prmljax.numerics.saddle import binomial_log_peak, digamma_rise
from prmljax.numerics.samplers import beta_draw, binomial_draw


@final
class BetaBinomial(Totalled):
    """A binomial of `total_count` trials whose chance is a Beta(`alpha`, `beta`) (PRML 2.1.1).

    >>> pj.BetaBinomial(8, 1.0, 3.0).mean
    Array(2., dtype=float32)
    """

    total_count: Array = parameter(count)
    alpha: Array = parameter(positive)
    beta: Array = parameter(positive)
    _schema: ClassVar = SUCCESSES
    _limit: ClassVar = polya.LIMIT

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

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        known = self._known(rows)
        if not frozen & {"alpha", "beta"}:
            found = polya.best_concentration(polya.two_classes, rows, known)
            alpha, beta = jnp.unstack(found.value, axis=-1)
            return found._replace(value=self._replace(alpha=alpha, beta=beta))
        free, held = ("beta", self.alpha) if "alpha" in frozen else ("alpha", self.beta)

        def score(x: Array, n: Array, held: Array, a: Array) -> Arrays:
            return digamma_rise(a, x if free == "alpha" else n - x), digamma_rise(a + held, n)

        count, (trials,) = means(rows, lambda x, n: (n + 0 * x,), *known)
        within = Range(held * epsilon(held) ** 2, (held + 1) * (trials + 1) * count.clip(1))
        size, *flags = balance(rows, score, divide, held, within, (*known, held))
        return Estimate(self._replace(**{free: size}), if_finite(count, trials), *flags)
