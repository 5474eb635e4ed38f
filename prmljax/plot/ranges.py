"""Choose the range of values that a picture covers."""

from typing import NamedTuple

import numpy as np


class Span(NamedTuple):
    """The least and the greatest value to draw, each of shape `(member, coordinate)`."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray) -> "Span":
        """Return the central 99.9% of the points, which lie along axis 0.

        A heavy tail would hide the bulk, so the span is at most twice as wide as the central 95%.
        """
        least, low, high, most = np.nanquantile(points, [0.0005, 0.025, 0.975, 0.9995], 0)
        reach = np.where(high > low, (high - low) / 2, np.inf)
        return cls(np.maximum(least, low - reach), np.minimum(most, high + reach))

    def union(self, *others: "Span") -> "Span":
        """Return a span of one member that covers every member of this span and of the others."""
        low, high = (np.concatenate(ends) for ends in zip(self, *others, strict=True))
        return Span(low.min(0, keepdims=True), high.max(0, keepdims=True))

    def with_margins(self) -> "Span":
        """Return the span widened by 6% on each side, or if it is a point, by a few roundings."""
        size = np.maximum(abs(self.low), abs(self.high))
        roundings = np.where(size > 0, 4 * np.spacing(size.astype(np.float32)), 1)
        margin = np.where(self.high > self.low, 0.06 * (self.high - self.low), roundings)
        return Span(self.low - margin, self.high + margin)

    @property
    def ends(self) -> tuple[float, float]:
        """The two ends of a span of one member and one coordinate."""
        return self.low.item(), self.high.item()
