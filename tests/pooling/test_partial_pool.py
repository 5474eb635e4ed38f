"""`partial_pool` with features, mixtures, transformations and every model."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import prmljax as pj
from tests.extend.outside import FailuresModel
from tests.fitting.mixture_sweep import binomial_terms
from tests.pooling import references
from tests.pooling.examples import EFFECTS, ERRORS, SHOPS, binomial, first, gaussian, poisson
from tests.registry.models import MODELS

pytestmark = pytest.mark.logic


def test_the_eight_schools():
    pooled = pj.partial_pool(gaussian(EFFECTS, ERRORS))
    d = first(pooled)
    means = [11.400, 7.895, 6.131, 7.645, 5.126, 6.139, 10.667, 8.457]
    np.testing.assert_allclose(d.mean, means, atol=3e-3)
    np.testing.assert_allclose([d.std[0], pooled.prior.mean], [8.341, 7.932], atol=3e-3)
    got = [np.asarray(d.quantile(p))[0] for p in (0.025, 0.5, 0.975)]
    np.testing.assert_allclose(got, [-2.105, 10.241, 31.623], atol=5e-3)


def test_features_of_gaussian_means_against_generalised_least_squares():
    rng = np.random.default_rng(0)
    features, se = rng.normal([2000, 0], [3, 0.01], (14, 2)), rng.uniform(1, 3, 14)
    y = (features - [2000, 0]) @ [1, -200] + rng.normal(0, np.hypot(1, se))
    design, each = np.c_[np.ones(14), features - features.mean(0)], []
    for tau in np.linspace(0.005, 15, 1500):
        weights = 1 / (tau**2 + se**2)
        covariance = np.linalg.inv(design.T * weights @ design)
        slopes = covariance @ (design.T * weights) @ y
        gaps, pull = y - design @ slopes, se**2 * weights
        log_density = np.log(weights).sum() + np.linalg.slogdet(covariance)[1] - weights @ gaps**2
        variance = pull * tau**2 + pull**2 * np.diag(design @ covariance @ design.T)
        each.append(
            np.r_[log_density / 2, slopes[1:], y - pull * gaps, variance + (y - pull * gaps) ** 2]
        )
    slopes, mean, square = np.split(
        special.softmax(np.array(each)[:, 0]) @ np.array(each)[:, 1:], [2, 16]
    )
    pooled = pj.partial_pool(gaussian(y, se), features=features)
    np.testing.assert_allclose(pooled.coefficients, slopes, rtol=2e-3)
    np.testing.assert_allclose(first(pooled).mean, mean, atol=5e-3)
    np.testing.assert_allclose(first(pooled).std, np.sqrt(square - mean**2), rtol=5e-3)


@pytest.mark.parametrize("size", [200, 40_000], ids=["all", "sampled"])
def test_many_members_give_the_maximum_of_a_beta_binomial_regression(size):
    rng = np.random.default_rng(0)
    x, n = rng.normal(5, 2, size), np.ceil(rng.lognormal(4, 1.5, size)).astype(int)
    mean = special.expit(0.3 * x - 3)
    k = rng.binomial(n, rng.beta(30 * mean, 30 * (1 - mean)))

    def shapes(t):
        return np.exp(t[2]) * special.expit(np.multiply.outer([1, -1], t[0] + t[1] * (x - 5)))

    def loss_and_gradient(t):
        a, b = shapes(t)
        evidence, (in_a, in_b) = binomial_terms(np.log([a, b]), k, n)
        in_logit = (in_a * b - in_b * a) / (a + b)
        return -evidence.mean(), -np.mean([in_logit, in_logit * (x - 5), in_a + in_b], 1)

    best = optimize.minimize(loss_and_gradient, [-1, 0, 2], jac=True, tol=1e-7).x
    pooled = pj.partial_pool(binomial(k, n), features=x)
    want, got = stats.beta(*(shapes(best) + np.array([k, n - k]))), pooled.model.posterior()
    np.testing.assert_allclose(pooled.coefficients, best[1:2], atol=0.2 / size + 1e-4)
    assert np.max(abs(np.asarray(got.mean) - want.mean()) / want.std()) < (
        0.1 if size == 200 else 0.01
    )


def test_very_many_members_that_are_alike():
    rng = np.random.default_rng(0)
    se = rng.lognormal(0, 1, 30_000)
    y = 50 + se * rng.normal(size=len(se))
    grid = references.many_means(y, se, 5)
    mean, std = np.transpose([grid.moments(i) for i in range(5)])
    got = pj.partial_pool(gaussian(y, se)).model.posterior()[:5]
    np.testing.assert_allclose((got.mean - mean) / std, 0, atol=0.02)
    np.testing.assert_allclose(got.std, std, rtol=0.02)


def test_a_mixture_has_no_component_narrower_than_the_data_can_show():
    rng = np.random.default_rng(0)
    truth = np.where(np.arange(400) < 320, rng.normal(0, 0.15, 400), rng.normal(8, 2, 400))
    pooled = pj.partial_pool(gaussian(truth + rng.normal(size=400), 1.0), num_components=2)
    np.testing.assert_allclose(pooled.prior.weights, [0.8, 0.2], atol=0.02)
    np.testing.assert_allclose(pooled.prior.components.mean, [0, 8], atol=0.6)
    low, high = first(pooled).interval(0.95)
    assert np.mean((low < truth) & (truth < high)) > 0.92
    assert np.mean((high - low)[:320]) < 1.5


def test_it_runs_under_jit_and_has_the_derivatives_of_the_exact_posterior():
    def school(y):
        return first(pj.partial_pool(gaussian(y, ERRORS))).mean[0]

    def shop(k):
        return first(pj.partial_pool(binomial(k, 500))).mean[0]

    for f, x, reference in [
        (school, EFFECTS, lambda y: references.means(y, ERRORS)),
        (shop, np.array(SHOPS, float), lambda k: references.chances(k, 500)),
    ]:
        value, slopes = jax.jit(jax.value_and_grad(f))(jnp.asarray(x))
        np.testing.assert_allclose(value, reference(x).moments(0)[0], rtol=1e-3)
        for i in 0, 7:
            ends = [reference(x + step * np.eye(8)[i]).moments(0)[0] for step in (0.05, -0.05)]
            np.testing.assert_allclose(slopes[i], (ends[0] - ends[1]) / 0.1, rtol=0.01)


def test_a_traced_group_out_of_range_gives_nan():
    @jax.jit
    def mean(groups):
        pooled = pj.partial_pool(gaussian(EFFECTS, ERRORS), groups=groups, num_groups=1)
        return first(pooled).mean

    np.testing.assert_allclose(mean(np.zeros(8, np.int32))[0], 11.400, atol=3e-3)
    assert np.isnan(mean(np.arange(8, dtype=np.int32) // 7)).all()


def test_it_is_a_pytree_that_pickles():
    pooled = pj.partial_pool(binomial(SHOPS, 500))
    again = pickle.loads(pickle.dumps(jax.tree.map(lambda x: x, pooled)))
    np.testing.assert_array_equal(first(again).mean, first(pooled).mean)
    assert repr(again).startswith("Pooled(batch_shape=(8,), prior=Beta(")


@pytest.mark.parametrize("case", MODELS, ids=lambda case: case.name)
def test_every_model_finds_members_that_are_alike(case):
    """Their posteriors lie between those of a member alone and of all the rows together."""
    rows = case.rows(size=600)
    model, whole = (
        case.make().update(**rows, groups=np.arange(600) % size, num_groups=13) for size in (12, 1)
    )
    pooled = pj.partial_pool(model)
    assert list(pooled.marginals()) == list(model.marginals())
    each = [first(m) for m in (pooled, pooled.model, model, whole)]
    assert len({d.batch_shape for d in each}) == 1
    (mean, nearest_mean, own_mean, whole_mean), (std, nearest_std, own_std, whole_std) = (
        np.array([getattr(d, name) for d in each]) for name in ("mean", "std")
    )
    assert (std[:12] > whole_std[0] * 0.9).all()
    assert (std < own_std)[:12].mean() > 0.8
    gaps = (np.mean((x[:12] - whole_mean[0]) ** 2) for x in (mean, own_mean))
    assert next(gaps) < 0.7 * next(gaps)
    assert (abs(nearest_mean - mean) < 0.1 * std)[:12].all()
    np.testing.assert_allclose(np.median(nearest_std[:12] / std[:12]), 1, atol=0.1)
    prior = jax.eval_shape(lambda pooled: pooled.prior, pooled)
    assert type(prior) is case.family
    assert prior.batch_shape == ()


def test_a_model_of_ones_own():
    goals, failures = np.array([5, 9, 30, 2, 14]), np.array([20, 11, 70, 9, 10])
    model = FailuresModel(pj.Beta(2, 3)).update(failures[None], successes=goals[None])
    d, grid = first(pj.partial_pool(model)), references.chances(goals, goals + failures)
    np.testing.assert_allclose([d.mean[3], d.std[3]], grid.moments(3), rtol=0.01)


def test_a_prior_of_ones_own():
    class LogMean(pj.extend.AdditiveModel):
        support = pj.constraints.real

        def _row_terms(self, x):
            return {"total": x}

        def _posterior_given(self, prior, sums):
            precision = prior.scale**-2 + sums["count"]
            return pj.LogNormal(
                (prior.loc / prior.scale**2 + sums["total"]) / precision, precision**-0.5
            )

        def _log_evidence_given(self, prior, sums):
            variance = prior.scale**2 + 1 / sums["count"].clip(1)
            return (
                -(
                    jnp.log(variance)
                    + (sums["total"] / sums["count"].clip(1) - prior.loc) ** 2 / variance
                )
                / 2
            )

    counts = np.round(2500 / ERRORS**2)
    model = LogMean(pj.LogNormal(0.0, 1.0)).update(EFFECTS[None] / 50, weights=counts[None])
    grid = references.means(EFFECTS / 50, counts**-0.5)
    pooled = pj.partial_pool(model)
    grid.assert_interval(0, np.log(first(pooled).interval(0.95))[:, 0])
    np.testing.assert_allclose(pooled.model.posterior().std, first(pooled).std, rtol=0.02)
    with pytest.raises(ValueError, match="LogMean takes no features"):
        pj.partial_pool(model, features=ERRORS)


def test_bad_input():
    model, x = binomial(SHOPS, 500), np.arange(8.0)
    for options, message in [
        ({"features": np.c_[x, np.ones(8)]}, "the feature 1 is constant"),
        ({"features": np.c_[x, x**2, 2 * x + 1]}, "the feature 2 is collinear"),
        ({"features": x // 4, "groups": x // 4, "num_groups": 2}, "constant within every segment"),
        ({"features": np.r_[x[:7], np.nan]}, r"features\[7, 0\] is nan"),
        ({"features": x[:5]}, "features must have the model's batch shape"),
        ({"features": x, "num_components": 2}, "not both"),
        ({"groups": x}, "groups needs num_groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            pj.partial_pool(model, **options)
    for lone in model[:1], binomial([3, 0, 0], [9, 0, 0]), poisson([3, 0, 0], [9, 0, 0]):
        with pytest.raises(ValueError, match="needs two members with data, but there are 1"):
            pj.partial_pool(lone)
    with pytest.raises(ValueError, match="the feature 0 is constant"):
        pj.partial_pool(binomial([3, 4, 0], [9, 9, 0]), features=[1, 1, 2])
    with pytest.raises(ValueError, match="some must have repeated rows"):
        pj.partial_pool(pj.NormalModel.noninformative().update(x[None]))
    with pytest.raises(TypeError, match="must be a conjugate model"):
        pj.partial_pool(pj.Beta(1.0, 1.0))
