"""Hold a float64 row of sufficient statistics for each key, in NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.registry import check_parts
from prmljax.data.pytree import replace
from prmljax.data.statistics import CensoredDurations
from prmljax.data.wide import two_parts
from prmljax.numerics.reductions.compensated import Total
from prmljax.tables.keys.keys import Keys
from prmljax.tables.statistics.distinct import distinct_rows
from prmljax.tables.statistics.sums import BUILT_IN_SUMS, NamedArrays, Sums

M = TypeVar("M", bound=ConjugateModel)


def sums_for(model: ConjugateModel) -> Sums:
    """Return how a table sums this model's statistics."""
    return BUILT_IN_SUMS.get(model._stats_type, Sums())


def jax_float() -> np.dtype:
    """Return JAX's default float type, which depends on `jax_enable_x64`."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def _in_two_parts(x: np.ndarray, dtype: np.dtype) -> Total:
    """Return float64 numbers as a value in `dtype` and its rounding error."""
    if dtype == x.dtype:
        return Total(x, np.broadcast_to(0.0, x.shape))  # type: ignore[arg-type]
    return two_parts(x, dtype)


@dataclass(frozen=True, eq=False)
class KeyStatistics:
    """Rows of a model's sufficient statistics, each array of shape (rows, *its own event)."""

    sums: Sums
    arrays: NamedArrays

    @classmethod
    def of_model(cls, model: ConjugateModel) -> Self:
        """Return the statistics of a model that has one batch axis."""
        totals = model._stats.totals().items()
        arrays = {k: np.asarray(t.value, float) + np.asarray(t.error, float) for k, t in totals}
        return cls(sums_for(model), arrays)

    @classmethod
    def from_saved(cls, arrays: NamedArrays, model: ConjugateModel, size: int) -> Self:
        """Return a file's statistics, after checking that they are a model's for `size` keys."""
        empty = cls.of_model(model)
        shapes = {name: x.shape[1:] for name, x in empty.arrays.items()}
        shapes |= {"censored": ()} if "censored" in {*arrays} & {*empty.sums.nonnegative} else {}
        check_parts(type(model), arrays, shapes)
        if any(arrays[name].shape != (size, *event) for name, event in shapes.items()):
            raise ValueError("its keys and its statistics differ in number or in shape")
        return cls(empty.sums, {name: np.asarray(arrays[name], float) for name in shapes})

    def to_model(self, empty: M) -> M:
        """Return a model with these statistics and NumPy leaves, in JAX's present precision.

        Under `jax.enable_x64()` it is exact. `empty` gives the priors and the known parameters. Its
        one batch axis has length 1, or a member for each row.
        """
        dtype, size = jax_float(), len(self)

        def spread(x: Any) -> np.ndarray:
            return np.broadcast_to(np.asarray(x, dtype), (size, *x.shape[1:]))

        totals = {name: _in_two_parts(x, dtype) for name, x in self.arrays.items()}
        censored = self.sums.built_in and "censored" in totals
        stats = (CensoredDurations if censored else empty._stats_type).from_totals(totals)
        return replace(jax.tree.map(spread, replace(empty, _stats=None)), _stats=stats)

    @property
    def count(self) -> np.ndarray:
        return self.arrays["count"]

    def __len__(self) -> int:
        return len(self.count)

    def _with(self, arrays: NamedArrays) -> Self:
        return type(self)(self.sums, arrays)

    def take(self, rows: np.ndarray) -> Self:
        """Return these rows. A negative one, or one past the end, has no data."""
        known = (rows >= 0) & (rows < len(self))
        if known.all():
            return self._with({name: x.take(rows, 0) for name, x in self.arrays.items()})
        arrays = {name: np.zeros((len(rows), *x.shape[1:])) for name, x in self.arrays.items()}
        for name, x in self.arrays.items():
            arrays[name][known] = x[rows[known]]
        return self._with(arrays)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Lay the rows end to end. A statistic that only some parts have is 0 in the others."""
        names = dict.fromkeys(name for part in parts for name in part.arrays)
        columns = {k: [p.arrays.get(k, np.zeros(len(p))) for p in parts] for k in names}
        return parts[0]._with({name: np.concatenate(each) for name, each in columns.items()})

    def pooled(self, ids: np.ndarray, size: int) -> Self:
        """Return `size` rows, each with the data of all the rows here that have its id."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self._with(self.sums.pooled(self.arrays, ids, size))

    def plus(self, other: Self, ids: np.ndarray, size: int) -> Self:
        """Return `size` rows, with the data of each row of `other` added to the row of its id."""
        if not len(self) and len(ids) == size and (ids == np.arange(size)).all():
            return self.concat([self, other])
        touched = np.zeros(size, bool)
        touched[ids] = True
        rows, places = np.flatnonzero(touched), np.empty(size, np.intp)
        places[rows] = np.arange(len(rows))
        both = self.concat([self.take(rows), other])
        return self.replaced(rows, both.pooled(places[np.r_[rows, ids]], len(rows)), size)

    def replaced(self, rows: np.ndarray, changed: Self, size: int) -> Self:
        """Return `size` rows, with `changed` in the place of those at `rows`."""
        whole = self.concat([self, changed.take(np.full(size - len(self), -1))])
        for name, x in changed.arrays.items():
            whole.arrays[name][rows] = x
        return whole

    def scaled(self, factor: np.ndarray | float) -> Self:
        """Multiply the weight of every observation by one factor, or by one for each row."""
        averages = ("mean",) if self.sums.built_in else ()
        return self._with(
            {k: x if k in averages else (x.T * factor).T for k, x in self.arrays.items()}
        )

    def is_finite(self) -> np.ndarray:
        """Return whether each row is finite throughout."""
        each = [np.isfinite(x).all(tuple(range(1, x.ndim))) for x in self.arrays.values()]
        return np.logical_and.reduce(each)

    def likelihood_arrays(self) -> list[np.ndarray]:
        """Return the statistics that determine each row's likelihood, up to a constant.

        The `count` and the `log_likelihood` of binomial, Poisson or multinomial rows are left out,
        as they affect only the constant.
        """
        arrays = dict(self.arrays)
        if self.sums.built_in and arrays.pop("log_likelihood", None) is not None:
            del arrays["count"]
        return list(arrays.values())

    def has_data(self) -> np.ndarray:
        """Return whether each row's likelihood is informative. That of 0 trials is not."""
        each = [(x != 0).any(tuple(range(1, x.ndim))) for x in self.likelihood_arrays()]
        return np.logical_or.reduce(each) & (self.count > 0)

    def distinct(self, *extra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a row for each distinct likelihood, and each row's index among those.

        `extra` are further arrays of shape (rows, ...) that must be equal too.
        """
        return distinct_rows([*self.likelihood_arrays(), *extra])


class KeyedSums(NamedTuple):
    """Keys with a row of statistics for each. A key may come more than once."""

    keys: Keys
    statistics: KeyStatistics
    backend: str
    """The library that matches these keys with others, and that results come in."""

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        """Merge the statistics of equal keys, so that each key comes once."""
        backend = parts[-1].backend
        keys, ids = Keys.concat([part.keys for part in parts], backend).distinct(backend)
        stats = KeyStatistics.concat([part.statistics for part in parts])
        return cls(keys, stats.pooled(ids, len(keys)), backend)

    def take(self, rows: np.ndarray) -> Self:
        return self._replace(keys=self.keys.take(rows), statistics=self.statistics.take(rows))

    def sorted(self) -> Self:
        """Return the rows in the order of their keys' values."""
        return self.take(self.keys.sort_order(self.backend))
