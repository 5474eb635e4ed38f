"""Fit a mixture by the best of several runs of EM, from k-means++ starts."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import dtype_of
from prmljax.core.convergence import require_finite
from prmljax.core.density import parts_of, value_ranks
from prmljax.core.distribution import Distribution
from prmljax.core.estimation import has_fit, table_for, template_for
from prmljax.core.iteration import check_counts
from prmljax.core.result import Result
from prmljax.data.averages import trailing_like
from prmljax.data.inputs import Frozen, Numbers, Shape, as_array, check_key
from prmljax.data.pytree import assemble, replace
from prmljax.data.verification import verify_rows
from prmljax.distributions.wrappers.given_totals import GivenTotals
from prmljax.distributions.wrappers.independent import Independent
from prmljax.kernels import array_namespace, device_array, jit, solver
from prmljax.mixtures.checks import Flaws, check_result, read_data
from prmljax.mixtures.components import Data, unwrap
from prmljax.mixtures.density import FiniteMixture
from prmljax.mixtures.em import finish_em, run_em
from prmljax.mixtures.seeding import Seeds, best_run, find_seeds
from prmljax.numerics.elementary import share


@solver
def best_of_restarts(
    cls: Any,
    x: Numbers,
    weights: Numbers,
    missing: str,
    family: type[Distribution],
    fixed: dict[str, Numbers],
    num_components: int,
    key: Array,
    restarts: int,
    steps: int,
    tol: float,
    category: type[Warning] = UserWarning,
) -> tuple[Result, Frozen]:
    """Return the best run for `Mixture.fit`'s arguments, and the names of the fields held fixed."""
    check_counts(num_components=num_components, restarts=restarts, steps=steps)
    check_key(key)
    totals = _row_totals(x, fixed, num_components)
    fixed = fixed if totals is None else fixed | {"total_count": 1}
    components, frozen = template_components(family, x, fixed, num_components)
    base = unwrap(components)
    further = base.batch_shape[1:]
    if totals is not None:
        x = x, _broadcast_rows(totals, (len(totals), *further))
        verify_rows(table_for(base[(0,) * (1 + len(further))], x, weights=weights, missing=missing))
        components = _independent(assemble(GivenTotals, base=base), further)
    template = cls(np.full(num_components, 1 / num_components, dtype_of(base)), components)
    template, data = read_data(template, x, weights, missing, tol, key)
    seeds = seeds_for(components, data, key, restarts)
    result, flaws = _best_of_starts(template, data, seeds, frozen, int(steps), tol)
    require_finite(
        result.loss, f"the likelihood of x is 0 or overflows {dtype_of(base)} at every start"
    )
    check_result("EM", result, result.value.components, flaws, tol, category)
    if totals is not None:
        result = replace(result, value=_with_row_totals(result.value, totals))
    return result, frozen


def template_components(
    family: type[Distribution], x: Numbers, fixed: dict[str, Numbers], count: int
) -> tuple[Any, Frozen]:
    """Return `count` placeholder components for the rows `x`, and the names of the fixed fields.

    Any axes of a row beyond the family's own event make the components `Independent`.
    """
    if not has_fit(family):
        raise TypeError(f"family must be a class that has `fit`, such as pj.Normal, not {family!r}")
    base, frozen = template_for(family, x, fixed)
    shape = as_array("x", parts_of(base, x)[0]).shape
    if shape[0] < count:
        raise ValueError(
            f"there are fewer rows than components: {shape[0]} rows for {count} components"
        )
    further = shape[1 : len(shape) - value_ranks(family)[0]]
    return _independent(base.broadcast_to((count, *further)), further), frozen


def _independent(base: Any, further: Shape) -> Any:
    return Independent(base, len(further)) if further else base


def _unit_vectors(angles: Array) -> tuple[Array, Array]:
    return jnp.cos(angles), jnp.sin(angles)


def _proportions(x: tuple[Array, Array]) -> tuple[Array]:
    counts, totals = x
    return (share(counts, trailing_like(totals, counts)),)


def seeds_for(components: Any, data: Data, key: Array, restarts: int) -> Seeds:
    """Return the k-means++ starts for components of the batch (K,), in a space that suits them."""
    inner = components.base if isinstance(components, Independent) else components
    features: Any = _unit_vectors if unwrap(inner)._circular else None
    features = _proportions if isinstance(inner, GivenTotals) else features
    count = components.batch_shape[0]
    return find_seeds(data.x, data.weights, data.real, key, count, restarts, features)


@jit(static_argnames=("frozen", "steps"))
def _best_of_starts(
    template: FiniteMixture, data: Data, seeds: Seeds, frozen: Frozen, steps: int, tol: Array
) -> tuple[Result, Flaws]:
    start, fixed = lax.stop_gradient((template, data))

    def run(number: Array) -> Result:
        first = seeds.responsibilities(number, len(start.weights))
        return replace(run_em(start, first, fixed, frozen, steps, tol, False), history=None)

    best = best_run(run, len(seeds.centres), lambda value: value[1].collapsed.any())
    return finish_em(best, template, data, frozen)


def _row_totals(x: Numbers, fixed: dict[str, Numbers], components: int) -> Any:
    """Return `total_count` if it has an entry for each row, and otherwise None."""
    if fixed.get("total_count") is None:
        return None
    totals = as_array("total_count", fixed["total_count"])
    by_row = totals.ndim and len(totals) == len(as_array("x", x)) and len(totals) != components
    return totals if by_row else None


def _broadcast_rows(totals: Any, shape: Shape) -> Any:
    """Broadcast `totals` to `shape`, with their leading axes aligned."""
    xp = array_namespace(totals)
    totals = xp.asarray(totals).reshape(totals.shape + (1,) * (len(shape) - totals.ndim))
    return xp.broadcast_to(totals, shape)


def _with_row_totals(mixture: Any, totals: Any) -> Any:
    """Turn one mixture of `GivenTotals` into a batch, with a member for each row's total."""
    base = unwrap(mixture.components)
    rows, count, further = len(totals), base.batch_shape[0], base.batch_shape[1:]
    base = base.broadcast_to((rows, count, *further))
    totals = _broadcast_rows(totals, (rows, *further))[:, None]
    base = replace(base, total_count=device_array(totals, base.batch_shape, dtype_of(base)))
    weights = device_array(mixture.weights, (rows, count))
    return replace(mixture, _weights=weights, components=_independent(base, further))
