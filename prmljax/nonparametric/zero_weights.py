"""A weighted mean of kernels, with its derivative in the weights that are 0.

The sums skip rows of weight 0, which may hold anything, so automatic differentiation finds no
derivative in those weights. The rule here adds it, for the rows that are finite.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from prmljax.kernels import broadcasting
from prmljax.nonparametric.points import scaled_points
from prmljax.numerics.elementary import LARGEST_EXPONENT


def log_weighted_mean(
    log_sums: Callable[..., Array], data: Array, weights: Array, *others: Array
) -> Array:
    """Return ln(Σₙ wₙ kₙ / Σₙ wₙ), where `log_sums((N, D) data, w, *others)` is ln Σₙ wₙ kₙ."""
    points, scaled = scaled_points(data, weights)
    value = log_sums(points, scaled, *others) - jnp.log(scaled.sum())
    return _with_derivative_at_zero(log_sums, weights, value, data, others)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative_at_zero(
    log_sums: Callable, weights: Array, value: Array, data: Array, others: tuple
) -> Array:
    """Return `value`, whose derivative gains the terms of the weights that are 0."""
    return value


@broadcasting
def _jvp(log_sums: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (weights, _, data, others), value = primals, _with_derivative_at_zero(log_sums, *primals)
    change, total = tangents[:2]
    total = jnp.zeros(total.shape, total.dtype) if type(total) is SymbolicZero else total
    if type(change) is SymbolicZero:
        return value, total
    given = data.reshape(len(weights), -1)
    unused = (weights == 0) & jnp.isfinite(given).all(1)
    points = jnp.where(unused[:, None], given, scaled_points(data, weights)[0])

    def gain(added: Array) -> Array:
        """Return Σₙ addedₙ (kₙ / mean − 1) over the unused rows, which is linear in `added`."""
        added = jnp.where(unused, added, 0)
        ratio = log_sums(points, added, *others) - jnp.where(jnp.isinf(value), jnp.inf, value)
        return jnp.exp(jnp.minimum(ratio, LARGEST_EXPONENT)) - added.sum()

    return value, total + jax.jvp(gain, (jnp.ones_like(weights),), (change,))[1] / weights.sum()


_with_derivative_at_zero.defjvp(_jvp, symbolic_zeros=True)
