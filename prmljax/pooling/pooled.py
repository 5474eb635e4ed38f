"""Partial pooling of a model's members: the hierarchical model of BDA chapter 5."""

from collections.abc import Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.members import with_spread_checked
from prmljax.conjugate.mixed import without_mixture
from prmljax.conjugate.model import ConjugateModel
from prmljax.core.batched import dtype_of
from prmljax.data.constraints import real
from prmljax.data.inputs import Numbers, as_array, check, warn
from prmljax.data.pytree import Pytree, replace
from prmljax.fitting.empirical_bayes import (
    check_arguments,
    name_segments,
    read_segments,
    require_two_members,
)
from prmljax.kernels import (
    array_namespace,
    device_array,
    device_arrays,
    if_concrete,
    jit,
    map_members,
    solver,
)
from prmljax.numerics.elementary import trailing
from prmljax.pooling import posteriors
from prmljax.pooling.hyperposterior import Hyperposterior, has_data
from prmljax.pooling.posteriors import Cases


@final
class Pooled(Pytree):
    """What `pj.partial_pool` returns: p(θⱼ | data) = ∫ p(θⱼ | φ, dataⱼ) p(φ | data) dφ.

    >>> shops = pj.BinomialModel.noninformative().update([[20, 31, 24, 18]], total_count=500)
    >>> pooled = pj.partial_pool(shops)
    >>> pooled.marginals()["probability"].batch_shape, type(pooled.prior).__name__
    ((4,), 'Beta')
    """

    _posterior: Hyperposterior
    _cases: Cases
    _grouped: bool = eqx.field(static=True)

    def marginals(self) -> dict[str, Any]:
        """The posterior of each unknown, named as by the model, as a `Mixture` over the nodes."""
        return posteriors.marginals(self._posterior, self._cases)

    @property
    def model(self) -> Any:
        """The same data, each member under the conjugate prior nearest to its hierarchical one.

        That prior gives the member's posterior the mean and the variance of `marginals()`, as
        nearly as the family can.
        """
        return posteriors.nearest_model(self._posterior, self._cases)

    @property
    def prior(self) -> Any:
        """What a new member of each segment starts from, at the mean of the features.

        It is in the prior's family, with the mean and the variance of a new member's parameter.
        With `num_components` it is a `Mixture`.
        """
        priors = new_member_priors(self._posterior, self._cases.model)
        return priors if self._grouped else priors[0]

    @property
    def coefficients(self) -> Array:
        """The posterior mean of each feature's slope on the link scale, `(*groups, P, *terms)`."""
        slopes = coefficients(self._posterior)
        slopes = slopes if self._grouped else slopes[0]
        return slopes if jax.tree.leaves(self._cases.model._prior.event_shape) else slopes[..., 0]

    def _shown(self) -> dict[str, Any]:
        return {"batch_shape": self._cases.segment.shape, "prior": self.prior}


def new_member_priors(posterior: Hyperposterior, model: Any) -> Any:
    """Return the prior of a member with no data and average features, for each segment."""
    count = len(posterior.feature_mean)
    one = model[(0,) * len(model.batch_shape)]
    empty = jax.tree.map(lambda x: device_array(np.zeros(x.shape, x.dtype)), one._stats)
    no_data = replace(one, _stats=empty).broadcast_to(count)
    cases = Cases(no_data, device_array(np.arange(count, dtype=np.int32)), posterior.feature_mean)
    if posterior.is_mixture:
        return posteriors.priors_by_strength(posterior, cases)
    return posteriors.nearest_model(posterior, cases)._prior


def coefficients(posterior: Hyperposterior) -> Array:
    """Return the posterior mean of the slopes in the features' own units, (segments, P, D)."""
    return map_members(_coefficients, (posterior, posterior.feature_mean.shape[:1]))


@jit
def _coefficients(posterior: Hyperposterior) -> Array:
    nodes = posterior.nodes
    slopes = (trailing(jnp.exp(nodes.log_weight), 2) * nodes.centre).sum((1, 2))[:, 1:]
    on_link = jax.vmap(type(posterior.hierarchy).on_link)(posterior.hierarchy, slopes)
    return on_link / posterior.feature_scale[..., None]


def check_features(features: np.ndarray, segment: np.ndarray, names: Sequence[str]) -> None:
    """Refuse a feature, of (members, P), that the segments and the earlier features explain."""
    if not names:
        return
    _, first, ids, sizes = np.unique(segment, True, True, True)
    columns = np.asarray(features, np.float64) - features[first][ids]
    columns -= np.stack([np.bincount(ids, x) / sizes for x in columns.T], 1)[ids]
    lengths, pivots = np.linalg.norm(columns, axis=0), np.zeros(len(names))
    pivots[: len(columns)] = abs(np.diagonal(np.linalg.qr(columns, "r")))
    where = " within every segment" * (len(sizes) > 1)
    for name, length, pivot in zip(names, lengths, pivots, strict=True):
        if length == 0:
            raise ValueError(f"the feature {name} is constant{where}, so it has no slope; drop it")
        if pivot < 1e-5 * length:
            raise ValueError(
                f"the feature {name} is collinear with those before it{where}; drop one of them"
            )


def _read_features(features: Numbers, model: Any, segment: Any, informed: Any) -> Any:
    """Return the features as (*batch, P). `informed` says which members have data."""
    batch = model.batch_shape
    if features is None:
        return np.zeros((*batch, 0), dtype_of(model))
    array = as_array("features", features)
    array = array[..., None] if array.shape == batch else array
    if array.shape[:-1] != batch:
        raise ValueError(
            f"features must have the model's batch shape {batch} and then one axis, "
            f"but has {array.shape}"
        )
    check("features", array, real)
    names = list(map(repr, getattr(features, "columns", range(array.shape[-1]))))
    centred = _checked_and_centred(array, segment, informed, names)
    return array if centred is None else centred


@if_concrete
def _checked_and_centred(features: Any, segment: Any, informed: Any, names: list[str]) -> Any:
    """Return the features less their mean, which is subtracted before they are rounded."""
    features = np.asarray(features, np.float64)
    check_features(features[informed], segment[informed], names)
    return features - features[informed].mean(0)


@if_concrete
def _explain_nan(posterior: Hyperposterior, segment: Any, informed: Any, grouped: bool) -> None:
    """Say why a segment has no answer: in a warning, or in an error if there are no groups."""
    lost = np.isnan(np.asarray(posterior.nodes.log_weight)).any((1, 2))
    why = f"the members give no prior: {posterior.hierarchy.requirement}"
    if lost.any() and not grouped:
        raise ValueError(why)
    few = np.bincount(segment[informed].astype(np.int32), minlength=len(lost)) < 2
    for chosen, cause in (few, "fewer than two members have data"), (lost & ~few, why):
        if ids := np.flatnonzero(chosen).tolist():
            warn(f"partial_pool: {name_segments(ids)} gave NaN, as {cause}")


@solver
def partial_pool(
    model: ConjugateModel,
    *,
    groups: Numbers = None,
    num_groups: int | None = None,
    features: Numbers = None,
    num_components: int | None = None,
) -> Pooled:
    """The members' posteriors under a shared prior whose parameters are unknown too.

    This is the hierarchical model of Gelman et al. (Bayesian Data Analysis 2013, chapter 5), with
    the prior's centre and strength integrated out by quadrature. The hyperprior is flat in the
    centre and in strength^(−½), which is τ for a Gaussian. Only the statistics are read. The
    manual's page "Priors from data" has the method.

    Args:
        model: A conjugate model with a batch of members.
        groups: Each member's segment, as an integer id. Every segment then has its own prior. One
            in which fewer than two members have data is NaN, with a warning.
        num_groups: The number of segments.
        features: `(*batch, P)`. The prior's centre is then linear in them, on the logit scale for
            chances, the log scale for rates and variances, and as it is for means.
        num_components: With K, the prior is a mixture of K, whose weights are the most probable.

    Returns:
        A `Pooled`, with `marginals()`, `model`, `prior` and `coefficients`.

    >>> effects = [[28.0, 8, -3, 7, -1, 1, 18, 12]]  # the eight schools
    >>> schools = pj.NormalMeanModel.noninformative([15.0, 10, 16, 11, 9, 11, 10, 18])
    >>> first = pj.partial_pool(schools.update(effects)).marginals()["mean"][0]
    >>> round(float(first.mean), 1), round(float(first.std), 1)
    (11.4, 8.3)
    """
    components = check_arguments(model, num_components)
    model, grouped = without_mixture(model), groups is not None
    ids, count = read_segments(groups, num_groups, model.batch_shape)
    informed = has_data(model)
    require_two_members(informed)
    columns = _read_features(features, model, ids, informed)
    # Traced ids cannot be checked, so one that is out of range takes the weight from every member.
    in_range = array_namespace(ids).all((ids >= 0) & (ids < count))
    posterior = Hyperposterior.learn(model, ids, count, columns, in_range, components)
    _explain_nan(posterior, ids, informed, grouped)
    held = device_arrays(
        (ids, ids.shape, np.dtype(np.int32)), (columns, columns.shape, dtype_of(model))
    )
    pooled = Pooled(posterior, Cases(model, *held), grouped)
    return with_spread_checked(pooled, model, lambda: jax.lax.stop_gradient(pooled).prior, ids)
