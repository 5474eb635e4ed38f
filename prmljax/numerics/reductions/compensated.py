"""Running totals that carry their own rounding error."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels import jit


def _exact_sum(x: Array, y: Array) -> tuple[Array, Array]:
    # Ordering by size, unlike the branch-free form, survives XLA's folding of (x + c) − c.
    larger = abs(x) > abs(y)
    big, small = jnp.where(larger, x, y), jnp.where(larger, y, x)
    total = big + small
    return total, small - (total - big)


def _halves(x: Array) -> tuple[Array, Array]:
    """Split x into two parts, each so short that the product of any two is exact."""
    info = jnp.finfo(x.dtype)
    high = lax.reduce_precision(lax.stop_gradient(x), info.nexp, (info.nmant - 1) // 2)
    return high, x - high


class Total(NamedTuple):
    """The number value + error, where `value` is the nearest float to it."""

    value: Array
    error: Array

    @classmethod
    def of(cls, value: Array) -> "Total":
        return cls(value, jnp.zeros_like(value))

    @jit  # so that it is traced and differentiated once for each shape
    def plus(self, other: "Total | Array") -> "Total":
        value, error = other if isinstance(other, Total) else (other, 0.0)
        total, lost = _exact_sum(self.value, value)
        return Total(*_exact_sum(total, lost + (self.error + error)))

    def minus(self, other: "Total") -> Array:
        return (self.value - other.value) + (self.error - other.error)

    def times(self, factor: Array) -> "Total":
        """Return the product, with twice the digits of a float (Dekker 1971).

        Only exact products reach its sums, so a fused multiply-add changes nothing.
        """
        (a, b), (c, d) = _halves(self.value), _halves(factor)
        leading, middle = a * c, a * d + b * c
        total = leading + middle
        return Total(total, (middle - (total - leading)) + (b * d + self.error * factor))

    def scaled(self, factor: Array) -> "Total":
        """Multiply by a factor in [0, 1]. One near 1 is a subtraction, so repeats do not drift."""
        whole = jnp.where(factor > 0.5, jnp.ones_like(factor), 0)
        kept = Total(self.value * whole, self.error * factor)
        return kept.plus(self.value * (factor - whole))

    def zeroed(self, condition: Array) -> "Total":
        """Return exactly 0 where the condition holds, but keep the derivatives."""
        return Total(*(x - lax.stop_gradient(jnp.where(condition, x, 0)) for x in self))

    def where(self, condition: Array, other: "Total") -> "Total":
        return Total(*(jnp.where(condition, x, y) for x, y in zip(self, other, strict=True)))
