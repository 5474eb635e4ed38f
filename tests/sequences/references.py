"""Sums over all splits and all paths, and the textbook recursions, in NumPy's float64."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import special


def poisson_segment(x, exposure, a, b):
    """The log evidence and the posterior mean of counts under a Gam(a, b) rate. NaN is a gap."""
    seen = ~np.isnan(x + exposure)
    x, exposure = x[seen], exposure[seen]
    c, d = a + x.sum(), b + exposure.sum()
    base = (special.xlogy(x, exposure) - special.gammaln(x + 1)).sum()
    return base + a * np.log(b) - c * np.log(d) + special.gammaln(c) - special.gammaln(a), c / d


class Splits(NamedTuple):
    log_evidence: float
    prob_change: np.ndarray
    mean: np.ndarray
    is_change: np.ndarray
    prob_length: np.ndarray
    """Of the last segment, from 0 to T."""


def all_splits(segment, length, hazard):
    """`segment(start, stop)` gives the log evidence and the posterior mean of those steps."""
    pairs = itertools.combinations(range(length + 1), 2)
    segments = {pair: segment(*pair) for pair in pairs}
    changes = np.array([(0, *c) for c in itertools.product([0, 1], repeat=length - 1)], bool)
    scores, means, last = [], [], []
    for change in changes:
        ends = list(itertools.pairwise([0, *np.flatnonzero(change), length]))
        prior = np.log(np.where(change[1:], hazard, 1 - hazard)).sum()
        scores.append(prior + sum(segments[pair][0] for pair in ends))
        means.append([segments[a, b][1] for a, b in ends for _ in range(a, b)])
        last.append(length - ends[-1][0])
    probs = special.softmax(scores)
    mean, lengths = np.tensordot(probs, means, 1), np.bincount(last, probs, length + 1)
    return Splits(
        special.logsumexp(scores), probs @ changes, mean, changes[np.argmax(scores)], lengths
    )


def all_paths(initial, transition, log_likelihoods):
    """The log evidence, each step's posterior and the best path, from likelihoods (T, K)."""
    length, states = log_likelihoods.shape
    paths = np.array(list(itertools.product(range(states), repeat=length)))
    with np.errstate(divide="ignore"):
        scores = np.log(initial)[paths[:, 0]] + log_likelihoods[range(length), paths].sum(1)
        scores += np.log(transition)[paths[:, :-1], paths[:, 1:]].sum(1)
    probs = np.tensordot(special.softmax(scores), np.eye(states)[paths], 1)
    return special.logsumexp(scores), probs, paths[scores.argmax()]


def forward_backward(initial, transition, log_likelihoods):
    """The scaled recursions for many models or series at once: likelihoods are (T, M, K).

    Returns the log evidence (M,), the smoothed states (T, M, K) and the expected moves (M, K, K).
    """
    logs = log_likelihoods.swapaxes(1, 2).copy()  # NumPy is slow over a short last axis
    (_, states, size), top = logs.shape, logs.max(1, keepdims=True)
    likelihoods = np.exp(logs - top)
    moves = np.broadcast_to(transition, (size, states, states)).transpose(1, 2, 0)
    # The backward recursion is the forward one of the reversed chain, so one loop runs both.
    both_moves = np.dstack([moves, moves.swapaxes(0, 1)])
    messages = [np.hstack([np.broadcast_to(initial, (size, states)).T, np.ones((states, size))])]
    for likelihood in np.dstack([likelihoods, likelihoods[::-1]])[:-1]:
        joint = messages[-1] * likelihood
        messages.append(np.einsum("im,ijm->jm", joint, both_moves) / joint.sum(0))
    predicted, beta = np.split(np.array(messages), 2, -1)
    scales = (predicted * likelihoods).sum(1, keepdims=True)
    ratios = likelihoods * beta[::-1]
    ratios /= (predicted * ratios).sum(1, keepdims=True)
    pairs = np.einsum("tim,tjm->ijm", (predicted * likelihoods / scales)[:-1], ratios[1:]) * moves
    evidence = (np.log(scales) + top).sum((0, 1))
    return evidence, (predicted * ratios).swapaxes(1, 2), pairs.transpose(2, 0, 1)


def best_of_random_starts(log_likelihoods, refit, shape, states, starts=24, steps=150):
    """The greatest log-likelihood that EM reaches from random paths, for series of (T, S).

    `refit` takes weights (T, S, starts, K) to parameters, which `log_likelihoods` takes back.
    """
    rng, (length, size) = np.random.default_rng(0), shape
    weights = rng.dirichlet(np.full(states, 0.1), (length // 5 + 1, size, starts))
    weights = np.repeat(weights, 5, 0)[:length]
    transition = rng.dirichlet(np.ones(states), (starts, states))
    initial = np.full((starts, states), 1 / states)
    for _ in range(steps):
        each = log_likelihoods(refit(weights)).reshape(length, -1, states)
        found = forward_backward(
            np.tile(initial, (size, 1)), np.tile(transition, (size, 1, 1)), each
        )
        weights, moves = found[1].reshape(weights.shape), found[2].reshape(size, starts, states, -1)
        initial, transition = weights[0].mean(0), moves.sum(0) + 1e-100
        transition /= transition.sum(-1, keepdims=True)
    return np.nanmax(found[0].reshape(size, starts).sum(0))
