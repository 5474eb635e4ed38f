"""Group and sum a frame in the engine that holds it, through Narwhals.

No raw row comes back: only a row for each key, or for each of a key's classes.
"""

import math
from collections.abc import Sequence

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.tables.frames import collect, renamed, totals_column
from prmljax.tables.keys.keys import Keys
from prmljax.tables.statistics.key_statistics import KeyedSums, KeyStatistics, sums_for
from prmljax.tables.statistics.sums import MomentSums, NamedArrays
from prmljax.tables.summing.arguments import UpdateCall
from prmljax.tables.summing.in_memory import KEEP_HINT, statistics_by_id
from prmljax.tables.summing.lazy_rows import LazyRows, key_example
from prmljax.tables.summing.values import class_codes

_EPSILON = float(np.finfo(float).eps)


class Query:
    """The query that sums a lazy frame by key, for one call of `update`.

    Each way of summing returns the engine's result, which holds the keys, and the statistics. The
    keys come in any order, unless the column `order` numbers the rows.
    """

    def __init__(
        self, frame: nw.LazyFrame, by: Sequence[str], call: UpdateCall, order: str | None = None
    ) -> None:
        self.rows, self.call, self.order = LazyRows(frame, by, call), call, order
        self.frame = self.rows.selected(**({"order": nw.col(order)} if order else {}))

    @np.errstate(all="ignore")  # bad rows and overflow are reported afterwards
    def run(self) -> KeyedSums:
        """Sum the rows in the way that suits the model, and raise if any row is bad."""
        sums = sums_for(self.call.model)
        if self.rows.by_class:
            found, arrays = self._count_classes()
        elif not isinstance(sums, MomentSums):
            found, arrays = self._sum_terms()
        elif needs_pivots(self.call):
            found, arrays = self._two_pass_moments(sums)
        else:
            found, arrays = self._engine_moments()
            if _mean_lost_digits(arrays):
                found, arrays = self._two_pass_moments(sums)
        keys, present = self._checked_keys(found)
        stats = KeyStatistics(sums, arrays)
        stats = stats if present.all() else stats.take(np.flatnonzero(present))
        return KeyedSums(keys, stats, found.implementation.value)

    def _aggregate(self, frame: nw.LazyFrame, *by: str, **totals: nw.Expr) -> nw.DataFrame:
        """Collect the totals for each key, with `count` and the number of `bad` rows."""
        totals |= self.rows.counts()
        totals |= {"order": nw.col("order").min()} if self.order else {}
        found = collect(frame.group_by(*self.rows.keys, *by).agg(**totals))
        return found.sort("order") if self.order else found

    def _sum_terms(self) -> tuple[nw.DataFrame, NamedArrays]:
        """Sum the terms that the model's `Sums` give for each row."""
        sums, weights = sums_for(self.call.model), self.rows.weights
        terms = sums.terms(weights is not None, *self.rows.columns)
        entries = {name: x if isinstance(x, list) else [x] for name, x in terms.items()}
        flat = {f"{name}_{i}": x for name, each in entries.items() for i, x in enumerate(each)}
        flat = flat if weights is None else {name: weights * x for name, x in flat.items()}
        frame = self.frame.with_columns(**flat)
        found = self._aggregate(frame, **{name: nw.col(name).sum() for name in flat})
        arrays = {"count": totals_column(found, "count")}
        for name, each in entries.items():
            parts = [totals_column(found, f"{name}_{i}") for i in range(len(each))]
            arrays[name] = np.stack(parts, -1) if isinstance(terms[name], list) else parts[0]
        return found, sums.finish(arrays)

    def _count_classes(self) -> tuple[nw.DataFrame, NamedArrays]:
        """Count each key's rows of each class. Each count is then a weighted row on the host."""
        found, classes = self._aggregate(self.frame, "x"), self.call.layout.classes
        codes = class_codes(found, "x", classes) if classes else totals_column(found, "x")
        rows, weights = np.arange(len(found)), totals_column(found, "count")
        return found, statistics_by_id(self.call, rows, len(rows), weights, (np.nan_to_num(codes),))

    def _engine_moments(self) -> tuple[nw.DataFrame, NamedArrays]:
        """Take unweighted scalars' moments from the engine's own variance, which is stable."""
        (x,) = self.rows.columns
        found = self._aggregate(self.frame, mean=x.mean(), variance=x.var(ddof=0))
        count, mean, variance = (
            totals_column(found, name) for name in ("count", "mean", "variance")
        )
        # An engine that merges the means of its threads gives equal values a tiny variance.
        scatter = np.where(np.sqrt(variance) <= 4 * _EPSILON * abs(mean), 0, count * variance)
        return found, {"count": count, "mean": mean, "scatter": scatter}

    def _two_pass_moments(self, sums: MomentSums) -> tuple[nw.DataFrame, NamedArrays]:
        """Find each key's means, join them back to its rows, and sum the powers about them."""
        weights, variables = self.rows.weights, sums.variables(*self.rows.columns)
        pivots = [f"pivot_{i}" for i in range(len(variables))]
        frame = self._with_means(dict(zip(pivots, variables, strict=True)))
        offsets = [x - nw.col(k).fill_null(0.0) for k, x in zip(pivots, variables, strict=True)]
        first, second = sums.powers(weights, offsets)
        terms = {f"power_{i}": x for i, x in enumerate([*first, *second])}
        if self.call.schema.summarised:
            terms["within"] = (weights - 1.0) * self.rows.columns[-1]  # type: ignore[operator]
        totals = {name: nw.col(name).sum() for name in (*terms, "joined")}
        totals |= {name: nw.col(name).max() for name in (*pivots, "earlier")}
        found = self._aggregate(frame.with_columns(**terms), **totals)
        if totals_column(found, "joined").sum() != totals_column(found, "earlier").sum():
            raise ValueError(
                "these sums read the frame twice, and it gave other rows the second time; "
                "store its rows first, or give them to `pj.stream` in batches"
            )
        powers = [totals_column(found, f"power_{i}") for i in range(len(first) + len(second))]
        centres, size = [totals_column(found, name) for name in pivots], len(pivots)
        arrays = sums.from_powers(
            totals_column(found, "count"), centres, powers[:size], powers[size:]
        )
        if self.call.schema.summarised:
            arrays["scatter"] += totals_column(found, "within")
        return found, arrays

    def _with_means(self, variables: dict[str, nw.Expr]) -> nw.LazyFrame:
        """Join each key's means of the `variables` back to its rows, under the same names.

        The further columns `earlier` and `joined` count the rows that each of the two passes saw.
        """
        frame, on = self.frame, list(map(nw.col, self.rows.keys))
        if self.call.missing == "keep":  # a join does not match nulls
            on = [x for key in on for x in (key.cast(nw.String).fill_null(""), key.is_null())]
        left, right = ([f"{side}_{i}" for i in range(len(on))] for side in ("left", "right"))
        frame = frame.with_columns(**dict(zip(left, on, strict=True)))
        weights = self.rows.weights
        if weights is None:
            means = frame.group_by(left).agg(
                **{name: x.mean() for name, x in variables.items()}, earlier=nw.len()
            )
        else:
            terms = {name: weights * x for name, x in variables.items()} | {"mass": weights}
            groups = frame.with_columns(**terms).group_by(left)
            means = groups.agg(nw.col(*terms).sum(), earlier=nw.len())
            mass = nw.when(nw.col("mass") > 0).then(nw.col("mass"))
            means = means.select(*left, "earlier", **{k: nw.col(k) / mass for k in variables})
        means = means.drop_nulls(left).rename(dict(zip(left, right, strict=True)))
        # If the source can be read only once, one side is empty. A full join lets that be seen.
        frame = frame.join(means, left_on=left, right_on=right, how="full")
        joined = ~nw.any_horizontal(*(nw.col(k).is_null() for k in left), ignore_nulls=False)
        return frame.with_columns(joined=joined.cast(nw.Int64))

    def _checked_keys(self, found: nw.DataFrame) -> tuple[Keys, np.ndarray]:
        """Return the keys of the groups, and which are present. Raise if any row was bad."""
        by, bad = self.rows.by, totals_column(found, "bad")
        columns = renamed(found, [*self.rows.keys], by)
        keys, present = Keys.read(columns, by, keep_nulls=self.call.missing == "keep")
        lost = ~present & (totals_column(found, "count") + bad > 0)
        if not self.call.omit and lost.any():
            gaps = Keys.read(columns[np.flatnonzero(lost)[:1]], by, keep_nulls=True)[0]
            name = next(c.name for c in gaps.columns if c.nulls is not None)
            example = key_example(gaps, 0) * (len(by) > 1)
            raise ValueError(f"the key column {name!r} has a gap{example}{KEEP_HINT}")
        if bad[present].any():
            raise self.rows.error(key_example(keys, int(bad[present].argmax())))
        return keys, present


def needs_pivots(call: UpdateCall) -> bool:
    """Return whether the sums need each key's means first, and so read the rows twice."""
    sums = sums_for(call.model)
    return isinstance(sums, MomentSums) and (call.weighted or not sums.scalar)


def _mean_lost_digits(stats: NamedArrays) -> bool:
    """Return whether plain summation may have moved a mean by 1e-4 of its standard error."""
    count, scatter = stats["count"], stats["scatter"]
    rounding = _EPSILON / math.sqrt(12) * np.sqrt(count) * abs(stats["mean"])
    return bool(((rounding * count > 1e-4 * np.sqrt(scatter)) & (scatter > 0)).any())
