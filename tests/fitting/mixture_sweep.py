"""Mixture priors for awkward data against the best of many random starts in float64.

`python -m tests.fitting.mixture_sweep 30` fits so many tables for each model and each K, as the
segments of one call, and prints how far they fall short.
"""

import sys
from typing import NamedTuple

import jax
import numpy as np
from scipy import optimize, special

import prmljax as pj
from prmljax.fitting.empirical_bayes import segment_priors
from tests.fitting.sweep import rising

KINDS = "even", "one huge", "zipf", "rare component", "one centre", "zeros"


def binomial_terms(t, k, n):
    """For raw parameters of (2, K, 1): the members' log evidence, and its slopes."""
    (a, b), psi = np.exp(t), special.digamma
    shared = psi(a + b) - psi(a + b + n)
    slopes = a * (psi(a + k) - psi(a) + shared), b * (psi(b + n - k) - psi(b) + shared)
    return rising(a, k) + rising(b, n - k) - rising(a + b, n), slopes


def poisson_terms(t, k, n):
    a, b = np.exp(t)
    growth = np.log1p(n / b)
    slopes = a * (special.digamma(a + k) - special.digamma(a) - growth), (a * n - k * b) / (b + n)
    return rising(a, k) - a * growth - k * np.log(b + n), slopes


def normal_terms(t, y, n):
    own = np.exp(2 * t[1])
    variance = own + 1 / n
    z = (y - t[0]) / variance
    return -(z * z * variance + np.log(variance)) / 2, (z, own * (z * z - 1 / variance))


class Family(NamedTuple):
    draw: object
    model: object
    terms: object
    raw: object
    """Of the components that were found."""
    start: object
    """From a member's data and a strength."""
    bounds: list


FAMILIES = {
    "Beta": Family(
        lambda rng, p, n: rng.binomial(n.astype(int), p).astype(float),
        lambda k, n: pj.BinomialModel.noninformative().update(k[None], total_count=n[None]),
        binomial_terms,
        lambda d: np.log(np.array([d.alpha, d.beta], float)),
        lambda k, n, u: u + np.log(np.array([k + 0.5, n - k + 0.5]) / (n + 1)),
        [(-15, 16)] * 2,
    ),
    "Gamma": Family(
        lambda rng, p, n: rng.poisson(p * n).astype(float),
        lambda k, n: pj.PoissonModel.noninformative().update(k[None], exposure=n[None]),
        poisson_terms,
        lambda d: np.log(np.array([d.concentration, d.rate], float)),
        lambda k, n, u: np.array([u - 2, u - 2 - np.log((k + 0.5) / n)]),
        [(-15, 16), (-15, 25)],
    ),
    "Normal": Family(
        lambda rng, p, n: np.float32(rng.normal(5 * p, n**-0.5)).astype(float),
        lambda y, n: pj.NormalMeanModel.noninformative(n**-0.5).update(y[None]),
        normal_terms,
        lambda d: np.array([d.loc, np.log(d.scale)], float),
        lambda y, n, u: np.array([y, 1 - u / 2]),
        [(None, None), (-12, 5)],
    ),
}


def table(family, count, seed):
    rng, kind = np.random.default_rng([count, seed]), KINDS[seed % len(KINDS)]
    size = int(rng.choice([150, 400]))
    n = np.ceil(np.exp(rng.uniform(2, 7, size)))
    if kind == "one huge":
        n = np.r_[1e5, rng.integers(30, 90, size - 1)]
    if kind == "zipf":
        n = np.ceil(1e5 / np.arange(1, size + 1) ** 1.5)
    weights, mean = rng.dirichlet(np.full(count, 5.0)), np.exp(rng.uniform(-4, -0.3, count))
    strength = np.exp(rng.uniform(2.5, 5, count))
    if kind == "rare component":
        weights[0], mean[0] = 0.03, 0.9
    if kind == "one centre":
        mean, strength = np.full(count, 0.3), 4 * 12.0 ** np.arange(count)
    own = rng.choice(count, size, p=weights / weights.sum())
    p = rng.beta((mean * strength)[own], ((1 - mean) * strength)[own])
    return family.draw(rng, np.where((own == 0) & (kind == "zeros"), 0, p), n), n


def loss_and_gradient(t, family, x, n):
    logits, *raw = t.reshape(3, -1, 1)
    each, slopes = family.terms(np.array(raw), x, n)
    joint = each + special.log_softmax(logits)
    total = special.logsumexp(joint, 0)
    shares = np.exp(joint - total)
    gradient = np.array([shares - special.softmax(logits), *(shares * s for s in slopes)])
    return -total.sum(), -gradient.sum(-1).ravel()


def least_loss(family, count, x, n, starts):
    rng, best = np.random.default_rng(0), np.inf
    bounds = [b for b in [(-20, 20), *family.bounds] for _ in range(count)]
    for _ in range(starts):
        some = rng.choice(len(x), count, replace=False)
        start = np.r_[
            np.zeros(count), family.start(x[some], n[some], rng.uniform(1, 6, count)).ravel()
        ]
        options = {"jac": True, "method": "L-BFGS-B", "bounds": bounds}
        best = np.fmin(
            best, optimize.minimize(loss_and_gradient, start, (family, x, n), **options).fun
        )
    return best


def learned(family, count, tables):
    x, n = map(np.concatenate, zip(*tables, strict=True))
    ids = np.repeat(np.arange(len(tables)), [len(own) for own, _ in tables])
    return jax.device_get(segment_priors(family.model(x, n), ids, len(tables), count))


def loss_of(prior, family, x, n):
    t = np.r_[np.log(np.array(prior.weights, float)), family.raw(prior.components).ravel()]
    return loss_and_gradient(t, family, x, n)[0]


def shortfalls(family, count, seeds, starts):
    """How many nats each fit is worse than the reference, and whether it has converged."""
    tables = [table(family, count, seed) for seed in seeds]
    result = learned(family, count, tables)
    found = [loss_of(prior, family, *own) for prior, own in zip(result.value, tables, strict=True)]
    return np.array(found) - [least_loss(family, count, *own, starts) for own in tables], result


if __name__ == "__main__":
    for name, family in FAMILIES.items():
        for count in 2, 3:
            short, result = shortfalls(family, count, range(int(sys.argv[1])), starts=10)
            print(
                f"{name}, K = {count}: {(short < 0.05).sum()} within 0.05 nats, the worst "
                f"{short.max():.2f} short; {(short < -0.05).sum()} better; "
                f"{result.converged.sum()} converged",
                flush=True,
            )
