"""The estimator of a user's exponential family, which needs only sums of the rows (PRML 2.4.1).

The mean log-likelihood is ηᵀū − A(η) + mean ln h(x), for ū the mean of u(x). So the search of
`core.likelihood` needs only those means, with the same raw parameters, start and held fields.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from prmljax.core.batched import dtype_of
from prmljax.core.estimation import Estimate, Failure
from prmljax.core.likelihood import as_vector, estimate_at, free_fields
from prmljax.data.averages import means
from prmljax.data.inputs import Frozen
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows
from prmljax.numerics.elementary import as_pivot, epsilon, mask_invalid
from prmljax.numerics.linalg.derivatives import jacobian
from prmljax.numerics.linalg.matrices import diagonal, symmetric
from prmljax.numerics.solvers.newton import MeanLoss, minimize_mean

_DOUBTFUL, _HOPELESS = 0.05, 0.5  # nats of rounding in ηᵀū


def _row_terms(x: Array, d: Any) -> tuple[Array, ...]:
    """Return ln h(x), which is −inf off the support, and the parts of u(x)."""
    log_base = jnp.where(d.support.contains(x), d.log_base_measure(x), -jnp.inf)
    return tuple(jnp.asarray(part, x.dtype) for part in (log_base, *d.sufficient_stats(x)))


def has_sufficient_means(d: Any, frozen: Frozen) -> bool:
    """Return whether there are free parameters, and u(x), h(x) and the support use none of them.

    A Weibull, say, is an exponential family only while its shape is held.
    """
    free = {name: getattr(d, name) for name in free_fields(d, frozen)}
    if not free or isinstance(d.support, tuple):
        return False
    x = jax.ShapeDtypeStruct(d.batch_shape + d.event_shape, dtype_of(d))
    program = jax.make_jaxpr(lambda free, x: _row_terms(x, replace(d, **free)))(free, x).jaxpr
    reached = set(program.invars[: len(free)])

    def any_reached(variables: list) -> bool:
        return any(not isinstance(v, Literal) and v in reached for v in variables)

    for equation in program.eqns:
        reached.update(equation.outvars if any_reached(equation.invars) else ())
    return not any_reached(program.outvars)


def _dot(eta: Any, stats: Any, rank: int) -> Array:
    """Return ηᵀu, for parts whose first `rank` axes are the batch."""
    products = (a * b for a, b in zip(eta, stats, strict=True))
    return reduce(jnp.add, (x.sum(range(rank, x.ndim)) for x in products))


class _Means(NamedTuple):
    """The means over the rows. ū is `stats` + `rest`, in twice the digits of one float."""

    log_base: Array
    stats: tuple[Array, ...]
    rest: tuple[Array, ...]

    def loss(self, d: Any) -> Array:
        """Return minus the mean log-likelihood."""
        eta, rank = d.natural_params, self.log_base.ndim
        # In this order, the gradient subtracts `stats` from ∇A before it meets the small `rest`.
        small = _dot(eta, self.rest, rank) + self.log_base
        return d.log_normalizer(eta) - _dot(eta, self.stats, rank) - small

    def rounding(self, d: Any) -> Array:
        """Return the rounding of ηᵀū, which is about the relative error of a fitted variance."""
        size = _dot(map(abs, d.natural_params), map(abs, self.stats), self.log_base.ndim)
        return epsilon(size) * size


def _in_two_passes(d: Any, rows: Rows) -> tuple[Array, _Means]:
    """Return the total weight and the means. The second pass finds what the first rounded away."""

    def offsets(x: Array, d: Any, *pivots: Array) -> tuple[Array, ...]:
        return tuple(map(jnp.subtract, _row_terms(x, d)[1:], pivots))

    log_base, *stats = map(as_pivot, means(lax.stop_gradient(rows), _row_terms, d)[1])
    count, rest = means(rows, offsets, d, *stats)
    return count, _Means(log_base, tuple(stats), rest)


def maximize_from_means(start: Any, rows: Rows, frozen: Frozen) -> Estimate:
    """Return the estimate of a family that `has_sufficient_means`, by a search from `start`."""
    count, found = _in_two_passes(start, rows)
    first, held, build = as_vector(start, frozen)

    def evaluate(point: Array, found: _Means, *others: Array) -> MeanLoss:
        total = jax.grad(lambda point: found.loss(build(point, *others)).sum())
        (gradient, hessian), d = jacobian(total, point), build(point, *others)
        # Near the maximum, the variance of a row's gradient is the Hessian.
        spread = jnp.hypot(gradient, jnp.sqrt(abs(diagonal(hessian))))
        return MeanLoss(found.loss(d), gradient, symmetric(hessian), spread, found.rounding(d))

    point, at = minimize_mean(evaluate, first, (found, *held))
    estimate = estimate_at(build(point, *held), at, count)
    # On the way to a spike, rounding stops the search while the loss still has far to fall.
    hidden = (at.rounding > _HOPELESS) | (jnp.minimum(at.rounding, at.gap) > _DOUBTFUL / 5)
    return estimate._replace(
        value=mask_invalid(~hidden, estimate.value),
        converged=estimate.converged & (at.rounding < _DOUBTFUL),
        failure=jnp.where(hidden, Failure.ROUNDING, estimate.failure),
    )
