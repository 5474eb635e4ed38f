"""The model of a Poisson rate under a Gamma prior."""

from typing import ClassVar, Self, final

from jax import Array

from prmljax.conjugate.expectations import ExpectedPoisson, expected_at
from prmljax.conjugate.mixed import per_component
from prmljax.conjugate.one_parameter import OneParameterModel
from prmljax.conjugate.updates import plus_row
from prmljax.core.batched import astype, dtype_of, from_params, guarded
from prmljax.core.registry import register
from prmljax.data.constraints import count, nonnegative, positive
from prmljax.data.inputs import Arrays, Numbers, parameters
from prmljax.data.pytree import assemble
from prmljax.data.rows import Schema
from prmljax.data.statistics import PoissonCounts
from prmljax.distributions.continuous.gamma import Gamma
from prmljax.distributions.discrete.negative_binomial import NegativeBinomial
from prmljax.distributions.discrete.poisson import Poisson
from prmljax.kernels import elementwise
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import divide, share, sqrt
from prmljax.numerics.special.evidence import gamma_penalty


@register("PoissonModel")
@final
class PoissonModel(OneParameterModel[Gamma, PoissonCounts]):
    """Counts with mean rate × `exposure`, and a Gamma prior on the rate.

    The posterior is Gam(a + Σx, b + Σ exposure).

    Args:
        prior: A `Gamma`, or a `Mixture` of them. `noninformative()` has the improper Gam(½, 0).

    >>> pj.PoissonModel(pj.Gamma(1.0, 1.0)).update([3, 5], exposure=[2.0, 0.5]).posterior()
    Gamma(concentration=9., rate=3.5)
    """

    _prior_types: ClassVar = (Gamma,)
    _unknown: ClassVar = "rate"
    _stats_type: ClassVar = PoissonCounts
    _schema: ClassVar = Schema(
        (("x", count), ("exposure", nonnegative)),
        ("0 where the exposure is 0", lambda x, exposure: (x == 0) | (exposure > 0)),
    )

    def __init__(self, prior: Gamma | Mixture) -> None:
        self._start(prior)

    @classmethod
    def noninformative(cls) -> Self:
        """Return the model under Jeffreys' improper prior Gamma(½, 0)."""
        return cls(Gamma(0.5, 1.0))._with_improper(rate=0)

    def update(
        self,
        x: Numbers,
        *,
        exposure: Numbers = 1,
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
    ) -> Self:
        """Return the model after these rows. The exposure is one for all, or one for each."""
        return self._update((x, exposure), weights, groups, num_groups, missing)

    def observe(
        self, x: Numbers, *, exposure: Numbers = 1, weight: Numbers = 1, missing: str = "raise"
    ) -> Self:
        """Return the model after one observation of each member."""
        return plus_row(self, (x, exposure), weight, missing)

    @per_component
    def predictive(self, exposure: Numbers = 1) -> NegativeBinomial:
        """Return the distribution of the count over a further positive `exposure`."""
        (span,) = parameters(dtype_of(self), exposure=(exposure, positive))
        gamma = astype(self, span.dtype).posterior()
        rate = elementwise(divide, gamma.rate, span)
        return from_params(NegativeBinomial, concentration=gamma.concentration, rate=rate)

    def _counts(self) -> tuple[Array, Array]:
        return self._stats.events.value, self._stats.exposure.value

    @guarded
    def mle(self) -> Poisson:
        return assemble(Poisson, rate=divide(*self._counts()))

    def _posterior(self) -> Gamma:
        (events, exposure), prior = self._counts(), self._prior
        return assemble(
            Gamma, concentration=prior.concentration + events, rate=prior.rate + exposure
        )

    @per_component
    def expected_log_likelihood(self, x: Numbers, *, exposure: Numbers = 1) -> Array:
        """Return E[ln p(x | θ)] under the posterior, for this exposure."""
        return expected_at(self, (x, exposure))

    def _expectation(self) -> ExpectedPoisson:
        gamma = self.posterior()
        return ExpectedPoisson.of(gamma.concentration, gamma.rate)

    def _coordinates(self, *columns: Array) -> Arrays:
        return (sqrt(share(*columns)),)  # the root gives every rate the same spread

    def _halving_count(self, posterior: Gamma) -> Array:
        return posterior.rate

    def _relative_evidence(self) -> Array:
        return -gamma_penalty(self._prior.concentration, self._prior.rate, *self._counts())

    def _log_evidence(self) -> Array:
        return self._stats.log_likelihood.value + self._relative_evidence()

    @property
    def _information(self) -> Array:
        return self._counts()[1]
