"""Families whose matrix parameter is stored as its Cholesky factor."""

from functools import partial
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import Batched, parameter
from prmljax.data.constraints import (
    Constraint,
    is_symmetric,
    lower_cholesky,
    positive_definite,
    real_vector,
)
from prmljax.data.inputs import Numbers, as_floats, check, exactly_one, snapped
from prmljax.kernels import jit, map_members
from prmljax.numerics.elementary import computed_once
from prmljax.numerics.linalg.matrices import cholesky, cholesky_of_inverse, half_log_det


def as_factor(name: str, matrix: Numbers, /, *dtypes: np.dtype, **others: Numbers) -> Array:
    """Check a matrix, and return its Cholesky factor; or its inverse's, for a precision.

    This comes before any broadcast, so a matrix that a batch shares is factored once. `dtypes` and
    `others` only have a say in the dtype.
    """
    array = as_floats({name: matrix} | others, *dtypes)[0]
    rule: Constraint = lower_cholesky if name == "scale_tril" else positive_definite
    array = snapped(matrix, array, rule)
    check(name, array, rule, matrix)
    if name == "scale_tril":
        return array
    kernel = partial(_factorize, inverse=name == "precision")
    return map_members(kernel, (array, array.shape[:-2]), light=True)


@jit(static_argnames="inverse")
def _factorize(matrix: Array, inverse: bool) -> Array:
    return (cholesky_of_inverse if inverse else cholesky)(matrix, is_symmetric(matrix))


class Factored(Batched):
    """An object with one positive definite parameter, which it stores as `scale_tril`."""

    scale_tril: Array = parameter(lower_cholesky)
    _other_keywords: ClassVar = {
        "scale_tril": ("scale", "scale_matrix", "variance", "covariance", "precision")
    }

    def _store_factored(self, matrices: dict[str, Numbers], **others: Numbers) -> None:
        """Set the parameters. Exactly one of `matrices` is given, under its keyword."""
        name, matrix = exactly_one(**matrices)
        factor = as_factor(name, matrix, **others)
        self._store(**others, scale_tril=factor)
        for other, rule in self._constraints().items():
            size = getattr(self, other).shape[-1:]
            if rule is real_vector and size != (self._dim,):
                raise ValueError(f"{other} has {size[0]} entries, but {name} has {self._dim} rows")

    def _valid(self) -> Array:
        # XLA would otherwise test every entry again in each kernel that reads a parameter.
        return computed_once(super()._valid().astype(jnp.float32)) > 0

    @property
    def _dim(self) -> int:
        return self.scale_tril.shape[-1]

    @property
    def _factor(self) -> Array:
        """The factor, with no derivative above its diagonal."""
        return jnp.tril(self.scale_tril)

    def _half_log_det(self) -> Array:
        return half_log_det(self.scale_tril)
