"""Log densities whose derivatives are written in closed form.

The saddle-point forms have many branches, and differentiating them step by step doubles the
program at each order. These rules are as accurate, and give no code for an argument held fixed.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels import jit
from prmljax.numerics.elementary import (
    LOG_2PI,
    as_pivot,
    divide,
    log,
    log_deficit,
    nan_unless,
    relative,
    with_partials,
)
from prmljax.numerics.special.saddle import (
    beta_log_peak,
    deviance_given,
    digamma_gap,
    log_parallel_sum,
    split_deviance,
    stirling,
    trigamma_gap,
)


@with_partials(
    lambda t, a, b: t * (trigamma_gap(a + b) - trigamma_gap(a) - divide(b, a + b) * divide(1.0, a)),
    lambda t, a, b: t * (trigamma_gap(a + b) + divide(1.0, a + b)),
)
def _shape_score(a: Array, b: Array) -> Array:
    """Return ψ(a + b) − ψ(a), less the constant ln((a + b) / a), which `_value_score` holds."""
    return digamma_gap(a) - digamma_gap(a + b)


@with_partials(lambda t, x, *_: relative(t, x))
def _value_score(x: Array, gap: Array, a: Array, b: Array) -> Array:
    """Return ln x + ln((a + b) / a), without the ln x at x = 0. `gap` is (a + b) x − a."""
    growth, x = (a + b) / a, jnp.where(x == 0, 1, x)
    far = jnp.where(growth < jnp.inf, jnp.log(x * growth), jnp.log(x) + jnp.log(b) - jnp.log(a))
    return jnp.where(2 * abs(gap) < a, jnp.log1p(gap / a), far)


def _beta_term(t: Array, a: Array, b: Array, x: Array, gap: Array) -> Array:
    """Return the derivative along a. Its second part is the same for all rows, so costs little."""
    return t * _value_score(x, gap, *lax.stop_gradient((a, b))) + t * _shape_score(a, b)


def _beta_gap(a: Array, b: Array, x: Array) -> Array:
    """Return (a + b) x − a. Both shapes use it, so its rounding cancels as they grow together."""
    a, b, x = lax.stop_gradient((a, b, x))
    return b * x - a * (1 - x)


@with_partials(
    lambda t, a, b, x: _beta_term(t, a, b, x, _beta_gap(a, b, x)),
    lambda t, a, b, x: _beta_term(t, b, a, 1 - x, -_beta_gap(a, b, x)),
    lambda t, a, b, x: (a - 1) * relative(t, x) - (b - 1) * relative(t, 1 - x),
)
def beta_log_prob(a: Array, b: Array, x: Array) -> Array:
    """Return ln Beta(x | a, b), in the saddle-point form."""
    # ln E[x] E[1 − x], from two logarithms that the other terms need anyway.
    log_shares = log_parallel_sum(a, b) - log(a + b)
    return beta_log_peak(a, b) - log_shares - split_deviance(a, b, x, 1 - x, extra=1)


@jit
def _log_over_mean(a: Array, b: Array, x: Array) -> Array:
    """Return ln(bx / a), even if the quotient is out of range, with one logarithm for each x."""
    moderate = (b * x > 1e-8 * a) & (a > 1e-8 * (b * x))
    scaled = jnp.log(jnp.where(moderate, b * x / a, x))
    return scaled + jnp.where(moderate, 0, jnp.log(b) - jnp.log(a))


@with_partials(
    lambda t, a, *_: -divide(t, a),
    lambda t, a, b, *_: divide(t, b),
    lambda t, a, b, x, _: relative(t, x),
)
def _log_excess(a: Array, b: Array, x: Array, gap: Array) -> Array:
    """Return ln(bx / a). `gap` is bx − a."""
    return jnp.where(2 * abs(gap) < a, jnp.log1p(gap / a), _log_over_mean(a, b, x))


@with_partials(
    lambda t, a, b, *_: divide(t, b),
    lambda t, a, b, *_: -divide(t, b) * divide(a, b),
    lambda t, *_: -t,
)
def _shortfall(a: Array, b: Array, x: Array, gap: Array) -> Array:
    """Return a / b − x. `gap` is bx − a."""
    return -gap / b


def _gamma_term(t: Array, a: Array, b: Array, x: Array, gap: Array) -> Array:
    """Return the derivative along a, ln bx − ψ(a), without the ln x at x = 0."""
    return t * (_log_excess(a, b, jnp.where(x == 0, 1, x), gap) + digamma_gap(a))


@with_partials(
    _gamma_term,
    lambda t, a, b, x, gap: t * _shortfall(a, b, x, gap),
    lambda t, a, b, x, _: (a - 1) * relative(t, x) - b * t,
)
def _gamma_log_prob(a: Array, b: Array, x: Array, gap: Array) -> Array:
    distance = deviance_given(a, b * x, b * x - a, _log_over_mean(a, b, x), extra=1)
    return jnp.log(b) - (jnp.log(a) + LOG_2PI) / 2 - stirling(a) - distance


@jit
def gamma_log_prob(a: Array, b: Array, x: Array) -> Array:
    """Return ln Gam(x | a, b), in the saddle-point form."""
    # The slopes in a and b share one bx − a, so that its rounding cancels when they grow together.
    return _gamma_log_prob(a, b, x, as_pivot(b * x) - lax.stop_gradient(a))


def _logistic_term(t: Array, z: Array) -> Array:
    return t * _logistic(z) * _logistic(-z)


@with_partials(_logistic_term)
def _logistic(z: Array) -> Array:
    """Return `sigmoid(z)`, with no branch."""
    return jax.nn.sigmoid(z)


def _logit_term(t: Array, logits: Array, x: Array) -> Array:
    """Return t (x − p). At an x that is NaN it is NaN forward and 0 in reverse, as `with_edges`."""
    sign = jnp.where(x == 1, 1, jnp.where(x == 0, -1, 0)).astype(x.dtype)
    slope = sign * _logistic(jnp.where(x == 1, -logits, logits))
    return nan_unless(~jnp.isnan(x), jnp.where(jnp.isnan(x), 0, t * slope))


@with_partials(
    _logit_term, lambda t, logits, x: nan_unless(~jnp.isnan(abs(x) + abs(logits)), 0 * t)
)
def bernoulli_log_prob(logits: Array, x: Array) -> Array:
    """Return ln p(x) at any x and logits: −inf unless x is 0 or 1, and NaN if either is NaN."""
    toward = jnp.where(x == 1, logits, jnp.where(x == 0, -logits, -jnp.inf - abs(x)))
    return jnp.where(toward > 0, 0, toward) - jnp.log1p(jnp.exp(-abs(logits)))


def _variance_excess(s: Array, other: Array) -> Array:
    """Return (s / other)² − 1."""
    gap = divide(s - other, other)
    return gap * (gap + 2)


@with_partials(
    lambda t, s, other: t * divide(_variance_excess(s, other), s),
    lambda t, s, other: t * -divide(_variance_excess(s, other), other),
)
def scale_divergence(s: Array, other: Array) -> Array:
    """Return the KL between Gaussians of equal mean: (r² − 1) / 2 − ln r, for r = s / other."""
    gap, ratio = (s - other) / other, s / other
    moderate = (ratio > 1e-30) & (ratio < 1e30)
    far = gap - jnp.where(moderate, jnp.log(ratio), jnp.log(s) - jnp.log(other))
    return gap * (gap / 2) + jnp.where((gap > -0.5) & (gap < 1), log_deficit(gap), far)
