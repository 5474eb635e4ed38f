"""The base of the categorical and the multinomial: trials that each pick one of K classes."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import each_member, parameter
from prmljax.core.bregman import MomentMatching
from prmljax.data.constraints import logit_vector, simplex
from prmljax.data.inputs import Arrays, Frozen, require
from prmljax.distributions.discrete.totals import Trials, TrialsMatching
from prmljax.kernels import if_concrete, jit
from prmljax.numerics.elementary import epsilon, log, nan_unless, times_log, trailing
from prmljax.numerics.special.saddle import deviance
from prmljax.numerics.special.simplex import (
    choice_covariance,
    dirichlet_log_normalizer,
    log_softmax,
    shares,
    with_last_zero,
)


class CategoricalTrials(Trials):
    """A family whose parameters are the chances of K classes."""

    _probs: Array | None = parameter(simplex)
    _logits: Array | None = parameter(logit_vector)

    @property
    def _classes(self) -> int:
        return jnp.shape(self._logits if self._probs is None else self._probs)[-1]  # type: ignore[arg-type]

    def _chances(self) -> tuple[Array, Array]:
        """Return the probabilities, normalised, and their logarithms."""
        if self._probs is None:
            log_probs = log_softmax(jnp.asarray(self._logits))
            return jnp.exp(log_probs), log_probs
        probs = shares(self._probs)
        return probs, log(probs)

    @property
    def probs(self) -> Array:
        """The chance of each class."""
        return each_member(self, _chances, light=True)[0] if self._probs is None else self._probs

    @property
    def logits(self) -> Array:
        """The logarithms of the chances, up to a constant."""
        return each_member(self, _chances, light=True)[1] if self._logits is None else self._logits

    def _expected_counts(self) -> Array:
        return trailing(self._trials(), 1) * self._chances()[0]

    def _check_comparable(self, other: Any) -> None:
        if self._classes != other._classes:
            raise ValueError(f"the numbers of classes differ: {self._classes} and {other._classes}")

    def _kl(self, other: Self) -> Array:
        (p, _), (q, log_q) = self._chances(), other._chances()
        each = deviance(p, q, log_m=log_q).sum(-1)
        return nan_unless(self._trials() == other._trials(), times_log(self._trials(), each))

    @property
    def natural_params(self) -> Arrays:
        """η, the log odds against the last class, which must therefore be possible."""
        if self._probs is None:
            _require_last_possible(self._logits, -np.inf)
        else:
            _require_last_possible(self._probs, 0)
        return super().natural_params

    def _natural(self) -> Arrays:
        last = self.logits[..., -1:]
        return (self.logits[..., :-1] - nan_unless(last > -jnp.inf, last),)

    def _from_natural(self, eta: Array) -> Self:
        logits = with_last_zero(eta)
        return self._with_chances(jnp.exp(log_softmax(logits)), logits)

    def _log_normalizer(self, eta: Array) -> Array:
        return -self._trials() * log_softmax(with_last_zero(eta))[..., -1]

    def _expected_stats(self) -> Arrays:
        return (self._expected_counts()[..., :-1],)

    def _all_counts(self, first: Array) -> Array:
        """Return the counts of all K classes, from those of the first K − 1."""
        n = trailing(self._trials(), 1)
        last = n - first.sum(-1, keepdims=True)
        last = jnp.where((last < 0) & (last > -8 * epsilon(last) * n), 0, last)
        first = jnp.broadcast_to(first, last.shape[:-1] + first.shape[-1:])
        return jnp.concatenate([first, last], -1)

    def _from_mean(self, mean: Array) -> Self:
        probs = shares(self._all_counts(mean))
        return self._with_chances(probs, log(probs))

    def _fisher(self) -> Array:
        return trailing(self._trials(), 2) * choice_covariance(self._chances()[0])[..., :-1, :-1]

    def _conjugate_log_normalizer(self, nu: Array, chi: Array) -> Array:
        return dirichlet_log_normalizer(nu[..., None] * self._all_counts(chi))

    @property
    def _matching(self) -> MomentMatching:
        return CountsMatching(self)

    def _scipy_probs(self) -> Any:
        mass = np.exp(self.logits - self.logits.max()) if self._probs is None else self._probs
        return mass / mass.sum()


class CountsMatching(TrialsMatching[CategoricalTrials]):
    """The centre is the mean count of each of the K classes (PRML 2.33)."""

    def summarize(self, *mu: Array) -> tuple[Arrays, Arrays]:
        last = self.d._trials() - mu[0].sum(-1)
        return (jnp.concatenate([mu[0], last[..., None]], -1),), ()

    def expected(self) -> tuple[Arrays, Arrays]:
        return (self.d._expected_counts(),), ()

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> CategoricalTrials:
        return self.d._with_chances(shares(*centre), log(shares(*centre)))


@jit
def _chances(d: CategoricalTrials) -> tuple[Array, Array]:
    return d._chances()


@if_concrete
def _require_last_possible(chances: Any, impossible: float) -> None:
    never = chances == impossible
    ok = ~never[..., -1] | never.all(-1)  # a member with no possible class is bad, and gives NaN
    rule = "possible, as η is the log odds against it"
    require("the last class", rule, ok, chances[..., -1], "; reorder or drop it")
