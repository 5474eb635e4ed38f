"""Adaptive shrinkage: empirical Bayes for many effects, of which most may be 0."""

import math
from functools import partial
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.data import constraints
from prmljax.data.constraints import Interval
from prmljax.data.inputs import (
    Numbers,
    as_array,
    as_floats,
    cast,
    check,
    common_shape,
    is_traced,
    require,
    warn,
)
from prmljax.data.pytree import Pytree, replace
from prmljax.data.rows import Schema
from prmljax.data.table import Table
from prmljax.data.verification import verify_rows
from prmljax.data.weighted import Weighted, frequencies
from prmljax.fitting import shrinkage_posterior as posterior
from prmljax.numerics.elementary import nan_unless
from prmljax.numerics.modes import jit, solver
from prmljax.numerics.reductions.members import map_members
from prmljax.numerics.reductions.padding import Placement, lengthened, stored
from prmljax.numerics.solvers import mixture_weights
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.special.simplex import log_mix

_ERRORS = Interval(0, math.inf, (True, True))
_SCHEMA = Schema((("estimate", constraints.real), ("standard_error", _ERRORS)))
_NULL_WEIGHTS = Interval(1, math.inf, (True, False))
_MASS = Interval(0, 1, (True, False))


def _padded(scales: Any, weights: Any, least: int) -> tuple[Any, Any]:
    """With components of no weight, so that a new grid seldom compiles anything."""
    size = max(len(scales) + -len(scales) % 16, least)
    return lengthened(scales, 0, size, "edge"), lengthened(weights, 0, size, "constant")


@final
class Shrinkage(Pytree):
    """What `pj.adaptive_shrinkage` returns: a prior, and each effect's posterior under it.

    The prior is Σₖ wₖ N(0, scalesₖ²). The summaries of the effects are worked out when they are
    read. Those of an effect that was omitted are NaN.

    >>> shrunk = pj.adaptive_shrinkage([0.3, -1.1, 0.6, 8.0, -0.2, 1.4], 1.0)
    >>> shrunk.mean.round(0).astype(int)
    Array([0, 0, 0, 8, 0, 0], dtype=int32)
    """

    scales: Array
    """The standard deviations of the prior's centred Gaussians. The first is 0, a point."""
    weights: Array
    """The weight of each of those in the prior."""
    log_evidence: Array
    """ln p(estimates) under that prior, with no penalty."""
    converged: Array
    """Whether the weights meet the conditions of optimality."""
    _estimate: Array
    _standard_error: Array

    def _each_effect(self, kernel: Any, *others: Any) -> Any:
        prior: Any = self.scales, self.weights
        if not is_traced(prior):  # most weights are 0
            used = np.r_[True, np.asarray(self.weights)[1:-1] != 0, True]
            prior = _padded(np.asarray(self.scales)[used], np.asarray(self.weights)[used], 16)
        columns = self._estimate, self._standard_error, *others
        return map_members(kernel, (prior, ()), *((x, x.shape) for x in columns))

    @property
    def mean(self) -> Array:
        """The posterior mean, which is the shrunken estimate."""
        return self._each_effect(partial(posterior.summary, name="mean"))

    @property
    def std(self) -> Array:
        """The posterior standard deviation."""
        return self._each_effect(partial(posterior.summary, name="std"))

    @property
    def lfdr(self) -> Array:
        """The local false discovery rate, P(β = 0)."""
        return self._each_effect(partial(posterior.summary, name="lfdr"))

    @property
    def lfsr(self) -> Array:
        """The local false sign rate, the lesser of P(β ≤ 0) and P(β ≥ 0)."""
        return self._each_effect(partial(posterior.summary, name="lfsr"))

    @property
    def qvalue(self) -> Array:
        """The expected share of zeros among the effects whose `lfdr` is no greater."""
        return stored(posterior.q_values(self.lfdr))

    def interval(self, mass: Numbers = 0.95) -> tuple[Array, Array]:
        """The central (low, high). An end that falls on the point at 0 is exactly 0.

        Args:
            mass: Below 1. It broadcasts against the effects.

        Returns:
            `(low, high)`, for each effect.
        """
        level = as_array("mass", mass)
        check("mass", level, _MASS)
        common_shape(mass=level.shape, effects=self._estimate.shape)
        outside = 1 - (level if is_traced(level) else np.asarray(level, float))
        return self._each_effect(posterior.interval, cast(outside, self.weights.dtype))


@jit
def _fit(rows: Weighted, scales: Array, usable: Array, null_weight: Array) -> tuple[Array, ...]:
    (x, se), present = rows.columns, rows.weights > 0
    ok = (~present | (constraints.real.contains(x) & _ERRORS.contains(se))).all()
    ok &= (scales[0] == 0) & constraints.positive.contains(scales[1:]).all()
    ok &= _NULL_WEIGHTS.contains(null_weight)
    counted = present & (se > 0) & (se < jnp.inf)
    ok &= counted.any()
    x, se, counted = map(mixture_weights.in_blocks, (nan_unless(ok, x), se, counted))
    x, se = jnp.where(counted, x, 0), jnp.where(counted, se, scales.max())
    table, shared = posterior.log_likelihoods(scales, x, se)
    likelihood = jnp.moveaxis(jnp.exp(table - lax.stop_gradient(table.max(0))), 0, 1)
    problem = mixture_weights.Problem(likelihood, counted.astype(x.dtype), null_weight - 1, usable)
    weights, converged = mixture_weights.best_weights(lax.stop_gradient(problem))
    weights = implicit(
        mixture_weights.derivatives, weights, (problem,), mixture_weights.solve_on_support
    )
    weights = nan_unless(ok, weights)
    terms = log_mix(table, weights[:, None, None], 0)[0] + shared
    return weights, nan_unless(ok, jnp.where(counted, terms, 0).sum(-1).sum()), converged & ok


def _default_scales(x: np.ndarray, se: np.ndarray) -> np.ndarray:
    size, least = abs(x).astype(float), float(se.min()) / 10
    reach = (np.sqrt((size - se).clip(0)) * np.sqrt(size + se)).max()
    greatest = min(2 * reach, float(np.finfo(x.dtype).max)) if reach > 0 else 8 * least
    steps = max(math.ceil(2 * (math.log2(greatest) - math.log2(least)) - 1e-9), 0)
    grid = greatest * 2.0 ** (np.arange(-steps, 1) / 2)
    return np.r_[0, grid[grid >= np.finfo(x.dtype).tiny]]


def _read_scales(scales: Numbers, x: Any, se: Any, dtype: np.dtype) -> Any:
    if not is_traced(x, se):
        x, se = np.asarray(x), np.asarray(se)
        if not (counted := (se > 0) & (se < np.inf)).any():
            raise ValueError(
                "no effect has a positive, finite standard_error to learn a prior from"
            )
        scales = _default_scales(x[counted], se[counted]) if scales is None else scales
    elif scales is None:
        raise ValueError("a traced call must give scales, as the data set the default's length")
    grid = cast(as_array("scales", scales), dtype)
    if grid.ndim != 1 or len(grid) < 2:
        raise ValueError(f"scales must be a vector of 0 and more, but has shape {grid.shape}")
    if not is_traced(grid):
        grid = np.asarray(grid)
        good = np.r_[grid[0] == 0, constraints.positive.contains(grid[1:])]
        require("scales", "0 first, and then positive and finite", good, grid)
    return grid


@solver
def adaptive_shrinkage(
    estimate: Numbers,
    standard_error: Numbers,
    *,
    scales: Numbers = None,
    null_weight: Numbers = 10,
    missing: str = "raise",
) -> Shrinkage:
    """Learn a unimodal prior from many noisy effects, and shrink each under it (Stephens 2017).

    Each estimate is N(β, se²), and each β comes from Σₖ wₖ N(0, scalesₖ²). The weights maximise
    ln p(estimates) + (`null_weight` − 1) ln w₀, which is concave, and have implicit derivatives.

    Args:
        estimate: `(N,)`.
        standard_error: `(N,)`, or one for all. An effect with 0 is known, one with inf has the
            prior for its posterior, and neither takes part in the fit.
        scales: 0, and then positive numbers. By default they fall by √2 from
            2 √max(estimate² − se²) to min se / 10. A traced call must give them.
        null_weight: At least 1. More favours the point at 0, which makes `lfdr` conservative.
        missing: `"omit"` skips effects that hold a NaN. `"raise"` refuses them.

    Returns:
        A `Shrinkage`, with the prior and each effect's `mean`, `lfsr` and `interval`.

    >>> shrunk = pj.adaptive_shrinkage([0.3, -1.1, 0.6, 8.0, -0.2, 1.4], 1.0)
    >>> [bool(rate < 0.05) for rate in shrunk.lfsr]
    [False, False, False, True, False, False]
    """
    if (shape := as_array("estimate", estimate).shape) != (math.prod(shape),):
        raise ValueError(f"estimate must have shape (N,), but has shape {shape}")
    table = Table.read(_SCHEMA, (estimate, standard_error), missing=missing)
    verify_rows(table)
    (penalty,) = as_floats({"null_weight": null_weight})
    if penalty.ndim:
        raise ValueError(f"null_weight must be one number, but has shape {penalty.shape}")
    check("null_weight", penalty, _NULL_WEIGHTS)
    dtype, present = table.dtype, frequencies(table)
    xp: Any = jnp if is_traced(table.arrays) else np
    x, se = (xp.broadcast_to(cast(column, dtype), shape) for column in table.columns)
    grid = _read_scales(scales, x, se if present is None else xp.where(present > 0, se, 0), dtype)
    rows = Weighted.of(replace(table, columns=(x, se)), present, grid, penalty)
    padded = _padded(grid, np.ones(len(grid), bool), 32)
    weights, log_evidence, converged = _fit(rows, *padded, cast(penalty, dtype))
    if not is_traced(converged) and not converged:
        warn(
            "adaptive_shrinkage: the weights do not meet the conditions of optimality, which "
            f"may be lost in the rounding of {dtype}; give fewer scales, or turn on jax_enable_x64"
        )
    place = Placement.of(weights)
    weights = place.trimmed(weights, grid.shape) if place else weights[: len(grid)]
    return Shrinkage(stored(grid), weights, log_evidence, converged, stored(x), stored(se))
