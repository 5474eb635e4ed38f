"""Translate a distribution's support into one of NumPyro's constraints.

NumPyro's samplers choose their change of variable by the constraint's class.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints, transforms

from prmljax.data.constraints import Composition, Each, Interval, Sphere, positive_definite, simplex
from prmljax.kernels import if_concrete
from prmljax.numerics.special.links import Stretch

# NumPyro's mixtures take only components whose support is one of its named sets. The key is
# (low, high, whether the set is a half-line that includes its end, whether it holds integers).
_NAMED: dict[tuple, Any] = {
    (0, math.inf, False, False): constraints.positive,
    (0, math.inf, True, False): constraints.nonnegative,
    (0, 1, False, False): constraints.unit_interval,
    (0, math.inf, True, True): constraints.nonnegative_integer,
    (1, math.inf, True, True): constraints.positive_integer,
    (0, 1, False, True): constraints.boolean,
}


def to_constraint(support: Any) -> constraints.Constraint:
    """Return NumPyro's constraint for the same set of values."""
    if isinstance(support, Each):
        return constraints.independent(to_constraint(support.base), support.axes)
    if isinstance(support, Composition):
        return constraints.multinomial(support.total)
    if isinstance(support, type(simplex)):
        return constraints.simplex
    if isinstance(support, type(positive_definite)):
        return constraints.positive_definite
    if isinstance(support, Sphere):
        return constraints.sphere
    if isinstance(support, Interval):
        return _from_interval(support)
    raise TypeError(f"NumPyro has no support for values that are {support}")


def _from_interval(support: Interval) -> constraints.Constraint:
    low, high = support.low, support.high
    if isinstance(low, int | float) and isinstance(high, int | float):
        key = low, high, support.closed[0] and math.isinf(high), support.integer
        if key in _NAMED:
            return _NAMED[key]
    if not support.integer:
        return _from_real_ends(low, high, support.closed[0]) or Range(low, high)
    if _has_infinity(high):
        return constraints.integer_greater_than(low)
    return constraints.integer_interval(low, high)


@if_concrete
def _has_infinity(end: Any) -> bool:
    return bool(np.isinf(end).any())


@if_concrete
def _from_real_ends(low: Any, high: Any, includes_low: bool) -> constraints.Constraint | None:
    """Return NumPyro's own constraint, or None if an end is finite for only some members."""
    if any(np.isinf(end).any() != np.isinf(end).all() for end in (low, high)):
        return None
    if np.isinf(low).any():
        return constraints.real if np.isinf(high).any() else constraints.less_than(high)
    if np.isinf(high).any():
        return (constraints.greater_than_eq if includes_low else constraints.greater_than)(low)
    return constraints.interval(low, high)


class Range(constraints.Constraint):
    """An interval whose ends may each be finite or not: they are traced, or differ by member."""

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
    """Map the line onto a `Range`: by a sigmoid if it has two ends, and an exponential if one."""

    def __init__(self, codomain: Range) -> None:
        self.range = codomain

    @property
    def codomain(self) -> Range:
        return self.range

    @property
    def _stretch(self) -> Stretch:
        return Stretch(self.range.lower_bound, self.range.upper_bound)

    def __call__(self, x: Array) -> Array:
        return self._stretch.value(x)[0]

    def _inverse(self, y: Array) -> Array:
        return self._stretch.of(y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        return self._stretch.value(x)[1]

    def forward_shape(self, shape: tuple) -> tuple:
        return jnp.broadcast_shapes(shape, *map(jnp.shape, self._stretch))

    inverse_shape = forward_shape

    def tree_flatten(self) -> tuple:
        return (self.range,), (("range",), {})
