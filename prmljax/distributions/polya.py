"""The Dirichlet of greatest evidence for rows of counts: what the compound families fit.

With A = Σ αₖ, the score in αₖ is ψ(αₖ + xₖ) − ψ(αₖ) − ψ(A + n) + ψ(A). Each difference is split
into a logarithm and `digamma_lag`. The logarithms then join into ln(1 + δₖ), where δₖ is the
posterior mean's relative change, and in the score for A the terms linear in δ cancel on paper.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.averages import Range, falling_step, means
from prmljax.core.estimation import Estimate, if_finite
from prmljax.core.rows import Rows
from prmljax.numerics.elementary import divide, epsilon, log, share, trailing
from prmljax.numerics.fixed_point import settle
from prmljax.numerics.matrices import sum_last
from prmljax.numerics.saddle import deviance, digamma_lag
from prmljax.numerics.simplex import shares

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


def _joined(parts: tuple[Array, ...]) -> Array:
    return parts[0] if len(parts) == 1 else jnp.stack(parts, -1)


def _terms(split: Split, *at: Array) -> tuple[Array, ...]:
    """For each class, the parts of the score and their slopes in ln A. Then the same for A."""
    counts, alpha = split(*at[:-1]), at[-1]
    vector = len(counts) == 1  # two numbers stay apart, since a short last axis is slow
    total, n = sum_last(alpha), sum_last(counts[0]) if vector else counts[0] + counts[1]
    whole, trials = (total[..., None], n[..., None]) if vector else (total, n)
    inverse = divide(1.0, whole + trials)

    def lag(a: Array, x: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda a: digamma_lag(a, x), (a,), (a,))

    def one(a: Array, x: Array) -> tuple[Array, ...]:
        ratio = divide(whole, a) * inverse
        change, growth = (x * divide(whole, a) - trials) * inverse, (a + x) * ratio
        loss = deviance(jnp.ones_like(change), growth, change)
        log_growth = jnp.where(change < 1, change - loss, jnp.log(growth))
        drift = -divide(change, growth) * (whole * inverse)  # the slope of `log_growth`
        return log_growth, drift, loss, drift * change, divide(x, a + x), *lag(a, x)

    each = map(one, [alpha] if vector else jnp.unstack(alpha, axis=-1), counts)
    return *(x for kind in zip(*each, strict=True) for x in kind), *lag(total, n)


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
            x, probs = _joined(split(*at[:-1])), at[-1]
            n = sum_last(x)
            return sum_last((x - n[..., None] * probs) ** 2 / probs), n * (n - 1)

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
        totals = [jax.nn.logsumexp(x, -1) for x in (new, old)]
        turn = abs((new - old) - trailing(totals[0] - totals[1], 1)).max(-1)
        return self.within.moving(*totals) | (turn > epsilon(turn) ** 0.55)

    def solution(self, log_alpha: Array) -> tuple[Array, Array]:
        """α, and whether it is a maximum rather than next to a limit."""
        total, inside = self.within.size(jax.nn.logsumexp(log_alpha, -1))
        return shares(jnp.exp(log_alpha)) * total[..., None], inside & self.seen.all(-1)


def newton_step(split: Split, log_alpha: Array, problem: Problem) -> Array:
    """A Newton step in ln A at fixed proportions, and then one in the proportions."""
    alpha = jnp.exp(log_alpha)
    *each, own, own_slope = means(problem.rows, partial(_terms, split), *problem.known, alpha)[1]
    width = len(each) // 7
    log_growth, drift, loss, loss_slope, filled, lag, lag_slope = (
        _joined(tuple(each[i : i + width])) for i in range(0, len(each), width)
    )

    # The score in ln A is A (gain − cost).
    probs, log_total = shares(alpha), jnp.log(alpha.sum(-1))
    gain, cost = (probs * lag).sum(-1) - own, (probs * loss).sum(-1)
    slope = share((probs * lag_slope).sum(-1) - own_slope, gain)
    slope -= share((probs * loss_slope).sum(-1), cost)
    target = (log_total + falling_step(log(gain) - log(cost), slope)).clip(*problem.within.ends)

    score = log_growth + lag + (drift + lag_slope) * (target - log_total).clip(-0.1, 0.1)[..., None]
    reach = jnp.where(problem.seen, share(jnp.ones_like(score), filled - lag_slope), 0)
    level = divide((probs * reach * score).sum(-1), (probs * reach).sum(-1))
    moved = probs * jnp.exp(((score - level[..., None]) * reach).clip(-1, 1))
    return jnp.log(shares(moved)) + target[..., None]


def best_concentration(split: Split, rows: Rows, known: tuple[Array, ...]) -> Estimate:
    """`value` is α, on the last axis."""
    problem, count, start = Problem.of(split, rows, known)
    log_alpha, converged = settle(partial(newton_step, split), problem.moving, start, problem)
    alpha, attained = problem.solution(log_alpha)
    return Estimate(alpha, count, converged, attained)
