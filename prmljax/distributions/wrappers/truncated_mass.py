"""The mass that a distribution has in a range, however short it is and however far in a tail.

A difference of two tails serves an ordinary range. On a short one it cancels, and far out the log
tail is so large that its rounding swamps the result. There the density is integrated instead,
relative to its value at one end. That assumes a smooth density, so the integral is taken only where
it agrees with the difference to within the rounding of that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.tails import tails_anywhere
from prmljax.core.univariate import Univariate
from prmljax.kernels import jit
from prmljax.numerics.elementary import (
    any_in_batch,
    by_precision,
    computed_once,
    epsilon,
    log1mexp,
    trailing,
)
from prmljax.numerics.solvers.quadrature import legendre
from prmljax.numerics.solvers.roots import with_slope

_ROUNDINGS = 16  # the error, in units of ε, allowed in a tail and in a difference of two


class Cut(NamedTuple):
    """A point, and the base's log tails there."""

    x: Array
    log_cdf: Array
    log_sf: Array

    @staticmethod
    def at(base: Any, x: Array) -> "Cut":
        tails = tails_anywhere(base.support, base._tails, x)
        tails = tails._replace(log_near=computed_once(tails.log_near))
        return Cut(
            *jnp.broadcast_arrays(x, *computed_once((tails.log_cdf(), tails.flipped().log_cdf())))
        )


def stacked(first: Cut, second: Cut) -> Cut:
    """Return two cuts as one, on a new first axis."""
    return jax.tree.map(lambda *parts: jnp.stack(jnp.broadcast_arrays(*parts)), first, second)


class Mass(NamedTuple):
    """The mass of a range, as ln mass = `level` + `rest`. Their sum would round `rest` away."""

    rest: Array
    level: Array
    """The log density at `anchor` where the mass is `local`, and otherwise 0."""
    local: Array
    """Whether the mass was integrated, and not found as a difference of tails."""
    anchor: Array
    """The end of the range at which the density is expected to be greater."""
    reach: Array
    """The signed distance from `anchor` to the other end, or to where the density dies out."""
    score: Array
    """The slope of the log density at `anchor`."""
    upper: Array
    """Whether the range lies more in the upper tail, so that `anchor` is its low end."""

    def relative(self, base: Any, x: Array) -> Array:
        """Return the base's log density at `x`, less `level`."""
        offset = jnp.where(self.local & jnp.isfinite(x), x - self.anchor, 0)
        return _change(base, self, offset, base.log_prob(x))


class Profile(NamedTuple):
    """Integrals of a density exp(f(u)) over [0, 1]: its total, and the mean of u."""

    total: Array
    mean: Array
    square: Array
    """The mean of u²."""
    height: Array
    """The mean of f."""
    last: Array
    """f at the last node, near 1."""


def profile(f: Callable[[Array], Array], count: int, like: Array) -> Profile:
    """Integrate one node at a time, as jax 0.10 sums wrongly over nodes before a large batch."""

    def add(sums: tuple, node: Array) -> tuple[tuple, None]:
        (u, weight), height = node, f(node[0])
        part = weight * jnp.exp(height)
        terms = part, part * u, part * u**2, part * height
        return (*map(jnp.add, sums, terms), height), None

    rule = jnp.asarray(legendre(count), like.dtype)
    total, *sums, last = lax.scan(add, (jnp.zeros_like(like),) * 5, rule)[0]
    return Profile(total, sums[0] / total, sums[1] / total, sums[2] / total, last)


@jit
def _change(base: Any, mass: Mass, offset: Array, log_prob: Array | None = None) -> Array:
    """Return the log density at an offset from the anchor, less `level`.

    The difference itself cancels for a small offset, so the integral of its slope is taken where
    the two agree.
    """
    nodes, weights = legendre(by_precision(offset, 2, 3)).T
    nodes = jnp.asarray(np.r_[nodes, 1] if log_prob is None else nodes, offset.dtype)
    heights, scores = with_slope(
        base._log_prob, mass.anchor + trailing(nodes, offset.ndim) * offset
    )
    log_prob = heights[-1] if log_prob is None else log_prob
    score = sum(weight * scores[i] for i, weight in enumerate(weights.tolist()))
    smooth, direct = offset * score, log_prob - mass.level
    size = abs(log_prob) + abs(mass.level) + abs(mass.anchor * mass.score)
    agrees = abs(smooth - direct) < _ROUNDINGS * epsilon(direct) * size
    return jnp.where(mass.local & agrees, smooth, direct)


@jit
def mass_between(base: Any, start: Cut, end: Cut) -> Mass:
    """Return the base's mass between two points."""
    rough, width, loss = by_difference(base, start, end)
    refine = jax.checkpoint(lambda: by_integral(base, rough, width, loss)[0])
    return lax.cond(any_in_batch(width > 0), refine, lambda: rough)


def nearer_tails(start: Cut, end: Cut) -> tuple[Array, Array, Array]:
    """Return whether a range lies more in the upper tail, and that tail with and beyond it."""
    upper = start.log_sf < end.log_cdf
    tail = jnp.where(upper, start.log_sf, end.log_cdf)
    return upper, tail, jnp.where(upper, end.log_sf, start.log_cdf)


def by_difference(base: Any, start: Cut, end: Cut) -> tuple[Mass, Array, Array]:
    """Return the mass as a difference of tails, the width to integrate, and the error in ε.

    That width is 0 where the difference is precise enough.
    """
    upper, tail, beyond = nearer_tails(start, end)
    some = beyond < tail
    share = jnp.where(some, log1mexp(jnp.where(some, beyond - tail, -1)), -jnp.inf)
    loss = (2 + abs(tail)) * jnp.exp(-share)
    kind = type(base)
    if kind._log_sf is Univariate._log_sf and kind._tails is Univariate._tails:
        loss += jnp.where(upper, jnp.exp(-tail - share), 0)  # it is one minus a rounded cdf
    wanted = (loss > _ROUNDINGS) & (start.x < end.x)
    anchor = jnp.where(wanted, jnp.where(upper, start.x, end.x), base.support._inner_point(tail))
    zero = jnp.zeros_like(tail)
    rough = Mass(tail + share, zero, jnp.zeros_like(wanted), anchor, zero, zero, upper)
    return rough, jnp.where(wanted, end.x - start.x, 0), lax.stop_gradient(loss)


@jit
def by_integral(base: Any, rough: Mass, width: Array, loss: Array) -> tuple[Mass, Profile]:
    """Return the mass by quadrature where that agrees with `rough`, and otherwise `rough`.

    The profile is that of the `relative` density over `reach`, and holds where the mass is `local`.
    """
    level, score = with_slope(base._log_prob, rough.anchor)
    score, depth = lax.stop_gradient(score), by_precision(width, 24, 46)
    decay = jnp.where(rough.upper, -score, score)
    dies = decay * width > depth
    length = jnp.where(dies, depth / decay, jnp.where(jnp.isinf(width), 0, width))
    reach = jnp.where(rough.upper, length, -length)
    trial = rough._replace(level=level, local=length > 0, reach=reach, score=score)
    found = profile(lambda u: _change(base, trial, u * reach), by_precision(reach, 24, 48), reach)
    rest = jnp.log(jnp.where(length > 0, length, 1)) + jnp.log(found.total)
    noise = loss + abs(level) + abs(rough.anchor) * jnp.exp(-rest)
    differs = abs(level + rest - rough.rest) > _ROUNDINGS * epsilon(rest) * noise
    local = (length > 0) & jnp.isfinite(rest) & ~differs & ~(dies & (found.last > -0.6 * depth))
    rest, level = jnp.where(local, rest, rough.rest), jnp.where(local, level, 0)
    return trial._replace(rest=rest, level=level, local=local), found
