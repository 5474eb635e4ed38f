"""Inverses of the tails. Each takes both levels, p and q = 1 − p, and trusts the smaller.

The Gamma and the Beta are solved for t, the offset of ln x or logit x from its mode. Their
log tails are concave in t, so the steps need no bracket, and t stays exact where x would underflow
or round to its mean.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels import jit
from prmljax.numerics.elementary import LOG_2PI, divide, epsilon, exp_excess, polynomial, times_exp
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import follow
from prmljax.numerics.special.saddle import beta_log_peak, deviance_given, log_peak
from prmljax.numerics.special.tails import (
    Tails,
    beta_lower_tail,
    finite_df,
    gamma_tails,
    normal_tails,
    ordered,
    student_tails,
)

Local = tuple[Tails, Array, Array]
"""The tails at a point, and the first two derivatives there of minus the log density."""


def log_levels(p: Array, q: Array) -> tuple[Array, Array]:
    """Return ln p and ln q, both from the smaller of the two."""
    small = jnp.where(p < q, p, q)
    return ordered(p < q, jnp.log(small), jnp.log1p(-small))


def miss(
    tails: Tails, log_p: Array | float = 0.0, log_q: Array | float = 0.0
) -> tuple[Array, Array]:
    """Return how far the log of the nearer tail is from its level, and the slope of that."""
    hazard = jnp.exp(tails.log_hazard)
    error = tails.log_near - jnp.where(tails.is_lower, log_p, log_q)
    return error, jnp.where(tails.is_lower, hazard, -hazard)


def halley(
    local: Callable[[Array], Local], log_p: Array, log_q: Array, t: Array
) -> tuple[Array, Array]:
    """Return a step from t towards the quantile, and whether it is the last one needed.

    It is Halley's step for the log of the nearer tail, with the next term of the inverse series,
    which makes it of the fourth order. That term is capped, as it helps only near the root.
    """
    tails, gap, curvature = local(t)
    error, slope = miss(tails, log_p, log_q)
    newton = -error / slope
    bend, turn = -newton * (gap + slope), newton * (newton * curvature)
    cubic = (error * bend - turn) / 6 - bend * bend / 12
    step = newton / (1 + bend / 2 + cubic.clip(-0.1, 0.1)).clip(0.5)
    # This bounds the terms of the fourth order, unless the step is so long that they grow on it.
    left = ((abs(bend) + abs(error)) ** 2 + abs(turn)) ** 2 + abs(turn) * newton * newton
    is_rounding = abs(error) <= 16 * epsilon(t) * abs(tails.log_near)
    return step, ((left < 8 * epsilon(t)) & (abs(newton) < 1)) | is_rounding


def _power_law_start(log_p: Array, a: Array, b: Array | None = None) -> Array:
    """Return the offset at which the lower tail's asymptote, a multiple of xᵃ, reaches its level.

    That is below the quantile of a Beta(a, b), or of a Gamma(a) if there is no `b`. It takes
    Γ(1 + a) for √(1 + 2πa) (a / e)ᵃ, which is exact at 0, so that a small shape does not cancel.
    """
    if b is None:
        return (log_p + jnp.log1p(math.tau * a) / 2) / a - 1
    roots = jnp.log1p(math.tau * a * (b / (1 / math.tau + a + b))) / 2
    return (log_p + roots + (1 - a - b) * jnp.log1p(a / b)) / a


def _rough_score(log_p: Array, log_q: Array | float) -> Array:
    """Return the Gaussian's quantile to 5e-4, as a start (Abramowitz and Stegun 26.2.23)."""
    t = jnp.sqrt(-2 * jnp.minimum(log_p, log_q))
    top, bottom = (2.515517, 0.802853, 0.010328), (1.0, 1.432788, 0.189269, 0.001308)
    size = t - polynomial(top, t) / polynomial(bottom, t)
    return jnp.where(log_p < log_q, -size, size)


def _cube_root_start(z: Array, a: Array, b: Array) -> Array:
    """Return a Beta's offset at the score z, by Paulson's approximation (A. and S. 26.6.15).

    It takes the cube root of each of two Gammas for a Gaussian, so it is infinite far in a tail.
    """
    u, v = (1 / (9 * shape.clip(1 / 8)) for shape in ordered(z < 0, a, b))
    reach = abs(z) * jnp.sqrt((u * (1 - v) ** 2 + v * (1 - u) ** 2 - u * v * z * z).clip(0))
    growth = ((1 - u) * (v - u) - u * z * z - reach) / ((1 - u) * (1 - v) + reach)
    return jnp.where(z < 0, 3, -3) * jnp.log1p(growth.clip(-1))


def _normal_residual(z: Array, log_p: Array, log_q: Array) -> tuple[Array, Array]:
    tails = normal_tails(z)
    return miss(tails._replace(log_hazard=-(z * z + LOG_2PI) / 2 - tails.log_near), log_p, log_q)


@jit
def normal_quantile(p: Array, q: Array) -> Array:
    """Return the standard Gaussian's quantile."""
    z = jax.scipy.special.ndtri(lax.stop_gradient(jnp.minimum(p, q)))
    return implicit(_normal_residual, jnp.where(p < q, z, -z), log_levels(p, q))


def gamma_at_offset(a: Array, t: Array) -> Local:
    """Return what `halley` needs of a Gamma(a, 1), at x = a eᵗ."""
    m, gap = a * jnp.exp(t), a * jnp.expm1(t)
    return gamma_tails(a, m, gap, jnp.log(a) + t), gap, m


def gamma_offset_log_prob(a: Array, t: Array) -> Array:
    """Return the log density of t = ln(x / a), for x a Gamma(a, 1)."""
    return log_peak(a) - a * exp_excess(t)


def gamma_residual(t: Array, a: Array, *levels: Array) -> tuple[Array, Array]:
    """Return `miss` at the offset t, for `implicit`."""
    return miss(gamma_at_offset(a, t)[0], *levels)


@jit
def gamma_offset(a: Array, p: Array, q: Array) -> Array:
    """Return ln(x / a), for x the quantile of a Gamma(a, 1)."""
    params = (a, *log_levels(p, q))
    a, log_p, log_q = lax.stop_gradient(params)
    z = _rough_score(log_p, log_q)
    cube_root = (z / (3 * jnp.sqrt(a)) - 1 / (9 * a)).clip(-1)  # Wilson and Hilferty
    start = jnp.maximum(3 * jnp.log1p(cube_root), _power_law_start(log_p, a))
    t = follow(partial(halley, partial(gamma_at_offset, a), log_p, log_q), start)
    return implicit(gamma_residual, t, params)


def ratio_times_exp(a: Array, b: Array, t: Array) -> Array:
    """Return eᵗ a / b, even if a / b alone overflows."""
    early, late = ordered(a < float(jnp.finfo(t.dtype).max) / 2 * b, a, jnp.ones_like(a))
    return times_exp(divide(early, b), t) * late


def beta_point(a: Array, b: Array, t: Array) -> tuple[Array, Array]:
    """Return x and 1 − x, for x / (1 − x) = eᵗ a / b."""
    odds = ratio_times_exp(*ordered(t > 0, b, a), jnp.where(t > 0, -t, t))
    odds = jnp.minimum(odds, jnp.finfo(t.dtype).max)
    x, y = ordered(t > 0, jnp.ones_like(odds), odds)
    return divide(x, 1 + odds), divide(y, 1 + odds)


def _beta_deviance(a: Array, b: Array, t: Array) -> tuple[Array, Array, Array, Array]:
    """Return how far the log density of a Beta's offset is below its peak, for eᵗ in range.

    The odds of x follow, then (a + b) x − a, and then ln(x / E[x]).
    """
    odds = divide(times_exp(a, t), b)
    gap, shrink = divide(a * jnp.expm1(t), 1 + odds), jnp.log(divide(b * (1 + odds), a + b))
    own = deviance_given(a, a + gap, gap, t - shrink, 0)
    return own + deviance_given(b, b - gap, -gap, -shrink, 0), odds, gap, t - shrink


@jit
def beta_deviance(a: Array, b: Array, t: Array) -> Array:
    """Return how far the log density of a Beta's offset is below its peak, at any t."""
    return _beta_deviance(*ordered(t > 0, b, a), jnp.where(t > 0, -t, t))[0]


@jit
def beta_at_offset(a: Array, b: Array, t: Array, peak: Array | None = None) -> Local:
    """Return what `halley` needs of a Beta(a, b), at `beta_point`. `peak` is `beta_log_peak`."""
    peak = beta_log_peak(a, b) if peak is None else peak
    lower = t <= jnp.log1p(1 / a) - jnp.log1p(1 / b)  # the odds are below (a + 1) / (b + 1)
    (a, b), t = ordered(lower, a, b), jnp.where(lower, t, -t)
    end = t == -jnp.inf
    deviance, odds, gap, growth = _beta_deviance(a, b, jnp.where(end, -1, t))
    slope, log_x = (1 - gap) * (1 + odds), growth + (jnp.log(a) - jnp.log(a + b))
    log_near, log_hazard = beta_lower_tail(a, b, odds, slope, log_x, peak - deviance, whole=False)
    tails = Tails(jnp.where(end, -jnp.inf, log_near), lower, log_hazard)
    return tails, jnp.where(lower, gap, -gap), (a + gap) / (1 + odds)


def beta_offset_log_prob(a: Array, b: Array, t: Array) -> Array:
    """Return the log density of a Beta's offset t, from a sum of positive terms."""
    p, q = divide(a, a + b), divide(b, a + b)
    return beta_log_peak(a, b) - (a + b) * jnp.log1p(q * exp_excess(-p * t) + p * exp_excess(q * t))


def _beta_residual(t: Array, a: Array, b: Array, *levels: Array) -> tuple[Array, Array]:
    return miss(beta_at_offset(a, b, t)[0], *levels)


def _solve_beta(a: Array, b: Array, log_p: Array, log_q: Array, start: Array) -> Array:
    """Return a Beta's offset, from a start that is first moved between those of the power laws."""
    start = start.clip(_power_law_start(log_p, a, b), -_power_law_start(log_q, b, a))
    local = partial(beta_at_offset, a, b, peak=beta_log_peak(a, b))
    return follow(partial(halley, local, log_p, log_q), start)


@jit
def beta_offset(a: Array, b: Array, p: Array, q: Array) -> Array:
    """Return logit x − ln(a / b), for x the quantile of a Beta(a, b)."""
    params = (a, b, *log_levels(p, q))
    a, b, log_p, log_q = lax.stop_gradient(params)
    t = _solve_beta(a, b, log_p, log_q, _cube_root_start(_rough_score(log_p, log_q), a, b))
    return implicit(_beta_residual, t, params)


def _student_residual(z: Array, df: Array, *levels: Array) -> tuple[Array, Array]:
    return miss(student_tails(df, z), *levels)


@jit
def student_quantile(df: Array, p: Array, q: Array) -> Array:
    """Return the standard Student t's quantile, from that of a Beta(½, df / 2)."""
    params = (df, *log_levels(p, q))
    df, p, q = lax.stop_gradient((finite_df(df), p, q))
    outside = 2 * jnp.minimum(p, q)
    median = outside >= 1
    outside = jnp.where(median, 0.5, outside)
    # The offset of the Beta(½, df / 2) is ln z². Start from Wallace's transform of the normal.
    levels = log_levels(1 - outside, outside)
    # Near the median z is small, so it comes from its own series.
    z = jnp.where(outside > 0.9, (1 - outside) * 1.2533, _rough_score(levels[1] - math.log(2), 0.0))
    w = (z * (8 * df + 3) / (8 * df + 1)) ** 2 / df
    start = jnp.log(-df * jnp.expm1(-w)) + w
    t = _solve_beta(jnp.asarray(0.5, df.dtype), df / 2, *levels, start)
    size = jnp.where(median, 0, jnp.exp(t / 2))
    return implicit(_student_residual, jnp.where(p < q, -size, size), params)
