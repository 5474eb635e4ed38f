"""What choosing a member costs, on average, against choosing the best one.

E[max X − Xₖ] is the length over which Xₖ lies below x and a rival above it, on average:
∫ Fₖ (1 − ∏ⱼ Fⱼ) dx for j ≠ k. No means are subtracted, so a far location costs no digits.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.univariate import Univariate
from prmljax.data.inputs import Numbers
from prmljax.decisions.comparison import exact_best, quick_best
from prmljax.decisions.curves import Cdf, area, exact_cdf
from prmljax.decisions.series import quick_cdf
from prmljax.decisions.variants import (
    Variants,
    combine_rivals,
    common_axis,
    map_experiments,
    members_first,
    members_last,
)
from prmljax.kernels import jit
from prmljax.numerics.elementary import divide
from prmljax.numerics.special.links import IDENTITY, LOGIT
from prmljax.numerics.special.tails import ordered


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
    origin, offsets, cuts = common_axis(cdf, greatest)
    if cdf.link is not IDENTITY:
        cuts = jnp.minimum(cuts, math.log(jnp.finfo(cuts.dtype).max / 8) - origin)
    cuts = jnp.sort(cuts, 0)

    def curve(t: Array) -> tuple[Array, Array]:
        worse, better = ordered(greatest, *cdf.tails(t - offsets))
        any_better = combine_rivals(lambda a, b: a + b * (1 - a), better, where, 0)
        return worse * any_better, t

    def length(start: Array, end: Array) -> Array:
        return cdf.link.distance(origin + start, end - start)

    total = area(curve, cuts, cdf.nodes, len(where), length)[0]
    if tails:
        own, rivals = ordered(greatest, *_tail_integrals(cdf, origin, offsets, cuts))
        total += jnp.where(where.sum(0) > 1, own, 0) + combine_rivals(jnp.add, rivals, where, 0)
    return total - lax.stop_gradient(total.clip(max=0))


@jit
def _exact_loss(given: Variants, greatest: Array) -> Array:
    """Return `expected_loss` from the true cdfs."""
    d, where, ok = members_first(given)
    cdf = exact_cdf(d, d._link_scale.link, far=True)
    return members_last(_losses(cdf, where, greatest, cdf.link is not LOGIT), ok, where, jnp.nan)


@jit
def _quick_loss(given: Variants, greatest: Array) -> tuple[Array, Array]:
    """Return `expected_loss` from series, and whether those hold for each experiment."""
    d, where, valid = members_first(given)
    cdf, ok = quick_cdf(d)
    # The rounding of a series adds up over the range of x, so that must not be long.
    ok &= cdf.link.distance(cdf.centre + cdf.cuts[0], cdf.cuts[-1] - cdf.cuts[0]) < 200 * d.std
    losses = _losses(cdf, where, greatest, tails=False)
    return members_last(losses, valid, where, jnp.nan), (ok | ~valid).all(0)


def _exact_both(given: Variants, greatest: Array) -> tuple[Array, Array]:
    return exact_best(given, greatest), _exact_loss(given, greatest)


@jit
def _quick_both(given: Variants, greatest: Array) -> tuple[tuple[Array, Array], Array]:
    (chances, ok), (losses, also_ok) = quick_best(given, greatest), _quick_loss(given, greatest)
    return (chances, losses), ok & also_ok


def best_and_loss(d: Univariate, where: Numbers, best: str) -> tuple[Array, Array]:
    """Return `prob_best` and `expected_loss` from one kernel, in which they share the series."""
    return map_experiments(_quick_both, _exact_both, d, where, best)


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
    return map_experiments(_quick_loss, _exact_loss, d, where, best)
