"""Grouped posteriors from a long table."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
from scipy import special

import prmljax as pj
from benchmarks.contest import OURS, Contest, contest, largest_error

GROUPS = 100_000


def t_interval(count, mean, variance):
    reach = special.stdtrit(count - 1, 0.975) * np.sqrt(variance / count)
    return mean - reach, mean + reach


def normal_model_contest(work, target, rows, skewed=False, place=jnp.asarray, peers=True):
    rng = np.random.default_rng(0)
    if skewed:
        ids = (GROUPS ** rng.random(rows, np.float32)).astype(np.int32).clip(1, GROUPS) - 1
        ids[: 4 * GROUPS] = np.arange(4 * GROUPS) % GROUPS
    else:
        ids = rng.integers(GROUPS, size=rows, dtype=np.int32)
    x = rng.normal(1000, 10, GROUPS).astype(np.float32)[ids] + rng.standard_normal(rows, np.float32)
    our_ids, our_x, wide_ids, wide_x = place(ids), place(x), ids.astype(np.intp), x.astype(float)
    model = pj.NormalModel.noninformative()

    def ours():
        updated = model.update(our_x, groups=our_ids, num_groups=GROUPS)
        return updated.posterior().mean_marginal().interval(0.95)

    def with_numpy():
        # In float64, raw second moments are good enough here, and they save a pass.
        count = np.bincount(wide_ids, minlength=GROUPS)
        mean = np.bincount(wide_ids, wide_x, GROUPS) / count
        scatter = np.bincount(wide_ids, wide_x * wide_x, GROUPS) - count * mean**2
        return t_interval(count, mean, scatter / (count - 1))

    sides = {OURS: ours}
    if peers:
        keys = pd.Categorical.from_codes(ids, np.arange(GROUPS))
        series, frame = pd.Series(wide_x), pl.DataFrame({"id": ids, "x": x})

        def with_pandas():
            stats = series.groupby(keys, observed=False).agg(["count", "mean", "var"])
            return t_interval(*stats.to_numpy().T)

        def with_polars():
            column = pl.col("x")
            grouped = frame.lazy().group_by("id").agg(n=pl.len(), m=column.mean(), v=column.var())
            return t_interval(*grouped.sort("id").drop("id").collect().to_numpy().T)

        sides |= {"NumPy bincount": with_numpy, "pandas": with_pandas, "Polars": with_polars}

    count = np.bincount(wide_ids)
    mean = np.bincount(wide_ids, wide_x) / count
    variance = np.bincount(wide_ids, (wide_x - mean[wide_ids]) ** 2) / (count - 1)
    return Contest(work, target, sides, largest_error(t_interval(count, mean, variance)), 3e-7)


@contest
def normal_model():
    return normal_model_contest("`NormalModel`, 1e7 rows, 1e5 groups, to 95% intervals", 1.5, 10**7)


@contest
def normal_model_from_numpy():
    work = "The same, from NumPy arrays"
    return normal_model_contest(work, None, 10**7, place=np.asarray)


@contest
def normal_model_skewed():
    return normal_model_contest("The same, group sizes by Zipf's law", None, 10**7, skewed=True)


@contest
def normal_model_tenfold():
    return normal_model_contest("The same, 1e8 rows", None, 10**8, peers=False)
