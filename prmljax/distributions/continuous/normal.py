"""The Gaussian of one variable."""

from typing import Any, ClassVar, Self, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import dtype_of, from_params, guarded, parameter
from prmljax.core.bregman import BregmanFamily, MomentMatching
from prmljax.core.censoring import Events, maximize_censored
from prmljax.core.estimation import Estimate, with_frozen
from prmljax.core.registry import register
from prmljax.data import shared_rows
from prmljax.data.averages import means
from prmljax.data.constraints import positive, real
from prmljax.data.inputs import Arrays, Frozen, Numbers, exactly_one, parameters
from prmljax.data.moments import centred_moments
from prmljax.data.rows import Rows
from prmljax.distributions.continuous.symmetric import Symmetric, as_scale
from prmljax.numerics.elementary import LOG_2PI, divide, share, sqrt
from prmljax.numerics.special.log_densities import scale_divergence
from prmljax.numerics.special.quantiles import normal_quantile
from prmljax.numerics.special.tails import Tails, normal_tails
from prmljax.numerics.special.wishart import gaussian_conjugate_log_normalizer


@register("Normal")
@final
class Normal(Symmetric, BregmanFamily):
    """The Gaussian over numbers, N(x | μ, σ²) (PRML 2.42).

    With the precision λ = 1 / σ², η = (λμ, −λ / 2) and u(x) = (x, x²).

    Args:
        loc: The mean μ.
        scale: The standard deviation σ > 0. It is what is stored.
        variance: σ², instead of `scale`.
        precision: λ, instead of either.

    >>> pj.Normal(1.0, variance=4.0).scale
    Array(2., dtype=float32)
    """

    loc: Array = parameter(real)
    scale: Array = parameter(positive)
    support = real
    _example: ClassVar = 1.5, 0.5
    _from_scipy: ClassVar = {"norm": lambda loc, scale: Normal(loc, scale)}
    _scaled_by: ClassVar = "scale", 1
    _strengths: ClassVar = ({"scale": -0.5},)

    def __init__(
        self,
        loc: Numbers,
        scale: Numbers = None,
        *,
        variance: Numbers = None,
        precision: Numbers = None,
    ) -> None:
        name, value = exactly_one(scale=scale, variance=variance, precision=precision)
        self.loc, spread = parameters(loc=(loc, real), **{name: (value, positive)})
        self.scale = as_scale(name, spread)

    def _sample(self, key: Array) -> Array:
        return self.loc + self.scale * jax.random.normal(key, self.batch_shape, dtype_of(self))

    def _log_prob(self, x: Array) -> Array:
        z = self._standardize(x)
        return -z * (z / 2) - jnp.log(self.scale) - LOG_2PI / 2

    def _tails(self, x: Array) -> Tails:
        return normal_tails(self._standardize(x))

    def _standard_quantile(self, p: Array, q: Array) -> Array:
        return normal_quantile(p, q)

    @guarded
    def entropy(self) -> Array:
        return jnp.log(self.scale) + (LOG_2PI + 1) / 2

    def _kl(self, other: Self) -> Array:
        return scale_divergence(self.scale, other.scale) + other._standardize(self.loc) ** 2 / 2

    @property
    @guarded
    def mean(self) -> Array:
        return self.loc

    @property
    @guarded
    def variance(self) -> Array:
        return self.scale**2

    @property
    @guarded
    def std(self) -> Array:
        return self.scale

    def _natural(self) -> Arrays:
        return self.loc * self.precision, -self.precision / 2

    def _from_natural(self, first: Array, second: Array) -> Self:
        precision = -2 * second
        return from_params(type(self), loc=divide(first, precision), scale=jax.lax.rsqrt(precision))

    def _stats(self, x: Array) -> Arrays:
        return x, x**2

    def _log_base(self, x: Array) -> Array:
        return jnp.full_like(x, -LOG_2PI / 2)

    def _log_normalizer(self, first: Array, second: Array) -> Array:
        return first * divide(first, -4 * second) - jnp.log(-2 * second) / 2

    def _expected_stats(self) -> Arrays:
        return self.loc, self.loc**2 + self.scale**2

    def _from_mean(self, mean: Array, square: Array) -> Self:
        return from_params(type(self), loc=mean, scale=jnp.sqrt(square - mean**2))

    def _conjugate_log_normalizer(self, nu: Array, mean: Array, square: Array) -> Array:
        return gaussian_conjugate_log_normalizer(nu, (nu * (square - mean**2))[..., None, None])

    @property
    def _matching(self) -> MomentMatching:
        return NormalMatching(self)

    def _estimate_censored(self, rows: Rows, frozen: Frozen, events: Events) -> Estimate:
        # The start squares nothing, so that any unit will do.
        loc = self.loc if "loc" in frozen else means(rows, lambda x, _: (x,))[1][0]
        (scale,) = means(rows, lambda x, _, loc: (abs(x - loc),), loc)[1]
        start = jax.lax.stop_gradient(from_params(type(self), loc=loc, scale=scale))
        return maximize_censored(with_frozen(self, frozen, start), rows, frozen, events)

    def _to_scipy(self, stats: Any) -> Any:
        return stats.norm(self.loc, self.scale)


class NormalMatching(MomentMatching[Normal]):
    """The centre is the mean, and the spread the variance (PRML 2.121 and 2.122)."""

    @staticmethod
    def divergence(point: Arrays, centre: Arrays) -> Arrays:
        return ((point[0] - centre[0]) ** 2,)

    def expected(self) -> tuple[Arrays, Arrays]:
        return (self.d.loc,), (self.d.scale**2,)

    def observed(self, rows: Rows) -> tuple[Array, Arrays, Arrays]:
        if not shared_rows.applies(rows):
            return super().observed(rows)
        count, mean, scatter = (total.value for total in centred_moments(rows))
        return count, (mean,), (share(scatter, count),)

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> Normal:
        offset = centre[0] - self.d.loc if "loc" in frozen else 0
        return from_params(type(self.d), loc=centre[0], scale=sqrt(spread[0] + offset**2))
