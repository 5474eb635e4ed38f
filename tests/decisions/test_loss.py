"""`expected_loss`, and the masks and directions that it shares with `prob_best`."""

import jax
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from tests.decisions.references import Blend, expect, loss, student_loss
from tests.tracing import assert_plain_float32


def losses(rows, best="max"):
    return [[loss(row, k, best) for k in range(len(row))] for row in rows]


def test_betas(dtype):
    a = np.array([[380.5, 30.5, 0.5, 0.5], [100, 110, 12, 1e3], [3, 4, 5, 9], [1e7, 1e7, 1e3, 1]])
    b = np.array([[620.5, 220.5, 900.5, 1.5], [900, 890, 88, 9e3], [1e8] * 4, [9e7, 9e7, 1e5, 99]])
    got = pj.expected_loss(pj.Beta(a, b))
    np.testing.assert_allclose(got[0], [0.06099719, 0.3196031, 0.4405621, 0.1911171], rtol=2e-6)
    want = losses([list(map(stats.beta, *row)) for row in zip(a, b, strict=True)])
    # The error is a share of the loss, or a far smaller share of the widest member's spread.
    spread, rtol = stats.beta(a, b).std().max(1, keepdims=True), 2e-5 if dtype == "f4" else 1e-7
    for found in got, pj.expected_loss(pj.Beta(b, a), best="min"):
        np.testing.assert_allclose(found / spread, want / spread, rtol=rtol, atol=rtol / 20)


def test_heavy_tails_far_from_zero(dtype):
    df = np.array([1.1, 1.5, 3, 30, 1, 0.3])
    got = pj.expected_loss(pj.StudentT(df[:, None], [1e6, 1e6], 1e-3))[:, 0]
    want = [*map(student_loss, df[:4]), np.inf, np.inf]
    np.testing.assert_allclose(got * 1e3, want, rtol=1e-4 if dtype == np.float32 else 1e-6)


@pytest.mark.logic
def test_losses_differ_as_the_means_do():
    a, b = np.array([[1.2, 3, 50], [0.9, 3, 50]]), np.array([1, 9, 200])
    got = np.array(pj.expected_loss(pj.InverseGamma(a, b)))
    np.testing.assert_allclose(np.diff(got[0]), -np.diff(b / (a[0] - 1)), rtol=2e-4)
    # A member with no mean costs its rivals without bound, but not itself.
    own = loss([stats.invgamma(a, scale=b) for a, b in zip(a[1], b, strict=True)], 0)
    np.testing.assert_allclose(got[1], [own, np.inf, np.inf], rtol=2e-5)


@pytest.mark.logic
def test_mixtures():
    weights, a = [[0.9, 0.1], [0.3, 0.7]], np.array([[20, 4000], [0.5, 30]])
    b = np.array([[80, 6000], [20, 70]])
    d = pj.Mixture(weights, pj.Beta(a, b))
    x, y = (Blend(w, *map(stats.beta, *ab)) for w, *ab in zip(weights, a, b, strict=True))
    np.testing.assert_allclose(pj.expected_loss(d), losses([[x, y]])[0], rtol=1e-5)
    np.testing.assert_allclose(pj.prob_best(d)[0], expect(x, y.cdf), atol=1e-5)


@pytest.mark.logic
@pytest.mark.parametrize("best", ["max", "min"])
def test_absent_members_take_no_part_whatever_they_hold(best):
    where = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 0]], bool)
    loc = np.array([[0, np.nan, 1], [9, 0, 1e30], [0, 0, 0], [0, np.nan, 0]], np.float32)
    d = pj.Normal(np.zeros((4, 3)), 1)
    d = jax.tree.unflatten(jax.tree.structure(d), [jax.numpy.asarray(loc), d.scale])
    order, nan = slice(None, None, 1 if best == "max" else -1), np.nan
    gap = stats.norm(1, np.sqrt(2))
    chances = [gap.cdf(0), 0, gap.sf(0)][order], [0, 1, 0], [0, 0, 0], [nan, nan, 0]
    np.testing.assert_allclose(pj.prob_best(d, where=where, best=best), chances, atol=1e-5)
    small = 2 * gap.pdf(0) - gap.cdf(0)
    costs = [1 + small, nan, small][order], [nan, 0, nan], [nan] * 3, [nan] * 3
    np.testing.assert_allclose(pj.expected_loss(d, where=where, best=best), costs, atol=1e-5)


@pytest.mark.logic
def test_the_derivatives():
    """That of E[max X] in a location is the member's chance of being best."""

    def first(loc, scale):
        return pj.expected_loss(pj.Normal(loc, scale), where=[1, 1, 0])[0]

    slope = jax.jit(jax.grad(first))
    chance = stats.norm.cdf(1 / 5)
    got = slope(np.array([0, 1, np.nan]), np.array([3.0, 4, -1]))
    np.testing.assert_allclose(got, [-chance, chance, 0], atol=1e-5)
    np.testing.assert_allclose(
        slope(np.array([0, 1e6, 0]), np.full(3, 1e-3)), [-1, 1, 0], atol=1e-5
    )
    assert_plain_float32(first, np.zeros(3), np.ones(3))


@pytest.mark.logic
@pytest.mark.parametrize("decide", [pj.prob_best, pj.expected_loss])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"best": "greatest"}, "best must be 'max' or 'min', but is 'greatest'"),
        ({"where": [0, 2, 1]}, r"where must be 0 or 1, but where\[1\] is 2"),
        ({"where": [True, False]}, r"do not broadcast: d \(3,\), where \(2,\)"),
    ],
)
def test_refusals(decide, options, message):
    with pytest.raises(ValueError, match=message):
        decide(pj.Normal([0, 1, 2], 1), **options)
