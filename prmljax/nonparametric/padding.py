"""Give points and queries a few fixed lengths, so that a new number of them compiles nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from jax import Array

from prmljax.kernels.padding import Padding
from prmljax.nonparametric.kd_tree import candidates
from prmljax.nonparametric.search import Counts

T = TypeVar("T")


def with_unweighted_rows(data: Array, weights: Array, cheap: int) -> tuple[Array, Array]:
    """Return (N, ...) points and their weights, followed by padding of weight 0."""
    padding = Padding.of(weights.shape, data, weights, width=data.size // len(data), cheap=cheap)
    return padding.pad((data, weights), "zeros")


def on_queries(kernel: Callable[..., T], estimate: Any, queries: Any) -> T:
    """Return `kernel(estimate, queries, counts)`, for an estimate by neighbours."""
    if estimate.batch_shape:
        return kernel(estimate, queries, Counts())
    lead = queries.shape[: queries.ndim - len(estimate.event_shape)]
    points = Padding.of((len(estimate.data),), estimate, queries, width=estimate._dim)
    asked = Padding.of(lead, estimate, queries, width=estimate._dim)
    counts = Counts(points.count, asked.count, _candidates(asked, estimate, queries, estimate.k))
    return asked.trim(kernel(points.pad(estimate), asked.pad(queries), counts))


def on_own_points(kernel: Callable[..., T], estimate: Any, k: int | None = None) -> T:
    """Return `kernel(estimate, counts)`, which may search for the `k` neighbours of each point."""
    if estimate.batch_shape:
        return kernel(estimate, Counts())
    points = Padding.of((len(estimate.data),), estimate, width=estimate._dim)
    found = None if k is None else _candidates(points, estimate, estimate.data, k)
    return kernel(points.pad(estimate), Counts(points.count, points.count, found))


def _candidates(padding: Padding, estimate: Any, queries: Any, k: int) -> Any:
    """Return the padded candidates of a k-d tree, which needs arrays that the host can read."""
    if padding.place is None or not padding.place.on_host:
        return None
    points, queries = (np.asarray(x).reshape(-1, estimate._dim) for x in (estimate.data, queries))
    found = candidates(points, queries, k)
    return None if found is None else padding.pad(found.reshape(*padding.shape, -1))
