"""The Stirling remainder and the deviance, and the log densities built from them.

ln Γ(a) is about a ln a, so a difference of `gammaln`s loses a ln a × ε. In the saddle-point
form (Loader 2000, "Fast and accurate computation of binomial probabilities") the large parts
cancel on paper, and what is left is of the size of the result.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.kernels import jit
from prmljax.numerics.elementary import (
    LOG_2PI,
    atanh_excess,
    by_precision,
    divide,
    log,
    log_deficit,
    log_growth,
    log_ratio,
    polynomial,
    times_log,
    with_partials,
)

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)


def _stirling_terms(x: Array) -> tuple[int, tuple[float, ...]]:
    """Return the least x at which Stirling's series is precise, and its Bernoulli numbers."""
    least, terms = by_precision(x, (4, 5), (10, 9))
    return least, _BERNOULLI[:terms]


def _with_divided_difference(series: list[float], x: Array, y: Array) -> tuple[Array, Array]:
    """Return P(x) and (P(x) − P(y)) / (x − y) for P = Σ series[k] xᵏ, by Horner's rule."""
    value, slope = jnp.full_like(x, series[-1]), jnp.zeros_like(x)
    for coefficient in series[-2::-1]:
        value, slope = value * x + coefficient, slope * y + value
    return value, slope


def _shift(x: Array) -> tuple[int, tuple[float, ...], Array, Array, Array]:
    """Move small arguments up by a whole number of steps, to where Stirling's series converges.

    It returns that number, the series' Bernoulli numbers, where x is small, x there and 1
    elsewhere, and the reciprocal of the moved x.
    """
    steps, numbers = _stirling_terms(x)
    small = x < steps
    low = jnp.where(small, x, 1)
    return steps, numbers, small, low, divide(1.0, jnp.where(small, x + steps, x))


@jit  # a closed-form derivative would compile sooner, but slows `empirical_bayes` by a fifth
def stirling_slope(x: Array) -> Array:
    """Return δ′(x) = ψ(x) − ln x + 1 / 2x."""
    steps, numbers, small, low, r = _shift(x)
    series = -r * r * polynomial([b / (2 * k) for k, b in enumerate(numbers, 1)], r * r)
    inverse = divide(1.0, low)
    top, bottom = jnp.ones_like(low), low + 1  # Σ 1 / (low + j) as one quotient, so one kernel
    for j in range(2, steps):
        top, bottom = top * (low + j) + bottom, bottom * (low + j)
    harmonic = top / bottom + (r + inverse) / 2
    return series + jnp.where(small, jnp.log(1 + steps * inverse) - harmonic, 0)


@with_partials(lambda t, x: t * stirling_slope(x))
def stirling(x: Array) -> Array:
    """Return δ(x) = ln Γ(x) − (x − ½) ln x + x − ½ ln 2π, for x > 0."""
    steps, numbers, small, low, r = _shift(x)
    series = r * polynomial([b / (2 * k * (2 * k - 1)) for k, b in enumerate(numbers, 1)], r * r)
    product = math.prod(((low + j) * r for j in range(1, steps)), start=math.exp(steps))
    return series - jnp.where(small, (low + 0.5) * jnp.log(low * r) + jnp.log(product), 0)


def digamma_gap(x: Array) -> Array:
    """Return ln x − ψ(x), to full relative precision."""
    return divide(0.5, x) - stirling_slope(x)


@jit
def trigamma_gap(x: Array) -> Array:
    """Return ψ′(x) − 1 / x, to full relative precision."""
    steps, numbers, small, low, r = _shift(x)
    series = r * polynomial(numbers, r * r)
    # This is x² δ″(x). Each step of the recurrence adds 1 / 2y²(y + 1)² to δ″.
    later = sum(0.5 / ((low + j) * (low + j + 1)) ** 2 for j in range(1, steps))
    bend = jnp.where(small, low**2 * (r * r * series + later) + 0.5 / (low + 1) ** 2, series)
    return divide(divide(0.5 + bend, x), x)


def digamma(x: Array) -> Array:
    return jnp.log(x) - digamma_gap(x)


@jit
def digamma_diff(a: Array, b: Array) -> Array:
    """Return ψ(a + b) − ψ(a). Every term is a multiple of b, so a small b does not cancel."""
    steps, numbers, small, low, r = _shift(a)
    shifted = jnp.where(small, a + steps, a)
    s = divide(1.0, shifted + b)
    coefficients = [0.0, *(number / (2 * k) for k, number in enumerate(numbers, 1))]
    slope = _with_divided_difference(coefficients, s * s, r * r)[1]
    harmonic = sum(divide(divide(b, low + j + b), low + j) for j in range(steps))
    series = log_growth(shifted, b) + b * s * r * (0.5 + (r + s) * slope)
    return series + jnp.where(small, harmonic, 0)


@with_partials(lambda t, z, a: t * digamma_diff(z, a), lambda t, z, a: t * digamma(z + a))
def log_gamma_diff(z: Array, a: Array) -> Array:
    """Return ln Γ(z + a) − ln Γ(z), for z ≥ 1 and 0 ≤ a < 1. Every term is a multiple of a."""
    steps, numbers = _stirling_terms(z)
    growth = a / z  # ∏ (1 + a / (z + j)) − 1, from the recurrence that moves z up by `steps`
    for j in range(1, steps):
        growth += (1 + growth) * (a / (z + j))
    w = z + steps
    r, s = divide(1.0, w), divide(1.0, w + a)
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(numbers, 1)]
    value, slope = _with_divided_difference(series, s * s, r * r)
    remainder = -a * r * s * (value + r * (r + s) * slope)  # δ(w + a) − δ(w)
    leading = a * (jnp.log(w + a) - r / 2) - (w - 0.5) * log_deficit(a * r)
    return leading + remainder - jnp.log1p(growth)


def digamma_diff_excess(a: Array, x: Array) -> Array:
    """Return ψ(a + x) − ψ(a) − ln(1 + x / a), which is about x / 2a² for a large a."""
    value = divide(divide(x, a + x), 2 * a) + (stirling_slope(a + x) - stirling_slope(a))
    return value - jax.lax.stop_gradient(jnp.where(x == 0, value, 0))


def log_peak(a: Array) -> Array:
    """Return a ln a − a − ln Γ(a): the greatest log density of ln x, for x a Gamma of shape a."""
    return (jnp.log(a) - LOG_2PI) / 2 - stirling(a)


def gamma_log_normalizer(a: Array, b: Array) -> Array:
    """Return ln Γ(a) − a ln b."""
    return a * (log_ratio(a, b) - 1) - log_peak(a)


def factorial_excess(k: Array) -> Array:
    """Return ln k! − k ln k + k, for k ≥ 0."""
    positive = jnp.where(k == 0, 1, k)
    return jnp.where(k == 0, 0, (jnp.log(positive) + LOG_2PI) / 2 + stirling(positive))


@jit(static_argnames="extra")
def deviance(
    x: Array, m: Array, gap: Array | None = None, log_m: Array | None = None, extra: int = 0
) -> Array:
    """Return x ln(x / m) + m − x, plus `extra` × ln(m / x).

    Pass `gap` = m − x where it is known better than by subtraction, and `log_m` where `m` can
    underflow. `extra` turns a density of ln m into one of m; adding it here keeps the factor x − 1
    whole, which the edge of the support and the derivative near it both need.
    """
    growth = log_ratio(m, jnp.where(x == 0, 1, x), log_m)
    gap = m - x if gap is None else gap
    return jnp.where(x == 0, gap, deviance_given(x, m, gap, growth, extra))


def deviance_given(x: Array, m: Array, gap: Array, growth: Array, extra: int) -> Array:
    """Return `deviance` for x > 0, from `gap` = m − x and `growth` = ln(m / x)."""
    near = 3 * abs(gap) < x + m
    close = jnp.where(near, gap, 0)
    v = divide(close, jnp.where(near, x + m, 1))
    series = close * v - (x - extra) * atanh_excess(v) + 2 * extra * v
    return jnp.where(near, series, gap - times_log(x - extra, growth))


def poisson_log_pmf(k: Array, mean: Array, gap: Array | None = None) -> Array:
    return -factorial_excess(k) - deviance(k, mean, gap)


def split_deviance(
    a: Array,
    b: Array,
    p: Array,
    q: Array,
    log_p: Array | None = None,
    log_q: Array | None = None,
    gap: Array | None = None,
    extra: int = 0,
) -> Array:
    """Return the deviance of the counts (a, b) from their total split as p : q, with p + q = 1."""
    n = a + b
    gap = b * p - a * q if gap is None else gap
    log_p, log_q = (log(p) if log_p is None else log_p), (log(q) if log_q is None else log_q)
    first = deviance(a, n * p, gap, log(n) + log_p, extra)
    return first + deviance(b, n * q, -gap, log(n) + log_q, extra)


def mixing_term(own: Array, rest: Array) -> Array:
    """Return own × ln((own + rest) / own), and 0 at own = 0."""
    return jnp.where(own == 0, 0, own * log_growth(jnp.where(own == 0, 1, own), rest))


def mixing_entropy(a: Array, b: Array) -> Array:
    """Return n ln n − a ln a − b ln b, for n = a + b."""
    return mixing_term(a, b) + mixing_term(b, a)


def binomial_log_peak(successes: Array, failures: Array) -> Array:
    """Return the binomial log probability of these counts, at the chance that fits them best."""
    total = factorial_excess(successes + failures)
    value = total - factorial_excess(successes) - factorial_excess(failures)
    return jnp.where((successes == 0) | (failures == 0), 0, value)


def log_parallel_sum(a: Array, b: Array) -> Array:
    """Return ln(ab / (a + b))."""
    low, high = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return jnp.log(divide(low, 1 + divide(low, high)))


def beta_log_peak(a: Array, b: Array) -> Array:
    """Return the greatest log density of logit x, for x a Beta(a, b)."""
    return (log_parallel_sum(a, b) - LOG_2PI) / 2 + stirling(a + b) - stirling(a) - stirling(b)


def beta_log_normalizer(a: Array, b: Array) -> Array:
    """Return ln B(a, b)."""
    return -beta_log_peak(a, b) - mixing_entropy(a, b)


def gamma_entropy(a: Array) -> Array:
    """Return the entropy of a Gamma(a, 1)."""
    return (jnp.log(a) + LOG_2PI) / 2 + stirling(a) + (a - 1) * digamma_gap(a)


def equal_mean_gamma_kl(a: Array, c: Array) -> Array:
    """Return the KL divergence between two Gammas of equal mean, with shapes a and c."""
    bend = stirling(c) - stirling(a) - (c - a) * stirling_slope(a)
    return divide(deviance(a, c), 2 * a) + bend


def gamma_divergence(a: Array, b: Array, c: Array, d: Array) -> Array:
    """Return KL(Gamma(a, b) ‖ Gamma(c, d))."""
    mean = a * divide(d, b)
    return equal_mean_gamma_kl(a, c) + deviance(c, mean, log_m=jnp.log(a) + log_ratio(d, b))
