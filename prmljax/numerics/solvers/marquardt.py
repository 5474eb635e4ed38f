"""Minimise a mean of losses, member by member, by Newton's method with Marquardt's damping."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import any_true, epsilon, share, trailing, tree_where
from prmljax.numerics.linalg.matrices import cholesky, diagonal, identity_like, solve_gram
from prmljax.numerics.solvers.implicit import by_cholesky, implicit

_MAX_TRIALS = 500
_MOST_DAMPING = 1e5


class Local(NamedTuple):
    """The mean loss at a point, with its derivatives on the last axes."""

    loss: Array
    gradient: Array
    hessian: Array
    spread: Array
    """The mean size of one term's gradient."""

    def step(self, damping: Array | float) -> Array:
        """NaN unless the damped Hessian is definite. No parameter's unit has a say in it."""
        # The second part stands in where there is no curvature, as on a straight tail.
        metric = self.spread * (self.spread / jnp.maximum(abs(self.loss), 1)[..., None])
        metric = jnp.sqrt(abs(diagonal(self.hessian)) + metric)
        metric = jnp.where(metric == 0, 1, metric)
        scaled = self.hessian / metric[..., None] / metric[..., None, :]
        scaled += trailing(jnp.asarray(damping, scaled.dtype), 2) * identity_like(scaled)
        return -solve_gram(cholesky(scaled), self.gradient / metric) / metric

    def gap(self) -> Array:
        """About how far the loss can fall. At a kink, the terms' spread stands for curvature."""
        decrement = -(self.step(0.0) * self.gradient).sum(-1) / 2
        score = (share(self.gradient, self.spread) ** 2).sum(-1) / 2
        score = jnp.where(jnp.isfinite(self.step(0.25)).all(-1), score, jnp.inf)
        return jnp.where(jnp.isfinite(decrement), decrement, score)

    def is_minimum(self) -> Array:
        return self.gap() < epsilon(self.loss) ** 1.5


def marquardt(local: Callable[..., Local], start: Array, params: tuple) -> tuple[Array, Local]:
    """The minimum of `local(x, *params)`, with implicit derivatives; and what was seen there."""
    start, fixed = lax.stop_gradient((start, params))

    def attempt(state: tuple) -> tuple:
        x, old, damping, active, count = state
        trial = jnp.where(count == 0, x, x + old.step(damping))
        new = local(trial, *fixed)
        # Near the minimum the loss is all rounding, and the gap is the better guide.
        near = (old.gap() < 1e-4) & (new.loss < old.loss + 1e-3)
        better = jnp.where(near, new.gap() < old.gap(), new.loss < old.loss)
        better &= jnp.isfinite(new.loss + (new.spread + diagonal(new.hessian)).sum(-1))
        x, at = tree_where(active & (better | (count == 0)), (trial, new), (x, old))
        damping = jnp.where(better | (count == 0), damping / 8, jnp.maximum(4 * damping, 1e-3))
        active &= ~at.is_minimum() & (damping < _MOST_DAMPING) & jnp.isfinite(at.loss)
        return x, at, damping, active, count + 1

    def residual(x: Array, *params: Any) -> tuple[Array, Array]:
        return local(x, *params)[1:3]

    ones = jnp.ones_like(start[..., 0])
    unseen = Local(ones, start, start[..., None] * start[..., None, :], start)
    state = start, unseen, ones, ones > 0, 0
    x, at, *_ = lax.while_loop(lambda s: any_true(s[3]) & (s[4] < _MAX_TRIALS), attempt, state)
    return implicit(residual, x, params, by_cholesky), at
