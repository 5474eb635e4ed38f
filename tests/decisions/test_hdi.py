"""Highest-density intervals."""

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import optimize, stats

import prmljax as pj
from tests.decisions.references import Blend, shortest
from tests.extend.outside import Kumaraswamy
from tests.tracing import assert_plain_float32


def assert_ends(got, want, dtype):
    """To a share of the width, and a few roundings of the ends."""
    (low, high), eps = np.asarray(want), np.finfo(dtype).eps
    slack = 200 * eps * (high - low) + 4 * eps * np.maximum(abs(low), abs(high))
    np.testing.assert_array_less(abs(np.asarray(got) - want).max(0), slack)


@mp.workdps(40)
def shortest_of_beta(a, b, mass):
    """A step of Newton's method mends SciPy's quantiles, which lose digits for huge shapes."""
    a, b, low, high = map(mp.mpf, (a, b, *shortest(stats.beta(a, b), mass)))
    log_scale = mp.log(mp.beta(a, b))

    def density(x):
        return mp.exp((a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - log_scale)

    slopes = [(a - 1) / x - (b - 1) / (1 - x) for x in (low, high)]
    jacobian = [[slopes[0], -slopes[1]], [-density(low), density(high)]]
    misses = [mp.log(density(low) / density(high)), mp.quad(density, [low, high]) - mass]
    step = mp.lu_solve(jacobian, misses)
    return float(low - step[0]), float(high - step[1])


def test_betas(dtype):
    """Ordinary, narrow, next to 1, and with a peak that nearly touches an end."""
    a, b = np.array([[3, 1e7, 2e6, 1.5, 40], [9, 9e7, 3, 1e8, 1.25]])
    masses = 0.95, 0.5, 0.05
    want = [[shortest_of_beta(*ab, m) for ab in zip(a, b, strict=True)] for m in masses]
    got, want = np.stack([pj.Beta(a, b).hdi(m) for m in masses], 1), np.moveaxis(want, -1, 0)
    assert_ends(got[:, :2], want[:, :2], dtype)
    # The ends of a short interval differ little in density wherever it lies.
    np.testing.assert_allclose(got[:, 2], want[:, 2], rtol=400 * np.finfo(dtype).eps)


def test_betas_with_no_inner_peak(dtype):
    low, high = pj.Beta([1, 41, 0.5, 1, 0.5, 0.3], [41, 1, 900.5, 1, 0.5, 0.9]).hdi()
    singular = stats.beta(0.5, 900.5).ppf(0.95)
    np.testing.assert_allclose(low, [0, 1 - 0.07046112, 0, 0.025, np.nan, np.nan], rtol=2e-6)
    np.testing.assert_allclose(high, [0.07046112, 1, singular, 0.975, np.nan, np.nan], rtol=2e-6)


def test_an_end_next_to_zero_keeps_its_digits(dtype):
    np.testing.assert_allclose(pj.Gamma(1.25, 1).hdi(), [3.326088e-6, 3.464041], rtol=1e-5)
    np.testing.assert_allclose(pj.Gamma(3, 1).hdi(0.0), [2, 2], rtol=1e-3)
    np.testing.assert_array_equal(pj.Gamma(3, 1).hdi(1.0), [0, np.inf])


@pytest.mark.logic
@pytest.mark.parametrize(
    ("d", "want"),
    [
        (lambda: pj.InverseGamma(0.7, 3), lambda: shortest(stats.invgamma(0.7, scale=3), 0.9)),
        (lambda: pj.Lomax(0.5, 2), lambda: (0, stats.lomax(0.5, scale=2).ppf(0.9))),
        (lambda: pj.StudentT(1, 1e6, 10), lambda: stats.cauchy(1e6, 10).interval(0.9)),
        (lambda: pj.Laplace(1e6, 1e-3), lambda: stats.laplace(1e6, 1e-3).interval(0.9)),
        (lambda: Kumaraswamy(1, 5), lambda: (0, stats.beta(1, 5).ppf(0.9))),
        (lambda: pj.Histogram([0, 1, 2, 4], [3, 6.5, 0.5]), lambda: (1 / 6, 2)),
    ],
)
def test_other_families(d, want):
    assert_ends(d().hdi(0.9), want(), np.float32)


@pytest.mark.logic
def test_a_mixture_has_one_only_while_its_highest_densities_are_an_interval():
    loc, scale = [[0, 1.5], [0, 9], [0, 9], [0, 3], [0, 9]], [[1, 2], [1, 1], [1, 0.1], [1, 1e-3]]
    weights = [[0.7, 0.3], [0.5, 0.5], [0.7, 0.3], [0.999, 0.001], [1, 0]]
    d = pj.Mixture(weights, pj.Normal(loc, [*scale, [1, 1]]))
    got = np.array(d.hdi([0.9, 0.9, 0.1, 0.9, 0.9])).T
    skewed = Blend([0.7, 0.3], stats.norm(), stats.norm(1.5, 2))
    first = optimize.fsolve(
        lambda x: [np.diff(skewed.cdf(x))[0] - 0.9, np.diff(skewed.pdf(x))[0]], [-2, 3]
    )
    none = [np.nan, np.nan]
    want = [first, none, stats.norm(9, 0.1).interval(1 / 3), none, stats.norm.interval(0.9)]
    np.testing.assert_allclose(got, want, rtol=1e-5)


@pytest.mark.logic
def test_a_mixture_with_a_singular_component():
    low, high = pj.Mixture([0.6, 0.4], pj.Beta([0.5, 1], [200, 20])).hdi()
    both = Blend([0.6, 0.4], stats.beta(0.5, 200), stats.beta(1, 20))
    np.testing.assert_allclose([low, both.cdf(float(high))], [0, 0.95], rtol=1e-6)


@pytest.mark.logic
def test_the_derivatives():
    def ends(a):
        return jax.numpy.stack(pj.Weibull(a, 2).hdi(0.9))

    def want(a):
        return np.array(shortest(stats.weibull_min(a, scale=2), 0.9))

    slope = jax.jit(jax.jacrev(ends))
    np.testing.assert_allclose(slope(3.0), (want(3.0001) - want(2.9999)) / 2e-4, rtol=1e-4)
    at_zero = np.diff(stats.weibull_min([0.4999, 0.5001], scale=2).ppf(0.9))[0] / 2e-4
    np.testing.assert_allclose(slope(0.5), [0, at_zero], rtol=1e-4)
    assert np.isnan(slope(-1.0)).all()
    assert_plain_float32(ends, np.float32(3))


@pytest.mark.logic
def test_refusals():
    with pytest.raises(TypeError, match="continuous scalars, unlike this Poisson; use `interval`"):
        pj.Poisson(3).hdi()
    with pytest.raises(ValueError, match="mass must be between 0 and 1, but mass is 95"):
        pj.Gamma(3, 1).hdi(95)
