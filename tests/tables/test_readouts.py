"""Summaries and comparisons of a table, against SciPy and quadrature."""

import datetime as dt
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import prmljax as pj
from tests.tables.frames import KINDS, as_dict, libraries, rates

pytestmark = pytest.mark.logic
TRIALS = {
    "test": ["t1", "t2", "t1", "t2", "t3", "t1", "t4", *["t5"] * 5],
    "arm": ["b", "a", "a", "b", "b", "c", "a", *"abcde"],
    "hits": [30, 5, 20, 9, 4, 26, 1, 10, 11, 12, 13, 14],
    "n": [100, 50, 100, 40, 10, 90, 3, *[30] * 5],
}
POSTERIORS = [
    stats.beta(1 + k, 1 + n - k) for k, n in zip(TRIALS["hits"], TRIALS["n"], strict=True)
]


def trials(make=pd.DataFrame):
    table = pj.KeyedModel(pj.BinomialModel(pj.Beta(1.0, 1.0)), ["test", "arm"])
    return table.update(make(TRIALS), "hits", total_count="n")


@libraries
def test_summary(make):
    frame = trials(make).summary(0.8)
    assert type(frame) is type(make(TRIALS))
    got = as_dict(frame)
    assert list(got) == ["test", "arm", "count", "mean", "std", "median", "low", "high"]
    assert (got["test"], got["arm"]) == (TRIALS["test"], TRIALS["arm"])
    wanted = [[d.mean(), d.std(), *d.ppf([0.5, 0.1, 0.9])] for d in POSTERIORS]
    np.testing.assert_allclose(np.transpose(list(got.values())[3:]), wanted, 2e-5)
    for backend, kind in KINDS.items():
        other = trials(make).summary(0.8, backend=backend)
        assert isinstance(other, kind)
        assert as_dict(other) == got
        assert as_dict(rates().summary(backend=backend)) == {k: [] for k in ["k", *list(got)[2:]]}


def test_the_shortest_interval():
    got = rates().update(pd.DataFrame({"k": ["a"] * 40, "x": 0}), "x").summary(hdi=True)
    np.testing.assert_allclose(got.loc[0, ["low", "high"]].tolist(), [0, 0.07046112], 1e-5)


@libraries
def test_another_parameter_and_an_improper_posterior(make):
    rows = make({"k": [*"aaaab"], "y": [1.0, 1.0, 1.0, 5.0, 2.0]})
    table = pj.KeyedModel(pj.NormalModel.noninformative(), "k").update(rows, "y")
    got = as_dict(table.summary(parameter="variance"))
    np.testing.assert_allclose(got["low"][0], 12 / stats.chi2(3).ppf(0.975), 1e-5)
    assert [got[name][1] for name in ("count", "mean", "low")] == [1, None, None]


def test_one_mass():
    with pytest.raises(ValueError, match="mass must be one number"):
        trials().summary([0.5] * 12)


@pytest.mark.parametrize(("library", "absent"), [("polars", "pandas"), ("pandas", "polars")])
def test_one_library_is_enough_also_for_a_file_from_another(library, absent, tmp_path):
    rows = {"k": ["a\0b", "a\0c"], "day": [dt.date(2025, 1, 1)] * 2, "x": [1, 0]}
    pj.save(tmp_path / "t", rates(["k", "day"]).update(KINDS[absent](rows), "x"))
    program = f"""
import datetime, sys
sys.modules.update(pyarrow=None, {absent}=None)
import {library}, prmljax as pj
table = pj.load(sys.argv[1]).update({library}.DataFrame({rows!r}), "x")
print(table.keys["k"].to_list(), table.model.count)
"""
    run = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "t"], capture_output=True, text=True
    )
    assert run.stdout == f"{rows['k']} [2. 2.]\n", run.stderr


def test_a_vector_with_too_few_rows_has_nulls():
    rows = pd.DataFrame({"k": [*"aaaaaab"], "u": np.arange(7.0), "v": np.arange(7.0) ** 2})
    table = pj.KeyedModel(pj.MultivariateNormalModel.noninformative(2), "k")
    got = table.update(rows, ["u", "v"]).summary()
    assert got["term"].tolist() == [*"uvuv"]
    np.testing.assert_allclose(got["median"], [2.5, 55 / 6, np.nan, np.nan])


def test_collinear_features_are_named_by_their_key():
    rows = pd.DataFrame({"test": np.repeat([*"rst"], 200), "y": np.arange(600) % 5})
    rows["u"] = np.where(rows["test"] == "s", 0.1, np.arange(600))
    table = pj.KeyedModel(pj.LinearRegressionModel.noninformative(1), "test")
    with pytest.warns(UserWarning, match="collinear for the key 's': feature 0 is constant"):
        got = table.update(rows, "y", features="u").summary()
    assert got["mean"].isna().tolist() == [False, False, True, True, False, False]


class Power(pj.Distribution):
    """Beta(a, 1), with nothing but a density."""

    a: jax.Array = pj.extend.parameter(pj.constraints.positive)
    support = pj.constraints.unit_interval

    def _log_prob(self, x):
        assert x.dtype == jnp.zeros(()).dtype == np.float32
        return jnp.log(self.a) + (self.a - 1) * jnp.log(x)


class StreakModel(pj.extend.AdditiveModel):
    support = pj.constraints.count

    def _row_terms(self, x):
        return {"successes": x}

    def _posterior_given(self, prior, sums):
        return Power(prior.a + sums["successes"])

    def _log_evidence_given(self, prior, sums):
        return jnp.log(prior.a / (prior.a + sums["successes"]))


def test_a_users_posterior_with_no_cdf_is_summarised_by_quadrature():
    rows = pd.DataFrame({"arm": [*"aab"], "x": [1, 2, 5000]})
    table = pj.KeyedModel(StreakModel(Power(1.0)), "arm").update(rows, "x")
    d, got = stats.beta([4, 5001], 1), table.summary()
    wanted = np.array([d.mean(), d.std(), d.median(), *d.interval(0.95)])
    assert (abs(got.iloc[:, 2:].to_numpy().T - wanted) < 2e-3 * d.std()).all()
