"""Bijectors, and the distributions that they transform."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from prmljax.bijectors import Affine, Chain, Exp, Sigmoid, Softplus, Tanh
from tests.oracle import assert_within_budget, ln

pytestmark = pytest.mark.xdist_group("Transformed")
KEY = jax.random.key(0)
# Each with its function, its inverse, and values near the ends of its range.
MAPS = {
    "Exp": (Exp, mp.exp, ln, [1e-35, 0.3, 1.001, 1e35]),
    "Sigmoid": (
        Sigmoid,
        lambda x: 1 / (1 + mp.exp(-x)),
        lambda y: ln(y / (1 - y)),
        [1e-35, 0.3, 0.501, 1 - 2**-20],
    ),
    "Softplus": (
        Softplus,
        lambda x: mp.log1p(mp.exp(x)),
        lambda y: ln(mp.expm1(y)),
        [1e-35, 0.3, 30, 1e4],
    ),
    "Tanh": (Tanh, mp.tanh, mp.atanh, [-1 + 2**-20, 1e-20, 0.7, 1 - 2**-20]),
    "Chain": (
        lambda: Chain([Affine(1, -2), Exp(), Affine(0, 3)]),
        lambda x: 1 - 2 * mp.exp(3 * x),
        lambda y: ln((1 - y) / 2) / 3,
        [-1e30, -3, 0.5, 1 - 2**-20],
    ),
}


@pytest.mark.parametrize("name", MAPS)
def test_densities_tails_and_quantiles_keep_the_bound(name, dtype):
    make, forward, inverse, y = MAPS[name]
    y, p, sign = (
        np.array(y, dtype),
        np.array([1e-20, 0.3, 0.9], dtype),
        -1 if name == "Chain" else 1,
    )

    @jax.jit
    def compute(y, p):
        d = pj.Transformed(pj.Normal(0.5, 2), make())
        x, log_det = d.bijector.inverse_and_log_det(y)
        back = d.bijector.forward_and_log_det(x)[1] + log_det
        return d.log_prob(y), d.log_cdf(y), d.log_sf(y), d.quantile(p), back

    def density(y):
        slope = mp.diff(inverse, y, h=abs(y) * mp.mpf("1e-20"))
        return ln(mp.npdf(inverse(y), 0.5, 2) * abs(slope))

    log_prob, below, above, quantile, back = compute(y, p)
    assert_within_budget(log_prob, density, y)
    assert_within_budget(below, lambda y: ln(mp.ncdf(sign * (inverse(y) - 0.5) / 2)), y)
    assert_within_budget(above, lambda y: ln(mp.ncdf(-sign * (inverse(y) - 0.5) / 2)), y)
    assert_within_budget(
        quantile, lambda z: forward(0.5 + 2 * sign * z), stats.norm.ppf(p.astype(float)), size=abs
    )
    np.testing.assert_allclose(back, 0, atol=200 * np.finfo(dtype).eps)


def test_the_known_answers(dtype):
    d = pj.Transformed(pj.Normal(0, 1), Affine(1, -2))
    np.testing.assert_allclose([d.quantile(0.9), d.log_cdf(-39)], [3.563103, -203.9172], 3e-7)
    squashed = pj.Transformed(pj.Normal(0, 50), Tanh())
    assert np.isfinite(squashed.log_prob(squashed.sample(KEY, 10_000))).all()
    np.testing.assert_array_equal(squashed.log_prob([-1, 1, 2]), -np.inf)


@pytest.mark.logic
@pytest.mark.parametrize(
    "make",
    [
        lambda s: (pj.Normal(0, 200 * s), Exp()),
        lambda s: (pj.Normal(0, 200 * s), Chain([Affine(0.1, -0.7), Tanh()])),
        lambda s: (pj.Exponential(1e4 * s), Chain([Sigmoid(), Affine(3, -1)])),
    ],
)
def test_draws_that_round_to_an_end_have_a_finite_density(make):
    @jax.jit
    def run(s):
        d = pj.Transformed(*make(s))
        return d.log_prob(d.sample(KEY, 2000))

    assert np.isfinite(run(1.0)).all()


@pytest.mark.logic
def test_a_squashed_policy_has_its_gradient_and_its_divergence():
    def policy(loc):
        base = pj.Independent(pj.Normal(loc, 0.5))
        return pj.Transformed(base, Chain([Affine([0, 1], [2, 3]), Tanh()]))

    loc = np.float32([[0.3, -0.2], [4, 0], [0, 0]])
    d, y = policy(loc), np.float32([1, -0.5])
    assert (d.batch_shape, d.event_shape, d[1].batch_shape) == ((3,), (2,), ())
    u = (y - [0, 1]) / [2, 3]
    want = stats.norm.logpdf(np.arctanh(u), loc, 0.5) - np.log([2, 3] * (1 - u**2))
    np.testing.assert_allclose(d.log_prob(y), want.sum(1), 1e-5)
    slope = jax.grad(lambda loc: policy(loc).log_prob(y).sum())(loc)
    np.testing.assert_allclose(slope, 4 * (np.arctanh(u) - loc), 1e-5)
    np.testing.assert_allclose(pj.kl_divergence(d, d[2]), 2 * (loc**2).sum(1), 1e-5)
    with pytest.raises(ValueError, match="bijector must be the same"):
        pj.kl_divergence(d, pj.Transformed(d.base, Chain([Affine(0, 1), Tanh()])))
    for call in lambda: d.cdf(y), lambda: d.mean:
        with pytest.raises(NotImplementedError, match="Transformed"):
            call()


class Shear(eqx.Module):
    """(x₀, x₁) to (exp x₀, x₁ + weight × f(x₀)), for one vector."""

    weight: jax.Array
    f: object

    def forward_and_log_det(self, x):
        return jnp.stack([jnp.exp(x[0]), x[1] + self.weight * self.f(x[0])]), x[0]

    def inverse_and_log_det(self, y):
        first = jnp.log(y[0])
        return jnp.stack([first, y[1] - self.weight * self.f(first)]), -first


@pytest.mark.logic
def test_a_foreign_bijector_is_shared_and_fitted_but_not_saved(tmp_path):
    base = pj.MultivariateNormal(np.float32([[0, 0], [1, 2], [3, 1]]), np.eye(2, dtype="f4"))
    d = pj.Transformed(base, Shear(jnp.float32(2), lambda x: x**2))
    y = np.float32([[2, 1], [-1, 0]])[:, None]
    want = stats.norm.logpdf([np.log(2), 1 - 2 * np.log(2) ** 2], base.loc).sum(1) - np.log(2)
    np.testing.assert_allclose(d.log_prob(y), [want, [-np.inf] * 3], 1e-5)
    slopes = jax.grad(lambda d: d.log_prob(y).clip(-99).sum())(d)
    assert np.isfinite(slopes.base.loc).all()
    assert np.isfinite(slopes.bijector.weight)
    assert d.broadcast_to((4, 3))[1, 0].bijector.weight.shape == ()
    start = pj.Transformed(base[0], Shear(jnp.float32(0), d.bijector.f))
    fitted = pj.maximum_likelihood(start, d[0].sample(KEY, 2000), frozen=["base"]).value
    np.testing.assert_allclose(fitted.bijector.weight, 2, atol=0.05)
    with pytest.raises(TypeError, match="cannot save a Transformed by a Shear"):
        pj.save(tmp_path / "flow", d)


@pytest.mark.logic
def test_a_chain_comes_back_from_a_file(tmp_path):
    chain = Chain([Affine([1, 2], -2), Sigmoid(), Tanh(), Softplus(), Exp()])
    d = pj.Transformed(pj.Truncated(pj.Normal(0, 1), 0), chain)
    pj.save(tmp_path / "chain", d)
    chex.assert_trees_all_equal(pj.load(tmp_path / "chain"), d)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: pj.Transformed(pj.Poisson(1), Exp()), TypeError, "continuous"),
        (lambda: pj.Transformed(pj.Dirichlet([1, 2]), Exp()), TypeError, "free arrays"),
        (lambda: pj.Transformed(pj.Normal(0, 1), Exp), TypeError, "an instance"),
        (lambda: pj.Transformed(pj.Normal([0, 1], 1), Affine([0, 1, 2], 1)), ValueError, "broadc"),
        (lambda: Chain([Exp(), jnp.exp]), TypeError, "instances of pj.bijectors"),
        (lambda: Affine(0, [1, 0]), ValueError, r"not 0, but scale\[1\]"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


PAIRS = {
    "Uniform": (
        lambda: pj.Uniform([1, 0.5], [4, 3]),
        [stats.uniform(1, 3), stats.uniform(0.5, 2.5)],
    ),
    "Truncated": (
        lambda: pj.Truncated(pj.Normal([0, 2], 1), [1, 0.5], [np.inf, 3]),
        [stats.truncnorm(1, np.inf), stats.truncnorm(-1.5, 1, 2)],
    ),
    "Transformed": (
        lambda: pj.Transformed(pj.Normal([0.5, 0], [0.5, 1]), Exp()),
        [stats.lognorm(0.5, 0, np.exp(0.5)), stats.lognorm(1)],
    ),
}


@pytest.mark.logic
@pytest.mark.parametrize("name", PAIRS)
def test_decisions_against_quadrature(name):
    make, (first, second) = PAIRS[name]
    d = make()

    points = second.ppf((np.arange(2**16) + 0.5) / 2**16)

    def below(gap):
        return first.cdf(points + gap).mean()

    found = pj.compare(d[0], d[1])
    np.testing.assert_allclose(
        [found.prob_greater, pj.prob_greater(d[0], d[1])], 1 - below(0), atol=1e-5
    )
    levels = [below(float(x)) for x in (found.low, found.median, found.high)]
    np.testing.assert_allclose(levels, [0.025, 0.5, 0.975], atol=2e-5)
    for reference, low, high in zip((first, second), *np.array(d.hdi(0.9), float), strict=True):
        np.testing.assert_allclose(reference.cdf(high) - reference.cdf(low), 0.9, atol=1e-5)
        starts = np.linspace(0, 0.1, 2001)
        assert high - low < (reference.ppf(starts + 0.9) - reference.ppf(starts)).min() + 1e-4


@pytest.mark.logic
def test_numpyro_maps_onto_ends_that_a_trace_hides():
    with jax.numpy_dtype_promotion("standard"):
        numpyro = pytest.importorskip("numpyro")

        @jax.jit
        def mapped(low, high, x):
            support = pj.interop.to_numpyro(pj.Truncated(pj.Normal(0, 1), low, high)).support
            f = numpyro.distributions.biject_to(support)
            y, slope = jax.jvp(f, (x,), (jnp.ones_like(x),))
            return y, f.inv(y), f.log_abs_det_jacobian(x, y) - jnp.log(abs(slope))

        low, high = np.float32([[1, 1, -np.inf, -np.inf], [3, np.inf, 3, np.inf]])
        y, back, miss = mapped(low, high, np.full(4, np.log(3), "f4"))
    np.testing.assert_allclose(
        [y, np.exp(back), miss], [[2.5, 4, 3 - 1 / 3, np.log(3)], [3] * 4, [0] * 4], atol=2e-6
    )
