"""Variational Bayes for a mixture of any conjugate model (PRML 10.2)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.conjugate.components import Components
from prmljax.conjugate.model import ConjugateModel
from prmljax.core.convergence import Cause, Diagnosis, require_finite, warn_if_unconverged
from prmljax.core.iteration import check_counts, has_settled, iterate
from prmljax.core.result import Result
from prmljax.data.constraints import nonnegative
from prmljax.data.inputs import Numbers, as_array, check, check_key
from prmljax.data.pytree import replace
from prmljax.data.statistics import Statistics
from prmljax.data.weighted import Weighted
from prmljax.kernels import jit, solver
from prmljax.mixtures.components import square_hellinger
from prmljax.mixtures.seeding import Seeds, best_run, find_seeds
from prmljax.numerics.elementary import epsilon, mask_invalid, share, tree_where
from prmljax.numerics.linalg.matrices import outer
from prmljax.numerics.reductions.sharding import Split
from prmljax.numerics.solvers.fixed_point import fixed_point, known_value

_SLOW = 1e-4  # the change for each row, below which merges are tried
_PAUSE = 4  # steps between two merges, which doubles each time that all the pairs have failed
_SHARED = 0.1  # the part of the lighter component's rows that a pair must share, to be merged
_TRIAL = 8  # the most steps in which a merge must raise the bound
_CATCH_UP = 100  # a merge is dropped once it is behind by this many times a step's least gain


class _Point(NamedTuple):
    """The variational posterior after one step of coordinate ascent."""

    stats: Statistics
    loss: Array
    responsibilities: Array
    """(N, K): those that `stats` imply, for the next step."""
    change: Array
    """The `square_hellinger` distance that the step moved them."""
    drift: Array
    """(K,): the step's change in each component's share of the rows."""
    settled: Array
    """Whether steps with no merge have converged."""


class _State(NamedTuple):
    best: _Point
    latest: _Point
    """The same as `best`, except while a merge is on trial."""
    trial_steps: Array
    """The steps that the merge on trial has had, or 0."""
    rested: Array
    """The steps since the last trial."""
    failures: Array
    """The merges that have failed since the last that raised the bound."""
    pairs: Array
    """How many pairs there were to choose from, at the last merge."""


def _merge(responsibilities: Array, shares: Array, turn: Array) -> tuple[Array, Array]:
    """Give one component the rows of another. Return the responsibilities, and the number of pairs.

    The pairs take turns, from that whose responsibilities overlap most. With none, nothing moves.
    """

    def products(r: Array, w: Array) -> Array:
        return jnp.einsum("ni,nj->ij", r * w[:, None], r, precision=lax.Precision.HIGHEST)

    overlap = Split.of(shares).reduce(products, jnp.add, responsibilities, shares)
    sizes, eye = overlap.diagonal(), jnp.eye(len(overlap), dtype=shares.dtype)
    lighter = jnp.minimum(*jnp.meshgrid(*[overlap.sum(0)] * 2))
    close = jnp.triu(overlap > _SHARED * lighter, 1)
    count = close.sum(dtype=jnp.int32).clip(max=len(eye))
    # Dividing by the sum, not the geometric mean, puts last the components that are nearly empty.
    score = jnp.where(close, share(overlap, sizes + sizes[:, None]), -1)
    pair = jnp.argsort(-score.ravel(), dtype=jnp.int32)[turn % count.clip(1)]
    kept, emptied = divmod(jnp.where(count > 0, pair, 0), len(eye))
    moves = eye + outer(eye[emptied], eye[kept] - eye[emptied])
    return jnp.matmul(responsibilities, moves, precision=lax.Precision.HIGHEST), count


def _update(unfitted: Components, rows: Weighted, old: _Point, given: Array, tol: Array) -> _Point:
    """Return the posterior for the `given` responsibilities, which follows the point `old`."""
    shares, stats = rows.weights / rows.weights.sum(), unfitted.statistics(rows, given)
    found = unfitted.holding(stats)
    loss, after = -found.bound(rows, given), found.responsibilities(rows)
    change = square_hellinger(after * shares[:, None], given * shares[:, None])
    drift = lax.optimization_barrier(shares[:, None] * (after - given)).sum(0)
    # Near a maximum, each step goes the way of the last one. Only rounding turns it back.
    jitters = (change >= old.change) & ((drift * old.drift).sum() <= 0)
    jitters &= (change < epsilon(change)) & (tol > 0)
    return _Point(stats, loss, after, change, drift, has_settled(change, old.change, tol) | jitters)


def _step_or_merge(unfitted: Components, rows: Weighted, tol: Array, old: _State) -> _State:
    """Take one step. When steps are slow or have converged, first put a merge on trial.

    Two components that share a cluster take thousands of steps to settle which keeps it, and two
    that coincide never do.
    """
    total = rows.weights.sum()
    due = old.rested >= _PAUSE << old.failures // old.pairs.clip(1)
    merging = (old.best.settled | (due & (old.best.change < _SLOW))) & (old.trial_steps == 0)
    given, pairs = lax.cond(
        merging,
        lambda r: _merge(r, rows.weights / total, old.failures),
        lambda r: (r, old.pairs),
        old.latest.responsibilities,
    )
    on_trial = (merging & (pairs > 0)) | (old.trial_steps > 0)
    new = _update(unfitted, rows, old.latest, given, tol)
    new = new._replace(settled=new.settled & ~on_trial)
    # The other components need a few steps to adjust, so a merge may fall behind and catch up.
    deficit = new.loss - old.best.loss + 4 * epsilon(new.loss) * abs(new.loss)
    behind = on_trial & ~(deficit < 0)
    goes_on = behind & (deficit < _CATCH_UP * new.change * total) & (old.trial_steps < _TRIAL)
    best, failed = tree_where(behind, old.best, new), (behind & ~goes_on).astype(jnp.int32)
    best = best._replace(stats=tree_where(jnp.isfinite(best.loss), best.stats, old.best.stats))
    return _State(
        best=best,
        latest=tree_where(goes_on, new, best),
        trial_steps=jnp.where(goes_on, old.trial_steps + 1, 0),
        rested=jnp.where(on_trial | merging, 0, old.rested + 1),
        failures=jnp.where(on_trial & ~behind, 0, old.failures + failed),
        pairs=pairs,
    )


def _ascend(unfitted: Components, rows: Weighted, first: Array, steps: int, tol: Array) -> Result:
    """Raise the bound from the responsibilities `first`. `value` is the components' statistics."""

    def step(old: _State, _: Array) -> tuple[_State, Array, Array]:
        new = _step_or_merge(unfitted, rows, tol, old)
        return new, new.best.loss, new.best.settled & (new.failures >= new.pairs)

    size, dtype = first.shape[1], rows.weights.dtype
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(unfitted.statistics, rows, first))
    zero, none = jnp.zeros((), dtype), jnp.int32(0)
    start = _Point(empty, zero, first, zero, jnp.zeros(size, dtype), jnp.array(False))
    state = _State(start, start, none, none, none, jnp.int32(size))
    result = iterate(step, state, steps, False, dtype)
    return replace(result, value=result.value.best.stats)


def _step(stats: Statistics, given: tuple[Components, Weighted]) -> Statistics:
    unfitted, rows = given
    return unfitted.statistics(rows, unfitted.holding(stats).responsibilities(rows))


def _loss(at: tuple[Components, Weighted]) -> Array:
    found, rows = at
    return -found.bound(rows, found.responsibilities(rows))


@jit
def _prepared(unfitted: Components, rows: Weighted) -> tuple[Weighted, Array]:
    rows = rows.imputed()
    return rows, unfitted.features(rows)


@jit(static_argnames="steps")
def _best_of_starts(
    unfitted: Components, rows: Weighted, seeds: Seeds, steps: int, tol: Array
) -> tuple[Result, Array]:
    fixed, size = lax.stop_gradient((unfitted, rows)), len(unfitted.concentration)
    result = best_run(
        lambda start: _ascend(*fixed, seeds.responsibilities(start, size), steps, tol),
        len(seeds.centres),
    )
    stats = fixed_point(_step, result.value, (unfitted, rows))
    found = unfitted.holding(mask_invalid(jnp.isfinite(result.loss), stats))
    loss = known_value(_loss, result.loss, (found, rows))
    unfinished = jnp.where(tol > 0, Cause.STEPS.value, Cause.NONE.value)
    failure = jnp.where(result.steps < steps, Cause.NAN.value, unfinished)
    cause = jnp.where(result.converged, Cause.NONE.value, failure)
    return replace(result, value=(found.weights(), found.model), loss=loss), cause


@solver
def variational_mixture(
    model: ConjugateModel,
    x: Numbers,
    *,
    num_components: int,
    key: Array,
    concentration: Numbers = None,
    weights: Numbers = None,
    missing: str = "raise",
    steps: int = 500,
    tol: float = 1e-8,
    restarts: int = 4,
    **columns: Any,
) -> Result:
    """Return the variational posterior of a mixture (PRML 10.2). Spare components stay empty.

    It raises a bound on the evidence, Σₖ log_evidenceₖ + ln B(α) − ln B(α₀) − Σₙₖ wₙ rₙₖ ln rₙₖ,
    for the responsibilities r.

    Args:
        model: A conjugate model with a proper prior and no data. With the batch `(K,)`, each
            component has its own prior.
        x: The rows, `(N, *event)`. Any further axes before the event are independent within a
            component, and follow K in the result's batch.
        num_components: K, the most that there may be.
        key: Seeds the starts, which are those of `Mixture.fit`.
        concentration: α₀, one number or K. The default is 1 / K, and less empties more components.
        weights: A non-negative frequency for each row.
        missing: `"omit"` skips rows that hold a NaN. `"raise"` refuses them.
        steps: The most steps to take from each start.
        tol: Stop once a step gains less than this for each row, and the gains are dying out. With
            0, every step is taken.
        restarts: The number of starts. The result is that of the greatest bound.
        **columns: The other columns of the model's `update`, such as `exposure` or `features`.

    Returns:
        A `Result`. Its `value` is a pair: a `Dirichlet` over the mixing weights, and `model` with a
        member for each component. Its `loss` is minus the bound, and never rises.

    >>> model, x = pj.PoissonModel(pj.Gamma(1.0, 0.1)), [1, 2, 3, 2, 50, 60]
    >>> result = pj.variational_mixture(model, x, num_components=3, key=jax.random.key(0))
    >>> sorted(round(float(count), 1) for count in result.value[1].count)
    [0.0, 2.0, 4.0]
    """
    if not isinstance(model, ConjugateModel):
        kind = "a class" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"model must be a conjugate model, such as a pj.NormalModel, not {kind}")
    check_counts(num_components=num_components, restarts=restarts, steps=steps)
    check_key(key)
    check("tol", as_array("tol", tol), nonnegative)
    size = int(num_components)
    concentration = 1 / size if concentration is None else concentration
    call = {"x": x, "weights": weights, "missing": missing} | columns
    unfitted, table, frequencies = Components.read(model, size, concentration, **call)
    rows, features = _prepared(unfitted, Weighted.of(table, frequencies, unfitted, key))
    seeds = find_seeds(features, rows.weights, rows.real, key, size, restarts)
    result, cause = _best_of_starts(unfitted, rows, seeds, int(steps), tol)
    require_finite(
        result.loss,
        f"the bound is not finite in {table.dtype} at any start; rescale the data, or turn on "
        "jax_enable_x64",
    )
    return warn_if_unconverged("variational_mixture", result, Diagnosis(cause))
