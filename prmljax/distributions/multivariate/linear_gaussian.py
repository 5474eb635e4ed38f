"""Bayes' theorem for Gaussian variables (PRML 2.3.3)."""

from typing import Any, Self, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import astype, dtype_of, from_params, guarded, parameter
from prmljax.core.registry import register
from prmljax.data.constraints import Each, real, real_vector
from prmljax.data.inputs import Numbers, Shape, as_array, common_shape, parameters
from prmljax.data.pytree import assemble
from prmljax.distributions.multivariate.factored import Factored
from prmljax.distributions.multivariate.multivariate_normal import MultivariateNormal
from prmljax.numerics.elementary import mask_invalid
from prmljax.numerics.linalg import matrices
from prmljax.numerics.modes import jit


@register("LinearGaussian")
@final
class LinearGaussian(Factored):
    """p(y | x) = N(y | Ax + b, L⁻¹) (PRML 2.114): `matrix` is A, `offset` b and `precision` L.

    A is `(*batch, M, D)`, for an x of D entries and a y of M. Every result is computed from
    Cholesky factors, so its covariance stays positive definite. A Kalman filter is a `scan` of
    `marginal` and `posterior`.

    >>> sensor = pj.LinearGaussian([[1.0, 1.0]], covariance=[[2.0]])
    >>> sensor.marginal(pj.MultivariateNormal([1.0, 2.0], jnp.eye(2))).loc
    Array([3.], dtype=float32)
    """

    matrix: Array = parameter(Each(real, 2))
    offset: Array = parameter(real_vector)

    def __init__(
        self,
        matrix: Numbers,
        offset: Numbers = 0,
        *,
        covariance: Numbers = None,
        precision: Numbers = None,
        scale_tril: Numbers = None,
    ) -> None:
        rows = as_array("matrix", matrix).shape[-2:-1]
        if as_array("offset", offset).ndim == 0:
            offset = [offset] * (rows[0] if rows else 1)
        given = {"covariance": covariance, "precision": precision, "scale_tril": scale_tril}
        self._store_factored(given, matrix=matrix, offset=offset)
        if rows != (self._dim,):
            raise ValueError(f"matrix has {rows[0]} rows, but the noise has {self._dim}")

    @property
    def batch_shape(self) -> Shape:
        return self.offset.shape[:-1]

    @property
    @guarded
    def covariance(self) -> Array:
        return matrices.gram(self.scale_tril)

    @property
    @guarded
    def precision(self) -> Array:
        return matrices.inverse_gram(self.scale_tril)

    def _vector(self, name: str, value: Numbers, size: int, *dtypes: Any) -> Array:
        (vector,) = parameters(dtype_of(self), *dtypes, **{name: (value, real_vector)})
        if vector.shape[-1] != size:
            raise ValueError(f"{name} must have {size} entries, but has shape {vector.shape}")
        common_shape(**{name: vector.shape[:-1]}, linear_gaussian=self.batch_shape)
        return vector

    def _with_prior(self, prior: MultivariateNormal, *dtypes: Any) -> tuple[Self, Any]:
        if not isinstance(prior, MultivariateNormal):
            raise TypeError(f"the prior must be a MultivariateNormal, not {type(prior).__name__}")
        if prior._dim != self.matrix.shape[-1]:
            columns = self.matrix.shape[-1]
            raise ValueError(
                f"the prior has dimension {prior._dim}, but matrix has {columns} columns"
            )
        batch = common_shape(prior=prior.batch_shape, linear_gaussian=self.batch_shape)
        dtype = max(dtype_of(self), dtype_of(prior), *dtypes)
        return astype(self, dtype).broadcast_to(batch), astype(prior, dtype).broadcast_to(batch)

    def __call__(self, x: Numbers) -> MultivariateNormal:
        """p(y | x)."""
        x = self._vector("x", x, self.matrix.shape[-1])
        return astype(self, x.dtype)._given(x)

    def marginal(self, prior: MultivariateNormal) -> MultivariateNormal:
        """p(y) (PRML 2.115)."""
        return LinearGaussian._marginal(*self._with_prior(prior))

    def posterior(self, prior: MultivariateNormal, y: Numbers) -> MultivariateNormal:
        """p(x | y) (PRML 2.116)."""
        y = self._vector("y", y, self._dim, dtype_of(self._with_prior(prior)[0]))
        return LinearGaussian._posterior(*self._with_prior(prior, y.dtype), y)

    def joint(self, prior: MultivariateNormal) -> MultivariateNormal:
        """p(x, y), with x first (PRML 2.105 and 2.108)."""
        return LinearGaussian._joint(*self._with_prior(prior))

    @jit
    def _given(self, x: Array) -> MultivariateNormal:
        own = self._masked(self._valid())
        loc = matrices.matvec(own.matrix, x) + own.offset
        return from_params(MultivariateNormal, loc=loc, scale_tril=own._factor)

    def _blocks(self, prior: MultivariateNormal) -> tuple[Array, Array, Array, Array]:
        """E[y], and the factors of Ax, of the noise and of x."""
        own, prior = mask_invalid(self._valid() & prior._valid(), (self, prior))
        mean = matrices.matvec(own.matrix, prior.loc) + own.offset
        return mean, matrices.matmul(own.matrix, prior._factor), own._factor, prior._factor

    @jit
    def _marginal(self, prior: MultivariateNormal) -> MultivariateNormal:
        mean, signal, noise, _ = self._blocks(prior)
        factor = matrices.triangularize(jnp.concatenate([signal, noise], -1))
        return assemble(MultivariateNormal, loc=mean, scale_tril=factor)

    @jit
    def _posterior(self, prior: MultivariateNormal, y: Array) -> MultivariateNormal:
        mean, *blocks = self._blocks(prior)
        seen, gain, factor = matrices.condition_factors(*blocks)
        loc = prior.loc + matrices.matvec(gain, matrices.solve(seen, y - mean))
        return from_params(MultivariateNormal, loc=loc, scale_tril=factor)

    @jit
    def _joint(self, prior: MultivariateNormal) -> MultivariateNormal:
        mean, signal, noise, own = self._blocks(prior)
        factor = jnp.block([[own, jnp.zeros_like(signal.mT)], [signal, noise]])
        return assemble(
            MultivariateNormal, loc=jnp.concatenate([prior.loc, mean], -1), scale_tril=factor
        )
