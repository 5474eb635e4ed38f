"""`compare`, by the mass that a reference finds below each quantile."""

import jax
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from tests.decisions.references import Blend, contrast_cdf
from tests.tracing import assert_plain_float32


def assert_read_out(got, pairs, relative, rope, atol=2e-5):
    """A quantile may also be off by a few roundings of itself. `atol` may be one for each pair."""
    columns = got.prob_greater, got.prob_equivalent, got.median, got.low, got.high
    rows = np.array(columns, float).reshape(5, -1).T
    eps = 4 * np.finfo(got.low.dtype).eps
    for (x, y), row, slack in zip(pairs, rows, np.broadcast_to(atol, len(rows)), strict=True):
        zero, low, high = (contrast_cdf(x, y, at, relative) for at in (0, -rope, rope))
        np.testing.assert_allclose(row[:2], [1 - zero, high - low], atol=slack, rtol=0)
        for at, level in zip(row[2:], [0.5, 0.025, 0.975], strict=True):
            low, high = (contrast_cdf(x, y, at + s * eps * abs(at), relative) for s in (-1, 1))
            assert low - slack < level < high + slack, (row, level, low, high)


BETAS = np.array(
    [
        [6, 196, 1, 201],
        [120, 880, 100, 900],
        [0.5, 900.5, 380.5, 620.5],
        [0.5, 30.5, 0.5, 900.5],
        [0.5, 0.5, 1, 1],
        [3, 9, 1e5, 9e5],
        [2e3, 2, 3e3, 7],
    ]
)


def compare_betas(rows, relative):
    """With a rope for each pair, it has the programs of a table's `compare`."""
    a, b, c, d = rows.T
    return pj.compare(pj.Beta(a, b), pj.Beta(c, d), relative=relative, rope=[0.01] * len(a))


def beta_pairs(rows):
    return [(stats.beta(*row[:2]), stats.beta(*row[2:])) for row in rows]


def test_lifts_of_betas(dtype):
    got = compare_betas(BETAS, True)
    assert_read_out(got, beta_pairs(BETAS), True, 0.01, 2e-5 if dtype == np.float32 else 1e-7)
    found = np.array([got.low, got.median, got.high])[:, 0]
    np.testing.assert_allclose(found, [0.1904928, 7.156155, 234.3512], rtol=2e-5)


def test_differences_of_betas_up_to_a_hundred_million_rows():
    """Next to 1 the rates differ by less than floats do, but their mirror images do not."""
    rows = np.array([*BETAS, [1e8, 3, 1e8, 7], [1e7, 9e7, 1.0004e7, 9e7]])
    pairs = beta_pairs([*BETAS, [7, 1e8, 3, 1e8], rows[-1]])
    atol = [2e-5] * 8 + [2e-4]  # one rounding of a shape moves the last chance by 1e-4
    assert_read_out(compare_betas(rows, False), pairs, False, 0.01, atol)


@pytest.mark.logic
def test_far_locations_heavy_tails_and_a_point():
    """The difference of two Cauchy variables is another, whose scale is the sum of theirs."""
    loc, scale = np.array([1e6, 1e6 + 2, 1e6]), np.array([1e-3, 1, 1e-9])
    baseline = pj.StudentT(1, [1e6] * 3, 1e-2)
    got = pj.compare(pj.StudentT(1, loc, scale), baseline, mass=0.9, rope=[1e-2] * 3)
    want = stats.cauchy(loc - 1e6, scale + 1e-2)
    found = np.array([got.median, got.low, got.high], float)
    np.testing.assert_allclose(want.cdf(found).T, [[0.5, 0.05, 0.95]] * 3, atol=2e-5)
    within = want.cdf(1e-2) - want.cdf(-1e-2)
    np.testing.assert_allclose(got.prob_equivalent, within, atol=2e-5)


@pytest.mark.logic
def test_the_ratio_of_gammas_is_a_beta_prime():
    a, c = np.array([0.05, 1, 40, 1e4]), np.array([0.1, 3, 2, 1e4])
    got = pj.compare(pj.Gamma(a, 2), pj.Gamma(c, 3), relative=True, mass=0.8, rope=2)
    want = stats.betaprime(a, c, loc=-1, scale=1.5)
    ends = [want.ppf(level) for level in (0.5, 0.1, 0.9)]
    np.testing.assert_allclose([got.median, got.low, got.high], ends, rtol=3e-4, atol=1e-6)
    np.testing.assert_allclose(got.prob_equivalent, want.cdf(2), atol=1e-5)


@pytest.mark.logic
def test_a_lift_over_a_baseline_of_either_sign(resize):
    resize(members=2**10)  # for the programs of the experiments
    x, y = np.array([[-9, 1, 105, 3, -2], [-10, 0.5, 100, 4, -0.3]])
    p, q = pj.StudentT(np.inf, x, 0.5), pj.StudentT(np.inf, y, 1)
    with pytest.warns(UserWarning, match=r"holds 0 for 2 of 5 members, first \[1\]"):
        got = pj.compare(p, q, relative=True, rope=[0.1] * 5)
    pairs = [(stats.norm(a, 0.5), stats.norm(b, 1)) for a, b in zip(x, y, strict=True)]
    assert_read_out(got, pairs, True, 0.1)


@pytest.mark.logic
def test_a_mixture_against_another_family():
    p = pj.Mixture([0.98, 0.02], pj.LogNormal(np.log([3, 4]), [0.18, 0.005]))
    blend = Blend([0.98, 0.02], stats.lognorm(0.18, 0, 3), stats.lognorm(0.005, 0, 4))
    got = pj.compare(p, pj.Normal(3, 0.05), rope=1)
    assert_read_out(got, [(blend, stats.norm(3, 0.05))], False, 1)


@pytest.mark.logic
def test_the_derivatives():
    def read_out(loc, log_scale):
        got = pj.compare(
            pj.Normal(loc, jax.numpy.exp(log_scale)), pj.Normal(0, np.float32(4)), rope=1
        )
        return got.high + got.median + got.prob_equivalent

    def want(loc, log_scale):
        d = stats.norm(loc, np.hypot(np.exp(log_scale), 4))
        return d.ppf(0.975) + loc + d.cdf(1) - d.cdf(-1)

    slopes = jax.jit(jax.grad(read_out, (0, 1)))
    for at in np.array([[0.0, 1], [1, -14], [2, 3]]):
        steps = 1e-5 * np.eye(2)
        expected = [(want(*at + h) - want(*at - h)) / (2 * h.sum()) for h in steps]
        np.testing.assert_allclose(slopes(*at), expected, rtol=1e-4, atol=1e-5)
    assert np.isnan(slopes(*np.array([0.0, np.inf]))).all()
    assert_plain_float32(read_out, np.float32(0), np.float32(1))


@pytest.mark.logic
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mass": 95}, r"mass must be in \[0, 1\), but mass is 95"),
        ({"rope": [0, -1, 0]}, r"rope must be non-negative and finite, but rope\[1\] is -1"),
        ({"rope": [0, 1]}, r"do not broadcast: rope \(2,\), distribution \(3,\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        pj.compare(pj.Normal([0, 1, 2], 1), pj.Normal(0, 1), **options)
