"""Values whose zeros have a chance of their own."""

import math
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import dtype_of
from prmljax.core.registry import holds_user_code, register
from prmljax.core.tails import tails_anywhere
from prmljax.data.inputs import Numbers, Shape, require
from prmljax.distributions.wrappers.gated import Gated
from prmljax.distributions.wrappers.gated_fit import estimate_hurdle, log_chance_of_zero
from prmljax.kernels import elementwise, if_concrete
from prmljax.numerics.elementary import by_precision, divide, epsilon, log1mexp, share, trailing
from prmljax.numerics.random.samplers import exponential_draw
from prmljax.numerics.special.tails import Tails


@register("Hurdle")
@final
class Hurdle(Gated):
    """A value that is 0 with the chance g, and otherwise comes from `base`, given that it is not 0.

    P(0) = g, and p(x) = (1 − g) q(x) / (1 − Q) for x > 0, where `base` has the density q and the
    chance Q of a 0. With a continuous base, as for revenue, Q is 0 and `log_prob(0)` is ln g.

    `fit` takes the share of zeros for the gate, and fits the base to the other rows. Counts with no
    zeros give the fit of the family truncated at 0.

    Args:
        base: A distribution of counts, or of positive amounts, such as a `LogNormal`.
        gate: The chance g of a 0. It broadcasts against the batch of `base`.
        gate_logits: ln(g / (1 − g)), instead of `gate`.

    >>> d = pj.Hurdle.fit([0, 0, 0, 12.5, 0, 40, 0, 22.5], family=pj.Exponential)
    >>> round(float(d.gate), 3), round(float(d.base.mean), 3)
    (0.625, 25.0)
    """

    _estimate_parts = estimate_hurdle

    def __init__(self, base: Any, gate: Numbers = None, *, gate_logits: Numbers = None) -> None:
        self._store_parts(base, gate, gate_logits)
        if base.support.integer:
            _require_positive_counts(_size_of_counts(self.base))

    def _log_positive(self) -> Array:
        """Return ln P(X > 0) under a base of counts."""
        return log1mexp(log_chance_of_zero(self.base))

    def _valid(self) -> Array:
        ok = super()._valid()
        return ok & (_size_of_counts(self.base) > 0) if self.support.integer else ok

    def _draw(self, key: Array, shape: Shape) -> Array:
        if not self.support.integer:
            return super()._draw(key, shape)
        # By inversion, as to reject the base's zeros could take for ever.
        wait = exponential_draw(key, jnp.zeros(shape + self.batch_shape, dtype_of(self)))
        return self._inverse_tails(-jnp.expm1(-wait), jnp.exp(-wait))

    def _log_prob(self, x: Array) -> Array:
        _, _, log_gate, log_pass = self._coin()._chances()
        scale = log_pass - self._log_positive() if self.support.integer else log_pass
        return jnp.where(x == 0, log_gate, scale + self.base.log_prob(jnp.where(x == 0, 0.5, x)))

    def _tails(self, x: Array) -> Tails:
        own = tails_anywhere(self.base.support, self.base._tails, jnp.where(x == 0, 1, x))
        below, above = own.log_cdf(), own.flipped().log_cdf()
        if self.support.integer:
            log_zero, log_positive = log_chance_of_zero(self.base), self._log_positive()
            above = jnp.minimum(above - log_positive, 0)
            # P(0 < X ≤ x) is a difference of two lower tails, or of two upper ones: the smaller.
            rare = (log_zero < -math.log(2)) & (below > -jnp.inf)
            rest = log1mexp(jnp.where(rare, jnp.minimum(log_zero - below, 0), above))
            below = rest + jnp.where(rare, below - log_positive, 0)
        return self._gated_tails(jnp.where(x == 0, -jnp.inf, below), jnp.where(x == 0, 0, above))

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        if self.support.integer:
            return super()._inverse_tails(p, q)
        gate, passes, _, _ = self._coin()._chances()
        rest = jnp.where(p < q, p - gate, passes - q)
        zero = rest <= 16 * epsilon(p) * jnp.minimum(p, q)  # so that the quantile of cdf(0) is 0
        levels = (jnp.where(zero, 0.5, share(x, passes)) for x in (rest, q))
        return jnp.where(zero, 0, self.base._inverse_tails(*levels))

    def _moments_past_gate(self) -> tuple[Array, Array]:
        if not self.support.integer:
            return self.base.mean, self.base.variance
        log_zero = log_chance_of_zero(self.base)
        mean, square = (
            divide(x, -jnp.expm1(log_zero)) for x in (self.base.mean, self.base.variance)
        )
        variance = square - jnp.exp(log_zero) * mean * mean
        # That cancels if nearly every positive count is 1. A short sum then gives the digits.
        steps = trailing(jnp.arange(1, by_precision(mean, 10, 20), dtype=mean.dtype), mean.ndim)
        terms = steps * jnp.exp(self.base.log_prob(1 + steps) - self._log_positive())
        summed = (steps * terms).sum(0) - terms.sum(0) ** 2
        is_complete = (variance < 0.1) & (abs(summed - variance) < 32 * epsilon(mean))
        return mean, jnp.where(is_complete, summed, variance)


def _size_of_counts(base: Any) -> Array:
    """Return a number that is 0 where a count is always 0, and otherwise positive."""
    if not holds_user_code(base):
        return base.mean
    return elementwise(jnp.negative, base.log_prob(0))  # a user's family may have no mean


@if_concrete
def _require_positive_counts(size: Any) -> None:
    rule = "able to give a positive count"
    require("base", rule, size != 0, np.zeros(size.shape, int), " for certain")
