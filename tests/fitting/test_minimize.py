"""Unconstrained parameters, and the optimisers that work on them."""

import chex
import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import prmljax as pj
from tests.datasets import table
from tests.registry.families import FAMILIES, each
from tests.tracing import assert_plain_float32, compilations
from tests.user_families import InverseGaussian

pytestmark = pytest.mark.logic
KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SLOW = optax.adam(0.05)
X = RNG.gamma(3, 0.5, 500).astype(np.float32)


@each(FAMILIES)
def test_any_raw_value_gives_a_valid_distribution(case):
    @jax.jit
    def rebuilt(d, kept, steps):
        raw, constrain = pj.unconstrain(d)
        new = constrain(jax.tree.map(lambda x, step: kept * x + step, raw, steps))
        return new, new._valid()

    d = case.make()
    raw = jax.eval_shape(lambda d: pj.unconstrain(d)[0], d)
    assert not any("total_count" in path for path in raw)

    def noise(size):
        return {path: RNG.normal(0, size, x.shape).astype(x.dtype) for path, x in raw.items()}

    chex.assert_trees_all_close(rebuilt(d, 1, noise(0))[0], d, rtol=2e-6, atol=1e-7)
    for size in 1, 1e4:
        assert np.asarray(rebuilt(d, 0, noise(size))[1]).all()


@pytest.mark.parametrize(
    ("make", "free"),
    [
        (lambda: pj.Binomial(5, 0.3), lambda d: [d.probs]),
        (lambda: pj.Categorical([0.2, 0.5, 0.3]), lambda d: [d.probs[:2]]),
        (
            lambda: pj.NormalWishart([1, 2], 0.5, 3, [[2, 1], [1, 3]]),
            lambda d: [d.loc, d.count, d.df, d.scale_tril[np.tril_indices(2)]],
        ),
    ],
)
def test_the_log_determinant_is_that_of_the_jacobian(make, free):
    @jax.jit
    def both(d):
        raw, constrain = pj.unconstrain(d)
        flat, unravel = jax.flatten_util.ravel_pytree(raw)
        jacobian = jax.jacfwd(lambda x: jnp.hstack(free(constrain(unravel(x)))))(flat)
        return constrain.log_det_jacobian(raw), jacobian

    found, jacobian = both(make())
    np.testing.assert_allclose(found, np.linalg.slogdet(jacobian)[1], 1e-5)


def test_parameters_on_an_edge_have_finite_raw_values():
    edges = pj.Poisson(0), pj.Bernoulli(1), pj.StudentT(np.inf), pj.Categorical(logits=[-np.inf, 0])
    chex.assert_tree_all_finite(pj.unconstrain(edges)[0])


def test_paths_and_frozen():
    model = pj.NormalMeanModel(pj.Normal(0, 1), 2).update([1.0])
    tree = {"d": pj.Normal(0, variance=4), "m": model, "w": [1.5, 3]}
    raw, _ = pj.unconstrain(tree, frozen=("d.variance", "m.prior"))
    assert set(raw) == {"d.loc", "m.scale", "w.0"}
    with pytest.raises(ValueError, match=r"frozen names 'd.rate', but the parameters are: d.loc"):
        pj.unconstrain(tree, frozen=("d.rate",))


def test_maximum_likelihood_agrees_with_scipy(dtype):
    result = pj.maximum_likelihood(pj.Gamma(1, 1), X)
    shape, _, scale = stats.gamma.fit(X.astype(float), floc=0)
    assert result.converged
    assert np.isfinite(result.history).sum() == int(result.steps) < 40
    np.testing.assert_allclose(
        [result.value.concentration, result.value.rate], [shape, 1 / scale], 1e-4
    )
    np.testing.assert_allclose(result.loss, -stats.gamma(shape, 0, scale).logpdf(X).mean(), 1e-5)
    with compilations() as seen:
        pj.maximum_likelihood(pj.Gamma(2, 3), X[::-1])
    assert not seen


def test_newcombs_student_t():
    times = table("MASS", "newcomb").iloc[:, -1]
    d = pj.maximum_likelihood(pj.StudentT(5, 20, 10), times).value
    np.testing.assert_allclose([d.df, d.loc, d.scale], [2.1311, 27.4018, 3.8104], atol=5e-4)
    assert pj.maximum_likelihood(pj.StudentT(5, 20, 10), times, frozen=("df",)).value.df == 5


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_scale_of_the_data_does_not_matter(unit):
    d = pj.maximum_likelihood(pj.Normal(0, 3 * unit), X * unit).value
    np.testing.assert_allclose([d.loc, d.scale], [X.mean() * unit, X.std() * unit], rtol=1e-4)


@pytest.mark.parametrize("offset", [1e2, 1e4, -1e5])
def test_data_far_from_the_start(offset):
    x = (X + np.float32(offset)).astype(float)
    result = pj.maximum_likelihood(pj.Normal(0, 1), x)
    assert result.converged
    np.testing.assert_allclose(result.value.loc, x.mean(), rtol=1e-6)
    np.testing.assert_allclose(result.value.scale, x.std(), rtol=1e-3)
    with pytest.warns(UserWarning, match="not converged in 1000 steps"):
        assert not pj.maximum_likelihood(pj.Normal(0, 1), x, optimizer=SLOW).converged


def test_weights_and_their_implicit_derivatives():
    x, weights = np.float32([1, 2, np.nan, 6]), np.float32([1, 2, 0, 1])

    def loc(x, weights):
        return pj.maximum_likelihood(pj.Normal(0, 1), x, weights=weights).value.loc

    value, (by_x, by_weight) = jax.jit(jax.value_and_grad(loc, (0, 1)))(x, weights)
    np.testing.assert_allclose([value, *by_x], [2.75, *weights / 4], atol=1e-5)
    np.testing.assert_allclose(by_weight[weights > 0], (x - 2.75)[weights > 0] / 4, atol=1e-5)


def test_minibatches():
    result = pj.maximum_likelihood(pj.Normal(0, 1), X, batch_size=64, key=KEY, steps=2000)
    assert result.steps == 2000
    assert result.converged
    np.testing.assert_allclose(
        [result.value.loc, result.value.scale], [X.mean(), X.std()], rtol=0.02
    )


def test_vmap_over_data_sets_and_a_users_family():
    data = X.reshape(5, 100)
    d = jax.vmap(lambda x: pj.maximum_likelihood(InverseGaussian(1.0, 3.0), x).value)(data)
    shape = 1 / ((1 / data).mean(1) - 1 / data.mean(1))
    np.testing.assert_allclose([d.loc, d.shape], [data.mean(1), shape], rtol=1e-3)


def test_a_network_beside_a_distribution():
    x = np.linspace(-2, 2, 400, dtype=np.float32)[:, None]
    y = np.sin(x[:, 0]) + 0.1 * np.random.default_rng(1).normal(size=400).astype(np.float32)

    def loss(model):
        return -model["noise"].log_prob(y - jax.vmap(model["net"])(x)).mean()

    init = {"net": eqx.nn.MLP(1, "scalar", 8, 1, jnp.tanh, key=KEY), "noise": pj.Normal(0, 1)}
    with pytest.warns(UserWarning, match="not converged in 1000 steps"):
        result = pj.minimize(loss, init, optimizer=optax.adam(0.02), frozen=("noise.loc",))
    np.testing.assert_allclose(result.value["noise"].scale, 0.1, rtol=0.15)
    assert result.value["noise"].loc == 0


def test_the_nile_variances():
    """Durbin and Koopman's local level."""
    flow = table("datasets", "Nile")["value"].to_numpy(np.float32)[:, None]

    def loss(parts):
        def step(state, y):
            after = parts["motion"].marginal(parts["sensor"].posterior(state, y))
            return after, parts["sensor"].marginal(state).log_prob(y)

        return -jax.lax.scan(step, pj.MultivariateNormal([0], [[1e12]]), flow)[1][1:].sum()

    init = {name: pj.LinearGaussian([[1]], covariance=[[1e4]]) for name in ("sensor", "motion")}
    result = pj.minimize(
        loss, init, frozen=[f"{k}.{p}" for k in init for p in ("matrix", "offset")]
    )
    assert result.converged
    np.testing.assert_allclose(
        [result.value[k].covariance[0, 0] for k in init], [15099, 1469.1], 1e-3
    )


def test_a_step_to_nan_ends_at_the_last_good_value():
    with pytest.warns(UserWarning, match="step 3 gave NaN"):
        result = pj.minimize(lambda x: x + 0 * jnp.log(x), 2.5, optimizer=optax.sgd(1.0), steps=5)
    assert (result.value, result.loss, result.steps, result.converged) == (0.5, 0.5, 2, False)
    np.testing.assert_array_equal(result.history, [1.5, 0.5, np.nan, np.nan, np.nan])


def test_too_few_or_too_small_steps_have_not_converged():
    for optimizer in optax.sgd(1e-3), optax.sgd(1e-12):
        with pytest.warns(UserWarning, match="not converged in 50"):
            assert not pj.minimize(
                lambda x: (x - 3) ** 2, 1.0, optimizer=optimizer, steps=50
            ).converged


@pytest.mark.filterwarnings("ignore:m.*(not converged|no step lowers|no finite opt|gave NaN)")
def test_no_false_convergence():
    assert not pj.maximum_likelihood(pj.Normal(0, 1), np.full(500, 2.0)).converged
    assert not pj.minimize(jnp.negative, 0.0, steps=20).converged
    assert not pj.minimize(lambda x: 1e6 + (x - 3) ** 2, 0.0, optimizer=optax.sgd(1e-9)).converged
    tiny = pj.minimize(lambda x: 1e-8 * (x - 3) ** 2, 0.0)
    assert tiny.converged == (abs(tiny.value - 3) < 0.03)


def test_a_start_at_the_minimum_has_converged():
    result = pj.maximum_likelihood(pj.Normal(X.mean(), X.std()), X)
    assert result.converged
    assert result.steps < 5


def test_only_a_progress_bar_calls_back(capsys):
    assert_plain_float32(
        lambda x: pj.maximum_likelihood(pj.Normal(x[0], 1), x, optimizer=optax.sgd(0.1)).value, X
    )
    with pytest.warns(UserWarning, match="not converged in 250"):
        pj.minimize(jnp.square, 1.0, optimizer=optax.sgd(1e-3), steps=250, progress=True)
    jax.effects_barrier()
    assert "250/250" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pj.maximum_likelihood(pj.Gamma(1, 1), [1, -2]), r"x\[1\] is -2"),
        (lambda: pj.maximum_likelihood(pj.Gamma(1, 1), [1, np.nan]), r"x\[1\] is nan"),
        (lambda: pj.maximum_likelihood(pj.Gamma(1, 1), []), "N ≥ 1"),
        (
            lambda: pj.maximum_likelihood(pj.Gamma(1, 1), [1, 2], weights=[0, 0]),
            "every weight is 0",
        ),
        (lambda: pj.maximum_likelihood(pj.Gamma(1, 1), [1, 2], weights=[1]), "x has 2 rows"),
        (lambda: pj.maximum_likelihood(pj.Gamma(1, 1), [1, 2], batch_size=1), "and a key"),
        (lambda: pj.minimize(lambda d: d.mean, pj.Gamma([1, 2], 1)), "must return one number"),
        (lambda: pj.minimize(lambda x: x * 1.0, 3), "no free parameter"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
