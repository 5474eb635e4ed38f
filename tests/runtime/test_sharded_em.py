"""Mixtures of rows that are spread over devices."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from scipy import stats

import prmljax as pj
from tests.runtime.devices import each_kind_of_axis, is_split, mesh_of, place, traffic

pytestmark = pytest.mark.logic

CENTRES = np.array([[-6.0, 0], [0, 6], [6, 0]])


def clusters(rows):
    """In order, so that no device sees them all. Rows of weight 0 hold NaN."""
    x = CENTRES[np.arange(rows) * 3 // rows] + np.random.default_rng(0).normal(size=(rows, 2))
    weights = np.arange(rows, dtype=np.float32) % 5
    return np.where(weights[:, None] > 0, x, np.nan).astype(np.float32), weights


@each_kind_of_axis
def test_em_moves_statistics_and_a_fixed_sample(kind):
    x, weights = clusters(2**18)  # so that each device loops over blocks
    start = pj.Mixture(np.full(3, 1 / 3), pj.MultivariateNormal(CENTRES / 2, 9 * np.eye(2)))

    def step(x, weights):
        found = pj.em(start, x, weights=weights, steps=1).value
        return found, found.responsibilities(x)

    rows = place((x, weights), mesh_of(kind), "d")
    run = jax.jit(step).lower(*rows).compile()
    found, responsibilities = run(*rows)
    assert is_split(responsibilities)
    assert traffic(run)[-1] <= 4 * 512  # the rows that set the floor on a scale

    x, weights = x[weights > 0].astype(float), weights[weights > 0]
    mass = np.array([stats.multivariate_normal.pdf(x, centre / 2, 9) for centre in CENTRES])
    mass *= weights / mass.sum(0)
    means = [np.average(x, 0, own) for own in mass]
    covariances = [np.cov(x.T, aweights=own, ddof=0) for own in mass]
    np.testing.assert_allclose(found.weights, mass.sum(1) / mass.sum(), rtol=2e-6)
    np.testing.assert_allclose(found.components.loc, means, atol=1e-5)
    np.testing.assert_allclose(found.components.covariance, covariances, atol=2e-5)


def test_a_mixture_is_fitted_from_scratch():
    mesh = mesh_of(AxisType.Explicit)
    fit = partial(pj.Mixture.fit, family=pj.Normal, num_components=3, key=jax.random.key(0))
    x, weights = place(clusters(12_000), mesh, "d")  # more rows than the starts look at
    loc = np.asarray(fit(x, weights=weights).components.base.loc)
    np.testing.assert_allclose(loc[loc[:, 0].argsort()], CENTRES, atol=0.06)
    few = jax.jit(fit).trace(place(np.ones((40, 2), np.float32), mesh, "d")).out_info
    assert not any(few.weights.sharding.spec)
