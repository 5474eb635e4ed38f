"""The Normal-Gamma distribution of a mean and a precision."""

from typing import ClassVar, Self, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.closed_form import fisher_by_centring
from prmljax.core.estimation import Estimate
from prmljax.core.registry import register
from prmljax.data.constraints import positive, real
from prmljax.data.inputs import Arrays, Frozen, Numbers
from prmljax.data.pytree import assemble, fields_of
from prmljax.data.rows import Rows
from prmljax.distributions.continuous.gamma import Gamma
from prmljax.distributions.continuous.normal import Normal
from prmljax.distributions.continuous.student_t import StudentT
from prmljax.distributions.multivariate.pairs import (
    Pair,
    PairFamily,
    precision_weighted,
    second_part,
)
from prmljax.numerics.elementary import LOG_2PI, divide, trailing
from prmljax.numerics.special.saddle import deviance, gamma_log_normalizer


@register("NormalGamma")
@final
class NormalGamma(PairFamily):
    """A distribution over the pair (mean μ, precision λ) of a Gaussian.

    It is N(μ | μ₀, 1 / βλ) Gam(λ | a, b) (PRML 2.154), with η = (a, −b − βμ₀² / 2, βμ₀, −β / 2) and
    u = (ln λ, λ, λμ, λμ²).

    Args:
        loc: μ₀, the best guess of the mean.
        count: β > 0, the number of observations that this guess is worth.
        concentration: a > 0, half the number of observations that the guess of λ is worth.
        rate: b > 0. The guess of the variance is b / a.

    >>> pj.NormalGamma(0.0, 4.0, 3.0, 3.0).mean_marginal()
    StudentT(df=6., loc=0., scale=0.5)
    """

    loc: Array = parameter(real)
    count: Array = parameter(positive)
    concentration: Array = parameter(positive)
    rate: Array = parameter(positive)
    support = (real, positive)
    _example: ClassVar = 0.5, 2.0, 3.0, 2.0
    _vague: ClassVar = {"count": 0, "concentration": 0.5, "rate": 0}
    _strengths: ClassVar = ({"count": 1}, {"concentration": 1, "rate": 1})

    def __init__(self, loc: Numbers, count: Numbers, concentration: Numbers, rate: Numbers) -> None:
        self._store(loc=loc, count=count, concentration=concentration, rate=rate)

    @guarded
    def mean_marginal(self) -> StudentT:
        """The distribution of μ, with λ integrated out."""
        scale = divide(jnp.sqrt(divide(self.rate, self.concentration)), jnp.sqrt(self.count))
        return assemble(StudentT, df=2 * self.concentration, loc=self.loc, scale=scale)

    @guarded
    def precision_marginal(self) -> Gamma:
        """The distribution of λ."""
        return assemble(Gamma, concentration=self.concentration, rate=self.rate)

    _marginal = precision_marginal

    def _given(self, precision: Array) -> Normal:
        """Return the distribution of the mean, given the precision."""
        scale = jax.lax.rsqrt(self.count) * jax.lax.rsqrt(precision)
        return from_params(Normal, loc=self.loc, scale=scale)

    def _sample(self, key: Array) -> Pair:
        first, second = jax.random.split(key)
        precision = self.precision_marginal()._sample(first)
        return self._given(precision)._sample(second), precision

    def _log_prob(self, x: Pair) -> Array:
        return self._given(x[1])._log_prob(x[0]) + self.precision_marginal()._log_prob(x[1])

    @guarded
    def entropy(self) -> Array:
        gamma = self.precision_marginal()
        given = LOG_2PI + 1 - jnp.log(self.count) - gamma._expected_stats()[0]
        return gamma.entropy() + given / 2

    def _kl(self, other: Self) -> Array:
        gamma = self.precision_marginal()
        spread = divide(deviance(self.count, other.count), self.count)
        shift = other.count * gamma.mean * (self.loc - other.loc) ** 2
        return gamma._kl(other.precision_marginal()) + (spread + shift) / 2

    @property
    @guarded
    def mode(self) -> Pair:
        return self.loc, divide(jnp.maximum(self.concentration - 0.5, 0), self.rate)

    def _natural(self) -> Arrays:
        pull = self.count * self.loc
        return self.concentration, -self.rate - pull * self.loc / 2, pull, -self.count / 2

    def _from_natural(self, a: Array, second: Array, pull: Array, fourth: Array) -> Self:
        loc = divide(pull, -2 * fourth)
        rate = -second - pull * loc / 2
        return from_params(type(self), loc=loc, count=-2 * fourth, concentration=a, rate=rate)

    def _stats(self, x: Pair) -> Arrays:
        mean, precision = jnp.broadcast_arrays(*x)
        return jnp.log(precision), precision, precision * mean, precision * mean**2

    def _log_base(self, x: Pair) -> Array:
        return -(LOG_2PI + jnp.log(x[1])) / 2

    def _log_normalizer(self, *eta: Array) -> Array:
        d = self._from_natural(*eta)
        return gamma_log_normalizer(d.concentration, d.rate) - jnp.log(d.count) / 2

    def _expected_stats(self) -> Arrays:
        mean_log, mean = self.precision_marginal()._expected_stats()
        return mean_log, mean, mean * self.loc, mean * self.loc**2 + divide(1.0, self.count)

    def _from_mean(self, mean_log: Array, mean: Array, cross: Array, square: Array) -> Self:
        gamma, loc = self.precision_marginal()._from_mean(mean_log, mean), divide(cross, mean)
        count = divide(1.0, square - cross * loc)
        return from_params(type(self), loc=loc, count=count, **fields_of(gamma))

    def _fisher(self) -> Array:
        def centred(a: Array, second: Array, pull: Array, fourth: Array) -> Arrays:
            moved = pull + fourth * self.loc
            return a, second + moved * self.loc, moved + fourth * self.loc, fourth

        return fisher_by_centring(self, centred)

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        gamma = assemble(Gamma, concentration=self.concentration, rate=self.rate)
        marginal = gamma._estimate(second_part(rows), frozen)

        def as_arrays(mean: Array, precision: Array) -> Pair:
            return mean[..., None], trailing(precision, 2)

        weight, loc, count = precision_weighted(rows, as_arrays, self.loc[..., None], frozen)
        value = from_params(type(self), loc=loc[..., 0], count=count, **fields_of(marginal.value))
        return Estimate(value, weight + 0 * marginal.weight)
