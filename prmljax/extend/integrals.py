"""Integrals of a density over its support, in float64, that trust nothing but the density.

Draws only say where to look closely. Scalars are summed or integrated by quadrature, and arrays
by importance sampling in the unconstrained space.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from prmljax.core.unconstrain import to_raw
from prmljax.data.constraints import Interval
from prmljax.kernels import jit
from prmljax.numerics.elementary import trailing
from prmljax.numerics.special.bijections import IDENTITY, SPHERE, Bijection, between

_POINTS = 2**14  # in each call, so that the density compiles once
_GAUSS_NODES, _GEOMETRIC = 4, 1400
_CHUNKS = 4
Parts = list[np.ndarray]
"""Values of one member, as an array of (N, *event) for each part of a value."""
LogDensity = Callable[[Parts], Any]


class Nodes(NamedTuple):
    """The points of a quadrature rule, or of importance sampling, each with its mass."""

    parts: list[np.ndarray]
    log_density: np.ndarray
    mass: np.ndarray
    random: bool
    """Whether the points were drawn, so that the integral has a Monte Carlo error."""

    def error(self, values: Any = 1.0) -> Any:
        """Return the standard error of Σ mass × values, over axis 0."""
        terms = trailing(self.mass, max(np.ndim(values) - 1, 0)) * values  # type: ignore[arg-type]
        return terms.std(0) * len(terms) ** 0.5 * self.random

    def expect(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean of `values` under the normalised density, and its standard error."""
        mass = trailing(self.mass, values.ndim - 1)  # type: ignore[arg-type]
        values, total = np.where(mass > 0, values, 0), self.mass.sum()
        mean = (mass * values).sum(0) / total
        return mean, self.error(values - mean) / total

    def shares_below(self, values: np.ndarray, probes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `expect(values[:, None] <= probes)` for rising probes, in little memory."""
        bins = np.searchsorted(probes, values)
        mass = self.mass / self.mass.sum()
        shares, squares = (np.bincount(bins, x, len(probes) + 1).cumsum() for x in (mass, mass**2))
        below, above = squares[:-1], squares[-1] - squares[:-1]
        variance = below * (1 - shares[:-1]) ** 2 + above * shares[:-1] ** 2
        return shares[:-1], np.sqrt(variance.clip(0)) * self.random


def in_blocks(f: LogDensity, parts: Parts) -> np.ndarray:
    """Return f(parts), from calls on blocks of one length, so that `f` compiles once."""
    count = len(parts[0])
    blocks = np.arange(count + -count % _POINTS).clip(max=count - 1).reshape(-1, _POINTS)
    return np.concatenate([f([x[rows] for x in parts]) for rows in blocks])[:count]


@jit(static_argnums=0)
def _from_raw(bijection: Bijection, raw: Array) -> tuple[Array, Array]:
    return bijection.to_value(raw), bijection.log_slopes(raw).reshape(len(raw), -1).sum(1)


def _nodes(f: LogDensity, maps: tuple, raw: Parts, log_volume: Any, random: bool) -> Nodes:
    """Return the nodes at these unconstrained points, each of which stands for that volume."""
    parts, slopes = zip(*jax.device_get(list(map(_from_raw, maps, raw))), strict=True)
    log_density = in_blocks(f, list(parts))
    # A formula may fail at the far ends of the floats. If it fails elsewhere, mass goes missing.
    mass = np.nan_to_num(np.exp(log_density + sum(slopes) + log_volume), posinf=0)
    log_density = np.where(np.isfinite(log_density), log_density, -np.inf)
    return Nodes(list(parts), log_density, mass, random)


def over_scalars(f: LogDensity, support: Interval, draws: Any) -> Nodes:
    return (_over_integers if support.integer else _over_interval)(f, support, draws)


def _over_interval(f: LogDensity, support: Interval, draws: Any) -> Nodes:
    """Integrate by Gauss-Legendre panels, which widen away from the mode and follow the draws."""
    bijection = between(float(support.low), float(support.high))
    reach = 1e30 if bijection is IDENTITY else 700.0
    steps = np.geomspace(1e-12, reach, _POINTS // 2)
    grid = np.r_[-steps[::-1], steps]
    for _ in range(3):
        x, slopes = jax.device_get(_from_raw(bijection, grid))
        best = np.nan_to_num(in_blocks(f, [x]) + slopes, nan=-np.inf, posinf=-np.inf).argmax()
        low, high = grid.take([best - 1, best + 1], mode="clip")
        mode, grid = grid[best], np.linspace(low, high, _POINTS)
    steps = np.geomspace(1e-12, reach, _GEOMETRIC)
    levels = np.linspace(0, 1, _POINTS // _GAUSS_NODES + 1 - 2 * _GEOMETRIC)
    seen = mode + levels if draws is None else np.nanquantile(_raw(bijection, draws), levels)
    edges = np.sort(np.nan_to_num(np.r_[mode - steps, seen, mode + steps])).clip(-reach, reach)
    nodes, weights = np.polynomial.legendre.leggauss(_GAUSS_NODES)
    half = np.diff(edges)[:, None] / 2
    raw = (edges[:-1, None] + half * (1 + nodes)).ravel()
    # Towards a lone upper end the values fall as the raw ones rise.
    order = slice(None, None, -1 if np.isinf(support.low) and np.isfinite(support.high) else 1)
    return _nodes(f, (bijection,), [raw[order]], np.log(half * weights).ravel()[order], False)


def _over_integers(f: LogDensity, support: Interval, draws: Any) -> Nodes:
    """Sum over every whole number near the mode, and further out in strides that grow."""
    steps = np.r_[0, np.geomspace(1, 1e15, _POINTS // 2 - 1).round()]
    grid = np.r_[-steps, steps] + (0 if draws is None else np.round(np.median(draws)))
    height = in_blocks(f, [grid])
    mode, half = grid[np.nan_to_num(height, nan=-np.inf).argmax()], _CHUNKS * _POINTS // 2
    strides = 2 * np.floor(np.geomspace(0.01, 1e10, half)) + 1
    edges = mode + 0.5 + np.r_[-np.cumsum(strides)[::-1], 0, np.cumsum(strides)]
    edges = edges.clip(float(support.low) - 0.5, float(support.high) + 0.5)
    centres = np.round((edges[:-1] + edges[1:]) / 2)
    return _nodes(f, (IDENTITY,), [centres], np.log(np.diff(edges)), False)


def over_arrays(f: LogDensity, supports: tuple, draws: list) -> Nodes:
    """Integrate by importance sampling, from Student t's of 1 and 20 df shaped like the draws."""
    maps, rng = tuple(support._bijection for support in supports), np.random.default_rng(0)
    seen = [_raw(bijection, x) for bijection, x in zip(maps, draws, strict=True)]
    flat = np.concatenate([x.reshape(len(x), -1) for x in seen], 1)
    flat = np.nan_to_num(flat.clip(*np.nanquantile(flat, [0.005, 0.995], 0)))
    size, dim = _CHUNKS * _POINTS, flat.shape[1]
    factor = np.linalg.cholesky(np.atleast_2d(np.cov(flat.T)))
    dfs = np.resize([1.0, 20.0], size)
    z = rng.standard_normal((size, dim)) / np.sqrt(rng.chisquare(dfs) / dfs)[:, None]

    def student(df: float) -> np.ndarray:
        peak = math.lgamma((df + dim) / 2) - math.lgamma(df / 2) - dim * math.log(df * math.pi) / 2
        return peak - (df + dim) / 2 * np.log1p((z * z).sum(1) / df)

    log_volume = np.log(factor.diagonal()).sum() - np.logaddexp(student(1), student(20))
    cuts = np.cumsum([x[0].size for x in seen])[:-1]
    pieces = np.split(flat.mean(0) + z @ factor.T, cuts, 1)
    raw = [r.reshape(size, *x.shape[1:]) for r, x in zip(pieces, seen, strict=True)]
    return _nodes(f, maps, raw, log_volume - math.log(size / 2), True)


def _raw(bijection: Bijection, x: np.ndarray) -> np.ndarray:
    """Return unconstrained points that the bijection maps to `x`."""
    if bijection is SPHERE:  # whose raw values have any length
        squares = np.random.default_rng(0).chisquare(x.shape[-1], (*x.shape[:-1], 1))
        return x * np.sqrt(squares / x.shape[-1])
    return np.asarray(to_raw(bijection, np.asarray(x, float)))
