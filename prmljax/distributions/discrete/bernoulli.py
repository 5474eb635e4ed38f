"""The Bernoulli distribution."""

from typing import Any, ClassVar, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.registry import register
from prmljax.data.constraints import binary
from prmljax.data.inputs import Numbers
from prmljax.distributions.discrete.bernoulli_trials import BernoulliTrials
from prmljax.numerics.elementary import times_log
from prmljax.numerics.random.rejection import open_uniform
from prmljax.numerics.special.tails import Tails


@register("Bernoulli")
@final
class Bernoulli(BernoulliTrials):
    """Bern(x | μ) (PRML 2.1): `probs` is μ and `logits` is ln(μ / (1 − μ)).

    η = (logit μ,) and u(x) = (x,).

    >>> pj.Bernoulli(0.75).log_prob(2)
    Array(-inf, dtype=float32)
    """

    support = binary
    _example: ClassVar = (0.3,)
    _from_scipy: ClassVar = {"bernoulli": lambda p: Bernoulli(p)}

    def __init__(self, probs: Numbers = None, *, logits: Numbers = None) -> None:
        self._store_chances(probs, logits)

    def entropy(self) -> Array:
        p, q, log_p, log_q = self._chances()
        return -times_log(p, log_p) - times_log(q, log_q)

    def _log_prob(self, x: Array) -> Array:
        return jnp.where(x == 1, *self._chances()[2:])

    def _sample(self, key: Array) -> Array:
        p, q, _, _ = self._chances()
        rare = open_uniform(key, p) <= jnp.minimum(p, q)
        return (rare == (p < q)).astype(p.dtype)

    def _tails(self, x: Array) -> Tails:
        p, q, log_p, log_q = self._chances()
        rare = jnp.where(q < p, q, p)
        tails = Tails(jnp.where(q < p, log_q, log_p), q < p, edge=jnp.where(rare == 0, rare, 0))
        return tails.fixed(x < 0, x == 1)

    def _to_scipy(self, stats: Any) -> Any:
        return stats.bernoulli(self._host_chance())
