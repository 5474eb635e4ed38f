"""Vector models at sizes and offsets where the direct formulas fail."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import prmljax as pj
from prmljax.kernels import platforms
from tests.oracle import exactly, lbeta, lg, ln
from tests.registry.arrays import log_b, matrix
from tests.registry.models import VECTORS
from tests.tracing import equations

pytestmark = pytest.mark.xdist_group(VECTORS)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.by_platform
def test_a_large_offset_keeps_the_covariance(grouped):
    rng, rows = np.random.default_rng(0), 1_000_003
    x = (rng.normal(size=(rows, 3)) @ [[1, 0.5, 0], [0, 1, 0.5], [0.5, 0, 1]] + 1e4).astype("f4")
    groups = {"groups": np.zeros(rows, int), "num_groups": 1} if grouped else {}
    fitted = pj.MultivariateNormalModel.noninformative(3).update(x, **groups).mle()
    np.testing.assert_allclose(fitted.covariance.squeeze(), np.cov(x.T, bias=True), rtol=3e-6)


def test_the_evidence_under_a_strong_wishart_prior():
    x, df, scale = np.array([[1.0, 0.5], [-0.25, 2], [0.5, 0.5]]), 2**24, [[2, 0.5], [0.5, 1]]
    model = pj.MultivariateNormalCovarianceModel(
        pj.InverseWishart(df, df * np.array(scale)), [0, 0]
    )
    before = df * matrix(scale)
    after = before + matrix(x.T @ x)
    want = log_b(mp.mpf(df), before**-1) - log_b(mp.mpf(df + 3), after**-1) - 3 * ln(2 * mp.pi)
    np.testing.assert_allclose(model.update(x).log_evidence(), float(want), rtol=2e-6)


def test_the_evidence_of_large_count_vectors():
    x = np.random.default_rng(0).multinomial(10**6, [0.2, 0.3, 0.5], 100)
    ways = sum(lg(10**6 + 1) - sum(lg(k + 1) for k in row) for row in exactly(x))
    want = ways + lbeta(*exactly(x.sum(0) + 2)) - lbeta(2, 2, 2)
    model = pj.MultinomialModel(pj.Dirichlet([2, 2, 2]))
    for got in model.update(x), model.update(x[:50]).update(x[50:]):
        np.testing.assert_allclose(got.log_evidence(), float(want), atol=0.01, rtol=0)


@pytest.mark.by_platform
def test_a_class_is_counted_past_the_last_exact_integer():
    x = np.zeros(2**24 + 2**20, np.int8)
    model = pj.CategoricalModel(pj.Dirichlet([2, 2])).update(x)
    assert model.posterior().concentration.tolist() == [len(x) + 2, 2]


@pytest.mark.logic
@pytest.mark.parametrize(
    ("make", "event", "derivative"),
    [
        (lambda: pj.CategoricalModel.noninformative(64), (), False),
        (lambda: pj.MultivariateNormalModel.noninformative(8), (8,), False),
        (lambda: pj.MultivariateNormalModel.noninformative(8), (8,), True),
    ],
)
@pytest.mark.parametrize(("strategy", "rows"), [(platforms.CPU, 10**7), (platforms.GPU, 10**8)])
def test_no_array_has_64_numbers_for_each_row(make, event, derivative, strategy, rows):
    """The rows are enough to fill several of the platform's blocks."""

    def run(x, ids):
        return jax.tree.leaves(make().update(x, groups=ids, num_groups=100).mle())[0].sum()

    shapes = jax.ShapeDtypeStruct((rows, *event), jnp.float32), jax.ShapeDtypeStruct((rows,), "i4")
    with platforms.using(strategy):
        traced = jax.make_jaxpr(jax.grad(run) if derivative else run)(*shapes)
    assert max(out.aval.size for e in equations(traced.jaxpr) for out in e.outvars) < 10 * rows


@pytest.mark.parametrize("weight", [None, 3, 1e6])
@pytest.mark.parametrize("rows", [7, 13, 300])
def test_a_mean_between_two_floats_leaves_the_scatter_right(rows, weight):
    x = 1e6 + np.random.default_rng(0).integers(-9, 10, (rows, 2))
    model = pj.MultivariateNormalModel.noninformative(2).update(x, weights=weight)
    np.testing.assert_allclose(model.mle().covariance, np.cov(x.T, bias=True), atol=3e-5)
    columns = pj.NormalModel.noninformative().update(x, weights=weight)
    np.testing.assert_allclose(columns.mle().variance, x.var(0), 1e-6)


@pytest.mark.logic
def test_too_few_or_collinear_rows_stay_improper():
    x = np.float32([[1, 2], [3, 1], [0.1, 0.3], [0.2, 0.6], [0.7, 2.1], [1, 2], [3, 1], [2, 6]])
    model = pj.MultivariateNormalModel.noninformative(2)
    model = model.update(x, groups=[1, 1, 2, 2, 2, 3, 3, 3], num_groups=4)
    assert model.is_proper().tolist() == [False, False, False, True]
    for found in model.marginals(), jax.jit(type(model).marginals)(model):
        for leaf in jax.device_get(jax.tree.leaves(found)):
            assert leaf.shape == (4, 2)
            assert np.isnan(leaf[:3]).all()
            assert np.isfinite(leaf[3]).all()
    # The classical result: a t of N − D degrees of freedom, whose scale is S / (N (N − D)).
    mean = model.posterior().mean_marginal()[3]
    assert mean.df == 1
    np.testing.assert_allclose(mean.scale_matrix, np.cov(x[5:].T, bias=True), rtol=1e-5)


@pytest.mark.logic
def test_a_wrong_dimension_is_named():
    model = pj.MultivariateNormalModel.noninformative(2)
    with pytest.raises(ValueError, match=r"\(rows, \*batch, 2\), but has shape \(4, 3\)"):
        model.update(np.ones((4, 3)))
    with pytest.raises(ValueError, match="loc has dimension 3, but the prior has 2"):
        pj.MultivariateNormalPrecisionModel(pj.Wishart(3, np.eye(2)), np.zeros(3))
    with pytest.raises(ValueError, match="covariance must be a symmetric, positive definite"):
        pj.MultivariateNormalMeanModel.noninformative([[1, 2], [2, 1]])


@pytest.mark.logic
def test_one_column_of_timestamps_keeps_its_spread():
    x = np.c_[np.arange(50.0), 1.7e9 + np.arange(50.0)]
    x[::2, 0] = 0
    fitted = pj.MultivariateNormalModel.noninformative(2).update(x).mle()
    np.testing.assert_allclose(fitted.covariance, np.cov(x.T, ddof=0), rtol=1e-5)


@pytest.mark.logic
def test_rounding_that_outweighs_the_prior_gives_nan_and_its_cause():
    x = np.random.default_rng(0).normal(size=(3, 1, 8)) * np.array([[1], [2e3], [1e5]])
    model = pj.MultivariateNormalCovarianceModel(pj.InverseWishart(9, np.eye(8)), np.zeros(8))
    model = model.update(x)
    for result in model.log_evidence, lambda: model.posterior().df, lambda: model.predictive().df:
        with pytest.warns(
            UserWarning, match=r"outweighs the prior for 2 of 3 members, first \[1\]"
        ):
            assert np.isnan(result()).tolist() == [False, True, True]
