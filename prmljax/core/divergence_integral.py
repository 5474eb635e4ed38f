"""KL(p ‖ q) = ∫ p r for two continuous scalars, where r = ln p − ln q, by adaptive quadrature.

The variables are those of `core.panels`: t stretches p's support over the line, and t = mode +
width × sinh u. Panels cover u as far as p r matters and floats can hold both densities. Beyond
that, the tails are taken to be power laws, which decides whether the integral diverges. Every step
adds to an estimate of the error, and the result is NaN unless that is small.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.centring import is_shift_equivariant
from prmljax.core.panels import Integrand, log_cosh, on_new_axis, panel_integrals, refined
from prmljax.core.registry import holds_user_code
from prmljax.data.pytree import replace
from prmljax.numerics.elementary import by_precision, epsilon, nan_unless

_DEPTH = 70.0  # nats below 1, where the panels end
_NEGLIGIBLE = -40.0  # ln(p r) at which a tail that does not diverge is left out


class _Pair(NamedTuple):
    """The integrand. Arrays of points are (..., *batch), and those of the two ends (2, *batch)."""

    own: Integrand
    q: Any

    def snapped(self, t: Array) -> Array:
        """Return the t of the float x that is nearest, or of the last one in the support."""
        stretch = lax.stop_gradient(self.own).stretch
        return stretch.of(stretch.value(t.clip(*self.own.limits))[0])

    def logs(self, t: Array) -> tuple[Array, Array]:
        """Return the log density of t under p, and r."""
        x, log_slope = self.own.stretch.value(t)
        log_p = self.own.d.log_prob(x)
        return log_p + log_slope, log_p - self.q.log_prob(x)

    def at(self, u: Array) -> tuple[Array, Array]:
        """Return the log density of u under p, and r."""
        log_p, ratio = self.logs(self.snapped(self.own.point(u)))
        return log_p + jnp.log(self.own.width) + log_cosh(u), ratio

    def u_of(self, t: Array) -> Array:
        largest = jnp.finfo(t.dtype).max / 16
        return jnp.arcsinh(((t - self.own.mode) / self.own.width).clip(-largest, largest))

    def landmarks(self, d: Any) -> Array:
        """Return the u of points near each peak of `d`, if it has several, and 0."""
        like = self.own.mode
        found = None if holds_user_code(d) else d._landmarks(like)
        if found is None:
            return jnp.zeros_like(like)[None]
        return jnp.nan_to_num(self.u_of(self.own.stretch.of(found).clip(*self.own.limits)))

    def reach(self, inner: Array) -> tuple[Array, Array]:
        """Return the last u on each side, from `inner` on, that the panels need; and the next."""
        steps = on_new_axis(np.linspace(0, 1, 65), inner)

        def zoom(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            inner, span = ends[0], ends[1] - ends[0]
            log_p, ratio = self.at(inner + steps * span)
            in_range = abs(ratio) < jnp.finfo(ratio.dtype).max / 1e4  # with room for derivatives
            alive = in_range & (log_p + jnp.log1p(abs(ratio)) > -_DEPTH)
            last = jnp.where(alive, steps, 0).max(0)
            return inner + last * span, inner + jnp.minimum(last + steps[1], 1) * span

        ends = inner, self.u_of(self.own.limits)
        return lax.fori_loop(0, by_precision(inner, 4, 8), zoom, ends)

    def integrals(self, edges: Array) -> tuple[Array, Array]:
        """Return ∫ p, ∫ p r and a flag for q = 0 on each panel, (3, panels, *batch); and errors."""

        def terms(u: Array) -> Array:
            log_p, ratio = self.at(u)
            root = jnp.exp(log_p / 2)  # p alone may underflow where p r does not
            lacking = ratio == jnp.inf
            ratio = jnp.where(lacking | (log_p == -jnp.inf), 0, ratio)
            return jnp.stack([root * root, root * (root * ratio), lacking.astype(u.dtype)])

        sums, errors = panel_integrals(terms, edges[:-1], edges[1:], (3,))
        return sums, errors[0] + errors[1]


class _Remainder(NamedTuple):
    """What lies beyond each end of the panels, (2, *batch)."""

    mass: Array
    value: Array
    error: Array
    diverges: Array


def _slope_and_bend(v: Array, y: Array) -> tuple[Array, Array]:
    """Return the first two derivatives of y, near the first of three points."""
    first, second = (y[:-1] - y[1:]) / (v[:-1] - v[1:])
    return first, 2 * (first - second) / (v[0] - v[2])


def _diverges(v: Array, height: Array, noise: Array) -> Array:
    """Return whether ∫ exp(height) dv, continued as a parabola, is infinite or overflows."""
    slope, bend = _slope_and_bend(v, height)
    step, most = v[0] - v[1], math.log(jnp.finfo(v.dtype).max)
    never_falls = (bend * step**2 > -4 * noise) | (height[0] - slope**2 / (2 * bend) > most)
    return (slope * step > -noise) & never_falls


def _remainder(pair: _Pair, last: Array, beyond: Array) -> _Remainder:
    """Continue the integrand from three points before the `last` u of each side.

    In v, the logarithm of the distance from an end or from the mode, a power law's log density is
    a straight line. Then r is straight too, if q is another power law, or else ln r is.
    """
    own, parts = pair.own, on_new_axis(np.array([1, 0.875, 0.75]), last)
    in_logs = jnp.isfinite(own.stretch.low) | jnp.isfinite(own.stretch.high)
    t = own.mode + parts * (own.point(last).clip(*own.limits) - own.mode)
    t = jnp.where(in_logs, t, own.point(parts * last))
    t = pair.snapped(jnp.concatenate([t, own.point(beyond)[None]]))
    log_p, ratio = pair.logs(t)
    p_ends, q_ends = ~(log_p[3] > -jnp.inf), (ratio[3] == jnp.inf) & (ratio[0] < 1e6)
    v = abs(t[:3] - own.mode)
    v, log_p = jnp.where(in_logs, v, jnp.log(v)), log_p[:3] + jnp.where(in_logs, 0, jnp.log(v))
    ratio = ratio[:3]

    steep = (ratio[2] > 1) & (ratio[0] > math.e * ratio[2])
    log_factor = jnp.log(jnp.where(steep, ratio, 1))
    height, factor = log_p + log_factor, jnp.where(steep, 1, ratio)
    noise = 8 * epsilon(v) * (1 + abs(log_p[0]) + log_factor[0])
    diverges = (steep & _diverges(v, height, noise)) | (q_ends & (log_p[0] > -7))

    counts = ~p_ends & ~(height[0] + jnp.log1p(abs(factor[0])) < _NEGLIGIBLE)
    curves = (jnp.where(counts, y, -parts) for y in (log_p, height, factor))
    found = _under_lines(jnp.where(counts, v, parts), *curves)
    mass, value, error = (jnp.where(counts, x, 0) for x in found)
    return _Remainder(mass, value, error, diverges)


def _under_lines(v: Array, log_p: Array, height: Array, factor: Array) -> tuple[Array, ...]:
    """Return ∫ exp(log_p) and ∫ exp(height) × factor from v[0] on, for straight lines; and errors.

    The error is what the three curves' bends would add.
    """
    (own, own_bend), (slope, bend), (rise, turn) = (
        _slope_and_bend(v, y) for y in (log_p, height, factor)
    )
    mass, area = -jnp.exp(log_p[0]) / own, -jnp.exp(height[0]) / slope
    bends = abs(turn) + abs(bend) * (abs(factor[0]) + 3 * abs(rise / slope))
    error = mass * abs(own_bend) / own**2 + area * bends / slope**2
    return (
        mass,
        area * (factor[0] - rise / slope),
        jnp.where((own < 0) & (slope < 0), error, jnp.inf),
    )


def _about_common_origin(p: Any, q: Any) -> tuple[Any, Any]:
    """Return two location families moved so that p is at 0, where floats lie densest."""
    if not (is_shift_equivariant(p, frozenset()) and is_shift_equivariant(q, frozenset())):
        return p, q
    return replace(p, loc=jnp.zeros_like(p.loc)), replace(q, loc=q.loc - p.loc)


def integrated_divergence(p: Any, q: Any) -> Array:
    """Return KL(p ‖ q): inf if it diverges, and NaN if the quadrature has not converged."""
    batch = np.broadcast_shapes(p.batch_shape, q.batch_shape)
    p, q = _about_common_origin(p.broadcast_to(batch), q.broadcast_to(batch))
    pair = _Pair(Integrand.of(p), q)
    fixed = lax.stop_gradient(pair)
    own, theirs = fixed.landmarks(fixed.own.d), fixed.landmarks(fixed.q)
    last, beyond = fixed.reach(jnp.stack([own.min(0).clip(max=0), own.max(0).clip(0)]))
    cuts = jnp.concatenate([own, theirs]).clip(*last)
    edges = refined(lambda edges: fixed.integrals(edges)[1], last[0], last[1], cuts)

    sums, errors = pair.integrals(edges)
    rest = _remainder(pair, last, beyond)
    total = sums[0].sum(0) + rest.mass.sum(0)
    value = (sums[1].sum(0) + rest.value.sum(0)) / total
    # The mass is 1 whatever the parameters are, so this takes only error out of the derivatives.
    value -= jnp.log(total / lax.stop_gradient(total))
    error = errors.sum(0) + rest.error.sum(0) + abs(total - 1)
    absolute, relative = by_precision(value, (1e-4, 1e-3), (1e-7, 1e-5))
    value = nan_unless(error <= absolute + relative * value, value)
    value -= lax.stop_gradient(jnp.minimum(value, 0))

    outside = (p.support.low < q.support.low) | (p.support.high > q.support.high)
    return jnp.where(outside | (sums[2] > 0).any(0) | rest.diverges.any(0), jnp.inf, value)
