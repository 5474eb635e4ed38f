"""The log posterior of a prior's centre and strength, and its derivatives, at many nodes at once.

It is the hyperprior plus the log evidence of each member of the segment. With P features, the
centre is held as (1 + P, D) coefficients: its value at the features' mean, and then their slopes.
The members' `data` are what `Hierarchy.likelihood` returns.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.conjugate.hierarchies.base import Derivatives, Hierarchy, Members
from prmljax.data.pytree import replace
from prmljax.kernels import jit
from prmljax.kernels.blocks import unless_padding
from prmljax.kernels.platforms import must_run
from prmljax.numerics.elementary import any_true, computed_once
from prmljax.numerics.linalg import matrices

_BLOCK = 2**10  # members


def centre_at(coefficients: Array, design: Array) -> Array:
    """Return one member's centre, (..., D), from coefficients of (..., 1 + P, D)."""
    if design.shape[-1] == 1:  # the members then share all the work on their prior
        return coefficients[..., 0, :]
    return matrices.matvec(coefficients.mT, design)


def over_nodes(f: Callable, first: Any, centres: Array, grid: Array) -> Any:
    """Return `f(first, centre, log_strength)` for centres of (T, G, ...) and a grid of (T,)."""
    return jax.vmap(jax.vmap(f, (None, 0, None)), (None, 0, 0))(first, centres, grid)


def log_posterior(hierarchy: Hierarchy, members: Members, centres: Array, grid: Array) -> Array:
    """Return the log posterior, (segments, T, G), up to a constant for each segment.

    `centres` is (segments, T, G, 1 + P, D), and `grid`, (segments, T), has the log strengths.
    """

    def term(likelihood: Any, design: Array, own: Hierarchy, centres: Array, grid: Array) -> Array:
        values = over_nodes(own.log_evidence, likelihood, centre_at(centres, design), grid)
        # With the member's value at one node taken off, a long sum rounds only the differences.
        return values - jnp.nan_to_num(lax.stop_gradient(values[len(grid) // 2, 0]), neginf=0)

    def hyperprior(own: Hierarchy, centres: Array, grid: Array) -> Array:
        return over_nodes(_log_hyperprior, own, centres, grid)

    prior = jax.vmap(hyperprior)(hierarchy, centres, grid)
    return _sum_over_members(term, members, hierarchy, centres, grid) + prior


def derivatives(hierarchy: Hierarchy, members: Members, centres: Array, grid: Array) -> Derivatives:
    """Return the log posterior's derivatives in the flattened coefficients and the log strength.

    There is one centre for each strength, so `centres` is (segments, T, 1 + P, D).
    """

    def term(likelihood: Any, design: Array, own: Hierarchy, centres: Array, grid: Array) -> Any:
        at_each = jax.vmap(own.derivatives, (None, 0, 0))
        gradient, hessian, in_strength = at_each(likelihood, centre_at(centres, design), grid)
        gradient = (design[:, None] * gradient[:, None]).reshape(len(grid), -1)
        hessian = matrices.outer(design)[:, None, :, None] * hessian[:, None, :, None, :]
        return Derivatives(gradient, hessian.reshape(*gradient.shape, -1), in_strength)

    def hyperprior(own: Hierarchy, centre: Array, log_strength: Array) -> Derivatives:
        def density(flat: Array, log_strength: Array) -> Array:
            return _log_hyperprior(own, flat.reshape(centre.shape), log_strength)

        return Derivatives.of(density, centre.ravel(), log_strength)

    prior = jax.vmap(jax.vmap(hyperprior, (None, 0, 0)))(hierarchy, centres, grid)
    sums = _sum_over_members(term, members, hierarchy, centres, grid)
    return computed_once(jax.tree.map(jnp.add, sums, prior))


def _log_hyperprior(hierarchy: Hierarchy, coefficients: Array, log_strength: Array) -> Array:
    """Return the hierarchy's log hyperprior plus that of the features' slopes, a Gaussian."""
    slopes = ((coefficients[1:] / hierarchy.slope_scale) ** 2).sum()
    return hierarchy.log_hyperprior(coefficients[0], log_strength) - slopes / 2


def _sum_over_members(term: Callable, members: Members, *tables: Any) -> Any:
    """Return the weighted sums of `members.map(term, *tables)` within each segment.

    Many members are taken a block at a time, and a block with no weight is not evaluated.
    """
    count, segments = len(members.weight), members.segments
    blocks = -(-count // _BLOCK)
    if blocks == 1:
        return jax.tree.map(members.sum, members.map(term, *tables))

    @jit  # so that `eval_shape` and the loop share one trace
    def terms(some: Members) -> Any:
        return some.map(term, *tables)

    @jax.checkpoint
    def add(sums: Any, index: Array) -> tuple[Any, None]:
        block = jax.tree.map(lambda x: x[index.clip(max=count - 1)], members)
        block = replace(block, weight=jnp.where(index < count, block.weight, 0))

        def leaf(old: Array, x: Array) -> Array:
            x = block.weighted(x)
            return old + x.sum(0) if segments == 1 else old.at[block.segment].add(x)

        found = unless_padding(must_run(any_true(block.weight != 0)), terms, block)
        return jax.tree.map(leaf, sums, found), None

    shapes = jax.eval_shape(lambda: terms(jax.tree.map(lambda x: x[:_BLOCK], members)))
    zeros = jax.tree.map(lambda x: jnp.zeros((segments, *x.shape[1:]), x.dtype), shapes)
    return lax.scan(add, zeros, jnp.arange(blocks * _BLOCK, dtype=jnp.int32).reshape(blocks, -1))[0]
