"""The Bernoulli distribution."""

from typing import final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import guarded
from prmljax.core.constraints import binary
from prmljax.core.inputs import Numbers
from prmljax.distributions.trials import Trials
from prmljax.numerics.elementary import times_log
from prmljax.numerics.rejection import open_uniform
from prmljax.numerics.tails import Tails


@final
class Bernoulli(Trials):
    """Bern(x | μ) (PRML 2.1): `probs` is μ and `logits` is ln(μ / (1 − μ)).

    η = (logit μ,) and u(x) = (x,).

    >>> pj.Bernoulli(0.75).log_prob(2)
    Array(-inf, dtype=float32)
    """

    support = binary

    def __init__(self, probs: Numbers = None, *, logits: Numbers = None) -> None:
        self._store_chance(probs, logits)

    def _trials(self) -> Array:
        return jnp.ones((), self._dtype)

    @guarded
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

    def _log_base(self, x: Array) -> Array:
        return jnp.zeros_like(x)
