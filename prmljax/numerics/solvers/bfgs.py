"""Minimise a batch of small problems by BFGS with Powell's damping (Nocedal and Wright, 18.3).

Each round evaluates the loss once, and each member keeps its own backtracking line search, so none
waits for another. Where a change in the loss is lost in rounding, the trapezoid rule on the slopes
at the two ends of the step gives it instead.

On 1,000 Gamma priors of 64 members each, in float32, this took 57 ms. To the same answers, `vmap`
of Optimistix's BFGS took 173 ms and of Optax's L-BFGS 1,295 ms, and both compiled more slowly.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import (
    any_true,
    computed_once,
    epsilon,
    share,
    trailing,
    tree_where,
)
from prmljax.numerics.linalg.matrices import matvec, outer, sum_last

_PATIENCE = 12  # rounds with no progress, after which a member stops
_NEAR = 0.01  # nats that the loss may still be able to fall at a stationary point


class Evaluation(NamedTuple):
    """The loss of each member at one point. The parameters are on the last axes."""

    loss: Array
    noise: Array
    """A bound on the rounding error of the loss."""
    gradient: Array
    inverse_guess: Array
    """A rough inverse of the Hessian, from which BFGS starts and restarts."""


class Run(NamedTuple):
    """Where the search ended, for each member."""

    x: Array
    loss: Array
    noise: Array
    gradient: Array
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
    at: Evaluation
    inverse: Array
    """The estimate of the inverse Hessian."""
    length: Array
    """The fraction of the full step to try next."""
    steps: Array
    """The number of steps taken, which is −1 until the start has been evaluated."""
    idle: Array
    """The rounds since the last progress."""
    record: tuple[Array, Array]
    """The loss and the gap at the last progress."""
    restart_loss: Array
    """The loss when `inverse` was last reset to the guess."""
    active: Array


def _updated_inverse(inverse: Array, step: Array, change: Array, predicted: Array) -> Array:
    """Return the BFGS update for a `step` that made this `change` in the gradient.

    `predicted` is the change that the old estimate implies. Powell's damping mixes it in where the
    curvature seen is under a fifth of that, so the estimate stays positive definite. BFGS is slow
    to unlearn too great a curvature, so the estimate is first scaled up if a lesser one is seen
    (self-scaling). In the search for a plain prior, that spares a fifth of the evaluations.
    """
    seen, expected = sum_last(step * change), sum_last(step * predicted)
    trust = jnp.where(seen < 0.2 * expected, share(0.8 * expected, expected - seen), 1)[..., None]
    change = trust * change + (1 - trust) * predicted
    seen, image = sum_last(step * change), matvec(inverse, change)
    scale = jnp.sqrt((expected / sum_last(change * image)).clip(1, 25))[..., None]
    unit, image, scaled = step / seen[..., None], scale * image, scale[..., None] * inverse
    half = unit * (seen + sum_last(change * image))[..., None] / 2 - image
    return tree_where(seen > 0, scaled + outer(unit, half) + outer(half, unit), inverse)


def _gap(x: Array, gradient: Array, inverse: Array) -> Array:
    """Return the fall that a full step predicts, without parameters whose step rounds away."""
    unmoved = abs(matvec(inverse, gradient)) <= epsilon(x) * abs(x)
    gradient = jnp.where(unmoved, 0, gradient)
    return computed_once(sum_last(gradient * matvec(inverse, gradient)) / 2)


def _try_step(
    s: _State, evaluate: Callable[[Array, Array], Evaluation], max_step: Array
) -> tuple[_State, Array]:
    """Evaluate the next point of each line search. Return the new state, and which accept it."""
    old, full = s.at, -matvec(s.inverse, s.at.gradient)
    length = s.length / jnp.maximum((abs(full) / max_step).max(-1), 1)
    trial = s.x + length[..., None] * full
    new, step = evaluate(trial, s.active), trial - s.x

    before, after = sum_last(step * old.gradient), sum_last(step * new.gradient)
    rise = new.loss - old.loss
    rise = jnp.where(abs(rise) <= old.noise, (before + after) / 2, rise)
    finite = jnp.isfinite(new.loss + sum_last(new.gradient) + new.inverse_guess.sum((-2, -1)))
    accepted = s.active & finite & ((s.steps < 0) | (rise <= 1e-4 * before))  # Armijo's condition

    predicted = -length[..., None] * old.gradient
    inverse = _updated_inverse(s.inverse, step, new.gradient - old.gradient, predicted)
    x, at, inverse = tree_where(accepted, (trial, new, inverse), (s.x, old, s.inverse))
    # A rejected step shrinks to the minimum of the parabola through what is known.
    shorter = jnp.nan_to_num(before / (2 * (before - rise))).clip(0.05, 0.5)
    length, steps = jnp.where(accepted, 1, s.length * shorter), s.steps + accepted.astype(jnp.int32)
    return s._replace(x=x, at=at, inverse=inverse, length=length, steps=steps), accepted


def _stop_or_restart(s: _State, is_start: Array, tol: Array, max_steps: Array) -> _State:
    """Stop the members that have settled, and reset the inverse of those that may have too soon."""
    at, gap = s.at, _gap(s.x, s.at.gradient, s.inverse)
    progress = (at.loss < s.record[0] - at.noise) | (gap < s.record[1] / 4)
    settled = ~(gap > tol) | (~progress & (s.idle >= _PATIENCE))
    # Curvature that was learned far away may hide a slope, which a fresh guess would show.
    hidden = _gap(s.x, at.gradient, at.inverse_guess) > 100 * tol
    restart = is_start | (settled & hidden & (at.loss < s.restart_loss - at.noise) & s.active)
    record = at.loss, jnp.where(restart, jnp.inf, gap)
    return s._replace(
        inverse=tree_where(restart, at.inverse_guess, s.inverse),
        length=jnp.where(restart, 1, s.length),
        idle=jnp.where(progress | restart, 0, s.idle + 1),
        record=tree_where(progress | restart, record, s.record),
        restart_loss=jnp.where(restart, at.loss, s.restart_loss),
        active=s.active & (restart | ~settled) & (s.steps < max_steps),
    )


def bfgs(
    evaluate: Callable[[Array, Array], Evaluation],
    start: Array,
    active: Array,
    max_step: Array,
    ridge: Array,
    tol: Array,
    steps: int,
    searching: Array,
    report: Callable[[Array, Array], None] | None = None,
) -> Run:
    """Return the local minimum that each member reaches from `start`. It has no derivative.

    Args:
        evaluate: Takes the points, and which of them it need evaluate.
        start: `(members, parameters)`.
        active: Which members to solve.
        max_step: The longest step in each parameter.
        ridge: The weights of a faint penalty, ½ Σ ridge (x − start)². It ends a run towards a limit
            before the gradient is all rounding, and is left out of the losses that are returned.
        tol: The predicted fall at which to stop.
        steps: The most steps to take.
        searching: Whether to take any. If not, only the start is evaluated.
        report: Is called each round with the steps so far, and whether every member has stopped.
    """
    members = jnp.arange(len(start), dtype=jnp.int32)

    def penalty(x: Array) -> Array:
        return sum_last(ridge * (x - start) ** 2) / 2

    def penalised(x: Array, active: Array) -> Evaluation:
        at = evaluate(x, active)
        return at._replace(loss=at.loss + penalty(x), gradient=at.gradient + ridge * (x - start))

    def advance(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        old, history = carry
        s, accepted = _try_step(old, penalised, max_step)
        s = _stop_or_restart(s, accepted & (old.steps < 0), tol, jnp.where(searching, steps, 0))
        if report:
            lax.cond(searching, report, lambda *_: None, s.steps.max().clip(0), ~any_true(s.active))
        slots = jnp.where(accepted, s.steps, steps + 1)
        return s, history.at[slots, members].set(s.at.loss - penalty(s.x), mode="drop")

    zero, none = jnp.zeros_like(start[:, 0]), jnp.zeros_like(members)
    blank, unknown = trailing(zero, 2) * outer(start * 0), zero + jnp.nan
    at = Evaluation(unknown, zero, jnp.zeros_like(start), blank)
    state = _State(start, at, blank, zero + 1, none - 1, none, (zero, zero), unknown, active)
    history = jnp.full((steps + 1, len(start)), jnp.nan, start.dtype)
    s, history = lax.while_loop(lambda c: any_true(c[0].active), advance, (state, history))
    gap = jnp.where(s.steps < 0, jnp.nan, _gap(s.x, s.at.gradient, s.at.inverse_guess))
    loss = computed_once(s.at.loss - penalty(s.x))
    return Run(s.x, loss, s.at.noise, s.at.gradient, gap, s.steps.clip(0), history[1:])
