"""Sizes and offsets at which plain float32 sums fail."""

import jax
import mpmath as mp
import numpy as np
import pytest

import prmljax as pj
from tests.oracle import lbeta, lchoose, lg, ln

BIG = 50_000_000


@pytest.fixture(scope="module")
def big():
    x = 1000 + np.random.default_rng(0).standard_normal(BIG, np.float32)
    return x, x.mean(dtype=float), x.var(dtype=float)


def assert_big(model, big):
    fitted = model.mle()
    np.testing.assert_allclose(float(model.count), BIG, rtol=1e-7)
    np.testing.assert_allclose(float(fitted.loc), big[1], rtol=1e-7)
    np.testing.assert_allclose(float(fitted.variance), big[2], rtol=1e-5)


class TestFiftyMillionRows:
    def test_in_one_call(self, big):
        assert_big(pj.NormalModel.noninformative().update(big[0]), big)

    def test_among_other_groups(self, big):
        rng, extra = np.random.default_rng(1), 1_000_003
        places = np.sort(rng.integers(BIG, size=extra))
        others = rng.integers(1, 100_000, extra)
        x = np.insert(big[0], places, -others)
        ids = np.insert(np.zeros(BIG, np.int32), places, others)
        sizes = np.bincount(others)[1:]
        for missing in "raise", "omit":
            model = pj.NormalModel.noninformative()
            model = model.update(x, groups=ids, num_groups=100_000, missing=missing)
            assert_big(model[0], big)
            count, loc = jax.device_get((model.count, model.mle().loc))
            np.testing.assert_array_equal(count[1:], sizes)
            np.testing.assert_array_equal(loc[1:][sizes > 0], -np.unique(others))

    def test_in_five_thousand_calls(self, big):
        model = pj.NormalModel.noninformative()
        for chunk in big[0].reshape(5000, -1):
            model = model.update(chunk)
        assert_big(model, big)


def test_a_large_offset_keeps_the_variance():
    x = (1e4 + np.random.default_rng(0).normal(size=100_000)).astype("f4")
    fitted = pj.NormalModel.noninformative().update(x).mle()
    np.testing.assert_allclose(fitted.variance, x.var(dtype=float), rtol=1e-6)


@pytest.mark.by_platform
def test_equal_weights_in_a_periodic_layout_do_not_drift():
    ids = np.arange(2**21, dtype=np.int32) % 2
    model = pj.BernoulliModel.noninformative().update(ids, weights=0.1, groups=ids, num_groups=2)
    np.testing.assert_allclose(model.count, 2**20 * float(np.float32(0.1)), rtol=4e-6)


@pytest.mark.by_platform
def test_gradients_through_blocks_and_slots():
    rng, rows = np.random.default_rng(0), 300_001
    x, ids = rng.normal(5, 2, rows).astype("f4"), rng.integers(3, size=rows)

    def variances(x):
        return pj.NormalModel.noninformative().update(x, groups=ids, num_groups=3).mle().variance

    n = np.bincount(ids)
    want = 2 * (x - (np.bincount(ids, x) / n)[ids]) / n[ids]
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: variances(x).sum()))(x), want, atol=1e-10)


def test_working_memory_is_a_fraction_of_the_input():
    def megabytes(rows):
        def run(x, ids):
            return pj.NormalModel.noninformative().update(x, groups=ids, num_groups=100_000)

        shapes = (jax.ShapeDtypeStruct((rows,), kind) for kind in ("f4", "i4"))
        return jax.jit(run).lower(*shapes).compile().memory_analysis().temp_size_in_bytes / 1e6

    assert megabytes(10**8) < 800 / 4


def test_evidence_of_large_poisson_counts():
    x = np.random.default_rng(0).poisson(1e6, 100)
    start = pj.PoissonModel(pj.Gamma(2.0, 2.0**-19))
    a, b = 2 + int(x.sum()), 100 + mp.mpf(2) ** -19
    want = float(lg(a) - a * ln(b) - 38 * ln(2) - sum(lg(int(k) + 1) for k in x))
    last, steps = jax.lax.scan(lambda m, k: (m.observe(k), m.predictive().log_prob(k)), start, x)
    got = start.update(x).log_evidence(), last.log_evidence(), np.asarray(steps, float).sum()
    np.testing.assert_allclose(got, want, atol=0.01, rtol=0)


def test_evidence_of_large_binomial_counts_under_a_strong_prior():
    x = [int(k) for k in np.random.default_rng(0).binomial(10**6, 0.25, 100)]
    model = pj.BinomialModel(pj.Beta(1e7, 3e7)).update(x, total_count=10**6)
    posterior = mp.mpf(1e7) + sum(x), mp.mpf(13e7) - sum(x)
    want = sum(lchoose(10**6, k) for k in x) + lbeta(*posterior) - lbeta(1e7, 3e7)
    np.testing.assert_allclose(model.log_evidence(), float(want), atol=0.01, rtol=0)


def run(model, xs, step=lambda model, x: model.observe(x)):
    return jax.lax.scan(lambda model, x: (step(model, x), None), model, xs)[0]


def test_two_million_single_observations():
    fitted = run(pj.NormalModel.noninformative(), np.float32([100, 101]).repeat(10**6)).mle()
    np.testing.assert_allclose([fitted.loc, fitted.scale], [100.5, 0.5], rtol=2e-7)


def test_a_count_past_the_last_exact_integer():
    model = pj.BernoulliModel.noninformative().observe(1, weight=2**24)
    assert run(model, np.ones(1000)).count == 2**24 + 1000


def test_slow_forgetting_does_not_drift():
    factor, steps = 1 - 2.0**-20, 10**6
    model = run(
        pj.BernoulliModel.noninformative(),
        np.ones(steps),
        lambda m, x: m.discount(factor).observe(x),
    )
    np.testing.assert_allclose(model.count, (1 - factor**steps) / (1 - factor), rtol=2e-7)


@pytest.mark.logic
def test_a_rare_failure_keeps_its_predictive_chance():
    model = pj.BernoulliModel(pj.Beta(1.0, 1.0)).observe(1, weight=1e9)
    np.testing.assert_allclose(model.predictive().log_prob(0), -np.log(1e9), rtol=1e-6)
