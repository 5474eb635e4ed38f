"""The rules that stand in for differentiating a formula, against mpmath and at the edges."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from tests.oracle import assert_within_budget, lbeta, lg, ln, log_uniform

SIZE, INF, NAN = 16, np.inf, np.nan


def shapes(rng):
    return log_uniform(rng, 1e-3, 1e8, SIZE)


def beta_points(rng):
    a, b = shapes(rng), shapes(rng)
    x = np.where(rng.random(SIZE) < 0.5, rng.beta(a, b), log_uniform(rng, 1e-15, 1, SIZE))
    return a, b, x.clip(1e-15, 1 - 1e-7)


def gamma_points(rng):
    a, b = shapes(rng), log_uniform(rng, 1e-8, 1e8, SIZE)
    y = np.where(rng.random(SIZE) < 0.5, rng.gamma(a), a * log_uniform(rng, 1e-10, 1e10, SIZE))
    return a, b, (y / b).clip(1e-15, 1e15)


def scale_points(rng):
    s = log_uniform(rng, 1e-5, 1e8, SIZE)  # below that, the Hessian can pass the largest float
    return s, s * np.exp(rng.choice([-1, 1], SIZE) * log_uniform(rng, 1e-6, 14, SIZE))


POSITIVE = {
    "Beta": (
        lambda a, b, x: pj.Beta(a, b).log_prob(x),
        lambda a, b, x: (a - 1) * ln(x) + (b - 1) * ln(1 - x) - lbeta(a, b),
        beta_points,
    ),
    "Gamma": (
        lambda a, b, x: pj.Gamma(a, b).log_prob(x),
        lambda a, b, x: a * ln(b) + (a - 1) * ln(x) - b * x - lg(a),
        gamma_points,
    ),
    "Normal": (
        lambda s, t: pj.kl_divergence(pj.Normal(0, s), pj.Normal(0, t)),
        lambda s, t: ((s / t) ** 2 - 1) / 2 - ln(s / t),
        scale_points,
    ),
}


@functools.cache
def program(f):
    """Each second derivative gives what it differentiates too."""

    def twice(f):
        return lambda at: (f(at),) * 2

    def run(at):
        g, forward, reverse = jax.jit(f), jax.jacfwd, jax.jacrev
        by_reverse = jax.jit(reverse(g))
        mixed, backward = forward(twice(by_reverse), has_aux=True)(at)
        onward, ahead = forward(twice(forward(g)), has_aux=True)(at)
        return g(at), [ahead, backward], [mixed, reverse(by_reverse)(at), onward]

    return jax.jit(run)


def derivatives(f, points):
    """For each row of points: the value, the gradient in both modes, and the Hessian in three."""
    return jax.tree.map(lambda *x: np.stack(x), *map(program(f), np.float32(points)))


def exact_derivative(f, at, axes):
    """By central differences, with digits to spare for those that they cancel."""
    if not axes:
        return f(*at)
    with mp.workdps(110):
        step = np.eye(len(at), dtype=int)[axes[0]] * mp.mpf("1e-25") * (at[axes[0]] or 1)
        up, down = (exact_derivative(f, at + s * step, axes[1:]) for s in (1, -1))
        return (up - down) / (2 * step.sum())


def by_axes(first, second):
    """Pairs of the axes, and what each of the modes found along them."""
    for order, modes in (1, first), (2, second):
        for axes in itertools.product(range(first[0].shape[1]), repeat=order):
            yield axes, np.stack([found[:, *axes] for found in modes])


@pytest.mark.parametrize("name", POSITIVE)
def test_two_orders_over_the_whole_range(name):
    """Each derivative is in the scale of its arguments, as for an optimiser in their logarithms."""
    ours, exact, draw = POSITIVE[name]
    points = np.stack(draw(np.random.default_rng(0)), -1).astype(np.float32)
    for axes, modes in by_axes(*derivatives(lambda at: ours(*at), points)[1:]):
        known = {}

        def scaled(at, axes=axes, known=known):
            if tuple(at) not in known:
                known[tuple(at)] = exact_derivative(exact, at, axes) * at[[*axes]].prod()
            return known[tuple(at)]

        for found in modes * points[:, axes].prod(-1, float):
            assert_within_budget(found.astype(np.float32), scaled, points)


def log_softmax(logits, chosen):
    return logits[chosen] - ln(sum(map(mp.exp, logits)))


LOGITS = [[0, -30, -25], [-30, 0, -25], [2, 2, -1], [1e-9, 0, 0], [1, -0.5, -2], [50, -40, 49]]
CHOICES = {
    "Categorical": (
        lambda z: pj.Categorical(logits=z).log_prob(0),
        lambda *z: log_softmax(z, 0),
    ),
    "Bernoulli": (
        lambda z: pj.Independent(pj.Bernoulli(logits=z)).log_prob([1, 0, 0]),
        lambda *z: sum(log_softmax((x, 0), min(i, 1)) for i, x in enumerate(z)),
    ),
    "Mixture": (
        lambda z: pj.Mixture(None, pj.Bernoulli([1, 0, 0]), logits=z).log_prob(1),
        lambda *z: log_softmax(z, 0),
    ),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_class_near_certainty_keeps_its_relative_precision(name):
    ours, exact = CHOICES[name]
    points = np.array(LOGITS, np.float32)
    wide = [np.array([mp.mpf(float(x)) for x in row]) for row in points]
    value, *slopes = derivatives(ours, points)
    for axes, modes in by_axes(*slopes):
        want = [float(exact_derivative(exact, at, axes)) for at in wide]
        if name == "Mixture":  # forward over forward subtracts the square of a slope of 1
            modes = modes[:2]
        np.testing.assert_allclose(modes, np.broadcast_to(want, modes.shape), 1e-5, 1e-30)
    if name != "Mixture":
        want = [float(exact(*at)) for at in wide]
        np.testing.assert_allclose(value, want, 1e-5)


def test_a_long_sum_of_near_certain_entries_keeps_its_precision():
    logits = np.linspace(15, 40, 64 * 784, dtype=np.float32).reshape(64, -1)
    log_prob = jax.jit(lambda z, x: pj.Independent(pj.Bernoulli(logits=z)).log_prob(x))
    want = -np.log1p(np.exp(-logits.astype(float))).sum(-1)
    np.testing.assert_allclose(log_prob(logits, np.ones_like(logits)), want, 1e-5)
    logits = np.where(np.arange(784) == 3, 0, -logits)
    want = -np.log1p(np.exp(np.delete(logits, 3, -1).astype(float)).sum(-1))
    np.testing.assert_allclose(pj.Categorical(logits=logits).log_prob(3), want, 1e-5)


def coin(at):
    return pj.Bernoulli(logits=at[0]).log_prob(at[1])


@pytest.mark.logic
@pytest.mark.parametrize(
    ("log_prob", "at", "slopes", "bends"),
    [
        (lambda t: pj.Beta(1, t[0]).log_prob(t[1]), (3, 0), (1 / 3, -2), (-1 / 9, -1, -2)),
        (lambda t: pj.Beta(t[0], 1).log_prob(t[1]), (3, 1), (1 / 3, 2), (-1 / 9, 1, -2)),
        (lambda t: pj.Gamma(1, t[0]).log_prob(t[1]), (2, 0), (1 / 2, -2), (-1 / 4, -1, 0)),
        (coin, (0, 1), (1 / 2, 0), (-1 / 4, 0, 0)),
        (coin, (INF, 1), (0, 0), (0, 0, 0)),
        (lambda t: pj.Categorical(logits=[t[0], 0]).log_prob(t[1]), (-INF, 1), (0, 0), (0, 0, 0)),
    ],
)
def test_two_orders_at_an_edge(log_prob, at, slopes, bends):
    _, first, second = derivatives(log_prob, [at])
    for found in first:
        np.testing.assert_allclose(found[0], slopes, 2e-6)
    for found in second:
        np.testing.assert_allclose(found[0], [bends[:2], bends[1:]], 2e-6)


@pytest.mark.logic
def test_the_curvature_in_the_parameters_holds_at_zero_and_for_huge_shapes():
    def bends(family, at, x):
        return jax.jit(jax.hessian(lambda at: family(*at).log_prob(x)))(np.float32(at))

    own, other, total = (float(mp.psi(1, a)) for a in (1, 3, 4))
    np.testing.assert_allclose(bends(pj.Beta, [1, 3], 0), total - np.diag([own, other]), 2e-6)
    np.testing.assert_allclose(bends(pj.Gamma, [1, 3], 0), [[-own, 1 / 3], [1 / 3, -1 / 9]], 2e-6)
    np.testing.assert_allclose(bends(pj.Beta, [1e30] * 2, 0.5), 5e-31 - 1e-30 * np.eye(2), 2e-6)


@pytest.mark.logic
@pytest.mark.parametrize("family", [pj.Gamma, pj.Beta])
def test_the_slope_in_the_strength_survives_huge_shapes(family):
    """Scaling both parameters, at a score of z, changes the log density by about (1 − z²) / 2."""
    a, b, z = np.float32(1e6), np.float32(987_654), np.linspace(-2, 2, 41)
    law = stats.gamma(1e6, scale=1 / float(b)) if family is pj.Gamma else stats.beta(1e6, float(b))
    x = (law.mean() + z * law.std()).astype(np.float32)
    slope = jax.vmap(jax.grad(lambda s, x: family(s * a, s * b).log_prob(x)), (None, 0))(1.0, x)
    np.testing.assert_allclose(slope, (1 - z * z) / 2, atol=0.01)


def test_a_tiny_value_has_a_slope_in_its_logarithm():
    def log_prob(t):
        return pj.Gamma(1e4, 1).log_prob(jnp.exp(t)) + pj.Beta(1e4, 1).log_prob(jnp.exp(t))

    np.testing.assert_allclose(jax.jit(jax.jacfwd(log_prob))(-85.0), 2 * 9999, 1e-6)


SELF_CHECKED = {  # from two numbers; a pair of them that is bad; a value off the support
    "Categorical": (lambda z: pj.Categorical(logits=z), [-INF, -INF], 2),
    "Categorical, infinite": (lambda z: pj.Categorical(logits=z), [INF, 0], 0.5),
    "Bernoulli": (lambda z: pj.Bernoulli(logits=z.sum()), [NAN, 0], INF),
    "Independent": (lambda z: pj.Independent(pj.Exponential(z)), [1, -1], -1),
    "Mixture, logits": (lambda z: pj.Mixture(None, pj.Exponential([1, 2]), logits=z), [INF, 0], -1),
    "Mixture, weights": (lambda z: pj.Mixture(z, pj.Exponential([1, 2])), [0.5, 0.6], -1),
    "Mixture, an unused component": (lambda z: pj.Mixture([1, 0], pj.Exponential(z)), [1, -1], -1),
}


@pytest.mark.logic
@pytest.mark.parametrize("name", SELF_CHECKED)
def test_a_formula_that_checks_itself_keeps_the_rules(name):
    make, bad, outside = SELF_CHECKED[name]

    def log_prob(at):
        d = make(at[:2])
        return d.log_prob(jnp.full(d.event_shape, at[2]))

    rows = [[*bad, 1], [*bad, outside], [0.5, 0.5, outside], [0.5, 0.5, NAN], [0.5, 0.5, 1]]
    value, (forward, reverse), second = derivatives(log_prob, rows)
    np.testing.assert_array_equal(value[:4], [NAN, NAN, -INF, NAN])
    for found in forward, reverse, *second:
        assert np.isnan(found[0, :2].T[:2]).all()
        assert np.isnan(found[1]).any()
        assert (found[2] == 0).all()
        assert np.isfinite(found[4]).all()
    assert np.isnan([forward[0], reverse[0]]).all()
    np.testing.assert_array_equal([forward[3], reverse[3]], [[NAN, NAN, NAN], [0, 0, NAN]])


@pytest.mark.logic
def test_an_entry_off_the_support_outweighs_an_infinite_density():
    d = pj.Independent(pj.Gamma([0.5, 0.5], 1))
    np.testing.assert_array_equal(d.log_prob([[0, -1], [0, 1], [0, NAN]]), [-INF, INF, NAN])
