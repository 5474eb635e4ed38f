"""Draw densities of one dimension: curves, marks for counts, and polar curves for angles.

`d` has one batch axis. `spans` has the range of each member, and `view` that of the whole picture.
"""

import math
from typing import Any

import numpy as np

from prmljax.core.batched import dtype_of
from prmljax.plot.axes import Axes, axes
from prmljax.plot.points import density_at, is_angle, is_discrete
from prmljax.plot.ranges import Span

_GRID = 512
_MOST_MARKS = 100  # a wider range of counts is drawn as a curve
_NARROW_ARC = 0.3  # radians; a narrower range of angles gets straight axes


def _wrapped(angles: np.ndarray, centre: float) -> np.ndarray:
    """Return the same angles, within π of `centre`."""
    return centre + (angles - centre + np.pi) % (2 * np.pi) - np.pi


def _visible_height(x: np.ndarray, y: np.ndarray, view: Span) -> float:
    """Return how high the axis must reach for one curve.

    A density that is greatest at an end of its support may be unbounded there, so it is cut at
    twice its 95th percentile.
    """
    low, high = view.ends
    y = y[(y > 0) & (x >= low) & (x <= high)]
    if len(y) > _MOST_MARKS and y.max() in (y[0], y[-1]):
        return min(y.max(), 2 * np.quantile(y, 0.95))
    return y.max(initial=0)


def draw_curves(ax: Axes, d: Any, spans: Span, view: Span, **style: Any) -> tuple[list, float]:
    """Draw a line for each member, and return the lines and how high the axis must reach."""
    (low, high), discrete = view.ends, is_discrete(d)
    marks = discrete and high - low <= _MOST_MARKS
    if marks:
        counts = np.arange(math.ceil(low), math.floor(high) + 1.0)
        points = np.broadcast_to(counts[:, None, None], (len(counts), *d.batch_shape, 1))
        style = {"marker": "o", "markersize": 4, "linewidth": 0.6 * (d.batch_shape[0] > 1)} | style
        ax.locator_params(axis="x", integer=True)
    else:
        # Each member has a grid of its own too, so that a narrow one is not stepped over.
        grids = [np.linspace(*span, _GRID) for span in (spans.with_margins(), view)]
        points = np.sort(np.concatenate(np.broadcast_arrays(*grids)), 0).astype(dtype_of(d))
        points = points.round() if discrete else points
    x, y = points[..., 0], density_at(d, points)
    y[np.isinf(y) | ((y == 0) & discrete)] = np.nan  # which Matplotlib leaves out
    lines = ax.plot(x, y, **style)
    if marks and len(lines) == 1:
        ax.vlines(x, 0, y, color=lines[0].get_color())
    return lines, max(_visible_height(*curve, view) for curve in zip(x.T, y.T, strict=True))


def _draw_histogram(ax: Axes, x: np.ndarray, view: Span, discrete: bool) -> float:
    """Draw the data on the density's scale, and return the top. Rows out of view still count."""
    low, high = view.ends
    if discrete:
        step = math.ceil((high - low) / _MOST_MARKS)
        edges = np.arange(math.floor(low), high + step + 1, step) - 0.5
    else:  # the rule of Freedman and Diaconis
        width = 2 * np.ptp(np.quantile(x, [0.25, 0.75])) / len(x) ** (1 / 3)
        edges = np.linspace(low, high, int(np.clip((high - low) / (width or np.inf), 20, 100)) + 1)
    heights = np.histogram(x, edges)[0] / (len(x) * np.diff(edges))
    ax.bar(edges[:-1], heights, np.diff(edges), align="edge", color="0.78", zorder=0)
    return heights.max()


def set_limits(ax: Axes, view: Span, top: float, *, keep_view: bool) -> None:
    """Show `view` up to the height `top`, and with `keep_view` also all that was shown before."""
    if ax.name == "polar":
        top = max(1.05 * top, ax.get_ylim()[1] * keep_view)
        ax.set_ylim(0, top)
        ax.set_rorigin(-top / 2)  # type: ignore[attr-defined]
        ax.set_yticks([float(f"{top * share:.1g}") for share in (0.3, 0.7)])
        return
    (left, right), top = view.ends, 1.08 * top or 1
    if keep_view:
        left, right = min(left, ax.get_xlim()[0]), max(right, ax.get_xlim()[1])
        top = max(top, ax.get_ylim()[1])
    ax.set(xlim=(left, right), ylim=(0, top))
    ax.locator_params(axis="x", nbins=6)


def draw_one_dimension(
    ax: Axes | None, d: Any, typical: np.ndarray, data: np.ndarray | None, **style: Any
) -> tuple[Axes, list]:
    """Draw the members over a histogram of any data, and return the axes and the lines.

    The picture covers the `typical` points and the data.
    """
    angle, discrete = is_angle(d), is_discrete(d)
    centre = float(np.angle(np.exp(1j * typical).mean())) if angle else 0.0
    if angle:
        typical, data = _wrapped(typical, centre), None if data is None else _wrapped(data, centre)
    spans = Span.of(typical)
    view = spans.union(*([] if data is None else [Span.of(data)])).with_margins()
    ax = axes(ax, polar=angle and np.ptp(view.ends) > _NARROW_ARC)
    height = "probability" if discrete else "density"
    if ax.name == "polar":
        view = Span(np.array([[centre - np.pi]]), np.array([[centre + np.pi]]))
        ax.set_xlabel(f"angle; the radius is {height}")
    else:
        view = Span(view.low - 0.5, view.high + 0.5) if discrete else view
        ax.set(xlabel="angle in radians" if angle else "value", ylabel=height)
    had_data = ax.has_data()
    lines, top = draw_curves(ax, d, spans, view, **style)
    if data is not None:
        top = max(top, _draw_histogram(ax, data, view, discrete))
    set_limits(ax, view, top, keep_view=had_data)
    return ax, lines
