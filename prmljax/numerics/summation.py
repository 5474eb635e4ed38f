"""Accurate sums over the rows of a table, whole or by group, in bounded memory.

Rows are read a block at a time, so no term is ever stored for all of them. A float32
accumulator drifts once it has taken a few thousand rows, so a large group is dealt out over
several accumulators, its slots, which are then added in a compensated tree.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.compensated import Total
from prmljax.numerics.elementary import trailing

MAX_ROWS = 2**31 - 1
_ROWS_PER_SLOT = 256
_CPU_BLOCK, _WIDE_BLOCK = 2**18, 2**23  # numbers in a block

Term = Callable[[Any, Any], tuple[Array, ...]]


def take(table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def _add_at(table: Array, ids: Array, values: Array) -> Array:
    return table.at[ids].add(values, mode="drop", wrap_negative_indices=False)


def _fold(step: Callable, state: Any, rows: Any, width: int | None) -> Any:
    """Run `step(state, block, row numbers, is_new)` over blocks of rows `width` numbers wide.

    The last block overlaps its neighbour, which needs neither padding nor a second kernel;
    `is_new` is false on the overlap. With no width there is one block.
    """
    count = len(jax.tree.leaves(rows)[0])

    def run(numbers: int) -> Any:
        blocks = 1 if width is None else max(1, min(count, -(-count * width // numbers)))
        size = -(-count // blocks)
        index = jnp.arange(size, dtype=jnp.int32)
        if blocks == 1:
            return step(state, rows, index, jnp.ones(size, bool))

        def advance(state: Any, first: Array) -> tuple[Any, None]:
            start = jnp.minimum(first, count - size)
            block = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, start, size) if x.ndim else x, rows
            )
            return step(state, block, start + index, start + index >= first), None

        return lax.scan(advance, state, jnp.arange(0, count, size, dtype=jnp.int32))[0]

    if width is None or count * width <= _CPU_BLOCK:
        return run(_CPU_BLOCK)
    return lax.platform_dependent(cpu=partial(run, _CPU_BLOCK), default=partial(run, _WIDE_BLOCK))


class Groups(NamedTuple):
    """Each row's group, each group's rows, and where each group's slots start."""

    ids: Array
    sizes: Array
    first_slot: Array

    @classmethod
    def of(cls, ids: Array, count: int) -> "Groups":
        """Rows whose id is outside [0, count) belong to no group."""

        def step(sizes: Array, block: Array, _: Array, is_new: Array) -> Array:
            return _add_at(sizes, block, is_new.astype(jnp.int32))

        sizes = _fold(step, jnp.zeros(count, jnp.int32), ids, 1)
        slots = jnp.maximum(-(-sizes // _ROWS_PER_SLOT), 1)
        return cls(ids, sizes, jnp.cumulative_sum(slots, dtype=jnp.int32, include_initial=True))

    @property
    def capacity(self) -> int:
        return len(self.sizes) + len(self.ids) // _ROWS_PER_SLOT

    def slot(self, ids: Array, row: Array, is_new: Array) -> Array:
        def dealt() -> Array:
            # A hash of the row number, so that no period in the data can favour one slot.
            mixed = row.astype(jnp.uint32) * jnp.uint32(0x9E3779B1)
            mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
            first = take(self.first_slot, ids)
            slots = take(self.first_slot, ids + 1) - first
            lane = ((mixed >> 8).astype(jnp.float32) * 2.0**-24) * slots.astype(jnp.float32)
            return first + jnp.minimum(lane.astype(jnp.int32), slots - 1)

        slot = lax.cond(self.first_slot[-1] > len(self.sizes), dealt, lambda: ids)
        return jnp.where(is_new & (ids >= 0) & (ids < len(self.sizes)), slot, self.capacity)

    def collect(self, sums: tuple[Array, ...]) -> tuple[Total, ...]:
        """Add up each group's slots, pairwise."""
        totals = tuple(map(Total.of, sums))
        levels = (len(self.ids) // _ROWS_PER_SLOT).bit_length()
        most = jnp.diff(self.first_slot).max()

        def add_level(totals: tuple, stride: Array, end: Array) -> tuple:
            partner = jnp.arange(self.capacity, dtype=jnp.int32) + stride

            def add(total: Total) -> Total:
                other = Total(*(take(part, partner) for part in total))
                return total.plus(other).where(trailing(partner < end, total[0].ndim - 1), total)

            return tuple(map(add, totals))

        def tree() -> tuple:
            marks = _add_at(jnp.zeros(self.capacity, jnp.int32), self.first_slot[:-1], jnp.int32(1))
            end = take(self.first_slot, jnp.cumsum(marks, dtype=jnp.int32))

            def step(totals: tuple, stride: Array) -> tuple[tuple, None]:
                return lax.cond(
                    stride < most, add_level, lambda t, *_: t, totals, stride, end
                ), None

            return lax.scan(step, totals, 1 << jnp.arange(levels, dtype=jnp.int32))[0]

        if levels:
            totals = lax.cond(most > 1, tree, lambda: totals)
        return jax.tree.map(lambda x: take(x, self.first_slot[:-1]), totals)


def _sum(term: Term, rows: Any, table: Any, groups: Groups | None, blocked: bool) -> tuple:
    def terms(rows: Any, ids: Array | None) -> tuple[Array, ...]:
        return term(rows, table if ids is None else jax.tree.map(lambda x: take(x, ids), table))

    ids = None if groups is None else groups.ids
    like = jax.eval_shape(terms, rows, ids)
    width = max(1, *(math.prod(x.shape[1:]) for x in like)) if blocked else None
    if groups is None:

        def add(totals: tuple, block: Any, _: Array, is_new: Array) -> tuple:
            sums = (jnp.where(trailing(is_new, x.ndim - 1), x, 0).sum(0) for x in terms(*block))
            return tuple(t.plus(s) for t, s in zip(totals, sums, strict=True))

        zeros = tuple(Total.of(jnp.zeros(x.shape[1:], x.dtype)) for x in like)
        return _fold(add, zeros, (rows, ids), width)

    def scatter(sums: tuple, block: Any, row: Array, is_new: Array) -> tuple:
        slot = groups.slot(block[1], row, is_new)
        return tuple(_add_at(s, slot, x) for s, x in zip(sums, terms(*block), strict=True))

    slots = tuple(jnp.zeros((groups.capacity, *x.shape[1:]), x.dtype) for x in like)
    return groups.collect(_fold(scatter, slots, (rows, ids), width))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_rows(term: Term, rows: Any, table: Any, groups: Groups | None) -> tuple[Total, ...]:
    """Sum each array of `term(rows, table)` over axis 0, within groups if there are any.

    `term` acts row by row, and closes over no traced value. A scalar in `rows` holds for
    every row. With groups, `table` has an entry for each, and `term` sees each row's own.
    """
    return _sum(term, rows, table, groups, blocked=True)


@sum_rows.defjvp
def _sum_rows_jvp(term: Term, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    # One block: the transpose of each slice would write an array as long as all the rows.
    whole = partial(_sum, term, groups=primals[2], blocked=False)
    return sum_rows(term, *primals), jax.jvp(whole, primals[:2], tangents[:2])[1]
