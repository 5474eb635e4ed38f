"""Read a user's points, weights and ranges, and say what is wrong with them."""

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.distribution import screened
from prmljax.core.inputs import (
    OMIT_HINT,
    Numbers,
    as_array,
    cast,
    checked_weights,
    evaluate,
    float_dtype,
    is_traced,
    omits,
    require,
    warn,
)

MAX_POINTS = 2**30
MAX_CELLS = 2**26
_SAMPLED = 4096  # rows that are looked at for a loss of spread


def stored(x: Any) -> Array:
    """On the device. A NumPy array is copied, since its owner may change it."""
    return x if isinstance(x, Array) else jnp.asarray(x.copy())


def static_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, Array | np.ndarray) and not is_traced(value):
        value = value.tolist()
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a static integer of at least {least}, but is {value!r}")
    return int(value)


def require_finite(name: str, x: Any, given: Any, unused: Any = False, hint: str = "") -> None:
    """A device array is tested where it lies, and is fetched only to name a bad entry."""
    if is_traced(x, unused):
        return
    if evaluate(lambda x: x.__array_namespace__().isfinite(x).all(), x):
        return
    unused, given = np.asarray(unused), np.asarray(given)
    unused = unused.reshape(unused.shape + (1,) * (x.ndim - unused.ndim))
    require(name, "finite", ~np.isnan(given) | unused, given, hint)
    require(name, "finite", np.isfinite(given) | unused, given)
    require(name, "finite", np.isfinite(np.asarray(x)) | unused, given, f", past {x.dtype}'s range")


def _warn_if_blurred(name: str, given: Any, x: Any, weights: Any) -> None:
    if is_traced(x, weights) or given.dtype == x.dtype or given.dtype.itemsize < 4:
        return
    rows = np.arange(len(x)) if weights is None else np.flatnonzero(weights)
    rows = rows[:: -(-len(rows) // _SAMPLED)]
    exact, rounded = (np.asarray(a)[rows].reshape(len(rows), -1).astype(float) for a in (given, x))
    spread = exact.std(0)
    blurred = ((exact - rounded).std(0) > 0.01 * spread) & (spread > 1e-14 * abs(exact[0]))
    if blurred.any():
        warn(
            f"{name} loses its spread when cast to {x.dtype}: values near "
            f"{exact[0, blurred.argmax()]:.9g} differ by little more than their rounding. "
            "Subtract an offset first, or turn on jax_enable_x64."
        )


def read_points(
    name: str,
    x: Numbers,
    weights: Numbers = None,
    *,
    batched: bool = False,
    missing: str | None = None,
    **others: Numbers,
) -> tuple[Any, Any]:
    """(N,) or (N, D) points and their weights, in one float type in which `others` have a say.

    If `batched`, weights of shape (*batch, N) go with points of shape (*batch, N, ...).
    `missing` is None for a caller that has no such argument.
    """
    raw = {name: x} | {k: v for k, v in (others | {"weights": weights}).items() if v is not None}
    given = {k: as_array(k, v) for k, v in raw.items()}
    dtype = float_dtype(zip(raw.values(), given.values(), strict=True))
    shape = given[name].shape
    axis = max(given["weights"].ndim - 1, 0) if batched and weights is not None else 0
    if weights is not None and given["weights"].shape != shape[: axis + 1]:
        raise ValueError(f"weights has shape {given['weights'].shape}, but {name} has {shape}")
    if len(shape) - axis not in (1, 2) or 0 in shape:
        raise ValueError(f"{name} must have shape (N ≥ 1,) or (N ≥ 1, D ≥ 1), but has {shape}")
    if shape[axis] > MAX_POINTS:
        raise ValueError(f"{name} has {shape[axis]} rows, but may have at most {MAX_POINTS}")
    points, unused = cast(given[name], dtype), False
    omit = missing is not None and omits(missing)
    if weights is not None or omit:
        held = np.ones(len(points), dtype) if weights is None else given["weights"]
        weights, unused = checked_weights(cast(held, dtype), held, omit, points)
    require_finite(name, points, given[name], unused, OMIT_HINT if missing else "")
    if not axis:
        _warn_if_blurred(name, given[name], points, weights)
    return points, weights


def without_unused(x: Array, weights: Array) -> tuple[Array, Array]:
    """As (N, D). A row of weight 0 gets harmless values, and has no derivative in its weight."""
    x, weights = screened(jnp.reshape(x, (len(x), -1)), weights)
    return x, jnp.where(weights == 0, 0, weights)


def counted_rows(x: Any, weights: Any) -> np.ndarray:
    """The concrete rows of positive weight, as (N, D)."""
    rows = np.asarray(x).reshape(len(x), -1)
    return rows if weights is None else rows[np.asarray(weights) > 0]


def spans(rows: np.ndarray, scalar: bool, consequence: str, needed: Any = True) -> np.ndarray:
    """Each column's (low, high). A constant column is an error, where its spread is `needed`."""
    limits = np.array([(column.min(), column.max()) for column in rows.T], float)
    constant = (limits[:, 0] == limits[:, 1]) & np.asarray(needed)
    if constant.any():
        what = "x" if scalar else f"column {constant.argmax()} of x"
        raise ValueError(f"{what} is constant at {rows[0, constant.argmax()]}, so {consequence}")
    return limits


def read_range(limits: Numbers, dim: int) -> Any:
    """A (low, high) for each feature, as (D, 2). One pair holds for all."""
    array = as_array("range", limits)
    if array.shape not in ((2,), (dim, 2)):
        raise ValueError(
            f"range must be (low, high), or one such for each of the {dim} features, "
            f"but has shape {array.shape}"
        )
    if is_traced(array):
        return jnp.broadcast_to(array, (dim, 2))
    array = np.asarray(array, float)
    ok = np.isfinite(array).all(-1) & (array[..., 0] < array[..., 1])
    require("range", "a finite (low, high) with low < high", ok, array)
    return np.broadcast_to(array, (dim, 2))
