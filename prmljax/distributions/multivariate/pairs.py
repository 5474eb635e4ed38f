"""The base of the families of a mean together with a precision or a covariance."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.batched import guarded
from prmljax.core.closed_form import ClosedFormFamily
from prmljax.core.estimation import if_finite, schema_of
from prmljax.data.averages import means
from prmljax.data.inputs import Frozen
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows
from prmljax.numerics.elementary import divide, epsilon
from prmljax.numerics.linalg.matrices import cholesky, matvec, solve_gram, sum_last

Pair = tuple[Array, Array]


class PairFamily(ClosedFormFamily):
    """A family whose values are pairs of a mean and a precision or a covariance."""

    _value_names: ClassVar = "mean", "precision"

    @abc.abstractmethod
    def mean_marginal(self) -> Any:
        """The distribution of the first part, with the second integrated out."""

    @abc.abstractmethod
    def _marginal(self) -> Any:
        """Return the distribution of the second part."""

    @property
    def _scale_of_loc(self) -> Array:
        return self.mean_marginal()._scale_of_loc

    @property
    @guarded
    def mean(self) -> Pair:
        return self.mean_marginal().mean, self._marginal().mean

    @property
    @guarded
    def variance(self) -> Pair:
        return self.mean_marginal().variance, self._marginal().variance

    def _scalar_marginals(self) -> tuple[Any, str]:
        return self.mean_marginal()._scalar_marginals()[0], "mean"


def second_part(rows: Rows) -> Rows:
    """Return the rows' second column alone. A row whose mean is missing stays out."""
    matrix, rule = rows.columns[1], rows.schema.columns[1][1]
    skip = rows.schema.skipped(rows.columns, rows.weights, rows.omit)
    weights = rows.weights
    if rows.omit:
        weights = jnp.where(skip, 0, jnp.ones((), matrix.dtype) if weights is None else weights)
    return replace(rows, columns=(matrix,), weights=weights, schema=schema_of(rule))


def precision_weighted(
    rows: Rows, read: Callable[[Array, Array], tuple], loc: Array, frozen: Frozen
) -> tuple[Array, Array, Array]:
    """Return the total weight, and the most likely `loc` and `count`.

    They are the m of least mean (μ − m)ᵀΛ(μ − m), and D over that mean. `read` takes a row to its
    vector μ and its matrix Λ. If the location is frozen, m is `loc`.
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
        weight, _, misfit, _ = best(loc)
    else:
        weight, loc, misfit, gain = best(lax.stop_gradient(best(jnp.zeros_like(loc))[1]))
        misfit = jnp.where(misfit - gain > 16 * epsilon(gain) * misfit, misfit - gain, 0)
    return weight, loc, divide(float(loc.shape[-1]), misfit)
