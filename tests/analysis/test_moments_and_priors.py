"""Total variance, what data do to a posterior's variance, and noninformative priors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from tests.registry.families import each
from tests.registry.models import MODELS

pytestmark = pytest.mark.logic


def close(got, want, rtol=2e-5):
    np.testing.assert_allclose(got, want, rtol=rtol, atol=1e-7)


def test_compound_distributions():
    a, b = np.array([0.05, 2, 1e5]), np.array([0.5, 3, 1e3])
    parts = pj.total_variance(pj.Beta(a, b), lambda p: pj.Binomial(20, p))
    close([parts.mean, parts.total], stats.betabinom(20, a, b).stats())
    parts = pj.total_variance(pj.Gamma(a, b), pj.Poisson)
    close([parts.expected_variance, parts.variance_of_mean], [a / b, a / b**2], rtol=1e-4)


def test_sums_over_counts_and_classes():
    def total(rate):
        return pj.total_variance(pj.Poisson(rate), lambda n: pj.Binomial(n, 0.25)).total

    close([total(3.0), total(1e7), jax.jit(total)(1e3)], [0.75, 2.5e6, 250], rtol=1e-4)
    close(jax.jit(jax.grad(total))(3.0), 0.25)
    assert np.isnan(jax.jit(total)(1e7))
    locs = jnp.array([[0.0, 1], [4, 1]])
    parts = pj.total_variance(
        pj.Categorical([0.25, 0.75]), lambda k: pj.MultivariateNormal(locs[k], np.eye(2))
    )
    close([parts.mean, parts.total], [[3, 1], [4, 1]])


def test_a_vector_is_drawn():
    prior = pj.Dirichlet([1, 2, 3])
    parts = pj.total_variance(prior, lambda p: pj.Multinomial(9, p), jax.random.key(0))
    close(parts.total, stats.dirichlet_multinomial([1, 2, 3], 9).var(), rtol=0.02)
    with pytest.raises(ValueError, match="give a key"):
        pj.total_variance(prior, pj.Categorical)


def test_a_mixture_of_vectors_is_drawn():
    alphas = np.array([[1.0, 2.0], [3.0, 1.0]])
    prior = pj.Mixture([0.5, 0.5], pj.Dirichlet(alphas))
    parts = pj.total_variance(prior, lambda p: pj.Multinomial(9, p), jax.random.key(0))
    each = stats.dirichlet_multinomial(alphas, 9)
    close(parts.total, each.var().mean(0) + each.mean().var(0), rtol=0.02)


def test_a_diverging_variance_is_no_number():
    parts = pj.total_variance(pj.StudentT([2, 4]), lambda y: pj.Normal(y, 1))
    close(parts.total, [np.nan, 3])


@each(MODELS, lambda case: hasattr(case.cls, "expected_posterior_variance"))
def test_the_priors_variance_splits_over_the_next_observation(case):
    """var[θ] = E[var[θ | D]] + var[E[θ | D]] (PRML 2.24)."""
    model = case.make().update(**case.rows())
    unit = {name: 1 for name in case.rows() if name != "x"}
    before = model.posterior()
    parts = pj.total_variance(
        model.predictive(**unit), jax.jit(lambda x: model.observe(x, **unit).posterior())
    )
    close([parts.mean, parts.total], [before.mean, before.variance])
    expected = np.asarray(model.expected_posterior_variance([0, 1, 2, 10, 1000]))
    close(expected[:2], [before.variance, parts.expected_variance])
    assert (np.diff(expected) < 0).all()

    @jax.jit
    def spread_after(x):
        return pj.Normal(0, variance=model.observe(x, **unit).expected_posterior_variance(9))

    # Ten at once are one, and then nine.
    later = pj.total_variance(model.predictive(**unit), spread_after)
    close(expected[3], later.expected_variance)


def test_one_surprise_can_raise_the_variance():
    model = pj.BernoulliModel(pj.Beta(1, 20))
    assert model.observe(1).posterior().variance > 1.7 * model.prior.variance
    assert model.expected_posterior_variance(1) < model.prior.variance


def test_the_posterior_of_a_gaussian_mean():
    x = np.random.default_rng(0).normal(3, 2, 10_000)
    first = np.arange(len(x))[:, None] < [0, 1, 10, 10_000]
    model = pj.NormalMeanModel(pj.Normal(-1, 0.5), 2)
    posterior = model.update(np.c_[x, x, x, x], weights=first).posterior()
    assert (posterior.loc[0], posterior.scale[0]) == (-1, 0.5)
    assert (np.diff(posterior.variance) < 0).all()
    close(posterior.loc[-1], x.mean(), rtol=3e-3)
    flatter = model.update(x[:5]).with_prior(pj.Normal(-1, 1e6)).posterior()
    close([flatter.loc, flatter.variance], [x[:5].mean(), 4 / 5])


def test_a_gamma_prior_acts_as_earlier_observations():
    a, b, x = 3, 6, [0.5, -2.0, 1.0]
    earlier = np.sqrt(b / a) * np.array([1, -1] * a)
    vague = pj.NormalPrecisionModel.noninformative(0).update([*earlier, *x]).posterior()
    informed = pj.NormalPrecisionModel(pj.Gamma(a, b), 0).update(x).posterior()
    close([vague.concentration, vague.rate], [informed.concentration, informed.rate])


@partial(jax.jit, static_argnums=1)
def carried_over(prior, change, y):
    """The log density of y, when the prior is on change(y)."""
    return prior.unnormalized_log_prob(change(y)) + jnp.log(jax.vmap(jax.grad(change))(y))


def test_what_a_change_of_variable_does_to_a_prior():
    y, flat, scale = np.float32([0.5, 1.0, 4.0]), pj.FlatPrior(), pj.ScalePrior()
    close(carried_over(flat, lambda y: y + 3, y), 0)
    close(carried_over(flat, jnp.square, y), np.log(2 * y))
    close(carried_over(scale, lambda y: 8 * y, y), scale.unnormalized_log_prob(y))
    close(carried_over(scale, jnp.exp, y), 0)
    close(scale.unnormalized_log_prob([0, -1, np.nan]), [-np.inf, -np.inf, np.nan])


def test_jeffreys_recovers_the_classical_priors():
    theta, jeffreys = np.array([0.01, 0.3, 0.9]), jax.jit(pj.jeffreys_log_prior, static_argnums=0)
    close(jeffreys(lambda mean: pj.Normal(mean, 0.5), 1e4 * theta), np.log(2))
    close(jeffreys(lambda s: pj.Normal(1e4, s), theta), np.log(2) / 2 - np.log(theta))
    close(jeffreys(pj.Bernoulli, theta), stats.beta(0.5, 0.5).logpdf(theta) + np.log(np.pi))
    want = np.log(2) / 2 - 2 * np.log(0.5)
    close(pj.jeffreys_log_prior(lambda t: pj.Normal(t[0], t[1]), [1e3, 0.5]), want)
    close(jeffreys(lambda t: pj.Normal(**t), {"loc": 1e3, "scale": 0.5}), want)
    close(jax.jit(jax.grad(lambda rate: jeffreys(pj.Poisson, rate)))(4.0), -1 / 8)


def test_one_observation_makes_a_flat_prior_proper():
    model = pj.NormalMeanModel.noninformative(2)
    assert not model.is_proper()
    posterior = model.observe(7).posterior()
    assert (posterior.loc, posterior.scale) == (7, 2)
