"""Kernel densities against SciPy and float64 brute force."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import prmljax as pj
from prmljax.numerics.special.exponential_sums import log_sum_exp_of_part
from tests.nonparametric.references import kernel_log_density, kernel_log_terms, normal, uniform
from tests.tracing import assert_derivatives, blend

KERNELS = "gaussian", "box", "epanechnikov"
KEY = jax.random.key(0)
LINE, PLANE, WEIGHTS = normal(0, 60), normal(1, 60, 2), uniform(2, 60)
FACTOR = np.array([[0.9, 0.0], [0.5, 0.7]], np.float32)
GRID = np.linspace(-7, 7, 561, dtype=np.float32)  # whose step divides the box's sides
MESH = np.stack(np.meshgrid(GRID, GRID, indexing="ij"), -1)
LEVELS = np.array([1e-4, 0.01, 0.3, 0.5, 0.9, 0.999], np.float32)
gradients = jax.jit(jax.grad(lambda d, x, counts: (counts * d.log_prob(x)).sum(), (0, 1)))


@pytest.mark.logic
@pytest.mark.parametrize("kernel", KERNELS)
def test_integrates_to_one_with_its_moments_and_matches_brute_force(kernel):
    data, weights = PLANE[:16], WEIGHTS[:16]
    d = pj.KernelDensity(data, FACTOR, kernel=kernel, weights=weights)
    density, points = np.exp(np.asarray(d.log_prob(MESH), float)).ravel(), MESH.reshape(-1, 2)
    want = np.exp(kernel_log_density(data, FACTOR, points[::61], kernel, weights))
    assert_allclose(density[::61], want, rtol=2e-5, atol=1e-8 * (kernel != "gaussian") + 1e-37)
    assert_allclose(density.sum() * (14 / 560) ** 2, 1, atol=2e-3)
    assert_allclose(d.covariance, np.cov(points.T, aweights=density, ddof=0), atol=4e-3)


@pytest.mark.logic
@pytest.mark.parametrize(("dim", "rank", "kernel"), [(19, 1, "gaussian"), (19, 0, "box")])
def test_many_features(dim, rank, kernel):
    data, x, bandwidth = normal(0, 60, dim), normal(1, 9, dim), 5 + uniform(2, *(dim,) * rank)
    got = pj.KernelDensity(data, bandwidth, kernel=kernel).log_prob(x)
    assert np.isfinite(got).all()
    assert_allclose(got, kernel_log_density(data, bandwidth, x, kernel), rtol=1e-6)


@pytest.mark.by_platform
def test_agrees_with_scipy_across_tiles():
    data, weights = normal(0, 2500, 6) @ uniform(1, 6, 6) + 100, uniform(3, 2500)
    x = data[:300] + normal(2, 300, 6) / 4
    d = pj.KernelDensity.fit(data, weights=weights)
    peer = stats.gaussian_kde(data.T.astype(float), weights=weights.astype(float))
    assert_allclose(d.bandwidth, np.linalg.cholesky(peer.covariance), atol=2e-6)
    assert_allclose(d.log_prob(x), peer.logpdf(x.T), rtol=2e-5)


def hard_cases():
    """Points in two blocks, with weights and queries, for a bandwidth of ¼."""
    data, weights, x = normal(0, 2500, 6), uniform(1, 2500), normal(2, 128, 6)
    late = np.arange(2500, dtype=np.float32)[:, None] >= 2200
    yield data + 1e5, weights, x + 1e5
    yield np.where(late, data + 1e4, data), weights, x + 1e4
    yield np.where(late, data + 1e4, data), weights, x
    yield data, weights, np.concatenate([x[1:], x[:1] * 1e6])
    yield np.where(late, data + 50, data), np.where(late[:, 0], 1e18, 1e-18) * weights, x
    for nats in 30, 50, 60, 80, 86, 90, 120:  # from sums that need no shift to terms that underflow
        yield data / 100, weights, x / 100 + np.float32(nats / 48) ** 0.5


@pytest.mark.by_platform
def test_no_block_loses_digits_to_distance_or_underflow():
    factor = np.eye(6, dtype=np.float32) / 4
    for data, weights, x in hard_cases():
        got = pj.KernelDensity(data, factor, weights=weights).log_prob(x)
        want = kernel_log_density(data, factor, x[-16:], weights=weights)
        assert_allclose(np.asarray(got)[-16:], want, rtol=4e-7, atol=1e-6)


def test_an_unshifted_sum_is_right_to_rounding_over_its_whole_range(dtype):
    x = -np.geomspace(1e-3, 85, 10_000, dtype=dtype)
    got = jax.jit(log_sum_exp_of_part)(x[:, None], np.zeros_like(x))
    assert_allclose(got, x, rtol=np.finfo(dtype).eps, atol=1.5 * np.finfo(dtype).eps)


def test_right_far_into_the_tails_and_at_any_scale_or_offset():
    x = np.array([0, 5, -40, 1e4, 1e9, -1e17], np.float32)
    clusters = LINE + np.where(np.arange(60) % 2, 1e6, 0).astype(np.float32)
    for data, h, at in (
        (LINE, 0.3, x),
        (LINE * 1e-30, 3e-31, x * 1e-30),
        (LINE * 1e30, 3e29, x.clip(-1e4, 1e4) * 1e30),
        (clusters, 0.3, clusters[:6] + 0.25),
    ):
        want = kernel_log_density(data, np.float32(h), at)
        assert_allclose(pj.KernelDensity(data, h).log_prob(at), want, rtol=1e-6)
    edges = pj.KernelDensity(LINE, 0.3).log_prob([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e30])
    np.testing.assert_array_equal(edges, [np.nan] + [-np.inf] * 5)


def test_gradients_in_the_far_tail():
    data, x = normal(0, 2500), np.full(300, 1e4, np.float32)
    slopes, slope = gradients(pj.KernelDensity(data, 0.5), x, np.eye(300, dtype=np.float32)[0])
    gap = 1e4 - float(data.max())
    assert_allclose([slope[0], slopes.bandwidth], [-gap / 0.25, gap**2 / 0.125 - 2], rtol=1e-6)
    assert_allclose(slopes.data, (data.max() == data) * gap / 0.25, rtol=1e-6)


@pytest.mark.logic
def test_derivatives_in_queries_data_weights_and_bandwidth(x64):
    def f(t):
        move = lambda x, seed: x.astype(float) + t * uniform(seed, *x.shape).astype(float)  # noqa: E731
        d = pj.KernelDensity(move(PLANE, 0), move(FACTOR[1], 1), weights=move(WEIGHTS, 2))
        return blend(d.log_prob(move(normal(3, 4, 2), 4)))

    assert_derivatives(jax.jit(f), second_order=True)


@pytest.mark.by_platform
def test_gradients_across_tiles_and_rows_of_no_weight():
    data, weights, x = normal(0, 2500), uniform(1, 2500), normal(2, 300)
    data[[3, -1]], weights[[3, -1]] = np.nan, 0
    d = pj.KernelDensity(data, 0.5, weights=weights)
    slopes, slope = gradients(d, x, np.ones_like(x))
    data, weights = np.nan_to_num(data).astype(float), weights.astype(float)
    heights = np.exp(kernel_log_terms(data, 0.5, x))
    ratios, z = heights / (heights @ weights)[:, None], (x[:, None] - data) / 0.5
    assert_allclose(slope, -(ratios * weights * z).sum(1) / 0.5, atol=1e-5)
    assert_allclose(slopes.data, (ratios * weights * z).sum(0) / 0.5, atol=1e-5)
    assert_allclose(slopes.bandwidth, ((ratios * weights * z * z).sum() - 300) / 0.5, rtol=1e-4)
    want = (ratios.sum(0) - 300 / weights.sum()) * (weights > 0)
    assert_allclose(slopes.weights, want, atol=1e-5)


@pytest.mark.logic
def test_value_and_gradient_of_1e5_by_1e5_need_under_500_megabytes():
    def loss(data, factor, weights, x):
        return pj.KernelDensity(data, factor, weights=weights).log_prob(x).sum()

    shapes = (100_000, 8), (8, 8), (100_000,), (100_000, 8)
    arrays = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    program = jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3))).lower(*arrays).compile()
    assert 0 < program.memory_analysis().temp_size_in_bytes < 500e6


@pytest.mark.logic
@pytest.mark.parametrize("kernel", KERNELS)
def test_tails_quantiles_and_draws(kernel):
    d = pj.KernelDensity(LINE, 0.6, kernel=kernel, weights=WEIGHTS)
    shape = {
        "gaussian": stats.norm(0, 0.6),
        "box": stats.uniform(-0.3, 0.6),
        "epanechnikov": stats.beta(2, 2, -0.6, 1.2),
    }[kernel]

    def cdf(x):
        return shape.cdf(np.asarray(x, float)[:, None] - LINE) @ WEIGHTS / WEIGHTS.sum(dtype=float)

    x = np.array([-9, -2, -0.5, 0, 1.7, 9], np.float32)
    assert_allclose(d.cdf(x), cdf(x), rtol=3e-5)
    assert stats.kstest(d.sample(KEY, 4000), cdf).pvalue > 0.01
    if kernel != "epanechnikov":
        assert_allclose(cdf(d.quantile(LEVELS)), LEVELS, rtol=1e-5, atol=1e-8)


@pytest.mark.logic
def test_the_upper_tail_keeps_its_digits():
    x = np.array([0, 3, 8, 40, 1e3, 1e6], np.float32)
    want = special.logsumexp(stats.norm.logsf(x[:, None], LINE.astype(float), 0.5), 1, 1 / 60)
    assert_allclose(pj.KernelDensity(LINE, 0.5).log_sf(x), want, rtol=2e-6)


@pytest.mark.logic
def test_a_quantile_in_a_gap_is_the_least_point_that_reaches_the_level():
    d = pj.KernelDensity(np.repeat([0.0, 100.0], 30), 2.0, kernel="box")
    got = d.quantile(np.array([0, 0.25, 0.5, 0.625, 0.75, 1], np.float32))
    assert_allclose(got, [-1, 0, 1, 99.5, 100, 101], atol=2e-5)


@pytest.mark.logic
def test_draws_of_vectors_have_the_covariance():
    d = pj.KernelDensity(PLANE / 10, FACTOR, kernel="epanechnikov", weights=WEIGHTS)
    assert_allclose(np.cov(np.asarray(d.sample(KEY, 40_000)).T), d.covariance, atol=3e-3)


@pytest.mark.logic
def test_leave_one_out_likelihood():
    terms, rest = kernel_log_terms(LINE, 0.4, LINE), WEIGHTS * (1 - np.eye(60))
    want = WEIGHTS @ special.logsumexp(terms, 1, rest / rest.sum(1, keepdims=True))
    assert_allclose(pj.KernelDensity(LINE, 0.4, weights=WEIGHTS).loo_log_likelihood(), want, 2e-6)


@pytest.mark.parametrize("kernel", ["gaussian", "box"])
def test_a_grid_matches_the_exact_density(kernel):
    data = normal(0, 3000) + 1e3
    d = pj.KernelDensity(data, 0.3, kernel=kernel)
    # A window inside the data, one much narrower than the kernel, and one past their end.
    for limits in (999, 1001.5), (1000, 1000.01), (1002, 1010):
        grid, density = d.on_grid(100, range=limits)
        assert_allclose(grid, np.linspace(*limits, 100), rtol=2e-7)
        if kernel == "gaussian":
            assert_allclose(density, np.exp(kernel_log_density(data, 0.3, grid)), atol=2e-6)
        else:  # a point within 2.5 working cells of a face may count in part
            blur = 2.5 * (limits[1] - limits[0] + 12 * 0.3 / 12**0.5) / 2**14
            gaps = abs(np.asarray(grid, float)[:, None] - data)
            least, most = ((gaps <= 0.15 + b).mean(1) / 0.3 for b in (-blur, blur))
            assert ((least - 2e-6 <= density) & (density <= most + 2e-6)).all()
        assert np.min(density) >= 0
    with pytest.raises(ValueError, match=r"bandwidth is too small .* narrow the range"):
        d.on_grid(100, range=(0, 1e5))


@pytest.mark.logic
def test_a_grid_skips_rows_of_no_weight_and_has_the_derivatives_of_the_density():
    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1, 2))
    def middle(data, bandwidth, weights):
        return pj.KernelDensity(data, bandwidth, weights=weights).on_grid(3, range=(-1, 1))[1][1]

    data, weights = LINE.copy(), WEIGHTS.copy()
    data[0], weights[:2] = np.nan, 0
    heights = stats.norm.pdf(np.nan_to_num(data, nan=99).astype(float), 0, 0.5)
    shares, z = weights / weights.sum(dtype=float), np.nan_to_num(data) / 0.5
    by_weight = np.where(np.isnan(data), 0, heights - heights @ shares)
    for scale in 1, 1e-30, 1e30:
        value, slopes = jax.device_get(middle(data, 0.5, weights * np.float32(scale)))
        assert_allclose(value, heights @ shares, rtol=2e-6)
        assert_allclose(slopes[0], -heights * shares * z / 0.5, atol=1e-4)
        assert_allclose(slopes[1], (heights * shares) @ (z * z - 1) / 0.5, rtol=1e-4)
        assert_allclose(slopes[2] * weights.sum() * scale, by_weight, atol=1e-5)
    for bad in (data, 0.5, WEIGHTS), (LINE, -0.5, WEIGHTS), (LINE, 0.5, WEIGHTS - 0.3):
        value, slopes = middle(*bad)
        assert np.isnan([value, slopes[1]]).all()


@pytest.mark.logic
def test_a_grid_of_two_features_covers_the_mass():
    (rows, columns), density = pj.KernelDensity(PLANE, FACTOR, weights=WEIGHTS).on_grid((40, 50))
    points = np.stack(np.meshgrid(rows, columns, indexing="ij"), -1).reshape(-1, 2)
    want = np.exp(kernel_log_density(PLANE, FACTOR, points, weights=WEIGHTS))
    assert_allclose(density, want.reshape(40, 50), atol=1e-3 * want.max())
    assert_allclose(np.trapezoid(np.trapezoid(density, columns), rows), 1, atol=1e-4)


@pytest.mark.logic
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pj.KernelDensity(LINE, 0.0), "bandwidth must be positive.* is 0"),
        (lambda: pj.KernelDensity(PLANE, [1.0, -1.0]), "bandwidth must be a vector .* positive"),
        (lambda: pj.KernelDensity(PLANE, FACTOR.T), "bandwidth must be .* lower triangular"),
        (lambda: pj.KernelDensity(PLANE, [1.0] * 3), r"bandwidth must have shape \(\) or \(2,\)"),
        (lambda: pj.KernelDensity(LINE, "scott"), "call KernelDensity.fit"),
        (lambda: pj.KernelDensity(LINE, 1.0, kernel="tophat"), "kernel must be one of"),
        (lambda: pj.KernelDensity([1.0, np.nan], 1.0), r"data must be finite.* data\[1\] is nan"),
        (lambda: pj.KernelDensity([1.0, 1e300], 1.0), "which float32 cannot hold"),
        (lambda: pj.KernelDensity([], 1.0), "data must have shape"),
        (lambda: pj.KernelDensity(np.ones((2, 2, 2)), 1.0), "data must have shape"),
        (lambda: pj.KernelDensity([1, 2], 1.0, weights=[1, -2]), r"weights\[1\] is -2"),
        (lambda: pj.KernelDensity([1, 2], 1.0, weights=[0, 0]), "every weight is 0"),
        (lambda: pj.KernelDensity([1, 2], 1.0, weights=[1]), "weights has shape"),
        (
            lambda: pj.KernelDensity(PLANE, 1.0).log_prob(np.ones((4, 3))),
            r"end in the shape \(2,\)",
        ),
        (lambda: pj.KernelDensity([1], 1.0).loo_log_likelihood(), "at least 2 rows"),
        (lambda: pj.KernelDensity(PLANE, 1.0).on_grid(100_000), "too large a grid"),
        (lambda: pj.KernelDensity(LINE, 1.0).on_grid(1), "size must be .* at least 2"),
        (lambda: pj.KernelDensity(LINE, 1.0).on_grid(range=(1, 0)), "low < high"),
        (lambda: pj.KernelDensity(np.eye(3), 1.0).on_grid(), "one or two features"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_vectors_have_no_cdf():
    with pytest.raises(NotImplementedError, match=r"quantile needs data of shape \(N,\)"):
        pj.KernelDensity(PLANE, 1.0).quantile(0.5)
