"""Models of a Gaussian's mean, with its spread known or unknown (PRML 2.3.6)."""

from typing import ClassVar, Self, final

import jax.numpy as jnp
from jax import Array

from prmljax.conjugate.evidence import relative_gamma_moment
from prmljax.conjugate.expectations import ExpectedNormal
from prmljax.conjugate.mixed import per_component
from prmljax.conjugate.normal_base import GaussianModel, one_like
from prmljax.conjugate.one_parameter import OneParameterModel
from prmljax.core.batched import guarded, parameter
from prmljax.core.registry import register
from prmljax.data.constraints import positive
from prmljax.data.inputs import Numbers
from prmljax.data.pytree import assemble, replace
from prmljax.data.statistics import Moments
from prmljax.distributions.continuous.normal import Normal
from prmljax.distributions.continuous.student_t import StudentT
from prmljax.distributions.multivariate.normal_gamma import NormalGamma
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import LOG_2PI, divide, log, log_growth, share, sqrt


@register("NormalMeanModel")
@final
class NormalMeanModel(GaussianModel[Normal], OneParameterModel[Normal, Moments]):
    """Gaussian data of known standard deviation `scale`, with a Normal prior on their mean.

    The posterior's precision is 1 / σ₀² + N / σ² (PRML 2.141 and 2.142).

    Args:
        prior: A `Normal`, or a `Mixture` of them. `noninformative(scale)` is flat.
        scale: The standard deviation σ of one observation.

    >>> pj.NormalMeanModel(pj.Normal(0.0, 1.0), scale=1.0).update([1.0, 2.0, 5.0]).posterior()
    Normal(loc=2., scale=0.5)
    """

    scale: Array = parameter(positive)
    _prior_types: ClassVar = (Normal,)
    _unknown: ClassVar = "mean"

    def __init__(self, prior: Normal | Mixture, scale: Numbers) -> None:
        self._start(prior, scale=scale)

    @classmethod
    def noninformative(cls, scale: Numbers) -> Self:
        """Return the model under the improper flat prior."""
        return cls(Normal(0, one_like(scale, "scale")), scale)._with_improper()

    def _prior_count(self) -> Array:
        """Return the number of observations that the prior is worth."""
        if self._improper:
            return jnp.zeros_like(self.scale)
        return divide(self.scale, self._prior.scale) ** 2

    def _posterior(self) -> Normal:
        count = self._prior_count()
        loc = self._pooled_mean(self._prior.loc, count).value
        scale = divide(self.scale, sqrt(count + self.count))
        return self._or_prior(assemble(Normal, loc=loc, scale=scale))

    def _prior_spread(self) -> Array:
        return self.scale**2

    def _halving_count(self, posterior: Normal) -> Array:
        return self._prior_count() + self.count

    def _expectation(self) -> ExpectedNormal:
        centre = self._pooled_mean(self._prior.loc, self._prior_count())
        leverage = divide(self.posterior().scale, self.scale) ** 2
        return ExpectedNormal.of_scale(centre, self.scale, leverage)

    @per_component
    @guarded
    def predictive(self) -> Normal:
        """Return the distribution of the next observation."""
        posterior = self.posterior()
        return assemble(Normal, loc=posterior.loc, scale=jnp.hypot(posterior.scale, self.scale))

    @guarded
    def mle(self) -> Normal:
        return self._fitted(self._stats.mean.value, self.scale)

    def _log_evidence(self) -> Array:
        misfit = divide(divide(self._stats.scatter.value, self.scale), self.scale)
        best = -(misfit + self.count * (2 * jnp.log(self.scale) + LOG_2PI)) / 2
        return best + self._relative_evidence()

    def _relative_evidence(self) -> Array:
        count = self._prior_count()
        misfit = divide(divide(self._added_scatter(self._prior.loc, count), self.scale), self.scale)
        return -(misfit + log_growth(count, self.count)) / 2

    @property
    def _information(self) -> Array:
        return log(self.count) / 2 - jnp.log(self.scale)


@register("NormalModel")
@final
class NormalModel(GaussianModel[NormalGamma]):
    """Gaussian data, with a Normal-Gamma prior on their mean and precision.

    This is the model for measurements whose spread is unknown too (PRML 2.154).

    Args:
        prior: A `NormalGamma`, or a `Mixture` of them. `noninformative()` has the improper 1 / σ,
            which gives the classical t interval.

    >>> model = pj.NormalModel.noninformative().update([1.0, 2.0, 3.0, 6.0])
    >>> [round(float(end), 3) for end in model.posterior().mean_marginal().interval(0.95)]
    [-0.437, 6.437]
    """

    _prior_types: ClassVar = (NormalGamma,)
    _unknown: ClassVar = "mean"
    _needs_repeats: ClassVar = True

    def __init__(self, prior: NormalGamma | Mixture) -> None:
        self._start(prior)

    @classmethod
    def noninformative(cls) -> Self:
        """Return the model under the improper prior 1 / σ, which gives the classical t interval."""
        return cls(NormalGamma(0, 1, 1, 1))._with_improper(count=0, concentration=-0.5, rate=0)

    def _prior_spread(self) -> Array:
        return 2 * self._prior.rate + self._added_scatter(self._prior.loc, self._prior.count)

    def _posterior(self) -> NormalGamma:
        prior = self._prior
        scatter = self._stats.scatter.value + self._added_scatter(prior.loc, prior.count)
        return assemble(
            NormalGamma,
            loc=self._pooled_mean(prior.loc, prior.count).value,
            count=prior.count + self.count,
            concentration=prior.concentration + self.count / 2,
            rate=prior.rate + scatter / 2,
        )

    @per_component
    @guarded
    def predictive(self) -> StudentT:
        """Return the distribution of the next observation."""
        posterior = self.posterior()
        mean = posterior.mean_marginal()
        return replace(mean, scale=mean.scale * jnp.sqrt(posterior.count + 1))

    @guarded
    def mle(self) -> Normal:
        stats = self._stats
        return self._fitted(stats.mean.value, sqrt(share(stats.scatter.value, self.count)))

    def _log_evidence(self) -> Array:
        prior = self._prior
        scatter = self._stats.scatter.value + self._added_scatter(prior.loc, prior.count)
        spread = self._spread_evidence(prior.concentration, prior.rate, scatter)
        return spread - log_growth(prior.count, self.count) / 2

    def _relative_evidence(self) -> Array:
        prior = self._prior
        sums = self.count, self._stats.scatter.value, self._added_scatter(prior.loc, prior.count)
        spread = relative_gamma_moment(prior.concentration, prior.rate, *(x / 2 for x in sums))
        return spread - log_growth(prior.count, self.count) / 2

    def _expectation(self) -> ExpectedNormal:
        centre, posterior = self._pooled_mean(self._prior.loc, self._prior.count), self.posterior()
        leverage = divide(1.0, posterior.count)
        return ExpectedNormal.of(centre, posterior.concentration, posterior.rate, leverage)
