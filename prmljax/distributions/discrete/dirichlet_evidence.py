"""The Dirichlet of greatest evidence for rows of counts: what the compound families fit.

With A = Σ αₖ, the score in αₖ is ψ(αₖ + xₖ) − ψ(αₖ) − ψ(A + n) + ψ(A). Each difference is split
into a logarithm and `digamma_lag`. The logarithms then join into ln(1 + δₖ), where δₖ is the
posterior mean's relative change, and in the score for A the terms linear in δ cancel on paper.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.estimation import Estimate, if_finite
from prmljax.data.averages import Range, falling_step, means
from prmljax.data.rows import Rows
from prmljax.numerics.elementary import divide, epsilon, log, share, trailing
from prmljax.numerics.linalg.matrices import sum_last
from prmljax.numerics.solvers.fixed_point import solve_fixed_point
from prmljax.numerics.special.evidence import peak_growth
from prmljax.numerics.special.saddle import deviance, digamma_lag
from prmljax.numerics.special.simplex import shares

LIMIT = (
    "the counts vary no more than with fixed chances, or each row has one class, or a class never "
    "occurs; the result is at that limit"
)
Split = Callable[..., tuple[Array, ...]]
"""Takes a row's columns to its counts: one vector, or two numbers."""


def two_classes(x: Array, n: Array) -> tuple[Array, Array]:
    return x, n - x


def many_classes(x: Array, *_: Array) -> tuple[Array]:
    return (x,)


def _log_total(log_alpha: Array) -> Array:
    """ln A. The search keeps α far inside the range of floats."""
    return jnp.log(sum_last(jnp.exp(log_alpha)))


def _joined(parts: tuple[Array, ...]) -> Array:
    return parts[0] if len(parts) == 1 else jnp.stack(parts, -1)


def _by_class(parts: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    """The classes on a first axis; their total; and the two, one after the other."""
    if len(parts) == 1:
        each, total = jnp.moveaxis(parts[0], -1, 0), sum_last(parts[0])[None]
        return each, total, jnp.concatenate([each, total])
    # Unlike joining, choosing vectorises along with the work that leads to it.
    first, second = (part[None] for part in jnp.broadcast_arrays(*parts))
    place = trailing(jnp.arange(3, dtype=jnp.int32), first.ndim - 1)
    both = jnp.where(place == 1, 0, first) + jnp.where(place == 0, 0, second)
    return jnp.where(place[:2] == 0, first, second), first + second, both


def _terms(split: Split, with_penalty: bool, *at: Array) -> tuple[Array, ...]:
    """For each class, the parts of the score and their slopes in ln A. The lags end with A's.

    The two parts of `dirichlet_penalty` may follow. The classes share an array, so that each step
    is one kernel. They come first while it is worked on, since a short last axis is slow.
    """
    x, n, counts = _by_class(split(*at[:-1]))
    a, total, shapes = _by_class((lax.broadcast_to_rank(at[-1], x.ndim),))
    inverse, ratio = divide(1.0, total + n), divide(total, a)
    change, growth = (x * ratio - n) * inverse, (a + x) * (ratio * inverse)
    loss = deviance(jnp.ones_like(change), growth, change)
    log_growth = jnp.where(change < 1, change - loss, jnp.log(growth))
    drift = -divide(change, growth) * (total * inverse)  # the slope of `log_growth`
    lags = jax.jvp(lambda a: digamma_lag(a, counts), (shapes,), (shapes,))
    each = [log_growth, drift, loss, drift * change, divide(x, a + x), *lags]
    if with_penalty:
        pooling = a * loss + deviance(x, (a + x) * (n * inverse), -a * change)
        each += [pooling, peak_growth(shapes, counts)]
    return tuple(jnp.moveaxis(part, 0, -1) for part in each)


class Problem(NamedTuple):
    """Rows of counts, with what the search needs to know of them."""

    rows: Rows
    known: tuple[Array, ...]
    seen: Array
    """The classes that occur."""
    within: Range

    @classmethod
    def of(cls, split: Split, rows: Rows, known: tuple) -> tuple["Problem", Array, Array]:
        """The problem, the rows' total weight, and ln α by the method of moments."""

        def excess(*at: Array) -> tuple[Array, Array]:
            parts, probs = split(*at[:-1]), at[-1]
            if len(parts) == 1:
                n = sum_last(parts[0])
                return sum_last((parts[0] - n[..., None] * probs) ** 2 / probs), n * (n - 1)
            (x, y), (p, q) = parts, jnp.unstack(probs, axis=-1)
            return (x * q - y * p) ** 2 / (p * q), (x + y) * (x + y - 1)

        count, parts = means(rows, split, *known)
        counts = lax.stop_gradient(_joined(parts))
        seen, trials, eps = counts > 0, counts.sum(-1), epsilon(counts)
        probs = jnp.where(seen, shares(counts), eps**2)
        pearson, pairs = lax.stop_gradient(means(rows, excess, *known, probs)[1])
        within = Range(jnp.full_like(trials, eps**0.5), 1 + pairs / trials)
        correlation = (pearson / (seen.sum(-1) - 1).astype(trials.dtype) - trials) / pairs
        total = 1 / jnp.nan_to_num(correlation).clip(0.01 / within.scale, 0.9) - 1
        start = jnp.log(probs * total[..., None])
        return cls(rows, known, seen, within), if_finite(count, counts), start

    def moving(self, new: Array, old: Array) -> Array:
        totals = [_log_total(x) for x in (new, old)]
        turn = abs((new - old) - trailing(totals[0] - totals[1], 1)).max(-1)
        return self.within.moving(*totals) | (turn > epsilon(turn) ** 0.55)

    def solution(self, log_alpha: Array) -> tuple[Array, Array]:
        """α, and whether it is a maximum rather than next to a limit."""
        total, inside = self.within.size(_log_total(log_alpha))
        return shares(jnp.exp(log_alpha)) * total[..., None], inside & self.seen.all(-1)


def newton_step(split: Split, log_alpha: Array, problem: Problem) -> Array:
    """A Newton step in ln A at fixed proportions, and then one in the proportions."""
    return step_and_penalty(split, log_alpha, problem, with_penalty=False)[0]


def step_and_penalty(
    split: Split, log_alpha: Array, problem: Problem, with_penalty: bool = True
) -> tuple[Array, Any]:
    """`newton_step`, and from the same pass the rows' total `dirichlet_penalty` before it."""
    alpha = jnp.exp(log_alpha)
    term = partial(_terms, split, with_penalty)
    count, parts = means(problem.rows, term, *problem.known, alpha)
    log_growth, drift, loss, loss_slope, filled = parts[:5]
    (lag, own), (lag_slope, own_slope) = ((x[..., :-1], x[..., -1]) for x in parts[5:7])
    penalty = None
    if with_penalty:
        pooling, growths = parts[7:]
        penalty = count * (sum_last(pooling + growths[..., :-1]) - growths[..., -1])

    # The score in ln A is A (gain − cost).
    probs, log_total = alpha / sum_last(alpha)[..., None], _log_total(log_alpha)
    gain, cost = sum_last(probs * lag) - own, sum_last(probs * loss)
    slope = share(sum_last(probs * lag_slope) - own_slope, gain)
    slope -= share(sum_last(probs * loss_slope), cost)
    target = (log_total + falling_step(log(gain) - log(cost), slope)).clip(*problem.within.ends)

    score = log_growth + lag + (drift + lag_slope) * (target - log_total).clip(-0.1, 0.1)[..., None]
    reach = jnp.where(problem.seen, share(jnp.ones_like(score), filled - lag_slope), 0)
    level = divide(sum_last(probs * reach * score), sum_last(probs * reach))
    moved = probs * jnp.exp(((score - level[..., None]) * reach).clip(-1, 1))
    return jnp.log(moved / sum_last(moved)[..., None]) + target[..., None], penalty


def best_concentration(split: Split, rows: Rows, known: tuple[Array, ...]) -> Estimate:
    """`value` is α, on the last axis."""
    problem, count, start = Problem.of(split, rows, known)
    log_alpha, converged = solve_fixed_point(
        partial(newton_step, split), problem.moving, start, problem
    )
    alpha, attained = problem.solution(log_alpha)
    return Estimate(alpha, count, converged, attained)
