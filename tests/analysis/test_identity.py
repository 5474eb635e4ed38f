"""The gradient identity, and families that users define."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from prmljax import __main__ as command
from prmljax.extend.density_checks import DRAWS
from tests.registry.families import FAMILIES, each
from tests.user_families import InverseGaussian, Rayleigh

pytestmark = pytest.mark.logic
KEY = jax.random.key(0)


class WrongNormalizer(Rayleigh):
    def log_normalizer(self, eta):
        return 1.03 * super().log_normalizer(eta)


class WrongMeanMap(Rayleigh):
    @property
    def mean_params(self):
        return (2.001 * self.scale**2,)


class WrongSampler(Rayleigh):
    def sample(self, key, shape=()):
        return 1.02 * super().sample(key, shape)


class WrongSpread(Rayleigh):
    """Its draws have the right E[u], but too little variance."""

    def sample(self, key, shape=()):
        return jnp.sqrt(0.9 * super().sample(key, shape) ** 2 + 0.2 * self.scale**2)


@pytest.mark.parametrize(
    ("family", "culprit"),
    [
        (WrongNormalizer, "mean, draws"),
        (WrongMeanMap, "mean, closed form"),
        (WrongSampler, "mean, draws"),
        (WrongSpread, "covariance, draws"),
    ],
)
def test_the_check_catches_a_mistake(family, culprit):
    report = pj.check_gradient_identity(family(1.5), KEY)
    assert not report.ok
    assert report.misses[culprit] > 1
    assert f"{family.__name__}: FAILED" in str(report)


def test_the_report_holds_three_routes():
    report = pj.check_gradient_identity(pj.MultivariateNormal([1, 2], [[2, 1], [1, 1]]), KEY)
    assert report.ok
    for route, rtol in (
        (report.autodiff, 1e-5),
        (report.closed_form, 1e-6),
        (report.monte_carlo, 0.02),
    ):
        np.testing.assert_allclose(route[0], [1, 2], rtol=rtol)
        np.testing.assert_allclose(route[1], [[3, 3], [3, 5]], rtol=rtol)


EXTREMES = {
    "Poisson": ([1e-7, 1e-4, 1e7],),
    "Beta": ([0.3, 1e6, 1e6], [1e8, 3, 1e6]),
    "Gamma": ([0.2, 1e7, 1e7], [1e-3, 1e6, 1e-3]),
    "Normal": ([1e3, 0, 0], [1e-1, 1e6, 1e-6]),
    "VonMises": ([0, 1, 2], [1e-3, 10, 1e5]),
}


@each(FAMILIES, lambda case: case.name in EXTREMES)
def test_no_false_alarm_at_extreme_parameters(case):
    """It takes each member alone, by the kernels that `check_family` compiles."""
    d = case.cls(*EXTREMES[case.name])
    for member, draws in zip(d, np.transpose(d.sample(KEY, DRAWS)), strict=True):
        report = pj.check_gradient_identity(member, samples=draws)
        assert report.ok, report


def test_the_command_has_an_example_of_every_family(monkeypatch, capsys):
    """It is run on two, as `check_family` has put each family through the same check."""
    examples, kinds = command._families(), {case.kind for case in FAMILIES}
    assert set(map(type, examples)) == {x for x in kinds if issubclass(x, pj.ExponentialFamily)}
    chosen = [d for d in examples if isinstance(d, pj.Normal | pj.Exponential)]
    monkeypatch.setattr(command, "_families", lambda: chosen)
    assert command._main([]) == 0
    output = capsys.readouterr().out
    assert jax.devices()[0].device_kind in output
    assert "2 of 2 families pass" in output


def test_the_command_fails_with_a_family(monkeypatch, capsys):
    monkeypatch.setattr(command, "_families", lambda: [Rayleigh(1.0), WrongSampler(1.0)])
    assert command._main(["--x64"]) == 1
    output = capsys.readouterr().out
    assert "float64" in output
    assert "1 of 2 families pass" in output


def test_five_members_give_the_rest():
    loc, shape, x = np.float32([1.5, 0.2]), 4.0, np.float32([0.7, 0.3])
    d, reference = InverseGaussian(loc, shape), stats.invgauss(loc / shape, scale=shape)
    assert (d.batch_shape, d.event_shape) == ((2,), ())
    np.testing.assert_allclose(d.log_prob(x), reference.logpdf(x), rtol=1e-5)
    np.testing.assert_array_equal(jax.jit(d.log_prob)(-1.0), -np.inf)
    np.testing.assert_allclose(d.mean_params, [loc, 1 / loc + 1 / shape], rtol=1e-6)
    np.testing.assert_allclose(d.fisher_information()[:, 0, 0], reference.var(), rtol=1e-5)
    first, second = stats.invgauss(1.5 / 4, scale=4), stats.invgauss(0.5, scale=2)
    kl = first.expect(lambda x: first.logpdf(x) - second.logpdf(x))
    np.testing.assert_allclose(pj.kl_divergence(d, InverseGaussian(1.0, 2.0))[0], kl, rtol=1e-5)
    draws = reference.rvs((50_000, 2), random_state=0)
    assert pj.check_gradient_identity(d, samples=draws).ok
    with pytest.raises(NotImplementedError, match="no sampler"):
        pj.check_gradient_identity(d, KEY)


def test_a_users_inverse_mean_map_and_its_derivative():
    start = InverseGaussian(1.0, 1.0)
    loc, shape = np.float32([50, 0.02, 1]), np.float32([0.1, 3, 100])
    mu = loc, 1 / loc + 1 / shape
    found = start.with_mean_params(mu)
    np.testing.assert_allclose([found.loc, found.shape], [loc, shape], rtol=1e-3)
    slope = jax.grad(lambda inverse: start.with_mean_params((2.0, inverse)).shape)(0.75)
    np.testing.assert_allclose(slope, -16, rtol=1e-4)
    with pytest.raises(ValueError, match="under some InverseGaussian"):
        start.with_mean_params((2.0, 0.4))
