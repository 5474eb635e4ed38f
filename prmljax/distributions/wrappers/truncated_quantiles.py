"""The tails and the quantiles of a truncated distribution.

Throughout, `ends` holds the base's tails at the two ends, and `whole` is its mass between them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.ends import within
from prmljax.distributions.wrappers.truncated_mass import Cut, Mass, mass_between, stacked
from prmljax.kernels import jit
from prmljax.numerics.elementary import any_in_batch, computed_once, epsilon
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import bracketed
from prmljax.numerics.special.quantiles import log_levels, miss
from prmljax.numerics.special.tails import Tails

Ends = tuple[Cut, Cut]
_LEAST_LOG_MASS = -30  # below it, the base's own levels may underflow


@jit
def truncated_tails(base: Any, ends: Ends, whole: Mass, x: Array) -> Tails:
    """Return the tails at x, as the masses on each side of it over the whole."""
    cut = Cut.at(base, x)
    sides = mass_between(base, stacked(ends[0], cut), stacked(cut, ends[1]))
    heights = computed_once(whole.relative(base, jnp.concatenate([sides.anchor, cut.x[None]])))
    masses = sides.rest + jnp.where(sides.local, heights[:2], -whole.level)
    below, above = computed_once(masses - whole.rest)
    near = jnp.where(below < above, below, above)
    return Tails(near, below < above, heights[2] - whole.rest - near)


def is_far(whole: Mass) -> Array:
    """Return where the range is so short or so far out that the base's cdf cannot resolve it."""
    return whole.local | (whole.rest < _LEAST_LOG_MASS)


def quantile_by_base(base: Any, ends: Ends, whole: Mass, p: Array, q: Array) -> tuple[Array, Array]:
    """Return the base's quantile at cdf(low) + p × mass, and where that sum has rounded p away."""
    (low, high), far = ends, is_far(whole)
    mass, tiny = jnp.exp(jnp.where(far, 0, whole.rest)), jnp.finfo(p.dtype).tiny
    below = jnp.where(far, 0.5, jnp.exp(low.log_cdf) + p * mass).clip(tiny)
    above = jnp.where(far, 0.5, jnp.exp(high.log_sf) + q * mass).clip(tiny)
    rounded = jnp.minimum(below, above) > 16 * mass * jnp.minimum(p, q)
    return within(base._inverse_tails(below, above), low.x, high.x), rounded


def truncated_quantile(
    base: Any, ends: Ends, whole: Mass, p: Array, q: Array, near_ends: bool
) -> Array:
    """Return `quantile_by_base` where that is precise, and otherwise solve by Newton's method.

    With `near_ends`, the distance from an end keeps its relative precision too.
    """
    far, (plain, rounded) = is_far(whole), quantile_by_base(base, ends, whole, p, q)
    hard = far | (near_ends & rounded)

    def solve() -> Array:
        guess = _exponential_quantile(*lax.stop_gradient((whole, ends[1].x - ends[0].x, p, q)))
        start = jnp.where(far & jnp.isfinite(guess), guess, plain)
        params = base, ends, whole, *log_levels(p, q)
        x = _newton(*lax.stop_gradient((start, *params)))
        # With the checkpoint, a gradient stores only x for a branch that is seldom taken.
        return jnp.where(hard, jax.checkpoint(partial(implicit, _residual))(x, params), plain)

    return lax.cond(any_in_batch(hard), solve, lambda: plain)


def _residual(x: Array, base: Any, ends: Ends, whole: Mass, *levels: Array) -> tuple[Array, Array]:
    return miss(truncated_tails(base, ends, whole, x), *levels)


def _exponential_quantile(whole: Mass, width: Array, p: Array, q: Array) -> Array:
    """Return the quantile that the range would have if its log density were a straight line."""
    passed, left = jnp.where(whole.upper, p, q), jnp.where(whole.upper, q, p)
    sign = jnp.where(whole.upper, 1, -jnp.ones_like(width))
    rise = sign * whole.score * width
    change = jnp.where(
        passed < left, jnp.log1p(passed * jnp.expm1(rise)), jnp.log(left + passed * jnp.exp(rise))
    )
    return whole.anchor + jnp.where(abs(rise) < 1e-4, sign * passed * width, change / whole.score)


def _newton(start: Array, base: Any, ends: Ends, whole: Mass, log_p: Array, log_q: Array) -> Array:
    """Return the quantile by safeguarded Newton steps on the log of the nearer tail."""
    low, high = ends[0].x, ends[1].x

    def propose(x: Array) -> tuple[Array, Array]:
        tails = truncated_tails(base, ends, whole, x)
        error, slope = miss(tails, log_p, log_q)
        step = jnp.where(abs(error) < epsilon(x), 0, -error / slope)
        # Near an end a tail is a power of the distance, so the step is in the logarithm of that.
        distance = x - jnp.where(tails.is_lower, low, high)
        curved = distance * jnp.expm1((step / distance).clip(-10, 20))
        return jnp.where(jnp.isinf(distance), step, curved), abs(error) < epsilon(x) ** 0.5 / 4

    margin = 2**10 * jnp.finfo(start.dtype).tiny  # so that the hazard is finite
    first, last = (within(x, low, high) for x in (low + margin, high - margin))
    return bracketed(propose, start, first, last).clip(first, last)
