"""Priors that a table learns, for all its keys or for each segment."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import optimize, stats

import prmljax as pj
from tests.tables.frames import as_dict, rates, reloaded

pytestmark = [pytest.mark.logic, pytest.mark.xdist_group("table priors")]
RNG = np.random.default_rng(0)
SITE = RNG.permutation(np.repeat(["low", "high", "tiny"], [60, 40, 4]))
N = RNG.integers(20, 200, len(SITE))
HITS = RNG.binomial(N, RNG.beta(np.where(SITE == "high", 30, 2), 20))
ROWS = pd.DataFrame({"site": SITE, "page": range(len(SITE)), "hits": HITS, "n": N})
NEW = pd.DataFrame({"site": ["high", "tiny", "new", "low"], "page": -1, "hits": 0, "n": 0})


def fed(rows, table=None):
    empty = pj.KeyedModel(pj.BinomialModel.noninformative(), ["site", "page"])
    return (empty if table is None else table).update(rows, "hits", total_count="n")


def best(rows):
    def loss(logs):
        return -stats.betabinom(rows["n"], *np.exp(logs)).logpmf(rows["hits"]).sum()

    return np.exp(optimize.minimize(loss, [1, 2], method="Nelder-Mead", tol=1e-9).x)


def parameters(model):
    return np.transpose([model.prior.alpha, model.prior.beta])


def test_one_prior_for_all_keys_and_for_later_ones():
    table = fed(ROWS).learn_prior()
    assert list(table.priors()) == ["alpha", "beta"]
    np.testing.assert_allclose(table.priors(), [best(ROWS)], 1e-3)
    np.testing.assert_allclose(parameters(fed(NEW, table).model), [best(ROWS)] * 108, 1e-3)


def test_each_segment_has_its_prior_but_thin_and_new_ones(tmp_path):
    table = reloaded(fed(ROWS).learn_prior(within="site"), tmp_path)
    wanted = dict.fromkeys(["tiny", "new"], best(ROWS))
    wanted |= {site: best(ROWS[site == SITE]) for site in ("low", "high")}
    later = fed(pl.from_pandas(NEW), table)
    for model, sites in [
        (later.model, [*SITE, *NEW["site"]]),
        (table.merge(fed(NEW)).model, [*SITE, *NEW["site"]]),
        (table.lookup(NEW.assign(page=None)), NEW["site"]),
        (table.drop(ROWS).lookup(NEW), NEW["site"]),
    ]:
        np.testing.assert_allclose(parameters(model), [wanted[site] for site in sites], 2e-3)
    got = later.priors(backend="pandas").set_index("site")
    assert got["pooled"].to_dict() == {"low": False, "high": False, "tiny": True, "new": True}
    np.testing.assert_allclose(got[["alpha", "beta"]], [wanted[site] for site in got.index], 2e-3)
    assert len(table.learn_prior().priors()) == 1
    assert table.learn_prior(within=["site"], min_keys=100).priors()["pooled"].all()


def test_a_segment_whose_prior_collapses_gets_the_pooled_one():
    rows = ROWS.copy()
    rows.loc[SITE == "high", ["hits", "n"]] = 50, 100
    with pytest.warns(UserWarning, match="the segments 'high' get the pooled prior"):
        got = fed(rows).learn_prior(within="site").priors().set_index("site")
    assert got["pooled"].to_dict() == {"low": False, "high": True, "tiny": True}
    np.testing.assert_allclose(got.loc["high", ["alpha", "beta"]].tolist(), best(rows), 2e-3)


def test_a_mixture_as_the_prior(tmp_path):
    table = fed(NEW, reloaded(fed(ROWS).learn_prior(num_components=2), tmp_path))
    got = as_dict(table.priors())
    assert got["component"] == [0, 1]
    weights, alpha, beta = (np.array(got[name]) for name in ("weight", "alpha", "beta"))
    np.testing.assert_allclose(alpha / (alpha + beta), [2 / 22, 0.6], atol=0.03)
    summary = table.summary()
    for row in 0, -1:
        k, n = (HITS[0], N[0]) if row == 0 else (0, 0)
        shares = weights * stats.betabinom(n, alpha, beta).pmf(k)
        ends = summary.iloc[row][["low", "high"]].to_numpy(float)[:, None]
        below = stats.beta(alpha + k, beta + n - k).cdf(ends) @ shares / shares.sum()
        np.testing.assert_allclose(below, [0.025, 0.975], atol=1e-4)


def test_the_frame_of_priors_has_every_entry_and_keeps_a_key_of_the_same_name():
    table = pj.KeyedModel(pj.CategoricalModel(pj.Dirichlet([1.0, 2.0])), "k")
    assert as_dict(table.priors()) == {"concentration[0]": [1], "concentration[1]": [2]}
    rows = ROWS.rename(columns={"site": "beta"})
    table = pj.KeyedModel(pj.BinomialModel.noninformative(), ["beta", "page"])
    got = fed(rows, table).learn_prior(within="beta").priors()
    assert list(got) == ["beta", "pooled", "alpha", "prior_beta"]


def test_bad_arguments():
    with pytest.raises(ValueError, match="needs two keys with data, but has 0"):
        rates().learn_prior()
    with pytest.raises(ValueError, match="within must be among the keys 'site', 'page'"):
        fed(ROWS).learn_prior(within="hits")
    with pytest.raises(ValueError, match="min_keys"):
        fed(ROWS).learn_prior(within="site", min_keys=0.5)
