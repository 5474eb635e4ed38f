"""Express the columns of a call of `update`, and the rules for its rows, in Narwhals."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.data.constraints import Each, nonnegative, sample_size
from prmljax.data.inputs import OMIT_HINT
from prmljax.tables.frames import collect, holds_numbers, quoted_list, renamed, totals_column
from prmljax.tables.keys.keys import Keys
from prmljax.tables.statistics.key_statistics import sums_for
from prmljax.tables.statistics.sums import BinarySums, ClassSums
from prmljax.tables.summing.arguments import UpdateCall, name_columns, vector_arguments

_LABEL_TYPES: dict[type, Any] = {str: nw.String, int: nw.Int64, bool: nw.Boolean}


class Rule(NamedTuple):
    """A rule that every row must keep."""

    words: str
    """The start of the error message, such as "the column 'x' must be 0 or 1"."""
    kept: nw.Expr
    """It is true in a row that keeps the rule, and false or null in any other."""
    hint: str = ""
    """The end of the message, for a rule against missing values."""
    implied: bool = False
    """Whether the other rules break wherever this one does, so that it only serves a message."""


def key_example(keys: Keys, row: int) -> str:
    """Write ", as for the key ..." for a message, or nothing if there is no key column."""
    return f", as for the key {keys.label(row)!r}" if keys.columns else ""


def _within(x: nw.Expr, dtype: Any, rule: Any) -> Iterator[nw.Expr]:
    """Yield the tests of an `Interval` that a column's type does not already settle."""
    if dtype == nw.Boolean and rule.contains(np.array([0.0, 1.0])).all():
        return
    if dtype.is_float():
        yield x.is_finite()
    if rule.low > -math.inf:
        yield x >= float(rule.low) if rule.closed[0] else x > float(rule.low)
    if rule.high < math.inf:
        yield x <= float(rule.high) if rule.closed[1] else x < float(rule.high)
    if rule.integer and not dtype.is_integer():
        small = nw.when(x.abs() < 2.0**53).then(x).otherwise(0.0)  # Ibis floors to an integer
        yield small == small.floor()


def _every(tests: Sequence[nw.Expr]) -> nw.Expr:
    """Return an expression that is true where all the tests are, and never null."""
    return reduce(operator.and_, tests).fill_null(False)


class LazyRows:
    """The rows of a lazy frame, as one call reads them.

    `selected` gives them names of our own, to which `keys`, `columns` and `weights` refer. If they
    are `masked`, every value of a row that is skipped or bad is null, so no sum sees it.
    """

    def __init__(self, frame: nw.LazyFrame, by: Sequence[str], call: UpdateCall) -> None:
        self.frame, self.by, self.call = frame, tuple(by), call
        self.dtypes = frame.collect_schema()
        keys = list(map(nw.col, by)) or [nw.lit(0, nw.Int32())]  # with none, a constant is the key
        self.keys = {f"key_{i}": x for i, x in enumerate(keys)}
        self.values: dict[str, nw.Expr] = {}
        self.rules: list[Rule] = []
        self.skips: list[nw.Expr] = []
        schema, sums = call.schema, sums_for(call.model)
        self.by_class = isinstance(sums, ClassSums) or bool(call.layout.classes)
        # Polars sums a NaN without raising, and takes longer to mask a column than to sum it.
        plain = not (call.omit or call.weighted or self.by_class)
        self.masked = not (plain and frame.implementation.is_polars())
        self.sums_booleans = not self.masked and isinstance(sums, BinarySums)
        self.weights = None
        if call.weighted:
            self.weights = self._read("weights", sample_size if schema.summarised else nonnegative)
            self.skips.append(self.values["weights"] == 0)
        self.columns = [self._read(name, rule) for name, rule in schema.columns]
        if schema.relation:
            kept = schema.relation[1](*(self.values[name] for name, _ in schema.columns))
            self.rules.append(
                Rule(f"{name_columns(call.names['x'])} must be {schema.relation[0]}", kept)
            )
        if schema.coded and call.omit and not call.layout.classes:
            self.skips.append(self.values["x"] == -1)

    def _read(self, argument: str, rule: Any) -> Any:
        """Record an argument's values and rules, and return its column or columns."""
        if argument in self.call.numbers:
            self.values[argument] = x = nw.lit(self.call.numbers[argument], nw.Float64())
            if not rule.contains(np.asarray(self.call.numbers[argument])):
                self.rules.append(Rule(f"{argument} must be {rule}", x != x))
            return nw.col(argument)
        if argument not in vector_arguments(self.call.model):
            return self._read_column(argument, self.call.names[argument][0], rule)
        self.call.require_length(argument)
        names, rule = self.call.names[argument], rule.base if isinstance(rule, Each) else rule
        return [self._read_column(f"{argument}_{i}", name, rule) for i, name in enumerate(names)]

    def _read_column(self, alias: str, name: str, rule: Any) -> nw.Expr:
        """Record one column under the name `alias` with its rules, and return that name."""
        dtype, classes = self.dtypes[name], self.call.layout.classes if alias == "x" else ()
        text = bool(classes) and isinstance(classes[0], str)
        if not text and not holds_numbers(dtype):
            cure = "cast it, or if it holds labels, give the table `classes`"
            raise ValueError(f"the column {name!r} must hold numbers, but holds {dtype}; {cure}")
        x = nw.col(name).cast(nw.String if text else nw.Float64)
        if alias == "sample_variance":  # that of a sample of one is not read
            x = nw.when(self.values["weights"] == 1).then(0.0).otherwise(x)
        gap = nw.col(name).is_null()
        gap = gap | x.is_nan() if dtype.is_float() and not text else gap
        if classes:
            tests = [x.is_in(classes if text else list(map(float, classes)))]
            rule = f"one of {quoted_list(classes)}"
            x = nw.when(tests[0]).then(nw.col(name).cast(_LABEL_TYPES[type(classes[0])]))
        else:
            tests = list(_within(x, dtype, rule))
        self.values[alias] = nw.col(name) if self.sums_booleans and dtype == nw.Boolean else x
        if self.call.omit:
            self.skips.append(gap)
        words = f"the column {name!r} must be {rule}"
        self.rules.append(Rule(words, ~gap, OMIT_HINT, implied=bool(tests)))
        self.rules += [Rule(words, test) for test in tests]
        return nw.col(alias)

    def _skipped(self) -> nw.Expr:
        return reduce(operator.or_, self.skips).fill_null(False)

    def selected(self, **more: nw.Expr) -> nw.LazyFrame:
        """Return the keys, the values and `more`; and `bad`, if some rows may be skipped."""
        good = _every([rule.kept for rule in self.rules if not rule.implied])
        if not self.masked:
            return self.frame.select(**self.keys, **self.values, **more, bad=~good)
        if self.skips:
            more["bad"] = (~good & ~self._skipped()).cast(nw.Int32)
            good &= ~self._skipped()
        values = {name: nw.when(good).then(x) for name, x in self.values.items()}
        return self.frame.select(**self.keys, **values, **more)

    def counts(self) -> dict[str, nw.Expr]:
        """Return the aggregates `count`, the weight of the good rows, and `bad`."""
        if not self.masked:
            return {"count": nw.len(), "bad": nw.col("bad").sum()}
        first = nw.col(next(iter(self.values)))
        count = first.count() if self.weights is None else self.weights.sum()
        return {"count": count, "bad": nw.col("bad").sum() if self.skips else nw.len() - count}

    def error(self, some_key: str) -> ValueError:
        """Return the error for bad rows. A second query finds which rule they break."""
        broken = [~_every([rule.kept]) for rule in self.rules]
        broken = [x & ~self._skipped() for x in broken] if self.skips else broken
        flags = {f"rule_{i}": x.cast(nw.Int32) for i, x in enumerate(broken)}
        frame = self.frame.select(**self.keys, **flags)
        found = collect(frame.group_by(*self.keys).agg(nw.col(*flags).sum()))
        keep = self.call.missing == "keep"
        keys, present = Keys.read(renamed(found, [*self.keys], self.by), self.by, keep_nulls=keep)
        for name, rule in zip(flags, self.rules, strict=True):
            counts = totals_column(found, name)[present]
            if total := int(counts.sum()):
                rows = f"{total:,} rows are" if total > 1 else "1 row is"
                what, key = "null or NaN" if rule.hint else "not", int(counts.argmax())
                return ValueError(
                    f"{rule.words}, but {rows} {what}{key_example(keys, key)}{rule.hint}"
                )
        return ValueError(f"{name_columns(self.call.columns)} had bad rows{some_key}")
