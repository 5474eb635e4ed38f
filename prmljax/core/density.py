"""The base of every distribution: shapes, the log density, draws and summaries.

A family writes `_log_prob` and `_sample` for valid parameters and values in the support. The public
methods here read the input, and give −inf off the support and NaN for bad parameters.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from prmljax.core.batched import Batched, astype, dtype_of, each_member
from prmljax.core.draws import draw
from prmljax.core.large_counts import at_large_counts
from prmljax.core.registry import is_builtin
from prmljax.data.constraints import Constraint
from prmljax.data.inputs import (
    Numbers,
    Shape,
    as_floats,
    as_shape,
    batch_of,
    check_key,
    common_shape,
    require,
    snapped,
)
from prmljax.kernels import broadcasting, elementwise, if_concrete, jit
from prmljax.numerics.elementary import nan_unless, trailing
from prmljax.numerics.linalg.matrices import sum_last

T = TypeVar("T")
D = TypeVar("D", bound="Density")


class Density(Batched):
    """A `Distribution` without `fit`, which the estimators can import without an import cycle."""

    support: eqx.AbstractVar[Any]
    _rank: ClassVar[int] = 0
    """The number of axes of one value, for a family whose support depends on its parameters."""
    _value_names: ClassVar = "value[0]", "value[1]"
    """The labels of a plot's two axes."""
    _from_scipy: ClassVar[dict[str, Callable[..., Any]]] = {}
    """For each of SciPy's names, a function that builds the family from SciPy's parameters.

    A scalar's takes the shapes, and `loc` and `scale` if it can hold them, by name. An array's
    takes the frozen distribution.
    """

    @property
    def batch_shape(self) -> Shape:
        for name, constraint in self._constraints().items():
            if (value := getattr(self, name)) is not None:
                shape = np.shape(value)
                return shape[: len(shape) - constraint.ndim]
        raise NotImplementedError(f"{type(self).__name__} must define batch_shape")

    @property
    def event_shape(self) -> Any:
        """The shape of one value. Its axes are as long as the vectors among the parameters."""
        ranks, size = value_ranks(type(self)), ()
        if any(ranks):
            arrays = [getattr(self, k) for k, rule in self._constraints().items() if rule.ndim]
            if not (sizes := [x.shape[-1:] for x in arrays if x is not None]):
                raise NotImplementedError(f"{type(self).__name__} must define event_shape")
            size = sizes[0]
        return tuple(size * rank for rank in ranks) if len(ranks) > 1 else size * ranks[0]

    @property
    def _value_dtype(self) -> np.dtype:
        """The dtype of draws."""
        return dtype_of(self)

    @property
    def _circular(self) -> bool:
        """Whether the values are angles."""
        return False

    @property
    def _reparameterized(self) -> bool:
        """Whether the draws have a derivative in every parameter."""
        return not parts_of(self, self.support)[0].integer

    @property
    def mean(self) -> Any:
        """E[x]: NaN where it does not exist, and inf where it diverges."""
        raise lacks(self, "its mean")

    @property
    def variance(self) -> Any:
        """var[x], for each coordinate of the value."""
        raise lacks(self, "its variance")

    @property
    def std(self) -> Any:
        """The square root of the variance."""
        return jax.tree.map(partial(elementwise, jnp.sqrt), self.variance)

    @property
    def mode(self) -> Any:
        """The most probable value."""
        raise lacks(self, "its mode")

    def entropy(self) -> Array:
        """−E[ln p(x)], in nats."""
        raise lacks(self, "its entropy")

    def _log_prob(self, x: Any) -> Array:
        """Return the log density at values that are in the support."""
        raise lacks(self, "its density")

    def _checked_log_prob(self, x: Any) -> Array:
        """Return the log density at any value, with any parameters.

        A family whose formula gives −inf and NaN by itself saves the masks by overriding this, and
        passing its result through `with_edges`.
        """
        return masked_log_density(type(self)._log_prob, self, x)

    def _log_prob_table(self, x: Any) -> Array | None:
        """Return ln p of N rows under K members, (K, N), if that beats broadcasting."""
        return None

    def _scalar_marginals(self) -> tuple[Any, str]:
        """Return scalar marginals to plot, with any coordinates last in the batch; and a name."""
        if self.event_shape:
            name = type(self).__name__
            raise ValueError(f"a {name} of shape {self.event_shape} has no marginals to draw")
        return self, "value"

    def _to_scipy(self, stats: Any) -> Any:
        """Return the equal frozen distribution of `scipy.stats`. The leaves are NumPy float64."""
        raise TypeError(f"SciPy has no distribution that equals this {type(self).__name__}")

    def _sample(self, key: Array) -> Any:
        """Return one draw for each member, (*batch, *event)."""
        raise NotImplementedError(f"{type(self).__name__} has no sampler")

    def _draw(self, key: Array, shape: Shape) -> Any:
        """Return draws of (*shape, *batch). An override avoids copying large parameters."""
        return self.broadcast_to(shape + self.batch_shape)._sample(key)

    def _kl(self, other: Self) -> Array:
        """Return KL(self ‖ other), for another of the same family."""
        raise lacks(self, "the KL divergence")

    def _check_comparable(self, other: Self) -> None:
        """Raise if the KL divergence from `other` is not defined, or has no closed form."""
        if self.event_shape != other.event_shape:
            raise ValueError(f"event shapes differ: {self.event_shape} and {other.event_shape}")

    def _is_separable(self) -> bool:
        return bool(self._constraints()) and super()._is_separable()

    def log_prob(self, x: Numbers) -> Array:
        """ln p(x): −inf off the support, and NaN at NaN."""
        d, value = read_value(self, x)
        found = at_value(d, _log_density, value, light=True)
        return at_large_counts(d, x, found) if not isinstance(value, tuple | Array) else found

    def prob(self, x: Numbers) -> Array:
        """The density, or the probability of a discrete value."""
        return elementwise(jnp.exp, self.log_prob(x))

    def sample(self, key: Array, shape: int | Shape = ()) -> Any:
        """Independent draws, (*shape, *batch, *event). Continuous ones are reparameterised.

        Args:
            key: A JAX key, such as `jax.random.key(0)`. The same key gives the same draws.
            shape: The number of draws for each member, or a tuple of such axes.

        Returns:
            An array, or for a family of pairs, a tuple of two.
        """
        check_key(key)
        return draw(self, key, as_shape(shape), math.prod(parts_of(self, self.event_shape)[-1]))


def lacks(d: Density, what: str) -> NotImplementedError:
    """Return the error for a member that the family does not have."""
    verb = "has no closed form for" if is_builtin(type(d)) else "does not define"
    return NotImplementedError(f"{type(d).__name__} {verb} {what}")


@if_concrete
def require_same(name: str, ours: Any, theirs: Any) -> None:
    """Raise unless a parameter agrees, for a KL divergence that has a closed form only then."""
    same = np.isclose(ours, theirs, 0, 0, equal_nan=True)
    require(name, "the same in both distributions", same, theirs, " in the second")


@jax.custom_jvp
def _with_nan_tangents(d: Density, ok: Array) -> Density:
    """Return `d`, with NaN derivatives where not `ok`. Unlike `_masked`, it adds no work."""
    return d


@partial(_with_nan_tangents.defjvp, symbolic_zeros=True)
@broadcasting
def _with_nan_tangents_jvp(primals: tuple, tangents: tuple) -> tuple[Density, Density]:
    (d, ok), (change, _) = primals, tangents
    leaves, structure = jax.tree.flatten(change)
    held = [isinstance(x, SymbolicZero) for x in leaves]
    filled = [x if zero else t for x, t, zero in zip(jax.tree.leaves(d), leaves, held, strict=True)]
    masked = jax.tree.leaves(jax.tree.unflatten(structure, filled)._masked(ok))
    leaves = [t if zero else x for x, t, zero in zip(masked, leaves, held, strict=True)]
    return _with_nan_tangents(d, ok), jax.tree.unflatten(structure, leaves)


def _magnitude(d: Density, x: Any) -> Array:
    """Return one number for each value, which is NaN if any entry of the value is."""
    if d.event_shape == ():
        return x
    pairs = zip(parts_of(d, x), parts_of(d, d.event_shape), strict=True)
    sizes = (functools.reduce(lambda x, _: sum_last(x), event, abs(x)) for x, event in pairs)
    return functools.reduce(jnp.add, sizes)


def nan_where_bad(ok: Array, size: Array, value: Array) -> Array:
    """Return `value`, or NaN unless `ok`. `size` is a number for each x that is NaN if x is."""
    ok &= ~jnp.isnan(size)
    # Adding `size` takes the NaN to the derivative in x, which the masks would otherwise zero.
    return nan_unless(ok, jnp.where(ok, value, size + value))


def with_edges(d: Density, x: Any, value: Array) -> Array:
    """Return the log density `value`, with no derivative where it is −inf, and NaN ones at NaN.

    At an `x` that is NaN, reverse mode sends the NaN to `x` alone, so a caller can mask such rows.
    """
    size = _magnitude(d, x)
    flat = jnp.isnan(size) | (value == -jnp.inf)
    return nan_where_bad(~jnp.isnan(value), size, jnp.where(flat, -jnp.inf, value))


def masked_log_density(log_density: Callable[[Any, Any], Array], d: Density, x: Any) -> Array:
    """Return `log_density(d, x)`, but −inf off the support, and NaN for NaN or bad parameters."""
    ok = d._valid()
    d = _with_nan_tangents(d, ok)
    inside, parts = jnp.ones_like(ok), []
    support: Constraint
    for support, part in zip(parts_of(d, d.support), parts_of(d, x), strict=True):
        has = support.contains(part)
        parts.append(jnp.where(trailing(has, support.ndim), part, support._inner_point(part)))
        inside &= has
    value = jnp.where(inside, log_density(d, value_of(d, parts)), -jnp.inf)
    return nan_where_bad(ok, _magnitude(d, x), value)


on_support = jit(masked_log_density, static_argnums=0)


@jit
def _log_density(d: Density, x: Any) -> Array:
    return d._checked_log_prob(x)


def value_ranks(cls: Any) -> list[int]:
    """Return the number of axes in each part of a family's values. A pair has two parts."""
    supports = given if isinstance(given := getattr(cls, "support", None), tuple) else [given]
    return [getattr(rule, "ndim", cls._rank) for rule in supports]


def parts_of(d: Density, x: Any) -> tuple:
    """Return a value, a support or an event shape as a tuple, with one entry for each part."""
    return tuple(x) if isinstance(d.support, tuple) else (x,)


def value_of(d: Density, parts: Any) -> Any:
    """Return the value that has these parts. It undoes `parts_of`."""
    return tuple(parts) if isinstance(d.support, tuple) else parts[0]


def named_parts(d: Density, x: Numbers, name: str) -> dict[str, Numbers]:
    """Return the parts of a value, under the names that an error gives them."""
    if not isinstance(d.support, tuple):
        return {name: x}
    count = len(d.support)
    if not (isinstance(x, tuple | list) and len(x) == count):
        raise ValueError(f"a value of {type(d).__name__} is a tuple of {count} arrays")
    return {f"{name}[{i}]": part for i, part in enumerate(x)}


def read_value(d: D, x: Numbers, name: str = "x") -> tuple[D, Any]:
    """Return the distribution and a user's value in one dtype, after a check of the shape."""
    events, names = parts_of(d, d.event_shape), named_parts(d, x, name)
    parts = as_floats(names, dtype_of(d))
    if any(events):
        parts = list(map(snapped, names.values(), parts, parts_of(d, d.support)))
    shape = batch_of(dict(zip(names, parts, strict=True)), events)
    common_shape(**{name: shape}, distribution=d.batch_shape)
    return astype(d, parts[0].dtype), value_of(d, parts)


def at_value(d: Density, kernel: Callable[..., T], x: Any, light: bool = False) -> T:
    """Return `kernel(d, x)` by `each_member`, for a `d` and an `x` from `read_value`."""
    pairs = zip(parts_of(d, x), parts_of(d, d.event_shape), strict=True)
    parts = [(part, part.shape[: part.ndim - len(event)]) for part, event in pairs]
    return each_member(d, lambda d, *x: kernel(d, value_of(d, x)), *parts, light=light)
