"""The bins of a histogram: read or choose their edges, and count the rows in each."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.data import constraints
from prmljax.data.inputs import Numbers, Shape, as_array, cast, check, require
from prmljax.data.weighted import Weighted, imputed
from prmljax.kernels import if_concrete, jit
from prmljax.nonparametric.binning import flat_cells
from prmljax.nonparametric.points import MAX_CELLS, extent, read_range, require_spread, static_count
from prmljax.numerics.elementary import nan_unless
from prmljax.numerics.reductions.summation import sum_rows

MAX_DIM = 3


def is_sequence(x: Numbers) -> bool:
    """Return whether `x` has an axis. A list may hold arrays of unequal lengths."""
    return len(x) > 0 if isinstance(x, tuple | list) else np.ndim(x) > 0


def check_edges(name: str, edges: Any) -> None:
    """Require at least two finite, strictly increasing edges on the last axis."""
    if edges.ndim == 0 or edges.shape[-1] < 2:
        raise ValueError(f"{name} must hold at least 2 edges, but has shape {edges.shape}")
    check(name, edges, constraints.real)
    _require_increasing(name, edges)


@if_concrete
def _require_increasing(name: str, edges: Any) -> None:
    rising = np.diff(edges, prepend=-np.inf) > 0
    require(name, f"strictly increasing in {edges.dtype}", rising, edges)


def edges_for(x: Any, weights: Any, bins: Any, limits: Numbers, dtype: np.dtype) -> tuple:
    """Return each feature's edges, from the arguments of `Histogram.fit`."""
    specs = _read_bins(bins, x.shape[1:], dtype)
    even = [isinstance(spec, int) for spec in specs]
    if not any(even):
        if limits is not None:
            raise ValueError("range is for even bins, but bins gives the edges")
        return tuple(specs)
    if limits is None:
        # These are of the values as given, so that a value on an edge stays on it when cast.
        limits = extent(x, weights)
        require_spread(limits, x.ndim == 1, "its bins need a range", even)
    else:
        limits = read_range(limits, len(specs))
    pairs = zip(specs, limits, strict=True)
    return tuple(_even_edges(ends, n, dtype) if isinstance(n, int) else n for n, ends in pairs)


def _read_bins(bins: Any, event: Shape, dtype: np.dtype) -> list[Any]:
    """Return a number of bins or an array of edges for each feature."""
    dim = math.prod(event)
    if dim > MAX_DIM:
        raise ValueError(f"a histogram has 1 to {MAX_DIM} features, but x has {dim}")
    one_each = event and is_sequence(bins)
    listed = list(bins) if one_each else [bins] * dim
    if len(listed) != dim:
        raise ValueError(f"bins must have one entry for each of {dim} features, not {len(listed)}")
    specs: list[Any] = []
    for j, entry in enumerate(listed):
        name = f"bins[{j}]" if one_each else "bins"
        if not is_sequence(entry):
            specs.append(static_count(name, entry))
            continue
        specs.append(cast(as_array(name, entry), dtype))
        if specs[-1].ndim != 1:
            raise ValueError(f"{name} must be a vector of edges, but has shape {specs[-1].shape}")
        check_edges(name, specs[-1])
    cells = math.prod(spec if isinstance(spec, int) else len(spec) - 1 for spec in specs)
    if cells > MAX_CELLS:
        raise ValueError(f"bins makes too large a grid: {cells:,} cells, over {MAX_CELLS:,}")
    return specs


def _even_edges(ends: Any, count: int, dtype: np.dtype) -> Any:
    """Return the edges of `count` even bins. NumPy `ends` give exactly NumPy's edges."""
    if isinstance(ends, np.ndarray):
        return cast(np.linspace(float(ends[0]), float(ends[1]), count + 1), dtype)
    low, high = cast(ends, dtype)
    # XLA multiplies by 1 / count. The correction makes whole steps exact again.
    step = (high - low) / count
    step += lax.stop_gradient(((high - low) - step * count) / count)
    return jnp.append(low + step * jnp.arange(count, dtype=dtype), high)


def bin_numbers(x: Array, axes: tuple[Array, ...]) -> Array:
    """Return the row-major number of the bin of each row of `x`, (N, D), or −1 outside them all."""
    cells = []
    for column, edges in zip(x.T, axes, strict=True):
        after = jnp.searchsorted(edges, column, "right", method="scan_unrolled").astype(jnp.int32)
        cells.append(after - jnp.where(column == edges[-1], jnp.int32(2), 1))
    return flat_cells(cells, tuple(len(edges) - 1 for edges in axes))


@jit
def count_in_bins(rows: Weighted, axes: tuple[Array, ...]) -> Array:
    """Return the total weight in each bin, with an axis for each feature. Bad rows give NaN."""
    shape = tuple(len(edges) - 1 for edges in axes)
    x, weights = imputed(jnp.reshape(rows.columns[0], (-1, len(axes))), rows.weights)
    (sums,) = sum_rows(_as_terms, (weights,), ids=bin_numbers(x, axes), num_groups=math.prod(shape))
    ok = jnp.isfinite(x).all() & jnp.isfinite(weights).all()
    return nan_unless(ok, sums.value.reshape(shape))


def _as_terms(columns: tuple[Array], _: tuple) -> tuple[Array]:
    return columns
