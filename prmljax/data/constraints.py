"""The sets that parameters and values lie in."""

import abc
import math
from functools import cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.data.pytree import Pytree
from prmljax.kernels import jit, map_members
from prmljax.numerics.linalg.matrices import all_entries, cholesky, identity_like
from prmljax.numerics.special import bijections
from prmljax.numerics.special.bijections import Bijection

_TOLERANCE = 1e-4
"""How far from 1 a sum or a length may be, and how far from symmetric a correlation."""


class Constraint(Pytree):
    """A set of scalars, vectors or matrices. `str` of it reads as a rule: "must be …".

    The manual's page "Extending" lists the sets that are ready to use.

    >>> str(pj.constraints.simplex), bool(pj.constraints.simplex.contains(jnp.array([0.5, 0.6])))
    ('a non-negative vector that sums to 1', False)
    """

    ndim: eqx.AbstractVar[Any]
    """The number of trailing axes that make one element."""
    integer: eqx.AbstractVar[Any]
    """Whether the elements hold whole numbers only."""
    _bijection: eqx.AbstractVar[Any]
    """The map from the real line onto the set. None if no optimiser can move in it."""

    def _fits(self, shape: tuple[int, ...]) -> bool:
        """Return whether an array of this shape can hold elements at all."""
        return len(shape) >= self.ndim and 0 not in shape[len(shape) - self.ndim :]

    def _snapped(self, x: Any, eps: float) -> Any:
        """Move `x` into the set where it misses only by the rounding `eps` of a narrow type."""
        return x

    @abc.abstractmethod
    def contains(self, x: Any) -> Any:
        """Return whether each element is in the set."""

    @abc.abstractmethod
    def _inner_point(self, x: Array) -> Array:
        """Return an element of the set, to compute with in place of an `x` that is outside."""


class Interval(Constraint):
    """The numbers x with low < x < high, or with ≤ at an end that is closed.

    Args:
        low: The lower end, which may be −inf.
        high: The upper end, which may be inf.
        closed: For each of the two ends, whether it is included.
        integer: Whether only whole numbers are in the set.

    >>> print(pj.constraints.Interval(-1, 1, closed=(False, True)))
    in (-1, 1]
    """

    low: Any
    high: Any
    closed: tuple[bool, bool] = eqx.field(static=True, default=(False, False))
    integer: bool = eqx.field(static=True, default=False)
    ndim = 0
    has_atom = False
    """Whether a distribution on it, though not of counts, gives one value a chance of its own."""

    @property
    def _bijection(self) -> Bijection | None:
        ends = float(self.low), float(self.high)
        return None if self.integer else bijections.between(*ends, tuple(self.closed))

    def contains(self, x: Any) -> Any:
        if isinstance(x, np.ndarray) and any(isinstance(e, Array) for e in (self.low, self.high)):
            x = x.copy()  # JAX compares later
        above = x >= self.low if self.closed[0] else x > self.low
        below = x <= self.high if self.closed[1] else x < self.high
        return above & below & (x == x.round()) if self.integer else above & below

    def _inner_point(self, x: Array) -> Array:
        # Ends that are plain numbers add nothing to a caller's program.
        xp: Any = np if {type(self.low), type(self.high)} <= {int, float} else jnp
        low, high = xp.asarray(self.low, x.dtype), xp.asarray(self.high, x.dtype)
        one = xp.ones((), x.dtype)
        if self.integer:
            return jnp.asarray(xp.maximum(low, 0 * one))
        step = xp.minimum(one, high / 2 - low / 2)
        return jnp.asarray(xp.clip(one, low + step, high - step))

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
sample_size = _Named(1, math.inf, (True, False), name="sizes of samples: 0, or 1 and more")
extended_real = _Named(-math.inf, math.inf, (True, True), name="a number")
extended_positive = _Named(0, math.inf, (False, True), name="positive")


def up_to(total: Any) -> Interval:
    """Return the set of whole numbers from 0 to `total`."""
    return Interval(0, total, (True, True), True)


class Each(Constraint):
    """Arrays whose elements all lie in another set."""

    base: Constraint
    axes: int = eqx.field(static=True, default=1)
    """How many axes come before the element's own."""

    @property
    def ndim(self) -> int:
        return self.base.ndim + self.axes

    @property
    def integer(self) -> bool:
        return self.base.integer

    @property
    def _bijection(self) -> Bijection | None:
        return self.base._bijection

    def contains(self, x: Any) -> Any:
        return self.base.contains(x).all(tuple(range(-self.axes, 0)))

    def _snapped(self, x: Any, eps: float) -> Any:
        return self.base._snapped(x, eps)

    def _inner_point(self, x: Array) -> Array:
        return self.base._inner_point(x)

    def __str__(self) -> str:
        return f"{'a vector' if self.axes == 1 else 'an array'} whose entries are {self.base}"


class _Vectors(Constraint):
    ndim = 1
    integer = False


class _Simplex(_Vectors):
    _bijection = bijections.SIMPLEX

    def contains(self, x: Any) -> Any:
        return (x >= 0).all(-1) & (abs(x.sum(-1) - 1) <= _TOLERANCE)

    def _inner_point(self, x: Array) -> Array:
        return jnp.full(x.shape[-1], 1 / x.shape[-1], x.dtype)

    def __str__(self) -> str:
        return "a non-negative vector that sums to 1"

    def _snapped(self, x: Any, eps: float) -> Any:
        total = x.sum(-1, keepdims=True)
        return x / x.__array_namespace__().where(abs(total - 1) <= 4 * eps, total, 1)


class _Logits(_Vectors):
    _bijection = bijections.LOGITS

    def contains(self, x: Any) -> Any:
        return (x < math.inf).all(-1) & (x > -math.inf).any(-1)

    def _inner_point(self, x: Array) -> Array:
        return jnp.zeros((), x.dtype)

    def __str__(self) -> str:
        return "a vector of finite numbers or −inf, with one at least finite"


class Sphere(_Vectors):
    """Vectors of length 1."""

    _bijection = bijections.SPHERE

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return bool(shape) and shape[-1] >= 2

    def contains(self, x: Any) -> Any:
        return abs((x * x).sum(-1) - 1) <= 2 * _TOLERANCE

    def _inner_point(self, x: Array) -> Array:
        return jnp.eye(1, x.shape[-1], dtype=x.dtype)[0]

    def _snapped(self, x: Any, eps: float) -> Any:
        length = (x * x).sum(-1, keepdims=True) ** 0.5
        return x / x.__array_namespace__().where(abs(length - 1) <= 4 * eps, length, 1)

    def __str__(self) -> str:
        return "a vector of length 1, with 2 entries or more"


class Composition(_Vectors):
    """Vectors of whole numbers that sum to `total`."""

    total: Any
    integer = True
    _bijection = None

    def contains(self, x: Any) -> Any:
        eps = jnp.finfo(jnp.result_type(x, float)).eps  # past 1 / ε a sum of floats is rounded
        gap = abs(x.sum(-1) - self.total)
        rounded = (self.total * eps > 2) & (gap <= 4 * eps * self.total)
        return count.contains(x).all(-1) & ((gap == 0) | rounded)

    def _inner_point(self, x: Array) -> Array:
        return jnp.ones((), x.dtype)

    def __str__(self) -> str:
        return f"a vector of non-negative whole numbers that sum to {self.total}"


class _Matrices(Constraint):
    ndim = 2
    integer = False

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return super()._fits(shape) and shape[-1] == shape[-2]

    @staticmethod
    @abc.abstractmethod
    def _holds(x: Array) -> Array: ...

    def contains(self, x: Any) -> Any:
        return map_members(self._holds, (x, np.shape(x)[:-2]), light=True)

    def _inner_point(self, x: Array) -> Array:
        return identity_like(x)


def is_symmetric(x: Array) -> Array:
    def balanced(below: Array, above: Array, row: Array, column: Array, _: Any) -> Array:
        return abs(below - above) <= _TOLERANCE * jnp.sqrt(row) * jnp.sqrt(column)

    return all_entries(balanced, jax.lax.stop_gradient(x))


class _PositiveDefinite(_Matrices):
    _bijection = bijections.DEFINITE

    @staticmethod
    @jit
    def _holds(x: Array) -> Array:
        # A pivot that fails spreads its NaN to the last one.
        return is_symmetric(x) & jnp.isfinite(cholesky(x)[..., -1, -1])

    def __str__(self) -> str:
        return "a symmetric, positive definite matrix"

    def _snapped(self, x: Any, eps: float) -> Any:
        own = abs(x.diagonal(0, -2, -1)) ** 0.5
        near = abs(x - x.mT) <= 4 * eps * own[..., None] * own[..., None, :]
        return x.__array_namespace__().where(near, (x + x.mT) / 2, x)


class _LowerCholesky(_Matrices):
    _bijection = bijections.FACTOR

    @staticmethod
    @jit
    def _holds(x: Array) -> Array:
        def placed(below: Array, above: Array, _row: Array, _column: Array, same: Any) -> Array:
            return jnp.isfinite(below) & jnp.where(same, below > 0, above == 0)

        return all_entries(placed, x)

    def __str__(self) -> str:
        return "a square, lower triangular matrix with a positive diagonal"


@cache
def finite_arrays(ndim: int) -> Constraint:
    return Each(real, ndim) if ndim else real


real_vector = Each(real)
positive_vector = Each(positive)
simplex = _Simplex()
unit_vector = Sphere()
logit_vector = _Logits()
positive_definite = _PositiveDefinite()
lower_cholesky = _LowerCholesky()
