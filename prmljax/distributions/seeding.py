"""Where EM starts: k-means from greedy k-means++ seeds (Arthur and Vassilvitskii 2007)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.averages import along
from prmljax.numerics.blocks import map_blocks
from prmljax.numerics.matrices import matmul
from prmljax.numerics.sharding import map_rows, replicated, take_rows

_SAMPLE = 4096  # rows that place the centres
_SPREAD_SAMPLE = 512
_LLOYD_STEPS = 10


def _median(x: Array) -> Array:
    """The upper median over axis 0, without the NaNs. `jnp.nanmedian` widens to float64."""
    middle = (x == x).sum(0, jnp.int32, keepdims=True) // 2
    return jnp.take_along_axis(jnp.sort(x, 0), middle, 0)[0]


def typical(x: Array, weights: Array) -> tuple[Array, Array]:
    """A centre and a positive scale for each entry of a row, which outliers do not move.

    The scale is the median absolute deviation of evenly spaced rows; failing that, the mean
    absolute deviation of all; and for a constant, its size or 1.
    """
    x, weights = lax.stop_gradient((x, along(weights / weights.sum(), x)))
    spaced = np.arange(0, len(x), -(-len(x) // _SPREAD_SAMPLE))
    rows = take_rows(x, spaced)
    some = jnp.where(take_rows(weights, spaced) > 0, rows, jnp.nan)
    median = _median(some)
    centre = jnp.where(jnp.isnan(median), rows[0], median)
    spread = jnp.where(centre == 0, 1, abs(centre))
    for better in (weights * abs(x - centre)).sum(0), _median(abs(some - centre)):
        spread = jnp.where(better > 0, better, spread)
    return centre, spread


def _square_distances(x: Array, centres: Array) -> Array:
    return ((x[:, None] - centres) ** 2).sum(-1).clip(max=1e30)


def _centres(key: Array, x: Array, weights: Array, count: int) -> Array:
    tries = 2 + int(math.log(count))

    def add(nearest: Array, key: Array) -> tuple[Array, Array]:
        odds = weights * jnp.where(jnp.isinf(nearest), 1, nearest + 1e-30)
        candidates = x[jax.random.choice(key, len(x), (tries,), p=odds / odds.sum())]
        after = jnp.minimum(nearest[:, None], _square_distances(x, candidates))
        best = (weights[:, None] * after).sum(0).argmin()
        return after[:, best], candidates[best]

    def lloyd(_: int, centres: Array) -> Array:
        members = jax.nn.one_hot(_square_distances(x, centres).argmin(1), count, dtype=x.dtype).T
        mass = (members * weights).sum(1, keepdims=True)
        return jnp.where(mass > 0, matmul(members * weights, x) / mass, centres)

    seeds = lax.scan(add, jnp.full_like(weights, jnp.inf), jax.random.split(key, count))[1]
    return lax.fori_loop(0, _LLOYD_STEPS, lloyd, seeds)


def _softened(x: Array, centres: Array, variance: Array) -> Array:
    def block(x: Array) -> Array:
        return jax.nn.softmax(-_square_distances(x, centres) / (2 * variance))

    return map_blocks(block, x, centres.size)


def first_responsibilities(
    key: Array, features: Array, weights: Array, count: int, squash: Array
) -> Array:
    """Those of equal, round Gaussians at the centres. Hard ones would pin a chance at 0.

    From any seeds, k-means splits a wide cluster sooner than it parts two narrow ones. `squash`
    draws the far rows in, which gives EM a start of another kind.
    """
    features, weights = lax.stop_gradient((features, weights / weights.sum()))
    centre, spread = typical(features, weights)
    x = (features - centre) / spread
    x, weights = jnp.where(squash, jnp.arctan(x), x), replicated(weights)
    first, second = jax.random.split(key)
    if len(x) > _SAMPLE:
        some = take_rows(x, jax.random.choice(first, len(x), (_SAMPLE,), p=weights))
        weights = jnp.full(_SAMPLE, 1 / _SAMPLE, x.dtype)
    else:
        some = replicated(x)
    centres = _centres(second, some, weights, count)
    variance = (weights * _square_distances(some, centres).min(1)).sum() / x.shape[1] + 1e-6

    return map_rows(_softened, x, centres, variance)
