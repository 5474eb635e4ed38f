"""E[ln p(x | θ)] under the posterior."""

import math

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import integrate

import prmljax as pj
from tests.conjugate.shared import moved, only
from tests.oracle import exactly, lchoose, lg, ln, psi
from tests.registry.families import each
from tests.registry.models import MODELS, ROWS
from tests.tracing import assert_derivatives, blend, compilations

HEAVY = 1e6  # the weight of each row, for a posterior from much data
SCALARS = [c for c in MODELS if c.family in (pj.Beta, pj.Gamma, pj.InverseGamma, pj.Normal)]


def assert_close(got, want):
    tolerance = 64 * np.finfo(got.dtype).eps
    np.testing.assert_allclose(got, np.array(want, float), tolerance, tolerance, equal_nan=False)


@pytest.mark.logic
@each(MODELS)
def test_it_is_the_slope_of_the_evidence_in_the_weight_of_a_row(case):
    rows, step = case.rows(), 1e-4 * (np.arange(ROWS) == 0)
    with jax.enable_x64():
        ends = [case.make().update(**rows, weights=w).log_evidence() for w in (1 - step, 1 + step)]
    want = np.diff(ends)[0] / 2e-4
    rows = {name: x.astype(np.float32) for name, x in rows.items()}
    model = case.make().update(**rows)
    got = model.expected_log_likelihood(**rows)
    assert (got.shape, got.dtype) == ((ROWS,), np.float32)
    assert_close(got[0], want)

    rows["x"][: len(case.bad)].T[:] = case.bad
    rows["x"][-1] = np.nan
    spoiled = np.asarray(model.expected_log_likelihood(**rows))
    assert (spoiled[: len(case.bad)] == -np.inf).all()
    np.testing.assert_array_equal(spoiled[len(case.bad) :], [*got[len(case.bad) : -1], np.nan])


@pytest.mark.logic
@each(SCALARS)
def test_against_quadrature(case):
    rows = case.rows()
    model, row = case.make().update(**rows), {name: x[1] for name, x in rows.items()}
    posterior = pj.interop.to_scipy(model.posterior())
    want = posterior.expect(lambda t: float(case.log_likelihood(t, **case.known, **row)))
    assert_close(model.expected_log_likelihood(**row), want)


def test_counts_after_much_data(dtype):
    a, b, n, x = exactly((3e6 + 1, 7e6 + 1, 1e6, 300_000))
    want = lchoose(n, x) + x * psi(a) + (n - x) * psi(b) - n * psi(a + b)
    model = pj.BinomialModel(pj.Beta(1, 1)).update([3e6], total_count=1e7)
    assert_close(model.expected_log_likelihood(300_000, total_count=1e6), want)
    model = pj.MultinomialModel(pj.Dirichlet([3e6 + 1, 7e6 + 1]))
    assert_close(model.expected_log_likelihood([300_000, 700_000]), want)

    a, b, x = exactly((4e9, 1e3, 8_001_000))
    want = x * (psi(a) - ln(b / 2)) - 2 * a / b - lg(x + 1)
    model = pj.PoissonModel(pj.Gamma(4e9, 1e3))
    assert_close(model.expected_log_likelihood(8_001_000, exposure=2), want)


def test_a_near_certain_outcome_keeps_its_relative_precision(dtype):
    want = [float(psi(a) - psi(1e8 + 2)) for a in exactly((2, 1e8))]
    for model in pj.BernoulliModel(pj.Beta(1e8, 2)), pj.CategoricalModel(pj.Dirichlet([2, 1e8])):
        assert_close(np.asarray(model.expected_log_likelihood([0, 1])) / dtype.type(want), [1, 1])


@pytest.mark.parametrize("weight", [1, HEAVY])
def test_gaussians_far_from_zero(dtype, weight):
    """The posterior's mean lies between two floats of float32, a sixteenth of a scale apart."""
    x = 1e6 + np.array([[0, 1], [1, 1], [-1, 0], [2, -2], [0, 1], [1, 3], [-2, 0]], float)
    rows, n = exactly(x), mp.mpf(len(x) * weight)
    mean = rows.mean(0)
    scatter, offset = weight * mp.matrix((rows - mean).T @ (rows - mean)), mp.matrix(rows[3] - mean)

    def want(dim, df):
        """PRML 10.64 and 10.65, of the first `dim` entries."""
        scale, d = scatter[:dim, :dim] ** -1, offset[:dim]
        log_det = sum(psi((df - i) / 2) + ln(2) for i in range(dim)) + ln(mp.det(scale))
        return (log_det - dim * ln(2 * mp.pi) - dim / n - df * (d.T * scale * d)[0]) / 2

    def got(model, x):
        return model.update(x, weights=weight).expected_log_likelihood(x[3])

    assert_close(got(pj.NormalModel.noninformative(), x[:, 0]), want(1, n - 1))
    assert_close(got(pj.MultivariateNormalModel.noninformative(2), x), want(2, n - 1))
    flat = -ln(2 * mp.pi) - 1 / n - (offset.T * offset)[0] / 2
    assert_close(got(pj.MultivariateNormalMeanModel.noninformative(np.eye(2)), x), flat)
    vague = pj.MultivariateNormal([0, 0], scale_tril=1e12 * np.eye(2))
    assert_close(got(pj.MultivariateNormalMeanModel(vague, np.eye(2)), x), flat)


@pytest.mark.parametrize("intercept", [True, False])
def test_regression_far_from_zero(dtype, intercept):
    year = 2000.0 + np.arange(7)
    x = np.array([1, 3, 2, 5, 4, 6, 9]) + 1e6 * intercept
    design = mp.matrix(np.stack([year**0, year][not intercept :], 1))
    covariance = (design.T * design) ** -1
    misses = mp.matrix(x) - design * (covariance * (design.T * mp.matrix(x)))
    a, b = mp.mpf(7 - design.cols) / 2, (misses.T * misses)[0] / 2
    leverage = design * covariance * design.T
    want = [psi(a) - ln(2 * mp.pi * b) - leverage[i, i] - a / b * misses[i] ** 2 for i in range(7)]
    model = pj.LinearRegressionModel.noninformative(1, intercept).update(x, features=year)
    assert_close(2 * np.asarray(model.expected_log_likelihood(x, features=year)), want)


@pytest.mark.logic
@only("ExponentialModel")
def test_a_censored_wait(case):
    model = case.make(concentration=3.0, rate=2.0)
    got = model.expected_log_likelihood(4.0, censored=[True, False])
    assert_close(got, [-6, psi(3) - ln(2) - 6])


@pytest.mark.logic
def test_under_a_mixture_prior():
    prior = pj.Mixture([0.3, 0.7], pj.Gamma([2.0, 30], [1.0, 5]))
    model = pj.PoissonModel(prior).update([3, 5], groups=[0, 0], num_groups=2)

    def density(t, seen):
        parts = (0.3, 2, 1.0), (0.7, 30, 5.0)
        prior = sum(w * b**a * t ** (a - 1) * np.exp(-b * t) / math.gamma(a) for w, a, b in parts)
        return prior * (t**8 * np.exp(-2 * t)) ** seen

    def want(seen):
        def integral(f):
            return integrate.quad(lambda t: density(t, seen) * f(t), 0, 200, epsabs=0)[0]

        return integral(lambda t: np.log(2 * t) - 2 * t) / integral(lambda t: 1)

    got = model.expected_log_likelihood([[1], [-1]], exposure=2)
    assert_close(got, [[want(1), want(0)], [-np.inf] * 2])
    chances = pj.BernoulliModel(pj.Mixture([0.5, 0.5], pj.Beta([1.0, 2.0], 1.0)))
    assert_close(jax.jit(chances.expected_log_likelihood)(1), -0.75)


@pytest.mark.logic
def test_an_improper_posterior_and_bad_columns():
    model = pj.NormalModel.noninformative().update([1, 2, 4], groups=[0, 0, 1], num_groups=3)
    assert np.isnan(model.expected_log_likelihood([[1], [np.inf]])).tolist() == [[0, 1, 1]] * 2
    with pytest.raises(ValueError, match=r"do not broadcast: x \(2,\), model \(3,\)"):
        model.expected_log_likelihood([1, 2])
    counts = pj.PoissonModel(pj.Gamma(1.0, 1.0))
    with pytest.raises(ValueError, match=r"exposure\[1\] is -1"):
        counts.expected_log_likelihood(1, exposure=[1, -1])
    exposure = np.array([-1, 0, 0], np.float32)
    got = jax.jit(counts.expected_log_likelihood)(np.array([1, 1, 0]), exposure=exposure)
    np.testing.assert_array_equal(got, [np.nan, -np.inf, 0])


@pytest.mark.logic
@only("NormalModel")
def test_derivatives(case, x64):
    def run(t):
        return blend(moved(case, t, case.rows()).expected_log_likelihood(3 + 2 * t))

    assert_derivatives(run, second_order=True)


@pytest.mark.logic
def test_a_new_number_of_rows_compiles_nothing():
    model = pj.PoissonModel(pj.Gamma([1.0, 2.0], 1.0))
    model.expected_log_likelihood(np.ones((100, 1)))
    with compilations() as seen:
        model.expected_log_likelihood(np.ones((101, 1)))
    assert not seen
