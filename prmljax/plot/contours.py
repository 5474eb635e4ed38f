"""Draw densities of two dimensions, as contours that hold given masses."""

import math
from typing import Any

import numpy as np

from prmljax.core.distribution import Distribution
from prmljax.plot.axes import Axes, axes
from prmljax.plot.points import density_at, is_discrete
from prmljax.plot.ranges import Span

_MASSES = np.array([0.99, 0.9, 0.5])
_GRID = 128  # on each axis
_DRAWS = 2048  # whose densities set the levels
_MOST_DOTS = 20_000


def draw_two_dimensions(
    ax: Axes | None, d: Any, typical: np.ndarray, data: np.ndarray | None, **style: Any
) -> tuple[Axes, list]:
    """Draw the members over dots for any data, and return the axes and a legend's handles.

    `d` has one batch axis, and `typical` holds draws from it, `(N, member, 2)`.
    """
    if is_discrete(d):
        raise ValueError(f"contours need continuous values, but a {type(d).__name__} has counts")
    low, high = Span.of(typical).with_margins().with_margins()
    unit_square = np.stack(np.meshgrid(*[np.linspace(0, 1, _GRID)] * 2), -1)[:, :, None]
    grid = low + unit_square * (high - low)
    heights = np.nan_to_num(density_at(d, grid), posinf=0)
    # The density at a draw is above its p-quantile with chance 1 − p, so that much lies inside.
    all_levels = np.quantile(density_at(d, typical[:_DRAWS]), 1 - _MASSES, 0, method="lower")
    ax = axes(ax)
    handles = ax.plot(*np.empty((2, 0, len(low))), **style)  # empty lines, which choose the colours
    for i, handle in enumerate(handles):
        levels, (x, y) = np.unique(all_levels[:, i]), np.moveaxis(grid[:, :, i], -1, 0)
        widths = np.linspace(0.6, 1.8, len(levels))
        ax.contour(x, y, heights[..., i], levels, colors=[handle.get_color()], linewidths=widths)
    if data is not None:
        x, y = data[:: math.ceil(len(data) / _MOST_DOTS), 0].T
        ax.scatter(x, y, s=np.clip(3000 / len(x), 1, 12), color="0.6", zorder=0, linewidth=0)
    names = (d if isinstance(d, Distribution) else Distribution)._value_names
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.use_sticky_edges = False
    ax.locator_params(nbins=6)
    return ax, handles
