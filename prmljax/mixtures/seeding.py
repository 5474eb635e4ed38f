"""Starts for EM, by k-means from greedy k-means++ seeds (Arthur and Vassilvitskii 2007).

`find_seeds` places the centres of every start, and `best_run` runs a method from each in turn.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.result import Result
from prmljax.data.averages import trailing_like
from prmljax.kernels import jit
from prmljax.kernels.blocks import map_blocks
from prmljax.numerics.elementary import tree_where
from prmljax.numerics.linalg.matrices import matmul
from prmljax.numerics.reductions.sharding import map_rows, replicated, take_rows
from prmljax.numerics.special.simplex import log_sum_exp

_SAMPLE = 4096  # rows from which the centres are placed
_SPREAD_SAMPLE = 512  # rows from which the medians are taken
_LLOYD_STEPS = 10


def _median(x: Array) -> Array:
    """Return the upper median over axis 0, without the NaNs. `jnp.nanmedian` widens to float64."""
    middle = (x == x).sum(0, jnp.int32, keepdims=True) // 2
    return jnp.take_along_axis(jnp.sort(x, 0), middle, 0)[0]


def robust_moments(x: Array, weights: Array, count: Array | None) -> tuple[Array, Array]:
    """Return a centre and a positive scale for each column of `x`, which outliers do not move.

    They are the median and the median absolute deviation of evenly spaced rows, among the first
    `count`. A scale of 0 gives way to the mean absolute deviation, and then to |centre| or 1.
    """
    x, weights = lax.stop_gradient((x, trailing_like(weights / weights.sum(), x)))
    count = jnp.asarray(len(x) if count is None else count, jnp.int32)
    spaced = jnp.arange(min(len(x), _SPREAD_SAMPLE), dtype=jnp.int32) * -(-count // _SPREAD_SAMPLE)
    rows, shares = (take_rows(a, jnp.minimum(spaced, count - 1)) for a in (x, weights))
    sample = jnp.where((shares > 0) & trailing_like(spaced < count, x), rows, jnp.nan)
    median = _median(sample)
    centre = jnp.where(jnp.isnan(median), rows[0], median)
    scale = jnp.where(centre == 0, 1, abs(centre))
    for better in (weights * abs(x - centre)).sum(0), _median(abs(sample - centre)):
        scale = jnp.where(better > 0, better, scale)
    return centre, scale


def _square_distances(x: Array, centres: Array) -> Array:
    return ((x[:, None] - centres) ** 2).sum(-1).clip(max=1e30)


def _drawn_rows(weights: Array, uniforms: Array, method: str = "scan") -> Array:
    """Return a row for each of the uniform numbers, in proportion to the weights."""
    totals = jnp.cumsum(weights)
    return jnp.searchsorted(totals, totals[-1] * (1 - uniforms), method=method)


def _k_means(uniforms: Array, x: Array, weights: Array, count: Array) -> tuple:
    """Return (capacity, D) centres, and each row's square distance from the first `count`.

    `uniforms` is (capacity, tries), and picks the candidates for each seed.
    """
    slots, tries = (jnp.arange(n, dtype=jnp.int32) for n in uniforms.shape)
    allowed, capacity = tries < 2 + jnp.log(count.astype(x.dtype)).astype(jnp.int32), len(slots)

    def add_seed(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        nearest, centres = state
        odds = weights * jnp.where(jnp.isinf(nearest), 1, nearest + 1e-30)
        candidates = x[_drawn_rows(odds / odds.sum(), uniforms[k], "compare_all")]
        after = jnp.minimum(nearest[:, None], _square_distances(x, candidates))
        best = jnp.where(allowed, (weights[:, None] * after).sum(0), jnp.inf).argmin()
        return after[:, best], centres.at[k].set(candidates[best])

    def distances(centres: Array) -> Array:
        return jnp.where(slots < count, _square_distances(x, centres), jnp.inf)

    def lloyd_step(_: int, centres: Array) -> Array:
        members = jax.nn.one_hot(distances(centres).argmin(1), capacity, dtype=x.dtype).T
        mass = (members * weights).sum(1, keepdims=True)
        return jnp.where(mass > 0, matmul(members * weights, x) / mass, centres)

    start = jnp.full_like(weights, jnp.inf), jnp.zeros((capacity, x.shape[1]), x.dtype)
    seeds = lax.fori_loop(jnp.int32(0), count, add_seed, start)[1]
    centres = lax.fori_loop(0, _LLOYD_STEPS, lloyd_step, seeds)
    return centres, distances(centres).min(1)


def _warp(x: Array, start: Array) -> Array:
    """Return arctan x for the odd starts, and x for the even ones.

    From any seeds, k-means splits a wide cluster sooner than it parts two narrow ones. Drawing the
    far rows in gives starts of another kind.
    """
    return jnp.where(start % 2 == 1, jnp.arctan(x), x)


def _soft_assignments(x: Array, centres: Array, variance: Array) -> Array:
    def block(x: Array) -> Array:
        return log_sum_exp(-_square_distances(x, centres) / (2 * variance))[1]

    return map_blocks(block, x, centres.size)


class Seeds(NamedTuple):
    """For each start, a mixture of equal, round Gaussians among the standardised rows."""

    x: Array
    """The standardised rows, (N, D)."""
    centres: Array
    """The Gaussians' means, (starts, at least K, D)."""
    variances: Array
    """Their common variance in each start, (starts,)."""

    def responsibilities(self, start: Array, components: int) -> Array:
        """Return the (N, K) responsibilities of one start. Hard ones would pin a chance at 0."""
        centres = self.centres[start, :components]
        return map_rows(_soft_assignments, _warp(self.x, start), centres, self.variances[start])


@jit(static_argnums=(1, 2, 3, 4))
def _uniforms(key: Array, restarts: int, rows: int, capacity: int, dtype: Any) -> tuple:
    """Return the random numbers of each start: for its sample of rows, and for `_k_means`.

    They take as long to compile as the rest of the seeding, so data of any shape share them.
    """

    def of_start(key: Array) -> tuple[Array, Array]:
        sample_key, seed_key = jax.random.split(key)
        tries = partial(jax.random.uniform, shape=(2 + int(np.log(capacity)),), dtype=dtype)
        for_seeds = jax.vmap(tries)(jax.random.split(seed_key, capacity))
        return jax.random.uniform(sample_key, (rows,), dtype), for_seeds

    return jax.vmap(of_start)(jax.random.split(key, restarts))


@jit(static_argnames="features")
def _seeds(
    x: Any, weights: Array, count: Array | None, uniforms: tuple, components: Any, features: Any
) -> Seeds:
    parts, weights = lax.stop_gradient(((features or jax.tree.leaves)(x), weights))
    x = jnp.concatenate([part.reshape(len(part), -1) for part in parts], 1)
    centre, scale = robust_moments(x, weights, count)
    # Equal weights become ones, so that their running sums are exact.
    x, weights = (x - centre) / scale, replicated(weights / weights.max())

    def start(at: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        number, for_sample, for_seeds = at
        if len(for_sample):
            sample = take_rows(x, _drawn_rows(weights, for_sample))
            shares = jnp.full(_SAMPLE, 1 / _SAMPLE, x.dtype)
        else:
            sample, shares = replicated(x), weights / weights.sum()
        centres, squares = _k_means(for_seeds, _warp(sample, number), shares, components)
        return centres, (shares * squares).sum() / x.shape[1] + 1e-6

    return Seeds(x, *lax.map(start, (jnp.arange(len(uniforms[0]), dtype=jnp.int32), *uniforms)))


def find_seeds(
    x: Any,
    weights: Array,
    count: Array | None,
    key: Array,
    components: int,
    restarts: int,
    features: Callable[[Any], Any] | None = None,
) -> Seeds:
    """Return the seeds of `restarts` starts. They have no derivative.

    Args:
        x: The rows, as arrays of (N, ...) with no NaN.
        weights: (N,).
        count: How many of the rows are real, or None if all are.
        key: Draws the seeds.
        components: K. All values up to 8, or up to the next power of 2, share one program.
        restarts: The number of starts.
        features: Takes `x` to the arrays of (N, ...) in which to measure distances, if not `x`.
    """
    capacity = max(8, 1 << (int(components) - 1).bit_length())
    sampled = _SAMPLE if len(weights) > _SAMPLE else 0
    uniforms = _uniforms(key, int(restarts), sampled, capacity, weights.dtype)
    return _seeds(x, weights, count, uniforms, np.int32(components), features)


def best_run(
    run: Callable[[Array], Result], starts: int, collapsed: Callable[[Any], Array] | None = None
) -> Result:
    """Return the `run(start)` of least loss, for `start` from 0 to `starts` − 1.

    A run whose `collapsed(value)` is true has an unbounded likelihood, so it counts only if all do.
    """
    run = jit(run)  # so that `eval_shape` and the loop share one trace

    def keep_better(state: tuple[Result, Array], start: Array) -> tuple[tuple, None]:
        (best, best_rank), new = state, run(start)
        flawed = jnp.asarray(collapsed is not None and collapsed(new.value), jnp.int32)
        rank = jnp.where(jnp.isnan(new.loss), 2, flawed)
        better = (rank < best_rank) | ((rank == best_rank) & (new.loss < best.loss))
        return tree_where(better, (new, rank), state), None

    # One after another: under `vmap`, each would take as many steps as the slowest.
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, jnp.int32(0))), jnp.int32(3)
    return lax.scan(keep_better, nothing, jnp.arange(starts, dtype=jnp.int32))[0][0]
