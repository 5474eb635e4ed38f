"""Variational mixtures."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import digamma, gammaln
from scipy import integrate, special, stats

import prmljax as pj
from tests.extend.outside import FailuresModel
from tests.registry.families import each
from tests.registry.models import MODELS
from tests.tracing import assert_derivatives, assert_plain_float32, blend, compilations

K = 4


def fit(model, x, **options):
    return pj.variational_mixture(
        model, x, **{"num_components": K, "key": jax.random.key(0)} | options
    )


def assert_never_rises(result):
    history = np.asarray(result.history)[: result.steps]
    assert history[-1] == result.loss
    assert (np.diff(history) <= 16 * np.finfo(history.dtype).eps * abs(history[1:])).all()


def textbook_bound(result, rows, concentration):
    """Σ ln Σ exp(E ln π + E ln p(x | θ)), less both divergences from the priors, in float64."""
    mixing, model = result.value
    each = model.expected_log_likelihood(**{name: x[:, None] for name, x in rows.items()})
    cost = pj.kl_divergence(model.posterior(), model.prior)
    alpha, each, cost = map(np.float64, (mixing.concentration, each, cost))
    logs = special.digamma(alpha) - special.digamma(alpha.sum())
    each = each.reshape(len(each), len(alpha), -1).sum(-1)
    log_prior = special.gammaln(concentration * len(alpha)) + (concentration - 1) * logs.sum()
    log_prior -= len(alpha) * special.gammaln(concentration)
    entropy = stats.dirichlet(alpha).entropy()
    return special.logsumexp(each + logs, 1).sum() + log_prior + entropy - cost.sum()


def used(result):
    """The components that hold rows, from the lightest up."""
    counts = np.asarray(result.value[1].count).reshape(result.value[0].event_shape[0], -1)[:, 0]
    return np.argsort(counts)[np.sort(counts) > 0.5]


def scalar_model(loc=0.0):
    return pj.NormalModel(pj.NormalGamma(loc, 0.01, 1.0, 1.0))


def two_clusters():
    rng = np.random.default_rng(0)
    return np.round(np.concatenate([rng.normal(0, 1, 150), rng.normal(5, 1, 50)]) * 8) / 8


@pytest.mark.logic
def test_one_component_has_the_evidence(dtype):
    x = two_clusters()
    result = fit(scalar_model(), x, num_components=1)
    # The rows are jointly a Student t.
    want = stats.multivariate_t(np.zeros(len(x)), np.eye(len(x)) + 100, df=2).logpdf(x)
    assert result.converged
    assert result.loss.dtype == dtype
    np.testing.assert_allclose(-float(result.loss), want, 1e-6 if dtype == np.float32 else 1e-11)


@pytest.mark.logic
def test_the_predictive_integrates_to_one():
    for size in 1, K:
        mixing, model = fit(scalar_model(), two_clusters(), num_components=size).value
        angles = np.linspace(-np.pi / 2, np.pi / 2, 4001)[1:-1]
        density = pj.Mixture(mixing.mean, model.predictive()).prob(10 * np.tan(angles))
        total = integrate.trapezoid(np.asarray(density) * 10 / np.cos(angles) ** 2, angles)
        np.testing.assert_allclose(total, 1, 2e-6)


@pytest.mark.logic
@each(MODELS)
def test_every_model_climbs_to_the_textbook_bound(case):
    rows = case.rows(size=16)
    result = fit(case.make(), **rows, num_components=2, concentration=2, restarts=1)
    assert result.converged
    assert_never_rises(result)
    np.testing.assert_allclose(-float(result.loss), textbook_bound(result, rows, 2), 1e-5)


@pytest.mark.logic
@pytest.mark.xdist_group("PoissonModel")
def test_the_bound_is_below_the_evidence_by_the_labels_of_the_clusters():
    x, model = np.array([0, 1, 2, 1, 90, 110]), pj.PoissonModel(pj.Gamma(1.0, 0.05))

    def joint(labels):
        n, total = np.bincount(labels, minlength=2), np.bincount(labels, x, 2)
        rates = np.log(0.05) + special.gammaln(1 + total) - (1 + total) * np.log(0.05 + n)
        return rates.sum() + special.betaln(*n + 1) - special.gammaln(x + 1).sum()

    evidence = special.logsumexp(list(map(joint, itertools.product([0, 1], repeat=len(x)))))
    result = fit(model, x, num_components=2, concentration=1, restarts=1)
    np.testing.assert_allclose(-float(result.loss), evidence - np.log(2), 1e-6)


CLUSTERS = {
    "uneven": ([900, 60, 12], [[0, 0], [6, 1], [-3, 8]], [1, 0.5, 0.3], 0),
    "overlapping": ([500, 300, 200], [[0, 0], [3, 1], [0, 4]], [1, 1, 1], 0),
    "nested": ([600, 300], [[0, 0], [1, 0]], [4, 0.5], 0),
    "far": ([600, 300, 50], [[0, 0], [4, 1], [0, 7]], [1, 1, 0.5], 1e6),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", CLUSTERS)
def test_against_many_starts_of_scikit_learn(name, weighted):
    mixture, rng = pytest.importorskip("sklearn.mixture"), np.random.default_rng(1)
    *clusters, offset = CLUSTERS[name]
    x = np.concatenate([rng.normal(m, s, (n, 2)) for n, m, s in zip(*clusters, strict=True)])
    x = (x + offset).astype(np.float32)
    weights = rng.integers(0, 3, len(x)) if weighted else np.ones(len(x), int)
    prior = pj.NormalWishart([offset, offset], 0.01, 2.0, np.eye(2))
    result = fit(pj.MultivariateNormalModel(prior), x, weights=weights)
    peer = mixture.BayesianGaussianMixture(
        n_components=len(clusters[0]),  # given spare ones, it stops before they have emptied
        weight_concentration_prior_type="dirichlet_distribution",
        weight_concentration_prior=1 / K,
        mean_prior=[0, 0],
        mean_precision_prior=0.01,
        covariance_prior=np.eye(2),
        reg_covar=0,
        tol=1e-6,
        max_iter=3000,
        n_init=3,
        random_state=0,
    ).fit(np.repeat(x.astype(float) - offset, weights, 0))
    assert result.converged
    assert_never_rises(result)
    ours, theirs = used(result), np.argsort(peer.weights_)[-len(clusters[0]) :]
    mixing, model = jax.tree.map(np.asarray, (result.value[0], result.value[1].posterior()))
    np.testing.assert_allclose(mixing.concentration[ours], peer.weight_concentration_[theirs], 2e-3)
    np.testing.assert_allclose(
        model.loc[ours] - offset, peer.means_[theirs], 0, 2e-3 + offset * 2.0**-25
    )
    precisions = (model.df[:, None, None] * model.scale_tril @ model.scale_tril.mT)[ours]
    np.testing.assert_allclose(precisions, peer.precisions_[theirs], 5e-3, 2e-3)


@pytest.mark.logic
def test_spare_components_empty_out_under_much_data():
    """Without merges, this takes thousands of steps."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(0, 1, 40_000), rng.normal(4, 1, 10_000)])
    result = fit(scalar_model(), x, steps=200, restarts=1)
    assert result.converged
    assert_never_rises(result)
    np.testing.assert_allclose(np.asarray(result.value[1].count)[used(result)], [1e4, 4e4], 0.02)


@pytest.mark.logic
def test_data_as_users_hold_them_and_a_new_number_of_rows():
    x = two_clusters()
    want = fit(scalar_model(), x)
    with compilations() as seen:
        gaps = fit(scalar_model(), pd.Series([None, *x], dtype="Float64"), missing="omit")
        values, counts = np.unique(x, return_counts=True)
        tallied = fit(scalar_model(), [*values, np.inf], weights=[*counts, 0])
        far = fit(scalar_model(1e6), x + 1e6)
    assert not seen
    assert len(used(want)) == 2
    for other in gaps, tallied, far:
        np.testing.assert_allclose(other.loss, want.loss, 2e-6)


@pytest.mark.logic
def test_constant_rows_and_fewer_rows_than_components_need_no_care():
    for x in np.full(100, 3.0), np.full(100, 0.0), [3.0]:
        result = fit(scalar_model(), x)
        assert result.converged
        assert len(used(result)) == 1


@pytest.mark.logic
def test_further_axes_are_independent_parts_of_a_row():
    rng = np.random.default_rng(0)
    chances = np.array([[0.9] * 6 + [0.1] * 6, [0.1, 0.9] * 6])
    x = (rng.random((240, 12)) < np.repeat(chances, [80, 160], 0)).astype(float)
    gap = [[np.nan] + [1] * 11]
    result = fit(pj.BernoulliModel(pj.Beta(1.0, 1.0)), np.concatenate([gap, x]), missing="omit")
    np.testing.assert_allclose(result.value[1].posterior().mean[used(result)], chances, atol=0.12)
    np.testing.assert_allclose(-float(result.loss), textbook_bound(result, {"x": x}, 1 / K), 1e-5)


@pytest.mark.logic
@pytest.mark.xdist_group("LinearRegressionModel")
def test_a_mixture_of_regressions():
    rng = np.random.default_rng(0)
    t, slopes = rng.uniform(-2, 3, (240, 2)), np.repeat([2.0, -1.0], [80, 160])
    rows = {"x": 1 + slopes * t[:, 0] + rng.normal(0, 0.2, 240), "features": t}
    prior = pj.MultivariateNormalGamma([0, 0, 0], 1, 0.1, scale_tril=10 * np.eye(3))
    result = fit(pj.LinearRegressionModel(prior), **rows, num_components=2, restarts=1)
    assert_never_rises(result)
    found = np.asarray(result.value[1].posterior().loc)[used(result)]
    np.testing.assert_allclose(found, [[1, 2, 0], [1, -1, 0]], atol=0.06)
    np.testing.assert_allclose(-float(result.loss), textbook_bound(result, rows, 1 / 2), 1e-5)


@pytest.mark.logic
def test_censored_waits_under_a_mixture_prior():
    rng = np.random.default_rng(0)
    x = rng.exponential(np.repeat([100.0, 1.0], [80, 160]))
    model = pj.ExponentialModel(pj.Mixture([0.5, 0.5], pj.Gamma(1.0, [1.0, 100.0])))
    result = fit(model, x.clip(max=100), censored=x > 100)
    assert_never_rises(result)
    np.testing.assert_allclose(result.value[1].posterior().mean[used(result)], [0.01, 1], 0.25)


@pytest.mark.logic
def test_a_users_model():
    class Model(FailuresModel):
        def expected_log_likelihood(self, x, successes=1):
            d = self.posterior()
            ways = gammaln(x + successes) - gammaln(successes) - gammaln(x + 1)
            whole = (x + successes) * digamma(d.alpha + d.beta)
            return ways + successes * digamma(d.alpha) + x * digamma(d.beta) - whole

    x = np.random.default_rng(0).negative_binomial(5, np.repeat([0.1, 0.6], [80, 160]))
    result = fit(Model(pj.Beta(1.0, 1.0)), x, successes=5)
    assert result.converged
    np.testing.assert_allclose(result.value[1].posterior().mean[used(result)], [0.1, 0.6], 0.1)
    with pytest.raises(NotImplementedError, match="does not define expected_log_likelihood"):
        fit(FailuresModel(pj.Beta(1.0, 1.0)), x)


@pytest.mark.logic
def test_derivatives_are_those_of_the_solution(x64):
    x = two_clusters()[::8]

    @jax.jit
    def run(t):
        options = {"weights": 1 + t * np.cos(x), "concentration": 0.5 + t, "restarts": 1}
        result = fit(scalar_model(t), x + t * np.sin(x), num_components=3, tol=1e-24, **options)
        return blend((result.value[0], result.value[1].posterior(), result.loss))

    assert_derivatives(run, second_order=False)


@pytest.mark.logic
def test_traced_calls():
    def run(x, concentration):
        model = pj.PoissonModel(pj.Gamma(np.float32(1), np.float32(0.1)))
        result = fit(model, x, concentration=concentration, restarts=1)
        return result.loss, result.converged, result.value[0].concentration

    x = np.array([[1, 2, 50], [1, -2, 50], [1, 2, 50]], np.float32)
    concentration = np.array([1e-3, 1e-3, -0.5], np.float32)
    assert_plain_float32(run, x[0], concentration[0])
    loss, converged, alpha = jax.jit(jax.vmap(run))(x, concentration)
    assert np.isfinite(loss).tolist() == converged.tolist() == [True, False, False]
    np.testing.assert_allclose(np.sort(alpha[0]), np.array([0, 0, 1, 2]) + 1e-3, 1e-5)
    assert np.isnan(alpha[1:]).all()


@pytest.mark.logic
def test_too_few_steps_warn():
    with pytest.warns(UserWarning, match="has not converged in 2 steps"):
        assert not fit(scalar_model(), two_clusters(), steps=2).converged
    assert fit(scalar_model(), two_clusters(), steps=2, tol=0).steps == 2


@pytest.mark.logic
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"model": pj.NormalModel}, TypeError, "conjugate model.*not a class"),
        (lambda: {"model": pj.NormalModel.noninformative()}, ValueError, "improper prior"),
        (lambda: {"model": scalar_model().observe(1)}, ValueError, "has seen data"),
        (lambda: {"model": scalar_model([0, 1])}, ValueError, r"shape \(2,\) to \(4,\)"),
        (lambda: {"model": pj.BinomialModel(pj.Beta(1, 1))}, TypeError, "total_count"),
        (lambda: {"x": [1, np.nan]}, ValueError, r"x\[1\] is nan; pass missing='omit'"),
        (lambda: {"x": []}, ValueError, "nothing to fit"),
        (lambda: {"x": [1e30, 0] * 50}, ValueError, "not finite in float32"),
        (lambda: {"weights": [0, 0]}, ValueError, "nothing to fit"),
        (lambda: {"weights": [1, -1]}, ValueError, r"weights\[1\] is -1"),
        (lambda: {"exposure": 1}, TypeError, "NormalModel.*exposure"),
        (lambda: {"groups": [0, 1]}, TypeError, "takes no groups"),
        (lambda: {"concentration": 0}, ValueError, "concentration must be"),
        (lambda: {"concentration": [1, 1]}, ValueError, r"shape \(\) or \(4,\)"),
        (lambda: {"num_components": 0}, ValueError, "num_components must be"),
        (lambda: {"key": 0}, TypeError, "key must be"),
        (lambda: {"tol": -1}, ValueError, "tol must be"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        fit(**{"model": scalar_model(), "x": [1.0, 2.0]} | change())
