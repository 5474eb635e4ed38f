"""Treat the members along a last batch axis as the rivals in one experiment.

A kernel takes `Variants`, and whether the `greatest` is best. Inside it, members are on axis 0.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.univariate import Univariate
from prmljax.data import constraints
from prmljax.data.inputs import as_array, check, common_shape
from prmljax.decisions.curves import Cdf, require_continuous
from prmljax.decisions.fallback import Method, quick_or_exact
from prmljax.decisions.series import has_series
from prmljax.kernels import device_array
from prmljax.numerics.elementary import nan_unless, trailing, tree_where
from prmljax.numerics.special.links import shifted_cuts

_MOST_UNROLLED = 4  # rivals that are combined without a loop
Variants = tuple[Univariate, Array | None]
"""A batch, and the mask of the members that take part."""


def members_first(given: Variants) -> tuple[Univariate, Array, Array]:
    """Return `d`, the mask and which experiments are valid, each with the members on axis 0.

    A CPU vectorises along the last axis, which then runs over the experiments. An absent member
    becomes a copy of a rival, so that it holds harmless numbers.
    """
    (d, where), axis = given, len(given[0].batch_shape) - 1
    d = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), d)
    if where is None:
        where = jnp.ones(d.batch_shape, bool)
    else:
        where = jnp.moveaxis(where, -1, 0)
        first = where.argmax(0, keepdims=True)

        def copied(x: Array) -> Array:
            return jnp.take_along_axis(x, trailing(first, x.ndim - first.ndim), 0)

        d = tree_where(where, d, lax.stop_gradient(d))
        d = tree_where(where, d, jax.tree.map(copied, d))
    ok = (d._valid() & where.any(0)).all(0, keepdims=True)
    return d._masked(ok), where, ok


def members_last(values: Array, ok: Array, where: Array, absent: float) -> Array:
    """Return `values` with the members on the last axis, and `absent` for those masked out."""
    return jnp.moveaxis(jnp.where(where, nan_unless(ok, values), absent), 0, -1)


def common_axis(cdf: Cdf, greatest: Array) -> tuple[Array, Array, Array]:
    """Return an origin, each member's centre as an offset from it, and the cuts of them all."""
    # The origin is the centre of the member whose worst value is best. Any other member that may
    # win is at least as wide as it is far from there, so rounding its offset does no harm.
    centre = lax.stop_gradient(cdf.centre)
    worst = jnp.where(greatest, centre + cdf.cuts[0], -(centre + cdf.cuts[-1]))
    origin = jnp.where(worst == worst.max(0), centre, -jnp.inf).max(0)
    offsets = cdf.centre - origin
    return origin, offsets, lax.collapse(shifted_cuts(cdf.cuts, offsets), 0, 2)[:, None]


def combine_rivals(
    combine: Callable[[Array, Array], Array], x: Array, where: Array, neutral: float
) -> Array:
    """Return for each member the combination of all the others' `x`, in linear time."""
    axis, count = x.ndim - where.ndim, len(where)
    x = jnp.where(where, x, neutral)
    if 1 < count <= _MOST_UNROLLED:
        return reduce(combine, (jnp.roll(x, shift, axis) for shift in range(1, count)))
    x = jnp.moveaxis(x, axis, 0)
    before, after = (
        lax.scan(lambda c, y: (combine(c, y), c), jnp.full_like(x[0], neutral), x, reverse=back)[1]
        for back in (False, True)
    )
    return jnp.moveaxis(combine(before, after), 0, axis)


def check_best(best: Any) -> None:
    if best not in ("max", "min"):
        raise ValueError(f"best must be 'max' or 'min', but is {best!r}")


def map_experiments(quick: Callable, exact: Callable, d: Univariate, where: Any, best: str) -> Any:
    """Check the arguments, and return the result of the two kernels for each experiment."""
    require_continuous("d", d)
    check_best(best)
    if not d.batch_shape or not d.batch_shape[-1]:
        raise ValueError(f"d needs members along a last batch axis, but has batch {d.batch_shape}")
    if where is not None:
        where = as_array("where", where)
        if where.dtype != bool:
            check("where", where, constraints.binary)
        shape = common_shape(d=d.batch_shape, where=where.shape)
        d, where = d.broadcast_to(shape), device_array(where, shape, np.dtype(bool))
    method = Method(quick, exact, cost=d.batch_shape[-1] ** 2)
    operands = ((d, where), d.batch_shape[:-1]), (np.bool_(best == "max"), ())
    return quick_or_exact(method, *operands, usable=has_series(d), separable=d._is_separable())
