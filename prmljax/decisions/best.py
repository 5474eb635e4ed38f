"""Choose among rivals, which are the members along a last batch axis.

Member k is the greatest with the chance ∫ ∏ⱼ Fⱼ dFₖ, for j ≠ k. What choosing it costs, E[max X −
Xₖ], is the length over which Xₖ lies below x and a rival above it, on average: ∫ Fₖ (1 − ∏ⱼ Fⱼ) dx.
No means are subtracted, so a far location costs no digits.

A kernel takes `Rivals`, and whether the `greatest` is best. Inside it the members are on axis 0.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.univariate import Univariate
from prmljax.data import constraints
from prmljax.data.inputs import Numbers, as_array, check, common_shape
from prmljax.decisions.curves import (
    Cdf,
    are_tied,
    area,
    as_probability,
    exact_cdf,
    expectation,
    require_continuous,
    rounded_ends,
)
from prmljax.decisions.fallback import Method, quick_or_exact
from prmljax.decisions.series import has_series, quick_cdf
from prmljax.kernels import device_array, jit
from prmljax.numerics.elementary import divide, nan_unless, trailing, tree_where
from prmljax.numerics.special.links import IDENTITY, LOGIT, shifted_cuts
from prmljax.numerics.special.tails import ordered

_MOST_UNROLLED = 4  # rivals that are combined without a loop
Rivals = tuple[Univariate, Array | None]
"""A batch, and the mask of the members that take part."""


def _members_first(given: Rivals) -> tuple[Univariate, Array, Array]:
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


def _members_last(values: Array, ok: Array, where: Array, absent: float) -> Array:
    """Return `values` with the members on the last axis, and `absent` for those masked out."""
    return jnp.moveaxis(jnp.where(where, nan_unless(ok, values), absent), 0, -1)


def _common_axis(cdf: Cdf, greatest: Array) -> tuple[Array, Array, Array]:
    """Return an origin, each member's centre as an offset from it, and the cuts of them all."""
    # The origin is the centre of the member whose worst value is best. Any other member that may
    # win is at least as wide as it is far from there, so rounding its offset does no harm.
    centre = lax.stop_gradient(cdf.centre)
    worst = jnp.where(greatest, centre + cdf.cuts[0], -(centre + cdf.cuts[-1]))
    origin = jnp.where(worst == worst.max(0), centre, -jnp.inf).max(0)
    offsets = cdf.centre - origin
    return origin, offsets, lax.collapse(shifted_cuts(cdf.cuts, offsets), 0, 2)[:, None]


def _combine_rivals(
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


def _chances(cdf: Cdf, where: Array, greatest: Array) -> Array:
    """Return each member's chance of being best."""
    _, offsets, cuts = _common_axis(cdf, greatest)

    def curve(t: Array) -> tuple[Array, Array]:
        below, above = cdf.tails(t - offsets)
        return _combine_rivals(jnp.multiply, jnp.where(greatest, below, above), where, 1), below

    total = jnp.where(where, expectation(curve, cuts, cdf.nodes, len(where)), 0)
    # Members that are narrower than the floats are apart lose mass between the nodes.
    return as_probability(nan_unless(abs(total.sum(0) - 1) < 0.01, total))


def _tail_integrals(cdf: Cdf, origin: Array, offsets: Array, cuts: Array) -> Array:
    """Return the integrals of each member's two tails past the outermost cuts, as power laws.

    They are on axis 0. The lower tail of a positive variable has next to no length.
    """
    middle = lax.stop_gradient(cuts[len(cuts) // 2])
    ends = jnp.stack([cuts[0] if cdf.link is IDENTITY else middle, cuts[-1]])
    reach = cdf.link.distance(origin + middle, ends - middle)
    t = jnp.stack([ends + cdf.link.added(origin + ends, -0.75 * reach), ends])
    below, above = cdf.tails(t - offsets)
    inner, outer = jnp.stack([below[:, 0], above[:, 1]], 1)
    has_mass = (outer > 1e-25) & (reach != 0)
    inner, outer = jnp.where(has_mass, inner, 1), jnp.where(has_mass, outer, 0.1)
    excess = jnp.log(divide(inner, outer)) / math.log(4) - 1  # of the power over 1
    finite = excess > 1e-3
    rest = divide(outer * abs(reach), jnp.where(finite, excess, 1))
    return jnp.where(has_mass, jnp.where(finite, rest, jnp.inf), 0)


def _losses(cdf: Cdf, where: Array, greatest: Array, tails: bool) -> Array:
    """Return each member's expected loss. With `tails`, it includes the part beyond the cuts."""
    # The cuts move with the centres, which gives a member its derivative however narrow it is.
    origin, offsets, cuts = _common_axis(cdf, greatest)
    if cdf.link is not IDENTITY:
        cuts = jnp.minimum(cuts, math.log(jnp.finfo(cuts.dtype).max / 8) - origin)
    cuts = jnp.sort(cuts, 0)

    def curve(t: Array) -> tuple[Array, Array]:
        worse, better = ordered(greatest, *cdf.tails(t - offsets))
        any_better = _combine_rivals(lambda a, b: a + b * (1 - a), better, where, 0)
        return worse * any_better, t

    def length(start: Array, end: Array) -> Array:
        return cdf.link.distance(origin + start, end - start)

    total = area(curve, cuts, cdf.nodes, len(where), length)[0]
    if tails:
        own, rivals = ordered(greatest, *_tail_integrals(cdf, origin, offsets, cuts))
        total += jnp.where(where.sum(0) > 1, own, 0) + _combine_rivals(jnp.add, rivals, where, 0)
    return total - lax.stop_gradient(total.clip(max=0))


@jit
def _exact_best(given: Rivals, greatest: Array) -> Array:
    """Return `prob_best` from the true cdfs."""
    d, where, ok = _members_first(given)
    if rounded := rounded_ends(d):
        ends, mass = rounded[0], jnp.where(where, rounded[1], 0)
        tied = are_tied((ends[:, None], mass[:, None]), (ends[:, :, None], mass[:, :, None]))
        ok &= ~(tied & ~trailing(jnp.eye(len(where), dtype=bool), where.ndim - 1)).any((0, 1))
    return _members_last(_chances(exact_cdf(d, d._link_scale.link), where, greatest), ok, where, 0)


@jit
def _quick_best(given: Rivals, greatest: Array) -> tuple[Array, Array]:
    """Return `prob_best` from series, and whether those hold for each experiment."""
    d, where, valid = _members_first(given)
    cdf, ok = quick_cdf(d)
    return _members_last(_chances(cdf, where, greatest), valid, where, 0), (ok | ~valid).all(0)


@jit
def _exact_loss(given: Rivals, greatest: Array) -> Array:
    """Return `expected_loss` from the true cdfs."""
    d, where, ok = _members_first(given)
    cdf = exact_cdf(d, d._link_scale.link, far=True)
    return _members_last(_losses(cdf, where, greatest, cdf.link is not LOGIT), ok, where, jnp.nan)


@jit
def _quick_loss(given: Rivals, greatest: Array) -> tuple[Array, Array]:
    """Return `expected_loss` from series, and whether those hold for each experiment."""
    d, where, valid = _members_first(given)
    cdf, ok = quick_cdf(d)
    # The rounding of a series adds up over the range of x, so that must not be long.
    ok &= cdf.link.distance(cdf.centre + cdf.cuts[0], cdf.cuts[-1] - cdf.cuts[0]) < 200 * d.std
    losses = _losses(cdf, where, greatest, tails=False)
    return _members_last(losses, valid, where, jnp.nan), (ok | ~valid).all(0)


def _exact_both(given: Rivals, greatest: Array) -> tuple[Array, Array]:
    return _exact_best(given, greatest), _exact_loss(given, greatest)


@jit
def _quick_both(given: Rivals, greatest: Array) -> tuple[tuple[Array, Array], Array]:
    (chances, ok), (losses, also_ok) = _quick_best(given, greatest), _quick_loss(given, greatest)
    return (chances, losses), ok & also_ok


def check_best(best: Any) -> None:
    if best not in ("max", "min"):
        raise ValueError(f"best must be 'max' or 'min', but is {best!r}")


def _decide(quick: Callable, exact: Callable, d: Univariate, where: Any, best: str) -> Any:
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


def best_and_loss(d: Univariate, where: Numbers, best: str) -> tuple[Array, Array]:
    """Return `prob_best` and `expected_loss` from one kernel, in which they share the series."""
    return _decide(_quick_both, _exact_both, d, where, best)


def prob_best(d: Univariate, *, where: Numbers = None, best: str = "max") -> Array:
    """Each member's chance of being the best along the last batch axis, ∫ ∏ⱼ Fⱼ dFₖ for j ≠ k.

    The time grows as the square of that axis's length.

    Args:
        d: Independent continuous scalars.
        where: A mask that broadcasts against the batch. Members where it is false take no part,
            whatever they hold, and get 0.
        best: `"max"` if the greatest value is best, and `"min"` if the least is.

    Returns:
        An array of the batch's shape, which sums to 1 along its last axis.

    >>> [round(float(p), 4) for p in pj.prob_best(pj.Beta([1.0, 3.0, 4.0], 1.0))]
    [0.125, 0.375, 0.5]
    """
    return _decide(_quick_best, _exact_best, d, where, best)


def expected_loss(d: Univariate, *, where: Numbers = None, best: str = "max") -> Array:
    """E[max X − Xₖ] for each member k along the last batch axis, in the units of X.

    It is inf where a tail is too heavy for a mean. The time grows as the square of that axis's
    length.

    Args:
        d: Independent continuous scalars.
        where: A mask that broadcasts against the batch. Members where it is false take no part,
            whatever they hold, and get NaN.
        best: With `"min"`, the least value is best, and the loss is E[Xₖ − min X].

    Returns:
        An array of the batch's shape. The least entry is the safest choice.

    >>> [round(float(x), 4) for x in pj.expected_loss(pj.Beta([1.0, 2.0], 1.0))]
    [0.25, 0.0833]
    """
    return _decide(_quick_loss, _exact_loss, d, where, best)
