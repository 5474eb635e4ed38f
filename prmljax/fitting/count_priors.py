"""Empirical Bayes for a Beta or a Dirichlet prior, by the estimator of the compound family.

The members' counts are rows of a Dirichlet-multinomial, so its maximum likelihood is the best
prior. The general `search_priors` finds the same one, but on 1e5 members it took 8 times as long
(440 ms against 52), and 3 times as long to compile.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from prmljax.conjugate.counts import CountsModel, class_counts, prior_with
from prmljax.conjugate.members import evidence_under
from prmljax.core.convergence import Cause, Diagnosis
from prmljax.core.estimation import schema_of
from prmljax.core.iteration import Progress
from prmljax.core.result import Result
from prmljax.data.constraints import Each, nonnegative
from prmljax.data.rows import Rows
from prmljax.distributions.discrete import dirichlet_evidence
from prmljax.fitting.prior_search import unless_few
from prmljax.kernels import jit
from prmljax.numerics.reductions.segments import Segments
from prmljax.numerics.solvers.fixed_point import known_value

LIMITS = dirichlet_evidence.limits("evidence", "member")
_COUNTS = Each(nonnegative)


def _as_given(*counts: Array) -> tuple[Array, ...]:
    return counts


def _segment_sums(segments: Segments, x: Array) -> Array:
    return segments._replace(items=(x,)).sum(lambda w, x: (w * x,))[0].value


def _loss(at: tuple[CountsModel, Segments | None, Any]) -> Array:
    model, segments, prior = at
    if segments is None:
        return -model.with_prior(prior).log_evidence().sum()
    members = segments.holding(model)
    return -_segment_sums(members, evidence_under(members.items, members.spread(prior)))


@jit(static_argnames=("steps", "progress"))
def count_priors(
    model: CountsModel, real: Array | None, segments: Segments | None, steps: int, progress: bool
) -> tuple[Result, Diagnosis]:
    """Return the best prior for each of the `segments`, or with None for the `real` members."""
    columns, saturated = class_counts(model)
    if segments is None:
        schema = schema_of((_COUNTS if len(columns) == 1 else nonnegative,) * len(columns))
        rows: Any = Rows(columns, None, None, schema, False, None, real)
        ceiling = saturated.sum()
    else:
        rows = segments.holding(columns)
        ceiling = _segment_sums(segments, segments.holding(saturated).items)
    problem, _, start = dirichlet_evidence.Problem.of(_as_given, rows, ())
    report = Progress(steps).report if progress else None
    options = {"steps": steps, "history": True, "report": report}
    # Its loss is how far the evidence falls short of each member's own maximum likelihood.
    found, alpha, limit = dirichlet_evidence.search(_as_given, problem, start, **options)
    prior = prior_with(model, alpha)
    loss = known_value(_loss, found.loss - ceiling, (model, segments, prior))
    cause = jnp.where(jnp.isfinite(loss), jnp.where(found.converged, 0, Cause.STEPS), Cause.NAN)
    cause = jnp.where((limit > 0) & (cause != Cause.NAN), Cause.STATED, cause)
    result = Result(prior, loss, cause == 0, found.steps, found.history.T - ceiling)
    diagnosis = Diagnosis(cause, limit - 1, LIMITS)
    return (result, diagnosis) if segments is None else unless_few(segments, result, diagnosis)
