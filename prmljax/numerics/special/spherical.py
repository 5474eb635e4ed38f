"""The normaliser of a von Mises-Fisher in D dimensions, and its mean resultant length.

With ν = D / 2 − 1, the mean of exp(κ cos θ) over the sphere is Γ(ν + 1) (2 / κ)^ν I_ν(κ). Where ν
and κ are both small it is a power series. Elsewhere it is Debye's expansion (DLMF 10.41.3), which
for a known ν is one polynomial in 1 / √(ν² + κ²). The von Mises is the case D = 2, for which the
derivatives of JAX's `i0e` would be wrong at 0, and would cancel at a large κ.
"""

import math
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.kernels import broadcasting, jit
from prmljax.numerics.elementary import by_precision, divide, nan_unless, polynomial
from prmljax.numerics.linalg.matrices import square_norm
from prmljax.numerics.solvers.quadrature import integrate, legendre
from prmljax.numerics.solvers.roots import newton


def log_area(dim: int) -> float:
    """Return the log area of the unit sphere in `dim` dimensions."""
    return math.log(2) + dim * math.log(math.pi) / 2 - math.lgamma(dim / 2)


def _limit(like: Array) -> int:
    """Return the ν or κ from which Debye's expansion is precise."""
    return by_precision(like, 10, 20)


def _power_series(order: float, square: Array) -> Array:
    """Return Γ(ν + 1) (2 / κ)^ν I_ν(κ), from κ². That is scaled, or coefficients underflow."""
    limit, terms = _limit(square), by_precision(square, 18, 38)
    factors = [limit**2 / (4 * k * (k + order)) for k in range(1, terms)]
    return polynomial(np.cumprod([1, *factors]).tolist(), square / limit**2)


@cache
def _debye(dim: int, limit: int) -> tuple[float, list[float]]:
    """Return r = max(ν, `limit`), and the coefficients of Σ u_k(ν / s) / ν^k in powers of r / s."""
    order = Fraction(dim - 2, 2)
    radius, negligible = max(order, Fraction(limit)), math.exp(-2 * limit)
    u, total = {0: Fraction(1)}, np.zeros(5 * limit, object)
    for k in range(3 * limit // 2):
        terms = {n: c * order ** (n - k) / radius**n for n, c in u.items()}
        if sum(map(abs, terms.values())) < negligible and k > 2:
            break
        total[list(terms)] += list(terms.values())
        after = dict.fromkeys(range(k + 1, 3 * k + 4, 2), Fraction(0))
        for n, c in u.items():  # DLMF 10.41.9
            after[n + 1] += c * (Fraction(n, 2) + Fraction(1, 8 * (n + 1)))
            after[n + 3] -= c * (Fraction(n, 2) + Fraction(5, 8 * (n + 3)))
        u = after
    last = np.flatnonzero(abs(total) > negligible)[-1]
    return float(radius), [float(c) for c in total[: max(last, 2) + 1]]


def _split(dim: int, kappa: Array) -> tuple[Array, Array, Array, Array]:
    """Return where the power series serves, the κ for it, the κ for Debye's, and √(ν² + κ²)."""
    order, limit = dim / 2 - 1, _limit(kappa)
    small = kappa < (limit if order < limit else -1)
    far = jnp.where(small, limit, kappa)
    return small, jnp.where(small, kappa, 0), far, jnp.hypot(far, order) if order else far


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@jit(static_argnums=0)
def log_scaled_mean(dim: int, kappa: Array) -> Array:
    """Return the logarithm of the mean of exp(κ (cos θ − 1)) over the sphere."""
    order, (radius, series) = dim / 2 - 1, _debye(dim, _limit(kappa))
    small, near, far, s = _split(dim, kappa)
    correction = polynomial(series, divide(radius, s))
    if order < _limit(kappa):
        constant = math.lgamma(order + 1) + order * math.log(2) - math.log(2 * math.pi) / 2
        value = order**2 / (s + far) - order * jnp.log(order + s) + constant if order else constant
        inner = _power_series(order, near * near) * jnp.exp(-near)
        outer = jnp.where(small, jnp.zeros_like(s), value)
        return outer + jnp.log(jnp.where(small, inner, correction / jnp.sqrt(s)))
    # The value at 0 is taken out of each term, as it is far larger than what is left.
    growth = far / (s + order) * (far / order)
    value = -2 * order * far / (s + far + order) - order * jnp.log1p(growth / 2)
    return value - jnp.log1p(growth) / 2 + jnp.log(correction / sum(series))


@log_scaled_mean.defjvp
@broadcasting
def _log_scaled_mean_jvp(dim: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return log_scaled_mean(dim, *primals), -resultant(dim, *primals).complement * tangents[0]


def log_mean_of_norm(eta: Array) -> Array:
    """Return the logarithm of the mean of exp(ηᵀx) over the sphere, smooth at the origin."""
    dim, square = eta.shape[-1], square_norm(eta)
    order, limit = dim / 2 - 1, _limit(eta)
    if order < limit:
        small, unit = square < 1, lax.stop_gradient(abs(eta).max(-1).clip(1))  # η² may overflow
        kappa = unit * jnp.sqrt(jnp.where(small, 1, square_norm(eta / unit[..., None])))
        near = jnp.log(_power_series(order, jnp.where(small, square, 0)))
        return jnp.where(small, near, log_scaled_mean(dim, kappa) + kappa)
    series = _debye(dim, limit)[1]
    growth = square / (order * (jnp.sqrt(square + order**2) + order))
    value = order * (growth - jnp.log1p(growth / 2)) - jnp.log1p(growth) / 2
    return value + jnp.log(polynomial(series, 1 / (1 + growth)) / sum(series))


class Resultant(NamedTuple):
    """The mean resultant length, in three forms that each have their full relative precision."""

    length: Array
    """A = E[cos θ] = I_{ν+1}(κ) / I_ν(κ) (PRML 2.186)."""
    complement: Array
    """1 − A."""
    ratio: Array
    """A / κ."""


@jit(static_argnums=0)
def resultant(dim: int, kappa: Array) -> Resultant:
    order, (radius, series) = dim / 2 - 1, _debye(dim, _limit(kappa))
    small, near, far, s = _split(dim, kappa)
    v = divide(radius, s)
    bend = polynomial([(n + 0.5) * c for n, c in enumerate(series)], v) / polynomial(series, v)
    bend = divide(bend, s)
    ratio = divide(1.0, order + s) - divide(bend, s)
    complement = divide(order + divide(order**2, s + far), order + s) + divide(far, s) * bend
    if order < _limit(kappa):
        inner = _power_series(order + 1, near * near) / (dim * _power_series(order, near * near))
        ratio = jnp.where(small, inner, ratio)
        complement = jnp.where(small, 1 - near * inner, complement)
    return Resultant(jnp.where(complement < 0.5, 1 - complement, kappa * ratio), complement, ratio)


@jit(static_argnums=0)
def concentration_from_resultant(dim: int, length: Array, complement: Array) -> Array:
    """Return the κ that has this A and 1 − A. It is D − 1 to D times A / (1 − A²)."""
    zero = length == 0
    length = jnp.where(zero, 0.5, length)
    complement = nan_unless(complement > 0, jnp.where(zero, 0.5, complement))

    def kappa(u: Array, length: Array, complement: Array) -> Array:
        return dim * jnp.exp(u) * divide(length, complement * (1 + length))

    def gap(u: Array, length: Array, complement: Array) -> Array:
        own = resultant(dim, kappa(u, length, complement))
        return jnp.log(divide(own.length, length) * divide(complement, own.complement))

    start, least = jnp.log1p(-(length**2) / dim), math.log1p(-1 / dim) - 0.01
    u = newton(gap, (length, complement), start, 0 * complement + least, 0 * complement + 0.01)
    return jnp.where(zero, 0, kappa(u, length, complement))


@jit(static_argnums=0)
def concentration_divergence(dim: int, own: Array, other: Array) -> Array:
    """Return the KL between two concentrations about one direction, ∫ (A(κ) − A(own)) dκ."""
    step, (length, complement, _) = other - own, resultant(dim, own)
    close = 2 * abs(step) < jnp.hypot(jnp.minimum(own, other), dim / 2 + 1)

    def rise(u: Array, start: Array, step: Array, length: Array, complement: Array) -> Array:
        at = resultant(dim, start + u * step)
        return jnp.where(length < complement, at.length - length, complement - at.complement)

    rule = legendre(by_precision(own, 5, 10))
    near = step * integrate(rise, rule, own, jnp.where(close, step, 0), length, complement)
    far = log_scaled_mean(dim, other) - log_scaled_mean(dim, own) + step * complement
    return jnp.where(close, near, far)
