"""The cdf of the difference, or of the lift, between two independent variables."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import astype, dtype_of
from prmljax.core.univariate import Univariate
from prmljax.data.inputs import common_shape
from prmljax.decisions.curves import (
    Cdf,
    are_tied,
    common_link,
    exact_cdf,
    expectation,
    require_continuous,
    rounded_ends,
)
from prmljax.decisions.fallback import Method, quick_or_exact
from prmljax.decisions.series import Series, has_series, series, tolerance
from prmljax.kernels.platforms import scan
from prmljax.numerics.elementary import divide, trailing
from prmljax.numerics.special.links import Link


class Contrast(enum.Enum):
    """The quantity whose cdf is taken."""

    ORDER = "the difference of the links"
    DIFFERENCE = "X − Y"
    LOG_RATIO = "ln(X / Y), for positive variables"
    LIFT = "(X − Y) / |Y|, for variables of either sign"


def read_pair(p: Univariate, q: Univariate) -> tuple[Univariate, Univariate]:
    """Check that both are continuous and that they broadcast, and return them in one dtype."""
    require_continuous("p", p)
    require_continuous("q", q)
    common_shape(p=p.batch_shape, q=q.batch_shape)
    dtype = max(dtype_of(p), dtype_of(q))
    return astype(p, dtype), astype(q, dtype)


def increment(contrast: Contrast, link: Link, s: Array, amount: Array) -> Array:
    """Return link(X) − link(Y) for the X at which the contrast is `amount`, if link(Y) is `s`."""
    if contrast is Contrast.DIFFERENCE:
        return link.added(s, amount)
    if contrast is Contrast.LOG_RATIO and link.scaled:
        return link.scaled(s, amount)
    return amount * abs(s) if contrast is Contrast.LIFT else amount


class Summary(NamedTuple):
    """A rough middle and width of a contrast, and which of its two variables is the narrower."""

    middle: Array
    width: Array
    x_is_narrower: Array


def summarise(
    contrast: Contrast, link: Link, x: tuple[Array, ...], y: tuple[Array, ...]
) -> Summary:
    """Return the summary of a contrast by the delta method.

    `x` and `y` each hold a centre, the offset of a middle value, and a width, on the link's scale.
    """
    (x_at, x_width), (y_at, y_width) = ((c + offset, width) for c, offset, width in (x, y))
    middle = (x[0] - y[0]) + (x[1] - y[1])
    if contrast is not Contrast.ORDER:
        x_width = link.distance(x_at - x_width / 2, x_width)
        y_width = link.distance(y_at - y_width / 2, y_width)
        middle = jnp.sign(middle) * link.distance(jnp.minimum(x_at, y_at), abs(middle))
    if contrast in (Contrast.LOG_RATIO, Contrast.LIFT):
        tiny = jnp.finfo(middle.dtype).tiny
        x_size, y_size = (abs(link.value(at)).clip(tiny) for at in (x_at, y_at))
        if contrast is Contrast.LOG_RATIO:
            x_width, y_width = (x_width / x_size).clip(max=x[2]), (y_width / y_size).clip(max=y[2])
            close = abs(middle) < y_size / 2
            middle = jnp.where(close, jnp.log1p(middle / y_size), jnp.log(x_size) - jnp.log(y_size))
        else:
            y_size = jnp.maximum(y_size, y_width)
            middle, x_width = middle / y_size, x_width / y_size
            y_width = y_width / y_size * (x_size / y_size)
    return Summary(middle, jnp.hypot(x_width, y_width), x_width < y_width)


def _middle_and_width(cdf: Cdf) -> tuple[Array, Array, Array]:
    """Return the centre, the median, and half the distance between the scores of about ±1."""
    half, step = len(cdf.cuts) // 2, round(len(cdf.cuts) / 10)
    width = (cdf.cuts[half + step] - cdf.cuts[half - step]) / 2
    return lax.stop_gradient(cdf.centre), cdf.cuts[half], width


def _stacked(p: Univariate, q: Univariate) -> Univariate | None:
    """Return both along a new first axis, or None unless they have one family and one shape."""
    layouts = [(jax.tree.structure(d), [x.shape for x in jax.tree.leaves(d)]) for d in (p, q)]
    return jax.tree.map(lambda *two: jnp.stack(two), p, q) if layouts[0] == layouts[1] else None


def _both_series(p: Univariate, q: Univariate) -> tuple[Series, Series]:
    """Return the series of both. If they are of one family, its code is compiled once."""
    if (two := _stacked(p, q)) is None:
        return series(p), series(q)
    both = scan(lambda _, d: (None, series(d)), None, two, unroll=2)[1]
    return Series(*(x[0] for x in both)), Series(*(x[1] for x in both))


def _exact_cdfs(p: Univariate, q: Univariate, link: Link) -> tuple[Cdf, Cdf, Callable]:
    """Return the cdfs of both, and a function from an offset of each to the two values.

    If they are of one family, that function compiles its code once.
    """
    if (two := _stacked(p, q)) is None:
        x, y = exact_cdf(p, link), exact_cdf(q, link)
        return x, y, lambda s, t: (x.tails(s)[0], y.tails(t)[0])
    both, axis = exact_cdf(two, link), -1 - len(p.batch_shape)
    x, y = (both._replace(centre=both.centre[i], cuts=both.cuts[:, i]) for i in (0, 1))
    return x, y, lambda *two: jnp.unstack(both.tails(jnp.stack(two, axis))[0], axis=axis)


def _baselines_for_lift(x: Cdf, y: Cdf, lift: Array) -> Array:
    """Return the offsets of Y, of either sign, from which this lift reaches each cut of X."""
    signs = trailing(jnp.array([1, -1], lift.dtype), lift.ndim + 1)
    gap, slope = x.cuts[:, None] + (x.centre - y.centre), signs * lift
    return jnp.nan_to_num(lax.collapse(divide(gap - slope * y.centre, 1 + slope), 0, 2))


def exact_pair(p: Univariate, q: Univariate, contrast: Contrast) -> tuple[Callable, Summary]:
    """Return the contrast's cdf, for amounts of shape (n, *batch), and its summary.

    `p` and `q` have that batch.
    """
    link = common_link(p, q)
    x, y, both_below = _exact_cdfs(p, q, link)
    rough = summarise(contrast, link, _middle_and_width(x), _middle_and_width(y))
    # The curve is followed by the offset of the narrower, as that of the wider may not resolve it.
    # A lift can reach one X from two values of Y, so there the curve is followed by Y.
    swap = rough.x_is_narrower & (contrast is not Contrast.LIFT)
    centre, other = jnp.where(swap, x.centre, y.centre), jnp.where(swap, y.centre, x.centre)

    def across(t: Array, start: Array, end: Array, amount: Array) -> Array:
        """Return the offset from the centre `end` that is `amount` past offset t from `start`."""
        return t + ((start - end) + increment(contrast, link, start + t, amount))

    def cuts(amount: Array) -> Array:
        x_cuts, y_cuts = x.cuts[:, None], y.cuts[:, None]
        if contrast is Contrast.LIFT:
            parts = [_baselines_for_lift(x, y, amount), y_cuts, -y.centre[None, None]]
        else:
            parts = [
                jnp.where(swap, x_cuts, across(x_cuts, x.centre, y.centre, -amount)),
                jnp.where(swap, across(y_cuts, y.centre, x.centre, amount), y_cuts),
            ]
        joined = jnp.concatenate([jnp.broadcast_to(c, (len(c), *amount.shape)) for c in parts])
        return joined.clip(*(jnp.where(swap, x.cuts[i], y.cuts[i]) for i in (0, -1)))

    def cdf(amount: Array) -> Array:
        signed = jnp.where(swap, -amount, amount)

        def curve(t: Array) -> tuple[Array, Array]:
            moved = across(t, centre, other, signed)
            f, g = both_below(
                jnp.where(swap, t, moved).clip(x.cuts[0], x.cuts[-1]),
                jnp.where(swap, moved, t).clip(y.cuts[0], y.cuts[-1]),
            )
            return jnp.where(swap, 1 - g, f), jnp.where(swap, f, g)

        return expectation(curve, cuts(amount), x.nodes, 2)

    return cdf, rough


def valid_pair(
    p: Univariate, q: Univariate, *others: Array
) -> tuple[Univariate, Univariate, Array]:
    """Return both in the batch that they and the `others` broadcast to, and which are valid."""
    shape = jnp.broadcast_shapes(p.batch_shape, q.batch_shape, *(x.shape for x in others))
    ok = jnp.broadcast_to(p._valid() & q._valid(), shape)
    p, q = p.broadcast_to(shape), q.broadcast_to(shape)
    if (ours := rounded_ends(p)) and (theirs := rounded_ends(q)):
        ok &= ~are_tied(ours, theirs)
    return p._masked(ok), q._masked(ok), ok


def quick_pair(p: Univariate, q: Univariate, contrast: Contrast) -> tuple[Callable, Summary, Array]:
    """Return what `exact_pair` does, from series, and whether those hold for each pair.

    The cdf is the mean of the wider one's cdf over the narrower. `cdf(amount)` takes every other
    node of that mean, and `cdf(amount, 1)` the rest, so their gap bounds the error of their
    average.
    """
    link, (x, y) = p._link_scale.link, _both_series(p, q)
    rough = summarise(contrast, link, x[:3], y[:3])
    swap, ok = rough.x_is_narrower, x.ok & y.ok
    if contrast is Contrast.LIFT:
        # Where both keep to one side of 0, a lift is a ratio, and X can be followed too.
        swap &= abs(x.below(-x.centre) + y.below(-y.centre) - 1) > 1 - tolerance(y.centre) / 4
    own, other = (jax.tree.map(partial(jnp.where, swap), *two) for two in ((x, y), (y, x)))
    count, gap = len(own.masses), own.centre - other.centre
    points, masses = (v.reshape(count // 2, 2, *ok.shape) for v in (own.points(count), own.masses))

    def cdf(amount: Array, half: Array | int = 0) -> Array:
        back = -amount
        if contrast is Contrast.LIFT:
            sign = jnp.sign(y.centre + y.middle)
            back = -amount / (1 + sign * amount).clip(1e-9)

        def add(total: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
            t, mass = node
            step = increment(contrast, link, own.centre + t, jnp.where(swap, back, amount))
            if contrast is Contrast.LIFT:
                step = jnp.where(swap, back * sign * (own.centre + t), step)
            return total + mass * other.below(t + (gap + step)), None

        nodes = points[:, half], masses[:, half]
        total = 2 * scan(add, jnp.zeros_like(amount), nodes, unroll=32)[0]
        return jnp.where(swap, 1 - total, total)

    return cdf, rough, ok


def from_both_halves(cdf: Callable, amount: Array, *others: Array) -> tuple[Array, ...]:
    """Return the cdf of `quick_pair` from all its nodes, and whether the two halves agree.

    `cdf(other, 1)` follows for each of the `others`, which have the shape of `amount`. They are all
    taken in one loop, so that the cdf is compiled once.
    """
    amounts = jnp.stack([amount, amount, *others])
    halves = np.array([0] + [1] * (len(amounts) - 1), np.int32)
    first, second, *rest = lax.map(lambda each: cdf(*each), (amounts, halves))
    return (first + second) / 2, (abs(first - second) < 2 * tolerance(amount)).all(0), *rest


def map_pairs(method: Method, p: Univariate, q: Univariate, *others: Array) -> Any:
    """Return the result of a method whose kernels take `p`, `q` and the `others`."""
    usable = p._link_scale.link is q._link_scale.link and has_series(p) and has_series(q)
    operands = [(d._padded(), d.batch_shape) for d in (p, q)] + [(x, x.shape) for x in others]
    separable = all(d._is_separable() for d in (p, q) if d.batch_shape)
    return quick_or_exact(method, *operands, usable=usable, separable=separable)
