"""Draw shrunken effects against their estimates."""

from typing import Any

import numpy as np

from prmljax.data.pytree import replace
from prmljax.fitting.shrinkage_result import Shrinkage
from prmljax.plot.axes import MOST_BARS, Axes, add_legend, axes, interval_name, require_kind

_MOST_BOLD = 40  # effects


def _thinned(x: np.ndarray) -> np.ndarray:
    """Return the indices of at most `MOST_BARS` values, evenly spaced by rank and by value.

    By rank alone, the few large effects would be left out.
    """
    if len(x) <= MOST_BARS:
        return np.arange(len(x))
    order, steps = np.argsort(x), np.linspace(0, 1, MOST_BARS // 2)
    by_value = np.searchsorted(x[order], np.interp(steps, [0, 1], [x.min(), x.max()]))
    return order[np.union1d(by_value, (steps * (len(x) - 1)).astype(int))]


def shrinkage(shrunk: Shrinkage, mass: float = 0.95, *, ax: Axes | None = None) -> Axes:
    """Draw each effect's posterior mean and interval against its estimate.

    The diagonal is no shrinkage. Effects whose `lfsr` is below 1 − `mass` have their own colour.
    Of over 2,000, those at evenly spaced ranks and values of the estimate are drawn.

    The manual's page "Plots" has the rules that all the pictures keep.

    Args:
        shrunk: What `pj.adaptive_shrinkage` returned.
        mass: The probability in each interval.
        ax: Matplotlib's axes; new ones by default.

    Returns:
        The axes.

    >>> shrunk = pj.adaptive_shrinkage([0.3, -1.1, 0.6, 8.0, -0.2, 1.4], 1.0)
    >>> pj.plot.shrinkage(shrunk).get_xlabel()
    'estimate'
    """
    require_kind("shrinkage", shrunk, Shrinkage)
    ylabel, estimate = f"effect: mean and {interval_name(mass)}", np.asarray(shrunk.estimate)
    valid = np.flatnonzero(np.isfinite(estimate) & (np.asarray(shrunk.standard_error) >= 0))
    rows = valid[_thinned(estimate[valid])]
    each = {name: getattr(shrunk, name) for name in ("estimate", "standard_error", "df")}
    drawn = replace(shrunk, **{k: np.asarray(v)[rows] for k, v in each.items() if v is not None})
    x = estimate[rows]
    low, high, mean, lfsr = map(np.asarray, (*drawn.interval(mass), drawn.mean, drawn.lfsr))
    ax, level, dots = axes(ax), 1 - float(mass), []
    size, alpha = (4.0, 1.0) if len(rows) <= _MOST_BOLD else (1.5, 0.15)
    ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8, linestyle="--")
    for chosen, sign in (lfsr >= level, "≥"), (lfsr < level, "<"):
        label = f"lfsr {sign} {level:.3g}"
        dots += ax.plot(x[chosen], mean[chosen], "o", markersize=size, label=label)
        style: dict[str, Any] = {"color": dots[-1].get_color(), "alpha": alpha, "linewidth": 1}
        ax.vlines(x[chosen], low[chosen], high[chosen], zorder=1, **style)
    ax.set(xlabel="estimate", ylabel=ylabel)
    if len(rows) < len(valid):
        ax.set_title(f"{len(rows):,} of {len(valid):,} effects", fontsize="medium")
    add_legend(ax, dots)
    return ax
