"""The binomial distribution."""

from typing import Any, ClassVar, Self, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import parameter
from prmljax.core.density import require_same
from prmljax.core.registry import register
from prmljax.data.constraints import Interval, count, up_to
from prmljax.data.inputs import Numbers
from prmljax.distributions.discrete.bernoulli_trials import BernoulliTrials
from prmljax.distributions.discrete.totals import SUCCESS_SCHEMA, FixedTotal
from prmljax.numerics.random.samplers import binomial_draw
from prmljax.numerics.special.saddle import binomial_log_peak, mixing_entropy, split_deviance
from prmljax.numerics.special.tails import Tails, beta_tails


@register("Binomial")
@final
class Binomial(BernoulliTrials, FixedTotal):
    """The number of successes in some independent trials.

    Bin(m | N, μ) = C(N, m) μᵐ (1 − μ)ᴺ⁻ᵐ (PRML 2.9). For a fixed N, η = (logit μ,) and u(x) = (x,).

    Args:
        total_count: The number of trials N.
        probs: Each trial's chance of success μ.
        logits: ln(μ / (1 − μ)), instead of `probs`.

    >>> round(float(pj.Binomial(1e7, 0.25).log_prob(2.5e6)), 4)
    -8.141
    """

    total_count: Array = parameter(count)
    _schema: ClassVar = SUCCESS_SCHEMA
    _example: ClassVar = 1000, 0.3
    _from_scipy: ClassVar = {"binom": lambda n, p: Binomial(n, p)}

    def __init__(
        self, total_count: Numbers, probs: Numbers = None, *, logits: Numbers = None
    ) -> None:
        self._store_chances(probs, logits, total_count=total_count)

    @property
    def support(self) -> Interval:
        return up_to(self.total_count)

    def _sample(self, key: Array) -> Array:
        return binomial_draw(key, self.total_count, *self._chances()[:2])

    def _log_prob(self, x: Array) -> Array:
        failures = self.total_count - x
        return binomial_log_peak(x, failures) - split_deviance(x, failures, *self._chances())

    def _tails(self, x: Array) -> Tails:
        everything = x >= self.total_count
        failures = jnp.where(everything, 1, self.total_count - x)
        tails = beta_tails(x + 1, failures, *self._chances(), whole=True)
        return tails.flipped().fixed(x < 0, everything)

    def _check_comparable(self, other: Self) -> None:
        require_same("total_count", self.total_count, other.total_count)

    def _log_base(self, x: Array) -> Array:
        failures = self.total_count - x
        return binomial_log_peak(x, failures) + mixing_entropy(x, failures)

    def _to_scipy(self, stats: Any) -> Any:
        return stats.binom(self.total_count.astype(int), self._scipy_probs())
