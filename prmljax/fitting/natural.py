"""Descent along the natural gradient of exponential families (Amari 1998)."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from prmljax.core.batched import Batched
from prmljax.core.convergence import Diagnosis, warn_if_unconverged
from prmljax.core.exponential_family import ExponentialFamily, layout_of
from prmljax.core.iteration import check_steps
from prmljax.core.result import Result
from prmljax.core.unconstrain import Constrain, Raw, leaves_of, unconstrain
from prmljax.data.inputs import check_key
from prmljax.data.pytree import replace
from prmljax.distributions.wrappers.independent import Independent
from prmljax.fitting import descent, natural_step, probes
from prmljax.fitting.minimize import units_of, with_array_floats
from prmljax.fitting.natural_step import Direction, local_params, with_local_params
from prmljax.fitting.robbins_monro import PowerSchedule
from prmljax.kernels import jit, solver
from prmljax.numerics.elementary import epsilon
from prmljax.numerics.linalg.matrices import diagonal
from prmljax.numerics.solvers.fixed_point import known_value

if TYPE_CHECKING:
    from optax import GradientTransformation

_DRAWS = 64  # of a random loss, by which the result is judged
_SHORTEST = 2.0**-40  # fraction of a step, at which halving ends
Params = tuple[list[Any], Raw]
"""The exponential families, and the raw parameters of everything else."""


def _is_factor(x: Any) -> bool:
    """Return whether a node of `init` is one factor, to be taken apart no further."""
    return isinstance(x, Batched) and not isinstance(x, Independent)


def _is_family(x: Any) -> bool:
    return isinstance(x, ExponentialFamily)


class _Problem(NamedTuple):
    """A user's loss, as a function of `Params`."""

    loss: Callable[..., Array]
    """It takes `Params`, and a key if it is random."""
    constrain: Constrain
    """It builds `init` from the raw parameters, with None for each family."""

    def mean_loss(self, params: Params, keys: Array | None) -> Array:
        if keys is None:
            return self.loss(params)
        return lax.map(jax.checkpoint(partial(self.loss, params)), keys).mean(0)


def _backtrack(
    loss: Callable[[list], Array],
    ceiling: Array,
    directions: list[Direction],
    size: Array,
    remainders: list,
) -> tuple[Array, Array, list, list]:
    """Halve a step until every family stays valid and the loss is no higher than `ceiling`.

    Return the fraction of `size` that is taken, the loss there, the families, and their remainders.
    """

    def attempt(state: tuple) -> tuple:
        fraction, pairs = state[0] / 2, zip(directions, remainders, strict=True)
        moved = [way.moved((fraction * size).astype(way.eta[0].dtype), x) for way, x in pairs]
        families = [d for d, _ in moved]
        valid = jnp.stack([d._valid().all() for d in families]).all()
        return fraction, jnp.where(valid, loss(families), jnp.nan), families, [x for _, x in moved]

    first = jnp.full_like(ceiling, 2), ceiling * jnp.nan, [way.d for way in directions], remainders
    return lax.while_loop(lambda s: ~(s[1] <= ceiling) & (s[0] > _SHORTEST), attempt, first)


def _step(
    loss: Callable[[Params], Array],
    constrain: Constrain,
    optimizer: Any,
    size: Array,
    is_last: Array,
    params: Params,
    memory: tuple,
) -> descent.Step:
    """Move the families along their natural gradients, and the raw parameters by `optimizer`."""
    (families, raw), (remainders, state) = params, memory
    value, (by_family, by_raw) = jax.value_and_grad(loss)(params)
    directions = list(map(Direction.of, families, by_family))
    noise = epsilon(value) ** 0.5 * (1 + abs(value))
    fraction, after, moved, remainders = _backtrack(
        lambda families: loss((families, raw)), value + noise, directions, size, remainders
    )
    # A step that clearly lowers the loss shows the slope, at no further cost.
    slope, excess = lax.cond(
        (value - after > noise) & ~is_last,
        lambda: jnp.full(2, jnp.sqrt((value - after) / (fraction * size)), value.dtype),
        lambda: jnp.array([way.slopes() for way in directions], value.dtype).max(0),
    )
    count = sum(x.size for way in directions for x in way.eta)
    sizes = jnp.array([slope, excess, fraction * size * slope / count**0.5])
    if raw:
        from prmljax.fitting.optimizers import apply_optimizer

        units, found = units_of(constrain, raw), (value, by_raw)
        rest = apply_optimizer(optimizer, lambda x: loss((families, x)), raw, units, state, found)
        sizes = jnp.maximum(sizes, jnp.array([rest.slope, rest.excess, rest.distance]))
        raw, state = rest.trial, rest.memory
    slope, excess, distance = sizes
    return descent.Step(params, value, slope, excess, (moved, raw), distance, (remainders, state))


def _mean_loss_and_slope(problem: _Problem, keys: Array, params: Params) -> tuple[Array, Array]:
    """Return the mean of a random loss at `keys`, and the part of its slope that is not noise.

    Each entry is allowed 4 standard errors, or more where chance alone would exceed that in some.
    """
    losses, draws = lax.map(partial(jax.value_and_grad(problem.loss), params), keys)
    errors = max(4, 1.5 * np.sqrt(2 * np.log(sum(x.size for x in jax.tree.leaves(params)))))

    def unexplained(x: Array) -> Array:
        mean, error = x.mean(0), x.std(0) / len(keys) ** 0.5
        return jnp.sign(mean) * (abs(mean) - float(errors) * error).clip(0)

    by_family, by_raw = jax.tree.map(unexplained, draws)
    slopes = [way.slopes()[1] for way in map(Direction.of, params[0], by_family)]
    by_raw = jax.tree.map(jnp.multiply, by_raw, units_of(problem.constrain, params[1]))
    return losses.mean(), descent.largest_entry((slopes, by_raw))


def _flat(params: Params) -> tuple[list[Array], Raw]:
    """Return each family's `local_params` as (*batch, P), beside the raw parameters."""
    return [layout_of(d).flatten(local_params(d)) for d in params[0]], params[1]


def _unflat(families: list[Any], flat: tuple[list[Array], Raw]) -> Params:
    pairs = zip(families, flat[0], strict=True)
    return [with_local_params(d, layout_of(d).unflatten(eta)) for d, eta in pairs], flat[1]


def _probed(problem: _Problem, start: Params, found: Params, cause: Array) -> tuple[Array, Array]:
    """Return `probes.probed` along each number, with moves that are short in the Fisher metric."""
    families, raw = found
    lengths = [
        0.3 * diagonal(natural_step.at_origin(d).fisher_information()) ** -0.5 for d in families
    ]
    leaves, units = leaves_of(problem.constrain(raw)), units_of(problem.constrain, raw)
    moves = jnp.diag(ravel_pytree((lengths, probes.probe_lengths(leaves, raw, units)))[0])

    def loss(flat: Any) -> Array:
        return problem.loss(_unflat(families, flat))

    return probes.probed(loss, _flat(start), _flat(found), probes.both_ways(moves), cause)


def _phrases(paths: list, start: Params) -> tuple[str, ...] | None:
    """Return words for each probe of `_probed`, or None if there are too many numbers to probe."""
    sizes = [sum(layout_of(d).sizes) * int(np.prod(d.batch_shape)) for d in start[0]]
    if sum(sizes) + sum(x.size for x in start[1].values()) > probes.MOST_PROBED:
        return None
    phrases = []
    for path, size in zip(paths, sizes, strict=True):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        phrases += probes.entry_phrases({"η": (size,)}, f" of {name}" * bool(name))
    return *phrases, *probes.entry_phrases({path: x.shape for path, x in start[1].items()})


def _with_derivatives(problem: _Problem, given: list, run: Result, keys: Any) -> tuple[Any, Array]:
    """Return the run's value and loss as a minimum's, with derivatives in the fields of `given`."""
    pairs = zip(given, run.value[0], strict=True)
    origins = [replace(d, loc=end.loc) if natural_step.has_location(d) else d for d, end in pairs]
    flat, loss = descent.as_minimum(
        lambda x: problem.mean_loss(_unflat(origins, x), keys), _flat(run.value), run.loss
    )
    return known_value(lambda at: _unflat(*at), run.value, (origins, flat)), loss


@eqx.filter_jit
def _natural_descent(
    loss: Callable[..., Array],
    init: Any,
    rate: Any,
    optimizer: Any,
    steps: int,
    progress: bool,
    key: Array | None,
) -> tuple[Result, Diagnosis]:
    factors, rest = eqx.partition(init, _is_family, is_leaf=_is_factor)
    named, structure = jax.tree.flatten_with_path(factors, _is_factor)
    paths, given = map(list, zip(*named, strict=True))
    raw, constrain = unconstrain(rest)

    def build(params: Params) -> Any:
        families = jax.tree.unflatten(structure, params[0])
        return eqx.combine(families, constrain(params[1]), is_leaf=_is_factor)

    # Under `jit`, the several uses of the loss share one trace.
    problem = _Problem(jit(lambda params, *key: loss(build(params), *key)), constrain)
    start = [with_local_params(d, local_params(d)) for d in given], raw  # stored as a step stores
    walk, last = (None, None) if key is None else jax.random.split(key)
    keys = None if last is None else jax.random.split(last, _DRAWS)
    phrases = _phrases(paths, start) if key is None else None

    def step(params: Params, memory: tuple, count: Array) -> descent.Step:
        # Optax's schedules count their steps from 0, and a `PowerSchedule` from 1.
        size = rate(count + isinstance(rate, PowerSchedule)) if callable(rate) else rate
        own = () if walk is None else (jax.random.fold_in(walk, count),)
        options = constrain, optimizer, size, count == steps
        return _step(lambda x: problem.loss(x, *own), *options, params, memory)

    def solve(start: Params) -> tuple[Result, tuple[Array, Array]]:
        remainders = [0 * d.loc if natural_step.has_location(d) else None for d in start[0]]
        memory = remainders, optimizer.init(start[1]) if raw else None
        with jax.numpy_dtype_promotion("standard"):  # which Optax relies on
            dtype = descent.loss_dtype(partial(problem.mean_loss, keys=keys), start)
            judge = None if keys is None else partial(_mean_loss_and_slope, problem, keys)
            run, cause = descent.descend(step, start, memory, dtype, steps, progress, judge)
            return run, _probed(problem, start, run.value, cause) if phrases else (cause, 0 * cause)

    run, (cause, which) = descent.without_derivatives(solve, start)
    found, least = _with_derivatives(problem, given, run, keys)
    result = replace(run, value=build(found), loss=least, converged=cause == 0)
    return result, Diagnosis(cause, which, phrases or ("",))


def _check_init(init: Any, optimizer: Any) -> None:
    """Raise unless `init` holds an exponential family, and something trains all else in it."""
    nodes = jax.tree.leaves_with_path(init, _is_factor) or [((), init)]
    has_family = any(_is_family(x) for _, x in nodes)
    for path, x in nodes:
        is_trained = _is_factor(x) or eqx.is_inexact_array(x)
        if not _is_family(x) and (not has_family or (is_trained and optimizer is None)):
            kind = "an array" if eqx.is_array(x) else type(x).__name__
            place = f", at init{jax.tree_util.keystr(path)}" * bool(path)
            hint = "pass an Optax optimizer to train it" if has_family else "see `pj.minimize`"
            raise TypeError(f"{kind} is not an exponential family{place}; {hint}")


@solver
def natural_gradient(
    loss: Callable[..., Array],
    init: Any,
    *,
    learning_rate: Any,
    steps: int,
    optimizer: "GradientTransformation | None" = None,
    progress: bool = False,
    key: Array | None = None,
) -> Result:
    """Descend `loss(value)` by η ← η − `learning_rate` × F⁻¹ ∇loss, with F the Fisher information.

    F⁻¹ ∇loss is the gradient in the mean parameters, so the built-in families never form F. A step
    that would leave a family, or raise the loss, is halved until it does not.

    Args:
        loss: Gives one number. With `key` it is random, and is called as `loss(value, key)`.
        init: An exponential family, or any pytree of them, such as the factors of a mean field.
            With `optimizer`, it may also hold arrays, networks and other distributions.
        learning_rate: A number, a `PowerSchedule` or an Optax schedule.
        steps: The most steps to take. With `key`, every one is taken.
        optimizer: An Optax optimiser, for everything in `init` that is not an exponential family.
        progress: Whether to show a progress bar.
        key: Gives each step a key of its own. The result's `loss` is then a mean over 64 further
            keys, and it has `converged` if their mean gradient is within 4 standard errors of 0.

    Returns:
        A `Result` whose `value` is laid out as `init`.

    >>> loss = lambda d: pj.kl_divergence(d, pj.Gamma(3.0, 2.0))
    >>> result = pj.natural_gradient(loss, pj.Gamma(1.0, 1.0), learning_rate=1.0, steps=1)
    >>> round(float(result.value.concentration), 3)
    3.0
    """
    check_steps(steps)
    if key is not None:
        check_key(key)
    init, rate = with_array_floats((init, learning_rate))
    _check_init(init, optimizer)
    found = _natural_descent(loss, init, rate, optimizer, steps, progress, key)
    return warn_if_unconverged("natural_gradient", *found)
