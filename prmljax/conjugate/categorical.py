"""Models of the chances of K classes under a Dirichlet prior (PRML 2.2.1)."""

import abc
from typing import Any, ClassVar, Self, TypeVar, final

import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.batched import guarded
from prmljax.core.constraints import Each, count
from prmljax.core.inputs import Numbers, Shape, as_shape, parameters
from prmljax.core.rows import Schema
from prmljax.core.vector_statistics import ClassCounts, MultinomialCounts
from prmljax.distributions.categorical import Categorical, class_schema
from prmljax.distributions.dirichlet import Dirichlet
from prmljax.distributions.dirichlet_multinomial import DirichletMultinomial
from prmljax.distributions.multinomial import Multinomial
from prmljax.numerics.evidence import dirichlet_penalty
from prmljax.numerics.simplex import count_entropy, shares

S = TypeVar("S", ClassCounts, MultinomialCounts)


class ClassModel(ConjugateModel[Dirichlet, S]):
    _prior_types: ClassVar = (Dirichlet,)
    _unknown: ClassVar = "probability"

    def __init__(self, prior: Dirichlet) -> None:
        self._start(prior)

    @classmethod
    def noninformative(cls, dim: int) -> Self:
        """The model of `dim` classes under Jeffreys' prior Dirichlet(½), which is proper."""
        return cls(Dirichlet(np.full(as_shape(dim), 0.5)))

    @property
    def _dim(self) -> int:
        return self._prior.event_shape[0]

    def _posterior(self) -> Dirichlet:
        return Dirichlet._of(concentration=self._prior.concentration + self._stats.counts.value)

    @abc.abstractmethod
    def _log_likelihood(self) -> Array:
        """At the best chances."""

    def _log_evidence(self) -> Array:
        penalty = dirichlet_penalty(self._prior.concentration, self._stats.counts.value)
        return self._log_likelihood() - penalty


@final
class CategoricalModel(ClassModel[ClassCounts], init=False):
    """Class indices from 0 to K − 1, with a Dirichlet prior on their chances.

    >>> pj.CategoricalModel(pj.Dirichlet([1.0, 1.0, 1.0])).update([2, 0, 2]).posterior()
    Dirichlet(concentration=[2., 1., 3.])
    """

    _stats_type: ClassVar = ClassCounts

    @property
    def _schema(self) -> Any:  # type: ignore[override]
        return class_schema(self._dim)

    @guarded
    def predictive(self) -> Categorical:
        """The distribution of the next class."""
        return Categorical._of(_probs=shares(self.posterior().concentration))

    @guarded
    def mle(self) -> Categorical:
        return Categorical._of(_probs=shares(self._stats.counts.value))

    def _log_likelihood(self) -> Array:
        return -count_entropy(self._stats.counts.value)


@final
class MultinomialModel(ClassModel[MultinomialCounts], init=False):
    """Rows of K counts, of any totals, with a Dirichlet prior on the chances.

    >>> pj.MultinomialModel(pj.Dirichlet([1.0, 1.0])).update([[3, 1], [0, 5]]).posterior()
    Dirichlet(concentration=[4., 7.])
    """

    _stats_type: ClassVar = MultinomialCounts
    _schema: ClassVar = Schema((("x", Each(count)),))

    @property
    def _event_shape(self) -> Shape:
        return (self._dim,)

    def predictive(self, total_count: Numbers) -> DirichletMultinomial:
        """The distribution of the counts in `total_count` more trials."""
        (n,) = parameters(self._dtype, total_count=(total_count, count))
        posterior = self._astype(n.dtype).posterior()
        return DirichletMultinomial._unchecked(total_count=n, concentration=posterior.concentration)

    @guarded
    def mle(self) -> Multinomial:
        probs = shares(self._stats.counts.value)
        return Multinomial._of(total_count=jnp.ones_like(self.count), _probs=probs)

    def _log_likelihood(self) -> Array:
        return self._stats.log_likelihood.value
