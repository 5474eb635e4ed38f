"""Densities, tails and quantiles on the scale of the link, for the families that have formulas."""

import jax.numpy as jnp
from jax import Array

from prmljax.core.link_scale import LinkScale
from prmljax.numerics.elementary import LARGEST_EXPONENT, divide, log_ratio
from prmljax.numerics.special import quantiles
from prmljax.numerics.special.tails import Tails


class BetaLogit(LinkScale):
    """t = logit x − ln(a / b), for x a Beta(a, b)."""

    has_own_formulas = True

    @property
    def centre(self) -> Array:
        return log_ratio(self.d.alpha, self.d.beta)

    def log_prob(self, t: Array) -> Array:
        return quantiles.beta_offset_log_prob(self.d.alpha, self.d.beta, t)

    def tails(self, t: Array) -> Tails:
        return quantiles.beta_at_offset(self.d.alpha, self.d.beta, t)[0]

    def quantile(self, p: Array, q: Array) -> Array:
        return quantiles.beta_offset(self.d.alpha, self.d.beta, p, q)


class GammaLog(LinkScale):
    """t = ln(x / E[x]), for x a Gamma. Its distribution depends on the shape alone."""

    has_own_formulas = True

    @property
    def centre(self) -> Array:
        return log_ratio(self.d.concentration, self.d.rate)

    def log_prob(self, t: Array) -> Array:
        return quantiles.gamma_offset_log_prob(self.d.concentration, t)

    def tails(self, t: Array) -> Tails:
        return quantiles.gamma_at_offset(self.d.concentration, t)[0]

    def quantile(self, p: Array, q: Array) -> Array:
        return quantiles.gamma_offset(self.d.concentration, p, q)


class InverseGammaLog(GammaLog):
    """t = ln(x E[1 / x]), for x an inverse Gamma: minus the offset of the Gamma 1 / x."""

    @property
    def centre(self) -> Array:
        return -log_ratio(self.d.concentration, self.d.scale)

    def log_prob(self, t: Array) -> Array:
        return super().log_prob(-t)

    def tails(self, t: Array) -> Tails:
        return super().tails(-t).flipped()

    def quantile(self, p: Array, q: Array) -> Array:
        return -super().quantile(q, p)


class WeibullLog(LinkScale):
    """t = ln(x / λ), for x a Weibull(k, λ). The cumulative hazard at t is exp(kt)."""

    has_own_formulas = True

    @property
    def centre(self) -> Array:
        return jnp.log(self.d.scale)

    def _hazard(self, t: Array) -> Array:
        return jnp.exp((self.d.concentration * t).clip(max=LARGEST_EXPONENT))

    def log_prob(self, t: Array) -> Array:
        return jnp.log(self.d.concentration) + self.d.concentration * t - self._hazard(t)

    def tails(self, t: Array) -> Tails:
        return Tails(-self._hazard(t), jnp.array(False))

    def quantile(self, p: Array, q: Array) -> Array:
        return divide(jnp.log(-quantiles.log_levels(p, q)[1]), self.d.concentration)
