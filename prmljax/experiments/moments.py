"""Reduce a frame of events to the mean and the scatter of each variant's units (PRML 2.3.4)."""

from dataclasses import replace
from typing import NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.experiments.in_engine import Query
from prmljax.experiments.in_memory import reduce_in_memory
from prmljax.experiments.request import D, Groups, Request, UnitMoments, Variables, X, Y
from prmljax.tables.frames import Frame, wrap_frame
from prmljax.tables.keys.keys import Keys
from prmljax.tables.statistics.by_id import ratio, sum_by
from prmljax.tables.statistics.sums import MomentSums

_LOST = 1e-9  # a variance below this share of the mean square has too few digits left


class Variants(NamedTuple):
    """The variants of every segment, sorted by their keys."""

    keys: Keys
    backend: str
    segment: np.ndarray
    """The id of each one's segment."""
    variables: tuple[Variables, ...]
    """For each metric, the variables that its `moments` are of."""
    moments: list[UnitMoments]


@np.errstate(all="ignore")  # infinite values are reported by name
def variant_moments(events: Frame, request: Request) -> Variants:
    """Return each variant's moments. Values far from 0 are read again, about their means."""
    frame = wrap_frame(events, request.columns)
    found = _reduce(frame, request)
    centred = tuple(map(_centred, request.metrics, found.moments))
    if centred == request.metrics:
        return found
    return _reduce(frame, replace(request, metrics=centred))


def _reduce(frame: nw.DataFrame | nw.LazyFrame, request: Request) -> Variants:
    """Read the events once, and return the moments of each variant."""
    groups = None
    if isinstance(frame, nw.LazyFrame) or frame.implementation.is_polars():
        groups = Query(frame.lazy(), request).run()
    elif len(frame):
        groups = reduce_in_memory(frame, request)
    if groups is None or not len(groups.keys):
        raise ValueError("the frame has no rows, or it can be read only once and was used up")
    keys, ids = groups.keys.distinct(groups.backend)
    order = keys.sort_order(groups.backend)
    keys, ids = keys.take(order), np.argsort(order)[ids]
    segment = keys.select(request.by).factorize(groups.backend)
    pairs = zip(request.metrics, groups.moments, strict=True)
    moments = [_merged(groups, *pair, ids, segment) for pair in pairs]
    return Variants(keys, groups.backend, segment, request.metrics, moments)


def _merged(
    groups: Groups, variables: Variables, moments: UnitMoments, ids: np.ndarray, segment: np.ndarray
) -> UnitMoments:
    """Merge the groups of each variant. Those that lack the covariate get its segment's mean."""
    count, mean, scatter = moments
    finite = np.isfinite(mean) & np.isfinite(scatter.diagonal(0, 1, 2))
    # An infinite D may spoil Y too, so it is named first.
    values = {D: variables.denominator, X: variables.covariate, Y: variables.numerator}
    for place, value in values.items():
        if value is not None and not finite[:, place].all():
            whose = groups.keys.mention(~finite[:, place])
            raise ValueError(f"the column {value.column!r} has infinite or huge values{whose}")
    if variables.covariate is not None:
        lacks, own = groups.lacks[variables.covariate], segment[ids]
        known, size = np.where(lacks, 0, count), segment.max() + 1
        overall = ratio(sum_by(own, size, known * mean[:, X]), sum_by(own, size, known))
        mean[lacks, X] = overall[own[lacks]]
    return UnitMoments(**MomentSums(scalar=False).pooled(moments._asdict(), ids, len(segment)))


def residual_scatter(moments: UnitMoments) -> np.ndarray:
    """Return Σ (Y − R D)² in each group, where R = Σ Y / Σ D. It is NaN where Σ D is 0."""
    scatter, r = moments.scatter, ratio_of_totals(moments)
    return scatter[:, Y, Y] - 2 * r * scatter[:, Y, D] + r**2 * scatter[:, D, D]


def ratio_of_totals(moments: UnitMoments) -> np.ndarray:
    """Return R = Σ Y / Σ D in each group, or NaN where Σ D is 0."""
    return moments.mean[:, Y] / np.where(moments.mean[:, D] == 0, np.nan, moments.mean[:, D])


def _centred(variables: Variables, moments: UnitMoments) -> Variables:
    """Return the variables about their means if these moments have lost digits, or else as is."""
    count, mean, scatter = moments
    squares = (scatter.diagonal(0, 1, 2) + count[:, None] * mean**2).sum(0)
    totals, residual = count @ mean, np.nansum(residual_scatter(moments))
    if variables.numerator.kind == "total" and totals[D] and residual < _LOST * squares[Y]:
        variables = variables._replace(ratio_origin=float(totals[Y] / totals[D]))
    if scatter[:, X, X].sum() < _LOST * squares[X]:
        variables = variables._replace(covariate_origin=float(totals[X] / count.sum()))
    return variables
