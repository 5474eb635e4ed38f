"""The mean, the spread and the entropy of a truncated distribution, by quadrature."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.ends import within
from prmljax.data.inputs import Arrays
from prmljax.distributions.wrappers.truncated_mass import (
    Cut,
    Mass,
    by_difference,
    by_integral,
    nearer_tails,
    profile,
    stacked,
)
from prmljax.distributions.wrappers.truncated_quantiles import Ends, is_far, quantile_by_base
from prmljax.numerics.elementary import by_precision, log, sqrt, trailing, tree_where
from prmljax.numerics.special.tails import ordered

_BARELY = 1.001  # a tail index this near the order of a moment counts as divergence


class Moments(NamedTuple):
    mean: Array
    variance: Array
    std: Array
    entropy: Array


class _Edge(NamedTuple):
    """An edge of a piece of the range."""

    cut: Cut
    height: Array
    """The base's log density there."""


def moments(base: Any, ends: Ends) -> Moments:
    """Return the moments: from the integral that gave the mass, or else from pieces of the range.

    Quantiles cut the range into pieces. Where the range `is_far`, other cuts take their place.
    """
    mass, found = by_integral(base, *by_difference(base, *ends))
    fixed, (low, high), whole = lax.stop_gradient((base, ends, mass))
    levels = _levels(whole.rest)
    cuts = lax.map(lambda at: quantile_by_base(fixed, (low, high), whole, *at)[0], levels)
    cuts = jnp.where(is_far(whole), _outwards(whole, low.x, high.x, len(cuts)), cuts)
    middle = len(cuts) // 2
    centre, unit = cuts[middle], abs(cuts[middle + 2] - cuts[middle - 2])
    if fixed._landmarks(centre) is not None:  # it may have narrow peaks, and gaps between them
        scale = fixed._link_scale
        own = scale.link.value(scale.centre + scale.cuts(*levels))
        cuts = jnp.concatenate([cuts, own.clip(jnp.nanmin(cuts, 0), jnp.nanmax(cuts, 0))])
    cuts = jnp.sort(jnp.where(jnp.isnan(cuts), centre, cuts), 0)
    wide = _of_pieces(base, ends, mass, cuts, centre, jnp.where(unit > 0, unit, 1))
    std = abs(mass.reach) * sqrt(found.square - found.mean**2)
    narrow = mass.anchor + mass.reach * found.mean, std, mass.rest - found.height
    mean, std, entropy = tree_where(mass.local, narrow, wide)
    return Moments(mean, std**2, std, entropy)


def _outwards(mass: Mass, low: Array, high: Array, count: int) -> Array:
    """Return cuts that thin out from the anchor, and crowd again towards the other end."""
    width = high - low
    unit = jnp.minimum(width, 1 / abs(mass.score))
    steps = unit * trailing(jnp.exp(jnp.linspace(-20, 20, count, dtype=unit.dtype)), unit.ndim)
    offsets = steps / (1 + steps / width)
    return within(mass.anchor + jnp.where(mass.upper, offsets, -offsets), low, high)


def _levels(like: Array) -> tuple[Array, Array]:
    """Return the levels, p and 1 − p, of the quantiles at which to cut."""
    steps = np.arange(-(count := by_precision(like, 60, 100)), count + 1)
    odds = np.exp(steps * (0.5 + abs(steps) / 70))
    return jnp.asarray(odds / (1 + odds), like.dtype), jnp.asarray(1 / (1 + odds), like.dtype)


def _near_a_pole(ends: Ends, first: _Edge, second: _Edge, otherwise: Array) -> Array:
    """Return E[ln p] over a piece next to a pole at an end, and `otherwise` for any other.

    The density is there a power of the distance from the pole, so ln p is linear in the log tail.
    """
    start, end, width = first.cut, second.cut, second.cut.x - first.cut.x
    lower, upper = 8 * (start.x - ends[0].x) < width, 8 * (ends[1].x - end.x) < width
    inner, outer = ordered(lower, first.height, second.height)
    near = jnp.where(lower, start.log_cdf, end.log_sf)
    far = jnp.where(lower, end.log_cdf, start.log_sf)
    use = (lower | upper) & (inner > outer + 1) & (far > near)
    use &= jnp.isfinite(inner - outer) & jnp.isfinite(near)
    inner, outer, span = (jnp.where(use, x, 1) for x in (inner, outer, far - near))
    return jnp.where(use, outer + (inner - outer) * (1 / span - 1 / jnp.expm1(span)), otherwise)


def _share(start: Cut, end: Cut, log_mass: Array) -> Array:
    """Return the base's mass between two points, over exp(`log_mass`)."""
    _, tail, beyond = nearer_tails(start, end)
    return jnp.exp(tail - log_mass) - jnp.exp(beyond - log_mass)


def _of_pieces(
    base: Any, ends: Ends, mass: Mass, points: Array, centre: Array, unit: Array
) -> Arrays:
    """Return the mean, the standard deviation and the entropy, from the pieces between `points`.

    Each piece gets its mass from the tails, so a density that is singular at an end does no harm.
    The three sums are E[z], E[z²] and E[ln p], for z = (x − centre) / unit.
    """
    log_mass, nodes = jnp.where(mass.local, 0, mass.rest), by_precision(unit, 8, 16)

    @jax.checkpoint
    def add(state: tuple[Array, _Edge, _Edge], at: tuple[Array, Array]) -> tuple[tuple, None]:
        """Add the piece that ends at x. The first is empty, so that the tails are compiled once."""
        (sums, first, last), (x, is_first) = state, at
        width = x - last.cut.x
        middle, height = base._log_prob(jnp.stack([last.cut.x + width / 2, x]))
        middle, new = lax.stop_gradient(middle).clip(-1e30), _Edge(Cut.at(base, x), height)
        first, last = tree_where(is_first, (new, new), (first, last))
        start = last.cut
        found = profile(
            lambda u: (base._log_prob(start.x + u * width) - middle).clip(-60, 60), nodes, width
        )
        chance, step = _share(start, new.cut, log_mass), width / unit
        z = (start.x - centre) / unit + step * found.mean
        # With the chance first in each product, the square of a far point cannot overflow.
        square = chance * z * z + chance * step * step * (found.square - found.mean**2)
        height = _near_a_pole(ends, last, new, middle + found.height)
        terms = chance * z, square, chance * (height - log_mass)
        return (sums + jnp.stack(terms), first, new), None

    zero = jnp.zeros_like(unit)
    blank, is_first = _Edge(Cut(points[0], zero, zero), zero), np.arange(len(points)) == 0
    sums, first, last = lax.scan(add, (jnp.stack([zero] * 3), blank, blank), (points, is_first))[0]
    outer = _Edge(_outer_tails(first.cut, last.cut), jnp.stack([first.height, last.height]))
    rest, diverges = _remainder(_outer_tails(*ends), outer, log_mass, centre, unit)
    below, above = jnp.where(diverges, jnp.inf, jnp.zeros_like(rest)).swapaxes(0, 1)
    sums = jnp.where(diverges[:, 0] | diverges[:, 1], 0, sums + rest[:, 0] + rest[:, 1])
    std = unit * sqrt((sums[1] - sums[0] ** 2).clip(0)) + (above[1] + below[1])
    return centre + unit * sums[0] + (above[0] - below[0]), std, -sums[2]


def _outer_tails(low: Cut, high: Cut) -> Cut:
    """Return both cuts on axis 0, with the upper one's tails exchanged, as if it were a lower."""
    return stacked(low, Cut(high.x, high.log_sf, high.log_cdf))


def _remainder(
    end: Cut, outer: _Edge, log_mass: Array, centre: Array, unit: Array
) -> tuple[Array, Array]:
    """Return what the sums gain beyond the outermost edges, and which diverge, (3, 2, *batch)."""
    cut, log_prob = outer.cut, outer.height.clip(-1e30)
    chance, log_tail, z = _share(end, cut, log_mass), cut.log_cdf, (cut.x - centre) / unit
    # An unbounded side is taken for a power law, with the tail index that it has at the cut.
    index = lax.stop_gradient(jnp.exp(log_prob - log_tail + jnp.log(abs(cut.x - centre))))
    index = jnp.where(jnp.isinf(end.x) & (log_tail > -jnp.inf), index, jnp.inf)
    orders = trailing(jnp.array([1, 2, 0], z.dtype), z.ndim)
    diverges = index <= _BARELY * orders
    growth = jnp.where(diverges, 0, 1 / (1 - orders / index))
    # Towards a finite end the density is a power a − 1 of the distance: E[ln p] gains 1 / a − 1.
    log_a = log_prob - log_tail + log(abs(cut.x - end.x).clip(max=1e37))
    singular = jnp.isfinite(end.x) & (log_a < 0) & (log_a > -20) & (end.log_cdf == -jnp.inf)
    height = log_prob - log_mass + jnp.expm1(-jnp.where(singular, log_a, 0))
    return growth * jnp.stack([chance * z, chance * z * z, chance * height]), diverges
