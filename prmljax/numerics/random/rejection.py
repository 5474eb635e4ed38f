"""Rejection sampling over arrays, where a rejection does not redo its neighbours."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels import jit
from prmljax.numerics.elementary import any_true, computed_once
from prmljax.numerics.reductions.sharding import may_be_sharded, varying_like

_GROUP, _SMALL = 32, 4096
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def threefry(seed: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Return Threefry-2x32 with 20 rounds (Salmon et al. 2011), the hash behind `jax.random`.

    On a CPU JAX runs it as a loop over whole arrays, which took two thirds of a Gamma draw's time.
    Written out, it fuses with the code that uses the bits.
    """
    keys = seed[0], seed[1], seed[0] ^ seed[1] ^ jnp.uint32(0x1BD11BDA)
    x, y = x + keys[0], y + keys[1]
    for block in range(1, 6):
        for turn in _ROTATIONS[(block - 1) % 2]:
            x += y
            y = x ^ ((y << turn) | (y >> (32 - turn)))
        x, y = x + keys[block % 3], y + keys[(block + 1) % 3] + block
    return x, y


def is_counter_based(key: Array) -> bool:
    """Return whether each number's random bits hash its index, and ignore the array's size."""
    counted = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    return counted and jax.random.key_impl(key) == "threefry2x32"


def _to_uniform(bits: Array) -> Array:
    width = bits.dtype.itemsize * 8
    return (bits.astype(f"float{width}") + 0.5) * 2.0**-width


def open_uniform(key: Array, like: Array) -> Array:
    """Return uniform draws on (0, 1], with the full resolution of the random bits near 0."""
    return _to_uniform(jax.random.bits(key, like.shape, f"uint{like.dtype.itemsize * 8}"))


@jit(static_argnames="wide")
def _uniform_pair(seed: Array, index: Array, attempt: Array, wide: bool) -> list[Array]:
    """Return the two uniforms of an element's attempt, in float64 if `wide`."""
    words = threefry(seed, index, 2 * attempt)
    if not wide:
        return [_to_uniform(word) for word in words]
    pairs = zip(words, threefry(seed, index, 2 * attempt + 1), strict=True)
    return [_to_uniform(x.astype(jnp.uint64) << 32 | y.astype(jnp.uint64)) for x, y in pairs]


def _positions(like: Array) -> Array:
    """Return each element's index in row-major order, with no reshape to disturb a sharding."""
    index = jnp.zeros_like(like, jnp.uint32)
    for axis, length in enumerate(like.shape):
        index = index * length + lax.broadcasted_iota(jnp.uint32, like.shape, axis)
    return index


def _in_whole_rounds(attempt: Callable[..., Array], params: tuple[Array, ...]) -> Array:
    """Repeat `attempt` on every element until each has a value. A rejection is inf."""

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        values, count = state
        fresh = attempt(_positions(values), count, *params)
        return jnp.where(values == jnp.inf, fresh, values), count + 1

    state = jnp.full_like(params[0], jnp.inf), jnp.uint32(0)
    return lax.while_loop(lambda state: any_true(state[0] == jnp.inf), retry, state)[0]


def _in_groups(attempt: Callable[..., Array], params: tuple[Array, ...]) -> Array:
    """Try every element once, and then in each round retry one element of each group of 32."""
    shape, size = params[0].shape, params[0].size
    flat = [jnp.pad(p.ravel(), (0, -size % _GROUP), constant_values=jnp.nan) for p in params]
    index = jnp.arange(len(flat[0]), dtype=jnp.uint32)

    def retry(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values, pending, count = state
        bit = pending & -pending
        chosen = index[::_GROUP] + 31 - lax.clz(bit | 1)
        value = computed_once(attempt(chosen, count, *(p[chosen] for p in flat)))
        values = values.at[jnp.where(pending == 0, len(index), chosen)].set(value, mode="drop")
        again = value == jnp.inf
        return values, jnp.where(again, pending, pending ^ bit), jnp.where(again, count + 1, 1)

    values = attempt(index, jnp.uint32(0), *flat)
    bits = ((values == jnp.inf).astype(jnp.uint32) << index % _GROUP).reshape(-1, _GROUP)
    pending = bits.sum(1, dtype=jnp.uint32)
    state = values, pending, jnp.ones_like(pending)
    values = lax.while_loop(lambda state: any_true(state[1] != 0), retry, state)[0]
    return values[:size].reshape(shape)


def rejection(
    propose: Callable[..., tuple[Array, Array]], key: Array, *params: Array, pair: bool = False
) -> Array:
    """Call `propose(u, v, *params)` on fresh uniforms until no element is rejected.

    `propose` returns (value, rejected). A large array is retried `_in_groups`, so that a further
    round costs 1/32 as much. A small one repeats whole rounds, and so compiles `propose` once. So
    does a sharded one, whose groups would straddle devices. The uniforms depend only on the element
    and its attempt, so both ways agree. The result has no derivative.

    With `pair`, axis 0 has length 2, and the elements are numbered as if it came last.
    """
    params = varying_like(tuple(jnp.broadcast_arrays(*lax.stop_gradient(params))), key, params)
    if (size := params[0].size) == 0:
        return jnp.zeros_like(params[0])
    seed, wide = jax.random.bits(key, (2,), jnp.uint32), params[0].dtype == jnp.float64

    def attempt(index: Array, count: Array, *params: Array) -> Array:
        if pair:
            half = jnp.uint32(size // 2)
            index = jnp.where(index < half, 2 * index, 2 * (index - half) + 1)
        value, rejected = propose(*_uniform_pair(seed, index, count, wide), *params)
        return jnp.where(rejected, jnp.inf, value)  # one output, so that it is one kernel

    whole = size <= _SMALL or any(map(may_be_sharded, params))
    return (_in_whole_rounds if whole else _in_groups)(attempt, params)
