"""The Poisson distribution."""

from typing import Any, ClassVar, Self, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.bregman import BregmanFamily
from prmljax.core.registry import register
from prmljax.data.constraints import count, nonnegative
from prmljax.data.inputs import Arrays, Numbers
from prmljax.distributions.discrete.counting import Counting
from prmljax.numerics.elementary import log, times_log
from prmljax.numerics.random.samplers import poisson_draw
from prmljax.numerics.special.saddle import (
    deviance,
    factorial_excess,
    gamma_log_normalizer,
    poisson_log_pmf,
)
from prmljax.numerics.special.tails import Tails, gamma_tails


@register("Poisson")
@final
class Poisson(Counting, BregmanFamily):
    """The number of events that happen independently at a constant rate.

    p(x) = λˣ exp(−λ) / x!, with η = (ln λ,) and u(x) = (x,).

    Args:
        rate: The mean λ ≥ 0.

    >>> round(float(pj.Poisson(1e7).log_prob(1e7)), 4)
    -8.978
    """

    rate: Array = parameter(nonnegative)
    support = count
    _example: ClassVar = (250.0,)
    _from_scipy: ClassVar = {"poisson": lambda mu: Poisson(mu)}

    def __init__(self, rate: Numbers) -> None:
        self._store(rate=rate)

    def _sample(self, key: Array) -> Array:
        return poisson_draw(key, self.rate)

    def _log_prob(self, x: Array) -> Array:
        return poisson_log_pmf(x, self.rate)

    def _tails(self, x: Array) -> Tails:
        return gamma_tails(x + 1, self.rate, self.rate - x - 1, whole=True).flipped()

    def _kl(self, other: Self) -> Array:
        return deviance(self.rate, other.rate)

    @property
    @guarded
    def mean(self) -> Array:
        return self.rate

    @property
    @guarded
    def variance(self) -> Array:
        return self.mean

    @property
    @guarded
    def mode(self) -> Array:
        return jnp.floor(self.rate)

    def _natural(self) -> Arrays:
        return (jnp.log(self.rate),)

    def _from_natural(self, log_rate: Array) -> Self:
        return from_params(type(self), rate=jnp.exp(log_rate))

    def _log_base(self, x: Array) -> Array:
        return x - times_log(x, log(x)) - factorial_excess(x)

    def _log_normalizer(self, log_rate: Array) -> Array:
        return jnp.exp(log_rate)

    def _from_mean(self, mean: Array) -> Self:
        return from_params(type(self), rate=mean)

    def _conjugate_log_normalizer(self, nu: Array, chi: Array) -> Array:
        return gamma_log_normalizer(nu * chi, nu)

    def _to_scipy(self, stats: Any) -> Any:
        return stats.poisson(self.rate)
