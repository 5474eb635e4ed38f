"""`HiddenMarkov`. The cases share their shapes, and so their programs."""

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import prmljax as pj
from tests.registry.families import FAMILIES, each
from tests.sequences.references import all_paths, best_of_random_starts, forward_backward
from tests.tracing import assert_plain_float32, compilations
from tests.user_families import Rayleigh

pytestmark = pytest.mark.logic

NAN, KEY = np.nan, jax.random.key(0)
LOC = np.array([0.0, 2.0, 5.0])
INITIAL = np.array([0.5, 0.3, 0.2])
MIXING = np.array([[0.8, 0.15, 0.05], [0.3, 0.4, 0.3], [0.01, 0.01, 0.98]])
X = np.array(
    [
        [0.1, 2.5, 1.0, 4.0, 6.0, -1.0, 0.3],
        [NAN, 4.5, NAN, NAN, 0.2, 1.9, 2.2],
        [0.5, 2.0, 3.3, NAN, NAN, NAN, NAN],
        # The third state is e⁻¹⁹⁰ as probable as the first, and then wins.
        [-35.0, 0.0, 60.0, 5.0, 5.0, 2.0, 5.0],
    ]
).T
CHAINS = {
    "mixing": (INITIAL, MIXING),
    "a start of 1e-30": ([1, 0, 1e-30], MIXING),
    "moves of 1e-14": (INITIAL, np.where(np.eye(3), 1, 1e-14)),
    "moves of 1e-30": ([1, 0, 0], np.where(np.eye(3), 1, 1e-30)),
    "left to right": ([1, 0, 0], [[0.7, 0.3, 0], [0, 0.6, 0.4], [0, 0, 1]]),
    "no moves": (INITIAL, np.eye(3)),
}


def normal(initial=INITIAL, transition=MIXING, loc=LOC):
    return pj.HiddenMarkov(initial, transition, pj.Normal(loc, 1.0))


def log_likelihoods(x, loc=LOC):
    return np.nan_to_num(stats.norm.logpdf(x[..., None], loc))


@pytest.mark.parametrize("name", CHAINS)
def test_everything_is_a_sum_over_all_paths(name):
    chain = normal(*CHAINS[name])
    methods = chain.log_prob, chain.filter, chain.smooth, chain.most_likely
    log_prob, filtered, smoothed, path = (np.asarray(f(X, missing="omit")) for f in methods)
    for i, x in enumerate(X.T):
        want = [all_paths(*CHAINS[name], log_likelihoods(x[: t + 1])) for t in range(7)]
        assert_allclose(log_prob[i], want[-1][0], 1e-6)
        assert_allclose(filtered[:, i], [each[1][-1] for each in want], 5e-4, 1e-20)
        assert_allclose(smoothed[:, i], want[-1][1], 5e-4, 1e-7)
        best = want[np.flatnonzero(~np.isnan(x))[-1]][2]
        if i != 1 or "moves of" not in name:  # or the move ties at each step of a gap
            assert_array_equal(path[:, i], np.pad(best, (0, 7 - len(best)), "edge"))


def test_a_new_length_or_number_of_series_compiles_nothing():
    whole = np.asarray(normal().smooth(X, missing="omit"))
    with compilations() as seen:
        part = np.asarray(normal().smooth(X[:5, 1:], missing="omit"))
    assert not seen
    assert_allclose(part[:, 1], whole[:5, 2], 1e-5)


def test_derivatives_through_gaps_and_zeros_under_jit_and_vmap():
    """Each chain is a member of the `vmap`. The last is bad, and gives NaN."""
    initial, transition = (np.array(x, float) for x in zip(*CHAINS.values(), strict=True))
    transition = np.concatenate([transition, 2 * transition[:1]])
    initial = np.concatenate([initial, initial[:1]])

    def ours(at, initial, transition):
        moves = transition * jax.numpy.exp(at[3] * np.eye(3, dtype="f4"))
        moves *= transition.sum(1, keepdims=True) / moves.sum(1, keepdims=True)
        chain = normal(initial, moves, at[:3])
        return chain.log_prob(X[:, 1], missing="omit") + chain.smooth(X[:, 1], missing="omit")[2, 1]

    at = np.append(LOC, 0)
    each = jax.vmap(jax.value_and_grad(ours, (0, 1, 2)), (None, 0, 0))
    values, (slopes, *others) = jax.device_get(jax.jit(each)(at, initial, transition))
    assert np.isnan(values[-1])
    assert all(np.isfinite(x[:-1]).all() for x in others)
    for i in range(len(CHAINS)):

        def exact(at, i=i):
            moves = transition[i] * np.exp(at[3] * np.eye(3))
            moves /= moves.sum(1, keepdims=True)
            found = all_paths(initial[i], moves, log_likelihoods(X[:, 1], at[:3]))
            return found[0] + found[1][2, 1]

        want = [(exact(at + h) - exact(at - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
        assert_allclose(slopes[i], want, 1e-4, 1e-4)


def test_a_batch_of_models_and_columns_for_each_step():
    x, n = np.array([1, 7, NAN, 0, 2, 9, 3]), np.array([4, 9, NAN, 0, 12, 10, NAN])
    chances = np.array([[0.2, 0.5, 0.8], [0.1, 0.3, 0.9]])
    cases = [
        (pj.Binomial(1, chances), "total_count", stats.binom.logpmf, (n[:, None, None], chances)),
        (pj.Poisson(chances), "exposure", stats.poisson.logpmf, (n[:, None, None] * chances,)),
    ]
    for emissions, name, log_pmf, params in cases:
        got = pj.HiddenMarkov(INITIAL, MIXING, emissions).log_prob(x, missing="omit", **{name: n})
        each = np.nan_to_num(log_pmf(x[:, None, None], *params))
        assert_allclose(got, [all_paths(INITIAL, MIXING, each[:, i])[0] for i in (0, 1)], 1e-6)


def test_a_users_family():
    x, scale = np.array([0.5, NAN, 3.0, 9.0]), np.array([1.0, 2.0, 6.0])
    chain = pj.HiddenMarkov(INITIAL, MIXING, Rayleigh(jax.numpy.asarray(scale)))
    want = all_paths(INITIAL, MIXING, np.nan_to_num(stats.rayleigh.logpdf(x[:, None], 0, scale)))
    assert_allclose(chain.log_prob(x, missing="omit"), want[0], 1e-6)


@each(FAMILIES)
def test_every_family_can_emit(case):
    d = case.make()
    d = d.broadcast_to((*d.batch_shape[:-1], d.batch_shape[-1] if d.batch_shape else 2))
    states, lead = d.batch_shape[-1], (5, *d.batch_shape[:-1])
    chain = pj.HiddenMarkov(np.ones(states) / states, np.eye(states), d)

    def path(chain):
        return chain.most_likely(chain.sample(KEY, 5)[1], missing="omit")

    assert jax.eval_shape(path, chain).shape == lead


def test_the_programs_are_plain_float32():
    def every(x):
        chain = pj.HiddenMarkov.fit(x, family=pj.Poisson, num_states=2, key=KEY, missing="omit")
        return chain.smooth(x), chain.most_likely(x), chain.log_prob(x)

    assert_plain_float32(every, X)


def test_draws_follow_the_chain():
    states, x = jax.device_get(normal().broadcast_to(4000).sample(KEY, 6))
    moves = np.histogram2d(states[:-1].ravel(), states[1:].ravel(), 3)[0]
    for counts, probs in zip([np.bincount(states[0]), *moves], [INITIAL, *MIXING], strict=True):
        assert stats.chisquare(counts, counts.sum() * probs).pvalue > 1e-3
    assert stats.kstest((x - LOC[states]).ravel(), "norm").pvalue > 1e-3


def test_a_series_that_no_path_gives():
    chain = pj.HiddenMarkov([1, 0], [[0.5, 0.5], [0, 1]], pj.Categorical(np.eye(2)))
    x = np.array([[0, 0], [1, 1], [-1, 0], [1, 1]])
    assert_allclose(chain.log_prob(x, missing="omit"), [np.log(0.5), -np.inf], 1e-6)
    for method in chain.filter, chain.smooth, chain.most_likely:
        with pytest.raises(ValueError, match=r"x\[2, 1\] has the probability 0"):
            method(x, missing="omit")


def simulated_states(rng, transition, shape):
    states, draws = np.zeros(shape, int), rng.random(shape)
    for t in range(shape[0]):
        states[t] = (draws[t, :, None] > np.cumsum(transition, 1)[states[t - 1]]).sum(1)
    return states


def with_gaps(rng, x):
    """One step in ten is missing, and the series have unequal lengths."""
    ended = np.arange(len(x))[:, None] >= [len(x), len(x) // 2, 9]
    return np.where(ended | (rng.random(x.shape) < 0.1), NAN, x)


def weighted_mean(weights, x):
    """Over the steps and the series, for weights that are 0 at the gaps."""
    return (weights * np.where(np.isnan(x), 0, x)).sum((0, 1)) / weights.sum((0, 1))


def assert_best_of_many_starts(chain, found, log_likelihoods, refit, x):
    """`found` are the parameters of the chain's emissions, as `refit` gives them."""
    is_seen = ~np.isnan(x)[..., None, None]

    def each(at):
        return np.where(is_seen, log_likelihoods(at), 0)

    initial, transition = np.float64(chain.initial), np.float64(chain.transition)
    best = best_of_random_starts(each, lambda w: refit(w * is_seen), x.shape, len(initial))
    assert forward_backward(initial, transition, each(found)[:, :, 0])[0].sum() > best - 1e-3


@pytest.mark.parametrize("rates", [[1.3, 2.0, 3.0], [0.05, 1.0, 9.0]])
def test_a_fit_to_counts_is_the_best_of_many_starts(rates):
    rng = np.random.default_rng(1)
    states = simulated_states(rng, 0.85 * np.eye(3) + 0.05, (120, 3))
    exposure = rng.uniform(5, 15, states.shape)
    x = with_gaps(rng, rng.poisson(exposure * np.take(rates, states)))
    columns = {"exposure": exposure, "missing": "omit"}
    chain = pj.HiddenMarkov.fit(x, family=pj.Poisson, num_states=3, key=KEY, **columns)
    y, e = x[..., None, None], (exposure + 0 * x)[..., None, None]
    assert_best_of_many_starts(
        chain,
        np.float64(chain.emissions.rate),
        lambda rate: y * np.log(rate.clip(1e-300)) - e * rate,  # less what no rate changes
        lambda weights: weighted_mean(weights, y) / weighted_mean(weights, e),
        x,
    )


@pytest.mark.parametrize(
    ("stay", "probs"),
    [(0.97, [0.1, 0.6]), (0.98, [0.02, 0.2]), (0.05, [0.1, 0.6])],
    ids=["spells", "rare events", "alternating"],
)
def test_a_fit_to_zeros_and_ones_is_the_best_of_many_starts(stay, probs):
    """A start that sorts the steps by value would stay at the chances 0 and 1."""
    rng = np.random.default_rng(5)
    states = simulated_states(rng, np.where(np.eye(2), stay, 1 - stay), (120, 3))
    x = with_gaps(rng, rng.binomial(1, np.take(probs, states)))
    y = x[..., None, None]
    chain = fit_counts(x, pj.Bernoulli, missing="omit", steps=5000)
    assert_best_of_many_starts(
        chain,
        np.float64(chain.emissions.probs),
        lambda p: np.where(y == 1, *np.log(np.clip([p, 1 - p], 1e-300, 1))),
        lambda weights: weighted_mean(weights, y),
        x,
    )


def fit_normal(x, **options):
    return pj.HiddenMarkov.fit(
        x, family=pj.Normal, num_states=2, key=KEY, missing="omit", **options
    )


@pytest.mark.parametrize(
    ("stay", "loc", "scale"),
    [(0.95, [0, 0], [1, 3]), (0.1, [0, 1.5], [1, 1]), (0.9, [1000, 1001], [0.05, 2])],
    ids=["only the spread differs", "alternating", "narrow inside wide"],
)
def test_a_fit_to_measurements_is_the_best_of_many_starts(stay, loc, scale):
    rng = np.random.default_rng(2)
    states = simulated_states(rng, np.where(np.eye(2), stay, 1 - stay), (120, 3))
    x = with_gaps(rng, rng.normal(np.take(loc, states), np.take(scale, states)).astype("f4"))
    y = np.float64(x)[..., None, None]

    def refit(weights):
        mean = weighted_mean(weights, y)
        return mean, np.sqrt(weighted_mean(weights, (y - mean) ** 2))

    chain = jax.tree.map(np.float64, fit_normal(x))
    found = chain.emissions.loc, chain.emissions.scale
    assert_best_of_many_starts(
        chain, found, lambda at: -np.log(at[1]) - ((y - at[0]) / at[1]) ** 2 / 2, refit, x
    )


def test_a_collapsing_state_is_held_and_named():
    x = np.random.default_rng(0).normal(size=(120, 3)).astype("f4")
    x[50, 1] = 1e4
    with pytest.warns(UserWarning, match="state . of the chain has collapsed"):
        chain = fit_normal(x)
    chex.assert_tree_all_finite(chain)


def test_a_fit_has_the_derivatives_of_its_maximum(x64):
    """With gaps and a fixed scale, against differences of refits."""
    rng = np.random.default_rng(3)
    states = simulated_states(rng, np.array([[0.9, 0.1], [0.2, 0.8]]), (40, 2))
    x = rng.normal(2.5 * states)
    x[[3, 38, 39], 0] = NAN

    @jax.jit
    @jax.value_and_grad
    def found(x):
        chain = fit_normal(x, scale=1.0, restarts=1, tol=1e-14)
        return chain.emissions.loc.max() + jax.numpy.trace(chain.transition)

    direction = rng.normal(size=x.shape)
    up, down = (float(found(x + h * direction)[0]) for h in (1e-3, -1e-3))
    assert_allclose((np.asarray(found(x)[1]) * direction).sum(), (up - down) / 2e-3, 1e-3)


def test_a_fit_with_a_total_for_each_step():
    rng = np.random.default_rng(4)
    states = np.repeat([0, 1, 0, 1], 15)
    n = rng.integers(200, 900, 60)
    x = rng.binomial(n, np.take([0.1, 0.4], states))
    chain = pj.HiddenMarkov.fit(x, family=pj.Binomial, num_states=2, key=KEY, total_count=n)
    order = np.argsort(np.asarray(chain.emissions.probs))
    want = [x[states == k].sum() / n[states == k].sum() for k in (0, 1)]
    assert_allclose(np.asarray(chain.emissions.probs)[order], want, 1e-5)
    moves = np.asarray(chain.transition)[np.ix_(order, order)]
    assert_allclose(moves, [[28 / 30, 2 / 30], [1 / 29, 28 / 29]], 1e-5)


def fit_counts(x, family=pj.Poisson, **options):
    return pj.HiddenMarkov.fit(x, family=family, num_states=2, key=KEY, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: normal(transition=MIXING.T), ValueError, r"sums to 1, but transition\[0\] is"),
        (lambda: normal(initial=[1, 1, 1]), ValueError, "initial must be"),
        (lambda: normal(transition=np.eye(2)), ValueError, r"transition must end in .*\(3, 3\)"),
        (lambda: normal(loc=[0.0, 1.0]), ValueError, "the batch of emissions in"),
        (lambda: pj.HiddenMarkov(INITIAL, MIXING, pj.Normal), TypeError, "must be a distribution"),
        (lambda: normal().smooth(X), ValueError, r"x\[0, 1\] is nan; pass missing='omit'"),
        (lambda: normal().smooth([]), ValueError, "one step at least"),
        (lambda: normal().smooth([1.0], exposure=2), TypeError, "takes no column 'exposure'"),
        (lambda: normal().smooth([1.0], scale=[-1]), ValueError, r"scale\[0\] is -1"),
        (lambda: normal().smooth(1e9 + np.arange(9.0)), ValueError, "x loses its spread"),
        (lambda: fit_counts([1]), ValueError, "fewer steps than states"),
        (lambda: fit_counts([1, NAN, NAN], missing="omit"), ValueError, "1 seen for 2 states"),
        (lambda: fit_counts([[1, 2], [3, 0.5]]), ValueError, r"x\[1, 1\] is 0.5"),
        (lambda: fit_counts([1, 9, 2], pj.Binomial, total_count=5), ValueError, r"x\[1\] is 9"),
        (lambda: fit_counts([1, 2], pj.Poisson(1.0)), TypeError, "family must be a class"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
