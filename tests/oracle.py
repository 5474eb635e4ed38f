"""References in mpmath, and the error that rounding the inputs allows."""

import jax
import mpmath as mp
import numpy as np

mp.mp.dps = 50
ln, lg, psi = mp.log, mp.loggamma, mp.digamma


def lbeta(*a):
    return sum(map(lg, a)) - lg(sum(a))


def lchoose(n, k):
    return lg(n + 1) - lg(k + 1) - lg(n - k + 1)


def exactly(tree):
    """Every float as an mpmath number; arrays become arrays of objects."""
    convert = np.frompyfunc(lambda x: mp.mpf(float(x)), 1, 1)
    return jax.tree.map(lambda x: convert(np.asarray(x, float)), tree)


def member(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def value_and_sensitivity(f, *inputs):
    """f, and Σ |t ∂f/∂t| over every number t in the inputs."""
    leaves, structure = jax.tree.flatten(exactly(inputs))
    value, step, total = f(*structure.unflatten(leaves)), mp.mpf("1e-18"), 0
    for i, leaf in enumerate(leaves):
        for index in np.ndindex(np.shape(leaf)):
            moved = np.array(leaf, object)
            moved[index] *= 1 - step
            changed = [*leaves[:i], moved[()], *leaves[i + 1 :]]
            total += abs(f(*structure.unflatten(changed)) - value) / step
    return float(value), float(total)


def assert_within_budget(got, f, *inputs, size=lambda value: max(1, abs(value))):
    """Member by member, |error| ≤ ε (64 × size + 8 Σ |t ∂f/∂t|)."""
    eps = float(np.finfo(got.dtype).eps)
    for i, result in enumerate(np.asarray(got, float)):
        at = member(inputs, i)
        want, sensitivity = value_and_sensitivity(f, *at)
        if abs(want) > float(np.finfo(got.dtype).max):
            assert result == want * np.inf, f"{result} has not overflowed at {at}"
            continue
        budget = eps * (64 * size(want) + 8 * sensitivity)
        assert abs(result - want) <= budget, f"{result} is not {want} ± {budget:.2g} at {at}"


def log_uniform(rng, low, high, size):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))
