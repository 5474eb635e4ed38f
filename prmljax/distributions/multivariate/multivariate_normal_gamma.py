"""The Normal-Gamma distribution of a vector of coefficients and one precision."""

from typing import ClassVar, Self, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.closed_form import fisher_by_centring
from prmljax.core.estimation import Estimate, schema_of
from prmljax.core.registry import register
from prmljax.data.constraints import positive, real_vector
from prmljax.data.inputs import Arrays, Frozen, Numbers
from prmljax.data.pytree import assemble, fields_of, replace
from prmljax.data.rows import Rows
from prmljax.distributions.continuous.gamma import Gamma
from prmljax.distributions.multivariate.factored import Factored
from prmljax.distributions.multivariate.multivariate_normal import MultivariateNormal
from prmljax.distributions.multivariate.multivariate_student_t import MultivariateStudentT
from prmljax.distributions.multivariate.pairs import Pair, PairFamily, second_part
from prmljax.numerics.elementary import LOG_2PI, divide, share, trailing
from prmljax.numerics.linalg import matrices
from prmljax.numerics.special.saddle import gamma_log_normalizer
from prmljax.numerics.special.wishart import spread_divergence


@register("MultivariateNormalGamma")
@final
class MultivariateNormalGamma(Factored, PairFamily):
    """N(w | m, S / β) Gam(β | a, b) (PRML exercise 3.12), over the pair (vector w, precision β).

    It is the conjugate prior of a linear regression whose noise has the unknown precision β.
    With Λ = S⁻¹, η = (a, −b − mᵀΛm / 2, Λm, −Λ / 2) and u = (ln β, β, βw, βwwᵀ).

    Args:
        loc: m, the centre of w.
        concentration: a, the shape of β.
        rate: b, the rate of β.
        scale_matrix: S, the covariance of w in units of the variance 1 / β.
        precision: Λ, instead of S.
        scale_tril: The lower triangular factor of S, instead of S. It is what is stored.

    >>> d = pj.MultivariateNormalGamma([0.0, 1.0], 3.0, 2.0, scale_matrix=4 * jnp.eye(2))
    >>> d.mean_marginal().df, d.precision_marginal()
    (Array(6., dtype=float32), Gamma(concentration=3., rate=2.))
    """

    loc: Array = parameter(real_vector)
    concentration: Array = parameter(positive)
    rate: Array = parameter(positive)
    support = (real_vector, positive)
    _example: ClassVar = {
        "loc": [0.5, -1.0],
        "concentration": 3.0,
        "rate": 2.0,
        "precision": [[2.0, 0.6], [0.6, 1.0]],
    }
    _vague: ClassVar = {"concentration": 0.5, "rate": 0}
    _strengths: ClassVar = ({"scale_tril": -0.5}, {"concentration": 1, "rate": 1})

    def __init__(
        self,
        loc: Numbers,
        concentration: Numbers,
        rate: Numbers,
        *,
        scale_matrix: Numbers = None,
        precision: Numbers = None,
        scale_tril: Numbers = None,
    ) -> None:
        given = {"scale_matrix": scale_matrix, "precision": precision, "scale_tril": scale_tril}
        self._store_factored(given, loc=loc, concentration=concentration, rate=rate)

    @property
    @guarded
    def scale_matrix(self) -> Array:
        """S."""
        return matrices.gram(self.scale_tril)

    @property
    @guarded
    def precision(self) -> Array:
        """S⁻¹."""
        return matrices.inverse_gram(self.scale_tril)

    @guarded
    def mean_marginal(self) -> MultivariateStudentT:
        """The distribution of w, with β integrated out."""
        noise = trailing(jnp.sqrt(divide(self.rate, self.concentration)), 2)
        df, factor = 2 * self.concentration, noise * self._factor
        return assemble(MultivariateStudentT, df=df, loc=self.loc, scale_tril=factor)

    @guarded
    def precision_marginal(self) -> Gamma:
        """The distribution of β."""
        return assemble(Gamma, concentration=self.concentration, rate=self.rate)

    _marginal = precision_marginal

    def _sample(self, key: Array) -> Pair:
        first, second = jax.random.split(key)
        precision = self.precision_marginal()._sample(first)
        z = jax.random.normal(second, self.loc.shape, precision.dtype)
        step = matrices.matvec(self._factor, z) * jax.lax.rsqrt(precision)[..., None]
        return self.loc + step, precision

    def _log_prob(self, x: Pair) -> Array:
        z = matrices.solve(self.scale_tril, x[0] - self.loc) * jnp.sqrt(x[1])[..., None]
        given = (self._dim * (jnp.log(x[1]) - LOG_2PI) - matrices.square_norm(z)) / 2
        return given - self._half_log_det() + self.precision_marginal()._log_prob(x[1])

    @guarded
    def entropy(self) -> Array:
        gamma = self.precision_marginal()
        given = self._dim * (LOG_2PI + 1 - gamma._expected_stats()[0]) / 2
        return gamma.entropy() + given + self._half_log_det()

    def _kl(self, other: Self) -> Array:
        gamma = self.precision_marginal()
        spread = spread_divergence(matrices.solve_matrix(other.scale_tril, self._factor))
        shift = matrices.square_norm(matrices.solve(other.scale_tril, self.loc - other.loc))
        return gamma._kl(other.precision_marginal()) + spread + gamma.mean * shift / 2

    @property
    @guarded
    def mode(self) -> Pair:
        shape = jnp.maximum(self.concentration + (self._dim / 2 - 1), 0)
        return self.loc, divide(shape, self.rate)

    def _natural(self) -> Arrays:
        z = matrices.solve(self.scale_tril, self.loc)
        pull = matrices.solve(self.scale_tril, z, transpose=True)
        second = -self.rate - matrices.square_norm(z) / 2
        return self.concentration, second, pull, -self.precision / 2

    def _from_natural(self, a: Array, second: Array, pull: Array, fourth: Array) -> Self:
        factor = matrices.cholesky_of_inverse(-2 * fourth)
        z = matrices.matvec(factor.mT, pull)
        loc, rate = matrices.matvec(factor, z), -second - matrices.square_norm(z) / 2
        return from_params(type(self), loc=loc, concentration=a, rate=rate, scale_tril=factor)

    def _stats(self, x: Pair) -> Arrays:
        cross = x[1][..., None] * x[0]
        precision = jnp.broadcast_to(x[1], cross.shape[:-1])
        return jnp.log(precision), precision, cross, trailing(x[1], 2) * matrices.outer(x[0])

    def _log_base(self, x: Pair) -> Array:
        return (self._dim / 2 - 1) * jnp.log(x[1]) - self._dim * LOG_2PI / 2

    def _log_normalizer(self, *eta: Array) -> Array:
        d = self._from_natural(*eta)
        return gamma_log_normalizer(d.concentration, d.rate) + d._half_log_det()

    def _expected_stats(self) -> Arrays:
        mean_log, mean = self.precision_marginal()._expected_stats()
        square = trailing(mean, 2) * matrices.outer(self.loc) + self.scale_matrix
        return mean_log, mean, mean[..., None] * self.loc, square

    def _from_mean(self, mean_log: Array, mean: Array, cross: Array, square: Array) -> Self:
        gamma = self.precision_marginal()._from_mean(mean_log, mean)
        loc = divide(cross, mean[..., None])
        factor = matrices.cholesky(square - matrices.outer(cross, loc))
        return from_params(type(self), loc=loc, scale_tril=factor, **fields_of(gamma))

    def _fisher(self) -> Array:
        def centred(a: Array, second: Array, pull: Array, fourth: Array) -> Arrays:
            step = matrices.matvec(fourth, self.loc)
            moved = pull + step
            return a, second + matrices.sum_last(moved * self.loc), moved + step, fourth

        return fisher_by_centring(self, centred)

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        """Fit the Gamma to β, and a Gaussian to w with the weights β."""
        gamma = assemble(Gamma, concentration=self.concentration, rate=self.rate)
        marginal, frequencies = gamma._estimate(second_part(rows), frozen), rows.frequencies()
        weights = frequencies * jnp.where(frequencies == 0, 0, rows.columns[1])
        vectors = replace(
            rows, columns=rows.columns[:1], weights=weights, schema=schema_of(real_vector)
        )
        gaussian = assemble(MultivariateNormal, loc=self.loc, scale_tril=self.scale_tril)
        found = gaussian._estimate(vectors, frozen)
        stretch = trailing(jnp.sqrt(share(found.weight, marginal.weight)), 2)
        value = from_params(
            type(self),
            loc=found.value.loc,
            scale_tril=stretch * found.value.scale_tril,
            **fields_of(marginal.value),
        )
        return Estimate(value, marginal.weight + 0 * found.weight)
