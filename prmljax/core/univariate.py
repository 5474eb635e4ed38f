"""Tails, quantiles and intervals of scalar distributions."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.core import constraints
from prmljax.core.batched import guarded, spoil
from prmljax.core.distribution import Distribution
from prmljax.core.inputs import Numbers, check
from prmljax.numerics.elementary import divide, epsilon, nan_unless
from prmljax.numerics.roots import first_integer
from prmljax.numerics.tails import Tails


class Univariate(Distribution):
    """A scalar distribution with a cdf. Each tail keeps its relative precision."""

    @abc.abstractmethod
    def _tails(self, x: Array) -> Tails:
        """The tails at values that are in the support."""

    @abc.abstractmethod
    def _quantile(self, p: Array, q: Array) -> Array:
        """The point with mass p below it and q = 1 − p above, both positive."""

    def _bounds(self) -> tuple[Numbers, Numbers]:
        """The quantiles at 0 and at 1."""
        return self.support.low, self.support.high

    def _stretched_cdf(self, t: Array) -> Array:
        """The cdf of ln x or logit x, for families that can crowd an end closer than floats go."""
        return self.cdf(t)

    def _stretched_quantile(self, p: Array, q: Array) -> Array:
        return self._quantile(p, q)

    def _interval(self, tail: Array) -> tuple[Array, Array]:
        levels = jnp.stack([tail, 1 - tail])
        low, high = self._quantile(levels, levels[::-1])
        return low, high

    def cdf(self, x: Numbers) -> Array:
        """P(X ≤ x)."""
        return _tail(*self._with_value(x), upper=False, log=False)

    def sf(self, x: Numbers) -> Array:
        """P(X > x)."""
        return _tail(*self._with_value(x), upper=True, log=False)

    def log_cdf(self, x: Numbers) -> Array:
        """ln P(X ≤ x), also where the probability underflows."""
        return _tail(*self._with_value(x), upper=False, log=True)

    def log_sf(self, x: Numbers) -> Array:
        """ln P(X > x), also where the probability underflows."""
        return _tail(*self._with_value(x), upper=True, log=True)

    def quantile(self, p: Numbers) -> Array:
        """The least x with cdf(x) ≥ p."""
        d, p = self._with_value(p, "p")
        check("p", p, constraints.unit_interval)
        return _quantile(d, p)

    def interval(self, mass: Numbers = 0.95) -> tuple[Array, Array]:
        """The central (low, high) that leaves (1 − mass) / 2 on each side."""
        d, level = self._with_value(mass, "mass")
        check("mass", level, constraints.unit_interval)
        # A Python number is subtracted before the cast, which would cost 0.999999 two digits.
        if isinstance(mass, float):
            return _interval(d, d._with_value(1 - mass)[1])
        return _interval(d, 1 - jnp.asarray(level))


class Symmetric(Univariate):
    """x = loc + scale × z, for a z that is symmetric about 0."""

    loc: eqx.AbstractVar[Array]
    scale: eqx.AbstractVar[Array]

    @abc.abstractmethod
    def _standard_quantile(self, p: Array, q: Array) -> Array: ...

    @staticmethod
    def _to_scale(name: str, value: Array) -> Array:
        """The scale, from a constructor's scale, variance or precision."""
        if name == "scale":
            return value
        return jnp.sqrt(value) if name == "variance" else 1 / jnp.sqrt(value)

    def _standardize(self, x: Array) -> Array:
        return divide(x - self.loc, self.scale)

    def _quantile(self, p: Array, q: Array) -> Array:
        return self.loc + self.scale * self._standard_quantile(p, q)

    def _interval(self, tail: Array) -> tuple[Array, Array]:
        reach = self.scale * self._standard_quantile(tail, 1 - tail)
        return self.loc + reach, self.loc - reach

    @property
    @guarded
    def mode(self) -> Array:
        return self.loc

    @property
    @guarded
    def precision(self) -> Array:
        """1 / scale²."""
        return divide(1.0, self.scale) ** 2


class Counting(Univariate):
    """A distribution on the whole numbers. Its quantiles are searched for in its cdf."""

    def _bounds(self) -> tuple[Numbers, Numbers]:
        certain = self.variance == 0
        return 0, jnp.where(certain, self.mean, self.support.high)

    def _quantile(self, p: Array, q: Array) -> Array:
        d, p, q = lax.stop_gradient((self, p, q))
        slack = 16 * epsilon(p)  # so that the quantile of cdf(k) is k, whatever the rounding

        def reached(k: Array) -> Array:
            tails = d._tails(k.clip(0))
            by_sf = (p > q) & (tails.flipped().cdf() <= q * (1 + slack))
            return by_sf | ((tails.cdf() >= p - slack * jnp.minimum(p, q)) & (p < 1))

        # Cantelli's inequality brackets the answer.
        low = jnp.floor(d.mean * (1 - slack) - d.std * jnp.sqrt(q / p)).clip(0) - 1
        high = jnp.ceil(d.mean * (1 + slack) + d.std * jnp.sqrt(p / q)) + 1
        top = jnp.minimum(jnp.finfo(p.dtype).max, d.support.high)
        return first_integer(reached, low, jnp.minimum(high, top))


def _checked(d: Univariate, x: Array, good: Array) -> tuple[Univariate, Array, Array]:
    ok = d._valid()
    return spoil(ok, d), nan_unless(ok & good, x), ok & good


@jax.jit(static_argnames=("upper", "log"))
def _tail(d: Univariate, x: Array, upper: bool, log: bool) -> Array:
    d, x, ok = _checked(d, x, ~jnp.isnan(x))
    support = d.support
    x = jnp.floor(x) if support.integer else x
    inside = support.contains(x)
    tails = d._tails(jnp.where(inside, x, support._inner_point(x)))
    tails = tails.fixed(~inside & (x <= support.low), ~inside & (x > support.low))
    tails = tails.flipped() if upper else tails
    return nan_unless(ok, tails.log_cdf() if log else tails.cdf())


@jax.jit
def _quantile(d: Univariate, p: Array) -> Array:
    d, p, ok = _checked(d, p, constraints.unit_interval.contains(p))
    inner = jnp.where((p == 0) | (p == 1), 0.5, p)
    low, high = d._bounds()
    x = d._quantile(inner, 1 - inner)
    return nan_unless(ok, jnp.where(p == 0, low, jnp.where(p == 1, high, x)))


@jax.jit
def _interval(d: Univariate, outside: Array) -> tuple[Array, Array]:
    d, outside, ok = _checked(d, outside, constraints.unit_interval.contains(outside))
    ends = d._interval(jnp.where(outside == 0, 0.25, outside / 2))
    low, high = (jnp.where(outside == 0, b, x) for b, x in zip(d._bounds(), ends, strict=True))
    return nan_unless(ok, low), nan_unless(ok, high)
