"""Draws of directions."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels import broadcasting, jit
from prmljax.numerics.elementary import any_true, by_precision, epsilon, log_deficit
from prmljax.numerics.linalg.matrices import sum_last
from prmljax.numerics.random.rejection import open_uniform
from prmljax.numerics.reductions.sharding import varying_like
from prmljax.numerics.solvers.quadrature import integrate, legendre
from prmljax.numerics.special.bijections import direction
from prmljax.numerics.special.spherical import resultant


def _polar_angle(key: Array, dim: int, kappa: Array) -> Array:
    """Draw the angle from the mean by Wood's (1994) rejection, in tan(θ / 2), so none cancels."""
    a = (dim - 1) / 2
    b = a / (kappa + jnp.hypot(kappa, a))

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        angle, count = state
        uniforms = open_uniform(jax.random.fold_in(key, count), jnp.stack([kappa] * 3, -1))
        radial, turn, height = jnp.unstack(uniforms, axis=-1)
        # The logit of a Beta(a, a), by Ulrich's (1984) polar method.
        log_rest = jnp.log(radial) / (a - 0.5) if dim > 2 else jnp.full_like(radial, -jnp.inf)
        square = -jnp.expm1(log_rest)
        rest = jnp.exp(log_rest) + square * jnp.sin(math.pi * turn) ** 2
        logit = 2 * jnp.arcsinh(jnp.sqrt(square / rest) * jnp.cos(math.pi * turn))
        odds = b * jnp.exp(logit)
        offset = (1 - b) * jnp.expm1(logit) / (2 * (1 + odds))
        rejected = jnp.log(height) > -2 * a * log_deficit(offset)
        fresh = jnp.where(rejected, jnp.inf, 2 * jnp.arctan(jnp.sqrt(odds)))
        return jnp.where(angle == jnp.inf, fresh, angle), count + 1

    state = varying_like(jnp.full_like(kappa, jnp.inf), key, kappa), jnp.uint32(0)
    angle = lax.while_loop(lambda state: any_true(state[0] == jnp.inf), attempt, state)[0]
    return angle.clip(jnp.finfo(angle.dtype).tiny, math.pi * (1 - epsilon(angle)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _reparameterized(dim: int, angle: Array, kappa: Array) -> Array:
    """Return `angle`, with the derivative in κ that keeps its cdf the same."""
    return angle


@_reparameterized.defjvp
@broadcasting
def _reparameterized_jvp(dim: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Use dθ/dκ = ∫ (cos t − A) p(t) dt / p(θ), from θ into the tail where that has one sign."""
    kappa, angle = primals[1], _reparameterized(dim, *primals)
    complement = resultant(dim, kappa).complement
    widths, nodes = by_precision(kappa, (8, 24), (11, 48))
    reach = widths * lax.rsqrt(jnp.hypot(kappa, dim - 2))
    end = jnp.where(2 * jnp.sin(angle / 2) ** 2 < complement, angle - reach, angle + reach)
    span = lax.stop_gradient(end.clip(0, math.pi)) - angle

    def integrand(u: Array, angle: Array, span: Array, kappa: Array, complement: Array) -> Array:
        middle, chord = angle + u * span / 2, 2 * jnp.sin(u * span / 2)
        change = -kappa * jnp.sin(middle) * chord
        if dim > 2:
            growth = jnp.cos(middle) * chord / jnp.sin(angle)
            change += (dim - 2) * jnp.log1p(growth.clip(epsilon(growth) - 1))
        return (complement - 2 * jnp.sin((angle + u * span) / 2) ** 2) * jnp.exp(change)

    slope = span * integrate(integrand, legendre(nodes), angle, span, kappa, complement)
    return angle, slope * tangents[1]


@jit
def von_mises_fisher_draw(key: Array, loc: Array, kappa: Array) -> Array:
    """Return draws about the unit vector `loc`, reparameterised in κ through the angle's cdf."""
    dim, (first, second) = loc.shape[-1], jax.random.split(key)
    angle = _reparameterized(dim, _polar_angle(first, dim, lax.stop_gradient(kappa)), kappa)
    across = direction(jax.random.normal(second, (*kappa.shape, dim - 1), loc.dtype))
    # A reflection takes the first axis to ±loc, and so the others to directions across it.
    head, rest = loc[..., :1], loc[..., 1:]
    along = sum_last(rest * across)[..., None]
    sign = jnp.where(head < 0, -1, jnp.ones_like(head))
    across = jnp.concatenate([-sign * along, across - rest * (along / (1 + sign * head))], -1)
    return jnp.cos(angle)[..., None] * loc + jnp.sin(angle)[..., None] * across
