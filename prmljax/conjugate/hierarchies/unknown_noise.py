"""The Gaussian hierarchies of means and of regressions whose noise is unknown.

A conjugate prior ties the spread between members to each member's own noise. Here the two are
apart: the variances are moderated first, and the means are then pooled with those as weights.
"""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.conjugate.hierarchies.base import Members
from prmljax.conjugate.hierarchies.gaussian import GaussianHierarchy, Observation
from prmljax.conjugate.hierarchies.variances import Residuals, Variances, mean_variance
from prmljax.conjugate.members import under_prior
from prmljax.conjugate.normal import NormalMeanModel
from prmljax.data.pytree import assemble, replace
from prmljax.distributions.continuous.inverse_gamma import InverseGamma
from prmljax.distributions.continuous.normal import Normal
from prmljax.distributions.continuous.student_t import StudentT
from prmljax.distributions.multivariate.normal_wishart import NormalWishart
from prmljax.kernels import jit
from prmljax.numerics.elementary import epsilon, share, sqrt
from prmljax.numerics.linalg import matrices
from prmljax.numerics.linalg.matrices import matmul, matvec, outer, square_norm

_LEAST_DF, _MOST_DF = 2.5, 1e5


class UnknownNoiseHierarchy(GaussianHierarchy):
    """A Gaussian hierarchy in which each member also has noise variances of its own."""

    variances: Variances
    requirement: ClassVar = (
        "some must have repeated rows that differ, or the spread within members cannot be told "
        "from that between them; for a known spread, use NormalMeanModel"
    )

    @staticmethod
    @abc.abstractmethod
    def _residuals(model: Any) -> Residuals:
        """Return one member's residuals about its own least-squares fit."""

    @jit
    def _mean_posterior(self, model: Any, centre: Array, log_strength: Array) -> StudentT:
        """Return the posterior of each entry of θ at one node, with the batch (D,).

        The share of its variance that comes from the member's own rows is rescaled from the
        variance of the weights to the member's, and has that one's degrees of freedom
        (Satterthwaite 1946).
        """
        mean, root = self._posterior(self.likelihood(model), centre, log_strength)
        variance, sample = square_norm(matmul(self.basis, root)), self._residuals(model)
        before = square_norm(matmul(self.basis, self.shape)) * jnp.exp(-log_strength)
        own = (1 - variance / before).clip(0)
        df, scale = self.variances.moderated(sample)
        ratio = mean_variance(df, scale) / self.variances.for_weights(sample)
        # A skewed sample that lacks a rare large value understates its variance the most.
        ratio = jnp.where(ratio < 1, 1 + own**3 * (ratio - 1), ratio)
        return assemble(
            StudentT,
            df=(df / (own**2 + df / _MOST_DF)).clip(_LEAST_DF),
            loc=self.origin + matvec(self.basis, mean),
            scale=jnp.sqrt(variance * (1 + own * (ratio - 1))),
        )

    def _noise_posterior(self, model: Any) -> InverseGamma:
        """Return the posterior of one member's noise variances, with the batch (K,)."""
        df, scale = self.variances.moderated(self._residuals(model))
        return assemble(InverseGamma, concentration=df / 2, scale=df * scale / 2)

    def _with_noise_prior(self, model: Any, prior: Any, *nodes: Array) -> Any:
        """Return `prior` with the Gamma on the precision that gives θ the variance of the nodes."""
        centre, log_strength, weight = nodes
        each = jax.vmap(self._mean_posterior, (None, 0, 0))(model, centre, log_strength)
        gaps = each.loc - matvec(each.loc.T, weight)
        wanted = matvec((each.scale**2 * each.df / (each.df - 2) + gaps**2).T, weight)
        df, noise = self.variances.df[0].clip(_LEAST_DF), self._weighting_variance(model)[0]
        trial = replace(prior, concentration=df / 2, rate=noise)
        posterior = under_prior(model, trial)._posterior()
        found = posterior._scalar_marginals()[0]
        in_noise_units = found.scale**2 * posterior.concentration / posterior.rate
        # E[σ²] = rate / (concentration − 1), of which the data's own rate must leave some over.
        mean, added = (wanted / in_noise_units).mean(), posterior.rate - noise
        shape = jnp.maximum(df / 2, 1 + (added / mean) * 1.001 + 0.25 - model.count / 2)
        rate = mean * (shape + model.count / 2 - 1) - added
        return replace(prior, concentration=shape, rate=rate)

    def _weighting_variance(self, model: Any) -> Array:
        """Return the noise variances, (K,), that stand for the true ones in the likelihood."""
        return self.variances.for_weights(self._residuals(model))


class MeanHierarchy(UnknownNoiseHierarchy):
    """The hierarchy of `NormalModel` and `MultivariateNormalModel`."""

    correlation: Array
    """(segments, D, D): the factor of the noise's correlation, which the members share."""

    @staticmethod
    def _residuals(model: Any) -> Residuals:
        mean, scatter = jnp.atleast_1d(model._stats.mean.value), model._stats.scatter.value
        squares = matrices.diagonal(jnp.atleast_2d(scatter))
        return Residuals(model.count, (model.count - 1).clip(0), mean, squares)

    @classmethod
    def fit(cls, members: Members) -> Self:
        """Return the hierarchy whose origin and units are the mean and spread of the means."""
        samples = jax.vmap(cls._residuals)(members.data)
        variances = Variances.fit(replace(members, data=samples))
        origin = lax.stop_gradient(members.mean(samples.mean))
        noise = jax.vmap(Variances.for_weights)(members.per_member(variances), samples)
        errors = share(noise, samples.rows[:, None])
        units = sqrt(members.mean((samples.mean - members.per_member(origin)) ** 2 + errors))
        identity = matrices.identity_like(origin)
        scatter = members.data._stats.scatter.value.reshape(len(noise), *identity.shape)
        scatter = members.sum(scatter / outer(jnp.sqrt(noise)))
        scatter += identity * (1 + 1e-4 * scatter)  # so that collinear columns have an answer
        correlation = matrices.cholesky(scatter / outer(jnp.sqrt(matrices.diagonal(scatter))))
        fields = {"origin": origin, "variances": variances, "correlation": correlation}
        new = assemble(cls, basis=units[:, None] * identity, **fields)
        return new._with_shape_and_bounds(members)

    def likelihood(self, model: Any) -> Observation:
        precisions = model.count / self._weighting_variance(model)
        root = matrices.invert(self.correlation) * sqrt(precisions)
        offset = model._stats.offset_from(self.origin.reshape(model._event_shape)).reshape(-1)
        return Observation(matmul(root, self.basis), matvec(root, offset))

    def marginals(self, model: Any, centre: Array, log_strength: Array) -> dict[str, Any]:
        found = {
            "mean": self._mean_posterior(model, centre, log_strength),
            "variance": self._noise_posterior(model),
        }
        return jax.tree.map(lambda x: x.reshape(model._event_shape), found)

    def nearest_prior(self, model: Any, centre: Array, log_strength: Array, weight: Array) -> Any:
        loc, root = self._nearest_gaussian(self.likelihood(model), centre, log_strength, weight)
        n, counts = model.count, self._weighting_variance(model) / square_norm(root)
        if not model._event_shape:
            prior = replace(model._prior, loc=loc[0], count=counts[0])
            return self._with_noise_prior(model, prior, centre, log_strength, weight)
        # This family has one count for all the entries, so their variances match on average.
        count = (counts / (counts + n)).sum() / (1 / (counts + n)).sum()
        means = jax.vmap(self._mean_posterior, (None, 0, 0))(model, centre, log_strength).loc
        mean = matvec(means.T, weight)
        loc = mean + (mean - model._stats.mean.value) * (n / count)
        df = self.variances.df.min().clip(_LEAST_DF + 1)
        empty = jax.tree.map(jnp.zeros_like, self._residuals(model))
        factor = jnp.sqrt((df - 2) * self.variances.for_weights(empty))[:, None] * self.correlation
        if isinstance(model._prior, NormalWishart):
            factor = matrices.inverse_factor(factor)
        return replace(model._prior, loc=loc, count=count, df=df + len(loc) - 1, scale_tril=factor)

    def for_clustering(self, model: Any) -> Any:
        """Return a model of known noise for a scalar, so that only the means form the clusters."""
        if model._event_shape:
            return model
        prior = assemble(Normal, loc=self.origin[0], scale=self.basis[0, 0])
        scale = jnp.sqrt(self._weighting_variance(model)[0])
        return under_prior(assemble(NormalMeanModel, scale=scale, _stats=model._stats), prior)


class RegressionHierarchy(UnknownNoiseHierarchy):
    """The hierarchy of `LinearRegressionModel`, where u is the fit at `pivot` and the slopes."""

    pivot: Array
    """(segments, dim + 1): the mean of (features, x), or 0 without an intercept."""
    units: Array
    """(segments, D): the size of one unit of each entry of u."""

    @staticmethod
    def _residuals(model: Any) -> Residuals:
        pivots = matrices.diagonal(_scatter_factor(model))
        rank = (pivots[:-1] > 0).sum(dtype=pivots.dtype) + int(model.intercept)
        mean = model._stats.mean.value[-1:]
        return Residuals(model.count, (model.count - rank).clip(0), mean, pivots[-1:] ** 2)

    @classmethod
    def fit(cls, members: Members) -> Self:
        """Return the hierarchy whose units follow the spreads of x and of the features."""
        model = members.data
        mean, within = model._stats.mean.value, matrices.diagonal(model._stats.scatter.value)
        pivot = lax.stop_gradient(members.mean(mean)) * int(model.intercept)
        squares = (mean - members.per_member(pivot)) ** 2 + share(within, model.count[:, None])
        spreads = sqrt(members.mean(squares))
        units = share(spreads[:, -1:], spreads[:, :-1])
        if model.intercept:
            units = jnp.concatenate([spreads[:, -1:], units], -1)
        basis, origin = units[:, None] * matrices.identity_like(units), jnp.zeros_like(units)
        if model.intercept:
            basis = basis.at[:, 0, 1:].set(-pivot[:, :-1] * units[:, 1:])
            origin = origin.at[:, 0].set(pivot[:, -1])
        fields = {"origin": origin, "basis": basis, "pivot": pivot, "units": units}
        variances = Variances.fit(replace(members, data=jax.vmap(cls._residuals)(model)))
        return assemble(cls, variances=variances, **fields)._with_shape_and_bounds(members)

    def likelihood(self, model: Any) -> Observation:
        """Return the rows of the scatter's factor, which have the data's sums of squares."""
        rows = _scatter_factor(model).T[:-1]
        if model.intercept:
            first = sqrt(model.count) * jnp.append(1, model._stats.offset_from(self.pivot))
            rows = jnp.concatenate([first[None], jnp.pad(rows, ((0, 0), (1, 0)))])
        rows /= jnp.sqrt(self._weighting_variance(model))
        return Observation(rows[:, :-1] * self.units, rows[:, -1])

    def marginals(self, model: Any, centre: Array, log_strength: Array) -> dict[str, Any]:
        variance = jax.tree.map(lambda x: x[0], self._noise_posterior(model))
        coefficients = self._mean_posterior(model, centre, log_strength)
        return {"coefficients": coefficients, "variance": variance}

    def nearest_prior(self, model: Any, centre: Array, log_strength: Array, weight: Array) -> Any:
        loc, root = self._nearest_gaussian(self.likelihood(model), centre, log_strength, weight)
        factor = matrices.triangularize(root) / jnp.sqrt(self._weighting_variance(model))
        prior = replace(model._prior, loc=loc, scale_tril=factor)
        return self._with_noise_prior(model, prior, centre, log_strength, weight)


@jit
def _scatter_factor(model: Any) -> Array:
    """Return the Cholesky factor of one member's scatter of (features, x), for least squares.

    It has a column of zeros for each pivot that is lost in rounding.
    """
    a, mean = model._stats.scatter.value, model._stats.mean.value
    a, size = a if model.intercept else a + model.count * outer(mean), len(a)
    places, noise = jnp.arange(size, dtype=jnp.int32), 4 * size * epsilon(a) * matrices.diagonal(a)

    def eliminate(rest: Array, i: Array) -> tuple[Array, Array]:
        kept = rest[i, i] > noise[i]
        column = jnp.where(kept & (places >= i), rest[i], 0)
        column *= lax.rsqrt(jnp.where(kept, rest[i, i], 1))
        return rest - outer(column), column

    return lax.scan(eliminate, a, places)[1].T
