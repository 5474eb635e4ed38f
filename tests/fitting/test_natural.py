"""Natural gradients: of every family, far from 0, beside plain arrays, and of random losses."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special

import prmljax as pj
from prmljax.fitting.natural_step import Direction, local_params
from prmljax.kernels import jit
from tests.registry.families import FAMILIES, each
from tests.tracing import assert_plain_float32, equations
from tests.user_families import Rayleigh

pytestmark = pytest.mark.logic


@jit
def natural_gradient_of_kl(d, target):
    """Return it, and both η: that of KL(d, target) is exactly their difference."""
    gradient = jax.grad(lambda d: pj.kl_divergence(d, target).sum())(d)
    return Direction.of(d, gradient).natural, local_params(d), local_params(target)


@jax.jit
def with_a_target(d):
    eta = local_params(d)
    return d.with_natural_params(eta), d.with_natural_params([1.25 * x for x in eta])


@each(FAMILIES, lambda case: issubclass(case.kind, pj.ExponentialFamily))
def test_every_family_has_the_natural_gradient_of_a_kl_divergence(case):
    found, etas, _ = jax.device_get(natural_gradient_of_kl(*with_a_target(case.make())))
    for got, eta in zip(found, etas, strict=True):
        np.testing.assert_allclose(got, -0.25 * eta, 2e-4, 2e-5)


SHARP = {  # η is linear in these parameters, so the float64 reference is their difference
    "Gamma": lambda t: pj.Gamma(1e6 * t, 3e3 * t + 1),
    "Beta": lambda t: pj.Beta(1e6 * t, 3e5 * t + 100 * t * t),
    "Dirichlet": lambda t: pj.Dirichlet([1e6 * t, 3e5 * t + 100 * t * t, 2 * t]),
    "VonMises": lambda t: pj.VonMises(0.0, 1e6 * t),
    "Bernoulli": lambda t: pj.Bernoulli(logits=20.0 + t),
    "Categorical": lambda t: pj.Categorical(logits=[20.0 + t, -t, 0.0]),
    "Wishart": lambda t: pj.Wishart(1e6 * t, scale_tril=np.diag([1, 2]) / t**0.5),
    "NormalGamma": lambda t: pj.NormalGamma(1e6, 1e3 * t, 1e6 * t, 3e3 * t),
}


@each(FAMILIES, lambda case: case.name in SHARP)
def test_shapes_that_float32_loses_in_the_mean_parameters(case):
    pair = (SHARP[case.name](t).broadcast_to(3) for t in (1.0, 1.5))
    for got, own, other in zip(*jax.device_get(natural_gradient_of_kl(*pair)), strict=True):
        np.testing.assert_allclose(got, own.astype(float) - other, 2e-3, 1e-6)


def test_the_natural_gradient_of_a_kl_divergence_points_at_the_target():
    target = pj.MultivariateNormal([3, -1], [[2, 1], [1, 3]])
    start = pj.MultivariateNormal([0, 0], np.eye(2))
    with pytest.warns(UserWarning, match="not converged in 1 step"):
        half = pj.natural_gradient(
            lambda d: pj.kl_divergence(d, target), start, learning_rate=0.5, steps=1
        )
    ends = jax.device_get((start.natural_params, target.natural_params))
    middle = jax.tree.map(lambda a, b: (a + b) / 2, *ends)
    chex.assert_trees_all_close(half.value.natural_params, middle, atol=1e-5)
    with pytest.warns(UserWarning, match="step 1 gave NaN"):
        wild = pj.natural_gradient(
            lambda d: (d.rate - 1) ** 0.5, pj.Exponential(1), learning_rate=5.0, steps=9
        )
    assert (wild.value.rate, wild.converged) == (1, False)


def test_a_natural_gradient_follows_a_power_schedule():
    """With steps of 1 / (N + 1), η is the mean of its start and N copies of the target."""

    def loss(d):
        return pj.kl_divergence(d, pj.Gamma(3.0, 2.0))

    start = pj.Gamma(1.0, 1.0)
    whole = pj.natural_gradient(loss, start, learning_rate=pj.PowerSchedule(1.0), steps=3)
    np.testing.assert_allclose([whole.value.concentration, whole.value.rate], [3, 2], rtol=1e-4)
    with pytest.warns(UserWarning, match="not converged in 3 steps"):
        part = pj.natural_gradient(loss, start, learning_rate=pj.PowerSchedule(1.0, 1, 1), steps=3)
    np.testing.assert_allclose([part.value.concentration, part.value.rate], [2.5, 1.75], rtol=1e-4)
    assert "converged=False, steps=3" in repr(part)


def test_small_steps_take_a_gaussian_far_from_0_to_its_target():
    """Near the end, each step of the mean is under half the gap between floats."""
    covariance = np.array([[2, 1], [1, 3]])
    target = pj.MultivariateNormal([1e6 + 3, -1e5], covariance)
    start = pj.MultivariateNormal([1e6 - 20, -1e5 + 9], np.eye(2))
    result = pj.natural_gradient(
        lambda d: pj.kl_divergence(d, target), start, learning_rate=0.02, steps=1500
    )
    assert result.converged
    np.testing.assert_allclose(result.value.loc, [1e6 + 3, -1e5], 1e-7)
    np.testing.assert_allclose(result.value.covariance, covariance, 1e-3)


def test_nothing_is_larger_than_the_parameters():
    def run(loc, concentration):
        init = pj.MultivariateNormal(loc, jnp.diag(loc)), pj.Dirichlet(concentration)
        return pj.natural_gradient(
            lambda q: -q[0].entropy() - q[1].entropy(), init, learning_rate=0.1, steps=5
        )

    traced = jax.make_jaxpr(run)(np.ones(200, "f4"), np.ones(40_000, "f4"))
    sizes = [out.aval.size for step in equations(traced.jaxpr) for out in step.outvars]
    assert max(sizes) <= 3 * 200**2


def test_plain_arrays_and_other_distributions_are_trained_beside_the_families():
    """Variational EM for z ~ N(loc, scale²) and x ~ N(z, 1), whose maximum has a closed form."""
    x = np.random.default_rng(0).normal(3, 2, 40).astype(np.float32)

    def loss(m):
        q, prior = m["q"], pj.Normal(m["net"](jnp.ones(1))[0], m["spread"].scale)
        return (((x - q.mean) ** 2 + q.variance) / 2 + pj.kl_divergence(q, prior)).mean()

    net = eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0))
    init = {"q": pj.Normal(0 * x, 1), "net": net, "spread": pj.StudentT(3, 0, 1), "name": "text"}
    options = {"learning_rate": 20.0, "steps": 2000, "optimizer": optax.sgd(0.3)}
    result = pj.natural_gradient(loss, init, **options)
    found, kept = result.value, 1 - 1 / x.var()
    assert result.converged
    assert found["name"] == "text"
    np.testing.assert_allclose(found["net"].weight, x.mean(), 2e-3)
    np.testing.assert_allclose(found["spread"].scale ** 2, x.var() - 1, 3e-3)
    np.testing.assert_allclose(found["q"].mean, x.mean() + kept * (x - x.mean()), atol=5e-3)
    np.testing.assert_allclose(found["q"].variance, kept, 2e-3)


def test_a_limit_and_a_spare_array_are_named():
    def loss(m):
        return 1 + pj.kl_divergence(m["q"], Rayleigh(2.0))

    options = {"learning_rate": 1.0, "steps": 50, "optimizer": optax.sgd(0.1)}
    with pytest.warns(UserWarning, match="nothing changes as spare"):
        result = pj.natural_gradient(loss, {"q": Rayleigh(1.0), "spare": 0.0}, **options)
    np.testing.assert_allclose(result.value["q"].scale, 2, 1e-5)
    with pytest.warns(UserWarning, match=r"no finite optimum.*η\[0\] falls"):
        pj.natural_gradient(lambda d: 1 + d.mean, pj.Poisson(1.0), learning_rate=1.0, steps=99)


def test_the_solution_has_implicit_derivatives(x64):
    def solved(t):
        def loss(m):
            target = pj.Normal(1e3 + m[1] + t, 2 + t)
            return pj.kl_divergence(m[0], target) + (m[1] - t * t - t) ** 2 + m[0].scale

        init = pj.Normal(1e3 + 0 * t, 1), 0 * t
        found = pj.natural_gradient(
            loss, init, learning_rate=0.5, steps=500, optimizer=optax.sgd(0.3)
        )
        return found.value[0].loc - 1e3 + found.value[0].scale + found.value[1] + found.loss

    scale = 8**0.5 - 2  # the root of 1 − 1 / σ + σ / 4
    slopes = 2, (scale / 4) / (scale**-2 + 1 / 4), 1, 1 / 2 - scale**2 / 8
    np.testing.assert_allclose(jax.jit(jax.grad(solved))(0.0), sum(slopes), 1e-6)
    assert_plain_float32(solved, np.float32(0))


def test_a_mean_field_reaches_the_factors_of_prml_10_1_3():
    x = np.array([1.0, 2.5, 0.5, 4.0, 2.0], np.float32)

    def loss(q):
        (mean,), precision = q["mean"], q["precision"]
        log, expected = precision.mean_params
        squares = ((x - mean.mean) ** 2 + mean.variance).sum()
        return (
            expected * squares / 2 - (len(x) / 2 - 1) * log - mean.entropy() - precision.entropy()
        )

    init = {"mean": [pj.Normal(0, 1)], "precision": pj.Gamma(1, 1)}
    result = pj.natural_gradient(loss, init, learning_rate=optax.constant_schedule(0.7), steps=200)
    (mean,), precision = result.value["mean"], result.value["precision"]
    assert result.converged
    wanted = [x.mean(), x.var(ddof=1) / 5, 1 / x.var(ddof=1)]
    np.testing.assert_allclose([mean.loc, mean.variance, precision.mean], wanted, 2e-3)


def test_a_random_loss_converges_only_once_it_has_arrived():
    def loss(q, key):
        return (
            -pj.Normal(jnp.array([3.0, -1.0]), 0.5).log_prob(q.sample(key, 8)).sum(1).mean()
            - q.entropy()
        )

    init, options = pj.Independent(pj.Normal([0, 0], 1)), {"key": jax.random.key(0), "steps": 400}
    result = pj.natural_gradient(loss, init, learning_rate=0.02, **options)
    assert result.converged
    assert result.steps == 400
    np.testing.assert_allclose(jax.tree.leaves(result.value), [[3, -1], [0.5, 0.5]], atol=0.06)
    with pytest.warns(UserWarning, match="mean gradient is still far from 0"):
        assert not pj.natural_gradient(loss, init, learning_rate=1e-4, **options).converged


def test_a_leaf_of_another_kind_is_named():
    with pytest.raises(TypeError, match=r"StudentT is not an exponential family, at init\['b'\]"):
        pj.natural_gradient(
            sum, {"a": pj.Normal(0, 1), "b": pj.StudentT(3, 0, 1)}, learning_rate=1, steps=1
        )
    with pytest.raises(TypeError, match=r"an array .* at init\[1\]; pass an Optax optimizer"):
        pj.natural_gradient(sum, [pj.Normal(0, 1), 2.0], learning_rate=1, steps=1)
    with pytest.raises(TypeError, match=r"see `pj.minimize`"):
        pj.natural_gradient(sum, [2.0], learning_rate=1, steps=1, optimizer=optax.sgd(1))


@pytest.mark.parametrize("random", [False, True])
def test_a_step_out_of_the_family_is_shortened(random):
    """A logistic regression of 500 rows, whose posterior is all but its Laplace approximation."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 3)).astype(np.float32)
    y = rng.random(500) < special.expit(features @ [1.5, -1, 0.3])
    signed = features * np.where(y, 1, -1)[:, None].astype(np.float32)
    prior = pj.MultivariateNormal(np.zeros(3), np.eye(3))
    noise = rng.normal(size=(4, 3)).astype(np.float32)
    noise = np.linalg.qr(noise - noise.mean(0))[0] * 2  # of mean 0 and covariance I

    def loss(q, key=None):
        w = q.loc + noise @ q.scale_tril.T if key is None else q.sample(key, 8)
        return jax.nn.softplus(-w @ signed.T).sum(1).mean() + pj.kl_divergence(q, prior)

    key = jax.random.key(0) if random else None
    result = pj.natural_gradient(loss, prior, learning_rate=0.05, steps=600, key=key)
    laplace = optimize.minimize(lambda w: np.logaddexp(0, -signed @ w).sum() + w @ w / 2, [0, 0, 0])
    spread = special.expit(signed @ laplace.x) * special.expit(-signed @ laplace.x)
    std = np.linalg.inv(np.eye(3) + signed.T * spread @ signed).diagonal() ** 0.5
    assert result.converged
    np.testing.assert_allclose((result.value.loc - laplace.x) / std, 0, atol=0.35)
    np.testing.assert_allclose(result.value.std, std, 0.15)
