"""Mixtures learned as priors."""

import chex
import jax
import numpy as np
import pytest

import prmljax as pj
from tests.fitting.mixture_sweep import FAMILIES, KINDS, least_loss, loss_of, shortfalls, table
from tests.tracing import assert_derivatives

pytestmark = pytest.mark.logic
NORMAL = FAMILIES["Normal"]


@pytest.mark.parametrize("name", ["Beta", "Normal"])
def test_awkward_segments_reach_the_best_of_many_starts(name):
    short, result = shortfalls(FAMILIES[name], 2, range(len(KINDS)), starts=8)
    assert short.max() < 0.05
    assert result.value.batch_shape == (len(KINDS),)
    assert (result.value.weights[:, 0] >= 0.5).all()
    assert result.converged.sum() >= 4


def test_a_large_sorted_table_with_a_rare_component():
    """Its starts are compared on a sample, in which the rare members must have a place."""
    rng = np.random.default_rng(0)
    n = np.exp(rng.uniform(0, 4, 20_000))
    effects = np.r_[rng.normal(0, 0.5, 9000), rng.normal(6, 1, 100), rng.normal(0, 0.5, 10_900)]
    y = np.float32(rng.normal(effects, n**-0.5)).astype(float)
    model = NORMAL.model(y, n).with_prior(pj.Normal(0, 1))
    result = pj.empirical_bayes(model, num_components=2)
    assert result.converged
    np.testing.assert_allclose(result.value.weights, [0.995, 0.005], atol=2e-4)
    assert loss_of(result.value, NORMAL, y, n) < least_loss(NORMAL, 2, y, n, starts=2) + 0.05
    shrunk = model.with_prior(result.value)
    np.testing.assert_allclose(-result.loss, np.sum(shrunk.log_evidence(), dtype=float), rtol=1e-5)
    low, high = shrunk.posterior().interval(0.9)
    assert abs(np.mean((np.asarray(low) < effects) & (effects < np.asarray(high))) - 0.9) < 0.01
    chex.assert_trees_all_close(
        pj.empirical_bayes(shrunk, num_components=1).value.components[0],
        pj.empirical_bayes(model).value,
    )


def test_null_effects_make_a_component_a_point_and_a_centre_can_be_frozen():
    rng = np.random.default_rng(1)
    y = np.r_[np.linspace(-1, 1, 300), rng.normal(0, 5, 100)]
    model = pj.NormalMeanModel(pj.Normal(0, 1), 1).update(y[None])
    with pytest.warns(UserWarning, match="a component narrows along scale"):
        result = pj.empirical_bayes(model, num_components=2, frozen=("loc",))
    assert not result.converged
    assert result.value.components.loc.tolist() == [0, 0]
    assert result.value.components.scale[0] < 0.01
    assert 4 < result.value.components.scale[1] < 7
    with pytest.raises(ValueError, match="frozen takes its values from one plain prior"):
        pj.empirical_bayes(model.with_prior(result.value), frozen=("loc",))


def test_its_derivatives_match_differences(x64):
    y, n = table(NORMAL, 2, 0)
    push = np.random.default_rng(0).normal(size=len(y))

    @jax.jit
    def f(t):
        result = pj.empirical_bayes(NORMAL.model(y + t * push, n), num_components=2)
        return result.value.weights[0] + result.value.components.scale.sum() + result.loss / 100

    assert_derivatives(f, second_order=False)
