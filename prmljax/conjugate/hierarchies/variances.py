"""The members' unknown noise variances, moderated by one another (Smyth 2004).

The variances are taken to follow a scaled inverse χ², which is fitted by moments. A member's mean
is normally weighted by its own moderated variance. But in skewed data a sample that is low by
chance also has a low variance, and such weights would pull every estimate down. So where the
sample variances are correlated with the means, the weights use one shared variance, which gives
the best linear unbiased predictor (Bühlmann and Straub 1970).
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from prmljax.conjugate.hierarchies.base import Members
from prmljax.data.pytree import replace
from prmljax.kernels import jit
from prmljax.numerics.elementary import share, sqrt
from prmljax.numerics.special.evidence import log_gamma_moment

_POWER = 1 / 6
"""Moments are taken of this power of a variance, which is like its logarithm but finite at 0."""
_MOST_DF = 1000.0


class Residuals(NamedTuple):
    """A summary of one member's rows, or of many members' on axis 0, for K noisy columns."""

    rows: Array
    df: Array
    """The rows less the number of fitted coefficients."""
    mean: Array
    """(K,)"""
    squares: Array
    """(K,): the residual sum of squares."""


class Variances(NamedTuple):
    """The distribution of the members' variances. Every field is (segments, K)."""

    df: Array
    scale: Array
    """With `df`, the parameters of the scaled inverse χ²."""
    shared: Array
    """The mean of the variances."""
    skew: Array
    """From 0 to 1: how surely the sample variances follow the sample means."""
    worth: Array
    """The approximate number of rows that the prior on the means is worth."""

    @classmethod
    def fit(cls, members: Members) -> Self:
        """Fit the members' `Residuals`. A segment with no spread within any member gives NaN."""
        sample = members.data
        df = jnp.maximum(sample.df, 0.5)[:, None]
        variance = sample.squares / df
        size = members.sum((sample.df >= 0.5).astype(df.dtype))[:, None]
        # Beyond a few rows, a sample variance differs from the rest more by truth than by chance.
        trust = jnp.where(sample.df >= 0.5, sample.df / (sample.df + 4), 0)
        by_trust = replace(members, weight=members.weight * trust)
        # Weights of df would let one huge member decide, and equal weights the smallest ones.
        by_df = replace(members, weight=by_trust.weight * (df[:, 0] + 4) / (df[:, 0] + 1000))
        shared = by_df.mean(variance)
        shared = jnp.where(shared > 0, shared, jnp.nan)

        # Rounded data have ties, whose variance of 0 is not evidence of a variance near 0.
        relative = variance / members.per_member(shared)
        typical = by_trust.mean(sqrt(variance)) ** 2 / shared
        relative = jnp.where(relative > 1e-30, relative, 0.1 * members.per_member(typical))
        bias, noise = _sampling_moments(df)
        powers = relative**_POWER / bias
        shape, scale = _fit_inverse_gamma(by_trust, powers, noise, size)
        total_df = members.sum(sample.df[:, None])
        prior_df = 1 / (1 / (2 * shape) + 1 / total_df.clip(4) + 1 / _MOST_DF)

        gaps = members.centred(sample.mean)
        errors = share(members.per_member(shared), sample.rows[:, None])
        between = by_df.mean(gaps**2 - errors).clip(0)
        skew = _follows_means(by_trust, gaps, relative, powers, size)
        return cls(prior_df, shared * scale, shared, skew, shared / (between + 1e-6 * shared))

    @jit
    def moderated(self, sample: Residuals) -> tuple[Array, Array]:
        """Return the degrees of freedom and the scale of one member's posterior variance."""
        df = self.df + sample.df
        # A sample variance that is far above the others overrules them: this is its lower bound
        # at the level 1e-4, by the Wilson-Hilferty approximation.
        ninth = 2 / (9 * sample.df.clip(1))
        least = sample.squares / sample.df.clip(1) / (1 - ninth + 3.7 * jnp.sqrt(ninth)) ** 3
        return df, jnp.maximum((self.df * self.scale + sample.squares) / df, least)

    @jit
    def for_weights(self, sample: Residuals) -> Array:
        """Return the variance by which one member's mean is weighted.

        It is the member's own where that is hardly shrunk, as the bias is then small too.
        """
        df, scale = self.moderated(sample)
        worth = self.worth * (scale / self.shared).clip(1)
        shrinkage = worth / (worth + sample.rows)
        skew = self.skew * -jnp.expm1(-((20 * shrinkage) ** 2))
        return self.shared**skew * mean_variance(df, scale) ** (1 - skew)


def mean_variance(df: Array, scale: Array) -> Array:
    """Return about the mean of a scaled inverse χ², and a finite value where that has none.

    Moderation understates the largest variances. With the mean, their members are still covered.
    """
    return scale * (1 + 2 / df)


def _sampling_moments(df: Array) -> tuple[Array, Array]:
    """Return E[y] and E[y²] / E[y]², for y the ratio (sample variance / true one) ^ `_POWER`."""
    shape = jnp.stack([df, df]) / 2
    power = jnp.stack([jnp.full_like(df, _POWER), jnp.full_like(df, 2 * _POWER)])
    first, second = jnp.exp(log_gamma_moment(shape, shape, power, jnp.zeros_like(shape)))
    return first, second / first**2


def _fit_inverse_gamma(
    members: Members, powers: Array, noise: Array, size: Array
) -> tuple[Array, Array]:
    """Return the shape of the true variances' inverse Gamma, and its scale over its shape.

    The fit matches two moments. `powers`, (members, K), are unbiased estimates of the variances to
    the `_POWER`, whose squares are biased by the factor `noise`. `size` counts each segment's.
    """
    first, second = members.mean(powers), members.mean(powers**2 / noise)
    # With few members, equal sample variances are weak evidence of equal variances.
    spread = jnp.log(second / first**2).clip(0) * size / (size - 1).clip(0.5)
    spread += members.mean(noise - 1) / size
    # var ln σ² is trigamma(shape), which is about 1 / shape + 1 / (2 shape²).
    trigamma = spread / _POWER**2
    shape = ((1 + jnp.sqrt(1 + 2 * trigamma)) / (2 * trigamma) + 1.5 * _POWER).clip(max=1e3)
    capped = shape.clip(max=100)  # past which the moment is 1, and its formula only rounding
    log_moment = _POWER * jnp.log(capped) + gammaln(capped - _POWER) - gammaln(capped)
    return shape, (first / jnp.exp(log_moment)) ** (1 / _POWER)


def _follows_means(
    members: Members, gaps: Array, variances: Array, powers: Array, size: Array
) -> Array:
    """Return how surely, from 0 to 1, the sample variances are correlated with the sample means.

    `gaps` are the means less their average. Every step is robust, as one member with far larger
    values would hide the rest.
    """
    usual = members.per_member(members.mean(powers))
    weights = 1 / (usual ** (1 / _POWER) + variances)
    gaps -= members.per_member(share(members.mean(weights * gaps), members.mean(weights)))
    typical = jnp.exp(members.mean(jnp.log(abs(gaps) + 1e-30)))
    scores = jnp.tanh(gaps / members.per_member(4 * typical))
    return _is_correlated(members, scores, jnp.tanh(2 * jnp.log(powers / usual)), size)


def _is_correlated(members: Members, x: Array, y: Array, size: Array) -> Array:
    """Return a smooth verdict from 0 to 1 that x and y are correlated, by the BIC's Bayes factor.

    It falls to 0 for a correlation that is too weak to bias the means, however sure that is.
    """
    x, y = members.centred(x), members.centred(y)
    both, first, second = (members.mean(v) for v in (x * y, x * x, y * y))
    squared = (both**2 / (first * second + 1e-12)).clip(max=0.999)
    log_factor = -((size - 2).clip(0) * jnp.log1p(-squared) + jnp.log(size + 1)) / 2
    return jax.nn.sigmoid(2 * (log_factor - 1)) * -jnp.expm1(-((squared / 0.01) ** 2))
