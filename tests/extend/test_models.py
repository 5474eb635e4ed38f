"""What a model gets from its terms, its posterior and its evidence alone."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import stats
from scipy.special import binom, digamma

import prmljax as pj
from prmljax import extend
from tests.extend.outside import FailuresModel

pytestmark = pytest.mark.logic
RNG = np.random.default_rng(0)
IDS, GOALS = RNG.choice(40, 500, p=np.arange(1, 41) / 820), RNG.integers(1, 4, 500)
X = RNG.negative_binomial(GOALS, RNG.beta(4, 6, 40)[IDS])
ROWS = {"x": X, "successes": GOALS, "groups": IDS, "num_groups": 40}


def empty():
    return FailuresModel(pj.Beta(2, 3))


def test_the_posterior_and_the_evidence():
    model = empty().update(**ROWS)
    chex.assert_trees_all_close(
        model.posterior(), pj.Beta(2 + np.bincount(IDS, GOALS), 3 + np.bincount(IDS, X))
    )
    one = empty().observe(4, successes=3)
    np.testing.assert_allclose(one.log_evidence(), stats.betanbinom(3, 2, 3).logpmf(4), rtol=1e-5)
    assert empty().update([4, np.nan], missing="omit").sums["successes"] == 1
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(model)), model)


def test_it_streams_resumes_and_is_saved(tmp_path):
    chunks = [
        {k: v[i : i + 170] if np.ndim(v) else v for k, v in ROWS.items()} for i in (0, 170, 340)
    ]
    for given in chunks[:2], chunks:
        streamed = pj.stream(empty(), given, checkpoint=tmp_path / "run", progress=False)
    chex.assert_trees_all_close(streamed.sums, empty().update(**ROWS).sums, rtol=1e-6)
    pj.save(tmp_path / "model", streamed)
    chex.assert_trees_all_equal(pj.load(tmp_path / "model"), pj.load(tmp_path / "run"), streamed)


@extend.register("tests.GammaRateModel")
class GammaRateModel(extend.AdditiveModel):
    shape: jax.Array = extend.parameter(pj.constraints.positive)
    support = pj.constraints.positive

    def _row_terms(self, x):
        return {"total": x, "logs": jnp.log(x)}

    def _posterior_given(self, prior, sums):
        return pj.Gamma(
            prior.concentration + self.shape * sums["count"], prior.rate + sums["total"]
        )

    def _log_evidence_given(self, prior, sums):
        def volume(d):
            return gammaln(d.concentration) - d.concentration * jnp.log(d.rate)

        own = (self.shape - 1) * sums["logs"] - sums["count"] * gammaln(self.shape)
        return own + volume(self._posterior_given(prior, sums)) - volume(prior)


class VectorsModel(extend.AdditiveModel):
    support = pj.constraints.real_vector

    def _row_terms(self, x):
        return {"total": x, "products": x[..., None] * x[..., None, :]}

    def _posterior_given(self, prior, sums):
        return pj.Independent(pj.Normal(sums["total"], 1))

    def _log_evidence_given(self, prior, sums):
        return 0 * sums["count"]


def test_rows_and_terms_may_be_arrays():
    x, start = RNG.normal(size=(9, 2)), VectorsModel(pj.Independent(pj.Normal(0, [1, 1])))
    sums = start.update(x, groups=np.arange(9) % 2, num_groups=2).sums
    np.testing.assert_allclose(sums["products"][1], x[1::2].T @ x[1::2], rtol=1e-5)


def test_a_model_with_a_known_parameter_passes_its_checks():
    assert extend.check_model(GammaRateModel(pj.Gamma(2, 1), shape=3), X[:12] + 0.5) is None


@extend.register("tests.PlainFailuresModel")
class Plain(FailuresModel):
    """The checks run a user's float64 code one operation at a time, and `betaln` has a hundred."""

    def _log_evidence_given(self, prior, sums):
        def log_beta(d):
            return gammaln(d.alpha) + gammaln(d.beta) - gammaln(d.alpha + d.beta)

        return sums["ways"] + log_beta(self._posterior_given(prior, sums)) - log_beta(prior)


def test_a_model_under_a_mixture_prior_passes_its_checks():
    prior = pj.Mixture([0.3, 0.7], pj.Beta([2.0, 30], [20.0, 25]))
    assert extend.check_model(Plain(prior), X[:12], successes=GOALS[:12]) is None


HALVES = np.array([0.5, 0.5])  # JAX ties such an array to the precision that first traces it


class Faulty(Plain):
    """Each fault is a parameter that is 0 or 1, so that the cases share their programs."""

    lacks_constant: jax.Array = extend.parameter(pj.constraints.real)
    doubles_prior: jax.Array = extend.parameter(pj.constraints.real)
    plugs_in_mean: jax.Array = extend.parameter(pj.constraints.real)

    def _row_terms(self, x, successes):
        return super()._row_terms((x[..., None] * HALVES).sum(-1), successes)

    def _posterior_given(self, prior, sums):
        alpha = (1 + self.doubles_prior) * prior.alpha
        return pj.Beta(alpha + sums["successes"], prior.beta + sums["failures"])

    def _log_evidence_given(self, prior, sums):
        return super()._log_evidence_given(prior, sums) - self.lacks_constant * sums["ways"]

    def expected_log_likelihood(self, x, successes):
        a, b = np.array(jax.tree.leaves(self.posterior()), float)
        log = np.log if self.plugs_in_mean else digamma
        ways = 0 if self.lacks_constant else np.log(binom(x + successes - 1, x))
        return ways + successes * log(a) + x * log(b) - (successes + x) * log(a + b)


def check_faulty(*faults):
    known = {k: k in faults for k in ("lacks_constant", "doubles_prior", "plugs_in_mean")}
    return extend.check_model(Faulty(pj.Beta(2, 3), **known), X[:12], successes=GOALS[:12] + 1)


def test_a_model_with_a_numpy_constant_and_no_fault_passes_its_checks():
    assert check_faulty() is None


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        ("lacks_constant", r"rules:\n- the evidence is normalised[^\n]*$"),
        ("doubles_prior", r"(?s)no rows give the prior.*keep Bayes' theorem"),
        ("plugs_in_mean", r"rules:\n- expected_log_likelihood is the posterior[^\n]*$"),
    ],
)
def test_the_checks_name_the_broken_rules(fault, rule):
    with pytest.raises(AssertionError, match=rule):
        check_faulty(fault)


class Clashing(FailuresModel):
    def _row_terms(self, x):
        return {"count": x}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: empty().update([1], trials=2), TypeError, "no 'trials'; it takes successes"),
        (lambda: empty().update([1, -1]), ValueError, r"x\[1\] is -1"),
        (lambda: empty().update([1], successes=0), ValueError, "`_row_terms` is finite"),
        (lambda: empty().with_prior(pj.Gamma(1, 1)), TypeError, "must be a Beta, not Gamma"),
        (lambda: FailuresModel(2.0), TypeError, "must be a Distribution"),
        (lambda: GammaRateModel(pj.Gamma(1, 1)), TypeError, "needs shape="),
        (lambda: Clashing(pj.Beta(1, 1)), TypeError, "'count', which is taken"),
        (lambda: empty().predictive(), NotImplementedError, "does not define predictive"),
        (lambda: empty().mle(), NotImplementedError, "does not define mle"),
        (lambda: empty().expected_log_likelihood(1), NotImplementedError, "does not define exp"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
