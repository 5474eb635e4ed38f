"""Accurate sums over the rows of a table, whole or by group, in bounded memory.

A float32 accumulator drifts once it has taken a few thousand rows, so float32 terms are added in
float64, within `jax.enable_x64`. Where no wider type is fast, as for float64 data or on a TPU,
each block is summed almost exactly, and the blocks are added with compensation.
"""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.kernels import broadcasting
from prmljax.kernels.platforms import Strategy, per_platform, strategy_of
from prmljax.numerics.elementary import trailing
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.reductions.grouped_sums import by_extraction, by_mask, by_scatter
from prmljax.numerics.reductions.sharding import varying_like
from prmljax.numerics.reductions.terms import Operands, Outer, Summand, Terms, formed

MAX_ROWS, MAX_GROUPS = 2**31 - 1, 2**30
_RUN = 256  # rows in one matrix product
_SMALL = 4096  # numbers, for which one plain kernel suits a CPU and a GPU


def sum_rows(
    term: Callable[..., tuple],
    rows: Any,
    table: Any = (),
    scalars: tuple[Array, ...] = (),
    *,
    ids: Array | None = None,
    num_groups: int | None = None,
    count: Array | None = None,
    finish: Callable[..., tuple] | None = None,
) -> tuple[Total, ...]:
    """Sum each array of `term(rows, table, *scalars)` over axis 0, within groups if there are any.

    Args:
        term: Acts row by row, and closes over no traced value. With groups, its first part may
            be a count in int32.
        rows: Floats of one type. A scalar among them holds for every row.
        table: With groups, it has an entry for each, and `term` sees each row's own.
        scalars: Floats that all rows share.
        ids: Each row's group. One outside [0, `num_groups`) belongs to none.
        num_groups: The number of sums.
        count: How many of the rows are real. The rest are padding, and take no time.
        finish: With it, `term` too works in the accumulators' type, and the results are the
            first sum and then `finish(*sums, *scalars)`, taken before any of them is rounded.
            Such a sum needs groups or two rows, and is not for differentiating.
    """
    if ids is None and len(jax.tree.leaves(rows)[0]) == 1:
        return tuple(Total.of(formed(part)[0]) for part in term(rows, table, *scalars))
    summand = Summand(term, num_groups or 0, finish)
    return _differentiable_sum(summand, Operands(rows, table, scalars, ids, count))


def group_sizes(ids: Array, num_groups: int, dtype: Any, count: Array | None) -> Array:
    """Return the number of rows in each group, as floats of (num_groups,)."""

    def one(rows: Array, _: tuple) -> tuple[Array]:
        return (jnp.ones_like(rows, jnp.int32),)

    rows = jnp.zeros_like(ids, dtype)
    return sum_rows(one, rows, ids=ids, num_groups=num_groups, count=count)[0].value


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable_sum(summand: Summand, operands: Operands) -> tuple[Total, ...]:
    return _sum(summand, operands, for_derivative=False)


@_differentiable_sum.defjvp
@broadcasting
def _sum_jvp(summand: Summand, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """The tangent comes from a loop whose transpose is cheap; see `fold_blocks`."""
    (operands,), (changes,) = primals, tangents

    def of_floats(rows: Any, table: Any, scalars: tuple) -> tuple:
        return _sum(summand, Operands(rows, table, scalars, *operands[3:]), for_derivative=True)

    sums, tangent = jax.jvp(of_floats, operands[:3], changes[:3])
    # That loop is the slower one for the sums themselves, unless there are few rows.
    return sums if _is_small(operands) else _differentiable_sum(summand, operands), tangent


def _is_small(operands: Operands) -> bool:
    return sum(x.size for x in jax.tree.leaves(operands.rows)) <= _SMALL


def _sum(summand: Summand, operands: Operands, for_derivative: bool) -> tuple[Total, ...]:
    """Return the sums, each by the algorithm that suits the platform which the program runs on."""

    def run(strategy: Strategy) -> tuple[Total, ...]:
        terms = Terms(summand, operands, strategy, for_derivative)
        with jax.enable_x64(True) if terms.widened else contextlib.nullcontext():
            terms.plan()
            sums = _algorithm(terms)(terms)
            if summand.finish:
                values = [x if terms.widened else x.value for x in sums]
                scalars = (x.astype(terms.wide) for x in operands.scalars)
                sums = [sums[0], *summand.finish(*values, *scalars)]
            return tuple(_as_total(x, terms.dtype) for x in sums)

    # Only concrete arrays are padded, and their call runs at once.
    if operands.real_rows is not None:
        return run(strategy_of(jax.default_backend()))
    single = jax.tree.leaves(operands.rows)[0].dtype == np.float32  # a TPU has no other type
    return per_platform(run, _is_small(operands), sums=single)


def _algorithm(terms: Terms) -> Callable[[Terms], list]:
    if terms.operands.ids is None:
        return _ungrouped
    if not terms.widened:
        return by_extraction
    return by_mask if 0 < terms.groups * terms.width <= terms.strategy.masked_sums else by_scatter


def _ungrouped(terms: Terms) -> list:
    """Sum all the rows. The sums share one vector, so that one kernel adds to them."""

    def add(sums: Any, parts: tuple, is_new: Array, _: Array) -> Any:
        block = jnp.concatenate([_block_sum(x, is_new).ravel() for x in parts])
        return sums + block.astype(terms.wide) if terms.widened else sums.plus(block)

    start = varying_like(jnp.zeros(terms.width, terms.wide), *terms.operands[:2])
    sums = terms.fold(add, start if terms.widened else Total.of(start))
    shapes = [x.shape[1:] for x in terms.shapes]
    ends = np.cumsum([0, *map(math.prod, shapes)])

    def part(i: int) -> Any:
        return jax.tree.map(lambda x: x[ends[i] : ends[i + 1]].reshape(shapes[i]), sums)

    return list(map(part, range(len(shapes))))


def _block_sum(part: Array | Outer, is_new: Array) -> Array:
    """Sum a block's new rows. XLA adds them pairwise, so the terms' own type is enough."""
    part = jax.tree.map(lambda x: jnp.where(trailing(is_new, x.ndim - 1), x, 0), part)
    if not isinstance(part, Outer):
        return part.sum(0)
    # A matrix product adds its rows one after another, so each takes a short run of them.
    run = min(len(is_new), _RUN)
    pad = [(0, -len(is_new) % run)] + [(0, 0)] * (part.left.ndim - 1)
    runs = (jnp.pad(x, pad).reshape(-1, run, *x.shape[1:]) for x in part)
    # `einsum` states its result's type, which `vmap` would narrow outside `enable_x64`.
    kept = (0, *range(2, part.left.ndim))
    axes = ((1,), (1,)), (kept, kept)
    return lax.dot_general(next(runs), next(runs), axes, lax.Precision.HIGHEST).sum(0)


def _as_total(x: Array | Total, dtype: Any) -> Total:
    """Round a sum to `dtype`, and keep what that loses as its error."""
    if isinstance(x, Total):
        return x
    value = x.astype(dtype)
    # A GPU's compiler may drop a cast down and up again, but not a stated rounding.
    rounded = x if x.dtype == dtype else lax.reduce_precision(x, 8, 23)
    return Total(value, lax.stop_gradient(x - rounded).astype(dtype))
