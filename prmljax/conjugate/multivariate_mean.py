"""The model of a multivariate Gaussian's mean, and the base of all models of Gaussian vectors."""

from typing import Any, ClassVar, Self, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.conjugate.expectations import ExpectedVector
from prmljax.conjugate.mixed import per_component
from prmljax.conjugate.model import ConjugateModel
from prmljax.conjugate.state import P
from prmljax.core.batched import dtype_of, guarded, parameter
from prmljax.core.registry import register
from prmljax.data.constraints import lower_cholesky, real_vector
from prmljax.data.inputs import Numbers, Shape
from prmljax.data.pytree import assemble, replace
from prmljax.data.rows import Schema
from prmljax.data.vector_statistics import VectorMoments
from prmljax.distributions.multivariate.factored import as_factor
from prmljax.distributions.multivariate.multivariate_normal import MultivariateNormal
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import LOG_2PI, divide, log, mask_invalid, sqrt, trailing
from prmljax.numerics.linalg import matrices
from prmljax.numerics.reductions.compensated import Total


class VectorModel(ConjugateModel[P, VectorMoments]):
    """The base of the models of Gaussian vectors."""

    _stats_type: ClassVar = VectorMoments
    _schema: ClassVar = Schema((("x", real_vector),))

    @property
    def _dim(self) -> int:
        return jax.tree.leaves(self._prior.event_shape)[0]

    @property
    def _event_shape(self) -> Shape:
        return (self._dim,)

    def _start(self, prior: P | Mixture, **known: Numbers) -> None:
        super()._start(prior, **known)
        for name in known:
            if (size := getattr(self, name).shape[-1]) != self._dim:
                name = name.replace("_factor", "covariance")
                raise ValueError(f"{name} has dimension {size}, but the prior has {self._dim}")

    def _fitted(self, loc: Array, factor: Array) -> MultivariateNormal:
        fitted = assemble(MultivariateNormal, loc=loc, scale_tril=factor)
        return mask_invalid(self.count > 0, fitted)


@register("MultivariateNormalMeanModel")
@final
class MultivariateNormalMeanModel(VectorModel[MultivariateNormal]):
    """Gaussian vectors of known `covariance`, with a MultivariateNormal prior on their mean.

    The posterior's precision is Σ₀⁻¹ + N Σ⁻¹ (PRML exercise 2.40).

    Args:
        prior: A `MultivariateNormal`, or a `Mixture` of them. `noninformative(covariance)` is flat.
        covariance: The covariance Σ of one observation, `(*batch, D, D)`.

    >>> model = pj.MultivariateNormalMeanModel.noninformative(jnp.eye(2))
    >>> model.update([[1.0, 2.0], [3.0, 6.0]]).posterior().loc
    Array([2., 4.], dtype=float32)
    """

    _factor: Array = parameter(lower_cholesky)
    _prior_types: ClassVar = (MultivariateNormal,)
    _unknown: ClassVar = "mean"

    def __init__(self, prior: MultivariateNormal | Mixture, covariance: Numbers) -> None:
        self._check_prior(prior)
        self._start(prior, _factor=as_factor("covariance", covariance, dtype_of(prior)))

    @classmethod
    def noninformative(cls, covariance: Numbers) -> Self:
        """Return the model under the improper flat prior."""
        unit = matrices.identity_like(as_factor("covariance", covariance))
        return cls(MultivariateNormal(0 * unit[0], scale_tril=unit), covariance)._with_improper()

    @property
    def covariance(self) -> Array:
        return matrices.gram(self._factor)

    def _prior_spread(self) -> Array:
        return matrices.square_norm(jnp.tril(self._factor))

    def _conditioned(self) -> tuple[Array, Array, Array, Array]:
        """Condition the prior on √N times the data's mean, which is one observation of √N μ.

        That form also holds at N = 0. Return the whitened residual z of this observation, the
        factor of its marginal covariance, the gain that takes z to the posterior mean's step, and
        the posterior's factor.
        """
        root, prior = sqrt(self.count), self._prior
        own = jnp.tril(prior.scale_tril)
        marginal, gain, factor = matrices.condition_factors(
            trailing(root, 2) * own, jnp.tril(self._factor), own
        )
        z = matrices.solve(marginal, root[..., None] * self._stats.offset_from(prior.loc))
        return z, marginal, gain, factor

    def _posterior(self) -> MultivariateNormal:
        if self._improper:
            factor = divide(jnp.tril(self._factor), trailing(jnp.sqrt(self.count), 2))
            return self._fitted(self._stats.mean.value, factor)
        z, _, gain, factor = self._conditioned()
        loc = self._prior.loc + matrices.matvec(gain, z)
        return self._or_prior(assemble(MultivariateNormal, loc=loc, scale_tril=factor))

    @per_component
    @guarded
    def predictive(self) -> MultivariateNormal:
        """Return the distribution of the next observation."""
        posterior = self.posterior()
        both = jnp.concatenate([jnp.tril(posterior.scale_tril), jnp.tril(self._factor)], -1)
        return replace(posterior, scale_tril=matrices.triangularize(both))

    @guarded
    def mle(self) -> MultivariateNormal:
        return self._fitted(self._stats.mean.value, self._factor)

    def _relative_evidence(self) -> Array:
        z, marginal, _, _ = self._conditioned()
        volume = matrices.half_log_det(marginal) - matrices.half_log_det(self._factor)
        return jnp.where(self.count == 0, 0, -volume - matrices.square_norm(z) / 2)

    def _log_evidence(self) -> Array:
        within = matrices.whiten_matrix(self._factor, self._stats.scatter.value)
        per_row = matrices.half_log_det(self._factor) + self._dim * LOG_2PI / 2
        best = -self.count * per_row - matrices.diagonal(within).sum(-1) / 2
        return jnp.where(self.count == 0, 0, best + self._relative_evidence())

    def _expectation(self) -> ExpectedVector:
        noise, spread = jnp.tril(self._factor), jnp.tril(self.posterior().scale_tril)
        leverage = matrices.square_norm(matrices.solve_matrix(noise, spread)).sum(-1)
        return ExpectedVector.of_factor(self._posterior_mean(), noise, leverage)

    def _posterior_mean(self) -> Total:
        """Return the posterior's mean, as the shorter step from the prior's or from the data's."""
        mean, start = self._stats.mean, self._prior.loc
        if self._improper:
            return mean
        z, marginal, gain, _ = self._conditioned()
        forward = matrices.matvec(gain, z)
        scaled = matrices.solve_gram(marginal, self._stats.offset_from(start))
        back = matrices.matvec(self.covariance, scaled)
        return Total.of(start).plus(forward).where(abs(forward) <= abs(back), mean.plus(-back))

    def _saved_parts(self) -> dict[str, Any]:
        return {k.replace("factor", "scale_tril"): x for k, x in super()._saved_parts().items()}

    @classmethod
    def _from_saved(cls, parts: dict[str, Any]) -> Self:
        return super()._from_saved({k.replace("scale_tril", "factor"): x for k, x in parts.items()})

    @classmethod
    def _improper_prior(cls, parts: dict[str, Any]) -> Any:
        return cls.noninformative(matrices.identity_like(parts["factor"]))._prior

    @property
    def _information(self) -> Array:
        return log(self.count) / 2 - matrices.half_log_det(self._factor) / self._dim
