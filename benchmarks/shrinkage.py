"""Adaptive shrinkage of many effects."""

import numpy as np
from scipy import special

import prmljax as pj
from benchmarks.contest import OURS, Contest, contest

_SHORTFALL = 0.9  # in nats, of the whole objective, at which EM has reached the optimum
_MOST_STEPS = 600  # after which EM is stopped short of it, so that the ratio is a lower bound


def shrinkage_contest(work, count):
    rng = np.random.default_rng(0)
    se = rng.uniform(0.5, 2, count).astype(np.float32)
    true = 2 * rng.standard_t(5, count) * (rng.random(count) < 0.1)
    x = (true + se * rng.normal(size=count)).astype(np.float32)
    fitted = pj.adaptive_shrinkage(x, se)
    squares, steps = np.asarray(fitted.scales, float)[:, None] ** 2, []

    def ours():
        found = pj.adaptive_shrinkage(x, se)
        return found.weights, found.mean, found.lfsr

    def likelihoods():
        precision = 1 / (squares + se.astype(float) ** 2)
        return np.exp(-precision * x * x / 2) * np.sqrt(precision), squares * precision

    def objective(table, weights):
        weights = np.asarray(weights, float)
        return np.log(weights / weights.sum() @ table).sum() + 9 * np.log(weights[0])

    shared = likelihoods()[0]
    best = objective(shared, fitted.weights)

    def with_numpy():
        """EM with SQUAREM's extrapolation. It is told the optimum, so it takes no step too many."""
        table, kept = likelihoods()

        def step(weights):
            mixed = weights @ table
            counts = weights * (table @ (1 / mixed))
            counts[0] += 9
            steps[-1] += 1
            return counts / counts.sum(), mixed

        steps.append(0)
        weights = np.full(len(table), 1 / len(table))
        while True:
            first, mixed = step(weights)
            value = np.log(mixed).sum() + 9 * np.log(weights[0])
            if value > best - _SHORTFALL or steps[-1] >= _MOST_STEPS:
                break
            second = step(first)[0]
            move, bend = first - weights, second - 2 * first + weights
            size = max(np.linalg.norm(move) / np.linalg.norm(bend), 1)
            while (leap := weights + 2 * size * move + size**2 * bend).min() < 0 and size > 1.01:
                size = (size + 1) / 2
            new, mixed = step(leap if leap.min() >= 0 else second)
            weights = (
                new if np.log(mixed).sum() + 9 * np.log(leap[0].clip(1e-300)) > value else second
            )
        chances = weights[:, None] * table / mixed
        wrong = (chances[1:] * special.ndtr(-abs(x) / se * np.sqrt(kept[1:]))).sum(0)
        return weights, (chances * kept).sum(0) * x, chances[0] + wrong

    # By concavity, no weights gain more on ours than the greatest entry of the gradient there.
    weights = np.asarray(fitted.weights, float)
    weights /= weights.sum()
    gradient = shared @ (1 / (weights @ shared))
    gradient[0] += 9 / weights[0]
    ceiling = best + gradient.max() - (count + 9)
    return Contest(
        work,
        5,
        {OURS: ours, "NumPy, EM with SQUAREM": with_numpy},
        lambda result: ceiling - objective(shared, result[0]),
        1,
        peer_tolerance=1e-4 * count,
        remark=lambda: f"The error is a bound, in nats. EM took {steps[-1]} steps",
    )


@contest
def adaptive_shrinkage():
    return shrinkage_contest("`adaptive_shrinkage`, 1e6 effects, to means and `lfsr`", 10**6)
