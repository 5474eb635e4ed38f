"""Wrap Optax's optimisers as steps for `descend`. Import this on use, as Optax loads slowly.

L-BFGS has a line search of our own, which evaluates the loss in one place. Optax's does so in
three, and each is compiled. On 240 badly scaled problems in float32 the two took as many steps to
the same minima, and the first call with ours took 17% to 38% less time.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from prmljax.fitting.descent import Step, largest_entry, slope_of
from prmljax.numerics.elementary import tree_where

Loss = Callable[[Any], Array]
_MOST_TRIALS = 20  # in one line search


def _step_to(trial: Any, params: Any, units: Any, loss: Array, gradient: Any, memory: Any) -> Step:
    slope = slope_of(gradient, units)
    moves = jax.tree.map(lambda new, x, unit: (new - x) / (unit + abs(x)), trial, params, units)
    return Step(params, loss, slope, slope, trial, largest_entry(moves), memory)


def apply_optimizer(
    optimizer: optax.GradientTransformation,
    f: Loss,
    params: Any,
    units: Any,
    memory: Any,
    found: tuple[Array, Any] | None = None,
) -> Step:
    """Take one step of `optimizer` on `f`.

    `units` is the distance over which each parameter matters. `found` is f and its gradient at
    `params`, if they are known already.
    """
    value, gradient = found or jax.value_and_grad(f)(params)
    rule = optax.with_extra_args_support(optimizer)
    updates, memory = rule.update(gradient, memory, params, value=value, grad=gradient, value_fn=f)
    return _step_to(optax.apply_updates(params, updates), params, units, value, gradient, memory)


class _Point(NamedTuple):
    params: Any
    loss: Array
    gradient: Any


class _Bracket(NamedTuple):
    """The state of a line search. A length is a multiple of its direction."""

    best: _Point
    length: Array
    """The length to try next."""
    short: Array
    """The greatest length that was too short, with the loss and the slope there."""
    long: Array
    """The least length that was too long, with the same."""
    left: Array
    """The trials that may still be made."""


def _line_search(f: Loss, start: _Point, direction: Any) -> _Point:
    """Return a point that meets Wolfe's strong conditions, or else the lowest that was found.

    See Nocedal and Wright, 3.5. Where rounding hides the fall of the loss, the slope shows it
    (Hager and Zhang 2005). A `start` whose loss is inf accepts the first trial.
    """

    def slope_at(point: _Point) -> Array:
        return optax.tree.vdot(point.gradient, direction).astype(start.loss.dtype)

    def attempt(s: _Bracket) -> _Bracket:
        x = jax.tree.map(lambda x, d: x + s.length.astype(x.dtype) * d, start.params, direction)
        new = _Point(x, *jax.value_and_grad(f)(x))
        rise, slope = new.loss - start.loss, slope_at(new)
        falls = (rise <= 1e-4 * s.length * first) | (
            (rise <= 1e-6 * abs(start.loss)) & (slope <= -first)
        )
        falls &= jnp.isfinite(new.loss + slope)
        done = (falls & (abs(slope) <= -0.9 * first)) | (start.loss == jnp.inf)
        best = tree_where(done | (falls & (new.loss <= s.best.loss)), new, s.best)

        seen = jnp.stack([s.length, new.loss, slope])
        short, long = tree_where(falls & (slope < 0), (seen, s.long), (s.short, seen))
        # The next trial is at the minimum of a parabola, or further on until one is too long.
        width, tangent = long[0] - short[0], short[2] * (long[0] - short[0])
        share = jnp.nan_to_num(tangent / (2 * (tangent + short[1] - long[1]))).clip(0.1, 0.9)
        length = jnp.where(width == jnp.inf, 2 * s.length, short[0] + share * width)
        return _Bracket(best, length, short, long, jnp.where(done, 0, s.left - 1))

    first, one = slope_at(start), jnp.ones_like(start.loss)
    short = jnp.stack([0 * one, start.loss, first])
    bracket = _Bracket(start, one, short, jnp.full_like(short, jnp.inf), jnp.int32(_MOST_TRIALS))
    return lax.while_loop(lambda s: s.left > 0, attempt, bracket).best


def start_lbfgs(params: Any, dtype: Any) -> tuple:
    """Return the first memory of `apply_lbfgs`, for a loss of this dtype."""
    zeros = optax.tree.zeros_like(params)
    start = _Point(params, jnp.array(jnp.inf, dtype), zeros)
    return start, zeros, optax.scale_by_lbfgs().init(params), optax.tree.ones_like(params)


def apply_lbfgs(f: Loss, units_at: Callable[[Any], Any], memory: tuple) -> Step:
    """Search along the last direction of L-BFGS on `params / units`, and find the next one.

    It restarts when the units change tenfold. Otherwise a location stays behind while a scale grows
    to reach distant data, and in float32 the loss then stops changing far from its minimum.
    """
    old, direction, state, scales = memory
    new, rule = _line_search(f, old, direction), optax.scale_by_lbfgs()
    units = units_at(new.params)
    drift = largest_entry(jax.tree.map(jnp.log10, optax.tree.div(units, scales)))
    restart = (drift > 1) | ~(optax.tree.vdot(old.gradient, direction) < 0)
    state, scales = tree_where(restart, (rule.init(units), units), (state, scales))
    scaled = optax.tree.mul(new.gradient, scales)
    ascent, state = rule.update(scaled, state, optax.tree.div(new.params, scales))
    direction = jax.tree.map(lambda x, scale: -x * scale, ascent, scales)
    trial, memory = optax.tree.add(new.params, direction), (new, direction, state, scales)
    return _step_to(trial, new.params, units, new.loss, new.gradient, memory)


@cache
def annealed_adam(steps: int) -> optax.GradientTransformation:
    """Return the default optimiser for minibatches."""
    return optax.adam(optax.cosine_decay_schedule(0.1, max(steps, 1)))
