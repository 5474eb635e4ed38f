"""Fits of awkward data against the best of many starts in float64.

`python -m tests.fitting.sweep 1000` runs so many cases, and prints the counts.
"""

import sys
import warnings
from collections import Counter
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

import prmljax as pj

KINDS = "one huge", "zipf", "tiny", "outliers", "ties", "rare"
SHORT, CLEAR = 0.05, 0.5  # nats


class Problem(NamedTuple):
    fit: object
    """Gives the fitted point, in the coordinates of `log_likelihood`."""
    log_likelihood: object
    """Takes one point, or several on axis 0."""
    starts: list
    bounds: list
    limit: float
    """The best value at a limit of the family."""
    model: object = None
    """For a prior, the model that it is learned from."""
    point: object = None
    """Takes such a prior to the coordinates of `log_likelihood`."""


def rising(a, k):
    """ln Γ(a + k) − ln Γ(a), which holds for a huge a."""
    safe = np.where(k > 0, k, 1)
    return np.where(k > 0, special.gammaln(safe) - special.betaln(a, safe), 0)


def sizes(rng, kind):
    count = int(rng.choice([8, 15, 60, 200]))
    if kind == "zipf":
        return np.ceil(10 ** rng.uniform(3, 5.5) / np.arange(1, count + 1) ** rng.uniform(1, 2.5))
    if kind == "tiny":
        return rng.integers(1, 5, count).astype(float)
    n = rng.integers(20, 80, count) * (100.0 if kind == "rare" else 1.0)
    n[: int(rng.integers(1, 3)) * (kind == "one huge")] = np.round(10 ** rng.uniform(3, 6))
    return n


def chances(rng, kind, count, classes):
    mean = rng.dirichlet(np.full(classes, 3.0))
    mean[0] *= 1e-3 if kind == "rare" else 1
    p = rng.dirichlet(
        mean / mean.sum() * 10 ** rng.uniform(0.5, 2.5) / mean[0] ** (kind == "rare"), count
    )
    if kind == "outliers":
        p[:2] = np.eye(classes)[0] * 0.98 + 0.02 / classes
    if kind == "ties":
        p[: count * 2 // 3] = p[0]
    return p


def class_counts(rng, kind, classes):
    n = sizes(rng, kind)
    return rng.multinomial(n.astype(int), chances(rng, kind, len(n), classes)).astype(float), n


def compound(x, n, fit):
    classes = x.shape[1]

    def log_likelihood(t):
        a = np.exp(t)[..., None, :]
        return rising(a, x).sum((-2, -1)) - rising(a.sum(-1), n).sum(-1)

    pooled, even = x.sum(0) / n.sum(), (x / n[:, None]).mean(0)
    starts = [np.log(p + 1e-9) + u for p, u in product((pooled, even), range(-1, 14, 2))]
    limit = special.xlogy(x.sum(0), pooled).sum()
    limit = (
        max(limit, special.xlogy(x / n[:, None], even).sum()) if (x.max(1) == n).all() else limit
    )
    limit = limit if pooled.all() else np.inf
    return Problem(lambda: np.log(fit(x, n)), log_likelihood, starts, [(-25, 20)] * classes, limit)


def learned(problem, model, point):
    return problem._replace(
        fit=lambda: point(pj.empirical_bayes(model).value), model=model, point=point
    )


def logs_of(*names):
    return lambda prior: np.log(np.array([getattr(prior, name) for name in names], float))


def binomial_prior(rng, kind):
    x, n = class_counts(rng, kind, 2)
    model = pj.BinomialModel.noninformative().update(x[None, :, 0], total_count=n[None])
    return learned(compound(x, n, None), model, logs_of("alpha", "beta"))


def beta_binomial(rng, kind):
    def fit(x, n):
        d = pj.BetaBinomial.fit(x[:, 0], total_count=n)
        return np.array([d.alpha, d.beta], float)[:, 0]

    return compound(*class_counts(rng, kind, 2), fit)


def dirichlet_multinomial(rng, kind):
    def fit(x, n):
        return np.asarray(pj.DirichletMultinomial.fit(x).concentration, float)

    return compound(*class_counts(rng, kind, 3), fit)


def gamma_poisson(k, n, fit):
    def log_likelihood(t):
        a, b = np.exp(t.T)[..., None]
        return (rising(a, k) - a * np.log1p(n / b) - k * np.log(b + n)).sum(-1)

    rate = k.sum() / n.sum()
    means = rate + 1e-12, (k / n).mean() + 1e-12
    starts = [[u, u - np.log(mean)] for mean, u in product(means, range(-3, 14, 2))]
    limit = special.xlogy(k.sum(), rate) - k.sum() if rate else np.inf
    return Problem(lambda: np.log(fit()), log_likelihood, starts, [(-20, 20), (-30, 40)], limit)


def poisson_prior(rng, kind):
    n = sizes(rng, kind)
    k = rng.poisson(n * chances(rng, kind, len(n), 2)[:, 0]).astype(float)
    model = pj.PoissonModel.noninformative().update(k[None], exposure=n[None])
    return learned(gamma_poisson(k, n, None), model, logs_of("concentration", "rate"))


def negative_binomial(rng, kind):
    n = sizes(rng, kind)
    k = rng.poisson(n * chances(rng, kind, len(n), 2)[:, 0]).astype(float)

    def fit():
        d = pj.NegativeBinomial.fit(k)
        return np.array([d.concentration, d.rate], float)

    return gamma_poisson(k, np.ones_like(k), fit)


def normal_prior(rng, kind):
    noise = sizes(rng, kind) ** -0.5
    effects = rng.normal(0, 10 ** rng.uniform(-2, 0.5), len(noise)) + rng.choice([0, 50])
    effects[:2] += 30 * (kind == "outliers")
    effects[: len(noise) * 2 // 3 if kind in ("ties", "rare") else 2 * (kind == "one huge")] = (
        effects[0]
    )
    y = np.float32(rng.normal(effects, noise)).astype(float)
    model = pj.NormalMeanModel.noninformative(noise).update(y[None])

    def log_likelihood(t):
        loc, log_scale = t.T[..., None]
        variance = noise**2 + np.exp(2 * log_scale)
        return -((y - loc) ** 2 / variance + np.log(variance)).sum(-1) / 2

    pooled = np.average(y, weights=noise**-2)
    starts = list(product((pooled, y.mean()), range(-9, 4, 2)))
    bounds, limit = [(None, None), (-20, 10)], log_likelihood(np.array([pooled, -99]))
    problem = Problem(None, log_likelihood, starts, bounds, limit)
    return learned(problem, model, lambda d: np.array([d.loc, np.log(float(d.scale))]))


def contaminated(rng, kind, x):
    """Rows as they are met: with one wild value, clusters, rounding, or far from 0."""
    count, far = len(x), 10 ** rng.uniform(1, 7)
    if kind == "one huge":
        x[0] = 10 ** rng.uniform(3, 20)
    elif kind == "zipf":
        x *= np.arange(1, count + 1).reshape(-1, *[1] * (x.ndim - 1)) ** -rng.uniform(0.5, 2)
    elif kind == "outliers":
        some = max(1, int(count * rng.uniform(0.03, 0.5) / (x.size // count) ** 2))
        x[:some] = far + x[:some] * far ** rng.uniform(0.3, 0.8)
    elif kind == "ties":
        x = np.ceil(x * 8) / 8
    elif kind == "rare":
        x[rng.random(count) < 0.02] *= 1e3
    return np.float32(x[: 12 if kind == "tiny" else None]).astype(float)


def lomax(rng, kind):
    x = contaminated(rng, kind, rng.pareto(a := 10 ** rng.uniform(-0.3, 1.5), 150) * a)

    def log_likelihood(t):
        a, b = np.exp(t.T)[..., None]
        return (np.log(a / b) - (a + 1) * np.log1p(x / b)).sum(-1)

    def fit():
        d = pj.Lomax.fit(x)
        return np.log(np.array([d.concentration, d.scale], float))

    scales = np.geomspace(x.min(), 10 * x.max(), 12)
    starts = [np.log([1 / np.log1p(x / b).mean(), b]) for b in scales]
    return Problem(
        fit, log_likelihood, starts, [(-10, 25), (-60, 80)], -len(x) * (1 + np.log(x.mean()))
    )


def student(rng, kind, dim=1):
    df = 10 ** rng.uniform(0, 1.5)
    x = rng.normal(size=(200, dim)) / np.sqrt(rng.chisquare(df, (200, 1)) / df)
    x = contaminated(rng, kind, x)
    rows, columns = np.tril_indices(dim, -1)

    def log_likelihood(t):
        """ln df, the location, the logarithms of the pivots, and the rest of the factor."""
        t = t.T[..., None]
        half, loc, logs = np.exp(t[0]) / 2, t[1 : 1 + dim], t[1 + dim : 1 + 2 * dim]
        z = [(x[:, i] - loc[i]) / np.exp(logs[i]) for i in range(dim)]
        for i, j, entry in zip(rows, columns, t[1 + 2 * dim :], strict=True):
            z[i] -= entry * z[j]
        each = -(half + dim / 2) * np.log1p(sum(own * own for own in z) / (2 * half))
        return (each + rising(half, dim / 2) - logs.sum(0) - dim * np.log(half) / 2).sum(-1)

    def fit():
        d = pj.StudentT.fit(x[:, 0]) if dim == 1 else pj.MultivariateStudentT.fit(x)
        factor = np.atleast_2d(np.asarray(d.scale if dim == 1 else d.scale_tril, float))
        pivots = factor.diagonal()
        below = (factor / pivots[:, None])[rows, columns]
        return np.r_[np.log(min(float(d.df), 1e9)), np.ravel(d.loc), np.log(pivots), below]

    starts = []
    for level, df in product((0.25, 0.5, 0.75), (0.5, 3, 30)):
        centre = np.quantile(x, level, 0)
        spread = np.quantile(abs(x - centre), 0.4, 0) + 1e-9 if df < 30 else x.std(0)
        starts.append(np.r_[np.log(df), centre, np.log(spread), 0 * rows])
    # A scale of 0 on one row, or on ties, is always better, and is no estimate.
    least = np.log(np.diff(np.unique(x[:, 0])).min() / 2)
    bounds = [(-3.5, 20), *[(None, None)] * dim, *[(least, 60)] * dim, *[(-1e3, 1e3)] * len(rows)]
    return Problem(fit, log_likelihood, starts, bounds, -np.inf)


def multivariate_student(rng, kind):
    return student(rng, kind, 2)


FITS = [binomial_prior, poisson_prior, normal_prior, beta_binomial, negative_binomial]
FITS += [dirichlet_multinomial, lomax, student, multivariate_student]


def best_inside(problem):
    """The best maximum that lies clear of the bounds, but for a t's degrees of freedom."""
    best, ends = -np.inf, np.array(problem.bounds, float)
    unit = np.eye(len(ends))
    stencil = np.r_[0 * unit[:1], unit, -unit]

    def loss_and_gradient(t):
        """SciPy's central differences, from one call for all their points."""
        steps = 6e-6 * np.maximum(abs(t), 1)
        loss = -problem.log_likelihood(t + steps * stencil)
        return loss[0], (loss[1 : 1 + len(t)] - loss[1 + len(t) :]) / (2 * steps)

    for start in problem.starts:
        start = np.fmin(np.fmax(start, ends[:, 0]), ends[:, 1])
        options = {"method": "L-BFGS-B", "bounds": problem.bounds, "jac": True}
        run = optimize.minimize(loss_and_gradient, start, **options)
        if not (run.x < ends[:, 0] + 0.1).any():
            best = np.fmax(best, -run.fun)
    return best


def problem_of(make, seed):
    return make(np.random.default_rng([FITS.index(make), seed]), KINDS[seed % len(KINDS)])


def outcome(make, seed):
    problem = problem_of(make, seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = problem.fit()
    return judged(problem, found, any(w.category is UserWarning for w in caught))


def judged(problem, found, warned):
    """How a case ends, and how many nats the fit falls short."""
    with np.errstate(all="ignore"):
        best = best_inside(problem)
        short = max(best, np.nan_to_num(problem.limit, posinf=-np.inf)) - problem.log_likelihood(
            found
        )
    if warned:
        return "false alarm" if best > problem.limit + CLEAR else "warned, at a limit", short
    return "best" if short <= SHORT else "silently short", short


if __name__ == "__main__":
    counts = Counter()
    for i in range(int(sys.argv[1])):
        make, seed = FITS[i % len(FITS)], i // len(FITS)
        end, short = outcome(make, seed)
        counts[end] += 1
        if end in ("false alarm", "silently short"):
            print(
                f"{make.__name__} {seed} ({KINDS[seed % len(KINDS)]}): {end}, {short:.3g}",
                flush=True,
            )
    print(dict(counts))
