"""The Weibull and the log-normal, where their textbook formulas fail in floats."""

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats

import prmljax as pj


def test_far_tails(dtype):
    eps, levels = np.finfo(dtype).eps, np.array([1e-30, 1e-6, 0.3], dtype)
    x = np.array([1e-30, 1e-3, 1.5, 2, 40, 1e9], dtype)
    hazards = [(mp.mpf(float(v)) / 2) ** 2.5 for v in x]
    d = pj.Weibull(2.5, 2.0)
    np.testing.assert_allclose(d.log_sf(x[1:]), np.array(hazards[1:], float) * -1, rtol=64 * eps)
    below = [float(mp.log(-mp.expm1(-h))) for h in hazards]
    np.testing.assert_allclose(d.log_cdf(x), below, rtol=8 * eps)
    want = [float(2 * (-mp.log1p(-float(p))) ** (1 / mp.mpf(2.5))) for p in levels]
    np.testing.assert_allclose(d.quantile(levels), want, rtol=64 * eps)

    d, z = pj.LogNormal(1.0, 0.5), [(mp.log(float(v)) - 1) * 2 for v in x]
    np.testing.assert_allclose(
        d.log_cdf(x[:4]), [float(mp.log(mp.ncdf(t))) for t in z[:4]], 16 * eps
    )
    np.testing.assert_allclose(
        d.log_sf(x[4:]), [float(mp.log(mp.ncdf(-t))) for t in z[4:]], 16 * eps
    )
    np.testing.assert_allclose(
        d.quantile(levels), np.exp(stats.norm(1, 0.5).ppf(levels.astype(float))), 32 * eps
    )


def test_a_weibulls_spread_does_not_cancel(dtype):
    k = np.array([0.125, 0.75, 1.5, 2.5, 40, 1e4, 1e8], dtype)
    with mp.workdps(50):
        moments = [[mp.gamma(1 + n / mp.mpf(float(v))) for n in (1, 2)] for v in k]
        want = np.array([[3 * m, 3 * mp.sqrt(s - m * m)] for m, s in moments], float)
    d = pj.Weibull(k, 3.0)
    np.testing.assert_allclose(np.c_[d.mean, d.std], want, rtol=64 * np.finfo(dtype).eps)


@pytest.mark.logic
def test_a_weibull_at_zero():
    d = pj.Weibull([0.5, 1, 2], 4.0)
    np.testing.assert_allclose(d.prob(0.0), [np.inf, 0.25, 0], rtol=1e-6)
    np.testing.assert_array_equal(d.cdf(0.0), 0)
    assert jax.grad(d[1].cdf)(0.0) == 0.25
    assert np.isfinite(jax.tree.leaves(jax.grad(lambda d: d.log_sf(0.0).sum())(d))).all()


@pytest.mark.logic
def test_comparisons_of_members_wider_than_the_floats():
    """The least of Weibulls of one k goes by their rates λ⁻ᵏ."""
    k = np.array([0.02, 3, 1e4])
    found = pj.prob_greater(pj.Weibull(k, 1 + 2**-13), pj.Weibull(k, 1.0))
    np.testing.assert_allclose(found, special.expit(k * np.log1p(2**-13)), atol=1e-5)
    found = pj.prob_greater(pj.LogNormal(50.0, 300.0), pj.LogNormal(0.0, 400.0))
    np.testing.assert_allclose(found, stats.norm.cdf(0.1), atol=1e-5)
