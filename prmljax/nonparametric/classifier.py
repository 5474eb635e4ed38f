"""Classification by the votes of the nearest neighbours."""

from collections.abc import Callable
from functools import partial
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import dtype_of
from prmljax.core.registry import register
from prmljax.data.constraints import count, up_to
from prmljax.data.inputs import Numbers, as_array, require
from prmljax.kernels import array_namespace, device_array, if_concrete, jit
from prmljax.kernels.blocks import map_blocks
from prmljax.nonparametric.neighbors import Neighbors, for_queries
from prmljax.nonparametric.padding import on_own_points
from prmljax.nonparametric.points import static_count
from prmljax.nonparametric.search import Counts, k_nearest
from prmljax.numerics.elementary import log, mask_invalid
from prmljax.numerics.reductions.indexing import take
from prmljax.numerics.reductions.summation import group_sizes

_MAX_CLASSES = 2**24
_ENCODE = "; encode them first, as in `labels, names = pandas.factorize(column)`"


@if_concrete
def _classes_in(labels: Any) -> int:
    """Check that the labels are whole numbers from 0, and return one more than the largest."""
    require("labels", count, count.contains(labels.astype(float)), labels, _ENCODE)
    return int(labels.max()) + 1


def _read_labels(labels: Numbers, rows: int, num_classes: int | None) -> tuple[Any, int]:
    """Return the labels as int32, with −1 for a bad one that is traced, and the classes' number."""
    try:
        given = as_array("labels", labels)
    except ValueError as error:
        raise ValueError(str(error).replace("real numbers", "class numbers") + _ENCODE) from None
    if given.shape != (rows,):
        raise ValueError(f"labels has shape {given.shape}, but data has {rows} rows")
    found = _classes_in(given)
    if found is None and num_classes is None:
        raise ValueError("traced labels need num_classes, which must be static")
    classes = static_count("num_classes", found if num_classes is None else num_classes)
    if classes > _MAX_CLASSES:
        raise ValueError(f"labels may have at most 2**24 classes, but have {classes}{_ENCODE}")
    xp = array_namespace(given)
    numbers = xp.asarray(given).astype(np.float32)
    ok = up_to(classes - 1).contains(numbers)
    require("labels", f"classes from 0 to {classes - 1}", ok, given)
    return xp.where(ok, numbers, -1).astype(np.int32), classes


@register("KNNClassifier")
@final
class KNNClassifier(Neighbors):
    """p(Cₖ | x) = Kₖ / K, the share of class k among the K nearest points (PRML 2.256).

    That is Bayes' theorem for the densities `class_log_density` and the priors `class_prior`.

    Args:
        data: `(N,)` or `(N, D)`.
        labels: `(N,)` class numbers, from 0.
        k: K, static, from 1 to N.
        num_classes: One more than the largest label by default.

    >>> pj.KNNClassifier([0.0, 1.0, 2.0, 3.0, 9.0], [0, 1, 1, 1, 0], 4).predict_proba(0.0)
    Array([0.25, 0.75], dtype=float32)
    """

    labels: Array
    num_classes: int = eqx.field(static=True)

    def __init__(
        self, data: Numbers, labels: Numbers, k: int, *, num_classes: int | None = None
    ) -> None:
        self._store_points(data, k)
        labels, self.num_classes = _read_labels(labels, len(self.data), num_classes)
        self.labels = device_array(labels)

    def _valid(self) -> Array:
        return super()._valid() & ((self.labels >= 0) & (self.labels < self.num_classes)).all(-1)

    def _class_sizes(self, counts: Counts) -> Array:
        return group_sizes(self.labels, self.num_classes, dtype_of(self), counts.points)

    def _votes(self, indices: Array) -> Array:
        """Return Kₖ, as (M, classes), from the (M, k) indices of the neighbours."""
        rows = lax.broadcasted_iota(jnp.int32, indices.shape, 0)
        votes = jnp.zeros((len(indices), self.num_classes), dtype_of(self))
        return votes.at[rows, take(self.labels, indices)].add(1)

    def _winners(self, indices: Array) -> Array:
        """Return the class of the nearest neighbour among those whose class has the most votes."""

        def block(indices: Array) -> Array:
            labels = take(self.labels, indices)
            support = jnp.take_along_axis(self._votes(indices), labels, 1)
            return jnp.take_along_axis(labels, support.argmax(1, keepdims=True), 1)[:, 0]

        return map_blocks(block, indices, self.num_classes + self.k)

    def _vote_shares(self, x: Array, counts: Counts) -> Array:
        return self._votes(self._nearest(x, counts)[1]) / self.k

    def _predictions(self, x: Array, counts: Counts) -> Array:
        return self._winners(self._nearest(x, counts)[1])

    def _log_densities(self, x: Array, counts: Counts) -> Array:
        distances, indices = self._nearest(x, counts)
        votes, log_volume = self._votes(indices), self._log_volume(distances)[:, None]
        return log(votes / self._class_sizes(counts).clip(1)) - jnp.where(votes == 0, 0, log_volume)

    def predict_proba(self, x: Numbers) -> Array:
        """Kₖ / K, with the class on the last axis."""
        return self._query(partial(for_queries, KNNClassifier._vote_shares), x)

    def predict(self, x: Numbers) -> Array:
        """The class with the most votes. A tie goes to the one with the nearest point."""
        return self._query(partial(for_queries, KNNClassifier._predictions), x)

    def class_log_density(self, x: Numbers) -> Array:
        """ln p(x | Cₖ) = ln Kₖ / (Nₖ V) (PRML 2.253), which is −inf for a class with no vote."""
        return self._query(partial(for_queries, KNNClassifier._log_densities), x)

    def _class_shares(self, counts: Counts) -> Array:
        return self._class_sizes(counts) / self._num_points(counts)

    @property
    def class_prior(self) -> Array:
        """p(Cₖ) = Nₖ / N (PRML 2.255)."""
        return on_own_points(partial(_for_members, KNNClassifier._class_shares), self)

    def _loo_error(self, counts: Counts) -> Array:
        """Return one member's `loo_error`, from the k + 1 neighbours of each of its points."""
        points, rows = self.data.reshape(-1, self._dim), jnp.arange(self._length, dtype=jnp.int32)
        found = k_nearest(points, points, self.k + 1, counts)[1]
        # A point that is missing from its own list, behind its copies, loses the last instead.
        past = jnp.cumsum(found == rows[:, None], 1)[:, :-1] > 0
        wrong = self._winners(jnp.where(past, found[:, 1:], found[:, :-1])) != self.labels
        wrong = wrong if counts.points is None else wrong & (rows < counts.points)
        return wrong.sum().astype(dtype_of(self)) / self._num_points(counts)

    def loo_error(self) -> Array:
        """The share of the points that the others would classify wrongly."""
        if self.k == self._length:
            raise ValueError(f"leaving a point out needs k below the number of points, {self.k}")
        return on_own_points(partial(_for_members, KNNClassifier._loo_error), self, self.k + 1)


@jit(static_argnums=0)
def _for_members(f: Callable[..., Array], d: KNNClassifier, counts: Counts) -> Array:
    """Return `f(member, counts)` for each member, or NaN if it has bad points or labels."""
    ok = d._valid()
    found = d._masked(ok)._per_member(lambda one: f(one, counts), repeats=d._length)
    return mask_invalid(ok, found)
