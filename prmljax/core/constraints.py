"""The sets that parameters and values lie in."""

import abc
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from prmljax.core.pytree import Pytree


class Constraint(Pytree):
    """A set of scalars, vectors or matrices. `str` of it reads as a rule: "must be …"."""

    ndim: eqx.AbstractVar[int]
    """The number of trailing axes that make one element."""

    @abc.abstractmethod
    def contains(self, x: Any) -> Any:
        """Whether each element is in the set. NumPy input gives NumPy output."""

    @abc.abstractmethod
    def _inner_point(self, x: Array) -> Array:
        """A harmless element, to compute with in place of an `x` that is outside."""


class Interval(Constraint):
    """The numbers from `low` to `high`. `closed` says which ends are included."""

    low: Any
    high: Any
    closed: tuple[bool, bool] = eqx.field(static=True, default=(False, False))
    integer: bool = eqx.field(static=True, default=False)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return 0

    def contains(self, x: Any) -> Any:
        above = x >= self.low if self.closed[0] else x > self.low
        below = x <= self.high if self.closed[1] else x < self.high
        return above & below & (x == x.round()) if self.integer else above & below

    def _inner_point(self, x: Array) -> Array:
        if self.integer:
            return jnp.asarray(self.low, x.dtype).clip(0)
        low, high = jnp.asarray(self.low, x.dtype), jnp.asarray(self.high, x.dtype)
        step = jnp.minimum(1, (high - low) / 2)
        return jnp.clip(jnp.ones((), x.dtype), low + step, high - step)

    def __str__(self) -> str:
        ends = "(["[self.closed[0]], ")]"[self.closed[1]]
        return f"{'a whole number ' * self.integer}in {ends[0]}{self.low}, {self.high}{ends[1]}"


class _Named(Interval):
    name: str = eqx.field(static=True, default="")

    def __str__(self) -> str:
        return self.name


real = _Named(-math.inf, math.inf, name="finite")
positive = _Named(0, math.inf, name="positive and finite")
nonnegative = _Named(0, math.inf, (True, False), name="non-negative and finite")
unit_interval = _Named(0, 1, (True, True), name="between 0 and 1")
count = _Named(0, math.inf, (True, False), True, name="a non-negative whole number")
binary = _Named(0, 1, (True, True), True, name="0 or 1")
extended_real = _Named(-math.inf, math.inf, (True, True), name="a number")
extended_positive = _Named(0, math.inf, (False, True), name="positive")


def up_to(total: Any) -> Interval:
    """The whole numbers from 0 to `total`."""
    return Interval(0, total, (True, True), True)
