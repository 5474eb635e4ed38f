"""Adaptive shrinkage, against its conditions of optimality and against quadrature."""

import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import integrate, optimize, special, stats

import prmljax as pj
from prmljax.fitting.shrinkage_errors import moderated
from tests.tracing import assert_plain_float32, compilations

SUMMARIES = "mean", "std", "lfdr", "lfsr", "qvalue"
SCALES = np.array([0, 1, 3], np.float32)
GAPPY = [8.0, None, -0.5, 1, 0.2]


def effects(count, kind="sparse", seed=0):
    """The true effects, and their estimates and standard errors."""
    rng = np.random.default_rng(seed)
    se = 10 ** rng.uniform(*((-2, 0) if kind == "uneven" else (-0.3, 0.3)), count)
    true = {
        "null": np.zeros(count),
        "sparse": 2 * rng.standard_t(5, count) * (rng.random(count) < 0.2),
        "dense": rng.normal(size=count),
        "uneven": rng.laplace(size=count) * (rng.random(count) < 0.5),
        "outlier": np.r_[1e3, np.zeros(count - 1)],
    }[kind]
    return true, (true + se * rng.normal(size=count)).astype("f4"), se.astype("f4")


def log_likelihoods(x, se, scales):
    x, se, scales = (np.asarray(v, float) for v in (x, se, scales))
    return stats.norm.logpdf(x[:, None], 0, np.hypot(se[:, None], scales))


def under(weights, x, se):
    """The posteriors under a prior that gives the point a half; intervals are under the rest."""
    found = pj.adaptive_shrinkage(x, se, scales=SCALES)
    weights, rest = map(jax.device_put, np.array([weights, np.r_[0, weights[1:]] * 2], x.dtype))
    no_point = {"_interval_scales": found.scales, "_interval_weights": rest}
    return dataclasses.replace(found, weights=weights, **no_point)


@pytest.mark.parametrize("kind", ["null", "sparse", "dense", "uneven", "outlier"])
@pytest.mark.parametrize("null_weight", [1, 10])
def test_no_weights_are_better(dtype, kind, null_weight):
    """By concavity, the greatest entry of the gradient bounds what any others could gain."""
    _, x, se = effects(3000, kind)
    found = pj.adaptive_shrinkage(x.astype(dtype), se.astype(dtype), null_weight=null_weight)
    weights, table = np.asarray(found.weights, float), log_likelihoods(x, se, found.scales)
    evidence = special.logsumexp(table, 1, weights / weights.sum(), keepdims=True)
    gradient = np.exp(table - evidence).sum(0)
    gradient[0] += (null_weight - 1) / weights[0] * weights.sum() if null_weight > 1 else 0
    assert found.converged
    assert gradient.max() - (len(x) + null_weight - 1) < (5e-3 if dtype == np.float32 else 1e-8)
    assert weights.min() == 0
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(weights.sum(), 1, rtol=4 * eps)
    np.testing.assert_allclose(found.log_evidence, evidence.sum(), rtol=32 * eps)


def test_the_default_grid():
    x, se = np.array([[5, 0, 0.5], [3, 1, 2]], np.float32)
    want = np.r_[0, 8 * 2.0 ** (np.arange(-13, 1) / 2)]  # 2 √(5² − 3²), down past 1 / 10
    np.testing.assert_allclose(pj.adaptive_shrinkage(x, se).scales, want, rtol=1e-6)
    want = np.r_[0, 0.8 * 2.0 ** (np.arange(-6, 1) / 2)]
    np.testing.assert_allclose(pj.adaptive_shrinkage(x / 9, se).scales, want, rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_the_units_do_not_matter(unit):
    _, x, se = effects(3000)
    plain, scaled = pj.adaptive_shrinkage(x, se), pj.adaptive_shrinkage(x * unit, se * unit)
    np.testing.assert_allclose(scaled.lfsr, plain.lfsr, atol=2e-3)
    np.testing.assert_allclose(np.asarray(scaled.std) / unit, plain.std, rtol=2e-3)
    np.testing.assert_allclose(scaled.log_evidence + 3000 * np.log(unit), plain.log_evidence, 1e-5)


def test_far_known_and_vague_effects(dtype):
    x = np.array([10, -10, 1e6, 2, 0, 7, 1e10], dtype)
    se = np.array([1, 1, 1, 0, 0, np.inf, 1e10], dtype)
    found, prior_std, far = under([0.5, 0.3, 0.2], x, se), 2.1**0.5, 0.9486834
    lfsr = [2.328072e-19, 2.328072e-19, 0, 0, 1, 0.75, 0.75]
    np.testing.assert_allclose(found.lfsr, lfsr, rtol=2e-5)
    np.testing.assert_allclose(np.asarray(found.lfdr)[3:], [0, 1, 0.5, 0.5], rtol=1e-6)
    np.testing.assert_allclose(found.mean, [9, -9, 9e5, 2, 0, 0, 2.1e-10], rtol=1e-6)
    np.testing.assert_allclose(found.std, [far] * 3 + [0, 0, prior_std, prior_std], rtol=1e-6)
    reach = optimize.brentq(
        lambda t: 0.6 * special.ndtr(t) + 0.4 * special.ndtr(t / 3) - 0.025, -9, 0
    )
    low, high = map(np.asarray, found.interval())
    np.testing.assert_allclose(low[2:], [9e5 - 1.959964 * far, 2, 0, reach, reach], rtol=2e-6)
    np.testing.assert_allclose(high[3:], [2, 0, -reach, -reach], rtol=2e-6)
    alone = pj.adaptive_shrinkage(x[[0, 1, 2, 6]], se[[0, 1, 2, 6]], scales=SCALES)
    fitted = pj.adaptive_shrinkage(x, se, scales=SCALES)
    np.testing.assert_allclose(fitted.weights, alone.weights, atol=1e-6)
    np.testing.assert_allclose(fitted.log_evidence, alone.log_evidence, rtol=1e-6)


def test_posteriors_against_quadrature(dtype):
    x, se = np.array([[0, 0.5, -2, 2.9, 6, 0.5, -0.1], [1, 1, 1, 1, 2, 1, 0.01]], dtype)
    found = under([0.5, 0.3, 0.2], x, se)

    def exact(x, se, low, high):
        def moment(power, end=np.inf):
            def density(b):
                prior = 0.3 * np.exp(-b * b / 2) + 0.2 / 3 * np.exp(-b * b / 18)
                return b**power * prior * np.exp(-(((x - b) / se) ** 2) / 2) / np.sqrt(2 * np.pi)

            return integrate.quad(density, x - 14 * se, min(end, x + 14 * se), epsabs=1e-14)[0]

        null = 0.5 * np.exp(-((x / se) ** 2) / 2)
        total = null + moment(0)
        mean, negative = moment(1) / total, moment(0, 0) / total
        for end, level in (low, 0.05), (high, 0.95):
            assert abs(moment(0, end) / moment(0) - level) < 1e-5
        std = np.sqrt(moment(2) / total - mean**2)
        return mean, std, null / total, min(negative + null / total, 1 - negative)

    columns = (np.asarray(v, float) for v in (x, se, *found.interval(0.9)))
    want = np.array([exact(*row) for row in zip(*columns, strict=True)]).T
    want = [*want, [want[2][want[2] <= own].mean() for own in want[2]]]
    got = [getattr(found, name) for name in SUMMARIES]
    np.testing.assert_allclose(got, want, rtol=1e-5 if dtype == np.float32 else 1e-8, atol=1e-12)


@pytest.mark.parametrize("kind", ["sparse", "dense", "uneven"])
def test_few_calls_have_the_wrong_sign(kind):
    """An effect of 0 that is called has the wrong sign too."""
    wrong = []
    for seed in range(5):
        true, x, se = effects(4000, kind, seed)
        found = pj.adaptive_shrinkage(x, se)
        wrong += list((np.sign(found.mean) != np.sign(true))[np.asarray(found.lfsr) < 0.05])
    assert len(wrong) > 500
    assert np.mean(wrong) < 0.05


@pytest.mark.logic
def test_the_derivatives_are_those_of_refitting(x64):
    _, x, se = (v.astype(float) for v in effects(200))
    scales = np.array([0, 0.5, 2, 4, 100])

    def blend(t):
        found = pj.adaptive_shrinkage(
            x * (1 + t), se * (1 - t / 3), scales=scales * (1 + t / 2), null_weight=10 + 5 * t
        )
        parts = found.mean, found.std, found.lfsr, found.qvalue, found.interval()[1]
        return sum(part.mean() for part in parts) + found.weights[0] + found.log_evidence / 200

    twice, h = jax.jit(lambda t: jax.jvp(jax.value_and_grad(blend), (t,), (1.0,))), 1e-5
    first, second = (np.array(twice(h)[0]) - np.array(twice(-h)[0])) / (2 * h)
    (_, reverse), (forward, curvature) = twice(0.0)
    np.testing.assert_allclose([reverse, forward, curvature], [first, first, second], rtol=1e-5)


@pytest.mark.logic
def test_the_derivative_through_the_moderation(x64):
    _, x, se = (v.astype(float) for v in effects(200))
    se[:2], df = [0, np.inf], np.r_[3, 3, np.inf, 3 + np.arange(197) % 9]

    def blend(t):
        moved = np.where(se < np.inf, se, 0) * t * x.clip(0, 1)
        found = pj.adaptive_shrinkage(x * (1 + t), se + moved, df=df + t, scales=[0, 0.5, 2, 4])
        return found.mean.mean() + found.log_evidence / 200

    both, h = jax.jit(jax.value_and_grad(blend)), 1e-5
    np.testing.assert_allclose(both(0.0)[1], (both(h)[0] - both(-h)[0]) / (2 * h), rtol=1e-5)


@pytest.mark.logic
@pytest.mark.parametrize("df", [None, 4])
def test_a_traced_call(df):
    def shrunk(x, se):
        found = pj.adaptive_shrinkage(x, se, df=df, scales=SCALES)
        return found.converged, found.log_evidence, found.weights, found.qvalue

    _, x, se = effects(50)
    good, bad = zip(*jax.jit(jax.vmap(shrunk, (None, 0)))(x, np.stack([se, -se])), strict=True)
    for got, want in zip(good, shrunk(x, se), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4)
    assert not bad[0]
    assert all(np.isnan(part).all() for part in bad[1:])
    assert_plain_float32(shrunk, x, se)
    with pytest.raises(ValueError, match="a traced call must give scales"):
        jax.jit(pj.adaptive_shrinkage)(x, se)


@pytest.mark.parametrize("column", [list, pd.array, pl.Series, pa.array])
def test_gaps(column):
    _, x, se = effects(200)
    gappy = column([None, 1e9, *x.tolist()]), column([1.0, None, *se.tolist()])
    with pytest.raises(ValueError, match=r"estimate\[0\] is nan; pass missing='omit'"):
        pj.adaptive_shrinkage(*gappy)
    found = pickle.loads(pickle.dumps(pj.adaptive_shrinkage(*gappy, missing="omit")))
    clean = pj.adaptive_shrinkage(x, se)
    pairs = [(getattr(found, name), getattr(clean, name)) for name in SUMMARIES]
    for got, want in [*pairs, *zip(found.interval(), clean.interval(), strict=True)]:
        np.testing.assert_allclose(got, np.r_[np.nan, np.nan, want], rtol=1e-3, atol=1e-5)


def test_a_t_likelihood_against_quadrature():
    x = np.float32([0.5, -2, 6, 40, 3, 3, 3])
    se, df = np.float32([[1, 1, 0.5, 2, 1, 1, 1], [4, 2, 3, 5, 30, 1e4, np.inf]])
    found = dataclasses.replace(under([0.5, 0.3, 0.2], x, se), df=jax.device_put(df))

    def exact(x, se, df, low, high):
        error = stats.t(df, x, se) if df < np.inf else stats.norm(x, se)
        b = np.linspace(-40, 40, 160_001)
        density = (0.3 * stats.norm.pdf(b) + 0.2 * stats.norm.pdf(b, 0, 3)) * error.pdf(b)
        cdf, null = integrate.cumulative_trapezoid(density, b, initial=0), 0.5 * error.pdf(0)
        np.testing.assert_allclose(np.interp([low, high], b, cdf / cdf[-1]), [0.05, 0.95], 1e-3)
        total, negative = null + cdf[-1], cdf[80_000]
        mean, square = (integrate.trapezoid(b**k * density, b) / total for k in (1, 2))
        lfsr = (null + min(negative, cdf[-1] - negative)) / total
        return mean, np.sqrt(square - mean**2), null / total, lfsr

    columns = (np.asarray(v, float) for v in (x, se, df, *found.interval(0.9)))
    want = np.array([exact(*row) for row in zip(*columns, strict=True)]).T
    np.testing.assert_allclose([getattr(found, name) for name in SUMMARIES[:4]], want, rtol=1e-3)


def test_the_evidence_under_a_t_likelihood():
    _, x, se = effects(40)
    found = pj.adaptive_shrinkage(x, se, df=3, scales=SCALES)
    z = np.linspace(-8, 8, 1601)
    means = SCALES[:, None, None] * z[:, None]
    each = stats.t.pdf(x, np.asarray(found.df), means, np.asarray(found.standard_error))
    densities = np.asarray(found.weights) @ (0.01 * stats.norm.pdf(z) @ each)
    np.testing.assert_allclose(found.log_evidence, np.log(densities).sum(), rtol=1e-5)


@pytest.mark.logic
def test_moderation_finds_the_prior_of_the_variances():
    """Variances from a scaled inverse χ² with 8 degrees of freedom, each estimated with 4."""
    rng = np.random.default_rng(0)
    variance = 9 * 8 / rng.chisquare(8, 20_000)
    se = np.r_[0, np.inf, 2, np.nan, np.sqrt(variance * rng.chisquare(4, 20_000) / 4)]
    df = np.r_[4, 4, np.inf, 4, np.full(20_000, 4)]
    scale, df = map(np.asarray, moderated(np.float32(se), np.float32(df), ~np.isnan(se)))
    want = np.sqrt((8 * 9 + 4 * se**2) / 12)
    want[2] = 2
    np.testing.assert_allclose(scale, want, rtol=0.06)
    np.testing.assert_allclose(df[4:], 12, rtol=0.1)


@pytest.mark.parametrize(
    ("column", "kind"), [(list, pd.DataFrame), (pl.Series, pl.DataFrame), (pa.array, pa.Table)]
)
def test_a_summary_is_a_frame_in_the_library_of_the_estimates(column, kind):
    found = pj.adaptive_shrinkage(column(GAPPY), 1.0, missing="omit")
    frame = found.summary(0.9, labels=pd.Series([*"abcde"], index=[4, 3, 2, 1, 0]))
    assert isinstance(frame, kind)
    table = pa.table(frame)
    assert table["label"].to_pylist() == [*"abcde"]
    want = dict(zip(("low", "high"), found.interval(0.9), strict=True))
    for name, x in (want | {name: getattr(found, name) for name in SUMMARIES}).items():
        assert table[name].type == pa.float64()
        assert table[name].to_pylist() == [x.tolist()[0], None, *x.tolist()[2:]]
    assert isinstance(found.summary(backend="polars"), pl.DataFrame)
    with pytest.raises(ValueError, match="labels has 1 entries, but there are 5"):
        found.summary(labels=["a"])


@pytest.mark.parametrize("df", [None, 4])
def test_a_saved_shrinkage_gives_the_same_summary(df, tmp_path):
    found = pj.adaptive_shrinkage(pl.Series(GAPPY * 4), 1.0, df=df, missing="omit")
    assert np.isnan(found.mean).tolist() == [x is None for x in GAPPY * 4]
    pj.save(tmp_path / "effects.npz", found)
    assert pj.load(tmp_path / "effects.npz").summary().equals(found.summary())
    with pytest.raises(ValueError, match="scales and weights must be vectors of one length"):
        pj.save(tmp_path / "effects.npz", dataclasses.replace(found, weights=found.weights[1:]))


def test_a_new_size_compiles_nothing():
    def job(count):
        found = pj.adaptive_shrinkage(*effects(count, seed=count)[1:])
        return [getattr(found, name) for name in SUMMARIES], found.interval()

    job(200)
    with compilations() as seen:
        job(251)
    assert not seen


@pytest.mark.logic
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"standard_error": [1, -1]}, r"standard_error\[1\] is -1"),
        ({"standard_error": [1, 1, 1]}, "standard_error has 3 rows, but estimate has 2"),
        ({"standard_error": [0, np.inf]}, "no effect has a positive, finite standard_error"),
        ({"estimate": []}, "no effect has a positive, finite standard_error"),
        ({"estimate": [1, np.inf]}, r"estimate must be finite, but estimate\[1\] is inf"),
        ({"estimate": ["a", "b"]}, "estimate must hold real numbers"),
        ({"estimate": [[1, 2]]}, r"estimate must have shape \(N,\)"),
        ({"scales": [1, 2]}, r"scales must be 0 first, .* but scales\[0\] is 1"),
        ({"scales": [0, 1, 0]}, r"scales\[2\] is 0"),
        ({"scales": [0]}, "scales must be a vector"),
        ({"df": [3, 0]}, r"df must be in \[1, inf\], but df\[1\] is 0"),
        ({"df": [3, 3, 3]}, "df has 3 rows, but estimate has 2"),
        ({"null_weight": 0.5}, r"null_weight must be in \[1, inf\)"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        pj.adaptive_shrinkage(**{"estimate": [1, 2], "standard_error": 1} | changes)
