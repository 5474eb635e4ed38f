"""Fixed quadrature rules, summed one node at a time."""

import decimal
from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@cache
def legendre(count: int) -> np.ndarray:
    """The Gauss-Legendre rule on [0, 1], as rows of (node, weight)."""
    # NumPy's outer weights have 12 digits, and a falling integrand leans on just those.
    rows = []
    with decimal.localcontext(prec=40):
        for x in map(decimal.Decimal, np.polynomial.legendre.leggauss(count)[0]):
            for _ in range(2):
                previous, value = decimal.Decimal(1), x
                for k in range(2, count + 1):
                    previous, value = value, ((2 * k - 1) * x * value - (k - 1) * previous) / k
                slope = count * (previous - x * value) / (1 - x * x)
                x -= value / slope
            rows.append(((x + 1) / 2, 1 / ((1 - x * x) * slope * slope)))
    return np.array(rows, float)


def integrate(f: Callable[..., Array], rule: np.ndarray, *params: Array) -> Array:
    """Σ weight × f(node, *params), for an elementwise `f`.

    A loop over the nodes compiles one small kernel, and needs no memory for a node axis. The
    partial derivatives are sums of the same kind, so reverse mode stores nothing per node.
    """

    def total(g: Callable[..., list[Array]], count: int, params: tuple) -> list[Array]:
        def add(sums: list[Array], row: Array) -> tuple[list[Array], None]:
            return [s + row[1] * v for s, v in zip(sums, g(row[0], *params), strict=True)], None

        zeros = [jnp.zeros_like(params[0])] * count
        return jax.lax.scan(add, zeros, jnp.asarray(rule, params[0].dtype))[0]

    def with_partials(node: Array, *params: Array) -> list[Array]:
        value, pullback = jax.vjp(partial(f, node), *params)
        return [value, *pullback(jnp.ones_like(value))]

    @jax.custom_jvp
    def integral(*params: Array) -> Array:
        return total(lambda *args: [f(*args)], 1, params)[0]

    @integral.defjvp
    def integral_jvp(params: tuple, tangents: tuple) -> tuple[Array, Array]:
        value, *partials = total(with_partials, 1 + len(params), params)
        return value, sum(p * t for p, t in zip(partials, tangents, strict=True))

    return integral(*jnp.broadcast_arrays(*params))
