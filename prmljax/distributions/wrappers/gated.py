"""The base of `ZeroInflated` and `Hurdle`: a Bernoulli gate gives 0, or else `base` is drawn.

The gate gives 0 with the chance `gate`. A subclass says how the values that pass it are
distributed.
"""

import abc
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import astype, dtype_of, guarded, parameter
from prmljax.core.tails import count_quantile
from prmljax.core.univariate import Univariate
from prmljax.data.constraints import Interval, count, extended_real, unit_interval
from prmljax.data.inputs import Numbers, Shape, as_floats, common_shape, exactly_one, require
from prmljax.data.pytree import assemble
from prmljax.distributions.discrete.bernoulli import Bernoulli
from prmljax.distributions.discrete.counting import Counting
from prmljax.distributions.wrappers.gated_fit import LIMITS, fit_gated
from prmljax.distributions.wrappers.wrapper import Wrapper
from prmljax.kernels import device_array, if_concrete
from prmljax.numerics.elementary import LARGEST_EXPONENT, softplus
from prmljax.numerics.special.bijections import Bijection, between
from prmljax.numerics.special.tails import Tails


class _WithAtom(Interval):
    """The positive values of a continuous distribution, and 0, which has a chance of its own."""

    has_atom = True


class Gated(Wrapper, Univariate):
    """A scalar that is 0 with the chance `gate`, and otherwise comes from `base`, in some way."""

    _gate: Array | None = parameter(unit_interval)
    _gate_logits: Array | None = parameter(extended_real)
    _other_keywords: ClassVar = {
        "base": ("",),
        "_gate": ("gate_logits",),
        "_gate_logits": ("gate",),
    }
    _reparameterized = False
    _estimate_parts: ClassVar[Any]
    """The method, from `gated_fit`, that estimates the base and the gate."""

    def _store_parts(self, base: Any, gate: Numbers, gate_logits: Numbers) -> None:
        """Check, broadcast and set the constructor's arguments."""
        kind = base.__name__ + " class" if isinstance(base, type) else type(base).__name__
        if not isinstance(base, Univariate) or base.event_shape != () or base._circular:
            raise TypeError(f"base must be a distribution of numbers with a cdf, not a {kind}")
        if base.support.has_atom:
            raise TypeError(f"base must not have a gate at 0 itself, as this {kind} has")
        _require_nonnegative(kind, base.support.low)
        name, given = exactly_one(gate=gate, gate_logits=gate_logits)
        (value,) = as_floats({name: given}, dtype_of(base))
        self._store(**{f"_{name}": value})
        batch = common_shape(base=base.batch_shape, **{name: value.shape})
        self.base = astype(base, value.dtype).broadcast_to(batch)
        setattr(self, f"_{name}", device_array(getattr(self, f"_{name}"), batch))

    def _coin(self) -> Bernoulli:
        """Return the distribution that is 1 where the gate gives a 0."""
        return assemble(Bernoulli, _probs=self._gate, _logits=self._gate_logits)

    @property
    def gate(self) -> Array:
        """The chance that the gate gives a 0."""
        return self._coin().probs

    @property
    def gate_logits(self) -> Array:
        """ln(gate / (1 − gate))."""
        return self._coin().logits

    @property
    def support(self) -> Interval:
        own = self.base.support
        kind = Interval if own.integer else _WithAtom
        return own if own is count else kind(0, own.high, (True, own.closed[1]), own.integer)

    @property
    def _limits(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.base._limits + LIMITS

    @property
    def _cost(self) -> int:
        return self.base._cost

    def _bijection(self, name: str) -> Bijection | None:
        # A gate that rounded to 1 would give every positive value an infinite loss.
        return between(0.0, 1.0) if name == "_gate" else super()._bijection(name)

    def _valid(self) -> Array:
        return super()._valid() & (self.base.support.low >= 0)

    @abc.abstractmethod
    def _moments_past_gate(self) -> tuple[Array, Array]:
        """Return the mean and the variance of the values that pass the gate."""

    def _draw(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        return jnp.where(self._coin()._draw(first, shape) == 1, 0, self.base._draw(second, shape))

    def _gated_tails(self, log_below: Array, log_above: Array) -> Tails:
        """Return the tails at some x ≥ 0, from the log tails there of the values that pass."""
        gate, _, log_gate, log_pass = self._coin()._chances()
        log_below, log_above = log_pass + log_below, log_pass + log_above
        larger = jnp.where(log_below > log_gate, log_below, log_gate)
        none = larger == -jnp.inf
        apart = jnp.where(log_below > log_gate, log_gate - log_below, log_below - log_gate)
        # The last term is 0, and carries the derivative in a gate of 0, whose logarithm has none.
        slope = jnp.exp(jnp.minimum(-larger, LARGEST_EXPONENT))
        total = larger + softplus(jnp.where(none, 0, apart)) + jnp.where(gate == 0, gate, 0) * slope
        lower = total < -math.log(2)
        return Tails(jnp.where(lower, total, log_above), lower)

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        if isinstance(self.base, Counting):
            return count_quantile(self, p, q)
        return super()._inverse_tails(p, q)

    def _bounds(self) -> tuple[Numbers, Numbers]:
        _, passes, _, _ = self._coin()._chances()
        return 0, jnp.where(passes == 0, passes, self.base._bounds()[1])

    @property
    @guarded
    def mean(self) -> Array:
        return self._coin()._chances()[1] * self._moments_past_gate()[0]

    @property
    @guarded
    def variance(self) -> Array:
        (gate, passes, _, _), (mean, variance) = self._coin()._chances(), self._moments_past_gate()
        return passes * (variance + gate * mean * mean)

    @property
    @guarded
    def mode(self) -> Array:
        """The most probable value. For a continuous base it is 0, unless the gate is."""
        own = self.base.mode
        if not self.support.integer:
            return jnp.where(self.gate > 0, 0, own)
        points = jnp.stack([0 * own, 0 * own + 1, own, 0 * own + self.support.high])
        return jnp.take_along_axis(points, self.log_prob(points).argmax(0, keepdims=True), 0)[0]

    @classmethod
    def fit(  # type: ignore[override]
        cls,
        x: Numbers,
        *,
        family: Any,
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
        **fixed: Numbers,
    ) -> Self:
        """The distribution of greatest likelihood, differentiable in the weights and in amounts.

        With only zeros the gate is 1 and the base is arbitrary, and there is a warning.

        Args:
            x: `(N, *batch)`, or with `groups` a long column.
            family: The class of the base, such as `pj.NegativeBinomial`.
            weights: As for any `fit`.
            groups: As for any `fit`.
            num_groups: As for any `fit`.
            missing: As for any `fit`.
            **fixed: Parameters to hold: `gate`, `gate_logits` or the family's. A `total_count` is
                one number.

        Returns:
            A distribution of this class, with a member for each group or column.
        """
        options = {"groups": groups, "num_groups": num_groups, "missing": missing}
        return fit_gated(cls, x, family, fixed, weights=weights, **options)


@if_concrete
def _require_nonnegative(kind: str, low: Any) -> None:
    require(
        "base", "without negative values", low >= 0, low, f" at the bottom of this {kind}'s support"
    )
