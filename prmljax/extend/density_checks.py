"""Compare a family's sampler, moments and tails with integrals of its density, in float64.

The distribution `d` has no batch, or a batch with one axis.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from prmljax.core.batched import astype, dtype_of
from prmljax.core.density import parts_of, value_of
from prmljax.core.precision import in_float64
from prmljax.data.constraints import Interval
from prmljax.data.inputs import warn
from prmljax.extend.integrals import Nodes, Parts, in_blocks, over_arrays, over_scalars
from prmljax.extend.rules import Rules, demand_close

DRAWS = 2**16
SIGMAS = 6  # standard errors by which a Monte Carlo estimate may be off
SLACK = 1e-3  # the relative error allowed of an integral
NORMALISED = "the density is normalised"
SAMPLER = "the sampler follows the density"
_LEVELS = np.array([0.003, 0.2, 0.5, 0.9, 0.997])  # at which the cdf is checked
_LEAST_EFFECTIVE = 200  # points of importance sampling


def members_of(d: Any) -> list[Any]:
    return list(d) if d.batch_shape else [d]


def by_member(d: Any, x: Any, axis: int = 0) -> list[np.ndarray]:
    """Return each member's part of a result that has the batch, if there is one, at `axis`."""
    return list(np.moveaxis(np.asarray(x), axis, 0)) if d.batch_shape else [np.asarray(x)]


def as_batch(d: Any, columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return the members' rows of (N, *event) as one array of (N, *batch, *event)."""
    return np.stack(columns, 1) if d.batch_shape else columns[0]


def resampled(nodes: Nodes, dtype: np.dtype) -> Parts:
    """Return draws from the nodes of an integral, for a family that has no sampler."""
    chances = nodes.mass / nodes.mass.sum()
    chosen = np.random.default_rng(0).choice(len(chances), DRAWS, p=chances)
    return [x[chosen].astype(dtype) for x in nodes.parts]


def wide_log_prob(d: Any, parts: Parts) -> np.ndarray:
    """Return one member's log density in float64."""
    with in_float64(d):
        return np.asarray(astype(d, np.dtype(float)).log_prob(value_of(d, parts)))


def check_density(rules: Rules, d: Any, draws: Parts | None) -> Nodes | None:
    """Check one member's integral and its draws. Return the integral's nodes, if it has any."""
    if draws is not None and parts_of(d, d.support)[0].integer and d.event_shape != ():
        _check_frequencies(rules, d, draws[0])
        return None
    nodes = None
    with rules.rule(NORMALISED):
        if (nodes := _integrate(d, draws)) is not None:
            slack = SLACK + SIGMAS * nodes.error()
            demand_close("its integral", nodes.mass.sum(), np.float64(1), atol=slack)
    if nodes is None or not nodes.mass.sum() > 0:
        return None
    if draws is not None:
        with rules.rule(SAMPLER):
            _check_draws(nodes, draws, d._circular)
    return nodes


def _integrate(d: Any, draws: Parts | None) -> Nodes | None:
    log_prob = partial(wide_log_prob, d)
    with jax.enable_x64():
        if d.event_shape == ():
            support = Interval(-math.pi, math.pi) if d._circular else d.support
            return over_scalars(log_prob, support, draws and draws[0])
        if draws is not None:
            nodes = over_arrays(log_prob, parts_of(d, d.support), draws)
            if not nodes.mass.sum() ** 2 < _LEAST_EFFECTIVE * (nodes.mass**2).sum():
                return nodes
    warn(f"the integral of {type(d).__name__} is not checked: that needs draws of few dimensions")
    return None


def _flat(parts: Parts) -> np.ndarray:
    return np.concatenate([x.reshape(len(x), -1) for x in parts], 1)


def _check_draws(nodes: Nodes, draws: Parts, circular: bool) -> None:
    """Compare the draws' cdf with the density's, in each coordinate and in Mahalanobis distance."""
    seen = _flat(draws)
    points = _flat(nodes.parts).astype(seen.dtype if seen.dtype.kind == "f" else float)
    if circular:
        seen = np.where(abs(seen) > math.pi, np.angle(np.exp(1j * seen)), seen)
    if seen.shape[1] > 1:
        centre, inverse = np.median(seen, 0), np.linalg.pinv(np.cov(seen.T), 1e-6)
        seen, points = (
            np.c_[x, (((x - centre) @ inverse) * (x - centre)).sum(1)] for x in (seen, points)
        )
    for own, everywhere in zip(np.sort(seen.T), points.T, strict=True):
        # Not at the greatest draw, onto which those that round to an end of the support are moved.
        probes = own[(np.linspace(0.02, 0.98, 15) * (len(own) - 1)).astype(int)]
        probes = probes[probes < own[-1]] if own[0] < own[-1] else probes
        want, error = nodes.shares_below(everywhere, probes)
        slack = SLACK + SIGMAS * np.sqrt(error**2 + want * (1 - want).clip(0) / len(own))
        got = np.searchsorted(own, probes, "right") / len(own)
        demand_close("the draws' share below a point", got, want, 0, slack)


def _check_frequencies(rules: Rules, d: Any, draws: np.ndarray) -> None:
    """Check arrays of counts. Values that were never drawn get Good and Turing's (1953) share."""
    values, counts = np.unique(draws, axis=0, return_counts=True)
    chances = cache(lambda: np.exp(in_blocks(partial(wide_log_prob, d), [values.astype(float)])))
    with rules.rule(NORMALISED):
        once = (counts == 1).sum()
        slack = SLACK + SIGMAS * np.sqrt(once + 2 * (counts == 2).sum()) / DRAWS
        total = chances().sum() + once / DRAWS
        demand_close("its sum", total, np.float64(1), atol=slack)
    with rules.rule(SAMPLER):
        want = DRAWS * chances()
        demand_close("the count of a value", counts, want, atol=SIGMAS * (np.sqrt(want) + 2))


def check_moments(rules: Rules, d: Any, nodes: list[Nodes | None]) -> None:
    """Compare the mean, the variance and the entropy with their integrals."""

    def compare(claimed: Any, integrand: Callable[[Nodes], np.ndarray]) -> None:
        for own, each in zip(by_member(d, claimed), nodes, strict=True):
            if each is not None:
                want, error = each.expect(values := integrand(each))
                spread = each.expect(abs(values - want))[0]
                slack = SIGMAS * error + SLACK * spread + 1e-5 * abs(want)
                demand_close("it", np.where(np.isfinite(own), own, want), want, atol=slack)

    def value(i: int, nodes: Nodes) -> np.ndarray:
        return nodes.parts[i]

    def square(i: int, nodes: Nodes) -> np.ndarray:
        return (nodes.parts[i] - nodes.expect(nodes.parts[i])[0]) ** 2

    for i in range(0 if d._circular else len(parts_of(d, d.support))):
        with rules.rule("the mean is the density's"):
            compare(parts_of(d, d.mean)[i], partial(value, i))
        with rules.rule("the variance is the density's"):
            compare(parts_of(d, d.variance)[i], partial(square, i))
    with rules.rule("the entropy is the density's"):
        compare(d.entropy(), lambda nodes: np.log(nodes.mass.sum()) - nodes.log_density)


def _near_levels(nodes: Nodes, dtype: np.dtype, is_count: bool) -> tuple[np.ndarray, ...]:
    """Return the nodes nearest the `_LEVELS`, the integral up to each, and its tolerance."""
    (x,), below = nodes.parts, np.cumsum(nodes.mass) / nodes.mass.sum()
    chosen = np.searchsorted(below, _LEVELS)
    at = x[chosen].astype(dtype)
    # A continuous cdf is known to within one node, and one rounding of the point.
    near = [np.searchsorted(x, np.nextafter(at, end), "right") for end in (-np.inf, np.inf)]
    blur = np.ptp(below.take(near, mode="clip"), 0) + nodes.mass[chosen] / nodes.mass.sum()
    return at, below[chosen], SLACK + (not is_count) * blur


def check_tails(rules: Rules, d: Any, nodes: list[Nodes]) -> None:
    is_count = d.support.integer
    each = [_near_levels(own, dtype_of(d), is_count) for own in nodes]
    at, below, slack = (as_batch(d, columns) for columns in zip(*each, strict=True))
    with rules.rule("the cdf is the density's"):
        demand_close("the cdf", d.cdf(at), below, atol=slack)
        demand_close("the upper tail", d.sf(at), 1 - below, atol=slack)
    with rules.rule("the quantiles invert the cdf"):
        levels = as_batch(d, [_LEVELS] * len(nodes))
        found = np.asarray(d.quantile(levels.astype(at.dtype)))
        step = 1 if is_count else 8 * abs(np.spacing(found))
        low, high = (np.asarray(d.cdf(found + way)) for way in (-step, step * (not is_count)))
        demand_close("the cdf at a quantile", levels.clip(low, high), levels, atol=1e-4)
