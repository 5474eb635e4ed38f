"""Rejection sampling over arrays, where a rejection does not redo its neighbours."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

_LANES = 32


def open_uniform(key: Array, like: Array) -> Array:
    """Uniform on (0, 1], with the full resolution of the random bits near 0."""
    width = like.dtype.itemsize * 8
    bits = jax.random.bits(key, like.shape, jnp.dtype(f"uint{width}"))
    return (bits.astype(like.dtype) + 0.5) * 2.0**-width


def rejection(propose: Callable[..., tuple[Array, Array]], key: Array, *params: Array) -> Array:
    """Call `propose(key, *params)`, which gives (value, rejected), until no element is rejected.

    After one round over everything, the elements form rows of up to 32, each with a bit mask of
    its rejections. A further round serves one element of each row, so it costs 1/32 as much.
    The result has no derivative of its own.
    """
    params = tuple(jnp.broadcast_arrays(*lax.stop_gradient(params)))
    shape, size = params[0].shape, params[0].size
    if size == 0:
        return jnp.zeros_like(params[0])
    lanes = max(1, min(_LANES, size // 256))
    table = [jnp.pad(p.ravel(), (0, -size % lanes), "edge").reshape(-1, lanes) for p in params]
    rows = jnp.arange(len(table[0]), dtype=jnp.int32)

    def retry(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values, pending, count = state
        bit = pending & -pending
        lane = (31 - lax.clz(bit | 1)).astype(jnp.int32)
        value, rejected = propose(jax.random.fold_in(key, count), *(p[rows, lane] for p in table))
        target = jnp.where(pending == 0, lanes, lane)
        values = values.at[rows, target].set(value, mode="drop", unique_indices=True)
        return values, jnp.where(rejected, pending, pending ^ bit), count + 1

    values, rejected = propose(jax.random.fold_in(key, 0), *table)
    bits = rejected.astype(jnp.uint32) << jnp.arange(lanes, dtype=jnp.uint32)[None]
    state = values, bits.sum(1, dtype=jnp.uint32), jnp.int32(1)
    values = lax.while_loop(lambda state: state[1].any(), retry, state)[0]
    return values.ravel()[:size].reshape(shape)
