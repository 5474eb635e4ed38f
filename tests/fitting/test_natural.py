"""Natural gradients over pytrees, and of random losses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import prmljax as pj

pytestmark = pytest.mark.logic


def test_a_mean_field_reaches_the_factors_of_prml_10_1_3():
    x = np.array([1.0, 2.5, 0.5, 4.0, 2.0], np.float32)

    def loss(q):
        (mean,), precision = q["mean"], q["precision"]
        log, expected = precision.mean_params
        squares = ((x - mean.mean) ** 2 + mean.variance).sum()
        return (
            expected * squares / 2 - (len(x) / 2 - 1) * log - mean.entropy() - precision.entropy()
        )

    init = {"mean": [pj.Normal(0, 1)], "precision": pj.Gamma(1, 1)}
    result = pj.natural_gradient(loss, init, learning_rate=optax.constant_schedule(0.7), steps=200)
    (mean,), precision = result.value["mean"], result.value["precision"]
    assert result.converged
    wanted = [x.mean(), x.var(ddof=1) / 5, 1 / x.var(ddof=1)]
    np.testing.assert_allclose([mean.loc, mean.variance, precision.mean], wanted, 2e-3)


def test_a_random_loss_converges_only_once_it_has_arrived():
    def loss(q, key):
        return (
            -pj.Normal(jnp.array([3.0, -1.0]), 0.5).log_prob(q.sample(key, 8)).sum(1).mean()
            - q.entropy()
        )

    init, options = pj.Independent(pj.Normal([0, 0], 1)), {"key": jax.random.key(0), "steps": 400}
    result = pj.natural_gradient(loss, init, learning_rate=0.02, **options)
    assert result.converged
    assert result.steps == 400
    np.testing.assert_allclose(jax.tree.leaves(result.value), [[3, -1], [0.5, 0.5]], atol=0.06)
    with pytest.warns(UserWarning, match="mean gradient is still far from 0"):
        assert not pj.natural_gradient(loss, init, learning_rate=1e-4, **options).converged


def test_a_leaf_of_another_kind_is_named():
    with pytest.raises(TypeError, match=r"StudentT is not an exponential family, at init\['b'\]"):
        pj.natural_gradient(
            sum, {"a": pj.Normal(0, 1), "b": pj.StudentT(3, 0, 1)}, learning_rate=1, steps=1
        )
