"""The exponential distribution."""

from typing import Self, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import guarded, parameter
from prmljax.core.centred import Centred
from prmljax.core.constraints import nonnegative, positive
from prmljax.core.exponential_family import Arrays
from prmljax.core.inputs import Numbers
from prmljax.core.univariate import Univariate
from prmljax.numerics.elementary import divide
from prmljax.numerics.quantiles import log_levels
from prmljax.numerics.saddle import deviance, gamma_log_normalizer
from prmljax.numerics.samplers import exponential_draw
from prmljax.numerics.tails import Tails


@final
class Exponential(Univariate, Centred):
    """λ exp(−λx), where `rate` is λ.

    η = (−λ,) and u(x) = (x,).

    >>> pj.Exponential(2.0).log_sf(500.0)
    Array(-1000., dtype=float32)
    """

    rate: Array = parameter(positive)
    support = nonnegative

    def __init__(self, rate: Numbers) -> None:
        self._store(rate=rate)

    @property
    @guarded
    def mean(self) -> Array:
        return divide(1.0, self.rate)

    @property
    @guarded
    def variance(self) -> Array:
        return self.mean**2

    @property
    def std(self) -> Array:
        return self.mean

    @property
    @guarded
    def mode(self) -> Array:
        return jnp.zeros_like(self.rate)

    @guarded
    def entropy(self) -> Array:
        return 1 - jnp.log(self.rate)

    def _log_prob(self, x: Array) -> Array:
        return jnp.log(self.rate) - self.rate * x

    def _kl(self, other: Self) -> Array:
        return divide(deviance(self.rate, other.rate), self.rate)

    def _sample(self, key: Array) -> Array:
        return divide(exponential_draw(key, self.rate), self.rate)

    def _tails(self, x: Array) -> Tails:
        return Tails(-self.rate * x, jnp.array(False))

    def _quantile(self, p: Array, q: Array) -> Array:
        return divide(-log_levels(p, q)[1], self.rate)

    def _natural(self) -> Arrays:
        return (-self.rate,)

    def _from_natural(self, eta: Array) -> Self:
        return self._unchecked(rate=-eta)

    def _expected_stats(self) -> Arrays:
        return (self.mean,)

    def _from_mean(self, mean: Array) -> Self:
        return self._unchecked(rate=divide(1.0, mean))

    def _stats(self, x: Array) -> Arrays:
        return (x,)

    def _log_base(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def _log_normalizer(self, eta: Array) -> Array:
        return -jnp.log(-eta)

    def _conjugate_log_normalizer(self, nu: Array, chi: Array) -> Array:
        return gamma_log_normalizer(nu + 1, nu * chi)
