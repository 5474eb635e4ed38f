"""Keep a point that has been rounded inside a range."""

import jax.numpy as jnp
from jax import Array, lax

from prmljax.data.inputs import Numbers


def within(x: Array, low: Numbers, high: Numbers, closed: tuple = (False, False)) -> Array:
    """Return `x`, moved inside if it has rounded onto an end or past it, with its derivative."""
    tiny, fixed = jnp.finfo(x.dtype).tiny, lax.stop_gradient(x)
    low, high = (lax.stop_gradient(jnp.asarray(end, x.dtype)) for end in (low, high))
    first = low if closed[0] else jnp.where(low == 0, tiny, jnp.nextafter(low, high))
    last = high if closed[1] else jnp.where(high == 0, -tiny, jnp.nextafter(high, low))
    return fixed.clip(first, last) + jnp.where(jnp.isinf(x), 0, x - fixed)
