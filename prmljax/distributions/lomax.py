"""The Lomax distribution."""

from typing import final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import guarded, parameter
from prmljax.core.constraints import nonnegative, positive
from prmljax.core.inputs import Numbers
from prmljax.core.univariate import Univariate
from prmljax.distributions.inverse_gamma import InverseGamma
from prmljax.numerics.elementary import divide, log_growth, log_ratio, times_exp
from prmljax.numerics.quantiles import log_levels
from prmljax.numerics.samplers import exponential_draw, keep_positive
from prmljax.numerics.tails import Tails


@final
class Lomax(Univariate):
    """An exponential whose rate is a Gam(a, b): `concentration` is a and `scale` is b.

    P(X > x) = (1 + x / b)⁻ᵃ.

    >>> pj.Lomax(3.0, 4.0).mean
    Array(2., dtype=float32)
    """

    concentration: Array = parameter(positive)
    scale: Array = parameter(positive)
    support = nonnegative

    def __init__(self, concentration: Numbers, scale: Numbers) -> None:
        self._store(concentration=concentration, scale=scale)

    def _mixing(self) -> InverseGamma:
        """The distribution of the exponential's mean."""
        return InverseGamma._of(**self._fields())

    @property
    def mean(self) -> Array:
        return self._mixing().mean

    @property
    def variance(self) -> Array:
        return self.std**2

    @property
    def std(self) -> Array:
        return self._mixing().std * jnp.sqrt(self.concentration)

    @property
    @guarded
    def mode(self) -> Array:
        return jnp.zeros_like(self.scale)

    @guarded
    def entropy(self) -> Array:
        return 1 + divide(1.0, self.concentration) + log_ratio(self.scale, self.concentration)

    def _log_prob(self, x: Array) -> Array:
        a = self.concentration
        return log_ratio(a, self.scale) - (a + 1) * log_growth(self.scale, x)

    def _at_hazard(self, hazard: Array) -> Array:
        """The x with −ln P(X > x) = hazard."""
        t = divide(hazard, self.concentration)
        return -times_exp(self.scale, t) * jnp.expm1(-t)

    def _sample(self, key: Array) -> Array:
        return keep_positive(self._at_hazard(exponential_draw(key, self.scale)))

    def _tails(self, x: Array) -> Tails:
        return Tails(-self.concentration * log_growth(self.scale, x), jnp.array(False))

    def _quantile(self, p: Array, q: Array) -> Array:
        return self._at_hazard(-log_levels(p, q)[1])
