"""The set of unit vectors."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from prmljax.data.constraints import Constraint
from prmljax.numerics.special.bijections import SPHERE

_TOLERANCE = 1e-4  # of the length


class Sphere(Constraint):
    ndim = 1
    integer = False
    _bijection = SPHERE

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return bool(shape) and shape[-1] >= 2

    def contains(self, x: Any) -> Any:
        return abs((x * x).sum(-1) - 1) <= 2 * _TOLERANCE

    def _inner_point(self, x: Array) -> Array:
        return jnp.eye(1, x.shape[-1], dtype=x.dtype)[0]

    def _snapped(self, x: Any, eps: float) -> Any:
        length = (x * x).sum(-1, keepdims=True) ** 0.5
        return x / x.__array_namespace__().where(abs(length - 1) <= 4 * eps, length, 1)

    def __str__(self) -> str:
        return "a vector of length 1, with 2 entries or more"


unit_vector = Sphere()
