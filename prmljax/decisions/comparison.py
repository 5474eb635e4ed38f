"""The chance that one continuous variable exceeds others, by deterministic quadrature.

P(member i is largest) = ∫ ∏ⱼ Fⱼ dFᵢ is an area under a curve of cdfs. The line is cut at
quantiles of every member, so that the narrowest is resolved as well as the widest, and on each
piece the curve is interpolated. No density is needed, so a singular one does no harm, and
rounding a node only slides it along the curve.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import astype, dtype_of, each_member
from prmljax.core.univariate import Univariate
from prmljax.data.inputs import common_shape
from prmljax.data.pytree import replace
from prmljax.numerics.elementary import by_precision, nan_unless, trailing
from prmljax.numerics.modes import jit
from prmljax.numerics.reductions.members import map_members
from prmljax.numerics.special.tails import normal_tails

_COST = 4  # of comparing two members, as for `map_members`; more would leave a core idle


@cache
def _collocation(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Lobatto nodes on [0, 1], and the matrix M with ∫ H dF = Hᵀ M F for values at them."""
    legendre = np.polynomial.legendre
    top = legendre.Legendre.basis(count - 1)
    nodes = np.r_[-1, np.sort(top.deriv().roots().real), 1]
    to_series = np.linalg.inv(legendre.legvander(nodes, count - 1))
    slopes = legendre.legvander(nodes, count - 2) @ legendre.legder(to_series)
    weights = 2 / (count * (count - 1) * top(nodes) ** 2)
    return (nodes + 1) / 2, weights[:, None] * slopes


def _cuts(quantile: Callable[[Array, Array], Array], like: Array) -> Array:
    """Quantiles at evenly spread Gaussian scores, on a new first axis."""
    reach, count = by_precision(like, (5.5, 19), (8.0, 49))
    even = jnp.linspace(-1, 1, count, dtype=like.dtype)
    tails = normal_tails(reach * even * (3 + even**2) / 4)
    levels = tails.cdf(), tails.flipped().cdf()
    cuts = lax.map(lambda level: jnp.broadcast_to(quantile(*level), like.shape), levels)
    limit = jnp.finfo(like.dtype).max / 4
    return cuts.clip(-limit, limit)


def _others_product(cdfs: Array) -> Array:
    def before(x: Array) -> Array:
        return jnp.cumulative_prod(x[..., :-1], axis=-1, include_initial=True)

    if cdfs.shape[-1] == 2:
        return cdfs[..., ::-1]
    return before(cdfs) * before(cdfs[..., ::-1])[..., ::-1]


def _chances(cdfs: Callable[[Array], Array], cuts: Array) -> Array:
    """`cdfs(x)` has the members on a new last axis. `cuts` is (points, *batch), in any order."""
    cuts = jnp.sort(lax.stop_gradient(cuts), 0)
    nodes, rule = (jnp.asarray(x, cuts.dtype) for x in _collocation(by_precision(cuts, 5, 7)))

    @jax.checkpoint
    def piece(state: tuple[Array, Array], ends: tuple[Array, Array]) -> tuple[tuple, None]:
        total, first = state
        # From the nearer end, which may be a narrow member's, and far smaller than the other.
        t, width = trailing(nodes[1:], cuts.ndim - 1), ends[1] - ends[0]
        inner = cdfs(jnp.where(t < 0.5, ends[0] + width * t, ends[1] - width * (1 - t)))
        values = jnp.concatenate([first[None], inner])
        rise = (trailing(rule, first.ndim) * (values - first)).sum(1)
        return (total + (_others_product(values) * rise).sum(0), values[-1]), None

    # Below the first cut and above the last, no member has more than a rounding of its mass.
    first = cdfs(cuts[0])
    (total, last), _ = lax.scan(piece, (jnp.zeros_like(first), first), (cuts[:-1], cuts[1:]))
    total += (1 - last) * _others_product(last)
    # Members that are narrower than the floats are apart lose mass between the nodes.
    total = nan_unless(abs(total.sum(-1, keepdims=True) - 1) < 0.01, total)
    return total + lax.stop_gradient(total.clip(0, 1) - total)


def _require_continuous(name: str, d: Any) -> None:
    on_line = isinstance(d, Univariate) and d.event_shape == () and not d._circular
    if not on_line or d.support.integer:
        kind = type(d).__name__
        for method in "posterior", "mean_marginal":
            kind += f"; pass its `{method}()`" * hasattr(d, method)
        raise TypeError(f"{name} must be a continuous distribution on a line, not a {kind}")


@jit
def _greater(p: Univariate, q: Univariate) -> Array:
    shape = common_shape(p=p.batch_shape, q=q.batch_shape)
    ok, like = p._valid() & q._valid(), jnp.zeros(shape, dtype_of(p))
    pair = [d.broadcast_to(shape)._masked(ok) for d in (p, q)]
    if type(p) is type(q) and all(x.shape == shape for x in jax.tree.leaves(pair)):
        return _best(jax.tree.map(lambda *x: jnp.stack(x, -1), *pair))[..., 0]
    if all(d._loc_scale is not None for d in pair):
        narrower = jnp.less(*(jnp.asarray(d._loc_scale) for d in pair))
        origin = lax.stop_gradient(jnp.where(narrower, pair[0]._link_centre, pair[1]._link_centre))
        pair = [replace(d, loc=d._link_centre - origin) for d in pair]
    cuts = jnp.concatenate([_cuts(lax.stop_gradient(d)._inverse_tails, like) for d in pair])
    return nan_unless(ok, _chances(lambda x: jnp.stack([d.cdf(x) for d in pair], -1), cuts)[..., 0])


@jit
def _best(d: Univariate) -> Array:
    ok = d._valid().all(-1, keepdims=True)
    d = d._masked(ok)
    cuts = _cuts(lax.stop_gradient(d)._link_quantile, jnp.zeros(d.batch_shape, dtype_of(d)))
    # From the member whose least value is greatest. Any other that matters is as wide as it is far.
    centre = d._link_centre
    least = lax.stop_gradient(centre + cuts[0])
    origin = jnp.where(least == least.max(-1, keepdims=True), centre, -jnp.inf).max(
        -1, keepdims=True
    )
    centre -= lax.stop_gradient(origin)
    cuts += lax.stop_gradient(centre)
    cuts = jnp.moveaxis(cuts, -1, 0).reshape(len(cuts) * d.batch_shape[-1], *d.batch_shape[:-1])
    return nan_unless(ok, _chances(lambda t: d._link_cdf(t[..., None] - centre), cuts))


def prob_greater(p: Univariate, q: Univariate) -> Array:
    """P(X > Y) for independent X from `p` and Y from `q`. The batches broadcast.

    >>> round(float(pj.prob_greater(pj.Beta(2.0, 1.0), pj.Beta(1.0, 1.0))), 4)
    0.6667
    """
    _require_continuous("p", p)
    _require_continuous("q", q)
    dtype = max(dtype_of(p), dtype_of(q))
    common_shape(p=p.batch_shape, q=q.batch_shape)
    return each_member(astype(p, dtype), _greater, (astype(q, dtype), q.batch_shape), cost=_COST)


def prob_best(d: Univariate) -> Array:
    """Each member's chance of being the largest along the last batch axis.

    The time grows as the square of that axis's length.

    >>> [round(float(p), 4) for p in pj.prob_best(pj.Beta([1.0, 3.0, 4.0], 1.0))]
    [0.125, 0.375, 0.5]
    """
    _require_continuous("d", d)
    if not d.batch_shape or not d.batch_shape[-1]:
        raise ValueError(f"d needs members along a last batch axis, but has batch {d.batch_shape}")
    if not d._is_separable():
        return _best(d)
    return map_members(_best, (d, d.batch_shape[:-1]), cost=_COST * d.batch_shape[-1] ** 2 // 4)
