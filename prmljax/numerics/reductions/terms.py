"""The terms of a sum over rows, which are evaluated a block at a time and never stored whole."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.kernels import jit
from prmljax.kernels.blocks import block_length, fold_blocks
from prmljax.kernels.platforms import Strategy
from prmljax.numerics.linalg.matrices import outer
from prmljax.numerics.reductions.indexing import take
from prmljax.numerics.reductions.sharding import varying_like
from prmljax.numerics.reductions.slots import Slots

T = TypeVar("T")
_CPU_ROWS = 2**14
_TPU_ROWS = 2**14  # few enough that what extraction leaves over does not drift in float32


class Outer(NamedTuple):
    """A term that is the outer product of two parallel vectors, formed only as it is added."""

    left: Array
    right: Array


class Summand(NamedTuple):
    """The static arguments of `sum_rows`, with 0 groups for a sum of all the rows."""

    term: Callable[..., tuple]
    num_groups: int
    finish: Callable[..., tuple] | None


class Operands(NamedTuple):
    """The arrays among the arguments of `sum_rows`."""

    rows: Any
    table: Any
    scalars: tuple[Array, ...]
    ids: Array | None
    real_rows: Array | None


def as_type(tree: T, dtype: Any) -> T:
    """Cast the floats of a tree. Counts stay integers, which are exact and quicker to add."""
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, tree)


def formed(part: Array | Outer) -> Array:
    """Return one part of a term as a plain array, (rows, ...)."""
    return outer(*part) if isinstance(part, Outer) else part


def _row_size(x: Any) -> int:
    return math.prod(x.shape[1:])


class Terms:
    """A summand on its operands: the shapes of its parts, and the loop over its blocks.

    Attributes:
        dtype: The float type of the rows.
        widened: Whether float32 terms are added in float64. If so, `plan` and `fold` must run
            under `jax.enable_x64`.
        wide: The float type of the accumulators.
        parts: The shapes of what the summand returns for a block, perhaps with an `Outer`.
        shapes: The same with each `Outer` formed.
    """

    parts: tuple
    shapes: list

    def __init__(
        self, summand: Summand, operands: Operands, strategy: Strategy, for_derivative: bool
    ) -> None:
        self.operands, self.strategy, self.for_derivative = operands, strategy, for_derivative
        first = jax.tree.leaves(operands.rows)[0]
        self.dtype, self.length, self.groups = first.dtype, len(first), summand.num_groups
        self.widened = self.dtype == np.float32 and strategy.float64
        self.wide = np.dtype(np.float64) if self.widened else self.dtype
        working = self.wide if summand.finish else self.dtype
        in_x64 = jax.enable_x64.value or working == np.float64

        @jit  # so that `eval_shape` and the loop share one trace
        def evaluate(rows: Any, ids: Array | None, table: Any, scalars: tuple) -> tuple:
            table = table if ids is None else jax.tree.map(lambda x: take(x, ids), table)
            arguments = as_type((rows, table, *scalars), working)
            with jax.enable_x64(in_x64):  # a user's code keeps its caller's precision
                return summand.term(*arguments)

        self._evaluate = partial(evaluate, table=operands.table, scalars=operands.scalars)

    def plan(self) -> None:
        """Find the shapes of the parts, and from them the number of rows in a block."""
        rows, _, _, ids, _ = self.operands
        width = max(1, *map(_row_size, jax.tree.leaves(rows)))
        size = self._block_rows(width)

        def first_block() -> tuple:
            return self._evaluate(*jax.tree.map(lambda x: x[:size] if x.ndim else x, (rows, ids)))

        self.parts = jax.eval_shape(first_block)
        self.shapes = [jax.eval_shape(formed, x) if isinstance(x, Outer) else x for x in self.parts]
        stored = jax.tree.leaves(self.parts if ids is None else self.shapes)
        self._size = self._block_rows(max(width, *map(_row_size, stored)))

    @property
    def width(self) -> int:
        """The number of sums that one row adds to."""
        return sum(map(_row_size, self.shapes))

    def _block_rows(self, width: int) -> int:
        """Return how many rows of `width` numbers make a block."""
        strategy = self.strategy
        most = (strategy.grouped_block if self.groups else strategy.block) // width
        if strategy.on_host:  # extraction and a table's gradient visit every group once a block
            least = self.groups if self.for_derivative or not self.widened else 0
            most = max(min(most, _CPU_ROWS), least)
        elif self.groups and self.wide == np.float32:
            most = min(most, _TPU_ROWS)
        elif self.for_derivative or not self.widened:  # these store a block's terms
            most = min(most, strategy.block // width)
        return block_length(strategy, self.length, most)

    def zeros(self, shapes: list, length: int, dtype: Any = None) -> list[Array]:
        """Return an accumulator of (length, ...) for each of these shapes of (rows, ...)."""
        rows, table, _, ids, _ = self.operands
        made = [jnp.zeros((length, *x.shape[1:]), dtype or x.dtype) for x in shapes]
        return varying_like(made, rows, table, ids)

    def slots(self) -> tuple[Slots | None, int]:
        """Return the spare accumulators, if the platform wants any, and the number of all."""
        spare, (*_, ids, count) = self.strategy.spare_slots, self.operands
        if ids is None or not (self.groups and 0 < spare < self.length):
            return None, self.groups
        return Slots.of(ids, self.groups, count, spare), self.groups + spare

    def fold(self, add: Callable[[T, tuple, Array, Array], T], sums: T) -> T:
        """Run `add(sums, parts, ids, row numbers)` over the blocks.

        A row that must not be added has the id −1. With no groups, `ids` is true for the others.
        """
        rows, _, _, ids, count = self.operands

        def step(sums: T, block: tuple, row: Array, is_new: Array) -> T:
            own = is_new if ids is None else jnp.where(is_new, block[1], -1)
            return add(sums, self._evaluate(*block), own, row)

        options = self.for_derivative, self.strategy.branches
        return fold_blocks(step, sums, (rows, ids), self._size, count, *options)
