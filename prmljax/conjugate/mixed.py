"""Inference under a prior that is a mixture of conjugate ones.

The posterior is the mixture of the components' own posteriors, with each weight multiplied by
that component's evidence. So a model's formulas only ever see one component at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import guarded
from prmljax.core.combining import stack
from prmljax.core.distribution import Distribution
from prmljax.data.pytree import assemble, replace
from prmljax.kernels import array_namespace, device_array, jit, map_members
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import computed_once
from prmljax.numerics.special.simplex import log_mix, shares

F = TypeVar("F", bound=Callable[..., Any])


def is_mixed(model: Any) -> bool:
    return isinstance(model._prior, Mixture)


def as_mixture(weights: Any, components: Any) -> Any:
    """Return a `Mixture` of computed parts that have one batch shape, with no checks."""
    return assemble(Mixture, _weights=weights, components=components)


def _under_component(model: Any, k: int) -> Any:
    return replace(model, _prior=model._prior.components[..., k])


def without_mixture(model: Any) -> Any:
    """Return the model under a plain prior, for a caller that reads only the prior's family."""
    return _under_component(model, 0) if is_mixed(model) else model


def map_components(model: Any, formula: Callable[[Any], Any]) -> Any:
    """Return `formula(model)` under each component, with the components as a last batch axis."""
    axis = len(model.batch_shape)
    mapped = jax.vmap(lambda prior: formula(replace(model, _prior=prior)), axis, axis)
    return mapped(model._prior.components)


def _mixed(model: Any, formula: Callable[[Any], Array]) -> tuple[Array, Array]:
    """Return the log evidence and the posterior weights, from a plain prior's log evidence."""
    each = computed_once(map_components(model, formula))
    return log_mix(each, shares(model._prior.weights), -1)


def _weights(model: Any) -> Array:
    """Return the posterior weights, (*batch, K)."""
    return _mixed(model, type(model)._relative_evidence)[1]


_checked_weights = guarded(_weights)


def posterior(model: Any) -> Mixture:
    return as_mixture(_weights(model), map_components(model, type(model)._posterior))


def averaged_evidence(model: Any, formula: Callable[[Any], Array]) -> Array:
    """Return a log evidence under any prior, from its formula for a plain one."""
    if not is_mixed(model):
        return formula(model)
    return jnp.where(model.count == 0, 0, _mixed(model, formula)[0])


def per_component(method: F) -> F:
    """Decorate a public method that is written for a plain prior, so that it takes a mixture too.

    The method then runs under each component, and the posterior weights combine its results.
    Distributions become a `Mixture`, as does each of a dict of marginals, and arrays are averaged.
    """

    @functools.wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_mixed(self):
            return method(self, *args, **kwargs)
        size = self._prior.components.batch_shape[-1]
        each = [method(_under_component(self, k), *args, **kwargs) for k in range(size)]
        weights = _checked_weights(self)
        if isinstance(each[0], dict):
            return {name: _marginal_mixture(weights, [x[name] for x in each]) for name in each[0]}
        if isinstance(each[0], Distribution):
            return _mixture(weights, each)
        return _average(weights, each)

    return run  # type: ignore[return-value]


def _mixture(weights: Array, each: list[Any]) -> Mixture:
    components = stack(each, -1)
    return as_mixture(device_array(weights, components.batch_shape), components)


def _marginal_mixture(weights: Array, each: list[Any]) -> Mixture:
    """Return the mixture of one marginal. The entries of a vector share their member's weights."""
    if len(each[0].batch_shape) == weights.ndim:
        weights = array_namespace(weights).asarray(weights)[..., None, :]
    return _mixture(weights, each)


def _average(weights: Array, each: list[Any]) -> Array:
    if not hasattr(each[0], "dtype"):
        raise TypeError(f"under a Mixture prior, a {type(each[0]).__name__} cannot be a component")
    operands = [(x, x.shape) for x in each]
    return map_members(_weighted_sum, (weights, weights.shape[:-1]), *operands, light=True)


@jit
def _weighted_sum(weights: Array, *each: Array) -> Array:
    return (weights * jnp.where(weights == 0, 0, jnp.stack(each, -1))).sum(-1)
