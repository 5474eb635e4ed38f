"""The density, the tails and the quantiles of a von Mises centred at 0."""

import math
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels import jit
from prmljax.numerics.elementary import LOG_2PI, by_precision, log
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.quadrature import integrate, legendre
from prmljax.numerics.solvers.roots import bracketed
from prmljax.numerics.special.quantiles import halley, log_levels, miss, normal_quantile
from prmljax.numerics.special.spherical import log_scaled_mean
from prmljax.numerics.special.tails import Tails


def wrap(angle: Array, slack: Array | float = 0.0) -> Array:
    """Return the same angle in [−π, π]. One within `slack` of that range stays on its side."""
    turns = jnp.where(abs(angle) <= math.pi + slack, 0, jnp.round(angle / math.tau))
    wrapped = angle - turns * math.tau
    return jnp.where(abs(wrapped) > math.pi, jnp.sign(wrapped) * math.pi, wrapped)


def von_mises_log_density(kappa: Array, angle: Array) -> Array:
    # κ (cos θ − 1) as a square, since the cosine rounds to 1 where a large κ has its mass.
    return -2 * kappa * jnp.sin(angle / 2) ** 2 - log_scaled_mean(2, kappa) - LOG_2PI


@jit
def von_mises_tails(kappa: Array, angle: Array) -> Tails:
    """Return the tails at an angle in [−π, π], by quadrature of the density beyond it."""
    kappa, angle = jnp.broadcast_arrays(kappa, angle)
    lower = angle < 0
    size = jnp.where(lower, -angle, angle)
    depth, nodes = by_precision(kappa, (18.0, 24), (39.0, 64))

    def integrand(u: Array, end: Array, kappa: Array, size: Array) -> Array:
        return jnp.exp(-2 * kappa * jnp.sin(size + u * end / 2) * jnp.sin(u * end / 2))

    # The integral ends at π, or sooner where sin²(θ / 2) has risen by depth / 2κ.
    rise, sine, cosine = depth / (2 * kappa), jnp.sin(size / 2), jnp.cos(size / 2)
    turn = rise / (jnp.sqrt(sine**2 + rise) * cosine + jnp.sqrt(cosine**2 - rise) * sine)
    sooner = lax.stop_gradient(2 * jnp.arcsin(turn.clip(max=1)))
    end = jnp.where(rise < cosine**2, sooner, math.pi - size)
    log_hazard = -log(end * integrate(integrand, legendre(nodes), end, kappa, size))
    log_density = von_mises_log_density(kappa, size)
    edge = jnp.where(end == 0, end * jnp.exp(log_density), 0)
    return Tails(log_density - log_hazard, lower, log_hazard, edge)


def von_mises_residual(angle: Array, kappa: Array, *levels: Array | float) -> tuple[Array, Array]:
    """Return `miss` at an angle, for `implicit`."""
    inner = math.pi * (1 - float(jnp.finfo(angle.dtype).eps))
    return miss(von_mises_tails(kappa, angle.clip(-inner, inner)), *levels)


def _at_angle(kappa: Array, angle: Array) -> tuple[Tails, Array, Array]:
    return von_mises_tails(kappa, angle), kappa * jnp.sin(angle), kappa * jnp.cos(angle)


@jit
def von_mises_quantile(kappa: Array, p: Array, q: Array) -> Array:
    """Return the quantile by Halley's method, from the uniform's or the Gaussian's."""
    kappa, p, q = jnp.broadcast_arrays(kappa, p, q)
    params = (kappa, *log_levels(p, q))
    kappa, p, q = lax.stop_gradient((kappa, p, q))
    tail, inner = jnp.minimum(p, q), math.pi * (1 - float(jnp.finfo(p.dtype).eps))
    uniform = (math.tau * tail - math.pi).clip(-inner)
    sine = normal_quantile(tail, 1 - tail) * lax.rsqrt(4 * kappa + 1e-9)
    gaussian = 2 * jnp.arcsin(sine.clip(-1))
    levels = log_levels(tail, 1 - tail)
    start, ends = jnp.maximum(uniform, gaussian), (jnp.full_like(p, -inner), jnp.ones_like(p))
    angle = bracketed(partial(halley, partial(_at_angle, kappa), *levels), start, *ends)
    return implicit(von_mises_residual, jnp.where(p < q, angle, -angle), params)
