"""p(x | η) = h(x) g(η) exp(ηᵀu(x)), with A(η) = −ln g(η) (PRML 2.4)."""

import abc
from typing import Any, Self

from jax import Array

from prmljax.core.distribution import Distribution
from prmljax.core.inputs import Numbers

Arrays = tuple[Array, ...]


class ExponentialFamily(Distribution):
    """A distribution of the form h(x) exp(ηᵀu(x) − A(η)).

    η, u(x) and E[u(x)] are tuples of arrays of one structure, even of length 1.
    """

    @property
    @abc.abstractmethod
    def natural_params(self) -> Arrays:
        """η."""

    @abc.abstractmethod
    def with_natural_params(self, eta: Any) -> Self:
        """The same family, with the same fixed parameters, at another η."""

    @abc.abstractmethod
    def sufficient_stats(self, x: Numbers) -> Arrays:
        """u(x)."""

    @abc.abstractmethod
    def log_base_measure(self, x: Numbers) -> Array:
        """ln h(x)."""

    @abc.abstractmethod
    def log_normalizer(self, eta: Any) -> Array:
        """A(η) = −ln g(η). Its gradient is E[u(x)] (PRML 2.226)."""
