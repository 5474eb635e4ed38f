"""Shape parameters from expected logarithms: the inverse mean maps of the Gamma's kin.

Each is a Newton solve in one variable, inside a proven bracket, with implicit derivatives.
"""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.kernels import jit
from prmljax.numerics.elementary import (
    by_precision,
    divide,
    epsilon,
    log1mexp,
    log_growth,
    log_ratio,
    nan_unless,
)
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import bracketed, newton, with_slope
from prmljax.numerics.special.saddle import deviance, digamma, digamma_diff, digamma_gap
from prmljax.numerics.special.simplex import others, shares


def log_det_gap(last: Array, dim: int) -> Array:
    """Return ln det E[X] − E[ln det X], for a Wishart with df / 2 = last + (dim − 1) / 2."""
    if dim == 1:
        return digamma_gap(last)
    half = jnp.arange(dim, dtype=last.dtype) / 2
    shapes = last[..., None] + half
    return (digamma_gap(shapes) + log_growth(shapes, half[::-1])).sum(-1)


@jit(static_argnames="dim")
def shape_from_gap(gap: Array, dim: int = 1) -> Array:
    """Invert `log_det_gap`. In one dimension, return the a with ln a − ψ(a) = gap."""
    gap = nan_unless((gap > 0) & (gap < jnp.inf), gap)

    def error(u: Array, gap: Array) -> Array:
        return jnp.log(divide(log_det_gap(divide(jnp.exp(u), gap), dim), gap))

    # 1 / 2x < ln x − ψ(x) < 1 / x bounds u = ln(last × gap).
    low, high = jnp.full_like(gap, -0.7), jnp.full_like(gap, dim * (dim + 3) / 4 + 0.01)
    start = jnp.log((dim * (dim + 1) / 4 + gap / 3) / (1 + gap / 3))
    return divide(jnp.exp(newton(error, (gap,), start, low, jnp.log(high))), gap)


def _excess(a: Array) -> Array:
    """Return a − exp ψ(a), which rises from 0 to ½."""
    return -a * jnp.expm1(-digamma_gap(a))


def inverse_digamma(y: Array) -> Array:
    """Return the a with ψ(a) = y, by a fixed number of Newton's steps from Minka's (2000) start."""
    residual = partial(with_slope, lambda a, y: digamma(a) - y)
    fixed = lax.stop_gradient(y)

    def step(_: int, a: Array) -> Array:
        value, slope = residual(a, fixed)
        return a - value / slope

    start = jnp.where(fixed > -2.22, jnp.exp(fixed) + 0.5, -1 / (fixed + np.euler_gamma))
    return implicit(residual, lax.fori_loop(0, by_precision(y, 4, 6), step, start), (y,))


@jit
def concentration_from_logs(mean_log: Array, slack: Array | None = None) -> Array:
    """Return the Dirichlet's α, on the last axis, from E[ln x].

    With p = exp E[ln x], the total A solves Σ excess(αₖ) − Σp × excess(A) = A (1 − Σp). Unlike Σ αₖ
    = A, that has no term of the size of A to cancel. Pass `slack` = 1 − Σp where it is known better
    than by subtraction.
    """
    mean_log = jnp.moveaxis(mean_log, -1, 0)
    if slack is None:
        largest = jnp.indices(mean_log.shape)[0] == mean_log.argmax(0)
        slack = -jnp.where(largest, jnp.expm1(mean_log), jnp.exp(mean_log)).sum(0)
    slack = nan_unless((slack > 0) & jnp.isfinite(mean_log).all(0), slack)

    def shapes(u: Array, mean_log: Array, slack: Array) -> tuple[Array, Array]:
        total = divide(jnp.exp(u), slack)
        return inverse_digamma(mean_log + digamma(total)), total

    def error(u: Array, mean_log: Array, slack: Array) -> Array:
        a, total = shapes(u, mean_log, slack)
        return (_excess(a).sum(0) - (1 - slack) * _excess(total)) * jnp.exp(-u) - 1

    # With tiny shapes αₖ ≈ 1 / (1 / A − E[ln xₖ]), which puts A above 1 / max |E[ln x]| / 4.
    low, high = jnp.log(slack / -mean_log.min(0) / 4), jnp.log(jnp.full_like(slack, len(mean_log)))
    start = jnp.log((1 / (2 - mean_log / 8)).sum(0) - 1 / (2 - mean_log.max(0) / 8))

    def propose(u: Array) -> tuple[Array, Array]:
        # The slope changes sign far below the root, so the direction comes from the value.
        value, slope = with_slope(error, u, *lax.stop_gradient((mean_log, slack)))
        step = jnp.where(slope < 0, -value / slope, jnp.sign(value) * 8)
        return step, abs(step) < epsilon(u) ** 0.5

    u = bracketed(propose, *lax.stop_gradient((start, low, high)))
    u = implicit(partial(with_slope, error), u, (mean_log, slack))
    return jnp.moveaxis(shapes(u, mean_log, slack)[0], 0, -1)


def mean_log_and_slack(mean: Array, gap: Array) -> tuple[Array, Array]:
    """Return the arguments of `concentration_from_logs`, from E[x] and ln E[x] − E[ln x]."""
    mean = shares(mean)
    log_mean = jnp.where(mean > 0.5, jnp.log1p(-others(mean).clip(max=0.5)), jnp.log(mean))
    return log_mean - gap, -(mean * jnp.expm1(-gap)).sum(-1)


def shape_from_digamma_diff(rise: Array, other: Array) -> Array:
    """Return the a with ψ(a + other) − ψ(a) = rise."""

    def error(u: Array, rise: Array, other: Array) -> Array:
        return jnp.log(divide(digamma_diff(jnp.exp(u), other), rise))

    # The rise is more than ln(1 + other / a), and less than that plus 1 / a.
    low, high = jnp.log(other) - rise - log1mexp(-rise), jnp.log((other + 1) / rise)
    return jnp.exp(newton(error, (rise, other), high - 1, low - 1, high + 1))


def df_from_mean_log_det(mean: Array, dim: int) -> Array:
    """Return the df of the Wishart of scale I that has this E[ln det X]."""
    half = jnp.arange(dim, dtype=mean.dtype) / 2

    def error(u: Array, level: Array) -> Array:
        return digamma(jnp.exp(u)[..., None] + half).mean(-1) - level

    level = mean / dim - math.log(2)
    high = jnp.log(inverse_digamma(level))
    return 2 * jnp.exp(newton(error, (level,), high, high - 40, high + 1)) + (dim - 1)


def log_gap(x: Array, mean: Array) -> Array:
    """Return x / mean − 1 − ln(x / mean), whose mean over the data is ln(mean x) − mean(ln x)."""
    gap = divide(x - mean, mean)
    return deviance(jnp.ones_like(gap), divide(x, mean), gap, log_ratio(x, mean))
