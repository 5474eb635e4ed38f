"""Draw the median and the interval of each member of a batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from prmljax.core.distribution import Distribution
from prmljax.fitting.shrinkage_result import Shrinkage
from prmljax.kernels import require_concrete
from prmljax.plot.axes import AS_TEXT, MOST_BARS, Axes, axes, interval_name, member_names
from prmljax.plot.members import require_drawable
from prmljax.tables.keyed import KeyedModel, state_of

_MOST_NAMED = 40


def _scalars(d: Any, labels: Iterable[Any] | None) -> tuple[Any, str, Iterable[Any] | None]:
    """Return the batch of scalars whose intervals stand for `d`, their name and their labels."""
    if isinstance(d, KeyedModel):
        readout = state_of(d).readout()
        d, name, keys = readout.posterior, readout.name, readout.keys
        if labels is None and len(keys) <= _MOST_NAMED:
            cells = zip(*(column.labels(_MOST_NAMED) for column in keys.columns), strict=True)
            labels = [", ".join(map(str, row)) for row in cells]
    elif isinstance(d, Shrinkage):
        require_concrete("plot", d)
        name = "effect"
    else:
        require_drawable(d)
        d, name = d._scalar_marginals() if isinstance(d, Distribution) else (d, "value")
    if not hasattr(d, "interval"):
        raise ValueError(f"intervals needs quantiles, which a {type(d).__name__} does not have")
    return d, name, labels


def _draw_named(ax: Axes, bars: np.ndarray, names: list[str]) -> None:
    """Draw bars of (low, median, high) from the top down, each beside its name."""
    (low, median, high), rows = bars, np.arange(len(names))
    (dots,) = ax.plot(median, rows, "o", markersize=4)
    ax.hlines(rows, low, high, color=dots.get_color())
    ax.set_yticks(rows, names, **AS_TEXT)
    ax.set_ylim(len(names) - 0.4, -0.6)


def _draw_ranked(ax: Axes, bars: np.ndarray) -> None:
    """Draw bars of (low, median, high) at evenly spaced ranks of the median."""
    order = np.argsort(bars[1])[: np.count_nonzero(~np.isnan(bars[1]))]  # NaN sorts last
    ranks = np.unique(np.linspace(1, len(order), MOST_BARS).round().astype(int))
    low, median, high = bars[:, order[ranks - 1]]
    (dots,) = ax.plot(median, ranks, "o", markersize=1)
    width = 300 / max(len(ranks), 200)
    ax.hlines(ranks, low, high, color=dots.get_color(), alpha=0.25, linewidth=width)
    ax.set_ylabel(f"rank by median, of {len(order):,}")
    # A few members with hardly any data must not set the range.
    left, right = np.quantile(low, 0.025), np.quantile(high, 0.975)
    margin = (right - left) / 2
    left, right = max(left - margin, low.min()), min(right + margin, high.max())
    if np.isfinite([left, right]).all() and left < right:
        ax.set_xlim(left - margin / 20, right + margin / 20)


def intervals(
    d: Any, labels: Iterable[Any] | None = None, mass: float = 0.95, *, ax: Axes | None = None
) -> Axes:
    """Draw each member's median and central interval.

    Up to 40 members are named, in their order. More are sorted by median and shown by rank, and
    of over 2,000, evenly spaced ranks are drawn. A NaN member has no bar.

    The manual's page "Plots" has the rules that all the pictures keep.

    Args:
        d: A distribution with quantiles. A vector is drawn as its marginals, a matrix as those of
            its diagonal, and a (mean, precision) pair as the mean alone. Of a `KeyedModel`, the
            posterior that its `summary` gives; of a `Shrinkage`, each effect's.
        labels: A name for each bar; for a `KeyedModel`, its keys by default.
        mass: The probability in each interval.
        ax: Matplotlib's axes; new ones by default.

    Returns:
        The axes.

    >>> ax = pj.plot.intervals(pj.Beta([2.0, 8.0], 6.0), ["old", "new"])
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['old', 'new']
    """
    d, name, labels = _scalars(d, labels)
    xlabel = f"{name}: median and {interval_name(mass)}"
    (low, high), (median, _) = d.interval(mass), d.interval(0.0)  # one kernel serves both
    bars, count = np.reshape([np.asarray(x) for x in (low, median, high)], (3, -1)), low.size
    names = member_names(labels, low.shape, range(count) if count <= _MOST_NAMED else ())
    if np.isnan(bars[1]).all():
        raise ValueError(f"no member of this {type(d).__name__} has valid parameters to draw")
    if names:
        ax = axes(ax, height=1.2 + 0.24 * count)
        _draw_named(ax, bars, names)
        ax.set_ylabel("member" if labels is None else "")
    else:
        _draw_ranked(ax := axes(ax), bars)
    ax.set_xlabel(xlabel)
    ax.locator_params(axis="x", nbins=6)
    return ax
