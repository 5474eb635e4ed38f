"""prob_greater and prob_best against closed forms."""

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

import prmljax as pj
from tests.oracle import log_uniform
from tests.tracing import assert_plain_float32


@pytest.fixture(autouse=True)
def _short_blocks(resize):
    """Few copies then fill a block, which saves time in unoptimised code."""
    resize(members=2**10)


def tolerance(dtype):
    return 1e-5 if dtype == np.float32 else 1e-9


def test_gaussians_up_to_a_million_times_narrower(dtype):
    narrow, shift = np.array([[1], [0.3], [1e-3], [1e-6]]), np.array([-5, -1, 0, 0.2, 3])
    got = pj.prob_greater(pj.Normal(shift, narrow), pj.Normal(0, 1))
    np.testing.assert_allclose(
        got, special.ndtr(shift / np.hypot(1, narrow)), atol=tolerance(dtype)
    )


def test_gammas_of_any_shape(dtype):
    """Half the mass of the smallest shapes lies below the least float32."""
    rng = np.random.default_rng(0)
    a, c = log_uniform(rng, 5e-3, 1e4, (2, 300)).astype(dtype).astype(float)
    rate = (c / a * np.exp(rng.normal(size=300) * np.sqrt(1 / a + 1 / c).clip(0, 3))).astype(dtype)
    want = special.betainc(c, a, rate.astype(float) / (1 + rate.astype(float)))
    want = np.where(rate > 1, special.betaincc(a, c, 1 / (1 + rate.astype(float))), want)
    got = pj.prob_greater(pj.Gamma(a, 1), pj.Gamma(c, rate))
    np.testing.assert_allclose(got, want, atol=10 * tolerance(dtype))
    got = pj.prob_greater(pj.InverseGamma(c, rate), pj.InverseGamma(a, 1))
    np.testing.assert_allclose(got, want, atol=10 * tolerance(dtype))


def test_betas_against_a_power_law():
    """Against Beta(c, 1), whose cdf is xᶜ, the chance is a moment."""
    a, b, c = np.array([[3, 2e6, 0.01, 1e7, 0.5], [5, 6e6, 0.02, 0.5, 0.5], [2, 1, 0.01, 1e7, 3]])
    want = np.exp(special.betaln(a + c, b) - special.betaln(a, b))
    np.testing.assert_allclose(pj.prob_greater(pj.Beta(a, b), pj.Beta(c, 1)), want, atol=1e-5)


@pytest.mark.logic
def test_two_families():
    cauchy, scale = stats.cauchy(), np.array([1e-3, 1, 50])
    want = [stats.expon(scale=s).expect(cauchy.cdf) for s in scale]
    p, q = pj.Exponential(1 / scale), pj.StudentT(1)
    np.testing.assert_allclose(pj.prob_greater(p, q), want, atol=1e-5)
    assert_plain_float32(pj.prob_greater, p, q)


@pytest.mark.logic
def test_the_best_of_many():
    loc, scale = np.array([[0, 0.5, 1, 0.9], [0, 0, 0, 0]]), np.array([2, 1, 1e-3, 0.1])

    def chance(loc, i):
        def beats_all(z):
            cdfs = special.ndtr((loc[i] + scale[i] * z - loc) / scale)
            return stats.norm.pdf(z) * np.delete(cdfs, i).prod()

        steps = ((loc + np.c_[[-6, 0, 6]] * scale - loc[i]) / scale[i]).ravel().clip(-8, 8)
        return integrate.quad(beats_all, -9, 9, points=steps, limit=200)[0]

    want = [[chance(row, i) for i in range(4)] for row in loc]
    np.testing.assert_allclose(pj.prob_best(pj.Normal(loc, scale)), want, atol=1e-5)
    np.testing.assert_allclose(pj.prob_best(pj.Normal(np.zeros(50), 1)), 0.02, atol=1e-5)
    np.testing.assert_allclose(pj.prob_best(pj.Normal([3], 1)), [1], atol=1e-6)


@pytest.mark.logic
def test_the_gradient():
    slope = jax.jit(jax.grad(lambda a: pj.prob_greater(pj.Beta(a, 1), pj.Beta(2, 1))))(3.0)
    np.testing.assert_allclose(slope, 2 / 25, rtol=1e-4)  # the chance is a / (a + 2)


@pytest.mark.logic
def test_refusals():
    for d in pj.Poisson(1), pj.VonMises(0, 1), pj.Dirichlet([1, 1]):
        with pytest.raises(TypeError, match="continuous distribution on a line"):
            pj.prob_greater(pj.Normal(0, 1), d)
    with pytest.raises(ValueError, match="last batch axis"):
        pj.prob_best(pj.Normal(0, 1))
    unchecked = jax.jit(pj.Normal)(0, np.array([[1, -1, 1, 1], [2, 2, 2, 2]]))
    np.testing.assert_allclose(pj.prob_best(unchecked), [[np.nan] * 4, [0.25] * 4], atol=1e-6)


@pytest.mark.logic
def test_values_that_round_to_one_end_have_no_order():
    def squashed(loc):
        return pj.Transformed(pj.Normal(loc, 2.0), pj.bijectors.Tanh())

    got = pj.prob_greater(squashed([1.0, 12.0, 12.0]), squashed([0.0, 0.0, 10.0]))
    np.testing.assert_allclose(
        got, [*stats.norm.cdf(np.array([1, 12]) / 8**0.5), np.nan], atol=1e-4
    )
    best = pj.prob_best(squashed([[1.0, 0.0], [12.0, 10.0]]))
    np.testing.assert_allclose(best[:, 0], [stats.norm.cdf(8**-0.5), np.nan], atol=1e-4)


def test_an_interval_finer_than_the_error_of_its_levels_is_refused():
    with pytest.raises(ValueError, match=r"mass must be at most 0\.9999 in float32"):
        pj.compare(pj.Normal(1.0, 1.0), pj.Normal(0.0, 2.0), mass=1 - 1e-6)
