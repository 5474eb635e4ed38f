"""The rules that every model keeps."""

import pickle

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import prmljax as pj
from prmljax import extend
from tests.oracle import exactly, member
from tests.registry.families import BY_CLASS, each
from tests.registry.models import MODELS, ROWS, predictive_log_prob, summary
from tests.tracing import assert_derivatives, assert_plain_float32, blend, compilations

pytestmark = pytest.mark.logic
WEIGHTS = np.linspace(0.25, 3, ROWS)
IDS = np.array([2, 0, 0, 2, 1, 2, 0, 1, 2, 2, 0, 1])
GROUPED = {"groups": IDS, "num_groups": 4}


def assert_same(*models):
    """A NaN agrees with nothing."""
    summaries = jax.device_get(list(map(summary, models)))
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(summaries))
    chex.assert_trees_all_close(*summaries, rtol=1e-5, atol=2e-6)


@each(MODELS)
@pytest.mark.sweep
def test_the_checks_that_users_run(case):
    extend.check_model(case.make(), **case.rows())


@each(MODELS)
def test_bayes_identity_in_mpmath(case, dtype):
    """ln prior + ln likelihood − ln posterior is the evidence, at every θ."""
    rows, family = case.rows(), BY_CLASS[case.family]
    model = case.make().update(**rows, weights=WEIGHTS)
    posterior = model.posterior()
    assert model.log_evidence().dtype == dtype
    after = exactly({name: getattr(posterior, name) for name in case.prior})
    before, known = exactly({k: np.array(v) for k, v in case.prior.items()}), exactly(case.known)
    thetas = posterior.sample(jax.random.key(0), 5)
    for theta in (exactly(member(thetas, i)) for i in range(5)):
        terms = [
            case.log_likelihood(theta, **known, **exactly(member(rows, i))) for i in range(ROWS)
        ]
        joint = family.log_prob(**before, x=theta) + np.dot(WEIGHTS, terms)
        evidence = float(joint - family.log_prob(**after, x=theta))
        np.testing.assert_allclose(model.log_evidence(), evidence, rtol=32 * np.finfo(dtype).eps)


@each(MODELS)
def test_the_evidence_is_the_sum_of_one_step_predictives(case):
    @jax.jit
    def one_at_a_time(model, rows):
        def step(model, row):
            return model.observe(**row), predictive_log_prob(model, row)

        return jax.lax.scan(step, model, rows)

    @given(st.integers(0, 2**32))
    def check(seed):
        rows = case.rows(seed)
        model, steps = one_at_a_time(case.make(), rows)
        assert_same(model, case.make().update(**rows, weights=np.ones(ROWS)))
        np.testing.assert_allclose(model.log_evidence(), np.sum(steps, dtype=float), rtol=3e-6)

    check()


@each(MODELS)
def test_any_order_split_or_merge_gives_the_same_model(case):
    rows, empty = case.rows(), case.make()
    whole = empty.update(**rows, weights=WEIGHTS)

    @given(st.permutations(range(ROWS)), st.lists(st.integers(0, 2), min_size=ROWS, max_size=ROWS))
    def check(order, part):
        shuffled = member(rows, order)
        weights = [WEIGHTS[order] * (np.array(part) == k) for k in range(3)]
        a, b, c = (empty.update(**shuffled, weights=w) for w in weights)
        chained = a.update(**shuffled, weights=weights[1]).update(**shuffled, weights=weights[2])
        assert_same(whole, chained, a.merge(b).merge(c), c.merge(b.merge(a)))

    check()


@each(MODELS)
def test_groups_batches_and_vmap_agree(case):
    rows, empty = case.rows(), case.make()
    grouped = empty.update(**rows, **GROUPED)
    masks = (np.arange(4)[:, None] == IDS) * 1.0
    mapped = jax.vmap(lambda w: empty.update(**rows, weights=w))(masks)
    stacked = {name: np.stack([column] * 4, 1) for name, column in rows.items()}
    assert_same(grouped, mapped, empty.update(**stacked, weights=masks.T))
    assert_same(grouped[2], empty.update(**rows, weights=masks[2]))
    chex.assert_trees_all_close(grouped[3].posterior(), empty.prior, rtol=1e-6)
    assert grouped.log_evidence()[3] == 0
    assert grouped.update(**rows, groups=IDS).count.tolist() == [8, 6, 10, 0]


@each(MODELS)
def test_no_rows_give_the_prior(case):
    empty, rows = case.make(), member(case.rows(), slice(0))
    assert_same(empty, empty.update(**rows), empty.update(**{name: [] for name in rows}))
    assert empty.update(**rows, groups=[], num_groups=4).batch_shape == (4,)
    assert empty.log_evidence() == empty.count == 0
    fitted = empty.mle()
    assert np.isnan(fitted.offset if "features" in rows else jax.tree.leaves(fitted.mean)).all()


@each(MODELS, lambda case: "features" not in case.rows())
def test_the_mle_is_the_limit_of_the_predictive(case):
    rows = case.rows()
    heavy = case.make().update(**rows, weights=WEIGHTS * 1e7)
    fitted = case.make().update(**rows, weights=WEIGHTS).mle()
    limit = heavy.predictive(*[1] * (len(rows) > 1 or case.cls is pj.MultinomialModel))
    chex.assert_trees_all_close(
        (fitted.mean, fitted.variance), (limit.mean, limit.variance), rtol=1e-5
    )


@each(MODELS)
def test_discounting_scales_the_weights(case):
    rows = case.rows()
    model = case.make().update(**rows, weights=WEIGHTS)
    for factor in 0.0, 0.3, 0.9, 1.0:
        assert_same(model.discount(factor), case.make().update(**rows, weights=WEIGHTS * factor))
    with pytest.raises(ValueError, match="factor must be between 0 and 1"):
        model.discount(1.5)
    assert np.isnan(jax.jit(model.discount)(1.5).log_evidence())


@each(MODELS)
def test_the_prior_can_be_replaced(case):
    rows = case.rows()
    vague = case.cls.noninformative(**case.noninformative or case.known)
    model = vague.update(**rows, weights=WEIGHTS)
    assert model.is_proper()
    assert_same(model.with_prior(case.make().prior), case.make().update(**rows, weights=WEIGHTS))
    assert model.with_prior(case.make().prior.broadcast_to((5,))).batch_shape == (5,)
    with pytest.raises(TypeError, match=f"must be a .*{case.family.__name__}"):
        model.with_prior(pj.Poisson(1.0))
    chex.assert_trees_all_equal(model, pickle.loads(pickle.dumps(model)))


def corrupted(case, value):
    rows = case.rows()
    rows["x"][4] = value
    return rows


@each(MODELS)
@pytest.mark.sweep
def test_skipped_rows_have_no_effect(case):
    keep, empty = np.arange(ROWS) != 4, case.make()
    want = empty.update(**case.rows(), weights=keep * 1.0, **GROUPED)
    gap, lost_id = corrupted(case, np.nan), GROUPED | {"groups": np.where(keep, IDS, -1)}
    assert_same(
        want,
        empty.update(**gap, weights=keep * 1.0, **lost_id),
        empty.update(**gap, **GROUPED, missing="omit"),
        empty.update(**case.rows(), **lost_id, missing="omit"),
    )

    @jax.jit
    @jax.grad
    def slope(rows):
        return empty.update(**rows, **GROUPED).log_evidence().sum()

    clean, dirty = (slope(rows | {"weights": keep * 1.0}) for rows in (case.rows(), gap))
    chex.assert_tree_all_finite(dirty)
    chex.assert_trees_all_equal(clean, dirty)


@each(MODELS)
def test_a_bad_row_raises_or_spoils_its_group(case):
    empty = case.make()
    traced = jax.jit(lambda rows, ids: summary(empty.update(**rows, groups=ids, num_groups=4)))
    for value in [*case.bad, np.nan]:
        rows = corrupted(case, value)
        with pytest.raises(ValueError, match=r"x must be .*, but x\[4"):
            empty.update(**rows, **GROUPED)
        for leaf in jax.tree.leaves(traced(rows, IDS)):
            assert np.isnan(leaf).reshape(4, -1).all(1).tolist() == [False, True, False, False]
    for id_ in 4, -1:
        results = traced(case.rows(), np.where(np.arange(ROWS) == 3, id_, IDS))
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(results))


@each(MODELS)
@pytest.mark.sweep
def test_derivatives_match_differences(case, x64):
    rows, rng = case.rows(), np.random.default_rng(0)
    push, drift = rng.normal(size=ROWS), rng.uniform(size=rows["x"].shape)

    def f(t):
        moved = rows | {"x": rows["x"] + t * drift} if case.smooth else rows
        start = case.make(**{name: np.array(v) * (1 + t) for name, v in case.prior.items()})
        model = start.update(**moved, weights=WEIGHTS.copy() + t * push, **GROUPED)
        return blend((summary(model), predictive_log_prob(model, member(rows, 0))))

    assert_derivatives(f, second_order=True)


@each(MODELS)
def test_float32_stays_plain_float32(case):
    def run(model, rows, weights):
        model = model.update(**rows, weights=weights, **GROUPED).discount(0.9)
        first = {name: x[0] for name, x in rows.items()}
        model = model.merge(model).observe(**first)
        return summary(model), model.mle(), predictive_log_prob(model, first)

    assert_plain_float32(run, case.make(), case.rows(), WEIGHTS)


@each(MODELS)
def test_a_second_call_does_not_compile(case):
    def run(seed):
        model = case.make().update(**case.rows(seed), **GROUPED)
        return model.posterior(), model.log_evidence()

    run(0)
    with compilations() as seen:
        run(1)
    assert not seen
