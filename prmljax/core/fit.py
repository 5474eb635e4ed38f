"""Run a family's estimator on a table of rows, and warn of each member that has no estimate."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prmljax.core.batched import astype
from prmljax.core.centring import centred, is_shift_equivariant
from prmljax.core.estimation import Estimate, Failure, with_frozen
from prmljax.core.registry import holds_user_code
from prmljax.core.rows import has_spread
from prmljax.data.inputs import Frozen, among, warn
from prmljax.data.pytree import replace
from prmljax.data.rounding import is_rounded, refuse_if_rounded
from prmljax.data.rows import Rows
from prmljax.data.table import Table
from prmljax.data.verification import verify, verify_ids
from prmljax.data.wide import has_large_counts, in_float64
from prmljax.kernels import array_namespace, device_array, if_concrete, jit
from prmljax.kernels.padding import Placement, padded_size
from prmljax.numerics.elementary import epsilon, mask_invalid, nan_unless

T = TypeVar("T")
Estimator = Callable[[Any, Rows, Frozen], Estimate]

_NO_MAXIMUM = "the likelihood has no finite maximum, {}, so the result is NaN".format
_WARNINGS = {
    Failure.DEGENERATE: _NO_MAXIMUM(
        "as the data are constant, collinear, heavily tied or too few rows"
    ),
    Failure.NO_EVENTS: _NO_MAXIMUM("as every row is censored"),
    Failure.SPIKE: _NO_MAXIMUM(
        "as the rows that are not censored have one value, which no other row exceeds"
    ),
    Failure.RANGE: _NO_MAXIMUM(
        "or none that floats can reach, as too much is censored or the unit is extreme"
    ),
    Failure.ROUNDING: _NO_MAXIMUM(
        "as the data are constant, or so far from 0 that rounding hides their spread"
    ),
    Failure.SEARCH: "the search found no finite maximum, so the result is NaN; the data are "
    "constant or heavily tied, or the family needs a nearer start from an `_initial`",
    Failure.START: "the likelihood is 0 where the search starts, so the result is NaN; rescale the "
    "data, or give the family an `_initial`",
}


class _Fit(NamedTuple):
    estimate: Estimate
    valid: Any
    """Whether each member's parameters are valid."""
    narrow: Any
    """For a location family, a mask of where the scale is NaN or near the rounding of `loc`."""


def _own_estimator(template: Any, rows: Rows, frozen: Frozen) -> Estimate:
    return template._estimate(rows, frozen)


@jit(static_argnames=("frozen", "estimator"))
def _fitted(rows: Rows, template: Any, frozen: Frozen, estimator: Estimator) -> _Fit:
    """Return the estimate, with the frozen fields put back, and NaN where it is not valid."""
    found = estimator(template, rows, frozen)
    count = lax.stop_gradient(nan_unless(rows.ids_in_range(), found.weight))
    value = with_frozen(template, frozen, found.value)
    valid = value._valid() & (count > 0)
    flags = (jnp.broadcast_to(flag, count.shape) for flag in found[2:])
    scale = None if isinstance(value.support, tuple) else value._scale_of_loc
    narrow = None if scale is None else ~(scale > 64 * epsilon(scale) * abs(value.loc))
    fit = _Fit(Estimate(mask_invalid(valid, value), count, *flags), valid, narrow)
    return rows.without_padded_groups(fit)


def fit_table(
    template: Any, table: Table, frozen: Frozen, estimator: Estimator = _own_estimator
) -> Any:
    """Return the distribution of greatest likelihood for each member of the table's batch.

    It raises for a bad row. `template` and `frozen` come from `template_for`.
    """
    members = astype(template, table.dtype).broadcast_to(table.batch_shape)
    kernel = partial(_fitted, frozen=frozen, estimator=estimator)
    fit = _with_exact_counts(kernel, table, members)
    count = fit.estimate.weight
    verify(table, array_namespace(count).isfinite(count).all())
    if is_shift_equivariant(template, frozen) and is_rounded(table):
        wanted = _narrow_members(fit)
        if wanted is not None and wanted.any():
            table, pivot = centred(table, wanted)
            fit = _shifted(on_rows(kernel, table, members), pivot)
    if fit.narrow is not None or has_spread(template):
        refuse_if_rounded(table, fit.narrow)
    _warn_of_failures(type(template).__name__, template._limits, fit.valid, *fit.estimate[1:])
    return fit.estimate.value


def _with_exact_counts(kernel: Callable[..., _Fit], table: Table, members: Any) -> _Fit:
    """Return `on_rows`, in float64 if the table has counts that float32 would round."""
    place = Placement.of(table.arrays, members) if not holds_user_code(members) else None
    if not (place and place.strategy.float64 and has_large_counts(table)):
        return on_rows(kernel, table, members)
    with jax.enable_x64():
        wide = in_float64(table)
        fit = jax.device_get(on_rows(kernel, wide, astype(members, wide.dtype)))
    return _with_value(fit, place.put(astype(fit.estimate.value, table.dtype)))


def _with_value(fit: _Fit, value: Any) -> _Fit:
    return fit._replace(estimate=fit.estimate._replace(value=value))


@if_concrete
def _narrow_members(fit: _Fit) -> np.ndarray:
    """Return which coordinates, (*batch, *event), have lost their spread in the cast."""
    return (np.asarray(fit.narrow).T & (np.asarray(fit.estimate.weight).T > 0)).T


def _shifted(fit: _Fit, pivot: np.ndarray) -> _Fit:
    d = fit.estimate.value
    loc = device_array(np.asarray(d.loc) + pivot, dtype=d.loc.dtype)
    return _with_value(fit, replace(d, loc=loc))


@if_concrete
def _warn_of_failures(name: str, limits: tuple[str, ...], valid: Any, *estimate: Any) -> None:
    """Warn once for each cause of a NaN or doubtful member, from the fields of an `Estimate`."""
    count, converged, limit, failure = estimate
    if count.size and not count.any():
        raise ValueError("there is nothing to fit: every row has weight 0, or is missing")
    causes = {"there are no rows of positive weight, so the result is NaN": count == 0}
    causes |= {text: ~valid & (count > 0) & (failure == kind) for kind, text in _WARNINGS.items()}
    causes |= {cause: valid & (limit == i) for i, cause in enumerate(limits, 1)}
    causes["the estimate has not converged"] = valid & (limit == 0) & ~converged
    for cause, members in causes.items():
        if members.any():
            warn(f"{name}.fit{among(members)}: {cause}")


def on_rows(kernel: Callable[..., T], table: Table, *members: Any) -> T:
    """Return `kernel(rows, *members)`. The leaves of `members` and of the result have the batch.

    A concrete table goes in as one padded block, which an iterative estimator can read again.
    """
    batch = table.batch_shape
    place = Placement.of(table.arrays, members) if 0 not in batch else None
    if place is None:
        return kernel(table.rows(), *members)
    verify_ids(table, place)
    sizes = [x.size // math.prod(batch) for x in jax.tree.leaves(members)]
    padded = table.padded_batch(max(sizes, default=1))
    length = padded_size(len(table), table.width, cheap=2**16)
    rows = table.block(place, 0, len(table), length, padded)
    if not batch:
        return jax.block_until_ready(kernel(rows, *members))  # the rows may be the caller's memory
    return place.trimmed(kernel(rows, *place.padded(members, batch, padded[0])), batch)
