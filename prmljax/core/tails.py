"""The kernels behind a `Univariate`'s cdf, quantiles and intervals, and searches for quantiles.

A family gives its tails on the support, and its quantiles strictly between 0 and 1. The kernels
here add values off the support, the levels 0 and 1, and NaN for bad input. A level is always passed
as a pair, p and q = 1 − p, since either would round the other away far in a tail.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prmljax.data.constraints import Interval, unit_interval
from prmljax.kernels import jit
from prmljax.numerics.elementary import epsilon, nan_unless
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import first_float, first_integer
from prmljax.numerics.special.quantiles import log_levels, miss
from prmljax.numerics.special.tails import Tails, normal_tails

TailsAt = Callable[[Array], Tails]


def tails_anywhere(support: Interval, on_support: TailsAt, x: Array) -> Tails:
    """Return the tails at any x, from a function that gives them on the support."""
    x = jnp.floor(x) if support.integer else x
    inside = support.contains(x)
    tails = on_support(jnp.where(inside, x, support._inner_point(x)))
    return tails.fixed(~inside & (x <= support.low), ~inside & (x > support.low))


def tail_residual(x: Array, d: Any, log_p: Array, log_q: Array) -> tuple[Array, Array]:
    """Return the function of x that is 0 at a quantile, and its slope, as `implicit` takes them."""
    return miss(d._tails(x), log_p, log_q)


def _reaches_level(tails: Tails, p: Array, q: Array) -> Array:
    """Return whether cdf ≥ p, to within rounding, so that the quantile of cdf(k) is always k."""
    slack = 16 * epsilon(p)
    by_sf = (p > q) & (tails.flipped().cdf() <= q * (1 + slack))
    return by_sf | ((tails.cdf() >= p - slack * jnp.minimum(p, q)) & (p < 1))


def bisect_quantile(d: Any, on_support: TailsAt, p: Array, q: Array, wanted: Array) -> Array:
    """Return the quantile by bisection of the floats, where `wanted`; and elsewhere any value.

    `on_support` gives the tails of `d`, with no derivative. The other arguments have one shape.
    """
    fixed, fixed_p, fixed_q = lax.stop_gradient((d, p, q))
    low, high = (jnp.full(p.shape, end, p.dtype) for end in fixed._bounds())
    is_count = d.support.integer

    def excess(x: Array) -> Array:
        tails = tails_anywhere(fixed.support, on_support, x)
        if is_count:  # the product keeps a NaN
            return 0 * tails.cdf() - (~_reaches_level(tails, fixed_p, fixed_q)).astype(x.dtype)
        return jnp.where(fixed_p < fixed_q, tails.cdf() - fixed_p, fixed_q - tails.flipped().cdf())

    x = first_float(excess, low - int(is_count), jnp.where(wanted, high, low))
    if is_count:
        return jnp.round(x) + 0  # the search may end on a subnormal number, or on −0
    x = jnp.where(wanted, x, fixed.support._inner_point(x))
    return implicit(tail_residual, x, (d, *log_levels(p, q)))


def count_quantile(d: Any, p: Array, q: Array) -> Array:
    """Return the quantile of a count, by bisection between the bounds of Cantelli's inequality."""
    d, p, q = lax.stop_gradient((d, p, q))
    slack = 16 * epsilon(p)
    low = jnp.floor(d.mean * (1 - slack) - d.std * jnp.sqrt(q / p)).clip(0) - 1
    high = jnp.ceil(d.mean * (1 + slack) + d.std * jnp.sqrt(p / q)) + 1
    high = jnp.minimum(high, jnp.minimum(jnp.finfo(p.dtype).max, d.support.high))
    return first_integer(lambda k: _reaches_level(d._tails(k.clip(0)), p, q), low, high)


def spread_quantiles(d: Any, like: Array, count: int) -> Array:
    """Return the quantiles at `count` Gaussian scores from −4 to 4, (count, *like.shape)."""
    tails = normal_tails(jnp.linspace(-4, 4, count, dtype=like.dtype))
    levels = tails.cdf(), tails.flipped().cdf()
    return lax.map(lambda at: d._inverse_tails(*(jnp.full_like(like, x) for x in at)), levels)


def _with_nan_if_bad(d: Any, x: Array, x_is_good: Array) -> tuple[Any, Array, Array]:
    """Return `d` and `x`, with NaN in place of bad input, and where both are good.

    `x` keeps its shape, so that the work on one level is not repeated for every member.
    """
    valid = d._valid()
    return d._masked(valid), nan_unless(x_is_good, x), valid & x_is_good


@jit(static_argnames="log")
def tail(d: Any, x: Array, upper: bool, log: bool) -> Array:
    """Return P(X ≤ x), or P(X > x) if `upper`; with `log`, its logarithm."""
    d, x, ok = _with_nan_if_bad(d, x, ~jnp.isnan(x))
    tails = tails_anywhere(d.support, d._tails, nan_unless(ok, x)).flipped(upper)
    return nan_unless(ok, tails.log_cdf() if log else tails.cdf())


@jit
def quantile(d: Any, p: Array) -> Array:
    """Return the least x whose cdf is at least p."""
    d, p, ok = _with_nan_if_bad(d, p, unit_interval.contains(p))
    inner = jnp.where((p == 0) | (p == 1), 0.5, p)
    low, high = d._bounds()
    x = d._inverse_tails(inner, 1 - inner)
    return nan_unless(ok, jnp.where(p == 0, low, jnp.where(p == 1, high, x)))


@jit(static_argnames="shortest")
def interval(d: Any, outside: Array, shortest: bool = False) -> tuple[Array, Array]:
    """Return the central interval, or the shortest one, that leaves out the mass `outside`."""
    d, outside, ok = _with_nan_if_bad(d, outside, unit_interval.contains(outside))
    inner = jnp.where(outside == 0, 0.5, outside)
    inner = nan_unless(ok, inner) if shortest else lax.broadcast_to_rank(inner, ok.ndim)
    ends = d._hdi(1 - inner, inner) if shortest else d._interval(inner / 2)
    low, high = (jnp.where(outside == 0, b, x) for b, x in zip(d._bounds(), ends, strict=True))
    return nan_unless(ok, low), nan_unless(ok, high)
