"""Conditioning y = A x + N z, where rows of y may be hidden and N may be singular."""

import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import epsilon
from prmljax.numerics.linalg.matrices import diagonal, joint_root, triangularize

_RIDGE, _CLEAR = 4, 64  # in roundings, and in ridges


def _unit(a: Array, axis: int) -> Array:
    """Return the largest magnitude along an axis, or 1 if that is 0."""
    size = abs(a).max(axis, keepdims=True)
    return jnp.where(size > 0, size, 1)


def _factor_with_own_noise(rows: Array, sizes: Array) -> Array:
    """Return the factor, after each row has gained independent noise of its size."""
    spare = sizes[..., None] * jnp.eye(rows.shape[-2], dtype=rows.dtype)
    return triangularize(jnp.concatenate([rows, spare], -1))


def determined(matrix: Array, noise: Array, seen: Array) -> Array:
    """Return which entries of (y, x) follow exactly from those before. Hidden rows do not count.

    That is the same under every prior on x, so it is decided under one that is well scaled. The
    real one may be so vague that a true variance is smaller than the rounding of another.
    """
    matrix, noise = lax.stop_gradient((matrix, noise))
    batch, (count, size) = matrix.shape[:-2], matrix.shape[-2:]

    def search() -> Array:
        unit, kept = _unit(matrix, -1), seen[..., None]
        a, n = (jnp.where(kept, x / unit, 0) for x in (matrix, noise))
        own = jnp.broadcast_to(jnp.eye(size, dtype=a.dtype), (*batch, size, size))
        columns = _unit(a, -2)
        rows = joint_root(a / columns, n / _unit(n, -2), own)
        ridge, hidden = _RIDGE * epsilon(a), jnp.pad(~seen, [(0, 0)] * len(batch) + [(0, size)])
        sizes = jnp.where(hidden, 1, ridge).astype(a.dtype)
        pivots = diagonal(_factor_with_own_noise(rows / _unit(rows, -1), sizes))
        return (pivots < _CLEAR * ridge) & (diagonal(noise) == 0).any(-1, keepdims=True)

    none = jnp.zeros((*batch, count + size), bool)
    return lax.cond((diagonal(noise) == 0).any(), search, lambda: none)


def condition_singular(
    seen: Array, exact: Array, signal: Array, noise: Array, own: Array
) -> tuple[Array, Array, Array]:
    """Return `condition_factors` on the rows that are `seen`, with 0 for `exact` entries of x.

    A hidden row becomes an independent standard one, and so for a moment does an exact one.
    """
    k = noise.shape[-1]
    signal, noise = (jnp.where(seen[..., None], x, 0) for x in (signal, noise))
    rows = joint_root(signal, noise, own)
    spare = jnp.where(exact, lax.stop_gradient(_unit(own, -1))[..., 0], 0)
    joint = _factor_with_own_noise(rows, jnp.concatenate([(~seen).astype(own.dtype), spare], -1))
    factor = jnp.where(exact[..., None, :], 0, joint[..., k:, k:])
    return joint[..., :k, :k], joint[..., k:, :k], factor
