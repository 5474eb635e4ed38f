"""A read-out against published values and tea-tasting, in every engine, on awkward events."""

import functools

import duckdb
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tea_tasting as tt
from scipy import stats

import prmljax as pj
from tests.experiments.shops import METRICS, Mean, Rate, Ratio, events, read_out
from tests.tables.engines import EAGER, LAZY, engines, frame_in

pytestmark = [pytest.mark.logic, pytest.mark.xdist_group("decisions")]
ROWS = events(np.random.default_rng(0), 6000, 1.2, 1.1)
EVENTS = pd.DataFrame(ROWS)
UNITS = EVENTS.groupby("user").agg(
    {"arm": "first", "ordered": "sum", "revenue": "sum", "spent_before": "first"}
)
COMPARED = ["prob_greater", "median", "low", "high", "prob_equivalent", "prob_best"]
COMPARED += ["expected_loss"]
SMALL = {"user": [1, 1, 2, 3, 4, 4], "arm": [*"aaabbb"], "y": [1.0, 2, 3, 4, 5, 6], "x": [7] * 6}


def both_ways(metric, column):
    """Two metrics that differ in which end is best."""
    return {best: metric(column, best=best) for best in ("max", "min")}


def assert_same(got, wanted):
    pd.testing.assert_frame_equal(got, wanted, rtol=1e-4, atol=1e-6, check_dtype=False)


@pytest.fixture(autouse=True)
def _short_blocks(resize):
    """Up to 48 members then share the programs of 4."""
    resize(members=2**10)


@functools.cache
def whole_readout():
    return read_out(EVENTS)


@pytest.fixture
def readout():
    return whole_readout()


def test_differences_are_those_of_tea_tasting(readout):
    units, before = UNITS.assign(bought=UNITS["ordered"].clip(upper=1)), "spent_before"
    peer = {
        "adjusted conversion": tt.Mean("bought", before),
        "revenue": tt.Mean("revenue"),
        "adjusted revenue": tt.Mean("revenue", before),
        "order value": tt.RatioOfMeans("revenue", "ordered"),
        "adjusted order value": tt.RatioOfMeans("revenue", "ordered", before),
    }
    for name, wanted in tt.Experiment(peer, variant="arm").analyze(pl.DataFrame(units)).items():
        control, treated = readout[readout["metric"] == name].itertuples()
        ends = float(wanted.effect_size_ci_lower), float(wanted.effect_size_ci_upper)
        np.testing.assert_allclose(
            [control.value, treated.value, treated.median, treated.low, treated.high],
            [wanted.control, wanted.treatment, wanted.effect_size, *ends],
            atol=0.02 * (ends[1] - ends[0]),
            rtol=0,
        )


def test_a_published_difference():
    """From the tests of GrowthBook's gbstats, which give each arm's n, Σ y and Σ y²."""
    arms = []
    for arm, (n, total, squares) in enumerate(
        [(3407, 1396.87, 52377.9767), (3461, 2422.7, 134698.29)]
    ):
        y = total / n + stats.zscore(np.arange(n)) * np.sqrt(squares / n - (total / n) ** 2)
        arms.append(pd.DataFrame({"arm": arm, "y": y}))
    got = read_out(pd.concat(arms), both_ways(Mean, "y"), unit=None).loc[
        1, ["low", "median", "high"]
    ]
    np.testing.assert_allclose(got.tolist(), [0.04538, 0.29, 0.53462], atol=2e-4, rtol=0)


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(("metric", "column"), [(Rate, "won"), (Mean, "y")])
def test_rates_and_means_of_three_small_arms_against_draws(metric, column, relative):
    rng, shape = np.random.default_rng(0), (400_000, 3)
    rows = pd.DataFrame({"arm": [*"cab"] * 12, "y": rng.normal(9, 2, 36)})
    rows["won"] = np.arange(36) % 7 < 2
    options = {"unit": None, "baseline": "b", "mass": 0.8, "rope": 0.1, "relative": relative}
    got = read_out(rows, both_ways(metric, column), **options)
    assert list(got) == ["metric", "arm", "units", "value", *COMPARED, "sample_ratio_p"]
    assert got["arm"].tolist() == [*"bacbac"]
    mean, sem = rows.groupby("arm")[column].agg(["mean", "sem"]).loc[[*"bac"]].to_numpy().T
    if metric is Rate:
        draws = rng.beta(12 * mean + 0.5, 12.5 - 12 * mean, shape)
    else:
        draws = mean + sem * rng.standard_t(11, shape)
    lifts = (draws[:, 1:] - draws[:, :1]) / (draws[:, :1] if relative else 1)
    chances = (lifts > 0).mean(0), (abs(lifts) < 0.1).mean(0)
    for own, gains in (got[:3], draws), (got[3:], -draws):
        np.testing.assert_allclose(own["value"], mean)
        levels = [(lifts < own[name].to_numpy()[1:]).mean(0) for name in ("low", "median", "high")]
        np.testing.assert_allclose(np.transpose(levels), [[0.1, 0.5, 0.9]] * 2, atol=3e-3)
        np.testing.assert_allclose(own[["prob_greater", "prob_equivalent"]][1:].T, chances, 0, 3e-3)
        wanted = np.bincount(gains.argmax(1)) / len(gains), gains.max(1).mean() - gains.mean(0)
        np.testing.assert_allclose(own[["prob_best", "expected_loss"]].T, wanted, atol=4e-3)


@engines
def test_every_engine_reads_events_as_users_hold_them(engine, readout):
    """The rows are shuffled, with nulls, text, and names that the query or the result has too."""
    rows = EVENTS.sample(frac=1, random_state=0)
    visit = ~rows["ordered"].to_numpy()
    columns = {
        "units": "user " + rows["user"].astype(str),
        "unit": pa.array(np.where(rows["arm"], "a $new$ one", "control"), mask=~visit),
        "count": pa.array(~visit, mask=visit & (rows["user"] % 3 == 0).to_numpy()),
        "value": pa.array(
            rows["revenue"].to_numpy(), mask=visit & (rows["user"] % 2 == 0).to_numpy()
        ),
        "variant": pa.array(rows["spent_before"].to_numpy(), mask=~visit),
    }
    metrics = {}
    for prefix, covariate in ("", None), ("adjusted ", "variant"):
        metrics[prefix + "conversion"] = Rate("count", covariate=covariate)
        metrics[prefix + "revenue"] = Mean("value", covariate=covariate)
        metrics[prefix + "order value"] = Ratio("value", "count", covariate=covariate)
    metrics, call = {name: metrics[name] for name in METRICS}, {"variant": "unit", "unit": "units"}
    got = read_out(frame_in(engine, columns), metrics, baseline="control", **call)
    assert got["unit"].tolist() == ["control", "a $new$ one"] * 6
    assert_same(got.drop(columns="unit"), readout.drop(columns="arm"))


@pytest.mark.parametrize("engine", [*EAGER, "lazy-polars", "duckdb"])
@pytest.mark.parametrize("kind", ["category", "boolean", "date"])
def test_other_kinds_of_arm_and_of_number(engine, kind, readout):
    days = np.array(["2025-01-02", "2025-01-01"], "M8[D]")
    arms, baseline = {
        "category": (
            pa.DictionaryArray.from_arrays(ROWS["arm"].astype("i4"), ["z", "b", "unused"]),
            "z",
        ),
        "boolean": (ROWS["arm"] > 0, False),
        "date": (days[ROWS["arm"]], days[0].item()),
    }[kind]
    revenue = pa.array(ROWS["revenue"], from_pandas=True).cast(pa.decimal128(18, 9))
    columns = ROWS | {"arm": arms, "revenue": revenue, "ordered": ROWS["ordered"].astype("u1")}
    got = read_out(frame_in(engine, columns), baseline=baseline)
    assert_same(got.drop(columns="arm"), readout.drop(columns="arm"))


@engines
def test_a_unit_with_no_covariate_gets_the_mean_and_far_values_keep_their_digits(engine):
    before = UNITS["spent_before"].where(UNITS.index % 5 > 1)
    clean = UNITS.assign(spent_before=before.fillna(before.mean()))
    metrics = {name: METRICS[name] for name in ("adjusted revenue", "adjusted order value")}
    wanted = read_out(clean, metrics)
    far = clean.assign(spent_before=before + 1e9, total=UNITS["revenue"] + 1e9)
    far["revenue"] += 1e9 * far["ordered"]
    metrics["adjusted revenue"] = Mean("total", covariate="spent_before")
    got = read_out(frame_in(engine, far.reset_index().to_dict("list")), metrics)
    assert_same(got.assign(value=got["value"] - 1e9), wanted)


@engines
def test_a_segment_that_cannot_be_compared_has_nulls_and_spoils_no_other(engine, readout):
    few = UNITS.query("ordered > 0").reset_index().groupby("arm").head(4)
    segments = {
        "whole": UNITS.reset_index(),
        None: few[:1],
        "no baseline": few.query("arm == 1"),
        "no orders": few.assign(ordered=0, revenue=0.0),
    }
    rows = pd.concat(frame.assign(country=name) for name, frame in segments.items())
    got = read_out(frame_in(engine, pa.table(rows).to_pydict()), by="country")
    whole = got.query("country == 'whole'").drop(columns="country").reset_index(drop=True)
    assert_same(whole, readout)
    rest = got.query(
        "country != 'whole' and not (country == 'no orders' and metric == 'conversion')"
    )
    assert rest[COMPARED].isna().all(axis=None)
    assert got[got["country"].isna()]["units"].tolist() == [1] * 6
    values = got.query("country == 'no orders'")["value"]
    np.testing.assert_array_equal(values, [0] * 8 + [np.nan] * 4)
    assert got["sample_ratio_p"].notna().all()


def test_a_baseline_of_0_has_a_difference_but_no_relative_lift():
    rows = UNITS.assign(revenue=UNITS["revenue"] * UNITS["arm"])
    treated, metrics = rows.query("arm == 1")["revenue"], both_ways(Mean, "revenue")
    got = read_out(rows, metrics).loc[1]
    reach = 1.96 * treated.sem() * np.sqrt(1.5)  # the baseline takes the pooled variance
    np.testing.assert_allclose(
        [got["low"], got["high"]], treated.mean() + reach * np.r_[-1, 1], 1e-3
    )
    with pytest.warns(UserWarning, match=r"baseline \('max', 0\), \('min', 0\) holds 0"):
        got = read_out(rows, metrics, relative=True).loc[1]
    assert got[["median", "low", "high"]].isna().all()
    assert got["prob_greater"] > 0.999


def split(counts, **options):
    rows = pd.DataFrame({"test": "t", "arm": np.repeat(np.arange(len(counts)), counts), "y": 0.0})
    return read_out(rows, {"y": Mean("y")}, unit=None, **options)["sample_ratio_p"].tolist()


def test_the_sample_ratio():
    assert split([53, 47]) == pytest.approx([0.6172994] * 2)
    wanted = 2 * stats.binom(100, 0.1).sf(14)
    assert split([85, 15], shares={1: 10, 0: 90})[0] == pytest.approx(wanted)
    wanted = stats.chisquare([100, 60, 40], [100, 50, 50]).pvalue
    assert split([100, 60, 40], shares={0: 0.5, 1: 0.25, 2: 0.25})[0] == pytest.approx(wanted)
    assert split([3]) == [0.25]
    message = "equal shares: in test 't', 0 has 10,000, 1 has 9,280 \\(p = 2e-07"
    with pytest.warns(UserWarning, match=message) as caught:
        split([10_000, 9280], by="test")
    assert caught[0].filename.endswith("shops.py")


def test_experiments_in_one_frame_have_their_own_variants_and_may_share_units():
    rows = pd.DataFrame({"test": [*"s" * 60, *"t" * 60], "arm": [*"ab" * 30, *"cda" * 20]})
    rows = rows.assign(user=np.arange(120) % 60, y=np.arange(120) % 7)
    for frame in rows, pl.DataFrame(rows), duckdb.from_df(rows):
        got = read_out(frame, {"y": Mean("y")}, baseline="a", by="test", backend="polars")
        assert (got["arm"].tolist(), got["units"].tolist()) == ([*"abacd"], [30, 30, 20, 20, 20])
        assert got["sample_ratio_p"].tolist() == [1] * 5


@engines
@pytest.mark.parametrize(
    ("change", "call", "message"),
    [
        ({"arm": [*"aaabab"]}, {}, "one variant, but user 4 is in both 'a' and 'b'"),
        (
            {"x": [7, 7, 7, 7, 1, 2]},
            {},
            "covariate 'x' must have one .* user 4 has both 1.0 and 2.0",
        ),
        ({"user": [1, 1, 2, None, 4, 4]}, {}, "the unit column 'user' is null in"),
        ({"arm": [*"aaa", None, *"bb"]}, {}, "the variant column 'arm' is null for user 3"),
        ({"arm": [*"aaa", None, *"bb"]}, {"unit": None}, "the variant column 'arm' is null for"),
        ({"y": [1, 2, 3, np.inf, 5, 6]}, {}, "the column 'y' has infinite .* for the key 'b'"),
        ({"y": [*"123456"]}, {}, "the column 'y' must hold numbers"),
        (
            {},
            {"baseline": "A"},
            "baseline 'A' is not in the column 'arm', which has strings: 'a', 'b'",
        ),
        ({}, {"unit": "visitor"}, "no column 'visitor'; it has 'user', 'arm', 'y', 'x'"),
        ({}, {"shares": {"a": 1, "b": 1, "c": 1}}, "shares has 'c', but .* has only 'a', 'b'"),
        ({"arm": [*"aaabcc"]}, {"shares": {"a": 1, "b": 1}}, "shares lacks 'c'"),
        ({k: pa.array(x)[:0] for k, x in SMALL.items()}, {}, "the frame has no rows"),
    ],
)
def test_bad_events_are_named(engine, change, call, message):
    metrics = {"y": Mean("y", covariate="x")}
    with pytest.raises(ValueError, match=message):
        read_out(frame_in(engine, SMALL | change), metrics, **{"baseline": "a"} | call)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"metrics": [Mean("y")]}, "metrics must be a dict"),
        ({"metrics": {"y": "y"}}, "a Rate, Mean or Ratio of `pj.metrics`, but has 'y': 'y'"),
        ({"by": "value"}, "the result has its own column 'value'"),
        ({"by": ["arm"]}, "'arm' can be only one of"),
        ({"mass": 95}, "mass must be one number between 0 and 1"),
        ({"rope": -1}, "rope must be one non-negative number"),
        ({"shares": [0.5, 0.5]}, "shares must be a dict"),
        ({"shares": {"a": 1, "b": 0}}, "positive numbers, not 1, 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_out(pd.DataFrame(SMALL), **{"metrics": {"y": Mean("y")}, "baseline": "a"} | call)


def test_bad_metrics():
    with pytest.raises(TypeError, match="denominator must be the name of a column, not a Series"):
        Ratio("y", EVENTS["ordered"])
    with pytest.raises(ValueError, match="best must be 'max' or 'min'"):
        Rate("y", best="low")


def test_sizes_are_those_of_the_textbook_and_of_tea_tasting():
    z = stats.norm.ppf([0.975, 0.9])
    wanted = z.sum() ** 2 * (0.1 * 0.9 / 0.5 + 0.08 * 0.92 / 0.2) / 0.02**2
    assert pj.experiment_size(0.1, lift=-0.02, power=0.9, shares=[5, 3, 2]) == np.ceil(wanted)
    assert pj.experiment_size(0.5, width=0.02) == np.ceil(4 * z[0] ** 2 / 0.02**2)
    peer = tt.Mean("revenue", "spent_before", effect_size=1.0)
    (wanted,) = peer.solve_power(pl.DataFrame(UNITS), "n_obs")
    for make in [*EAGER.values(), *LAZY.values()]:
        got = pj.experiment_size(
            make(pa.table(ROWS)), METRICS["adjusted revenue"], unit="user", lift=1
        )
        assert got == pytest.approx(wanted.n_obs, rel=2e-3)


@pytest.mark.parametrize(
    ("given", "call", "message"),
    [
        ([0.1], {}, "exactly one of lift= and width="),
        ([5], {"lift": 0.1}, "a rate must be between 0 and 1"),
        ([0.1], {"lift": 0}, "lift must be one finite number other than 0"),
        ([0.1], {"lift": -0.2}, "take the rate from 0.1 to -0.1"),
        ([0.1], {"lift": 0.1, "power": 80}, "power must be"),
        ([0.1], {"width": 1e-12}, "width is too small"),
        ([EVENTS], {"lift": 0.1}, "metric must be one of `pj.metrics`"),
        ([EVENTS[:50], Rate("ordered")], {"lift": 0.1}, "50 earlier units show too little spread"),
    ],
)
def test_bad_plans(given, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pj.experiment_size(*given, **call)


def test_the_picture_has_each_lift(readout):
    rows = readout[4:10].assign(arm="$new^$")
    rows.loc[9, ["median", "low", "high"]], rows.loc[7, "sample_ratio_p"] = np.nan, 1e-9
    panels = pj.plot.experiment(pl.DataFrame(rows))
    assert [ax.get_title("left") for ax in panels] == list(METRICS)[2:5]
    for ax, row, note in zip(panels, (5, 7), ("", " (split not as planned)"), strict=False):
        bars, dots = ax.collections
        assert bars.get_segments()[0][:, 0].tolist() == rows.loc[row, ["low", "high"]].tolist()
        assert dots.get_offsets()[0, 0] == rows.loc[row, "median"]
        assert [label.get_text() for label in ax.get_yticklabels()] == ["$new^$" + note]
    assert not panels[2].get_yticklabels()
    panels[0].figure.canvas.draw()
    assert pj.plot.experiment(rows[:2], ax=panels[0]) == panels[:1]
    with pytest.raises(ValueError, match="axes for each of 3 metrics, not 1"):
        pj.plot.experiment(rows, ax=panels[0])
    with pytest.raises(ValueError, match="the read-out has 0"):
        pj.plot.experiment(rows[:1])
    plt.close(panels[0].figure)
