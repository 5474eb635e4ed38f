"""Models of a chance of success under a Beta prior (PRML 2.1.1)."""

from typing import ClassVar, Self, TypeVar, final

import jax.numpy as jnp
from jax import Array

from prmljax.conjugate.counts import CountsModel
from prmljax.conjugate.expectations import ExpectedBernoulli, ExpectedBinomial, expected_at
from prmljax.conjugate.mixed import per_component
from prmljax.conjugate.one_parameter import OneParameterModel
from prmljax.conjugate.updates import plus_row
from prmljax.core.batched import astype, dtype_of, from_params, guarded
from prmljax.core.registry import register
from prmljax.data.constraints import binary, count
from prmljax.data.inputs import Arrays, Numbers, parameters
from prmljax.data.pytree import assemble, fields_of
from prmljax.data.rows import Schema
from prmljax.data.statistics import BinomialCounts, Outcomes
from prmljax.distributions.continuous.beta import Beta
from prmljax.distributions.discrete.bernoulli import Bernoulli
from prmljax.distributions.discrete.beta_binomial import BetaBinomial
from prmljax.distributions.discrete.binomial import Binomial
from prmljax.distributions.discrete.totals import SUCCESS_SCHEMA
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import log_ratio, share
from prmljax.numerics.special.evidence import beta_penalty
from prmljax.numerics.special.saddle import mixing_entropy

S = TypeVar("S", Outcomes, BinomialCounts)


class ChanceModel(OneParameterModel[Beta, S], CountsModel[Beta, S]):
    """The base of the models of successes and failures."""

    _prior_types: ClassVar = (Beta,)
    _unknown: ClassVar = "probability"

    def __init__(self, prior: Beta | Mixture) -> None:
        self._start(prior)

    @classmethod
    def noninformative(cls) -> Self:
        """Return the model under Jeffreys' prior Beta(½, ½), which is proper."""
        return cls(Beta(0.5, 0.5))

    def _counts(self) -> tuple[Array, Array]:
        return self._stats.successes.value, self._stats.failures.value

    def _posterior(self) -> Beta:
        successes, failures = self._counts()
        return assemble(Beta, alpha=self._prior.alpha + successes, beta=self._prior.beta + failures)

    def _halving_count(self, posterior: Beta) -> Array:
        return posterior.alpha + posterior.beta

    def _relative_evidence(self) -> Array:
        return -beta_penalty(self._prior.alpha, self._prior.beta, *self._counts())


@register("BernoulliModel")
@final
class BernoulliModel(ChanceModel[Outcomes]):
    """Observations that are 0 or 1, with a Beta prior on their chance (PRML 2.1.1).

    After m ones and l zeros, the posterior is Beta(a + m, b + l).

    Args:
        prior: A `Beta`, or a `Mixture` of them. `noninformative()` has Beta(½, ½).

    >>> model = pj.BernoulliModel(pj.Beta(1.0, 1.0))
    >>> model.update([1, 1, 0, 1], groups=[0, 0, 1, 1], num_groups=2).posterior()
    Beta(alpha=[3., 2.], beta=[1., 2.])
    """

    _stats_type: ClassVar = Outcomes
    _schema: ClassVar = Schema((("x", binary),))

    @per_component
    @guarded
    def predictive(self) -> Bernoulli:
        """Return the distribution of the next observation (PRML 2.20)."""
        posterior = self.posterior()
        # A logit keeps the chance of a rare failure, which a probability near 1 would round away.
        return assemble(Bernoulli, _logits=log_ratio(posterior.alpha, posterior.beta))

    @guarded
    def mle(self) -> Bernoulli:
        return assemble(Bernoulli, _logits=log_ratio(*self._counts()))

    def _log_likelihood(self) -> Array:
        return -mixing_entropy(*self._counts())

    def _expectation(self) -> ExpectedBernoulli:
        posterior = self.posterior()
        return ExpectedBernoulli.of(posterior.alpha, posterior.beta)


@register("BinomialModel")
@final
class BinomialModel(ChanceModel[BinomialCounts]):
    """Counts of successes out of `total_count` trials, with a Beta prior on their chance.

    After m successes and l failures in all, the posterior is Beta(a + m, b + l) (PRML 2.18).

    Args:
        prior: A `Beta`, or a `Mixture` of them. `noninformative()` has Beta(½, ½).

    >>> pj.BinomialModel(pj.Beta(1.0, 1.0)).update([3, 5], total_count=10).posterior()
    Beta(alpha=9., beta=13.)
    """

    _stats_type: ClassVar = BinomialCounts
    _schema: ClassVar = SUCCESS_SCHEMA

    def update(  # type: ignore[override]
        self,
        x: Numbers,
        *,
        total_count: Numbers,
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
    ) -> Self:
        """Return the model after these rows. `total_count` is one for all, or one for each."""
        return self._update((x, total_count), weights, groups, num_groups, missing)

    def observe(  # type: ignore[override]
        self, x: Numbers, *, total_count: Numbers, weight: Numbers = 1, missing: str = "raise"
    ) -> Self:
        """Return the model after one observation of each member."""
        return plus_row(self, (x, total_count), weight, missing)

    @per_component
    def predictive(self, total_count: Numbers) -> BetaBinomial:
        """Return the distribution of the successes in `total_count` more trials."""
        (n,) = parameters(dtype_of(self), total_count=(total_count, count))
        posterior = astype(self, n.dtype).posterior()
        return from_params(BetaBinomial, total_count=n, **fields_of(posterior))

    @guarded
    def mle(self) -> Binomial:
        logits = log_ratio(*self._counts())
        return assemble(Binomial, total_count=jnp.ones_like(logits), _logits=logits)

    def _log_likelihood(self) -> Array:
        return self._stats.log_likelihood.value

    @per_component
    def expected_log_likelihood(self, x: Numbers, *, total_count: Numbers) -> Array:  # type: ignore[override]
        """Return E[ln p(x | θ)] under the posterior, for this number of trials."""
        return expected_at(self, (x, total_count))

    def _expectation(self) -> ExpectedBinomial:
        posterior = self.posterior()
        return ExpectedBinomial.of(posterior.alpha, posterior.beta)

    def _coordinates(self, *columns: Array) -> Arrays:
        return (share(*columns),)
