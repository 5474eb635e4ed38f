"""A support for NumPyro whose ends may each be finite or not, which a trace or a batch hides."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints, transforms

from prmljax.numerics.elementary import sigmoid, softplus


class Range(constraints.Constraint):
    def __init__(self, lower_bound: Any, upper_bound: Any) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def __call__(self, x: Array) -> Array:
        return (x >= self.lower_bound) & (x <= self.upper_bound)

    def feasible_like(self, prototype: Array) -> Array:
        return _OntoRange(self)(jnp.zeros_like(prototype))

    def tree_flatten(self) -> tuple:
        return (self.lower_bound, self.upper_bound), (("lower_bound", "upper_bound"), {})


@transforms.biject_to.register(Range)
class _OntoRange(transforms.Transform):
    """A sigmoid between two ends, an exponential away from one, and otherwise the identity."""

    def __init__(self, codomain: Range) -> None:
        self.range = codomain

    @property
    def codomain(self) -> Range:
        return self.range

    def _ends(self) -> tuple[Array, Array, Array, Array]:
        """Which are finite, and both with a stand-in for one that is not."""
        low, high = self.codomain.lower_bound, self.codomain.upper_bound
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        return has_low, has_high, jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)

    def __call__(self, x: Array) -> Array:
        has_low, has_high, low, high = self._ends()
        away = jnp.exp(jnp.where(has_low != has_high, x, 0))
        between = (low + (high - low) * sigmoid(x)).clip(max=high)
        return jnp.select(
            [has_low & has_high, has_low, has_high], [between, low + away, high - away], x
        )

    def _inverse(self, y: Array) -> Array:
        has_low, has_high, low, high = self._ends()
        above, below = (
            jnp.log(jnp.where(has_low, y - low, 1)),
            jnp.log(jnp.where(has_high, high - y, 1)),
        )
        return jnp.select([has_low, has_high], [above - below, below], y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        has_low, has_high, low, high = self._ends()
        width = jnp.where(has_low & has_high, high - low, 1)
        between = jnp.log(width) - softplus(x) - softplus(-x)
        return jnp.select([has_low & has_high, has_low | has_high], [between, x])

    def forward_shape(self, shape: tuple) -> tuple:
        return jnp.broadcast_shapes(shape, *map(jnp.shape, self._ends()))

    inverse_shape = forward_shape

    def tree_flatten(self) -> tuple:
        return (self.range,), (("range",), {})
