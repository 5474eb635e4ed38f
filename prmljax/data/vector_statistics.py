"""Sufficient statistics of classes, count vectors and real vectors."""

import math
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from prmljax.data.averages import weighted
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows
from prmljax.data.statistics import CountStatistics, Moments, Statistics, pooled_mean
from prmljax.numerics.elementary import mask_invalid, share, trailing
from prmljax.numerics.linalg.matrices import outer
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.reductions.summation import MAX_GROUPS
from prmljax.numerics.special.evidence import class_pooling_loss
from prmljax.numerics.special.saddle import deviance
from prmljax.numerics.special.simplex import multinomial_log_peak


class ClassCounts(Statistics):
    """The weight of each class. The range of `x` in the schema gives the number of classes."""

    counts: Total
    ranks: ClassVar = {"counts": 1}
    nonnegative: ClassVar = ("counts",)

    @classmethod
    def of_rows(cls, rows: Rows) -> Self:
        # Each (member, class) is a group of its own, so no row is ever made one-hot.
        (x,), ((_, classes),), batch = rows.columns, rows.schema.columns, rows.batch_shape
        size, members = classes.high + 1, math.prod(batch)  # type: ignore[attr-defined]
        if size * members > MAX_GROUPS:
            raise ValueError(f"{members} members × {size} classes is more than 2**30 counts")
        x = x if rows.ids is not None else jnp.broadcast_to(x, (len(x), *batch))
        ids = jnp.arange(members, dtype=jnp.int32).reshape(batch) if rows.ids is None else rows.ids
        labels = jnp.where(classes.contains(x), x, 0).astype(jnp.int32)
        cells = ids.clip(-1, members) * size + labels
        weights = None if rows.weights is None else jnp.broadcast_to(rows.weights, x.shape).ravel()
        real = None if rows.count is None else rows.count * math.prod(x.shape[1:])
        flat = replace(rows, columns=(x.ravel(),), weights=weights, count=real)
        flat = replace(flat, ids=cells.ravel(), num_groups=size * members)
        (counts,) = flat.sum(lambda w, x: (w,))
        counts = Total(*(part.reshape(*batch, size) for part in counts))
        count = Total.of(counts.value.sum(-1)).plus(counts.error.sum(-1))
        return mask_invalid(count.value >= 0, cls(count, counts))


class MultinomialCounts(CountStatistics):
    """The sum of vectors of counts."""

    counts: Total
    log_likelihood: Total
    ranks: ClassVar = {"counts": 1}
    nonnegative: ClassVar = ("counts",)

    @classmethod
    def of_rows(cls, rows: Rows) -> Self:
        def log_pmf(w: Array, x: Array, probs: Array) -> tuple[Array]:
            value = multinomial_log_peak(x) - deviance(x, x.sum(-1, keepdims=True) * probs).sum(-1)
            return (weighted(w, value),)

        count, counts = rows.count_and_sum(lambda w, x: (w[..., None] * x,))
        probs = share(counts.value, counts.value.sum(-1, keepdims=True))
        return cls(count, counts, *rows.sum(log_pmf, probs))

    def pooling_loss(self, other: Self) -> Array:
        return class_pooling_loss(self.counts.value, other.counts.value)


class VectorMoments(Moments):
    """The mean of vectors, and their scatter Σ w (x − mean)(x − mean)ᵀ."""

    ranks: ClassVar = {"mean": 1, "scatter": 2}

    def merged(self, other: Self) -> Self:
        n, m = self.count.value, other.count.value
        between = outer(other.mean.minus(self.mean)) * trailing(n * share(m, n + m), 2)
        mean = pooled_mean(self.mean, n[..., None], other.mean, m[..., None])
        scatter = self.scatter.plus(other.scatter).plus(between)
        return type(self)(self.count.plus(other.count), mean, scatter)
