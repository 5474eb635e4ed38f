"""Models of a multivariate Gaussian's matrix, with its mean known or unknown (PRML 2.3.6)."""

import abc
from typing import Any, ClassVar, Self, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.expectations import ExpectedVector
from prmljax.conjugate.mixed import per_component
from prmljax.conjugate.model import NameMembers
from prmljax.conjugate.multivariate_mean import VectorModel
from prmljax.conjugate.scatter_evidence import Scatter, log_evidence, relative_log_evidence
from prmljax.conjugate.state import P
from prmljax.core.batched import guarded, parameter
from prmljax.core.registry import register
from prmljax.data.constraints import real_vector
from prmljax.data.inputs import Numbers, among, as_shape, parameters, warn
from prmljax.data.pytree import assemble, fields_of
from prmljax.data.statistics import pooled_mean
from prmljax.distributions.multivariate.multivariate_normal import MultivariateNormal
from prmljax.distributions.multivariate.multivariate_student_t import MultivariateStudentT
from prmljax.distributions.multivariate.normal_wishart import (
    MeanAndMatrix,
    NormalInverseWishart,
    NormalWishart,
)
from prmljax.distributions.multivariate.wishart import InverseWishart, MatrixFamily, Wishart
from prmljax.kernels import if_concrete
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import divide, log_growth, mask_invalid, share, trailing
from prmljax.numerics.linalg import matrices
from prmljax.numerics.reductions.compensated import Total

T = TypeVar("T")


class ScatterModel(VectorModel[P]):
    """A model of an unknown matrix, whose prior acts as an earlier scatter: W⁻¹, or Ψ."""

    @abc.abstractmethod
    def _matrix_prior(self) -> MatrixFamily: ...

    @abc.abstractmethod
    def _data(self) -> Scatter:
        """Return what the rows add to the prior's scatter."""

    @abc.abstractmethod
    def _predictive(self) -> MultivariateStudentT: ...

    @per_component
    def predictive(self) -> MultivariateStudentT:
        """Return the distribution of the next observation."""
        return self._explain_nan(self._predictive())

    def _df_and_factor(self) -> tuple[Array, Array]:
        """Return the posterior's degrees of freedom, and the Cholesky factor of its scatter."""
        prior, data = self._matrix_prior(), self._data()
        scatter = data.matrix if self._improper else data.matrix + prior._scatter()
        # A pivot at the level of rounding means collinear data, not a small variance.
        factor, ok = matrices.cholesky_with_outer(scatter, data.offset, data.weight)
        df = prior.df + self.count
        return mask_invalid(ok & (df > self._dim - 1), (df, factor))

    def _prior_spread(self) -> Array:
        data = self._data()
        own = 0 if self._improper else matrices.diagonal(self._matrix_prior()._scatter())
        return own + data.weight[..., None] * data.offset**2

    def _matrix_posterior(self) -> Any:
        prior, (df, factor) = self._matrix_prior(), self._df_and_factor()
        factor = matrices.inverse_factor(factor) if isinstance(prior, Wishart) else factor
        return assemble(type(prior), df=df, scale_tril=factor)

    def _student(self, loc: Array, inflation: Array | float) -> MultivariateStudentT:
        """Return the predictive. An uncertain mean multiplies its scale matrix by `inflation`."""
        df, factor = self._df_and_factor()
        df -= self._dim - 1
        factor *= trailing(jnp.sqrt(divide(inflation, df)), 2)
        found = assemble(MultivariateStudentT, df=df, loc=loc, scale_tril=factor)
        return mask_invalid(df > 0, found)

    def _log_evidence(self) -> Array:
        return log_evidence(self._matrix_prior(), self._data())

    def _explain_nan(self, result: T, among: NameMembers = among) -> T:
        if not self._improper:
            _warn_of_rounding(self, jax.tree.leaves(result)[-1], among)
        return result


@if_concrete
def _warn_of_rounding(model: ScatterModel, result: Any, among: NameMembers) -> None:
    """Warn of the members whose result is NaN, although their prior is proper."""

    def has_nan(x: Any) -> np.ndarray:
        return np.isnan(np.asarray(x)).any(tuple(range(len(model.batch_shape), x.ndim)))

    lost = has_nan(result)
    if lost.any():  # a member that was NaN already has another cause
        lost &= ~np.logical_or.reduce([has_nan(x) for x in jax.tree.leaves(model)])
    if lost.any():
        warn(
            f"the rounding of the scatter outweighs the prior{among(lost)}, so the result is "
            "NaN: the rows are collinear or fewer than their entries, and far larger than the "
            "prior expects; put the prior on their scale, or turn on jax_enable_x64"
        )


class KnownMeanModel(ScatterModel[P]):
    """The base of the models of a known mean `loc`."""

    loc: Array = parameter(real_vector)

    def __init__(self, prior: P | Mixture, loc: Numbers) -> None:
        self._start(prior, loc=loc)

    @classmethod
    def noninformative(cls, loc: Numbers) -> Self:
        """Return the model under the improper prior with no degrees of freedom and no scatter."""
        (centre,) = parameters(loc=(loc, real_vector))
        prior = cls._prior_types[0](centre.shape[-1], scale_tril=matrices.identity_like(centre))
        return cls(prior, centre)._with_improper(df=0)

    def _matrix_prior(self) -> Any:
        return self._prior

    def _data(self) -> Scatter:
        n, stats = self.count, self._stats
        return Scatter(n, stats.scatter.value, stats.offset_from(self.loc), n)

    def _relative_evidence(self) -> Array:
        return relative_log_evidence(self._matrix_prior(), self._data(), known_mean=True)

    def _posterior(self) -> P:
        return self._or_prior(self._matrix_posterior())

    def _expectation(self) -> ExpectedVector:
        return ExpectedVector.of(Total.of(self.loc), *self._df_and_factor())

    @guarded
    def _predictive(self) -> MultivariateStudentT:
        return self._student(self.loc, 1.0)

    @guarded
    def mle(self) -> MultivariateNormal:
        factor = matrices.cholesky_with_outer(*self._data()[1:])[0]
        return self._fitted(self.loc, divide(factor, trailing(jnp.sqrt(self.count), 2)))


@register("MultivariateNormalPrecisionModel")
@final
class MultivariateNormalPrecisionModel(KnownMeanModel[Wishart]):
    """Gaussian vectors of known mean `loc`, with a Wishart prior on their precision.

    The posterior has ν + N degrees of freedom, and W⁻¹ gains Σ(x − μ)(x − μ)ᵀ (PRML 2.3.6).

    Args:
        prior: A `Wishart`, or a `Mixture` of them.
        loc: The known mean μ, `(*batch, D)`.

    >>> model = pj.MultivariateNormalPrecisionModel(pj.Wishart(3.0, jnp.eye(2)), loc=[0.0, 0.0])
    >>> model.update([[1.0, 2.0], [3.0, 1.0]]).posterior().df
    Array(5., dtype=float32)
    """

    _prior_types: ClassVar = (Wishart,)
    _unknown: ClassVar = "precision"


@register("MultivariateNormalCovarianceModel")
@final
class MultivariateNormalCovarianceModel(KnownMeanModel[InverseWishart]):
    """Gaussian vectors of known mean `loc`, with an inverse Wishart prior on their covariance.

    The posterior is IW(Ψ + Σ(x − μ)(x − μ)ᵀ, ν + N) (PRML 2.3.6).

    Args:
        prior: An `InverseWishart`, or a `Mixture` of them.
        loc: The known mean μ, `(*batch, D)`.

    >>> model = pj.MultivariateNormalCovarianceModel.noninformative(loc=[0.0, 0.0])
    >>> model.update([[2.0, 0.0], [0.0, 3.0]]).posterior().scale
    Array([[4., 0.],
           [0., 9.]], dtype=float32)
    """

    _prior_types: ClassVar = (InverseWishart,)
    _unknown: ClassVar = "variance"


@register("MultivariateNormalModel")
@final
class MultivariateNormalModel(ScatterModel[MeanAndMatrix]):
    """Gaussian vectors, with a prior on their mean and their spread together (PRML 2.157).

    Args:
        prior: A `NormalWishart` or a `NormalInverseWishart`, or a `Mixture` of either. The
            posterior is of the same kind.

    >>> model = pj.MultivariateNormalModel.noninformative(dim=2)
    >>> model.update([[1.0, 2.0], [3.0, 1.0], [2.0, 6.0]]).predictive().loc
    Array([2., 3.], dtype=float32)
    """

    _prior_types: ClassVar = (NormalWishart, NormalInverseWishart)
    _unknown: ClassVar = "mean"
    _needs_repeats: ClassVar = True

    def __init__(self, prior: NormalWishart | NormalInverseWishart | Mixture) -> None:
        self._start(prior)

    @classmethod
    def noninformative(cls, dim: int) -> Self:
        """Return the model under the improper NormalWishart with count 0, df −1 and no scatter."""
        prior = NormalWishart(np.zeros(as_shape(dim)), 1, dim, scale_tril=np.eye(dim))
        return cls(prior)._with_improper(count=0, df=-1)

    def _matrix_prior(self) -> MatrixFamily:
        return self._prior._matrix_marginal()

    def _data(self) -> Scatter:
        n, earlier, stats = self.count, self._prior.count, self._stats
        weight = n * share(earlier, n + earlier)
        return Scatter(n, stats.scatter.value, stats.offset_from(self._prior.loc), weight)

    def _pooled(self) -> tuple[Total, Array]:
        """Return the posterior's `loc` and `count`."""
        start, earlier, n = Total.of(self._prior.loc), self._prior.count, self.count
        return pooled_mean(start, earlier[..., None], self._stats.mean, n[..., None]), earlier + n

    def _posterior(self) -> MeanAndMatrix:
        loc, count = self._pooled()
        matrix = fields_of(self._matrix_posterior())
        return self._or_prior(assemble(type(self._prior), loc=loc.value, count=count, **matrix))

    def _expectation(self) -> ExpectedVector:
        centre, count = self._pooled()
        return ExpectedVector.of(centre, *self._df_and_factor(), divide(float(self._dim), count))

    @guarded
    def _predictive(self) -> MultivariateStudentT:
        loc, count = self._pooled()
        return self._student(loc.value, 1 + divide(1.0, count))

    @guarded
    def mle(self) -> MultivariateNormal:
        covariance = divide(self._stats.scatter.value, trailing(self.count, 2))
        return self._fitted(self._stats.mean.value, matrices.cholesky(covariance))

    def _log_evidence(self) -> Array:
        return super()._log_evidence() - self._dim * log_growth(self._prior.count, self.count) / 2

    def _relative_evidence(self) -> Array:
        spread = relative_log_evidence(self._matrix_prior(), self._data(), known_mean=False)
        return spread - self._dim * log_growth(self._prior.count, self.count) / 2

    @classmethod
    def _improper_prior(cls, parts: dict[str, Any]) -> Any:
        return cls.noninformative(parts["mean"].shape[-1])._prior
