"""Tails, quantiles and intervals of scalar distributions."""

import abc
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core import constraints
from prmljax.core.batched import guarded, spoil
from prmljax.core.distribution import Distribution
from prmljax.core.inputs import Numbers, check
from prmljax.numerics.elementary import divide, epsilon, nan_unless
from prmljax.numerics.members import elementwise
from prmljax.numerics.padding import Placement
from prmljax.numerics.roots import first_integer
from prmljax.numerics.tails import Tails, shapes_at_least

T = TypeVar("T")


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

    def _shapes(self) -> tuple[np.ndarray, ...] | None:
        """Those of the incomplete gamma or beta function in a concrete family's tails, if known."""
        return None

    def _solve(self, kernel: Callable[..., T], x: Array) -> T:
        """`_at`. Concrete members compile nothing for small shapes unless they have one."""
        place = Placement.of(self, x)
        shapes = self._shapes() if place and place.on_host else None
        if shapes is None:
            return self._at(kernel, x)
        with shapes_at_least(min(np.fmin.reduce(a, None, initial=np.inf) for a in shapes)):
            return self._at(kernel, x)

    def _tail(self, x: Numbers, upper: bool, log: bool) -> Array:
        d, x = self._with_value(x)
        return d._solve(partial(_tail, upper=upper, log=log), x)

    def cdf(self, x: Numbers) -> Array:
        """P(X ≤ x)."""
        return self._tail(x, upper=False, log=False)

    def sf(self, x: Numbers) -> Array:
        """P(X > x)."""
        return self._tail(x, upper=True, log=False)

    def log_cdf(self, x: Numbers) -> Array:
        """ln P(X ≤ x), also where the probability underflows."""
        return self._tail(x, upper=False, log=True)

    def log_sf(self, x: Numbers) -> Array:
        """ln P(X > x), also where the probability underflows."""
        return self._tail(x, upper=True, log=True)

    def quantile(self, p: Numbers) -> Array:
        """The least x with cdf(x) ≥ p."""
        d, p = self._with_value(p, "p")
        check("p", p, constraints.unit_interval)
        return d._solve(_quantile, p)

    def interval(self, mass: Numbers = 0.95) -> tuple[Array, Array]:
        """The central (low, high) that leaves (1 − mass) / 2 on each side."""
        d, level = self._with_value(mass, "mass")
        check("mass", level, constraints.unit_interval)
        # A Python number is subtracted before the cast, which would cost 0.999999 two digits.
        if isinstance(mass, float):
            return d._solve(_interval, d._with_value(1 - mass)[1])
        return d._solve(_interval, elementwise(jnp.subtract, np.ones((), level.dtype), level))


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
        return elementwise(jnp.sqrt if name == "variance" else _inverse_root, value)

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


@jax.jit
def _inverse_root(x: Array) -> Array:
    return 1 / jnp.sqrt(x)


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
