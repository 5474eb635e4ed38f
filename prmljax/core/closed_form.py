"""The built-in exponential families: checks and compilation around their closed forms."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import guarded, spoil
from prmljax.core.distribution import Distribution, on_support
from prmljax.core.exponential_family import Arrays, ExponentialFamily
from prmljax.core.inputs import Numbers, Shape, as_floats, evaluate, is_traced
from prmljax.numerics.elementary import nan_unless


class ClosedFormFamily(ExponentialFamily):
    """A family states its formulas in the private methods, for clean arrays of one batch shape."""

    @abc.abstractmethod
    def _natural(self) -> Arrays: ...

    @abc.abstractmethod
    def _from_natural(self, *eta: Array) -> Self: ...

    @abc.abstractmethod
    def _expected_stats(self) -> Arrays: ...

    @abc.abstractmethod
    def _from_mean(self, *mu: Array) -> Self: ...

    @abc.abstractmethod
    def _stats(self, x: Any) -> Arrays: ...

    @abc.abstractmethod
    def _log_base(self, x: Any) -> Array: ...

    @abc.abstractmethod
    def _log_normalizer(self, *eta: Array) -> Array:
        """A(η), written without `_expected_stats`, so that each can check the other."""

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
        return self._rebuilt(type(self)._from_natural, "eta", eta, "the natural parameters of")

    def with_mean_params(self, mu: Any) -> Self:
        """The member of the same family whose E[u(x)] is `mu`."""
        return self._rebuilt(type(self)._from_mean, "mu", mu, "E[u(x)] under")

    def sufficient_stats(self, x: Numbers) -> Arrays:
        """u(x)."""
        return _stats(*self._with_value(x))

    def log_base_measure(self, x: Numbers) -> Array:
        """ln h(x): −inf off the support."""
        return on_support(type(self)._log_base, *self._with_value(x))

    def log_normalizer(self, eta: Any) -> Array:
        """A(η) = −ln g(η), or NaN where that is not finite. Its gradient is E[u(x)]."""
        return _log_normalizer(*self._with_tuple("eta", eta))

    def _with_tuple(self, name: str, values: Any) -> tuple[Self, list[Any], Shape]:
        """This family and an η or an E[u] in one dtype, and the batch shape of the latter."""
        events = self._stat_shapes()
        if not isinstance(values, tuple | list) or len(values) != len(events):
            raise ValueError(f"{name} of {type(self).__name__} is a tuple of length {len(events)}")
        named = {f"{name}[{i}]": value for i, value in enumerate(values)}
        arrays = as_floats(named, self._dtype)
        shape = self._batch_of(dict(zip(named, arrays, strict=True)), events)
        return self._astype(arrays[0].dtype), arrays, shape

    def _stat_shapes(self) -> list[Shape]:
        eta = jax.eval_shape(_natural, self)
        return [part.shape[len(self.batch_shape) :] for part in eta]

    def _rebuilt(self, make: Callable[..., Self], name: str, values: Any, role: str) -> Self:
        d, arrays, shape = self._with_tuple(name, values)
        new, ok = evaluate(lambda *args: _rebuild(make, *args, shape), d, arrays)
        if not is_traced(ok) and not np.all(ok):
            index = tuple(map(int, np.unravel_index(np.argmin(ok), ok.shape)))
            parts = zip(arrays, self._stat_shapes(), strict=True)
            shown = tuple(np.broadcast_to(x, ok.shape + e)[index].tolist() for x, e in parts)
            raise ValueError(
                f"{name} must be {role} some {type(self).__name__}, "
                f"but {f'at index {index} ' * bool(index)}it is {shown}"
            )
        return new


@jax.jit
def _natural(d: ClosedFormFamily) -> Arrays:
    return d._natural()


@jax.jit
def _stats(d: ClosedFormFamily, x: Any) -> Arrays:
    return d._stats(x)


def _spread(d: ClosedFormFamily, values: list[Array], shape: Shape) -> list[Array]:
    events = d._stat_shapes()
    return [jnp.broadcast_to(x, shape + e) for x, e in zip(values, events, strict=True)]


@jax.jit(static_argnums=(0, 3))
def _rebuild(
    make: Callable[..., Distribution], d: ClosedFormFamily, values: list[Array], shape: Shape
) -> tuple[Any, Array]:
    new = make(d, *_spread(d, values, shape))
    ok = new._valid()
    return spoil(ok, new), ok


@jax.jit(static_argnums=2)
def _log_normalizer(d: ClosedFormFamily, eta: list[Array], shape: Shape) -> Array:
    eta = _spread(d, eta, shape)
    ok = d._from_natural(*eta)._valid()
    return nan_unless(ok, d._log_normalizer(*eta))
