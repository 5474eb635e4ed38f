"""What every distribution has."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import Batched, spoil
from prmljax.core.constraints import Constraint, nonnegative
from prmljax.core.inputs import (
    OMIT_HINT,
    Numbers,
    Shape,
    as_array,
    as_floats,
    as_shape,
    cast,
    check_key,
    checked_weights,
    common_shape,
    evaluate,
    is_traced,
    omits,
    require,
)
from prmljax.numerics.elementary import nan_unless, trailing
from prmljax.numerics.matrices import sum_last
from prmljax.numerics.sharding import take_rows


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
        stored = ((getattr(self, name), c) for name, c in self._constraints().items())
        value, constraint = next(pair for pair in stored if pair[0] is not None)
        return jnp.shape(value)[: jnp.ndim(value) - constraint.ndim]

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
        return jax.tree.map(jnp.sqrt, self.variance)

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

    def _with_value(self, x: Numbers, name: str = "x") -> tuple[Self, Any]:
        """This distribution and a value in one dtype, after a check of the value's shape."""
        events = self._parts(self.event_shape)
        if len(events) > 1 and not (isinstance(x, tuple | list) and len(x) == len(events)):
            raise ValueError(f"a value of {type(self).__name__} is a tuple of {len(events)} arrays")
        names = [f"{name}[{i}]" for i in range(len(events))] if len(events) > 1 else [name]
        parts = as_floats(dict(zip(names, self._parts(x), strict=True)), self._dtype)
        shape = self._batch_of(dict(zip(names, parts, strict=True)), events)
        common_shape(**{name: shape}, distribution=self.batch_shape)
        return self._astype(parts[0].dtype), self._whole(parts)

    def _with_samples(self, x: Numbers, name: str = "x", least: int = 1) -> tuple[Self, Any]:
        """`_with_value` for rows, (N, *batch, *event)."""
        d, x = self._with_value(x, name)
        for part, event in zip(d._parts(x), d._parts(d.event_shape), strict=True):
            if part.ndim != 1 + len(d.batch_shape) + len(event) or len(part) < least:
                wanted = (f"N ≥ {least}", *d.batch_shape, *event)
                raise ValueError(f"{name} must have shape {wanted}, but has shape {part.shape}")
        return d, x

    def _with_rows(
        self, x: Numbers, weights: Numbers = None, missing: str | None = None
    ) -> tuple[Self, Any, Any]:
        """Rows to fit, and a weight for each. Those of positive weight are in the support.

        `missing` is None for a caller that has no such argument.
        """
        d, x = self._with_samples(x)
        rows = len(d._parts(x)[0])
        given = np.ones(rows, bool) if weights is None else as_array("weights", weights)
        checked = cast(given, d._dtype)
        if checked.shape != (rows,):
            raise ValueError(f"weights has shape {checked.shape}, but x has {rows} rows")
        omit = missing is not None and omits(missing)
        checked, unused = checked_weights(checked, given, omit, *d._parts(x))
        if not is_traced(checked):
            for part, support in zip(d._parts(x), d._parts(d.support), strict=True):
                if not is_traced(part, support):
                    ok = np.asarray(evaluate(support.contains, np.asarray(part)))
                    ok = (ok.T | unused).T
                    gap = missing and not ok.all() and np.isnan(np.asarray(part)[~ok][0]).any()
                    require("x", support, ok, part, OMIT_HINT if gap else "")
        return d, x, checked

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
        return on_support(type(self)._log_prob, *self._with_value(x))

    def prob(self, x: Numbers) -> Array:
        """The density, or the probability of a discrete value."""
        return jnp.exp(self.log_prob(x))

    def sample(self, key: Array, shape: int | Shape = ()) -> Any:
        """Independent draws, (*shape, *batch, *event). Continuous ones are reparameterised."""
        check_key(key)
        return _sample(self, key, as_shape(shape))


def screened(x: Any, weights: Array) -> tuple[Any, Array]:
    """A row of weight 0 may hold anything, so it gets the values of a row that counts.

    A bad weight becomes NaN.
    """
    # Not `argmax`, which a CPU does not vectorise.
    counted = jnp.where(weights > 0, jnp.arange(len(weights), dtype=jnp.int32), 0).max()

    def clean(part: Array) -> Array:
        return jnp.where(trailing(weights == 0, part.ndim - 1), take_rows(part, counted), part)

    return jax.tree.map(clean, x), nan_unless(nonnegative.contains(weights), weights)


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
    return _kl(p._astype(dtype), q._astype(dtype))
