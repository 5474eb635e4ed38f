"""The kernels that a GPU would get: lowered for CUDA, and run on whichever device there is."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from prmljax.numerics import summation
from prmljax.numerics.summation import Groups

pytestmark = pytest.mark.logic

ROWS, GROUPS = 10**8, 10**5
KEY = jax.eval_shape(jax.random.key, 0)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def ids(rows):
    return jax.ShapeDtypeStruct((rows,), np.int32)


def intervals(x, ids):
    model = pj.NormalModel.noninformative().update(x, groups=ids, num_groups=GROUPS)
    return model.posterior().mean_marginal().interval(0.95)


def vector_evidence(x, ids):
    model = pj.MultivariateNormalModel(pj.NormalWishart(np.zeros(4), 1, 6, np.eye(4)))
    return model.update(x, groups=ids, num_groups=GROUPS).log_evidence()


def classes(x, ids):
    return pj.CategoricalModel.noninformative(10).update(x, groups=ids, num_groups=GROUPS)


def poisson_evidence(weights, x):
    return pj.PoissonModel(pj.Gamma(1.0, 1.0)).update(x, weights=weights).log_evidence()


def beta(a, b, key):
    return pj.Beta(a, b).log_prob(pj.Beta(a, b).sample(key)), pj.Beta(a, b).quantile(0.1)


def gaussians(covariance, x):
    return pj.MultivariateNormal(x[0], covariance).log_prob(x)


def em(x, loc):
    start = pj.Mixture(np.full(16, 1 / 16), pj.MultivariateNormal(loc, np.eye(8)))
    return pj.em(start, x, steps=10).value


def kernel_density(data, x):
    return pj.KernelDensity(data, 0.5).log_prob(x).sum()


def neighbors(data, x):
    return pj.nearest_neighbors(data, x, 10)


KERNELS = [
    (intervals, floats(ROWS), ids(ROWS)),
    (vector_evidence, floats(10**7, 4), ids(10**7)),
    (classes, ids(ROWS), ids(ROWS)),
    (jax.grad(poisson_evidence), floats(ROWS), floats(ROWS)),
    (beta, floats(10**7), floats(10**7), KEY),
    (gaussians, floats(256, 256), floats(10**5, 256)),
    (em, floats(10**6, 8), floats(16, 8)),
    (jax.grad(kernel_density), floats(20_000, 8), floats(4000, 8)),
    (neighbors, floats(50_000, 32), floats(4000, 32)),
]


def lowered(platform, f, *args):
    return jax.export.export(jax.jit(f), platforms=[platform])(*args).mlir_module()


def longest_loop(program):
    """The most steps of any loop that runs a fixed number of them."""
    constants, steps = {}, [0]
    constant = r"(%\w+) = stablehlo.constant dense<(\d+)> : tensor<i32>"
    bound = r"cond \{\s+%\w+ = stablehlo.compare +LT, %iterArg\w*, (%c\w*)"
    for name, value, limit in re.findall(f"{constant}|{bound}", program):
        if limit:
            steps.append(int(constants[limit]))
        constants[name] = value
    return max(steps)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel[0].__name__)
def test_cuda_gets_short_loops_and_no_wide_floats(kernel):
    program = lowered("cuda", *kernel)
    assert longest_loop(program) <= 32
    assert not re.search(r"f64>|lapack_|callback", program)


def test_a_cpu_gets_many_small_blocks():
    assert longest_loop(lowered("cpu", *KERNELS[0])) == -(-ROWS // 2**18)


def test_no_accumulator_takes_much_of_a_large_group():
    rows = 100_000
    skewed = jnp.asarray(np.where(np.arange(rows) % 10, 3, np.arange(rows) % 7), jnp.int32)

    @jax.jit
    def slots(ids):
        return Groups.of(ids, 7).slot(ids, jnp.arange(rows, dtype=jnp.int32), jnp.ones(rows, bool))

    assert np.bincount(slots(skewed)).max() < 400
    program = lowered("cuda", lambda ids: Groups.of(ids, GROUPS).sizes, ids(ROWS))
    (counters,) = re.findall(r"\}\) : \(tensor<(\d+)xi32>, tensor<\d+x1xi32>", program)
    assert int(counters) >= 64 * GROUPS


@pytest.fixture
def _wide_kernels(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    monkeypatch.setattr(summation, "_WIDE_BLOCK", 2**19)
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("_wide_kernels")
def test_the_wide_kernels_give_the_same_numbers():
    rng, rows = np.random.default_rng(0), 2**19 + 1001
    groups = (1000 ** rng.random(rows, np.float32)).astype(np.int32) - 2  # skewed, some missing
    x = 1000 + rng.standard_normal(rows, np.float32)
    model = pj.NormalModel.noninformative().update(x, groups=groups, num_groups=998, missing="omit")
    count, total, squares = (np.bincount(groups + 1, (x - 1000.0) ** k)[1:] for k in range(3))
    np.testing.assert_array_equal(model.count, count)
    np.testing.assert_allclose(model.mle().loc, 1000 + total / count, rtol=1e-7)
    np.testing.assert_allclose(model.mle().variance, (squares - total**2 / count) / count, 2e-6)
    sizes = jax.jit(Groups.of, static_argnums=1)(groups, 900).sizes
    np.testing.assert_array_equal(sizes, count[:900])
    np.testing.assert_allclose(pj.Beta(30.0, 70.0).cdf(0.25), stats.beta.cdf(0.25, 30, 70), 1e-5)
