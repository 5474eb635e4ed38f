"""Tails and quantiles of the inverse Gaussian, and the mean of its logarithm.

For the mean μ and the shape λ, everything here is in the offset t = ln(x / μ), whose distribution
depends only on `root` = √(λ / μ). With a = √(λ / x), its density is a φ(z) at the Gaussian score
z = a (x − μ) / μ = 2 root sinh(t / 2).
"""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.kernels import jit
from prmljax.numerics.elementary import LOG_2PI, by_precision, divide, log, polynomial
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.quadrature import integrate, legendre
from prmljax.numerics.solvers.roots import bracketed
from prmljax.numerics.special.quantiles import halley, log_levels, miss
from prmljax.numerics.special.tails import Tails

_HUGE = 1e30  # a gap that stands for inf


def _mills_difference(z: Array, gap: Array) -> Array:
    """Return R(z) − R(z + gap) = ∫₀^∞ exp(−zs − s² / 2) (1 − exp(−gap s)) ds, for Mills' ratio R.

    It needs z > −1, and a gap that is `_HUGE`, or no more than 1 + |z|.
    """
    depth, nodes = by_precision(z, (20.0, 20), (42.0, 64))

    def integrand(u: Array, end: Array, z: Array, gap: Array) -> Array:
        s = u * lax.stop_gradient(end)
        return -jnp.exp(-s * (z + s / 2)) * jnp.expm1(-gap * s)

    end = lax.stop_gradient(2 * depth / (z + jnp.hypot(z, math.sqrt(2 * depth))))
    return end * integrate(integrand, legendre(nodes), end, z, gap)


@jit
def inverse_gaussian_tails(z: Array, a: Array) -> Tails:
    """Return the tails at the score z, for a = √(λ / x).

    The textbook's cdf, Φ(z) + exp(2λ / μ) Φ(−w) with w = z + 2a, multiplies an overflow by an
    underflow. It equals φ(z) (R(−z) + R(w)), and the upper tail is φ(z) (R(z) − R(w)).
    """
    z, a = jnp.broadcast_arrays(z, a)
    exponent = z * (z / 2)
    gone, lower = exponent == jnp.inf, (z < 0) & (a > 0.5)
    z, a = jnp.where(gone, 0, z), jnp.where(gone, 1, a)
    cancels = ~lower & (2 * a < 1 + abs(z))
    points = jnp.stack([jnp.where(lower, -z, z), jnp.where(cancels, 0, z + 2 * a)])
    gaps = jnp.stack([jnp.where(cancels, 2 * a, _HUGE), jnp.full_like(a, _HUGE)])
    first, second = _mills_difference(points, gaps)
    log_ratio = log(first + jnp.where(cancels, 0, jnp.where(lower, second, -second)))
    log_near = jnp.where(gone, -jnp.inf, log_ratio - z * (z / 2) - LOG_2PI / 2)
    return Tails(log_near, lower, jnp.log(a) - log_ratio)


def _score(root: Array, t: Array) -> tuple[Array, Array]:
    """Return z and a at the offset t."""
    return 2 * root * jnp.sinh(t / 2), root * jnp.exp(-t / 2)


def offset_of_score(root: Array, z: Array) -> Array:
    """Return the t at which the score is z."""
    return 2 * jnp.arcsinh(z / (2 * root))


def at_offset(root: Array, t: Array) -> tuple[Tails, Array, Array]:
    """Return the tails at t, and the first two derivatives of minus its log density."""
    z, a = _score(root, t)
    w = z + 2 * a
    return inverse_gaussian_tails(z, a), (1 + z * w) / 2, (z * z + w * w) / 4


def offset_log_prob(root: Array, t: Array) -> Array:
    """Return the log density of t."""
    z = _score(root, t)[0]
    return jnp.log(root) - (t + LOG_2PI) / 2 - z * (z / 2)


def offset_residual(t: Array, root: Array, *levels: Array) -> tuple[Array, Array]:
    """Return `miss` at the offset t, for `implicit`."""
    return miss(at_offset(root, t)[0], *levels)


@jit
def offset_quantile(root: Array, p: Array, q: Array) -> Array:
    """Return the t that has the mass p below it, and q = 1 − p above."""
    root, p, q = jnp.broadcast_arrays(root, p, q)
    params = (root, *log_levels(p, q))
    root, log_p, log_q = lax.stop_gradient(params)
    # Neither tail exceeds exp(−z² / 2).
    low = offset_of_score(root, -jnp.sqrt(1 - 2 * log_p))
    high = offset_of_score(root, jnp.sqrt(1 - 2 * log_q))
    start = offset_of_score(root, jnp.sqrt(-2 * log_q) - jnp.sqrt(-2 * log_p))
    t = bracketed(partial(halley, partial(at_offset, root), log_p, log_q), start, low, high)
    return implicit(offset_residual, t, params)


def scaled_exponential_integral(y: Array) -> Array:
    """Return eʸ E₁(y), which at y = 2λ / μ is −E[t].

    Under 1 it comes from the power series, and above as ∫₀^∞ exp(−y (eˢ − 1)) ds.
    """
    depth, nodes, terms = by_precision(y, (18.0, 20, 11), (39.0, 64, 19))
    small, large = jnp.where(y < 1, y, 1), jnp.where(y < 1, 1, y)
    series = [0.0] + [-((-1) ** k) / (k * math.factorial(k)) for k in range(1, terms)]
    by_series = jnp.exp(small) * (polynomial(series, small) - np.euler_gamma - jnp.log(small))

    def integrand(u: Array, end: Array, y: Array) -> Array:
        return jnp.exp(-y * jnp.expm1(u * lax.stop_gradient(end)))

    end = lax.stop_gradient(jnp.log1p(divide(depth, large)))
    return jnp.where(y < 1, by_series, end * integrate(integrand, legendre(nodes), end, large))
