"""Draw change points, run lengths and hidden states over time."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from prmljax.core.extras import extra
from prmljax.data.inputs import Numbers, as_array
from prmljax.plot.axes import (
    AS_TEXT,
    COLOURS,
    MOST_LINES,
    Axes,
    add_legend,
    axes,
    member_names,
    require_kind,
)
from prmljax.sequences.changepoint_filter import ChangepointFilter
from prmljax.sequences.changepoints import Changepoints
from prmljax.sequences.hidden_markov import HiddenMarkov

_MOST_STEPS = 2000  # more than a picture has columns of pixels


def changes(
    found: Changepoints, data: Numbers = None, *, times: Any = None, ax: Axes | None = None
) -> Axes:
    """Draw the posterior mean of one series over time, and the probability of a change.

    Dashed lines mark the most probable split. The manual's page "Plots" has the rules that all the
    pictures keep.

    Args:
        found: What `pj.changepoints` returned. Of a batch, pass one series, as in `found[3]`.
        data: Values on the scale of the parameter, such as observed rates, to draw behind it.
        times: A number or a date for each step. By default, the steps count from 0.
        ax: Matplotlib's axes; new ones by default.

    Returns:
        The axes.

    >>> found = pj.changepoints(pj.PoissonModel(pj.Gamma(1.0, 0.1)), [3, 2, 15, 14], hazard=0.01)
    >>> pj.plot.changes(found, [3, 2, 15, 14]).get_ylabel()
    'posterior mean'
    """
    require_kind("changes", found, Changepoints)
    if batch := np.shape(found.log_evidence):
        raise ValueError(f"changes draws one series, but there are {batch}; pass `found[i]`")
    probs = np.asarray(found.prob_change)
    ax, at = _time_axes(ax, times, len(probs))
    if data is not None:
        _draw_data(ax, at, data)
    if found.mean is not None:
        ax.plot(at, np.reshape(np.asarray(found.mean), (len(at), -1))[:, :COLOURS])
    for time in at[np.asarray(found.is_change)][:_MOST_STEPS]:
        ax.axvline(time, color="0.3", linestyle="--", linewidth=0.8)
    ax.set_ylabel("posterior mean")
    shown, right = np.argsort(probs)[-_MOST_STEPS:], ax.twinx()
    right.vlines(at[shown], 0, probs[shown], color="C3", alpha=0.6, linewidth=2)
    right.set_ylim(0, 1)
    right.set_ylabel("probability of a change", color="C3")
    return ax


def run_length(
    watch: ChangepointFilter, *, labels: Iterable[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw `prob_recent(k)` against k, for each series. It rises where a change is probable.

    The manual's page "Plots" has the rules that all the pictures keep.

    Args:
        watch: A filter that has seen some steps. Of a batch, 50 lines at most are drawn.
        labels: A name for each series.
        ax: Matplotlib's axes; new ones by default.

    Returns:
        The axes.

    >>> watch = pj.ChangepointFilter(pj.PoissonModel(pj.Gamma(1.0, 0.1)), hazard=0.01)
    >>> pj.plot.run_length(watch.update([3, 2, 15, 14])).get_xlabel()
    'steps back'
    """
    require_kind("run_length", watch, ChangepointFilter)
    count, steps = math.prod(watch.batch_shape), np.ravel(watch.steps)
    if not steps.any():
        raise ValueError("this filter has seen no steps, so there is nothing to draw")
    lengths, probs = (np.reshape(np.asarray(x), (count, -1)) for x in watch.run_length[:2])
    shown = np.linspace(0, count - 1, min(count, MOST_LINES)).round().astype(int)
    ax, lines = axes(ax), []
    for i, name in zip(shown, member_names(labels, watch.batch_shape, shown), strict=True):
        below = np.cumsum(probs[i] * (lengths[i] < steps[i]))
        k = [0, *lengths[i], steps[i]]
        lines += ax.step(k, [0, *below, below[-1]], where="post", label=name)
    ax.set(xlabel="steps back", ylabel="probability of a change since then", ylim=(-0.02, 1.02))
    ax.locator_params(axis="x", integer=True)
    if count > len(lines):
        ax.set_title(f"{len(lines)} of {count:,} series", fontsize="medium")
    if 1 < count <= COLOURS or (count == 1 and labels is not None):
        add_legend(ax, lines)
    return ax


def states(
    chain: HiddenMarkov,
    x: Numbers,
    *,
    times: Any = None,
    labels: Iterable[Any] | None = None,
    ax: Axes | None = None,
    **columns: Numbers,
) -> Axes:
    """Draw one series in front of the probabilities of its hidden states, stacked to 1.

    The manual's page "Plots" has the rules that all the pictures keep.

    Args:
        chain: One model.
        x: One series, `(T, *event)`, in which NaN is a gap. Only scalars and vectors are drawn.
        times: A number or a date for each step. By default, the steps count from 0.
        labels: A name for each state.
        ax: Matplotlib's axes; new ones by default.
        **columns: As for the model's `smooth`.

    Returns:
        The axes.

    >>> chain = pj.HiddenMarkov([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], pj.Poisson([2.0, 9.0]))
    >>> pj.plot.states(chain, [1, 5, 2, 10, 5, 8]).get_xlabel()
    'step'
    """
    require_kind("states", chain, HiddenMarkov)
    probs = np.asarray(chain.smooth(x, missing="omit", **columns))
    if probs.ndim != 2:
        raise ValueError(f"states draws one series, but there are {probs.shape[1:-1]}")
    (length, count), stride = probs.shape, -(-len(probs) // _MOST_STEPS)
    ax, at = _time_axes(ax, times, length)
    if not isinstance(chain.emissions.support, tuple) and len(chain.emissions.event_shape) < 2:
        _draw_data(ax, at, x, color="0.15")
    starts = np.arange(0, length, stride)
    means = np.add.reduceat(probs, starts) / np.diff(starts, append=length)[:, None]
    names = member_names(labels, (count,), range(count))
    style: dict[str, Any] = {"alpha": 0.35, "step": "mid", "linewidth": 0, "zorder": 0}
    limits, style["transform"] = ax.get_ylim(), ax.get_xaxis_transform()
    bands = ax.stackplot(at[starts], means.T, labels=names, **style)
    ax.set(ylim=limits, ylabel="value")
    add_legend(ax, bands[:COLOURS], "state")
    if legend := ax.get_legend():  # the bands fill the axes, and would hide their own colours
        legend.set_loc("upper left")
        legend.set_bbox_to_anchor((1, 1))
    return ax


def _time_axes(ax: Axes | None, times: Any, length: int) -> tuple[Axes, np.ndarray]:
    """Return the axes, and the place of each step on them."""
    at = np.arange(length) if times is None else np.asarray(times)
    if at.shape != (length,):
        raise ValueError(f"times must have the shape {(length,)}, but has {at.shape}")
    ax = axes(ax)
    if at.dtype.kind == "M":
        dates = extra("matplotlib.dates", "plot")
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator())
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    name = "step" if times is None else getattr(times, "name", None) or "time"
    ax.set_xlabel(str(name), **AS_TEXT)
    return ax, at


def _draw_data(ax: Axes, at: np.ndarray, data: Numbers, color: str = "0.6") -> None:
    values = np.asarray(as_array("data", data), float)
    if values.shape[:1] != at.shape or values.ndim > 2:
        raise ValueError(f"data must have a row for each of {len(at)} steps, but is {values.shape}")
    ax.plot(at, values, ".", color=color, markersize=4 if len(at) < 500 else 1)
