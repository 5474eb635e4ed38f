"""`changepoints` and `ChangepointFilter`. The cases share their shapes, and so their programs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import prmljax as pj
from prmljax.sequences.runs import log_predictive
from tests.datasets import table
from tests.extend.outside import FailuresModel
from tests.registry.families import each
from tests.registry.models import MODELS, ROWS
from tests.sequences.references import all_splits, poisson_segment
from tests.tracing import assert_plain_float32, compilations, equations

pytestmark = pytest.mark.logic

NAN = np.nan
PRIOR, HAZARD = (1.5, 0.25), 0.15
COUNTS = np.array(
    [
        [3, 2, 4, 15, 14, 19, 2, 0],
        [3, NAN, 4, NAN, NAN, 19, 22, 1],
        [NAN, NAN, 9, 8, 1, NAN, NAN, NAN],
        [NAN] * 8,
    ]
).T
EXPOSURE = np.array([1, 0.5, 2, 1, 1.5, 1, 1, 3])


def poisson(a=PRIOR[0], b=PRIOR[1]):
    return pj.PoissonModel(pj.Gamma(a, b))


def normal():
    return pj.NormalModel(pj.NormalGamma(0, 1, 2, 2))


def enumerated(x, hazard=HAZARD, prior=PRIOR):
    def segment(start, stop):
        return poisson_segment(x[start:stop], EXPOSURE[start:stop], *prior)

    return all_splits(segment, len(x), hazard)


def found_in(x, max_run=None):
    columns = {"exposure": EXPOSURE[: len(x)], "missing": "omit"}
    return pj.changepoints(poisson(), x, hazard=HAZARD, max_run=max_run, **columns)


def watched(x, max_run=16):
    start = pj.ChangepointFilter(poisson(), HAZARD, max_run)
    return start.update(x, exposure=EXPOSURE[: len(x)], missing="omit")


def test_everything_is_a_sum_over_all_splits():
    found = jax.device_get(found_in(COUNTS))
    for i, x in enumerate(COUNTS.T):
        want = enumerated(x)
        assert_allclose(found.log_evidence[i], want.log_evidence, 1e-6, 1e-6)
        assert_allclose(found.prob_change[:, i], want.prob_change, 2e-5)
        assert_allclose(found.mean[:, i], want.mean, 2e-6)
    assert_array_equal(found.is_change[:, 0], enumerated(COUNTS[:, 0]).is_change)
    assert [np.flatnonzero(x).tolist() for x in found.is_change.T[2:]] == [[4], []]
    # A change in a gap is as probable at any of its steps.
    in_gap, after = np.flatnonzero(found.is_change[:, 1])
    assert (in_gap in (3, 4, 5), after) == (True, 7)


def test_a_new_length_or_number_of_series_compiles_nothing_and_changes_nothing():
    whole, watch = found_in(COUNTS), watched(COUNTS)
    with compilations() as seen:
        part, shorter = found_in(COUNTS[:7, 1:]), watched(COUNTS[:7, 1:])
    assert not seen
    assert_allclose(np.asarray(part.mean)[:, 1], np.asarray(whole.mean)[:7, 2], 1e-6)
    assert shorter[1].log_evidence == watch[2].log_evidence


def test_the_filter_is_a_sum_over_all_splits():
    watch = watched(COUNTS)
    lengths, probs, mode, mean = jax.device_get(watch.run_length)
    recent = np.asarray(watch.prob_recent(np.arange(10)[:, None]))
    chance = np.asarray(watch.predictive(exposure=EXPOSURE[0]).log_prob(5))
    for i, x in enumerate(COUNTS.T):
        want = enumerated(x)
        assert_allclose(watch[i].log_evidence, want.log_evidence, 1e-6, 1e-6)
        assert_allclose(np.bincount(lengths[i], probs[i]), want.prob_length, 1e-4)
        assert mode[i] == want.prob_length.argmax()
        assert_allclose(mean[i], want.prob_length @ np.arange(9), 1e-5)
        assert_allclose(recent[:, i], want.prob_length.cumsum()[np.arange(10).clip(max=7)], 1e-4)
        longer = np.append(x, 5), np.append(EXPOSURE, EXPOSURE[0])
        more = all_splits(
            lambda a, b, at=longer: poisson_segment(*(v[a:b] for v in at), *PRIOR), 9, HAZARD
        )
        assert_allclose(chance[i], more.log_evidence - want.log_evidence, 1e-5)


def test_steps_one_by_one_in_a_scan_and_across_a_file_are_one_update(tmp_path):
    def step(watch, at):
        return watch.observe(at[0], exposure=at[1], missing="omit"), None

    pj.save(tmp_path / "watch.npz", watched(COUNTS[:5]))
    watch = step(pj.load(tmp_path / "watch.npz"), (COUNTS[5], EXPOSURE[5]))[0]
    watch = jax.lax.scan(step, watch, (COUNTS[6:], EXPOSURE[6:]))[0]
    chex.assert_trees_all_close(*jax.device_get((watch, watched(COUNTS))), rtol=1e-5, atol=1e-5)


def test_pruning_merges_an_improbable_run_into_its_neighbour_and_both_passes_agree():
    """With 3 slots, a segment whose run was merged goes on with the predictions of its heir."""
    found, watch = jax.device_get(found_in(COUNTS, 3)), watched(COUNTS, 3)
    assert_allclose(found.log_evidence, watch.log_evidence, 1e-6)
    for i, x in enumerate(COUNTS.T[:2]):
        runs = [np.array([0])]  # at each step, the run that stands for each start

        def segment(start, stop, x=x, runs=runs):
            def seen(t, end):
                first = runs[t][start]
                return poisson_segment(x[first:end], EXPOSURE[first:end], *PRIOR)

            evidence = sum(seen(t, t + 1)[0] - seen(t, t)[0] for t in range(start, stop))
            return evidence, seen(stop - 1, stop)[1]

        for t in range(1, 8):
            last, kept = runs[-1], np.unique(runs[-1])
            if len(kept) == 3:
                probs = np.bincount(last, all_splits(segment, t, HAZARD).prob_length[:0:-1])
                freed = kept[(probs[kept] * np.exp(12 / (3 + 20 * (t - kept)))).argmin()]
                heir = min(kept[kept != freed], key=lambda start, at=freed: abs(start - at))
                last = np.where(last == freed, heir, last)
            runs.append(np.append(last, t))
        want = all_splits(segment, 8, HAZARD)
        assert abs(want.prob_change - enumerated(x).prob_change).max() > 3e-4
        assert_allclose(found.log_evidence[i], want.log_evidence, 1e-6)
        assert_allclose(found.prob_change[:, i], want.prob_change, 1e-4, 1e-9)
        assert_allclose(found.mean[:, i], want.mean, 1e-5)


def test_a_pruned_filter_keeps_a_long_segment_whole_and_the_probability_of_a_faint_change():
    """Dropping the improbable runs, and not merging them, would lose much of the latter."""
    rates = np.repeat([[20, 10], [4, 10], [4, 10.5]], [300, 1200, 800], 0)
    x, hazard, (a, b) = np.random.default_rng(0).poisson(rates), 1e-3, PRIOR
    watch = pj.ChangepointFilter(poisson(), hazard).update(x)
    assert_allclose(np.asarray(watch.run_length.mode)[0], 2000, atol=1)
    assert_allclose(watch.predictive().log_prob(4)[0], stats.poisson.logpmf(4, 4), atol=0.01)

    totals, before = np.cumsum([0 * x[0], *x], 0), np.zeros((len(x) + 1, 2))
    log_gamma = special.gammaln(a + np.arange(totals.max() + 1)) - special.gammaln(a)
    for t in range(1, len(x) + 1):  # the evidence by the last segment's start, less Σ ln x!
        total, n = totals[t] - totals[:t], np.arange(t, 0, -1)[:, None]
        joint = before[:t] + log_gamma[total] + a * np.log(b) - (a + total) * np.log(b + n)
        top = joint.max(0)
        before[t] = top + np.log(np.exp(joint - top).sum(0) * hazard / (1 - hazard))
    assert_allclose(watch.prob_recent(1200), special.softmax(joint, 0)[-1200:].sum(0), atol=0.01)


def test_derivatives_through_gaps_under_jit_and_vmap():
    """Of the evidence and of the posteriors, in the hazard and the prior. Bad input gives NaN."""

    def blend(found):
        return found.log_evidence + found.prob_change[4] + found.mean[6]

    def ours(at, x):
        columns = {"exposure": EXPOSURE, "missing": "omit"}
        return blend(pj.changepoints(poisson(*at[1:]), x, hazard=at[0], **columns))

    at, x = np.array([HAZARD, *PRIOR]), COUNTS[:, [0, 1, 2, 3, 0, 0]].copy()
    points = np.array([at] * 4 + [[1.0, *PRIOR], at])
    x[2, 5] = -1
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(ours), (0, 1)))(points, x)
    assert np.isnan(values[4:]).all()
    for i, series in enumerate(COUNTS.T):

        def exact(at, series=series):
            return blend(enumerated(series, at[0], at[1:]))

        want = [(exact(at + h) - exact(at - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
        assert_allclose(np.asarray(values)[i], exact(at), 1e-5)
        assert_allclose(np.asarray(slopes)[i], want, 1e-4, 1e-4)


def test_a_mean_that_diverges_in_a_gap_spoils_no_other_step_and_no_derivative():
    """The prior has no mean, and one observation gives it one."""
    x = np.random.default_rng(0).normal(size=40)
    x[15:25] = NAN

    def total(hazard):
        model = pj.NormalVarianceModel(pj.InverseGamma(1.0, 1.0), loc=0.0)
        found = pj.changepoints(model, x, hazard=hazard, max_run=4, missing="omit")
        return found.prob_change.sum(), found.mean

    (_, mean), (slope, _) = jax.jit(lambda h: jax.jvp(total, (h,), (1.0,)))(0.01)
    assert_array_equal(np.where(np.isfinite(mean), 0, mean), np.where(np.isnan(x), np.inf, 0))
    assert_allclose(jax.jit(jax.grad(total, has_aux=True))(0.01)[0], slope, 1e-4, equal_nan=False)


def test_a_users_model():
    x = COUNTS[:, 1]

    def segment(start, stop):
        a, b = 2 + np.isfinite(x[start:stop]).sum(), 3 + np.nansum(x[start:stop])
        return special.betaln(a, b) - special.betaln(2, 3), a / (a + b)

    found = pj.changepoints(FailuresModel(pj.Beta(2, 3)), x, hazard=HAZARD, missing="omit")
    got = found.log_evidence, found.prob_change, found.mean
    chex.assert_trees_all_close(got, all_splits(segment, 8, HAZARD)[:3], rtol=1e-4)


def assert_usable(model, rows, weights=1.0):
    """Its predictive density is the ratio of two evidences, and the scans take its shapes."""
    is_last = np.arange(ROWS) == ROWS - 1
    first, last, whole = (
        model.update(**rows, weights=weights * seen) for seen in (~is_last, is_last, np.ones(ROWS))
    )
    want = np.diff([first.log_evidence(), whole.log_evidence()])
    assert_allclose(log_predictive(model, first._stats, last._stats), want, 2e-5)
    given = rows | {"weights": weights, "hazard": [0.1, 0.2]}
    found = jax.eval_shape(lambda m: pj.changepoints(m, **given), model)
    assert found.prob_change.shape == found.mean.shape[:2] == (ROWS, 2)


@each(MODELS)
def test_every_model(case):
    assert_usable(case.make(), case.rows())


def test_a_mixture_prior():
    prior = pj.Mixture([0.3, 0.7], pj.Gamma([1.0, 9.0], 2.0))
    assert_usable(pj.PoissonModel(prior), {"x": np.resize([3.0, 0, 9], ROWS)})


def test_steps_that_are_summaries():
    x, variances, sizes = np.tile([[1.0, 2, 4], [1, 3, 2], [4, 2, 7]], ROWS // 3)
    assert_usable(normal(), {"x": x, "sample_variance": variances}, sizes)


def test_the_programs_are_plain_float32():
    def both(x):
        model, hazard = poisson(*x[:2, 0]), x[0, 0] / 10
        found = pj.changepoints(model, x, hazard=hazard, missing="omit")
        return found, pj.ChangepointFilter(model, hazard).update(x).prob_recent(2)

    assert_plain_float32(both, COUNTS)


def test_memory_is_not_quadratic():
    """No array of the program is as large as a fiftieth of T², nor one of the filter's as T × R."""

    def largest(f, length):
        traced = jax.make_jaxpr(f)(jnp.zeros(length))
        return max(x.aval.size for eq in equations(traced.jaxpr) for x in eq.outvars)

    assert largest(lambda x: pj.changepoints(poisson(), x, hazard=0.01), 2**14) < 2**28 / 50
    assert largest(pj.ChangepointFilter(poisson(), 0.01).update, 2**14) <= 2**16


def test_the_nile_changed_after_1898():
    nile = table("datasets", "Nile")
    model = pj.NormalModel(pj.NormalGamma(900.0, 0.1, 2.0, 2 * 150.0**2))
    found = jax.device_get(pj.changepoints(model, nile["value"], hazard=0.01))
    assert nile["time"][found.is_change].tolist() == [1899]
    assert nile["time"][found.prob_change.argmax()] == 1899
    assert_allclose(
        found.mean[[10, 60]], [nile["value"][:28].mean(), nile["value"][28:].mean()], 0.01
    )


def test_the_coal_mines_changed_about_1891():
    """A change is so unlikely beforehand that there is only one, whose posterior is published."""
    counts = np.bincount(table("boot", "coal")["date"].astype(int) - 1851, minlength=112)
    found = jax.device_get(pj.changepoints(poisson(1.0, 1.0), counts, hazard=1e-7))
    assert np.flatnonzero(found.is_change).tolist() == [1892 - 1851]
    assert_allclose(found.prob_change[[41, 40, 39]], [0.245, 0.185, 0.143], atol=6e-4)


def test_frames_lists_and_integers_give_the_same():
    frame = pd.DataFrame(COUNTS).astype("Int64")
    chex.assert_trees_all_equal(found_in(frame), found_in(COUNTS), found_in(COUNTS.tolist()))


def test_a_filter_refuses_timestamps_that_come_one_by_one():
    watch = pj.ChangepointFilter(pj.NormalMeanModel(pj.Normal(1.7e9, 1e3), 100.0), 0.01, 4)
    for seconds in 1, 90, 45, 150:
        watch = watch.observe(1.7e9 + seconds)
    with pytest.raises(
        ValueError, match=r"loses its spread when cast to float32: values near 1\.7"
    ):
        watch.observe(1.7e9 + 30)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hazard": 0}, ValueError, r"hazard must be in \(0, 1\), but hazard is 0"),
        ({"hazard": [0.5, 1]}, ValueError, r"hazard\[1\] is 1"),
        ({"hazard": [0.1] * 3}, ValueError, r"do not broadcast: model \(3,\), data \(4,\)"),
        ({"model": pj.PoissonModel.noninformative}, ValueError, "prior, but that is improper"),
        ({"model": lambda: poisson().update([3])}, ValueError, r"model.count must be 0.*discount"),
        ({"model": lambda: pj.Poisson(1.0)}, TypeError, "must be a conjugate model"),
        ({"max_run": 1}, ValueError, "max_run must be a static integer, 2 or more"),
        ({"missing": "raise"}, ValueError, r"x\[0, 2\] is nan; pass missing='omit'"),
        ({"x": -COUNTS}, ValueError, r"x\[0, 0\] is -3"),
        ({"x": []}, ValueError, "one step at least"),
        ({"exposure": [1, 2]}, ValueError, "exposure has 2 rows, but x has 8"),
        ({"total_count": 30}, TypeError, "total_count"),
        ({"groups": [0] * 8}, TypeError, "takes no groups"),
        (
            {"model": normal, "x": 1e9 + np.arange(8.0)},
            ValueError,
            "x loses its spread",
        ),
    ],
)
def test_bad_input_is_named(change, error, message):
    given = {"model": poisson, "x": COUNTS, "hazard": HAZARD, "missing": "omit"} | change
    with pytest.raises(error, match=message):
        pj.changepoints(**given | {"model": given["model"]()})
