"""Check the rules that every conjugate model keeps."""

import inspect
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from prmljax.conjugate.model import ConjugateModel, is_improper
from prmljax.core.batched import astype, dtype_of
from prmljax.core.precision import in_float64
from prmljax.data.inputs import Numbers, as_array
from prmljax.extend.integrals import Parts, over_scalars
from prmljax.extend.rules import Rules, demand, demand_close, demand_saved
from prmljax.kernels import jit
from prmljax.streaming.stream import stream

_RTOL = 1e-4
_DRAWS = 2**16


def check_model(model: ConjugateModel, x: Numbers, **columns: Numbers) -> None:
    """Raise an `AssertionError` that names each rule that `model` breaks on these rows.

    No rows must give the prior. The order of the rows, `merge`, weights, groups, `observe`,
    `stream` and `remove` must not matter. The posterior and the evidence must keep Bayes' theorem,
    and the relative evidence must change with the prior as the evidence does. For scalar rows, one
    row's evidence must be a normalised density. It must equal `predictive`, if there is one,
    `expected_log_likelihood` must be an average over the posterior, and a registered model must
    come back from a file.

    The manual's page "Extending" says how small an error is caught.

    Args:
        model: It has no batch. Any data that it holds are left out.
        x: Two rows or more, `(N, *event)`. A dozen ordinary ones are enough.
        **columns: The other columns of `update`.

    >>> pj.extend.check_model(pj.PoissonModel(pj.Gamma(2.0, 1.0)), [3, 0, 5], exposure=[1, 2, 4])
    """
    if not isinstance(model, ConjugateModel):
        raise TypeError(f"check_model needs a conjugate model, not {model!r}")
    trial, rules = _Trial.of(model, x, columns), Rules(model)
    empty, whole = trial.empty, trial.after(trial.empty, 1)
    with rules.rule("no rows give the prior"):
        _demand_same("the posterior", empty.posterior(), empty.prior)
    with rules.rule("the posterior and the evidence are finite"):
        demand([np.isfinite(x).all() for x in jax.tree.leaves(_summary(whole))], "they are not")
    if "the posterior and the evidence are finite" in rules.broken:
        rules.conclude()
    informed = empty.with_prior(whole.posterior())
    with rules.rule("the way that rows come in does not matter"):
        _check_ways(trial, whole)
    with rules.rule("the posterior and the evidence keep Bayes' theorem"):
        _check_bayes(trial, whole)
    with rules.rule("the relative evidence lacks only a term that is free of the prior"):
        _check_relative(trial, informed)
    with rules.rule("the evidence is normalised"):
        _check_normalised(informed, trial.row(0), trial.rows["x"])
    with rules.rule("the predictive is one row's evidence"):
        _check_predictive(informed, trial.row(0))
    with rules.rule("expected_log_likelihood is the posterior mean of the log-likelihood"):
        _check_expectation(trial, whole, informed)
    with rules.rule("it can be saved and loaded"):
        demand_saved(whole)
    rules.conclude()


class _Trial(NamedTuple):
    """A model with no data and a proper prior, and the rows to try it on."""

    empty: Any
    rows: dict[str, Any]
    early: np.ndarray
    """1 for each row of the first half, and 0 for the rest."""

    @classmethod
    def of(cls, model: ConjugateModel, x: Numbers, columns: dict[str, Numbers]) -> Self:
        whole = model.discount(0).update(x, **columns)  # which names a bad row
        size = len(as_array("x", x))
        if whole.batch_shape or size < 2:
            raise ValueError("check_model needs a model with no batch, and two rows or more of one")
        given = {k: np.asarray(as_array(k, v)) for k, v in (columns | {"x": x}).items()}
        rows = {k: np.broadcast_to(v, (size, *v.shape[1:])) for k, v in given.items()}
        empty = whole.discount(0)
        empty = empty.with_prior(whole.posterior()) if is_improper(model) else empty
        return cls(empty, rows, 1.0 * (np.arange(size) < size // 2))

    def row(self, index: Any) -> dict[str, Any]:
        return {name: column[index] for name, column in self.rows.items()}

    def weighted(self, weights: Any) -> dict[str, Any]:
        """Return the arguments of `update` for all the rows, with these weights."""
        return self.rows | {"weights": np.full(len(self.early), weights, dtype_of(self.empty))}

    def after(self, start: ConjugateModel, weights: Any) -> Any:
        return start.update(**self.weighted(weights))


def _summary(model: ConjugateModel) -> tuple:
    return model.count, model.posterior(), model.log_evidence()


def _demand_same(what: str, got: Any, want: Any) -> None:
    demand_close(what, got, want, _RTOL, _RTOL)


def _draws(d: Any) -> Any:
    return d.sample(jax.random.key(0), _DRAWS)


def _check_ways(trial: _Trial, whole: Any) -> None:
    empty, _, early = trial
    first, second = trial.after(empty, early), trial.after(empty, 1 - early)
    others = trial.after(empty, np.arange(len(early)) > 0)
    grouped = empty.update(**trial.weighted(1), groups=early.astype(int), num_groups=2)
    chunks = [trial.row(early == 1), trial.row(early == 0)]
    for way, got, want in (
        ("in reverse", empty.update(**trial.row(slice(None, None, -1))), whole),
        ("merged", second.merge(first), whole),
        ("with weights of 2", trial.after(empty, 2), trial.after(whole, 1)),
        ("in groups", grouped[1], first),
        ("observed", others.observe(**trial.row(0)), whole),
        ("streamed", stream(empty, chunks, progress=False), whole),
        ("after a removal", trial.after(whole, early).remove(**trial.weighted(early)), whole),
    ):
        _demand_same(f"{way}, the result", _summary(got), _summary(want))


def _check_bayes(trial: _Trial, whole: Any) -> None:
    """Check two steps against one, and that two priors imply the same likelihood."""
    first, second = trial.after(trial.empty, trial.early), trial.after(trial.empty, 1 - trial.early)
    continued = second.with_prior(first.posterior())
    _demand_same("in two steps, the posterior", continued.posterior(), whole.posterior())
    in_steps = np.asarray(first.log_evidence()) + np.asarray(continued.log_evidence())
    _demand_same("in two steps, the log evidence", in_steps, whole.log_evidence())
    theta = _draws(whole.posterior())

    def terms(m: Any) -> np.ndarray:
        """Return three terms whose sum is the log-likelihood, at the first five draws."""
        parts = m.posterior().log_prob(theta), m.prior.log_prob(theta), m.log_evidence()
        return np.stack(np.broadcast_arrays(*parts))[:, :5] * np.array([[1], [-1], [1]])

    one, other = terms(continued), terms(second)
    slack = _RTOL * (1 + abs(one).sum(0) + abs(other).sum(0))
    demand_close("under another prior, the log-likelihood", one.sum(0), other.sum(0), atol=slack)


def _check_relative(trial: _Trial, informed: Any) -> None:
    """Check under two priors, for the rows as they are and repeated, as the term may differ."""
    for copies in 1, 32:
        models = [trial.after(start, copies) for start in (trial.empty, informed)]
        whole = np.array([model.log_evidence() for model in models], float)
        relative = np.array([model.log_evidence(relative=True) for model in models], float)
        slack = _RTOL * (1 + abs(whole).max())
        demand_close("its change with the prior", np.diff(relative), np.diff(whole), atol=slack)


def _check_predictive(informed: Any, row: dict) -> None:
    """Check `predictive`, if there is one and the row has all the arguments that it needs."""
    others = {name: value for name, value in row.items() if name != "x"}
    try:
        inspect.signature(informed.predictive).bind(**others)
    except TypeError:
        return
    got = informed.predictive(**others).log_prob(row["x"])
    _demand_same("its logarithm", got, informed.observe(**row).log_evidence())


def _check_expectation(trial: _Trial, whole: Any, informed: Any) -> None:
    """Check by Monte Carlo, as a row's likelihood is its evidence times posterior over prior."""
    theta = _draws(informed.prior)
    before = np.asarray(informed.prior.log_prob(theta), float)
    for row in map(trial.row, range(min(len(trial.early), 3))):
        others = {k: np.asarray(v, dtype_of(whole)) for k, v in row.items()}
        got, after = (
            whole.expected_log_likelihood(others.pop("x"), **others),
            informed.observe(**row),
        )
        ratios = np.asarray(after.posterior().log_prob(theta), float) - before
        want = ratios.mean() + float(after.log_evidence())
        demand_close("at a row, it", got, want, _RTOL, _RTOL + 6 * ratios.std() / _DRAWS**0.5)


@jit
def _row_evidence(model: Any, others: dict, parts: Parts) -> Array:
    return jax.vmap(lambda x: model.observe(x, **others).log_evidence())(parts[0])


def _check_normalised(model: ConjugateModel, row: dict, seen: np.ndarray) -> None:
    """Integrate the evidence of one scalar row over its support, in float64."""
    support: Any = model._schema.columns[0][1]
    if not support.ndim:
        others = {k: np.float64(v) for k, v in row.items() if k != "x"}
        with in_float64(model):
            log_evidence = partial(_row_evidence, astype(model, np.dtype(float)), others)
            total = over_scalars(log_evidence, support, seen.astype(float)).mass.sum()
        demand_close("over one row, its integral", total, np.float64(1), atol=1e-3)
