"""Treat a model's members as the data from which a prior is learned."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.model import ConjugateModel
from prmljax.conjugate.removal import SPREAD, require_spread
from prmljax.core.unconstrain import Constrain, Raw, unconstrain
from prmljax.data.pytree import replace
from prmljax.kernels import array_namespace
from prmljax.kernels.padding import Padding
from prmljax.numerics.elementary import nan_unless, tree_where
from prmljax.numerics.reductions.segments import Segments

T = TypeVar("T")


def most_informed(members: Segments) -> Any:
    """Return for each segment of a model's members the one whose data say most about it."""
    return members.best(members.items._information, members.items)


def typical_prior(members: Segments, frozen: Sequence[str]) -> tuple[Raw, Constrain]:
    """Return for each segment a prior on the scale of its data, as `unconstrain` would.

    It is the posterior of a vague prior after the rows of the `most_informed` member. If those are
    too few, the rows of more members are pooled.
    """
    model, best = members.items, most_informed(members)
    own, constrain = unconstrain(best._prior, frozen=frozen)
    # The last resort is the model's own prior, or raw parameters of 0.
    raw = jax.tree.map(jnp.zeros_like, own) if best._improper else own
    vague = best._with_improper(**best._prior._vague)

    def informed(raw: Raw, stats: Any) -> Raw:
        posterior = replace(vague, _stats=stats)._posterior()
        return tree_where(posterior._valid(), unconstrain(posterior, frozen=frozen)[0], raw)

    if model._needs_repeats or len(jax.tree.leaves(model._prior.event_shape)) > 1:
        more = jax.tree.map(lambda x: x.swapaxes(0, 1), members.first(model._stats))
        raw = informed(raw, jax.lax.scan(lambda a, b: (a.merged(b), None), best._stats, more)[0])
    return informed(raw, best._stats), constrain


def under_prior(model: ConjugateModel, prior: Any) -> Any:
    """Return `model.with_prior(prior)` with no checks, for a prior of the same batch and type."""
    return replace(model, _prior=prior, _improper=False)


def evidence_under(model: ConjugateModel, prior: Any, relative: bool = False) -> Array:
    """Return the `log_evidence` of `under_prior(model, prior)`, with no check of parameters."""
    given = under_prior(model, prior)
    return given._relative_evidence() if relative else given._log_evidence()


def with_spread_checked(result: T, model: Any, priors: Callable[[], Any], segment: Any) -> T:
    """Return what was learned from a model, or raise if its prior shows a spread to be lost.

    Under a trace, the result is then NaN.

    Args:
        result: A pytree of arrays.
        model: The members, from which rows may have been removed.
        priors: Returns the learned prior, or one for each segment. It is called only if needed.
        segment: Each member's segment.
    """
    if SPREAD.is_at_risk(model) is False:
        return result
    prior = priors()
    prior = prior[segment] if prior.batch_shape else prior.broadcast_to(model.batch_shape)
    kept = require_spread(under_prior(model, prior), "the learned prior")
    ok = array_namespace(kept).asarray(kept).all()

    def spoiled(x: Array) -> Array:
        return x & ok if x.dtype == bool else nan_unless(ok, x) if x.dtype.kind == "f" else x

    return result if ok is np.True_ else jax.tree.map(spoiled, result)


def flattened(model: ConjugateModel) -> tuple[Any, Array | None]:
    """Return the model with one batch axis, padded with empty members; and `Padding.count`."""
    width = max(x.size for x in jax.tree.leaves(model)) // max(model.count.size, 1)
    padding = Padding.of(model.batch_shape, model, width=width)
    rest = padding.pad(replace(model, _stats=None))
    return replace(rest, _stats=padding.pad(model._stats, "zeros")), padding.count
