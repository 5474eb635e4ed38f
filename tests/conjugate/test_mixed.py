"""Models whose prior is a mixture."""

import math
from functools import cache

import chex
import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats

import prmljax as pj
from tests.conjugate.shared import GROUPED, scaled_prior
from tests.extend.outside import FailuresModel
from tests.registry.families import each
from tests.registry.models import MODELS, predictive_for, summary
from tests.tracing import assert_derivatives, blend, compilations

pytestmark = pytest.mark.logic
WEIGHTS = np.array([0.3, 0.7])


def betas():
    return pj.Mixture(WEIGHTS, pj.Beta([2.0, 30], [20.0, 25]))


@each(MODELS)
def test_every_model_weighs_its_components_by_their_evidence(case):
    rows, plain = case.rows(), [case.make(), scaled_prior(case, 1.5)]
    prior = pj.Mixture(WEIGHTS, pj.stack(one.prior for one in plain))
    model = case.cls(prior, **case.known).update(**rows, **GROUPED)
    plain = [one.update(**rows, **GROUPED) for one in plain]
    assert {x.shape[0] for x in jax.tree.leaves(model)} == {4}
    joint = np.log(WEIGHTS) + np.stack([one.log_evidence() for one in plain], -1)
    weights, row = special.softmax(joint, -1), {k: x[0] for k, x in rows.items()}
    np.testing.assert_allclose(model.log_evidence(), special.logsumexp(joint, -1), 1e-5, 1e-7)
    np.testing.assert_allclose(model.posterior().weights, weights, rtol=1e-4)
    assert list(model.marginals()) == list(plain[0].marginals())
    mixtures, *each = ([predictive_for(m, row), *m.marginals().values()] for m in (model, *plain))
    for d, *components in zip(mixtures, *each, strict=True):
        for entry in np.asarray(d.weights).reshape(4, -1, 2).swapaxes(0, 1):
            np.testing.assert_allclose(entry, weights, rtol=1e-4)
        chex.assert_trees_all_equal([d.components[..., k] for k in range(2)], components)


@cache
def integral(stop=1, power=0):
    """Of p to a power, times the density of `betas`, times the chance of 3 successes in 12."""

    parts = [(w / mp.beta(a, b), a, b) for w, a, b in ((0.3, 2, 20), (0.7, 30, 25))]

    def joint(p):
        prior = sum(w * p ** (a - 1) * (1 - p) ** (b - 1) for w, a, b in parts)
        return prior * math.comb(12, 3) * p ** (3 + power) * (1 - p) ** 9

    return float(mp.quad(joint, [0, stop / 2, stop]))


def three_in_twelve():
    return pj.BinomialModel.noninformative().update([3], total_count=12).with_prior(betas())


def test_the_evidence_and_the_predictive_against_quadrature(dtype):
    model, rtol = three_in_twelve(), 200 * np.finfo(dtype).eps
    np.testing.assert_allclose(model.log_evidence(), np.log(integral()), rtol)
    chances = np.asarray(model.predictive([[1], [2]]).prob(2))
    np.testing.assert_allclose(chances[1], integral(power=2) / integral(), rtol)


def test_an_interval_against_quadrature(dtype):
    ends = three_in_twelve().marginals()["probability"].interval(0.9)
    levels = [integral(float(end)) / integral() for end in ends]
    np.testing.assert_allclose(levels, [0.05, 0.95], rtol=200 * np.finfo(dtype).eps)


def test_many_rows_do_not_round_the_weights():
    a, b = np.array([3.0, 3e7]), np.array([7.0, 7e7])
    k, n = 3_004_000, 10_000_000
    model = pj.BernoulliModel(pj.Mixture(WEIGHTS, pj.Beta(a, b))).update([1, 0], weights=[k, n - k])
    want = [
        mp.log(mp.beta(mp.mpf(x) + k, y + n - k) / mp.beta(x, y)) for x, y in zip(a, b, strict=True)
    ]
    odds = float(mp.exp(want[0] - want[1])) * WEIGHTS[0] / WEIGHTS[1]
    np.testing.assert_allclose(model.posterior().weights[0], odds / (1 + odds), rtol=2e-3)


def test_it_grows_merges_forgets_streams_and_is_saved(tmp_path):
    first, later = {"x": [1, 0, 1], "groups": [0, 0, 1]}, {"x": [1, 1], "groups": [2, 0]}
    chunks = [first | {"num_groups": 2}, later | {"num_groups": 3}]
    empty, plain = pj.BernoulliModel(betas()), pj.BernoulliModel.noninformative()
    want = plain.update(**chunks[0]).update(**chunks[1]).with_prior(betas())
    options = {"progress": False, "checkpoint": tmp_path / "run"}
    pj.stream(empty, chunks[:1], **options)
    pj.save(tmp_path / "model", want)
    for model in (
        empty.update(**chunks[0]).update(**chunks[1]),
        empty.update(**chunks[0]).grow(3).merge(empty.update(**chunks[1])),
        want.merge(want).discount(0.5),
        pj.stream(empty, chunks, **options),
        pj.load(tmp_path / "model"),
    ):
        chex.assert_trees_all_close(summary(model), summary(want), rtol=1e-6)
    assert want.with_prior(pj.Beta(1, 1)).posterior().alpha.tolist() == [3, 2, 2]


def test_under_a_trace_it_gives_the_same_and_has_derivatives(x64):
    shapes, counts = np.array([[1.0, 2, 3], [9, 4, 1]]), np.arange(12).reshape(1, 4, 3) % 5
    data = pj.MultinomialModel.noninformative(3).update(counts)

    def run(t):
        prior = pj.Mixture(WEIGHTS + t * np.array([1.0, -1]), pj.Dirichlet(shapes * (1 + t)))
        model = data.discount(0.5 + t).with_prior(prior)
        entries = model.marginals()["probability"]
        return blend((entries.mean, model.predictive(4).variance, model.log_evidence()))

    t, jitted = np.float64(0.1), jax.jit(run)
    np.testing.assert_allclose(jax.value_and_grad(jitted)(t)[0], run(t), rtol=1e-12)
    assert_derivatives(jitted, second_order=False)


def test_the_methods_that_a_user_wrote_for_a_plain_prior_are_mixed():
    class Model(FailuresModel):
        def predictive(self):
            """Of whether the next row is 0."""
            return pj.Bernoulli(self.posterior().mean)

        def expected_log_likelihood(self, x):
            d = self.posterior()
            whole = jax.scipy.special.digamma(d.alpha + d.beta)
            ends = (jax.scipy.special.digamma(v) - whole for v in (d.alpha, d.beta))
            return next(ends) + x * next(ends)

    model = Model(betas()).update([2, 4])
    p = np.linspace(0, 1, 4001)[1:-1]
    density = stats.beta.pdf(p[:, None], [2, 30], [20, 25]) @ WEIGHTS * p**2 * (1 - p) ** 6
    want = np.average(np.log(p) + 3 * np.log1p(-p), weights=density)
    np.testing.assert_allclose(model.expected_log_likelihood(3.0), want, rtol=1e-5)
    np.testing.assert_allclose(model.predictive().mean, np.average(p, weights=density), rtol=1e-5)
    assert model.predictive().components.batch_shape == (2,)


def test_a_new_number_of_members_compiles_nothing():
    for size in 140, 151:
        x = np.arange(size)[None] % 5
        with compilations() as seen:
            model = pj.BinomialModel(betas()).update(x, total_count=9)
            model.marginals()["probability"].mean, model.predictive(3), model.log_evidence()
    assert not seen


def test_a_wrong_family_and_a_missing_formula_are_named():
    with pytest.raises(TypeError, match="must be a Gamma, not Mixture of Beta"):
        pj.PoissonModel(betas())
    with pytest.raises(NotImplementedError, match="no closed form under a Mixture"):
        pj.BernoulliModel(betas()).expected_posterior_variance(5)
