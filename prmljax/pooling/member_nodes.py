"""Reweight a segment's quadrature nodes for one member, and find its posteriors at them."""

import math
from collections import OrderedDict
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.conjugate.hierarchies.base import Hierarchy
from prmljax.conjugate.hierarchies.matching import can_match, matched
from prmljax.conjugate.members import under_prior
from prmljax.data.pytree import replace
from prmljax.numerics.elementary import computed_once, mask_invalid
from prmljax.pooling.hyperposterior import Hyperposterior
from prmljax.pooling.log_posterior import centre_at, over_nodes
from prmljax.pooling.quadrature import range_shares

_WEAK_PRIORS = 4
_WEAK_SHARE = 1e-3
"""Each weak prior has the weight that adds this share to the variance of the whole prior."""


class MemberNodes(NamedTuple):
    """One member, and the nodes of its prior: T strengths with G centres each."""

    hierarchy: Hierarchy
    model: Any
    centre: Array
    """(T, G, D), at the member's features."""
    log_strength: Array
    """(T,)"""
    log_weight: Array
    """(T, G), given the member's present data."""

    @classmethod
    def of(cls, posterior: Hyperposterior, model: Any, features: Array, learned_from: Any) -> Self:
        """Return the nodes of one member, from its segment's row of the `posterior`.

        `learned_from` is None, or the statistics that the member had when the prior was learned.
        Their evidence is then divided out of the weights, and that of the present data multiplied
        in. A mixture's weights hold no member's evidence, so they are only multiplied.
        """
        hierarchy, (log_strength, coefficients, learned) = posterior.hierarchy, posterior.nodes
        centre = centre_at(coefficients, posterior.design(features))
        nodes = cls(hierarchy, model, centre, log_strength, learned)
        if learned_from is None and not posterior.is_mixture:
            return nodes._replace(log_weight=learned.clip(-80))
        now = hierarchy.likelihood(model)
        if learned_from is None:
            return nodes._with_weights(learned + nodes._log_evidence(now))

        nodes = nodes._with_weak_priors()
        then = hierarchy.likelihood(replace(model, _stats=learned_from))
        both = jax.tree.map(lambda *x: jnp.stack(x), then, now)  # so that they share one kernel
        old, new = jax.vmap(nodes._log_evidence)(both)
        if not posterior.is_mixture:
            old = old[_WEAK_PRIORS:]
            learned = jax.nn.log_softmax(learned - (old - jax.lax.stop_gradient(old.max())), None)
        changed = jnp.stack([(x[0] != x[1]).any() for x in jax.tree.leaves(both)]).any()
        weak = jnp.where(changed, nodes.log_weight[:_WEAK_PRIORS], -1e30)
        return nodes._with_weights(jnp.concatenate([weak, learned]) + new)

    def _with_weights(self, log_weight: Array) -> Self:
        """Return the nodes with weights in these proportions."""
        return self._replace(log_weight=jax.nn.log_softmax(log_weight, None).clip(-80))

    def _log_evidence(self, likelihood: Any) -> Array:
        """Return a likelihood's log evidence at each node, (T, G), less the greatest."""
        values = over_nodes(self.hierarchy.log_evidence, likelihood, self.centre, self.log_strength)
        values = computed_once(jnp.where(jnp.isnan(values), -1e30, values))
        return values - jax.lax.stop_gradient(values.max())

    def _with_weak_priors(self) -> Self:
        """Return the nodes after a few far weaker ones, which lie at the mean centre.

        Those have next to no weight unless new data contradict all the others. This is the robust
        mixture prior of Schmidli et al. (2014).
        """
        weight, weakest = self.weight, self.hierarchy.bounds[0] - 4
        usual = (weight.sum(1) * self.log_strength).sum()
        weak = jnp.linspace(weakest, (usual - 3).clip(weakest), _WEAK_PRIORS)
        extra = math.log(_WEAK_SHARE / weight.shape[1]) + weak - usual
        shape = _WEAK_PRIORS, *self.centre.shape[1:]
        middle = jnp.broadcast_to((weight[..., None] * self.centre).sum((0, 1)), shape)
        extra = jnp.broadcast_to(extra[:, None], shape[:2])
        return self._replace(
            centre=jnp.concatenate([middle, self.centre]),
            log_strength=jnp.append(weak, self.log_strength),
            log_weight=jnp.concatenate([extra, self.log_weight]),
        )

    @property
    def weight(self) -> Array:
        """The weights of the nodes, (T, G)."""
        return jnp.exp(self.log_weight)

    @property
    def centre_shares(self) -> Array:
        """The weights of the centres given each strength, (T, G)."""
        return jax.nn.softmax(self.log_weight, -1)

    def range_weights(self, cuts: tuple[float, ...]) -> Array:
        """Return (K, T, G): the nodes' weights, given each range of the strength's mass."""
        return range_shares(self.weight.sum(1), cuts)[..., None] * self.centre_shares

    def marginals(self, name: str | None) -> OrderedDict:
        """Return all the marginals, or the one named, or for "" the first, as (T, G, *terms)."""

        def at(*node: Any) -> OrderedDict:
            return OrderedDict(self.hierarchy.marginals(*node))  # JAX would sort a plain dict

        found = over_nodes(at, self.model, self.centre, self.log_strength)
        if name and name not in found:
            known = ", ".join(map(repr, found))
            raise ValueError(f"parameter must be one of {known}, but is {name!r}")
        names = list(found) if name is None else [name or next(iter(found))]
        return OrderedDict((each, found[each]) for each in names)

    def nearest_prior(self, weight: Array) -> Any:
        """Return the hierarchy's `nearest_prior` for these weights of the nodes, (T, G)."""
        strengths = jnp.broadcast_to(self.log_strength[:, None], weight.shape).ravel()
        centres = self.centre.reshape(weight.size, -1)
        prior = self.hierarchy.nearest_prior(self.model, centres, strengths, weight.ravel())
        return mask_invalid(~jnp.isnan(weight.sum()), prior)

    def merged(self, name: str, d: Any, weight: Array, shared: Any = 0) -> Any:
        """Return one distribution for the marginal `d` under nodes with these weights, (T, G).

        `shared` is as for `matched`. A family that it cannot match takes the `nearest_prior`.
        """
        if can_match(d):
            return matched(flat_nodes(d), weight.ravel(), shared)
        return under_prior(self.model, self.nearest_prior(weight)).marginals()[name]


def flat_nodes(tree: Any) -> Any:
    """Return leaves of (T, G, ...) as (T × G, ...)."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
