"""Minimise a batch of small problems by Newton's method, with Marquardt's damping (1963).

One loop serves a mean of losses (`minimize_mean`) and a convex function (`invert_gradient`). The
exact Hessian shows that a point is a minimum, and gives its derivatives. In its place, on 60
float32 fits each of a Gumbel, a Gamma and a Gaussian, `bfgs` found the same answers in 1.6 to 4
times as many rounds. On 300 fits of a three-parameter logistic from the origin, Optax's L-BFGS
ended over 0.05 nats short in 75 and Optimistix's BFGS in 45, where this loop did in 30, all with no
proximal step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import any_true, epsilon, nan_unless, share, trailing, tree_where
from prmljax.numerics.linalg.matrices import (
    cholesky,
    diagonal,
    identity_like,
    matvec,
    outer,
    solve_gram,
)
from prmljax.numerics.solvers.implicit import by_cholesky, implicit

_MAX_TRIALS = 500


class MeanLoss(NamedTuple):
    """A mean of losses at one point, with its derivatives on the last axes."""

    loss: Array
    gradient: Array
    hessian: Array
    spread: Array
    """The mean absolute value of the terms' gradients."""
    rounding: Array
    """The error of the loss, if it is a difference of far larger numbers; otherwise 0."""
    gap: Any = None
    """About how far the loss can still fall, which `with_gap` fills in."""

    def step(self, damping: Array) -> Array:
        """Return Marquardt's step, which is NaN unless the damped Hessian is positive definite."""
        # The damping of each parameter scales with its own curvature, so units do not matter. The
        # spread stands in where there is no curvature, as on an exponential tail.
        metric = self.spread * (self.spread / jnp.maximum(abs(self.loss), 1)[..., None])
        metric = jnp.sqrt(abs(diagonal(self.hessian)) + metric)
        metric = jnp.where(metric == 0, 1, metric)
        scaled = self.hessian / metric[..., None] / metric[..., None, :]
        scaled += trailing(damping, 2) * identity_like(scaled)
        return -solve_gram(cholesky(scaled), self.gradient / metric) / metric

    def with_gap(self) -> "MeanLoss":
        """Estimate `gap` by Newton's decrement, or at a kink by the score."""
        full, damped = self.step(trailing(jnp.array([0, 0.25], self.loss.dtype), self.loss.ndim))
        decrement = -(full * self.gradient).sum(-1) / 2
        score = (share(self.gradient, self.spread) ** 2).sum(-1) / 2
        score = jnp.where(jnp.isfinite(damped).all(-1), score, jnp.inf)
        return self._replace(gap=jnp.where(jnp.isfinite(decrement), decrement, score))

    def with_penalty(self, penalty: Array, offset: Array) -> "MeanLoss":
        """Add ½ Σ penalty × offset², for the offset, (..., P), of this point from another."""
        pull = penalty * offset
        return self._replace(
            loss=self.loss + (pull * offset).sum(-1) / 2,
            gradient=self.gradient + pull,
            hessian=self.hessian + penalty * identity_like(self.hessian),
            spread=self.spread + abs(pull),
        )

    def is_minimum(self) -> Array:
        return self.gap < epsilon(self.loss) ** 1.5

    def improves_on(self, old: "MeanLoss") -> Array:
        # Near the minimum a change in the loss is all rounding, and the gap is the better guide.
        noise = 4 * jnp.minimum(old.rounding, 0.1)
        near = (old.gap < 1e-4 + noise) & (self.loss < old.loss + 1e-3 + noise)
        # On a ridge, though, the gap may grow while the loss plainly falls.
        falls = self.loss < old.loss - 16 * epsilon(old.loss) * (1 + abs(old.loss)) - noise
        better = jnp.where(near, (self.gap < old.gap) | falls, self.loss < old.loss)
        return better & jnp.isfinite(self.loss + (self.spread + diagonal(self.hessian)).sum(-1))


class _ConvexLoss(NamedTuple):
    """A convex function at one point. Damping only shortens the step, as its direction is good."""

    loss: Array
    newton_step: Array
    decrement: Array
    settled: Array

    def step(self, damping: Array) -> Array:
        return self.newton_step / (1 + damping[..., None])

    def is_minimum(self) -> Array:
        return self.settled

    def improves_on(self, old: "_ConvexLoss") -> Array:
        near = old.decrement < 0.01 + 64 * epsilon(old.loss) * abs(old.loss)
        closer = near & (self.decrement < old.decrement)
        return ((self.loss < old.loss) | closer) & jnp.isfinite(self.loss + self.decrement)


class _Damping(NamedTuple):
    first: float
    decay: float
    """The factor after a step that is taken."""
    least: float
    """The least damping after a step that is rejected."""
    most: float
    """The damping at which a member gives up."""


_GRADUAL, _BACKTRACKING = _Damping(1 / 8, 1 / 8, 1e-3, 1e5), _Damping(0, 0, 1, 1e30)
L = TypeVar("L", MeanLoss, _ConvexLoss)


def _damped_newton(
    evaluate: Callable[[Array], L], start: Array, like: L, rule: _Damping
) -> tuple[Array, L]:
    """Return each member's last point, (..., P), and its evaluation. `like` gives only shapes.

    The first round evaluates the start, so that `evaluate` is compiled once.
    """

    def attempt(state: tuple) -> tuple:
        x, old, damping, active, count = state
        trial = jnp.where(count == 0, x, x + old.step(damping))
        new = evaluate(trial)
        better = new.improves_on(old) | (count == 0)
        x, at = tree_where(active & better, (trial, new), (x, old))
        eased = jnp.where(count == 0, rule.first, damping * rule.decay)
        damping = jnp.where(better, eased, jnp.maximum(4 * damping, rule.least))
        active &= ~at.is_minimum() & (damping < rule.most) & jnp.isfinite(at.loss)
        return x, at, damping, active, count + 1

    ones = jnp.ones_like(start[..., 0])
    state = start, like, ones, ones > 0, 0
    x, at, *_ = lax.while_loop(lambda s: any_true(s[3]) & (s[4] < _MAX_TRIALS), attempt, state)
    return x, at


def minimize_mean(
    evaluate: Callable[..., MeanLoss], start: Array, params: tuple, penalty: Any = None
) -> tuple[Array, MeanLoss]:
    """Return the minimum of `evaluate(x, *params)`, with derivatives, and the evaluation there.

    With a `penalty`, (P,), on the square distance from the start, it first takes that proximal
    step (Rockafellar 1976), and then goes on without it.
    """
    start, fixed = lax.stop_gradient((start, params))
    like = MeanLoss(start[..., 0], start, outer(start), start, start[..., 0], start[..., 0])

    def search(last: tuple[Array, MeanLoss], penalty: Array) -> tuple[tuple, None]:
        def penalised(x: Array) -> MeanLoss:
            return evaluate(x, *fixed).with_penalty(penalty, x - start).with_gap()

        return _damped_newton(penalised, *last, _GRADUAL), None

    penalties = [0] if penalty is None else [penalty, 0 * penalty]
    x, at = lax.scan(search, (start, like), jnp.asarray(penalties, start.dtype))[0]
    return implicit(lambda x, *params: evaluate(x, *params)[1:3], x, params, by_cholesky), at


def invert_gradient(
    derivatives: Callable[[Array, Any], tuple[Array, Array, Array]],
    fixed: Any,
    target: Array,
    start: Array,
) -> Array:
    """Return the x, (..., P), at which a convex f has the gradient `target`, or NaN if none has.

    `derivatives(x, fixed)` returns f, its gradient and its Hessian, and may be NaN outside the
    domain of f. The method is to minimise f(x) − xᵀ target.
    """
    start, target = jnp.broadcast_arrays(start, target)
    params, eps = (fixed, target), epsilon(target)
    fixed, target, start = lax.stop_gradient((fixed, target, start))

    def residual(x: Array, fixed: Any, target: Array) -> tuple[Array, Array]:
        _, gradient, hessian = derivatives(x, fixed)
        return gradient - target, hessian

    def evaluate(x: Array) -> _ConvexLoss:
        value, gradient, hessian = derivatives(x, fixed)
        miss = target - gradient
        step = solve_gram(cholesky(hessian), miss)
        noise = abs(target) + jnp.sqrt(diagonal(hessian)) + matvec(abs(hessian), abs(x))
        # Towards a target on the boundary the miss dies out, but the step does not.
        settled = (abs(miss) <= 64 * eps * noise).all(-1)
        settled &= abs(step).max(-1) <= 0.01 * (abs(x).max(-1) + 1e-3)
        return _ConvexLoss(value - (x * target).sum(-1), step, (step * miss).sum(-1), settled)

    like = _ConvexLoss(start[..., 0], start, start[..., 0], start[..., 0] > 0)
    x, at = _damped_newton(evaluate, start, like, _BACKTRACKING)
    root = nan_unless(at.settled[..., None], x + at.newton_step)
    return implicit(residual, root, params, by_cholesky)
