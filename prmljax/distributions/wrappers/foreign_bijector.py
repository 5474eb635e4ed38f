"""A bijector from another library, such as distrax, which acts on one value at a time."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.batched import dtype_of
from prmljax.core.foreign import restored, with_fixed_structure
from prmljax.data.inputs import Shape
from prmljax.numerics.elementary import trailing


def check_keeps_shape(bijector: Any, base: Any) -> None:
    """Raise unless the bijector maps one value of `base` to another of the same shape."""
    event = base.event_shape
    value = jax.ShapeDtypeStruct(event, dtype_of(base))
    found = jax.eval_shape(lambda x: bijector.forward_and_log_det(x), value)[0].shape
    if found != event:
        raise ValueError(
            f"the bijector must keep the shape {event} of one value, but gives {found}; "
            "the batch shares it, so use `pj.Independent` to make batch axes part of the value"
        )


def split(bijector: Any) -> tuple[Any, Any]:
    """Return a pytree of the bijector's arrays, and its other leaves in hashable form, or None."""
    tree = with_fixed_structure(bijector)
    arrays, rest = eqx.partition(tree, lambda x: eqx.is_array(x) or isinstance(x, float))
    leaves, structure = jax.tree.flatten(rest)
    return jax.tree.map(jnp.array, arrays), (structure, tuple(leaves)) if leaves else None


def joined(arrays: Any, others: Any) -> Any:
    """Return the bijector that `split` took apart."""
    return restored(arrays if others is None else eqx.combine(arrays, jax.tree.unflatten(*others)))


def on_each_value(method: Callable[[Array], tuple], x: Array, event: Shape) -> tuple[Array, Array]:
    """Return a method's image of x, (..., *event), and each value's log determinant, (...)."""
    lead = x.shape[: x.ndim - len(event)]
    y, log_det = jax.vmap(lambda x: method(x))(x.reshape(math.prod(lead), *event))
    log_det = log_det.sum(tuple(range(1, log_det.ndim)))
    return y.reshape(x.shape).astype(x.dtype), log_det.reshape(lead).astype(x.dtype)


def log_prob(base: Any, bijector: Any, y: Array, in_support: Array) -> Array:
    """Return the log density of y = f(x). `in_support` is an entry that `base` allows.

    Only the inverse itself can say which values are out of the range of f. Those are then replaced,
    so that they send no NaN into a derivative.
    """
    event, inverse = base.event_shape, bijector.inverse_and_log_det
    x, log_det = lax.stop_gradient(on_each_value(inverse, y, event))
    in_range = jnp.isfinite(x).all(tuple(range(-len(event), 0))) & jnp.isfinite(log_det)
    some_x = jnp.broadcast_to(in_support, base.batch_shape + event).reshape(-1, *event)[0]
    some_y = lax.stop_gradient(bijector.forward_and_log_det(some_x)[0])
    y = jnp.where(trailing(in_range, len(event)), y, some_y.astype(y.dtype))
    x, log_det = on_each_value(inverse, y, event)
    return jnp.where(in_range, base.log_prob(x) + log_det, -jnp.inf)
