"""Hidden Markov models and change points."""

import jax
import numpy as np
from scipy import special, stats

import prmljax as pj
from benchmarks.contest import OURS, Contest, compiled, contest, largest_error, optional

STATES = 4
LOC = 2.5 * np.arange(STATES)
MOVES = 0.92 * np.eye(STATES) + 0.02


def regimes(rng, length, series):
    """Unit Gaussians about `LOC`, from a chain with the transitions `MOVES`."""
    jumps = rng.integers(0, STATES, (length, series)) * (rng.random((length, series)) < 0.08)
    return rng.normal(LOC[jumps.cumsum(0) % STATES]).astype(np.float32)


def smoothed_in_numpy(x):
    likelihoods = stats.norm.pdf(x[..., None].astype(float), LOC)
    alpha, beta = likelihoods.copy(), np.ones_like(likelihoods)
    for t in range(1, len(x)):
        alpha[t] *= (alpha[t - 1] / alpha[t - 1].sum(-1, keepdims=True)) @ MOVES
        later = beta[-t] * likelihoods[-t]
        beta[-t - 1] = (later / later.sum(-1, keepdims=True)) @ MOVES.T
    return alpha * beta / (alpha * beta).sum(-1, keepdims=True)


def smoothing_contest(work, target, wrap):
    x = regimes(np.random.default_rng(0), 500, 1000)
    chain = pj.HiddenMarkov(np.full(STATES, 1 / STATES), MOVES, pj.Normal(LOC, 1.0))
    dynamax, want = optional("dynamax.hidden_markov_model"), smoothed_in_numpy(x)

    def with_dynamax(x):
        each = jax.scipy.stats.norm.logpdf(x[:, None], chain.emissions.loc, chain.emissions.scale)
        return dynamax.hmm_smoother(chain.initial, chain.transition, each).smoothed_probs

    def error(result):
        """Each side has the order of axes that suits it."""
        result = np.asarray(result)
        return abs((result if len(result) == len(x) else result.swapaxes(0, 1)) - want).max()

    peer = dynamax and compiled(jax.vmap(with_dynamax), x.T)
    return Contest(work, target, {OURS: wrap(chain.smooth, x), "dynamax": peer}, error, 1e-5)


@contest
def smooth():
    work = "`HiddenMarkov.smooth` under `jit`, 1,000 series of 500 steps, 4 states"
    return smoothing_contest(work, 1, compiled)


@contest
def smooth_eager():
    work = "The same without `jit`, from NumPy and with its checks"
    return smoothing_contest(work, None, lambda f, x: lambda: f(x))


@contest
def hidden_markov_fit():
    """Each side makes one run from its own start, until a step gains under 1e-8 for each row."""
    x, hmmlearn = regimes(np.random.default_rng(0), 100_000, 1), optional("hmmlearn.hmm")

    def ours():
        options = {"family": pj.Normal, "num_states": STATES, "restarts": 1}
        return pj.HiddenMarkov.fit(x[:, 0], key=jax.random.key(0), **options).emissions.loc

    def with_hmmlearn(implementation):
        options = {"n_iter": 500, "tol": 1e-8 * len(x), "implementation": implementation}
        # From its default of random transitions, EM takes longer and often ends elsewhere.
        options |= {"random_state": 0, "init_params": "mc"}

        def run():
            model = hmmlearn.GaussianHMM(STATES, **options)
            model.startprob_ = np.full(STATES, 1 / STATES)
            model.transmat_ = np.full((STATES, STATES), 1 / STATES)
            return model.fit(x.astype(float)).means_[:, 0]

        return hmmlearn and run

    return Contest(
        "`HiddenMarkov.fit`, 1e5 steps, 4 Gaussian states",
        3,
        {OURS: ours, **{f"hmmlearn, {name}": with_hmmlearn(name) for name in ("scaling", "log")}},
        lambda means: abs(np.sort(means) - LOC).max(),
        0.02,
    )


def filtered_in_numpy(x, hazard, slots):
    """The evidence of one series under NormalGamma(0, 1, 1, 1). It drops the least probable run."""
    n = np.arange(len(x) + 1)
    shape = 1 + n / 2
    # What depends on the run's length alone is looked up.
    peak = special.gammaln(shape + 0.5) - special.gammaln(shape)
    peak -= np.log(2 * np.pi * (n + 2) / (n + 1)) / 2
    length, loc, rate = np.zeros(slots, int), np.zeros(slots), np.ones(slots)
    probs, evidence = np.zeros(slots), 0.0
    for value in x.tolist():
        slot = probs.argmin()
        length[slot], loc[slot], rate[slot], probs[slot] = 0, 0, 1, hazard / (1 - hazard)
        count, gap = length + 2.0, value - loc
        grown = rate + gap * gap * ((count - 1) / (2 * count))
        half = shape[length]
        joint = probs * np.exp(peak[length] + half * np.log(rate) - (half + 0.5) * np.log(grown))
        total = joint.sum()
        evidence += np.log(total / probs.sum())
        length, loc, rate, probs = length + 1, loc + gap / count, grown, joint / total
    return evidence


@contest
def changepoint_filter():
    rng, length, series, timed = np.random.default_rng(0), 400, 1000, 50
    levels = np.repeat(rng.normal(size=(length // 100, series)), 100, 0)
    x = rng.normal(levels).astype(np.float32)
    start = pj.ChangepointFilter(pj.NormalModel(pj.NormalGamma(0.0, 1.0, 1.0, 1.0)), 0.01)

    def with_numpy():
        return np.array([filtered_in_numpy(each, 0.01, 256) for each in x.T[:timed]])

    exact = np.array([filtered_in_numpy(each, 0.01, length) for each in x.T[:timed]])
    return Contest(
        "`ChangepointFilter.update`, 1,000 Gaussian series of 400 steps, 256 runs",
        10,
        {OURS: lambda: start.update(x).log_evidence, "NumPy, series by series": with_numpy},
        largest_error(exact),
        1e-4,
        scale={"NumPy, series by series": series / timed},
    )
