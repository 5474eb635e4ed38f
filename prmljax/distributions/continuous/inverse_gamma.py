"""The inverse Gamma distribution."""

from typing import Any, ClassVar, Self, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.bregman import BregmanFamily, MomentMatching
from prmljax.core.link_scale import LinkScale
from prmljax.core.registry import register
from prmljax.core.univariate import Univariate
from prmljax.data.constraints import positive
from prmljax.data.inputs import Arrays, Frozen, Numbers
from prmljax.data.pytree import assemble
from prmljax.distributions.continuous.gamma import Gamma, GammaMatching
from prmljax.distributions.continuous.link_scales import InverseGammaLog
from prmljax.numerics.elementary import divide, log_ratio, over_positive
from prmljax.numerics.random.samplers import gamma_offset_draw, keep_positive
from prmljax.numerics.special.quantiles import gamma_offset, ratio_times_exp
from prmljax.numerics.special.saddle import deviance, gamma_log_normalizer, log_peak
from prmljax.numerics.special.tails import Tails, gamma_tails


@register("InverseGamma")
@final
class InverseGamma(Univariate, BregmanFamily):
    """The distribution of 1 / λ for a Gamma λ, and so a prior for a variance.

    p(x) = bᵃ x⁻ᵃ⁻¹ exp(−b / x) / Γ(a) (PRML 2.3.6), with η = (−a, −b) and u(x) = (ln x, 1 / x).

    Args:
        concentration: The shape a > 0.
        scale: b > 0, which is the rate of λ.

    >>> pj.InverseGamma(3.0, 4.0).mean
    Array(2., dtype=float32)
    """

    concentration: Array = parameter(positive)
    scale: Array = parameter(positive)
    support = positive
    _example: ClassVar = 3.0, 2.0
    _vague: ClassVar = {"concentration": 0.5, "scale": 0}
    _from_scipy: ClassVar = {"invgamma": lambda a, scale: InverseGamma(a, scale)}
    _scaled_by: ClassVar = "scale", 1
    _strengths: ClassVar = ({"concentration": 1, "scale": 1},)

    def __init__(self, concentration: Numbers, scale: Numbers) -> None:
        self._store(concentration=concentration, scale=scale)

    def _reciprocal(self) -> Gamma:
        """Return the distribution of 1 / x."""
        return assemble(Gamma, concentration=self.concentration, rate=self.scale)

    def _at_offset(self, offset: Array) -> Array:
        """Return the x for which 1 / x is its mean times exp(offset)."""
        return ratio_times_exp(self.scale, self.concentration, -offset)

    def _sample(self, key: Array) -> Array:
        return keep_positive(self._at_offset(gamma_offset_draw(key, self.concentration)))

    def _log_prob(self, x: Array) -> Array:
        a, b = self.concentration, self.scale
        return log_peak(a) - deviance(a, divide(b, x), log_m=log_ratio(b, x)) - jnp.log(x)

    def _tails(self, x: Array) -> Tails:
        a, b = self.concentration, self.scale
        return gamma_tails(a, divide(b, x), log_m=log_ratio(b, x)).flipped()

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        return self._at_offset(gamma_offset(self.concentration, q, p))

    @property
    def _link_scale(self) -> LinkScale:
        return InverseGammaLog(self)

    @guarded
    def entropy(self) -> Array:
        return self._reciprocal().entropy() + 2 * self._expected_stats()[0]

    def _kl(self, other: Self) -> Array:
        return self._reciprocal()._kl(other._reciprocal())

    @property
    @guarded
    def mean(self) -> Array:
        return over_positive(self.scale, self.concentration - 1)

    @property
    @guarded
    def variance(self) -> Array:
        return self.std**2

    @property
    @guarded
    def std(self) -> Array:
        a = self.concentration
        finite = self.mean / jnp.sqrt(jnp.where(a > 2, a - 2, 1))
        return jnp.where(a > 2, finite, jnp.where(a > 1, jnp.inf, jnp.nan))

    @property
    @guarded
    def mode(self) -> Array:
        return divide(self.scale, self.concentration + 1)

    def _natural(self) -> Arrays:
        return -self.concentration, -self.scale

    def _from_natural(self, first: Array, second: Array) -> Self:
        return from_params(type(self), concentration=-first, scale=-second)

    def _stats(self, x: Array) -> Arrays:
        return jnp.log(x), divide(1.0, x)

    def _log_base(self, x: Array) -> Array:
        return -jnp.log(x)

    def _log_normalizer(self, first: Array, second: Array) -> Array:
        return gamma_log_normalizer(-first, -second)

    def _expected_stats(self) -> Arrays:
        mean_log, mean = self._reciprocal()._expected_stats()
        return -mean_log, mean

    def _from_mean(self, mean_log: Array, mean_inverse: Array) -> Self:
        gamma = self._reciprocal()._from_mean(-mean_log, mean_inverse)
        return from_params(type(self), concentration=gamma.concentration, scale=gamma.rate)

    @property
    def _matching(self) -> MomentMatching:
        return _Matching(self)

    def _to_scipy(self, stats: Any) -> Any:
        return stats.invgamma(self.concentration, scale=self.scale)


class _Matching(MomentMatching[InverseGamma]):
    """Apply the Gamma's estimator to 1 / x."""

    divergence = staticmethod(GammaMatching.divergence)

    @staticmethod
    def point(x: Array, *known: Any) -> Arrays:
        return (divide(1.0, x),)

    def summarize(self, *mu: Array) -> tuple[Arrays, Arrays]:
        return self.d._reciprocal()._matching.summarize(-mu[0], mu[1])

    def expected(self) -> tuple[Arrays, Arrays]:
        return self.d._reciprocal()._matching.expected()

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> InverseGamma:
        held = frozen | {"rate"} if "scale" in frozen else frozen
        gamma = self.d._reciprocal()._matching.solve(centre, spread, held)
        return from_params(type(self.d), concentration=gamma.concentration, scale=gamma.rate)
