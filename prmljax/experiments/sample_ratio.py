"""Test whether each segment's units were split between the variants as planned."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from prmljax.data.inputs import warn
from prmljax.experiments.moments import Variants
from prmljax.experiments.request import as_number
from prmljax.tables.frames import quoted_list
from prmljax.tables.keys.keys import Keys
from prmljax.tables.keys.numbering import first_rows
from prmljax.tables.readouts.comparisons import mask_of_value

ALARM = 1e-3  # the p-value below which a split is taken to be broken
_SHOWN = 3  # segments whose counts a warning gives


def read_shares(shares: Sequence[Any]) -> np.ndarray:
    """Return positive numbers as shares of their sum."""
    if len(shares) < 2 or not all(0 < as_number(x) < np.inf for x in shares):
        raise ValueError(f"shares must be two or more positive numbers, not {quoted_list(shares)}")
    return np.array(shares, float) / sum(map(float, shares))


def _planned(variants: Keys, shares: Any, backend: str) -> np.ndarray:
    """Return the planned share of each row's variant."""
    if not isinstance(shares, Mapping):
        kind = type(shares).__name__
        raise TypeError(f"shares must be a dict from each variant to its share, not a {kind}")
    planned, name = np.zeros(len(variants)), variants.names[0]
    found = variants.distinct(backend)[0].listing(20)
    for variant, share in zip(shares, read_shares(list(shares.values())), strict=True):
        if not (rows := mask_of_value(variants, variant, backend)).any():
            raise ValueError(f"shares has {variant!r}, but the column {name!r} has only {found}")
        planned[rows] = share
    if not planned.all():
        lacking = variants.label(planned.argmin())
        raise ValueError(f"shares lacks {lacking!r}; the column {name!r} has {found}")
    return planned


def sample_ratio_p(variants: Variants, is_baseline: np.ndarray, shares: Any) -> np.ndarray:
    """Return the p-value of each variant's segment, and warn of any that is very small.

    Two variants get the exact binomial test, and more get Pearson's χ². Without `shares`, a segment
    is planned as equal parts: the baseline, and the other variants that it has, at least one.
    """
    segment, count = variants.segment, variants.moments[0].count
    total = np.bincount(segment, count)
    if shares is None:
        parts = 1 + np.bincount(segment, ~is_baseline).clip(1)
        planned = 1 / parts[segment]
    else:
        planned = _planned(variants.keys.select(variants.keys.names[-1:]), shares, variants.backend)
        parts = np.full(len(total), len(shares))
    # In this form of Σ (n − expected)² / expected, a variant with no units needs no term.
    chi2 = np.bincount(segment, count**2 / (planned * total[segment])) - total
    k, share = (x[first_rows(segment)] for x in (count, planned))
    above = special.betainc(k, total - k + 1, share)
    below = special.betaincc(k + 1, total - k, share)
    exact = 2 * np.minimum(above, np.where(k < total, below, 1))
    p = np.where(parts == 2, exact.clip(max=1), special.chdtrc(parts - 1, chi2.clip(0)))
    if len(wrong := np.flatnonzero(p < ALARM)):
        cases = [_counts_text(variants, i, p[i]) for i in wrong[np.argsort(p[wrong])][:_SHOWN]]
        more = [f"and {len(wrong) - _SHOWN:,} more"] * (len(wrong) > _SHOWN)
        plan = "equal shares" if shares is None else f"the shares {dict(shares)}"
        warn(
            f"experiment: the units do not fit {plan}: {'; '.join(cases + more)}. If units were "
            "lost, every metric may be biased; if another split was planned, give it as `shares`"
        )
    return p[segment]


def _counts_text(variants: Variants, segment: int, p: float) -> str:
    rows, (*by, variant) = np.flatnonzero(variants.segment == segment), variants.keys.names
    keys, counts = variants.keys.take(rows), variants.moments[0].count[rows]
    labels = keys.select([variant]).labels(len(rows))
    sizes = ", ".join(f"{label!r} has {n:,.0f}" for label, n in zip(labels, counts, strict=True))
    sizes += " and no other variant has any" * (len(rows) == 1)
    where = "".join(f"in {name} {keys.select([name]).label(0)!r}, " for name in by)
    return f"{where}{sizes} (p = {p:.1g})"
