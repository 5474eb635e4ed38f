"""Draw the course of a fit, step by step."""

import math
from itertools import islice

import jax
import numpy as np

from prmljax.core.result import Result
from prmljax.plot.axes import COLOURS, MOST_LINES, Axes, add_legend, axes, require_kind

_MOST_MARKED = 50  # steps; a longer line has no dots


def history(result: Result, *, ax: Axes | None = None) -> Axes:
    """Draw the loss after each step, or for `robbins_monro` and `sequential_mle` the estimate.

    The manual's page "Plots" has the rules that all the pictures keep.

    Args:
        result: What an optimiser returned. Of a batch of them, 50 lines at most are drawn.
        ax: Matplotlib's axes; new ones by default.

    Returns:
        The axes.

    >>> pj.plot.history(pj.minimize(lambda x: (x - 3.0) ** 2, 0.0)).get_ylabel()
    'loss'
    """
    require_kind("history", result, Result)
    ax, step_axis, steps = axes(ax), np.ndim(result.steps), int(np.asarray(result.steps).max())
    marker = "." if steps <= _MOST_MARKED else ""
    lines: list = []
    count = 0  # of the numbers that each step records, drawn or not
    for path, leaf in jax.tree.leaves_with_path(result.history):
        values = np.moveaxis(np.asarray(leaf), step_axis, -1)[..., :steps]
        name = jax.tree_util.keystr(path, simple=True, separator=".").lstrip("_")
        count += math.prod(values.shape[:-1])
        for index in islice(np.ndindex(values.shape[:-1]), MOST_LINES - len(lines)):
            label = name + (str(list(index)) if index else "")
            lines += ax.plot(np.arange(1, steps + 1), values[index], marker=marker, label=label)
    ax.set(xlabel="step", ylabel=result._tracks)
    ax.locator_params(axis="x", integer=True)
    if count > len(lines):
        ax.set_title(f"{len(lines)} of {count:,} lines", fontsize="medium")
    if 1 < count <= COLOURS:
        add_legend(ax, lines)
    return ax
