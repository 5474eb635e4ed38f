"""The multivariate Gaussian."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import from_params, guarded
from prmljax.core.bregman import BregmanFamily, MomentMatching
from prmljax.core.estimation import collapse_bounds
from prmljax.core.registry import register
from prmljax.data.constraints import real_vector
from prmljax.data.inputs import Arrays, Frozen, Numbers, Shape, parameters
from prmljax.data.moments import centred_moments
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows
from prmljax.distributions.continuous.normal import Normal
from prmljax.distributions.multivariate.elliptical import Elliptical
from prmljax.numerics.elementary import LOG_2PI, epsilon, nan_unless, share, trailing
from prmljax.numerics.linalg import matrices
from prmljax.numerics.linalg.derivatives import jacobian
from prmljax.numerics.special.wishart import gaussian_conjugate_log_normalizer, spread_divergence


@register("MultivariateNormal")
@final
class MultivariateNormal(Elliptical, BregmanFamily):
    """The Gaussian over vectors, N(x | μ, Σ) (PRML 2.43).

    With the precision Λ = Σ⁻¹, η = (Λμ, −Λ / 2) and u(x) = (x, xxᵀ).

    Args:
        loc: The mean μ, `(*batch, D)`.
        covariance: The positive definite Σ, `(*batch, D, D)`.
        precision: Λ, instead of `covariance`.
        scale_tril: The lower triangular L with L Lᵀ = Σ, instead of either. It is what is stored.

    >>> pj.MultivariateNormal([0.0, 0.0], [[4.0, 2.0], [2.0, 2.0]]).scale_tril
    Array([[2., 0.],
           [1., 1.]], dtype=float32)
    """

    _example: ClassVar = [0.5, -1.0], [[2.0, 0.6], [0.6, 1.0]]
    _from_scipy: ClassVar = {"multivariate_normal": lambda f: MultivariateNormal(f.mean, f.cov)}
    _strengths: ClassVar = ({"scale_tril": -0.5},)

    def __init__(
        self,
        loc: Numbers,
        covariance: Numbers = None,
        *,
        precision: Numbers = None,
        scale_tril: Numbers = None,
    ) -> None:
        given = {"covariance": covariance, "precision": precision, "scale_tril": scale_tril}
        self._store_factored(given, loc=loc)

    @classmethod
    def from_quadratic(cls, log_density: Callable[[Array], Array], at: Numbers) -> Self:
        """Complete the square (PRML 2.71): read the Gaussian off a quadratic `log_density`.

        `log_density` takes one vector. `at` is any point, or a batch of them. Minus the Hessian
        there is the precision, and must be positive definite.
        """
        (point,) = parameters(at=(at, real_vector))
        slope = jnp.vectorize(jax.grad(log_density), signature="(d)->(d)")
        with jax.default_matmul_precision("highest"):
            precision = -matrices.symmetric(jacobian(slope, point)[1])
            d = cls(point, precision=precision)
            return replace(d, loc=point + matrices.matvec(d.covariance, slope(point)))

    def _given(self, z: Array, loc: Array, factor: Array) -> Self:
        return from_params(type(self), loc=loc, scale_tril=factor)

    def _draw(self, key: Array, shape: Shape) -> Array:
        return self.loc + self._gaussian(key, shape)

    def _standard_log_prob(self, z: Array, dim: Array) -> Array:
        return -(matrices.square_norm(z) + dim * LOG_2PI) / 2

    def _log_prob_table(self, x: Array) -> Array | None:
        if x.ndim != 2:
            return None
        squares = matrices.square_distances(matrices.invert(self.scale_tril), self.loc, x)
        return -(squares + self._dim * LOG_2PI) / 2 - self._half_log_det()[:, None]

    @guarded
    def entropy(self) -> Array:
        return self._half_log_det() + self._dim * (LOG_2PI + 1) / 2

    def _kl(self, other: Self) -> Array:
        shift = matrices.square_norm(matrices.solve(other.scale_tril, self.loc - other.loc))
        return spread_divergence(matrices.solve_matrix(other.scale_tril, self._factor)) + shift / 2

    @property
    @guarded
    def mean(self) -> Array:
        return self.mode

    @property
    @guarded
    def variance(self) -> Array:
        return matrices.square_norm(self._factor)

    @property
    @guarded
    def covariance(self) -> Array:
        return matrices.gram(self.scale_tril)

    def _natural(self) -> Arrays:
        return matrices.solve_gram(self.scale_tril, self.loc), -self.precision / 2

    def _from_natural(self, first: Array, second: Array) -> Self:
        factor = matrices.cholesky_of_inverse(-2 * second)
        loc = matrices.matvec(factor, matrices.matvec(factor.mT, first))
        return from_params(type(self), loc=loc, scale_tril=factor)

    def _stats(self, x: Array) -> Arrays:
        return x, matrices.outer(x)

    def _log_base(self, x: Array) -> Array:
        return jnp.full(x.shape[:-1], -self._dim * LOG_2PI / 2, x.dtype)

    def _log_normalizer(self, first: Array, second: Array) -> Array:
        factor = matrices.cholesky(-2 * second)
        z = matrices.solve(factor, first)
        return matrices.square_norm(z) / 2 - matrices.half_log_det(factor)

    def _expected_stats(self) -> Arrays:
        return self.loc, self.covariance + matrices.outer(self.loc)

    def _from_mean(self, mean: Array, square: Array) -> Self:
        factor = matrices.cholesky(square - matrices.outer(mean))
        return from_params(type(self), loc=mean, scale_tril=factor)

    def _conjugate_log_normalizer(self, nu: Array, mean: Array, square: Array) -> Array:
        scatter = trailing(nu, 2) * (square - matrices.outer(mean))
        return gaussian_conjugate_log_normalizer(nu, scatter)

    @property
    def _matching(self) -> MomentMatching:
        return _Matching(self)

    def _refit(self, rows: Rows, frozen: Frozen, floor: Array, warm: Array) -> tuple[Self, Array]:
        """Return the weighted fit. A covariance that has collapsed gains a ridge."""
        _, (mean,), (covariance,) = self._matching.observed(rows)
        if "loc" in frozen:
            covariance += matrices.outer(mean - self.loc)
        least, held = collapse_bounds(floor, mean, matrices.diagonal(self.scale_tril))
        trial = matrices.cholesky(jax.lax.stop_gradient(covariance))
        collapsed = ~(matrices.has_full_rank(trial) & (matrices.diagonal(trial) >= least).all(-1))
        lift = held**2 + 16 * self._dim * epsilon(mean) * matrices.diagonal(covariance)
        lift = jnp.where(collapsed[..., None], lift, 0)[..., None] * matrices.identity_like(trial)
        new = from_params(type(self), loc=mean, scale_tril=matrices.cholesky(covariance + lift))
        return new, collapsed & ("scale_tril" not in frozen)

    def _scalar_marginals(self) -> tuple[Any, str]:
        return from_params(Normal, loc=self.loc, scale=self.std), "value"

    def _to_scipy(self, stats: Any) -> Any:
        return stats.multivariate_normal(self.loc, stats.Covariance.from_cholesky(self.scale_tril))


class _Matching(MomentMatching[MultivariateNormal]):
    """The centre is the mean, and the spread the covariance (PRML 2.121 and 2.122)."""

    @staticmethod
    def divergence(point: Arrays, centre: Arrays) -> Arrays:
        return (matrices.outer(point[0] - centre[0]),)

    def expected(self) -> tuple[Arrays, Arrays]:
        return (self.d.loc,), (self.d.covariance,)

    def observed(self, rows: Rows) -> tuple[Array, Arrays, Arrays]:
        count, mean, scatter = (total.value for total in centred_moments(rows))
        return count, (mean,), (share(scatter, trailing(count, 2)),)

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> MultivariateNormal:
        d, (mean,), (covariance,) = self.d, centre, spread
        if "scale_tril" in frozen:
            return from_params(type(d), loc=mean, scale_tril=d.scale_tril)
        if "loc" in frozen:
            factor, ok = matrices.cholesky_with_outer(covariance, mean - d.loc, 1.0)
        else:
            ok = matrices.has_full_rank(factor := matrices.cholesky(covariance))
        return from_params(type(d), loc=mean, scale_tril=nan_unless(trailing(ok, 2), factor))
