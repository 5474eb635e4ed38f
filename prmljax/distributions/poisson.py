"""The Poisson distribution."""

from typing import Self, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import guarded, parameter
from prmljax.core.centred import Centred
from prmljax.core.constraints import count, nonnegative
from prmljax.core.exponential_family import Arrays
from prmljax.core.inputs import Numbers
from prmljax.core.univariate import Counting
from prmljax.numerics.elementary import (
    log,
    times_log,
)
from prmljax.numerics.saddle import (
    deviance,
    factorial_excess,
    gamma_log_normalizer,
    poisson_log_pmf,
)
from prmljax.numerics.samplers import poisson_draw
from prmljax.numerics.tails import Tails, gamma_tails


@final
class Poisson(Counting, Centred):
    """λˣ exp(−λ) / x!, where `rate` is λ ≥ 0.

    η = (ln λ,) and u(x) = (x,).

    >>> round(float(pj.Poisson(1e7).log_prob(1e7)), 4)
    -8.978
    """

    rate: Array = parameter(nonnegative)
    support = count

    def __init__(self, rate: Numbers) -> None:
        self._store(rate=rate)

    @property
    @guarded
    def mean(self) -> Array:
        return self.rate

    @property
    def variance(self) -> Array:
        return self.mean

    @property
    @guarded
    def mode(self) -> Array:
        return jnp.floor(self.rate)

    def _log_prob(self, x: Array) -> Array:
        return poisson_log_pmf(x, self.rate)

    def _kl(self, other: Self) -> Array:
        return deviance(self.rate, other.rate)

    def _sample(self, key: Array) -> Array:
        return poisson_draw(key, self.rate)

    def _tails(self, x: Array) -> Tails:
        return gamma_tails(x + 1, self.rate, self.rate - x - 1).flipped()

    def _natural(self) -> Arrays:
        return (jnp.log(self.rate),)

    def _from_natural(self, log_rate: Array) -> Self:
        return self._unchecked(rate=jnp.exp(log_rate))

    def _expected_stats(self) -> Arrays:
        return (self.rate,)

    def _from_mean(self, mean: Array) -> Self:
        return self._unchecked(rate=mean)

    def _stats(self, x: Array) -> Arrays:
        return (x,)

    def _log_base(self, x: Array) -> Array:
        return x - times_log(x, log(x)) - factorial_excess(x)

    def _log_normalizer(self, log_rate: Array) -> Array:
        return jnp.exp(log_rate)

    def _conjugate_log_normalizer(self, nu: Array, chi: Array) -> Array:
        return gamma_log_normalizer(nu * chi, nu)
