"""Share weighted points out among the cells of a regular grid."""

import itertools
import math

import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import divide
from prmljax.numerics.reductions.summation import sum_rows


def flat_cells(cells: list[Array], shape: tuple[int, ...]) -> Array:
    """Return the row-major number of each cell, given by its index on each axis; −1 if off grid."""
    flat, inside = jnp.zeros_like(cells[0]), jnp.ones_like(cells[0], bool)
    for cell, size in zip(cells, shape, strict=True):
        flat, inside = flat * size + cell, inside & (cell >= 0) & (cell < size)
    return jnp.where(inside, flat, -1)


def _corner_shares(rows: tuple, _: tuple, unit: Array) -> tuple[Array, ...]:
    """Return the part of each weight, in this unit, that goes to each corner of its cell."""
    weights, *positions = rows
    sides = itertools.product(*((1 - f, f) for f in (x - jnp.floor(x) for x in positions)))
    return tuple(math.prod(factors, start=divide(weights, unit)) for factors in sides)


def linear_bins(positions: list[Array], weights: Array, shape: tuple[int, ...]) -> Array:
    """Return the share of all the weight at each node of a periodic grid, by linear binning.

    `positions` has each coordinate of the points, in cells. Points off the grid go to no node.
    """
    pairs = zip(positions, shape, strict=True)
    positions = [jnp.where((x >= 0) & (x < size), x, -1) for x, size in pairs]
    ids = flat_cells([x.astype(jnp.int32) for x in positions], shape)
    rows, unit = (weights, *positions), lax.stop_gradient(weights).max()
    sums = sum_rows(_corner_shares, rows, (), (unit,), ids=ids, num_groups=math.prod(shape))
    corners, axes = itertools.product((0, 1), repeat=len(shape)), range(len(shape))
    moved = (jnp.roll(s.value.reshape(shape), c, axes) for s, c in zip(sums, corners, strict=True))
    return sum(moved) / divide(weights, unit).sum()
