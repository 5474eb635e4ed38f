"""The interval of highest density, from a family's quantiles and density.

The mass α that it leaves out is split as α σ(u) below and α σ(−u) above, and u is solved for so
that the density is the same at both ends. On that scale an end keeps its digits however close it
comes to the end of the support.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.ends import within
from prmljax.numerics.elementary import (
    by_precision,
    computed_once,
    epsilon,
    nan_unless,
    sigmoid,
    trailing,
)
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import secant, with_slope

_REACH = 40.0  # past this |u|, the interval starts or ends where the support does
_MARGIN = 1e-3  # within this share of its width from an end, the density is not compared
_PROBES = np.r_[
    np.linspace(2 * _MARGIN, 1 - 2 * _MARGIN, 24),
    -np.geomspace(2 * _MARGIN, 8, 12),
    1 + np.geomspace(2 * _MARGIN, 8, 12),
]
"""Where the density is compared: the interval runs from 0 to 1."""


def _support_ends(d: Any, like: Array) -> tuple[Array, Array]:
    low, high = (jnp.asarray(end, like.dtype) for end in d._bounds())
    return low, high


def _inner_log_density(d: Any, x: Array) -> Array:
    """Return the log density at the float nearest to `x` that is strictly within the support."""
    return d._log_prob(within(x, *d._bounds()))


def _imbalance(u: Array, d: Any, mass: Array, outside: Array) -> Array:
    """Return the log density at the interval's lower end less that at its upper end."""
    below, above = outside * sigmoid(u), outside * sigmoid(-u)
    ends = d._inverse_tails(jnp.stack([below, below + mass]), jnp.stack([above + mass, above]))
    heights = _inner_log_density(d, ends)
    return computed_once(heights[0] - heights[1])


def _residual(u: Array, d: Any, mass: Array, outside: Array, pinned: Array) -> tuple[Array, Array]:
    """Return the imbalance and its slope in u, or 0 and 1 where u must have no derivative."""
    value, slope = with_slope(_imbalance, u, d, mass, outside)
    free = (pinned == 0) & (slope > 0)
    return jnp.where(free, value, 0), jnp.where(free, slope, 1)


def _is_highest(d: Any, low: Array, high: Array, landmarks: Array | None) -> Array:
    """Return whether no probe outside the interval has a greater density than one inside."""
    first, last = _support_ends(d, low)
    x = low + trailing(jnp.asarray(_PROBES, low.dtype), low.ndim) * (high - low)
    parts = [x.clip(first, last), *(jnp.broadcast_to(b, (1, *low.shape)) for b in (first, last))]
    x = jnp.concatenate(parts if landmarks is None else [*parts, landmarks])
    heights = d._log_prob(x)
    margin = _MARGIN * (high - low) + 8 * epsilon(x) * abs(x)
    known = jnp.isfinite(x) & ~jnp.isnan(heights)
    inside = known & (x > low + margin) & (x < high - margin)
    beyond = known & ((x < low - margin) | (x > high + margin))
    least = jnp.where(inside, heights, jnp.inf).min(0)
    slack = 64 * epsilon(x) * (1 + abs(least).clip(max=1e3))
    return jnp.where(beyond, heights, -jnp.inf).max(0) <= least + slack


def _limits(d: Any, mass: Array, outside: Array, landmarks: Array | None) -> Array:
    """Return the least and the greatest u to search, on axis 0.

    A density with several peaks is searched only among the intervals that hold the highest of its
    `landmarks`, where the imbalance changes its sign only once. A flat one has u = 0.
    """
    if landmarks is None:
        return jnp.stack([jnp.full_like(mass, -_REACH), jnp.full_like(mass, _REACH)])
    heights = _inner_log_density(d, landmarks)
    best = jnp.where(jnp.isnan(heights), -jnp.inf, heights).argmax(0)
    level = d.cdf(jnp.take_along_axis(landmarks, best[None], 0)[0])
    shares = (jnp.stack([level - mass, level]) / outside).clip(0, 1)
    limits = (jnp.log(shares) - jnp.log1p(-shares)).clip(-_REACH, _REACH)
    return jnp.where(heights.max(0) == heights.min(0), 0, limits)


def highest_density(d: Any, mass: Array, outside: Array) -> tuple[Array, Array]:
    """Return the ends of a `Univariate`'s interval, or NaN if the highest densities are not one.

    `mass` = 1 − `outside` is below 1, and has the result's shape.
    """
    # Rounding hides the difference between the ends of a shorter interval, so it is cut from this.
    extra = (by_precision(mass, 2e-3, 1e-5) - mass).clip(0)
    params = (d, mass + extra, outside - extra)
    fixed, wide, rest = lax.stop_gradient(params)
    landmarks = fixed._landmarks(wide)
    start, limits = jnp.zeros_like(mass), _limits(fixed, wide, rest, landmarks)
    tolerance = by_precision(mass, 3e-5, 1e-10) * wide
    u = secant(
        lambda u: _imbalance(u, fixed, wide, rest), start, wide, (limits[0], limits[1]), tolerance
    )
    at_first, at_last = u <= -_REACH, u >= _REACH
    pinned = at_first | at_last
    u = implicit(_residual, jnp.where(pinned, 0, u), (*params, pinned.astype(u.dtype)))
    below, above = (params[2] * sigmoid(sign * u) + extra / 2 for sign in (1, -1))
    # At an end of the support, both levels are those of the other end, whose derivative is finite.
    least = jnp.finfo(mass.dtype).tiny
    p = jnp.where(at_first, mass, jnp.where(at_last, outside, jnp.stack([below, below + mass])))
    q = jnp.where(at_first, outside, jnp.where(at_last, mass, jnp.stack([above + mass, above])))
    low, high = d._inverse_tails(p.clip(least), q.clip(least))
    first, last = _support_ends(d, mass)
    low, high = jnp.where(at_first, first, low), jnp.where(at_last, last, high)
    ok = _is_highest(fixed, *lax.stop_gradient((low, high)), landmarks)
    return nan_unless(ok, low), nan_unless(ok, high)
