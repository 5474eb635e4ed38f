"""The negative binomial distribution."""

from typing import Any, ClassVar, Self, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.closed_form import ClosedFormFamily
from prmljax.core.density import require_same
from prmljax.core.estimation import Estimate, at_limit, if_finite
from prmljax.core.registry import register
from prmljax.data.averages import Range, means, solve_score
from prmljax.data.constraints import count, positive
from prmljax.data.inputs import Arrays, Frozen, Numbers
from prmljax.data.rows import Rows
from prmljax.distributions.discrete.counting import Counting
from prmljax.numerics.elementary import divide, epsilon, log1mexp, log_growth, nan_unless
from prmljax.numerics.random.samplers import gamma_draw, poisson_draw
from prmljax.numerics.special.evidence import gamma_penalty, peak_growth
from prmljax.numerics.special.saddle import (
    beta_log_normalizer,
    deviance,
    digamma_diff,
    digamma_diff_excess,
    factorial_excess,
    mixing_entropy,
    split_deviance,
)
from prmljax.numerics.special.tails import Tails, beta_tails


@register("NegativeBinomial")
@final
class NegativeBinomial(Counting, ClosedFormFamily):
    """A count that varies more than a Poisson's, because its rate is an unknown Gam(a, b).

    It is the predictive of `PoissonModel`. SciPy's `nbinom(n, p)` has n = a and p = b / (1 + b).
    For a fixed a, η = (−ln(1 + b),) and u(x) = (x,).

    Args:
        concentration: a > 0.
        rate: b > 0. The mean is a / b.

    >>> pj.NegativeBinomial(6.0, 2.0).variance
    Array(4.5, dtype=float32)
    """

    concentration: Array = parameter(positive)
    rate: Array = parameter(positive)
    support = count
    _limits: ClassVar = (
        at_limit("the counts vary no more than a Poisson's"),
        at_limit("the counts are 0"),
    )
    _example: ClassVar = 4.0, 0.5
    _from_scipy: ClassVar = {"nbinom": lambda n, p: NegativeBinomial(n, p / (1 - p))}
    _strengths: ClassVar = ({"concentration": 1, "rate": 1},)

    def __init__(self, concentration: Numbers, rate: Numbers) -> None:
        self._store(concentration=concentration, rate=rate)

    def _chances(self) -> tuple[Array, Array]:
        """Return SciPy's p = b / (1 + b), and 1 − p."""
        return divide(self.rate, 1 + self.rate), divide(1.0, 1 + self.rate)

    def _sample(self, key: Array) -> Array:
        first, second = jax.random.split(key)
        mixing = jax.lax.stop_gradient((self.concentration, self.rate))
        return poisson_draw(second, gamma_draw(first, *mixing))

    def _log_prob(self, x: Array) -> Array:
        exposure = jnp.ones((), x.dtype)
        return -factorial_excess(x) - gamma_penalty(self.concentration, self.rate, x, exposure)

    def _tails(self, x: Array) -> Tails:
        return beta_tails(self.concentration, x + 1, *self._chances())

    def _check_comparable(self, other: Self) -> None:
        require_same("concentration", self.concentration, other.concentration)

    def _kl(self, other: Self) -> Array:
        value = split_deviance(self.concentration, self.mean, *other._chances())
        return nan_unless(self.concentration == other.concentration, value)

    @property
    @guarded
    def mean(self) -> Array:
        return divide(self.concentration, self.rate)

    @property
    @guarded
    def variance(self) -> Array:
        return self.mean + divide(self.mean, self.rate)

    @property
    @guarded
    def mode(self) -> Array:
        return jnp.floor(jnp.maximum(self.concentration - 1, 0) / self.rate)

    def _natural(self) -> Arrays:
        return (-jnp.log1p(self.rate),)

    def _from_natural(self, eta: Array) -> Self:
        return from_params(type(self), concentration=self.concentration, rate=jnp.expm1(-eta))

    def _log_base(self, x: Array) -> Array:
        a = self.concentration
        return mixing_entropy(a, x) - peak_growth(a, x) - factorial_excess(x)

    def _log_normalizer(self, eta: Array) -> Array:
        return -self.concentration * log1mexp(eta)

    def _from_mean(self, mean: Array) -> Self:
        a = self.concentration
        return from_params(type(self), concentration=a, rate=divide(a, mean))

    def _conjugate_log_normalizer(self, nu: Array, chi: Array) -> Array:
        return beta_log_normalizer(nu * chi, nu * self.concentration + 1)

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        """Solve the score equation for a, which has one root at most (Levin and Reeds 1977)."""
        count, (mean,) = means(rows, lambda x: (x,))
        a, flags = self.concentration, list[Array]()
        within = Range(jnp.full_like(mean, epsilon(mean) ** 2), 1 + mean)
        if "concentration" not in frozen and "rate" in frozen:
            table, within = (self.rate,), within._replace(scale=within.scale * (1 + self.rate))
            a, *flags = solve_score(rows, _score_at_rate, divide, mean * self.rate, within, table)
        elif "concentration" not in frozen:
            (variance,) = means(rows, lambda x, mean: ((x - mean) ** 2,), mean)[1]
            start = mean * mean / jnp.maximum(variance - mean, 0.01 * mean)
            a, *flags = solve_score(rows, _score_at_mean, divide, start, within, (mean,))
        # With only zeros, the limit is the point 0.
        rate = divide(a, jnp.where(mean > 0, mean, epsilon(mean) ** 2 * jnp.minimum(a, 1)))
        value = from_params(type(self), concentration=a, rate=rate)
        found = Estimate(value, if_finite(count, mean), *flags)
        return found._replace(limit=jnp.where(mean > 0, found.limit, 2))

    def _to_scipy(self, stats: Any) -> Any:
        return stats.nbinom(self.concentration, self.rate / (1 + self.rate))


def _score_at_rate(x: Array, rate: Array, a: Array) -> Arrays:
    """Return two terms of a row, whose difference is the score in a at a known rate."""
    return digamma_diff(a, x), log_growth(rate, jnp.ones_like(x))


def _score_at_mean(x: Array, mean: Array, a: Array) -> Arrays:
    """Return `_score_at_rate` for a known mean, in terms that do not cancel near the Poisson."""
    change = divide(x - mean, a + mean)
    loss = deviance(jnp.ones_like(change), divide(a + x, a + mean), change)
    return digamma_diff_excess(a, x), loss
