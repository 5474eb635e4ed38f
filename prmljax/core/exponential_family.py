"""The exponential family, p(x | η) = h(x) exp(ηᵀu(x) − A(η)), where A = −ln g (PRML 2.4)."""

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import astype, dtype_of, each_member
from prmljax.core.distribution import Distribution
from prmljax.core.estimation import Estimate
from prmljax.core.flatten import Layout
from prmljax.core.likelihood import first_guess
from prmljax.core.sufficient import has_sufficient_means, maximize_from_means
from prmljax.data.inputs import Arrays, Frozen, Numbers, Shape, as_floats, batch_of
from prmljax.data.rows import Rows
from prmljax.kernels import evaluate, if_concrete, jit
from prmljax.numerics.elementary import nan_unless, trailing
from prmljax.numerics.linalg.derivatives import gradient_and_hessian
from prmljax.numerics.solvers.newton import invert_gradient

E = TypeVar("E", bound="ExponentialFamily")


class ExponentialFamily(Distribution):
    """A distribution of the form p(x | η) = h(x) exp(ηᵀu(x) − A(η)) (PRML 2.194).

    η, u(x) and E[u(x)] are tuples of arrays of one structure, even of length 1. A square matrix
    among them is taken to be symmetric.

    To define a family, give its `extend.parameter` fields, a `support` from `pj.constraints`, and
    the five abstract members, written for batches. The density, both mean maps, the Fisher
    information, the KL divergence and `fit` follow from those.

    >>> d = pj.Poisson(1.0)
    >>> jax.grad(d.log_normalizer)(d.natural_params), d.mean_params
    ((Array(1., dtype=float32),), (Array(1., dtype=float32),))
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
        if self._constraints():
            return super().batch_shape
        return jax.eval_shape(_own_normalizer, self).shape

    @property
    def event_shape(self) -> Any:
        """The shape of one value. By default, that of the first part of η of the support's rank."""
        rank = self.support.ndim
        fitting = (
            [event for event in layout_of(self).events if len(event) == rank] if rank else [()]
        )
        if not fitting:
            raise NotImplementedError(f"{type(self).__name__} must define event_shape")
        return fitting[0]

    @property
    def mean_params(self) -> Arrays:
        """E[u(x)], which is ∇A(η) (PRML 2.226)."""
        return _normalizer_gradient(self)

    def with_mean_params(self, mu: Any) -> Self:
        """The member of the same family whose E[u(x)] is `mu`."""
        return rebuilt(self, type(self)._from_mean, "mu", mu, "E[u(x)] under")

    def fisher_information(self) -> Array:
        """∇²A(η) = cov[u(x)] over the flattened η, (*batch, P, P).

        A symmetric matrix flattens to its lower triangle, by rows. An entry off its diagonal
        stands twice in ηᵀu, so the statistic that goes with it is twice the entry of u.
        """
        return _fisher_information(self)

    def _valid(self) -> Array:
        return super()._valid() & jnp.isfinite(_own_normalizer(self))

    def _masked(self, ok: Array) -> Self:
        # Fields that are not declared as parameters need not have the batch's shape.
        return super()._masked(ok) if self._constraints() else self

    def _log_prob(self, x: Any) -> Array:
        exponent = natural_dot(self, _natural(self), self.sufficient_stats(x))
        return self.log_base_measure(x) + exponent - _own_normalizer(self)

    def _kl(self, other: Self) -> Array:
        step = [y - x for x, y in zip(_natural(self), _natural(other), strict=True)]
        return (
            _own_normalizer(other)
            - _own_normalizer(self)
            - natural_dot(self, step, self.mean_params)
        )

    def _start(self, rows: Rows, frozen: Frozen) -> Self:
        if self._fits_from_means(frozen):  # the likelihood is concave in η, so any start will do
            return first_guess(self, rows, frozen)
        return super()._start(rows, frozen)

    def _search(self, rows: Rows, frozen: Frozen) -> Estimate:
        if self._fits_from_means(frozen):
            return maximize_from_means(self, rows, frozen)
        return super()._search(rows, frozen)

    def _fits_from_means(self, frozen: Frozen) -> bool:
        # A density of the family's own may keep digits that ηᵀu − A loses.
        is_plain = type(self)._log_prob is ExponentialFamily._log_prob
        return is_plain and has_sufficient_means(self, frozen)

    def _product(self, factors: Sequence[Self], powers: Sequence[Array], base: Arrays) -> Self:
        """Return ∏ factor^power, normalised, given that ln h(x) is baseᵀu(x) plus a constant."""
        spare, eta = sum(powers) - 1, []
        for c, *parts in zip(base, *map(_natural, factors), strict=True):
            terms = (log_power(w, x, c.ndim) for w, x in zip(powers, parts, strict=True))
            eta.append(sum(terms, trailing(jnp.asarray(spare), c.ndim) * c))
        return self.with_natural_params(eta)

    def _fisher(self) -> Array:
        """Return ∇²A(η), for valid parameters."""
        return gradient_and_hessian(partial(flat_normalizer, self), flat_natural(self))[1]

    def _conjugate_log_normalizer(self, nu: Array, *chi: Any, **_: Any) -> Array | None:
        """Return ln ∫ exp(ν (ηᵀχ − A(η))) dη, or None if it has no closed form."""
        return None

    def _from_mean(self, *mu: Any, **_: Any) -> Self:
        """Return the member whose E[u(x)] is `mu`, by Newton's method on ∇A(η) = mu."""
        layout = layout_of(self)

        def local(eta: Array, d: Self) -> tuple[Array, Array, Array]:
            return flat_normalizer(d, eta), *gradient_and_hessian(partial(flat_normalizer, d), eta)

        eta = invert_gradient(local, self, layout.flatten(mu, dual=True), flat_natural(self))
        return self.with_natural_params(layout.unflatten(eta))


@jit
def _natural(d: ExponentialFamily) -> Arrays:
    eta = d.natural_params
    if not isinstance(eta, tuple):
        raise TypeError(f"natural_params of {type(d).__name__} must be a tuple, even of length 1")
    return tuple(jnp.asarray(part, dtype_of(d)) for part in eta)


@jit
def _own_normalizer(d: ExponentialFamily) -> Array:
    return d.log_normalizer(_natural(d))


@jit
def _normalizer_gradient(d: ExponentialFamily) -> Arrays:
    eta = tuple(broadcast_tuple(d, _natural(d), d.batch_shape))
    return jax.grad(lambda eta: nan_unless(d._valid(), d.log_normalizer(eta)).sum())(eta)


@jit
def _fisher_information(d: ExponentialFamily) -> Array:
    ok = d._valid()
    return nan_unless(trailing(ok, 2), d._masked(ok)._fisher())


@jit(static_argnums=0)
def _rebuild(
    make: Callable[..., Distribution], d: ExponentialFamily, *values: Array
) -> tuple[Any, Array]:
    new = make(d, *broadcast_tuple(d, values, read_tuple(d, "", values)[2]))
    ok = new._valid()
    return new._masked(ok), ok


def log_power(power: Array, log: Array, rank: int) -> Array:
    """Return ln(x^power) from ln x, which has `rank` event axes. Any x to the power 0 is 1."""
    power = trailing(power, rank)
    return power * jnp.where((power == 0) & jnp.isinf(log), 0, log)


def layout_of(d: ExponentialFamily) -> Layout:
    """Return the shapes of the parts of one member's η."""
    rank = len(d.batch_shape)
    return Layout(tuple(part.shape[rank:] for part in jax.eval_shape(_natural, d)))


def flat_natural(d: ExponentialFamily) -> Array:
    """Return η as one vector, (*batch, P)."""
    return layout_of(d).flatten(_natural(d))


def flat_normalizer(d: ExponentialFamily, eta: Array) -> Array:
    """Return A at a flattened η."""
    return d.log_normalizer(layout_of(d).unflatten(eta))


def natural_dot(d: ExponentialFamily, eta: Sequence[Array], u: Sequence[Array]) -> Array:
    """Return ηᵀu, summed over the parts and their event axes."""
    axes = (tuple(range(-len(event), 0)) for event in layout_of(d).events)
    first, *rest = ((x * y).sum(a) for x, y, a in zip(eta, u, axes, strict=True))
    return sum(rest, first)


def read_tuple(d: E, name: str, values: Any) -> tuple[E, list[Any], Shape]:
    """Return the family and a user's η or E[u] in one dtype, and the latter's batch shape."""
    events = layout_of(d).events
    if not isinstance(values, tuple | list) or len(values) != len(events):
        raise ValueError(f"{name} of {type(d).__name__} is a tuple of length {len(events)}")
    named = {f"{name}[{i}]": value for i, value in enumerate(values)}
    arrays = as_floats(named, dtype_of(d))
    shape = batch_of(dict(zip(named, arrays, strict=True)), events)
    return astype(d, arrays[0].dtype), arrays, shape


def broadcast_tuple(d: ExponentialFamily, values: Sequence[Array], shape: Shape) -> list[Array]:
    """Return the parts of an η or an E[u], each broadcast to the batch `shape`."""
    events = layout_of(d).events
    return [jnp.broadcast_to(x, shape + e) for x, e in zip(values, events, strict=True)]


def rebuilt(d: E, make: Callable[..., E], name: str, values: Any, role: str) -> E:
    """Return `make(d, *values)`. If a member is not valid, raise that `name` must be `role` one."""
    d, arrays, shape = read_tuple(d, name, values)
    events = layout_of(d).events

    def run(d: E, arrays: list) -> tuple[Any, Array]:
        # Otherwise the result need not have the whole batch, in every field.
        if not d._is_separable() or d.batch_shape not in ((), shape):
            return _rebuild(make, d, *arrays)
        operands = ((x, x.shape[: x.ndim - len(e)]) for x, e in zip(arrays, events, strict=True))
        return each_member(d, partial(_rebuild, make), *operands)

    new, ok = evaluate(run, d, arrays)
    _require_reached(ok, arrays, events, f"{name} must be {role} some {type(d).__name__}")
    return new


@if_concrete
def _require_reached(ok: Any, arrays: list, events: tuple[Shape, ...], rule: str) -> None:
    """Raise for the first member that is not `ok`, and show its entries of `arrays`."""
    if not ok.all():
        index = tuple(map(int, np.unravel_index(ok.argmin(), ok.shape)))
        parts = zip(arrays, events, strict=True)
        shown = tuple(np.broadcast_to(x, ok.shape + e)[index].tolist() for x, e in parts)
        raise ValueError(f"{rule}, but {f'at index {index} ' * bool(index)}it is {shown}")
