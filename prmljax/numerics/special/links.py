"""The identity, log and logit links, which stretch a support over the whole line.

A point is its link `s`, and a move is an increment of `s`. So a point that lies closer to an end
than floats go, or a move far smaller than the point, keeps its digits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.numerics.elementary import by_precision, epsilon, log, sigmoid, softplus, trailing

_OUTSIDE = 1e30  # an increment that stands for leaving the support


@dataclass(frozen=True)
class Link:
    """A map s = of(x) from a support onto the whole line, with its inverse x = value(s)."""

    of: Callable[[Array], Array]
    value: Callable[[Array], Array]
    log_slope: Callable[[Array], Array]
    """Gives ln dx/ds at s."""
    distance: Callable[[Array, Array], Array]
    """Gives x(s + h) − x(s), from s and h ≥ 0."""
    added: Callable[[Array, Array], Array]
    """Gives the increment of s that adds δ to x, from s and δ."""
    scaled: Callable[[Array, Array], Array] | None = None
    """Gives the increment of s that multiplies a positive x by exp(ρ), from s and ρ."""


def _growth(log_base: Array, increase: Array) -> Array:
    """Return ln(1 + increase / base), for a base that may underflow."""
    log_size = log(abs(increase)) - log_base
    huge = log_size > by_precision(increase, 18, 38)
    inverse = jnp.exp(jnp.minimum(-log_base, by_precision(increase, 85, 700)))
    ratio = jnp.where(huge, 0, increase) * inverse
    outside = jnp.where(huge, increase < 0, ratio <= -1)
    inside = jnp.where(huge, log_size, jnp.log1p(jnp.where(outside, 0, ratio)))
    return jnp.where(outside, -_OUTSIDE, inside)


def _exp(s: Array) -> Array:
    return jnp.exp(lax.min(s, jnp.log(jnp.finfo(s.dtype).max / 4).astype(s.dtype)))


IDENTITY = Link(lambda x: x, lambda s: s, jnp.zeros_like, lambda s, h: h, lambda s, delta: delta)
LOG = Link(
    log,
    _exp,
    lambda s: s,
    lambda s, h: -_exp(s + h) * jnp.expm1(-h),
    _growth,
    lambda s, rho: rho,
)
LOGIT = Link(
    lambda x: log(x) - log(1 - x),
    sigmoid,
    lambda s: -abs(s) - 2 * softplus(-abs(s)),
    lambda s, h: -sigmoid(s + h) * sigmoid(-s) * jnp.expm1(-h),
    lambda s, delta: _growth(-softplus(-s), delta) - _growth(-softplus(s), -delta),
    lambda s, rho: rho - _growth(-s, -jnp.expm1(rho)),
)


class Stretch(NamedTuple):
    """The link t = ln(x − low) − ln(high − x), less the term of an end that is infinite.

    With no finite end, t = x. The ends may be arrays that are traced, or differ in a batch. If
    both are Python numbers, only the formula that applies to them is traced.
    """

    low: Any
    high: Any

    def _ends(self, like: Array) -> tuple[Any, Any, Any, Any]:
        """Return which ends are finite, and both ends, with 0 for one that is not."""
        xp: Any = np if all(isinstance(end, int | float) for end in self) else jnp
        low, high = (xp.asarray(end, jnp.result_type(like, float)) for end in self)
        has_low, has_high = xp.isfinite(low), xp.isfinite(high)
        return has_low, has_high, xp.where(has_low, low, 0), xp.where(has_high, high, 0)

    def of(self, x: Array) -> Array:
        has_low, has_high, low, high = self._ends(x)
        t = jnp.log(jnp.where(has_low, x - low, 1)) - jnp.log(jnp.where(has_high, high - x, 1))
        return jnp.where(has_low | has_high, t, x)

    def value(self, t: Array) -> tuple[Array, Array]:
        """Return x, and ln dx/dt."""
        has_low, has_high, low, high = self._ends(t)
        x, log_slope = t, jnp.zeros_like(t)
        if (one := has_low ^ has_high) is not np.False_:
            log_slope = jnp.where(one, jnp.where(has_low, t, -t), 0)
            away = jnp.exp(log_slope)
            x = jnp.where(one, jnp.where(has_low, low + away, high - away), x)
        if (both := has_low & has_high) is not np.False_:
            width = jnp.where(both, high - low, 1)
            near = width * lax.logistic(jnp.where(t < 0, t, -t))
            x = jnp.where(both, jnp.where(t < 0, low + near, high - near), x)
            log_slope = jnp.where(both, jnp.log(width) + LOGIT.log_slope(t), log_slope)
        return x, log_slope

    def limits(self, like: Array) -> Array:
        """Return t a few floats inside each end, or at the largest floats, (2, *like.shape)."""
        info, (has_low, has_high, low, high) = jnp.finfo(like.dtype), self._ends(like)
        least = info.tiny / info.eps
        first = jnp.where(has_low, low + 4 * info.eps * abs(low) + least, -1e37)
        last = jnp.where(has_high, high - 4 * info.eps * abs(high) - least, 1e37)
        return self.of(jnp.stack([jnp.full_like(like, first), jnp.full_like(like, last)]))


def shifted_cuts(cuts: Array, offset: Array) -> Array:
    """Return rising `cuts` + `offset`, with the outer two widened to cover the rounding."""
    moved = cuts + offset
    outward = jnp.zeros(len(cuts), cuts.dtype).at[0].set(-2).at[-1].set(2) * epsilon(cuts)
    return moved + trailing(outward, cuts.ndim - 1) * lax.stop_gradient(abs(moved))
