"""A table's results are those of float64, whatever JAX's precision.

Each number is within 1e-3 posterior standard deviations, and each probability within 1e-4.
"""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import prmljax as pj
from prmljax.tables.statistics.distinct import distinct_rows
from prmljax.tables.statistics.sums import log_factorial

COLUMNS, LEVELS = ["mean", "std", "median", "low", "high"], [0.5, 0.025, 0.975]
SIZES = [0, 7, 1e3, 3e4, 1e6, 3e8 + 1, 1e12 + 1]


def assert_summary(frame, wanted):
    """`wanted` has the five columns on its first axis."""
    errors = (frame[COLUMNS].to_numpy().T - wanted) / wanted[1]
    assert abs(errors).max() < 1e-3, errors.T


def five(d):
    return np.array([d.mean(), d.std(), *d.ppf(np.c_[LEVELS])])


def beta_summary(a, b):
    """SciPy's, from the end that is nearer; for two large shapes, Cornish and Fisher's series."""
    small, large = np.minimum(a, b), np.maximum(a, b)
    mean, std = small / (a + b), np.sqrt(a * b / (a + b + 1)) / (a + b)
    z, skew = special.ndtri(np.c_[LEVELS]), 2 * (large - small) / np.sqrt(a * b * (a + b))
    series = mean + std * (z + skew * (z * z - 1) / 6)
    ends = np.where(small > 1e5, series, stats.beta(small.clip(max=1e5), large).ppf(np.c_[LEVELS]))
    return np.where(a <= b, [mean, std, *ends], [1 - mean, std, *(1 - ends[[0, 2, 1]])])


def trials(hits, misses, prior=None, **keys):
    frame = pd.DataFrame(keys or {"k": range(len(hits))}).assign(x=hits, n=np.add(hits, misses))
    model = pj.BinomialModel(prior or pj.Beta(0.5, 0.5))
    return pj.KeyedModel(model, list(keys) or "k").update(frame, "x", total_count="n")


def measured(n, mean, variance, **keys):
    frame = pd.DataFrame(keys).assign(n=n, x=mean, v=variance)
    table = pj.KeyedModel(pj.NormalModel.noninformative(), list(keys))
    return table.update(frame, "x", weights="n", sample_variance="v")


def test_chances_for_counts_up_to_1e12():
    hits, misses = np.array(list(itertools.product(SIZES, SIZES))).T
    found = trials(hits, misses).summary()
    assert (found.dtypes[["count", *COLUMNS]] == np.float64).all()
    assert_summary(found, beta_summary(hits + 0.5, misses + 0.5))


def test_rates_for_counts_up_to_1e12():
    events, exposure = np.array(list(itertools.product(SIZES, [1e-30, 3.0, 1e45]))).T
    frame = pd.DataFrame({"k": range(len(events)), "x": events, "e": exposure})
    table = pj.KeyedModel(pj.PoissonModel.noninformative(), "k").update(frame, "x", exposure="e")
    assert_summary(table.summary(), five(stats.gamma(events + 0.5, scale=1 / exposure)))


def test_means_up_to_1e9_standard_errors_and_their_variances():
    n, far = np.array(list(itertools.product([6, 1e3, 1e12], [0, -1e4, 1e9]))).T
    error = 0.3 / np.sqrt(n)
    table = measured(n, far * error, 0.09, k=range(9))
    assert_summary(table.summary(), five(stats.t(n - 1, far * error, error)))
    shape, scale = (n - 1) / 2, 0.09 * (n - 1) / 2
    mean, ends = scale / (shape - 1), scale / special.gammainccinv(shape, np.c_[LEVELS])
    wanted = np.array([mean, mean / np.sqrt(shape - 2), *ends])
    assert_summary(table.summary(parameter="variance"), wanted)


@pytest.mark.logic
def test_a_mixture_and_the_shortest_interval_of_narrow_members():
    hits, misses = np.array([[3e11, 7e11], [1e12, 7]]).T
    prior = pj.Mixture([0.5, 0.5], pj.Beta([0.5, 0.5], 0.5))
    wanted = beta_summary(hits + 0.5, misses + 0.5)
    assert_summary(trials(hits, misses, prior).summary(), wanted)
    assert_summary(trials(hits, misses).summary(hdi=True)[:1], wanted[:, :1])


def test_single_rows_far_from_0_give_the_t_interval():
    x = 1.7e9 + np.random.default_rng(0).uniform(-30, 30, 30)
    table = pj.KeyedModel(pj.NormalModel.noninformative(), [])
    for value in x:
        table = table.update(pd.DataFrame({"x": [value]}), "x")
    assert_summary(table.summary(), five(stats.t(29, [x.mean()], stats.sem(x))))


@pytest.mark.logic
def test_a_regression_on_two_timestamps():
    rng = np.random.default_rng(0)
    a, d = 1.7e9 + rng.uniform(0, 259200, 1000), rng.exponential(200, 1000)
    frame = pd.DataFrame({"start": a, "end": a + d, "y": 0.05 * d + rng.normal(size=1000)})
    features = ["start", "end"]
    table = pj.KeyedModel(pj.LinearRegressionModel.noninformative(2), [])
    table = table.update(frame, "y", features=features)
    # The same plane in well-conditioned terms: the last slope is that of the duration.
    design = np.c_[np.ones(1000), a - a.mean(), d]
    fitted, (residual,), *_ = np.linalg.lstsq(design, frame["y"])
    covariance = residual / 997 * np.linalg.inv(design.T @ design)
    found = table.summary()[2:]
    assert_summary(found, five(stats.t(997, fitted[2:], np.sqrt(covariance[2, 2]))))
    assert found[["low", "high"]].round(4).to_numpy().tolist() == [[0.0496, 0.0502]]
    scales = np.sqrt(residual / 997 + ((design @ covariance) * design).sum(1))
    assert_summary(
        table.predict(frame, features=features), five(stats.t(997, design @ fitted, scales))
    )


@pytest.mark.logic
def test_predicted_counts_beyond_float32():
    table = trials([3e11], [7e11])
    found = table.predict(table.keys, total_count=10**11 + 1)
    std = np.sqrt(0.21 * 1e11 * 1.1)
    assert_summary(found, five(stats.norm([0.3 * (1e11 + 1)], std)))


@pytest.mark.logic
def test_counts_are_exact_and_the_model_has_jaxs_precision():
    frame = pd.DataFrame({"k": ["a"], "x": [1], "w": [21_000_001]})
    table = pj.KeyedModel(pj.BernoulliModel.noninformative(), "k").update(frame, "x", weights="w")
    assert table.summary()["count"].tolist() == [21_000_001]
    assert table.model.count.dtype == table.lookup(frame).count.dtype == np.float32
    with jax.enable_x64():
        assert table.model.count.tolist() == table.lookup(frame).count.tolist() == [21_000_001]


@pytest.mark.logic
def test_log_factorials():
    x = np.r_[0:2000, 10.0 ** np.arange(4, 16)]
    np.testing.assert_allclose(log_factorial(x), special.gammaln(x + 1), 1e-15, 2e-13)
    np.testing.assert_array_equal(
        log_factorial(x[:2000] % 9), log_factorial(x[:9])[np.r_[:2000] % 9]
    )


@pytest.mark.logic
@pytest.mark.parametrize("size", [0, 1, 5000])
def test_distinct_rows_are_those_that_numpy_finds(size):
    rng = np.random.default_rng(0)
    first, rest = rng.integers(40, size=size), rng.choice([0.0, 0.5, 1e300], (size, 2, 2))
    rows, places = distinct_rows([first, rest])
    whole = np.c_[first, rest.reshape(size, 4)]
    np.testing.assert_array_equal(whole[rows][places], whole)
    assert len(rows) == len(np.unique(whole, axis=0))
