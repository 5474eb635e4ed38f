"""Draw the lifts of an experiment's metrics."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.core.extras import extra
from prmljax.experiments.readout import RESULT_COLUMNS
from prmljax.experiments.sample_ratio import ALARM
from prmljax.plot.axes import AS_TEXT, Axes
from prmljax.tables.frames import Frame, frame_in_memory, totals_column, wrap_frame
from prmljax.tables.keys.keys import Keys

_MOST_BARS = 100
_LIFTS = "median", "low", "high"


def experiment(readout: Frame, *, ax: Axes | Sequence[Axes] | None = None) -> list[Axes]:
    """Draw each variant's lift and its interval, in a panel for each metric.

    An interval that holds 0 is grey. A row with no lift, such as a baseline's, is left out, and one
    whose `sample_ratio_p` is below 0.001 says so.

    The manual's page "Plots" has the rules that all the pictures keep.

    Args:
        readout: What `pj.experiment` returned, or some of its rows. Up to 100 lifts are drawn.
        ax: Matplotlib's axes, one for each metric; new ones by default.

    Returns:
        The axes of each metric.

    >>> import pandas as pd
    >>> visits = pd.DataFrame({"arm": ["old", "new"] * 50, "ordered": [0, 1, 1, 1] * 25})
    >>> metrics = {"conversion": pj.metrics.Rate("ordered")}
    >>> readout = pj.experiment(visits, variant="arm", baseline="old", metrics=metrics)
    >>> [ax.get_title("left") for ax in pj.plot.experiment(readout)]
    ['conversion']
    """
    wrap_frame(readout, ["metric", *_LIFTS])
    frame = frame_in_memory(readout)
    lifts = np.array([frame[name].cast(nw.Float64).to_numpy() for name in _LIFTS], float)
    drawn = np.isfinite(lifts).all(0)
    if not 0 < drawn.sum() <= _MOST_BARS:
        raise ValueError(f"it draws 1 to {_MOST_BARS} lifts, but the read-out has {drawn.sum():,}")
    metrics = Keys.read(frame, ["metric"], keep_nulls=True)[0]
    metrics, ids = metrics.distinct(frame.implementation.value)
    panels, labels = _panels(ax, np.bincount(ids, drawn)), _labels(frame)
    for i, (panel, title) in enumerate(zip(panels, metrics.labels(len(ids)), strict=True)):
        rows = np.flatnonzero(drawn & (ids == i))
        _draw(panel, lifts[:, rows], [labels[row] for row in rows])
        panel.set_title(title, loc="left", fontsize="medium", fontweight="bold", **AS_TEXT)
    panels[-1].set_xlabel("lift over the baseline: median and interval")
    return panels


def _labels(frame: nw.DataFrame) -> list[str]:
    """Name each row by its segment and its variant, which come before the columns of numbers."""
    names = takewhile(lambda name: name not in RESULT_COLUMNS[1:], frame.columns)
    keys = Keys.read(frame, [name for name in names if name != "metric"], keep_nulls=True)[0]
    columns = [column.labels(len(frame)) for column in keys.columns]
    labels = [", ".join(str(column[i]) for column in columns) for i in range(len(frame))]
    if "sample_ratio_p" in frame.columns:
        for row in np.flatnonzero(totals_column(frame, "sample_ratio_p") < ALARM):
            labels[row] += " (split not as planned)"
    return labels


def _panels(ax: Any, bars: np.ndarray) -> list[Axes]:
    """Return the axes that were given, or new ones with room for these numbers of bars."""
    if ax is None:
        heights = 0.3 * bars.clip(1)
        size = 6.4, 0.4 + (heights + 0.62).sum()
        figure = extra("matplotlib.pyplot", "plot").figure(figsize=size, layout="constrained")
        return list(figure.subplots(len(bars), squeeze=False, height_ratios=heights)[:, 0])
    if len(panels := list(np.ravel(ax))) != len(bars):
        raise ValueError(f"ax must have axes for each of {len(bars)} metrics, not {len(panels)}")
    return panels


def _draw(ax: Axes, lifts: np.ndarray, labels: list[str]) -> None:
    median, low, high = lifts
    rows, colours = np.arange(len(labels)), np.where((low > 0) | (high < 0), "C0", "0.55").tolist()
    ax.hlines(rows, low, high, colors=colours, linewidth=2)
    ax.scatter(median, rows, s=25, c=colours, zorder=3)
    ax.axvline(0, color="0.2", linewidth=0.8, linestyle="--")
    ax.set_yticks(rows, labels, **AS_TEXT)
    ax.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    ax.locator_params(axis="x", nbins=7)
    if not labels:
        ax.text(0.02, 0.5, "nothing to compare", va="center", transform=ax.transAxes)
