"""Tails and moments of a continuous scalar, by adaptive quadrature of its density.

Two changes of variable make the integrand easy. The support is mapped onto the whole line, t, by a
`Stretch`. Then t = mode + width × sinh u, so that even heavy tails are short in u. Gauss-Legendre
panels cover all of u that has any mass, and those with the largest errors are split. The panels'
edges have no derivative; the density on them does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import dtype_of
from prmljax.kernels import broadcasting, jit
from prmljax.numerics.elementary import (
    by_precision,
    computed_once,
    log,
    nan_unless,
    softplus,
    trailing,
)
from prmljax.numerics.solvers.quadrature import legendre
from prmljax.numerics.solvers.roots import with_slope
from prmljax.numerics.special.links import Stretch
from prmljax.numerics.special.tails import Tails

_DEPTH = 70.0  # nats below the peak, where the panels end
_FAR = 1e-12  # a tail below this is integrated by itself
_PANELS, _SPLIT, _PIECES = 32, 2, 8  # on each side; split in each round; that each then gives
_MISSED = 2e-3  # of the mass, beyond which there is no answer


def on_new_axis(x: np.ndarray, like: Array) -> Array:
    """Return constants on a new first axis, to broadcast against `like`."""
    return trailing(jnp.asarray(x, like.dtype), like.ndim)


def log_cosh(u: Array) -> Array:
    return abs(u) + softplus(-2 * abs(u)) - float(np.log(2))


def panel_integrals(
    f: Callable[[Array], Array], start: Array, end: Array, lead: tuple[int, ...] = ()
) -> tuple[Array, Array]:
    """Return ∫ f over each panel, and a measure of its error. `f` may add the axes `lead`.

    That measure is the size of the last two terms of the integrand's Legendre series.
    """
    nodes, weights = legendre(by_precision(start, 8, 16)).T
    highest = np.polynomial.legendre.legvander(2 * nodes - 1, len(nodes) - 1)[:, -2:].T
    rule = jnp.asarray(np.c_[nodes, weights, *(weights * highest)], start.dtype)

    def add(sums: Array, row: Array) -> tuple[Array, None]:
        value = f(start + row[0] * (end - start))
        return sums + trailing(row[1:], value.ndim) * value, None

    sums = lax.scan(add, jnp.zeros((3, *lead, *start.shape), start.dtype), rule)[0] * (end - start)
    return sums[0], abs(sums[1:]).sum(0)


def refined(
    errors_of: Callable[[Array], Array], low: Array, high: Array, cuts: Array | None = None
) -> Array:
    """Return rising edges from `low` < 0 to `high` > 0, which include the `cuts`.

    The panels start even on each side of 0. Each round splits those with most `errors_of(edges)`.
    """
    rounds, added = by_precision(low, 5, 12), _SPLIT * (_PIECES - 1)
    levels = on_new_axis(np.r_[np.linspace(-1, 1, 2 * _PANELS + 1), np.ones(rounds * added)], low)
    pieces = on_new_axis(np.arange(1, _PIECES) / _PIECES, low[None])

    def split(_: int, edges: Array) -> Array:
        """Split the worst panels. The new edges replace spare copies of the last one."""
        worst = jnp.moveaxis(lax.top_k(jnp.moveaxis(errors_of(edges), 0, -1), _SPLIT)[1], -1, 0)
        start, end = (jnp.take_along_axis(x, worst, 0) for x in (edges[:-1], edges[1:]))
        new = lax.collapse(start + pieces * (end - start), 0, 2)
        return jnp.sort(jnp.concatenate([edges[:-added], new]), 0)

    edges = levels * jnp.where(levels < 0, -low, high)
    edges = edges if cuts is None else jnp.sort(jnp.concatenate([edges, cuts]), 0)
    return lax.fori_loop(0, rounds, split, edges)


def _stretch(d: Any) -> Stretch:
    return Stretch(d.support.low, d.support.high)


@jit
def _log_density(d: Any, t: Array) -> Array:
    """Return the log density of t, and −inf where the family's formula fails."""
    x, log_slope = _stretch(d).value(t)
    value = d._log_prob(x) + log_slope
    return jnp.where(jnp.isfinite(value), value, -jnp.inf)


@eqx.filter_custom_jvp
def _safe_log_density(d: Any, t: Array, mode: Array) -> Array:
    """Return `_log_density`, with no NaN in the derivative where it is −inf."""
    return _log_density(d, t)


def _away_from_zeros(d: Any, t: Array, mode: Array) -> Array:
    """Return the same by evaluating it twice, the second time at the mode where it was −inf."""
    good = _log_density(*lax.stop_gradient((d, t))) > -jnp.inf
    return jnp.where(good, _log_density(d, jnp.where(good, t, mode)), -jnp.inf)


_safe_log_density.def_jvp(broadcasting(partial(eqx.filter_jvp, _away_from_zeros)))


def _decay_rates(d: Any, limits: Array, mode: Array) -> Array:
    """Return how fast the log density of t falls at each of the two limits, or 0."""
    fixed = _stretch(lax.stop_gradient(d))
    inner = fixed.of(fixed.value(limits * 0.75)[0])
    last, before = _safe_log_density(d, jnp.stack([limits, inner]), mode)
    falls = (last > -jnp.inf) & (before > last)
    return (jnp.where(falls, before, 0) - jnp.where(falls, last, 0)) / abs(limits - inner)


def _peak(d: Any, limits: Array) -> Array:
    """Return the mode of t: the best of a geometric grid, and then of finer grids around it."""

    def best(grid: Array) -> tuple[Array, Array]:
        index = _log_density(d, grid).argmax(0, keepdims=True)
        near = (index + trailing(jnp.arange(-1, 2, dtype=index.dtype), grid.ndim - 1)).clip(0)
        below, at, above = jnp.take_along_axis(grid, near, 0, mode="clip")
        return at, jnp.maximum(at - below, above - at)

    def zoom(_: int, found: tuple[Array, Array]) -> tuple[Array, Array]:
        at, reach = found
        return best((at + reach * on_new_axis(np.linspace(-1, 1, 33), at)).clip(*limits))

    sizes = np.r_[np.geomspace(1e-30, 1e-3, 63), np.geomspace(2e-3, 1e4, 384), 10.0 ** np.r_[5:38]]
    grid = on_new_axis(np.r_[-sizes[::-1], 0, sizes], limits[0]).clip(*limits)
    return lax.fori_loop(0, by_precision(limits, 7, 14), zoom, best(grid))[0]


class Integrand(NamedTuple):
    """The density of u, relative to its value at the mode."""

    d: Any
    limits: Array
    """(2, *batch): the least and the greatest t whose x the floats can tell from an end."""
    rates: Array
    """(2, *batch): the `_decay_rates` at those limits."""
    mode: Array
    top: Array
    """The log density of t at its mode."""
    width: Array
    """The distance in t over which the log density falls by about 1."""

    @classmethod
    def of(cls, d: Any) -> Self:
        fixed = lax.stop_gradient(d)
        limits = _stretch(fixed).limits(jnp.zeros(d.batch_shape, dtype_of(d)))
        mode = _peak(fixed, limits)
        sides, top = on_new_axis(np.array([-1, 1]), mode), _log_density(fixed, mode)

        def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bounds[0] + bounds[1]) / 2
            t = mode + sides * jnp.exp(middle)
            high = ((_log_density(fixed, t) > top - 1) & (t > limits[0]) & (t < limits[1])).any(0)
            return jnp.where(high, middle, bounds[0]), jnp.where(high, bounds[1], middle)

        bounds = jnp.full_like(mode, -80), jnp.full_like(mode, 80)
        width = jnp.exp(lax.fori_loop(0, 9, halve, bounds)[1])
        return cls(d, limits, _decay_rates(d, limits, mode), mode, top, width)

    @property
    def stretch(self) -> Stretch:
        return _stretch(self.d)

    def point(self, u: Array) -> Array:
        """Return the t at u."""
        largest = jnp.finfo(u.dtype).max / 4
        return self.mode + (self.width * jnp.sinh(u.clip(-87, 87))).clip(-largest, largest)

    def log_density(self, u: Array) -> Array:
        """Return the log density at u. Past the limits it goes on as a straight line in t."""
        t = self.point(u)
        inner = t.clip(*self.limits)
        rate = jnp.where(t == inner, 1, jnp.where(t < inner, self.rates[0], self.rates[1]))
        fall = jnp.where(rate > 0, abs(t - inner) * rate, jnp.inf)
        height = _safe_log_density(self.d, inner, self.mode)
        return (height - self.top) - fall + log_cosh(u)

    def integrals(self, start: Array, end: Array, factor: Any = jnp.ones_like) -> tuple[Array, ...]:
        """Return `panel_integrals` of the density times factor(u)."""
        return panel_integrals(lambda u: jnp.exp(self.log_density(u)) * factor(u), start, end)

    def edges(self) -> Array:
        """Return the rising edges of the panels, (panels + 1, *batch)."""
        steps = on_new_axis(np.linspace(0, 1, 129), self.limits)

        def shorten(_: int, ends: Array) -> Array:
            alive = self.log_density(steps * ends) > -_DEPTH
            return ends * (jnp.where(alive, steps, 0).max(0) + steps[1])

        ends = jnp.broadcast_to(on_new_axis(np.array([-86, 86]), self.mode), self.limits.shape)
        low, high = lax.fori_loop(0, 3, shorten, ends)
        return refined(lambda edges: self.integrals(edges[:-1], edges[1:])[1], low, high)

    def log_beyond(self, u: Array) -> Array:
        """Return the log mass further out than a u in a far tail, by Gauss-Laguerre."""
        integrand, at = lax.stop_gradient((self, u))
        rate = computed_once(-with_slope(integrand.log_density, at)[1])
        falls = (rate * at > 0) & jnp.isfinite(rate)
        rate = jnp.where(falls, rate, 1)
        nodes, weights = np.polynomial.laguerre.laggauss(by_precision(u, 6, 16))
        heights = self.log_density(u + on_new_axis(nodes, u) / rate)
        terms = computed_once(heights + on_new_axis(nodes + np.log(weights), u))
        falls &= terms[0] > -jnp.inf
        total = jax.nn.logsumexp(jnp.where(falls, terms, 0), 0)
        return jnp.where(falls, total - jnp.log(abs(rate)), -jnp.inf)


class Panels(NamedTuple):
    """A distribution's mass in each panel. It is NaN where the panels do not hold all of it."""

    integrand: Integrand
    edges: Array
    masses: Array

    @classmethod
    def of(cls, d: Any) -> Self:
        integrand = Integrand.of(d)
        edges = lax.stop_gradient(integrand).edges()
        masses, errors = integrand.integrals(edges[:-1], edges[1:])
        log_total = jnp.log(masses.sum(0) * integrand.width) + integrand.top
        # A formula whose terms cancel is rough, and its normaliser is off by far more.
        slack = _MISSED + 500 * errors.sum(0) / masses.sum(0)
        return cls(integrand, edges, nan_unless(abs(log_total) < slack, masses))

    def tails(self, x: Array) -> Tails:
        """Return the tails at values in the support."""
        integrand = self.integrand
        stretch, mode, width = integrand.stretch, integrand.mode, integrand.width
        x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, mode.shape))
        first, last = x <= stretch.low, x >= stretch.high
        t = stretch.of(jnp.where(first | last, lax.stop_gradient(stretch.value(mode)[0]), x))
        largest = jnp.finfo(x.dtype).max / 4
        u = jnp.arcsinh(((t - mode) / width).clip(-largest, largest))
        inner = u.clip(self.edges[0], self.edges[-1])

        def add(state: tuple, panel: tuple) -> tuple[tuple, None]:
            (below, above, left, right), (start, end, mass) = state, panel
            holds = (start <= inner) & (inner < end)
            below += jnp.where(end <= inner, mass, 0)
            above += jnp.where(start > inner, mass, 0)
            return (below, above, jnp.where(holds, start, left), jnp.where(holds, end, right)), None

        state = jnp.zeros_like(u), jnp.zeros_like(u), inner, inner
        panels = self.edges[:-1], self.edges[1:], self.masses
        below, above, left, right = lax.scan(add, state, panels)[0]
        parts = integrand.integrals(jnp.stack([left, inner]), jnp.stack([inner, right]))[0]
        below, above, total = below + parts[0], above + parts[1], self.masses.sum(0)
        near = jnp.where(below < above, below, above)
        far = near < _FAR * total
        beyond = integrand.log_beyond(jnp.where(far, u, 1))
        log_near = jnp.where(far, beyond, log(jnp.where(far, 1, near))) - jnp.log(total)
        tails = Tails(log_near, below < above).fixed(first, last)
        return tails._replace(log_hazard=integrand.d._log_prob(x) - log_near)

    def moments(self) -> tuple[Array, Array]:
        """Return the mean and the variance; NaN if the integral has not died out at the ends."""
        integrand, edges, total = self.integrand, self.edges, self.masses.sum(0)

        def value(u: Array) -> Array:
            return integrand.stretch.value(integrand.point(u).clip(*integrand.limits))[0]

        def moment(centre: Array, power: int) -> Array:
            def factor(u: Array) -> Array:
                return (value(u) - centre) ** power

            parts = integrand.integrals(edges[:-1], edges[1:], factor)[0]
            outer = (edges[:-1] < 0.97 * edges[0]) | (edges[1:] > 0.97 * edges[-1])
            settled = jnp.where(outer, abs(parts), 0).sum(0) <= 1e-4 * abs(parts).sum(0)
            return nan_unless(settled, parts.sum(0) / total)

        centre = value(jnp.zeros_like(total))
        mean = centre + moment(centre, 1)
        return mean, moment(mean, 2)
