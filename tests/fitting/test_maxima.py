"""Fits find the right maximum, and `converged` means one that is finite and identified."""

import functools

import numpy as np
import optax
import pytest
from scipy import stats

import prmljax as pj
from tests.fitting.sweep import FITS, KINDS, outcome

pytestmark = pytest.mark.logic
Q = stats.norm.ppf((np.arange(300) + 0.5) / 300)
K, N = np.array([10000, 0, 1, 2, 3, 5, 7, 10, 14, 20]), np.array([10**5] + [50] * 9)


@pytest.mark.parametrize("make", FITS)
def test_a_sweep_of_awkward_data(make):
    ends = [outcome(make, seed)[0] for seed in range(len(KINDS))]
    assert set(ends) <= {"best", "warned, at a limit"}
    assert "best" in ends


def learned(k, n):
    model = pj.BinomialModel.noninformative()
    return pj.empirical_bayes(model.update(np.asarray(k)[None], total_count=np.asarray(n)[None]))


def test_one_huge_group_of_trials(dtype):
    result, d = learned(K, N), pj.BetaBinomial.fit(K, total_count=N)[0]
    assert result.converged
    for prior in result.value, d:
        np.testing.assert_allclose([prior.alpha, prior.beta], [1.122381, 7.309383], rtol=2e-4)
    np.testing.assert_allclose(-result.loss, -37.0305, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*vary no more than with fixed chances")
def test_sixty_tables_with_one_huge_group():
    grid = np.exp(np.mgrid[-3:6:0.1, -1:9:0.1]).reshape(2, -1)
    on_grid = functools.cache(lambda k, n: stats.betabinom.logpmf(k, n, *grid))
    for seed in range(60):
        rng = np.random.default_rng(seed)
        k = rng.binomial(N, rng.beta(2, 18, 10))
        assert -float(learned(k, N).loss) > sum(map(on_grid, k, N)).max() - 1e-3


def test_one_huge_exposure(dtype):
    result = pj.empirical_bayes(pj.PoissonModel.noninformative().update(K[None], exposure=N[None]))
    assert result.converged
    found = [result.value.concentration, result.value.rate]
    np.testing.assert_allclose(found, [1.341176, 10.05908], rtol=2e-3)
    np.testing.assert_allclose(-result.loss, -37.1079, rtol=1e-5)


def test_precise_means_beside_vague_ones(dtype):
    model = pj.NormalMeanModel.noninformative([0.01] * 3 + [1] * 3)
    prior = pj.empirical_bayes(model.update([[0, 0.001, -0.001, 5, -5, 4]])).value
    np.testing.assert_allclose([prior.loc, prior.scale], [0.6317595, 3.008009], rtol=2e-3)


def test_students_t_with_a_far_cluster_a_huge_row_and_ties(dtype):
    x = np.r_[Q, 1e6 + np.arange(100)]
    d = pj.StudentT.fit(x)
    np.testing.assert_allclose([d.df, d.scale], [0.186883, 0.44949], rtol=2e-4)
    np.testing.assert_allclose(d.log_prob(x).sum(), -2611.40, rtol=1e-5)
    d = pj.StudentT.fit(np.r_[stats.t.ppf((np.arange(999) + 0.5) / 999, 3), 1e20])
    np.testing.assert_allclose([d.df, d.scale], [1.659884, 0.850009], rtol=2e-4)
    with pytest.warns(UserWarning, match="no finite maximum.*tied"):
        assert np.isnan(pj.StudentT.fit(np.r_[np.zeros(400), Q]).scale)


@pytest.mark.parametrize(
    ("k", "n", "cause"),
    [
        ([0] * 10, 200, "a class never occurs"),
        ([0, 1, 1, 0, 0, 0, 1, 0, 0, 0], 1, "the strength is not identified"),
        ([5] * 10, 20, "vary no more than with fixed chances"),
        ([0, 9, 9, 0, 0, 0, 9, 0, 0, 0], 9, "each member are of one class"),
    ],
)
def test_a_prior_with_no_maximum_says_why(k, n, cause, dtype):
    with pytest.warns(UserWarning, match=cause):
        results = [learned(order, np.full(10, n)) for order in (k, k[::-1])]
    assert not any(result.converged for result in results)
    np.testing.assert_allclose(*(result.value.beta for result in results), rtol=1e-3)


def test_other_models_at_a_limit():
    for k in np.zeros(10), np.full(10, 5):
        model = pj.PoissonModel.noninformative().update(k[None], exposure=N[None] * 0 + 50)
        with pytest.warns(UserWarning, match="no finite optimum|no minimum"):
            assert not pj.empirical_bayes(model).converged
    with pytest.warns(UserWarning, match="not identified.*each has one row"):
        assert not pj.empirical_bayes(pj.NormalModel.noninformative().update(Q[None])).converged


EVEN = np.tile([4, 5, 6], 20)


@pytest.mark.parametrize(
    ("start", "x", "cause"),
    [
        (lambda: pj.Bernoulli(0.5), 0 * EVEN, "no finite optimum.*probs falls"),
        (lambda: pj.StudentT(5, 5, 1), EVEN, "no finite optimum.*df grows"),
        (lambda: pj.NegativeBinomial(5, 1), EVEN, "narrows along concentration and rate"),
    ],
)
def test_a_descent_to_a_limit_has_not_converged(start, x, cause):
    with pytest.warns(UserWarning, match=cause):
        assert not pj.maximum_likelihood(start(), x).converged


def test_the_other_causes_are_named():
    with pytest.warns(UserWarning, match="not identified, as nothing changes as spare"):
        assert not pj.minimize(lambda p: (p["x"] - 3) ** 2 + 1, {"x": 0.0, "spare": 1.0}).converged
    with pytest.warns(UserWarning, match="not converged in 3 steps"):
        assert not pj.minimize(
            lambda x: (x - 3) ** 2, 0.0, optimizer=optax.sgd(0.01), steps=3
        ).converged
    with pytest.warns(UserWarning, match="mean gradient is still far from 0"):
        slow = pj.robbins_monro(lambda m, x: m - x, 9.0, Q, pj.PowerSchedule(0.01))
    assert not slow.converged
