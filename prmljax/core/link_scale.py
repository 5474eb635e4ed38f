"""A scalar distribution on the scale of its link, on which comparisons and tables work.

A Beta(1e8, 1e8) is a few thousand floats wide, and a Gamma(0.001, 1) has most of its mass below the
least float. Both are resolved by the offset t = link(x) − centre, where the link is the logit, the
logarithm or the identity, and the centre is the link of a typical value.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.batched import dtype_of
from prmljax.core.tails import tails_anywhere
from prmljax.data.pytree import replace
from prmljax.numerics.elementary import trailing
from prmljax.numerics.special.links import IDENTITY, LOG, LOGIT, Link
from prmljax.numerics.special.tails import Tails

_LINK_OF_SUPPORT: dict[tuple, Link] = {(0, math.inf): LOG, (0, 1): LOGIT}


class LinkScale:
    """The distribution of the offset t = link(x) − centre, for x from the `Univariate` `d`.

    This class goes through x, so it is only as precise as x is, except that it shifts a location
    family to 0. A family that has formulas in t returns a subclass from `_link_scale`.
    """

    has_own_formulas = False
    """Whether offsets keep their precision in float32, however narrow a member is."""

    def __init__(self, d: Any) -> None:
        self.d = d

    @property
    def link(self) -> Link:
        """The logit on (0, 1), the logarithm on (0, ∞), and otherwise the identity."""
        return _LINK_OF_SUPPORT.get(self._constant_ends(), IDENTITY)

    @property
    def centre(self) -> Array:
        """The value of the link that offsets are measured from, (*batch)."""
        return self.d.loc if self._has_loc() else jnp.zeros(self.d.batch_shape, dtype_of(self.d))

    def log_prob(self, t: Array) -> Array:
        """Return the log density of the offset."""
        d, x = self._as_value(t)
        return d.log_prob(x) + self.link.log_slope(self.centre + t)

    def tails(self, t: Array) -> Tails:
        """Return the mass on each side of the offset t."""
        d, x = self._as_value(t)
        return tails_anywhere(d.support, d._tails, x)

    def quantile(self, p: Array, q: Array) -> Array:
        """Return the offset that has the mass p below it, and q = 1 − p above."""
        if self._has_loc():
            return self._at_origin()._inverse_tails(p, q)
        x, info = self.d._inverse_tails(p, q), jnp.finfo(p.dtype)
        if self.link is not IDENTITY:
            x = x.clip(info.tiny, 1 - info.epsneg if self.link is LOGIT else info.max)
        return self.link.of(x) - self.centre

    def cuts(self, p: Array, q: Array) -> Array:
        """Return offsets between which the cdf is smooth, (cuts, *batch), for vectors p and q."""
        batch = self.d.batch_shape
        if self.has_own_formulas:  # they share work between the levels, and hold little for each
            offsets = self.quantile(trailing(p, len(batch)), trailing(q, len(batch)))
            return jnp.broadcast_to(offsets, p.shape + batch)
        return lax.map(lambda at: jnp.broadcast_to(self.quantile(*at), batch), (p, q))

    def rounded_mass(self) -> Array | None:
        """Return the mass that rounds onto each end of the support, (2, *batch), if any can."""
        return None

    def _constant_ends(self) -> tuple:
        """Return those ends of the support that do not depend on the parameters."""
        ends = self.d.support.low, self.d.support.high
        return tuple(end for end in ends if isinstance(end, int | float))

    def _has_loc(self) -> bool:
        """Return whether x is `loc` plus a variable that does not depend on `loc`."""
        return self.d._scale_of_loc is not None and self._constant_ends() == (-math.inf, math.inf)

    def _at_origin(self) -> Any:
        return replace(self.d, loc=0 * self.d.loc)

    def _as_value(self, t: Array) -> tuple[Any, Array]:
        """Return a distribution, and a value at which its cdf is that of the offset at t."""
        if self._has_loc():
            return self._at_origin(), t
        return self.d, self.link.value(self.centre + t)


class KnownLinkScale(LinkScale):
    """For a `d` whose link(x) has a known distribution, as ln x is Gaussian for a log-normal."""

    has_own_formulas = True

    def __init__(self, d: Any, of_link: Any) -> None:
        self.d, self.inner = d, of_link._link_scale

    @property
    def centre(self) -> Array:
        return self.inner.centre

    def log_prob(self, t: Array) -> Array:
        return self.inner.log_prob(t)

    def tails(self, t: Array) -> Tails:
        return self.inner.tails(t)

    def quantile(self, p: Array, q: Array) -> Array:
        return self.inner.quantile(p, q)

    def cuts(self, p: Array, q: Array) -> Array:
        return self.inner.cuts(p, q)
