"""The read-out of an A/B test: quantiles of the difference, or of the lift, of two posteriors."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import astype, dtype_of
from prmljax.core.density import read_value
from prmljax.core.univariate import Univariate, read_tail_mass
from prmljax.data import constraints
from prmljax.data.inputs import Numbers, among, cast, check, common_shape, require, warn
from prmljax.data.pytree import Pytree
from prmljax.decisions.curves import as_probability, common_link
from prmljax.decisions.fallback import Method
from prmljax.decisions.pairs import (
    Contrast,
    Summary,
    exact_pair,
    from_both_halves,
    map_pairs,
    quick_pair,
    read_pair,
    valid_pair,
)
from prmljax.decisions.series import tolerance
from prmljax.kernels import array_namespace, if_concrete, jit
from prmljax.numerics.elementary import by_precision, epsilon, mask_invalid, nan_unless
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import secant, with_slope
from prmljax.numerics.special.links import IDENTITY

_MASS = constraints.Interval(0, 1, (True, False))


@final
class Comparison(Pytree):
    """What `pj.compare` returns. The contrast is δ = X − Y, or (X − Y) / |Y| if it is relative.

    >>> lift = pj.compare(pj.Normal(5.0, 3.0), pj.Normal(0.0, 4.0))
    >>> [round(float(x), 2) for x in (lift.prob_greater, lift.low, lift.median, lift.high)]
    [0.84, -4.8, 5.0, 14.8]
    """

    prob_greater: Array
    """P(X > Y)."""
    median: Array
    """The median of the contrast."""
    low: Array
    """The lower end of the contrast's central interval."""
    high: Array
    """The upper end of that interval."""
    prob_equivalent: Array
    """The chance that the contrast lies within ±`rope`."""


def _contrast(p: Univariate, q: Univariate, relative: bool) -> Contrast:
    """Return the contrast to solve for. A lift of positive variables is taken as a log ratio."""
    if not relative:
        return Contrast.DIFFERENCE
    return Contrast.LIFT if common_link(p, q) is IDENTITY else Contrast.LOG_RATIO


def _largest(contrast: Contrast, like: Array) -> float:
    """Return the largest amount of a contrast that is searched. Past it a quantile is infinite."""
    largest = float(jnp.finfo(like.dtype).max) / 16
    return math.log(largest) if contrast is Contrast.LOG_RATIO else largest


def _normal_score(level: Array) -> Array:
    return jax.scipy.special.ndtri(level.clip(epsilon(level) ** 2, 1 - epsilon(level) / 2))


def _quantiles(
    cdf: Callable, rough: Summary, levels: Array, contrast: Contrast, steps: int | None = None
) -> Array:
    """Return the quantiles of a contrast at these levels, by the secant method.

    It solves for the normal score of the cdf, which is nearly linear, so few steps are needed.
    """
    scores, limit = _normal_score(levels), jnp.full_like(levels, _largest(contrast, levels))
    start, ends = rough.middle + scores * rough.width, (-limit, limit)
    close = by_precision(levels, 3e-4, 1e-8)
    return secant(
        lambda x: _normal_score(cdf(x)) - scores, start, 1 / rough.width, ends, close, steps
    )


def _thresholds(rope: Array, contrast: Contrast) -> Array:
    """Return 0 and the two ends of the rope on axis 0, as amounts of the contrast."""
    ends = jnp.stack([jnp.zeros_like(rope), -rope, rope])
    if contrast is not Contrast.LOG_RATIO:
        return ends
    return jnp.where(ends > -1, jnp.log1p(jnp.where(ends > -1, ends, 0)), -1e30)


def _as_comparison(quantiles: Array, chances: Array, contrast: Contrast) -> Comparison:
    """Return the result, from the three quantiles and the cdf at the `_thresholds`."""
    overflows = abs(quantiles) >= _largest(contrast, quantiles)
    quantiles = jnp.where(overflows, lax.stop_gradient(quantiles) * jnp.inf, quantiles)
    median, low, high = jnp.expm1(quantiles) if contrast is Contrast.LOG_RATIO else quantiles
    greater, within = as_probability(1 - chances[0]), as_probability(chances[2] - chances[1])
    return Comparison(greater, median, low, high, within)


def _residual(
    contrast: Contrast, amount: Array, p: Univariate, q: Univariate, levels: Array
) -> tuple[Array, Array]:
    """Return the contrast's cdf less the levels, and its density, for implicit derivatives."""
    value, slope = with_slope(exact_pair(p, q, contrast)[0], amount)
    return value - levels, slope


_RESIDUALS = {contrast: partial(_residual, contrast) for contrast in Contrast}


def _broadcast(
    p: Univariate, q: Univariate, outside: Array, rope: Array
) -> tuple[Univariate, Univariate, Array, Array, Array]:
    """Return `p`, `q`, the quantiles' levels and `rope` in one batch, and which are valid."""
    p, q, ok = valid_pair(p, q, outside, rope)
    ok &= (outside > 0) & (outside <= 1) & constraints.nonnegative.contains(rope)
    outside, rope = nan_unless(ok, outside), nan_unless(ok, rope)
    levels = jnp.stack([jnp.full_like(outside, 0.5), outside / 2, 1 - outside / 2])
    return p._masked(ok), q._masked(ok), levels, rope, ok


@jit(static_argnames="relative")
def _exact_compare(p: Univariate, q: Univariate, *options: Array, relative: bool) -> Comparison:
    """Return the comparison from the true cdfs. The options are 1 − mass, and the rope."""
    p, q, levels, rope, ok = _broadcast(p, q, *options)
    contrast = _contrast(p, q, relative)
    cdf, rough = exact_pair(p, q, contrast)
    quantiles = _quantiles(
        lambda x: lax.stop_gradient(cdf(x)), rough, lax.stop_gradient(levels), contrast
    )
    quantiles = implicit(_RESIDUALS[contrast], quantiles, (p, q, levels))
    return mask_invalid(ok, _as_comparison(quantiles, cdf(_thresholds(rope, contrast)), contrast))


@jit(static_argnames="relative")
def _quick_compare(
    p: Univariate, q: Univariate, *options: Array, relative: bool
) -> tuple[Comparison, Array]:
    """Return the comparison from series, and whether those hold and the quantiles were found."""
    p, q, levels, rope, valid = _broadcast(p, q, *options)
    contrast = _contrast(p, q, relative)
    cdf, rough, ok = quick_pair(p, q, contrast)
    quantiles = _quantiles(cdf, rough, levels, contrast, by_precision(levels, 8, 10))
    chances, agree, reached = from_both_halves(cdf, _thresholds(rope, contrast), quantiles)
    rounding = 2 * epsilon(levels) * abs(quantiles) / rough.width
    found = (abs(reached - levels) < tolerance(levels) + rounding).all(0)
    comparison = mask_invalid(valid, _as_comparison(quantiles, chances, contrast))
    return comparison, (ok & agree & found) | ~valid


@cache  # under a trace, a method is compiled once only if it stays one object
def _method(relative: bool) -> Method:
    quick, exact = (partial(f, relative=relative) for f in (_quick_compare, _exact_compare))
    return Method(quick, exact, cost=16)


@if_concrete
def _check_baseline(q: Univariate, mass: Numbers) -> None:
    """Warn if the baseline of a relative change may be 0."""
    if q._link_scale.link is IDENTITY:
        _warn_if_holds_zero(q.cdf(0), mass)


@if_concrete
def _warn_if_holds_zero(below_zero: Any, mass: Any) -> None:
    if (holds := abs(2 * below_zero - 1) < np.asarray(mass)).any():
        warn(
            f"compare: the baseline's interval holds 0{among(holds)}, so a change relative to it "
            "can be of any size; compare with relative=False"
        )


def compare(
    p: Univariate, q: Univariate, *, mass: Numbers = 0.95, relative: bool = False, rope: Numbers = 0
) -> Comparison:
    """Compare X with an independent baseline Y, through X − Y or the lift (X − Y) / |Y|.

    The cdf of the difference is ∫ F_X(y + δ) dF_Y(y), which is solved for each quantile.
    All the arguments but `relative` broadcast.

    Args:
        p: The distribution of X, a continuous scalar.
        q: That of Y, which may be of another family.
        mass: Of the central interval, below 1.
        relative: Whether to take the lift. It warns if the interval of Y holds 0.
        rope: The half-width of the region of practical equivalence, in the contrast's units.

    Returns:
        A `Comparison`, whose fields have the shape that the arguments broadcast to.

    >>> lift = pj.compare(pj.Beta(6.0, 196.0), pj.Beta(1.0, 201.0), relative=True)
    >>> round(float(lift.prob_greater), 3), round(float(lift.low), 2), round(float(lift.median), 2)
    (0.985, 0.19, 7.16)
    """
    found = contrast_of(p, q, mass=mass, relative=relative, rope=rope)
    if relative:
        _check_baseline(q, mass)
    return found


def contrast_of(
    p: Univariate, q: Univariate, *, mass: Numbers, relative: bool, rope: Numbers
) -> Comparison:
    """Return what `compare` does without its warning, for a caller that gives its own."""
    p, q = read_pair(p, q)
    p, outside = read_tail_mass(p, mass, _MASS)
    least = by_precision(outside, 1e-4, 1e-7)
    rule = f"at most {1 - least} in {outside.dtype}, as a level has an error of {least / 10:g}"
    require("mass", rule, array_namespace(outside).asarray(outside) > 0.99 * least, mass)
    p, margin = read_value(p, rope, "rope")
    check("rope", margin, constraints.nonnegative)
    q, outside = astype(q, dtype_of(p)), cast(outside, dtype_of(p))
    common_shape(p=p.batch_shape, q=q.batch_shape, mass=outside.shape, rope=margin.shape)
    return map_pairs(_method(bool(relative)), p, q, outside, margin)
