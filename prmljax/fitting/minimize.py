"""Gradient descent on pytrees that hold distributions."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import Batched
from prmljax.core.convergence import Diagnosis, concluded
from prmljax.core.density import read_rows, value_of
from prmljax.core.distribution import Distribution
from prmljax.core.exponential_family import ExponentialFamily, flat_natural, layout_of
from prmljax.core.result import Result
from prmljax.core.unconstrain import Leaf, Raw, leaves_of, unconstrain
from prmljax.data.inputs import Numbers, check_key
from prmljax.data.pytree import replace
from prmljax.data.weighted import Weighted
from prmljax.fitting.directions import probes
from prmljax.fitting.robbins_monro import PowerSchedule
from prmljax.numerics.elementary import trailing
from prmljax.numerics.linalg.matrices import cholesky, diagonal, solve_gram
from prmljax.numerics.modes import solver

if TYPE_CHECKING:  # Optax, and the descent that is built on it, are imported on first use
    from optax import GradientTransformation


def _unit(leaf: Leaf) -> Array | float:
    """The distance over which a parameter matters: a location's spread, and otherwise 1."""
    is_loc = leaf.field == "loc" and isinstance(leaf.owner, Batched)
    scale = leaf.owner._loc_scale if is_loc else None
    return 1.0 if scale is None else scale


def fit(
    loss: Callable[[Any], Array],
    init: Any,
    optimizer: "GradientTransformation | None",
    steps: int,
    frozen: Sequence[str],
    progress: bool,
    estimate: Callable[[Any, Array], Array] | None = None,
    shifts: Raw | None = None,
) -> tuple[Result, Diagnosis]:
    """`descend` in the unconstrained space of `init`."""
    from prmljax.fitting.descent import Problem, descend

    start, constrain = unconstrain(init, frozen=frozen)
    if optimizer is None and estimate is not None:
        optimizer = _annealed_adam(steps)

    def units(raw: Raw) -> Raw:
        leaves = (leaf for leaf in leaves_of(constrain(raw)) if leaf.path in raw)
        return {leaf.path: _unit(leaf) * jnp.ones_like(raw[leaf.path]) for leaf in leaves}

    noisy = None if estimate is None else lambda raw, step: estimate(constrain(raw), step)
    leaves = leaves_of(init, frozen)
    moves, some = probes(leaves, start, units(start)) if start else (("",), None)
    probe = None if some is None else lambda raw: probes(leaves, raw, units(raw))[1]
    problem = Problem(lambda raw: loss(constrain(raw)), units, noisy, probe)
    result, diagnosis = descend(problem, start, optimizer, steps, progress, shifts)
    return replace(result, value=constrain(result.value)), diagnosis._replace(moves=moves)


@cache
def _annealed_adam(steps: int) -> "GradientTransformation":
    import optax

    return optax.adam(optax.cosine_decay_schedule(0.1, max(steps, 1)))


_compiled_fit = eqx.filter_jit(fit)


def _with_array_floats(tree: Any) -> Any:
    """Python floats as arrays, so that their values are no part of the compiled code."""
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

    Args:
        loss: Gives one number.
        init: Any pytree. `unconstrain` says what in it is free.
        optimizer: Any Optax optimiser; L-BFGS by default.
        steps: The most steps to take. The loop ends sooner once nothing changes.
        frozen: Paths of parameters to hold fixed, such as `("head.df",)`.
        progress: Whether to show a progress bar.

    >>> result = pj.minimize(lambda d: pj.kl_divergence(pj.Gamma(3.0, 2.0), d), pj.Gamma(1.0, 1.0))
    >>> bool(result.converged), round(float(result.value.concentration), 2)
    (True, 3.0)
    """
    found = _compiled_fit(loss, _with_array_floats(init), optimizer, steps, frozen, progress)
    return concluded("minimize", *found)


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
    optimizer, steps, frozen, progress = settings
    noisy = estimate if batch_size else None
    return fit(lambda d: mean_loss(d, x, weights), init, optimizer, steps, frozen, progress, noisy)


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
    """`minimize` the mean negative log-likelihood of the rows `x`, `(N, *batch, *event)`.

    `weights` has one non-negative number for each row, and `missing="omit"` skips rows that hold a
    NaN. With `batch_size`, each step draws that many rows with `key`, every step is taken, and
    the default optimiser is an annealed Adam.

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
    init, table, frequencies = read_rows(_with_array_floats(init), x, weights, missing)
    settings = optimizer, steps, frozen, progress
    rows = Weighted.of(table, frequencies, init, key)
    return concluded("maximum_likelihood", *_likelihood_fit(init, rows, batch_size, key, *settings))


@eqx.filter_jit
def _natural_descent(
    loss: Callable[[Any], Array], init: ExponentialFamily, rate: Any, steps: int, progress: bool
) -> tuple[Result, Diagnosis]:
    import optax

    from prmljax.fitting.descent import Problem, descend

    def member(eta: Array) -> Any:
        return init.with_natural_params(layout_of(init).unflatten(eta))

    def units(eta: Array) -> Array:
        return diagonal(member(eta).fisher_information()) ** -0.5

    def precondition(gradient: Array, eta: Any) -> Array:
        return solve_gram(cholesky(member(eta).fisher_information()), gradient)

    def probes(eta: Array) -> Array:
        """The unit is the Fisher information's, in which a limit is never far."""
        steps = jnp.diag(0.3 * units(eta).ravel())
        return jnp.stack([steps, -steps], 1).reshape(-1, *eta.shape)

    # Optax counts its steps from 0, and a `PowerSchedule` from 1.
    sizes = (lambda count: rate(count + 1)) if isinstance(rate, PowerSchedule) else rate
    optimizer, start = (
        optax.chain(optax.stateless(precondition), optax.sgd(sizes)),
        flat_natural(init),
    )
    problem = Problem(
        lambda eta: loss(member(eta)), units, None, probes if start.size <= 64 else None
    )
    result, diagnosis = descend(problem, start, optimizer, steps, progress)
    moves = tuple(f"η[{i}] {way}" for i in range(start.size) for way in ("grows", "falls"))
    return replace(result, value=member(result.value)), diagnosis._replace(moves=moves)


@solver
def natural_gradient(
    loss: Callable[[Any], Array],
    init: ExponentialFamily,
    *,
    learning_rate: Any,
    steps: int,
    progress: bool = False,
) -> Result:
    """Descend `loss(d)` by η ← η − `learning_rate` × F⁻¹ ∇loss, with F the Fisher information.

    `learning_rate` is a number, a `PowerSchedule` or an Optax schedule.
    A step out of the family ends the loop.

    >>> loss = lambda d: pj.kl_divergence(d, pj.Gamma(3.0, 2.0))
    >>> result = pj.natural_gradient(loss, pj.Gamma(1.0, 1.0), learning_rate=1.0, steps=1)
    >>> round(float(result.value.concentration), 3)
    3.0
    """
    if not isinstance(init, ExponentialFamily):
        raise TypeError(f"{type(init).__name__} is not an exponential family")
    init, rate = _with_array_floats((init, learning_rate))
    return concluded("natural_gradient", *_natural_descent(loss, init, rate, steps, progress))
