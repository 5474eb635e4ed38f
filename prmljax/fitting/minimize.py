"""Gradient descent on pytrees that hold distributions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import Batched
from prmljax.core.convergence import Diagnosis, warn_if_unconverged
from prmljax.core.density import value_of
from prmljax.core.distribution import Distribution
from prmljax.core.iteration import check_steps
from prmljax.core.result import Result
from prmljax.core.rows import read_rows
from prmljax.core.unconstrain import Constrain, Leaf, Raw, leaves_of, unconstrain
from prmljax.data.inputs import Numbers, check_key
from prmljax.data.pytree import replace
from prmljax.data.weighted import Weighted
from prmljax.fitting import descent
from prmljax.fitting.probes import probed, probes
from prmljax.kernels import jit, solver
from prmljax.numerics.elementary import trailing

if TYPE_CHECKING:
    from optax import GradientTransformation


def units_of(constrain: Constrain, raw: Raw) -> Raw:
    """Return the distance over which each raw parameter matters: a location's spread, or 1."""

    def unit(leaf: Leaf) -> Array | float:
        is_loc = leaf.field == "loc" and isinstance(leaf.owner, Batched)
        scale = leaf.owner._scale_of_loc if is_loc else None
        return 1.0 if scale is None else scale

    leaves = (leaf for leaf in leaves_of(constrain(raw)) if leaf.path in raw)
    return {leaf.path: unit(leaf) * jnp.ones_like(raw[leaf.path]) for leaf in leaves}


def _descend(
    loss: Callable[[Raw], Array],
    estimate: Callable[[Any, Array], Array] | None,
    start: Raw,
    constrain: Constrain,
    optimizer: "GradientTransformation | None",
    steps: int,
    progress: bool,
) -> tuple[Result, Array]:
    """Run `optimizer`, or L-BFGS, on the raw parameters. Return the result and its `Cause`."""
    from prmljax.fitting import optimizers

    rule = optimizers.annealed_adam(steps) if optimizer is None and estimate else optimizer

    def step(raw: Raw, memory: Any, count: Array) -> descent.Step:
        if rule is None:
            return optimizers.apply_lbfgs(loss, partial(units_of, constrain), memory)
        f = loss if estimate is None else lambda raw: estimate(constrain(raw), count)
        return optimizers.apply_optimizer(rule, f, raw, units_of(constrain, raw), memory)

    def on_all_rows(raw: Raw) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(loss)(raw)
        return value, descent.slope_of(gradient, units_of(constrain, raw))

    dtype, judge = descent.loss_dtype(loss, start), on_all_rows if estimate else None
    memory = rule.init(start) if rule else optimizers.start_lbfgs(start, dtype)
    return descent.descend(step, start, memory, dtype, steps, progress, judge, rule is None)


def _minimize(
    loss: Callable[[Any], Array],
    init: Any,
    optimizer: "GradientTransformation | None",
    steps: int,
    frozen: Sequence[str],
    progress: bool,
    estimate: Callable[[Any, Array], Array] | None = None,
) -> tuple[Result, Diagnosis]:
    """Do what `minimize` does. With `estimate(obj, step)`, follow that random loss instead."""
    check_steps(steps)
    start, constrain = unconstrain(init, frozen=frozen)
    if not start:
        raise ValueError("there is no free parameter: each is frozen, or is not a float")
    leaves = leaves_of(init, frozen)
    phrases = probes(leaves, start, start)[0]

    @jit  # so that its several uses share one trace
    def raw_loss(raw: Raw) -> Array:
        return loss(constrain(raw))

    def solve(start: Raw) -> tuple[Result, tuple[Array, Array]]:
        with jax.numpy_dtype_promotion("standard"):  # which Optax relies on
            run, cause = _descend(raw_loss, estimate, start, constrain, optimizer, steps, progress)
            moves = probes(leaves, run.value, units_of(constrain, run.value))[1]
            if moves is None:
                return run, (cause, jnp.int32(0))
            return run, probed(raw_loss, start, run.value, moves, cause)

    run, (cause, which) = descent.without_derivatives(solve, start)
    raw, least = descent.as_minimum(raw_loss, run.value, run.loss)
    result = replace(run, value=constrain(raw), loss=least, converged=cause == 0)
    return result, Diagnosis(cause, which, phrases)


_compiled_minimize = eqx.filter_jit(_minimize)


def with_array_floats(tree: Any) -> Any:
    """Turn Python floats into arrays, so that a new value compiles nothing."""
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, tree)


@solver
def minimize(
    loss: Callable[[Any], Array],
    init: Any,
    *,
    optimizer: "GradientTransformation | None" = None,
    steps: int = 1000,
    frozen: Sequence[str] = (),
    progress: bool = False,
) -> Result:
    """Minimise `loss(obj)` over pytrees like `init`, keeping every distribution in it valid.

    The manual's page "Fitting" says when the result counts as converged.

    Args:
        loss: Gives one number.
        init: Any pytree. `unconstrain` says what in it is free.
        optimizer: Any Optax optimiser; L-BFGS by default.
        steps: The most steps to take. The loop ends sooner once nothing changes.
        frozen: Paths of parameters to hold fixed, such as `("head.df",)`.
        progress: Whether to show a progress bar.

    Returns:
        A `Result` whose `value` is laid out as `init`.

    >>> result = pj.minimize(lambda d: pj.kl_divergence(pj.Gamma(3.0, 2.0), d), pj.Gamma(1.0, 1.0))
    >>> bool(result.converged), round(float(result.value.concentration), 2)
    (True, 3.0)
    """
    found = _compiled_minimize(loss, with_array_floats(init), optimizer, steps, frozen, progress)
    return warn_if_unconverged("minimize", *found)


@eqx.filter_jit
def _likelihood_fit(
    init: Distribution, rows: Weighted, batch_size: int | None, key: Any, *settings: Any
) -> tuple[Result, Diagnosis]:
    def mean_loss(d: Distribution, x: Any, weights: Array) -> Array:
        log_prob = d.log_prob(x)
        shares = trailing(weights, log_prob.ndim - weights.ndim)
        return -(shares * jnp.where(shares == 0, 0, log_prob)).sum()

    def estimate(d: Distribution, step: Array) -> Array:
        size = batch_size or 1
        chosen = jax.random.randint(jax.random.fold_in(key, step), (size,), 0, count)
        some, shares = jax.tree.map(lambda column: column[chosen], (x, weights))
        return mean_loss(d, some, shares * jnp.asarray(count, shares.dtype) / size)

    columns, weights, count = rows.imputed()
    x, weights = value_of(init, columns), weights / weights.sum(0)
    count = len(weights) if count is None else count
    noisy = estimate if batch_size else None
    return _minimize(lambda d: mean_loss(d, x, weights), init, *settings, estimate=noisy)  # type: ignore[misc]


@solver
def maximum_likelihood(
    init: Distribution,
    x: Numbers,
    *,
    weights: Numbers = None,
    missing: str = "raise",
    batch_size: int | None = None,
    key: Array | None = None,
    optimizer: "GradientTransformation | None" = None,
    steps: int = 1000,
    frozen: Sequence[str] = (),
    progress: bool = False,
) -> Result:
    """Fit any distribution by gradient: `minimize` the loss −Σ wₙ ln p(xₙ) / Σ wₙ.

    Args:
        init: The start, which gives the family and the shapes.
        x: The rows, `(N, *batch, *event)`.
        weights: A non-negative frequency for each row.
        missing: `"omit"` skips rows that hold a NaN. `"raise"` refuses them.
        batch_size: If given, each step draws this many rows, and every step is taken.
        key: Draws those rows.
        optimizer: Any Optax optimiser. The default is L-BFGS, or with `batch_size` an annealed
            Adam.
        steps: The most steps to take.
        frozen: Paths of parameters to hold fixed, such as `("df",)`.
        progress: Whether to show a progress bar.

    Returns:
        A `Result` whose `value` is the fitted distribution.

    >>> result = pj.maximum_likelihood(pj.Poisson(1.0), [2, 3, 7])
    >>> round(float(result.value.rate), 3)
    4.0
    """
    if not isinstance(init, Distribution):
        raise TypeError(f"init must be a distribution, not {type(init).__name__}; see `minimize`")
    if batch_size is not None:
        if key is None or batch_size < 1:
            raise ValueError("a minibatch needs a positive batch_size and a key")
        check_key(key)
    init, table, frequencies = read_rows(with_array_floats(init), x, weights, missing)
    settings = optimizer, steps, frozen, progress
    rows = Weighted.of(table, frequencies, init, key)
    return warn_if_unconverged(
        "maximum_likelihood", *_likelihood_fit(init, rows, batch_size, key, *settings)
    )
