"""The posterior of the priors' parameters for each segment, learned from a model's members."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.hierarchies.base import Hierarchy, Members
from prmljax.conjugate.hierarchies.choice import hierarchy_of
from prmljax.conjugate.hierarchies.general import GeneralHierarchy
from prmljax.conjugate.hierarchies.variances import Variances
from prmljax.conjugate.mixed import without_mixture
from prmljax.core.batched import dtype_of
from prmljax.core.registry import is_builtin
from prmljax.data.pytree import Pytree, fields_of, replace
from prmljax.fitting.empirical_bayes import segment_priors
from prmljax.kernels import array_namespace, jit
from prmljax.numerics.elementary import mask_invalid, share, sqrt
from prmljax.pooling.coarsening import fewest_nodes
from prmljax.pooling.padding import padded_members, sample_capacity, segment_padding
from prmljax.pooling.quadrature import Nodes, differentiable, merge_strengths, place_nodes
from prmljax.pooling.search import search
from prmljax.pooling.thinning import sample_size, thinned


def has_data(model: Any) -> Any:
    """Return which members have rows that say something of the unknown, unlike rows of 0 trials."""
    sums = {name: total.value for name, total in model._stats.totals().items()}
    xp, rank = array_namespace(sums), len(model.batch_shape)
    has_rows = xp.asarray(model.count) != 0
    # Only the statistics of counts have a log-likelihood, and their likelihood is in the others.
    if not is_builtin(type(model)) or sums.pop("log_likelihood", None) is None:
        return has_rows
    del sums["count"]
    nonzero = [(xp.asarray(x) != 0).any(tuple(range(rank, x.ndim))) for x in sums.values()]
    return has_rows & xp.stack(nonzero).any(0)


class Hyperposterior(Pytree):
    """The posterior of each segment's centre and strength, as weighted nodes.

    Every leaf has a row for each segment. A segment with no answer has weights of NaN.
    """

    hierarchy: Hierarchy
    nodes: Nodes
    feature_mean: Array
    """(segments, P)"""
    feature_scale: Array
    """(segments, P)"""
    is_mixture: bool = eqx.field(static=True)
    """Whether the strengths are a mixture's components, of which each member draws its own."""

    def design(self, features: Array) -> Array:
        """Return a 1 and the standardised features. NaN stands for the mean."""
        standard = jnp.where(jnp.isnan(features), 0, features - self.feature_mean)
        ones = jnp.ones((*standard.shape[:-1], 1), standard.dtype)
        return jnp.concatenate([ones, standard / self.feature_scale], -1)

    @classmethod
    def learn(
        cls,
        model: Any,
        segment: Any,
        segments: int,
        features: Any,
        repeats: Any = 1,
        components: int = 1,
        fewest: bool = False,
    ) -> Self:
        """Return the posterior of each segment's prior, given the members of `model`.

        Args:
            model: A conjugate model.
            segment: Each member's segment, in the model's batch shape.
            segments: Their number.
            features: (*batch, P).
            repeats: How many equal members each one stands for.
            components: The number of a mixture's components, or 1.
            fewest: Whether to use `fewest_nodes`, which needs concrete members.
        """
        if features.shape[-1] and hierarchy_of(model) is GeneralHierarchy:
            raise ValueError(f"{type(model).__name__} takes no features, as its prior has no link")
        if features.shape[-1] and components > 1:
            raise ValueError("give features or num_components, but not both")
        given = _as_members(without_mixture(model), segment, segments, features, repeats)
        rows = segment_padding(segments, given)
        padded = replace(padded_members(given), segments=rows.length)
        members, hierarchy, *standardisation = _prepare(padded)
        capacity = sample_capacity(given, sample_size(hierarchy, members))
        if components > 1:
            nodes = _mixture_nodes(hierarchy, members, padded.data, components, capacity)
        else:
            sizes = np.bincount(given.segment, given.weight) if fewest else None
            nodes = _finished(_nodes(hierarchy, members, capacity, sizes), hierarchy, members)
        return rows.trim(cls(hierarchy, nodes, *standardisation, components > 1))

    def saved(self) -> dict[str, Any]:
        """Return the arrays by name. The names are part of the file format."""
        fields = fields_of(self.hierarchy).items()
        return self.nodes._asdict() | {
            "feature_mean": self.feature_mean,
            "feature_scale": self.feature_scale,
            "is_mixture": self.is_mixture,
            "scales": tuple((k, tuple(x) if isinstance(x, tuple) else x) for k, x in fields),
        }

    @classmethod
    def from_saved(cls, model: Any, parts: dict[str, Any]) -> Self:
        """Return the posterior whose `saved` gave these parts, for a model of its kind."""
        scales = {k: Variances(*x) if isinstance(x, tuple) else x for k, x in parts["scales"]}
        nodes = Nodes(*(parts[name] for name in Nodes._fields))
        own = parts["feature_mean"], parts["feature_scale"], parts["is_mixture"]
        return cls(hierarchy_of(model)(**scales), nodes, *own)


def _as_members(model: Any, segment: Any, segments: int, features: Any, repeats: Any) -> Members:
    """Return the model's members, with the features as their `design` until `_prepare`."""
    xp, dtype = array_namespace(model, segment, features), dtype_of(model)
    weight = has_data(model).astype(dtype) * xp.asarray(repeats, dtype)
    segment, features = xp.asarray(segment, np.int32), xp.asarray(features, dtype)
    return Members(model, segment, weight, features, segments)


@jit
def _prepare(members: Members) -> tuple[Members, Hierarchy, Array, Array]:
    """Standardise the features, fit the hierarchy's scales, and reduce the model to likelihoods.

    Returns:
        The members, the hierarchy, and the features' mean and scale, each (segments, P).
    """
    features = jnp.where(members.weight[:, None] > 0, members.design, 0)
    mean = jax.lax.stop_gradient(members.mean(features))
    centred = features - members.per_member(mean)
    scale = jax.lax.stop_gradient(sqrt(replace(members, segments=1).mean(centred**2)))
    design = jnp.concatenate([jnp.ones_like(members.weight)[:, None], share(centred, scale)], 1)
    members = replace(members, design=design)
    hierarchy = hierarchy_of(members.data).fit(members)
    likelihoods = jax.vmap(type(hierarchy).likelihood)(members.per_member(hierarchy), members.data)
    return replace(members, data=likelihoods), hierarchy, mean, jnp.broadcast_to(scale, mean.shape)


def _nodes(hierarchy: Hierarchy, members: Members, capacity: int, sizes: Any = None) -> Nodes:
    """Return the nodes of the members, or of a sample of `capacity` of them if they are many.

    With the `sizes` of the segments, they are the `fewest_nodes`.
    """
    sample = thinned(hierarchy, members, capacity)
    found = hierarchy, sample, search(hierarchy, sample)
    return place_nodes(*found) if sizes is None else fewest_nodes(*found, sizes)


@jit
def _finished(nodes: Nodes, hierarchy: Hierarchy, members: Members) -> Nodes:
    """Return the nodes with derivatives, and with NaN where there are too few members."""
    return _nan_if_too_few(differentiable(nodes, hierarchy, members), members)


def _nan_if_too_few(nodes: Nodes, members: Members) -> Nodes:
    """Return the nodes with weights of NaN for each segment of fewer than two members."""
    return nodes._replace(log_weight=mask_invalid(members.sizes > 1.5, nodes.log_weight))


def _mixture_nodes(
    hierarchy: Hierarchy, members: Members, model: Any, components: int, capacity: int
) -> Nodes:
    """Return one strength for each component of the most probable mixture.

    Each component is then pooled from the members that it is responsible for, and has the mean of
    its posterior variance. So none is narrower than those members can show.
    """
    model = _for_clustering(hierarchy, members, model)
    best = segment_priors(model, members.segment, members.segments, components).value
    responsibilities = model.with_prior(best[members.segment]).posterior().weights
    each = _by_component(members, responsibilities)
    nodes = [_nodes(hierarchy, own, capacity) for own in each]
    return _joined(nodes, best.weights, hierarchy, each, members)


@jit
def _for_clustering(hierarchy: Hierarchy, members: Members, model: Any) -> Any:
    """Return the model to which a mixture is fitted, with no data where a member has no weight."""
    model = jax.vmap(type(hierarchy).for_clustering)(members.per_member(hierarchy), model)
    return replace(model, _stats=model._stats.discounted(jnp.sign(members.weight)))


@jit
def _by_component(members: Members, responsibilities: Array) -> list[Members]:
    """Return the members as each component weights them, by its column of `responsibilities`."""
    weights = jnp.where(members.weight > 0, members.weight * responsibilities.T, 0)
    return [replace(members, weight=weight) for weight in weights]


@jit
def _joined(
    nodes: list[Nodes], weights: Array, hierarchy: Hierarchy, each: list[Members], members: Members
) -> Nodes:
    """Merge each component's nodes to one strength, and give that the component's weight."""
    nodes = [differentiable(x, hierarchy, own) for x, own in zip(nodes, each, strict=True)]
    single = (merge_strengths(x, (0.0, 1.0)) for x in nodes)
    joined = jax.tree.map(lambda *x: jnp.concatenate(x, 1), *single)
    log_weight = joined.log_weight + jnp.log(weights.clip(1e-30))[..., None]
    return _nan_if_too_few(joined._replace(log_weight=log_weight), members)
