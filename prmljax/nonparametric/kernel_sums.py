"""Exact sums of kernels over weighted points, in logarithms.

Data are (N, D) and queries (M, D). A bandwidth is (D,), or a (D, D) Cholesky factor. Each
difference is taken before it is scaled, so that it is exact wherever the data lie.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prmljax.nonparametric.kernels import Kernel
from prmljax.nonparametric.tiles import UNROLLED, Tiles, map_tiles, over_features
from prmljax.numerics.elementary import divide, log
from prmljax.numerics.linalg.matrices import half_log_det, invert, solve
from prmljax.numerics.reductions.sharding import varying_like
from prmljax.numerics.special.exponential_sums import log_sum_exp_in_one_pass, log_sum_exp_of_part
from prmljax.numerics.special.simplex import log_sum_exp

_MOST_CORRELATED = 4
"""With more features, a Cholesky factor is applied to each point, and not to each difference."""


def over_weighted_pairs(
    term: Callable[..., Any],
    merge: Callable[[Array], Array],
    queries: Any,
    data: Array,
    weights: Array,
    *columns: Any,
    empty: float = 0,
    fused: Callable[..., Any] | None = None,
    learn: Callable[[Any, Array], Any] | None = None,
) -> Any:
    """Return `term(queries, points, weights, *columns)` for each block of points, merged.

    `term` gets the points as (D, block), with weight 0 for those that only fill a block, and gives
    a result for each query. `merge` reduces the blocks' results along axis 0. Blocks past the last
    point that has weight may be skipped, and give `empty`. `fused` is a form of `term`, as
    `map_tiles` describes, and `learn` is as for `Tiles.sweep`.
    """
    count = jnp.where(weights != 0, jnp.arange(1, len(data) + 1, dtype=jnp.int32), 0).max()

    def tile(term: Callable, block: tuple, rows: Array) -> Callable:
        points, own = block[0].T, jnp.where(rows < len(data), block[1], 0)
        return lambda some: term(some, points, own, *block[2:])

    def chunk(term: Callable, tiles: Tiles, some: Any) -> Any:
        return merge(tiles.sweep(partial(tile, term), some, count, empty, learn))

    in_one_pass = partial(chunk, fused) if fused else None
    return map_tiles(partial(chunk, term), queries, (data, weights, *columns), fused=in_one_pass)


def _log_total(parts: Array) -> Array:
    return log_sum_exp(parts, 0)[0]


def _sizes(kernel: Kernel, queries: Array, points: Array, inverse: Array | None) -> Array:
    """Return the kernel's size of each offset, (queries, points), given the bandwidth's inverse."""
    ends = queries.T[:, :, None], points
    if inverse is None:
        return over_features(lambda q, x: kernel.term(q - x), kernel.combine, *ends)
    if inverse.ndim == 1:
        return over_features(
            lambda q, x, scale: kernel.term((q - x) * scale), kernel.combine, *ends, inverse
        )
    offsets = [q - x for q, x in zip(*map(jnp.unstack, ends), strict=True)]
    mixed = (
        reduce(jnp.add, (inverse[i, j] * offsets[j] for j in range(i + 1)))
        for i in range(len(offsets))
    )
    return reduce(kernel.combine, map(kernel.term, mixed))


def whitened(factor: Array, data: Array, x: Array) -> Array:
    """Return L⁻¹(x − origin), where the origin is the point of the data's bounding box nearest 0.

    No point is farther from there than from 0, so none loses more than its own rounding.
    """
    origin = lax.stop_gradient(jnp.clip(0, data.min(0), data.max(0)))
    return solve(factor, x - origin)


def log_sums(
    kernel: Kernel,
    data: Array,
    weights: Array,
    bandwidth: Array,
    queries: Array,
    labels: Array | None = None,
) -> Array:
    """Return ln Σₙ wₙ k(q − xₙ) for each query, for weights up to 1.

    With `labels`, the queries are the data, and each leaves out the points that have its label.
    """
    dim, inverse = data.shape[1], None
    if bandwidth.ndim == 1:
        inverse, log_volume = divide(1.0, bandwidth), jnp.log(bandwidth).sum()
    elif dim <= _MOST_CORRELATED:
        inverse, log_volume = invert(bandwidth), half_log_det(bandwidth)
    else:
        log_volume = half_log_det(bandwidth)
        data, queries = (whitened(bandwidth, data, x) for x in (data, queries))

    def term(at: tuple, points: Array, weights: Array, own: Array, one_pass: bool = False) -> Array:
        size = _sizes(kernel, at[0], points, inverse)
        size = size if labels is None else jnp.where(at[1][:, None] == own, jnp.inf, size)
        of_part = partial(log_sum_exp_of_part, known=at[2])
        return kernel.log_sum(size, weights, log_sum_exp_in_one_pass if one_pass else of_part)

    def learn(at: tuple, sums: Array) -> tuple:
        return *at[:2], jnp.maximum(at[2], lax.stop_gradient(sums))

    # Each query carries the greatest of its blocks' sums so far.
    known = varying_like(jnp.full_like(queries[:, 0], -jnp.inf), data, weights, bandwidth)
    at, fused = (queries, labels, known), partial(term, one_pass=True) if dim <= UNROLLED else None
    sums = over_weighted_pairs(
        term, _log_total, at, data, weights, labels, empty=-jnp.inf, fused=fused, learn=learn
    )
    return sums + (kernel.log_height(dim) - log_volume)


def is_lower_tail(data: Array, weights: Array, queries: Array) -> Array:
    """Return, for D = 1, whether under half the weight lies below each query.

    The lower tail then holds at most ¾ of the mass.
    """

    def balance(q: Array, points: Array, weights: Array) -> Array:
        return jnp.where(points < q, weights, -weights).sum(-1)

    fixed = lax.stop_gradient((queries, data, weights))
    return over_weighted_pairs(balance, lambda x: x.sum(0), *fixed) < 0


def log_tail_sums(
    kernel: Kernel, data: Array, weights: Array, bandwidth: Array, queries: Array, sign: Array
) -> Array:
    """Return ln Σₙ wₙ P(a tail of kernel n), for D = 1: the lower for `sign` 1, else the upper."""

    def term(at: tuple[Array, Array], points: Array, weights: Array) -> Array:
        z = divide((at[0] - points) * at[1], bandwidth)
        return log_sum_exp(log(weights) + kernel.log_cdf(z), -1)[0]

    return over_weighted_pairs(term, _log_total, (queries, sign), data, weights, empty=-jnp.inf)
