"""Quantiles of mixtures whose components differ by many orders of magnitude."""

import numpy as np
from scipy import stats

import prmljax as pj


def test_a_spike_or_a_heavy_tail_of_any_weight():
    """Each level lies between the true tails a few floats to either side of its quantile."""
    pairs = [  # the df, loc and scale of two components
        [[50, 1], [0, 3], [1, 1]],
        [[50, 50], [5, 5], [2**-40, 1]],
        [[1, 4], [0, 2**20], [1, 1]],
    ]
    light = np.array([0.5, 2**-10, 2**-50, 0, 1 - 2**-10])
    # An unused copy of the first component lets the next test share this program.
    weights = np.tile(np.stack([1 - light, light, 0 * light], -1), (len(pairs), 1))
    params = np.repeat(pairs, len(light), 0).swapaxes(0, 1)[..., [0, 1, 0]]
    levels = np.float32([1e-30, 1e-12, 1e-4, 0.02, 0.3, 0.5, 0.9, 1 - 2**-20])[:, None]
    x = np.asarray(pj.Mixture(weights, pj.StudentT(*params)).quantile(levels), float)[..., None]

    step, parts, upper = 32 * np.finfo(np.float32).eps, stats.t(*params), levels > 0.5
    around = np.stack([x - step * abs(x), x + step * abs(x)])
    below, above = ((weights * tail(around)).sum(-1) for tail in (parts.cdf, parts.sf))
    level = np.where(upper, 1 - levels, levels)
    outer, inner = (np.where(upper, above[::-1], below) / level - 1) / (1 - np.log(level))
    np.testing.assert_array_less(np.stack([outer, -inner]), step)


def test_a_search_that_starts_on_a_light_spike_or_ends_beyond_the_floats():
    weights = np.array([[0.4995, 0.001, 0.4995], [0.5, 0.25, 0.25]])
    df, loc = [[50, 50, 50], [0.5, 5, 5]], [[0, 5, 10], [0, 0, 0]]
    params = df, loc, [[1, 1e-7, 2], [1, 1, 1]]
    d = pj.Mixture(np.resize(weights, (15, 3)), pj.StudentT(*np.take(params, np.arange(15) % 2, 1)))
    median, far = np.asarray(d.quantile(np.float32([[0.5], [1e-25]] * 4))).diagonal()[:2]
    np.testing.assert_allclose(weights[0] @ stats.t(*params).cdf(median)[0], 0.5, atol=2e-6)
    assert far == -np.inf
