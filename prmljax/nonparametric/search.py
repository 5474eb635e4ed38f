"""The exact k nearest points.

Points are taken in groups of consecutive rows. The k nearest points lie in the k groups whose
best members are nearest, so only those groups are ranked in full, by direct differences. A
matrix product finds the groups quickly, but |x|² − 2 q·x + |q|² cancels. Its choice stands only
where a bound on its rounding proves it, and otherwise direct differences choose the groups too.

For concrete points in a few dimensions, `kd_tree` gives the candidates to rank instead.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels.blocks import map_blocks
from prmljax.nonparametric.tiles import ALIGNMENT, UNROLLED, Tiles, map_tiles, over_features
from prmljax.numerics.elementary import epsilon, share, sqrt
from prmljax.numerics.linalg.matrices import square_norm
from prmljax.numerics.reductions.indexing import take
from prmljax.numerics.solvers.fixed_point import known_value

_FOR_A_PRODUCT = 5, 1024, 16  # the fewest features, points and queries that repay it
_FOLDED = 64  # a CPU adds up to this many features sooner in one kernel than by a reduction


class Counts(NamedTuple):
    """How many points and queries come before the padding, or None where there is no padding.

    The padding is copies of the last row.
    """

    points: Any = None
    queries: Any = None
    candidates: Any = None
    """(M, more than k) rising indices that hold each query's k nearest, if those are known."""


def _magnitude(sizes: Array) -> Array:
    """Return the largest of the sizes, capped so that typical ones do not vanish beside it."""
    logs = jnp.log2(jnp.where(sizes > 0, sizes, 1))
    typical = logs.sum() / (sizes > 0).sum().clip(1).astype(sizes.dtype)
    return jnp.minimum(sizes.max(), jnp.exp2(typical + jnp.finfo(sizes.dtype).maxexp / 2))


def _exact_scale(size: Array) -> Array:
    """Return a power of 2 that takes squares of numbers of this size near the largest float."""
    top = jnp.finfo(size.dtype).maxexp
    wanted = jnp.clip(2.0 ** (top // 2 - 12) / size, max=2.0 ** (top - 4))
    bits = lax.bitcast_convert_type(wanted, f"int{8 * size.dtype.itemsize}")
    digits = jnp.finfo(size.dtype).nmant  # a quotient need not be exact, so they are masked off
    return lax.bitcast_convert_type(bits >> digits << digits, size.dtype)


def _squares(queries: Array, points: Array, scale: Array) -> Array:
    """Return scaled square distances, for arrays that have the features on axis 0."""
    return over_features(lambda q, x: jnp.square((q - x) * scale), jnp.add, queries, points)


def _group_minima(values: Array, size: int) -> Array:
    """Return each group's least value, (queries, groups), from `values` of (points, queries)."""
    values = jnp.pad(values, ((0, -len(values) % size), (0, 0)), constant_values=jnp.inf)
    return values.reshape(len(values) // size, size, values.shape[1]).min(1).T


def _rounding(data: Array) -> float:
    """Return γ, such that the product's square distance is within γ (|x|² + |q|²) of the truth."""
    return (2 * data.shape[1] + 8) * epsilon(data)


def _is_proved(last: Array, passed_over: Array, own: Array, queries: Array) -> Array:
    """Return whether the groups left out are certainly farther than the k-th nearest point.

    `last` and `passed_over` bound that point and those groups from below, less |q|², which is
    `own`. The k-th square distance d² is at most its bound plus 2γ (|x|² + |q|²), and
    |x|² ≤ 2 |q|² + 2 d².
    """
    gamma, flushed = _rounding(queries), 8 * queries.shape[1] * jnp.finfo(own.dtype).tiny
    most = last + (1 + 5 * gamma) * own + flushed
    return (passed_over + (1 - gamma) * own) * max(1 - 4 * gamma, 0) > abs(most)


class _Groups(NamedTuple):
    """How the points are divided into groups of consecutive rows."""

    size: int
    number: int
    wanted: int
    """How many are ranked in full for each query."""
    by_product: bool
    """Whether a matrix product chooses those."""
    end: Any
    """The number of points before any padding."""

    @classmethod
    def of(cls, shape: tuple[int, ...], queries: int, k: int, end: Any) -> "_Groups":
        """Return the groups for a search of points of this shape by this many queries."""
        count, dim = shape
        # Near ties, which the product cannot order, grow more common with k and the dimension.
        spare = 3 + dim * (k + 64) // 2048
        # Larger groups are quicker to choose among, and slower to rank in full.
        balance = math.isqrt(32 * count // ((k + spare) * (dim + 16)))
        size = min(1 << max(balance.bit_length() - 1, 0), ALIGNMENT)
        number = -(-count // size)
        large = all(a >= b for a, b in zip((dim, count, queries), _FOR_A_PRODUCT, strict=True))
        by_product = large and k + spare < number
        return cls(size, number, min(k + spare * by_product, number), by_product, end)

    def best(self, minima: Array) -> tuple[Array, Array]:
        """Return each query's `wanted` least minima and their groups, from `Tiles.sweep`'s.

        Take no slice of the groups: XLA would then miss its kernel for `top_k`, and sort in full.
        """
        minima = lax.collapse(minima.swapaxes(0, 1), 1)[:, : self.number]
        used = jnp.arange(self.number, dtype=jnp.int32) * self.size < self.end
        values, chosen = lax.top_k(jnp.where(used, -minima, -jnp.inf), self.wanted)
        return -values, chosen


def _by_differences(groups: _Groups, tiles: Tiles, chunk: Array, scale: Array, real: Any) -> Array:
    """Return the groups that hold each query's nearest points, by direct differences."""
    # One sum takes one kernel for any number of features. Spare groups make up for its rounding.
    one_sum = groups.by_product and chunk.shape[1] > UNROLLED and tiles.strategy.unrolls

    def minima(points: Array, at: tuple[Array, Array]) -> Array:
        queries, scale = at[0].T, at[1]
        if one_sum:
            return _group_minima(
                jnp.square((queries[:, None] - points) * scale).sum(0), groups.size
            )
        return _group_minima(_squares(queries, points, scale), groups.size)

    def tile(block: tuple, _: Array) -> Callable:
        return partial(minima, block[0].T[:, :, None])

    return groups.best(tiles.sweep(tile, (chunk, scale), real, jnp.inf))[1]


def _by_product(
    groups: _Groups, tiles: Tiles, centred: Array, k: int, largest: Array, real: Any
) -> tuple[Array, Array]:
    """Return the groups that a matrix product chooses, and whether that is proved for all queries.

    The tiles hold (x, |x|²) for centred points x, and `largest` is the greatest |x|².
    """

    def tile(block: tuple, _: Array) -> Callable:
        return lambda q: _group_minima(jnp.matmul(block[1], q.T, precision="highest"), groups.size)

    own = square_norm(centred)
    rows = jnp.column_stack([-2 * centred, jnp.ones_like(own)])
    bounds, chosen = groups.best(tiles.sweep(tile, rows, real, jnp.inf))
    proved = _is_proved(bounds[:, k - 1], bounds[:, -1], own, centred)
    return chosen, (proved & jnp.isfinite(8 * (largest + own))).all()


def _rank_groups(
    groups: _Groups, members: Array, chunk: Array, scale: Array, chosen: Array, k: int
) -> tuple[Array, Array]:
    """Return the k nearest among the `chosen` groups of `members`, which is (groups, D, size)."""
    dim = chunk.shape[1]

    def squares_of(at: tuple[Array, Array, Array]) -> Array:
        chunk, scale, chosen = at
        offsets = chunk[:, None, :, None] - take(members, chosen)
        squares = jnp.square(offsets * scale[:, None, None, None])
        return squares.sum(2) if dim > _FOLDED else reduce(jnp.add, jnp.unstack(squares, axis=2))

    chosen = jnp.sort(chosen)  # `top_k` gives a tie to the first
    rows = chosen[..., None] * groups.size + jnp.arange(groups.size, dtype=jnp.int32)
    squares = map_blocks(squares_of, (chunk, scale, chosen), groups.wanted * groups.size * dim)
    rows, squares = lax.collapse(rows, 1), lax.collapse(squares, 1)
    values, best = lax.top_k(jnp.where(rows < groups.end, -squares, -jnp.inf), k)
    return jnp.sqrt(abs(values)) / scale[:, None], jnp.take_along_axis(rows, best, 1)


def _search(data: Array, queries: Array, k: int, counts: Counts) -> tuple[Array, Array]:
    """Return the distances and the indices of each query's k nearest among all the points."""
    (count, dim), real = data.shape, counts.points
    groups = _Groups.of(data.shape, len(queries), k, count if real is None else real)
    filled = jnp.pad(data, ((0, groups.number * groups.size - count), (0, 0)))
    members = filled.reshape(groups.number, groups.size, dim).mT
    counted = (jnp.arange(count, dtype=jnp.int32) < groups.end).astype(data.dtype)
    magnitude = _magnitude(counted * abs(data).max(1))
    centre = jnp.matmul(counted / counted.sum(), data, precision="highest")
    centred = data - centre
    norms = square_norm(centred)
    # The norms are lowered by their rounding, so that the product is a lower bound.
    for_product = jnp.column_stack([centred, (1 - _rounding(data)) * norms])

    def nearest(tiles: Tiles, chunk: Array) -> tuple[Array, Array]:
        scale = _exact_scale(jnp.maximum(magnitude, abs(chunk).max(1)))
        directly = partial(_by_differences, groups, tiles, chunk, scale, real)
        if groups.by_product:
            quickly, proved = _by_product(groups, tiles, chunk - centre, k, norms.max(), real)
            chosen = lax.cond(proved, lambda: quickly, directly)
        else:
            chosen = directly()
        return _rank_groups(groups, members, chunk, scale, chosen, k)

    points = data, for_product if groups.by_product else None
    held = groups.number + groups.wanted * groups.size
    return map_tiles(nearest, queries, points, held, counts.queries, search=True)


def _rank_candidates(data: Array, queries: Array, k: int, candidates: Array) -> tuple[Array, Array]:
    """Return the distances and the indices of each query's k nearest among its `candidates`."""
    points = take(data, candidates)
    scale = _exact_scale(jnp.maximum(abs(points).max((1, 2)), abs(queries).max(1)))[:, None]
    squares = _squares(queries.T[..., None], jnp.moveaxis(points, 2, 0), scale)
    values, best = lax.top_k(-squares, k)
    return jnp.sqrt(abs(values)) / scale, jnp.take_along_axis(candidates, best, 1)


def _distances(data: Array, queries: Array, indices: Array) -> Array:
    """Return the distances to the points at `indices`, in a form whose derivative is 0 at 0."""

    def block(at: tuple[Array, Array]) -> Array:
        offsets = at[0][:, None] - take(data, at[1])
        unit = lax.stop_gradient(abs(offsets).max(-1))
        return unit * sqrt(square_norm(share(offsets, unit[..., None])))

    return map_blocks(block, (queries, indices), indices.shape[1] * data.shape[1])


def k_nearest(data: Array, queries: Array, k: int, counts: Counts) -> tuple[Array, Array]:
    """Return the distances and indices, (M, k), of the (N, D) data nearest to (M, D) queries.

    Both must be finite.
    """
    fixed = lax.stop_gradient((data, queries))
    if counts.candidates is None:
        distances, indices = _search(*fixed, k, counts)
    else:
        distances, indices = _rank_candidates(*fixed, k, counts.candidates)
    return known_value(lambda at: _distances(*at), distances, (data, queries, indices)), indices
