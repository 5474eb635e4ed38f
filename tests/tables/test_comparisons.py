"""A table's comparisons, against quadrature, and as exact as `test_exactness` asks."""

import datetime as dt
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import prmljax as pj
from tests.decisions.references import contrast_cdf, loss
from tests.tables import test_exactness
from tests.tables.frames import MAKERS, as_dict, libraries
from tests.tables.test_exactness import LEVELS, assert_summary, five, measured
from tests.tables.test_readouts import POSTERIORS, TRIALS, trials

pytestmark = pytest.mark.xdist_group("decisions")


def integral(f):
    """Over [0, 1], by a Gauss-Legendre rule that is exact for the densities."""
    return integrate.fixed_quad(f, 0, 1, n=400)[0]


@pytest.mark.logic
@pytest.mark.parametrize("best", ["max", "min"])
def test_compare_reads_out_experiments_of_any_sizes(best, resize):
    resize(members=2**10)  # for the programs of the experiments
    options = {"mass": 0.9, "rope": 0.05, "best": best}
    got, *others = (
        as_dict(trials(make).compare("arm", "a", **options)) for make in MAKERS.values()
    )
    assert others == [got, got]
    assert (got["test"], got["arm"]) == (TRIALS["test"], TRIALS["arm"])
    rows = list(zip(got["test"], got["arm"], strict=True))
    for i, (test, arm) in enumerate(rows):
        d = POSTERIORS[i]
        rivals = [POSTERIORS[j] for j, row in enumerate(rows) if row[0] == test and j != i]
        behind = [r.cdf if best == "max" else r.sf for r in rivals]

        def beats(x, behind=behind):
            return np.prod([f(x) for f in behind], 0)

        ours = d.cdf if best == "max" else d.sf
        wanted = integral(lambda x, d=d: d.pdf(x) * beats(x))
        cost = integral(lambda x, ours=ours: ours(x) * (1 - beats(x)))
        np.testing.assert_allclose(
            [got["prob_best"][i], got["expected_loss"][i]], [wanted, cost], 0, 2e-5
        )
        lift = [got[k][i] for k in ("prob_greater", "median", "low", "high", "prob_equivalent")]
        if arm == "a" or test == "t3":
            assert lift == [None] * 5
            continue
        base = POSTERIORS[rows.index((test, "a"))]
        below = [
            integral(lambda y, t=t, d=d, base=base: base.pdf(y) * d.cdf(y + t))
            for t in (0, *lift[1:4], -0.05, 0.05)
        ]
        wanted = [1 - lift[0], 0.5, 0.05, 0.95, lift[4]]
        np.testing.assert_allclose([*below[:4], below[5] - below[4]], wanted, 0, 5e-5)


@pytest.mark.logic
def test_one_experiment_with_a_relative_lift_and_dates_as_variants():
    days = pd.date_range("2025-01-01", periods=3)
    table = pj.KeyedModel(pj.BinomialModel(pj.Beta(1.0, 1.0)), "day")
    table = table.update(pd.DataFrame({"day": days, "k": [0, 5, 5]}), "k", total_count=200)
    for baseline in days[0], dt.date(2025, 1, 1), days.to_numpy()[0]:
        got = table.compare("day", baseline, relative=True).loc[1, ["low", "median", "high"]]
        np.testing.assert_allclose(got.tolist(), [0.1904928, 7.156155, 234.3512], 1e-4)


@pytest.mark.logic
def test_a_variant_of_one_row_or_two_takes_no_part():
    """The first has an improper posterior, and the second has one with no mean."""
    sizes = {"ra": 90, "rb": 90, "rc": 2, "sa": 90, "sb": 90, "sc": 1, "ta": 1, "tb": 90}
    rows = pd.DataFrame(map(list, np.repeat([*sizes], [*sizes.values()])), columns=["test", "arm"])
    rows["y"] = np.arange(len(rows)) ** 2 % 7
    table = pj.KeyedModel(pj.NormalModel.noninformative(), ["test", "arm"]).update(rows, "y")
    with pytest.warns(UserWarning, match=r"\('r', 'c'\), \('s', 'c'\), \('t', 'a'\) take no part"):
        got = table.compare("arm", "a")
    assert got.iloc[[2, 5, 6], 2:].isna().all(axis=None)
    assert got["prob_best"][7] == 1
    assert np.isnan(got["median"][7])
    wanted = table.drop(table.keys.iloc[[2, 5, 6, 7]]).compare("arm", "a")
    assert np.isfinite(wanted["expected_loss"]).all()
    pd.testing.assert_frame_equal(got.iloc[[0, 1, 3, 4]].reset_index(drop=True), wanted, atol=1e-5)


@pytest.mark.logic
def test_a_vector_is_compared_entry_by_entry():
    rows = pd.DataFrame({"arm": ["a", "b"], "up": [11, 9], "down": [9, 11]})
    table = pj.KeyedModel(pj.MultinomialModel(pj.Dirichlet([1.0, 1.0])), "arm")
    got = table.update(rows, ["up", "down"]).compare("arm", "a")
    assert got["term"].tolist() == ["up", "down"] * 2
    ahead = integral(lambda x: stats.beta.pdf(x, 12, 10) * stats.beta.cdf(x, 10, 12))
    np.testing.assert_allclose(got["prob_best"], [ahead, 1 - ahead, 1 - ahead, ahead], 1e-4)


@pytest.mark.logic
@libraries
@pytest.mark.parametrize("baseline", ["control", 0, None, 1.5, ["a"]])
def test_an_unknown_baseline_lists_the_variants(make, baseline):
    with pytest.raises(ValueError, match="not in the column 'arm', which has strings: 'b', 'a'"):
        trials(make).compare("arm", baseline)


@pytest.mark.logic
def test_other_bad_arguments():
    with pytest.raises(ValueError, match="variant must be among the keys 'test', 'arm'"):
        trials().compare("variant", "a")
    with pytest.raises(ValueError, match="best must be"):
        trials().compare("arm", "a", best="most")


@pytest.mark.logic
def test_a_baseline_that_may_be_zero_is_named():
    rows = pd.DataFrame(
        {"test": np.repeat([*"rst"], 200), "arm": [*"ab"] * 300, "y": np.arange(600) % 5}
    )
    rows["y"] += np.where(rows["test"] == "t", -1.9, 50)
    table = pj.KeyedModel(pj.NormalModel.noninformative(), ["test", "arm"]).update(rows, "y")
    with pytest.warns(UserWarning, match=r"the baseline \('t', 'a'\) holds 0"):
        table.compare("arm", "a", relative=True)


def assert_comparison(row, x, y, unit=1.0):
    """`row` is of X against the baseline Y, which are in `unit`s."""
    slack, below = 1e-3 * np.hypot(x.std(), y.std()), partial(contrast_cdf, x, y, relative=False)
    np.testing.assert_allclose(row[["prob_greater", "prob_best"]].tolist(), 1 - below(0), 0, 1e-4)
    for end, level in zip(row[["median", "low", "high"]] / unit, LEVELS, strict=True):
        assert below(end - slack) < level < below(end + slack)
    np.testing.assert_allclose(row["expected_loss"] / unit, loss([x, y], 0), 0, slack)


def test_rare_failures_and_huge_counts_are_compared():
    """The last experiment is repeated, so that it shares the program of other tests."""
    n = np.array([2e8, 2e8, 1e12, 1e12, 1e12, 1e12, *[3e4] * 10])
    hits = n - [7, 9, 7, 9, 7e11, 7e11 - 400_001, *[27_000, 26_950] * 5]
    table = test_exactness.trials(hits, n - hits, test=np.arange(16) // 2, arm=["a", "b"] * 8)
    found = table.compare("arm", "a")
    assert found["prob_greater"][1] == pytest.approx(0.31, abs=0.005)
    for row in 1, 3:  # n times the chance of a failure is a Gamma, and less of it is better
        assert_comparison(found.iloc[row], stats.gamma(7.5), stats.gamma(9.5), 1 / n[row])
    std = np.sqrt(0.21 / 1e12)
    assert_comparison(found.iloc[5], stats.norm(400_001 / 1e12 / std), stats.norm(), std)
    assert_comparison(found.iloc[7], stats.beta(3050.5, 26950.5), stats.beta(3000.5, 27000.5))


def test_means_are_compared_however_far_from_0():
    far = np.repeat([0, -3, 10, -100, 400, 1e9], 2)
    table = measured(9, far + [0.1, 0.8] * 6, [9.0, 16.0] * 6, far=far, arm=["a", "b"] * 6)
    for _, row in table.compare("arm", "a")[1::2].iterrows():
        assert_comparison(row, stats.t(8, 0.8, 4 / 3), stats.t(8, 0.1, 1))


def test_an_a_a_test_on_amounts_near_1e5():
    x = np.random.default_rng(0).normal(100000.0039, 1, (2, 10**6))
    frame = pd.DataFrame({"arm": np.repeat([0, 1], 10**6), "x": x.ravel()})
    table = pj.KeyedModel(pj.NormalModel.noninformative(), "arm").update(frame, "x")
    means, errors = x.mean(1), stats.sem(x, 1)
    assert_summary(table.summary(), five(stats.t(10**6 - 1, means, errors)))
    wanted = special.ndtr(np.diff(means)[0] / np.hypot(*errors))
    assert table.compare("arm", 0)["prob_greater"][1] == pytest.approx(wanted, abs=1e-4)
