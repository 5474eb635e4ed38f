"""Models of the chances of K classes under a Dirichlet prior (PRML 2.2.1)."""

from typing import Any, ClassVar, Self, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.counts import CountsModel
from prmljax.conjugate.expectations import ExpectedCategorical, ExpectedMultinomial
from prmljax.conjugate.mixed import per_component
from prmljax.core.batched import astype, dtype_of, from_params, guarded
from prmljax.core.registry import register
from prmljax.data.constraints import Each, count
from prmljax.data.inputs import Arrays, Numbers, Shape, as_shape, parameters
from prmljax.data.pytree import assemble
from prmljax.data.rows import Schema
from prmljax.data.vector_statistics import ClassCounts, MultinomialCounts
from prmljax.distributions.discrete.categorical import (
    Categorical,
    class_schema,
    require_exact_classes,
)
from prmljax.distributions.discrete.dirichlet_multinomial import DirichletMultinomial
from prmljax.distributions.discrete.multinomial import Multinomial
from prmljax.distributions.multivariate.dirichlet import Dirichlet
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import share
from prmljax.numerics.special.evidence import dirichlet_penalty
from prmljax.numerics.special.simplex import count_entropy, shares

S = TypeVar("S", ClassCounts, MultinomialCounts)


class ClassModel(CountsModel[Dirichlet, S]):
    """The base of the models of K classes."""

    _prior_types: ClassVar = (Dirichlet,)
    _unknown: ClassVar = "probability"

    def __init__(self, prior: Dirichlet | Mixture) -> None:
        self._start(prior)

    @classmethod
    def noninformative(cls, dim: int) -> Self:
        """Return the model of `dim` classes under Jeffreys' prior Dirichlet(½), which is proper."""
        return cls(Dirichlet(np.full(as_shape(dim), 0.5)))

    @property
    def _dim(self) -> int:
        return self._prior.event_shape[0]

    def _posterior(self) -> Dirichlet:
        counts = self._stats.counts.value
        return assemble(Dirichlet, concentration=self._prior.concentration + counts)

    def _counts(self) -> tuple[Array]:
        return (self._stats.counts.value,)

    def _relative_evidence(self) -> Array:
        return -dirichlet_penalty(self._prior.concentration, self._stats.counts.value)


@register("CategoricalModel")
@final
class CategoricalModel(ClassModel[ClassCounts]):
    """Class indices from 0 to K − 1, with a Dirichlet prior on their chances.

    After the counts m of the classes, the posterior is Dir(α + m) (PRML 2.41).

    Args:
        prior: A `Dirichlet`, or a `Mixture` of them. `noninformative(dim)` has α = ½.

    >>> pj.CategoricalModel(pj.Dirichlet([1.0, 1.0, 1.0])).update([2, 0, 2]).posterior()
    Dirichlet(concentration=[2., 1., 3.])
    """

    _stats_type: ClassVar = ClassCounts

    @property
    def _schema(self) -> Any:  # type: ignore[override]
        require_exact_classes(self._dim, dtype_of(self))
        return class_schema(self._dim)

    @per_component
    @guarded
    def predictive(self) -> Categorical:
        """Return the distribution of the next class."""
        return assemble(Categorical, _probs=shares(self.posterior().concentration))

    @guarded
    def mle(self) -> Categorical:
        return assemble(Categorical, _probs=shares(self._stats.counts.value))

    def _log_likelihood(self) -> Array:
        return -count_entropy(self._stats.counts.value)

    def _expectation(self) -> ExpectedCategorical:
        return ExpectedCategorical.of(self.posterior().concentration)

    def _coordinates(self, *columns: Array) -> Arrays:
        (x,) = columns
        return (jax.nn.one_hot(x.astype(jnp.int32), self._dim, dtype=x.dtype),)


@register("MultinomialModel")
@final
class MultinomialModel(ClassModel[MultinomialCounts]):
    """Rows of K counts, of any totals, with a Dirichlet prior on the chances.

    After rows that add up to m, the posterior is Dir(α + m) (PRML 2.41).

    Args:
        prior: A `Dirichlet`, or a `Mixture` of them. `noninformative(dim)` has α = ½.

    >>> pj.MultinomialModel(pj.Dirichlet([1.0, 1.0])).update([[3, 1], [0, 5]]).posterior()
    Dirichlet(concentration=[4., 7.])
    """

    _stats_type: ClassVar = MultinomialCounts
    _schema: ClassVar = Schema((("x", Each(count)),))

    @property
    def _event_shape(self) -> Shape:
        return (self._dim,)

    @per_component
    def predictive(self, total_count: Numbers) -> DirichletMultinomial:
        """Return the distribution of the counts in `total_count` more trials."""
        (n,) = parameters(dtype_of(self), total_count=(total_count, count))
        concentration = astype(self, n.dtype).posterior().concentration
        return from_params(DirichletMultinomial, total_count=n, concentration=concentration)

    @guarded
    def mle(self) -> Multinomial:
        probs = shares(self._stats.counts.value)
        return assemble(Multinomial, total_count=jnp.ones_like(self.count), _probs=probs)

    def _log_likelihood(self) -> Array:
        return self._stats.log_likelihood.value

    def _expectation(self) -> ExpectedMultinomial:
        return ExpectedMultinomial.of(self.posterior().concentration)

    def _coordinates(self, *columns: Array) -> Arrays:
        (x,) = columns
        return (share(x, x.sum(-1, keepdims=True)),)
