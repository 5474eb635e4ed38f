"""The model of an exponential rate under a Gamma prior."""

from typing import ClassVar, Self, final

from jax import Array

from prmljax.conjugate.model import OneParameterModel
from prmljax.core.batched import guarded
from prmljax.core.registry import register
from prmljax.data.constraints import nonnegative
from prmljax.data.pytree import assemble
from prmljax.data.rows import Schema
from prmljax.data.statistics import Durations
from prmljax.distributions.continuous.exponential import Exponential
from prmljax.distributions.continuous.gamma import Gamma
from prmljax.distributions.continuous.lomax import Lomax
from prmljax.numerics.elementary import divide
from prmljax.numerics.special.evidence import log_gamma_moment


@register("ExponentialModel")
@final
class ExponentialModel(OneParameterModel[Gamma, Durations]):
    """Waiting times, with a Gamma prior on their rate.

    >>> pj.ExponentialModel(pj.Gamma(1.0, 1.0)).update([0.5, 2.0]).predictive()
    Lomax(concentration=3., scale=3.5)
    """

    _prior_types: ClassVar = (Gamma,)
    _unknown: ClassVar = "rate"
    _stats_type: ClassVar = Durations
    _schema: ClassVar = Schema((("x", nonnegative),))

    def __init__(self, prior: Gamma) -> None:
        self._start(prior)

    @classmethod
    def noninformative(cls) -> Self:
        """The model under the improper prior 1 / rate, which is Gamma(0, 0)."""
        return cls(Gamma(1, 1))._with_improper(concentration=0, rate=0)

    @guarded
    def predictive(self) -> Lomax:
        """The distribution of the next waiting time."""
        gamma = self.posterior()
        return assemble(Lomax, concentration=gamma.concentration, scale=gamma.rate)

    @guarded
    def mle(self) -> Exponential:
        return assemble(Exponential, rate=divide(self.count, self._stats.total.value))

    def _posterior(self) -> Gamma:
        a, b = self._prior.concentration, self._prior.rate
        return assemble(Gamma, concentration=a + self.count, rate=b + self._stats.total.value)

    def _log_evidence(self) -> Array:
        a, b = self._prior.concentration, self._prior.rate
        return log_gamma_moment(a, b, self.count, self._stats.total.value)

    def _halving_count(self, posterior: Gamma) -> Array:
        return posterior.concentration + 1
