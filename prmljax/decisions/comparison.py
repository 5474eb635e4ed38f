"""The chance that one continuous variable exceeds others, by deterministic quadrature."""

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import dtype_of
from prmljax.core.univariate import Univariate
from prmljax.data.inputs import Numbers
from prmljax.decisions.curves import (
    Cdf,
    are_tied,
    as_probability,
    exact_cdf,
    expectation,
    rounded_ends,
)
from prmljax.decisions.fallback import Method
from prmljax.decisions.pairs import (
    Contrast,
    exact_pair,
    from_both_halves,
    map_pairs,
    quick_pair,
    read_pair,
    valid_pair,
)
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
from prmljax.numerics.elementary import nan_unless, trailing


@jit
def _exact_greater(p: Univariate, q: Univariate) -> Array:
    """Return `prob_greater` from the true cdfs."""
    p, q, ok = valid_pair(p, q)
    cdf, _ = exact_pair(p, q, Contrast.ORDER)
    return nan_unless(ok, as_probability(1 - cdf(jnp.zeros((1, *ok.shape), dtype_of(p)))[0]))


@jit
def _quick_greater(p: Univariate, q: Univariate) -> tuple[Array, Array]:
    """Return `prob_greater` from series, and whether those hold for each pair."""
    p, q, valid = valid_pair(p, q)
    cdf, _, ok = quick_pair(p, q, Contrast.ORDER)
    below, agree = from_both_halves(cdf, jnp.zeros((1, *ok.shape), dtype_of(p)))
    return nan_unless(valid, as_probability(1 - below[0])), (ok & agree) | ~valid


def _chances(cdf: Cdf, where: Array, greatest: Array) -> Array:
    """Return each member's chance of being best."""
    _, offsets, cuts = common_axis(cdf, greatest)

    def curve(t: Array) -> tuple[Array, Array]:
        below, above = cdf.tails(t - offsets)
        return combine_rivals(jnp.multiply, jnp.where(greatest, below, above), where, 1), below

    total = jnp.where(where, expectation(curve, cuts, cdf.nodes, len(where)), 0)
    # Members that are narrower than the floats are apart lose mass between the nodes.
    return as_probability(nan_unless(abs(total.sum(0) - 1) < 0.01, total))


@jit
def exact_best(given: Variants, greatest: Array) -> Array:
    """Return `prob_best` from the true cdfs."""
    d, where, ok = members_first(given)
    if rounded := rounded_ends(d):
        ends, mass = rounded[0], jnp.where(where, rounded[1], 0)
        tied = are_tied((ends[:, None], mass[:, None]), (ends[:, :, None], mass[:, :, None]))
        ok &= ~(tied & ~trailing(jnp.eye(len(where), dtype=bool), where.ndim - 1)).any((0, 1))
    return members_last(_chances(exact_cdf(d, d._link_scale.link), where, greatest), ok, where, 0)


@jit
def quick_best(given: Variants, greatest: Array) -> tuple[Array, Array]:
    """Return `prob_best` from series, and whether those hold for each experiment."""
    d, where, valid = members_first(given)
    cdf, ok = quick_cdf(d)
    return members_last(_chances(cdf, where, greatest), valid, where, 0), (ok | ~valid).all(0)


def prob_greater(p: Univariate, q: Univariate) -> Array:
    """P(X > Y) = ∫ F_Y dF_X, for independent X and Y. The batches broadcast.

    Args:
        p: The distribution of X, a continuous scalar.
        q: That of Y, which may be of another family.

    Returns:
        The chance for each pair of members.

    >>> round(float(pj.prob_greater(pj.Beta(2.0, 1.0), pj.Beta(1.0, 1.0))), 4)
    0.6667
    """
    p, q = read_pair(p, q)
    # A greater cost would make the blocks too small for two cores.
    return map_pairs(Method(_quick_greater, _exact_greater, cost=4), p, q)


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
    return map_experiments(quick_best, exact_best, d, where, best)
