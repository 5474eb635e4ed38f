"""p(x | η) = h(x) g(η) exp(ηᵀu(x)), with A(η) = −ln g(η) (PRML 2.4)."""

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.distribution import Distribution
from prmljax.core.flatten import Layout, gradient_and_hessian
from prmljax.core.inputs import Numbers, Shape, as_floats, evaluate, is_traced
from prmljax.numerics.convex import invert_gradient
from prmljax.numerics.elementary import nan_unless, trailing

Arrays = tuple[Array, ...]


class ExponentialFamily(Distribution):
    """A distribution of the form h(x) exp(ηᵀu(x) − A(η)).

    η, u(x) and E[u(x)] are tuples of arrays of one structure, even of length 1. A square matrix
    among them is taken to be symmetric.

    To define a family, give its fields, a `support` from `pj.constraints`, and the five abstract
    members, written for batches. The density, both mean maps, the Fisher information and the KL
    divergence follow from those.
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
        """A(η) = −ln g(η), and NaN or inf where the density has no normaliser."""

    @property
    def batch_shape(self) -> Shape:
        return jax.eval_shape(_own_normalizer, self).shape

    @property
    def event_shape(self) -> Any:
        """The shape of one value. By default, that of the first part of η of the support's rank."""
        rank = self.support.ndim
        fitting = [event for event in self._layout().events if len(event) == rank] if rank else [()]
        if not fitting:
            raise NotImplementedError(f"{type(self).__name__} must define event_shape")
        return fitting[0]

    @property
    def mean_params(self) -> Arrays:
        """E[u(x)], which is ∇A(η) (PRML 2.226)."""
        return _normalizer_gradient(self)

    def with_mean_params(self, mu: Any) -> Self:
        """The member of the same family whose E[u(x)] is `mu`."""
        return self._rebuilt(type(self)._from_mean, "mu", mu, "E[u(x)] under")

    def fisher_information(self) -> Array:
        """∇²A(η) = cov[u(x)] over the flattened η, (*batch, P, P).

        A symmetric matrix flattens to its lower triangle, by rows. An entry off its diagonal
        stands twice in ηᵀu, so the statistic that goes with it is twice the entry of u.
        """
        return _fisher_information(self)

    def _layout(self) -> Layout:
        rank = len(self.batch_shape)
        return Layout(tuple(part.shape[rank:] for part in jax.eval_shape(_natural, self)))

    def _flat_natural(self) -> Array:
        return self._layout().flatten(_natural(self))

    def _flat_normalizer(self, eta: Array) -> Array:
        return self.log_normalizer(self._layout().unflatten(eta))

    def _dot(self, eta: Sequence[Array], u: Sequence[Array]) -> Array:
        axes = (tuple(range(-len(event), 0)) for event in self._layout().events)
        first, *rest = ((x * y).sum(a) for x, y, a in zip(eta, u, axes, strict=True))
        return sum(rest, first)

    def _valid(self) -> Array:
        return jnp.isfinite(_own_normalizer(self))

    def _spoiled(self, ok: Array) -> Self:
        return self  # a user's fields need not have the batch's shape

    def _log_prob(self, x: Any) -> Array:
        exponent = self._dot(_natural(self), self.sufficient_stats(x))
        return self.log_base_measure(x) + exponent - _own_normalizer(self)

    def _kl(self, other: Self) -> Array:
        step = [y - x for x, y in zip(_natural(self), _natural(other), strict=True)]
        return _own_normalizer(other) - _own_normalizer(self) - self._dot(step, self.mean_params)

    def _fisher(self) -> Array:
        return gradient_and_hessian(self._flat_normalizer, self._flat_natural())[1]

    def _conjugate_log_normalizer(self, nu: Array, *chi: Any, **_: Any) -> Array | None:
        """ln ∫ exp(ν (ηᵀχ − A(η))) dη, if it has a closed form."""
        return None

    def _from_mean(self, *mu: Any, **_: Any) -> Self:
        layout = self._layout()

        def local(eta: Array, d: Self) -> tuple[Array, Array, Array]:
            return d._flat_normalizer(eta), *gradient_and_hessian(d._flat_normalizer, eta)

        eta = invert_gradient(local, self, layout.flatten(mu, dual=True), self._flat_natural())
        return self.with_natural_params(layout.unflatten(eta))

    def _with_tuple(self, name: str, values: Any) -> tuple[Self, list[Any], Shape]:
        """This family and an η or an E[u] in one dtype, and the batch shape of the latter."""
        events = self._layout().events
        if not isinstance(values, tuple | list) or len(values) != len(events):
            raise ValueError(f"{name} of {type(self).__name__} is a tuple of length {len(events)}")
        named = {f"{name}[{i}]": value for i, value in enumerate(values)}
        arrays = as_floats(named, self._dtype)
        shape = self._batch_of(dict(zip(named, arrays, strict=True)), events)
        return self._astype(arrays[0].dtype), arrays, shape

    def _spread(self, values: Sequence[Array], shape: Shape) -> list[Array]:
        events = self._layout().events
        return [jnp.broadcast_to(x, shape + e) for x, e in zip(values, events, strict=True)]

    def _rebuilt(self, make: Callable[..., Self], name: str, values: Any, role: str) -> Self:
        """`make(self, *values)`, after checks that name the first member that cannot be."""
        d, arrays, shape = self._with_tuple(name, values)
        events = d._layout().events

        def run(d: Self, arrays: list) -> tuple[Any, Array]:
            # Otherwise the result need not have the whole batch, in every field.
            if not d._is_separable() or d.batch_shape not in ((), shape):
                return _rebuild(make, d, *arrays)
            operands = (
                (x, x.shape[: x.ndim - len(e)]) for x, e in zip(arrays, events, strict=True)
            )
            return d._each_member(partial(_rebuild, make), *operands)

        new, ok = evaluate(run, d, arrays)
        if not is_traced(ok) and not np.asarray(ok).all():
            index = tuple(map(int, np.unravel_index(np.asarray(ok).argmin(), ok.shape)))
            parts = zip(arrays, events, strict=True)
            shown = tuple(np.broadcast_to(x, ok.shape + e)[index].tolist() for x, e in parts)
            raise ValueError(
                f"{name} must be {role} some {type(self).__name__}, "
                f"but {f'at index {index} ' * bool(index)}it is {shown}"
            )
        return new


@jax.jit
def _natural(d: ExponentialFamily) -> Arrays:
    eta = d.natural_params
    if not isinstance(eta, tuple):
        raise TypeError(f"natural_params of {type(d).__name__} must be a tuple, even of length 1")
    return tuple(jnp.asarray(part, d._dtype) for part in eta)


@jax.jit
def _own_normalizer(d: ExponentialFamily) -> Array:
    return d.log_normalizer(_natural(d))


@jax.jit
def _normalizer_gradient(d: ExponentialFamily) -> Arrays:
    eta = tuple(d._spread(_natural(d), d.batch_shape))
    return jax.grad(lambda eta: nan_unless(d._valid(), d.log_normalizer(eta)).sum())(eta)


@jax.jit
def _fisher_information(d: ExponentialFamily) -> Array:
    ok = d._valid()
    return nan_unless(trailing(ok, 2), d._spoiled(ok)._fisher())


@jax.jit(static_argnums=0)
def _rebuild(
    make: Callable[..., Distribution], d: ExponentialFamily, *values: Array
) -> tuple[Any, Array]:
    new = make(d, *d._spread(values, d._with_tuple("", values)[2]))
    ok = new._valid()
    return new._spoiled(ok), ok
