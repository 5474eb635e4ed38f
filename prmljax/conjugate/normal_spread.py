"""Models of the precision or the variance of a Gaussian whose mean is known (PRML 2.3.6)."""

import abc
from typing import ClassVar, Self, final

from jax import Array

from prmljax.conjugate.evidence import relative_gamma_moment
from prmljax.conjugate.expectations import ExpectedNormal
from prmljax.conjugate.mixed import per_component
from prmljax.conjugate.normal_base import GaussianModel, one_like
from prmljax.conjugate.one_parameter import OneParameterModel
from prmljax.conjugate.state import P
from prmljax.core.batched import guarded, parameter
from prmljax.core.registry import register
from prmljax.data.constraints import real
from prmljax.data.inputs import Numbers
from prmljax.data.pytree import assemble
from prmljax.data.statistics import Moments
from prmljax.distributions.continuous.gamma import Gamma
from prmljax.distributions.continuous.inverse_gamma import InverseGamma
from prmljax.distributions.continuous.normal import Normal
from prmljax.distributions.continuous.student_t import StudentT
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import nan_unless, share, sqrt
from prmljax.numerics.reductions.compensated import Total


class SpreadModel(GaussianModel[P], OneParameterModel[P, Moments]):
    """The base of the models of a known mean `loc`. Both work with the precision."""

    loc: Array = parameter(real)

    def __init__(self, prior: P | Mixture, loc: Numbers) -> None:
        self._start(prior, loc=loc)

    @abc.abstractmethod
    def _precision_prior(self) -> tuple[Array, Array]:
        """Return the shape and the rate of the prior on the precision."""

    def _scatter(self) -> Array:
        """Return Σ w (x − loc)²."""
        offset = self._stats.offset_from(self.loc)
        return self._stats.scatter.value + self.count * offset * offset

    def _prior_spread(self) -> Array:
        return 2 * self._precision_prior()[1] + self.count * self._stats.offset_from(self.loc) ** 2

    def _precision_posterior(self) -> Gamma:
        a, b = self._precision_prior()
        return assemble(Gamma, concentration=a + self.count / 2, rate=b + self._scatter() / 2)

    @per_component
    @guarded
    def predictive(self) -> StudentT:
        """Return the distribution of the next observation (PRML 2.158)."""
        gamma, proper = self._precision_posterior(), self.is_proper()
        return assemble(
            StudentT,
            df=nan_unless(proper, 2 * gamma.concentration),
            loc=nan_unless(proper, self.loc),
            scale=gamma.mean**-0.5,
        )

    @guarded
    def mle(self) -> Normal:
        return self._fitted(self.loc, sqrt(share(self._scatter(), self.count)))

    def _log_evidence(self) -> Array:
        return self._spread_evidence(*self._precision_prior(), self._scatter())

    def _relative_evidence(self) -> Array:
        return relative_gamma_moment(*self._precision_prior(), self.count / 2, self._scatter() / 2)

    def _expectation(self) -> ExpectedNormal:
        gamma = self._precision_posterior()
        return ExpectedNormal.of(Total.of(self.loc), gamma.concentration, gamma.rate)


@register("NormalPrecisionModel")
@final
class NormalPrecisionModel(SpreadModel[Gamma]):
    """Gaussian data of known mean `loc`, with a Gamma prior on their precision.

    The posterior is Gam(a + N / 2, b + Σ(x − μ)² / 2) (PRML 2.150 and 2.151).

    Args:
        prior: A `Gamma`, or a `Mixture` of them.
        loc: The known mean μ.

    >>> pj.NormalPrecisionModel(pj.Gamma(1.0, 1.0), loc=0.0).update([1.0, -3.0]).posterior()
    Gamma(concentration=2., rate=6.)
    """

    _prior_types: ClassVar = (Gamma,)
    _unknown: ClassVar = "precision"

    @classmethod
    def noninformative(cls, loc: Numbers) -> Self:
        """Return the model under the improper prior 1 / σ, which is Gamma(0, 0)."""
        return cls(Gamma(1, one_like(loc, "loc")), loc)._with_improper(concentration=0, rate=0)

    def _precision_prior(self) -> tuple[Array, Array]:
        return self._prior.concentration, self._prior.rate

    def _posterior(self) -> Gamma:
        return self._precision_posterior()

    def _halving_count(self, posterior: Gamma) -> Array:
        return 2 * (posterior.concentration + 1)


@register("NormalVarianceModel")
@final
class NormalVarianceModel(SpreadModel[InverseGamma]):
    """Gaussian data of known mean `loc`, with an inverse Gamma prior on their variance.

    The posterior has the shape a + N / 2 and the scale b + Σ(x − μ)² / 2 (PRML 2.3.6).

    Args:
        prior: An `InverseGamma`, or a `Mixture` of them.
        loc: The known mean μ.

    >>> pj.NormalVarianceModel(pj.InverseGamma(1.0, 1.0), loc=0.0).update([1.0, -3.0]).posterior()
    InverseGamma(concentration=2., scale=6.)
    """

    _prior_types: ClassVar = (InverseGamma,)
    _unknown: ClassVar = "variance"

    @classmethod
    def noninformative(cls, loc: Numbers) -> Self:
        """Return the model under the improper prior 1 / σ, which is InverseGamma(0, 0)."""
        model = cls(InverseGamma(1, one_like(loc, "loc")), loc)
        return model._with_improper(concentration=0, scale=0)

    def _precision_prior(self) -> tuple[Array, Array]:
        return self._prior.concentration, self._prior.scale

    def _posterior(self) -> InverseGamma:
        gamma = self._precision_posterior()
        return assemble(InverseGamma, concentration=gamma.concentration, scale=gamma.rate)

    def _halving_count(self, posterior: InverseGamma) -> Array:
        return 2 * (posterior.concentration - 1)
