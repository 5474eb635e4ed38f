"""Fit Student's t by EM, as a Gamma scale mixture of Gaussians (PRML 2.3.7).

A row at the squared distance δ has the expected precision u = (df + D) / (df + δ). Two changes
speed EM up: the scatter is divided by Σu rather than by the count (Kent, Tyler and Vardi 1994), and
ξ = 1 / df takes Newton steps on the likelihood itself (Liu and Rubin 1994).
"""

import abc
from functools import partial
from typing import Any, NamedTuple, Self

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
    any_in_batch,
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
from prmljax.numerics.special.saddle import deviance, digamma_diff_excess
from prmljax.numerics.special.tails import student_log_density


class _Stage(NamedTuple):
    """One run of EM in the search for the best of the likelihood's maxima."""

    restart: Any
    """1 to begin from the Gaussian's fit, and 0 to go on from the stage before."""
    held_xi: Any
    """The ξ / D to hold, or 0 to estimate it."""
    side: Any
    """±1 to look for a cluster on that side of the mean, if clusters are suspected; else 0."""


# The Cauchy has one maximum, and finds a majority; a heavier tail finds a smaller cluster.
_STAGES = (
    _Stage(1, 0, 0),
    *(_Stage(1, 1, 0), _Stage(0, 0, 0)),
    *(_Stage(1, 4, 1), _Stage(0, 0, 1)),
    *(_Stage(1, 4, -1), _Stage(0, 0, -1)),
)
_FIRST_DF = 4.0
_DAMPING = 1e-3  # keeps the scatter definite while one far row still dominates it


class Parameters(NamedTuple):
    """A t over vectors: df (*batch), loc (*batch, D), and the scale's factor (*batch, D, D)."""

    df: Array
    loc: Array
    factor: Array


class _Point(NamedTuple):
    """`Parameters` with ξ = 1 / df in place of df, so that the Gaussian is an ordinary point."""

    xi: Array
    loc: Array
    factor: Array

    @property
    def least_xi(self) -> float:
        """The ξ below which floats cannot tell the t's likelihood from the Gaussian's."""
        return epsilon(self.xi) ** 0.6

    def change(self, old: "_Point") -> Array:
        """Return the size of the step from `old`, in units of the scale."""
        unit = matrices.diagonal(self.factor)
        steps = abs(self.loc - old.loc), abs(self.factor - old.factor).max(-1)
        width = abs(self.factor).max(-1)
        shrunk = abs(unit - matrices.diagonal(old.factor)) / (8 * unit)
        size = jnp.maximum(jnp.maximum(*steps) / width, shrunk).max(-1)
        return jnp.maximum(size, abs(self.xi - old.xi) / (1 + self.xi))


def _holds_scale(frozen: Frozen) -> bool:
    return bool(frozen & {"scale", "scale_tril"})


def _vector(rows: Rows, x: Array) -> Array:
    """Return a row as a vector, also if it is a scalar."""
    return x if rows.schema.columns[0][1].ndim else x[..., None]


def _outer(left: Array, right: Array) -> Array | Outer:
    """Return a row's outer product, which for D > 1 is not formed until it is summed."""
    return Outer(left, right) if left.shape[-1] > 1 else matrices.outer(left, right)


class _Gaussian(NamedTuple):
    """The Gaussian's fit. Its covariance is in units of `unit`, so that no square overflows."""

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
            return offset, _outer(offset, offset)

        shift, square = means(rows, about, loc, unit)[1]
        if "loc" in frozen:
            return cls(count, loc, unit, square)
        constant = shift**2 >= (1 - 16 * epsilon(shift)) * matrices.diagonal(square)
        covariance = jnp.where(constant[..., None], 0, square - matrices.outer(shift))
        return cls(if_finite(count, square), loc + unit * shift, unit, covariance)

    def start(self, given: Parameters, frozen: Frozen) -> _Point:
        """Return a start with no correlations, as one far row can make the covariance singular."""
        spread = self.unit * jnp.sqrt(matrices.diagonal(self.covariance))
        factor = spread[..., None] * matrices.identity_like(self.covariance)
        df = given.df if "df" in frozen else jnp.full_like(given.df, _FIRST_DF)
        return _Point(1 / df, self.loc, given.factor if _holds_scale(frozen) else factor)


def _update(frozen: Frozen, at: _Point, params: tuple[Rows, Parameters]) -> _Point:
    """Return the point after one step of EM."""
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
        return u, pulled, _outer(pulled, z), loss, excess**2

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
        lag, lag_slope = jax.jvp(lambda xi: digamma_diff_excess(0.5 / xi, half), (xi,), (xi,))
        slope = (share(spread, loss) / (1 + xi * dim) - lag_slope / lag) / xi
        step = log(loss / lag) / jnp.maximum(-slope, 0.1 / (1 + xi))
        xi = jnp.maximum(xi + step.clip(-(xi + 0.1) / 2, xi + 0.1), at.least_xi)
    return _Point(xi, loc, factor)


def _parameters(at: _Point, given: Parameters, frozen: Frozen) -> Parameters:
    df = given.df if "df" in frozen else jnp.where(at.xi > at.least_xi, 1 / at.xi, jnp.inf)
    return Parameters(df, at.loc, at.factor)


def _likelihood_and_ties(d: Parameters, rows: Rows) -> tuple[Array, Array]:
    """Return the mean log-likelihood, and the share of the rows that lie on the location."""

    def term(x: Array, df: Array, loc: Array, factor: Array) -> tuple[Array, Array]:
        z = matrices.solve(factor, _vector(rows, x) - loc)
        return student_log_density(df, z), (abs(z).max(-1) < 1e-4).astype(z.dtype)

    d, rows = jax.lax.stop_gradient((d, rows))
    density, tied = means(rows, term, *d)[1]
    return density - matrices.half_log_det(d.factor), tied


def _score(at: _Point, rows: Rows, given: Parameters, frozen: Frozen) -> Array:
    """Return the mean log-likelihood, or −inf where the scale is collapsing.

    Tied rows, or rows in a plane, let the likelihood grow without end as the scale falls.
    """
    level, tied = _likelihood_and_ties(_parameters(at, given, frozen), rows)
    regular = jnp.isfinite(level)
    if not _holds_scale(frozen):
        pivots = matrices.diagonal(at.factor)
        regular &= (pivots > epsilon(pivots) * abs(at.loc) / 8).all(-1)
        regular &= matrices.has_full_rank(divide(at.factor, pivots[..., None]))
        regular &= tied * (1 + at.loc.shape[-1] * at.xi) < 1
    return jnp.where(regular, level, -jnp.inf)


def _has_no_spread(d: Parameters, rows: Rows, rounding: Array) -> Array:
    """Return, for each coordinate, whether most rows lie on the location, or they are collinear."""

    def term(x: Array, loc: Array, rounding: Array) -> tuple[Array]:
        return ((abs(_vector(rows, x) - loc) <= rounding).astype(loc.dtype),)

    (tied,) = means(rows, term, d.loc, rounding)[1]
    full_rank = matrices.has_full_rank(divide(d.factor, matrices.diagonal(d.factor)[..., None]))
    return (tied > 0.5) | ~full_rank[..., None]


def _start_of(stage: _Stage, first: _Point, axis: Array, frozen: Frozen) -> _Point:
    """Return `first`, moved along `axis` to the stage's side, narrowed, and with the stage's ξ."""
    loc = first.loc + stage.side * axis * float("loc" not in frozen)
    factor = first.factor / (1 + 3 * abs(stage.side) * float(not _holds_scale(frozen)))
    xi = jnp.where(stage.held_xi > 0, loc.shape[-1] * stage.held_xi, first.xi)
    return _Point(first.xi if "df" in frozen else xi, loc, factor)


def _search(gaussian: _Gaussian, rows: Rows, given: Parameters, frozen: Frozen) -> tuple:
    """Return the best maximum that the `_STAGES` find, its `_score`, and whether it converged."""
    first = gaussian.start(given, frozen)
    # Far clusters make the covariance nearly one line, along which its first column points.
    axis = gaussian.unit * gaussian.covariance[..., 0] * lax.rsqrt(gaussian.covariance[..., :1, 0])

    def run(state: tuple, plan: Array) -> tuple[tuple, None]:
        (at, best, score, converged, suspect), stage = state, _Stage(*plan)
        held = stage.held_xi > 0
        at = tree_where(stage.restart > 0, _start_of(stage, first, axis, frozen), at)

        def update(old: _Point) -> _Point:
            new = _update(frozen, old, (rows, given))
            return new._replace(xi=jnp.where(held, old.xi, new.xi))

        def moving(new: _Point, old: _Point) -> Array:
            return new.change(old) > jnp.where(held, 0.01, epsilon(plan) ** 0.75)

        active = jnp.where(stage.side != 0, suspect, ("df" not in frozen) | jnp.isnan(score))
        at, done = iterate_members(update, moving, at, active, jnp.where(held, 200, 1000))
        level = _score(at, rows, given, frozen)
        better = level - score > 16 * epsilon(level) * (1 + abs(level))
        better |= (level > -jnp.inf) & ~converged
        take = jnp.isnan(score) | (active & ~held & done & better)
        best, score, converged = tree_where(take, (at, level, done), (best, score, converged))
        # Clusters show as a very heavy tail, or as none.
        odd = (best.xi > 0.7) | ((best.xi <= best.least_xi) & ("df" not in frozen))
        return (at, best, score, converged, jnp.where(stage.side == 0, odd, suspect)), None

    no = jnp.zeros_like(first.xi, bool)
    state = first, first, jnp.full_like(first.xi, jnp.nan), no, no
    return lax.scan(run, state, jnp.asarray(_STAGES, first.xi.dtype))[0][1:4]


def _gaussian_limit(gaussian: _Gaussian, df: Array, score: Array) -> tuple[Array, Parameters]:
    """Return where the Gaussian beats the best t, which has this `score`; and its fit."""
    count, loc, unit, covariance = gaussian
    trial = matrices.cholesky(lax.stop_gradient(covariance))
    level = -matrices.half_log_det(unit[..., None] * trial) - loc.shape[-1] * (LOG_2PI + 1) / 2
    level -= 16 * epsilon(level) * (1 + abs(level))  # so that rounding never decides
    wins = (score > -jnp.inf) & ((df == jnp.inf) | (level > score)) & matrices.has_full_rank(trial)
    factor = matrices.cholesky(tree_where(wins, covariance, matrices.identity_like(trial)))
    return wins, Parameters(jnp.full_like(count, jnp.inf), loc, unit[..., None] * factor)


class ScaleMixture(Distribution):
    """The estimator of both Student t families."""

    @abc.abstractmethod
    def _as_vector(self) -> Parameters: ...

    @abc.abstractmethod
    def _from_vector(self, found: Parameters) -> Self: ...

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        given = self._as_vector()
        gaussian = _Gaussian.of(given, rows, frozen)
        at, score, converged = _search(*lax.stop_gradient((gaussian, rows, given)), frozen)
        found = _parameters(fixed_point(partial(_update, frozen), at, (rows, given)), given, frozen)
        if "df" not in frozen and not _holds_scale(frozen):
            is_gaussian, limit = _gaussian_limit(gaussian, found.df, score)
            found, converged = tree_where(is_gaussian, limit, found), converged | is_gaussian
        found = found._replace(factor=nan_unless(trailing(score > -jnp.inf, 2), found.factor))
        return Estimate(self._from_vector(found), gaussian.weight, converged)

    def _refit(self, rows: Rows, frozen: Frozen, floor: Array, warm: Array) -> tuple[Self, Array]:
        given = self._as_vector()
        floor = floor if self.event_shape else floor[..., None]

        def from_given() -> Parameters:
            old = _Point(1 / given.df, given.loc, given.factor)
            old = old._replace(xi=jnp.maximum(old.xi, old.least_xi))
            new = _parameters(_update(frozen, old, (rows, given)), given, frozen)
            if "df" not in frozen:  # unlike the rest of the step, Newton's may lose likelihood
                better = _likelihood_and_ties(new, rows)[0] - _likelihood_and_ties(given, rows)[0]
                new = new._replace(df=jnp.where(better > -8 * epsilon(better), new.df, given.df))
            return new

        def afresh() -> Parameters:
            start = _Gaussian.of(given, rows, frozen).start(given, frozen)
            return _parameters(start, given, frozen)

        new = jax.lax.cond(warm, from_given, afresh)
        pivots, old = matrices.diagonal(new.factor), matrices.diagonal(given.factor)
        least, held = collapse_bounds(floor, new.loc, old)
        # A step shrinks the scale by a bounded factor, so one that is held is only seen to fall.
        falls = (old <= held) & (pivots < old / 16)
        check = partial(_has_no_spread, *lax.stop_gradient((new, rows)), 16 * least)
        falls &= lax.cond(any_in_batch(falls), check, lambda: falls)
        lift = jnp.where((pivots < least) | falls, held - pivots, 0)
        factor = new.factor + lift[..., None] * matrices.identity_like(new.factor)
        collapsed = (lift > 0).any(-1) & (not _holds_scale(frozen))
        return self._from_vector(new._replace(factor=factor)), collapsed
