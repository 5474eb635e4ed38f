"""Elementwise root finding."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import any_true, epsilon, nan_unless
from prmljax.numerics.solvers.implicit import implicit

_MAX_STEPS = 100


def bracketed(
    propose: Callable[[Array], tuple[Array, Array]], start: Array, low: Array, high: Array
) -> Array:
    """Iterate x ← x + step inside [low, high], and bisect whenever a step would leave it.

    `propose` returns a step that points to the root, and whether that step is the last one
    needed. An element that does not settle is NaN. The result has no derivative of its own.
    """

    def iterate(state: tuple) -> tuple:
        x, low, high, done, count = state
        step, last = propose(x)
        low, high = jnp.where(step > 0, x, low), jnp.where(step < 0, x, high)
        new = x + step
        last |= (new == x) | jnp.isnan(new)
        new = jnp.where(last | ((new > low) & (new < high)), new, low / 2 + high / 2)
        last |= (new == low) | (new == high)
        return jnp.where(done, x, new), low, high, done | last, count + 1

    start, low, high = jnp.broadcast_arrays(start, low, high)
    state = jnp.clip(start, low, high), low, high, jnp.zeros_like(start, bool), 0
    x, _, _, done, _ = lax.while_loop(
        lambda s: any_true(~s[3]) & (s[4] < _MAX_STEPS), iterate, state
    )
    return nan_unless(done, x)


def with_slope(f: Callable[..., Array], x: Array, *params: Array) -> tuple[Array, Array]:
    return jax.jvp(lambda x: f(x, *params), (x,), (jnp.ones_like(x),))


def newton(f: Callable[..., Array], params: tuple, start: Array, low: Array, high: Array) -> Array:
    """The root of a monotone f(u, *params), where u is a logarithm or otherwise of unit scale."""
    residual = partial(with_slope, f)

    def propose(u: Array) -> tuple[Array, Array]:
        value, slope = residual(u, *lax.stop_gradient(params))
        return -value / slope, abs(value / slope) < epsilon(u) ** 0.5

    return implicit(residual, bracketed(propose, *lax.stop_gradient((start, low, high))), params)


def first_integer(holds: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The least whole number in (low, high] at which a rising condition holds."""

    def middle(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        mid = jnp.floor(bounds[0] / 2 + bounds[1] / 2)
        return mid, (mid > bounds[0]) & (mid < bounds[1])

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        mid, open_ = middle(bounds)
        ok = holds(mid)
        return jnp.where(open_ & ~ok, mid, bounds[0]), jnp.where(open_ & ok, mid, bounds[1])

    low, high = jnp.broadcast_arrays(low, high)
    return lax.while_loop(lambda bounds: any_true(middle(bounds)[1]), halve, (low, high))[1]


def first_float(excess: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The least float in (low, high] at which a rising function is not negative.

    It bisects the floats' bit patterns, so it ends within as many steps as they have bits. A NaN
    is taken for an overflow far from ±1. A result that lies next to one is NaN.
    """
    whole = jnp.dtype(f"int{8 * low.dtype.itemsize}")

    def ordered(bits: Array) -> Array:
        """Between a float's bits and its rank, in either direction."""
        return jnp.where(bits < 0, bits ^ jnp.iinfo(whole).max, bits)

    def number(rank: Array) -> Array:
        return lax.bitcast_convert_type(ordered(rank), low.dtype)

    def halve(state: tuple) -> tuple:
        (below, above), unsure = state
        middle = (below & above) + ((below ^ above) >> 1)
        value = excess(x := number(middle))
        up = jnp.where(jnp.isnan(value), (x > 1) | ((x < 0) & (x > -1)), value >= 0)
        moves = jnp.stack([~up, up]) & (middle > below)
        return jnp.where(moves, middle, state[0]), jnp.where(moves, jnp.isnan(value), unsure)

    ends = ordered(lax.bitcast_convert_type(jnp.stack(jnp.broadcast_arrays(low, high)), whole))
    state = ends, jnp.zeros_like(ends, bool)
    ends, unsure = lax.while_loop(lambda s: any_true(s[0][0] + 1 < s[0][1]), halve, state)
    return nan_unless(~unsure.any(0), number(ends[1]))
