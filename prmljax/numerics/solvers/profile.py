"""The best of a likelihood's maxima along one coordinate, such as the logarithm of a strength.

A grid is walked upwards, and Newton's method polishes each place where the slope turns down, and
the limit if the slope there is still up. One loop does both, so the step is compiled once.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import any_true, tree_where

_SPACING, _AFTER_PEAK = 1.0, 1.5
_TRIES = 12  # steps for the other coordinates to catch up at one point of the grid


class Step(NamedTuple):
    """What one pass finds at a point."""

    position: Array
    """Where Newton's method would put the coordinate."""
    others: Any
    """The same for the other coordinates."""
    loss: Array
    moving: Array
    ready: Array | bool = True
    """Whether the others are so near their best that the direction of the step is the profile's."""
    floor: Array | float = -math.inf
    """A bound under the loss at every later point, which may end the walk."""


class Found(NamedTuple):
    position: Array
    others: Any
    loss: Array
    converged: Array
    steps: Array
    history: Array
    """Of the polish that led here, on the last axis."""


class _State(NamedTuple):
    at: Found
    best: Found
    grid: Array
    was_rising: Array
    polishing: Array
    reach: Array
    """The last step of the polish, whose size bounds the next."""
    active: Array


def search_profile(
    step: Callable[[Array, Any], Step],
    others: Any,
    grid: tuple[Array, Array, Array],
    steps: int = 200,
    history: bool = False,
    report: Callable[[Array, Array], None] | None = None,
) -> Found:
    """Minimise, member by member. The result has no derivative.

    Args:
        step: Takes the coordinate, which is NaN for a member that has finished, and the others.
        others: Their start.
        grid: Its first and last point, and the limit beyond them.
        steps: The most that each polish takes.
        history: Whether to keep the loss after each of those.
        report: Is given the steps of the polish, and whether the search has ended.
    """
    first, last, limit = jnp.broadcast_arrays(*grid)
    slots = jnp.arange(1, steps * history + 1, dtype=jnp.int32)

    def advance(s: _State) -> _State:
        u, count = s.at.position, s.at.steps
        seen = step(jnp.where(s.active, u, jnp.nan), s.at.others)
        rising, at_limit = seen.position >= u, s.grid >= limit
        lost = jnp.isnan(seen.position + seen.loss)
        ended = s.polishing & (~seen.moving | (count >= steps) | lost)
        # Others that are off their best make the slope seem to fall, so a rise can be trusted.
        looked = ~s.polishing & (seen.ready | rising | (count >= _TRIES) | lost)
        near = seen.ready & (seen.position < u + _SPACING / 2)
        turned = looked & jnp.where(rising, at_limit | near, s.was_rising)

        converged = ~seen.moving & ~lost
        past = jnp.where(slots == count[..., None], seen.loss[..., None], s.at.history)
        # The last proposal is so near that its loss is the same, as far as floats can tell.
        point = tree_where(converged, seen[:2], s.at[:2])
        here = Found(*point, seen.loss, converged, count, past)
        best = tree_where(
            ended & ((seen.loss < s.best.loss) | jnp.isnan(s.best.loss)), here, s.best
        )

        onward = ended | (looked & ~turned)
        # Where Newton's method sees no peak nearby, nor just after one, the stride is longer.
        stride = jnp.where(ended, _AFTER_PEAK, abs(seen.position - u).clip(_SPACING, 2 * _SPACING))
        further = jnp.maximum(s.grid, jnp.where(ended, u, s.grid)) + stride
        further = jnp.where(further > last + _SPACING, limit, jnp.minimum(further, limit))
        # A step that turns back is shorter than the one before, so the polish cannot cycle.
        change = seen.position - u
        reach = jnp.where(change * s.reach < 0, jnp.maximum(abs(s.reach) / 2, 0.05), 2)
        change = change.clip(-reach, reach)
        bracket = jnp.where(at_limit & ~rising, last, u + change.clip(-_SPACING))
        position = jnp.where(turned, bracket, jnp.where(s.polishing, u + change, u))
        fresh = onward | turned
        at = here._replace(
            position=jnp.where(onward, further, position),
            others=tree_where(lost, s.at.others, seen.others),
            steps=jnp.where(fresh, 0, count + 1),
            history=jnp.where(fresh[..., None] | ~s.polishing[..., None], jnp.nan, past),
        )
        new = _State(
            at,
            best,
            jnp.where(onward, further, s.grid),
            jnp.where(onward, rising & ~ended, s.was_rising),
            turned | (s.polishing & ~ended),
            jnp.where(fresh, 0, change),
            ~(onward & ~(s.grid < limit)) & ~(ended & (u >= limit)) & ~(seen.floor > best.loss),
        )
        new = tree_where(s.active, new, s)
        if report:
            report(new.best.steps.max(), ~any_true(new.active))
        return new

    no, unknown = jnp.zeros_like(first, bool), jnp.full_like(first, jnp.nan)
    past = unknown[..., None] * slots.astype(first.dtype)
    at = Found(first, others, unknown, no, jnp.zeros_like(first, jnp.int32), past)
    start = _State(at, at, first, ~no, no, jnp.zeros_like(first), ~no)
    return lax.while_loop(lambda s: any_true(s.active), advance, start).best
