"""What the multivariate Gaussian and Student t share: x = loc + L z for a spherical z."""

import abc
from typing import Any

import jax
from jax import Array

from prmljax.core.batched import guarded, parameter
from prmljax.core.constraints import real_vector
from prmljax.core.distribution import Distribution
from prmljax.core.inputs import Shape
from prmljax.distributions.factored import Factored
from prmljax.numerics.matrices import inverse_gram, matvec, solve


class Elliptical(Factored, Distribution):
    loc: Array = parameter(real_vector)
    support = real_vector

    @abc.abstractmethod
    def _standard_log_prob(self, z: Array) -> Array: ...

    @property
    def event_shape(self) -> Shape:
        return (self._dim,)

    @property
    @guarded
    def mode(self) -> Array:
        return self.loc

    @property
    @guarded
    def precision(self) -> Array:
        """The inverse of `scale_tril @ scale_tril.mT`."""
        return inverse_gram(self.scale_tril)

    def _log_prob(self, x: Array) -> Array:
        return self._standard_log_prob(solve(self.scale_tril, x - self.loc)) - self._half_log_det()

    def _gaussian(self, key: Array, shape: Shape) -> Any:
        """Draws of N(0, L Lᵀ)."""
        return matvec(self._factor, jax.random.normal(key, shape + self.loc.shape, self._dtype))
