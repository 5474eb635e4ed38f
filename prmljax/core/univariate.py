"""The base of the scalar distributions that have a cdf, quantiles and intervals."""

from functools import partial
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core import tails
from prmljax.core.density import Density, at_value, lacks, read_value
from prmljax.core.distribution import Distribution
from prmljax.core.highest_density import highest_density
from prmljax.core.link_scale import LinkScale
from prmljax.core.panels import Panels
from prmljax.core.registry import is_builtin
from prmljax.data import constraints
from prmljax.data.constraints import Constraint
from prmljax.data.inputs import Numbers, check
from prmljax.kernels import elementwise
from prmljax.numerics.elementary import log1mexp
from prmljax.numerics.special.tails import Tails

U = TypeVar("U", bound="Univariate")
_LEAST_UPPER_TAIL = 0.01  # below it, a `_quantile` that sees only p has lost digits of 1 − p


class Univariate(Distribution):
    """A scalar distribution with a cdf, F(x) = P(X ≤ x). Each tail keeps its relative precision.

    A subclass may give `_log_cdf`, `_log_sf` and `_quantile`. Without `_log_cdf`, a continuous one
    has its density integrated.

    >>> class Power(pj.extend.Univariate):
    ...     a: jax.Array = pj.extend.parameter(pj.constraints.positive)
    ...     support = pj.constraints.unit_interval
    ...
    ...     def _log_prob(self, x):
    ...         return jnp.log(self.a) + (self.a - 1) * jnp.log(x)
    ...
    ...     def _log_cdf(self, x):
    ...         return self.a * jnp.log(x)
    >>> round(float(Power(2.0).quantile(0.25)), 4)
    0.5
    """

    def _log_cdf(self, x: Array) -> Array:
        """Return ln P(X ≤ x), at values in the support."""
        raise lacks(self, "its cdf")

    def _log_sf(self, x: Array) -> Array:
        """Return ln P(X > x). By default it is −inf wherever `_log_cdf` rounds to 0."""
        return log1mexp(self._log_cdf(x))

    def _quantile(self, p: Array) -> Array | None:
        """Return the inverse of the cdf at 0 < p < 1, or None to have it found by bisection."""
        return None

    def _tails(self, x: Array) -> Tails:
        """Return both tails at values in the support. A built-in family overrides this."""
        if needs_quadrature(self):
            return Panels.of(self).tails(x)
        below, above = self._log_cdf(x), self._log_sf(x)
        near = jnp.where(below < above, below, above)
        return Tails(near, below < above, self._log_prob(x) - near)

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        """Return the x that has the mass p > 0 below it, and q = 1 − p > 0 above."""
        p, q, _ = jnp.broadcast_arrays(p, q, self._valid())
        by_formula = self._quantile(jnp.where(q < _LEAST_UPPER_TAIL, 0.5, p))
        search = jnp.ones_like(p, bool) if by_formula is None else q < _LEAST_UPPER_TAIL
        fixed = lax.stop_gradient(self)
        on_support = Panels.of(fixed).tails if needs_quadrature(self) else fixed._tails
        x = tails.bisect_quantile(self, on_support, p, q, search)
        return x if by_formula is None else jnp.where(search, x, by_formula)

    def _bounds(self) -> tuple[Numbers, Numbers]:
        """Return the quantiles at 0 and at 1."""
        return self.support.low, self.support.high

    @property
    def _link_scale(self) -> LinkScale:
        """The same distribution, on the scale of its logit, its logarithm or itself."""
        return LinkScale(self)

    @property
    def _cost(self) -> int:
        return 16 if needs_quadrature(self) else 1

    def _landmarks(self, like: Array) -> Array | None:
        """Return values near every peak and trough, (K, *like.shape), or None for one peak."""
        parametric = is_builtin(type(self)) and self._is_separable()
        if parametric and type(self).mode is not Distribution.mode:
            return None
        return tails.spread_quantiles(self, like, 128)

    def _hdi(self, mass: Array, outside: Array) -> tuple[Array, Array]:
        """Return the shortest interval that holds `mass`, which is 1 − `outside`."""
        return highest_density(self, mass, outside)

    def _interval(self, tail: Array) -> tuple[Array, Array]:
        """Return the interval that leaves out the mass `tail` on each side."""
        levels = jnp.stack([tail, 1 - tail])
        low, high = self._inverse_tails(levels, levels[::-1])
        return low, high

    def _tail(self, x: Numbers, upper: bool, log: bool) -> Array:
        d, x = read_value(_scalar(self), x)
        return at_value(d, partial(tails.tail, upper=upper, log=log), x)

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
        d, p = read_value(_scalar(self), p, "p")
        check("p", p, constraints.unit_interval)
        return at_value(d, tails.quantile, p)

    def interval(self, mass: Numbers = 0.95) -> tuple[Array, Array]:
        """The central (low, high) that leaves (1 − mass) / 2 on each side."""
        d, outside = read_tail_mass(_scalar(self), mass)
        return at_value(d, tails.interval, outside)

    def hdi(self, mass: Numbers = 0.95) -> tuple[Array, Array]:
        """The highest-density interval: the shortest (low, high) that holds this mass.

        It may touch an end of the support. Where the density is flat it is the central interval,
        and where the values of highest density are not one interval it is NaN.

        Args:
            mass: Between 0 and 1. It broadcasts against the batch.

        Returns:
            `(low, high)`, for each member.

        >>> [round(float(end), 4) for end in pj.Beta(1.0, 41.0).hdi(0.95)]
        [0.0, 0.0705]
        """
        if self.event_shape or self.support.integer or self.support.has_atom:
            hint = "; use `interval`" * (not self.event_shape)
            raise TypeError(
                f"hdi needs continuous scalars, unlike this {type(self).__name__}{hint}"
            )
        d, outside = read_tail_mass(self, mass)
        return at_value(d, partial(tails.interval, shortest=True), outside)


def has_density_on_line(d: Density) -> bool:
    """Return whether `d` is a scalar that is neither an angle nor a count, and has no atom."""
    return d.event_shape == () and not (d._circular or d.support.integer or d.support.has_atom)


def is_continuous_on_line(d: object) -> bool:
    """Return whether `d` has a density on a line, and a cdf."""
    return isinstance(d, Univariate) and has_density_on_line(d)


def read_tail_mass(
    d: U, mass: Numbers, rule: Constraint = constraints.unit_interval
) -> tuple[U, Array]:
    """Return the distribution and 1 − `mass` in one dtype, after a check of `mass`."""
    d, level = read_value(d, mass, "mass")
    check("mass", level, rule)
    # A Python number is subtracted before the cast, which would cost 0.999999 two digits.
    if isinstance(mass, float):
        return read_value(d, 1 - mass)
    return d, elementwise(jnp.subtract, np.ones((), level.dtype), level)


def needs_quadrature(d: Univariate) -> bool:
    """Return whether the family is continuous and has no cdf, so its density is integrated."""
    cls = type(d)
    has_cdf = cls._log_cdf is not Univariate._log_cdf or cls._tails is not Univariate._tails
    return not has_cdf and not d.support.integer


def _scalar(d: U) -> U:
    """Return `d`, after a check that it is not a wrapper or a mixture of arrays."""
    if d.event_shape != ():
        name = type(d).__name__
        raise NotImplementedError(f"a {name} of shape {d.event_shape} has no cdf or quantiles")
    return d
