"""A prior for each segment of the members."""

import warnings

import chex
import jax
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from prmljax.fitting.empirical_bayes import segment_priors
from tests.extend.outside import FailuresModel
from tests.fitting import sweep
from tests.tracing import assert_derivatives, assert_plain_float32, compilations

pytestmark = pytest.mark.logic
SEGMENTS = 60


def binomial(k, n):
    return pj.BinomialModel.noninformative().update(k[None], total_count=n[None])


def poisson(k, n):
    return pj.PoissonModel.noninformative().update(k[None], exposure=n[None])


def normal(y, n):
    return pj.NormalMeanModel.noninformative(n**-0.5).update(y[None])


def shuffled_ids(rng, sizes):
    return rng.permutation(np.repeat(np.arange(len(sizes)), sizes))


def awkward_segments(make, seeds):
    """The sweep's tables as the segments of one model, with their members interleaved."""
    problems = [sweep.problem_of(make, seed) for seed in seeds]
    models = [problem.model for problem in problems]
    ids = np.repeat(np.arange(len(models)), [model.batch_shape[0] for model in models])
    order = np.random.default_rng(0).permutation(len(ids))
    model = jax.tree.map(lambda *x: jax.device_put(np.concatenate(x)[order]), *models)
    return problems, segment_priors(model, ids[order], len(models))


@pytest.mark.parametrize("make", [sweep.binomial_prior, sweep.poisson_prior, sweep.normal_prior])
def test_awkward_segments_reach_the_best_of_many_starts(make):
    problems, result = awkward_segments(make, range(6, 12))
    ends = [
        sweep.judged(problem, problem.point(prior), not converged)[0]
        for problem, prior, converged in zip(problems, result.value, result.converged, strict=True)
    ]
    assert set(ends) <= {"best", "warned, at a limit"}
    assert ends.count("best") >= 3


def clicks(seed, segments=SEGMENTS):
    rng = np.random.default_rng(seed)
    ids = shuffled_ids(rng, np.linspace(150, 350, segments).astype(int))
    mean, strength = rng.uniform(0.02, 0.5, segments), rng.uniform(10, 100, segments)
    chance = rng.beta((mean * strength)[ids], ((1 - mean) * strength)[ids])
    n = np.exp(rng.uniform(1, 6, len(ids))).astype(int)
    return binomial(rng.binomial(n, chance), n), ids, chance


def test_intervals_have_their_nominal_coverage_in_every_kind_of_segment():
    model, ids, chance = clicks(0)
    result = pj.empirical_bayes(model, groups=ids, num_groups=SEGMENTS)
    assert result.converged.all()
    assert result.history.shape == (200, SEGMENTS)
    chex.assert_shape(jax.tree.leaves((result.value, result.loss, result.steps)), (SEGMENTS,))
    shrunk = model.with_prior(result.value[ids])
    np.testing.assert_allclose(result.loss, -np.bincount(ids, shrunk.log_evidence()), rtol=1e-5)

    def coverage(model):
        low, high = model.posterior().interval(0.9)
        return (np.asarray(low) < chance) & (chance < np.asarray(high))

    covered, rare = coverage(shrunk), np.asarray(result.value.mean)[ids] < 0.1
    assert abs(covered.mean() - 0.9) < 0.01
    assert abs(covered[rare].mean() - 0.9) < 0.02
    assert (np.bincount(ids, covered) / np.bincount(ids)).min() > 0.8


def test_new_numbers_of_members_and_segments_compile_nothing():
    for segments in SEGMENTS, SEGMENTS - 3:
        model, ids, _ = clicks(segments, segments)
        with compilations() as seen:
            pj.empirical_bayes(model, groups=ids, num_groups=segments)
    assert not seen


@pytest.mark.parametrize("build", [binomial, poisson])
def test_warnings_name_the_segments_and_the_others_are_unharmed(build):
    spread = [0, 1, 2, 3, 5, 7, 10, 14, 20]
    k = np.array([*spread * 15, *[5] * 9, 4, *[0] * 9, *spread * 15, *[7] * 9])
    ids = np.repeat([0, 1, 2, 4, 5, 6], [135, 9, 1, 9, 135, 9])
    model = build(k, np.full(len(k), 50))
    with pytest.warns(UserWarning, match="empirical_bayes: in segment") as caught:
        result = pj.empirical_bayes(model, groups=ids, num_groups=7)
    collapsed, thin, never = (str(w.message) for w in caught)
    assert "in segments 1, 6, " in collapsed
    assert "fixed chances" in collapsed or "the prior narrows" in collapsed
    assert "in segments 2, 3, fewer than two members have data" in thin
    assert "in segment 4, " in never
    assert result.converged.tolist() == [True, False, False, False, False, True, False]
    assert np.isnan(result.value.mean).tolist() == [False, False, True, True, False, False, False]
    chex.assert_trees_all_close(result.value[0], result.value[5], rtol=1e-4)
    np.testing.assert_allclose(np.asarray(result.value.mean)[[1, 6]], [0.1, 0.14], rtol=1e-3)
    with warnings.catch_warnings(action="error"):
        chex.assert_trees_all_equal(segment_priors(model, ids, 7), result)


def test_gaussian_segments_have_a_closed_form_under_a_trace_too(x64):
    """With equal noise, a prior has its members' mean, and their variance less the noise's."""
    rng = np.random.default_rng(0)
    ids = shuffled_ids(rng, [40, 7, 17])
    y = rng.normal(np.array([1e3, 0, -5])[ids], np.array([30, 4, 9])[ids])

    def total(y, ids):
        model = normal(y, np.ones(len(ids)))
        variances = pj.empirical_bayes(model, groups=ids, num_groups=3).value.variance
        return variances.sum(), variances

    slope_and_variances = jax.jit(jax.grad(total, has_aux=True))
    slope, variances = slope_and_variances(y, ids)
    np.testing.assert_allclose(variances, [y[ids == g].var() - 1 for g in range(3)], rtol=1e-8)
    assert np.isnan(slope_and_variances(y, np.where(np.arange(len(ids)) == 3, 3, ids))[1]).all()
    centred = y - (np.bincount(ids, y) / np.bincount(ids))[ids]
    np.testing.assert_allclose(slope, 2 * centred / np.bincount(ids)[ids], rtol=1e-6)


def test_the_derivatives_of_betas_match_differences(x64):
    rng = np.random.default_rng(0)
    ids, push = shuffled_ids(rng, [20, 9]), rng.normal(size=(1, 29))
    k = rng.binomial(40, rng.beta(2, 5, (1, 29)))

    @jax.jit
    def f(t):
        model = pj.BinomialModel.noninformative().update(k, total_count=40, weights=1 + t * push)
        result = pj.empirical_bayes(model, groups=ids, num_groups=2)
        return (result.value.alpha * np.array([1.0, 2]) + result.loss).sum()

    assert_derivatives(f, second_order=False)


def test_a_users_model_with_a_frozen_parameter_for_each_segment(capsys):
    rng = np.random.default_rng(0)
    ids, alpha = shuffled_ids(rng, [200, 30]), np.array([3.0, 6.0])
    x = rng.negative_binomial(5, rng.beta(alpha[ids], 4))
    model = FailuresModel(pj.Beta(alpha[ids], 1)).update(x[None], successes=5)
    options = {"groups": ids, "num_groups": 2, "frozen": ("alpha",), "progress": True}
    prior = pj.empirical_bayes(model, **options).value
    jax.effects_barrier()
    assert 1 <= capsys.readouterr().err.count("\n") <= 4  # a bar for each start, and not each probe
    np.testing.assert_array_equal(prior.alpha, alpha)
    grid = np.linspace(2, 8, 3001)[:, None]
    for g, a in enumerate(alpha):
        evidence = stats.betanbinom.logpmf(x[ids == g], 5, a, grid).sum(1)
        np.testing.assert_allclose(prior.beta[g], grid[evidence.argmax(), 0], atol=4e-3)


def test_float32_stays_plain_float32():
    def learn(models, ids):
        return [pj.empirical_bayes(m, groups=ids, num_groups=2, num_components=2) for m in models]

    models = [build(np.arange(8), np.full(8, 9)) for build in (binomial, poisson)]
    assert_plain_float32(learn, models, np.arange(8) % 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0, 1, 0]}, "groups needs num_groups"),
        ({"num_groups": 2}, "num_groups was given without groups"),
        ({"groups": [0, 1], "num_groups": 2}, r"batch shape \(3,\), but has \(2,\)"),
        ({"groups": [0, 2, 0], "num_groups": 2}, r"ids from 0 to 1, but groups\[1\] is 2"),
        ({"groups": [0, 0.5, np.nan], "num_groups": 2}, r"groups\[1\] is 0.5"),
        ({"groups": ["a", "b", "a"], "num_groups": 2}, "encode them first"),
        ({"groups": [0, 0, 0], "num_groups": 1.5}, "num_groups must be a static integer"),
        ({"num_components": 0}, "num_components must be a static, positive integer"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        pj.empirical_bayes(binomial(np.arange(3), np.full(3, 9)), **options)
