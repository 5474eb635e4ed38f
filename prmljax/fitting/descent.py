"""One compiled loop for any first-order method, and implicit derivatives at its solution."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from prmljax.core.convergence import Cause
from prmljax.core.iteration import Progress
from prmljax.core.result import Result
from prmljax.numerics.elementary import epsilon, tree_where
from prmljax.numerics.solvers.fixed_point import known_value
from prmljax.numerics.solvers.implicit import implicit, matrix_free

T = TypeVar("T")
_PATIENCE = 3  # steps that change nothing, after which the loop has stalled
_NOISY_SLOPE = 0.05  # under which a random loss has converged; one row's slope is about 1


class Step(NamedTuple):
    """What a method finds at one point, and where it goes next."""

    params: Any
    """The point. A line search finds its own, and any other method takes the last `trial`."""
    loss: Array
    slope: Array
    """The size of the gradient, in units that suit the parameters."""
    excess: Array
    """The part of `slope` that the rounding of the parameters does not explain."""
    trial: Any
    """The next point."""
    distance: Array
    """The relative size of the move to it."""
    memory: Any
    """The method's own state."""


class _State(NamedTuple):
    at: Step
    """The last step at which all was finite, or else the first."""
    first_slope: Array
    steps: Array
    stalled: Array
    finite: Array

    def converged(self) -> Array:
        """Return whether the gradient has died out, for a loss of any scale and any offset."""
        root, slope, size = epsilon(self.at.loss) ** 0.5, self.at.excess, abs(self.at.loss)
        fallen = slope <= jnp.minimum(1e-2 * self.first_slope, root * (1 + size))
        stuck = (self.stalled >= _PATIENCE) & (slope <= 1e-4 * self.first_slope)
        flat = slope <= root * jnp.minimum(1, size)  # for a start at the minimum
        return self.finite & (fallen | stuck | flat)


def largest_entry(tree: Any) -> Array:
    return jnp.stack([abs(x).max(initial=0) for x in jax.tree.leaves(tree)]).max()


def slope_of(gradient: Any, units: Any) -> Array:
    """Return the greatest change in the loss over one unit of any parameter."""
    return largest_entry(jax.tree.map(jnp.multiply, gradient, units))


def loss_dtype(loss: Callable[[Any], Array], start: Any) -> Any:
    """Return the dtype of `loss(start)`, which must be one number."""
    found = jax.eval_shape(loss, start)
    if found.shape != ():
        raise ValueError(f"loss must return one number, but returns the shape {found.shape}")
    return found.dtype


def descend(
    step: Callable[[Any, Any, Array], Step],
    start: Any,
    memory: Any,
    dtype: Any,
    steps: int,
    progress: bool,
    judge: Callable[[Any], tuple[Array, Array]] | None,
    has_line_search: bool = False,
) -> tuple[Result, Array]:
    """Repeat `step(trial, memory, count)`, and return the result and its `Cause`.

    The loop ends early once the gradient has died out and nothing changes. A method that
    `has_line_search` also gives up once it stalls. A random loss takes every step, and then
    `judge(params)` gives its expected value and slope. `dtype` is that of the loss.
    """
    bar = Progress(steps)

    def running(s: _State) -> Array:
        exhausted = s.at.slope <= 4 * epsilon(s.at.loss) * abs(s.at.loss)
        settled = s.converged() & (exhausted | (s.stalled >= _PATIENCE)) & (judge is None)
        gives_up = (s.stalled >= 2 * _PATIENCE) & has_line_search
        return s.finite & (s.steps < steps) & ~settled & ~gives_up

    def advance(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        s, history = carry
        count = s.steps + 1
        at = step(s.at.trial, s.at.memory, count)
        sizes = ("loss", "slope", "excess", "distance")
        at = at._replace(**{name: getattr(at, name).astype(dtype) for name in sizes})
        eps = 4 * epsilon(at.loss)
        still = (abs(at.loss - s.at.loss) <= eps * abs(at.loss)) | (s.at.distance <= eps)
        finite = jnp.isfinite(at.loss + at.slope + largest_entry(at.params).astype(dtype))
        first_slope = jnp.where(count == 0, at.slope, s.first_slope)
        new = _State(at, first_slope, count, jnp.where(still, s.stalled + 1, 0), finite)
        new = tree_where(finite | (count == 0), new, s._replace(finite=finite))
        if progress:
            bar.report(new.steps.clip(0), ~running(new))
        return new, history.at[new.steps].set(new.at.loss)

    history = jnp.full(steps + 1, jnp.nan, dtype)
    unknown = history[0]
    at = Step(start, unknown, unknown, unknown, start, jnp.zeros_like(unknown), memory)
    s = _State(at, unknown, jnp.int32(-1), jnp.int32(0), jnp.array(True))
    s, history = lax.while_loop(lambda carry: running(carry[0]), advance, (s, history))
    cause = jnp.where(s.steps >= steps, Cause.STEPS, Cause.STALL)
    loss, cause = s.at.loss, jnp.where(s.converged(), Cause.NONE, cause)
    if judge:
        loss, slope = judge(s.at.params)
        cause = jnp.where(slope <= _NOISY_SLOPE, Cause.NONE, Cause.NOISE)
    cause = jnp.where(s.finite, cause, Cause.NAN).astype(jnp.int32)
    return Result(s.at.params, loss, cause == 0, s.steps.clip(0), history[1:]), cause


def without_derivatives(f: Callable[[Any], T], x: Any) -> T:
    """Return f(x), with the gradients stopped of x and of every array that `f` closes over."""
    arrays, code = eqx.partition(eqx.filter_closure_convert(f, x), eqx.is_array)
    return eqx.combine(lax.stop_gradient(arrays), code)(lax.stop_gradient(x))


def as_minimum(loss: Callable[[T], Array], x: T, value: Array) -> tuple[T, Array]:
    """Return the minimum x of `loss` and its `value` there, with their derivatives.

    Those are in the arrays that `loss` closes over, and are traced only if they are asked for.
    """
    arrays, code = eqx.partition(eqx.filter_closure_convert(loss, x), eqx.is_array)

    def residual(x: T, arrays: Any) -> tuple[T, None]:
        return jax.grad(eqx.combine(arrays, code))(x), None

    def by_conjugate_gradients(hessian: Callable[[T], T], b: T) -> T:
        return cg(hessian, b, tol=8 * epsilon(jax.tree.leaves(b)[0]))[0]

    x = implicit(residual, x, (arrays,), matrix_free(by_conjugate_gradients))
    return x, known_value(lambda at: eqx.combine(at[1], code)(at[0]), value, (x, arrays))
