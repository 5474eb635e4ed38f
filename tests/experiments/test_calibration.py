"""Intervals cover as often as they claim, and a planned size gives the planned power.

Each simulation is one call, with a row for each unit and a segment for each of its experiments.
"""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import prmljax as pj
from tests.experiments.shops import (
    CHANCE,
    METRICS,
    ORDER_VALUE,
    ORDERS,
    Mean,
    Rate,
    Ratio,
    events,
    read_out,
)
from tests.tables.frames import only_intervals

pytestmark = pytest.mark.xdist_group("decisions")
RUNS = 1000


@pytest.fixture(autouse=True)
def _only_intervals(monkeypatch, resize):
    resize(members=2**10)  # for blocks of 64 pairs, which other tests compile too
    only_intervals(monkeypatch)


def repeated(columns, users, metrics=METRICS, **options):
    """The treated rows of the read-out, in which each run of `users` users is an experiment."""
    frame = pl.DataFrame(columns | {"run": np.arange(len(columns["arm"])) // users})
    return read_out(frame, metrics, unit=None, by="run", **options).query("arm == 1")


def shoppers(rng, users, *factors):
    """Each user's totals of the `events`."""
    rows = events(rng, users, *factors)
    totals = {k: np.bincount(rows["user"], np.nan_to_num(rows[k])) for k in ("ordered", "revenue")}
    return totals | {k: rows[k][:users] for k in ("arm", "spent_before")}


def assert_misses(found, truth, least=0.035, most=0.065):
    """By default the share of misses is within three standard errors of 5% in 2,000 runs."""
    truth = found["metric"].map(truth)
    missed = ~((found["low"] <= truth) & (truth <= found["high"]))
    shares = missed.groupby(found["metric"].to_numpy()).mean()
    assert shares.between(least, most).all(), shares


def splits(seed, users=2000):
    """The read-outs of 1,000 random halvings of one population."""
    rng = np.random.default_rng(seed)
    columns = {name: np.tile(x, RUNS) for name, x in shoppers(rng, users).items()}
    arms = rng.permuted(np.tile(np.arange(users) % 2, (RUNS, 1)), axis=1)
    return repeated(columns | {"arm": arms.ravel()}, users)


def test_a_a_splits_of_four_populations():
    """One population's share has a standard error of 0.7%, and so would now and then miss."""
    assert_misses(pd.concat(map(splits, range(4)), ignore_index=True), dict.fromkeys(METRICS, 0))


def test_true_differences_and_lifts_are_covered():
    users, buyers, dearer = 2000, 1.3, 1.2
    columns = shoppers(np.random.default_rng(1), 2 * users * RUNS, buyers, dearer)
    values = np.repeat([CHANCE, CHANCE * ORDERS * ORDER_VALUE, ORDER_VALUE], 2)
    lifts = np.repeat([buyers, buyers * dearer, dearer], 2) - 1
    for relative, truth in (False, lifts * values), (True, lifts):
        found = repeated(columns, users, relative=relative)
        assert_misses(found, dict(zip(METRICS, truth, strict=True)))


@pytest.mark.logic
def test_large_relative_lifts_under_a_close_covariate_and_small_samples(resize):
    """The covariate's mean is an estimate too, whose error cancels only in a difference."""
    resize(members=2**6)  # for blocks of 4 pairs, which the other tests of logic compile too
    rng, users = np.random.default_rng(2), 200
    user = np.arange(2 * users * RUNS)
    arm, x = user % 2, rng.gamma(4, 1, len(user))
    y = x + rng.normal(0, 0.3, len(user))
    columns = {"arm": arm, "x": x, "added": y + 2 * arm, "doubled": y * (1 + arm)}
    columns["patchy"] = np.where(rng.random(len(user)) < 0.3, np.nan, x)
    metrics = {name: Mean(name, covariate="x") for name in ("added", "doubled")}
    metrics["patchy"] = Mean("added", covariate="patchy")
    found = repeated(columns, users, metrics, relative=True)
    assert_misses(found, {"added": 0.5, "doubled": 1, "patchy": 0.5})
    few = {name: x[: 24 * RUNS] for name, x in columns.items()} | {"n": rng.poisson(2, 24 * RUNS)}
    few["total"] = rng.normal(5 * few["n"], np.sqrt(few["n"]))
    metrics = {
        "plain": Mean("added"),
        "added": metrics["added"],
        "ratio": Ratio("total", "n"),
    }
    # The difference of two t variables is a little too wide in small samples (Behrens and Fisher).
    assert_misses(repeated(few, 24, metrics), {"plain": 2, "added": 2, "ratio": 0}, 0.02, 0.05)


def planned(rng, users, rise=1.0, shift=0.0, every=2):
    """Units that all have orders, of which one in `every` is treated."""
    user = np.arange(users)
    arm, before, orders = user % every == 1, rng.gamma(4, 1, users), 1 + rng.poisson(2, users)
    spent = orders * (before + rng.gamma(4, 1, users)) * rise**arm + shift * arm
    columns = {"user": user, "arm": arm.astype(int), "before": before, "orders": orders}
    return columns | {"spent": spent, "won": rng.random(users) < 0.2 * rise**arm}


@pytest.mark.parametrize(
    ("metric", "lift", "relative", "every"),
    [
        (Rate("won"), 0.6, True, 2),
        (Mean("spent", covariate="before"), 5.0, False, 4),
        (Ratio("spent", "orders"), 0.2, True, 2),
    ],
)
def test_a_planned_size_has_the_planned_power_or_width(metric, lift, relative, every):
    rng, shares = np.random.default_rng(3), {0: every - 1, 1: 1}
    earlier, options = pl.DataFrame(planned(rng, 10**5)), {"relative": relative, "shares": shares}

    def run(users, runs, **effect):
        users += -users % every
        columns = planned(rng, users * runs, every=every, **effect)
        return repeated(columns, users, {"m": metric}, **options)

    users = pj.experiment_size(earlier, metric, unit="user", lift=lift, **options)
    found = run(users, RUNS, **({"rise": 1 + lift} if relative else {"shift": lift}))
    assert (found["low"] > 0).mean() == pytest.approx(0.8, abs=0.04)
    found = run(pj.experiment_size(earlier.to_pandas(), metric, width=lift, **options), 300)
    assert (found["high"] - found["low"]).median() == pytest.approx(lift, rel=0.03)
