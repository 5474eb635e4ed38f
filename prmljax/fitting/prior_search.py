"""Find each segment's best prior of any family, or mixture of such, by BFGS from several starts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.conjugate.members import typical_prior
from prmljax.conjugate.mixed import as_mixture
from prmljax.conjugate.model import ConjugateModel
from prmljax.core.convergence import Cause, Diagnosis
from prmljax.core.iteration import Progress
from prmljax.core.result import Result
from prmljax.core.unconstrain import unconstrain
from prmljax.data.pytree import replace
from prmljax.fitting.evidence import Evidence, flat
from prmljax.fitting.prior_starts import mixture_starts, single_starts
from prmljax.fitting.probes import MOST_PROBED, both_ways, diagnose, entry_phrases
from prmljax.kernels import jit
from prmljax.numerics.elementary import computed_once, epsilon, mask_invalid, nan_unless, tree_where
from prmljax.numerics.linalg.matrices import sum_last
from prmljax.numerics.reductions.indexing import take
from prmljax.numerics.reductions.segments import Segments
from prmljax.numerics.solvers.bfgs import Evaluation, Run, bfgs

_SAMPLED = 2**13  # members of a segment, on which the starts of a mixture are compared
_ALL = np.iinfo(np.int32).max  # a sample that holds every member


def _ranking_loss(run: Run) -> Array:
    """Return the loss by which runs are compared, which favours those that are stationary.

    A run that stopped on a steep slope has met the noise of a formula that cancels, and is last.
    """
    stuck = (run.gap > 1) & (run.steps < len(run.history))
    loss = run.loss + jnp.where(run.is_stationary, 0, 32 * run.noise)
    loss = jnp.where(stuck, jnp.finfo(loss.dtype).max / 2, loss)
    return computed_once(jnp.nan_to_num(loss, nan=jnp.inf))


def _probes(evidence: Evidence) -> tuple[list[str], Array]:
    """Return a phrase for each direction in which a limit may lie, and those directions."""
    count = evidence.components
    whose = "a component" if count > 1 else "the prior"
    phrases = count * [
        f"{whose} {way} along {name}"
        for name in evidence.strength_names
        for way in ("narrows", "widens")
    ]
    unit = jnp.eye(len(evidence.logarithmic), dtype=evidence.strengths.dtype)
    directions = [evidence.packed_strengths]
    if count > 1:
        phrases += count * [f"a weight {way}; try fewer components" for way in ("grows", "falls")]
        directions.append(unit[:count])
    if len(unit) <= MOST_PROBED:
        phrases += count * entry_phrases(dict(evidence.shapes), f" of {whose}" * (count > 1))
        directions.append(unit[evidence.num_logits :])
    return phrases, both_ways(jnp.concatenate(directions))


def _search(
    evidence: Evidence, starts: Array, directions: Array, wanted: Array, steps: int, progress: bool
) -> tuple[Run, Array]:
    """Return each `wanted` segment's best run, and the rise of the loss on each probe from there.

    One loop has three stages, so that the evidence and its gradient are compiled once.

    1. BFGS runs from each start. A mixture's starts see only a sample of a large segment, so the
       best then goes on with all.
    2. The loss is evaluated a long way from the best, in each of the `directions`, which come in
       opposite pairs.
    3. Among many members, the rise from a finite optimum to a limit can be lost in the rounding of
       the loss. The slope a quarter of the way there still shows it, and the rise is then inf.
    """
    report, mixed = Progress(steps).report if progress else None, evidence.components > 1
    max_step = jnp.where(evidence.logarithmic, 2, jnp.inf).astype(starts.dtype)
    tol = epsilon(starts) ** 1.5 * evidence.members.sizes.astype(starts.dtype)
    runs, probes = len(starts) + mixed, len(directions)
    moves = jnp.pad(jnp.concatenate([directions, directions / 4]), ((runs, 0), (0, 0)))

    def attempt(number: Array, state: tuple[Run, Array]) -> tuple[Run, Array]:
        best, found = state
        is_start, is_run, is_slope = number < len(starts), number < runs, number >= runs + probes
        most = jnp.where(is_start, _SAMPLED, _ALL) if mixed else None

        def evaluate(x: Array, active: Array) -> Evaluation:
            at = evidence.only(active, most).evaluate(x)
            # BFGS refuses a point unless all is finite, but a probe's loss must count regardless.
            gradient = jnp.where(is_run | jnp.isfinite(at.gradient), at.gradient, 0)
            guess = jnp.where(is_run, at.inverse_guess, 0)
            return at._replace(gradient=gradient, inverse_guess=guess)

        move = take(moves, number) * jnp.where(evidence.logarithmic, 4, 4 + 1e3 * abs(best.x))
        start = jnp.where(is_start, take(starts, number), jnp.where(is_run, best.x, best.x + move))
        rise, opposite = (take(found, runs + ((number - runs - probes) ^ i)) for i in (0, 1))
        active = wanted & (~is_slope | ((abs(rise) <= best.noise) & (opposite > best.noise)))
        run = bfgs(evaluate, start, active, max_step, evidence.ridge, tol, steps, is_run, report)
        seen = jnp.where(is_slope, sum_last(run.gradient * move), run.loss - best.loss)
        better = is_run & ((_ranking_loss(run) < _ranking_loss(best)) | (number == 0) | ~is_start)
        history = jnp.where(better, run.history, best.history)
        return Run(*tree_where(better, run[:-1], best[:-1]), history), found.at[number].set(seen)

    zero, none = jnp.zeros_like(tol), jnp.zeros_like(evidence.members.sizes)
    history, found = (jnp.zeros((n, len(tol)), tol.dtype) for n in (steps, len(moves)))
    blank = Run(starts[0], zero, zero, starts[0], zero, none, history)
    best, found = lax.fori_loop(jnp.int32(0), jnp.int32(len(moves)), attempt, (blank, found))
    rises, slopes = jnp.split(found[runs:], 2)
    return best, jnp.where(slopes > 8 * evidence.ridge.max(-1), jnp.inf, rises)


def _diagnosis(run: Run, rises: Array, travelled: Array, phrases: list[str]) -> Diagnosis:
    """Return for each segment why its run is not at a finite, identified optimum, if it is not."""
    cause, which = jnp.zeros_like(run.steps), jnp.zeros_like(run.steps)
    if phrases:
        cause, which = jax.vmap(diagnose)(rises.T, run.noise, travelled)
    cause = jnp.where(run.is_stationary | (cause > 0), cause, Cause.STALL.value)
    cause = jnp.where(run.steps >= len(run.history), Cause.STEPS.value, cause)
    cause = jnp.where(jnp.isnan(run.gap), Cause.NAN.value, cause)
    return Diagnosis(cause, which, (*phrases, ""))


def _flat_without_repeats(members: Segments, found: Diagnosis) -> Diagnosis:
    """Mark as not identified the segments in which no member has more than one row."""
    counts = members.items.count
    lone = members.mean((counts != 1).astype(counts.dtype)) == 0
    phrases = *found.phrases, "spread moves from within members to between them; each has one row"
    instead = jnp.int32(Cause.FLAT), jnp.int32(len(phrases) - 1)
    return Diagnosis(*tree_where(lone, instead, (found.cause, found.which)), phrases)


def _mixture(evidence: Evidence, x: Array) -> Any:
    """Return the mixture at each vector, with the heaviest component first."""
    logits, each = evidence.unpack(x)
    order = jnp.argsort(-lax.stop_gradient(logits), -1)
    each = jnp.take_along_axis(each, order[..., None], 1)
    components = jax.vmap(evidence.constrain, 1, 1)(evidence.raw(each))
    return as_mixture(jax.nn.softmax(jnp.take_along_axis(logits, order, 1)), components)


def unless_few(segments: Segments, result: Result, found: Diagnosis) -> tuple[Result, Diagnosis]:
    """Return a search's outcome, with NaN for each segment of fewer than two members."""
    ok = segments.sizes > 1
    value, loss = mask_invalid(ok, (result.value, result.loss))
    history = nan_unless(ok, result.history)
    result = Result(value, loss, result.converged & ok, jnp.where(ok, result.steps, 0), history)
    return result, replace(found, cause=jnp.where(ok, found.cause, Cause.FEW.value))


@jit(static_argnames=("components", "steps", "frozen", "progress"))
def search_priors(
    model: ConjugateModel,
    segments: Segments,
    single: Any,
    components: int,
    steps: int,
    frozen: tuple[str, ...],
    progress: bool,
) -> tuple[Result, Diagnosis]:
    """Return the best prior for each segment that has two members or more.

    The search for a mixture of `components` starts from `single`, the best plain priors.
    """
    members, wanted = segments.holding(model), segments.sizes > 1
    raw, constrain = typical_prior(members, frozen)
    if not raw:
        raise ValueError("there is no free parameter: each is frozen, or is not a float")
    exact = Evidence.of(members, raw, constrain, frozen, components).only(wanted)
    evidence, typical = lax.stop_gradient((exact, flat(raw, 1)))
    if components > 1:
        single = lax.stop_gradient(flat(unconstrain(single, frozen=frozen)[0], 1))
        single = tree_where(wanted, single, typical)
        starts = mixture_starts(evidence, single, typical, frozen)
    else:
        starts = single_starts(evidence, typical)
    phrases, directions = _probes(evidence)
    run, rises = _search(evidence, starts, directions, wanted, steps, progress)
    travelled = run.x - (starts[0] if components > 1 else typical)
    found = _diagnosis(run, rises, 4 * (travelled[:, None] * directions).sum(-1), phrases)
    if model._needs_repeats and not frozen:
        found = _flat_without_repeats(members, found)
    x = exact.differentiable(run.x)
    prior = _mixture(exact, x) if components > 1 else constrain(exact.raw(x))
    loss = exact.loss(x, relative=False)
    history = run.history + lax.stop_gradient(loss - run.loss)
    return unless_few(segments, Result(prior, loss, found.cause == 0, run.steps, history), found)
