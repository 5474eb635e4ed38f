"""Improper priors, and published answers."""

import numpy as np
import pytest

import prmljax as pj
from tests.datasets import table


@pytest.mark.logic
def test_newcombs_interval():
    """Gelman et al., Bayesian Data Analysis, section 3.2."""
    times = table("MASS", "newcomb").iloc[:, -1]
    posterior = pj.NormalModel.noninformative().update(times).posterior()
    np.testing.assert_allclose(
        posterior.mean_marginal().interval(0.95), [23.5706, 28.8537], atol=1e-4
    )


def nist(centre):
    """NIST's NumAcc2 to 4 are built so: the mean is `centre` and the standard deviation 0.1."""
    return np.array([centre] + [round(centre - 0.1, 1), round(centre + 0.1, 1)] * 500)


@pytest.mark.parametrize("centre", [1.2, 1000000.2, 10000000.2])
def test_nist_numerical_accuracy_in_float64(centre, x64):
    fitted = pj.NormalModel.noninformative().update(nist(centre)).mle()
    np.testing.assert_allclose(fitted.loc, centre, rtol=1e-14)
    np.testing.assert_allclose(float(fitted.scale) * np.sqrt(1001 / 1000), 0.1, rtol=1e-8)


@pytest.mark.parametrize("centre", [1000000.2, 10000000.2])
def test_nist_numerical_accuracy_in_float32(centre):
    fitted = pj.NormalModel.noninformative().update(nist(centre)).mle()
    np.testing.assert_allclose(float(fitted.scale) * np.sqrt(1001 / 1000), 0.1, rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "proper"),
    [
        (pj.NormalModel.noninformative, [False, False, False, True]),
        (lambda: pj.NormalMeanModel.noninformative(1.0), [False, True, True, True]),
        (lambda: pj.NormalPrecisionModel.noninformative(0.1), [False, True, False, True]),
        (lambda: pj.NormalVarianceModel.noninformative(0.0), [False, True, True, True]),
    ],
)
def test_too_few_data_leave_a_member_improper(make, proper):
    """The groups are empty, single, constant and ordinary."""
    x, ids = np.float32([5, 0.1, 0.1, 0.1, 1, 2]), [1, 2, 2, 2, 3, 3]
    model = make().update(x, weights=[0.7, 0.3, 1.1, 1.9, 1, 1], groups=ids, num_groups=4)
    assert model.is_proper().tolist() == proper
    assert np.isfinite(model.predictive().log_prob(0.0)).tolist() == proper
    for ask in model.log_evidence, lambda: model.prior:
        with pytest.raises(ValueError, match="improper prior"):
            ask()


@pytest.mark.logic
def test_jeffreys_priors_for_counts():
    beta = pj.BinomialModel.noninformative().update([2], total_count=10).posterior()
    model = pj.PoissonModel.noninformative()
    gamma = model.update([0, 3], exposure=2).posterior()
    assert (beta.alpha, beta.beta, gamma.concentration, gamma.rate) == (2.5, 8.5, 3.5, 4)
    assert not model.is_proper()
