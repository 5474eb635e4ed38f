"""Treat any density's values as points, which are arrays of `(..., member, coordinate)`.

`d` is a `Distribution` or a `KNNDensity`, and any batch has one axis. The coordinates of a point
are the numbers in a scalar, a vector or a (mean, precision) pair. On a simplex the last proportion
is left out, as the others imply it.
"""

import math
from typing import Any

import jax
import numpy as np

from prmljax.core.batched import dtype_of
from prmljax.core.distribution import Distribution
from prmljax.data.constraints import simplex
from prmljax.data.inputs import Numbers, as_array

_DRAWS = 8192


def _support(d: Any) -> Any:
    return d.support if isinstance(d, Distribution) else None


def _is_pair(d: Any) -> bool:
    return isinstance(_support(d), tuple)


def _is_on_simplex(d: Any) -> bool:
    return isinstance(_support(d), type(simplex))


def is_discrete(d: Any) -> bool:
    return getattr(_support(d), "integer", False)


def is_angle(d: Any) -> bool:
    return isinstance(d, Distribution) and d._circular


def dimension(d: Any) -> int:
    """Return the number of coordinates of a point."""
    events = d.event_shape if _is_pair(d) else [d.event_shape]
    return sum(map(math.prod, events)) - _is_on_simplex(d)


def density_at(d: Any, points: np.ndarray) -> np.ndarray:
    """Return the density at each point, in float64, as `(..., member)`."""
    x: Any = points.astype(dtype_of(d))
    if _is_on_simplex(d):
        x = np.concatenate([x, 1 - x.sum(-1, keepdims=True)], -1)
    if _is_pair(d):
        x = tuple(x[..., i].reshape(x.shape[:-1] + event) for i, event in enumerate(d.event_shape))
    else:
        x = x.reshape(x.shape[:-1] + d.event_shape)
    return np.exp(np.asarray(d.log_prob(x), float))


def read_points(d: Any, data: Numbers) -> np.ndarray:
    """Return a user's rows of values of `d`, less any that are not finite, as `(N, 1, dim)`."""
    x = np.asarray(as_array("data", data), float)
    if isinstance(data, tuple) and _is_pair(d):
        x = x.T
    dim = dimension(d)
    width = dim + _is_on_simplex(d)
    if x.shape[1:] != (width,) and not (x.ndim == 1 == width):
        wanted = "(N,)" if width == 1 else f"(N, {width})"
        raise ValueError(f"data must have shape {wanted}, but has shape {x.shape}")
    x = x.reshape(len(x), 1, width)[..., :dim]
    x = x[np.isfinite(x).all((1, 2))]
    if not len(x):
        raise ValueError("data has no row without a gap")
    return x


def typical_points(d: Any, data: np.ndarray | None = None) -> np.ndarray:
    """Return points that show where each member's mass lies, as `(N, member, dim)`.

    They are seeded draws, or a `KNNDensity`'s own points, or for a family with no sampler, `data`.
    """
    members, dim = d.batch_shape[0], dimension(d)
    if not isinstance(d, Distribution):
        values = np.moveaxis(np.asarray(d.data), 0, 1)
    else:
        try:
            draws = d.sample(jax.random.key(0), (_DRAWS,))
        except NotImplementedError:
            if data is None:
                message = f"{type(d).__name__} has no `sample`, so pass data to set the range"
                raise ValueError(message) from None
            return np.broadcast_to(data, (len(data), members, dim))
        parts = [np.reshape(np.asarray(x), (_DRAWS, members, -1)) for x in jax.tree.leaves(draws)]
        values = np.concatenate(parts, -1)
    return values.astype(float).reshape(len(values), members, -1)[..., :dim]
