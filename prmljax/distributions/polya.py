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

from prmljax.core.averages import Range, falling_step, means
from prmljax.core.estimation import Estimate, if_finite
from prmljax.core.rows import Rows
from prmljax.numerics.elementary import divide, epsilon, log, share, trailing
from prmljax.numerics.evidence import peak_growth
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


def _terms(split: Split, with_penalty: bool, *at: Array) -> tuple[Array]:
    """Seven parts of the score and of its slope in ln A, for each class and then for A itself.

    An eighth may follow: the class's part in `dirichlet_penalty`, from which A's is taken.

    They are one array, so that each step is one kernel. The classes come first while it is
    worked on, since a short last axis is slow.
    """
    parts, alpha = split(*at[:-1]), at[-1]
    counts = (
        jnp.moveaxis(parts[0], -1, 0)
        if len(parts) == 1
        else jnp.stack(jnp.broadcast_arrays(*parts))
    )
    alpha = jnp.moveaxis(lax.broadcast_to_rank(alpha, counts.ndim), -1, 0)
    total, n = (
        sum_last(jnp.moveaxis(alpha, 0, -1))[None],
        sum_last(jnp.moveaxis(counts, 0, -1))[None],
    )
    a, x = jnp.concatenate([alpha, total]), jnp.concatenate([counts, n])

    inverse, ratio = divide(1.0, total + n), divide(total, a)
    change, growth = (x * ratio - n) * inverse, (a + x) * (ratio * inverse)
    loss = deviance(jnp.ones_like(change), growth, change)
    log_growth = jnp.where(change < 1, change - loss, jnp.log(growth))
    drift = -divide(change, growth) * (total * inverse)  # the slope of `log_growth`
    lags = jax.jvp(lambda a: digamma_lag(a, x), (a,), (a,))
    each = [log_growth, drift, loss, drift * change, divide(x, a + x), *lags]
    if with_penalty:
        pooling = a * loss + deviance(x, (a + x) * (n * inverse), -a * change)
        each.append(peak_growth(a, x) + pooling)
    return (jnp.moveaxis(jnp.concatenate(each), 0, -1),)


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
    return step_and_penalty(split, log_alpha, problem, False)[0]


def step_and_penalty(
    split: Split, log_alpha: Array, problem: Problem, with_penalty: bool = True
) -> tuple[Array, Any]:
    """`newton_step`, and from the same pass the rows' total `dirichlet_penalty` before it."""
    alpha = jnp.exp(log_alpha)
    term = partial(_terms, split, with_penalty)
    count, (found,) = means(problem.rows, term, *problem.known, alpha)
    found = jnp.moveaxis(found.reshape(*found.shape[:-1], 7 + with_penalty, -1), -2, 0)
    log_growth, drift, loss, loss_slope, filled, lag, lag_slope = found[:7, ..., :-1]
    own, own_slope = found[5:7, ..., -1]
    penalty = count * (found[7, ..., :-1].sum(-1) - found[7, ..., -1]) if with_penalty else None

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
    return jnp.log(shares(moved)) + target[..., None], penalty


def best_concentration(split: Split, rows: Rows, known: tuple[Array, ...]) -> Estimate:
    """`value` is α, on the last axis."""
    problem, count, start = Problem.of(split, rows, known)
    log_alpha, converged = settle(partial(newton_step, split), problem.moving, start, problem)
    alpha, attained = problem.solution(log_alpha)
    return Estimate(alpha, count, converged, attained)
