"""`ZeroInflated` and `Hurdle`, beyond the rules that every family keeps."""

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import optimize, special, stats

import prmljax as pj
from tests.distributions.programs import KEY, named, rows
from tests.registry.derived import hurdle_poisson, inflated_poisson, poisson

pytestmark = pytest.mark.logic
RNG = np.random.default_rng


def textbook(is_hurdle, rate, gate, x):
    """The log probability at x, both log tails there, the mean and the variance."""
    rate, gate = mp.mpf(float(rate)), mp.mpf(gate)
    chances = [poisson(rate, k) for k in range(400)]
    chances = [0, *(p / -mp.expm1(-rate) for p in chances[1:])] if is_hurdle else chances
    chances = [gate * (k == 0) + (1 - gate) * p for k, p in enumerate(chances)]
    mean = mp.fdot(chances, range(400))
    variance = mp.fdot(chances, [(k - mean) ** 2 for k in range(400)])
    tails = mp.fsum(chances[: x + 1]), mp.fsum(chances[x + 1 :])
    return [float(y) for y in (mp.log(chances[x]), *tails, mean, variance)]


@named("ZeroInflated", "Hurdle")
def test_tiny_gates_far_tails_and_bases_that_are_nearly_always_zero(case):
    is_hurdle = case.kind is pj.Hurdle
    for rate, logits in ([1e-9, 1e-4, 60], [-25, -12, -70]), ([1e-6, 0.08, 3], [0, -30, 14]):
        rate, gates = np.float32(rate), [1 / (1 + mp.exp(-z)) for z in logits]
        if not is_hurdle:
            gates = np.float32(gates).tolist()
        d = hurdle_poisson(rate, np.float32(logits)) if is_hurdle else inflated_poisson(rate, gates)
        x = rows(0, 1, 2, [3, 5, 25])
        cdf, sf = np.asarray(d.cdf(x)), np.asarray(d.sf(x))
        for i, row in enumerate(x):
            want = [textbook(is_hurdle, *at) for at in zip(rate, gates, map(int, row), strict=True)]
            got = np.transpose([d.log_prob(row), cdf[i], sf[i], d.mean, d.variance])
            # ln P(1) is near 0 under a hurdle, as the difference of two logarithms near −20.
            slack = np.array([4e-6 * (row[0] == 1), 0, 1e-37, 0, 0])
            assert (abs(got - want) <= 2e-5 * np.abs(want) + slack).all(), (got, want)


def test_a_mixture_that_is_nearly_always_zero_keeps_its_positive_counts():
    base = pj.Mixture([0.25, 0.75], pj.Poisson([1e-9, 2e-9]))
    np.testing.assert_allclose(pj.Hurdle(base, 0.5).log_prob(2), np.log(13 / 28 * 1e-9), 1e-6)


def test_revenue_with_zeros():
    d, base = pj.Hurdle(pj.Exponential(0.5), [0.7, 0, 1]), stats.expon(scale=2)
    gate, x, levels = np.array([0.7, 0, 1]), rows(-1, 0, 3, 150), rows(0.2, 0.7, 0.9, 1)
    with np.errstate(divide="ignore"):
        want = np.log(np.where(x == 0, gate, (1 - gate) * base.pdf(x)))
    np.testing.assert_allclose(d.log_prob(x), want, 1e-6)
    np.testing.assert_allclose(d.sf(x), np.where(x < 0, 1, (1 - gate) * base.sf(x)), 1e-5)
    quantiles = np.c_[[0, 0, *base.ppf([2 / 3, 1])], base.ppf(levels[:, 1]), [0] * 4]
    np.testing.assert_allclose(d.quantile(levels), quantiles, 1e-5)
    np.testing.assert_allclose([d.mean, d.variance], [[0.6, 2, 0], [2.04, 4, 0]], 1e-6)
    draws = np.asarray(d.sample(KEY, 20_000))[:, 0]
    assert abs((draws == 0).mean() - 0.7) < 0.015
    assert stats.kstest(draws[draws > 0], base.cdf).pvalue > 1e-3
    for takes_a_density in (
        d.hdi,
        lambda: pj.Truncated(d, 0, 1),
        lambda: pj.Transformed(d, pj.bijectors.Exp()),
        lambda: pj.prob_greater(d, d),
        lambda: pj.kl_divergence(d, d.base),
    ):
        with pytest.raises(TypeError, match="Hurdle"):
            takes_a_density()


def test_a_head_has_a_finite_loss_and_its_gradient_at_any_output():
    size, make = pj.output_head(pj.Hurdle(pj.LogNormal(0.0, 1.0), 0.5))
    loss = jax.jit(jax.value_and_grad(lambda output, x: make(output).log_prob(x)))
    assert size == 3
    np.testing.assert_allclose(loss(np.zeros(3, "f4"), 0.0)[1], [0, 0, 0.5])
    np.testing.assert_allclose(loss(np.zeros(3, "f4"), np.e**2)[1], [2, 3, -0.5], 1e-6)
    for logit, x in (40, 2.0), (-200, 0.0):
        assert np.isfinite(np.hstack(loss(np.float32([0, 0, logit]), x))).all()


def test_the_slope_in_a_gate_of_zero():
    slope = jax.jit(jax.grad(lambda gate: inflated_poisson(2.0, gate).log_prob(0)))(0.0)
    np.testing.assert_allclose(slope, np.expm1(2), 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pj.ZeroInflated(pj.Gamma(1, 1), 0.5), TypeError, "use `Hurdle`"),
        (lambda: pj.Hurdle(pj.Poisson, 0.5), TypeError, "not a Poisson class"),
        (lambda: pj.Hurdle(pj.Normal(0, 1), 0.5), ValueError, "without negative.*Normal's support"),
        (lambda: pj.Hurdle(pj.Poisson([1, 0, 1]), 0.5), ValueError, r"base\[1\] is 0 for certain"),
        (lambda: pj.Hurdle(pj.Exponential(1)), ValueError, "exactly one of gate, gate_logits"),
        (lambda: pj.Hurdle(pj.Exponential([1, 2]), [0, 0, 1]), ValueError, "do not broadcast"),
        (lambda: pj.Hurdle.fit([0, 1], family="poisson"), TypeError, "family must be a class"),
        (lambda: pj.Hurdle.fit([0, 1], family=pj.Gamma, mu=1), TypeError, "no parameter 'mu'"),
        (
            lambda: pj.ZeroInflated.fit([0, 1], family=pj.Binomial, total_count=[2, 3]),
            ValueError,
            "total_count to be one number",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


VALUES = np.arange(400)


def frequencies(x):
    return np.bincount(x, minlength=len(VALUES))


SAMPLES = {
    "ordinary": frequencies(RNG(0).negative_binomial(2, 0.3, 500) * (RNG(1).random(500) < 0.6)),
    "no zeros": frequencies(1 + RNG(2).negative_binomial(3, 0.5, 300)),
    "few zeros": frequencies(np.r_[[0] * 5, 1 + RNG(3).negative_binomial(2, 0.7, 300)]),
    "nearly all zeros": frequencies(np.r_[[0] * 100_000, 1, 3, 4, 9, 2, 15]),
    "far from zero": frequencies(np.r_[[0] * 30, RNG(4).negative_binomial(40, 0.2, 100)]),
    "less than Poisson": frequencies(np.r_[[0] * 40, [4, 5, 6] * 20]),
    "beyond the log series": frequencies(np.r_[[0] * 40, RNG(5).zipf(2, 300).clip(max=399)]),
    "only ones": frequencies(np.r_[[0] * 40, [1] * 9]),
    "only zeros": frequencies([0] * 40),
}
WEIGHTS = np.transpose(list(SAMPLES.values()))


def log_likelihood(cls, weights, gate, mean, concentration=None):
    """The parameters are numbers, or columns of them."""
    values = VALUES[: max(2, np.flatnonzero(weights)[-1] + 1)]
    own = special.xlogy(values, mean) - special.gammaln(values + 1)
    if concentration is None:
        own -= mean
    else:
        rises = np.log1p(values / concentration)
        own += rises.cumsum(-1) - rises - (concentration + values) * np.log1p(mean / concentration)
    with np.errstate(divide="ignore"):
        if cls is pj.Hurdle:
            own = np.where(values > 0, own - np.log(-np.expm1(own[..., :1])), -np.inf)
        seen = np.flatnonzero(weights)
        logs = np.logaddexp(np.log(gate * (seen == 0)), np.log1p(-gate) + own[..., seen])
    return logs @ weights[seen]


def best_of_many_starts(cls, weights, size, gate=None):
    steps = 1e-6 * np.r_[np.zeros((1, 1 + size)), np.eye(1 + size), -np.eye(1 + size)]

    def loss_and_slope(raw):
        logit, *logs = (raw + steps).T[..., None]
        chance = special.expit(logit) if gate is None else gate
        loss = -log_likelihood(cls, weights, chance, *np.exp(logs))
        return loss[0], np.subtract(*loss[1:].reshape(2, -1)) / 2e-6

    starts = np.c_[[-4, 0, 3, 9], [-2, 5, 1, 1], [0, 3, -3, 1]][:, : 1 + size]
    options = {"jac": True, "bounds": [(-25, 25)] * (1 + size)}
    return -min(optimize.minimize(loss_and_slope, x, **options).fun for x in starts)


def assert_at_the_maximum(d, gate=None):
    d, cls = jax.tree.map(lambda x: np.asarray(x, float), d), type(d)
    gates = special.expit(d.gate_logits) if gate is None else d.gate
    if isinstance(d.base, pj.Poisson):
        params = [d.base.rate]
    else:
        params = [d.base.concentration / d.base.rate, d.base.concentration]
    for (name, weights), *found in zip(SAMPLES.items(), gates, *params, strict=True):
        best = best_of_many_starts(cls, weights, len(params), gate)
        assert log_likelihood(cls, weights, *found) > best - 0.01, name


@pytest.mark.parametrize("cls", [pj.ZeroInflated, pj.Hurdle])
def test_fits_of_awkward_counts_reach_the_best_of_many_starts(cls):
    with pytest.warns(UserWarning, match=f"{cls.__name__}.fit for ") as caught:
        d = cls.fit(VALUES, family=pj.NegativeBinomial, weights=WEIGHTS)
    assert_at_the_maximum(d)
    said = "\n".join(str(each.message) for each in caught)
    assert "first [8]: every row is 0" in said
    assert "no finite maximum, as the counts vary no more than a Poisson's" in said
    assert ("2 of 9 members, first [6]" in said) == (cls is pj.Hurdle)
    assert "converged" not in said
    zero_gates = np.flatnonzero(np.asarray(d.gate_logits) == -np.inf).tolist()
    assert zero_gates == ([1] if cls is pj.Hurdle else [1, 2, 6, 7])


def test_a_held_gate_gives_the_higher_of_two_maxima():
    for gate in 1e-12, 1e-3, 0.5:
        with pytest.warns(UserWarning, match="every row is 0"):
            d = pj.ZeroInflated.fit(VALUES, family=pj.Poisson, weights=WEIGHTS, gate=gate)
        assert_at_the_maximum(d, gate)


def test_groups_gaps_and_the_derivative_in_the_weights(x64):
    x = np.array([0, 0, 0, 3, 1, 4, 2, np.nan, 0, 1, 1, 2, 1, 5])
    groups, tilt = np.r_[[0] * 8, [1] * 5, -1], RNG(0).uniform(-1, 1, len(x))
    options = {"family": pj.Poisson, "groups": groups, "num_groups": 2, "missing": "omit"}

    def fitted(t):
        d = pj.ZeroInflated.fit(x, weights=1 + t * tilt, **options)
        return d.gate, d.base.rate

    def by_scipy(t):
        w = 1 + t * tilt
        mean = np.average(x[3:7], weights=w[3:7])
        rate = optimize.brentq(lambda r: r / -np.expm1(-r) - mean, 0.1, 9, xtol=1e-14)
        gate = 1 - np.average(x[:7], weights=w[:7]) / rate
        return np.array([[gate, 0], [rate, np.average(x[8:13], weights=w[8:13])]])

    value, slope = jax.jit(lambda t: jax.jvp(fitted, (t,), (1.0,)))(0.0)
    np.testing.assert_allclose(value, by_scipy(0), 1e-9)
    np.testing.assert_allclose(slope, (by_scipy(1e-5) - by_scipy(-1e-5)) / 2e-5, 1e-6)


def test_a_fit_of_amounts_by_group_with_a_held_parameter():
    x, groups = [0, 12.5, 0, 40, 0, 0, 3, 7], [0, 0, 0, 0, 1, 1, 2, 2]
    options = {"family": pj.Gamma, "groups": groups, "num_groups": 3, "concentration": 2}
    with pytest.warns(UserWarning, match=r"1 of 3 members, first \[1\]: every row is 0"):
        d = pj.Hurdle.fit(x, **options)
    np.testing.assert_allclose(special.expit(d.gate_logits), [0.5, 1, 0])
    np.testing.assert_allclose(np.asarray(d.base.rate)[::2], [2 / 26.25, 2 / 5], 1e-6)
    with pytest.raises(ValueError, match=r"x must be non-negative and finite, but x\[2\] is -1"):
        pj.Hurdle.fit([0, 12.5, -1, *x[3:]], **options)
