"""An effect's posterior under a point at 0 and centred Gaussians. Components lie on axis 0."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.data import constraints
from prmljax.fitting.shrinkage_errors import NODES, error_nodes
from prmljax.kernels import array_namespace, jit
from prmljax.numerics.elementary import (
    LOG_2PI,
    by_precision,
    divide,
    epsilon,
    nan_unless,
    sqrt,
    trailing,
)
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import secant, with_slope
from prmljax.numerics.special.simplex import log_mix

Prior = tuple[Array, Array]
"""The scales, and their weights."""


def _gaussian_terms(scales: Array, x: Array, se: Array) -> tuple[Array, Array]:
    """Return ln N(x | 0, scale² + se²), as a part for each scale and a part that they share."""
    unit, limit = lax.stop_gradient(jnp.maximum(se, scales.max())), by_precision(x, 1e18, 1e150)
    variance = divide(se, unit).clip(1 / limit) ** 2 + divide(trailing(scales, x.ndim), unit) ** 2
    z = (divide(x, unit) * lax.rsqrt(variance)).clip(-limit, limit)
    return -(z * z + jnp.log(variance)) / 2, -jnp.log(unit) - LOG_2PI / 2


def log_likelihoods(scales: Array, x: Array, se: Array, df: Array | None) -> tuple[Array, Array]:
    """Return ln p(x | scale), as a part for each scale and a part that they share.

    The error is Gaussian, or with `df` a t, whose nodes are added up in turn to save memory.
    """
    if df is None:
        return _gaussian_terms(scales, x, se)

    def add(total: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
        table, shared = _gaussian_terms(scales, x, node[0])
        return jnp.logaddexp(total, table + (shared + node[1])), None

    nothing = jnp.full(scales.shape + x.shape, -jnp.inf, x.dtype)
    return lax.scan(add, nothing, error_nodes(se, df))[0], jnp.zeros_like(x)


class _Posterior(NamedTuple):
    """A point at 0 and Gaussians. For a standard error of 0 it holds placeholders."""

    null: Array
    """The probability of the point."""
    chances: Array
    """The probability of each Gaussian, (components, *effects)."""
    locs: Array
    scales: Array
    prior_scales: Array


def _posterior(prior: Prior, x: Array, se: Array, df: Array | None) -> _Posterior:
    """Return the posteriors. With `df`, each scale has a component for each of `error_nodes`."""
    (scales, weights), vague = prior, se == jnp.inf
    x, se = jnp.where(vague | (se == 0), 0, x), jnp.where(vague | (se == 0), scales.max(), se)
    if df is None:
        nodes, table = 1, _gaussian_terms(scales, x, se)[0]
    else:
        nodes, (se, log_weights) = NODES, error_nodes(jnp.broadcast_to(se, x.shape), df)
        table, shared = _gaussian_terms(scales, x[None], se)
        table = (table + (shared - shared[-1] + log_weights)).reshape(-1, *x.shape)
        se = jnp.tile(se, (len(scales) - 1,) + (1,) * x.ndim)
    weights, own = (trailing(jnp.repeat(v, nodes), x.ndim) for v in (weights, scales[1:]))
    chances = log_mix(jnp.where(vague, 0, table), weights, 0)[1]
    unit = lax.stop_gradient(jnp.maximum(own, se))
    kept = divide(own, unit) * lax.rsqrt(divide(own, unit) ** 2 + divide(se, unit) ** 2)
    spreads = jnp.where(vague, own, kept * se)
    return _Posterior(chances[:nodes].sum(0), chances[nodes:], kept**2 * x, spreads, own)


def _gaussian_cdf(z: Array) -> Array:
    return lax.erfc(-z * 0.5**0.5) / 2


def _below(d: _Posterior, t: Array | float) -> Array:
    """Return the Gaussians' mass below t."""
    return (d.chances * _gaussian_cdf(divide(t - d.locs, d.scales))).sum(0)


def _valid(x: Array, se: Array) -> Array:
    return constraints.real.contains(x) & (se >= 0)


def _std(d: _Posterior, x: Array, mean: Array) -> Array:
    """Return the standard deviation, by the law of total variance."""
    # Where the means are all near x, their differences come from how far each is shrunk.
    lost = x * divide(d.scales, d.prior_scales) ** 2
    average = (d.chances * lost).sum(0) + d.null * x
    gaps = jnp.where(abs(mean) > abs(x) / 2, average - lost, d.locs - mean)
    gaps = jnp.where(d.chances == 1, 0, gaps)  # where only their roundings would differ
    spread = jnp.where(d.chances > 0, jnp.hypot(gaps, d.scales), 0)
    at_zero = jnp.where(d.null > 0, mean, 0)
    unit = lax.stop_gradient(d.scales.max(0))
    spread, at_zero = divide(spread, unit), divide(at_zero, unit)
    return unit * sqrt((d.chances * spread * spread).sum(0) + d.null * at_zero * at_zero)


@jit(static_argnames="name")
def summary(prior: Prior, x: Array, se: Array, df: Array | None, name: str) -> Array:
    """Return the `mean`, `std`, `lfdr` or `lfsr`. It is NaN for an effect that is missing."""
    ok = _valid(x, se)
    x, se = jnp.where(ok, x, 0), jnp.where(ok, se, 1)
    d = _posterior(prior, jnp.where(x < 0, -x, x) if name == "lfsr" else x, se, df)
    mean, is_zero = (d.chances * d.locs).sum(0), (x == 0).astype(x.dtype)
    if name == "mean":
        value, certain = mean, x
    elif name == "std":
        value, certain = _std(d, x, mean), jnp.zeros_like(x)
    else:
        rate = d.null if name == "lfdr" else d.null + _below(d, 0.0)
        value, certain = rate.clip(max=1), is_zero
    return jnp.where(ok, jnp.where(se == 0, certain, value), jnp.nan)


def _residual(t: Array, d: _Posterior, level: Array) -> tuple[Array, Array]:
    value, slope = with_slope(lambda t: _below(d, t), t)
    return value - level, jnp.where(slope > 0, slope, 1)


def _low_quantile(d: _Posterior, level: Array) -> Array:
    """Solve for a quantile of a posterior that has no point, by secants on the normal scores."""
    fixed, wanted = lax.stop_gradient((d, level))

    def score(part: Array) -> Array:
        return jax.scipy.special.ndtri(part.clip(epsilon(part) ** 3, 1 - epsilon(part)))

    target = score(wanted)
    each = fixed.locs + fixed.scales * target
    start, width = ((fixed.chances * x).sum(0) for x in (each, fixed.scales))
    close, ends = by_precision(level, 1e-4, 1e-9), (each.min(0), each.max(0))
    root = secant(lambda t: score(_below(fixed, t)) - target, start, 1 / width, ends, close)
    return implicit(_residual, root, (d, level))


@jit
def interval(
    prior: Prior, x: Array, se: Array, df: Array | None, outside: Array
) -> tuple[Array, Array]:
    """Return the central interval, under a prior whose point has no weight.

    The upper end is the lower end of the mirror image.
    """
    x, se, outside = jnp.broadcast_arrays(x, se, outside)
    ok = _valid(x, se)
    x, se = jnp.where(ok, x, 0), jnp.where(ok, se, 1)
    both = jnp.stack([x, -x])
    low = _low_quantile(_posterior(prior, both, se, df), outside / 2)
    low = nan_unless((outside > 0) & (outside <= 1), jnp.where(se == 0, both, low))
    return jnp.where(ok, low[0], jnp.nan), jnp.where(ok, 0 - low[1], jnp.nan)


def q_values(lfdr: Any) -> Any:
    """Return for each `lfdr` the mean of all that are no greater."""
    xp = array_namespace(lfdr)
    lfdr = xp.asarray(lfdr)
    order = xp.argsort(lfdr)
    rising = lfdr[order]
    sums = xp.cumsum(xp.nan_to_num(rising), dtype=float if xp is np else None)
    count = xp.searchsorted(rising, rising, side="right")
    means = xp.where(rising == rising, sums[count - 1] / count.astype(sums.dtype), xp.nan)
    if xp is jnp:
        return jnp.zeros_like(lfdr).at[order].set(means)
    found = np.empty_like(lfdr)
    found[order] = means
    return found
