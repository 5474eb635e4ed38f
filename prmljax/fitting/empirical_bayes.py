"""The prior that the data themselves favour (PRML 3.5)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.conjugate.members import typical_prior, with_empty_members
from prmljax.conjugate.model import ConjugateModel, CountsModel, is_improper
from prmljax.core.batched import dtype_of
from prmljax.core.estimation import schema_of
from prmljax.core.iteration import iterate
from prmljax.core.result import Result
from prmljax.data.constraints import Each, nonnegative
from prmljax.data.inputs import is_traced
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows
from prmljax.distributions.discrete import dirichlet_evidence
from prmljax.numerics.solvers.fixed_point import fixed_point, known_value

_COUNTS = Each(nonnegative)


@eqx.filter_jit
def _learn(model: ConjugateModel, steps: int, frozen: Sequence[str], progress: bool) -> Result:
    from prmljax.fitting.minimize import fit  # which Newton's method does not wait to import

    seen = (model.count > 0).sum().astype(dtype_of(model))

    def loss(prior: Any) -> jax.Array:
        return _total_loss((model, prior)) / seen

    result = fit(loss, typical_prior(model, frozen), None, steps, frozen, progress)
    return replace(result, loss=result.loss * seen, history=result.history * seen)


def _as_given(*counts: Array) -> tuple[Array, ...]:
    return counts


@jax.jit(static_argnames=("steps", "progress"))
def _learn_chances(model: CountsModel, members: Array | None, steps: int, progress: bool) -> Result:
    """A Beta or a Dirichlet by Newton's method, as the members' counts are rows of a compound."""
    columns = [x.reshape(-1, *x.shape[len(model.batch_shape) :]) for x in model._counts()]
    rule = _COUNTS if len(columns) == 1 else nonnegative
    rows = Rows(tuple(columns), None, None, schema_of((rule,) * len(columns)), False, None, members)
    problem, _, start = dirichlet_evidence.Problem.of(_as_given, rows, ())
    update, fixed = (
        partial(dirichlet_evidence.newton_step, _as_given),
        lax.stop_gradient((model, problem)),
    )

    def step(state: tuple, _: Array) -> tuple[tuple, Array, Array]:
        """One pass gives the loss at the point that was proposed, and the next proposal."""
        point = state[1]
        proposal, penalty = dirichlet_evidence.step_and_penalty(_as_given, point, fixed[1])
        return (point, proposal), penalty - ceiling, ~fixed[1].moving(proposal, point)

    ceiling = fixed[0]._log_likelihood().sum()
    result = iterate(step, (start, start), steps, progress, dtype_of(model))
    # The last proposal is so near that its loss is the same, as far as floats can tell.
    found = jnp.where(result.converged, result.value[1], result.value[0])
    best = model._prior_at(problem.solution(fixed_point(update, found, problem))[0])
    return replace(result, value=best, loss=known_value(_total_loss, result.loss, (model, best)))


def _total_loss(at: tuple[ConjugateModel, Any]) -> Array:
    return -at[0].with_prior(at[1]).log_evidence().sum()


def empirical_bayes(
    model: ConjugateModel, *, steps: int = 200, frozen: Sequence[str] = (), progress: bool = False
) -> Result:
    """The one prior, of the model's kind, under which its members have the most evidence.

    `value` is that prior, and `loss` is minus the total log evidence. Only the statistics are
    read. Parameters in `frozen` keep the values of the model's own prior. If the members differ
    no more than chance would make them, the best prior is a point, and `value` is very narrow.

    >>> hits = pj.BinomialModel.noninformative().update([[1, 9, 8, 2]], total_count=10)
    >>> round(float(pj.empirical_bayes(hits).value.mean), 2)
    0.5
    """
    if not isinstance(model, ConjugateModel):
        raise TypeError(f"model must be a conjugate model, not {type(model).__name__}")
    if frozen and is_improper(model):
        raise ValueError("an improper prior has no parameters to freeze; set one with `with_prior`")
    concrete = not is_traced(model.count)
    members = int((np.asarray(model.count) != 0).sum()) if concrete else model.count.size
    if members < 2:
        raise ValueError(f"learning a prior needs two members with data, but there are {members}")
    model, real = with_empty_members(model)
    if isinstance(model, CountsModel) and not frozen:
        return _learn_chances(model, real, steps, progress)
    return _learn(model, steps, frozen, progress)
