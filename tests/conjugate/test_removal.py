"""Taking rows out of a model."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from tests.conjugate.shared import GROUPED, IDS, ONES, WEIGHTS, assert_same, only, traced
from tests.extend.outside import FailuresModel
from tests.oracle import member
from tests.registry.families import each
from tests.registry.models import MODELS, ROWS
from tests.tracing import assert_derivatives, blend

NORMAL = pj.NormalGamma(0.0, 1.0, 2.0, 2.0)


def assert_empty(model):
    assert not any(np.any(x) for x in jax.tree.leaves((model._stats, model._peak_sums)))


def assert_refused(model, row, why):
    """Removing the row raises, or under a trace gives NaN. Returns the model that is so spoiled."""
    with pytest.raises(ValueError, match=why):
        model.unobserve(**row)
    spoiled = traced(lambda m: m.unobserve(**row))(model)
    assert all(np.isnan(x).all() for x in spoiled.statistics.values())
    return spoiled


@pytest.mark.logic
@each(MODELS)
def test_rows_leave_one_by_one_until_the_model_is_exactly_empty(case):
    rows, empty = case.rows(), case.make()
    model = empty.update(**rows, weights=WEIGHTS)
    for i in range(ROWS):
        model = model.unobserve(**member(rows, i), weight=WEIGHTS[i])
        if i == ROWS // 2:
            assert_same(model, empty.update(**rows, weights=WEIGHTS * (np.arange(ROWS) > i)))
    assert_empty(model)
    why = "cannot all have been given before: its count would be"
    spoiled = assert_refused(model, member(rows, 0), why)
    assert all(np.isnan(x).all() for x in jax.tree.leaves(spoiled.posterior()))


@pytest.mark.logic
def test_groups_lose_their_own_rows_under_any_prior():
    x, gone = np.arange(ROWS) % 5, 1.0 * ((IDS == 1) | (np.arange(ROWS) < 3))
    mixture = pj.Mixture([0.3, 0.7], pj.Beta([2.0, 30], [20.0, 25]))
    for empty in pj.NormalModel(NORMAL), FailuresModel(mixture):
        whole = empty.update(x, weights=ONES, **GROUPED)
        left = whole.remove(x, weights=gone, groups=IDS)
        want = empty.update(x, weights=1 - gone, **GROUPED)
        chex.assert_trees_all_close(left.statistics, want.statistics, rtol=1e-6, atol=1e-6)
        assert_empty(left[1])
        with pytest.raises(ValueError, match=r"rows for 1 of 4 members, first \[1\]"):
            left.remove(x, weights=1.0 * (IDS == 1), groups=IDS)
        with pytest.raises(ValueError, match=r"batch shape \(4,\) from a model that has \(\)"):
            whole[0].remove(x, weights=gone, **GROUPED)


IMPOSSIBLE = {  # the cause, the rows that were given, and the row that is taken out
    "BernoulliModel": [("successes would be negative", {"x": [0, 0]}, {"x": 1})],
    "CategoricalModel": [("counts would be negative", {"x": [0, 1]}, {"x": 2})],
    "PoissonModel": [
        ("would have events but no rows", {"x": [3]}, {"x": 2}),
        ("events would have no exposure", {"x": [3, 1]}, {"x": 1, "exposure": 2}),
    ],
    "ExponentialModel": [
        ("total would be negative", {"x": [0.5, 1]}, {"x": 1.6}),
        ("more would be censored", {"x": [1, 1], "censored": [1, 1]}, {"x": 1}),
    ],
    "NormalModel": [
        ("last rows had other values", {"x": [1e4]}, {"x": 10000.1}),
        ("variance would be negative", {"x": [1, 2, 3]}, {"x": 3.3}),
    ],
    "MultivariateNormalModel-NormalWishart": [  # across the rows' line, but along no axis
        ("its variance would be", {"x": [[0, 0], [1, 1], [2, 2], [3, 3]]}, {"x": [1, 2]})
    ],
}


def observed(model, rows):
    for values in zip(*rows.values(), strict=True):
        model = model.observe(**dict(zip(rows, values, strict=True)))
    return model


@pytest.mark.logic
@only(*IMPOSSIBLE)
def test_what_cannot_have_been_there_is_refused(case):
    for why, rows, row in IMPOSSIBLE[case.name]:
        assert_refused(observed(case.make(), rows), row, why)


@pytest.mark.logic
def test_what_cannot_have_been_in_a_users_model_is_refused():
    empty = FailuresModel(pj.Beta(2, 3))
    assert_refused(empty.observe(1).observe(2), {"x": 9}, "would have no posterior")
    assert_refused(empty.observe(2), {"x": 1}, "last rows had another failures")


@pytest.mark.logic
def test_the_rounding_of_a_long_past_is_forgiven_even_after_a_save(tmp_path):
    """The last two rows are far closer together than that rounding."""
    x = np.r_[np.random.default_rng(0).normal(size=4000), 1e-5, 0].astype("f4")
    weights = np.full(len(x), 0.1)
    model = pj.NormalModel(NORMAL).update(x, weights=weights)
    model = model.remove(x[:-2], weights=weights[:-2])
    pj.save(tmp_path / "model", model)
    assert_empty(pj.load(tmp_path / "model").unobserve(0.0, weight=0.1).unobserve(1e-5, weight=0.1))


@pytest.mark.logic
def test_whole_weights_are_exact_and_the_last_event_leaves_none():
    model = pj.ExponentialModel.noninformative().observe(1.0, censored=1, weight=2**22).observe(2.0)
    assert model.unobserve(1.0, censored=1, weight=2**22).posterior().concentration == 1
    model = model.discount(0.3).observe(2.0, weight=0.1).unobserve(2.0, weight=0.4)
    assert not model.is_proper()
    assert_empty(pj.NormalModel(NORMAL).observe(1.0).observe(9.0, weight=1e-8).unobserve(1.0))


@pytest.mark.logic
@each(MODELS, lambda case: case.cls is pj.ExponentialModel or case.make()._stats.centred)
def test_a_spread_that_an_outlier_rounded_away_is_refused(case):
    rows = case.rows()
    far = member(rows, 0) | {"x": rows["x"][0] + 1e9, "weight": WEIGHTS[1]}
    model = case.make().update(**rows, weights=WEIGHTS).observe(**far)
    assert_refused(model, far, "their spread is lost")


@pytest.mark.logic
def test_an_outlier_is_remembered_but_ties_and_milder_ones_leave():
    model = pj.NormalModel(NORMAL)
    for rows, gone in ([1, 2, 3, 1e4, 1e6], [1e6, 1e4]), ([1, 1e8], [1e8]):
        left = model.update(rows)
        for x in gone[:-1]:
            left = left.unobserve(x)
        with pytest.raises(ValueError, match="their spread is lost"):
            left.unobserve(gone[-1])
    assert model.update([0.1, 0.1, 0.1, 5]).unobserve(5).statistics["scatter"] == 0
    left = model.update([1, 1e4]).unobserve(1e4).observe(2.0).observe(3.0).unobserve(3.0)
    np.testing.assert_allclose(left.statistics["scatter"], 0.5, rtol=0.01)
    left = model.update([1, 2, 3, 300]).unobserve(300)
    np.testing.assert_allclose(left.statistics["scatter"], 2, rtol=0.01)


@pytest.mark.logic
def test_after_what_may_be_ties_later_rows_must_dwarf_the_rounding():
    model = pj.NormalModel.noninformative()
    with pytest.warns(UserWarning, match="are equal, to within the rounding"):
        lost = model.update([1, 2, 3, 1e8]).unobserve(1e8)
    assert not lost.is_proper()
    assert not lost.observe(2.5).is_proper()  # whose scatter would be 0.19, and not 2.19
    assert np.isnan(lost.observe(2.5).mle().scale)
    with pytest.raises(ValueError, match="under this prior, the spread of the rows is lost"):
        lost.observe(2.5).with_prior(NORMAL)
    with pytest.warns(UserWarning, match="the posterior is NaN, as the spread of the rows is lost"):
        assert np.isnan(model.update([1, 1e8]).unobserve(1e8).observe(2.5).posterior().rate)
    with pytest.warns(UserWarning, match="are equal, to within the rounding"):
        tied = model.update([2, 2, 2, 7]).unobserve(7)
    np.testing.assert_allclose(tied.observe(2.5).mle().scale, np.std([2, 2, 2, 2.5]), rtol=1e-5)


def hidden_loss(outlier=1e5):
    """Four members. A wide prior hides that the first has lost its spread with an outlier."""
    rows = np.c_[[1, 2, 3], [0, 20, 30], [5, 5.1, 5.3], [-9, -3, -6]]
    model = pj.NormalModel(pj.NormalGamma(0.0, 1.0, 2.0, 1e6)).update(rows)
    return model.observe(outlier, weight=[1, 0, 0, 0]).unobserve(outlier, weight=[1, 0, 0, 0])


@pytest.mark.logic
@pytest.mark.parametrize(
    "move", [lambda m: m.with_prior(NORMAL), pj.NormalModel(NORMAL).merge], ids=["prior", "merge"]
)
def test_a_prior_that_shows_a_lost_spread_raises_or_gives_nan(move):
    model = hidden_loss()
    with pytest.raises(ValueError, match=r"spread of the rows for 1 of 4 members, first \[0\]"):
        move(model)
    found = traced(move)(model)
    for result in found.posterior().rate, found.log_evidence():
        assert np.isnan(result).tolist() == [True, False, False, False]
    assert move(hidden_loss(outlier=9)).is_proper().all()


@pytest.mark.logic
@pytest.mark.parametrize("learn", [pj.empirical_bayes, pj.partial_pool])
def test_a_learned_prior_that_shows_a_lost_spread_raises_or_gives_nan(learn):
    def centre(model):
        found = learn(model)
        return (found.value if learn is pj.empirical_bayes else found.prior).loc

    with pytest.raises(ValueError, match="under the learned prior, the spread of the rows for 1"):
        learn(hidden_loss())
    run, mild = traced(centre), hidden_loss(outlier=9)
    assert np.isnan(run(hidden_loss()))
    assert np.isfinite([run(mild), centre(mild)]).all()


@pytest.mark.logic
def test_the_evidence_that_a_huge_count_rounded_away_is_nan():
    model = pj.PoissonModel(pj.Gamma(2.0, 1.0)).update([3, 5])
    # The sum is negative binomial, and splits binomially between the two rows.
    want = stats.nbinom.logpmf(8, 2, 1 / 3) + stats.binom.logpmf(3, 8, 0.5)
    np.testing.assert_allclose(model.observe(1e3).unobserve(1e3).log_evidence(), want, atol=1e-3)
    left = model.observe(1e7).unobserve(1e7)
    with pytest.warns(UserWarning, match="is lost in the rounding"):
        assert np.isnan(left.log_evidence())
    assert np.isnan(traced(lambda m: m.log_evidence())(left))
    assert left.log_evidence(relative=True) == model.log_evidence(relative=True)
    assert left.posterior().concentration == 10


@pytest.mark.logic
@only("PoissonModel", "MultivariateNormalMeanModel")
def test_derivatives(case, x64):
    rows = case.rows()
    model, row = case.make().update(**rows, weights=WEIGHTS.copy()), member(rows, 5)

    def f(t):
        return blend(model.unobserve(**row, weight=0.5 + t).statistics)

    assert_derivatives(f, second_order=False)


def churned(empty, rows, changes):
    """Return the model after so many additions and removals, and which rows are then in it.

    The rows form pairs, of which one is in. Each step swaps those of a random pair.
    """
    pairs = len(rows["x"]) // 2

    def step(state, pair):
        model, inside = state
        old, new = inside[pair], (inside[pair] + pairs) % (2 * pairs)
        old_row, new_row = ({k: jnp.asarray(x)[i] for k, x in rows.items()} for i in (old, new))
        return (model.unobserve(**old_row).observe(**new_row), inside.at[pair].set(new)), None

    start = empty.update(**rows, weights=np.repeat([1.0, 0], pairs)), np.arange(pairs)
    picks = np.random.default_rng(0).integers(pairs, size=changes // 2)
    model, inside = jax.lax.scan(step, start, picks)[0]
    return model, np.isin(np.arange(2 * pairs), inside)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("NormalModel", 10**6), ("PoissonModel", 10**5), ("LinearRegressionModel", 10**5)],
)
def test_many_random_additions_and_removals(name, changes):
    """Real columns lie 10,000 standard deviations from 0. Of 200 rows, 100 are in at a time."""
    (case,) = (case for case in MODELS if case.name == name)
    shift = 2e4 * case.smooth
    rows = {k: (x + shift).astype("f4") for k, x in case.rows(size=200).items()}
    empty = case.cls.noninformative(**case.noninformative or {})
    model, inside = churned(empty, rows, changes)
    afresh = empty.update(**rows, weights=np.asarray(inside, float))
    assert model.count == afresh.count
    for got, want in zip(model.marginals().values(), afresh.marginals().values(), strict=True):
        got, want = (pj.interop.to_scipy(d) for d in (got, want))
        assert (abs(got.mean() - want.mean()) < 1e-3 * want.std()).all()
        np.testing.assert_allclose(got.std(), want.std(), rtol=1e-3)
    if "mean" in model.statistics:  # with the digits that the posterior's float32 mean lacks
        gap = np.asarray(model._stats.mean.minus(afresh._stats.mean))
        assert (abs(gap) < 1e-3 * rows["x"].std() / 10).all()
