"""What every distribution has."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import Batched, spoil
from prmljax.core.constraints import Constraint
from prmljax.core.inputs import (
    Numbers,
    Shape,
    as_floats,
    as_shape,
    check_key,
    common_shape,
    is_traced,
    require,
)
from prmljax.core.rounding import warn_if_rounded
from prmljax.core.rows import Schema
from prmljax.core.table import Table
from prmljax.core.verification import verify_rows
from prmljax.core.weighted import checked_frequencies, frequencies
from prmljax.numerics.elementary import nan_unless, trailing
from prmljax.numerics.matrices import sum_last
from prmljax.numerics.members import elementwise
from prmljax.numerics.padding import Placement, keeps_shape, padded_size
from prmljax.numerics.rejection import counts_draws

T = TypeVar("T")
_MOST_PADDED = 2**25  # draws; past it, padding can take longer than compiling


class Distribution(Batched):
    """A batch of distributions of one family. Values are (*sample, *batch, *event).

    A family whose value is a pair, such as (mean, precision), has a pair of supports and a pair
    of event shapes.
    """

    if TYPE_CHECKING:  # a checker would take an AbstractVar for a constructor's argument

        @property
        def support(self) -> Any: ...
    else:
        support: eqx.AbstractVar[Any]

    @property
    def batch_shape(self) -> Shape:
        for name, constraint in self._constraints().items():
            if (value := getattr(self, name)) is not None:
                shape = np.shape(value)
                return shape[: len(shape) - constraint.ndim]
        raise NotImplementedError(f"{type(self).__name__} must define batch_shape")

    @property
    def event_shape(self) -> Any:
        """The shape of one value."""
        return ()

    @property
    def _value_dtype(self) -> np.dtype:
        return self._dtype

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no closed form for {what}")

    @property
    def mean(self) -> Any:
        """E[x]: NaN where it does not exist, and inf where it diverges."""
        raise self._lacks("its mean")

    @property
    def variance(self) -> Any:
        """var[x], for each coordinate of the value."""
        raise self._lacks("its variance")

    @property
    def std(self) -> Any:
        """The square root of the variance."""
        return jax.tree.map(partial(elementwise, jnp.sqrt), self.variance)

    @property
    def mode(self) -> Any:
        """The most probable value."""
        raise self._lacks("its mode")

    def entropy(self) -> Array:
        """−E[ln p(x)], in nats."""
        raise self._lacks("its entropy")

    def _log_prob(self, x: Any) -> Array:
        """The log density at values that are in the support."""
        raise self._lacks("its density")

    def _sample(self, key: Array) -> Any:
        """One draw for each member."""
        raise NotImplementedError(f"{type(self).__name__} has no sampler")

    def _draw(self, key: Array, shape: Shape) -> Any:
        """Draws of (*shape, *batch). A family with large parameters avoids this repetition."""
        return self.broadcast_to(shape + self.batch_shape)._sample(key)

    def _kl(self, other: Self) -> Array:
        raise self._lacks("the KL divergence")

    def _check_comparable(self, other: Self) -> None:
        """Raise if the KL divergence from `other` is not defined, or has no closed form."""
        if self.event_shape != other.event_shape:
            raise ValueError(f"event shapes differ: {self.event_shape} and {other.event_shape}")

    def _require_same(self, other: "Distribution", name: str) -> None:
        """For a KL divergence that has a closed form only if a fixed parameter agrees."""
        ours, theirs = getattr(self, name), getattr(other, name)
        if not is_traced(ours, theirs):
            rule = "the same in both distributions"
            require(
                name,
                rule,
                np.isclose(np.asarray(ours), np.asarray(theirs), 0, 0, equal_nan=True),
                theirs,
                " in the second",
            )

    def _parts(self, x: Any) -> tuple:
        """A value, a support or an event shape, as a tuple with one entry for each part."""
        return tuple(x) if isinstance(self.support, tuple) else (x,)

    def _whole(self, parts: Any) -> Any:
        return tuple(parts) if isinstance(self.support, tuple) else parts[0]

    def _named(self, x: Numbers, name: str) -> dict[str, Numbers]:
        """The parts of a value, under the names that an error gives them."""
        if not isinstance(self.support, tuple):
            return {name: x}
        count = len(self.support)
        if not (isinstance(x, tuple | list) and len(x) == count):
            raise ValueError(f"a value of {type(self).__name__} is a tuple of {count} arrays")
        return {f"{name}[{i}]": part for i, part in enumerate(x)}

    def _with_value(self, x: Numbers, name: str = "x") -> tuple[Self, Any]:
        """This distribution and a value in one dtype, after a check of the value's shape."""
        events, names = self._parts(self.event_shape), self._named(x, name)
        parts = as_floats(names, self._dtype)
        shape = self._batch_of(dict(zip(names, parts, strict=True)), events)
        common_shape(**{name: shape}, distribution=self.batch_shape)
        return self._astype(parts[0].dtype), self._whole(parts)

    def _at(self, kernel: Callable[..., T], x: Any, light: bool = False) -> T:
        """`kernel(self, x)`, as `_each_member`, for a value from `_with_value`."""
        pairs = zip(self._parts(x), self._parts(self.event_shape), strict=True)
        parts = [(part, part.shape[: part.ndim - len(event)]) for part, event in pairs]
        return self._each_member(lambda d, *x: kernel(d, d._whole(x)), *parts, light=light)

    def _is_separable(self) -> bool:
        return bool(self._constraints()) and super()._is_separable()

    @property
    def _has_spread(self) -> bool:
        """Whether a fit of this family depends on how far the rows lie from each other."""
        return not self._parts(self.support)[0].integer and len(jax.tree.leaves(self)) > 1

    def _with_rows(
        self, x: Numbers, weights: Numbers, missing: str, least: int = 1
    ) -> tuple[Self, Table, Any]:
        """This distribution, a table of rows (N, *batch, *event), and its `frequencies`.

        The rows of positive weight are in the support.
        """
        given = self._named(x, "x")
        rules = self._parts(self.support)
        if not is_traced(rules):  # bounds that are arrays
            rules = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, Array) else x, rules)
        table = Table.read(
            Schema(tuple(zip(given, rules, strict=True))),
            tuple(given.values()),
            events=self._parts(self.event_shape),
            dtypes=(self._dtype,),
            weights=weights,
            missing=missing,
        )
        if len(table.lead) != 1 + len(self.batch_shape) or len(table) < least:
            wanted = (f"N ≥ {least}", *self.batch_shape, *self._parts(self.event_shape)[0])
            raise ValueError(f"x must have shape {wanted}, but has shape {table.columns[0].shape}")
        common_shape(x=table.lead, distribution=self.batch_shape)
        if not least:
            verify_rows(table)
        weights = checked_frequencies(table) if least else frequencies(table)
        if self._has_spread:
            warn_if_rounded(table)
        return self._astype(table.dtype), table, weights

    @staticmethod
    def _batch_of(arrays: dict[str, Any], events: Sequence[Shape]) -> Shape:
        """The common shape that comes before each array's event shape."""
        batches = {}
        for (name, x), event in zip(arrays.items(), events, strict=True):
            batches[name] = x.shape[: x.ndim - len(event)]
            if batches[name] + event != x.shape:
                raise ValueError(f"{name} must end in the shape {event}, but has shape {x.shape}")
        return common_shape(**batches)

    def log_prob(self, x: Numbers) -> Array:
        """ln p(x): −inf off the support, and NaN at NaN."""
        d, x = self._with_value(x)
        return d._at(partial(on_support, type(self)._log_prob), x, light=True)

    def prob(self, x: Numbers) -> Array:
        """The density, or the probability of a discrete value."""
        return elementwise(jnp.exp, self.log_prob(x))

    def sample(self, key: Array, shape: int | Shape = ()) -> Any:
        """Independent draws, (*shape, *batch, *event). Continuous ones are reparameterised."""
        check_key(key)
        shape, batch = as_shape(shape), self.batch_shape
        draws, members = math.prod(shape), math.prod(batch)
        total = draws * members
        exact = not 1 < total <= _MOST_PADDED or keeps_shape((type(self), shape, batch), total)
        place = Placement.of(self, key) if not exact and counts_draws(key) else None
        if place is None or not self._pads_draws():
            return _sample(self._padded(0), key, shape)
        # A draw's random bits depend on its place in row-major order alone, so padding that
        # follows all the draws changes none of them.
        event = math.prod(self._parts(self.event_shape)[-1])
        width = max(x.size for x in jax.tree.leaves(self)) // members
        if members > 1 and self._is_separable() and (draws == 1 or width <= event):
            size = padded_size(total, max(width, event))
            each = place.padded(self.broadcast_to(shape + batch), shape + batch, size)
            return place.trimmed(_sample(each, key, ()), shape + batch)
        size = padded_size(draws, members * event)
        return place.trimmed(_sample(self._padded(0), key, (size,)), shape)

    def _pads_draws(self) -> bool:
        """Whether the sampler keeps its draws on the leading axes, as all of this library's do."""
        return bool(self._constraints())


@jax.custom_jvp
def _tainted(d: Distribution, ok: Array) -> Distribution:
    """`d`, with NaN derivatives where not `ok`. Unlike `_spoiled`, it costs the value nothing."""
    return d


@_tainted.defjvp
def _tainted_jvp(primals: tuple, tangents: tuple) -> tuple[Distribution, Distribution]:
    return primals[0]._spoiled(primals[1]), tangents[0]._spoiled(primals[1])


def restricted(log_density: Callable[[Any, Any], Array], d: Distribution, x: Any) -> Array:
    """`log_density(d, x)`, but −inf off the support, and NaN at NaN or with bad parameters."""
    ok = d._valid()
    d = _tainted(d, ok)
    inside, size, parts = jnp.ones_like(ok), jnp.zeros((), d._dtype), []
    support: Constraint
    for support, part in zip(d._parts(d.support), d._parts(x), strict=True):
        has = support.contains(part)
        parts.append(jnp.where(trailing(has, support.ndim), part, support._inner_point(part)))
        inside &= has
        size += functools.reduce(lambda x, _: sum_last(x), range(support.ndim), abs(part))
    value, ok = jnp.where(inside, log_density(d, d._whole(parts)), -jnp.inf), ok & ~jnp.isnan(size)
    # Adding `size` takes the NaN to the derivative in x, which the masks would otherwise zero.
    return nan_unless(ok, jnp.where(ok, value, size + value))


on_support = jax.jit(restricted, static_argnums=0)


@jax.jit(static_argnames="shape")
def _sample(d: Distribution, key: Array, shape: Shape) -> Any:
    ok = d._valid()
    return spoil(jnp.broadcast_to(ok, shape + ok.shape), d._spoiled(ok)._draw(key, shape))


@jax.jit
def _kl(p: Distribution, q: Distribution) -> Array:
    good_p, good_q = p._valid(), q._valid()
    return nan_unless(good_p & good_q, p._spoiled(good_p)._kl(q._spoiled(good_q)))


def kl_divergence(p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q) = E_p[ln p(x) − ln q(x)] for two distributions of one family (PRML 1.6.1)."""
    if type(p) is not type(q) or not isinstance(p, Distribution):
        names = f"{type(p).__name__} and {type(q).__name__}"
        raise TypeError(f"kl_divergence needs two distributions of one family, but got {names}")
    common_shape(p=p.batch_shape, q=q.batch_shape)
    p._check_comparable(q)
    dtype = max(p._dtype, q._dtype)
    return p._astype(dtype)._each_member(_kl, (q._astype(dtype), q.batch_shape), light=True)
