"""Match the argument of `drop`, `discount` or `merge` with a table, by key and by name."""

from typing import Any

import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.data.constraints import unit_interval
from prmljax.data.inputs import as_array, check
from prmljax.data.pytree import static_names
from prmljax.kernels import require_concrete
from prmljax.tables.frames import (
    Frame,
    column_names,
    frame_in_memory,
    library_of,
    quoted_list,
    wrap_frame,
)
from prmljax.tables.keys.keys import Keys
from prmljax.tables.statistics.key_statistics import KeyStatistics
from prmljax.tables.statistics.sums import ClassSums, MomentSums
from prmljax.tables.summing.arguments import ColumnLayout


def _split_columns(frame: Frame, by: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return the frame's key columns, of which it needs at least one, and its others."""
    columns = column_names(wrap_frame(frame))
    if not (names := [name for name in by if name in columns]):
        wanted, found = quoted_list(by), quoted_list(columns)
        raise ValueError(f"the frame has none of the key columns {wanted}; it has {found}")
    return names, [name for name in columns if name not in by]


def matching_keys(keys: Keys, frame: Frame) -> tuple[np.ndarray, str]:
    """Return which keys agree with a row of the frame, and the frame's library."""
    names, others = _split_columns(frame, keys.names)
    if others and (lacking := [name for name in keys.names if name not in names]):
        raise ValueError(
            f"the frame lacks the key column {quoted_list(lacking)}, but has "
            f"{quoted_list(others)}; to drop every key that matches in {quoted_list(names)} alone, "
            "give a frame with no other column"
        )
    rows = frame_in_memory(frame, names)
    given, backend = Keys.read(rows, names, keep_nulls=True)[0], rows.implementation.value
    ids = Keys.concat([keys.select(names), given], backend).factorize(backend)
    return np.isin(ids[: len(keys)], ids[len(keys) :]), backend


def _as_frame(series: Any, by: tuple[str, ...]) -> Frame:
    """Return a pandas Series as a frame. An index with no names holds all the key columns."""
    if not any(series.index.names) and series.index.nlevels == len(by):
        series = series.rename_axis(list(by))
    return series.to_frame("factor" + "_" * max(map(len, by), default=0))


def factors_for(keys: Keys, factor: Any) -> np.ndarray:
    """Return one factor in [0, 1], or one for each key: in order, or from a frame by key."""
    if library_of(factor) == "pandas" and hasattr(factor, "iloc") and factor.ndim == 1:
        factor = _as_frame(factor, keys.names)
    if not hasattr(factor, "columns") and not hasattr(factor, "collect_schema"):
        require_concrete("discount a KeyedModel by", factor)
        values = np.asarray(as_array("factor", factor), float)
        if values.shape not in ((), (len(keys),)):
            raise ValueError(
                f"factor must be one number or {len(keys)}, not of shape {values.shape}"
            )
        check("factor", values, unit_interval)
        return values
    names, others = _split_columns(factor, keys.names)
    if len(others) != 1:
        raise ValueError(
            f"beside its keys, the frame needs one column, but has {quoted_list(others)}"
        )
    rows = frame_in_memory(factor)
    given, backend = Keys.read(rows, names, keep_nulls=True)[0], rows.implementation.value
    if len(twice := np.flatnonzero(given.factorize(backend) != np.arange(len(given)))):
        raise ValueError(f"there are two factors for the key {given.label(twice[0])!r}")
    places = given.find(keys.select(names), backend)
    if len(lacking := np.flatnonzero(places < 0)):
        raise ValueError(
            f"there is no factor for the keys {keys.take(lacking).listing()}; 1 keeps one"
        )
    values = np.asarray(as_array("factor", rows[others[0]].to_native()), float)[places]
    if len(bad := np.flatnonzero(~unit_interval.contains(values))):
        found = f"is {values[bad[0]]} for the key {keys.label(bad[0])!r}"
        raise ValueError(f"factor must be {unit_interval}, but {found}")
    return values


def _entry_order(
    ours: ColumnLayout, theirs: ColumnLayout, statistics: KeyStatistics
) -> list[int] | None:
    """Return where each of our columns or classes is among theirs, or None if that is the same."""
    pairs = {f"columns for {k}": (x, theirs.names.get(k, x)) for k, x in ours.names.items()}
    for what, (own, other) in (pairs | {"classes": (ours.classes, theirs.classes)}).items():
        if own == other:
            continue
        movable = isinstance(statistics.sums, ClassSums) if what == "classes" else True
        if set(own) != set(other) or not (movable and statistics.sums.class_axes):
            raise ValueError(
                f"the tables have different {what}: {quoted_list(own)} and {quoted_list(other)}"
            )
        return list(map(other.index, own))
    return None


def _known_parameters(model: ConjugateModel, order: Any) -> dict[str, Any]:
    """Return what the likelihood takes as known, with a vector's entries in this order."""
    known = {}
    for name in model._constraints():
        x = np.asarray(getattr(model, name), float)
        if name == "_factor":
            name, x = "covariance", x @ x.T
        known[name] = x[np.ix_(*[order] * x.ndim)] if order and x.ndim else x
    return known


def _nearly_equal(x: np.ndarray, y: np.ndarray) -> bool:
    """Compare two known parameters, which may have been rounded to float32, or factorised in it."""
    if x.ndim == 2 and len(x) == x.shape[1]:
        scales = np.sqrt(abs(x.diagonal()))
        return bool((abs(x - y) <= 1e-5 * np.outer(scales, scales)).all())
    return bool(((x == y) | (x.astype(np.float32) == y) | (x == y.astype(np.float32))).all())


def aligned_statistics(
    model: ConjugateModel,
    layout: ColumnLayout,
    other: ConjugateModel,
    theirs: ColumnLayout,
    stats: KeyStatistics,
) -> KeyStatistics:
    """Return another table's statistics, with a vector's entries in this table's order.

    `model` and `layout` are this table's. It raises unless both tables have the same likelihood.
    """
    if type(other) is not type(model):
        raise TypeError(f"cannot merge a {type(other).__name__} into a {type(model).__name__}")
    if (other._column_events, other._dim) != (model._column_events, model._dim):
        raise ValueError(f"the tables' dimensions differ: {model._dim} and {other._dim}")
    order = _entry_order(layout, theirs, stats)
    ours, others = _known_parameters(model, None), _known_parameters(other, order)
    differ = [name for name, x in ours.items() if not _nearly_equal(x, others[name])]
    if not stats.sums.built_in:  # whose terms may depend on its static fields
        for name in static_names(type(model)) - {"_improper"}:
            ours[name], others[name] = getattr(model, name), getattr(other, name)
            differ += [name] * (ours[name] != others[name])
    if differ:
        name = differ[0]
        raise ValueError(f"the tables' models differ in {name}: {ours[name]} and {others[name]}")
    if order is None:
        return stats
    if isinstance(stats.sums, MomentSums):  # a regression's response stays last
        order = [*order, *range(len(order), model._dim)]
    moved: dict[str, Any] = {k: stats.arrays[k] for k in stats.sums.class_axes}
    moved = {k: x[:, *np.ix_(*[order] * (x.ndim - 1))] for k, x in moved.items()}
    return KeyStatistics(stats.sums, stats.arrays | moved)
