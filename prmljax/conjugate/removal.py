"""Take rows out of a model, and refuse those that cannot have been there."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.mixed import is_mixed, map_components, without_mixture
from prmljax.conjugate.state import ModelState
from prmljax.core.batched import astype, dtype_of, each_member
from prmljax.data.inputs import among, warn
from prmljax.data.pytree import replace
from prmljax.data.removal import Faults, lost_likelihood, lost_spread, lost_total, subtract
from prmljax.data.statistics import CountStatistics, Durations, Moments, Statistics
from prmljax.kernels import if_concrete, jit
from prmljax.numerics.elementary import mask_invalid
from prmljax.numerics.reductions.sharding import sharded_alike

M = TypeVar("M", bound=ModelState)
_REMEDY = "build the model afresh from them, or turn on jax_enable_x64"


def emptied(model: M) -> M:
    """Return the model with statistics of 0, to gather those of the rows that are to be removed."""
    stats = model._stats_type.empty(model.batch_shape, model._events, dtype_of(model))
    return replace(model, _stats=stats)


def without(model: M, removed: M) -> M:
    """Return the model less the data of `removed`, which started as `emptied(model)`."""
    if removed.batch_shape != model.batch_shape:
        raise ValueError(
            f"cannot remove rows of the batch shape {removed.batch_shape} from a model that has "
            f"{model.batch_shape}"
        )
    stats = removed._stats, removed.batch_shape
    left, *verdict = each_member(astype(model, dtype_of(removed)), _less, stats, light=True)
    _check_removal(*verdict)
    return left


@jit
def _less(model: Any, removed: Statistics) -> tuple[Any, Faults, Array, Array]:
    model, removed = sharded_alike((model, removed), len(model.batch_shape))
    stats, peaks, faults = subtract(model._stats, removed, model._peak_sums)
    if model._schema.terms:  # the signs of a user's sums are not known, but a posterior must exist
        valid = without_mixture(replace(model, _stats=stats))._posterior()._valid()
        faults["it would have no posterior"] = ~valid & stats.is_finite() & model._valid()
    lost, tied = _spread_masks(replace(model, _stats=stats, _peak_sums=peaks))
    ok = ~reduce(jnp.logical_or, faults.values(), lost)
    return replace(model, _stats=mask_invalid(ok, stats), _peak_sums=peaks), faults, lost, tied


def _spread_masks(model: Any) -> tuple[Array, ...]:
    """Return the members that are lost or tied, under the narrowest component of the prior."""
    stats, rank, formula = model._stats, len(model.batch_shape), type(model)._prior_spread
    none = jnp.zeros(model.batch_shape, bool)
    if not isinstance(stats, SPREAD.kinds):
        return none, none
    others = map_components(model, formula).min(rank) if is_mixed(model) else formula(model)
    if isinstance(stats, Durations):
        return lost_total(stats, model._peak_sums, others), none
    masks = lost_spread(stats, model._peak_sums, others)
    return tuple(x.any(tuple(range(rank, x.ndim))) for x in masks)


@if_concrete
def _check_removal(faults: Faults, lost: Any, tied: Any) -> None:
    for why, wrong in faults.items():
        if (wrong := np.asarray(wrong)).any():
            raise ValueError(
                f"cannot remove the rows{among(wrong)}, as they cannot all have been given "
                f"before: {why}"
            )
    if lost.any():
        raise ValueError(
            f"cannot remove the rows{among(lost)}, as they lie so far from those that remain that "
            f"their spread is lost in rounding; {_REMEDY}"
        )
    if tied.any():
        warn(
            f"the rows that remain{among(tied)} are equal, to within the rounding that those "
            f"removed have left, so the posterior is NaN until later rows spread far wider; "
            + _REMEDY
        )


class Loss(NamedTuple):
    """Something that the rounding of a removal can take from a member."""

    kinds: tuple[type[Statistics], ...]
    """The statistics that hold it."""
    is_kept: Callable[[Any], Array]
    """Return the members of a model that still have it."""
    words: str
    """The message, with a place for the members that do not."""

    def is_at_risk(self, model: ModelState) -> bool | None:
        """Return whether the model holds it and has had rows removed, or None if it is traced."""
        return isinstance(model._stats, self.kinds) and _is_any(model._peak_sums.fall)

    def message(self, model: ModelState) -> str | None:
        """Return words on the members that have lost it, or None if none has or it is traced."""
        if not self.is_at_risk(model):
            return None
        return _name_the_lost(self.words, each_member(model, self.is_kept, light=True))


@if_concrete
def _is_any(x: Any) -> bool:
    return bool(x.any())


@if_concrete
def _name_the_lost(words: str, kept: Any) -> str | None:
    return None if kept.all() else words.format(among(~kept))


@jit
def _has_spread(model: ModelState) -> Array:
    return ~_spread_masks(jax.lax.stop_gradient(model))[0]


@jit
def _has_likelihood(model: ModelState) -> Array:
    if not isinstance(model._stats, CountStatistics):
        return jnp.ones(model.batch_shape, bool)
    return ~lost_likelihood(model.statistics["log_likelihood"], model._peak_sums.fall)


_LOST = "is lost in the rounding that those removed have left"
# A removal can leave what may be ties. Only later rows, or another prior, show whether it matters.
SPREAD = Loss((Moments, Durations), _has_spread, f"the spread of the rows{{}} {_LOST}; {_REMEDY}")
LIKELIHOOD = Loss(
    (CountStatistics,),
    _has_likelihood,
    f"the evidence of the rows that remain{{}} {_LOST}; pass relative=True, {_REMEDY}",
)


def checked_under_new_prior(model: M, source: ModelState) -> M:
    """Return a model that has taken the data of `source`. Under a trace, a lost spread is NaN."""
    if model._improper or SPREAD.is_at_risk(source) is False:  # an improper one checks on each use
        return model
    return model._nan_unless(require_spread(model, "this prior"))


def require_spread(model: ModelState, prior: str) -> Array:
    """Raise if the model's prior, which `prior` names, is too weak to hide a lost spread.

    Return the members that pass, as under a trace some may not.
    """
    kept = each_member(model, _has_spread, light=True)
    if message := _name_the_lost(SPREAD.words, kept):
        raise ValueError(f"under {prior}, {message}")
    return kept
