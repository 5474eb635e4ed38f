"""Maximum likelihood one row at a time."""

import numpy as np
import pytest
from scipy import stats

import prmljax as pj

RNG = np.random.default_rng
pytestmark = pytest.mark.logic


def test_the_default_equals_the_batch_estimate_after_every_row():
    x = (1e4 + RNG(0).normal(size=(500, 2)) @ [[1, 0.5], [0, 2]]).astype("f4").astype(float)
    result = pj.sequential_mle(pj.MultivariateNormal([0, 0], np.eye(2)), x)
    assert result.converged
    assert np.isnan(result.history.covariance[:2]).all()
    for n in 20, 500:
        np.testing.assert_allclose(result.history.loc[n - 1], x[:n].mean(0), rtol=1e-7)
        want = np.cov(x[:n].T, ddof=0)
        np.testing.assert_allclose(result.history.covariance[n - 1], want, rtol=1e-4)

    x = RNG(0).gamma(1e4, 0.1, 500)
    shape, _, scale = stats.gamma.fit(x, floc=0)
    found = pj.sequential_mle(pj.Gamma(1, 1), x).value
    np.testing.assert_allclose([found.concentration, found.rate], [shape, 1 / scale], rtol=1e-4)


def test_the_raw_score_with_steps_of_variance_over_n_is_the_running_mean():
    x = RNG(0).normal(5, 3, 200)
    options = {"fisher": False, "frozen": ("scale",)}
    result = pj.sequential_mle(pj.Normal(0, 3), x, pj.PowerSchedule(9), **options)
    np.testing.assert_allclose(result.history.loc, x.cumsum() / np.arange(1, 201), rtol=1e-6)
    np.testing.assert_array_equal(result.history.scale, 3)


def test_a_long_run_keeps_moving():
    found = pj.sequential_mle(pj.Normal(0, 1), np.repeat([100, 101], 10**6)).value
    assert found.loc == 100.5
    assert abs(found.scale - 0.5) < np.spacing(np.float32(100)) / 2  # the rounding of the data


def test_bad_input_names_its_cause():
    with pytest.raises(TypeError, match="StudentT is not an exponential family; pass fisher=False"):
        pj.sequential_mle(pj.StudentT(3), [1, 2])
    with pytest.raises(ValueError, match=r"x\[1\] is -2"):
        pj.sequential_mle(pj.Poisson(3), [1, -2])
    with pytest.raises(ValueError, match="mu"):
        pj.sequential_mle(pj.Normal(0, 1), [1, 2], frozen=("mu",))
