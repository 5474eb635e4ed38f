"""Fitting Student's t as a Gamma scale mixture of Gaussians (PRML 2.3.7).

A row at the squared distance δ has the expected precision u = (df + D) / (df + δ). Two changes
speed EM up: the scatter is divided by Σu rather than by the count (Kent, Tyler and Vardi 1994),
and ξ = 1 / df takes Newton steps on the likelihood itself (Liu and Rubin 1994).
"""

import abc
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.distribution import Distribution
from prmljax.core.estimation import Estimate, if_finite, least_scale
from prmljax.data.averages import means
from prmljax.data.inputs import Frozen
from prmljax.data.rows import Rows
from prmljax.numerics.elementary import (
    LOG_2PI,
    divide,
    epsilon,
    log,
    nan_unless,
    share,
    trailing,
    tree_where,
)
from prmljax.numerics.linalg import matrices
from prmljax.numerics.reductions.summation import Outer
from prmljax.numerics.solvers.fixed_point import solve_fixed_point
from prmljax.numerics.special.saddle import deviance, digamma_lag
from prmljax.numerics.special.tails import student_log_density

_FIRST_DF = 4.0
_DAMPING = 1e-3  # keeps the scatter definite while one far row still dominates it


class Parameters(NamedTuple):
    df: Array
    loc: Array
    factor: Array


class _Point(NamedTuple):
    xi: Array
    loc: Array
    factor: Array

    @property
    def least_xi(self) -> float:
        """Below this, the t and the Gaussian have one likelihood as far as floats can tell."""
        return epsilon(self.xi) ** 0.6

    def moving(self, old: "_Point") -> Array:
        unit = matrices.diagonal(self.factor)
        steps = abs(self.loc - old.loc), abs(self.factor - old.factor).max(-1)
        width = jnp.sqrt(matrices.square_norm(self.factor))
        shrunk = abs(unit - matrices.diagonal(old.factor)) / (8 * unit)
        size = jnp.maximum(jnp.maximum(*steps) / width, shrunk).max(-1)
        size = jnp.maximum(size, abs(self.xi - old.xi) / (1 + self.xi))
        return size > epsilon(size) ** 0.75


def _holds_scale(frozen: Frozen) -> bool:
    return bool(frozen & {"scale", "scale_tril"})


def _vector(rows: Rows, x: Array) -> Array:
    return x if rows.schema.columns[0][1].ndim else x[..., None]


def _product(left: Array, right: Array) -> Array | Outer:
    return Outer(left, right) if left.shape[-1] > 1 else matrices.outer(left, right)


def _gaussian(given: Parameters, rows: Rows, frozen: Frozen) -> tuple[Array, Array, Array]:
    """The total weight, and the location and covariance that a Gaussian would fit."""
    count, (loc,) = means(rows, lambda x: (_vector(rows, x),))
    loc = given.loc if "loc" in frozen else loc

    def about(x: Array, loc: Array) -> tuple:
        offset = _vector(rows, x) - loc
        return offset, _product(offset, offset)

    shift, square = means(rows, about, loc)[1]
    if "loc" in frozen:
        return count, loc, square
    constant = shift**2 >= (1 - 16 * epsilon(shift)) * matrices.diagonal(square)
    covariance = jnp.where(constant[..., None], 0, square - matrices.outer(shift))
    return if_finite(count, square), loc + shift, covariance


def _start(given: Parameters, loc: Array, covariance: Array, frozen: Frozen) -> _Point:
    """Without correlations, as one far row can make the covariance singular in floats."""
    factor = jnp.sqrt(matrices.diagonal(covariance))[..., None] * matrices.identity_like(covariance)
    df = given.df if "df" in frozen else jnp.full_like(given.df, _FIRST_DF)
    return _Point(1 / df, loc, given.factor if _holds_scale(frozen) else factor)


def _update(frozen: Frozen, at: _Point, params: tuple[Rows, Parameters]) -> _Point:
    (rows, given), dim = params, at.loc.shape[-1]
    xi = 1 / given.df if "df" in frozen else at.xi

    def term(x: Array, xi: Array, loc: Array, factor: Array) -> tuple:
        z = matrices.solve(factor, _vector(rows, x) - loc)
        square = matrices.square_norm(z).clip(max=1e30)
        inverse = divide(1.0, 1 + xi * square)
        u, excess = (1 + xi * dim) * inverse, xi * (dim - square) * inverse
        pulled = u[..., None] * z
        return u, pulled, _product(pulled, z), deviance(jnp.ones_like(u), u, excess), excess**2

    mass, pull, scatter, loss, spread = means(rows, term, xi, at.loc, at.factor)[1]
    shift = jnp.zeros_like(pull) if "loc" in frozen else share(pull, mass[..., None])
    loc = given.loc if "loc" in frozen else at.loc + matrices.matvec(at.factor, shift)
    factor = given.factor
    if not _holds_scale(frozen):
        scatter = share(scatter, trailing(mass, 2)) - matrices.outer(shift)
        scatter += _DAMPING * (matrices.identity_like(scatter) - scatter)
        factor = matrices.matmul(at.factor, matrices.cholesky(scatter))
    if "df" not in frozen:
        # Twice the score in df is lag − loss. Newton's method works on ln(loss / lag).
        half = jnp.full_like(xi, dim / 2)
        lag, lag_slope = jax.jvp(lambda xi: digamma_lag(0.5 / xi, half), (xi,), (xi,))
        slope = (share(spread, loss) / (1 + xi * dim) - lag_slope / lag) / xi
        step = log(loss / lag) / jnp.maximum(-slope, 0.1 / (1 + xi))
        xi = jnp.maximum(xi + step.clip(-(xi + 0.1) / 2, xi + 0.1), at.least_xi)
    return _Point(xi, loc, factor)


def _parameters(at: _Point, given: Parameters, frozen: Frozen) -> Parameters:
    df = given.df if "df" in frozen else jnp.where(at.xi > at.least_xi, 1 / at.xi, jnp.inf)
    return Parameters(df, at.loc, at.factor)


def _mean_log_likelihood(d: Parameters, rows: Rows) -> Array:
    def term(x: Array, df: Array, loc: Array, factor: Array) -> tuple[Array]:
        return (student_log_density(df, matrices.solve(factor, _vector(rows, x) - loc)),)

    d, rows = jax.lax.stop_gradient((d, rows))
    return means(rows, term, *d)[1][0] - matrices.half_log_det(d.factor)


class ScaleMixture(Distribution):
    """The estimator of both Student t families."""

    @abc.abstractmethod
    def _as_vector(self) -> Parameters: ...

    @abc.abstractmethod
    def _from_vector(self, found: Parameters) -> Self: ...

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        given = self._as_vector()
        count, loc, covariance = _gaussian(given, rows, frozen)
        start = _start(given, loc, covariance, frozen)
        at, converged = solve_fixed_point(
            partial(_update, frozen), _Point.moving, start, (rows, given)
        )
        found = _parameters(at, given, frozen)
        if "df" not in frozen and not _holds_scale(frozen):
            # The search is local, so the Gaussian limit is tried as well.
            trial = matrices.cholesky(jax.lax.stop_gradient(covariance))
            level = -matrices.half_log_det(trial) - loc.shape[-1] * (LOG_2PI + 1) / 2
            level -= 16 * epsilon(level) * (1 + abs(level))  # so that rounding never decides
            light = (found.df == jnp.inf) | (level > _mean_log_likelihood(found, rows))
            light &= matrices.has_full_rank(trial)
            factor = matrices.cholesky(tree_where(light, covariance, matrices.identity_like(trial)))
            found = tree_where(light, Parameters(jnp.full_like(count, jnp.inf), loc, factor), found)
            converged |= light
        if not _holds_scale(frozen):  # ties, or rows in a plane, let the scale fall without end
            pivots = matrices.diagonal(found.factor)
            apart = pivots > epsilon(pivots) * abs(found.loc) / 8
            apart = apart.all(-1) & matrices.has_full_rank(found.factor)
            found = found._replace(factor=nan_unless(trailing(apart, 2), found.factor))
        return Estimate(self._from_vector(found), count, converged)

    def _refit(self, rows: Rows, frozen: Frozen, floor: Array, warm: Array) -> tuple[Self, Array]:
        given = self._as_vector()
        floor = floor if self.event_shape else floor[..., None]

        def from_given() -> Parameters:
            old = _Point(1 / given.df, given.loc, given.factor)
            old = old._replace(xi=jnp.maximum(old.xi, old.least_xi))
            new = _parameters(_update(frozen, old, (rows, given)), given, frozen)
            if "df" not in frozen:  # unlike the rest of the step, Newton's may lose likelihood
                better = _mean_log_likelihood(new, rows) - _mean_log_likelihood(given, rows)
                new = new._replace(df=jnp.where(better > -8 * epsilon(better), new.df, given.df))
            return new

        def afresh() -> Parameters:
            start = _start(given, *_gaussian(given, rows, frozen)[1:], frozen)
            return _parameters(start, given, frozen)

        new = jax.lax.cond(warm, from_given, afresh)
        lack = jnp.maximum(least_scale(floor, new.loc) - matrices.diagonal(new.factor), 0)
        factor = new.factor + lack[..., None] * matrices.identity_like(new.factor)
        collapsed = (lack > 0).any(-1) & (not _holds_scale(frozen))
        return self._from_vector(new._replace(factor=factor)), collapsed
