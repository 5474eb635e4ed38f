"""The Lomax distribution."""

from typing import Any, ClassVar, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import from_params, parameter
from prmljax.core.estimation import Estimate, at_limit, if_finite
from prmljax.core.registry import register
from prmljax.core.univariate import Univariate
from prmljax.data.averages import Range, means, solve_score
from prmljax.data.constraints import nonnegative, positive
from prmljax.data.inputs import Arrays, Frozen, Numbers
from prmljax.data.pytree import assemble, fields_of
from prmljax.data.rows import Rows
from prmljax.distributions.continuous.inverse_gamma import InverseGamma
from prmljax.numerics.elementary import divide, log_growth, log_ratio, share, times_exp
from prmljax.numerics.random.samplers import exponential_draw, keep_positive
from prmljax.numerics.special.quantiles import log_levels
from prmljax.numerics.special.saddle import deviance
from prmljax.numerics.special.tails import Tails


@register("Lomax")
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
    _limits: ClassVar = (
        at_limit("the tail is no heavier than an exponential's"),
        at_limit("rows of 0 draw the scale to 0"),
    )
    _from_scipy: ClassVar = {"lomax": lambda c, scale: Lomax(c, scale)}
    _strengths: ClassVar = ({"concentration": 1, "scale": 1},)

    def __init__(self, concentration: Numbers, scale: Numbers) -> None:
        self._store(concentration=concentration, scale=scale)

    def _mixing(self) -> InverseGamma:
        """The distribution of the exponential's mean."""
        return assemble(InverseGamma, **fields_of(self))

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
    def mode(self) -> Array:
        return jnp.zeros_like(self.scale)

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

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        return self._at_hazard(-log_levels(p, q)[1])

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        count, (mean,) = means(rows, lambda x: (x,))
        scale, flags = self.scale, list[Array]()
        within = Range(jnp.maximum(mean * 1e-35, jnp.finfo(mean.dtype).tiny), mean)
        if "scale" not in frozen and "concentration" in frozen:
            a, start = self.concentration, mean * self.concentration
            within = within._replace(scale=mean + start)
            scale, *flags = solve_score(rows, _at_concentration, jnp.positive, start, within, (a,))
        elif "scale" not in frozen:
            # No maximum lies far under the harmonic mean of the positive rows.
            (inverse,) = means(rows, lambda x: (share((x > 0).astype(x.dtype), x),))[1]
            start = 0.01 / inverse
            scale, *flags = solve_score(rows, _profiled, _score_ratio, start, within, (), _loss)
        (hazard,) = means(rows, lambda x, scale: (log_growth(scale, x),), scale)[1]
        value = from_params(type(self), concentration=divide(1.0, hazard), scale=scale)
        return Estimate(value, if_finite(count, mean), *flags)

    def _to_scipy(self, stats: Any) -> Any:
        return stats.lomax(self.concentration, scale=self.scale)


def _at_concentration(x: Array, a: Array, scale: Array) -> Arrays:
    return ((a + 1) * divide(x, x + scale),)


def _profiled(x: Array, scale: Array) -> Arrays:
    """y = x / (x + b), h = −ln(1 − y) and h − y. At the best a and b, ȳ h̄ is the mean of h − y."""
    y, hazard = divide(x, x + scale), log_growth(scale, x)
    return y, hazard, deviance(jnp.ones_like(y), divide(scale, x + scale), -y, -hazard)


def _score_ratio(y: Array, hazard: Array, excess: Array) -> Array:
    return y * divide(hazard, excess)


def _loss(scale: Array, y: Array, hazard: Array, excess: Array) -> Array:
    """Minus the mean log-likelihood at the best a, less 1."""
    return jnp.log(scale * hazard) + hazard
