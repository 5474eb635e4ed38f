"""Inputs at which a formula cancels, underflows or changes its meaning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import prmljax as pj
from tests.tracing import assert_derivatives, assert_plain_float32, blend

pytestmark = pytest.mark.logic
FAR = np.random.default_rng(0).normal(size=(100, 3)) + 3e4


def test_vectors_far_from_the_priors_mean(dtype):
    x = FAR.astype("f4").astype(float)
    model = pj.MultivariateNormalModel(pj.NormalWishart(np.zeros(3), 1, 5, np.eye(3))).update(x)
    np.testing.assert_allclose(model.log_evidence(), -1345.30, rtol=1e-5)
    known = pj.MultivariateNormalCovarianceModel(pj.InverseWishart(5, np.eye(3)), np.zeros(3))
    factor = np.linalg.qr(np.r_[x, np.eye(3)], "r").T
    np.testing.assert_allclose(abs(known.update(x).posterior().scale_tril), abs(factor), rtol=1e-4)
    for fitted in known.update(x).mle(), pj.MultivariateNormal.fit(x, loc=np.zeros(3)):
        np.testing.assert_allclose(abs(fitted.scale_tril), abs(np.linalg.qr(x, "r").T) / 10, 2e-3)


def test_members_narrower_than_the_floats_are_apart(dtype):
    np.testing.assert_allclose(pj.prob_best(pj.Normal([1e6, 1e6], 1e-3)), 0.5, rtol=1e-5)
    three = pj.prob_best(pj.Normal([1e6, 1e6, 2e6], [1e-3, 2e-3, 1e6]))
    np.testing.assert_allclose(three, [0.0793276, 0.0793276, 0.8413447], rtol=1e-4)
    np.testing.assert_allclose(pj.prob_best(pj.Gamma([1e14] * 3, 1)), 1 / 3, rtol=1e-4)
    mixed = pj.prob_greater(pj.Normal(1e6, 1e-3), pj.StudentT(3, 1e6, 1e-3))
    np.testing.assert_allclose(mixed, 0.5, rtol=1e-4)


def test_poisson_data_that_are_discounted_to_nothing(dtype):
    model = pj.PoissonModel(pj.Gamma(2, 1)).update([3, 5], exposure=[0.5, 1])
    assert abs(model.discount(1e-19).discount(3e-20).log_evidence()) < 1e-30


def test_a_class_that_cannot_occur(dtype):
    d, p = pj.Categorical(logits=[0, 1, -np.inf]), special.expit(1)
    np.testing.assert_allclose(d.fisher_information(), p * (1 - p) * (2 * np.eye(2) - 1), 1e-6)
    with pytest.raises(ValueError, match="the last class must be possible"):
        _ = d.natural_params
    assert pj.Categorical([0, 0.5, 0.5]).natural_params[0].tolist() == [-np.inf, 0]
    for sure in pj.Bernoulli(1), pj.Poisson(0):
        assert sure.fisher_information() == 0


def test_more_classes_than_float32_can_count():
    def asked(sizes):
        return pj.Categorical(logits=sizes).log_prob(2**24 + 1)

    def counted(sizes):
        return pj.CategoricalModel(pj.Dirichlet(sizes)).update([2**24 + 1]).count

    for call in asked, counted:
        with pytest.raises(ValueError, match="float32 cannot tell 16777218 classes apart"):
            jax.eval_shape(call, jax.ShapeDtypeStruct((2**24 + 2,), "f4"))
    with jax.enable_x64():
        assert asked(np.arange(2**24 + 2) // (2**24 + 1) * 99.0) > -1e-9


@pytest.mark.parametrize("narrow", [jnp.bfloat16, jnp.float16])
def test_a_tolerance_follows_the_inputs_type(narrow, dtype):
    probs = jax.jit(jax.nn.softmax)(np.random.default_rng(0).normal(size=(256, 10)).astype(narrow))
    exact = np.asarray(probs, float) / np.asarray(probs, float).sum(1, keepdims=True)
    for run in jax.jit, lambda f: f:
        found = run(lambda p: pj.Categorical(p).log_prob(3))(probs)
        np.testing.assert_allclose(found, np.log(exact[:, 3]), rtol=1e-5)
    want = stats.dirichlet([2] * 10).logpdf(exact.T)
    np.testing.assert_allclose(pj.Dirichlet([2] * 10).log_prob(probs), want, rtol=1e-4, atol=1e-4)
    assert np.isfinite(pj.Dirichlet.fit(probs).concentration).all()
    with pytest.raises(ValueError, match="sums to 1"):
        pj.Categorical(probs * 1.1)


def test_large_factors_differentiate_at_full_precision():
    root = np.tril(np.random.default_rng(0).normal(size=(34, 34)), -1) / 6 + np.eye(34)

    @jax.jit
    def marginal(t):
        factor = root.astype(t.dtype) * (1 + t * np.arange(34, dtype=t.dtype) / 34)[:, None] ** 2
        factor += t * np.tri(34, dtype=t.dtype) / 9
        return blend(pj.MultivariateNormal(0 * factor[0], scale_tril=factor).marginal(range(1, 34)))

    assert_plain_float32(jax.grad(marginal), np.float32(0))
    with jax.enable_x64():
        assert_derivatives(lambda t: marginal(jnp.asarray(t, float)), second_order=True)


def test_neighbours_keep_near_ties_in_order():
    points = np.float32(3) + np.spacing(np.float32(3)) * np.arange(64, 0, -1, dtype="f4")
    for scale in np.float32([1, 2.0**-40, 2.0**30]):
        distances, order = pj.nearest_neighbors(points * scale, np.float32(3) * scale, 64)
        np.testing.assert_array_equal(order, np.arange(63, -1, -1))
        np.testing.assert_array_equal(distances, (points[::-1] - 3) * scale)


def test_draws_of_many_classes():
    probs = np.random.default_rng(0).dirichlet(np.full(1003, 5.0))
    x = np.asarray(pj.Multinomial(10**4, probs).sample(jax.random.key(0), 200), float)
    assert (x.sum(1) == 10**4).all()
    scores = ((x - 1e4 * probs) ** 2 / (1e4 * probs)).sum(1)
    assert stats.kstest(scores, stats.chi2(1002).cdf).pvalue > 1e-3
