"""A model's members as the data from which a prior is learned."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.unconstrain import unconstrain
from prmljax.data.pytree import replace
from prmljax.numerics.reductions.padding import Placement, padded_size


def typical_prior(model: ConjugateModel, frozen: Sequence[str]) -> Any:
    """A prior on the data's scale: a vague one, after the rows of the best known member."""
    index = jnp.unravel_index(model._information.argmax(), model.batch_shape)
    largest = jax.tree.map(lambda x: x[index], model)
    vague = largest._with_improper(**model._prior._vague)
    guess, _ = unconstrain(vague.posterior(), frozen=frozen)
    own, constrain = unconstrain(largest._prior, frozen=frozen)
    # If those rows are too few, start from the model's own prior, or from raw parameters of 0.
    spare = jax.tree.map(jnp.zeros_like, own) if model._improper else own
    return constrain({k: jnp.where(vague.is_proper(), guess[k], spare[k]) for k in own})


def with_empty_members(model: ConjugateModel) -> tuple[Any, Any]:
    """A concrete model with members that have no data, and so no evidence; and its own number."""
    place, batch = Placement.of(model), model.batch_shape
    if place is None:
        return model, None
    members = math.prod(batch)
    size = padded_size(members, max(x.size for x in jax.tree.leaves(model)) // members)
    stats = place.padded(model._stats, batch, size, "zeros")
    rest = place.padded(replace(model, _stats=None), batch, size)
    return place.put(replace(rest, _stats=stats)), np.int32(members)
