"""Compute the total weight, the mean and the scatter Σ w (x − mean)(x − mean)ᵀ of rows.

The moments are those of the first column, which holds scalars or vectors. Any other columns only
decide which rows count. All sums are taken about a pivot: a point that is subtracted from each row.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.data import shared_rows
from prmljax.data.rows import Rows
from prmljax.kernels import broadcasting
from prmljax.numerics.elementary import any_true, as_pivot, epsilon, share, trailing
from prmljax.numerics.linalg.matrices import diagonal, outer, stored_diagonal, symmetric
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.reductions.summation import Outer

_EXACT_ROWS = 5  # float64 holds n Σx² and (Σx)² exactly for this many close float32 numbers
_PIVOT_ROWS = 32  # the leading rows from which a common pivot is guessed
_PIVOT_BITS = 10


def _rank(rows: Rows) -> int:
    """Return 0 if a row is a scalar, and 1 if it is a vector."""
    return rows.schema.columns[0][1].ndim


def _powers(w: Array, x: Array, rank: int) -> tuple[Array, Array | Outer]:
    """Return the terms w x and w x xᵀ."""
    first = trailing(w, rank) * x
    return first, Outer(first, x) if rank else first * x


def _moments_about(rows: Rows, count: Array, pivot: Array) -> tuple[Total, Total]:
    """Return the mean and the scatter, from sums about a pivot near each member's mean.

    A column whose scatter is only rounding counts as constant, and gets exactly 0.
    """
    rank, pivot = _rank(rows), as_pivot(pivot)
    if shared_rows.applies(rows):
        first, second = shared_rows.powers_about(rows, pivot)
    else:
        first, second = rows.sum(lambda w, x, *rest: _powers(w, x - rest[-1], rank), pivot)
    shift = share(first.value, trailing(count, rank))
    squares = stored_diagonal(second.value) if rank else second.value
    constant = first.value * shift >= (1 - 16 * epsilon(shift)) * squares
    if rank:
        scatter = Total(*map(symmetric, second)).plus(-outer(shift) * trailing(count, 2))
        constant = constant[..., None] | constant[..., None, :]
    else:
        scatter = second.plus(-first.value * shift)
    return Total.of(pivot).plus(shift), scatter.zeroed(constant)


def centred_moments(rows: Rows) -> tuple[Total, Total, Total]:
    """Return the count, mean and scatter by the two-pass algorithm, in the data's own type."""
    rank = _rank(rows)
    if shared_rows.applies(rows):
        count, total = shared_rows.count_and_sum(rows)
    else:
        count, total = rows.count_and_sum(lambda w, x, *_: (trailing(w, rank) * x,))
    pivot = share(total.value, trailing(count.value, rank))
    return count, *_moments_about(rows, count.value, pivot)


def _common_pivot(rows: Rows) -> Array:
    """Return a number of few bits near the first scalars if those are far from 0, and else 0."""
    first = rows.columns[0][:_PIVOT_ROWS]
    if _rank(rows):
        return jnp.zeros((), first.dtype)
    if rows.count is not None:
        first = jnp.where(jnp.arange(len(first), dtype=jnp.int32) < rows.count, first, first[0])
    first = jnp.where(jnp.isnan(first), first[0], first)
    pivot = lax.reduce_precision(first.mean(), 8, _PIVOT_BITS)
    return jnp.where(abs(first - pivot).max() < abs(pivot) / 4, pivot, 0)


def moments(rows: Rows) -> tuple[Total, Total, Total]:
    """Return the count, mean and scatter of one shard's rows.

    Rows without groups take two passes, as two vectorised passes in float32 are quicker than one in
    float64.
    """
    if rows.ids is None or rows.columns[0].dtype == jnp.float64:
        return centred_moments(rows)
    return _in_one_pass(rows)


@jax.custom_jvp
def _in_one_pass(rows: Rows) -> tuple[Total, Total, Total]:
    """Return the moments of each group, from offsets d from a common pivot, summed in float64.

    Σ w d² − (Σ w d)² / Σ w cancels for a group far from the pivot. So a centred pass follows,
    unless for every group the worst rounding of those sums is below that of the result.
    """
    x, rank = rows.columns[0], _rank(rows)
    length, unweighted = len(x), rows.weights is None
    wanted = epsilon(x)

    def finish(count: Array, first: Array, second: Array, pivot: Array) -> tuple[Array, ...]:
        """Return the mean, the scatter, and 1 where they are not accurate enough."""
        n, product = trailing(count, 2 * rank), outer(first) if rank else first * first
        scatter = share(n * (symmetric(second) if rank else second) - product, n)
        n = trailing(count, rank)
        centred, raw = (diagonal(scatter), diagonal(second)) if rank else (scatter, second)
        roundings = (n if unweighted else length) + 4
        safe = (centred >= roundings * (epsilon(centred) / wanted) * raw) & (centred < jnp.inf)
        offset = share(first, n)
        if unweighted and epsilon(centred) < wanted:
            # The offsets are then multiples of the data's last place, and no larger than the data.
            close = (pivot == 0) | (abs(offset) < abs(pivot) / 2)
            safe |= close & (n <= (1 if rank else _EXACT_ROWS))
        return offset + jnp.where(n == 0, 0, pivot), scatter, (~safe).astype(centred.dtype)

    def term(w: Array, x: Array, *rest: Array) -> tuple:
        return _powers(w, x - rest[-1], rank)

    pivot = _common_pivot(rows)
    count, mean, scatter, unsafe = rows.count_and_sum(term, finish=finish, scalars=(pivot,))
    again = partial(_moments_about, rows, count.value, mean.value)
    mean, scatter = lax.cond(any_true(unsafe.value), again, lambda: (mean, scatter))
    return count, mean, scatter


@_in_one_pass.defjvp
@broadcasting
def _in_one_pass_jvp(primals: tuple[Rows], tangents: tuple[Rows]) -> tuple[tuple, tuple]:
    return _in_one_pass(*primals), jax.jvp(centred_moments, primals, tangents)[1]
