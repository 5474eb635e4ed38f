"""Stochastic approximation (PRML 2.3.5)."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import prmljax as pj

X = np.random.default_rng(0).normal(3, 2, 50_000).astype(np.float32)


def test_the_gaussian_score_gives_the_running_mean_step_for_step():
    result = pj.robbins_monro(lambda mean, x: (mean - x) / 4, -7, X, pj.PowerSchedule(4))
    running = X.cumsum(dtype=float) / np.arange(1, len(X) + 1)
    np.testing.assert_allclose(result.history, running, rtol=1e-6)
    assert result.converged
    assert result.steps == len(X)


def test_a_quantile_with_polyak_averaging():
    def observe(q, x):
        return jnp.where(x <= q, 0.1, -0.9)

    plain, averaged = (
        pj.robbins_monro(observe, 0, X, pj.PowerSchedule(3, 0.6), average=average)
        for average in (False, True)
    )
    np.testing.assert_allclose(averaged.value, np.mean(plain.history, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(averaged.value, stats.norm(3, 2).ppf(0.9), atol=0.05)
    assert averaged.loss < 0.01


@pytest.mark.logic
def test_a_nonlinear_root_of_a_pytree_from_keys():
    def observe(theta, key):
        noise = jax.random.normal(key, (2,))
        return {
            "a": theta["a"] ** 3 - 8 + noise[0],
            "b": jnp.exp(theta["b"]) - theta["a"] + noise[1],
        }

    keys, schedule = jax.random.split(jax.random.key(0), 20_000), pj.PowerSchedule(1, offset=20)
    root = pj.robbins_monro(observe, {"a": 1.0, "b": 0.0}, keys, schedule).value
    np.testing.assert_allclose([root["a"], root["b"]], [2, np.log(2)], atol=0.02)


def test_late_small_steps_are_not_rounded_away(dtype):
    xs = np.repeat([100.0, 101.0], 10**6)
    with pytest.warns(UserWarning, match="still far from 0"):
        result = pj.robbins_monro(lambda mean, x: mean - x, 0, xs, pj.PowerSchedule(1))
    np.testing.assert_allclose(result.value, 100.5, rtol=2e-7)


@pytest.mark.logic
@pytest.mark.filterwarnings("ignore:robbins_monro. step 3 gave NaN")
def test_a_nan_ends_at_the_last_good_value():
    result = pj.robbins_monro(lambda m, x: m - x, 0, [1, 3, np.nan, 5], lambda n: 1 / n)
    assert (result.value, result.steps, result.converged) == (2, 2, False)
    np.testing.assert_array_equal(result.history, [1, 2, np.nan, np.nan])


@pytest.mark.logic
def test_it_maps_and_differentiates():
    def mean(xs):
        return pj.robbins_monro(lambda m, x: m - x, 0, xs, pj.PowerSchedule(1)).value

    np.testing.assert_allclose(jax.vmap(jax.grad(mean))(X[:12].reshape(3, 4)), 0.25, rtol=1e-6)


@pytest.mark.logic
@pytest.mark.parametrize(("power", "failure"), [(0, "α → 0"), (0.5, "Σα² < ∞"), (1.1, "Σα = ∞")])
def test_a_schedule_names_the_condition_that_fails(power, failure):
    with pytest.raises(ValueError, match=f"{failure} fails"):
        pj.PowerSchedule(1, power)
    assert np.isnan(jax.jit(lambda power: pj.PowerSchedule(1, power)(3))(power))
