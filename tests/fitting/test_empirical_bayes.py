"""Priors learned from the statistics."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats

import prmljax as pj
from tests.fitting.members import GROUPS, simulated
from tests.registry.families import each
from tests.registry.models import MODELS

pytestmark = pytest.mark.logic


@jax.jit
def evidences(model, found, truth):
    """The total log evidence under `found`, under `truth`, and under 20 priors near the first."""
    raw, constrain = pj.unconstrain(found)
    (best, unravel), (true, _) = map(ravel_pytree, (raw, pj.unconstrain(truth)[0]))
    steps = 0.05 * np.random.default_rng(0).normal(size=(20, len(best))).astype("f4")
    points = jax.numpy.vstack([best, true, best[None] + steps])
    return jax.vmap(lambda x: model.with_prior(constrain(unravel(x))).log_evidence().sum())(points)


@each(MODELS, lambda case: "features" not in case.rows())
def test_no_nearby_prior_has_more_evidence(case):
    """Nor has the true prior, which by Wilks' theorem is only a few nats behind."""
    vague = case.cls.noninformative(**case.noninformative or case.known)
    model = vague.update(**simulated(case, np.random.default_rng(0)))
    result = pj.empirical_bayes(model)
    assert result.converged
    assert result.value.batch_shape == ()

    truth = case.make().prior
    if case.family is pj.NormalInverseWishart:  # the same prior, in the family that is learned
        truth = pj.NormalWishart(**case.prior | {"scale": np.linalg.inv(case.prior["scale"])})
    best, true, *nearby = np.asarray(evidences(model, result.value, truth))
    np.testing.assert_allclose(best, -float(result.loss), rtol=1e-5)
    assert max(nearby) < best
    assert 0 < best - true < 15


def test_the_beta_binomial_agrees_with_scipy():
    rng = np.random.default_rng(0)
    n = rng.integers(1, 60, 70)
    k = rng.binomial(n, rng.beta(2.3, 14, 70))
    model = pj.BinomialModel(pj.Beta(1, 1)).update(k[None], total_count=n[None])
    best = optimize.minimize(
        lambda t: -stats.betabinom.logpmf(k, n, *np.exp(t)).sum(),
        [0, 0],
        method="Nelder-Mead",
        tol=1e-9,
    )
    prior = pj.empirical_bayes(model).value
    np.testing.assert_allclose([prior.alpha, prior.beta], np.exp(best.x), rtol=2e-4)
    assert pj.empirical_bayes(model, frozen=("alpha",)).value.alpha == 1


def test_gaussian_means_far_from_the_prior_and_their_derivative():
    """With a row a group, the best prior has their mean, and their variance less the noise's."""
    x = np.random.default_rng(0).normal(1e4, 300, (1, 200)).astype(np.float32)

    def learned(x):
        prior = pj.empirical_bayes(pj.NormalMeanModel(pj.Normal(0, 1), 100).update(x)).value
        return prior.variance, prior.loc

    (variance, loc), slope = jax.jit(jax.value_and_grad(learned, has_aux=True))(x)
    np.testing.assert_allclose([loc, variance], [x.mean(), x.var() - 1e4], rtol=1e-4)
    np.testing.assert_allclose(slope, (x - x.mean()) / 100, atol=5e-3)


def test_members_that_do_not_differ_give_a_narrow_prior():
    model = pj.BinomialModel.noninformative().update(np.full((1, 70), 10), total_count=40)
    with pytest.warns(UserWarning, match="vary no more than with fixed chances"):
        result = pj.empirical_bayes(model)
    np.testing.assert_allclose(result.value.mean, 0.25, rtol=1e-3)
    np.testing.assert_allclose(-result.loss, 70 * stats.binom.logpmf(10, 40, 0.25), rtol=1e-4)


def test_one_member_is_too_few():
    with pytest.raises(ValueError, match="needs two members with data, but there are 1"):
        pj.empirical_bayes(pj.BernoulliModel.noninformative().update([1], groups=[0], num_groups=5))


def test_a_change_of_units_changes_only_the_jacobian_when_every_member_is_thin():
    """No member's two rows give a covariance, so the start must come from several members."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(GROUPS, 2)) + rng.normal(size=(2, GROUPS, 2)) * rng.gamma(
        3, 1 / 3, (GROUPS, 2)
    )
    units, vague = np.array([2.0**14, 2.0**-10]), pj.MultivariateNormalModel.noninformative(2)
    plain, scaled = (pj.empirical_bayes(vague.update(x * u)) for u in (1, units))
    assert plain.converged & scaled.converged
    np.testing.assert_allclose(
        scaled.loss - plain.loss, 2 * GROUPS * np.log(units).sum(), rtol=1e-5
    )
    np.testing.assert_allclose(scaled.value.df, plain.value.df, rtol=1e-3)
