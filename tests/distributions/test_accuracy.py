"""Every distribution against mpmath, in both precisions."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import integrate

import prmljax as pj
from tests.oracle import assert_within_budget, exactly, member
from tests.registry.families import FAMILIES, each
from tests.tracing import QUICK_OPTIONS

SIZE = 24


@each(FAMILIES)
def test_over_the_whole_range(case, dtype):
    rng = np.random.default_rng(1)
    params = case.extreme(rng, SIZE, dtype)
    first = next(iter(params))
    # The slope is in the first parameter's scale. Of a vector, in that of its first entry.
    moved = np.eye(params[first].shape[1])[0] > 0 if params[first].ndim == 2 else True
    # A neighbour, as between two successive posteriors.
    step, far = 10 ** rng.uniform(-8, 0, SIZE), case.extreme(rng, SIZE, dtype)
    near = {
        k: v if k in case.fixed else (v.T + step * (far[k] - v).T).T.astype(dtype)
        for k, v in params.items()
    }
    near = case.placed(near)

    # The draws only say where to look, and optimising a sampler takes seconds.
    draw = jax.jit(lambda d: d.sample(jax.random.key(0)), compiler_options=QUICK_OPTIONS)
    x = jax.device_get(draw(case.cls(**params)))

    @jax.jit
    def compute(params, near, x):
        d = case.cls(**params)

        def scaled(factor):
            with jax.numpy_rank_promotion("allow"):
                value = jnp.where(moved, (params[first].T * factor).T, params[first])
            return case.cls(**params | {first: value}).log_prob(x)

        value, pullback = jax.vjp(scaled, np.ones(SIZE, dtype))
        entropy = d.entropy() if case.entropy else None
        kl = pj.kl_divergence(d, case.cls(**near)) if case.kl else None
        return value, pullback(np.ones(SIZE, dtype))[0], entropy, kl

    def true_slope(params, x):
        h = mp.mpf("1e-12")
        up, down = (
            case.log_prob(**params | {first: params[first] * (1 + moved * s)}, x=x) for s in (h, -h)
        )
        return (up - down) / (2 * h)

    log_prob, slope, entropy, kl = compute(params, near, x)
    assert log_prob.dtype == dtype
    assert_within_budget(log_prob, lambda params, x: case.log_prob(**params, x=x), params, x)
    with mp.workdps(70):
        assert_within_budget(slope, true_slope, params, x)
    if case.entropy:
        assert_within_budget(entropy, lambda params: case.entropy(**params), params)
    if case.kl:
        assert_within_budget(kl, case.kl, params, near)


def expectation(case, index, f, low=-np.inf, high=np.inf):
    """∫ f(x) p(x) dx over (low, high], from the reference density alone."""
    d, params = case.make()[index], exactly(member(case.params, index))

    def term(x):
        return float(f(x) * mp.exp(case.log_prob(**params, x=mp.mpf(x))))

    centre, width = float(np.nan_to_num(d.mean)), float(d.std)
    start, end = (float(x) for x in case.ends(d))
    with mp.workdps(25):
        if case.discrete:
            counts = np.arange(min(end, int(centre + 60 * width)) + 1)
            return sum(term(k) for k in counts if low < k <= high)
        cuts = np.clip([-np.inf, centre - width, centre + width, np.inf], start, end)
        cuts = np.unique(np.clip(cuts, low, high))
        pieces = itertools.pairwise(cuts)
        return sum(integrate.quad(term, a, b, epsabs=0, epsrel=1e-9)[0] for a, b in pieces)


def is_scalar(case):
    return not isinstance(case.x, tuple) and case.x.ndim == 1


@pytest.mark.logic
@each(FAMILIES, lambda case: is_scalar(case) and not case.circular)
def test_moments_are_those_of_the_density(case):
    d = case.make()
    for i in range(3):
        mean = expectation(case, i, lambda x: x)
        variance = expectation(case, i, lambda x, mean=mean: (x - mean) ** 2)
        got = d.mean[i], d.variance[i], d.std[i]
        np.testing.assert_allclose(got, (mean, variance, variance**0.5), rtol=2e-6)


@pytest.mark.logic
@each(FAMILIES, lambda case: "mode" not in case.lacks)
@pytest.mark.sweep
def test_no_draw_is_more_probable_than_the_mode(case):
    d = case.make()
    assert (d.log_prob(case.draws()).max(0) <= d.log_prob(d.mode) + 1e-5).all()


@pytest.mark.logic
@each(FAMILIES, lambda case: case.has("cdf"))
def test_tails_are_integrals_of_the_density(case):
    d = case.make()
    below = [expectation(case, i, lambda _: 1, high=x) for i, x in enumerate(case.x)]
    above = [expectation(case, i, lambda _: 1, low=x) for i, x in enumerate(case.x)]
    np.testing.assert_allclose([d.cdf(case.x), np.exp(d.log_cdf(case.x))], [below] * 2, rtol=1e-5)
    np.testing.assert_allclose([d.sf(case.x), np.exp(d.log_sf(case.x))], [above] * 2, rtol=1e-5)
    np.testing.assert_array_equal([d.cdf(np.full(3, -np.inf)), d.sf(np.full(3, np.inf))], 0)
    np.testing.assert_array_equal([d.sf(np.full(3, -np.inf)), d.cdf(np.full(3, np.inf))], 1)
    assert np.isnan(d.cdf(np.full(3, np.nan))).all()


@pytest.mark.logic
@each(FAMILIES, lambda case: case.has("cdf"))
def test_quantiles_invert_the_cdf(case):
    d = case.make()
    ends = np.broadcast_arrays(*case.ends(d), case.x)[:2]
    np.testing.assert_allclose([d.quantile(np.zeros(3)), d.quantile(np.ones(3))], ends, rtol=1e-6)
    low, high = d.interval(0.9)
    if case.discrete:
        np.testing.assert_array_equal(d.quantile(d.cdf(case.x)), case.x)
        assert ((d.cdf(low - 1) < 0.05) & (d.cdf(low) >= 0.05)).all()
        assert ((d.sf(high - 1) > 0.05) & (d.sf(high) <= 0.05)).all()
    else:
        np.testing.assert_allclose([d.cdf(low), d.sf(high)], 0.05, rtol=2e-5)
        np.testing.assert_allclose(d.cdf(d.quantile(np.full(3, 0.3))), 0.3, rtol=1e-5)
