"""The prior that the data themselves favour (PRML 3.5)."""

from collections.abc import Callable, Sequence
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
from prmljax.core.convergence import Cause, Diagnosis, concluded
from prmljax.core.estimation import schema_of
from prmljax.core.iteration import Progress, check_steps
from prmljax.core.result import Result
from prmljax.core.unconstrain import Raw, leaves_of, unconstrain
from prmljax.data.constraints import Each, nonnegative
from prmljax.data.inputs import is_traced, warn
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows
from prmljax.distributions.discrete import dirichlet_evidence
from prmljax.fitting.directions import strengths
from prmljax.numerics.elementary import trailing, tree_where
from prmljax.numerics.modes import jit, solver
from prmljax.numerics.solvers.fixed_point import known_value

_COUNTS = Each(nonnegative)


def _shifts(loss: Callable[[Any], Array], typical: Any, frozen: Sequence[str]) -> Raw | None:
    """Starts of four strengths, as members of uneven sizes give the evidence several maxima.

    The first is the weakest maximum along the ray through `typical`, and the last is a point.
    """
    raw, constrain = unconstrain(typical, frozen=frozen)
    ways = [step for _, step in strengths(leaves_of(typical, frozen), raw)]
    if not ways:
        return None
    way, grid = jax.tree.map(lambda *x: sum(x), *ways), jnp.arange(-40, 9, 2, dtype_of(typical))
    losses = lax.map(lambda t: loss(constrain({k: x + t * way[k] for k, x in raw.items()})), grid)
    losses = jnp.where(jnp.isfinite(losses), losses, jnp.inf)
    turns = losses[1:] > losses[:-1] + 1e-3 * (1 + abs(losses[:-1]))
    best = grid[losses.argmin()]
    weak = jnp.where(turns, grid[:-1], best).min()
    strong = jnp.maximum(weak + 5, 0)
    between = jnp.where(best > weak + 2, best, (weak + strong) / 2)
    sizes = jnp.stack([weak - 0.5, between, strong, strong + 8])
    return jax.tree.map(lambda x: trailing(sizes, x.ndim) * x, way)


@eqx.filter_jit
def _learn(
    model: ConjugateModel, steps: int, frozen: Sequence[str], progress: bool
) -> tuple[Result, Diagnosis]:
    from prmljax.fitting.minimize import fit  # which Newton's method does not wait to import

    seen = (model.count > 0).sum().astype(dtype_of(model))

    def loss(model: ConjugateModel, prior: Any) -> Array:
        return _total_loss((model, prior)) / seen

    typical = typical_prior(model, frozen)
    shifts = _shifts(partial(loss, lax.stop_gradient(model)), lax.stop_gradient(typical), frozen)
    result, found = fit(partial(loss, model), typical, None, steps, frozen, progress, None, shifts)
    if model._needs_repeats and not frozen:
        single = ~((model.count != 0) & (model.count != 1)).any()
        moves = *found.moves, "spread moves from within members to between them; each has one row"
        cause, which = tree_where(
            single, (jnp.int32(Cause.FLAT), jnp.int32(len(moves) - 1)), found[:2]
        )
        result, found = replace(result, converged=cause == 0), Diagnosis(cause, which, moves)
    return replace(result, loss=result.loss * seen, history=result.history * seen), found


def _as_given(*counts: Array) -> tuple[Array, ...]:
    return counts


@jit(static_argnames=("steps", "progress"))
def _learn_chances(
    model: CountsModel, members: Array | None, steps: int, progress: bool
) -> tuple[Result, Array]:
    """A Beta or a Dirichlet by Newton's method, as the members' counts are rows of a compound."""
    columns = [x.reshape(-1, *x.shape[len(model.batch_shape) :]) for x in model._counts()]
    rule = _COUNTS if len(columns) == 1 else nonnegative
    rows = Rows(tuple(columns), None, None, schema_of((rule,) * len(columns)), False, None, members)
    problem, _, start = dirichlet_evidence.Problem.of(_as_given, rows, ())
    options = {
        "steps": steps,
        "history": True,
        "report": Progress(steps).report if progress else None,
    }
    found, alpha, limit = dirichlet_evidence.search(_as_given, problem, start, **options)
    prior, ceiling = model._prior_at(alpha), lax.stop_gradient(model)._log_likelihood().sum()
    loss = known_value(_total_loss, found.loss - ceiling, (model, prior))
    converged = found.converged & (limit == 0)
    return Result(prior, loss, converged, found.steps, found.history - ceiling), limit


def _total_loss(at: tuple[ConjugateModel, Any]) -> Array:
    return -at[0].with_prior(at[1]).log_evidence().sum()


@solver
def empirical_bayes(
    model: ConjugateModel, *, steps: int = 200, frozen: Sequence[str] = (), progress: bool = False
) -> Result:
    """The one prior, of the model's kind, under which its members have the most evidence.

    `value` is that prior, and `loss` is minus the total log evidence. Only the statistics are
    read. Parameters in `frozen` keep the values of the model's own prior. If the members differ
    no more than chance would make them, the best prior is a point: `value` is then very narrow,
    it has not `converged`, and there is a warning.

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
    check_steps(steps)
    model, real = with_empty_members(model)
    if isinstance(model, CountsModel) and not frozen:
        result, limit = _learn_chances(model, real, steps, progress)
        if is_traced(limit) or result.converged:
            return result
        if limit:
            said = dirichlet_evidence.LIMITS[int(limit) - 1]
            warn(
                "empirical_bayes: "
                + said.replace("likelihood", "evidence").replace("row", "member")
            )
            return result
        cause = Cause.STEPS if np.isfinite(np.asarray(result.loss)) else Cause.NAN
        return concluded("empirical_bayes", result, Diagnosis(np.int32(cause)))
    return concluded("empirical_bayes", *_learn(model, steps, frozen, progress))
