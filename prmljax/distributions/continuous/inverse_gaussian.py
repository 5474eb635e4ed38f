"""The inverse Gaussian distribution."""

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
from prmljax.numerics.elementary import LOG_2PI, divide, log_ratio, times_exp
from prmljax.numerics.random.samplers import inverse_gaussian_offset_draw, keep_positive
from prmljax.numerics.special import inverse_gaussian as special
from prmljax.numerics.special.shapes import log_gap
from prmljax.numerics.special.tails import Tails


@register("InverseGaussian")
@final
class InverseGaussian(Univariate, BregmanFamily):
    """The time that a Brownian motion with drift takes to reach a level, as a response time does.

    p(x) = √(λ / 2πx³) exp(−λ (x − μ)² / 2μ²x), with η = (−λ / 2μ², −λ / 2) and u(x) = (x, 1 / x).

    Args:
        loc: The mean μ > 0.
        concentration: The shape λ > 0. The variance is μ³ / λ.

    >>> round(float(pj.InverseGaussian(1.0, 1e6).cdf(1.001)), 3)
    0.841
    """

    loc: Array = parameter(positive)
    concentration: Array = parameter(positive)
    support = positive
    _example: ClassVar = 1.5, 6.0
    _from_scipy: ClassVar = {
        "invgauss": lambda mu, scale: InverseGaussian(mu * scale, scale),
        "wald": lambda scale: InverseGaussian(scale, scale),
    }
    _strengths: ClassVar = ({"concentration": 1},)

    def __init__(self, loc: Numbers, concentration: Numbers) -> None:
        self._store(loc=loc, concentration=concentration)

    def _root(self, x: Array) -> Array:
        """Return √(λ / x)."""
        return divide(jnp.sqrt(self.concentration), jnp.sqrt(x))

    def _score(self, x: Array) -> Array:
        """Return the z for which the density's exponent is −z² / 2."""
        return self._root(self.loc) * divide(x - self.loc, jnp.sqrt(x) * jnp.sqrt(self.loc))

    def _sample(self, key: Array) -> Array:
        offset = inverse_gaussian_offset_draw(key, self._root(self.loc))
        return keep_positive(times_exp(self.loc, offset))

    def _log_prob(self, x: Array) -> Array:
        z = self._score(x)
        return (log_ratio(self.concentration, x) - LOG_2PI) / 2 - jnp.log(x) - z * (z / 2)

    def _tails(self, x: Array) -> Tails:
        return special.inverse_gaussian_tails(self._score(x), self._root(x))

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        return times_exp(self.loc, special.offset_quantile(self._root(self.loc), p, q))

    @property
    def _link_scale(self) -> LinkScale:
        return _Log(self)

    @guarded
    def entropy(self) -> Array:
        mu, shape = self.loc, self.concentration
        mean_log = -special.scaled_exponential_integral(2 * divide(shape, mu))  # of x / μ
        return (LOG_2PI + 1 + log_ratio(mu, shape) + 3 * mean_log) / 2 + jnp.log(mu)

    def _kl(self, other: Self) -> Array:
        return (log_gap(other.concentration, self.concentration) + other._score(self.loc) ** 2) / 2

    @property
    @guarded
    def mean(self) -> Array:
        return self.loc

    @property
    @guarded
    def variance(self) -> Array:
        return self.std**2

    @property
    @guarded
    def std(self) -> Array:
        return divide(self.loc, self._root(self.loc))

    @property
    @guarded
    def mode(self) -> Array:
        skew = 1.5 * divide(self.loc, self.concentration)
        return divide(self.loc, jnp.hypot(1, skew) + skew)

    def _natural(self) -> Arrays:
        half = -self.concentration / 2
        return divide(divide(half, self.loc), self.loc), half

    def _from_natural(self, first: Array, second: Array) -> Self:
        loc = divide(jnp.sqrt(-second), jnp.sqrt(-first))
        return from_params(type(self), loc=loc, concentration=-2 * second)

    def _stats(self, x: Array) -> Arrays:
        return x, divide(1.0, x)

    def _log_base(self, x: Array) -> Array:
        return -1.5 * jnp.log(x) - LOG_2PI / 2

    def _log_normalizer(self, first: Array, second: Array) -> Array:
        return -2 * jnp.sqrt(-first) * jnp.sqrt(-second) - jnp.log(-2 * second) / 2

    def _expected_stats(self) -> Arrays:
        return self.loc, divide(1.0, self.loc) + divide(1.0, self.concentration)

    def _from_mean(self, mean: Array, mean_inverse: Array) -> Self:
        shape = divide(1.0, mean_inverse - divide(1.0, mean))
        return from_params(type(self), loc=mean, concentration=shape)

    @property
    def _matching(self) -> MomentMatching:
        return _Matching(self)

    def _to_scipy(self, stats: Any) -> Any:
        return stats.invgauss(self.loc / self.concentration, scale=self.concentration)


class _Matching(MomentMatching[InverseGaussian]):
    """The centre is the mean, and the spread mean(1 / x) − 1 / mean(x), which is 1 / λ."""

    @staticmethod
    def divergence(point: Arrays, centre: Arrays) -> Arrays:
        change = divide(point[0] - centre[0], centre[0])
        return (change * divide(change, point[0]),)

    def expected(self) -> tuple[Arrays, Arrays]:
        return (self.d.loc,), (divide(1.0, self.d.concentration),)

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> InverseGaussian:
        shift = self.divergence(centre, (self.d.loc,))[0] if "loc" in frozen else 0
        shape = divide(1.0, spread[0] + shift)
        return from_params(type(self.d), loc=centre[0], concentration=shape)


class _Log(LinkScale):
    """t = ln(x / μ), whose distribution depends on λ / μ alone."""

    has_own_formulas = True

    @property
    def centre(self) -> Array:
        return jnp.log(self.d.loc)

    def tails(self, t: Array) -> Tails:
        return special.at_offset(self.d._root(self.d.loc), t)[0]

    def log_prob(self, t: Array) -> Array:
        return special.offset_log_prob(self.d._root(self.d.loc), t)

    def quantile(self, p: Array, q: Array) -> Array:
        return special.offset_quantile(self.d._root(self.d.loc), p, q)
