"""Truncation where a difference of cdfs fails: far in a tail, and on a short range."""

import itertools

import chex
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, stats

import prmljax as pj
from prmljax import extend
from tests.oracle import assert_within_budget, exactly, ln
from tests.registry.derived import cut_normal, gaussian_mass
from tests.registry.scalars import normal

pytestmark = pytest.mark.xdist_group("Truncated")
KEY, INF = jax.random.key(0), np.inf
# loc, scale, low and high
CASES = np.array([
    (0, 1, 60, 64), (0, 1, 3, 3 + 2**-10), (0, 1, 1, INF), (0, 1, -INF, -60), (0, 1, -INF, INF),
    (-100, 0.01, 0, INF), (1e4, 1, -1, 0), (0, 1, -1e-6, 2e-6), (0, 1, 4.5, 1e30), (0, 1, 0, 0.4),
    (-40, 1, 0, 1e-5), (5, 2, 0, INF), (0, 1, 7, INF), (0, 1e-10, -1e-10, 3e-10),
])  # fmt: skip
LEVELS = np.array([1e-12, 1e-4, 0.3, 0.9, 1 - 2**-16])[:, None]


def log_density(loc, scale, low, high, x):
    return normal(loc, scale, x) - ln(gaussian_mass((low - loc) / scale, (high - loc) / scale))


def log_below(loc, scale, low, high, x):
    a, b, z = ((end - loc) / scale for end in (low, high, x))
    return ln(gaussian_mass(a, z) / gaussian_mass(a, b))


def log_above(loc, scale, low, high, x):
    return log_below(-loc, scale, -high, -low, -x)


def summaries(loc, scale, low, high):
    """The mean, the variance and the entropy."""
    a, b = (low - loc) / scale, (high - loc) / scale
    mass = gaussian_mass(a, b)
    first, second = (
        sum(s * z**k * mp.npdf(z) for s, z in ((1, a), (-1, b)) if abs(z) < 1e20) / mass
        for k in (0, 1)
    )
    entropy = ln(mp.sqrt(2 * mp.pi * mp.e) * scale * mass) + second / 2
    return loc + scale * first, scale**2 * (1 + second - first**2), entropy


def for_mpmath(params):
    return [x.clip(-1e6, 1e6) for x in params]


def test_the_known_answers(dtype):
    d = cut_normal(*CASES.T.astype(dtype))
    np.testing.assert_allclose(d.mean[0], 60.01666, rtol=2e-7)
    np.testing.assert_allclose(d.variance[:2], [2.773159e-4, 7.947282e-8], rtol=2e-6)
    slope = jax.grad(lambda s: pj.Truncated(pj.Normal(0, s), 1).log_prob(2))(dtype.type(1))
    np.testing.assert_allclose(slope, 1.474865, rtol=1e-6)


def test_moments_and_entropy_keep_the_bound(dtype):
    params = CASES.T.astype(dtype)
    d, at = cut_normal(*params), for_mpmath(params)
    with mp.workdps(80):
        sizes = [float(summaries(*row)[1]) ** 0.5 for row in exactly(np.transpose(at))]
        assert_within_budget(d.mean, lambda *p: summaries(*p)[0], *at, size=lambda _: sizes.pop(0))
        assert_within_budget(d.variance, lambda *p: summaries(*p)[1], *at, size=abs)
        assert_within_budget(d.entropy(), lambda *p: summaries(*p)[2], *at)


def test_densities_tails_and_quantiles_keep_the_bound(dtype):
    params, levels = CASES.T.astype(dtype), LEVELS.astype(dtype)
    d = cut_normal(*params)
    x = np.asarray(d.quantile(levels))
    at = [np.broadcast_to(v, x.shape).ravel() for v in (*for_mpmath(params), x)]
    for got, want in (d.log_prob, log_density), (d.log_cdf, log_below), (d.log_sf, log_above):
        assert_within_budget(np.ravel(got(x)), want, *at)
    # The level lies between those of the points that the bound allows on each side.
    eps = np.finfo(dtype).eps
    for level, (*row, point) in zip(
        np.repeat(levels, len(CASES)), exactly(np.transpose(at)), strict=True
    ):
        bulk = row[2] < row[0] < row[3] and 0.01 < level < 0.99
        slack = 64 * eps * (abs(point) + bulk * min(row[1], row[3] - row[2]))
        assert point - slack <= row[2] or log_below(*row, point - slack) <= ln(float(level))
        assert point + slack >= row[3] or log_below(*row, point + slack) >= ln(float(level))


@pytest.mark.logic
def test_gradients_are_right_where_the_values_are_hard(dtype):
    params = tuple(CASES.T.astype(dtype))

    @jax.jit
    def slopes(params, pick):
        def picked(scale):
            d = cut_normal(params[0], params[1] * scale, *params[2:])
            quantile = d.quantile(0.3)
            x = jax.lax.stop_gradient(quantile)
            results = d.log_prob(x), d.log_cdf(x), d.mean, quantile
            return sum(pick[i] * result.sum() for i, result in enumerate(results)), x

        return jax.grad(picked, has_aux=True)(jnp.ones_like(params[0]))

    got, (x, *_) = np.stack([slopes(params, pick) for pick in np.eye(4, dtype=dtype)], 1)
    rtol = 2e-4 if dtype == np.float32 else 1e-11
    with mp.workdps(80):
        for (loc, scale, *rest), own in zip(
            exactly(np.transpose([*for_mpmath(params), x])), got.T, strict=True
        ):
            density, tail, mean = (
                mp.diff(lambda t, f=f, a=(loc, scale, rest): f(a[0], a[1] * t, *a[2]), 1, h=1e-20)
                for f in (log_density, log_below, lambda *p: summaries(*p[:4])[0])
            )
            quantile = -tail * mp.exp(log_below(loc, scale, *rest) - log_density(loc, scale, *rest))
            std = float(summaries(loc, scale, *rest[:2])[1]) ** 0.5
            units = np.array([1, 1, std, std])
            want = np.array([density, tail, mean, quantile], float)
            np.testing.assert_allclose(own / units, want / units, rtol, rtol, err_msg=str(rest))


@pytest.mark.logic
def test_far_draws_follow_the_density():
    """They are many, as jax 0.10 sums wrongly over some axes of a large batch."""
    rows = CASES[[0, 1, 3, 5, 10]]
    d = cut_normal(*rows.T)
    x = np.asarray(d.sample(KEY, 8000))
    assert np.isfinite(d.log_prob(x)).all()
    for draws, row in zip(x.T, exactly(rows.clip(-1e6, 1e6)), strict=True):
        edges = np.quantile(draws, np.linspace(0.05, 0.95, 10)).astype(float)
        want = [float(mp.exp(log_below(*row, mp.mpf(edge)))) for edge in edges]
        np.testing.assert_allclose(np.linspace(0.05, 0.95, 10), want, atol=0.03)


class Logistic(extend.Univariate):
    """With the least that a user may give, so its upper tail rounds to 0."""

    loc: jax.Array = extend.parameter(pj.constraints.real)
    support = pj.constraints.real

    def _log_prob(self, x):
        return jax.nn.log_sigmoid(x - self.loc) + jax.nn.log_sigmoid(self.loc - x)

    def _log_cdf(self, x):
        return jnp.log(1 / (1 + jnp.exp(self.loc - x)))


def two_bumps(x):
    return np.logaddexp(np.log(0.9) - (x + 50) ** 2 / 2, np.log(10) - (100 * (x - 3)) ** 2 / 2)


# Each with its log density, up to a constant, and three ranges.
BASES = {
    "gamma": (
        lambda: pj.Gamma(0.5, 1),
        lambda x: -np.log(x) / 2 - x,
        [(-1, 2), (500, INF), (1e-3, 1.001e-3)],
    ),
    "student": (
        lambda: pj.StudentT(3),
        lambda x: -2 * np.log1p(x * x / 3),
        [(1e4, INF), (-1e6, 2), (-INF, -1e-2)],
    ),
    "laplace": (lambda: pj.Laplace(0, 1), lambda x: -abs(x), [(-1, 2), (-0.01, 0.03), (900, 901)]),
    "own": (
        lambda: Logistic(0),
        lambda x: -x - 2 * np.logaddexp(0, -x),
        [(-1, 2), (12, INF), (300, 302)],
    ),
    "mixture": (
        lambda: pj.Mixture([0.9, 0.1], pj.Normal([-50, 3], [1, 0.01])),
        two_bumps,
        [(-51, 3.01), (-INF, -70), (0, INF)],
    ),
}


@pytest.mark.logic
@pytest.mark.parametrize("name", BASES)
def test_other_bases_against_quadrature(name):
    make, log_height, ranges = BASES[name]
    ranges = np.float32(ranges)
    d = pj.Truncated(make(), *ranges.T)
    x = d.quantile(0.3)
    found = np.array([x, d.log_prob(x), d.mean, d.std, d.entropy()], float)
    for (low, high), (x, *got) in zip(ranges.astype(float), found.T, strict=True):
        low = max(low, 0) if name == "gamma" else low
        steps = got[2] * np.geomspace(1e-3, 1e9, 40)
        cuts = np.unique(
            np.r_[x - steps, x, x + steps, 0, -45, 2.9, 3, 3.1, low, high].clip(low, high)
        )

        def total(f, end=INF, x=x, cuts=cuts[np.isfinite(cuts)]):  # noqa: B008
            def term(t):
                return f(t) * np.exp(log_height(t) - log_height(x))

            pieces = ((a, b) for a, b in itertools.pairwise(cuts) if b <= end)
            return sum(
                integrate.quad(term, a, b, epsabs=1e-9 * (b - a) / (1 + b - a) ** 2)[0]
                for a, b in pieces
            )

        mass = total(lambda t: 1)
        mean = total(lambda t: t) / mass
        std = (total(lambda t, mean=mean: (t - mean) ** 2) / mass) ** 0.5
        entropy = np.log(mass) + log_height(x) - total(log_height) / mass
        rounding = np.spacing(np.float32(abs(x))) / mass
        np.testing.assert_allclose(total(lambda t: 1, x) / mass, 0.3, atol=1e-5 + 2 * rounding)
        np.testing.assert_allclose(got[::3], [-np.log(mass), entropy], atol=3e-5)
        np.testing.assert_allclose(got[1], mean, 2e-7, 2e-5 * std)
        np.testing.assert_allclose(got[2], std, 2e-5)


@pytest.mark.logic
def test_a_heavy_tail_keeps_its_divergent_moments():
    d = pj.Truncated(pj.Lomax([0.8, 1.5, 2.2, 1], 1), [1, 1, 1, 0], [INF, INF, INF, 1e6])
    cut = np.log1p(1e6) * (1 + 1e-6) - 1
    np.testing.assert_allclose(d.mean, [INF, 5, 1 + 2 / 1.2, cut], 1e-4)
    np.testing.assert_allclose(d.variance[:3], [INF, INF, stats.lomax(2.2, scale=2).var()], 1e-4)


@pytest.mark.logic
def test_maximum_likelihood_finds_the_base_and_holds_the_ends():
    x = stats.truncnorm(0.5, 3, 1, 2).ppf((np.arange(2000) + 0.5) / 2000)
    result = pj.maximum_likelihood(pj.Truncated(pj.Normal(3, 1), 2, 7), x)
    d = result.value
    assert result.converged
    np.testing.assert_allclose([d.base.loc, d.base.scale, d.low, d.high], [1, 2, 2, 7], atol=0.01)


@pytest.mark.logic
def test_an_absent_end_stays_absent_in_a_file(tmp_path):
    d = pj.Truncated(pj.Exponential([2, 3]), high=4)
    pj.save(tmp_path / "cut", d)
    chex.assert_trees_all_equal(pj.load(tmp_path / "cut"), d)
    np.testing.assert_array_equal(d.low, -INF)
    levels, exact = np.array([[0], [0.3]]), stats.truncexpon([8, 12], 0, [1 / 2, 1 / 3])
    np.testing.assert_allclose(d.quantile(levels), exact.ppf(levels), 1e-6)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: pj.Truncated(pj.Poisson(1), 1), TypeError, "continuous.*not a Poisson"),
        (lambda: pj.Truncated(pj.VonMises(0, 1), 1), TypeError, "on a line"),
        (lambda: pj.Truncated(pj.Normal, 1), TypeError, "not a Normal class"),
        (
            lambda: pj.Truncated(pj.Normal(0, 1), [0, 2], 1),
            ValueError,
            r"above low.*high\[1\] is 1",
        ),
        (lambda: pj.Truncated(pj.Gamma(2, 1), -3, -1), ValueError, "bottom of the base's support"),
        (lambda: pj.Truncated(pj.Beta(2, 1), 1), ValueError, "top of the base's support"),
        (lambda: pj.Truncated(pj.Normal([0, 1], 1), [0, 1, 2]), ValueError, "do not broadcast"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.logic
def test_the_entropy_holds_what_lies_nearer_to_a_pole_than_floats_go():
    for shapes in [0.02, 0.05, 0.1], [0.2, 0.3, 0.5]:  # in the shapes of the Gamma's `BASES`
        d = pj.Truncated(pj.Gamma(shapes, 1.0), np.full(3, -INF), 1e3)
        np.testing.assert_allclose(d.entropy(), stats.gamma(shapes).entropy(), 2e-4, 2e-5)
