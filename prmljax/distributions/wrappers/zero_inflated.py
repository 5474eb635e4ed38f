"""Counts with more zeros than their family expects."""

from typing import Any, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.registry import register
from prmljax.core.tails import tails_anywhere
from prmljax.data.inputs import Numbers
from prmljax.distributions.wrappers.gated import Gated
from prmljax.distributions.wrappers.gated_fit import estimate_inflated
from prmljax.numerics.elementary import log1mexp
from prmljax.numerics.special.tails import Tails


@register("ZeroInflated")
@final
class ZeroInflated(Gated):
    """A count that is 0 with the chance g, and otherwise comes from `base`, which may give 0 too.

    P(0) = g + (1 − g) p(0), and P(x) = (1 − g) p(x) for x > 0.

    With no more zeros than the family's own fit expects, `fit` gives that fit and a gate of 0.

    Args:
        base: A distribution of counts, such as a `Poisson` or a `NegativeBinomial`.
        gate: The chance g of an extra 0. It broadcasts against the batch of `base`.
        gate_logits: ln(g / (1 − g)), instead of `gate`.

    >>> d = pj.ZeroInflated.fit([0, 0, 0, 0, 0, 3, 1, 4, 2, 5], family=pj.Poisson)
    >>> round(float(d.gate), 3), round(float(d.base.rate), 3)
    (0.468, 2.821)
    """

    _estimate_parts = estimate_inflated

    def __init__(self, base: Any, gate: Numbers = None, *, gate_logits: Numbers = None) -> None:
        self._store_parts(base, gate, gate_logits)
        if not base.support.integer:
            raise TypeError(
                f"base must be a distribution of counts, unlike this {type(base).__name__}; "
                "for positive amounts with zeros, use `Hurdle`"
            )

    def _log_prob(self, x: Array) -> Array:
        log_zero, log_pass = self.base.log_prob(0), self._coin()._chances()[3]
        at_zero = self._gated_tails(log_zero, log1mexp(log_zero)).log_cdf()
        return jnp.where(x == 0, at_zero, log_pass + self.base.log_prob(x))

    def _tails(self, x: Array) -> Tails:
        own = tails_anywhere(self.base.support, self.base._tails, x)
        return self._gated_tails(own.log_cdf(), own.flipped().log_cdf())

    def _moments_past_gate(self) -> tuple[Array, Array]:
        return self.base.mean, self.base.variance
