"""The posterior over the start of the current segment, from one step to the next.

A run is one candidate for the current segment: the steps since some start. The recursion is that
of Adams and MacKay (2007), on a fixed number of slots. To free one for its new run, each step
merges an improbable run into the one that started nearest to it. So a run of any length stays for
as long as the data support it, and a change whose date is unsure keeps all its probability.

The functions take one series, whose arrays have a leading axis of R slots.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from prmljax.conjugate.members import under_prior
from prmljax.conjugate.model import ConjugateModel
from prmljax.data.pytree import replace
from prmljax.kernels import device_arrays, jit
from prmljax.numerics.elementary import trailing
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.special.simplex import log_sum_exp

SLOT = "slot"
"""The name under which `jax.checkpoint` can keep the slot that a step chose."""


class Runs(NamedTuple):
    """The runs that are kept after some steps."""

    statistics: Any
    """The model's statistics of each run's observations."""
    log_probs: Array
    """The log probability that each is the current segment, and −inf for a slot not in use."""
    lengths: Array
    """The steps in each, gaps included."""
    steps: Array
    """The steps so far."""
    log_evidence: Total

    @classmethod
    def empty(cls, model: ConjugateModel, slots: int) -> Self:
        """Return one empty run for each member of the model."""
        batch, dtype = model.batch_shape, model.count.dtype
        leaves, structure = jax.tree.flatten(model._stats)
        log_probs = np.where(np.arange(slots) == 0, 0, -np.inf)
        *zeros, log_probs, lengths, steps, evidence = device_arrays(
            *((0, (*batch, slots, *x.shape[len(batch) :]), dtype) for x in leaves),
            (log_probs, (*batch, slots), dtype),
            (0, (*batch, slots), np.int32),
            (0, batch, np.int32),
            (0, batch, dtype),
        )
        statistics = jax.tree.unflatten(structure, zeros)
        return cls(statistics, log_probs, lengths, steps, Total(evidence, evidence))

    def ready_for(self, rows: Any) -> Self:
        """Add any statistic that only these rows, (T, ...), bring, such as a count of censoring."""
        if type(rows) is type(self.statistics):
            return self
        slots = len(self.lengths)
        none = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape[1:]), x.dtype), rows)
        return self._replace(statistics=self.statistics.merged(none))


def models_of(model: ConjugateModel, statistics: Any) -> Any:
    """Return the model with these statistics, whose batch may have more leading axes."""
    return replace(model.broadcast_to(statistics.count.value.shape), _stats=statistics)


def slot_to_free(runs: Runs) -> Array:
    """Return the slot of the least probable run, where a short one counts for more.

    A short run differs more from its neighbours, as they share fewer of their steps. The bonus
    of up to 4 nats was chosen on simulated faint changes, where none, or more, left greater errors.
    """
    slots, lengths = len(runs.lengths), runs.lengths.astype(runs.log_probs.dtype)
    scores = runs.log_probs + 4 * slots / (slots + 20 * lengths)
    # A CPU does not vectorise `argmin`.
    first = jnp.where(scores == scores.min(), jnp.arange(slots, dtype=jnp.int32), slots).min()
    return checkpoint_name(first, SLOT)


def is_slot(runs: Runs, slot: Array) -> Array:
    return jnp.arange(len(runs.lengths), dtype=jnp.int32) == slot


def heir_of(runs: Runs, slot: Array) -> tuple[Array, Array]:
    """Return a mask of the run that takes in this slot's, and the odds of the latter against it.

    It is the run that started nearest, and of two such the longer.
    """
    length, log_prob = (x.at[slot].get(mode="clip") for x in (runs.lengths, runs.log_probs))
    ranks = 2 * abs(runs.lengths - length) + (runs.lengths < length).astype(jnp.int32)
    is_heir = ranks == jnp.where(ranks == 0, jnp.iinfo(jnp.int32).max, ranks).min()
    heirs = jnp.where(is_heir, runs.log_probs, -jnp.inf).max()
    return is_heir, jnp.exp(log_prob - jnp.where(log_prob == -jnp.inf, 0, heirs))


def log_odds_of_change(runs: Runs, hazard: Array) -> Array:
    """Return the log odds that the next step starts a segment. The first step is no change."""
    return jnp.where(runs.steps == 0, -jnp.inf, jnp.log(hazard) - jnp.log1p(-hazard))


def with_new_run(runs: Runs, hazard: Array, slot: Array) -> Runs:
    """Free this slot, and start an empty run in it. The probabilities are then not normalised.

    The new run gets the odds of a change, so that no other is multiplied by 1 − hazard, which
    would round to 1 for a small hazard.
    """
    is_new, (is_heir, odds) = is_slot(runs, slot), heir_of(runs, slot)
    log_probs = runs.log_probs + jnp.where(is_heir, jnp.log1p(odds), 0)

    def cleared(x: Array) -> Array:
        return jnp.where(trailing(is_new, x.ndim - 1), 0, x)

    return runs._replace(
        statistics=jax.tree.map(cleared, runs.statistics),
        log_probs=jnp.where(is_new, log_odds_of_change(runs, hazard), log_probs),
        lengths=cleared(runs.lengths),
    )


def log_predictive(model: ConjugateModel, statistics: Any, row: Any) -> Array:
    """Return ln p(row | a run's observations), as the row's evidence under that run's posterior.

    Every model has this, with or without a `predictive`. The difference of the run's evidence
    before and after the row is the same on paper, but loses all its digits in a long run.
    """
    posterior = models_of(model, statistics).posterior()
    return under_prior(models_of(model, row), posterior).log_evidence()


@jit
def advance(
    model: ConjugateModel, hazard: Array, runs: Runs, row: Any, slot: Array
) -> tuple[Runs, Array]:
    """Return the runs after one more step, and their log predictive densities of it.

    `row` is the statistics of the step's observation, and is empty at a gap. The new run takes
    the `slot`.
    """
    log_total = jnp.log1p(jnp.exp(log_odds_of_change(runs, hazard)))
    runs, is_gap = with_new_run(runs, hazard, slot), row.count.value == 0
    row = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(runs.lengths), *x.shape)), row)
    log_densities = log_predictive(model, runs.statistics, row)
    log_joint = runs.log_probs + log_densities
    log_marginal = log_sum_exp(log_joint)[0]
    after = Runs(
        runs.statistics.merged(row),
        log_joint - log_marginal,
        runs.lengths + 1,
        runs.steps + 1,
        runs.log_evidence.plus(jnp.where(is_gap, 0, log_marginal - log_total)),
    )
    return after, log_densities
