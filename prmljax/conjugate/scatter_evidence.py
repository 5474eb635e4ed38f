"""The evidence of Gaussian vectors under a Wishart or an inverse Wishart prior.

Either prior acts as an earlier scatter Ψ, which for a Wishart is W⁻¹. The data add their own
scatter S, and w vvᵀ for the offset v of their mean. To whiten is to change to coordinates in which
Ψ is the identity, so that a strong prior does not round the data away.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from prmljax.conjugate.evidence import relative_to
from prmljax.distributions.multivariate.wishart import MatrixFamily, Wishart
from prmljax.numerics.elementary import epsilon, log_growth, nan_unless, trailing
from prmljax.numerics.linalg import matrices
from prmljax.numerics.special import wishart
from prmljax.numerics.special.evidence import peak_growth


class Scatter(NamedTuple):
    """The data: a number of `rows`, whose scatter about the prior's mean is S + w vvᵀ."""

    rows: Array
    matrix: Array
    """S, of shape (*batch, D, D)."""
    offset: Array
    """v, of shape (*batch, D). Its term may be far larger than S, so the two are kept apart."""
    weight: Array
    """w, of shape (*batch)."""


def log_evidence(prior: MatrixFamily, data: Scatter) -> Array:
    """Return the log evidence. It is NaN where the rounding of S outweighs the prior."""
    scatter, offset = _whitened(prior, data)
    pooled = matrices.cholesky(matrices.identity_like(scatter) + scatter)
    growth = jnp.log1p(data.weight * matrices.square_norm(matrices.solve(pooled, offset)))
    value = wishart.log_evidence(prior.df, data.rows, scatter)
    value -= data.rows * _half_log_det(prior) + (prior.df + data.rows) / 2 * growth
    return nan_unless(matrices.has_full_rank(pooled), value)


def relative_log_evidence(prior: MatrixFamily, data: Scatter, known_mean: bool) -> Array:
    """Return `log_evidence` less the maximised log-likelihood, or whole if S is near singular."""

    def relative(at: tuple[MatrixFamily, Scatter]) -> Array:
        prior, data = at
        if known_mean:  # the offset is then free of the prior, and part of the data's covariance
            matrix = data.matrix + trailing(data.weight, 2) * matrices.outer(data.offset)
            data = data._replace(matrix=matrix, weight=jnp.zeros_like(data.weight))
        regular, root = _whitened_root(prior, data)
        return jnp.where(regular, -_pooling_cost(prior, data, root), _unwhitened_evidence(at))

    value = relative_to(_unwhitened_evidence, relative, (prior, data))
    return jnp.where(data.rows == 0, 0, value)


def _unwhitened_evidence(at: tuple[MatrixFamily, Scatter]) -> Array:
    """Return `log_evidence` in a form whose derivatives in the prior do not cancel for many rows.

    It takes the power N / 2 of det(Ψ + S) in the data's own coordinates, which no prior changes.
    """
    prior, data = at
    dim, scatter = data.offset.shape[-1], _whitened(prior, data)[0]
    whitened = matrices.cholesky(matrices.identity_like(scatter) + scatter)
    # Each pivot less 1, found without adding the 1: a strong prior multiplies it by a large df.
    growth = matrices.diagonal(scatter) - matrices.square_norm(jnp.tril(whitened, -1))
    pooled = matrices.cholesky(prior._scatter() + data.matrix)
    distance = data.weight * matrices.square_norm(matrices.solve(pooled, data.offset))
    shape, p = wishart.bartlett_shapes(prior.df, dim)[1], data.rows[..., None] / 2
    each = p * (jnp.log(shape + p) - 2 * jnp.log(matrices.diagonal(pooled)) - 1 - math.log(math.pi))
    each += shape * log_growth(shape, p) - prior.df[..., None] / 2 * jnp.log1p(growth)
    value = (each - peak_growth(shape, p)).sum(-1)
    value -= (prior.df + data.rows) / 2 * jnp.log1p(distance)
    return nan_unless(matrices.has_full_rank(whitened), value)


def _pooling_cost(prior: MatrixFamily, data: Scatter, root: Array) -> Array:
    """Return the maximised log-likelihood less the log evidence, given `_whitened_root`.

    Its main part is the cost of pooling the prior's covariance Ψ / ν with the data's S / N: the sum
    of their divergences from the pooled covariance, weighted by ν and N. That covariance minimises
    the sum, so its own rounding has no effect to first order.
    """
    df, n = prior.df, data.rows
    inverse = matrices.invert(matrices.cholesky(matrices.identity_like(root) + matrices.gram(root)))
    counts, factors = jnp.stack([df, n]), jnp.stack([inverse, matrices.matmul(inverse, root)])
    divergences = wishart.spread_divergence(factors * trailing(jnp.sqrt((df + n) / counts), 2))
    cost = (counts * divergences).sum(0) - _gamma_terms(df, n, root.shape[-1])
    distance = matrices.square_norm(matrices.matvec(inverse, _whitened(prior, data)[1]))
    return cost + (df + n) / 2 * jnp.log1p(data.weight * distance)


def _gamma_terms(df: Array, count: Array, dim: int) -> Array:
    """Return ln Γ_D((ν + N) / 2) − ln Γ_D(ν / 2), less the leading terms of Stirling's series."""
    (lag, shape), a, p = wishart.bartlett_shapes(df, dim), df[..., None] / 2, count[..., None] / 2
    shift = shape * log_growth(shape, lag) - (shape + p) * log_growth(shape + p, lag)
    return (shift - lag * log_growth(a, p) - peak_growth(shape, p)).sum(-1)


def _half_log_det(prior: MatrixFamily) -> Array:
    """Return ½ ln det Ψ."""
    own = matrices.half_log_det(prior.scale_tril)
    return -own if isinstance(prior, Wishart) else own


def _whiten(prior: MatrixFamily, columns: Array) -> Array:
    """Return T × columns, for a T with T Ψ Tᵀ = I. A Wishart's lists the coordinates in reverse."""
    factor = jnp.tril(prior.scale_tril)
    if isinstance(prior, Wishart):
        return jnp.flip(matrices.matmul(factor.mT, columns), -2)
    return matrices.solve_matrix(factor, columns)


def _whitened(prior: MatrixFamily, data: Scatter) -> tuple[Array, Array]:
    """Return T S Tᵀ and T v."""
    scatter = _whiten(prior, _whiten(prior, data.matrix).mT)
    return scatter, _whiten(prior, data.offset[..., None])[..., 0]


def _whitened_root(prior: MatrixFamily, data: Scatter) -> tuple[Array, Array]:
    """Return which members have a regular S, and for those the Cholesky factor of T S Tᵀ.

    The choice follows from the data alone. A member of few rows never counts as regular, as its
    evidence needs no such care, and rounding could tip it either way.
    """
    is_wishart, dim = isinstance(prior, Wishart), data.offset.shape[-1]
    scatter = jnp.flip(data.matrix, (-2, -1)) if is_wishart else data.matrix
    factor = matrices.cholesky(scatter)
    clear = matrices.diagonal(factor) ** 2 > 512 * epsilon(scatter) * matrices.diagonal(scatter)
    regular = clear.all(-1) & (data.rows > 4 * dim + 16)
    return regular, _whiten(prior, jnp.flip(factor, -2) if is_wishart else factor)
