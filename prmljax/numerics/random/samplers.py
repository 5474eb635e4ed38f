"""Exact draws at any parameter size. One draw is made for each element of the parameters.

Random bits are asked for with the parameters' axes first, so that padding those changes no draw.
Every acceptance test is written so that NaN is accepted: a bad parameter ends the loop.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels import jit
from prmljax.numerics.elementary import (
    any_true,
    by_precision,
    computed_once,
    divide,
    epsilon,
    log_ratio,
    polynomial,
    sigmoid,
    times_exp,
)
from prmljax.numerics.random.rejection import open_uniform, rejection
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.special.circular import von_mises_residual
from prmljax.numerics.special.inverse_gaussian import offset_of_score, offset_residual
from prmljax.numerics.special.quantiles import beta_point, gamma_residual
from prmljax.numerics.special.saddle import binomial_log_peak, poisson_log_pmf, split_deviance

_INVERT_BELOW = 10  # the mean under which counts are drawn by inversion


def keep_positive(x: Array) -> Array:
    """Move a draw that underflowed or overflowed to the nearest positive, finite float."""
    info = jnp.finfo(x.dtype)
    return jnp.where(x < info.tiny, info.tiny, jnp.where(x > info.max, info.max, x))


def _propose_gamma(u: Array, v: Array, a: Array) -> tuple[Array, Array]:
    """Propose ln(x / a) as Marsaglia and Tsang (2000) do, with a test that does not cancel."""
    lift = jnp.where(a < 1, 2 / 3, jnp.full_like(a, -1 / 3))
    d = a + lift
    w = lax.erf_inv(2 * below_one(u.clip(epsilon(u) / 2)) - 1) * lax.rsqrt(4.5 * d)
    # ln(1 + w) less its Taylor series up to the cube.
    series = [(-1) ** (k + 1) / k for k in range(4, by_precision(a, 11, 20))]
    direct = jnp.log1p(w) - w * (1 - w * (0.5 - w / 3))
    slack = jnp.log(v) - 3 * d * jnp.where(abs(w) < 0.125, w**4 * polynomial(series, w), direct)
    # Given acceptance, exp(slack) is a fresh uniform, which takes a shape a + 1 down to a.
    offset = jnp.log1p(lift / a) + 3 * jnp.log1p(w) + jnp.where(a < 1, slack / a, 0)
    return offset, (w <= -1) | (slack > 0)


@jit(static_argnames="pair")
def gamma_offset_draw(key: Array, a: Array, pair: bool = False) -> Array:
    """Return ln(x / a) for x a draw of Gamma(a, 1), reparameterised in `a` through the cdf."""
    return implicit(gamma_residual, rejection(_propose_gamma, key, a, pair=pair), (a,))


def exponential_draw(key: Array, like: Array) -> Array:
    """Return standard exponential draws. A coin picks the half, so both ends stay fine."""
    u, coin = jnp.unstack(open_uniform(key, jnp.stack([like, like], -1)), axis=-1)
    return -jnp.where(coin < 0.5, jnp.log(u / 2), jnp.log1p(-u / 2))


def gamma_draw(key: Array, a: Array, rate: Array) -> Array:
    return keep_positive(times_exp(divide(a, rate), gamma_offset_draw(key, a)))


def beta_draw(key: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """Return a draw x of Beta(a, b), and 1 − x, each to full relative precision."""
    offsets = gamma_offset_draw(key, jnp.stack([a, b]), pair=True)
    return beta_point(a, b, offsets[0] - offsets[1])


def inverse_gaussian_offset_draw(key: Array, root: Array) -> Array:
    """Return ln(x / μ) for inverse Gaussian draws, reparameterised in `root` = √(λ / μ).

    The square of the score is χ² with one degree of freedom, and a coin picks its sign (Michael,
    Schucany and Haas 1976).
    """
    fixed = lax.stop_gradient(root)
    u, coin = jnp.unstack(open_uniform(key, jnp.stack([fixed, fixed], -1)), axis=-1)
    below = offset_of_score(fixed, jax.scipy.special.ndtri(u / 2))
    return implicit(offset_residual, jnp.where(coin < sigmoid(below), -below, below), (root,))


def below_one(x: Array) -> Array:
    """Move a draw that has rounded to 1 down to the float before it."""
    top = 1 - epsilon(x) / 2
    return jnp.where(x > top, top, x)


def _by_inversion(key: Array, first: Array, ratio: Callable[[Array], Array]) -> Array:
    """Draw a count of small mean by inversion, from P(0) and the ratios P(k + 1) / P(k).

    The tail is summed downwards from where it is negligible, so that rare counts keep their
    probabilities instead of drowning in the rounding of a cdf near 1.
    """
    level = open_uniform(key, first)

    def up(state: tuple) -> tuple:
        k, mass, go = state
        after = mass * ratio(k)
        go &= (after > level * epsilon(level)) | (after > mass)
        return jnp.where(go, k + 1, k), jnp.where(go, after, mass), go

    def down(state: tuple) -> tuple:
        k, mass, tail = state
        go = (tail < level) & (k > 0)
        mass = jnp.where(go, mass / ratio(k - 1), 0)
        return jnp.where(go, k - 1, k), mass, tail + mass

    start = jnp.zeros_like(first), first, jnp.ones_like(first, bool)
    k, mass, _ = lax.while_loop(lambda s: any_true(s[2]), up, start)
    return lax.while_loop(lambda s: any_true((s[2] < level) & (s[0] > 0)), down, (k, mass, mass))[0]


def _transformed_proposal(
    u: Array, v: Array, mean: Array, shift: float, a: Array, b: Array
) -> tuple[Array, Array, Array]:
    """Return a count, mean − count and ln(uniform × envelope), as Hörmann (1993) proposes."""
    u = computed_once(u - 0.5)  # or each of its many readers would hash the random bits again
    edge = (0.5 - abs(u)).clip(1e-8)
    whole = jnp.floor(mean)  # kept apart, or a large mean would round the step
    step = jnp.floor((2 * a / edge + b) * u + (mean - whole + shift))
    height = jnp.log(v / (a / edge**2 + b))
    return whole + step, mean - whole - step, height


def _propose_poisson(u: Array, v: Array, rate: Array) -> tuple[Array, Array]:
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    k, gap, height = _transformed_proposal(u, v, rate, 0.43, 0.02483 * b - 0.059, b)
    height += jnp.log(1.1239 + 1.1328 / (b - 3.4))
    return k, (k < 0) | (height > poisson_log_pmf(k, rate, gap))


@jit
def poisson_draw(key: Array, rate: Array) -> Array:
    """Return draws by inversion for a small rate, and otherwise by transformed rejection."""
    rate = lax.stop_gradient(rate)
    first, second = jax.random.split(key)
    small = rate < _INVERT_BELOW
    low = jnp.where(small, rate, 0)
    inverted = _by_inversion(first, jnp.exp(-low), lambda k: low / (k + 1))
    return jnp.where(small, inverted, rejection(_propose_poisson, second, rate.clip(_INVERT_BELOW)))


def _propose_binomial(u: Array, v: Array, n: Array, p: Array) -> tuple[Array, Array]:
    """Propose a count for p ≤ ½, and test it against the probability of the mode."""
    mean = n * p
    spread = jnp.sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * spread
    k, gap, height = _transformed_proposal(u, v, mean, 0.5, 0.0248 * b + 0.01 * p - 0.0873, b)
    mode = jnp.floor(mean + p)
    ks, gaps = jnp.stack([k, mode]), jnp.stack([gap, mean - mode])
    log_pmf = binomial_log_peak(ks, n[None] - ks)
    log_pmf -= split_deviance(ks, n[None] - ks, p[None], 1 - p[None], gap=gaps)
    height += log_ratio((2.83 * b + 5.1) * spread, b)
    return k, (k < 0) | (k > n) | (height > log_pmf[0] - log_pmf[1])


@jit
def binomial_draw(key: Array, n: Array, p: Array, q: Array) -> Array:
    """Return draws of Binomial(n, p), given q = 1 − p too."""
    n, p, q = lax.stop_gradient(jnp.broadcast_arrays(n, p, q))
    first, second = jax.random.split(key)
    rare = jnp.minimum(p, q)
    small = n * rare < _INVERT_BELOW
    low = jnp.where(small, rare, 0)
    none = jnp.exp(n * jnp.log1p(-low))
    inverted = _by_inversion(first, none, lambda k: (n - k) / (k + 1) * (low / (1 - low)))
    large = jnp.where(small, 100, n), jnp.where(small, 0.5, rare)
    k = jnp.where(small, inverted, rejection(_propose_binomial, second, *large))
    return jnp.where(p > q, n - k, k)


def _propose_von_mises(u: Array, v: Array, kappa: Array) -> tuple[Array, Array]:
    """Propose as Best and Fisher (1979) do, but in tan(θ / 2), so that nothing cancels."""
    least = 0.5 + 0.25 / (jnp.hypot(kappa, 0.5) + kappa)
    tangent = jnp.sqrt(least / (least + 2 * kappa)) * jnp.tan(math.pi * (u - 0.5))
    c = least + 2 * kappa / (1 + tangent**-2)
    return 2 * jnp.arctan(tangent), v > c * jnp.exp(1 - c)


@jit
def von_mises_draw(key: Array, kappa: Array) -> Array:
    """Return draws about the angle 0, reparameterised in κ through the cdf."""
    return implicit(von_mises_residual, rejection(_propose_von_mises, key, kappa), (kappa,))
