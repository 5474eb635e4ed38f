"""Gaussian priors on a mean, a vector of means or a regression's coefficients (BDA 5.4, 15.1).

The unknown is θ = origin + basis u, in units that suit the segment's data, and u has the prior
N(centre, τ² L Lᵀ) with τ² = exp(−log_strength). A member's data are held as one observation
z = A u + N(0, I), which serves a member with any number of rows, and none.
"""

from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.conjugate.hierarchies.base import Derivatives, Hierarchy, Members
from prmljax.data.pytree import replace
from prmljax.kernels import jit
from prmljax.numerics.elementary import epsilon, trailing
from prmljax.numerics.linalg import matrices
from prmljax.numerics.linalg.matrices import matmul, matvec, outer

_FAR = 100.0  # in units of the data's whole spread; the hyperprior tapers there
_SHAPE_STEPS = 60


class Observation(NamedTuple):
    """One member's data, as the single observation z = A u + N(0, I)."""

    loading: Array
    """A, (D, D)."""
    value: Array
    """z, (D,)."""


def _factor_plus_identity(a: Array) -> Array:
    """Return the Cholesky factor of I + A Aᵀ, without forming the sum, in which I may be lost."""
    if a.shape[-1] == 1:
        return jnp.sqrt(1 + a * a)
    identity = jnp.broadcast_to(matrices.identity_like(a), a.shape)
    return matrices.triangularize(jnp.concatenate([identity, a], -1))


class GaussianHierarchy(Hierarchy):
    """A Gaussian prior on u, where the model's unknown is θ = `origin` + `basis` u."""

    origin: Array
    """(segments, D)"""
    basis: Array
    """(segments, D, D)"""
    shape: Array
    """L, (segments, D, D): how the spread between members is shared among the directions."""

    longest_step: ClassVar = float("inf")
    slope_scale: ClassVar = _FAR

    def _with_shape_and_bounds(self, members: Members) -> Self:
        """Return a copy with `start`, `shape` and `bounds`, which follow from the other fields."""
        observed = jax.vmap(type(self).likelihood)(members.per_member(self), members.data)
        shape = jnp.broadcast_to(matrices.identity_like(self.basis), self.basis.shape)
        if shape.shape[-1] > 1:
            shape = _fit_shape(replace(members, data=observed), shape)
        scaled = matmul(observed.loading, members.per_member(shape))
        strongest = jnp.log1p(members.sum(matrices.square_norm(scaled).sum(-1))) + 16
        bounds = jnp.stack([jnp.full_like(strongest, -2 * jnp.log(3 * _FAR)), strongest], -1)
        start = jnp.zeros_like(self.origin)
        return replace(self, start=start, shape=shape, bounds=lax.stop_gradient(bounds))

    def _whitened(
        self, observed: Observation, centre: Array, log_strength: Array
    ) -> tuple[Array, Array]:
        """Return the Cholesky factor F of z's covariance at one node, and F⁻¹(z − its mean)."""
        loading, value = observed
        factor = _factor_plus_identity(matmul(loading, self.shape) * jnp.exp(-log_strength / 2))
        return factor, matrices.solve(factor, value - matvec(loading, centre))

    def log_evidence(self, likelihood: Observation, centre: Array, log_strength: Array) -> Array:
        factor, misfit = self._whitened(likelihood, centre, log_strength)
        return -matrices.square_norm(misfit) / 2 - matrices.half_log_det(factor)

    def derivatives(
        self, likelihood: Observation, centre: Array, log_strength: Array
    ) -> Derivatives:
        """Use closed forms, which spare differentiating a factorisation twice."""
        factor, misfit = self._whitened(likelihood, centre, log_strength)
        loading = matrices.solve_matrix(factor, likelihood.loading)
        between = matmul(loading, self.shape) * jnp.exp(-log_strength / 2)
        expected, found = (between * between).sum(), matrices.square_norm(matvec(between.T, misfit))
        hessian = -matmul(loading.T, loading)
        return Derivatives(matvec(loading.T, misfit), hessian, (expected - found) / 2)

    def log_hyperprior(self, centre: Array, log_strength: Array) -> Array:
        """Return a density that is flat in the centre and in τ (BDA 5.4), and tapers far out."""
        taper = (matrices.square_norm(centre) + jnp.exp(-log_strength)) / _FAR**2
        return -(log_strength + taper) / 2

    @jit
    def _posterior(
        self, observed: Observation, centre: Array, log_strength: Array
    ) -> tuple[Array, Array]:
        """Return the mean of u at one node, and a root R of its covariance R Rᵀ."""
        root = self.shape * jnp.exp(-log_strength / 2)
        scaled = matmul(observed.loading, root)
        factor = _factor_plus_identity(scaled.T)
        misfit = observed.value - matvec(observed.loading, centre)
        pull = matrices.solve(factor, matvec(scaled.T, misfit))
        root = matrices.solve(factor, root)  # its rows are the vectors
        return centre + matvec(root, pull), root

    def _nearest_gaussian(
        self, observed: Observation, centre: Array, log_strength: Array, weight: Array
    ) -> tuple[Array, Array]:
        """Return the mean of θ and a root of its covariance under the `nearest_prior`.

        The work is in the units of a reference prior, which gives the posterior about the mean
        of the nodes' variances. So no step subtracts the data's precision from a like one.
        """
        variances = jnp.exp(-log_strength)
        precision = matrices.square_norm(matmul(observed.loading, self.shape)).mean()
        kept = weight / (1 + variances * precision)
        reference = (kept * variances).sum() / kept.sum()
        unit = self.shape * jnp.sqrt(reference)
        factor = _factor_plus_identity(matmul(observed.loading, unit).T)
        means, roots = jax.vmap(self._posterior, (None, 0, 0))(observed, centre, log_strength)
        mean = matvec(means.T, weight)
        columns = jnp.concatenate([roots, (means - mean)[..., None]], -1)
        columns = matmul(factor.T, matrices.solve_matrix(unit, columns))
        covariance = (trailing(weight, 2) * matmul(columns, columns.mT)).sum(0)
        identity = matrices.identity_like(unit)
        excess = matrices.inverse_gram(matrices.cholesky(covariance)) - identity
        # A posterior that is wider than the data's alone would need a negative precision.
        least = 0.05 * reference * precision / (1 + reference * precision) + 16 * epsilon(unit)
        root = _inverse_root(identity + matmul(factor, matmul(excess, factor.T)), least)
        pull = matvec(matrices.solve(unit, centre - means).T, weight * reference / variances)
        root, pull = matmul(unit, root), matvec(root.T, pull)
        return self.origin + matvec(self.basis, mean + matvec(root, pull)), matmul(self.basis, root)

    def on_link(self, slopes: Array) -> Array:
        return matvec(self.basis, slopes)


def _inverse_root(precision: Array, least: Array) -> Array:
    """Return an R with R Rᵀ the inverse of `precision`, whose eigenvalues are kept moderate."""
    if len(precision) == 1:
        return lax.rsqrt(precision.clip(least, 20))
    values, vectors = jnp.linalg.eigh(precision)
    return vectors * lax.rsqrt(values.clip(least, 20))


def _fit_shape(members: Members, identity: Array) -> Array:
    """Return the factor L of the covariance between members, (segments, D, D).

    It maximises the restricted likelihood times det L, which keeps every direction off 0 (Chung
    et al. 2015). At the maximum the members' squared scores equal their information, and each step
    scales L by the ratio of the two, as in MacKay's updates (PRML 3.5.2).
    """
    dim, design, size = identity.shape[-1], members.design, members.sizes
    restricted = trailing((size - design.shape[1]).clip(2) / size.clip(1), 2)

    @jax.checkpoint
    def step(shape: Array, _: None) -> tuple[Array, None]:
        scaled = matmul(members.data.loading, members.per_member(shape))
        factor = _factor_plus_identity(scaled)
        loading = matrices.solve_matrix(factor, members.data.loading)
        value = matrices.solve(factor, members.data.value)
        rows = (design[:, None, :, None] * loading[:, :, None, :]).reshape(len(design), dim, -1)
        gram = members.sum(matmul(rows.mT, rows))
        gram += matrices.identity_like(gram) * (_FAR**-2 + 8 * epsilon(gram) * gram)
        right = members.sum(matvec(rows.mT, value))
        centre = matrices.solve_gram(matrices.cholesky(gram), right)
        scaled = matrices.solve_matrix(factor, scaled)
        scores = matvec(scaled.mT, value - matvec(rows, members.per_member(centre)))
        squares = members.sum(outer(scores)) + identity
        information = restricted * members.sum(matmul(scaled.mT, scaled))
        information += matmul(shape.mT, shape) / _FAR + 0.1 * identity
        ratio = matrices.solve_gram(matrices.cholesky(information)[:, None], squares).mT
        change = (identity + ratio) / 2
        change /= trailing((abs(change).max((1, 2)) / 2).clip(1), 2)
        return matrices.triangularize(matmul(shape, change)), None

    return lax.scan(step, 3 * identity, None, _SHAPE_STEPS)[0]
