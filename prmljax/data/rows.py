"""A table of observations on the device: which rows count, and sums over them."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from prmljax.data.constraints import Constraint, nonnegative, sample_size
from prmljax.data.inputs import Shape
from prmljax.data.pytree import Pytree, replace
from prmljax.kernels import array_namespace
from prmljax.numerics.elementary import mask_invalid, nan_unless, trailing
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.reductions.sharding import Split
from prmljax.numerics.reductions.summation import sum_rows

T = TypeVar("T")


class Schema(NamedTuple):
    """What a row must hold. Its tests work on NumPy and JAX arrays alike."""

    columns: tuple[tuple[str, Constraint], ...]
    """The name and the range of each column, `x` first."""
    relation: tuple[str, Callable[..., Any]] | None = None
    """A rule that ties `x` to the other columns, in words and as a test."""
    coded: bool = False
    """Whether `x` holds codes of classes, where −1 means missing, as it does for a group."""
    terms: Callable[..., dict[str, Array]] | None = None
    """For a model whose statistics are plain sums, what a row adds to each."""
    optional: "Schema | None" = None
    """The schema of a call that gives one more column."""
    summarised: bool = False
    """Whether a weight is the size of a sample, whose variance is the last column."""
    idle: Callable[..., Any] | None = None
    """A test for rows that carry no information, such as 0 successes in 0 trials."""

    def given(self, columns: tuple) -> "Schema":
        """Return this schema, or its `optional` one if there is a further column."""
        return self.optional if self.optional and len(columns) > len(self.columns) else self

    def lead(self, columns: tuple, weights: Any) -> Shape:
        """Return (rows, *batch). Members that share their rows show only in the weights."""
        lead = columns[0].shape[: columns[0].ndim - self.columns[0][1].ndim]
        if weights is None or weights.ndim != len(lead):
            return lead
        return tuple(theirs if n == 1 else n for n, theirs in zip(lead, weights.shape, strict=True))

    def used(self, columns: tuple, weights: Any) -> tuple:
        """Return the columns with 0 for the variance of a sample of one, which may be NaN."""
        if not self.summarised:
            return columns
        xp = array_namespace(columns[-1], weights)
        return *columns[:-1], xp.where(weights == 1, 0, columns[-1])

    def skipped(self, columns: tuple, weights: Any, omit: bool) -> Any:
        """Return a mask of the rows that have no effect, whatever else they hold."""
        skip = False if weights is None else weights == 0
        skip = skip | self.idle(*columns) if self.idle else skip
        if omit:
            columns = self.used(columns, weights)
            skip = skip | (columns[0] == -1) if self.coded else skip
            for (_, constraint), x in zip(self.columns, columns, strict=True):
                skip = skip | (x != x).any(tuple(range(-constraint.ndim, 0)))
            skip = skip if weights is None else skip | (weights != weights)
        return skip

    def tests(self, columns: tuple, weights: Any) -> list[tuple[int, object, Any]]:
        """Return each (column number, rule, mask of the rows that keep it); weights come last."""
        rules, columns = [rule for _, rule in self.columns], self.used(columns, weights)
        found: list[tuple[int, object, Any]] = [
            (i, rule, rule.contains(x))
            for i, (rule, x) in enumerate(zip(rules, columns, strict=True))
        ]
        if weights is not None:
            rule = sample_size if self.summarised else nonnegative
            found.insert(0, (len(columns), rule, rule.contains(weights)))
        if self.relation:
            found.append((0, self.relation[0], self.relation[1](*columns)))
        return found


class Rows(Pytree):
    """Columns with the row on axis 0, which broadcast against each other; a scalar is shared."""

    columns: tuple[Array, ...]
    weights: Array | None
    ids: Array | None
    schema: Schema = eqx.field(static=True)
    omit: bool = eqx.field(static=True)
    num_groups: int | None = eqx.field(static=True)
    count: Any = None
    """How many rows are real, in a block that was cut from a table. Its ids are then in range."""
    real_groups: Any = None
    """How many groups come before the padding, in such a block."""
    split: Split = eqx.field(static=True, init=False, default=Split())
    """How the rows lie on devices. It is read here, as a trace hides most of it."""

    def __post_init__(self) -> None:
        batch = self.batch_shape if self.num_groups is None else ()
        self.split = Split.of((self.columns, self.weights, self.ids), len(batch))

    @property
    def batch_shape(self) -> Shape:
        """The shape of a sum over the rows."""
        if self.num_groups is not None:
            return (self.num_groups,)
        return self.schema.lead(self.columns, self.weights)[1:]

    def without_padded_groups(self, results: T) -> T:
        """Replace the results of the padding groups, which are NaN, by those of the first group."""
        if self.real_groups is None or self.num_groups is None:
            return results
        real = jnp.arange(self.num_groups, dtype=jnp.int32) < self.real_groups
        return jax.tree.map(lambda x: jnp.where(trailing(real, x.ndim - 1), x, x[:1]), results)

    def recast(self, schema: Schema, *columns: Array) -> "Rows":
        """Return the same rows with other columns. A row that is skipped here gets weight 0."""
        weights = self.weights
        if self.omit or self.schema.idle:
            skip = self.schema.skipped(self.columns, weights, self.omit)
            ones = jnp.ones((), columns[0].dtype)
            weights = jnp.where(skip, 0, ones if weights is None else weights)
        return replace(self, columns=columns, weights=weights, schema=schema)

    def by_shard(self, f: Callable[..., T], merge: Callable[[T, T], T], *table: Any) -> T:
        """Run `f(rows, *table)` on the rows that each device holds, and merge the results."""
        return self.split.reduce(f, merge, replace(self, split=Split()), *table)

    def ids_in_range(self) -> Array:
        ids = self.ids
        if ids is None or self.num_groups is None or self.count is not None:
            return jnp.array(True)
        skip = self.schema.skipped(self.columns, self.weights, self.omit)
        return (skip | ((ids >= -self.omit) & (ids < self.num_groups))).all()

    def sum(
        self,
        term: Callable[..., tuple],
        *table: Array,
        finish: Callable[..., tuple] | None = None,
        scalars: tuple[Array, ...] = (),
    ) -> tuple[Total, ...]:
        """Sum `term(weight, *columns, *table)`, each part of which must be a multiple of `weight`.

        A skipped row comes with weight 0 and harmless values, and a bad one with NaN throughout.
        `table` has an entry for each member of the batch. For the rows of one shard, `finish` and
        `scalars` are as for `sum_rows`.
        """
        schema, omit = self.schema, self.omit

        def masked(rows: tuple, table: tuple, *scalars: Array) -> tuple[Array, ...]:
            columns, weights = rows
            skip = schema.skipped(columns, weights, omit)
            ok = reduce(operator.and_, (kept for *_, kept in schema.tests(columns, weights)))
            columns = schema.used(columns, weights)
            weights = jnp.ones((), columns[0].dtype) if weights is None else weights
            if skip is not False:
                ok, weights = ok | skip, jnp.where(skip, 0, weights)
                columns = tuple(
                    jnp.where(trailing(skip, rule.ndim), rule._inner_point(x), x)
                    for (_, rule), x in zip(schema.columns, columns, strict=True)
                )
            return term(*mask_invalid(ok, (weights, *columns)), *table, *scalars)

        def of_shard(rows: Rows, *table: Array) -> tuple[Total, ...]:
            extent: Any = {"ids": rows.ids, "num_groups": rows.num_groups, "count": rows.count}
            arrays = rows.columns, rows.weights
            return sum_rows(masked, arrays, table, scalars, finish=finish, **extent)

        def merge(first: tuple, second: tuple) -> tuple[Total, ...]:
            return tuple(map(Total.plus, first, second))

        return self.by_shard(of_shard, merge, *table)

    def count_and_sum(self, term: Callable[..., tuple], **options: Any) -> tuple[Total, ...]:
        """Return the total weight, followed by the results of `sum`."""
        if self.ids is None or self.weights is not None:
            return self.sum(lambda w, *columns: (w, *term(w, *columns)), **options)
        count, *sums = self.sum(
            lambda w, *columns: ((w > 0).astype(jnp.int32), *term(w, *columns)), **options
        )
        bad = jnp.isnan(sums[0].value).reshape(len(count.value), -1).any(1)
        return count._replace(value=nan_unless(~bad, count.value)), *sums

    def frequencies(self) -> Array:
        """Return each row's weight, which is 0 for padding and for a row that is skipped."""
        x = self.columns[0]
        skip = jnp.asarray(self.schema.skipped(self.columns, self.weights, self.omit))
        skip = skip if self.ids is None else skip | (self.ids < 0)
        real = len(x) if self.count is None else self.count
        padding = jnp.arange(len(x), dtype=jnp.int32) >= real
        skip |= trailing(padding, len(self.batch_shape)) if self.ids is None else padding
        return jnp.where(skip, 0, jnp.ones((), x.dtype) if self.weights is None else self.weights)
