"""A kernel density on an even grid, by linear binning and FFT (Wand 1994)."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.data.inputs import Shape
from prmljax.kernels import if_concrete
from prmljax.nonparametric.binning import linear_bins
from prmljax.nonparametric.kernels import Kernel
from prmljax.nonparametric.points import MAX_CELLS, extent, static_count
from prmljax.numerics.elementary import as_pivot, by_precision, divide, nan_unless, trailing
from prmljax.numerics.linalg.matrices import invert, square_norm
from prmljax.numerics.reductions.indexing import take

_LEAST_CELLS = {1: 2**14, 2: 2**9}  # on each axis of the grid that the FFT runs on
_WIDEST_CELL = 0.5  # in standard deviations of the kernel


def grid_shape(size: Any, dim: int, batch: Shape) -> tuple[Shape, Shape]:
    """Return the number of points on each axis of the result, and of cells on each of the FFT."""
    if dim not in _LEAST_CELLS:
        raise ValueError(f"on_grid is for one or two features, but data has {dim}")
    sizes = tuple(size) if isinstance(size, tuple | list) else (size,) * dim
    if len(sizes) != dim:
        raise ValueError(f"size must be one integer or {dim}, but is {size}")
    sizes = tuple(static_count("size", n, 2) for n in sizes)
    cells = tuple(max(2 << (n - 1).bit_length(), _LEAST_CELLS[dim]) for n in sizes)
    if math.prod(cells) * math.prod(batch) > MAX_CELLS:
        raise ValueError(
            f"size {size} is too large a grid: it needs "
            f"{math.prod(cells) * math.prod(batch):,} cells of working memory, "
            f"and the limit is {MAX_CELLS:,}"
        )
    return sizes, cells


@if_concrete
def check_cells(widest: Any) -> None:
    """Refuse a grid whose cells are too wide for the kernel."""
    if (widest > _WIDEST_CELL).any():
        raise ValueError(
            "the bandwidth is too small for this grid, whose working cells are "
            f"{np.nanmax(widest):.3g} standard deviations of the kernel, over the "
            f"limit of {_WIDEST_CELL}; narrow the range, raise the size, or use `prob`"
        )


def _interpolate(values: Array, positions: Array, axis: int) -> Array:
    """Interpolate linearly along an axis, at these fractional indices."""
    values = jnp.moveaxis(values, axis, 0)
    floor = lax.stop_gradient(jnp.floor(positions))
    left, right = (take(values, floor.astype(jnp.int32) + i) for i in (0, 1))
    return jnp.moveaxis(left + trailing(positions - floor, left.ndim - 1) * (right - left), 0, axis)


def gridded(
    kernel: Kernel,
    data: Array,
    weights: Array,
    factor: Array,
    limits: Array | None,
    sizes: Shape,
    cells: Shape,
) -> tuple[tuple[Array, ...], Array, Array]:
    """Return the axes, the density, and the widest cell in standard deviations of the kernel.

    The convolution is done on a periodic grid of `cells`, which passes the axes by margins within
    which the kernel vanishes. Points beyond them then do not count, and none wraps around.
    """
    dim, dtype, largest = len(cells), data.dtype, abs(factor).max(1)
    unit = kernel.variance(dim) ** 0.5
    std = unit * largest * jnp.sqrt(square_norm(divide(factor, largest[:, None])))
    if limits is None:
        limits = extent(data, weights) + jnp.stack([-4 * std, 4 * std], 1)
    axes = tuple(
        jnp.linspace(x[0], x[1], n, dtype=dtype) for x, n in zip(limits, sizes, strict=True)
    )
    # Each is rounded once, or a point's cell and its fraction could come from different positions.
    (lows, highs), margins = as_pivot(limits.T), as_pivot(by_precision(data, 6.0, 8.5) * std)
    steps = as_pivot((highs - lows + 2 * margins) / np.array(cells, dtype))
    lows, margins, steps = lax.optimization_barrier((lows, margins, steps))  # not once a point

    def position(x: Array, j: int) -> Array:
        return ((x - lows[j]) + margins[j]) / steps[j]

    mass = linear_bins([position(data[:, j], j) for j in range(dim)], weights, cells)
    per_cell = invert(factor) * steps  # column j is the change in z from cell to cell on axis j
    lags = jnp.ix_(*(jnp.fft.ifftshift(jnp.arange(n, dtype=dtype) - n // 2) for n in cells))
    z = sum(trailing(per_cell[:, j], dim) * lag for j, lag in enumerate(lags))
    window = kernel.on_cells(jnp.asarray(z), trailing(abs(per_cell).sum(1), dim))
    density = jnp.fft.irfftn(jnp.fft.rfftn(mass) * jnp.fft.rfftn(window / window.sum()), cells)
    for j, x in enumerate(axes):
        density = divide(_interpolate(density, position(x, j), j), steps[j])
    widest = jnp.sqrt(square_norm(per_cell.T).max()) / unit
    ok = (widest <= _WIDEST_CELL) & (lows <= highs).all()
    return axes, nan_unless(ok, jnp.maximum(density, 0)), widest
