"""Maximum likelihood for an exponential family, by matching moments: E[u(x)] = mean u(x).

That is PRML 2.228, but the mean of u(x) is a poor thing to hold in floats: a Gaussian's variance
is then a small difference of large numbers. So it is held as a centre, the mean of some function
of x, and a spread, the mean Bregman divergence from that centre (Banerjee et al. 2005). For a
Gaussian they are the mean and the variance, and for a Gamma the mean and ln(mean x) − mean(ln x).
"""

from typing import Any, Generic, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.closed_form import ClosedFormFamily
from prmljax.core.estimation import Estimate, if_finite
from prmljax.data.averages import means, trailing_like
from prmljax.data.inputs import Arrays, Frozen
from prmljax.data.rows import Rows
from prmljax.numerics.elementary import epsilon

D = TypeVar("D", bound=ClosedFormFamily)


class MomentMatching(Generic[D]):
    """How a family goes between its parameters and a centre and spread, each a tuple of arrays.

    `d` supplies the parameters that are held fixed. The defaults suit a family whose u(x) is x,
    which the centre alone determines.
    """

    def __init__(self, d: D) -> None:
        self.d = d

    def known(self, num_columns: int) -> Arrays:
        """Return the arguments that follow a row's columns in `point`, such as a total count."""
        return ()

    @staticmethod
    def point(x: Array, *known: Any) -> Arrays:
        """Return the function of a row whose mean is the centre."""
        return (x,)

    @staticmethod
    def divergence(point: Arrays, centre: Arrays) -> Arrays:
        """Return the Bregman divergences of a point from the centre, whose means are the spread."""
        return ()

    def summarize(self, *mu: Array) -> Any:
        """Return the centre and the spread for which E[u(x)] is `mu`.

        Natural gradients go through this map. The default is None, for a family whose own
        `_from_mean` loses no digits once any location is at 0.
        """
        return None

    def expected(self) -> tuple[Arrays, Arrays]:
        """Return the centre and the spread under `d`."""
        return (self.d.mean,), ()

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> D:
        """Return the most likely distribution for data of this centre and spread.

        The caller puts the `frozen` fields back, so the result may have anything in them.
        """
        return self.d._from_mean(*centre)

    def observed(self, rows: Rows) -> tuple[Array, Arrays, Arrays]:
        """Return the total weight, the centre and the spread of the rows, in two passes."""
        point, divergence = self.point, self.divergence
        known = self.known(len(rows.columns))
        if divergence is MomentMatching.divergence:
            return *means(rows, point, *known), ()

        def about(x: Array, *pivot: Array) -> Arrays:
            own = point(x)
            return *map(jnp.subtract, own, pivot), *divergence(own, pivot)

        # The mean divergence from any pivot is the spread plus the centre's own divergence from
        # that pivot. With the first pass's centre as the pivot, little cancels.
        pivot = means(lax.stop_gradient(rows), point, *lax.stop_gradient(known))[1]
        count, found = means(rows, about, *pivot)
        centre = tuple(map(jnp.add, pivot, found))
        pairs = zip(found[len(pivot) :], divergence(centre, pivot), strict=True)
        spread = (_difference_or_zero(total, shift) for total, shift in pairs)
        return count, centre, tuple(jnp.where(trailing_like(count, x) == 0, 0, x) for x in spread)


def _difference_or_zero(total: Array, shift: Array) -> Array:
    """Return total − shift, or 0 where that is only rounding, as it is for constant data."""
    is_rounding = (total - shift <= 16 * epsilon(total) * total) & (total < jnp.inf)
    return total - shift - lax.stop_gradient(jnp.where(is_rounding, total - shift, 0))


class BregmanFamily(ClosedFormFamily):
    """An exponential family that `fit` estimates by matching moments."""

    @property
    def _matching(self) -> MomentMatching:
        return MomentMatching(self)

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        count, centre, spread = self._matching.observed(rows)
        value = self._matching.solve(centre, spread, frozen)
        return Estimate(value, if_finite(count, *centre, *spread))
