"""Estimators."""

import numpy as np
from scipy import optimize, special

import prmljax as pj
from benchmarks.contest import OURS, Contest, contest, largest_error, log_uniform


@contest
def empirical_bayes():
    rng = np.random.default_rng(0)
    n = log_uniform(rng, 1, 5000, 100_000).astype(int).astype(float)
    k = rng.binomial(n.astype(int), rng.beta(8, 40, len(n))).astype(float)
    model = pj.BinomialModel.noninformative().update(k[None], total_count=n[None])

    def ours():
        prior = pj.empirical_bayes(model).value
        return prior.alpha[None], prior.beta[None]

    def loss_and_gradient(logs):
        a, b = np.exp(logs)
        ends = a + k, b + n - k, a + b + n
        logs, slopes = ([f(x).mean() for x in ends] for f in (special.gammaln, special.digamma))
        shared = special.digamma(a + b) - slopes[2]
        gradient = np.array([a, b]) * (slopes[:2] - special.digamma([a, b]) + shared)
        return special.betaln(a, b) - logs[0] - logs[1] + logs[2], -gradient

    def with_scipy(**options):
        start = np.log([k.sum(), (n - k).sum()]) + np.log(10 / n.sum())
        best = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", **options)
        return tuple(np.exp(best.x)[:, None])

    sides, error = {OURS: ours, "SciPy": with_scipy}, largest_error(with_scipy(tol=1e-14))
    return Contest("Beta-binomial `empirical_bayes`, 1e5 groups", 2, sides, error, 1e-3)
