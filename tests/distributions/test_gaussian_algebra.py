"""Marginals, conditionals and linear-Gaussian models (PRML 2.3.1 to 2.3.3)."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from tests.datasets import table
from tests.tracing import assert_derivatives, assert_plain_float32, blend

RNG = np.random.default_rng(0)
ROOT = RNG.normal(size=(4, 7))
LOC, COVARIANCE, X = RNG.normal(size=4), ROOT @ ROOT.T, RNG.normal(size=(5, 4)) * 2
A, B, NOISE = RNG.normal(size=(3, 2, 4)), np.array([0.5, -1]), np.array([[1, 0.3], [0.3, 0.5]])
KINDS = {
    "gaussian": (pj.MultivariateNormal, stats.multivariate_normal),
    "student": (
        lambda loc, scale: pj.MultivariateStudentT(3.5, loc, scale_matrix=scale),
        lambda loc, scale: stats.multivariate_t(loc, scale, 3.5),
    ),
}
both = pytest.mark.parametrize("kind", KINDS)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)


def reference(kind, indices, x):
    return KINDS[kind][1](LOC[indices], COVARIANCE[np.ix_(indices, indices)]).logpdf(
        x[..., indices]
    )


@pytest.mark.logic
@both
def test_the_joint_is_the_marginal_times_the_conditional(kind):
    d = KINDS[kind][0](LOC, COVARIANCE)
    known = reference(kind, [3, 1], X)
    close(d.marginal([-1, 1]).log_prob(X[:, [3, 1]]), known)
    rest = d.condition([3, 1], X[:, [3, 1]])
    assert (rest.batch_shape, rest.event_shape) == ((5,), (2,))
    close(rest.log_prob(X[:, [0, 2]]), reference(kind, [0, 1, 2, 3], X) - known)
    chex.assert_trees_all_equal(d.condition(2, 0.5), d.condition([2], [0.5]))


@pytest.mark.logic
@both
def test_a_traced_mask_integrates_out_the_rest(kind):
    mask = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [1, 0, 0, 0], [1, 1, 0, 1], [0, 0, 0, 0]], bool)
    d, gaps = KINDS[kind][0](LOC, COVARIANCE), np.where(mask, X, np.nan)
    want = [reference(kind, np.flatnonzero(m), x) for m, x in zip(mask[:4], X, strict=False)]
    close(jax.jit(d.log_prob)(gaps, observed=mask), [*want, 0])
    slopes = jax.jit(jax.grad(lambda d, x: d.log_prob(x, observed=mask).sum(), (0, 1)))(d, gaps)
    chex.assert_tree_all_finite(jax.device_get(slopes))
    assert np.isnan(d.log_prob(gaps[1], observed=mask[0]))


@pytest.mark.logic
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d.marginal([1, -3]), ValueError, "must not repeat"),
        (lambda d: d.condition([0, 4], [0, 0]), IndexError, "index 4 is out of bounds"),
        (lambda d: d.marginal([]), ValueError, "at least one coordinate"),
        (lambda d: d.marginal([0.5]), ValueError, "list of integers"),
        (lambda d: d.condition(range(4), LOC), ValueError, "leave at least one"),
        (lambda d: d.condition([0, 1], [0]), ValueError, r"values must end in the shape \(2,\)"),
        (lambda d: d.condition([0], [np.nan]), ValueError, r"values\[0\] is nan"),
        (lambda d: jax.jit(d.marginal)([0]), TypeError, "cannot be traced"),
        (lambda d: d.log_prob(LOC, observed=[0, 1, 2, 3]), ValueError, "observed must be 0 or 1"),
        (lambda d: pj.LinearGaussian(A, covariance=[[1, 2], [2, 1]]), ValueError, "positive def"),
        (lambda d: pj.LinearGaussian(A, B, covariance=np.eye(3)), ValueError, "has 3 rows"),
        (lambda d: pj.LinearGaussian(NOISE, precision=NOISE).joint(d), ValueError, "2 columns"),
        (
            lambda d: pj.LinearGaussian(A, precision=NOISE).posterior(d, LOC),
            ValueError,
            "2 entries",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(pj.MultivariateNormal(LOC, COVARIANCE))


@pytest.mark.logic
def test_completing_the_square():
    precision = np.linalg.inv(COVARIANCE)
    d = pj.MultivariateNormal.from_quadratic(lambda x: 7 - (x - LOC) @ precision @ (x - LOC) / 2, X)
    close(d.loc, [LOC] * 5)
    close(d.covariance, [COVARIANCE] * 5)
    with pytest.raises(ValueError, match="precision must be a symmetric, positive definite"):
        pj.MultivariateNormal.from_quadratic(lambda x: x @ x, LOC)


@pytest.mark.logic
def test_a_batch_of_rectangular_models_against_the_textbook():
    prior, sensor = (
        pj.MultivariateNormal(LOC, COVARIANCE),
        pj.LinearGaussian(A, B, covariance=NOISE),
    )
    y, weight = np.array([1.0, 2.0]), A.mT @ np.linalg.inv(NOISE)
    spread = np.linalg.inv(np.linalg.inv(COVARIANCE) + weight @ A)
    pull = weight @ (y - B) + np.linalg.solve(COVARIANCE, LOC)
    marginal, posterior = sensor.marginal(prior), sensor.posterior(prior, y)
    close(marginal.loc, A @ LOC + B)
    close(marginal.covariance, NOISE + A @ COVARIANCE @ A.mT)
    close(posterior.covariance, spread)
    close(posterior.loc, np.einsum("bij,bj->bi", spread, pull))
    joint = prior.log_prob(X[0]) + sensor(X[0]).log_prob(y)
    close(sensor.joint(prior).log_prob([*X[0], *y]), joint)
    close(sensor[1](X[0]).loc, A[1] @ X[0] + B)
    assert_plain_float32(lambda s, p: (s.posterior(p, y.tolist()), s.marginal(p)), sensor, prior)


@pytest.mark.logic
def test_derivatives_match_differences(x64):
    def f(t):
        prior = pj.MultivariateNormal(LOC + t, COVARIANCE + t * np.eye(4))
        sensor = pj.LinearGaussian(A + t, B - t, precision=NOISE * (1 + t))
        return blend(sensor.posterior(prior, B * t).condition([1], t[None] + 1))

    assert_derivatives(jax.jit(f), second_order=True)


def kalman(state, motion, sensor, ys):
    def step(state, y):
        filtered = sensor.posterior(state, y)
        return motion.marginal(filtered), (sensor.marginal(state).log_prob(y), filtered)

    return jax.lax.scan(step, state, ys)[1]


def test_the_nile_under_a_vague_prior():
    """Durbin and Koopman's local level, given the first year."""
    flow = table("datasets", "Nile")["value"].to_numpy(np.float32)[:, None]

    def log_likelihood(variances, vague):
        sensor, motion = (pj.LinearGaussian([[1]], covariance=[[v]]) for v in variances)
        return kalman(pj.MultivariateNormal([0], [[vague]]), motion, sensor, flow)[0][1:].sum()

    both = jax.jit(jax.value_and_grad(log_likelihood))
    for vague in 1e12, 1e24:
        value, slope = both(jnp.array([15099, 1469.1]), vague)
        np.testing.assert_allclose(value, -632.5456, atol=1e-3)
        np.testing.assert_allclose(slope, 0, atol=1e-6)  # these variances are the maximum
        assert (both(jnp.array([5e3, 5e2]), vague)[1] > 1e-3).all()


def test_ten_thousand_steps_stay_positive_definite():
    """Position is seen almost exactly, and acceleration hardly changes."""
    dynamics, drift = np.array([[1, 1, 0.5], [0, 1, 1], [0, 0, 1]]), np.diag([1e-6, 1e-5, 1e-4])
    motion = pj.LinearGaussian(dynamics, scale_tril=drift)
    sensor = pj.LinearGaussian(np.eye(1, 3), scale_tril=[[0.01]])
    factor, want = 1e5 * np.eye(3), []
    start = pj.MultivariateNormal([0, 0, 0], scale_tril=factor)
    got = kalman(start, motion, sensor, np.zeros((10_000, 1), np.float32))[1].scale_tril
    for _ in range(10_000):  # the square-root filter in float64, by LAPACK's QR
        joint = np.c_[factor[[0, 0, 1, 2]], [0.01, 0, 0, 0]]
        filtered = np.linalg.qr(joint.T, "r").T[1:, 1:]
        factor = np.linalg.qr(np.c_[dynamics @ filtered, drift].T, "r").T
        want.append(abs(filtered.diagonal()))
    diagonals = np.diagonal(np.asarray(got), axis1=1, axis2=2)
    assert (diagonals > 0).all()
    np.testing.assert_allclose(diagonals[2:], want[2:], rtol=1e-4)
