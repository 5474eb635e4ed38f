"""A table's posteriors as frames: summaries, and comparisons within experiments."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.batched import each_member
from prmljax.core.univariate import Univariate
from prmljax.data.inputs import warn
from prmljax.decisions.comparison import prob_best
from prmljax.decisions.lift import compare
from prmljax.decisions.loss import expected_loss
from prmljax.numerics.modes import jit
from prmljax.tables.frames import Frame, listed, to_frame
from prmljax.tables.key_column import KeyColumn
from prmljax.tables.keys import Keys, first_rows
from prmljax.tables.members import distinct, flattened, take
from prmljax.tables.rows import Names

_LIFT = "prob_greater", "median", "low", "high", "prob_equivalent"
RESULT_COLUMNS = {"term", "count", "mean", "std", *_LIFT, "prob_best", "expected_loss"}


@dataclass(frozen=True, eq=False)
class Readout:
    """One unknown of a table, with a row for each key, or for each of a key's terms."""

    name: str
    keys: Keys
    count: np.ndarray
    posterior: Any

    @classmethod
    def of(cls, model: ConjugateModel, keys: Keys, names: Names, parameter: str | None) -> Self:
        marginals, count = model.marginals(), np.asarray(model.count)
        name = next(iter(marginals)) if parameter is None else parameter
        if name not in marginals:
            raise ValueError(f"parameter must be one of {listed([*marginals])}, but is {name!r}")
        d = marginals[name]
        if len(d.batch_shape) > 1:
            member, term = np.indices(d.batch_shape).reshape(2, -1)
            terms = KeyColumn("term", "strings", list(model._terms(names)) if len(keys) else [])
            keys, count = Keys((*keys.take(member).columns, terms.take(term))), count[member]
        return cls(name, keys, count, flattened(d))

    def _require_quantiles(self, **numbers: Any) -> None:
        if not isinstance(self.posterior, Univariate):
            kind = type(self.posterior).__name__
            raise TypeError(f"the posterior of {self.name} is a {kind}, which has no quantiles")
        for name, x in numbers.items():
            if np.ndim(x):
                raise ValueError(f"{name} must be one number, but has shape {np.shape(x)}")

    def summary(self, mass: float, hdi: bool, backend: str) -> Frame:
        self._require_quantiles(mass=mass)
        d, ids = distinct(self.posterior, backend)
        low, high = d.hdi(mass) if hdi else d.interval(mass)
        found = {"mean": d.mean, "std": d.std, "median": d.quantile(0.5), "low": low, "high": high}
        columns = {name: np.asarray(x)[ids] for name, x in found.items()}
        return to_frame(self.keys.series(backend) | {"count": self.count} | columns, backend)

    def comparison(
        self, variant: str, baseline: Any, best: str, backend: str, **options: Any
    ) -> Frame:
        """`options` are those of `compare`."""
        self._require_quantiles(mass=options["mass"], rope=options["rope"])
        d, keys = self.posterior, self.keys
        is_baseline = _rows_of(keys.select([variant]), baseline, backend)
        others = [name for name in keys.names if name != variant]
        ids = keys.select(others).factorize(backend) if others else np.zeros(len(keys), np.int32)
        proper = np.asarray(each_member(d, _is_valid, light=True))
        if not proper.all():
            out = keys.take(np.flatnonzero(~proper))
            warn(
                f"compare: {out.some()} take no part, as their posteriors are "
                "improper; give them more rows, or the table a proper prior with `learn_prior`"
            )
        names = *_LIFT, "prob_best", "expected_loss"
        columns = {name: np.full(len(keys), np.nan, self.count.dtype) for name in names}

        against = np.full(ids.max() + 1, -1)
        against[ids[is_baseline & proper]] = np.flatnonzero(is_baseline & proper)
        rows = np.flatnonzero(proper & ~is_baseline & (against[ids] >= 0))
        lift = compare(take(rows, d), take(against[ids[rows]], d), **options)
        for name in _LIFT:
            columns[name][rows] = getattr(lift, name)
        alone = proper & (np.bincount(ids, proper)[ids] == 1)
        columns["prob_best"][alone], columns["expected_loss"][alone] = 1, 0
        for grid, where in _experiments(np.flatnonzero(proper & ~alone), ids):
            variants = take(grid, d)
            for name, decide in ("prob_best", prob_best), ("expected_loss", expected_loss):
                found = np.asarray(decide(variants, where=where, best=best))
                columns[name][grid[where]] = found[where]
        return to_frame(keys.series(backend) | columns, backend)


@jit
def _is_valid(d: Any) -> Any:
    return d._valid()


def _rows_of(variants: Keys, baseline: Any, backend: Any) -> np.ndarray:
    """Which rows of one key column hold this value."""
    (name,), ids = variants.names, variants.factorize(backend)
    distinct = variants.take(first_rows(ids))
    value = baseline.item() if isinstance(baseline, np.number | np.bool_ | np.str_) else baseline
    try:
        given = nw.new_series(name, [value], backend=backend).to_frame()
        (found,) = distinct.find(Keys.read(given, [name])[0], backend)
    except (TypeError, ValueError, OverflowError):  # it is no key, or one of another kind
        found = -1
    if found < 0:
        raise ValueError(
            f"the baseline {baseline!r} is not in the column {name!r}, which has "
            f"{variants.columns[0].kind}: {distinct.some(20)}"
        )
    return ids == found


def _experiments(rows: np.ndarray, ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Grids of rows, an experiment to a line, with masks for the cells that are real.

    The work grows as the square of a grid's width, so only experiments of like sizes share one.
    """
    rows = rows[np.argsort(ids[rows], kind="stable")]
    _, starts, sizes = np.unique(ids[rows], return_index=True, return_counts=True)
    classes = np.ceil(np.log2(np.maximum(sizes, 4)))
    for chosen in classes == np.unique(classes)[:, None]:
        places = np.arange(sizes[chosen].max())
        where = places < sizes[chosen, None]
        yield rows[starts[chosen, None] + places * where], where
