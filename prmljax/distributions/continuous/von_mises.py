"""The von Mises distribution of an angle."""

import math
from typing import Any, ClassVar, Self, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.bregman import BregmanFamily, MomentMatching
from prmljax.core.registry import register
from prmljax.core.univariate import Univariate
from prmljax.data.constraints import nonnegative, positive, real, real_vector
from prmljax.data.inputs import Arrays, Frozen, Numbers, parameters
from prmljax.numerics.elementary import LOG_2PI, divide, epsilon, nan_unless
from prmljax.numerics.random.samplers import von_mises_draw
from prmljax.numerics.special import circular, spherical
from prmljax.numerics.special.tails import Tails


def _polar(x: Array, y: Array) -> tuple[Array, Array]:
    """Return the angle and the length of (x, y). Both are 0 at the origin."""
    origin = (x == 0) & (y == 0)
    x = jnp.where(origin, 1, x)
    return jnp.arctan2(y, x), jnp.where(origin, 0, jnp.hypot(x, y))


@register("VonMises")
@final
class VonMises(Univariate, BregmanFamily):
    """A distribution over angles, p(θ) ∝ exp(m cos(θ − θ₀)) (PRML 2.179).

    Any real angle, in radians, is a value. Draws lie in [−π, π]; the cdf and the quantiles run from
    `loc` − π. η = (m cos θ₀, m sin θ₀) and u(θ) = (cos θ, sin θ).

    Args:
        loc: The mean direction θ₀, in radians.
        concentration: m ≥ 0. At 0 every angle is as likely.

    >>> round(float(pj.VonMises(0.0, 1e6).log_prob(1e-3)), 4)
    5.4888
    """

    loc: Array = parameter(real)
    concentration: Array = parameter(nonnegative)
    support = real
    _example: ClassVar = 1.0, 4.0
    _from_scipy: ClassVar = {"vonmises": lambda kappa, loc: VonMises(loc, kappa)}
    _circular = True

    def __init__(self, loc: Numbers, concentration: Numbers) -> None:
        self._store(loc=loc, concentration=concentration)

    @classmethod
    def from_normal(cls, loc: Numbers, scale: Numbers) -> Self:
        """An isotropic Gaussian in the plane, conditioned on the unit circle (PRML 2.173).

        `loc` is its mean, `(*batch, 2)`, and `scale` its standard deviation.
        """
        centre, spread = parameters(loc=(loc, real_vector), scale=(scale, positive))
        if centre.shape[-1] != 2:
            raise ValueError(f"loc must be a point in the plane, but has shape {centre.shape}")
        angle, radius = _polar(centre[..., 0], centre[..., 1])
        concentration = divide(divide(radius, spread), spread)
        return cls(angle, nan_unless(positive.contains(spread), concentration))

    def _sample(self, key: Array) -> Array:
        return circular.wrap(self.loc + von_mises_draw(key, self.concentration))

    def _log_prob(self, x: Array) -> Array:
        return circular.von_mises_log_density(self.concentration, x - self.loc)

    def _bounds(self) -> tuple[Array, Array]:
        return self.loc - math.pi, self.loc + math.pi

    def _tails(self, x: Array) -> Tails:
        rounding = 2 * epsilon(x) * (abs(self.loc) + math.pi)  # so that loc ± π keeps its side
        return circular.von_mises_tails(self.concentration, circular.wrap(x - self.loc, rounding))

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        return self.loc + circular.von_mises_quantile(self.concentration, p, q)

    @guarded
    def entropy(self) -> Array:
        kappa = self.concentration
        return LOG_2PI + spherical.log_scaled_mean(2, kappa) + kappa * self.variance

    def _kl(self, other: Self) -> Array:
        own, theirs = self.concentration, other.concentration
        length, complement, _ = spherical.resultant(2, own)
        turn = 2 * theirs * length * jnp.sin((self.loc - other.loc) / 2) ** 2
        scale = spherical.log_scaled_mean(2, theirs) - spherical.log_scaled_mean(2, own)
        return turn + scale + (theirs - own) * complement

    @property
    @guarded
    def mean(self) -> Array:
        """The circular mean."""
        return self.loc

    @property
    @guarded
    def variance(self) -> Array:
        """The circular variance, 1 − E[cos(θ − θ₀)]."""
        return spherical.resultant(2, self.concentration).complement

    @property
    @guarded
    def mode(self) -> Array:
        return self.mean

    def _natural(self) -> Arrays:
        return tuple(self.concentration * part for part in self._stats(self.loc))

    def _from_natural(self, x: Array, y: Array) -> Self:
        angle, length = _polar(x, y)
        return from_params(type(self), loc=angle, concentration=length)

    def _stats(self, x: Array) -> Arrays:
        return jnp.cos(x), jnp.sin(x)

    def _log_base(self, x: Array) -> Array:
        return jnp.full_like(x, -LOG_2PI)

    def _log_normalizer(self, x: Array, y: Array) -> Array:
        return spherical.log_mean_of_norm(jnp.stack([x, y], -1))

    def _expected_stats(self) -> Arrays:
        length = spherical.resultant(2, self.concentration).length
        return tuple(length * part for part in self._stats(self.loc))

    def _from_mean(self, x: Array, y: Array) -> Self:
        angle, length = _polar(x, y)
        kappa = spherical.concentration_from_resultant(2, length, 1 - length)
        return from_params(type(self), loc=angle, concentration=kappa)

    @property
    def _matching(self) -> MomentMatching:
        return _Matching(self)

    def _to_scipy(self, stats: Any) -> Any:
        from prmljax.distributions.continuous.scipy_von_mises import periodic_von_mises

        return periodic_von_mises(self.concentration, self.loc)


class _Matching(MomentMatching[VonMises]):
    """The centre is the mean of (cos θ, sin θ), of length r, and the spread 1 − r² (PRML 2.187)."""

    @staticmethod
    def point(x: Array, *known: Any) -> Arrays:
        return jnp.cos(x), jnp.sin(x)

    @staticmethod
    def divergence(point: Arrays, centre: Arrays) -> Arrays:
        return ((point[0] - centre[0]) ** 2 + (point[1] - centre[1]) ** 2,)

    def summarize(self, *mu: Array) -> tuple[Arrays, Arrays]:
        return mu, (1 - mu[0] ** 2 - mu[1] ** 2,)

    def expected(self) -> tuple[Arrays, Arrays]:
        return self.d._expected_stats(), (self.d.variance * (2 - self.d.variance),)

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> VonMises:
        d, (angle, length) = self.d, _polar(*centre)
        complement = spread[0] / (1 + length)
        if "concentration" in frozen:
            return from_params(type(d), loc=angle, concentration=d.concentration)
        if "loc" in frozen:  # only the part of the resultant along `loc` counts
            complement = jnp.minimum(1, complement + 2 * length * jnp.sin((angle - d.loc) / 2) ** 2)
            length = jnp.maximum(0, length * jnp.cos(angle - d.loc))
        kappa = spherical.concentration_from_resultant(2, length, complement)
        return from_params(type(d), loc=angle, concentration=kappa)
