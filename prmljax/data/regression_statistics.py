"""The statistics of a regression: the moments of the features and the response together.

A residual variance is a small difference of these sums. So their scatter keeps twice the digits
of a float through every step, where other statistics need only not drift.
"""

from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.data.moments import centred_moments
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows, Schema
from prmljax.data.runs import Runs, in_runs
from prmljax.data.statistics import pooled_mean
from prmljax.data.vector_statistics import VectorMoments
from prmljax.kernels import broadcasting
from prmljax.numerics.elementary import share, trailing
from prmljax.numerics.linalg.matrices import outer
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.reductions.indexing import take
from prmljax.numerics.reductions.summation import Outer, sum_rows

_FEW_FEATURES = 5  # up to this many, summing by group is quicker than sorting the rows first


def _joined(x: Array, features: Array) -> Array:
    """Return the vectors (features, x)."""
    return jnp.concatenate([features, x[..., None]], -1)


def _in_two_passes(rows: Rows) -> tuple[Total, Total, Total]:
    schema = Schema(rows.schema.columns[1:])
    return centred_moments(replace(rows, columns=(_joined(*rows.columns),), schema=schema))


def _heaviest_rows(rows: Rows) -> Array:
    """Return each member's row of greatest weight, as (*batch, dim + 1), to serve as a pivot.

    The sum of squares about that row is at most n + 1 times the scatter.
    """
    x, weights = rows.columns[0], rows.frequencies()
    if rows.ids is None:
        weights = jnp.broadcast_to(weights, (len(x), *rows.batch_shape))
        best = lax.argmax(weights, 0, jnp.int32)
        parts = (
            jnp.take_along_axis(c, trailing(best[None], c.ndim - x.ndim), 0)[0]
            for c in rows.columns
        )
        return jnp.where(weights.max(0)[..., None] > 0, _joined(*parts), 0)

    run = rows.length if isinstance(rows, Runs) else 1
    ids = rows.ids[::run]

    def greatest(values: Array) -> Array:
        zeros, values = jnp.zeros(rows.num_groups, values.dtype), values.reshape(-1, run).max(1)
        return zeros.at[ids].max(values, mode="drop", wrap_negative_indices=False)

    usable = weights > 0
    if rows.weights is not None:
        usable &= weights >= take(greatest(weights), rows.ids)
    best = greatest(jnp.where(usable, jnp.arange(1, len(x) + 1, dtype=jnp.int32), 0))
    picked = _joined(*(take(c, best - 1) for c in rows.columns))
    return jnp.where(best[:, None] > 0, picked, 0)


def _centred(count: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Return the mean offset and the scatter, from the sums of offsets and of their products."""
    offset = share(first, count[..., None])
    return offset, second - outer(first, offset)


def _sum_runs(runs: Runs, pivot: Array) -> tuple[Total, ...]:
    """Return the count, the mean offset from the pivot and the scatter, of rows sorted by group.

    Each run of rows is reduced by matrix products, and then summed by group as if it were one row.
    A bad row gives sums that are not finite.
    """
    weights = runs.frequencies()
    dot = partial(
        lax.dot_general,
        dimension_numbers=(((1,), (1,)), ((0,), (0,))),
        precision=lax.Precision.HIGHEST,
    )

    def term(run: tuple, pivot: Array) -> tuple[Array, ...]:
        # The columns stay apart, as joining them takes a CPU longer than all their products.
        x, features, w = run
        root = w if runs.weights is None else jnp.sqrt(w)
        t = jnp.where(w == 0, 0, root * (x - pivot[:, -1:]))
        f = jnp.where(w[..., None] == 0, 0, root[..., None] * (features - pivot[:, None, :-1]))
        return w.sum(1), (root * t).sum(1), dot(root, f), (t * t).sum(1), dot(t, f), dot(f, f)

    def finish(n: Array, t: Array, f: Array, tt: Array, tf: Array, ff: Array) -> tuple:
        second = jnp.concatenate([_joined(tf, ff), _joined(tt, tf)[:, None]], 1)
        return _centred(n, _joined(t, f), second)

    arrays, ids = jax.tree.map(
        lambda x: x.reshape(-1, runs.length, *x.shape[1:]), ((*runs.columns, weights), runs.ids)
    )
    extent = {"num_groups": runs.num_groups, "count": runs.count // runs.length}
    return sum_rows(term, arrays, pivot, ids=ids[:, 0], finish=finish, **extent)


@jax.custom_jvp
def _in_float64(rows: Rows) -> tuple[Total, Total, Total]:
    """Return the count, mean and scatter of (features, x), from products and sums in float64."""

    def term(w: Array, x: Array, features: Array, pivot: Array) -> tuple:
        offset = _joined(x, features) - pivot
        first = w[..., None] * offset
        return w, first, Outer(first, offset)

    pivot = _heaviest_rows(rows)
    count, offset, scatter = (
        _sum_runs(rows, pivot) if isinstance(rows, Runs) else rows.sum(term, pivot, finish=_centred)
    )
    return count, Total.of(pivot).plus(offset), scatter


@_in_float64.defjvp
@broadcasting
def _in_float64_jvp(primals: tuple[Rows], tangents: tuple[Rows]) -> tuple[tuple, tuple]:
    return _in_float64(*primals), jax.jvp(_in_two_passes, primals, tangents)[1]


class RegressionMoments(VectorMoments):
    """The moments of the vectors (features, x), from the columns `x` and `features`."""

    centred: ClassVar = 2

    @classmethod
    def of_rows(cls, rows: Rows) -> Self:
        x = rows.columns[0]
        if x.dtype == jnp.float64 or len(x) == 1:
            return cls(*_in_two_passes(rows))
        return cls(*_in_float64(rows))

    @classmethod
    def arranged(cls, block: Rows, place: Any) -> Rows:
        wide = block.columns[1].shape[-1] > _FEW_FEATURES and block.columns[1].dtype == np.float32
        return in_runs(block, place) if wide else block

    def merged(self, other: Self) -> Self:
        """Pool the moments, with products that keep twice the digits of a float."""
        n, m, gap = self.count.value, other.count.value, other.mean.minus(self.mean)
        weighted_gap = Total.of(gap[..., None]).times(trailing(n * share(m, n + m), 2))
        scatter = self.scatter.plus(other.scatter).plus(weighted_gap.times(gap[..., None, :]))
        mean = pooled_mean(self.mean, n[..., None], other.mean, m[..., None])
        return type(self)(self.count.plus(other.count), mean, scatter)

    def discounted(self, factor: Array) -> Self:
        return replace(super().discounted(factor), scatter=self.scatter.times(trailing(factor, 2)))

    @staticmethod
    def by_column(mean: Any) -> tuple:
        return mean[..., -1], mean[..., :-1]

    def shifted(self, *offsets: Array) -> Self:
        return super().shifted(_joined(*offsets))
