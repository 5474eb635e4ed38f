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
from jax import Array, lax

from prmljax.core.distribution import Distribution
from prmljax.core.estimation import Estimate, collapse_bounds, if_finite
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
from prmljax.numerics.solvers.fixed_point import fixed_point, iterate_members
from prmljax.numerics.special.saddle import deviance, digamma_lag
from prmljax.numerics.special.tails import student_log_density

_FIRST_DF = 4.0
# Whether to start afresh, the ξ / D to hold, and the side to start on. A held ξ is then set free.
# The Cauchy has one maximum, and finds a majority; a heavier tail finds a smaller cluster.
_STAGES = (1, 0, 0), (1, 1, 0), (0, 0, 0), (1, 4, 1), (0, 0, 1), (1, 4, -1), (0, 0, -1)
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

    def change(self, old: "_Point") -> Array:
        unit = matrices.diagonal(self.factor)
        steps = abs(self.loc - old.loc), abs(self.factor - old.factor).max(-1)
        width = abs(self.factor).max(-1)
        shrunk = abs(unit - matrices.diagonal(old.factor)) / (8 * unit)
        size = jnp.maximum(jnp.maximum(*steps) / width, shrunk).max(-1)
        return jnp.maximum(size, abs(self.xi - old.xi) / (1 + self.xi))


def _holds_scale(frozen: Frozen) -> bool:
    return bool(frozen & {"scale", "scale_tril"})


def _vector(rows: Rows, x: Array) -> Array:
    return x if rows.schema.columns[0][1].ndim else x[..., None]


def _product(left: Array, right: Array) -> Array | Outer:
    return Outer(left, right) if left.shape[-1] > 1 else matrices.outer(left, right)


class _Gaussian(NamedTuple):
    """What a Gaussian would fit. The covariance is in units that keep its squares in range."""

    weight: Array
    loc: Array
    unit: Array
    covariance: Array

    @classmethod
    def of(cls, given: Parameters, rows: Rows, frozen: Frozen) -> "_Gaussian":
        count, (loc,) = means(rows, lambda x: (_vector(rows, x),))
        loc = given.loc if "loc" in frozen else loc
        (unit,) = means(rows, lambda x, loc: (abs(_vector(rows, x) - loc),), loc)[1]
        unit = lax.stop_gradient(jnp.where(unit == 0, 1, unit))

        def about(x: Array, loc: Array, unit: Array) -> tuple:
            offset = divide(_vector(rows, x) - loc, unit)
            return offset, _product(offset, offset)

        shift, square = means(rows, about, loc, unit)[1]
        if "loc" in frozen:
            return cls(count, loc, unit, square)
        constant = shift**2 >= (1 - 16 * epsilon(shift)) * matrices.diagonal(square)
        covariance = jnp.where(constant[..., None], 0, square - matrices.outer(shift))
        return cls(if_finite(count, square), loc + unit * shift, unit, covariance)

    def start(self, given: Parameters, frozen: Frozen) -> _Point:
        """Without correlations, as one far row can make the covariance singular in floats."""
        spread = self.unit * jnp.sqrt(matrices.diagonal(self.covariance))
        factor = spread[..., None] * matrices.identity_like(self.covariance)
        df = given.df if "df" in frozen else jnp.full_like(given.df, _FIRST_DF)
        return _Point(1 / df, self.loc, given.factor if _holds_scale(frozen) else factor)


def _update(frozen: Frozen, at: _Point, params: tuple[Rows, Parameters]) -> _Point:
    (rows, given), dim = params, at.loc.shape[-1]
    xi = 1 / given.df if "df" in frozen else at.xi

    def term(x: Array, xi: Array, loc: Array, factor: Array) -> tuple:
        z = matrices.solve(factor, _vector(rows, x) - loc)
        # Far out only the logarithm of the distance matters, and its square would overflow.
        beyond = jnp.maximum(abs(z).max(-1) / 1e15, 1)
        z = divide(z, beyond[..., None])
        square = matrices.square_norm(z)
        inverse = divide(1.0, 1 + xi * square)
        u, excess = (1 + xi * dim) * inverse, xi * (dim - square) * inverse
        pulled = u[..., None] * z
        loss = deviance(jnp.ones_like(u), u, excess) + 2 * jnp.log(beyond)
        return u, pulled, _product(pulled, z), loss, excess**2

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


def _fit_and_ties(d: Parameters, rows: Rows) -> tuple[Array, Array]:
    """The mean log-likelihood, and the share of the rows that lie on the location."""

    def term(x: Array, df: Array, loc: Array, factor: Array) -> tuple[Array, Array]:
        z = matrices.solve(factor, _vector(rows, x) - loc)
        return student_log_density(df, z), (abs(z).max(-1) < 1e-4).astype(z.dtype)

    d, rows = jax.lax.stop_gradient((d, rows))
    density, tied = means(rows, term, *d)[1]
    return density - matrices.half_log_det(d.factor), tied


def _search(gaussian: _Gaussian, rows: Rows, given: Parameters, frozen: Frozen) -> tuple:
    """The best regular maximum that the `_STAGES` find, its score, and whether it converged."""
    first, dim = gaussian.start(given, frozen), given.loc.shape[-1]
    # Far clusters make the covariance nearly one line, along which its first column points.
    axis = gaussian.unit * gaussian.covariance[..., 0] * lax.rsqrt(gaussian.covariance[..., :1, 0])

    def stage(state: tuple, plan: Array) -> tuple[tuple, None]:
        (at, best, score, converged, doubt), (restart, xi, side) = state, plan
        held = xi > 0
        start = first._replace(loc=first.loc + side * axis * float("loc" not in frozen))
        start = start._replace(
            factor=start.factor / (1 + 3 * abs(side) * float(not _holds_scale(frozen)))
        )
        start = start if "df" in frozen else start._replace(xi=jnp.where(held, dim * xi, start.xi))
        at = tree_where(restart > 0, start, at)

        def update(old: _Point) -> _Point:
            new = _update(frozen, old, (rows, given))
            return new._replace(xi=jnp.where(held, old.xi, new.xi))

        def moving(new: _Point, old: _Point) -> Array:
            return new.change(old) > jnp.where(held, 0.01, epsilon(xi) ** 0.75)

        active = jnp.where(side != 0, doubt, ("df" not in frozen) | jnp.isnan(score))
        at, done = iterate_members(update, moving, at, active, jnp.where(held, 200, 1000))
        found = _parameters(at, given, frozen)
        level, tied = _fit_and_ties(found, rows)
        regular = jnp.isfinite(level)
        if not _holds_scale(frozen):  # ties, or rows in a plane, let the scale fall without end
            pivots = matrices.diagonal(at.factor)
            regular &= (pivots > epsilon(pivots) * abs(at.loc) / 8).all(-1)
            regular &= matrices.has_full_rank(divide(at.factor, pivots[..., None]))
            regular &= tied * (1 + dim * at.xi) < 1
        level = jnp.where(regular, level, -jnp.inf)
        gain = level - score > 16 * epsilon(level) * (1 + abs(level))
        take = jnp.isnan(score) | (active & ~held & done & (gain | (regular & ~converged)))
        best, score, converged = tree_where(take, (at, level, done), (best, score, converged))
        # Clusters show as a very heavy tail, or as none.
        doubt = (best.xi > 0.7) | ((best.xi <= best.least_xi) & ("df" not in frozen))
        return (at, best, score, converged, jnp.where(side == 0, doubt, state[4])), None

    no = jnp.zeros_like(first.xi, bool)
    state = first, first, jnp.full_like(first.xi, jnp.nan), no, no
    return lax.scan(stage, state, jnp.asarray(_STAGES, first.xi.dtype))[0][1:4]


class ScaleMixture(Distribution):
    """The estimator of both Student t families."""

    @abc.abstractmethod
    def _as_vector(self) -> Parameters: ...

    @abc.abstractmethod
    def _from_vector(self, found: Parameters) -> Self: ...

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        given = self._as_vector()
        gaussian = count, loc, unit, covariance = _Gaussian.of(given, rows, frozen)
        at, score, converged = _search(*lax.stop_gradient((gaussian, rows, given)), frozen)
        found = _parameters(fixed_point(partial(_update, frozen), at, (rows, given)), given, frozen)
        regular = score > -jnp.inf
        if "df" not in frozen and not _holds_scale(frozen):
            trial = matrices.cholesky(jax.lax.stop_gradient(covariance))
            level = (
                -matrices.half_log_det(unit[..., None] * trial) - loc.shape[-1] * (LOG_2PI + 1) / 2
            )
            level -= 16 * epsilon(level) * (1 + abs(level))  # so that rounding never decides
            light = (
                regular & ((found.df == jnp.inf) | (level > score)) & matrices.has_full_rank(trial)
            )
            factor = matrices.cholesky(tree_where(light, covariance, matrices.identity_like(trial)))
            limit = Parameters(jnp.full_like(count, jnp.inf), loc, unit[..., None] * factor)
            found, converged = tree_where(light, limit, found), converged | light
        found = found._replace(factor=nan_unless(trailing(regular, 2), found.factor))
        return Estimate(self._from_vector(found), count, converged)

    def _refit(self, rows: Rows, frozen: Frozen, floor: Array, warm: Array) -> tuple[Self, Array]:
        given = self._as_vector()
        floor = floor if self.event_shape else floor[..., None]

        def from_given() -> Parameters:
            old = _Point(1 / given.df, given.loc, given.factor)
            old = old._replace(xi=jnp.maximum(old.xi, old.least_xi))
            new = _parameters(_update(frozen, old, (rows, given)), given, frozen)
            if "df" not in frozen:  # unlike the rest of the step, Newton's may lose likelihood
                better = _fit_and_ties(new, rows)[0] - _fit_and_ties(given, rows)[0]
                new = new._replace(df=jnp.where(better > -8 * epsilon(better), new.df, given.df))
            return new

        def afresh() -> Parameters:
            return _parameters(
                _Gaussian.of(given, rows, frozen).start(given, frozen), given, frozen
            )

        new = jax.lax.cond(warm, from_given, afresh)
        pivots, old = matrices.diagonal(new.factor), matrices.diagonal(given.factor)
        least, held = collapse_bounds(floor, new.loc, old)
        # A step shrinks the scale by a bounded factor, so one that is held is only seen to fall.
        lack = jnp.where((pivots < least) | ((old <= held) & (pivots < old / 16)), held - pivots, 0)
        factor = new.factor + lack[..., None] * matrices.identity_like(new.factor)
        collapsed = (lack > 0).any(-1) & (not _holds_scale(frozen))
        return self._from_vector(new._replace(factor=factor)), collapsed
