"""Draw a density, or a model's prior against its posterior."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from prmljax.conjugate.model import ConjugateModel, is_improper
from prmljax.data.inputs import Numbers
from prmljax.plot.axes import COLOURS, MOST_LINES, Axes, add_legend, member_names, require_kind
from prmljax.plot.contours import draw_two_dimensions
from prmljax.plot.curves import draw_curves, draw_one_dimension, set_limits
from prmljax.plot.members import require_drawable, select_members, valid_members
from prmljax.plot.points import dimension, read_points, typical_points
from prmljax.plot.ranges import Span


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
    dim, batch = dimension(d), d.batch_shape
    if dim not in (1, 2):
        raise ValueError(
            f"density draws one or two dimensions, but this {type(d).__name__} has {dim}; "
            "take a marginal, or use `intervals`"
        )
    points = None if data is None else read_points(d, data)
    shown = valid_members(d, MOST_LINES)
    names, d = member_names(labels, batch, shown), select_members(d, shown)
    one_colour = len(shown) > COLOURS
    style = {"color": "C0", "alpha": 0.35, "linewidth": 0.8} if one_colour else {}
    draw = draw_one_dimension if dim == 1 else draw_two_dimensions
    ax, lines = draw(ax, d, typical_points(d, points), points, **style)
    note = f"{len(shown):,} of {math.prod(batch):,} members"
    if one_colour:
        lines[0].set_label(note)
        add_legend(ax, lines[:1])
    elif batch or labels is not None:
        for line, name in zip(lines, names, strict=True):
            line.set_label(name)
        add_legend(ax, lines, note if len(shown) < math.prod(batch) else None)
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
    require_kind("update", model, ConjugateModel, "conjugate model")
    name, posterior = next(iter(model.marginals().items()))
    if labels is None and not posterior.batch_shape:
        labels = "posterior"
    earlier = 0 if ax is None else len(ax.lines)
    ax = density(posterior, labels=labels, ax=ax)
    ax.set_xlabel(name)
    if not is_improper(model):
        prior = model.prior._scalar_marginals()[0]
        shown = valid_members(posterior, MOST_LINES)
        _draw_priors(ax, select_members(prior, shown), list(ax.lines)[earlier:])
    return ax


def _draw_priors(ax: Axes, prior: Any, posterior_lines: list) -> None:
    """Draw each member's prior in its posterior's colour, or one grey line if they are all equal.

    The view grows by at most its own width on each side, and to twice its height.
    """
    spans, (left, right) = Span.of(typical_points(prior)), ax.get_xlim()
    wanted, width = spans.union().with_margins(), right - left
    view = Span(wanted.low.clip(left - width, left), wanted.high.clip(right, right + width))
    lines, top = draw_curves(ax, prior, spans, view, linestyle="--", linewidth=1, color="0.45")
    if any(np.ptp(np.asarray(parameter)) for parameter in jax.tree.leaves(prior)):
        for line, match in zip(lines, posterior_lines, strict=True):
            line.set(color=match.get_color(), alpha=match.get_alpha())
    else:
        for copy in lines[1:]:
            copy.remove()
    lines[0].set_label("prior")
    set_limits(ax, view, min(top, 2 * ax.get_ylim()[1]), keep_view=True)
    named = posterior_lines if len(posterior_lines) <= COLOURS else posterior_lines[:1]
    title = ax.get_legend().get_title().get_text()  # type: ignore[union-attr]
    add_legend(ax, [*named, lines[0]], title or None)
