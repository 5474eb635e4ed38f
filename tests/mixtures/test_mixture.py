"""Mixtures, and fitting them by EM."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import prmljax as pj
from tests.datasets import table
from tests.tracing import assert_derivatives, assert_plain_float32, blend, equations

KEY, RNG = jax.random.key(0), np.random.default_rng
ROWS = 272  # as many as Old Faithful has


@pytest.mark.logic
def test_moments_tails_and_responsibilities_match_scipy():
    weights, parts = np.array([0.2, 0.8]), stats.gamma([2, 30], scale=[1, 0.5])
    d, x = pj.Mixture(weights, pj.Gamma([2, 30], [1, 2])), np.array([0.01, 3, 15, 200])
    joint = np.log(weights) + parts.logpdf(x[:, None])
    np.testing.assert_allclose(d.log_prob(x), special.logsumexp(joint, 1), rtol=1e-5)
    np.testing.assert_allclose(d.responsibilities(x), special.softmax(joint, 1), atol=1e-6)
    np.testing.assert_allclose(d.cdf(x), parts.cdf(x[:, None]) @ weights, rtol=1e-5)
    np.testing.assert_allclose(d.log_sf(x)[1:], np.log(parts.sf(x[1:, None]) @ weights), rtol=1e-5)
    levels = np.array([1e-6, 0.19, 0.21, 0.99])
    reached = parts.cdf(np.asarray(d.quantile(levels), float)[:, None]) @ weights
    np.testing.assert_allclose(reached, levels, rtol=2e-5)
    assert d.log_prob(-1.0) == -np.inf


@pytest.mark.logic
def test_mixtures_can_be_compared():
    p = pj.Mixture([0.3, 0.7], pj.Normal([0, 5], 1))
    q = pj.Mixture([0.5, 0.25, 0.25], pj.Normal([1, 4, 9], 2))
    pairs = stats.norm.cdf(np.subtract.outer([0, 5], [1, 4, 9]) / np.sqrt(5))
    np.testing.assert_allclose(pj.prob_greater(p, q), [0.3, 0.7] @ pairs @ [0.5, 0.25, 0.25], 1e-5)


@pytest.mark.logic
def test_counts_angles_and_vectors():
    counts = pj.Mixture([0.5, 0.5], pj.Poisson([2, 40]))
    steps = stats.poisson([2, 40]).cdf(np.arange(99)[:, None]).mean(1)
    np.testing.assert_array_equal(counts.quantile([0.1, 0.9]), np.searchsorted(steps, [0.1, 0.9]))

    angles = pj.Mixture([0.3, 0.7], pj.VonMises([3, -2.5], [2, 9]))
    density = stats.vonmises([2, 9], [3, -2.5]).pdf
    moment = integrate.quad(
        lambda t: np.exp(1j * t) * (density(t) @ [0.3, 0.7]), -np.pi, np.pi, complex_func=True
    )[0]
    found = angles.mean, angles.variance
    np.testing.assert_allclose(found, [np.angle(moment), 1 - abs(moment)], rtol=1e-5)

    vectors = pj.Mixture([0.25, 0.75], pj.MultivariateNormal([[1e4, 0], [1e4 + 4, 4]], np.eye(2)))
    np.testing.assert_allclose(vectors.covariance, [[4, 3], [3, 4]], rtol=1e-6)
    with pytest.raises(NotImplementedError, match=r"Mixture of shape \(2,\) has no cdf"):
        vectors.cdf([0, 0])
    with pytest.raises(TypeError, match="continuous distribution on a line"):
        pj.prob_greater(vectors, vectors)


def test_old_faithful_at_any_scale_and_offset():
    frame = table("datasets", "faithful")[["eruptions", "waiting"]]
    for scale, offset in (1, 0), (1e-4, 0), (1, 1e4):
        x = frame * scale + offset
        d = pj.Mixture.fit(x, family=pj.MultivariateNormal, num_components=2, key=KEY)
        total = np.asarray(d.log_prob(x), float).sum() + x.size * np.log(scale)
        assert total == pytest.approx(-1130.264, abs=0.03 if offset else 2e-3)

    x = frame.to_numpy().copy()
    x[0] = 1e4
    with pytest.warns(UserWarning, match="component . of the mixture has collapsed"):
        d = pj.Mixture.fit(x, family=pj.MultivariateNormal, num_components=2, key=KEY)
    assert np.isfinite(d.log_prob(x)).all()
    with pytest.warns(UserWarning, match="collapsed: its rows are too few, constant"):
        pj.Mixture.fit(0 * x + 3, family=pj.MultivariateNormal, num_components=2, key=KEY)


TRUTHS = {  # how to make the components, the same in SciPy, and their parameters
    "diagonal": (
        lambda loc, scale: pj.Independent(pj.Normal(loc, scale)),
        stats.norm,
        {"loc": [[0, 0], [3, 1]], "scale": [[1, 0.5], [1, 2]]},
    ),
    "coins": (
        lambda probs: pj.Independent(pj.Bernoulli(probs)),
        lambda probs: stats.bernoulli(probs),
        {"probs": [[0.1] * 6, [0.8] * 6]},
    ),
    "angles": (
        pj.VonMises,
        lambda loc, concentration: stats.vonmises(concentration, loc),
        {"loc": [1, -2.1], "concentration": [2.6, 8.4]},
    ),
    "heavy": (pj.StudentT, stats.t, {"df": [3, 4], "loc": [0, 9], "scale": [1, 2]}),
    "counts": (
        pj.NegativeBinomial,
        lambda concentration, rate: stats.nbinom(concentration, rate / (1 + rate)),
        {"concentration": np.array([3, 5]), "rate": np.array([1, 0.1])},
    ),
}


@pytest.mark.logic
@pytest.mark.parametrize("name", TRUTHS)
def test_em_never_falls_and_ends_at_a_maximum(name):
    (make, in_scipy, truth), rng = TRUTHS[name], RNG(0)
    labels, weights = (rng.random(ROWS) < 0.6).astype(int), rng.uniform(0, 2, ROWS)
    x = in_scipy(**{key: np.take(value, labels, 0) for key, value in truth.items()}).rvs(None, rng)
    result = pj.em(pj.Mixture([0.9, 0.1], make(**truth)), x, weights=weights)
    history = np.asarray(result.history)[: int(result.steps)]
    assert result.converged
    assert np.diff(history).max() < 1e-6

    components = getattr(result.value.components, "base", result.value.components)
    found = np.float64([getattr(components, key) for key in truth])
    is_loc = np.array([key == "loc" for key in truth]).reshape(-1, *[1] * (found.ndim - 1))

    def loss(moves):
        """At the result, with the locations shifted and the other parameters scaled."""
        own = moves[2:].reshape(found.shape)
        d = in_scipy(**dict(zip(truth, found + own * np.where(is_loc, 1, found), strict=True)))
        each = (d.logpmf if hasattr(d, "pmf") else d.logpdf)(x[:, None]).reshape(ROWS, 2, -1)
        logits = special.log_softmax(np.log(np.float64(result.value.weights)) + moves[:2])
        return -np.average(special.logsumexp(each.sum(-1) + logits, 1), weights=weights)

    still = np.zeros(2 + found.size)
    np.testing.assert_allclose([result.loss, history[-1]], loss(still), rtol=1e-5)
    assert abs(optimize.approx_fprime(still, loss)).max() < 5e-4


COUNTS = np.r_[RNG(0).poisson(2, 30), RNG(1).poisson(9, 50)].astype(np.float32)
START = pj.Mixture([0.5, 0.5], pj.Poisson([1, 5]))


@pytest.mark.logic
def test_em_matches_a_general_optimiser_and_holds_what_is_frozen():
    def loss(rates):
        return -np.log(stats.poisson.pmf(COUNTS[:, None], rates).mean(1)).mean()

    best = optimize.minimize(loss, [1, 5], method="Nelder-Mead", tol=1e-10)
    result = pj.em(START, COUNTS, frozen=("weights",), steps=40, tol=0)
    assert result.steps == 40
    np.testing.assert_array_equal(result.value.weights, 0.5)
    np.testing.assert_allclose(result.value.components.rate, best.x, rtol=1e-5)
    np.testing.assert_allclose(result.loss, best.fun, rtol=1e-6)


@pytest.mark.logic
def test_weights_are_frequencies_and_vmap_equals_separate_runs():
    repeats = RNG(0).integers(3, size=(2, len(COUNTS)))
    x = np.where(repeats > 0, COUNTS, np.nan)
    mapped = jax.jit(jax.vmap(lambda x, w: pj.em(START, x, weights=w).value))(x, repeats)
    chex.assert_trees_all_close(mapped[1], pj.em(START, COUNTS.repeat(repeats[1])).value, rtol=1e-3)
    assert_plain_float32(lambda x: pj.em(START, x).value, COUNTS)


@pytest.mark.logic
def test_em_has_implicit_derivatives(x64):
    tilt, start = RNG(0).uniform(-1, 1, len(COUNTS)), pj.Mixture([0.5, 0.5], pj.Poisson([1, 5]))

    @jax.jit
    def at(t):
        return blend(pj.em(start, COUNTS, weights=1 + t * tilt, tol=0, steps=200).value)

    assert_derivatives(at, second_order=False)


def test_many_rows_go_in_blocks_and_match_float64():
    rng, (rows, dim, count) = RNG(0), (20_001, 6, 5)
    x = rng.normal(size=(rows, dim)) + 3 * np.eye(dim)[rng.integers(count, size=rows)] + 1e3
    x = x.astype(np.float32).astype(float)
    start = pj.Mixture(np.full(count, 0.2), pj.MultivariateNormal(x[:count], np.eye(dim)))
    found = pj.em(start, x, steps=1, tol=0).value
    shares = special.softmax(-((x[:, None] - x[:count]) ** 2).sum(2) / 2, 1)
    np.testing.assert_allclose(found.weights, shares.mean(0), rtol=1e-5)
    covariances = [np.cov(x.T, aweights=r, ddof=0) for r in shares.T]
    np.testing.assert_allclose(found.components.covariance, covariances, atol=2e-5)

    many = jax.ShapeDtypeStruct((10**7, dim), jnp.float32)
    traced = jax.make_jaxpr(lambda x: pj.em(start, x).value)(many)
    largest = max(out.aval.size for step in equations(traced.jaxpr) for out in step.outvars)
    assert largest < 10**7 * count * dim / 2


@pytest.mark.logic
def test_bad_input_names_its_cause():
    def fit(x, family=pj.Normal, **options):
        return pj.Mixture.fit(x, family=family, key=KEY, **{"num_components": 3} | options)

    for error, message, call in [
        (ValueError, "fewer rows than components: 1 rows for 3", lambda: fit([1.0])),
        (ValueError, "2 rows of positive weight", lambda: fit([1, 2, 3], weights=[1, 0, 1])),
        (ValueError, "every weight is 0", lambda: fit([1, 2, 3], weights=[0, 0, 0])),
        (ValueError, r"x\[1\] is nan", lambda: fit([1, np.nan, 3])),
        (ValueError, r"x\[0\] is 0", lambda: fit([0, 1, 3], pj.Gamma)),
        (ValueError, "num_components must be", lambda: fit([1, 2], num_components=0)),
        (TypeError, "needs total_count", lambda: fit([1, 2, 3], pj.Binomial)),
        (TypeError, "a class that has `fit`", lambda: fit([1, 2, 3], pj.Normal(0, 1))),
        (ValueError, "frozen names 'rate'", lambda: pj.em(START, COUNTS, frozen=["rate"])),
        (ValueError, "there are 3 weights", lambda: pj.Mixture([0.2, 0.3, 0.5], START.components)),
    ]:
        with pytest.raises(error, match=message):
            call()
