"""The prior that the data themselves favour (PRML 3.5)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.conjugate.bernoulli import ChanceModel
from prmljax.conjugate.categorical import ClassModel
from prmljax.conjugate.model import ConjugateModel
from prmljax.core.constraints import Constraint, Each, nonnegative
from prmljax.core.estimation import schema_of
from prmljax.core.inputs import is_traced
from prmljax.core.iteration import iterate
from prmljax.core.result import Result
from prmljax.core.rows import Rows
from prmljax.distributions import polya
from prmljax.distributions.beta import Beta
from prmljax.distributions.dirichlet import Dirichlet
from prmljax.distributions.inverse_gamma import InverseGamma
from prmljax.numerics.elementary import share
from prmljax.numerics.fixed_point import fixed_point, known_value
from prmljax.numerics.padding import Placement, padded_size

_COUNTS = Each(nonnegative)
_VAGUE = {"alpha": 0.5, "beta": 0.5, "concentration": 0.5, "rate": 0, "count": 0, "df": 0}


def _start(model: ConjugateModel, frozen: Sequence[str]) -> Any:
    """A prior on the data's scale: a vague one, after a few of the largest member's rows."""
    from prmljax.fitting.unconstrain import unconstrain

    index = jnp.unravel_index(model.count.argmax(), model.batch_shape)
    largest = jax.tree.map(lambda x: x[index], model)
    limits = _VAGUE | ({"scale": 0} if isinstance(model._prior, InverseGamma) else {})
    vague = largest._with_improper(**{k: v for k, v in limits.items() if k in vars(model._prior)})
    few = vague.discount(share(jnp.minimum(largest.count, model._dim + 3), largest.count))
    guess, _ = unconstrain(few.posterior(), frozen=frozen)
    own, constrain = unconstrain(largest._prior, frozen=frozen)
    # If those rows are too few, start from the model's own prior, or from raw parameters of 0.
    spare = jax.tree.map(jnp.zeros_like, own) if model._improper else own
    return constrain({k: jnp.where(few.is_proper(), guess[k], spare[k]) for k in own})


@eqx.filter_jit
def _learn(model: ConjugateModel, steps: int, frozen: Sequence[str], progress: bool) -> Result:
    from prmljax.fitting.minimize import fit  # which Newton's method does not wait to import

    seen = (model.count > 0).sum().astype(model._dtype)

    def loss(prior: Any) -> jax.Array:
        return _total_loss((model, prior)) / seen

    result = fit(loss, _start(model, frozen), None, steps, frozen, progress)
    return result._replace(loss=result.loss * seen, history=result.history * seen)


def _as_given(*counts: Array) -> tuple[Array, ...]:
    return counts


@jax.jit(static_argnames=("steps", "progress"))
def _learn_chances(
    model: ChanceModel | ClassModel, members: Array | None, steps: int, progress: bool
) -> Result:
    """A Beta or a Dirichlet by Newton's method, as the members' counts are rows of a compound."""
    rule: Constraint
    if isinstance(model, ChanceModel):
        columns, rule = [x.ravel() for x in model._counts()], nonnegative
    else:
        columns, rule = [model._stats.counts.value.reshape(-1, model._dim)], _COUNTS
    rows = Rows(tuple(columns), None, None, schema_of((rule,) * len(columns)), False, None, members)
    problem, _, start = polya.Problem.of(_as_given, rows, ())
    update, fixed = partial(polya.newton_step, _as_given), lax.stop_gradient((model, problem))

    def prior(log_alpha: Array) -> Any:
        alpha = problem.solution(log_alpha)[0]
        if isinstance(model, ChanceModel):
            return Beta._of(alpha=alpha[0], beta=alpha[1])
        return Dirichlet._of(concentration=alpha)

    def step(state: tuple, _: Array) -> tuple[tuple, Array, Array]:
        """One pass gives the loss at the point that was proposed, and the next proposal."""
        point = state[1]
        proposal, penalty = polya.step_and_penalty(_as_given, point, fixed[1])
        return (point, proposal), penalty - ceiling, ~fixed[1].moving(proposal, point)

    ceiling = fixed[0]._log_likelihood().sum()
    result = iterate(step, (start, start), steps, progress, model._dtype)
    # The last proposal is so near that its loss is the same, as far as floats can tell.
    found = jnp.where(result.converged, result.value[1], result.value[0])
    best = prior(fixed_point(update, found, problem))
    return result._replace(value=best, loss=known_value(_total_loss, result.loss, (model, best)))


def _total_loss(at: tuple[ConjugateModel, Any]) -> Array:
    return -at[0].with_prior(at[1]).log_evidence().sum()


def _padded(model: ConjugateModel) -> tuple[Any, Any]:
    """A concrete model with members that have no data, and so no evidence; and its own number."""
    place, batch = Placement.of(model), model.batch_shape
    if place is None:
        return model, None
    members = math.prod(batch)
    size = padded_size(members, max(x.size for x in jax.tree.leaves(model)) // members)
    stats = place.padded(model._stats, batch, size, "zeros")
    rest = place.padded(model._replace(_stats=None), batch, size)
    return place.put(rest._replace(_stats=stats)), np.int32(members)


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
    if frozen:
        model._require_proper("parameters to freeze")
    concrete = not is_traced(model.count)
    members = int((np.asarray(model.count) != 0).sum()) if concrete else model.count.size
    if members < 2:
        raise ValueError(f"learning a prior needs two members with data, but there are {members}")
    model, real = _padded(model)
    if isinstance(model, ChanceModel | ClassModel) and not frozen:
        return _learn_chances(model, real, steps, progress)
    return _learn(model, steps, frozen, progress)
