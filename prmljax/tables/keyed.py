"""A conjugate model with one member for each key of a data frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.registry import check_parts, register
from prmljax.data.inputs import Numbers
from prmljax.data.pytree import assemble
from prmljax.kernels import require_concrete
from prmljax.tables import predictions, saving
from prmljax.tables.batches import on_device
from prmljax.tables.frames import Frame, quoted_list, read_backend, read_by, read_names, to_frame
from prmljax.tables.matching import factors_for
from prmljax.tables.readouts import display
from prmljax.tables.readouts.readout import RESULT_COLUMNS
from prmljax.tables.state import TableState
from prmljax.tables.statistics.key_statistics import jax_float
from prmljax.tables.summing.arguments import read_classes
from prmljax.tables.summing.grouping import group_and_sum

Columns = str | Sequence[str]


@register("KeyedModel")
@final
@dataclass(frozen=True, eq=False, init=False, repr=False)
class KeyedModel:
    """An immutable table of keys, with one member of a conjugate model for each.

    It holds a float64 row of statistics for each key, on the host, so it is no pytree; its `model`
    is. Rows are grouped and summed where they lie: in pandas, Polars, Arrow, DuckDB, Spark or a
    warehouse behind Ibis. Results come in the library of the frame that it was last given.

    The manual's page "Keyed tables" has the rules for keys and rows.

    Args:
        model: The prior and the likelihood: a conjugate model with no batch and no data.
        by: The name of the key column, or a list of them. With `[]`, the table is one member.
            Keys are text, numbers, booleans, dates, times or UUIDs, and are compared by value.
        classes: For an outcome that is a label, the labels of 0, 1 and so on, as in
            `["no", "yes"]`.

    >>> import pandas as pd
    >>> visits = pd.DataFrame({"page": ["home", "shop", "home"], "clicked": [1, 0, 1]})
    >>> pj.KeyedModel(pj.BernoulliModel(pj.Beta(1.0, 1.0)), by="page").update(visits, "clicked")
    KeyedModel of BernoulliModel with 2 keys: probability
    page  count    mean     std
    home      2    0.75  0.1936
    shop      1  0.3333  0.2357
    """

    _state: TableState

    def __init__(
        self, model: ConjugateModel, by: Columns, *, classes: Sequence[Any] | None = None
    ) -> None:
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
        names = read_by(by)
        for name in names:
            if name in RESULT_COLUMNS:
                raise ValueError(f"a key cannot be called {name!r}, as a column of the results is")
        vars(self)["_state"] = TableState.start(model, names, read_classes(model, classes))

    def __len__(self) -> int:
        return len(self._state.keys)

    @property
    def keys(self) -> Frame:
        """A frame of the keys, with a row for each member of `model`."""
        return to_frame(self._state.keys.series(self._state.backend), self._state.backend)

    @property
    def model(self) -> Any:
        """The batched model, in JAX's precision, whose members are in the order of `keys`."""
        made = vars(self).setdefault("_models", {})
        if (dtype := jax_float()) not in made:
            made[dtype] = on_device(self._state.priors.model(self._state.sums))
        return made[dtype]

    def update(
        self,
        frame: Frame,
        x: Columns,
        *,
        weights: str | float | None = None,
        missing: str = "raise",
        **columns: Columns | float,
    ) -> "KeyedModel":
        """Return a table that has also seen these rows.

        New keys go at the end: as they first appear, or sorted if the frame is lazy.

        Args:
            frame: The rows, with the key columns among their own. A lazy frame is summed by its
                own engine, which sends back a row for each key.
            x: The column of observations, or several columns for vector data.
            weights: A column of non-negative frequencies, or one number.
            missing: `"raise"` refuses a row with a null key or value, and `"omit"` skips it.
                `"keep"` makes null a key, and skips null values.
            **columns: The other arguments of the model's `update`, each a column's name or a
                number, as in `total_count="trials"`. Features are a list of names.

        Returns:
            The new table. This one is unchanged.
        """
        state = self._state
        call = state.read_call(x=x, weights=weights, missing=missing, **columns)
        sums = group_and_sum(frame, state.keys.names, call)
        return table_of(state.with_attributes_from(frame, sums.backend).plus(sums, call.layout))

    def remove(
        self,
        frame: Frame,
        x: Columns,
        *,
        weights: str | float | None = None,
        missing: str = "raise",
        **columns: Columns | float,
    ) -> "KeyedModel":
        """Return a table without rows that it was given before, as for a correction or a window.

        The arguments are those of `update`. Rows that cannot have been there are refused. A key
        that loses its last row stays, and is exactly empty.

        >>> import pandas as pd
        >>> sales = pd.DataFrame({"shop": "a", "amount": [3.0, 5.0, 70.0]})
        >>> table = pj.KeyedModel(pj.NormalModel.noninformative(), "shop").update(sales, "amount")
        >>> table.remove(sales[2:], "amount").totals()
          shop  count  mean  scatter
        0    a    2.0   4.0      2.0
        """
        call = self._state.read_call(x=x, weights=weights, missing=missing, **columns)
        return table_of(self._state.minus(group_and_sum(frame, self._state.keys.names, call)))

    def lookup(self, frame: Frame) -> Any:
        """Return a plain model with one member for each row of a frame that has the key columns.

        A key that the table lacks has no data, and the prior that a new key would get.
        """
        return on_device(self._state.priors.model(*self._state.look_up(frame)))

    def drop(self, frame: Frame) -> "KeyedModel":
        """Return a table without a frame's keys.

        A frame that has only some of the key columns, and no other column, drops all that match.
        """
        return table_of(self._state.without_keys(frame))

    def merge(self, other: "KeyedModel") -> "KeyedModel":
        """Return the data of both tables under this one's priors, with keys and columns aligned.

        Their models must have the same known parameters.
        """
        if not isinstance(other, KeyedModel):
            raise TypeError(f"cannot merge a {type(other).__name__} into a KeyedModel")
        return table_of(self._state.merged(other._state))

    def discount(self, factor: Numbers) -> "KeyedModel":
        """Multiply the weight of every row so far by a factor in [0, 1], or by one for each key.

        Args:
            factor: One number; an array in the order of `keys`; a pandas Series whose index holds
                the keys; or a frame of key columns and one other.

        Returns:
            The new table.
        """
        statistics = self._state.statistics.scaled(factors_for(self._state.keys, factor))
        return table_of(replace(self._state, statistics=statistics))

    def totals(self, *, backend: Any = None) -> Frame:
        """Return a frame of the keys and their statistics, such as `successes` and `trials`."""
        state, backend = self._state, self._library(backend)
        named = state.keys.series(backend)
        columns = display.total_columns(state.statistics, state.layout)
        own = {f"total_{name}" if name in named else name: x for name, x in columns.items()}
        return to_frame(named | own, backend)

    def learn_prior(
        self,
        *,
        within: Columns | None = None,
        features: Columns | None = None,
        attributes: Frame = None,
        num_components: int | None = None,
        min_keys: int = 10,
    ) -> "KeyedModel":
        """Return the same data under a prior that is learned from the keys, as by `partial_pool`.

        The prior's own uncertainty is in every later result. Keys that come later get that prior
        too, and their own data can overrule it.

        Args:
            within: Columns, for each value of which a prior is learned: a segment's.
            features: Numeric columns, in which the prior's centre is linear on the link scale.
            attributes: A frame with key columns and others that describe each key, which `within`
                and `features` may name. A later key that it lacks takes them from the frame that
                brings it, and gets the overall prior if that has none.
            num_components: Makes each prior a mixture of this many.
            min_keys: A segment with fewer keys that have data gets the prior learned from all. So
                does a new segment.

        Returns:
            A new table, whose `priors()` lists what was learned.
        """
        from prmljax.tables.priors.learning import learn_priors

        priors = learn_priors(
            self._state.priors.first_model,
            self._state.sums,
            within=within,
            features=features,
            attributes=attributes,
            num_components=num_components,
            min_keys=min_keys,
        )
        return table_of(replace(self._state, priors=priors))

    def priors(self, *, backend: Any = None) -> Frame:
        """Return the parameters of a new key's prior, with a row for each segment and component.

        After `learn_prior(within=...)`, `pooled` marks the segments with no prior of their own.
        Each feature has a column for its slope, and the parameters are then at the features' mean.
        """
        return self._state.priors.to_frame(self._state.keys, self._library(backend))

    def _library(self, backend: Any) -> str:
        """Return the library for a result: the one asked for, or else the table's."""
        return self._state.backend if backend is None else read_backend(backend)

    def summary(
        self,
        mass: float = 0.95,
        *,
        parameter: str | None = None,
        hdi: bool = False,
        backend: Any = None,
    ) -> Frame:
        """Return each key's `count`, and its posterior's `mean`, `std`, `median`, `low` and `high`.

        A vector has a row for each entry, named in `term`. An improper posterior gives nulls.

        Args:
            mass: The probability between `low` and `high`.
            parameter: One of the model's `marginals()`; by default the first.
            hdi: Give the shortest interval, and not the central one.
            backend: `"pandas"`, `"polars"` or `"pyarrow"`, for a result in that library.

        Returns:
            A frame with the keys in the table's order.
        """
        backend, readout = self._library(backend), self._state.readout(parameter)
        count = {"count": self._state.statistics.count[readout.source]}
        return to_frame(readout.keys.series(backend) | count | readout.summary(mass, hdi), backend)

    def predict(self, frame: Frame, mass: float = 0.95, **columns: Columns | float) -> Frame:
        """Summarise the predictive distribution of a new observation for each row of a frame.

        A vector or a class has a row for each entry, named in `term`.

        Args:
            frame: Rows with the key columns. A key that the table lacks has only its prior.
            mass: The probability between `low` and `high`.
            **columns: The arguments of the model's `predictive`, by name as in `update`.

        Returns:
            A frame of the keys, `mean`, `std`, `median`, `low` and `high`, in the frame's library.

        >>> import pandas as pd
        >>> days = pd.DataFrame({"shop": ["a", "b"], "orders": [29, 9], "visits": [98, 98]})
        >>> table = pj.KeyedModel(pj.BinomialModel(pj.Beta(1.0, 1.0)), "shop")
        >>> table = table.update(days, "orders", total_count="visits")
        >>> table.predict(days, total_count=50).round(2)
          shop  mean   std  median  low  high
        0    a  15.0  3.95    15.0  8.0  23.0
        1    b   5.0  2.59     5.0  1.0  11.0
        """
        return predictions.predict(self._state, frame, mass, columns)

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
        experiment's variants. One whose posterior is improper, or has no mean, takes no part,
        with a warning.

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
        from prmljax.tables.readouts.comparisons import compare_variants

        (name,), by = read_names("variant", [variant]), self._state.keys.names
        if name not in by:
            raise ValueError(f"variant must be among the keys {quoted_list(by)}, but is {name!r}")
        options = {"mass": mass, "relative": relative, "rope": rope}
        backend, readout = self._library(backend), self._state.readout(parameter)
        columns = compare_variants(readout, name, baseline, best, backend, **options)
        return to_frame(readout.keys.series(backend) | columns, backend)

    def __repr__(self) -> str:
        state = self._state
        head = state.take(np.arange(min(len(self), display.ROWS))).readout()
        return display.table_text(type(state.empty_model).__name__, head, state.statistics.count)

    def _saved_parts(self) -> dict[str, Any]:
        return saving.to_parts(self._state)

    @classmethod
    def _from_saved(cls, parts: dict[str, Any]) -> "KeyedModel":
        check_parts(cls, parts, saving.PARTS)
        return table_of(saving.from_parts(parts))


def state_of(table: KeyedModel) -> TableState:
    """Return what a table holds, for streams and plots."""
    return table._state


def table_of(state: TableState) -> KeyedModel:
    return assemble(KeyedModel, _state=state)
