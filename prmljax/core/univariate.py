"""Tails, quantiles and intervals of scalar distributions."""

import abc
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Self, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import dtype_of, guarded
from prmljax.core.density import at_value, read_value
from prmljax.core.distribution import Distribution
from prmljax.data import constraints
from prmljax.data.inputs import Numbers, check
from prmljax.data.pytree import fields_of, replace
from prmljax.numerics.elementary import divide, epsilon, log1mexp, mask_invalid, nan_unless
from prmljax.numerics.modes import jit
from prmljax.numerics.reductions.members import elementwise
from prmljax.numerics.reductions.padding import Placement
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import first_float, first_integer
from prmljax.numerics.special.quantiles import log_levels, miss
from prmljax.numerics.special.tails import Tails, shapes_at_least

T = TypeVar("T")
_FAR = 0.01


class Univariate(Distribution):
    """A scalar distribution with a cdf. Each tail keeps its relative precision.

    A subclass gives `_log_cdf`, and may give `_log_sf` and `_quantile`.
    """

    def _log_cdf(self, x: Array) -> Array:
        """ln P(X ≤ x), at values that are in the support."""
        raise self._lacks("its cdf")

    def _log_sf(self, x: Array) -> Array:
        """ln P(X > x). By default the upper tail ends where `_log_cdf` rounds to 0."""
        return log1mexp(self._log_cdf(x))

    def _quantile(self, p: Array) -> Array | None:
        """The inverse of the cdf, for 0 < p < 1. By default it is searched for."""
        return None

    def _tails(self, x: Array) -> Tails:
        """The tails at values that are in the support."""
        below, above = self._log_cdf(x), self._log_sf(x)
        near = jnp.where(below < above, below, above)
        return Tails(near, below < above, self._log_prob(x) - near)

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        """The point with mass p below it and q = 1 − p above, both positive."""
        ends = (jnp.asarray(end, p.dtype) for end in self._bounds())
        p, q, low, high, _ = jnp.broadcast_arrays(p, q, *ends, self._valid())
        # `_quantile` sees only p, in which a small q is rounded away.
        own = self._quantile(jnp.where(q < _FAR, 0.5, p))
        search = jnp.ones_like(p, bool) if own is None else q < _FAR
        d, p0, q0, low, high = lax.stop_gradient((self, p, q, low, high))

        def excess(x: Array) -> Array:
            tails = _masked_tails(d, x)
            if d.support.integer:
                return 0 * tails.cdf() - (~_reaches(tails, p0, q0)).astype(x.dtype)
            return jnp.where(p0 < q0, tails.cdf() - p0, q0 - tails.flipped().cdf())

        x = first_float(excess, low - int(d.support.integer), jnp.where(search, high, low))
        if d.support.integer:
            x = jnp.round(x) + 0  # a subnormal number has passed for 0
        else:
            x = jnp.where(search, x, d.support._inner_point(x))
            x = implicit(tail_residual, x, (self, *log_levels(p, q)))
        return x if own is None else jnp.where(search, x, own)

    def _bounds(self) -> tuple[Numbers, Numbers]:
        """The quantiles at 0 and at 1."""
        return self.support.low, self.support.high

    @property
    def _link_centre(self) -> Array:
        """Of x, or of ln x or logit x for a family that can crowd an end closer than floats go."""
        loc = None if self._loc_scale is None else fields_of(self)["loc"]
        return jnp.zeros(self.batch_shape, dtype_of(self)) if loc is None else loc

    def _at_origin(self) -> Self:
        return self if self._loc_scale is None else replace(self, loc=0 * self._link_centre)

    def _link_cdf(self, t: Array) -> Array:
        """The cdf of that variable less its centre, which keeps the digits of a narrow member."""
        return self._at_origin().cdf(t)

    def _link_quantile(self, p: Array, q: Array) -> Array:
        return self._at_origin()._inverse_tails(p, q)

    def _interval(self, tail: Array) -> tuple[Array, Array]:
        levels = jnp.stack([tail, 1 - tail])
        low, high = self._inverse_tails(levels, levels[::-1])
        return low, high

    def _shapes(self) -> tuple[np.ndarray, ...] | None:
        """Those of the incomplete gamma or beta function in a concrete family's tails, if known."""
        return None

    def _solve(self, kernel: Callable[..., T], x: Array) -> T:
        """`_at`. Concrete members compile nothing for small shapes unless they have one."""
        place = Placement.of(self, x)
        shapes = self._shapes() if place and place.on_host else None
        if shapes is None:
            return at_value(self, kernel, x)
        with shapes_at_least(min(np.fmin.reduce(a, None, initial=np.inf) for a in shapes)):
            return at_value(self, kernel, x)

    def _tail(self, x: Numbers, upper: bool, log: bool) -> Array:
        d, x = read_value(self, x)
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
        d, p = read_value(self, p, "p")
        check("p", p, constraints.unit_interval)
        return d._solve(_quantile, p)

    def interval(self, mass: Numbers = 0.95) -> tuple[Array, Array]:
        """The central (low, high) that leaves (1 − mass) / 2 on each side."""
        d, level = read_value(self, mass, "mass")
        check("mass", level, constraints.unit_interval)
        # A Python number is subtracted before the cast, which would cost 0.999999 two digits.
        if isinstance(mass, float):
            return d._solve(_interval, read_value(d, 1 - mass)[1])
        return d._solve(_interval, elementwise(jnp.subtract, np.ones((), level.dtype), level))


class Symmetric(Univariate):
    """x = loc + scale × z, for a z that is symmetric about 0."""

    loc: eqx.AbstractVar[Array]
    scale: eqx.AbstractVar[Array]
    _aliases: ClassVar = {"scale": ("variance", "precision")}

    @abc.abstractmethod
    def _standard_quantile(self, p: Array, q: Array) -> Array: ...

    @staticmethod
    def _to_scale(name: str, value: Array) -> Array:
        """The scale, from a constructor's scale, variance or precision."""
        if name == "scale":
            return value
        return elementwise(jnp.sqrt if name == "variance" else _inverse_root, value)

    @property
    def _loc_scale(self) -> Array:
        return self.scale

    def _standardize(self, x: Array) -> Array:
        return divide(x - self.loc, self.scale)

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        return self.loc + self.scale * self._standard_quantile(p, q)

    def _interval(self, tail: Array) -> tuple[Array, Array]:
        reach = self.scale * self._standard_quantile(tail, 1 - tail)
        return self.loc + reach, self.loc - reach

    @property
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

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        d, p, q = lax.stop_gradient((self, p, q))
        slack = 16 * epsilon(p)
        # Cantelli's inequality brackets the answer.
        low = jnp.floor(d.mean * (1 - slack) - d.std * jnp.sqrt(q / p)).clip(0) - 1
        high = jnp.ceil(d.mean * (1 + slack) + d.std * jnp.sqrt(p / q)) + 1
        top = jnp.minimum(jnp.finfo(p.dtype).max, d.support.high)
        return first_integer(
            lambda k: _reaches(d._tails(k.clip(0)), p, q), low, jnp.minimum(high, top)
        )


def _reaches(tails: Tails, p: Array, q: Array) -> Array:
    slack = 16 * epsilon(p)  # so that the quantile of cdf(k) is k, whatever the rounding
    by_sf = (p > q) & (tails.flipped().cdf() <= q * (1 + slack))
    return by_sf | ((tails.cdf() >= p - slack * jnp.minimum(p, q)) & (p < 1))


def _masked_tails(d: Univariate, x: Array) -> Tails:
    support = d.support
    x = jnp.floor(x) if support.integer else x
    inside = support.contains(x)
    tails = d._tails(jnp.where(inside, x, support._inner_point(x)))
    return tails.fixed(~inside & (x <= support.low), ~inside & (x > support.low))


def tail_residual(x: Array, d: Univariate, log_p: Array, log_q: Array) -> tuple[Array, Array]:
    return miss(d._tails(x), log_p, log_q)


@jit
def _inverse_root(x: Array) -> Array:
    return 1 / jnp.sqrt(x)


def _checked(d: Univariate, x: Array, good: Array) -> tuple[Univariate, Array, Array]:
    ok = d._valid()
    return mask_invalid(ok, d), nan_unless(ok & good, x), ok & good


@jit(static_argnames=("upper", "log"))
def _tail(d: Univariate, x: Array, upper: bool, log: bool) -> Array:
    d, x, ok = _checked(d, x, ~jnp.isnan(x))
    tails = _masked_tails(d, x)
    tails = tails.flipped() if upper else tails
    return nan_unless(ok, tails.log_cdf() if log else tails.cdf())


@jit
def _quantile(d: Univariate, p: Array) -> Array:
    d, p, ok = _checked(d, p, constraints.unit_interval.contains(p))
    inner = jnp.where((p == 0) | (p == 1), 0.5, p)
    low, high = d._bounds()
    x = d._inverse_tails(inner, 1 - inner)
    return nan_unless(ok, jnp.where(p == 0, low, jnp.where(p == 1, high, x)))


@jit
def _interval(d: Univariate, outside: Array) -> tuple[Array, Array]:
    d, outside, ok = _checked(d, outside, constraints.unit_interval.contains(outside))
    ends = d._interval(jnp.where(outside == 0, 0.25, outside / 2))
    low, high = (jnp.where(outside == 0, b, x) for b, x in zip(d._bounds(), ends, strict=True))
    return nan_unless(ok, low), nan_unless(ok, high)
