"""Maps between each parameter's range and the whole real line.

Every raw value, however large, gives a valid parameter. A parameter on the edge of its range,
such as a rate of 0, goes to the nearest raw value that is finite.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core import constraints
from prmljax.core.constraints import Constraint, Each
from prmljax.numerics.elementary import epsilon, sigmoid, softplus
from prmljax.numerics.matrices import diagonal, from_triangle, identity_like
from prmljax.numerics.simplex import log_softmax, with_last_zero


@dataclass(frozen=True)
class Bijection:
    to_raw: Callable[[Array], Array]
    to_value: Callable[[Array], Array]
    log_slopes: Callable[[Array], Array]
    """At a raw value, terms that add up to ln |det ∂value/∂raw|."""


def _bounded(raw: Array) -> Array:
    """Within the range where exp(raw) and its reciprocal are normal floats."""
    limit = -float(np.log(jnp.finfo(raw.dtype).tiny)) - 1
    return raw.clip(-limit, limit)


def _log(x: Array) -> Array:
    return _bounded(jnp.log(x))


def _exp(raw: Array) -> Array:
    """Past the bound the slope goes on, so that a collapse does not pass for a minimum."""
    fixed = lax.stop_gradient(raw)
    return jnp.exp(_bounded(fixed) + (raw - fixed))


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isinf(x), _bounded(x), x)


def _log_probs(raw: Array) -> Array:
    return log_softmax(with_last_zero(raw))


def _factor_to_raw(factor: Array) -> Array:
    """The logarithm of each diagonal entry, and the rest of its row in units of it."""
    pivots = diagonal(factor)[..., None]
    raw = jnp.where(identity_like(factor) == 1, _log(pivots), factor / pivots)
    return raw[..., *np.tril_indices(factor.shape[-1])]


def _unpack(raw: Array) -> Array:
    return from_triangle(raw, int((2 * raw.shape[-1]) ** 0.5))


def _raw_to_factor(raw: Array) -> Array:
    square = _unpack(raw)
    factor = (jnp.tril(square, -1) + identity_like(square)) * _exp(diagonal(square))[..., None]
    return factor.clip(jnp.finfo(raw.dtype).min, jnp.finfo(raw.dtype).max)


def _factor_log_slopes(raw: Array) -> Array:
    log_pivots = diagonal(_unpack(raw))
    return log_pivots * jnp.arange(1, log_pivots.shape[-1] + 1, dtype=raw.dtype)


IDENTITY = Bijection(lambda x: x, lambda raw: raw, jnp.zeros_like)
_LOGITS = Bijection(_finite, lambda raw: raw, jnp.zeros_like)
_POSITIVE = Bijection(_log, _exp, lambda raw: raw)
_BY_CONSTRAINT = {
    constraints.real: IDENTITY,
    constraints.extended_real: _LOGITS,
    constraints.logit_vector: _LOGITS,
    constraints.positive: _POSITIVE,
    constraints.nonnegative: _POSITIVE,
    constraints.extended_positive: _POSITIVE,
    constraints.unit_interval: Bijection(
        lambda p: _log(p) - _log(1 - p), sigmoid, lambda raw: -softplus(raw) - softplus(-raw)
    ),
    constraints.simplex: Bijection(
        lambda p: _log(p[..., :-1]) - _log(p[..., -1:]),
        lambda r: jnp.exp(_log_probs(r)),
        _log_probs,
    ),
    constraints.lower_cholesky: Bijection(_factor_to_raw, _raw_to_factor, _factor_log_slopes),
    constraints.count: None,
}


def onto(constraint: Constraint) -> Bijection | None:
    """None for a parameter that is never free."""
    return onto(constraint.base) if isinstance(constraint, Each) else _BY_CONSTRAINT[constraint]


@cache
def above(low: int) -> Bijection:
    def to_value(raw: Array) -> Array:
        return low + jnp.maximum(_exp(raw), low * epsilon(raw))

    return Bijection(lambda x: _log(x - low), to_value, lambda raw: raw)
