"""A regression for each group of a long table."""

import numpy as np

import prmljax as pj
from benchmarks.contest import OURS, Contest, contest, optional

ROWS, GROUPS, FEATURES, CHECKED = 5 * 10**6, 10**4, 8, 100
SIZE = FEATURES + 2  # with a 1 first, and the response last


def table():
    """A year, a price and six standard features, in no order of group."""
    rng = np.random.default_rng(0)
    ids = rng.integers(GROUPS, size=ROWS, dtype=np.int32)
    features = rng.standard_normal((ROWS, FEATURES), np.float32)
    slopes = rng.standard_normal((GROUPS, FEATURES), np.float32)
    x = np.einsum("nd,nd->n", features, slopes[ids]) + rng.standard_normal(ROWS, np.float32)
    features[:, 0] = (2010 + 5 * features[:, 0]).round()
    features[:, 1] = 3e5 + 4e4 * features[:, 1]
    return x, features, ids


def solved(gram):
    """The coefficients and their standard errors, from the normal equations in float64."""
    inverse, cross = np.linalg.inv(gram[:, :-1, :-1]), gram[:, :-1, -1]
    coefficients = np.einsum("gij,gj->gi", inverse, cross)
    variance = (gram[:, -1, -1] - (coefficients * cross).sum(1)) / (gram[:, 0, 0] - SIZE + 1)
    return coefficients, np.sqrt(variance[:, None] * inverse.diagonal(0, 1, 2))


def in_numpy(x, features, ids):
    """A radix sort, and one BLAS call for each group while its rows are in the cache."""
    order, sizes = np.argsort(ids.astype(np.uint16), kind="stable"), np.bincount(ids)
    gram, space, start = np.empty((GROUPS, SIZE, SIZE)), np.ones((sizes.max(), SIZE)), 0
    for out, size in zip(gram, sizes.tolist(), strict=True):
        own, rows = order[start : start + size], space[:size]
        rows[:, 1:-1], rows[:, -1] = features.take(own, 0), x.take(own)
        np.dot(rows.T, rows, out=out)
        start += size
    return solved(gram)


def in_polars(x, features, ids):
    if not (pl := optional("polars")):
        return None
    frame = pl.DataFrame({"id": ids, "x": x} | {f"f{i}": c for i, c in enumerate(features.T)})
    columns = [pl.col(name).cast(pl.Float64) for name in [*frame.columns[2:], "x"]]
    sums = [pl.len(), *(c.sum() for c in columns)]
    sums += [(a * b).sum() for i, a in enumerate(columns) for b in columns[i:]]
    query = frame.lazy().group_by("id").agg(s.alias(str(i)) for i, s in enumerate(sums)).sort("id")
    i, j = np.triu_indices(SIZE)

    def call():
        gram = np.empty((GROUPS, SIZE, SIZE))
        gram[:, i, j] = gram[:, j, i] = query.collect(engine="streaming").drop("id").to_numpy()
        return solved(gram)

    return call


def by_qr(x, features):
    design = np.column_stack([np.ones(len(x)), features])
    q, r = np.linalg.qr(design)
    inverse = np.linalg.inv(r)
    coefficients = inverse @ (q.T @ x)
    variance = np.square(x - design @ coefficients).sum() / (len(x) - SIZE + 1)
    return coefficients, np.sqrt(variance * np.square(inverse).sum(1))


@contest
def regressions():
    x, features, ids = table()
    rows = (np.flatnonzero(ids == group) for group in range(CHECKED))
    best, errors = np.stack([by_qr(x[own], features[own]) for own in rows], 1)

    def ours():
        model = pj.LinearRegressionModel.noninformative(FEATURES)
        model = model.update(x, features=features, groups=ids, num_groups=GROUPS)
        coefficients = model.marginals()["coefficients"]
        return coefficients.loc, coefficients.scale

    def error(result):
        """In standard errors."""
        return (abs(np.array(result)[:, :CHECKED] - [best, errors]) / errors).max()

    sides = {
        OURS: ours,
        "NumPy, sorted": lambda: in_numpy(x, features, ids),
        "Polars, streaming": in_polars(x, features, ids),
    }
    return Contest("1e4 regressions of 8 features, 5e6 rows", 2, sides, error, 1e-4)
