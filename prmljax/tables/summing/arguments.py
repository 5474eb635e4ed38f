"""Check the arguments of a table's `update`, and record what later calls must match."""

import inspect
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.data.constraints import Interval, nonnegative
from prmljax.data.inputs import check
from prmljax.data.rows import Schema
from prmljax.kernels import require_concrete
from prmljax.tables.frames import quoted_list, read_names

ColumnNames = Mapping[str, tuple[str, ...]]
"""For each argument, the columns that it was given."""
_NOT_COLUMNS = "groups", "num_groups", "missing", "weights"


def is_scalar(x: Any) -> bool:
    """Return whether an argument is one number, as opposed to the name of a column."""
    return not isinstance(x, str) and (isinstance(x, numbers.Real) or getattr(x, "ndim", 1) == 0)


def vector_arguments(model: ConjugateModel) -> dict[str, int]:
    """Return the arguments of `update` whose rows are vectors, and their lengths."""
    pairs = zip(model._schema.columns, model._column_events, strict=False)
    return {name: event[-1] for (name, _), event in pairs if event}


def require_single_columns(model: ConjugateModel, names: ColumnNames) -> None:
    """Raise if an argument that is not a vector was given several columns."""
    for name, columns in names.items():
        if len(columns) > 1 and name not in vector_arguments(model):
            kind, given = type(model).__name__, quoted_list(columns)
            raise ValueError(f"{name} of {kind} is one column, but was given {given}")


def read_classes(model: ConjugateModel, classes: Any) -> tuple:
    """Return the labels of the outcomes 0, 1 and so on, as Python's strings or integers."""
    if classes is None:
        return ()
    if isinstance(classes, str | set | frozenset | Mapping) or not hasattr(classes, "__len__"):
        raise TypeError(f"classes must be a list of labels, not a {type(classes).__name__}")
    labels = tuple(np.asarray(classes, object).ravel().tolist())
    labels = tuple(x.item() if isinstance(x, np.generic) else x for x in labels)
    if set(map(type, labels)) not in ({str}, {int}, {bool}) or len(set(labels)) < len(labels):
        raise ValueError(
            f"classes must be distinct strings or integers, but are {quoted_list(labels)}"
        )
    rule, kind = model._schema.columns[0][1], type(model).__name__
    if not (isinstance(rule, Interval) and rule.integer and rule.low == 0 and rule.high < np.inf):
        raise ValueError(f"the observations of {kind} are not classes, so it takes no classes=")
    if len(labels) != rule.high + 1:
        raise ValueError(f"this {kind} has {rule.high + 1} classes, not {quoted_list(labels)}")
    return labels


@dataclass(frozen=True)
class ColumnLayout:
    """What a table remembers of its earlier updates, so that later ones mean the same."""

    names: ColumnNames = field(default_factory=dict)
    """The columns of each argument that holds vectors, in the order that they first had."""
    required: tuple[str, ...] = ()
    """Arguments that have a default, but were given something else, such as `exposure`."""
    classes: tuple = ()
    """The labels of the outcomes 0, 1 and so on, if the table was given any."""

    def joined(self, other: Self) -> Self:
        """Return the layout after both sets of updates. This one's order of columns wins."""
        required = tuple(sorted({*self.required, *other.required}))
        return replace(self, names={**other.names, **self.names}, required=required)

    def columns_for(self, argument: str, given: Any) -> tuple[str, ...]:
        """Return the names that an argument was given, a vector's in the table's order."""
        columns = read_names(argument, given)
        if set(earlier := self.names.get(argument, columns)) != set(columns):
            raise ValueError(
                f"{argument} must name the table's columns {quoted_list(earlier)}, "
                f"but names {quoted_list(columns)}"
            )
        return earlier


def require_arguments(whose: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Raise for an argument that is not among the `defaults`, or is left out and has none."""
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"{whose} takes no {min(unknown)}=; it takes {quoted_list([*defaults])}")
    for name, default in defaults.items():
        if default is inspect.Parameter.empty and name not in given:
            raise TypeError(f"{whose} needs {name}=")


def _defaults(model: ConjugateModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the default of each column that `update` takes, after checking the given names."""
    known, kind = inspect.signature(model.update).parameters, type(model).__name__
    for name in "groups", "num_groups":
        if name in given:
            raise TypeError(f"a KeyedModel takes no {name}=, as its key columns give the groups")
    if any(p.kind == p.VAR_KEYWORD for p in known.values()):
        defaults = {"x": inspect.Parameter.empty, **model._schema.terms.columns}  # type: ignore[union-attr]
    else:
        defaults = {k: p.default for k, p in known.items() if k not in _NOT_COLUMNS}
    require_arguments(kind, given, defaults | {"weights": None, "missing": None})
    return defaults


@dataclass(frozen=True)
class UpdateCall:
    """One call of `update` or `remove`, checked as far as it can be without the frame."""

    model: ConjugateModel
    """The table's model, with no batch and no data."""
    schema: Schema
    names: ColumnNames
    """The arguments that name columns."""
    numbers: Mapping[str, float]
    """The arguments that hold one number for all the rows."""
    missing: str
    layout: ColumnLayout
    """The layout that the table will have after this call."""

    @classmethod
    def read(
        cls, model: ConjugateModel, layout: ColumnLayout, missing: str = "raise", **call: Any
    ) -> Self:
        """Check the arguments against the model's own `update`, and the table's `layout`."""
        if missing not in ("raise", "omit", "keep"):
            raise ValueError(f"missing must be 'raise', 'omit' or 'keep', but is {missing!r}")
        given = {k: x for k, x in call.items() if x is not None or k == "x"}
        require_concrete("update a KeyedModel with", given)
        defaults, schema = _defaults(model, given), model._schema
        for name in layout.required:
            if name not in given:
                raise ValueError(
                    f"this table was given {name} before, so it needs {name}= now; if these rows "
                    f"have none, say so with {name}={defaults[name] or 0}"
                )
        if schema.optional and schema.optional.columns[-1][0] in given:
            schema = schema.optional
        if schema.summarised and "weights" not in given:
            raise TypeError("sample_variance needs weights, the size of each row's sample")
        values = {name: defaults[name] for name, _ in schema.columns} | given
        plain = {k: float(x) for k, x in values.items() if k != "x" and is_scalar(x)}
        names = {k: layout.columns_for(k, x) for k, x in values.items() if k not in plain}
        require_single_columns(model, names)
        for name, rule in (*schema.columns, ("weights", nonnegative)):
            if name in plain:
                check(name, np.asarray(plain[name]), rule, values[name])
        optional = (k for k, x in defaults.items() if x is not inspect.Parameter.empty)
        required = [k for k in optional if k in given and plain.get(k) != (defaults[k] or 0)]
        # Single observations may follow summarised rows, so `sample_variance` stays optional.
        required = [] if schema.summarised else required
        own = ColumnLayout(
            {k: names[k] for k in vector_arguments(model) if k in names}, tuple(required)
        )
        return cls(model, schema, names, plain, missing, layout.joined(own))

    @property
    def omit(self) -> bool:
        """Whether rows with a null value are skipped."""
        return self.missing != "raise"

    @property
    def weighted(self) -> bool:
        return "weights" in self.names or "weights" in self.numbers

    @property
    def columns(self) -> list[str]:
        return [name for each in self.names.values() for name in each]

    def require_length(self, argument: str) -> None:
        """Raise unless a vector argument names one column for each of its entries."""
        size, columns = vector_arguments(self.model)[argument], self.names[argument]
        if size != len(columns):
            needed = f"{size} column{'s' * (size > 1)}"
            raise ValueError(f"{argument} needs {needed}, but names {quoted_list(columns)}")


def name_columns(columns: Sequence[str]) -> str:
    """Write "the column 'a'" or "the columns 'a', 'b'", for a message."""
    return f"the column{'s' * (len(columns) > 1)} {quoted_list(columns)}"
