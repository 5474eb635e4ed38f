"""The base of the built-in exponential families, which checks and compiles their formulas."""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import guarded
from prmljax.core.density import at_value, on_support, read_value
from prmljax.core.distribution import Distribution
from prmljax.core.exponential_family import (
    ExponentialFamily,
    broadcast_tuple,
    flat_natural,
    layout_of,
    read_tuple,
    rebuilt,
)
from prmljax.data.inputs import Arrays, Numbers, Shape
from prmljax.data.pytree import replace
from prmljax.kernels import jit
from prmljax.numerics.elementary import nan_unless
from prmljax.numerics.linalg.derivatives import jacobian
from prmljax.numerics.linalg.matrices import matmul, symmetric


class ClosedFormFamily(ExponentialFamily):
    """An exponential family whose formulas see only valid arrays of one batch shape.

    η, u(x) and E[u(x)] are passed as separate arguments. The defaults are for u(x) = (x,) and h(x)
    = 1.
    """

    # The parameters are declared fields, so shapes and validity need no detour through A(η).
    event_shape = Distribution.event_shape
    _valid = Distribution._valid
    _example: ClassVar[tuple | dict]
    """Arguments or keywords for the member that `python -m prmljax` checks."""

    @abc.abstractmethod
    def _natural(self) -> Arrays:
        """Return η."""

    @abc.abstractmethod
    def _from_natural(self, *eta: Any, **_: Any) -> Self:
        """Return the member of the family at η."""

    def _expected_stats(self) -> Arrays:
        """Return E[u(x)]."""
        return (self.mean,)

    @abc.abstractmethod
    def _from_mean(self, *mu: Any, **_: Any) -> Self:
        """Return the member of the family whose E[u(x)] is `mu`."""

    def _stats(self, x: Any) -> Arrays:
        """Return u(x)."""
        return (x,)

    def _log_base(self, x: Any) -> Array:
        """Return ln h(x), at values in the support."""
        return jnp.zeros_like(x)

    @abc.abstractmethod
    def _log_normalizer(self, *eta: Any, **_: Any) -> Array:
        """Return A(η). It must not use `_expected_stats`, so that each can check the other."""

    @property
    @guarded
    def natural_params(self) -> Arrays:
        """η."""
        return self._natural()

    @property
    @guarded
    def mean_params(self) -> Arrays:
        """E[u(x)], which is ∇A(η)."""
        return self._expected_stats()

    def with_natural_params(self, eta: Any) -> Self:
        """The same family, with the same fixed parameters, at another η."""
        return rebuilt(self, type(self)._from_natural, "eta", eta, "the natural parameters of")

    def sufficient_stats(self, x: Numbers) -> Arrays:
        """u(x)."""
        return _stats(*read_value(self, x))

    def log_base_measure(self, x: Numbers) -> Array:
        """ln h(x): −inf off the support."""
        d, x = read_value(self, x)
        return at_value(d, partial(on_support, type(self)._log_base), x, light=True)

    def log_normalizer(self, eta: Any) -> Array:
        """A(η) = −ln g(η), or NaN where that is not finite. Its gradient is E[u(x)]."""
        return _log_normalizer(*read_tuple(self, "eta", eta))


def fisher_by_centring(d: Any, to_centred: Callable[..., Arrays]) -> Array:
    """Return the Fisher information, from that of a copy of `d` whose `loc` is 0.

    `to_centred` is the linear map from the η of `d` to the copy's. Far from the origin, that η
    holds the spread only as a small difference of large numbers.
    """
    layout, centred = layout_of(d), replace(d, loc=jnp.zeros_like(d.loc))

    def linear(eta: Array) -> Array:
        return layout.flatten(to_centred(*layout.unflatten(eta)))

    change = jacobian(linear, flat_natural(d))[1]
    return symmetric(matmul(change.mT, matmul(ExponentialFamily._fisher(centred), change)))


@jit
def _stats(d: ClosedFormFamily, x: Any) -> Arrays:
    return d._stats(x)


@jit(static_argnums=2)
def _log_normalizer(d: ClosedFormFamily, eta: list[Array], shape: Shape) -> Array:
    eta = broadcast_tuple(d, eta, shape)
    ok = d._from_natural(*eta)._valid()
    return nan_unless(ok, d._log_normalizer(*eta))
