"""Models of a chance of success under a Beta prior (PRML 2.1.1)."""

from typing import ClassVar, Self, TypeVar, final

import jax.numpy as jnp
from jax import Array

from prmljax.conjugate.expectations import Outcome, Successes, expected_at
from prmljax.conjugate.model import CountsModel, OneParameterModel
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
from prmljax.distributions.discrete.totals import SUCCESSES
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import log_ratio, share
from prmljax.numerics.special.evidence import beta_penalty
from prmljax.numerics.special.saddle import mixing_entropy

S = TypeVar("S", Outcomes, BinomialCounts)


class ChanceModel(OneParameterModel[Beta, S], CountsModel[Beta, S]):
    _prior_types: ClassVar = (Beta,)
    _unknown: ClassVar = "probability"

    def __init__(self, prior: Beta | Mixture) -> None:
        self._start(prior)

    @classmethod
    def noninformative(cls) -> Self:
        """The model under Jeffreys' prior Beta(½, ½), which is proper."""
        return cls(Beta(0.5, 0.5))

    def _counts(self) -> tuple[Array, Array]:
        return self._stats.successes.value, self._stats.failures.value

    def _posterior(self) -> Beta:
        successes, failures = self._counts()
        return assemble(Beta, alpha=self._prior.alpha + successes, beta=self._prior.beta + failures)

    def _halving_count(self, posterior: Beta) -> Array:
        return posterior.alpha + posterior.beta

    def _prior_at(self, concentration: Array) -> Beta:
        return assemble(Beta, alpha=concentration[..., 0], beta=concentration[..., 1])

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

    @guarded
    def predictive(self) -> Bernoulli:
        """The distribution of the next observation (PRML 2.20)."""
        posterior = self.posterior()
        # A logit keeps the chance of a rare failure, which a probability near 1 would round away.
        return assemble(Bernoulli, _logits=log_ratio(posterior.alpha, posterior.beta))

    @guarded
    def mle(self) -> Bernoulli:
        return assemble(Bernoulli, _logits=log_ratio(*self._counts()))

    def _log_likelihood(self) -> Array:
        return -mixing_entropy(*self._counts())

    def _expectation(self) -> Outcome:
        posterior = self.posterior()
        return Outcome.of(posterior.alpha, posterior.beta)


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
    _schema: ClassVar = SUCCESSES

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
        """As for every model, with the number of trials: one for all rows, or one for each."""
        return self._update((x, total_count), weights, groups, num_groups, missing)

    def observe(  # type: ignore[override]
        self, x: Numbers, *, total_count: Numbers, weight: Numbers = 1, missing: str = "raise"
    ) -> Self:
        """`update` for one observation of each member."""
        return self._observe((x, total_count), weight, missing)

    def predictive(self, total_count: Numbers) -> BetaBinomial:
        """The distribution of the successes in `total_count` more trials."""
        (n,) = parameters(dtype_of(self), total_count=(total_count, count))
        return from_params(
            BetaBinomial, total_count=n, **fields_of(astype(self, n.dtype).posterior())
        )

    @guarded
    def mle(self) -> Binomial:
        logits = log_ratio(*self._counts())
        return assemble(Binomial, total_count=jnp.ones_like(logits), _logits=logits)

    def _log_likelihood(self) -> Array:
        return self._stats.log_likelihood.value

    def expected_log_likelihood(self, x: Numbers, *, total_count: Numbers) -> Array:  # type: ignore[override]
        """As for every model, with the number of trials."""
        return expected_at(self, (x, total_count))

    def _expectation(self) -> Successes:
        posterior = self.posterior()
        return Successes.of(posterior.alpha, posterior.beta)

    def _features(self, *columns: Array) -> Arrays:
        return (share(*columns),)
