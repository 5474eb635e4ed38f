"""The change points of a whole series (Fearnhead 2006).

A forward pass gives each run's probability at each step. Given a change at t + 1, the earlier
steps are independent of the later ones, so a segment from s to t has the posterior probability
p(change at t + 1 | x) p(run from s | x up to t). The backward pass sums these.
Where two runs were merged, they share what follows in proportion to their probabilities.

The forward pass keeps its state about every √T steps, and the backward pass repeats one block of
it at a time. So the memory is √T states, not T.
"""

import math
from functools import partial
from typing import Any, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.batched import astype
from prmljax.core.registry import check_parts, register
from prmljax.data.inputs import Numbers, cast
from prmljax.data.pytree import Pytree, field_names, fields_of
from prmljax.kernels import array_namespace, device_array, jit
from prmljax.numerics.elementary import mask_invalid, share
from prmljax.numerics.reductions.compensated import Total
from prmljax.sequences.changepoint_filter import ChangepointFilter, map_series
from prmljax.sequences.observations import step_statistics
from prmljax.sequences.runs import (
    SLOT,
    Runs,
    advance,
    heir_of,
    is_slot,
    log_odds_of_change,
    models_of,
    slot_to_free,
)
from prmljax.sequences.series import (
    Counts,
    in_blocks,
    last_observed,
    over_series,
    scan_steps,
    slots_for,
    step_numbers,
)


@register("Changepoints")
@final
class Changepoints(Pytree):
    """What `pj.changepoints` finds, given all the steps (Fearnhead 2006).

    Of a batch, `found[i]` is the result for series i.

    >>> found = pj.changepoints(pj.PoissonModel(pj.Gamma(1.0, 0.1)), [3, 2, 15, 14], hazard=0.01)
    >>> found.is_change
    Array([False, False,  True, False], dtype=bool)
    """

    log_evidence: Array
    """ln p(x), summed over all the ways to split each series."""
    prob_change: Array
    """`(T, *batch)`: the probability that a step starts a new segment. It is 0 at the first."""
    mean: Any
    """`(T, *batch, ...)`: the posterior mean of the parameter at each step. Of a pair, such as a
    mean and a precision, it is the first's. It is None if the prior's family defines no `mean`."""
    is_change: Array
    """`(T, *batch)`: the steps that start a new segment in the most probable split."""

    def __getitem__(self, index: Any) -> "Changepoints":
        """Return the results of some of the series, by indexing the batch as NumPy would."""
        xp, batch = array_namespace(self, index), self.log_evidence.shape
        chosen = xp.arange(math.prod(batch), dtype=np.int32).reshape(batch)[index]

        def picked(x: Array, axis: int) -> Array:
            flat = xp.asarray(x).reshape(*x.shape[:axis], -1, *x.shape[axis + len(batch) :])
            return device_array(flat.take(chosen, axis))

        of_steps = self.prob_change, self.mean, self.is_change
        of_steps = jax.tree.map(partial(picked, axis=1), of_steps)
        return Changepoints(picked(self.log_evidence, 0), *of_steps)

    def _saved_parts(self) -> dict[str, Any]:
        return {name: x for name, x in fields_of(self).items() if x is not None}

    @classmethod
    def _from_saved(cls, parts: dict[str, Any]) -> Self:
        check_parts(cls, parts, field_names(cls))
        found = cls(**{"mean": None} | parts)
        shape = found.prob_change.shape
        lead = shape if found.mean is None else found.mean.shape[: len(shape)]
        if (found.is_change.shape, lead, found.log_evidence.shape) != (shape, shape, shape[1:]):
            raise ValueError("its parts differ in shape")
        return found


def changepoints(
    model: ConjugateModel,
    x: Numbers,
    *,
    hazard: Numbers,
    max_run: int | None = None,
    missing: str = "raise",
    **columns: Numbers,
) -> Changepoints:
    """Find where the parameter of a series changes (Fearnhead 2006).

    Each step starts a new segment with the chance `hazard`, and each segment draws its parameter
    from the model's prior. The evidence is differentiable in both, so they can be learned.

    Args:
        model: Any conjugate model, with a proper prior and no data.
        x: `(T, *batch, *event)`: time, and then any axes of series.
        hazard: The chance of a change at each step, in (0, 1). It broadcasts with the batch.
        max_run: How many candidates for the current segment are kept at each step, as in a
            `ChangepointFilter`. The time is then linear in T. With None all are kept: the result
            is exact, and the time grows as T².
        missing: `"omit"` lets a step that holds a NaN pass unseen, which also serves series of
            unequal lengths. `"raise"` refuses it.
        **columns: The other arguments of the model's `update`, such as `total_count`.

    Returns:
        The `log_evidence`, and for each step `prob_change`, `mean` and `is_change`.

    >>> found = pj.changepoints(pj.PoissonModel(pj.Gamma(1.0, 0.1)), [3, 2, 15, 14], hazard=0.01)
    >>> [round(float(p), 2) for p in found.prob_change]
    [0.0, 0.01, 0.96, 0.0]
    """
    start = ChangepointFilter(model, hazard, 2 if max_run is None else max_run)
    rows = step_statistics(start.model, x, missing, columns)
    (length, *series), dtype = rows.count.value.shape, rows.count.value.dtype
    if not length:
        raise ValueError("x must have one step at least, but is empty")
    slots = min(slots_for(length), max_run or math.inf)
    start = ChangepointFilter(astype(start.model, dtype), cast(start.hazard, dtype), int(slots))
    operands = (start, start.batch_shape), (rows, tuple(series))
    evidence, of_steps = over_series(_smoothed, *operands, start.max_run)
    return Changepoints(evidence, *of_steps)


@jit
def _smoothed(start: ChangepointFilter, rows: Any, counts: Counts) -> tuple[Array, tuple]:
    size = 1 << (len(rows.count.value).bit_length() // 2)  # steps in a block
    blocks = None if counts.steps is None else (counts.steps + (size - 1)) // size
    smoothed = partial(_smoothed_series, size, blocks)
    return map_series(smoothed, start, rows, size, counts)


def _smoothed_series(
    size: int, blocks: Array | None, model: ConjugateModel, hazard: Array, runs: Runs, rows: Any
) -> tuple[Array, tuple]:
    """Return the evidence of one series, and (`prob_change`, `mean`, `is_change`)."""
    length, last = len(rows.count.value), last_observed(rows.count.value == 0)
    rows = jax.tree.map(partial(in_blocks, size=size), rows)
    evidence, checkpoints, slots, best_lengths = _forward(model, hazard, runs, rows, blocks)
    found = _backward(model, hazard, last, (checkpoints, rows, slots), blocks)
    prob_change, mean, best_lengths = jax.tree.map(
        lambda x: lax.collapse(x, 0, 2)[:length], (*found, best_lengths)
    )
    t = step_numbers((length,))
    prob_change = jnp.where(t == 0, 0, jnp.where(t > last, hazard, prob_change))
    prior_mean = _parameter_mean(model)
    mean = None if prior_mean is None else _forecast(mean, prior_mean, hazard, last)
    ok = ~jnp.isnan(evidence + runs.log_probs[0])
    evidence, prob_change, mean = mask_invalid(ok, (evidence, prob_change, mean))
    return evidence, (prob_change, mean, ok & _best_split(best_lengths, last))


def _forward(
    model: ConjugateModel, hazard: Array, start: Runs, rows: Any, blocks: Array | None
) -> tuple[Array, Runs, Array, Array]:
    """Filter the rows, (blocks, size), and follow the most probable split that ends in each run.

    Returns the evidence, and the runs before each block; and for each step, the slot of its new
    run, and the length of the last segment in the best split so far.
    """

    def step(state: tuple[Runs, Array], row: Any) -> tuple[tuple[Runs, Array], tuple]:
        (runs, scores), slot = state, slot_to_free(state[0])
        scores = jnp.where(is_slot(runs, slot), log_odds_of_change(runs, hazard), scores)
        runs, log_densities = advance(model, hazard, runs, row, slot)
        scores = lax.stop_gradient(scores + log_densities)
        best = scores.max()
        return (runs, scores - best), (slot, jnp.where(scores == best, runs.lengths, 0).max())

    # A pass that is compiled again may round a tie the other way, so the slots are kept.
    @partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(SLOT))
    def block(state: tuple[Runs, Array], rows: Any) -> tuple[tuple[Runs, Array], tuple]:
        after, of_steps = lax.scan(step, state, rows)
        return after, (state[0], *of_steps)

    end, (checkpoints, slots, lengths) = scan_steps(block, (start, start.log_probs), rows, blocks)
    return end[0].log_evidence.value, checkpoints, slots, lengths


def _backward(
    model: ConjugateModel, hazard: Array, last: Array, forward: tuple, blocks: Array | None
) -> tuple[Array, Array]:
    """Return `prob_change`, (blocks, size), and the flat `mean`. They are 0 after the step `last`.

    It sums over the segments that hold the current step, by the slot of their run: (1 + M, R)
    holds their probability, and its products with the M entries of their mean.
    """

    def terms(statistics: Any) -> Array:
        means, count = _parameter_mean(models_of(model, statistics)), statistics.count.value
        rows = [] if means is None else [means.reshape(len(count), -1).T]
        return jnp.vstack([jnp.ones_like(count), *rows])

    def replay(runs: Runs, at: tuple[Any, Array]) -> tuple[Runs, tuple]:
        after = advance(model, hazard, runs, *at)[0]
        merge = is_slot(runs, at[1]), *heir_of(runs, at[1])
        return after, (runs.steps, jnp.exp(after.log_probs), terms(after.statistics), *merge)

    def step(later: tuple[Total, Array], at: tuple) -> tuple[tuple, tuple[Array, Array]]:
        (sums, prob_next_change), (t, probs, terms, is_new, is_heir, odds) = later, at
        ending = jnp.where(t == last, 1, prob_next_change) * probs
        sums = sums.plus(ending * jnp.where(jnp.isfinite(terms), terms, 0))
        totals, starting = sums.value.sum(1), jnp.where(is_new, sums.value[0], 0).sum()
        # The run that left the new one's slot takes back its part of its heir's sums.
        part = jnp.where(is_heir, sums.value, 0) * (odds / (1 + odds))
        earlier = Total.of(part.sum(1, keepdims=True)).where(is_new, sums.plus(-part))
        # If any segment that holds this step has no finite mean, the step alone has none.
        alone = jnp.where(is_new, terms[1:], 0).sum(1)
        mean = jnp.where(jnp.isfinite(alone), share(totals[1:], totals[0]), alone)
        return (earlier, starting), (share(starting, totals[0]), mean)

    @jax.checkpoint
    def block(later: tuple[Total, Array], at: tuple) -> tuple[tuple, tuple[Array, Array]]:
        return lax.scan(step, later, lax.scan(replay, at[0], at[1:])[1], reverse=True)

    zeros = jnp.zeros_like(terms(jax.tree.map(lambda x: x[0], forward[0].statistics)))
    start = Total.of(zeros), zeros[0, 0]
    return scan_steps(block, start, forward, blocks, reverse=True)[1]


def _parameter_mean(model: ConjugateModel) -> Any:
    """Return the posterior mean of the main unknown, or None if its family defines none."""
    try:
        mean = model.posterior().mean
    except NotImplementedError:
        return None
    return mean[0] if isinstance(mean, tuple) else mean


def _forecast(mean: Array, prior_mean: Array, hazard: Array, last: Array) -> Array:
    """Shape the flat mean, and fill it in after the step `last`, as it falls back to the prior's.

    The backward pass starts at that step, so that padding a series changes none of its results.
    """
    mean = mean.reshape(len(mean), *prior_mean.shape)
    ahead = step_numbers(mean.shape) - last
    log_stay = jnp.maximum(ahead, 0).astype(mean.dtype) * jnp.log1p(-hazard)
    stay = jnp.where(last < 0, 0, jnp.exp(log_stay))
    ends = (jnp.where(ahead > 0, x, 0) for x in (mean[jnp.maximum(last, 0)], prior_mean))
    return jnp.where(ahead > 0, stay * next(ends) + (1 - stay) * next(ends), mean)


def _best_split(best_lengths: Array, last: Array) -> Array:
    """Mark the starts of the best split's segments, by tracing them back from the step `last`."""

    def step(start: Array, at: tuple[Array, Array]) -> tuple[Array, Array]:
        t, length = at
        start = jnp.where(t < start, t + 1 - length, start)
        return start, (t == start) & (t > 0) & (t <= last)

    numbers = step_numbers(best_lengths.shape)
    return lax.scan(step, last + 1, (numbers, best_lengths), reverse=True)[1]
