"""Tails, quantiles and moments of families that give only their density."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import lgamma
from jax.scipy import stats as jax_stats
from scipy import special, stats

import prmljax as pj
from prmljax import extend
from prmljax.distributions.wrappers.integrated import with_summaries

pytestmark = pytest.mark.logic
LEVELS = np.array([[1e-6], [0.025], [0.5], [0.9]])


class OwnGamma(extend.Univariate):
    a: jax.Array = extend.parameter(pj.constraints.positive)
    support = pj.constraints.positive

    def _log_prob(self, x):
        return (self.a - 1) * jnp.log(x) - x - lgamma(self.a)


class OwnBeta(pj.Distribution):
    a: jax.Array = extend.parameter(pj.constraints.positive)
    b: jax.Array = extend.parameter(pj.constraints.positive)
    support = pj.constraints.unit_interval

    def _log_prob(self, x):
        log_beta = lgamma(self.a) + lgamma(self.b) - lgamma(self.a + self.b)
        return (self.a - 1) * jnp.log(x) + (self.b - 1) * jnp.log1p(-x) - log_beta


class TwoParts(pj.Distribution):
    """Half is a Student t at `loc`, and half is uniform from `start` to `start` + 2."""

    df: jax.Array = extend.parameter(pj.constraints.positive)
    loc: jax.Array = extend.parameter(pj.constraints.real)
    start: jax.Array = extend.parameter(pj.constraints.real)
    support = pj.constraints.real

    def _log_prob(self, x):
        flat = jax_stats.uniform.logpdf(x, self.start, 2)
        return jnp.logaddexp(jax_stats.t.logpdf(x, self.df, self.loc), flat) - jnp.log(2.0)


def test_tails_keep_their_relative_precision(dtype):
    a = np.array([0.02, 1, 3.5, 20, 3.5, 3.5], dtype)
    x = np.array([1e-30, 0.3, 12, 9, 200, 1e-9], dtype)
    got = OwnGamma(a).log_cdf(x), OwnGamma(a).log_sf(x)
    exact = stats.gamma(a.astype(float))
    tolerance = 200 * np.finfo(dtype).eps
    np.testing.assert_allclose(got, (exact.logcdf(x), exact.logsf(x)), tolerance, tolerance)


def test_a_quantile_and_its_derivative():
    got = jax.value_and_grad(lambda a: OwnGamma(a).quantile(0.1))(2.5)
    below, at, above = stats.gamma([2.5 - 1e-5, 2.5, 2.5 + 1e-5]).ppf(0.1)
    np.testing.assert_allclose(got, (at, (above - below) / 2e-5), rtol=1e-5)


def test_a_plain_distribution_gets_every_summary():
    a, b = np.array([[2, 0.5, 0.5, 41, 30], [3, 0.5, 200.5, 960, 0.3]])
    d, exact = with_summaries(OwnBeta(a, b)), stats.beta(a, b)
    np.testing.assert_allclose(d.quantile(LEVELS), exact.ppf(LEVELS), rtol=2e-4)
    np.testing.assert_allclose([d.mean, d.std], [exact.mean(), exact.std()], rtol=2e-4)
    mixture = with_summaries(pj.Mixture([0.5, 0.5, 0, 0, 0], OwnBeta(a, b)))
    np.testing.assert_allclose(mixture.cdf(0.3), exact.cdf(0.3)[:2].mean(), rtol=1e-5)


def test_a_formula_that_is_rough_in_float32():
    want = stats.gamma(1e5).interval(0.95)
    np.testing.assert_allclose(OwnGamma(1e5).interval(), want, atol=0.03 * 1e5**0.5)


def test_jumps_heavy_tails_and_a_peak_that_is_missed():
    df, loc, start = np.array([[1, 5, 2, 50], [0, 3000, 0, 0], [0.7, 3001, -6, 1e5]])
    d, x = with_summaries(TwoParts(df, loc, start)), loc + np.array([[-1e3], [1.5], [4]])
    want = (stats.t.cdf(x, df, loc) + stats.uniform.cdf(x, start, 2)) / 2
    got = np.asarray(d.cdf(x))
    np.testing.assert_allclose(got[:, :3], want[:, :3], rtol=5e-4)
    assert np.isnan(got[:, 3]).all()
    np.testing.assert_allclose(d.mean[:3], [np.nan, 3001, -2.5], rtol=5e-4)
    np.testing.assert_allclose(d.variance[:3], [np.nan, 2, np.nan], rtol=1e-3)


def test_quantiles_of_a_conjugate_prior():
    # For a Poisson, exp η is a Gamma(ν χ, ν).
    prior = pj.ConjugatePrior(pj.Poisson(1.0), ([2.0, 0.1],), [3.0, 5.0])
    want = np.log(special.gammaincinv([6, 0.5], [[0.05], [0.95]]) / [3, 5])
    np.testing.assert_allclose(prior.interval(0.9), want, rtol=1e-4)
    # For an Exponential, −η is a Gamma(ν + 1, ν χ), and there is no density above 0.
    prior = pj.ConjugatePrior(pj.Exponential(1.0), (2.0,), 0.5)
    np.testing.assert_allclose(prior.cdf([-2, -0.1, 1]), stats.gamma(1.5).sf([2, 0.1, -1]), 1e-5)
    with pytest.raises(NotImplementedError, match="not one number"):
        pj.ConjugatePrior(pj.Normal(0.0, 1.0), (0.0, 1.0), 1.0).quantile(0.5)
