"""Minimise a batch of small problems by BFGS with Powell's damping, one evaluation a round.

Each member keeps its own line search, so none waits for another. Where a change in the loss is
lost in rounding, the slopes at the two ends of the step give it instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import any_true, epsilon, share, trailing, tree_where
from prmljax.numerics.linalg.matrices import matvec, outer, sum_last

_PATIENCE = 12  # rounds with no progress
_NEAR = 0.01  # of the loss, which is a logarithm of a likelihood


class Local(NamedTuple):
    """What one evaluation finds. The parameters are on the last axes."""

    loss: Array
    noise: Array
    """A bound on the rounding of the loss."""
    gradient: Array
    guess: Array
    """Stands for the inverse of the Hessian until that has been learned."""


class Run(NamedTuple):
    x: Array
    loss: Array
    noise: Array
    gap: Array
    """About how far the loss could still fall. It is NaN if the start was not finite."""
    steps: Array
    history: Array
    """The loss after each step, on axis 0."""

    @property
    def is_stationary(self) -> Array:
        return self.gap < _NEAR + self.noise


class _State(NamedTuple):
    x: Array
    at: Local
    inverse: Array
    length: Array
    """The share of the full step to try."""
    steps: Array
    idle: Array
    record: tuple[Array, Array]
    """The loss and the predicted fall, when there last was progress."""
    restarted: Array
    """The loss when the inverse was last a guess."""
    active: Array


def _learned(inverse: Array, step: Array, change: Array, predicted: Array) -> Array:
    """The update for a step that changed the gradient so, where the model had `predicted` that."""
    seen, expected = sum_last(step * change), sum_last(step * predicted)
    # With too little curvature, or none, the next step this way is five times as long.
    trust = jnp.where(seen < 0.2 * expected, share(0.8 * expected, expected - seen), 1)[..., None]
    change = trust * change + (1 - trust) * predicted
    seen = sum_last(step * change)
    unit, image = step / seen[..., None], matvec(inverse, change)
    half = unit * (seen + sum_last(change * image))[..., None] / 2 - image
    return tree_where(seen > 0, inverse + outer(unit, half) + outer(half, unit), inverse)


def bfgs(
    local: Callable[[Array, Array], Local],
    start: Array,
    active: Array,
    reach: Array,
    pull: Array,
    tol: Array,
    steps: int,
    report: Callable[[Array, Array], None] | None = None,
) -> Run:
    """The result has no derivative.

    Args:
        local: Takes the points, and which of them it need evaluate.
        start: `(members, parameters)`.
        active: Which members to solve.
        reach: The longest step in each parameter.
        pull: The stiffness of a faint spring from each parameter to its start. It ends a run
            towards a limit before the gradient is all rounding.
        tol: The predicted fall at which to stop.
        steps: The most steps to take.
        report: Is given the steps so far, and whether every member has stopped.
    """
    members = jnp.arange(len(start), dtype=jnp.int32)

    def spring(x: Array) -> Array:
        return sum_last(pull * (x - start) ** 2) / 2

    def gap(x: Array, gradient: Array, inverse: Array) -> Array:
        """A parameter that is as near as its floats allow adds nothing."""
        held = abs(matvec(inverse, gradient)) <= epsilon(x) * abs(x)
        gradient = jnp.where(held, 0, gradient)
        return sum_last(gradient * matvec(inverse, gradient)) / 2

    def advance(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        s, history = carry
        old, first = s.at, s.steps < 0
        full = -matvec(s.inverse, old.gradient)
        length = s.length / jnp.maximum((abs(full) / reach).max(-1), 1)
        trial = s.x + length[..., None] * full
        new = local(trial, s.active)
        bare, step = new.loss, trial - s.x
        new = new._replace(
            loss=bare + spring(trial), gradient=new.gradient + pull * (trial - start)
        )

        before, after = sum_last(step * old.gradient), sum_last(step * new.gradient)
        rise = new.loss - old.loss
        rise = jnp.where(abs(rise) <= old.noise, (before + after) / 2, rise)
        finite = jnp.isfinite(new.loss + sum_last(new.gradient) + new.guess.sum((-2, -1)))
        taken = s.active & finite & (first | (rise <= 1e-4 * before))
        predicted = -length[..., None] * old.gradient
        inverse = _learned(s.inverse, step, new.gradient - old.gradient, predicted)
        x, at, inverse = tree_where(taken, (trial, new, inverse), (s.x, old, s.inverse))
        shorter = jnp.nan_to_num(before / (2 * (before - rise))).clip(0.05, 0.5)

        left, count = gap(x, at.gradient, inverse), s.steps + taken.astype(jnp.int32)
        progress = (at.loss < s.record[0] - at.noise) | (left < s.record[1] / 4)
        settled = ~(left > tol) | (~progress & (s.idle >= _PATIENCE))
        # What was learned far away may hide a slope, which a fresh guess would show.
        doubt = (gap(x, at.gradient, at.guess) > 100 * tol) & (at.loss < s.restarted - at.noise)
        restart = taken & first | settled & doubt & s.active
        inverse = tree_where(restart, at.guess, inverse)
        moved = _State(
            x,
            at,
            inverse,
            jnp.where(taken | restart, 1, s.length * shorter),
            count,
            jnp.where(progress | restart, 0, s.idle + 1),
            tree_where(progress | restart, (at.loss, jnp.where(restart, jnp.inf, left)), s.record),
            jnp.where(restart, at.loss, s.restarted),
            s.active & (restart | ~settled) & (count < steps),
        )
        if report:
            report(count.max().clip(0), ~any_true(moved.active))
        return moved, history.at[jnp.where(taken, count, steps + 1), members].set(bare, mode="drop")

    zero, none = jnp.zeros_like(start[:, 0]), jnp.zeros_like(members)
    blank, unknown = trailing(zero, 2) * outer(start * 0), zero + jnp.nan
    at = Local(unknown, zero, jnp.zeros_like(start), blank)
    state = _State(start, at, blank, zero + 1, none - 1, none, (zero, zero), unknown, active)
    history = jnp.full((steps + 1, len(start)), jnp.nan, start.dtype)
    s, history = lax.while_loop(lambda c: any_true(c[0].active), advance, (state, history))
    left = jnp.where(s.steps < 0, jnp.nan, gap(s.x, s.at.gradient, s.at.guess))
    return Run(s.x, s.at.loss - spring(s.x), s.at.noise, left, s.steps.clip(0), history[1:])
