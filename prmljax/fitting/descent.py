"""One compiled loop for any Optax optimiser, with implicit derivatives at its solution."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from prmljax.core.convergence import Cause, Diagnosis
from prmljax.core.iteration import Progress, check_steps
from prmljax.core.result import Result
from prmljax.fitting.directions import verdict
from prmljax.numerics.elementary import epsilon
from prmljax.numerics.solvers.implicit import implicit, matrix_free

_PATIENCE = 3
_MINIBATCH_SLOPE = 0.05  # in units where one row's gradient is about 1


class Problem(NamedTuple):
    """A function to minimise over a pytree of float arrays."""

    loss: Callable[[Any], Array]
    units: Callable[[Any], Any]
    """At a point, the distance over which each parameter matters."""
    estimate: Callable[[Any, Array], Array] | None = None
    """A random estimate of the loss at (parameters, step), to follow instead."""
    probes: Callable[[Any], Any] | None = None
    """At a point, long moves on a first axis, in opposite pairs. Each must raise the loss."""


class _State(NamedTuple):
    params: Any
    loss: Array
    slope: Array
    """The largest entry of the gradient, in the problem's units."""
    first_slope: Array
    trial: Any
    memory: Any
    """The optimiser's state, and the units that it works in."""
    steps: Array
    stalled: Array
    healthy: Array

    def converged(self) -> Array:
        """A small slope is not enough, as the loss may be on any scale, or have any offset."""
        root = epsilon(self.loss) ** 0.5
        fallen = self.slope <= jnp.minimum(1e-2 * self.first_slope, root * (1 + abs(self.loss)))
        stuck = (self.stalled >= _PATIENCE) & (self.slope <= 1e-4 * self.first_slope)
        flat = self.slope <= root * jnp.minimum(1, abs(self.loss))  # for a start at the minimum
        return self.healthy & (fallen | stuck | flat)


def _largest(tree: Any) -> Array:
    return jnp.stack([abs(x).max(initial=0) for x in jax.tree.leaves(tree)]).max()


def _given_step(optimizer: optax.GradientTransformation) -> tuple[Callable, Callable]:
    """`init(params, units)`, and `step(f, params, units, memory)`: (f, ∇f, next, memory)."""
    rule = optax.with_extra_args_support(optimizer)

    def step(f: Callable, params: Any, _: Any, memory: Any) -> tuple:
        value, gradient = jax.value_and_grad(f)(params)
        updates, memory = rule.update(
            gradient, memory, params, value=value, grad=gradient, value_fn=f
        )
        return value, gradient, optax.apply_updates(params, updates), memory

    return lambda params, _: rule.init(params), step


def _lbfgs_step() -> tuple[Callable, Callable]:
    """L-BFGS in the problem's units. It starts afresh whenever they have changed tenfold.

    Otherwise a location stays behind while a scale grows to reach distant data, and in float32
    the loss then stops changing far from its minimum.
    """
    rule = optax.lbfgs()

    def init(params: Any, units: Any) -> tuple:
        return rule.init(params), units

    def step(f: Callable, params: Any, units: Any, memory: Any) -> tuple:
        drift = _largest(jax.tree.map(lambda new, old: jnp.log10(new / old), units, memory[1]))
        state, units = optax.tree.where(drift > 1, init(params, units), memory)

        def scaled(z: Any) -> Array:
            return f(optax.tree.mul(z, units))

        z = optax.tree.div(params, units)
        value, slope = optax.value_and_grad_from_state(scaled)(z, state=state)
        updates, state = rule.update(slope, state, z, value=value, grad=slope, value_fn=scaled)
        trial = optax.tree.mul(optax.apply_updates(z, updates), units)
        return value, optax.tree.div(slope, units), trial, (state, units)

    return init, step


def _loop(problem: Problem, start: Any, optimizer: Any, steps: int, progress: bool) -> tuple:
    init, step = _lbfgs_step() if optimizer is None else _given_step(optimizer)
    bar, estimate = Progress(steps), problem.estimate

    def running(s: _State) -> Array:
        exhausted = s.slope <= 4 * epsilon(s.loss) * abs(s.loss)
        settled = s.converged() & (exhausted | (s.stalled >= _PATIENCE)) & (estimate is None)
        lost = (s.stalled >= 2 * _PATIENCE) & (optimizer is None)  # no line search finds a way on
        return s.healthy & (s.steps < steps) & ~settled & ~lost

    def advance(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        """Look at the trial point, keep it if it is good, and propose the next."""
        s, history = carry
        f = problem.loss if estimate is None else lambda params: estimate(params, s.steps + 1)
        units = problem.units(s.trial)
        value, gradient, trial, memory = step(f, s.trial, units, s.memory)
        slope, eps = _largest(optax.tree.mul(gradient, units)), 4 * epsilon(value)
        moved = jax.tree.map(lambda x, y, unit: (x - y) / (unit + abs(y)), s.trial, s.params, units)
        still = (abs(value - s.loss) <= eps * abs(value)) | (_largest(moved) <= eps)
        new = _State(
            params=s.trial,
            loss=value.astype(history.dtype),
            slope=slope,
            first_slope=jnp.where(s.steps < 0, slope, s.first_slope),
            trial=trial,
            memory=memory,
            steps=s.steps + 1,
            stalled=jnp.where(still, s.stalled + 1, 0),
            healthy=jnp.isfinite(value + slope + _largest(s.trial)),
        )
        new = optax.tree.where(new.healthy, new, s._replace(healthy=new.healthy))
        if progress:
            bar.report(new.steps.clip(0), ~running(new))
        return new, history.at[new.steps].set(new.loss)

    history = jnp.full(steps + 1, jnp.nan, jax.eval_shape(problem.loss, start).dtype)
    unknown, memory = _largest(start) * jnp.nan, init(start, problem.units(start))
    counters = jnp.int32(-1), jnp.int32(0), jnp.array(True)
    s = _State(start, history[0], unknown, unknown, start, memory, *counters)
    s, history = lax.while_loop(lambda carry: running(carry[0]), advance, (s, history))
    converged = s.converged()
    if estimate is not None:
        gradient = optax.tree.mul(jax.grad(problem.loss)(s.params), problem.units(s.params))
        converged = s.healthy & (_largest(gradient) <= _MINIBATCH_SLOPE)
    cause = jnp.where(
        s.steps >= steps, Cause.STEPS if estimate is None else Cause.NOISE, Cause.STALL
    )
    cause = jnp.where(converged, Cause.NONE, jnp.where(s.healthy, cause, Cause.NAN))
    return s.params, cause.astype(jnp.int32), s.steps.clip(0), history[1:]


def _probed(problem: Problem, start: Any, params: Any) -> tuple[Array, Array]:
    """A gradient also dies out on the way to a limit, and where a parameter has no effect."""
    moves = problem.probes(params)  # type: ignore[misc]
    moves = jax.tree.map(lambda x: jnp.concatenate([jnp.zeros_like(x[:1]), x]), moves)
    losses = lax.map(lambda move: problem.loss(optax.tree.add(params, move)), moves)
    travelled: Any = sum(
        (m[1:] * (x - x0)).reshape(len(losses) - 1, -1).sum(1)
        for m, x, x0 in zip(*map(jax.tree.leaves, (moves, params, start)), strict=True)
    )
    return verdict(losses[1:] - losses[0], 8 * epsilon(losses) * abs(losses[0]), travelled)


def descend(
    problem: Problem,
    start: Any,
    optimizer: optax.GradientTransformation | None,
    steps: int,
    progress: bool,
) -> tuple[Result, Diagnosis]:
    """Minimise by `optimizer`, or by L-BFGS. An exact loss ends the loop once nothing changes."""
    check_steps(steps)
    if not jax.tree.leaves(start):
        raise ValueError("there is no free parameter: each is frozen, or is not a float")
    shape = jax.eval_shape(problem.loss, start).shape
    if shape != ():
        raise ValueError(f"loss must return one number, but returns the shape {shape}")

    def solve(start: Any) -> tuple:
        with jax.numpy_dtype_promotion("standard"):  # which Optax relies on
            found, cause, *report = _loop(problem, start, optimizer, steps, progress)
            which = jnp.int32(0)
            if problem.probes is not None:
                probe = partial(_probed, problem, start, found)
                cause, which = lax.cond(cause == Cause.NONE, probe, lambda: (cause, which))
            return found, cause, which, *report

    def by_conjugate_gradients(hessian: Callable[[Any], Any], b: Any) -> Any:
        return cg(hessian, b, tol=8 * epsilon(jax.tree.leaves(b)[0]))[0]

    # What the functions close over becomes their leaves, in which the solution has derivatives.
    closed = [eqx.filter_closure_convert(f, start) for f in (solve, jax.grad(problem.loss))]
    arrays, code = eqx.partition(closed, eqx.is_array)

    def residual(x: Any, arrays: Any) -> tuple[Any, None]:
        return eqx.combine(arrays, code[1])(x), None

    loop = eqx.combine(lax.stop_gradient(arrays[0]), code[0])
    found, cause, which, *report = loop(lax.stop_gradient(start))
    params = implicit(residual, found, (arrays[1],), matrix_free(by_conjugate_gradients))
    return Result(params, problem.loss(params), cause == 0, *report), Diagnosis(cause, which)
