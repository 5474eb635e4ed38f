"""Incomplete gamma and beta functions, and the Gaussian and Student tails, in log form.

The nearer tail is the stable density times an integral of a smooth, falling function that
starts at 1. A fixed Gauss-Legendre rule, stretched to where that function has died out, gives
it for any size of shape, and differentiates under the integral sign.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels import jit
from prmljax.kernels.platforms import must_run
from prmljax.numerics.elementary import (
    LOG_2PI,
    any_in_batch,
    by_precision,
    divide,
    epsilon,
    exp_excess,
    log,
    log1mexp,
    log_deficit,
    polynomial,
    softplus,
)
from prmljax.numerics.linalg.matrices import square_norm
from prmljax.numerics.solvers.quadrature import graded_legendre, integrate, legendre
from prmljax.numerics.special.saddle import (
    beta_log_peak,
    deviance,
    log_gamma_diff,
    log_peak,
    split_deviance,
    stirling,
)

_SMALL_SHAPE = 0.4


class Tails(NamedTuple):
    """One tail of a distribution at a point, known precisely enough to give the other too."""

    log_near: Array
    """The logarithm of that tail, which is usually the smaller."""
    is_lower: Array
    """Whether it is P(X ≤ x), and not P(X > x)."""
    log_hazard: Array | float = math.nan
    """ln(density / tail), in the variable that quantiles are solved in."""
    edge: Array | float = 0.0
    """An array of zeros that carries the tail's derivative where the tail itself is 0."""

    def flipped(self, where: Array | bool = True) -> "Tails":
        """Return the tails of −X, whose `cdf` is P(X > x); or of X itself, where not `where`."""
        return self._replace(is_lower=self.is_lower ^ where)

    def fixed(self, zero: Array, one: Array) -> "Tails":
        """Return the same, except that the cdf is exactly 0 where `zero`, and 1 where `one`."""
        return Tails(
            jnp.where(zero | one, -jnp.inf, self.log_near),
            (self.is_lower | zero) & ~one,
            edge=jnp.where(zero | one, jnp.zeros_like(self.log_near), self.edge),
        )

    def cdf(self) -> Array:
        near = jnp.exp(self.log_near) + self.edge
        return jnp.where(self.is_lower, near, -jnp.expm1(self.log_near) - self.edge)

    def log_cdf(self) -> Array:
        return jnp.where(self.is_lower, self.log_near, log1mexp(self.log_near) - self.edge)


def _decay_integral(slope: Array, c: Array, k: Array, rho: Array | None = None) -> Array:
    """Return ∫₀^∞ exp(−slope s − c (s − w) − k (z − ln(1 + z))) ds.

    Here w = 1 − e⁻ˢ, and z is ρw, or s if there is no ρ.
    """
    depth, rule = by_precision(slope, (20.0, (14, 2.0)), (42.0, (32, 3.0)))

    def integrand(u: Array, end: Array, slope: Array, c: Array, k: Array, *rho: Array) -> Array:
        s = u * lax.stop_gradient(end)
        excess = exp_excess(-s)
        z = rho[0] * (s - excess) if rho else s
        return jnp.exp(-(slope * s + c * excess + k * log_deficit(z)))

    # To about a tenth, the exponent is −slope s − bend λs² / (2 + λs), where λ is `scale`. The rule
    # ends where that reaches −depth, which is the root of a quadratic.
    params = (slope, c, k) if rho is None else (slope, c, k, rho)
    slope, c, k, rho = lax.stop_gradient((slope, c, k, rho))
    bend, scale = (c + k, 1.0) if rho is None else (c, 1 + rho)
    linear = slope - depth / 2 * scale
    root = jnp.hypot(linear, jnp.sqrt(2 * depth * scale) * jnp.sqrt(slope + bend))
    end = 2 * depth / (linear + root)
    return end * integrate(integrand, graded_legendre(*rule), end, *params)


def _redo_for_small_shape(
    log_near: Array, use: Array, a: Array, b: Array | None, x: Array, log_x: Array
) -> Array:
    """Redo the log lower tail where the shape `a` is small. `b` is None for the Gamma.

    That tail is then 1 − O(a), and its complement needs every term to be a multiple of `a`.
    """
    nodes = by_precision(a, 20, 64)

    def integrand(u: Array, a: Array, x: Array, b: Array | None = None) -> Array:
        # The tail is xᵃ / (a B) × (1 + a ∫ vᵃ⁻¹ ((1 − xv)ᵇ⁻¹ − 1) dv). v = u⁶ smooths the start.
        point = x * u**6
        power = -point if b is None else (b - 1) * jnp.log1p(-point)
        return 6 * jnp.exp((6 * a - 1) * jnp.log(u)) * jnp.expm1(power)

    def redo() -> Array:
        shape, point = jnp.where(use, a, _SMALL_SHAPE), jnp.where(use, x, 0)
        rest = integrate(integrand, legendre(nodes), shape, point, *([] if b is None else [b]))
        if b is None:
            log_scale = -log_gamma_diff(jnp.ones_like(a), shape)
        else:
            rises = log_gamma_diff(jnp.stack([b + 1, jnp.ones_like(b)]), shape)
            log_scale = rises[0] - rises[1] - jnp.log1p(divide(shape, b))
        return jnp.where(use, shape * log_x + log_scale + jnp.log1p(shape * rest), log_near)

    return lax.cond(must_run(any_in_batch(use)), redo, lambda: log_near)


@jit(static_argnames="whole")
def gamma_tails(
    a: Array, m: Array, gap: Array | None = None, log_m: Array | None = None, *, whole: bool = False
) -> Tails:
    """Return the tails of a Gamma(a, 1) at m ≥ 0. `gap` and `log_m` are as for `deviance`.

    `whole` says that the shape is a whole number, so the program needs no branch for a small one.
    """
    gap, log_m = (m - a if gap is None else gap), (log(m) if log_m is None else log_m)
    a, m, gap, log_m = jnp.broadcast_arrays(a, m, gap, log_m)
    lower = gap <= 1
    end = (log_m == -jnp.inf) | (m == jnp.inf)
    edge = jnp.where(end & lower & (a == 1), m, 0)
    m, gap, log_m = jnp.where(end, 1, m), jnp.where(end, 1, gap), jnp.where(end, 0, log_m)

    # Below, the variable is m e⁻ˢ, after one integration by parts that lifts the shape over 1.
    # Above, it is m (1 + s).
    integral = _decay_integral(
        jnp.where(lower, 1 - gap, 1 + gap),
        jnp.where(lower, m, 0),
        jnp.where(lower, 0, a - 1),
    )
    log_hazard = -jnp.log(jnp.where(lower, divide(1 + m * integral, a), integral))
    log_near = log_peak(a) - deviance(a, m, gap, log_m) - log_hazard
    if not whole:
        log_near = _redo_for_small_shape(log_near, lower & (a < _SMALL_SHAPE), a, None, m, log_m)
    return Tails(jnp.where(end, -jnp.inf, log_near), lower, log_hazard, edge)


def ordered(keep: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Return (first, second) where `keep`, and otherwise the two exchanged."""
    return jnp.where(keep, first, second), jnp.where(keep, second, first)


def _beta_mills_ratio(a: Array, b: Array, odds: Array, slope: Array) -> Array:
    """Return I_x(a, b) over the density of logit x, for `odds` = x / (1 − x) ≤ (a + 1) / (b + 1).

    `slope` is a + 1 − (b − 1) × odds, which the caller has in a form that does not cancel.
    """
    # The variable is x e⁻ˢ, after one integration by parts that lifts the shape over 1.
    integral = _decay_integral(slope, (b - 1) * odds, b - 1, odds)
    return divide(1 + (a + b) * (odds * integral), a)


def beta_lower_tail(
    a: Array, b: Array, odds: Array, slope: Array, log_x: Array, log_density: Array, whole: bool
) -> tuple[Array, Array]:
    """Return ln I_x(a, b) and the log hazard, given the log density of logit x.

    `odds` and `slope` are as for `_beta_mills_ratio`, and `whole` as for `gamma_tails`.
    """
    log_hazard = -jnp.log(_beta_mills_ratio(a, b, odds, slope))
    log_near, x = log_density - log_hazard, divide(odds, 1 + odds)
    if not whole:
        log_near = _redo_for_small_shape(log_near, a < _SMALL_SHAPE, a, b, x, log_x)
    return log_near, log_hazard


@jit(static_argnames="whole")
def beta_tails(a: Array, b: Array, x: Array, y: Array, *logs: Array, whole: bool = False) -> Tails:
    """Return the tails of a Beta(a, b) at x = 1 − y. Pass ln x and ln y if they may underflow."""
    peak, gap = beta_log_peak(a, b), b * x - a * y
    lower = gap <= y - x
    log_x, log_y = ordered(lower, *(logs or (log(x), log(y))))
    (a, b), (x, y), gap = ordered(lower, a, b), ordered(lower, x, y), jnp.where(lower, gap, -gap)
    end = log_x == -jnp.inf
    log_x = jnp.where(end, -1, log_x)

    log_density = peak - split_deviance(a, b, x, y, log_x, log_y, gap)
    odds, slope = divide(x, y), divide(1 - gap, y)
    log_near, log_hazard = beta_lower_tail(a, b, odds, slope, log_x, log_density, whole)
    edge = jnp.where(end & (a == 1), b * x, 0)
    return Tails(jnp.where(end, -jnp.inf, log_near), lower, log_hazard, edge)


@jit
def normal_tails(z: Array) -> Tails:
    """Return the standard Gaussian's tails: by erfc, and far out by the series of Mills' ratio."""
    lower = z < 0
    size = jnp.where(lower, -z, z)
    start, terms = by_precision(z, (9.0, 7), (20.0, 12))
    far = size > start
    t = jnp.where(far, size, start)
    series = [math.prod(range(-1, -2 * k, -2)) for k in range(terms)]
    mills = divide(polynomial([float(c) for c in series], divide(1.0, t) ** 2), t)
    body = lax.erfc(jnp.where(far, 0, size) / math.sqrt(2)) / 2
    exponent = jnp.where(far, t * (t / 2) + LOG_2PI / 2, 0)
    return Tails(jnp.log(jnp.where(far, mills, body)) - exponent, lower)


def finite_df(df: Array) -> Array:
    """Cap the degrees of freedom where no float can tell the Student t from the Gaussian."""
    return jnp.minimum(df, epsilon(df) ** -1.5)


@jit
def student_log_density(df: Array, z: Array, dim: Array | None = None) -> Array:
    """Return the standard t's log density at vectors z, of which `dim` count; the rest are 0."""
    gaussian = df == jnp.inf
    a = jnp.where(gaussian, 1, df) / 2
    half = jnp.asarray(z.shape[-1] if dim is None else dim, df.dtype) / 2
    square = square_norm(z)
    inside = gaussian | (square < df)
    # Inside, the Gaussian's exponent plus a correction keeps the derivative in df exact.
    # Outside, the square may overflow.
    energy = jnp.where(inside, square, 0) / 2
    u = divide(jnp.where(gaussian, 0, energy), a)
    unit = lax.stop_gradient(abs(z).max(-1, keepdims=True).clip(1))
    log_square = 2 * jnp.log(unit[..., 0]) + jnp.log(jnp.where(inside, 1, square_norm(z / unit)))
    outer = (a + half) * softplus(log_square - jnp.log(2 * a))
    bend = jnp.where(inside, a * log_deficit(u) - half * jnp.log1p(u), -outer)
    h = divide(half, a)
    scale = (half - 0.5) * jnp.log1p(h) - a * log_deficit(h) + stirling(a + half) - stirling(a)
    return jnp.where(gaussian, 0, scale + bend) - energy - half * LOG_2PI


@jit
def student_tails(df: Array, z: Array) -> Tails:
    """Return the standard Student t's tails. z² / (df + z²) is a Beta(½, df / 2)."""
    largest = jnp.finfo(z.dtype).max / 4  # a finite value over a small scale can overflow
    df, z = jnp.broadcast_arrays(df, z.clip(-largest, largest))
    log_density = student_log_density(df, z[..., None])
    df, half = finite_df(df), jnp.full_like(df, 0.5)
    root = jnp.sqrt(df)
    inside = abs(z) < root
    small = divide(*ordered(inside, z, root)) ** 2
    x, y = ordered(inside, small / (1 + small), 1 / (1 + small))
    gap = (df * x - y) / 2
    central = gap <= y - x
    x, y = ordered(central, x, y)
    slope = divide(1 - jnp.where(central, gap, -gap), y)
    ratio = _beta_mills_ratio(*ordered(central, half, df / 2), divide(x, y), slope)
    # The central mass is a multiple of z, not of |z|, so that it is smooth through 0.
    middle = 0.5 + jnp.where(central, z, 0) * jnp.exp(log_density) * ratio / 2
    log_mills = jnp.log(jnp.where(central, middle, abs(z) * (ratio / 2)))
    log_near = log_mills + jnp.where(central, 0, log_density)
    log_hazard = jnp.where(central, log_density, 0) - log_mills
    return Tails(log_near, central | (z < 0), log_hazard)
