"""The rules that every model keeps."""

import pickle
from functools import partial

import chex
import jax
import numpy as np
import pytest

import prmljax as pj
from prmljax import extend
from tests.conjugate.shared import GROUPED, IDS, ONES, WEIGHTS, assert_same, moved, traced
from tests.oracle import exactly, member
from tests.registry.families import BY_CLASS, each
from tests.registry.models import MODELS, ROWS, predictive_for, predictive_log_prob, summary
from tests.tracing import assert_derivatives, assert_plain_float32, blend, compilations

pytestmark = pytest.mark.logic
TRIES = 15


@each(MODELS)
def test_the_checks_that_users_run(case):
    extend.check_model(case.make(), **case.rows())


@each(MODELS)
def test_bayes_identity_in_mpmath(case):
    """ln prior + ln likelihood − ln posterior is the evidence, at every θ, in both precisions."""
    rows, family = case.rows(), BY_CLASS[case.family]
    before, known = exactly({k: np.array(v) for k, v in case.prior.items()}), exactly(case.known)
    draws = case.make().update(**rows, weights=WEIGHTS).posterior().sample(jax.random.key(0), 2**16)
    thetas, joints = [exactly(member(draws, i)) for i in range(5)], []
    for theta in thetas:
        each_row = (exactly(member(rows, i)) for i in range(ROWS))
        terms = [case.log_likelihood(theta, **known, **row) for row in each_row]
        joints.append(family.log_prob(**before, x=theta) + np.dot(WEIGHTS, terms))
    for dtype in np.float32, np.float64:
        with jax.enable_x64(dtype is np.float64):
            model = case.make().update(**case.rows(), weights=WEIGHTS.copy())
            got, posterior = model.log_evidence(), model.posterior()
            after = exactly({name: getattr(posterior, name) for name in case.prior})
        assert got.dtype == dtype
        for theta, joint in zip(thetas, joints, strict=True):
            want = float(joint - family.log_prob(**after, x=theta))
            np.testing.assert_allclose(np.asarray(got), want, rtol=32 * np.finfo(dtype).eps)


@each(MODELS)
def test_the_evidence_is_the_sum_of_one_step_predictives(case):
    empty = case.make()
    for rows in map(case.rows, range(TRIES)):
        model, steps = empty, []
        for row in (member(rows, i) for i in range(ROWS)):
            steps.append(predictive_log_prob(model, row))
            model = model.observe(**row)
        assert_same(model, empty.update(**rows, weights=ONES))
        np.testing.assert_allclose(model.log_evidence(), np.sum(steps, dtype=float), rtol=3e-6)


@each(MODELS)
def test_any_order_split_or_merge_gives_the_same_model(case):
    rows, empty, rng = case.rows(), case.make(), np.random.default_rng(0)
    whole = empty.update(**rows, weights=WEIGHTS)
    for i in range(TRIES):  # of which some leave one part empty, or two
        order, part = rng.permutation(ROWS), rng.integers(1 + i % 3, size=ROWS)
        shuffled = member(rows, order)
        weights = [WEIGHTS[order] * (part == k) for k in rng.permutation(3)]
        a, b, c = (empty.update(**shuffled, weights=w) for w in weights)
        chained = a.update(**shuffled, weights=weights[1]).update(**shuffled, weights=weights[2])
        assert_same(whole, chained, a.merge(b).merge(c), c.merge(b.merge(a)))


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
    assert grouped[3].log_evidence() == grouped[3].log_evidence(relative=True) == 0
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
    assert np.isnan(traced(model.discount)(np.float32(1.5)).log_evidence())


@each(MODELS)
def test_data_that_are_discounted_to_nothing_have_no_evidence(case):
    model = case.make().update(**case.rows()).discount(1e-19)
    faded = [model.discount(factor).log_evidence() for factor in np.geomspace(1e-17, 1e-22, 16)]
    np.testing.assert_allclose(faded, 0, atol=1e-6, equal_nan=False)


@each(MODELS)
def test_good_rows_pass_jaxs_check_for_nan(case):
    row = member(case.rows(), 0)
    with jax.debug_nans(True):
        model = case.make().update(**case.rows(), groups=IDS, num_groups=3)[0]
        model = model.merge(model).discount(0.9).observe(**row)
        results = jax.device_get((summary(model), model.mle(), predictive_log_prob(model, row)))
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(results))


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
def test_skipped_rows_have_no_effect(case):
    keep, empty = np.arange(ROWS) != 4, case.make()
    gap, lost_id = corrupted(case, np.nan), GROUPED | {"groups": np.where(keep, IDS, -1)}
    assert_same(
        empty.update(**case.rows(), weights=keep * 1.0, **GROUPED),
        empty.update(**gap, weights=keep * 1.0, **lost_id),
        empty.update(**gap, **GROUPED, missing="omit"),
        empty.update(**case.rows(), **lost_id, missing="omit"),
    )


@each(MODELS)
def test_a_bad_row_raises_or_spoils_its_group(case):
    empty = case.make()
    update = traced(lambda rows, ids: empty.update(**rows, groups=ids, num_groups=4))
    for value in [*case.bad, np.nan]:
        rows = corrupted(case, value)
        with pytest.raises(ValueError, match=r"x must be .*, but x\[4"):
            empty.update(**rows, **GROUPED)
        for leaf in jax.tree.leaves(summary(update(rows, IDS))):
            assert np.isnan(leaf).reshape(4, -1).all(1).tolist() == [False, True, False, False]
    for id_ in 4, -1:
        results = summary(update(case.rows(), np.where(np.arange(ROWS) == 3, id_, IDS)))
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(results))


@jax.jit
def merged_in_pairs(stats):
    """Each member's statistics merged with another's, in a program that several models share."""
    return stats.merged(jax.tree.map(lambda x: x[::-1], stats))


@each(MODELS)
def test_derivatives_match_differences_and_ignore_a_skipped_row(case, x64):
    def f(t, rows=None, weights=WEIGHTS):
        model = moved(case, t, rows or case.rows(), weights)
        predictive = predictive_for(model, member(case.rows(), 0))
        return blend((summary(model), predictive, merged_in_pairs(model._stats)))

    assert_derivatives(f, second_order=True)
    weights, zero = np.where(np.arange(ROWS) == 4, 0, WEIGHTS), np.float64(0)
    clean, dirty = (
        jax.jvp(jax.value_and_grad(partial(f, rows=rows, weights=weights)), (zero,), (zero + 1,))
        for rows in (case.rows(), corrupted(case, np.nan))
    )
    assert np.isfinite(dirty).all()
    np.testing.assert_array_equal(clean, dirty)


@each(MODELS)
def test_float32_stays_plain_float32_and_a_model_is_a_scan_carry(case):
    def step(model, row):
        model = model.observe(**row).unobserve(**row).discount(0.9)
        return model.merge(model), None

    def run(model, rows, weights):
        model = jax.lax.scan(step, model.update(**rows, weights=weights, **GROUPED), rows)[0]
        row = {name: x[0] for name, x in rows.items()}
        scores = predictive_log_prob(model, row), model.expected_log_likelihood(**row)
        return summary(model), model.log_evidence(relative=True), model.mle(), scores

    assert_plain_float32(run, case.make(), case.rows(), WEIGHTS)


@each(MODELS)
def test_the_statistics_have_their_names_in_a_file(case, tmp_path):
    model = case.make().update(**case.rows(), weights=WEIGHTS)
    pj.save(tmp_path / "model.npz", model)
    with np.load(tmp_path / "model.npz") as file:
        saved = {k[:-6]: file[k[:-6]] for k in file if k.endswith("_error")}
    chex.assert_trees_all_equal(jax.device_get(model.statistics), saved)


@each(MODELS)
def test_a_second_call_does_not_compile(case):
    def run(seed):
        model = case.make().update(**case.rows(seed), **GROUPED)
        return model.posterior(), model.log_evidence()

    run(0)
    with compilations() as seen:
        run(1)
    assert not seen
