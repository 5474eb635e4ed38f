"""Exponential families whose estimator solves −∇ln g(η) = mean u(x) (PRML 2.228).

The mean of u(x) is held as a centre, the mean of some function of x, and a spread, the mean
Bregman divergence from that centre. For a Gaussian they are the mean and the variance, and for
a Gamma the mean and ln(mean x) − mean(ln x). Neither is ever a difference of large numbers.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.closed_form import ClosedFormFamily
from prmljax.core.estimation import Estimate, if_finite
from prmljax.data.averages import along, means
from prmljax.data.inputs import Arrays, Frozen
from prmljax.data.rows import Rows
from prmljax.numerics.elementary import epsilon


class BregmanFamily(ClosedFormFamily):
    """The defaults suit a family whose u(x) is x."""

    @classmethod
    def _point(cls, x: Array, *known: Any) -> Arrays:
        """What the centre is the mean of."""
        return (x,)

    @classmethod
    def _divergence(cls, point: Arrays, centre: Arrays) -> Arrays:
        """Nothing, for a family that its centre determines."""
        return ()

    def _centred(self) -> tuple[Arrays, Arrays]:
        """The centre and the spread that this distribution expects."""
        return (self.mean,), ()

    def _from_centred(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> Self:
        """The best member for data of this centre and spread."""
        return self._from_mean(*centre)

    def _summary(self, rows: Rows) -> tuple[Array, Arrays, Arrays]:
        """The rows' total weight, centre and spread."""
        kind, known = type(self), self._known(rows)
        count, centre = means(rows, kind._point, *known)
        if not kind._divergence(centre, centre):
            return count, centre, ()

        def about(x: Array, *pivot: Array) -> Arrays:
            point = kind._point(x)
            return *map(jnp.subtract, point, pivot), *kind._divergence(point, pivot)

        # The result is exact for any pivot. One near the centre leaves nothing to cancel.
        pivot = lax.stop_gradient(centre)
        found = means(rows, about, *pivot)[1]
        centre, spread = tuple(map(jnp.add, pivot, found)), []
        for whole, offset in zip(found[len(pivot) :], kind._divergence(centre, pivot), strict=True):
            constant = (whole - offset <= 16 * epsilon(whole) * whole) & (whole < jnp.inf)
            spread.append(
                whole - offset - lax.stop_gradient(jnp.where(constant, whole - offset, 0))
            )
        return count, centre, tuple(jnp.where(along(count, x) == 0, 0, x) for x in spread)

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        count, centre, spread = self._summary(rows)
        value = self._from_centred(centre, spread, frozen)
        return Estimate(value, if_finite(count, *centre, *spread))
