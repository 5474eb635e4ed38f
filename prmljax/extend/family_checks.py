"""Check the rules that every distribution keeps."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.analysis.identity import check_gradient_identity
from prmljax.core.batched import dtype_of
from prmljax.core.density import parts_of, value_of
from prmljax.core.distribution import Distribution
from prmljax.core.exponential_family import ExponentialFamily
from prmljax.core.unconstrain import leaves_of, unconstrain
from prmljax.core.univariate import Univariate
from prmljax.data.constraints import Constraint
from prmljax.extend.density_checks import (
    DRAWS,
    NORMALISED,
    SAMPLER,
    SIGMAS,
    SLACK,
    as_batch,
    by_member,
    check_density,
    check_moments,
    check_tails,
    members_of,
    resampled,
    wide_log_prob,
)
from prmljax.extend.integrals import Parts, in_blocks
from prmljax.extend.rules import Rules, demand, demand_close, demand_saved
from prmljax.kernels import broadcasting, jit

_MEMBERS = 4
_PROBES = 64  # draws at which two ways to the log density are compared


@broadcasting
def check_family(d: Distribution, *, key: Array | None = None) -> None:
    """Raise an `AssertionError` that names each rule that `d` breaks.

    The density must be normalised, and the sampler, the moments, the entropy, the cdf and the
    quantiles must agree with it. A batch must agree with its members, `jit` with `vmap`, and
    float32 with float64. Gradients must be finite, an exponential family must keep the gradient
    identity, and a registered one must come back from a file. What `d` does not define is skipped.

    The manual's page "Extending" says how small an error is caught.

    Args:
        d: A distribution with ordinary parameters. Of a batch, four members are checked.
        key: For the draws; a fixed one by default.

    >>> pj.extend.check_family(pj.Exponential(2.0))
    """
    if not isinstance(d, Distribution):
        raise TypeError(f"check_family needs a distribution, not {d!r}")
    rules, sample = Rules(d), _some_members(d)
    draws: list[Parts] | None = None
    with rules.rule("draws lie in the support"):
        draws = _draws(sample, jax.random.key(0) if key is None else key)
    members = enumerate(members_of(sample))
    nodes = [check_density(rules, member, draws[i] if draws else None) for i, member in members]
    if integrated := [each for each in nodes if each is not None]:
        check_moments(rules, sample, nodes)
    if len(integrated) == len(nodes):
        if isinstance(d, Univariate) and not (d.event_shape or d._circular):
            check_tails(rules, sample, integrated)
        draws = draws or [resampled(each, dtype_of(d)) for each in integrated]
    if draws is not None:
        _check_at_draws(rules, sample, draws)
    with rules.rule("it can be saved and loaded"):
        demand_saved(d)
    rules.conclude()


def _some_members(d: Distribution) -> Any:
    """Return `d` if it has no batch, and otherwise a few of its members, on one axis."""
    if not d.batch_shape:
        return d
    chosen = np.unique(np.linspace(0, math.prod(d.batch_shape) - 1, _MEMBERS).round().astype(int))
    return d[np.unravel_index(chosen, d.batch_shape)]


def _draws(d: Distribution, key: Array) -> list[Parts]:
    """Return each member's draws, after a check of their shape and their support."""
    found = [np.asarray(x) for x in parts_of(d, d.sample(key, DRAWS))]
    events, supports = parts_of(d, d.event_shape), parts_of(d, d.support)
    for x, event, support in zip(found, events, supports, strict=True):
        wanted = (DRAWS, *d.batch_shape, *event)
        demand(x.shape == wanted, f"they have the shape {x.shape}, not {wanted}")
        inside = np.asarray(support.contains(x.astype(dtype_of(d))))
        demand(inside, f"one is {x[~inside][:1]}, which is not {support}")
    return [list(parts) for parts in zip(*(by_member(d, x, 1) for x in found), strict=True)]


@jit
def _with_neighbours(d: Distribution) -> Distribution:
    """Return a batch of `d` and two members near it."""
    raw, constrain = unconstrain(d)
    shifts = jnp.array([0, 0.01, -0.02], dtype_of(d))
    return jax.vmap(lambda t: constrain({k: r + t for k, r in raw.items()}))(shifts)


@jit
def _under_vmap(members: Distribution, x: Any) -> tuple[Array, Array]:
    """Return the log densities, (M, N), and their gradients in the raw parameters, (M, N, P).

    `members` is M members, stacked, and `x` is (N, M, *event).
    """

    def of_member(d: Distribution, x: Any) -> tuple[Array, Array]:
        raw, constrain = unconstrain(d)
        both = jax.value_and_grad(lambda raw, x: constrain(raw).log_prob(x))
        value, slopes = jax.vmap(both, (None, 0))(raw, x)
        return value, jnp.concatenate([g.reshape(len(g), -1) for g in slopes.values()], 1)

    return jax.vmap(of_member, (0, 1))(members, x)


def _check_at_draws(rules: Rules, d: Any, draws: list[Parts]) -> None:
    members = members_of(d)
    x = value_of(d, [as_batch(d, columns) for columns in zip(*draws, strict=True)])
    with rules.rule("the density is finite at its draws, and right in its dtype"):
        own = np.asarray(d.log_prob(x))
        wanted = (DRAWS, *d.batch_shape)
        demand(own.shape == wanted, f"at values of shape {wanted} it has the shape {own.shape}")
        demand(
            np.isfinite(own), f"its logarithm is {own.flat[np.isfinite(own).argmin()]} at a draw"
        )
        for member, parts, narrow in zip(members, draws, by_member(d, own, 1), strict=True):
            probes = [part[:_PROBES].astype(float) for part in parts]
            wide = in_blocks(partial(wide_log_prob, member), probes)
            demand_close(f"in {own.dtype} its logarithm", narrow[:_PROBES], wide, 1e-2, 1e-2)
    if any(leaf.bijection for leaf in leaves_of(d)):
        _check_batches_and_gradients(rules, d, x, draws)
    if isinstance(d, ExponentialFamily):
        with rules.rule("−∇ln g(η) = E[u(x)]"):
            for member, parts in zip(members, draws, strict=True):
                report = check_gradient_identity(member, samples=value_of(d, parts))
                worst = max(report.misses, key=lambda name: float(report.misses[name]))
                demand(report.ok, f"see `check_gradient_identity`; the worst miss is: {worst}")


def _check_batches_and_gradients(rules: Rules, d: Any, x: Any, draws: list[Parts]) -> None:
    scores = None
    with rules.rule("the gradients are finite"):
        if d.batch_shape:
            batch, stacked = d, jax.tree.map(lambda *leaves: np.stack(leaves), *d)
        else:
            batch = stacked = _with_neighbours(d)
            x = jax.tree.map(lambda part: np.stack([part] * 3, 1), x)
        mapped, scores = (np.asarray(found, float) for found in _under_vmap(stacked, x))
        demand(np.isfinite(scores[: len(draws)]), "that of the log density is not, at a draw")
    if scores is None:
        return
    with rules.rule("a batch agrees with its members"):
        # A batch has met all the draws before, so that call compiles nothing.
        values = x if d.batch_shape else jax.tree.map(lambda part: part[:_PROBES], x)
        together = np.asarray(batch.log_prob(values))[:_PROBES]
        demand_close("a log density in a batch", together, mapped.T[:_PROBES], 1e-4, 1e-4)
    for own, parts in zip(scores, draws, strict=False):
        if NORMALISED not in rules.broken and np.isfinite(own).all() and _has_zero_score(d, parts):
            with rules.rule(SAMPLER):
                slack = SIGMAS * own.std(0) / DRAWS**0.5 + SLACK * abs(own).mean(0)
                what = (
                    "the draws are wrong, or the log density lacks a term in a parameter, as the "
                    "mean of its gradient over them"
                )
                demand_close(what, own.mean(0), 0 * slack, atol=slack)


def _has_zero_score(d: Any, draws: Parts) -> bool:
    """Return whether E[∇ ln p] is 0: not if the support moves, or draws round to its ends."""
    first = draws[0].reshape(len(draws[0]), -1)[:, 0]
    is_fixed = isinstance(getattr(type(d), "support", 0), Constraint | tuple)
    is_tied = max((first == first.min()).sum(), (first == first.max()).sum()) > 3
    return parts_of(d, d.support)[0].integer or (is_fixed and not is_tied)
