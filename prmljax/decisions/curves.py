"""Integrals ∫ H dF over true cdfs, as areas under the curve (F, H).

The line is cut at quantiles of every member, so that the narrowest is resolved as well as the
widest, and on each piece the curve is interpolated. No density is needed, so a singular one does no
harm, and rounding a node only slides it along the curve.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import dtype_of
from prmljax.core.univariate import Univariate, is_continuous_on_line
from prmljax.kernels import jit
from prmljax.kernels.platforms import CPU, Strategy, per_platform
from prmljax.numerics.elementary import by_precision, trailing, tree_where
from prmljax.numerics.special.links import IDENTITY, Link


def require_continuous(name: str, d: Any) -> None:
    """Refuse an argument that is not a continuous distribution of scalars on a line."""
    if not is_continuous_on_line(d):
        kind = type(d).__name__
        for method in "posterior", "mean_marginal":
            kind += f"; pass its `{method}()`" * hasattr(d, method)
        raise TypeError(f"{name} must be a continuous distribution on a line, not a {kind}")


def rounded_ends(d: Univariate) -> tuple[Array, Array] | None:
    """Return the ends of the support and the mass that rounds onto each, (2, *batch), or None."""
    if (mass := lax.stop_gradient(d)._link_scale.rounded_mass()) is None:
        return None
    ends = (jnp.full(d.batch_shape, end, mass.dtype) for end in (d.support.low, d.support.high))
    return jnp.stack(list(ends)), mass


def are_tied(first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
    """Return whether two `rounded_ends` share so much mass that their order cannot be known."""
    chance = jnp.where(first[0] == second[0], first[1] * second[1], 0).sum(0)
    return chance > by_precision(chance, 2e-4, 2e-7)


def common_link(p: Univariate, q: Univariate) -> Link:
    """Return the link on whose scale both can be compared: their own, if they share it."""
    return p._link_scale.link if p._link_scale.link is q._link_scale.link else IDENTITY


class Cdf(NamedTuple):
    """A batch of distributions, as functions of the offset of a link from their `centre`."""

    link: Link
    centre: Array
    cuts: Array
    """Offsets that rise along axis 0. Outside them lies no more than a rounding of the mass."""
    nodes: int
    """The number of nodes that a piece between two cuts needs."""
    tails: Callable[[Array], tuple[Array, Array]]
    """The mass below these offsets, and that above, which may be more precise than 1 less that."""


def with_rest(below: Array) -> tuple[Array, Array]:
    """Return the two tails, where only the lower is known."""
    return below, 1 - below


def exact_cdf(d: Univariate, link: Link, far: bool = False) -> Cdf:
    """Return the true cdfs of `d`, on the scale of its own link or of the identity.

    With `far`, the cuts reach far enough into the tails to integrate a mean.
    """
    like = jnp.zeros((), dtype_of(d))
    if far:
        scores = np.linspace(-7, 7, by_precision(like, 45, 65))
    else:
        reach, count = by_precision(like, (5.5, 19), (8.0, 49))
        even = np.linspace(-1, 1, count)
        scores = reach * even * (3 + even**2) / 4
    levels = [math.erfc(-z / math.sqrt(2)) / 2 for z in scores]
    nodes = 7 if far else by_precision(like, 5, 7)
    limit = jnp.finfo(like.dtype).max / 8
    scale, fixed = d._link_scale, lax.stop_gradient(d)._link_scale
    p, q = (jnp.array(x, like.dtype) for x in (levels, levels[::-1]))
    cuts = fixed.cuts(p, q).clip(-limit, limit)
    if link is not scale.link:
        values = scale.link.value(fixed.centre + cuts)
        return Cdf(link, jnp.zeros_like(cuts[0]), values, nodes, lambda x: with_rest(d.cdf(x)))

    def tails(t: Array) -> tuple[Array, Array]:
        found = scale.tails(t)
        return found.cdf(), found.flipped().cdf()

    return Cdf(link, scale.centre, cuts, nodes, tails)


@cache
def _collocation(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Lobatto nodes on [0, 1], and the M with ∫ H dF = Hᵀ M F for values at them."""
    legendre = np.polynomial.legendre
    top = legendre.Legendre.basis(count - 1)
    nodes = np.r_[-1, np.sort(top.deriv().roots().real), 1]
    to_series = np.linalg.inv(legendre.legvander(nodes, count - 1))
    slopes = legendre.legvander(nodes, count - 2) @ legendre.legder(to_series)
    weights = 2 / (count * (count - 1) * top(nodes) ** 2)
    return (nodes + 1) / 2, weights[:, None] * slopes


Point = tuple[Array, Array]


def area(
    curve: Callable[[Array], Point],
    cuts: Array,
    count: int,
    members: int,
    rise: Callable[[Array, Array], Array] = lambda start, end: end - start,
) -> tuple[Array, Point, Point]:
    """Return ∫ H dF from the least cut to the greatest, and (H, F) at those two.

    A step of its loop takes as many pieces between cuts as fit in the platform's block.

    Args:
        curve: From points to (H, F).
        cuts: (points, *batch), rising.
        count: The number of nodes on each piece.
        members: The number of values of H at one point.
        rise: The measure between two values of F.
    """
    nodes, rule = (jnp.asarray(x, cuts.dtype) for x in _collocation(count))
    curve, batch = jit(curve), cuts.shape[1:]
    numbers = max(count * members * cuts[0].size, 1)

    @jax.checkpoint
    def block(state: tuple[Array, Point, Point], at: tuple[Array, ...]) -> tuple[tuple, None]:
        (total, first, last), (low, high, is_first) = state, at
        # Each node is placed from the nearer end, which may be far smaller than the other.
        t, width = trailing(nodes[1:], cuts.ndim), high - low
        points = jnp.where(t < 0.5, low + width * t, high - width * (1 - t))
        values = curve(lax.collapse(points, 0, 2))
        h, f = (x.reshape(points.shape[:2] + x.shape[1:]) for x in values)  # (node, piece, ...)
        first, last = tree_where(is_first, ((h[0, 0], f[0, 0]),) * 2, (first, last))
        start = jax.tree.map(lambda x, y: jnp.concatenate([x[None], y[-1, :-1]]), last, (h, f))
        weights = jnp.tensordot(rule[:, 1:], rise(start[1], f), 1, precision=lax.Precision.HIGHEST)
        total += sum(map(jnp.multiply, h, weights[1:]), start[0] * weights[0]).sum(0)
        return (total, first, (h[-1, -1], f[-1, -1])), None

    def run(strategy: Strategy) -> tuple[Array, Point, Point]:
        blocks = -(-len(cuts) // max(strategy.block // numbers, 1))
        size = -(-len(cuts) // blocks)
        # Pieces of no width come first. They find the first point, so the curve is compiled once.
        edges = jnp.pad(cuts, [(blocks * size + 1 - len(cuts), 0)] + [(0, 0)] * len(batch), "edge")
        low, high = (x.reshape(blocks, size, *batch) for x in (edges[:-1], edges[1:]))
        shapes = jax.eval_shape(curve, jnp.zeros(((count - 1) * size, *batch), cuts.dtype))
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), shapes)
        return lax.scan(block, (blank[0], blank, blank), (low, high, np.arange(blocks) == 0))[0]

    return per_platform(run, small=len(cuts) * numbers <= CPU.block)


def expectation(curve: Callable[[Array], Point], cuts: Array, count: int, members: int) -> Array:
    """Return `area` over the whole line, for a cdf F. The cuts may be in any order."""
    cuts = jnp.sort(lax.stop_gradient(cuts), 0)
    total, first, last = area(curve, cuts, count, members)
    return total + first[0] * first[1] + last[0] * (1 - last[1])


def as_probability(x: Array) -> Array:
    """Return `x` clipped to [0, 1], with the derivative that it had."""
    return x + lax.stop_gradient(x.clip(0, 1) - x)
