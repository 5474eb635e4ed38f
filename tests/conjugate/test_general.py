"""The (χ, ν) prior against the named pairs. A density over η carries the Jacobian |dθ/dη|."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import prmljax as pj
from tests.user_families import Rayleigh

pytestmark = pytest.mark.logic
ETA = np.array([-1.5, -0.2, -0.7])


def log_density(prior, *eta):
    return prior.unnormalized_log_prob(eta) - prior.log_normalizer()


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-6)


def test_the_binomial_gives_a_beta():
    x, p = [3, 0, 7], special.expit(ETA)
    general = pj.ConjugatePrior(pj.Binomial(10, 0.5), (4.0,), 0.5).update(x)
    named = pj.BinomialModel(pj.Beta(2, 3)).update(x, total_count=10).posterior()
    close(log_density(general, ETA), named.log_prob(p) + np.log(p * (1 - p)))
    close(general.mode, [np.log(12 / 23)])
    close(general.laplace().variance, [1 / 12 + 1 / 23])


def test_the_poisson_gives_a_gamma_and_its_evidence():
    x, prior = [3, 0, 1], pj.ConjugatePrior(pj.Poisson(1), (0.75,), 2)
    named = pj.PoissonModel(pj.Gamma(1.5, 2)).update(x)
    close(log_density(prior.update(x), ETA), named.posterior().log_prob(np.exp(ETA)) + ETA)
    base = pj.Poisson(1).log_base_measure(x).sum()
    close(base + prior.update(x).log_normalizer() - prior.log_normalizer(), named.log_evidence())


def test_the_exponential_gives_a_gamma():
    prior = pj.ConjugatePrior(pj.Exponential(1), (2.0,), 3)
    close(log_density(prior, ETA), stats.gamma(4, scale=1 / 6).logpdf(-ETA))
    assert prior.unnormalized_log_prob((1.0,)) == -np.inf


def test_the_categorical_gives_a_dirichlet():
    prior = pj.ConjugatePrior(pj.Categorical([0.2, 0.3, 0.5]), ([0.25, 0.5],), 4).update([0, 2, 2])
    p = special.softmax([*ETA[:2], 0])
    close(log_density(prior, ETA[:2]), stats.dirichlet([2, 2, 3]).logpdf(p) + np.log(p).sum())


def test_the_gaussian_gives_a_normal_gamma():
    x, mean, precision = [0.5, 2.0, -1.0], 0.3, 0.8
    general = pj.ConjugatePrior(pj.Normal(0, 1), (1.0, 3.0), 2).update(x)
    named = pj.NormalModel(pj.NormalGamma(1, 2, 2.5, 2)).update(x).posterior()
    want = named.log_prob((mean, precision)) + np.log(2 / precision)
    close(log_density(general, precision * mean, -precision / 2), want)


def test_the_multivariate_gaussian_gives_a_normal_wishart():
    loc, covariance = np.array([1.0, -1.0]), np.array([[2.0, 0.6], [0.6, 1.0]])
    mean, precision = np.array([0.5, 0.1]), np.array([[1.0, -0.3], [-0.3, 2.0]])
    family = pj.MultivariateNormal(loc, covariance)
    general = pj.ConjugatePrior(family, family.mean_params, 3)
    named = pj.NormalWishart(loc, 3, 7, np.linalg.inv(3 * covariance))
    want = named.log_prob((mean, precision)) + np.log(8 / np.linalg.det(precision))
    close(log_density(general, precision @ mean, -precision / 2), want)


def test_the_negative_binomials_normaliser():
    prior = pj.ConjugatePrior(pj.NegativeBinomial(2.5, 1), (3.0,), 2)
    area = integrate.quad(lambda eta: np.exp(6 * eta) * (-np.expm1(eta)) ** 5, -np.inf, 0)[0]
    close(prior.log_normalizer(), np.log(area))


def test_a_users_family_is_normalised_by_quadrature():
    nu = np.array([0.05, 3, 500])
    prior = pj.ConjugatePrior(Rayleigh(np.float32(1)), (4.0,), nu)
    want = nu * np.log(2) + special.gammaln(nu + 1) - (nu + 1) * np.log(4 * nu)
    close(prior.log_normalizer(), want)
    close(prior.mode, [[-0.25] * 3])


def test_refusals():
    with pytest.raises(NotImplementedError, match="no closed normaliser"):
        pj.ConjugatePrior(pj.Beta(1, 1), (-1.0, -1.0), 2).log_normalizer()
    with pytest.raises(ValueError, match=r"chi must be E\[u\(x\)\] under some Poisson"):
        pj.ConjugatePrior(pj.Poisson(1), (-1.0,), 2)
    with pytest.raises(ValueError, match=r"x\[1\] is 0.5"):
        pj.ConjugatePrior(pj.Poisson(1), (1.0,), 2).update([1, 0.5])
    with pytest.raises(TypeError, match="not an exponential family"):
        pj.ConjugatePrior(pj.StudentT(3), (1.0,), 2)
