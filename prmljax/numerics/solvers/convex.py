"""Inverting the gradient of a convex function, member by member."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import epsilon, nan_unless, tree_where
from prmljax.numerics.linalg.matrices import cholesky, diagonal, matvec, solve_gram
from prmljax.numerics.solvers.implicit import by_cholesky, implicit

_Local = Callable[[Array, Any], tuple[Array, Array, Array]]
_MAX_TRIALS = 400


def invert_gradient(local: _Local, fixed: Any, target: Array, start: Array) -> Array:
    """The x at which the gradient is `target`, or NaN if there is none.

    `local(x, fixed)` is the function, its gradient and its Hessian. Newton's step is halved until
    it stays where the function is finite and convex, and lowers f(x) − xᵀ target.
    """
    start, target = jnp.broadcast_arrays(start, target)
    params, eps = (fixed, target), epsilon(target)
    fixed, target, start = lax.stop_gradient((fixed, target, start))

    def residual(x: Array, fixed: Any, target: Array) -> tuple[Array, Array]:
        _, gradient, hessian = local(x, fixed)
        return gradient - target, hessian

    def look(x: Array) -> tuple[Array, Array, Array, Array]:
        value, gradient, hessian = local(x, fixed)
        step = solve_gram(cholesky(hessian), target - gradient)
        noise = abs(target) + jnp.sqrt(diagonal(hessian)) + matvec(abs(hessian), abs(x))
        decrement = (step * (target - gradient)).sum(-1)
        # Along a ray to a mean on the boundary the miss dies out, but the step does not.
        settled = (abs(target - gradient) <= 64 * eps * noise).all(-1)
        settled &= abs(step).max(-1) <= 0.01 * (abs(x).max(-1) + 1e-3)
        return value - (x * target).sum(-1), step, decrement, settled

    def attempt(state: tuple) -> tuple:
        x, (value, step, decrement, settled), size, count = state
        trial = x + size[..., None] * step
        seen = look(trial)
        # Near the solution the function is all rounding, and the decrement is the better guide.
        better = (seen[0] < value) | ((decrement < 0.01) & (seen[2] < decrement))
        take = better & jnp.isfinite(seen[0] + seen[2]) & ~settled
        return *tree_where(take, (trial, seen), state[:2]), jnp.where(take, 1, size / 2), count + 1

    def unfinished(state: tuple) -> Array:
        return (~state[1][3] & (state[2] > 1e-30)).any() & (state[3] < _MAX_TRIALS)

    state = start, look(start), jnp.ones_like(start[..., 0]), 0
    x, (_, step, _, settled), _, _ = lax.while_loop(unfinished, attempt, state)
    return implicit(residual, nan_unless(settled[..., None], x + step), params, by_cholesky)
