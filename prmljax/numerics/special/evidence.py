"""Marginal likelihoods, as the best log-likelihood less what pooling with a prior costs.

A prior acts as earlier counts, so one deviance serves both to merge two data sets and to
integrate a likelihood against a prior.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels import broadcasting, jit
from prmljax.numerics.elementary import divide, log_growth, log_ratio, share
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.special.saddle import deviance, digamma_diff_excess, digamma_gap, stirling


@jit
def peak_growth(a: Array, s: Array) -> Array:
    """Return log_peak(a + s) − log_peak(a)."""
    return jnp.where(s == 0, 0, stirling(a) - stirling(a + s)) + log_growth(a, s) / 2


@jax.custom_jvp
def _gap(a: Array, b: Array, c: Array, d: Array, total: Array) -> Array:
    """Return (a b − c d) / total, for b and d within the total.

    The products of a narrow prior and many rows nearly cancel, so they are taken exactly. A power
    of 2 keeps them in range, and rounds nothing.
    """
    info = jnp.finfo(total.dtype)
    unit = lax.reduce_precision(1 / total.clip(info.tiny, 0.25 / info.tiny), info.nexp, 0)
    difference = Total.of(a).times(b * unit).minus(Total.of(c).times(d * unit))
    return share(difference, total * unit)


@_gap.defjvp
@broadcasting
def _gap_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    def plain(a: Array, b: Array, c: Array, d: Array, total: Array) -> Array:
        return a * share(b, total) - c * share(d, total)

    return _gap(*primals), jax.jvp(plain, primals, tangents)[1]


def pooled_deviance(first: Array, second: Array, left: Array, right: Array, gap: Array) -> Array:
    """Return the deviance of two counts from their total, shared out as left : right."""
    total = first + second
    tiny = jnp.finfo(total.dtype).tiny

    def part(count: Array, mean: Array, gap: Array) -> Array:
        """Return one count's deviance. If it is positive, its mean is 0 only by underflow."""
        return deviance(count, jnp.where((count > 0) & (mean < tiny), tiny, mean), gap)

    return part(first, total * left, gap) + part(second, total * right, -gap)


@jit
def rate_pooling_loss(events: Array, exposure: Array, more: Array, longer: Array) -> Array:
    """Return the log-likelihood that two Poisson samples lose by sharing one rate."""
    left, right = share(exposure, exposure + longer), share(longer, exposure + longer)
    gap = _gap(more, exposure, events, longer, exposure + longer)
    return pooled_deviance(events, more, left, right, gap)


@jit
def split_pooling_loss(a: Array, b: Array, c: Array, d: Array) -> Array:
    """Return the log-likelihood that the counts a : b and c : d lose by sharing one chance."""
    total = (a + b) + (c + d)
    left, right = share(a + b, total), share(c + d, total)
    gap = _gap(c, b, d, a, total)
    return pooled_deviance(a, c, left, right, gap) + pooled_deviance(b, d, left, right, -gap)


def beta_penalty(a: Array, b: Array, successes: Array, failures: Array) -> Array:
    """Return the best binomial log-likelihood less the log evidence under a Beta(a, b)."""
    volume = peak_growth(a, successes) + peak_growth(b, failures)
    volume -= peak_growth(a + b, successes + failures)
    return volume + split_pooling_loss(a, b, successes, failures)


@jit
def dirichlet_penalty(a: Array, counts: Array) -> Array:
    """Return the best multinomial log-likelihood less the log evidence under a Dirichlet(a)."""
    volume = peak_growth(a, counts).sum(-1) - peak_growth(a.sum(-1), counts.sum(-1))
    return volume + class_pooling_loss(a, counts)


def class_pooling_loss(first: Array, second: Array) -> Array:
    """Return the log-likelihood that two vectors of counts lose by sharing their proportions."""
    sizes = first.sum(-1, keepdims=True), second.sum(-1, keepdims=True)
    return rate_pooling_loss(first, sizes[0], second, sizes[1]).sum(-1)


def gamma_penalty(a: Array, b: Array, events: Array, exposure: Array) -> Array:
    """Return the best Poisson log-likelihood less the log evidence under a Gamma(a, b)."""
    return peak_growth(a, events) + rate_pooling_loss(a, b, events, exposure)


@jax.custom_jvp
@jit
def log_gamma_moment(a: Array, b: Array, power: Array, decay: Array) -> Array:
    """Return ln E[θ^power exp(−decay θ)], for θ a Gamma(a, b)."""
    mean_term = power * (log_ratio(a + power, b + decay) - 1)
    return mean_term + a * (log_growth(a, power) - log_growth(b, decay)) - peak_growth(a, power)


@log_gamma_moment.defjvp
@broadcasting
def _log_gamma_moment_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Use closed forms, which take a third of the work of differentiating each term."""
    a, b, power, decay = primals
    shape, rate = a + power, b + decay
    slopes = (
        digamma_diff_excess(a, power) + (log_growth(a, power) - log_growth(b, decay)),
        divide(a * divide(decay, rate), b) - divide(power, rate),
        log_ratio(shape, rate) - digamma_gap(shape),
        -divide(shape, rate),
    )
    first, *rest = (slope * tangent for slope, tangent in zip(slopes, tangents, strict=True))
    return log_gamma_moment(*primals), sum(rest, first)
