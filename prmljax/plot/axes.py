"""Make Matplotlib's axes, and put users' labels on them as plain text."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from prmljax.core.extras import extra
from prmljax.data.inputs import Shape
from prmljax.kernels import require_concrete

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # so that a "$" is a dollar
COLOURS = 10  # in Matplotlib's cycle, so the most lines that a legend can tell apart
MOST_LINES = 50
MOST_BARS = 2000  # more than a picture has rows of pixels


def require_kind(plot: str, given: Any, kind: type, name: str = "") -> None:
    """Refuse anything but a concrete object of this class, whose `name` is its own by default."""
    if not isinstance(given, kind):
        raise TypeError(f"{plot} needs a {name or kind.__name__}, not a {type(given).__name__}")
    require_concrete("plot", given)


def axes(ax: Axes | None, *, polar: bool = False, height: float = 4.0) -> Axes:
    """Return `ax`, or if it is None, the axes of a new figure of this height in inches."""
    if ax is not None:
        return ax
    figure = extra("matplotlib.pyplot", "plot").figure(figsize=(6.4, height), layout="constrained")
    return figure.add_subplot(polar=polar)


def member_names(labels: Iterable[Any] | None, batch: Shape, shown: Iterable[int]) -> list[str]:
    """Return the label of each member at these flat indices, or with no labels, its index."""
    if labels is None:
        return [", ".join(map(str, np.unravel_index(i, batch))) for i in shown]
    given = [labels] if isinstance(labels, str) else list(labels)
    if len(given) != math.prod(batch):
        raise ValueError(f"labels has {len(given)} entries, but the batch has shape {batch}")
    return [str(given[i]) for i in shown]


def add_legend(ax: Axes, handles: Sequence[Any], title: str | None = None) -> None:
    """Draw a legend of these artists, after any labelled ones that the axes had already."""
    earlier = [h for h in ax.get_legend_handles_labels()[0] if h not in handles]
    if not (every := [*earlier, *handles]):
        return
    beside: dict[str, Any] = (
        {"loc": "upper left", "bbox_to_anchor": (1.08, 1)} if ax.name == "polar" else {}
    )
    # The labels are set afterwards, as `legend` may drop one that starts with an underscore.
    legend = ax.legend(every, ["-"] * len(every), title=title, frameon=False, **beside)
    for text, handle in zip(legend.get_texts(), every, strict=True):
        text.set(text=handle.get_label(), **AS_TEXT)


def interval_name(mass: float) -> str:
    """Return a name such as "95% interval", and refuse an array of masses."""
    if np.ndim(mass):
        raise ValueError(f"mass must be one number, but has shape {np.shape(mass)}")
    return f"{100 * float(mass):g}% interval"
