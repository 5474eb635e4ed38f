"""Conjugate models that users define by the sums that they keep."""

import abc
import inspect
from functools import cache
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.evidence import relative_to
from prmljax.conjugate.mixed import is_mixed, per_component
from prmljax.conjugate.model import ConjugateModel
from prmljax.conjugate.state import PEAK_PARTS, check_prior, family_of
from prmljax.conjugate.updates import plus_row
from prmljax.core.batched import astype, dtype_of
from prmljax.core.density import parts_of
from prmljax.core.distribution import Distribution
from prmljax.core.unconstrain import unconstrain
from prmljax.data.averages import weighted
from prmljax.data.constraints import real
from prmljax.data.inputs import Numbers, Shape
from prmljax.data.pytree import assemble, field_names, fields_of, replace, static_names
from prmljax.data.rows import Rows, Schema
from prmljax.data.statistics import EventShapes, Statistics
from prmljax.kernels import jit
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.reductions.compensated import Total

P = TypeVar("P", bound=Distribution)
_OPTIONS = "weights", "weight", "groups", "num_groups", "missing"
_PER_COMPONENT = frozenset({"predictive", "expected_log_likelihood", "marginals"})
_per_component = cache(per_component)  # `jit` finds its compiled code by the function's identity


class Sums(Statistics):
    """The weighted sums of a user's terms, which the schema computes."""

    terms: dict[str, Total]

    @classmethod
    def from_totals(cls, totals: dict[str, Total]) -> Self:
        terms = dict(totals)
        return assemble(cls, count=terms.pop("count"), terms=terms)

    def totals(self) -> dict[str, Total]:
        return {"count": self.count} | self.terms

    @classmethod
    def of_rows(cls, rows: Rows) -> Self:
        terms: Any = rows.schema.terms

        def row_terms(w: Array, *columns: Array) -> tuple[Array, ...]:
            x, rank = columns[0], rows.schema.columns[0][1].ndim
            others = (jnp.broadcast_to(c, x.shape[: x.ndim - rank]) for c in columns[1:])
            parts = (jnp.asarray(part, w.dtype) for part in terms(x, *others).values())
            return tuple(weighted(w, part) for part in parts)

        names = ["count", *terms.names]
        return cls.from_totals(dict(zip(names, rows.count_and_sum(row_terms), strict=True)))


class _Terms:
    """A class's `_row_terms` as a function of positional columns, with its schema and shapes."""

    def __init__(self, model: "AdditiveModel", event: Shape) -> None:
        self.row_terms, name = model._row_terms, type(model).__name__
        arguments = list(inspect.signature(self.row_terms).parameters.values())[1:]
        self.columns = {a.name: a.default for a in arguments if a.kind != a.VAR_KEYWORD}
        x, other = (jax.ShapeDtypeStruct((1, *own), np.float32) for own in (event, ()))
        shapes = jax.eval_shape(self, x, *[other] * len(self.columns))
        self.names = sorted(shapes)
        self.events = (("count", ()), *((k, shapes[k].shape[1:]) for k in self.names))
        taken = {"count", *PEAK_PARTS, *(k.lstrip("_") for k in fields_of(model))}
        taken |= {f"{k}_error" for k in ["count", *self.names]}
        if clash := taken.intersection(self.names) | self.columns.keys() & set(_OPTIONS):
            raise TypeError(f"{name} cannot call a term or a column {min(clash)!r}, which is taken")
        rules = (("x", model.support), *((column, real) for column in self.columns))
        self.schema = Schema(rules, terms=self)

    def __call__(self, x: Array, *others: Array) -> dict[str, Array]:
        terms = self.row_terms(x, **dict(zip(self.columns, others, strict=True)))
        if not (isinstance(terms, dict) and terms):
            raise TypeError("_row_terms must return a dict of arrays, with one at least")
        return dict(sorted(terms.items()))


@cache
def _terms_of(cls: Any, event: Shape, *static: tuple[str, Any]) -> _Terms:
    """Return the class's `_Terms`. It is cached, as compiled code is looked up by the schema."""
    return _Terms(assemble(cls, **dict(static)), event)


class AdditiveModel(ConjugateModel[P, Sums]):
    """A conjugate model whose statistics are weighted sums over the rows (PRML 2.4.2).

    A subclass gives `support`, `_row_terms`, `_posterior_given` and `_log_evidence_given`.

    Args:
        prior: Any distribution, whose family the posterior has too; or a `Mixture` of them.
        **known: The subclass's own fields, if it has any.

    >>> class FailuresModel(pj.extend.AdditiveModel):
    ...     support = pj.constraints.count
    ...
    ...     def _row_terms(self, x):
    ...         return {"failures": x}
    ...
    ...     def _posterior_given(self, prior, sums):
    ...         return pj.Beta(prior.alpha + sums["count"], prior.beta + sums["failures"])
    ...
    ...     def _log_evidence_given(self, prior, sums):
    ...         after, betaln = self._posterior_given(prior, sums), jax.scipy.special.betaln
    ...         return betaln(after.alpha, after.beta) - betaln(prior.alpha, prior.beta)
    >>> FailuresModel(pj.Beta(1.0, 1.0)).update([3, 0, 7]).posterior()
    Beta(alpha=4., beta=11.)
    """

    support: eqx.AbstractVar[Any]
    _stats_type: ClassVar = Sums
    _unknown: ClassVar = "parameter"

    def __init__(self, prior: P | Mixture, **known: Any) -> None:
        own = {k: getattr(type(self), k, inspect.Parameter.empty) for k in field_names(type(self))}
        given = _bound(type(self).__name__, {k: x for k, x in own.items() if k[0] != "_"}, known)
        vars(self).update(given)
        self._start(prior, **{name: given[name] for name in self._constraints()})

    @abc.abstractmethod
    def _row_terms(self, *args: Any, **kwargs: Any) -> Any:
        """Return what each row of `(x, **columns)` adds to each sum. It sees no parameter."""

    @abc.abstractmethod
    def _posterior_given(self, prior: P, sums: dict[str, Array]) -> P:
        """Return the posterior. `sums` has the keys of `_row_terms`, and `"count"`."""

    @abc.abstractmethod
    def _log_evidence_given(self, prior: P, sums: dict[str, Array]) -> Array:
        """Return ln ∫ p(θ) ∏ p(xₙ | θ) dθ, with every factor that depends on the rows alone."""

    if not TYPE_CHECKING:  # a checker would allow any attribute

        def __getattribute__(self, name: str) -> Any:
            """Apply `per_component` to the methods that a user wrote for a plain prior."""
            if name in _PER_COMPONENT and is_mixed(self):
                return MethodType(_per_component(getattr(type(self), name)), self)
            return super().__getattribute__(name)

    def _check_prior(self, prior: Any) -> None:
        own = vars(self).get("_prior")
        check_prior(self, prior, (Distribution if own is None else family_of(own),))

    @property
    def _event_shape(self) -> Shape:
        """The shape of a row, whose axes are as long as the vectors that the prior is over."""
        sizes = [e[-1] for e in parts_of(self._prior, self._prior.event_shape) if e]
        if self.support.ndim and not sizes:
            raise TypeError(f"the rows of {type(self).__name__} are arrays, so its prior's must be")
        return tuple(sizes[:1]) * self.support.ndim

    @property
    def _terms(self) -> _Terms:
        static = ((k, getattr(self, k)) for k in sorted(static_names(type(self)) - {"_improper"}))
        return _terms_of(self.__class__, self._event_shape, *static)  # type: ignore[arg-type]

    @property
    def _schema(self) -> Any:  # type: ignore[override]
        return self._terms.schema

    @property
    def _events(self) -> EventShapes:
        return self._terms.events

    def _columns(self, arguments: dict[str, Any]) -> tuple:
        given = _bound(type(self).__name__, self._terms.columns, arguments["columns"])
        return arguments["x"], *given.values()

    def update(
        self,
        x: Numbers,
        *,
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
        **columns: Numbers,
    ) -> Self:
        """Return the model after these rows. `columns` are further arguments of `_row_terms`."""
        given = self._columns({"x": x, "columns": columns})
        return self._update(given, weights, groups, num_groups, missing)

    def observe(
        self, x: Numbers, *, weight: Numbers = 1, missing: str = "raise", **columns: Numbers
    ) -> Self:
        """Return the model after one observation of each member."""
        return plus_row(self, self._columns({"x": x, "columns": columns}), weight, missing)

    @property
    def sums(self) -> dict[str, Array]:
        """The weighted sum of each term so far, and `"count"`: the same as `statistics`."""
        return self.statistics

    def _posterior(self) -> P:
        posterior = self._posterior_given(self._prior, self.sums)
        return astype(posterior, dtype_of(self)).broadcast_to(self.batch_shape)

    def _log_evidence(self) -> Array:
        return jnp.where(self.count == 0, 0, self._log_evidence_given(self._prior, self.sums))

    def _relative_evidence(self) -> Array:
        try:
            return _relative_evidence(self)
        except NotImplementedError:  # the prior's family has no mean, or no density
            return self._log_evidence()

    def predictive(self, *args: Any, **kwargs: Any) -> Any:
        """Return the distribution of the next observation, if the subclass defines it."""
        raise NotImplementedError(f"{type(self).__name__} does not define predictive")

    def mle(self) -> Any:
        """Return the likelihood fitted from the sums, if the subclass defines it."""
        raise NotImplementedError(f"{type(self).__name__} does not define mle")

    def expected_log_likelihood(self, x: Numbers, *args: Any, **kwargs: Any) -> Any:
        """Return E[ln p(x | θ)] under the posterior (PRML 10.64), if the subclass defines it."""
        raise NotImplementedError(f"{type(self).__name__} does not define expected_log_likelihood")


@jit
def _relative_evidence(model: AdditiveModel) -> Array:
    return relative_to(type(model)._log_evidence, _relative_by_bayes, model)


def _relative_by_bayes(model: AdditiveModel) -> Array:
    """Return the log evidence less the log-likelihood at an estimate θ (Chib 1995).

    By Bayes' theorem that is ln prior(θ) − ln posterior(θ), and neither term grows with the rows.
    θ is the posterior mean under a fixed prior that the data swamp. A member gets the whole
    evidence instead if its rows say little, or put θ on the edge of the support.
    """
    raw, constrain = unconstrain(model._prior)
    fixed = replace(model, _prior=constrain(jax.tree.map(jnp.ones_like, raw)))
    repeated = fixed._stats.discounted(jnp.full_like(model.count, 2.0**20))
    theta = replace(fixed, _stats=repeated)._posterior().mean
    gain = fixed._posterior().log_prob(theta) - fixed._prior.log_prob(theta)
    informed = (gain > 2) & (gain < jnp.inf) & (model.count > 0)
    ratio = model._prior.log_prob(theta) - model._posterior().log_prob(theta)
    return jnp.where(informed, ratio, model._log_evidence())


def _bound(owner: str, defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords with their defaults filled in, or raise as a call would."""
    for name in given.keys() - defaults.keys():
        raise TypeError(f"{owner} takes no {name!r}; it takes {', '.join(defaults) or 'no others'}")
    for name in (k for k, x in (defaults | given).items() if x is inspect.Parameter.empty):
        raise TypeError(f"{owner} needs {name}=")
    return defaults | given
