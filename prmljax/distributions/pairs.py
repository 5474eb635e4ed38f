"""Fitting pairs of a mean and a precision: the part that the joint families share."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.averages import means
from prmljax.core.estimation import Frozen, if_finite, schema_of
from prmljax.core.rows import Rows
from prmljax.numerics.elementary import epsilon
from prmljax.numerics.matrices import cholesky, matvec, solve_gram, sum_last


def second_part(rows: Rows) -> Rows:
    """The precisions alone. A row whose mean is missing stays out."""
    matrix, rule = rows.columns[1], rows.schema.columns[1][1]
    skip = rows.schema.skipped(rows.columns, rows.weights, rows.omit)
    weights = rows.weights
    if rows.omit:
        weights = jnp.where(skip, 0, jnp.ones((), matrix.dtype) if weights is None else weights)
    return rows._replace(columns=(matrix,), weights=weights, schema=schema_of(rule))


def precision_weighted(
    rows: Rows, read: Callable[[Array, Array], tuple], loc: Array, frozen: Frozen
) -> tuple[Array, Array, Array]:
    """The total weight, the m of least mean (μ − m)ᵀΛ(μ − m), and that mean.

    `read` takes a row to its vector μ and its matrix Λ. If the location is frozen, m is `loc`.
    """

    def about(first: Array, second: Array, pivot: Array) -> tuple[Array, ...]:
        mean, precision = read(first, second)
        pull = matvec(precision, mean - pivot)
        return precision, pull, sum_last(pull * (mean - pivot))

    def best(pivot: Array) -> tuple[Array, Array, Array, Array]:
        count, (precision, pull, misfit) = means(rows, about, pivot)
        shift = solve_gram(cholesky(precision), pull)
        return if_finite(count, misfit), pivot + shift, misfit, sum_last(shift * pull)

    if "loc" in frozen:
        count, _, misfit, _ = best(loc)
        return count, loc, misfit
    count, loc, misfit, gain = best(lax.stop_gradient(best(jnp.zeros_like(loc))[1]))
    return count, loc, jnp.where(misfit - gain > 16 * epsilon(gain) * misfit, misfit - gain, 0)
