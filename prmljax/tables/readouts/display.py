"""Lay out a table for display: its first rows as text, and its statistics as columns."""

from typing import Any

import numpy as np

from prmljax.tables.readouts.readout import Readout
from prmljax.tables.statistics.key_statistics import KeyStatistics
from prmljax.tables.summing.arguments import ColumnLayout

ROWS = 8  # that a repr shows
_WIDTH = 26  # the most characters of a key


def _cell(key: Any) -> str:
    """Write a key on one line of limited width."""
    text = str(key) if str(key).isprintable() else repr(key)
    return text if len(text) <= _WIDTH else text[: _WIDTH - 1] + "…"


def table_text(model_name: str, head: Readout, count: np.ndarray) -> str:
    """Return a table's repr, given the readout of its first keys and every key's count.

    It shows moments, as quantiles would compile slowly.
    """
    columns = [(str.ljust, [_cell(c.name), *map(_cell, c.labels(ROWS))]) for c in head.keys.columns]
    columns.append((str.rjust, ["count", *(f"{x:,.7g}" for x in count[head.source[:ROWS]])]))
    for name in "mean", "std":
        values = getattr(head.posteriors.moments, name)[head.index[:ROWS]]
        columns.append((str.rjust, [name, *(f"{x:.4g}" for x in values)]))
    cells = [[pad(x, max(map(len, texts))) for x in texts] for pad, texts in columns]
    keys = f"{len(count):,} key{'s' * (len(count) != 1)}"
    title = f"KeyedModel of {model_name} with {keys}: {head.name}"
    more = ["…"] * (max(len(count), len(head.keys)) > ROWS)
    return "\n".join([title, *map("  ".join, zip(*cells, strict=True)), *more])


def total_columns(statistics: KeyStatistics, layout: ColumnLayout) -> dict[str, np.ndarray]:
    """Return a column for each statistic, or for each of its entries, as in `mean[height]`.

    An axis of classes or of a vector's columns has their names. Any other axis is numbered.
    """
    features = (*layout.names["features"], "x") if "features" in layout.names else ()
    labels = features or layout.names.get("x") or tuple(map(str, layout.classes))
    columns, sums = {}, statistics.sums
    for name, x in sums.shown(statistics.arrays).items():
        named = name in sums.class_axes and x.shape[-1:] == (len(labels),)
        for entry in np.ndindex(x.shape[1:]):
            words = ", ".join(labels[i] if named else str(i) for i in entry)
            columns[name + f"[{words}]" * bool(entry)] = x[:, *entry]
    return columns
