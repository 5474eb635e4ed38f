"""Cdfs of ordinary members as Chebyshev series, which cost a small part of the true ones.

The line of the link is folded onto (−1, 1) by v = z / √(1 + z²), the rational Chebyshev map. The
density is interpolated in v, and the series integrated. Its last terms and its total mass show
whether it holds. Members for which it does not are done again with their true cdfs.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.density import Density
from prmljax.core.univariate import Univariate
from prmljax.decisions.curves import Cdf, with_rest
from prmljax.kernels import jit
from prmljax.numerics.elementary import by_precision, trailing

_STRETCH = 4.0  # the unit of z, in standard deviations


def tolerance(like: Array) -> float:
    """Return the error that a probability from a series may show in its checks."""
    return by_precision(like, 4e-6, 1e-9)


def _cotangents(count: int) -> np.ndarray:
    """Return z at the Chebyshev points of v, in rising order."""
    return -1 / np.tan((np.arange(count) + 0.5) * np.pi / count)


@cache
def _integration(count: int) -> np.ndarray:
    """Return the matrix that takes the masses at the nodes to the coefficients of their cdf."""
    chebyshev, z = np.polynomial.chebyshev, _cotangents(count)
    secants = np.hypot(1, z)
    to_series = np.linalg.inv(chebyshev.chebvander(z / secants, count - 1))
    return chebyshev.chebint(to_series * secants * count / np.pi, lbnd=-1)[:-1]


class Series(NamedTuple):
    """A batch of cdfs, as functions of the offset of the link from `centre`."""

    centre: Array
    middle: Array
    """The offset of the mean."""
    width: Array
    """The standard deviation, in the units that the link has at the mean."""
    masses: Array
    """Quadrature weights at the `points`, on axis 0. Every other one, doubled, is a rule too."""
    terms: Array
    """The Chebyshev coefficients of the cdf, on axis 0."""
    ok: Array
    """Whether each member's series holds."""

    def points(self, count: int) -> Array:
        """Return the offsets at `count` Chebyshev points, on axis 0."""
        z = trailing(jnp.asarray(_cotangents(count), self.width.dtype), self.width.ndim)
        return self.middle + _STRETCH * self.width * z

    @jit
    def below(self, t: Array) -> Array:
        """Return the cdf at the offsets `t`, by Clenshaw's recurrence."""
        z = ((t - self.middle) / (_STRETCH * self.width)).clip(-1e9, 1e9)
        twice = 2 * z * lax.rsqrt(1 + z * z)
        first, *terms, last = self.terms
        before = jnp.zeros_like(self.width)
        for term in reversed(terms):
            last, before = twice * last + (term - before), last
        return twice / 2 * last + (first - before)


def has_series(d: Univariate) -> bool:
    """Return whether the family has the mean and the variance that place a series' nodes."""
    parts = jax.tree.leaves(d, lambda x: x is not d and isinstance(x, Density))
    own = type(d).mean is not Density.mean and type(d).variance is not Density.variance
    own &= getattr(d, "_has_moments", True)
    return own and all(has_series(x) for x in parts if isinstance(x, Univariate))


def series(d: Univariate) -> Series:
    """Return the series of each member's cdf."""
    link, centre = d._link_scale.link, d._link_scale.centre
    count, at = by_precision(centre, 64, 128), link.of(d.mean)
    frame = Series(centre, at - centre, d.std * jnp.exp(-link.log_slope(at)), *[centre] * 3)
    spacing = jnp.asarray(_STRETCH * (1 + _cotangents(count) ** 2) * np.pi / count, centre.dtype)
    masses = jnp.exp(d._link_scale.log_prob(frame.points(count))) * frame.width
    masses *= trailing(spacing, centre.ndim)
    rule = jnp.asarray(np.r_[_integration(count), np.ones((1, count))], centre.dtype)
    sums = jnp.tensordot(rule, masses, 1, precision=lax.Precision.HIGHEST)
    terms, total = sums[:-1], sums[-1]
    ok = (abs(total - 1) < 2 * tolerance(total)) & (sum(map(abs, terms[-12:])) < tolerance(total))
    return frame._replace(masses=masses / total, terms=terms / total, ok=ok)


def quick_cdf(d: Univariate) -> tuple[Cdf, Array]:
    """Return what `exact_cdf` does, from series, and whether that holds for each member.

    Past its cuts the cdf is exactly 0 or 1, so that no rounding adds up there.
    """
    s = series(d)
    points, has_mass = s.points(len(s.masses)), s.masses > tolerance(s.width) / 400
    low = jnp.where(has_mass[1:], points[:-1], jnp.inf).min(0)
    high = jnp.where(has_mass[:-1], points[1:], -jnp.inf).max(0)
    inner = s.points(by_precision(low, 12, 24))[1:-1].clip(low, high)

    def below(t: Array) -> Array:
        return jnp.where(t <= low, 0, jnp.where(t >= high, 1, s.below(t)))

    # A loop stores the values, which XLA would work out for each use.
    cuts = jnp.concatenate([low[None], inner, high[None]])
    cdf = Cdf(d._link_scale.link, s.centre, cuts, 7, lambda t: with_rest(lax.map(below, t)))
    return cdf, s.ok & ~has_mass[0] & ~has_mass[-1]
