"""What the Bernoulli and the binomial share: trials with one chance of success."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import guarded, parameter
from prmljax.core.centred import Centred
from prmljax.core.constraints import extended_real, unit_interval
from prmljax.core.estimation import Frozen
from prmljax.core.exponential_family import Arrays
from prmljax.core.inputs import Numbers, exactly_one
from prmljax.core.univariate import Counting
from prmljax.numerics.elementary import (
    divide,
    log,
    log_ratio,
    nan_unless,
    sigmoid,
    softplus,
    times_log,
)
from prmljax.numerics.saddle import beta_log_normalizer, split_deviance


class Trials(Counting, Centred):
    """The chance is stored as it was given, as a probability or as a logit."""

    _probs: Array | None = parameter(unit_interval)
    _logits: Array | None = parameter(extended_real)

    @abc.abstractmethod
    def _trials(self) -> Array: ...

    def _store_chance(self, probs: Numbers, logits: Numbers, **others: Numbers) -> None:
        name, value = exactly_one(probs=probs, logits=logits)
        self._store(**others, **{f"_{name}": value})

    def _chances(self) -> tuple[Array, Array, Array, Array]:
        """p, 1 − p and their logarithms, each to full relative precision."""
        if self._probs is None:
            z = jnp.asarray(self._logits)
            return sigmoid(z), sigmoid(-z), -softplus(-z), -softplus(z)
        p = self._probs
        return p, 1 - p, log(p), jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0, p)))

    @property
    def probs(self) -> Array:
        """The chance of success."""
        return self._each_member(_probs, light=True) if self._probs is None else self._probs

    @property
    def logits(self) -> Array:
        """ln(p / (1 − p))."""
        return self._each_member(_logits, light=True) if self._logits is None else self._logits

    @property
    @guarded
    def mean(self) -> Array:
        return self._trials() * self.probs

    @property
    @guarded
    def variance(self) -> Array:
        return self.mean * self._chances()[1]

    @property
    @guarded
    def mode(self) -> Array:
        return jnp.minimum(jnp.floor((self._trials() + 1) * self.probs), self._trials())

    def _kl(self, other: Self) -> Array:
        each = split_deviance(*self._chances()[:2], *other._chances())
        return nan_unless(self._trials() == other._trials(), times_log(self._trials(), each))

    def _with_chance(self, probs: Array, logits: Array) -> Self:
        chance = {"_logits": logits} if self._probs is None else {"_probs": probs}
        fixed = {name: x for name, x in self._fields().items() if not name.startswith("_")}
        return self._unchecked(**fixed, **chance)

    def _natural(self) -> Arrays:
        return (self.logits,)

    def _from_natural(self, logits: Array) -> Self:
        return self._with_chance(sigmoid(logits), logits)

    def _expected_stats(self) -> Arrays:
        return (self.mean,)

    def _from_mean(self, mean: Array) -> Self:
        n = self._trials()
        return self._with_chance(divide(mean, n), log(mean) - log(n - mean))

    def _stats(self, x: Array) -> Arrays:
        return (x,)

    def _log_normalizer(self, logits: Array) -> Array:
        return self._trials() * softplus(logits)

    def _conjugate_log_normalizer(self, nu: Array, chi: Array) -> Array:
        return beta_log_normalizer(nu * chi, nu * (self._trials() - chi))

    @classmethod
    def _point(cls, x: Array, trials: Any = 1, *_: Any) -> Arrays:
        return x, trials - x

    def _centred(self) -> tuple[Arrays, Arrays]:
        return tuple(self._trials() * chance for chance in self._chances()[:2]), ()

    def _from_centred(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> Self:
        hits, misses = centre
        return self._with_chance(divide(hits, hits + misses), log_ratio(hits, misses))


@jax.jit
def _probs(d: Trials) -> Array:
    return d._chances()[0]


@jax.jit
def _logits(d: Trials) -> Array:
    return jnp.subtract(*d._chances()[2:])
