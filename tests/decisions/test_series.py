"""Members go through series where those hold, and through their true cdfs elsewhere."""

import functools

import jax
import numpy as np
import pytest
from scipy import special, stats

import prmljax as pj
from prmljax.decisions.series import series
from tests.decisions.references import expect, loss
from tests.oracle import log_uniform
from tests.tracing import compilations


def test_a_series_that_says_it_holds_does(dtype):
    rng = np.random.default_rng(0)
    a, b = log_uniform(rng, 0.02, 1e4, (2, 400)).astype(dtype).astype(float)
    found = jax.jit(series)(pj.Beta(a, b))
    t = np.linspace(-12, 12, 97)[:, None] * np.asarray(found.width)
    logit = t + np.log(a / b)
    below = special.betainc(a, b, special.expit(logit))
    want = np.where(logit < 0, below, special.betaincc(b, a, special.expit(-logit)))
    error, ok = abs(np.asarray(found.below(t.astype(dtype))) - want).max(0), np.asarray(found.ok)
    assert error[ok].max() < (1e-5 if dtype == np.float32 else 1e-8) < error[~ok].max()
    assert ok[np.minimum(a, b) >= 1].mean() > 0.95


@pytest.mark.logic
def test_a_light_and_narrow_component_between_the_nodes_is_not_lost():
    p = pj.Mixture([0.9999, 0.0001], pj.Normal([0, 2.03], [1, 1e-4]))
    want = 0.9999 * 0.5 + 0.0001 * special.ndtr(2.03)
    np.testing.assert_allclose(pj.prob_greater(p, pj.Normal(0, 1)), want, atol=2e-6)


@pytest.mark.logic
def test_hard_members_among_ordinary_ones_at_any_size():
    """One experiment in seven is too skewed for a series, and some lack a variant."""
    loc, rope = np.log([1, 0.8, 10]), np.array([0.1, 0.2])

    def read_out(scale, where):
        d = pj.LogNormal(loc, scale[:, None])
        lift = pj.compare(d[:, 1:], d[:, :1], relative=True, mass=0.5, rope=rope)
        lift = lift.median, lift.low, lift.high, lift.prob_greater, lift.prob_equivalent
        return lift, pj.prob_best(d, where=where), pj.expected_loss(d, where=where, best="min")

    def experiments(count):
        where = np.arange(3 * count).reshape(-1, 3) % 5 > 0
        return np.where(np.arange(count) % 7, 0.16, 2).astype(np.float32), where

    @functools.cache
    def decisions(scale, *where):
        members = [stats.lognorm(scale, scale=np.exp(x)) for x in loc[list(where)]]
        want = np.array([[0.0] * 3, [np.nan] * 3])
        for k, place in enumerate(np.flatnonzero(where)):
            rivals = members[:k] + members[k + 1 :]
            best = expect(members[k], lambda x, r=rivals: np.prod([d.cdf(x) for d in r], 0))
            want[:, place] = best, loss(members, k, "min")
        return want

    scale, where = experiments(45)
    assert np.array_equal(jax.jit(series)(pj.LogNormal(0, scale)).ok, scale < 1)
    read_out(*experiments(40))
    with compilations() as seen:
        found = read_out(scale, where)
    assert not seen
    ratio = stats.lognorm(2**0.5 * scale[:, None], -1, np.exp(loc[1:]))
    lifts = [*map(ratio.ppf, (0.5, 0.25, 0.75)), ratio.sf(0), ratio.cdf(rope) - ratio.cdf(-rope)]
    want = np.stack([decisions(s, *mask) for s, mask in zip(scale.tolist(), where, strict=True)], 1)
    for lift, *others in found, jax.jit(read_out)(scale, where):
        np.testing.assert_allclose(lift, lifts, rtol=3e-4, atol=2e-5)
        np.testing.assert_allclose(others, want, rtol=3e-4, atol=2e-5)


@pytest.mark.logic
def test_gammas_of_tiny_shapes():
    """The first's share of their sum is a Beta, and is independent of the sum."""
    a, b = np.array([0.02, 0.02, 40]), np.array([0.05, 40, 38])
    d = pj.Gamma(np.stack([a, b], 1), 1)
    second = special.betainc(a, b, 0.5)
    np.testing.assert_allclose(pj.prob_best(d)[:, 1], second, rtol=3e-4, atol=2e-5)
    shortfall = (a + b) * second - 2 * a * special.betainc(a + 1, b, 0.5)
    np.testing.assert_allclose(pj.expected_loss(d)[:, 0], shortfall, rtol=3e-4, atol=2e-5)
