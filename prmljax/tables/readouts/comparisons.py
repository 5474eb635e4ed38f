"""Compare the variants within each of a table's experiments.

An experiment is a set of rows whose keys differ only in the variant's column.
"""

from collections.abc import Iterator
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.data.inputs import warn
from prmljax.decisions.lift import contrast_of
from prmljax.decisions.loss import best_and_loss
from prmljax.decisions.variants import check_best
from prmljax.numerics.special.links import IDENTITY
from prmljax.pooling.mixing import mix_intervals
from prmljax.tables.keys.keys import Keys
from prmljax.tables.keys.numbering import first_rows
from prmljax.tables.readouts.readout import (
    COMPARE_COLUMNS,
    LIFT_COLUMNS,
    ConditionalPosteriors,
    Readout,
)


def compare_variants(
    readout: Readout, variant: str, baseline: Any, best: str, backend: str, **options: Any
) -> dict[str, np.ndarray]:
    """Return the columns of `KeyedModel.compare`. The options are as for `lifts`."""
    readout.require_quantiles(mass=options["mass"], rope=options["rope"])
    check_best(best)
    keys = readout.keys
    is_baseline = baseline_mask(keys.select([variant]), baseline, backend)
    experiment = keys.select([name for name in keys.names if name != variant]).factorize(backend)
    usable = _usable_mask(readout)
    baseline_of = baseline_index(experiment, is_baseline & usable)
    if readout.conditional is None:  # the prior is known, so it is one quadrature node
        conditional = ConditionalPosteriors(readout.posteriors, readout.index[:, None], np.ones(1))
    else:
        reference = np.where(baseline_of < 0, first_rows(experiment)[experiment], baseline_of)
        conditional = readout.conditional(reference, experiment)
    rows = np.flatnonzero(usable & ~is_baseline & (baseline_of >= 0))
    found = np.full((len(COMPARE_COLUMNS), len(keys)), np.nan)
    found[:-2, rows] = lifts(conditional, rows, baseline_of[rows], **options)
    if options["relative"] and len(rows):
        _warn_if_baseline_may_be_zero(readout, np.unique(baseline_of[rows]), options["mass"])
    found[-2:] = chances_and_losses(conditional, experiment, usable, best)
    return dict(zip(COMPARE_COLUMNS, found, strict=True))


def baseline_mask(variants: Keys, baseline: Any, backend: Any) -> np.ndarray:
    """Return which rows of one key column hold the baseline, or raise if none does."""
    found = mask_of_value(variants, baseline, backend)
    if not found.any():
        raise ValueError(
            f"the baseline {baseline!r} is not in the column {variants.names[0]!r}, which has "
            f"{variants.columns[0].kind}: {variants.distinct(backend)[0].listing(20)}"
        )
    return found


def mask_of_value(variants: Keys, value: Any, backend: Any) -> np.ndarray:
    """Return which rows of one key column are equal to a Python value."""
    (name,), (distinct, ids) = variants.names, variants.distinct(backend)
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    try:
        wanted = Keys.read(nw.new_series(name, [value], backend=backend).to_frame(), [name])[0]
        (found,) = distinct.find(wanted, backend)
    except (TypeError, ValueError, OverflowError):  # it is no key, or one of another kind
        found = -1
    return ids == found


def baseline_index(experiment: np.ndarray, is_baseline: np.ndarray) -> np.ndarray:
    """Return the baseline's row in each row's experiment, or −1 if it has none."""
    rows = np.full(experiment.max() + 1, -1)
    rows[experiment[is_baseline]] = np.flatnonzero(is_baseline)
    return rows[experiment]


def _usable_mask(readout: Readout) -> np.ndarray:
    """Return which rows can be compared. An infinite mean would make every loss infinite."""
    moments = readout.posteriors.moments
    usable = moments.valid & (np.isfinite(moments.mean) | ~moments.has_mean)
    if not (usable := usable[readout.index]).all():
        warn(
            f"compare: {readout.keys.take(np.flatnonzero(~usable)).listing()} take no part, as "
            "their posteriors are improper or have no mean; give them more rows, or the table a "
            "proper prior with `learn_prior`"
        )
    return usable


def lifts(
    conditional: ConditionalPosteriors,
    rows: np.ndarray,
    baselines: np.ndarray,
    *,
    mass: float,
    relative: bool,
    rope: Any,
) -> np.ndarray:
    """Return the `LIFT_COLUMNS` of each row against its baseline, of shape (5, rows).

    `rope` is one number, or one for each row.
    """
    if not len(rows):
        return np.empty((len(LIFT_COLUMNS), 0))

    def compare(pairs: Any, ropes: np.ndarray) -> np.ndarray:
        lift = contrast_of(pairs[:, 0], pairs[:, 1], mass=mass, relative=relative, rope=ropes)
        return np.stack([getattr(lift, name) for name in LIFT_COLUMNS], -1)

    posteriors, members, weights = conditional
    pairs = np.stack([members[rows], members[baselines]], -1).reshape(-1, 2)
    ropes = np.broadcast_to(rope, len(rows)).repeat(len(weights))
    by_node = posteriors.evaluate(compare, pairs, ropes).reshape(len(rows), len(weights), -1)
    found = weights @ by_node  # right for the chances, but not for `median`, `low` and `high`
    found[:, 1:4] = mix_intervals(by_node[..., 1:4], weights, mass)
    return found.T


def _warn_if_baseline_may_be_zero(readout: Readout, baselines: np.ndarray, mass: float) -> None:
    """Warn of the baselines that may be 0, for which a relative lift is unbounded."""
    if readout.posteriors.batch._link_scale.link is IDENTITY:
        _, low, high = readout.posteriors.quantiles(mass)[:, readout.index[baselines]]
        if len(rows := baselines[(low < 0) & (high > 0)]):
            warn(
                f"compare: the interval of the baseline {readout.keys.take(rows).listing()} holds "
                "0, so a change relative to it can be of any size; compare with relative=False"
            )


def chances_and_losses(
    conditional: ConditionalPosteriors, experiment: np.ndarray, usable: np.ndarray, best: str
) -> np.ndarray:
    """Return `prob_best` and `expected_loss` within each experiment, of shape (2, rows)."""

    def decide(variants: Any, where: np.ndarray) -> np.ndarray:
        return np.stack(best_and_loss(variants, where, best), -1)

    posteriors, members, weights = conditional
    found = np.full((len(experiment), 2), np.nan)
    alone = usable & (np.bincount(experiment, usable)[experiment] == 1)
    found[alone] = 1, 0
    for grid, where in _grids(np.flatnonzero(usable & ~alone), experiment):
        variants = members[grid].swapaxes(1, 2).reshape(-1, grid.shape[1])
        by_node = posteriors.evaluate(decide, variants, where.repeat(len(weights), 0))
        by_node = by_node.reshape(len(grid), len(weights), *by_node.shape[1:])
        found[grid[where]] = np.tensordot(weights, by_node, (0, 1))[where]
    return found.T


def _grids(rows: np.ndarray, experiment: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows in arrays of shape (experiments, variants), with masks of the real cells.

    The work grows as the square of a grid's width, so only experiments of like sizes share one.
    """
    rows = rows[np.argsort(experiment[rows], kind="stable")]
    _, starts, sizes = np.unique(experiment[rows], return_index=True, return_counts=True)
    classes = np.ceil(np.log2(np.maximum(sizes, 4)))
    for chosen in classes == np.unique(classes)[:, None]:
        places = np.arange(sizes[chosen].max())
        where = places < sizes[chosen, None]
        yield rows[starts[chosen, None] + places * where], where
