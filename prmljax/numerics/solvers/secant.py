"""Elementwise roots of functions whose slopes are dear or rough."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import any_true, epsilon, nan_unless


class _Search(NamedTuple):
    x: Array
    previous: Array
    value: Array
    """At `previous`."""
    low: Array
    high: Array
    tried_low: Array
    tried_high: Array
    done: Array
    step: Array


def _middle(low: Array, high: Array, geometric: Array) -> Array:
    """Taking the two kinds of mean in turn finds a root of any magnitude."""
    tiny = jnp.finfo(low.dtype).tiny
    size = jnp.sqrt(abs(low).clip(tiny)) * jnp.sqrt(abs(high).clip(tiny))
    by_size = jnp.where((low < 0) & (high > 0), 0, jnp.where(high > 0, size, -size))
    return jnp.where(geometric, by_size, low / 2 + high / 2)


def secant(
    f: Callable[[Array], Array],
    start: Array,
    slope: Array | float,
    ends: tuple[Array, Array],
    tolerance: Array | float,
    steps: int | None = None,
) -> Array:
    """Where `f` rises through 0 between the `ends`, or the end towards which that lies.

    `slope` is a guess, for the first step. The last step is from a value within `tolerance`.
    An element that does not settle is NaN. The result has no derivative of its own.
    """
    info = jnp.finfo(start.dtype)

    def iterate(s: _Search) -> _Search:
        value = f(s.x)
        low, high = jnp.where(value < 0, s.x, s.low), jnp.where(value > 0, s.x, s.high)
        tried_low, tried_high = s.tried_low | (value < 0), s.tried_high | (value > 0)
        rate = jnp.where(s.step == 0, slope, (value - s.value) / (s.x - s.previous))
        rising = (rate > 0) & (rate < jnp.inf)
        new = s.x - jnp.where(rising, value / rate, value * jnp.inf)
        inside = (new > low) & (new < high)
        slow = tried_low & tried_high & (abs(value) > abs(s.value) / 2)
        untried = jnp.where(value > 0, ~tried_low, ~tried_high)
        safe = jnp.where(untried, new.clip(low, high), _middle(low, high, s.step % 2 == 1))
        close = (abs(value) <= tolerance) | (new == s.x) | jnp.isnan(value)
        close |= high - low <= 2 * epsilon(low) * abs(s.x) + 4 * info.tiny
        new = jnp.where(inside & (close | ~slow), new, jnp.where(close, s.x, safe))
        x = jnp.where(s.done, s.x, nan_unless(~jnp.isnan(value), new))
        return _Search(x, s.x, value, low, high, tried_low, tried_high, s.done | close, s.step + 1)

    start, low, high = jnp.broadcast_arrays(start, *ends)
    start, no = start.clip(low, high), jnp.zeros_like(start, bool)
    first = _Search(
        start, start, jnp.full_like(start, jnp.inf), low, high, no, no, no, jnp.int32(0)
    )
    limit = steps or 4 * info.bits
    last = lax.while_loop(lambda s: any_true(~s.done) & (s.step < limit), iterate, first)
    return nan_unless(last.done, last.x)
