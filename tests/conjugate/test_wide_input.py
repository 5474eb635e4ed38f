"""Integer and float64 input is subtracted, checked and centred before it is rounded to float32."""

from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

import prmljax as pj

RNG, TRIALS, EPOCH = np.random.default_rng, 200_000_000, 1.7e9
NORMAL, BINOMIAL = pj.NormalModel.noninformative(), pj.BinomialModel.noninformative()


def streamed(model, x, **columns):
    """The rows in two chunks."""
    given = {k: np.asarray(v) for k, v in (columns | {"x": x}).items()}
    parts = slice(len(x) // 3), slice(len(x) // 3, None)
    chunks = [{k: v[part] if v.ndim else v for k, v in given.items()} for part in parts]
    return pj.stream(model, chunks, progress=False)


def observed(model, x, weights=1, **columns):
    for i, row in enumerate(x):
        own = {k: v[i] if np.ndim(v) else v for k, v in (columns | {"weight": weights}).items()}
        model = model.observe(row, **own)
    return model


WAYS = {
    "update": lambda model, x, **k: model.update(x, **k),
    "observe": observed,
    "stream": streamed,
}
each_way = pytest.mark.parametrize("feed", WAYS.values(), ids=WAYS)


def whole(model, name, folder):
    """A statistic from both of its parts in a file."""
    pj.save(folder / "model.npz", model)
    with np.load(folder / "model.npz") as file:
        return file[name].astype(float) + file[f"{name}_error"]


@each_way
@pytest.mark.logic
def test_a_few_failures_in_many_trials(feed):
    x = np.array([[TRIALS - 7, TRIALS - 9]])
    posterior = feed(BINOMIAL.broadcast_to(2), x, total_count=TRIALS).posterior()
    np.testing.assert_array_equal(posterior.beta, [7.5, 9.5])
    wanted = stats.beta.sf(0.5, 7.5, 9.5)  # the chances of failure are Gammas of one rate
    np.testing.assert_allclose(pj.prob_greater(posterior[1], posterior[0]), wanted, atol=1e-4)


@each_way
@pytest.mark.logic
def test_one_success_too_many_is_refused(feed):
    with pytest.raises(ValueError, match=r"at most total_count, but x(\[0\])? is 30000001"):
        feed(BINOMIAL, [30_000_001], total_count=30_000_000)


@each_way
@pytest.mark.logic
def test_a_large_weight_is_exact(feed, tmp_path):
    model = feed(pj.BernoulliModel.noninformative(), [1, 0], weights=[21_000_001, 2])
    assert [whole(model, k, tmp_path) for k in ("count", "successes")] == [21_000_003, 21_000_001]


@pytest.mark.logic
def test_large_counts_in_fits_and_densities():
    with pytest.raises(ValueError, match=r"x\[1\] is 30000001"):
        pj.Binomial.fit([5, 30_000_001], total_count=30_000_000)
    with pytest.raises(ValueError, match=r"whole number.*x\[0\] is 30000000.5"):
        pj.Poisson.fit([30_000_000.5])
    fitted = pj.Binomial.fit([TRIALS - 7, TRIALS - 9], total_count=TRIALS)
    assert fitted.mean.dtype == np.float32
    np.testing.assert_allclose(fitted.logits, np.log(TRIALS / 8), rtol=1e-6)
    d = pj.Binomial(TRIALS, logits=17.0)
    wanted = stats.binom.logpmf([0, 7, 9], TRIALS, 1 / (1 + np.exp(17.0)))
    np.testing.assert_allclose(d.log_prob(TRIALS - np.array([0, 7, 9])), wanted, rtol=1e-5)
    assert np.isfinite(pj.Binomial(30_000_001, logits=17.0).log_prob(30_000_001))


@each_way
def test_timestamps_keep_their_spread(feed, tmp_path):
    x = EPOCH + 30 * RNG(0).normal(size=30)
    model = feed(NORMAL, x)
    np.testing.assert_allclose(whole(model, "mean", tmp_path), x.mean(), rtol=0, atol=1e-4)
    np.testing.assert_allclose(model.mle().scale, x.std(), rtol=1e-5)


@pytest.mark.parametrize("feed", [WAYS["update"], streamed])
@pytest.mark.parametrize("kind", [np.int64, np.float64])
@pytest.mark.logic
def test_each_group_is_centred_on_its_own(feed, kind, tmp_path):
    ids = np.r_[RNG(0).integers(0, 3, 5000), 3]
    x = (np.array([EPOCH, 0, -3e11, EPOCH + 1])[ids] + 40 * RNG(1).normal(size=5001)).astype(kind)
    model = feed(
        NORMAL.broadcast_to(5), np.r_[x, 7], groups=np.r_[ids, -1], weights=np.r_[ids + 1, 0]
    )
    rows = pd.Series(x).groupby(ids)
    np.testing.assert_allclose(
        whole(model, "mean", tmp_path)[:4], rows.mean(), rtol=1e-14, atol=1e-4
    )
    np.testing.assert_allclose(model.mle().scale[:4], rows.std(ddof=0), rtol=1e-5)


@pytest.mark.logic
def test_a_batch_of_vectors_with_gaps():
    x = RNG(0).normal(size=(200, 3, 2)) + np.array([[0, EPOCH], [1, 2], [1e7, 1e7]])
    x[0] = np.nan
    model = pj.MultivariateNormalModel.noninformative(2).update(x, missing="omit")
    wanted = [np.cov(x[1:, i].T, ddof=0) for i in range(3)]
    np.testing.assert_allclose(model.mle().covariance, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("feed", [WAYS["update"], streamed])
def test_a_regression_on_two_close_timestamps(feed):
    r = RNG(0)
    a, d = EPOCH + r.uniform(0, 259200, 1000), r.exponential(200, 1000)
    y, features = 0.05 * d + r.normal(size=1000), np.c_[a, a + d]
    model = feed(pj.LinearRegressionModel.noninformative(2), y, features=features)
    low, high = pj.interop.to_scipy(model.marginals()["coefficients"]).interval(0.95)
    np.testing.assert_allclose([low[-1], high[-1]], [0.0496, 0.0502], atol=5e-5)
    design = np.c_[np.ones(1000), a - EPOCH, d]
    wanted = design @ np.linalg.lstsq(design, y)[0]
    np.testing.assert_allclose(model.predictive(features).loc, wanted, atol=5e-3)


@pytest.mark.logic
def test_a_float64_file_keeps_its_statistics_without_x64(tmp_path):
    with jax.enable_x64():
        pj.save(tmp_path / "wide.npz", NORMAL.update(EPOCH + np.array([1, 4]), weights=2**25 + 1))
    with pytest.warns(UserWarning, match="holds float64"):
        model = pj.load(tmp_path / "wide.npz")
    assert [whole(model, k, tmp_path) for k in ("count", "mean")] == [2**26 + 2, EPOCH + 2.5]


@pytest.mark.logic
def test_merge_needs_the_same_known_parameters():
    ours, theirs = (pj.NormalMeanModel.noninformative(scale) for scale in (1.0, [1.0, 100.0]))
    assert ours.update([1.0]).merge(theirs).count.tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"same as this model's, but other.scale\[1\] is 100"):
        ours.merge(theirs.update([1.0]))
    traced = jax.jit(pj.ConjugateModel.merge)(ours, theirs.update([1.0]))
    np.testing.assert_array_equal(traced.count, [1, np.nan])
    ours, theirs = (pj.MultivariateNormalMeanModel.noninformative(k * np.eye(2)) for k in (1, 2))
    with pytest.raises(ValueError, match=r"other.factor must be the same"):
        ours.merge(theirs.update([[1.0, 2.0]]))


@pytest.mark.logic
@pytest.mark.parametrize("kind", [pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256])
def test_every_decimal_of_arrow_is_a_number(kind):
    x = pa.array([Decimal("1.50"), None, Decimal("2.25")], kind(9, 2))
    series = pd.Series(x, dtype=pd.ArrowDtype(x.type))
    for column in x, pa.chunked_array([x]), series, series.array:
        assert NORMAL.update(column, missing="omit").mle().loc == 1.875
    assert NORMAL.update(series.to_frame(), missing="omit").mle().loc == 1.875
    counts = pl.Series([Decimal(TRIALS - 7)])
    assert BINOMIAL.update(counts, total_count=TRIALS).posterior().beta == 7.5
