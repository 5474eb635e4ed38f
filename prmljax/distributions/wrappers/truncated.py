"""A scalar distribution that is cut down to a range."""

import math
from typing import Any, ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import astype, dtype_of, guarded, parameter
from prmljax.core.density import lacks
from prmljax.core.ends import within
from prmljax.core.registry import register
from prmljax.core.tails import spread_quantiles
from prmljax.core.univariate import Univariate, is_continuous_on_line
from prmljax.data.constraints import Interval, extended_real
from prmljax.data.inputs import Numbers, Shape, as_floats, check, common_shape, require
from prmljax.distributions.continuous.exponential import Exponential
from prmljax.distributions.continuous.normal import Normal
from prmljax.distributions.wrappers.truncated_mass import (
    Cut,
    Mass,
    by_difference,
    by_integral,
    mass_between,
)
from prmljax.distributions.wrappers.truncated_moments import Moments, moments
from prmljax.distributions.wrappers.truncated_quantiles import (
    Ends,
    truncated_quantile,
    truncated_tails,
)
from prmljax.distributions.wrappers.wrapper import Wrapper
from prmljax.kernels import device_array, elementwise, if_concrete, jit
from prmljax.numerics.elementary import any_in_batch
from prmljax.numerics.random.rejection import open_uniform
from prmljax.numerics.special.tails import Tails


@register("Truncated")
@final
class Truncated(Wrapper, Univariate):
    """A distribution cut to a range, where its density is q(x) = p(x) / P(low ≤ X ≤ high).

    It keeps its digits on a short range, and far in a tail. Moments and the entropy come from
    quadrature. `pj.maximum_likelihood` moves the parameters of `base`, and holds the ends.

    Args:
        base: Any continuous scalar with a cdf, yours too.
        low: The lower end. Both ends broadcast against the batch of `base`.
        high: The upper end, above `low`.

    >>> round(float(pj.Truncated(pj.Normal(0.0, 1.0), 60.0, 64.0).mean), 4)
    60.0167
    """

    _low: Array | None = parameter(extended_real)
    _high: Array | None = parameter(extended_real)
    _fixed: ClassVar = "_low", "_high"
    _from_scipy: ClassVar = {
        "truncnorm": lambda a, b, loc, scale: Truncated(
            Normal(loc, scale), loc + a * scale, loc + b * scale
        ),
        "truncexpon": lambda b, scale: Truncated(Exponential(1 / scale), high=b * scale),
    }

    def __init__(self, base: Any, low: Numbers = -math.inf, high: Numbers = math.inf) -> None:
        if not is_continuous_on_line(base):
            kind = base.__name__ + " class" if isinstance(base, type) else type(base).__name__
            raise TypeError(
                f"base must be a continuous distribution on a line, with a cdf, not a {kind}"
            )
        start, end = as_floats({"low": low, "high": high}, dtype_of(base))
        check("low", start, extended_real)
        check("high", end, extended_real)
        batch = common_shape(base=base.batch_shape, low=start.shape, high=end.shape)
        own = base.support
        _require_below(start, end, "high", f"above low, in {end.dtype}", end)
        _require_below(start, own.high, "low", "below the top of the base's support", start)
        _require_below(own.low, end, "high", "above the bottom of the base's support", end)
        self.base = astype(base, start.dtype).broadcast_to(batch)
        self._low = None if _equals_constant(start, -math.inf) else device_array(start, batch)
        self._high = None if _equals_constant(end, math.inf) else device_array(end, batch)

    @property
    def low(self) -> Array:
        """The lower end, as it was given."""
        return self._end_or(self._low, -math.inf)

    @property
    def high(self) -> Array:
        """The upper end, as it was given."""
        return self._end_or(self._high, math.inf)

    def _end_or(self, end: Array | None, default: float) -> Array:
        return device_array(default, self.batch_shape, dtype_of(self)) if end is None else end

    @property
    def support(self) -> Interval:
        own = self.base.support
        low = _tighter(jnp.maximum, self._low, own.low)
        high = _tighter(jnp.minimum, self._high, own.high)
        closed = own.closed[0] or self._low is not None, own.closed[1] or self._high is not None
        return Interval(low, high, closed)

    @property
    def _cost(self) -> int:
        return 4 * self.base._cost

    def _valid(self) -> Array:
        return self.base._valid() & (self.support.low < self.support.high)

    def _draw(self, key: Array, shape: Shape) -> Array:
        like = jnp.zeros((*shape, *self.batch_shape, 2), dtype_of(self))
        u, coin = jnp.unstack(open_uniform(key, like), axis=-1)
        p, q = jnp.where(coin < 0.5, u / 2, 1 - u / 2), jnp.where(coin < 0.5, 1 - u / 2, u / 2)
        return truncated_quantile(self.base, *_ends_and_mass(self), p, q, near_ends=False)

    def _log_prob(self, x: Array) -> Array:
        rough, width, loss = by_difference(self.base, *_cuts(self))
        # The branch uses the difference only as a check, so that a gradient stores nothing for it.
        check = rough._replace(rest=lax.stop_gradient(rough.rest))

        def integrated() -> tuple[Array, Array]:
            mass = by_integral(self.base, check, width, loss)[0]
            return mass.relative(self.base, x) - mass.rest, mass.local

        own = self.base.log_prob(x)
        skipped = jnp.zeros_like(own), rough.local
        value, local = lax.cond(
            any_in_batch(width > 0), jax.checkpoint(integrated), lambda: skipped
        )
        return jnp.where(local, value, own - jnp.where(local, 0, rough.rest))

    def _tails(self, x: Array) -> Tails:
        return truncated_tails(self.base, *_ends_and_mass(self), x)

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        return truncated_quantile(self.base, *_ends_and_mass(self), p, q, near_ends=True)

    def _landmarks(self, like: Array) -> Array | None:
        if (own := self.base._landmarks(like)) is None:
            return None
        own = within(own, *self._bounds())
        return jnp.concatenate([own, spread_quantiles(self, like, 33)])

    def entropy(self) -> Array:
        return self._moments().entropy

    @guarded
    def _moments(self) -> Moments:
        return moments(self.base, _cuts(self))

    @property
    def mean(self) -> Array:
        """E[x]: infinite where a heavy tail is left uncut, and NaN if both are."""
        return self._moments().mean

    @property
    def variance(self) -> Array:
        return self._moments().variance

    @property
    def std(self) -> Array:
        return self._moments().std

    @property
    @guarded
    def mode(self) -> Array:
        """The most probable value, if the base has one peak at most."""
        ends = _ends(self)
        if self.base._landmarks(ends[0]) is not None:
            raise lacks(self, f"the mode of a {type(self.base).__name__}")
        points = jnp.concatenate([self.base.mode.clip(*ends)[None], ends])
        heights = jnp.nan_to_num(self.base.log_prob(points), nan=-jnp.inf)
        return jnp.take_along_axis(points, heights.argmax(0, keepdims=True), 0)[0]

    def _to_scipy(self, stats: Any) -> Any:
        base = self.base
        low: Numbers = -math.inf if self._low is None else self._low
        high = math.inf if self._high is None else self._high
        if isinstance(base, Normal):
            a, b = ((end - base.loc) / base.scale for end in (low, high))
            return stats.truncnorm(a, b, base.loc, base.scale)
        if isinstance(base, Exponential):
            low = np.maximum(low, 0)
            return stats.truncexpon((high - low) * base.rate, low, 1 / base.rate)
        raise TypeError(f"SciPy has no distribution that equals a truncated {type(base).__name__}")


@if_concrete
def _require_below(first: Any, second: Any, name: str, rule: str, shown: Any) -> None:
    require(name, rule, np.less(first, second), shown)


@if_concrete
def _equals_constant(end: Any, infinity: float) -> bool:
    """Return whether an end is this one number. It is then not stored, so a trace knows it too."""
    return not end.ndim and end == infinity


def _tighter(pick: Any, given: Array | None, own: Numbers) -> Numbers:
    """Return the end of the support: `pick` of the given end, if any, and the base's own."""
    if given is None or (isinstance(own, float) and math.isinf(own)):
        return own if given is None else given
    return elementwise(pick, given, own)


def _ends(d: Truncated) -> Array:
    """Return the two ends of the support, (2, *batch)."""
    return jnp.stack([jnp.full(d.batch_shape, end, dtype_of(d)) for end in d._bounds()])


@jit
def _cuts(d: Truncated) -> Ends:
    """Return the base's tails at both ends. Those at an absent end need no work."""
    ends = _ends(d)
    none, all_ = jnp.full_like(ends[0], -jnp.inf), jnp.zeros_like(ends[0])
    if d._high is None:
        return Cut.at(d.base, ends[0]), Cut(ends[1], all_, none)
    if d._low is None:
        return Cut(ends[0], none, all_), Cut.at(d.base, ends[1])
    both = Cut.at(d.base, ends)
    return Cut(*(x[0] for x in both)), Cut(*(x[1] for x in both))


def _ends_and_mass(d: Truncated) -> tuple[Ends, Mass]:
    ends = _cuts(d)
    return ends, mass_between(d.base, *ends)
