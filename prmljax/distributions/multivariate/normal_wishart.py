"""Joint distributions of a Gaussian's mean vector and its precision or covariance matrix."""

import abc
from typing import Any, ClassVar, Self, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import dtype_of, from_params, guarded, parameter
from prmljax.core.closed_form import fisher_by_centring
from prmljax.core.estimation import Estimate
from prmljax.core.registry import register
from prmljax.data.constraints import positive, positive_definite, real_vector
from prmljax.data.inputs import Arrays, Frozen, Numbers
from prmljax.data.pytree import assemble, fields_of, replace
from prmljax.data.rows import Rows
from prmljax.distributions.multivariate.multivariate_student_t import MultivariateStudentT
from prmljax.distributions.multivariate.pairs import (
    Pair,
    PairFamily,
    precision_weighted,
    second_part,
)
from prmljax.distributions.multivariate.wishart import (
    InverseWishart,
    MatrixFamily,
    Wishart,
    WishartParameters,
)
from prmljax.numerics.elementary import LOG_2PI, divide, trailing
from prmljax.numerics.linalg import matrices
from prmljax.numerics.random.wishart import definite_factor, keep_definite
from prmljax.numerics.special.saddle import deviance


class MeanAndMatrix(WishartParameters, PairFamily):
    """A matrix from a Wishart or its inverse, and a Gaussian mean given that matrix.

    The mean's precision is `count` times the precision Λ that the matrix stands for.
    """

    loc: Array = parameter(real_vector)
    count: Array = parameter(positive)
    support = (real_vector, positive_definite)
    _example: ClassVar = [0.5, -1.0], 2.0, 4.5, [[2.0, 0.6], [0.6, 1.0]]
    _vague: ClassVar = {"count": 0, "df": 0}

    def __init__(
        self,
        loc: Numbers,
        count: Numbers,
        df: Numbers,
        scale: Numbers = None,
        *,
        scale_tril: Numbers = None,
    ) -> None:
        self._store_wishart(df, scale, scale_tril, loc=loc, count=count)

    @abc.abstractmethod
    def _matrix_marginal(self) -> MatrixFamily:
        """Return the distribution of the matrix."""

    @abc.abstractmethod
    def _whiten(self, factor: Array, x: Array) -> Array:
        """Return a vector of square norm xᵀΛx, given the Cholesky factor of the matrix."""

    @abc.abstractmethod
    def _unwhiten(self, root: Array, z: Array) -> Array:
        """Return a draw of precision Λ from a standard z, given the matrix as `root rootᵀ`."""

    @abc.abstractmethod
    def _scatter_factor(self) -> Array:
        """Return the Cholesky factor of W⁻¹, or of Ψ."""

    @guarded
    def mean_marginal(self) -> MultivariateStudentT:
        """The distribution of the mean, with the matrix integrated out."""
        df = self.df - (self._dim - 1)
        shrink = trailing(jax.lax.rsqrt(self.count) * jax.lax.rsqrt(df), 2)
        factor = shrink * self._scatter_factor()
        return assemble(MultivariateStudentT, df=df, loc=self.loc, scale_tril=factor)

    @guarded
    def _marginal(self) -> Any:
        return self._matrix_marginal()

    def _sample(self, key: Array) -> Pair:
        first, second = jax.random.split(key)
        root = self._matrix_marginal()._root_draw(first)
        z = jax.random.normal(second, self.loc.shape, dtype_of(self))
        step = self._unwhiten(root, z / jnp.sqrt(self.count[..., None]))
        return self.loc + step, keep_definite(root)

    def _log_prob(self, x: Pair) -> Array:
        factor, matrix = matrices.cholesky(x[1]), self._matrix_marginal()
        misfit = self.count * matrices.square_norm(self._whiten(factor, x[0] - self.loc))
        given = (self._dim * (jnp.log(self.count) - LOG_2PI) - misfit) / 2
        return matrix._log_prob(x[1]) + given + matrix._power * matrices.half_log_det(factor)

    @guarded
    def entropy(self) -> Array:
        matrix = self._matrix_marginal()
        given = self._dim * (LOG_2PI + 1 - jnp.log(self.count))
        return matrix.entropy() + (given - matrix._power * matrix._mean_log_det()) / 2

    def _kl(self, other: Self) -> Array:
        spread = self._dim * divide(deviance(self.count, other.count), self.count)
        shift = self.df * matrices.square_norm(self._whiten(self._factor, self.loc - other.loc))
        marginal = self._matrix_marginal()._kl(other._matrix_marginal())
        return marginal + (spread + other.count * shift) / 2

    @property
    @guarded
    def mode(self) -> Pair:
        """The joint mode, at which the Gaussian adds one degree of freedom to the matrix."""
        return self.loc, replace(self._matrix_marginal(), df=self.df + 1).mode

    def _natural(self) -> Arrays:
        first, second = self._matrix_marginal()._natural()
        pull = self.count[..., None] * self.loc
        second -= trailing(self.count, 2) * matrices.outer(self.loc) / 2
        return first, second, pull, -self.count / 2

    @staticmethod
    def _uncoupled(second: Array, pull: Array, fourth: Array) -> tuple[Array, Array]:
        """Return `loc`, and the second natural parameter of the matrix's marginal."""
        loc = divide(pull, -2 * fourth[..., None])
        return loc, second + matrices.outer(pull, loc) / 2

    def _from_natural(self, first: Array, second: Array, pull: Array, fourth: Array) -> Self:
        loc, second = self._uncoupled(second, pull, fourth)
        matrix = self._matrix_marginal()._from_natural(first, second)
        return from_params(type(self), loc=loc, count=-2 * fourth, **fields_of(matrix))

    def _stats(self, x: Pair) -> Arrays:
        log_det, precision = self._matrix_marginal()._stats(x[1])
        square = matrices.square_norm(self._whiten(matrices.cholesky(x[1]), x[0]))
        precision = jnp.broadcast_to(precision, square.shape + precision.shape[-2:])
        return log_det + 0 * square, precision, matrices.matvec(precision, x[0]), square

    def _log_base(self, x: Pair) -> Array:
        power = self._matrix_marginal()._power - self._dim - 1
        return power * matrices.half_log_det(matrices.cholesky(x[1])) - self._dim * LOG_2PI / 2

    def _log_normalizer(self, first: Array, second: Array, pull: Array, fourth: Array) -> Array:
        second = self._uncoupled(second, pull, fourth)[1]
        marginal = self._matrix_marginal()._log_normalizer(first, second)
        return marginal - self._dim * jnp.log(-2 * fourth) / 2

    def _expected_stats(self) -> Arrays:
        mean_log_det, precision = self._matrix_marginal()._expected_stats()
        cross = matrices.matvec(precision, self.loc)
        square = self.df * matrices.square_norm(self._whiten(self._factor, self.loc))
        return mean_log_det, precision, cross, square + divide(float(self._dim), self.count)

    def _from_mean(
        self, mean_log_det: Array, precision: Array, cross: Array, square: Array
    ) -> Self:
        matrix = self._matrix_marginal()._from_mean(mean_log_det, precision)
        loc = matrices.solve_gram(matrices.cholesky(precision), cross)
        count = divide(float(self._dim), square - (cross * loc).sum(-1))
        return from_params(type(self), loc=loc, count=count, **fields_of(matrix))

    def _fisher(self) -> Array:
        def centred(first: Array, second: Array, pull: Array, fourth: Array) -> Arrays:
            moved = pull + fourth[..., None] * self.loc
            second += matrices.symmetric(matrices.outer(moved, self.loc))
            return first, second, moved + fourth[..., None] * self.loc, fourth

        return fisher_by_centring(self, centred)

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        point = self._matrix_marginal()._matching.point
        marginal = self._matrix_marginal()._estimate(second_part(rows), frozen)
        weight, loc, count = precision_weighted(rows, lambda x, m: (x, *point(m)), self.loc, frozen)
        value = from_params(type(self), loc=loc, count=count, **fields_of(marginal.value))
        return Estimate(value, weight + 0 * marginal.weight)


@register("NormalWishart")
@final
class NormalWishart(MeanAndMatrix):
    """A distribution over the pair (mean μ, precision Λ) of a Gaussian over vectors.

    It is N(μ | μ₀, (βΛ)⁻¹) W(Λ | W, ν) (PRML 2.157), with
    η = (ν / 2, −(W⁻¹ + βμ₀μ₀ᵀ) / 2, βμ₀, −β / 2) and u = (ln det Λ, Λ, Λμ, μᵀΛμ).

    Args:
        loc: μ₀, the best guess of the mean, `(*batch, D)`.
        count: β > 0, the number of observations that this guess is worth.
        df: The degrees of freedom ν > D − 1.
        scale: The positive definite W. The guess of the precision is νW.
        scale_tril: Its lower Cholesky factor, instead of `scale`. It is what is stored.

    >>> pj.NormalWishart([0.0, 0.0], 1.0, 5.0, jnp.eye(2)).mean_marginal().df
    Array(4., dtype=float32)
    """

    _strengths: ClassVar = ({"count": 1}, *Wishart._strengths)

    def precision_marginal(self) -> Wishart:
        """The distribution of Λ."""
        return self._marginal()

    def _matrix_marginal(self) -> Wishart:
        return assemble(Wishart, df=self.df, scale_tril=self.scale_tril)

    def _whiten(self, factor: Array, x: Array) -> Array:
        return matrices.matvec(factor.mT, x)

    def _unwhiten(self, root: Array, z: Array) -> Array:
        # By the precision as it is returned, under which the mean must be probable.
        return matrices.solve(definite_factor(root), z, transpose=True)

    def _scatter_factor(self) -> Array:
        return matrices.inverse_factor(self.scale_tril)


@register("NormalInverseWishart")
@final
class NormalInverseWishart(MeanAndMatrix):
    """A distribution over the pair (mean μ, covariance Σ) of a Gaussian over vectors.

    It is N(μ | μ₀, Σ / β) IW(Σ | Ψ, ν) (PRML 2.3.6), with
    η = (−ν / 2, −(Ψ + βμ₀μ₀ᵀ) / 2, βμ₀, −β / 2) and u = (ln det Σ, Σ⁻¹, Σ⁻¹μ, μᵀΣ⁻¹μ).

    Args:
        loc: μ₀, the best guess of the mean, `(*batch, D)`.
        count: β > 0, the number of observations that this guess is worth.
        df: The degrees of freedom ν > D − 1.
        scale: The positive definite Ψ. The guess of the covariance is Ψ / ν.
        scale_tril: Its lower Cholesky factor, instead of `scale`. It is what is stored.

    >>> pj.NormalInverseWishart([0.0, 0.0], 1.0, 5.0, jnp.eye(2)).covariance_marginal().df
    Array(5., dtype=float32)
    """

    _value_names: ClassVar = "mean", "variance"
    _strengths: ClassVar = ({"count": 1}, *InverseWishart._strengths)

    def covariance_marginal(self) -> InverseWishart:
        """The distribution of Σ."""
        return self._marginal()

    def _matrix_marginal(self) -> InverseWishart:
        return assemble(InverseWishart, df=self.df, scale_tril=self.scale_tril)

    def _whiten(self, factor: Array, x: Array) -> Array:
        return matrices.solve(factor, x)

    def _unwhiten(self, root: Array, z: Array) -> Array:
        return matrices.matvec(root, z)

    def _scatter_factor(self) -> Array:
        return self._factor
