"""Find where the posterior of each segment's centre and strength lies.

The log strength has an even grid of T points, and Newton's method finds the best centre at each.
The grid is then narrowed to the strengths that have mass, and the search repeats until the grid
just covers the posterior.

The loop reads only derivatives. A general minimiser, and the search of `empirical_bayes`, compare
values too, which for a Beta take nearly as long to compile (1.7 s) as this whole search (2.1 s).
They also end at one point, where the quadrature needs a centre and a curvature at each strength.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.conjugate.hierarchies.base import Derivatives, Hierarchy, Members
from prmljax.data.pytree import replace
from prmljax.kernels import jit
from prmljax.numerics.elementary import any_true, trailing, tree_where
from prmljax.numerics.linalg import matrices
from prmljax.pooling.log_posterior import derivatives

_STRENGTHS = 24  # T
_DEPTH = 8.0  # nats below the peak, where the grid ends
_CLOSE = 0.01  # the square of the distance from the best centre, in standard deviations
_MOST_STEPS, _MOST_NEWTON_STEPS = 200, 25


class Search(NamedTuple):
    """The state of the search. C is (1 + P) × D, the number of the centre's coefficients."""

    grid: Array
    """(segments, T): the log strengths."""
    centres: Array
    """(segments, T, 1 + P, D): the best coefficients so far at each strength."""
    factor: Array
    """(segments, T, C, C): the Cholesky factor of minus the Hessian there."""
    log_density: Array
    """(segments, T): a rough log posterior of the log strength, up to a constant."""
    last_step: Array
    """(segments, T, C)"""
    longest_step: Array
    """(segments, T): a bound on the next step, which halves when a step turns back."""
    newton_steps: Array
    """(segments,): the steps taken since the grid last changed."""
    running: Array
    """(segments,)"""


@jit
def search(hierarchy: Hierarchy, members: Members) -> Search:
    """Return the final state of the search. Each segment stops alone, as if it had no others."""
    hierarchy, members = lax.stop_gradient((hierarchy, members))

    def advance(carry: tuple[Search, Array]) -> tuple[Search, Array]:
        state, steps = carry
        weight = jnp.where(members.per_member(state.running), members.weight, 0)
        found = derivatives(hierarchy, replace(members, weight=weight), state.centres, state.grid)
        return _advance(state, found, hierarchy.longest_step), steps + 1

    def goes_on(carry: tuple[Search, Array]) -> Array:
        return any_true(carry[0].running) & (carry[1] < _MOST_STEPS)

    start = _start(hierarchy, members.design.shape[1] - 1)
    return lax.while_loop(goes_on, advance, (start, jnp.int32(0)))[0]


def _even_grid(low: Array, high: Array) -> Array:
    """Return T points for each segment, as `jnp.linspace` does with more to compile."""
    spacing = (high - low) / (_STRENGTHS - 1)
    return low[:, None] + spacing[:, None] * jnp.arange(_STRENGTHS, dtype=low.dtype)


def _start(hierarchy: Hierarchy, features: int) -> Search:
    """Return a grid between the hierarchy's bounds, with its first centre and slopes of 0."""
    grid = _even_grid(hierarchy.bounds[:, 0], hierarchy.bounds[:, 1])
    centre = jnp.pad(hierarchy.start[:, None, None], [(0, 0), (0, 0), (0, features), (0, 0)])
    centres = jnp.broadcast_to(centre, grid.shape + centre.shape[2:])
    no_step = jnp.zeros_like(centres).reshape(*grid.shape, -1)
    return Search(
        grid,
        centres,
        factor=matrices.outer(no_step),
        log_density=jnp.zeros_like(grid),
        last_step=no_step,
        longest_step=jnp.full_like(grid, hierarchy.longest_step),
        newton_steps=jnp.zeros(len(grid), jnp.int32),
        running=jnp.ones(len(grid), bool),
    )


@jit(static_argnames="longest_step")
def _advance(state: Search, found: Derivatives, longest_step: float) -> Search:
    """Take a Newton step at every strength, and narrow the grid of a segment that has settled."""
    gradient, hessian, in_strength = found
    factor = _curvature_factor(gradient, hessian)
    step = jnp.nan_to_num(matrices.solve_gram(factor, gradient))
    turned = matrices.sum_last(step * state.last_step) < 0
    longest = jnp.where(turned, state.longest_step / 2, state.longest_step)
    step /= (abs(step).max(-1) / longest).clip(1)[..., None]
    moving = matrices.sum_last(gradient * step).max(1) > _CLOSE
    moving &= state.newton_steps < _MOST_NEWTON_STEPS

    log_density = jax.vmap(_log_density)(state.grid, in_strength, factor)
    first, last = jax.vmap(_covering)(log_density)
    narrows = ~moving & (last - first < 3 * _STRENGTHS // 4)
    first, last = jnp.where(narrows, first, 0), jnp.where(narrows, last, _STRENGTHS - 1)
    places = _even_grid(first.astype(step.dtype), last.astype(step.dtype))
    centres = state.centres + step.reshape(state.centres.shape)
    grid, centres = jax.vmap(_interpolate)(places, (state.grid, centres))
    new = Search(
        grid,
        centres,
        factor=factor,
        log_density=log_density,
        last_step=jnp.where(trailing(moving, 2), step, 0),
        longest_step=jnp.where(moving[:, None], longest, longest_step),
        newton_steps=jnp.where(moving, state.newton_steps + 1, 0),
        running=moving | narrows,
    )
    return tree_where(state.running, new, state)


def _curvature_factor(gradient: Array, hessian: Array) -> Array:
    """Return the Cholesky factor of −`hessian`, or a diagonal one where that is not definite.

    Under the diagonal one, a step follows the gradient.
    """
    factor = matrices.cholesky(-hessian)
    concave = jnp.isfinite(matrices.sum_last(matrices.diagonal(factor)))
    diagonal = jnp.sqrt(abs(matrices.diagonal(hessian)) + abs(gradient) + 1e-6)
    diagonal = diagonal[..., None] * matrices.identity_like(factor)
    return jnp.where(trailing(concave, 2), factor, diagonal)


def _log_density(grid: Array, slope: Array, factor: Array) -> Array:
    """Return Laplace's approximation to the log density of one segment's log strength.

    The profile log posterior is the integral of its `slope`, by the trapezoid rule. That starts at
    the strong end, as the large slopes at the weak end would round the rest away.
    """
    above = jnp.asarray(np.tri(len(grid)).T - np.eye(len(grid)) / 2, grid.dtype)
    rises = matrices.matvec(above, jnp.nan_to_num(slope) * (grid[1] - grid[0]))
    log_density = -rises - matrices.half_log_det(factor)
    return jnp.where(jnp.isfinite(slope + log_density), log_density, -jnp.inf)


def _covering(log_density: Array) -> tuple[Array, Array]:
    """Return the first and the last of one segment's strengths that the next grid must cover."""
    places = jnp.arange(_STRENGTHS, dtype=jnp.int32)
    has_mass = log_density >= log_density.max() - _DEPTH
    first = jnp.where(has_mass, places, _STRENGTHS).min()
    last = jnp.where(has_mass, places, 0).max()
    return (first - 1).clip(0), (last + 1).clip(max=_STRENGTHS - 1)


def _interpolate(places: Array, tree: Any) -> Any:
    """Interpolate each leaf linearly along axis 0, at these fractional indices."""
    below = jnp.floor(places).clip(0, len(places) - 2)

    def leaf(x: Array) -> Array:
        low, high = (x.at[below.astype(jnp.int32) + i].get(mode="clip") for i in (0, 1))
        return low + (high - low) * trailing(places - below, x.ndim - 1)

    return jax.tree.map(leaf, tree)
