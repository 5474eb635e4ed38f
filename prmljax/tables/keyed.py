"""A conjugate model with one member for each key of a data frame."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, final

import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.registry import check_parts, register
from prmljax.data.inputs import Numbers, require_concrete
from prmljax.data.pytree import assemble, replace
from prmljax.tables import text
from prmljax.tables.frames import Frame, listed, read_backend, read_frame, read_names, to_frame
from prmljax.tables.keys import Keys, at_rows
from prmljax.tables.members import arranged, take
from prmljax.tables.priors import Priors
from prmljax.tables.readouts import RESULT_COLUMNS, Readout
from prmljax.tables.rows import KeyedRows, Names, vector_arguments

Columns = str | Sequence[str]


@register("KeyedModel")
@final
@dataclass(frozen=True, eq=False, init=False, repr=False)
class KeyedModel:
    """An immutable table of keys, with one member of a conjugate model for each.

    It reads frames of pandas, Polars and Arrow, and gives results in the library of the frame
    that it was last given. Its keys stay on the host, so it is no pytree; its `model` is.

    The manual's page "Keyed tables" has the rules for keys and rows.

    Args:
        model: The prior and the likelihood: a conjugate model with no batch and no data.
        by: The name of the key column, or a list of them. Keys are strings, integers, booleans,
            dates, times or categories, and are compared by value.

    >>> import pandas as pd
    >>> visits = pd.DataFrame({"page": ["home", "shop", "home"], "clicked": [1, 0, 1]})
    >>> pj.KeyedModel(pj.BernoulliModel(pj.Beta(1.0, 1.0)), by="page").update(visits, "clicked")
    KeyedModel of BernoulliModel with 2 keys: probability
    page  count    mean     std
    home      2    0.75  0.1936
    shop      1  0.3333  0.2357
    """

    model: Any
    """The batched model, whose members are in the order of `keys`."""
    _keys: Keys
    _priors: Priors
    _names: Names
    _backend: str

    def __init__(self, model: ConjugateModel, by: Columns) -> None:
        if not isinstance(model, ConjugateModel):
            kind = "a class" if isinstance(model, type) else f"a {type(model).__name__}"
            raise TypeError(
                f"model must be a conjugate model, as in `pj.NormalModel.noninformative()`, "
                f"not {kind}"
            )
        require_concrete("make a KeyedModel of", model)
        if model.batch_shape or np.asarray(model.count) != 0:
            has = f"the batch shape {model.batch_shape}" if model.batch_shape else "data already"
            raise ValueError(f"model must have no batch and no data, but has {has}")
        names = read_names("by", by)
        for name in RESULT_COLUMNS.intersection(names):
            raise ValueError(f"a key cannot be called {name!r}, as a column of the results is")
        priors = Priors(model.broadcast_to(1))
        own = {"_keys": Keys.empty(names), "_priors": priors, "_names": {}, "_backend": "pandas"}
        vars(self).update(own, model=model.broadcast_to(1)[:0])

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def keys(self) -> Frame:
        """A frame of the keys, with a row for each member of `model`."""
        return to_frame(self._keys.series(self._backend), self._backend)

    def update(
        self,
        frame: Frame,
        x: Columns,
        *,
        weights: str | float | None = None,
        missing: str = "raise",
        **columns: Columns | float,
    ) -> Self:
        """A new table that has also seen these rows. New keys go at the end, as they first appear.

        Args:
            frame: The rows, with the key columns among their own.
            x: The column of observations, or several columns for vector data.
            weights: A column of non-negative frequencies, or one number.
            missing: `"omit"` skips rows with a null key or value, and `"raise"` refuses them.
            **columns: The other arguments of the model's `update`, each a column's name or a
                number, as in `total_count="trials"`. Features are a list of names.

        Returns:
            The new table. This one is unchanged.
        """
        rows = self._read(frame, x=x, weights=weights, missing=missing, **columns)
        with rows.naming_columns():
            return self._plus(rows)

    def _read(self, frame: Frame, **call: Any) -> KeyedRows:
        return KeyedRows.read(frame, self._keys.names, self.model, self._names, **call)

    def _plus(self, rows: KeyedRows) -> Self:
        table, ids = self._with_keys(rows.keys, rows.backend)
        groups = at_rows(ids, rows.present)
        model = table.model.update(**rows.arguments, groups=groups, num_groups=len(table))
        names = {k: rows.names[k] for k in vector_arguments(model) if k in rows.names and len(ids)}
        return replace(table, model=model, _names={**self._names, **names})

    def _with_keys(self, keys: Keys, backend: str) -> tuple[Self, np.ndarray]:
        """With an empty member for each key that is new; and the member for each of `keys`."""
        every, ids = self._keys.union(keys, backend)
        index = np.arange(len(every), dtype=np.int32)
        kinds = self._priors.kinds(every.take(index[len(self) :]), backend)
        index[len(self) :] = -1
        model = arranged(self.model, index, self._priors.blanks, kinds)
        return replace(self, model=model, _keys=every, _backend=backend), ids

    def lookup(self, frame: Frame) -> Any:
        """A plain model with one member for each row of a frame that has the key columns.

        A key that is unknown or null has no data, and the prior that a new key would get.
        """
        rows = read_frame(frame)
        keys, present = Keys.read(rows, self._keys.names)
        index = at_rows(self._keys.find(keys, rows.implementation.value), present)
        kinds = self._priors.kinds_of_rows(rows)[index < 0]
        return arranged(self.model, index, self._priors.blanks, kinds)

    def drop(self, frame: Frame) -> Self:
        """Without a frame's keys. If it has only some key columns, without all that match them."""
        rows, by = read_frame(frame), self._keys.names
        names, backend = [name for name in by if name in rows.columns], rows.implementation.value
        if not names:
            raise ValueError(
                f"the frame has none of the key columns {listed(by)}; it has {listed(rows.columns)}"
            )
        both = Keys.concat([self._keys.select(names), Keys.read(rows, names)[0]], backend)
        own, given = np.split(both.factorize(backend), [len(self)])
        return replace(self._at(np.flatnonzero(~np.isin(own, given))), _backend=backend)

    def _at(self, index: np.ndarray) -> Self:
        return replace(self, model=take(index, self.model), _keys=self._keys.take(index))

    def merge(self, other: Self) -> Self:
        """The data of both tables, aligned by key, under this one's priors."""
        if not isinstance(other, KeyedModel):
            raise TypeError(f"cannot merge a {type(other).__name__} into a KeyedModel")
        if set(other._keys.names) != set(self._keys.names):
            both = f"{listed(self._keys.names)} and {listed(other._keys.names)}"
            raise ValueError(f"the tables have different key columns: {both}")
        for name in self._names.keys() & other._names.keys():
            if self._names[name] != other._names[name]:
                both = f"{listed(self._names[name])} and {listed(other._names[name])}"
                raise ValueError(f"the tables have different columns for {name}: {both}")
        table, ids = self._with_keys(other._keys, self._backend if len(self) else other._backend)
        index = np.full(len(table), -1, np.int32)
        index[ids] = np.arange(len(other))
        pooled = np.zeros(len(table) - len(other), np.int32)
        model = table.model.merge(arranged(other.model, index, other._priors.blanks, pooled))
        return replace(table, model=model, _names={**other._names, **self._names})

    def discount(self, factor: Numbers) -> Self:
        """Multiply the weight of every row so far by a factor in [0, 1], or by one for each key."""
        if np.shape(factor) not in ((), (len(self),)):
            shape = np.shape(factor)
            raise ValueError(f"factor must be one number or {len(self)}, but has shape {shape}")
        require_concrete("discount a KeyedModel by", factor)
        return replace(self, model=self.model.discount(factor))

    def learn_prior(
        self,
        *,
        within: Columns | None = None,
        num_components: int | None = None,
        min_keys: int = 10,
    ) -> Self:
        """The same data under the prior that they favour, from `pj.empirical_bayes`.

        Keys that come later get that prior too.

        Args:
            within: Key columns, for each value of which a prior is learned: a segment's.
            num_components: Makes each prior a mixture of this many.
            min_keys: A segment with fewer keys that have data gets the prior learned from all. So
                does a new segment, and with a warning, one whose own prior collapses.

        Returns:
            A new table, whose `priors()` lists what was learned.
        """
        if not isinstance(min_keys, numbers.Integral) or min_keys < 0:
            raise ValueError(f"min_keys must be a number of keys, but is {min_keys!r}")
        segments = None if within is None else self._key_columns("within", within)
        options = self._backend, num_components, min_keys
        priors, model = self._priors.learned(self.model, segments, *options)
        return replace(self, model=model, _priors=priors)

    def _key_columns(self, argument: str, given: Columns) -> Keys:
        names, by = read_names(argument, given), self._keys.names
        for name in (name for name in names if name not in by):
            raise ValueError(f"{argument} must be among the keys {listed(by)}, but is {name!r}")
        return self._keys.select(names)

    def priors(self, *, backend: Any = None) -> Frame:
        """A frame of the prior's parameters, with a row for each segment and component.

        After `learn_prior(within=...)`, `pooled` marks the segments with no prior of their own.
        """
        return self._priors.to_frame(self._keys, self._library(backend))

    def _library(self, backend: Any) -> str:
        return self._backend if backend is None else read_backend(backend)

    def _readout(self, parameter: str | None = None) -> Readout:
        return Readout.of(self.model, self._keys, self._names, parameter)

    def summary(
        self,
        mass: float = 0.95,
        *,
        parameter: str | None = None,
        hdi: bool = False,
        backend: Any = None,
    ) -> Frame:
        """A frame of the keys, `count`, and the posterior's `mean`, `std`, `median`, `low`, `high`.

        A vector has a row for each entry, named in `term`. An improper posterior gives nulls.

        Args:
            mass: The probability between `low` and `high`.
            parameter: One of the model's `marginals()`; by default the first.
            hdi: Give the shortest interval, and not the central one.
            backend: `"pandas"`, `"polars"` or `"pyarrow"`, for a result in that library.

        Returns:
            A frame with the keys in the table's order.
        """
        return self._readout(parameter).summary(mass, hdi, self._library(backend))

    def compare(
        self,
        variant: str,
        baseline: Any,
        *,
        mass: float = 0.95,
        relative: bool = False,
        rope: float = 0,
        best: str = "max",
        parameter: str | None = None,
        backend: Any = None,
    ) -> Frame:
        """Read out experiments, as a frame with a row for each key.

        It has the fields of `pj.compare` against the experiment's baseline, which are null for
        that baseline and where there is none, and `prob_best` and `expected_loss` among the
        experiment's variants. One with an improper posterior takes no part, with a warning.

        Args:
            variant: A key column. The other key columns name the experiment.
            baseline: The value of `variant` that the others are compared with.
            mass: The probability between `low` and `high`.
            relative: Give the lift as a share of the baseline, and not as a difference.
            rope: `prob_equivalent` is the chance of a lift within ± this.
            best: `"max"` or `"min"`, for `prob_best` and `expected_loss`.
            parameter: One of the model's `marginals()`; by default the first.
            backend: `"pandas"`, `"polars"` or `"pyarrow"`, for a result in that library.

        Returns:
            A frame with the keys in the table's order.
        """
        (name,) = self._key_columns("variant", [variant]).names
        options = {"mass": mass, "relative": relative, "rope": rope}
        readout = self._readout(parameter)
        return readout.comparison(name, baseline, best, self._library(backend), **options)

    def __repr__(self) -> str:
        head = self._at(np.arange(min(len(self), text.ROWS)))._readout()
        count = f"{len(self):,} key{'s' * (len(self) != 1)}"
        title = f"KeyedModel of {type(self.model).__name__} with {count}: {head.name}"
        more = ["…"] * (max(len(self), len(head.keys)) > text.ROWS)
        return "\n".join([title, *text.lines_of(head), *more])

    def _saved_parts(self) -> dict[str, Any]:
        parts = {
            "model": self.model,
            "keys": self._keys.saved(),
            "blanks": self._priors.blanks,
            "columns": tuple(self._names.items()),
            "backend": self._backend,
        }
        segments = self._priors.segments
        return parts if segments is None else parts | {"segments": segments.saved()}

    @classmethod
    def _from_saved(cls, parts: dict[str, Any]) -> Self:
        check_parts(cls, parts, ["model", "keys", "blanks", "columns", "backend", "segments"])
        model, blanks, keys = parts["model"], parts["blanks"], Keys.from_saved(parts["keys"])
        segments = Keys.from_saved(parts["segments"]) if "segments" in parts else None
        wanted = (len(keys),), (1 + len(segments or ()),), type(model)
        if (model.batch_shape, blanks.batch_shape, type(blanks)) != wanted:
            raise ValueError("its keys and its members differ in number")
        own = {"_names": dict(parts["columns"]), "_backend": read_backend(parts["backend"])}
        return assemble(cls, model=model, _keys=keys, _priors=Priors(blanks, segments), **own)
