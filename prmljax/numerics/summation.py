"""Accurate sums over the rows of a table, whole or by group, in bounded memory.

Rows are read a block at a time, so no term is ever stored for all of them. A float32
accumulator drifts once it has taken a few thousand rows, so a large group is dealt out over
several accumulators, its slots, which are then added in a compensated tree.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.compensated import Total
from prmljax.numerics.elementary import trailing
from prmljax.numerics.matrices import from_triangle, outer
from prmljax.numerics.sharding import varying_like

MAX_ROWS, MAX_GROUPS = 2**31 - 1, 2**30
_ROWS_PER_SLOT = 256
_NARROW = 30  # numbers in a row of terms
_CPU_BLOCK, _WIDE_BLOCK = 2**18, 2**23  # numbers in a block

T = TypeVar("T")
Term = Callable[[Any, Any], tuple]


class Outer(NamedTuple):
    """A term that is the outer product of two parallel vectors, formed only as it is added."""

    left: Array
    right: Array


def take(table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def _add_at(table: Array, ids: Array, values: Array) -> Array:
    return table.at[ids].add(values, mode="drop", wrap_negative_indices=False)


def per_platform(run: Callable[[int], T], numbers: int) -> T:
    """`run(block size)`. A CPU wants blocks that fit its cache, and an accelerator wide ones."""
    if numbers <= _CPU_BLOCK:
        return run(_WIDE_BLOCK)
    return lax.platform_dependent(cpu=partial(run, _CPU_BLOCK), default=partial(run, _WIDE_BLOCK))


def _fold(step: Callable, state: T, rows: Any, size: int, padded: bool = False) -> T:
    """Run `step(state, block, row numbers, is_new)` over blocks of at most `size` rows.

    The last block overlaps its neighbour, which needs neither padding nor a second kernel;
    `is_new` is false on the overlap. `padded` copies the rows into blocks instead, for
    derivatives: the transpose of each slice would write an array as long as all the rows.
    """
    count = len(jax.tree.leaves(rows)[0])
    if count <= size:
        return step(state, rows, jnp.arange(count, dtype=jnp.int32), jnp.ones(count, bool))
    size = 1 << (max(size, 1).bit_length() - 1)  # XLA vectorises only blocks that split evenly

    def in_blocks(x: Array) -> Array | None:
        if not (padded and x.ndim):
            return None
        filler = jnp.broadcast_to(lax.stop_gradient(x[-1]), (-count % size, *x.shape[1:]))
        return jnp.concatenate([x, filler]).reshape(-1, size, *x.shape[1:])

    def advance(state: T, at: tuple[Array, Any]) -> tuple[T, None]:
        first, copies = at
        start = first if padded else jnp.minimum(first, count - size)

        def cut(x: Array, copy: Array) -> Array:
            return x if not x.ndim else copy if padded else lax.dynamic_slice_in_dim(x, start, size)

        row = start + jnp.arange(size, dtype=jnp.int32)
        return step(
            state, jax.tree.map(cut, rows, copies), row, (row >= first) & (row < count)
        ), None

    firsts = jnp.arange(0, count, size, dtype=jnp.int32)
    return lax.scan(advance, state, (firsts, jax.tree.map(in_blocks, rows)))[0]


class Groups(NamedTuple):
    """Each row's group, each group's rows, and where each group's slots start."""

    ids: Array
    sizes: Array
    first_slot: Array

    @classmethod
    def of(cls, ids: Array, count: int) -> "Groups":
        """Rows whose id is outside [0, count) belong to no group."""

        def tally(numbers: int) -> Array:
            # An accelerator's threads queue for a counter, so a large group needs several.
            copies = 1 if numbers == _CPU_BLOCK else max(1, min(len(ids), numbers) // (count or 1))

            def step(sizes: Array, block: Array, row: Array, is_new: Array) -> Array:
                if copies > 1:
                    block = jnp.where((block >= 0) & (block < count), block, -1)
                    block = block * copies + row % copies
                return _add_at(sizes, block, is_new.astype(jnp.int32))

            zeros = varying_like(jnp.zeros(count * copies, jnp.int32), ids)
            return _fold(step, zeros, ids, numbers).reshape(count, copies).sum(1, dtype=jnp.int32)

        sizes = tally(_CPU_BLOCK) if len(ids) <= _CPU_BLOCK else per_platform(tally, len(ids))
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


def _formed(part: Array | Outer) -> Array:
    return outer(*part) if isinstance(part, Outer) else part


def _paired_columns(parts: tuple) -> list[Array]:
    """Terms as plain columns, two to a complex number.

    A CPU does not vectorise over a short last axis, and it scatters a complex number as fast as
    a real one.
    """
    columns: list[Array] = []
    for part in parts:
        if isinstance(part, Outer):
            left, right = (jnp.unstack(x, axis=1) for x in part)
            columns += [left[i] * right[j] for i in range(len(left)) for j in range(i + 1)]
        else:
            columns += jnp.unstack(part, axis=1) if part.ndim == 2 else [part]
    odd = columns[len(columns) // 2 * 2 :]
    return [*map(lax.complex, columns[::2], columns[1::2]), *odd]


def _from_paired_columns(sums: list[Array], parts: tuple) -> tuple[Array, ...]:
    columns = iter([c for x in sums for c in ([x.real, x.imag] if x.dtype.kind == "c" else [x])])

    def whole(part: Any) -> Array:
        if isinstance(part, Outer):
            size = part.left.shape[1]
            return from_triangle(jnp.stack(list(islice(columns, size * (size + 1) // 2)), 1), size)
        return (
            jnp.stack(list(islice(columns, part.shape[1])), 1) if part.ndim == 2 else next(columns)
        )

    return tuple(map(whole, parts))


def _block_sum(part: Array | Outer, is_new: Array) -> Array:
    part = jax.tree.map(lambda x: jnp.where(trailing(is_new, x.ndim - 1), x, 0), part)
    if not isinstance(part, Outer):
        return part.sum(0)
    # A reduction is a tree, but a matrix product adds its rows one after another.
    run = min(len(is_new), _ROWS_PER_SLOT)
    pad = [(0, -len(is_new) % run)] + [(0, 0)] * (part.left.ndim - 1)
    runs = (jnp.pad(x, pad).reshape(-1, run, *x.shape[1:]) for x in part)
    return jnp.einsum("rn...i,rn...j->r...ij", *runs, precision=lax.Precision.HIGHEST).sum(0)


def _sum(term: Term, rows: Any, table: Any, groups: Groups | None, padded: bool) -> tuple:
    def parts(rows: Any, ids: Array | None) -> tuple:
        return term(rows, table if ids is None else jax.tree.map(lambda x: take(x, ids), table))

    def terms(rows: Any, ids: Array | None) -> list[Array]:
        return [_formed(part) for part in parts(rows, ids)]

    rows = rows, None if groups is None else groups.ids
    like, held = jax.eval_shape(terms, *rows), jax.eval_shape(parts, *rows)
    sizes = [math.prod(x.shape[1:]) for x in jax.tree.leaves((rows, like if groups else held))]
    count, width = len(like[0]), max(sizes)

    def whole(numbers: int) -> tuple:
        def add(totals: tuple, block: Any, _: Array, is_new: Array) -> tuple:
            pairs = zip(totals, parts(*block), strict=True)
            return tuple(total.plus(_block_sum(part, is_new)) for total, part in pairs)

        zeros = tuple(Total.of(jnp.zeros(x.shape[1:], x.dtype)) for x in like)
        return _fold(add, varying_like(zeros, rows, table), rows, numbers // width, padded)

    def into_slots(groups: Groups, numbers: int) -> tuple:
        narrow = numbers == _CPU_BLOCK and sum(math.prod(x.shape[1:]) for x in like) <= _NARROW

        def lanes(block: Any) -> list[Array]:
            return _paired_columns(parts(*block)) if narrow else terms(*block)

        def add(sums: list, block: Any, row: Array, is_new: Array) -> list:
            slot = groups.slot(block[1], row, is_new)
            return [_add_at(s, slot, x) for s, x in zip(sums, lanes(block), strict=True)]

        shapes = jax.eval_shape(lanes, rows)
        zeros = [jnp.zeros((groups.capacity, *x.shape[1:]), x.dtype) for x in shapes]
        zeros = varying_like(zeros, rows, table)
        sums = _fold(add, zeros, rows, numbers // (math.isqrt(width) if narrow else width), padded)
        return _from_paired_columns(sums, held) if narrow else tuple(sums)

    run = whole if groups is None else partial(into_slots, groups)
    sums = per_platform(run, count * width)
    return sums if groups is None else groups.collect(sums)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_rows(term: Term, rows: Any, table: Any, groups: Groups | None) -> tuple[Total, ...]:
    """Sum each array of `term(rows, table)` over axis 0, within groups if there are any.

    `term` acts row by row, and closes over no traced value. A scalar in `rows` holds for
    every row. With groups, `table` has an entry for each, and `term` sees each row's own.
    """
    return _sum(term, rows, table, groups, padded=False)


@sum_rows.defjvp
def _sum_rows_jvp(term: Term, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    padded = partial(_sum, term, groups=primals[2], padded=True)
    return sum_rows(term, *primals), jax.jvp(padded, primals[:2], tangents[:2])[1]
