"""Waiting times of which some had not ended."""

import chex
import jax
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import prmljax as pj
from tests.registry.models import summary
from tests.storage.test_storage import entries

pytestmark = pytest.mark.logic
X, CENSORED = np.array([0.5, 2, 3, 0.25, 3, 1]), np.array([0, 0, 1, 0, 1, 1]) > 0
EMPTY = pj.ExponentialModel(pj.Gamma(1.5, 0.5))


def assert_same(*models):
    chex.assert_tree_all_finite(summary(models[0]))
    chex.assert_trees_all_close(*map(summary, models), rtol=2e-6)


def test_the_posterior_and_the_evidence_are_the_integrals():
    weights = np.array([1, 2, 0.5, 1, 3, 0])
    model = EMPTY.update(X, censored=CENSORED, weights=weights)

    def joint(rate, power):
        law = stats.expon(scale=1 / rate)
        rows = weights @ np.where(CENSORED, law.logsf(X), law.logpdf(X))
        return rate**power * np.exp(rows) * stats.gamma.pdf(rate, 1.5, scale=2)

    mass, first = (integrate.quad(joint, 0, 9, (power,), epsabs=0)[0] for power in (0, 1))
    found = model.log_evidence(), model.posterior().mean, model.count, model.mle().rate
    np.testing.assert_allclose(found, [np.log(mass), first / mass, 7.5, 4 / 15.25], rtol=2e-6)


def test_any_mix_of_calls_gives_the_same_model(tmp_path):
    whole = EMPTY.update(X, censored=CENSORED)
    plain, late = EMPTY.update(X[:2]), EMPTY.update(X[2:], censored=CENSORED[2:])
    chunks = [{"x": X[:2]}, {"x": X[2:], "censored": CENSORED[2:]}]
    for given in chunks[:1], chunks, chunks:
        streamed = pj.stream(EMPTY, given, checkpoint=tmp_path / "run", progress=False)
    scanned, _ = jax.lax.scan(
        lambda model, row: (model.observe(row[0], censored=row[1]), None),
        EMPTY.update([], censored=[]),
        (X, CENSORED),
    )
    gaps = EMPTY.update([*X, 9], censored=[*CENSORED, None], missing="omit")
    halved = EMPTY.update(X, censored=CENSORED, weights=2).discount(0.5)
    assert_same(whole, plain.merge(late), late.merge(plain), late.update(X[:2]), streamed)
    assert_same(whole, scanned, gaps, halved, plain.update(X[2:], censored=CENSORED[2:]))


def test_with_no_event_an_improper_prior_stays_improper():
    weights = np.random.default_rng(0).random(6)
    rows = {"censored": CENSORED, "groups": 1 * CENSORED, "num_groups": 2, "weights": weights}
    model = pj.ExponentialModel.noninformative().update(X, **rows).discount(0.3).update(X, **rows)
    assert model.is_proper().tolist() == [True, False]
    assert np.isnan(model.mle().rate).tolist() == [False, True]


def test_one_event_in_a_billion_rows():
    model = EMPTY.update([1.0, 1.0], censored=[0, 1], weights=[1, 1e9]).observe(1.0)
    assert model.posterior().concentration == 3.5


def test_a_file_has_the_new_part_only_if_it_is_needed(tmp_path):
    for censored in CENSORED, False:
        model = EMPTY.update(X, censored=censored)
        pj.save(tmp_path / "model", model)
        assert ("censored" in entries(tmp_path / "model")[1]) == np.any(censored)
        assert_same(pj.load(tmp_path / "model"), model)


def test_a_prior_is_learned():
    rng = np.random.default_rng(0)
    ids = rng.integers(60, size=400)
    times = rng.exponential(1 / rng.gamma(2, 0.5, 60)[ids])
    x, censored = np.minimum(times, 0.5), times > 0.5
    events, total = np.bincount(ids, ~censored, 60), np.bincount(ids, x, 60)

    def loss(t):
        a, b = np.exp(t)
        rise = special.gammaln(a + events) - special.gammaln(a)
        return -(rise + a * np.log(b) - (a + events) * np.log(b + total)).sum()

    model = pj.ExponentialModel.noninformative()
    prior = pj.empirical_bayes(model.update(x, censored=censored, groups=ids, num_groups=60)).value
    want = np.exp(optimize.minimize(loss, [1, 1], method="Nelder-Mead", tol=1e-9).x)
    np.testing.assert_allclose([prior.concentration, prior.rate], want, rtol=1e-3)


def test_a_bad_flag():
    with pytest.raises(ValueError, match=r"censored must be 0 or 1, but censored\[1\] is 2"):
        EMPTY.update([1, 2], censored=[1, 2])
    with pytest.raises(ValueError, match="censored must be 0 or 1, but censored is 2"):
        EMPTY.observe(1, censored=2)
    assert np.isnan(jax.jit(EMPTY.update)(X, censored=2 * CENSORED).log_evidence())
