"""Densities of one or two dimensions."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from prmljax.conjugate.model import ConjugateModel, is_improper
from prmljax.core.batched import dtype_of
from prmljax.core.distribution import Distribution
from prmljax.data.constraints import simplex
from prmljax.data.inputs import Numbers, as_array
from prmljax.plot.axes import COLOURS, Axes, add_legend, axes, member_names
from prmljax.plot.members import (
    Span,
    marginals,
    picked,
    require_drawable,
    typical_values,
    valid_members,
)

_MOST_CURVES = 50
_POINTS, _SIDE = 512, 128  # of a grid in one dimension, and on each axis of one in two
_MOST_COUNTS = 100  # that are drawn as separate marks
_MOST_DOTS = 20_000
_MASSES = 0.99, 0.9, 0.5  # inside the contours
_NARROW_ARC = 0.3  # radians
_GREY = "0.78"


def _on_simplex(d: Any) -> bool:
    return isinstance(getattr(d, "support", None), type(simplex))


def _is_angle(d: Any) -> bool:
    return isinstance(d, Distribution) and d._circular


def _dimension(d: Any) -> int:
    if _on_simplex(d):
        return d.event_shape[0] - 1
    events = d.event_shape if isinstance(getattr(d, "support", None), tuple) else [d.event_shape]
    return sum(map(math.prod, events))


def _heights(d: Any, points: np.ndarray) -> np.ndarray:
    """The density at (..., member, coordinate). On a simplex, the last coordinate is implied."""
    x: Any = points.astype(dtype_of(d))
    if _on_simplex(d):
        x = np.concatenate([x, 1 - x.sum(-1, keepdims=True)], -1)
    if isinstance(getattr(d, "support", None), tuple):
        x = tuple(x[..., i].reshape(x.shape[:-1] + e) for i, e in enumerate(d.event_shape))
    else:
        x = x.reshape(x.shape[:-1] + d.event_shape)
    return np.exp(np.asarray(d.log_prob(x), float))


def _read_data(data: Numbers, d: Any) -> np.ndarray:
    """Its finite rows, as (N, 1, coordinate)."""
    pair = isinstance(data, tuple) and isinstance(getattr(d, "support", None), tuple)
    x = np.asarray(as_array("data", data), float)
    x, dim = x.T if pair else x, _dimension(d)
    width = dim + _on_simplex(d)
    if x.shape[1:] != (width,) and not (x.ndim == 1 == width):
        wanted = "(N,)" if width == 1 else f"(N, {width})"
        raise ValueError(f"data must have shape {wanted}, but has shape {x.shape}")
    x = x.reshape(len(x), 1, width)[..., :dim]
    x = x[np.isfinite(x).all((1, 2))]
    if not len(x):
        raise ValueError("data has no row without a gap")
    return x


def _turned(angles: np.ndarray, like: np.ndarray) -> np.ndarray:
    """The same angles, within π of the mean direction of `like`."""
    centre = np.angle(np.exp(1j * like).mean())
    return centre + (angles - centre + np.pi) % (2 * np.pi) - np.pi


def _is_discrete(d: Any) -> bool:
    return getattr(getattr(d, "support", None), "integer", False)


def _curves(ax: Axes, d: Any, own: Span, view: Span, **style: Any) -> tuple[list, float]:
    """A line for each member, and how high the axis must reach."""
    # Each member has a grid of its own too, so that a narrow one is not stepped over.
    grids = np.broadcast_arrays(*(np.linspace(*span, _POINTS) for span in (own.padded(), view)))
    x = np.sort(np.concatenate(grids), 0).astype(dtype_of(d))
    if marks := _is_discrete(d) and np.ptp(view) <= _MOST_COUNTS:
        x = np.arange(math.ceil(view.low.item()), math.floor(view.high.item()) + 1.0)
        x = np.broadcast_to(x[:, None, None], (len(x), *d.batch_shape, 1))
        style = {"marker": "o", "markersize": 4, "linewidth": 0.6 * (x.shape[1] > 1)} | style
        ax.locator_params(axis="x", integer=True)
    elif _is_discrete(d):
        x = x.round()
    x, y = x[..., 0], _heights(d, x)
    y[np.isinf(y) | ((y == 0) & _is_discrete(d))] = np.nan
    tops = []
    for places, heights in zip(x.T, y.T, strict=True):
        # A density that is greatest at an end of its support may be unbounded there.
        seen = heights[(heights > 0) & (places >= view.low.item()) & (places <= view.high.item())]
        cut = len(seen) > _MOST_COUNTS and seen.max() in (seen[0], seen[-1])
        tops.append(min(seen.max(), 2 * np.quantile(seen, 0.95)) if cut else seen.max(initial=0))
    lines = ax.plot(x, y, **style)
    if marks and len(lines) == 1:
        ax.vlines(x, 0, y, color=lines[0].get_color())
    return lines, max(tops)


def _bars(ax: Axes, x: np.ndarray, view: Span, discrete: bool) -> float:
    """A histogram on the density's scale, in which rows out of view still count."""
    low, high = view.low.item(), view.high.item()
    width = 2 * np.ptp(np.quantile(x, [0.25, 0.75])) / len(x) ** (1 / 3)  # Freedman and Diaconis
    edges = np.linspace(low, high, int(np.clip((high - low) / (width or np.inf), 20, 100)) + 1)
    if discrete:
        step = math.ceil((high - low) / _MOST_COUNTS)
        edges = np.arange(math.floor(low), high + step + 1, step) - 0.5
    heights = np.histogram(x, edges)[0] / (len(x) * np.diff(edges))
    ax.bar(edges[:-1], heights, np.diff(edges), align="edge", color=_GREY, zorder=0)
    return heights.max()


def _frame(ax: Axes, view: Span, top: float, xlabel: str, ylabel: str, had_data: bool) -> None:
    """Set the limits, and keep in view what was on the axes before."""
    if ax.name == "polar":
        top = max(1.05 * top, ax.get_ylim()[1] * had_data)
        ax.set(ylim=(0, top), xlabel=f"angle; the radius is {ylabel}")
        ax.set_rorigin(-top / 2)  # type: ignore[attr-defined]
        ax.set_yticks([float(f"{top * share:.1g}") for share in (0.3, 0.7)])
        return
    left, right, top = view.low.item(), view.high.item(), 1.08 * top or 1
    if had_data:
        left, right = min(left, ax.get_xlim()[0]), max(right, ax.get_xlim()[1])
        top = max(top, ax.get_ylim()[1])
    ax.set(xlim=(left, right), ylim=(0, top), xlabel=xlabel, ylabel=ylabel)
    ax.locator_params(axis="x", nbins=6)


def _lines(ax: Axes | None, d: Any, draws: np.ndarray, data: Any, **style: Any) -> tuple:
    if _is_angle(d):
        draws, data = _turned(draws, draws), None if data is None else _turned(data, draws)
    own = Span.of(draws)
    view = own.whole(*([] if data is None else [Span.of(data)])).padded()
    ax = axes(ax, polar=_is_angle(d) and np.ptp(view) > _NARROW_ARC)
    if ax.name == "polar":
        centre = np.angle(np.exp(1j * draws).mean((0, 1), keepdims=True))[0]
        view = Span(centre - np.pi, centre + np.pi)
    elif _is_discrete(d):
        view = Span(view.low - 0.5, view.high + 0.5)
    had_data = ax.has_data()
    lines, top = _curves(ax, d, own, view, **style)
    top = top if data is None else max(top, _bars(ax, data, view, _is_discrete(d)))
    names = "angle in radians" if _is_angle(d) else "value"
    _frame(ax, view, top, names, "probability" if _is_discrete(d) else "density", had_data)
    return ax, lines


def _contours(ax: Axes, d: Any, draws: np.ndarray, data: Any, **style: Any) -> list:
    if _is_discrete(d):
        raise ValueError(f"contours need continuous values, but a {type(d).__name__} has counts")
    low, high = Span.of(draws).padded().padded()
    steps = np.stack(np.meshgrid(*[np.linspace(0, 1, _SIDE)] * 2), -1)[:, :, None]
    grid = low + steps * (high - low)
    heights, drawn = np.nan_to_num(_heights(d, grid), posinf=0), _heights(d, draws[: _POINTS * 4])
    handles = ax.plot(np.empty((0, len(low))), np.empty((0, len(low))), **style)
    for i, handle in enumerate(handles):
        # The density at a draw is below its p-quantile with chance p, so 1 − p lies inside.
        levels = np.unique(np.quantile(drawn[:, i], 1 - np.array(_MASSES), method="lower"))
        x, y = np.moveaxis(grid[:, :, i], -1, 0)
        widths = np.linspace(0.6, 1.8, len(levels))
        ax.contour(x, y, heights[..., i], levels, colors=[handle.get_color()], linewidths=widths)
    if data is not None:
        dots = data[:: -(-len(data) // _MOST_DOTS), 0]
        ax.scatter(
            dots[:, 0], dots[:, 1], s=np.clip(3000 / len(dots), 1, 12), color="0.6", zorder=0, lw=0
        )
    names = (d if isinstance(d, Distribution) else Distribution)._value_names
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.use_sticky_edges = False
    ax.locator_params(nbins=6)
    return handles


def density(
    d: Any, data: Numbers = None, *, labels: Iterable[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a density: a curve, marks for counts, a polar curve for angles, or contours.

    The contours of a pair hold 50%, 90% and 99% of its mass. Of a large batch, 50 evenly spaced
    members are drawn, and the legend says so.

    The manual's page "Plots" says how the range is chosen.

    Args:
        d: A distribution of one or two dimensions, or a `KNNDensity`.
        data: Rows to show behind it, as a histogram or as dots. Those with gaps are left out.
        labels: A name for each member of the batch.
        ax: Matplotlib's axes; new ones by default.

    Returns:
        The axes.

    >>> ax = pj.plot.density(pj.Beta([2.0, 8.0], 6.0), labels=["old", "new"])
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['old', 'new']
    """
    require_drawable(d)
    dim, batch = _dimension(d), d.batch_shape
    if dim not in (1, 2):
        raise ValueError(
            f"density draws one or two dimensions, but this {type(d).__name__} has {dim}; "
            "take a marginal, or use `intervals`"
        )
    data, shown = None if data is None else _read_data(data, d), valid_members(d, _MOST_CURVES)
    names, d = member_names(labels, batch, shown), picked(d, shown)
    if (draws := typical_values(d)) is None:
        if data is None:
            raise ValueError(f"{type(d).__name__} has no `sample`, so pass data to set the range")
        draws = np.broadcast_to(data, (len(data), len(shown), dim))
    style = {"color": "C0", "alpha": 0.35, "linewidth": 0.8} if len(shown) > COLOURS else {}
    if dim == 1:
        ax, lines = _lines(ax, d, draws[..., :1], data, **style)
    else:
        lines = _contours(ax := axes(ax), d, draws[..., :2], data, **style)
    note = f"{len(shown):,} of {math.prod(batch):,} members"
    if style:
        lines, names = lines[:1], [note]
    if batch or labels is not None:
        for line, name in zip(lines, names, strict=True):
            line.set_label(name)
        add_legend(ax, lines, None if style or len(shown) == math.prod(batch) else note)
    return ax


def update(
    model: ConjugateModel, *, labels: Iterable[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a model's prior, dashed, against its posterior.

    A vector is drawn as its marginals, a matrix as those of its diagonal, and a mean with an
    unknown precision as the mean alone. An improper prior is left out. The view follows the
    posterior, so a much wider prior looks flat.

    The manual's page "Plots" says how the range is chosen.

    Args:
        model: A conjugate model.
        labels: A name for each posterior curve.
        ax: Matplotlib's axes; new ones by default.

    Returns:
        The axes.

    >>> ax = pj.plot.update(pj.BernoulliModel(pj.Beta(2.0, 2.0)).update([1, 1, 0]))
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['posterior', 'prior']
    """
    if not isinstance(model, ConjugateModel):
        raise TypeError(f"update needs a conjugate model, not a {type(model).__name__}")
    require_drawable(model.posterior())
    posterior = marginals(model.posterior())[0]
    labels = "posterior" if labels is None and not posterior.batch_shape else labels
    first = len(ax.lines) if ax is not None else 0
    ax = density(posterior, labels=labels, ax=ax)
    ax.set_xlabel(model._unknown)
    if is_improper(model):
        return ax
    prior = picked(marginals(model.prior)[0], valid_members(posterior, _MOST_CURVES))
    own, (left, right) = Span.of(typical_values(prior)), ax.get_xlim()  # type: ignore[arg-type]
    reach = right - left
    wanted = own.whole().padded()
    view = Span(wanted.low.clip(left - reach, left), wanted.high.clip(right, right + reach))
    lines = list(ax.lines)[first:]
    dashed, top = _curves(ax, prior, own, view, linestyle="--", linewidth=1, color="0.45")
    if any(np.ptp(np.asarray(parameter)) for parameter in jax.tree.leaves(prior)):
        for line, match in zip(dashed, lines, strict=True):
            line.set(color=match.get_color(), alpha=match.get_alpha())
    else:
        for copy in dashed[1:]:
            copy.remove()
    dashed[0].set_label("prior")
    _frame(ax, view, min(top, 2 * ax.get_ylim()[1]), ax.get_xlabel(), "density", True)
    title = ax.get_legend().get_title().get_text()  # type: ignore[union-attr]
    add_legend(ax, [*(lines if len(lines) <= COLOURS else lines[:1]), dashed[0]], title or None)
    return ax
