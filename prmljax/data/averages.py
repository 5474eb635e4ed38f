"""Weighted means over the rows of a table, and equations in one unknown that are built of them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.data.rows import Rows
from prmljax.numerics.elementary import epsilon, share, trailing
from prmljax.numerics.reductions.summation import Outer
from prmljax.numerics.solvers.fixed_point import fixed_point, solve_fixed_point
from prmljax.numerics.solvers.profile import Step, search_profile


def trailing_like(weight: Array, x: Array) -> Array:
    """Append axes of length 1 to `weight`, so that it broadcasts over the event of `x`."""
    return trailing(weight, max(0, x.ndim - weight.ndim))


def weighted(weight: Array, x: Array) -> Array:
    """Return weight × x over the event of `x`. A weight of 0 gives 0, whatever `x` holds."""
    weight = trailing_like(weight, x)
    return weight * jnp.where(weight == 0, 0, x)


def means(rows: Rows, term: Callable[..., tuple], *table: Array) -> tuple[Array, tuple[Array, ...]]:
    """Return the total weight, and the weighted mean of each part of `term(*columns, *table)`.

    `table` holds arrays with an entry for each member. A member with no rows has means of 0.
    """

    def scaled(w: Array, part: Any) -> Any:
        if not isinstance(part, Outer):
            return weighted(w, part)
        right = jnp.where(trailing_like(w, part.right) == 0, 0, part.right)
        return Outer(weighted(w, part.left), right)

    count, *sums = rows.sum(lambda w, *at: (w, *(scaled(w, x) for x in term(*at))), *table)
    return count.value, tuple(share(x.value, trailing_like(count.value, x.value)) for x in sums)


def largest(rows: Rows) -> Array:
    """Return each member's greatest value in the first column, with no derivative."""

    def of_shard(rows: Rows) -> Array:
        x = jnp.where(rows.frequencies() > 0, rows.columns[0], -jnp.inf)
        return x.max(0) if rows.ids is None else jax.ops.segment_max(x, rows.ids, rows.num_groups)

    return jax.lax.stop_gradient(rows).by_shard(of_shard, jnp.maximum)


def least(rows: Rows, x: Array) -> Array:
    """Return the least of a column `x` over each member's rows of positive weight."""
    x = jnp.where(rows.frequencies() > 0, x, jnp.inf)
    if rows.ids is None:
        return jnp.broadcast_to(x.min(0), rows.batch_shape)
    return jax.ops.segment_min(x, rows.ids, rows.num_groups)


class Range(NamedTuple):
    """The range in which to search for u = ln size, where a size is a concentration or a scale.

    It starts at `least`, and ends so far above `scale` that floats cannot tell the family from its
    limit.
    """

    least: Array
    scale: Array

    @property
    def ends(self) -> tuple[Array, Array]:
        return jnp.log(self.least), jnp.log(self.scale) - 0.6 * math.log(epsilon(self.scale))

    @property
    def grid_ends(self) -> tuple[Array, Array]:
        """The last u of a grid, beyond which the likelihood has no more peaks; and the top end."""
        return jnp.log(self.scale) + 2.5, self.ends[1]

    def moving(self, new: Array, old: Array) -> Array:
        """Return whether a step in u exceeds the tolerance, which grows above `scale`."""
        slack = epsilon(new) ** 0.55 * jnp.maximum(1, jnp.exp(new) / self.scale)
        return abs(new - old) > jnp.minimum(slack, 0.3)

    def size(self, u: Array) -> tuple[Array, Array]:
        """Return exp(u), and the end that u is at: 1 for the top, 2 for the bottom, or else 0.

        At the top the size is made larger still, so that the family is its limit.
        """
        low, high = self.ends
        top = u > high - 0.5
        end = jnp.where(top, 1, 2 * (u <= low + 0.5).astype(jnp.int32))
        return jnp.where(top, self.scale / epsilon(u), jnp.exp(u)), end


def falling_step(value: Array, slope: Array) -> Array:
    """Return Newton's step to the root of a falling function, clipped to ±2."""
    usable = (slope < 0) & jnp.isfinite(value)
    step = jnp.where(usable, value, 0) / jnp.where(usable, -slope, 1)
    return jnp.where(usable, step.clip(-2, 2), jnp.where(value > 0, 2.0, -2.0))


def solve_score(
    rows: Rows,
    term: Callable[..., tuple],
    ratio: Callable[..., Array],
    start: Array,
    within: Range,
    table: tuple[Array, ...],
    loss: Callable[..., Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Return the size at which a falling ratio of means is 1; whether it converged; and its end.

    The means are of `term(*columns, *table, size)`, and the ratio is `ratio(*means)`. If there may
    be several roots, give `loss(size, *means)`: the search then runs upwards from `start`.
    """

    def with_slopes(*at: Array) -> tuple:
        values, slopes = jax.jvp(partial(term, *at[:-1]), at[-1:], at[-1:])
        return *values, *slopes

    def newton(u: Array, params: tuple) -> tuple[Array, tuple]:
        rows, within, table = params
        found = means(rows, with_slopes, *table, jnp.exp(u))[1]
        values, slopes = found[: len(found) // 2], found[len(found) // 2 :]
        miss = jax.jvp(lambda *m: jnp.log(ratio(*m)), values, slopes)
        return (u + falling_step(*miss)).clip(*within.ends), values

    def update(u: Array, params: tuple) -> Array:
        return newton(u, params)[0]

    def step(u: Array, _: Any) -> Step:
        new, values = newton(u, jax.lax.stop_gradient(params))
        # A likelihood that grows as the size vanishes has no maximum there; it is a last resort.
        value = jnp.where(u > within.ends[0] + 0.5, loss(jnp.exp(u), *values), 1e30)  # type: ignore[misc]
        return Step(new, (), value, within.moving(new, u))

    within, start = jax.lax.stop_gradient((within, start))
    params, start = (rows, within, table), jnp.nan_to_num(jnp.log(start)).clip(*within.ends)
    if loss is None:
        u, converged = solve_fixed_point(update, within.moving, start, params)
    else:
        best = search_profile(step, (), (start, *within.grid_ends))
        u, converged = fixed_point(update, best.position, params), best.converged
    size, end = within.size(u)
    return size, converged, end
