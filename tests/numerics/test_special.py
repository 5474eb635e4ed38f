"""The special functions against mpmath, from tiny shapes to huge ones."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import special

import prmljax as pj
from prmljax.numerics.random.rejection import threefry
from prmljax.numerics.special import saddle
from tests.oracle import assert_within_budget, exactly, lbeta, lg, ln, log_uniform, psi
from tests.tracing import assert_derivatives, blend


def test_stirling_remainder_and_digamma(dtype):
    rng = np.random.default_rng(0)
    x, y = log_uniform(rng, 1e-6, 1e9, (2, 60)).astype(dtype)
    remainder = saddle.stirling(jnp.asarray(x))
    assert_within_budget(remainder, lambda x: lg(x) - (x - 0.5) * ln(x) + x - ln(2 * mp.pi) / 2, x)
    assert_within_budget(saddle.digamma_gap(jnp.asarray(x)), lambda x: ln(x) - psi(x), x, size=abs)
    trigamma = saddle.trigamma_gap(jnp.asarray(x))
    assert_within_budget(trigamma, lambda x: mp.polygamma(1, x) - 1 / x, x, size=abs)
    rise = saddle.digamma_diff(x, y)
    assert_within_budget(rise, lambda x, y: psi(x + y) - psi(x), x, y, size=abs)


def test_deviance_keeps_its_relative_precision(dtype):
    rng = np.random.default_rng(0)
    x = log_uniform(rng, 1e-6, 1e9, 100).astype(dtype)
    m = (x * np.exp(rng.choice([-1, 1], 100) * log_uniform(rng, 1e-6, 30, 100))).astype(dtype)
    want = [float(x * ln(x / m) + m - x) for x, m in zip(*exactly((x, m)), strict=True)]
    np.testing.assert_allclose(saddle.deviance(x, m), want, rtol=16 * np.finfo(dtype).eps)


def tail_by_quadrature(log_density, t, slope, curvature):
    """The lower and the upper mass, and the density, of a log-concave variable at t."""
    with mp.workdps(40):
        top, way = log_density(t), 1 if slope < 0 else -1
        unit = min(1 / (abs(slope) + mp.sqrt(curvature)), 1)
        near, start, width = 0, 0, unit / 2
        nodes = mp.calculus.quadrature.GaussLegendre(mp.mp).get_nodes(0, 1, 3, 100)
        while (drop := log_density(t + way * start) - top) > -60:
            heights = (
                w * mp.exp(log_density(t + way * (start + u * width)) - top) for u, w in nodes
            )
            near += width * sum(heights)
            start += width
            # Steps double only along a straight stretch, since a flat one can end in a cliff.
            ahead = [log_density(t + way * (start + k * width)) for k in (0, 1, 2)]
            bend = abs(ahead[0] - 2 * ahead[1] + ahead[2])
            width *= 2 if bend < 1e-12 or (drop > -0.01 and width < 0.5) else 1
        near *= mp.exp(top)
        return (*((1 - near, near) if way > 0 else (near, 1 - near)), mp.exp(top))


def gamma_reference(a, x):
    if a < 100:
        lower, upper = mp.gammainc(a, 0, x, regularized=True), mp.gammainc(a, x, regularized=True)
        return lower, upper, mp.exp(a * ln(x) - x - lg(a))
    scale = lg(a)
    return tail_by_quadrature(lambda t: a * t - mp.exp(t) - scale, ln(x), a - x, x)


def beta_reference(a, b, x):
    """The third result is x times the density."""
    scale = lbeta(a, b)
    density = mp.exp(a * ln(x) + (b - 1) * mp.log1p(-x) - scale)
    if min(a, b) < 100:
        if a > b:
            return *beta_reference(b, a, 1 - x)[1::-1], density
        with mp.workdps(110):
            series = mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**5)
            lower = mp.exp(a * ln(x) + b * mp.log1p(-x) - lbeta(a, b)) * series / a
            return lower, 1 - lower, density
    n = a + b
    masses = tail_by_quadrature(
        lambda t: a * t - n * mp.log1p(mp.exp(t)) - scale,
        ln(x / (1 - x)),
        a - n * x,
        n * x * (1 - x),
    )
    return *masses[:2], density


def student_reference(df, z):
    inside, outside, density = beta_reference(mp.mpf(0.5), df / 2, z * z / (df + z * z))
    masses = outside / 2, (1 + inside) / 2
    return *(masses if z < 0 else masses[::-1]), density * df / (df + z * z)


KINDS = {
    "gamma": (lambda a: pj.Gamma(a, 1), gamma_reference, 1),
    "beta": (pj.Beta, beta_reference, 2),
    "student": (pj.StudentT, student_reference, 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_tails_and_quantiles(kind, dtype):
    make, reference, count = KINDS[kind]
    rng, size, eps = np.random.default_rng(2), 60, np.finfo(dtype).eps
    shapes = log_uniform(rng, 1e-3, 1e8, (count, size)).astype(dtype)
    level = (1 / (1 + np.exp(rng.choice([1, 4, 15], size) * rng.uniform(-1, 3, size)))).astype(
        dtype
    )
    d = make(*shapes)
    x = np.asarray(d.quantile(level))
    lower, upper = jax.device_get((d.cdf(x), d.sf(x)))
    assert not np.isnan(x).any()
    # The others have no float to stand at.
    usable = (abs(x) > 1e-30) & (abs(x) < 1e15) & ((kind != "beta") | (x < 1 - 1e-6))
    assert usable.sum() > size / 2
    for i in np.flatnonzero(usable):
        below, above, pull = map(float, reference(*exactly((*shapes[:, i], x[i]))))
        # `pull` is |x ∂cdf/∂x|. Each shape moves the cdf about as much as x does.
        for got, want in (lower[i], below), (upper[i], above):
            budget = eps * (64 * want * max(4, -np.log(want)) + 8 * pull)
            assert abs(got - want) <= budget, (shapes[:, i], x[i])
        p = float(level[i])
        miss, small = (below - p, p) if p < 0.5 else (above - (1 - p), 1 - p)
        assert abs(miss) <= eps * (64 * pull + 16 * small * (1 - np.log(small))), (shapes[:, i], p)


def test_the_upper_quantiles_of_a_gamma_of_tiny_shape():
    """As the shape a goes to 0, the upper tail at x is a E₁(x). The inverse Gamma reaches it.

    So does a Beta(b, a), at exp(−x / (b − ½)). In some of these the ratio b / a overflows.
    """
    a, b = np.float32([[1e-7, 1e-12, 1e-25, 1e-20, 1e-25, 1e-32], [1e4, 1e6, 1e8, 1e20, 1e28, 1e7]])
    x = np.array([[1e-9], [0.01], [0.26], [0.5], [2], [20]])
    levels = np.float32(a * special.exp1(x))
    usable = levels > 1e-37
    inverse, beta = (
        np.asarray(f(levels)) for f in (pj.InverseGamma(a, b).quantile, pj.Beta(b, a).quantile)
    )
    np.testing.assert_allclose(inverse[usable], (b / x)[usable], rtol=2e-4)
    np.testing.assert_allclose(beta[usable], np.exp(-x / (b - 0.5))[usable], rtol=3e-7)


@pytest.mark.logic
@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives_of_quantiles(kind, x64):
    """A quantile's derivative is made of the tail's, so this covers both."""
    make, _, count = KINDS[kind]
    shapes = np.array([[0.2, 1, 3, 500], [5, 1, 0.3, 2000]])[:count]
    level = np.array([0.9, 0.5, 0.2, 0.6])
    f = jax.jit(lambda t: blend(make(*(shapes + t)).quantile(level + t / 10)))
    assert_derivatives(f, second_order=True)


@pytest.mark.logic
def test_threefry_is_the_one_in_jax():
    seed, counts = np.uint32([123, 2**32 - 5]), np.arange(8, dtype=np.uint32) * 99991
    ours = np.concatenate(jax.jit(threefry)(seed, counts[:4], counts[4:]))
    np.testing.assert_array_equal(ours, threefry_2x32(seed, counts))
