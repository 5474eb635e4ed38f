"""Read rows for a model, and add their statistics to its own."""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.state import ModelState
from prmljax.core.batched import dtype_of, each_member
from prmljax.data.accumulator import Accumulator, statistics_of
from prmljax.data.inputs import Numbers, Shape, as_array, batch_of, cast, common_shape, omits
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows, Schema
from prmljax.data.statistics import Statistics
from prmljax.data.table import Table
from prmljax.data.verification import verify
from prmljax.data.wide import holds_counts, is_large, remainder
from prmljax.kernels import (
    Operand,
    array_namespace,
    broadcast_batch,
    extend_axis,
    if_concrete,
    jit,
    map_members,
)
from prmljax.numerics.reductions.sharding import may_be_sharded, sharded_alike

M = TypeVar("M", bound=ModelState)
_is_all = if_concrete(np.ndarray.all)


def read_table(
    model: ModelState,
    columns: tuple,
    weights: Numbers,
    groups: Numbers,
    num_groups: int | None,
    missing: str,
) -> Table:
    """Return the arguments of `update` as a table, after checking their shapes but no values."""
    table = Table.read(
        model._schema,
        columns,
        events=model._column_events,
        batch=model.batch_shape,
        dtypes=(dtype_of(model),),
        weights=weights,
        groups=groups,
        num_groups=num_groups,
        missing=missing,
        for_one="; for a single observation use `observe`",
    )
    if table.ids is None:
        common_shape(model=model.batch_shape, data=table.batch_shape)
    return table


def accumulator_for(model: ModelState, table: Table, place: Any) -> Accumulator:
    """Return an accumulator of the model's statistics, for tables that are laid out as this one."""
    return Accumulator(model._stats_type, model._events, table, place)


def plus_groups(model: M, stats: Statistics, grouped: bool) -> M:
    """Return the model with these statistics added. If `grouped`, they may be of fewer members."""
    own, wanted = stats.count.value.shape, model.batch_shape[-1:]
    if grouped and wanted > own:
        stats = extend_axis(stats, 0, wanted[0], "constant")
    batch = stats.count.value.shape
    if _can_adopt(model, stats):  # which saves compiling a merge
        return replace(broadcast_batch(replace(model, _stats=None), (), batch), _stats=stats)
    return each_member(model, _plus_statistics, (stats, batch), light=True)


def _can_adopt(model: ModelState, stats: Statistics) -> bool:
    """Return whether the model is empty, and can take these statistics with no change of place."""
    if model.batch_shape or not isinstance(stats, type(model._stats)):
        return False
    placed = may_be_sharded(stats.count.value) or _is_committed((model, stats))
    return not placed and bool(_is_zero(model._stats))


@if_concrete
def _is_committed(tree: Any) -> bool:
    return any(getattr(x, "committed", False) for x in jax.tree.leaves(tree))


@if_concrete
def _is_zero(tree: Any) -> bool:
    return not any(np.asarray(x).any() for x in jax.tree.leaves(tree))


@jit
def _plus_statistics(model: ModelState, stats: Statistics) -> Any:
    own = stats.count.value.shape
    batch = np.broadcast_shapes(model.batch_shape, own)
    model = model.broadcast_to(batch)
    stats = jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[len(own) :]), stats)
    model, stats = sharded_alike((model, stats), len(batch))
    return replace(model, _stats=model._stats.merged(stats))


def plus_row(model: M, columns: tuple, weight: Numbers, missing: str) -> M:
    """Return the model with one more observation of each member."""
    kind, schema, dtype = model._stats_type, model._schema.given(columns), dtype_of(model)
    row = _read_row(model, schema, (*columns, weight))
    counts = [holds_counts(rule) for _, rule in schema.columns] + [True]
    if any(count and is_large(x, dtype) for count, (x, _) in zip(counts, row, strict=True)):
        table = _as_table(model, row, missing)  # which is summed before it is rounded
        verify(table, True, single=True)
        return plus_groups(model, statistics_of(kind, model._events, table), False)
    operands = [(cast(x, dtype), own) for x, own in row]
    operands += [(remainder(x, dtype), own) for x, own in row[: kind.centred]]
    kernel = partial(_observed, kind, schema, omits(missing))
    stats, finite = map_members(kernel, (model._stats, model.batch_shape), *operands, light=True)
    if not _is_all(finite):  # even under a trace, some columns may be checked
        verify(_as_table(model, row, missing), finite.all(), single=True)
    return replace(model, _stats=stats)


def _read_row(model: ModelState, schema: Schema, values: tuple) -> list[Operand]:
    """Return each column of one observation, and then its weight, with its own batch shape."""
    names, batch, row = [name for name, _ in schema.columns] + ["weight"], model.batch_shape, []
    events = dict(zip(names, model._column_events, strict=False))
    for name, value in zip(names, values, strict=True):
        array, event = as_array(name, value), events.get(name, ())
        own = batch_of({name: array}, [event]) if event else array.shape
        if own and own != batch and common_shape(**{name: own}, model=batch) != batch:
            raise ValueError(
                f"{name} has the batch shape {own}, but the model has {batch}; "
                "use `update` for many rows, or `broadcast_to` for a larger batch"
            )
        row.append((array, own))
    return row


def _with_row_axis(x: Any, shape: Shape) -> Any:
    return array_namespace(x).broadcast_to(x, (1, *shape))


def _as_table(model: ModelState, row: list[Operand], missing: str) -> Table:
    """Return one observation as a table of one row, in the model's own float type."""
    batch = model.batch_shape
    *columns, weights = (_with_row_axis(x, batch + x.shape[len(own) :]) for x, own in row)
    table = read_table(model, tuple(columns), weights, None, None, missing)
    return replace(table, dtype=dtype_of(model))


@jit(static_argnums=(0, 1, 2))
def _observed(
    kind: type[Statistics], schema: Schema, omit: bool, earlier: Statistics, *row: Array
) -> tuple[Statistics, Array]:
    """Return the statistics with one more row, and the members for which that row was valid.

    `row` is the columns, the weight, and what the cast left out of each `centred` column.
    """
    batch, ranks = earlier.count.value.shape, [rule.ndim for _, rule in schema.columns] + [0]
    pairs = zip(row, ranks + ranks[: kind.centred], strict=True)
    full = [_with_row_axis(x, batch + x.shape[x.ndim - rank :]) for x, rank in pairs]
    (*columns, weights), remainders = full[: len(ranks)], full[len(ranks) :]
    stats = kind.of(Rows(tuple(columns), weights, None, schema, omit, None))
    stats = stats.shifted(*(x[0] for x in remainders)) if remainders else stats
    earlier, stats = sharded_alike((earlier, stats), len(batch))
    return earlier.merged(stats), stats.is_finite()
