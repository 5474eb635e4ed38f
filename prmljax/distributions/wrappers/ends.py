"""Points and tails at the ends of a base's support, for wrappers that move those ends."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prmljax.data.inputs import Numbers
from prmljax.numerics.special.tails import Tails


def within(x: Array, low: Numbers, high: Numbers, closed: tuple = (False, False)) -> Array:
    """`x`, moved inside if it has rounded onto an end or past it. It keeps its derivative."""
    tiny, fixed = jnp.finfo(x.dtype).tiny, lax.stop_gradient(x)
    low, high = (lax.stop_gradient(jnp.asarray(end, x.dtype)) for end in (low, high))
    first = low if closed[0] else jnp.where(low == 0, tiny, jnp.nextafter(low, high))
    last = high if closed[1] else jnp.where(high == 0, -tiny, jnp.nextafter(high, low))
    return fixed.clip(first, last) + jnp.where(jnp.isinf(x), 0, x - fixed)


def tails_anywhere(base: Any, x: Array) -> Tails:
    """Those of a continuous scalar, at values that may be off its support."""
    support = base.support
    inside = support.contains(x)
    tails = base._tails(jnp.where(inside, x, support._inner_point(x)))
    return tails.fixed(~inside & (x <= support.low), ~inside & (x > support.low))
