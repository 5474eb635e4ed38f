"""Iterate a contraction member by member, and differentiate its fixed point implicitly."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels import broadcasting
from prmljax.numerics.elementary import any_true, epsilon, tree_where
from prmljax.numerics.solvers.implicit import implicit, matrix_free

T = TypeVar("T")
_PLAIN_STEPS, _MAX_STEPS = 16, 1000


def goes_onward(step: T, velocity: T) -> Array:
    """Return whether a step keeps the direction of the velocity, so that momentum may grow.

    It is the gradient test of O'Donoghue and Candès (2015). Each entry has one vote, so that units
    do not matter.
    """
    pairs = zip(jax.tree.leaves(step), jax.tree.leaves(velocity), strict=True)
    return jnp.asarray(sum(jnp.nansum(jnp.sign(s) * jnp.sign(v)) for s, v in pairs)) > 0


def momentum(run: Array) -> Array:
    """Return the share of the velocity that is added in the `run`th step of Nesterov's method."""
    return run / (run + 2)


def _solve_near_identity(linear: Callable[[T], T], b: T) -> T:
    """Solve linear(x) = b by Richardson's iteration, which converges as the contraction does.

    If that is slow it gains momentum, so that it finishes wherever accelerated EM has.
    """

    def advance(state: tuple) -> tuple:
        x, last, run, _, count = state
        step = jax.tree.map(jnp.subtract, b, linear(x))
        new = jax.tree.map(jnp.add, x, step)
        velocity = jax.tree.map(jnp.subtract, new, last)
        run = jnp.where(goes_onward(step, velocity) & (count >= _PLAIN_STEPS), run + 1, 0)
        x = jax.tree.map(lambda a, v: a + momentum(run.astype(v.dtype)) * v, new, velocity)
        pairs = zip(jax.tree.leaves(step), jax.tree.leaves(new), strict=True)
        moving = [jnp.nanmax(abs(s)) > epsilon(s) ** 0.75 * jnp.nanmax(abs(v)) for s, v in pairs]
        return x, new, run, jnp.stack(moving).any(), count + 1

    start = b, b, jnp.int32(0), True, 0
    return lax.while_loop(lambda s: s[3] & (s[4] < _MAX_STEPS), advance, start)[1]


def fixed_point(update: Callable[[T, Any], T], point: T, params: Any) -> T:
    """Return `point` unchanged, with the derivatives of a solution of x = update(x, params)."""

    def residual(x: T, params: Any) -> tuple[T, None]:
        return jax.tree.map(jnp.subtract, x, update(x, params)), None

    return implicit(residual, point, (params,), matrix_free(_solve_near_identity))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def known_value(f: Callable[[Any], T], value: T, at: Any) -> T:
    """Return `value`, which is known to equal `f(at)`, with the derivatives of `f`.

    A solver has its final loss already, so this saves compiling `f` again unless it is needed.
    """
    return value


@known_value.defjvp
@broadcasting
def _known_value_jvp(f: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return known_value(f, *primals), jax.jvp(f, primals[1:], tangents[1:])[1]


def iterate_members(
    update: Callable[[T], T], moving: Callable[[T, T], Array], start: T, active: Array, steps: Any
) -> tuple[T, Array]:
    """Repeat `update` on the `active` members; return the point, and which members have stopped.

    A member stops once `moving(new, old)` is false, so it does not depend on the others.
    """

    def advance(state: tuple) -> tuple:
        old, active, count = state
        new = update(old)
        return tree_where(active, new, old), active & moving(new, old), count + 1

    state = start, active, 0
    point, active, _ = lax.while_loop(lambda s: any_true(s[1]) & (s[2] < steps), advance, state)
    return point, ~active


def solve_fixed_point(
    update: Callable[[T, Any], T], moving: Callable[[T, T], Array], start: T, params: Any
) -> tuple[T, Array]:
    """Return the fixed point of `update(x, params)`, and which members have reached it."""
    start, fixed = lax.stop_gradient((start, params))
    everyone = jnp.ones_like(moving(start, start))
    point, done = iterate_members(lambda x: update(x, fixed), moving, start, everyone, _MAX_STEPS)
    return fixed_point(update, point, params), done
