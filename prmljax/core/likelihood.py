"""Maximum likelihood by Newton's method, for a family that has no estimator of its own."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import astype, dtype_of
from prmljax.core.density import parts_of, value_of, value_ranks
from prmljax.core.estimation import Estimate, Failure
from prmljax.core.flatten import Layout
from prmljax.core.panels import on_new_axis
from prmljax.data.averages import means
from prmljax.data.constraints import Interval
from prmljax.data.inputs import Frozen
from prmljax.data.pytree import assemble, replace, static_names
from prmljax.data.rows import Rows
from prmljax.data.weighted import imputed
from prmljax.numerics.elementary import mask_invalid, tree_where
from prmljax.numerics.linalg.derivatives import gradient_and_hessian
from prmljax.numerics.solvers.newton import MeanLoss, minimize_mean
from prmljax.numerics.special.bijections import IDENTITY, Bijection

_SHORTFALL = 0.05  # nats over all the rows, by which a search that can go no further may fall short
_PENALTY = 1 / 32  # nats a row; a third or three times as much does nearly as well
_POWERS = np.array([1, -1, 2, -2])  # of a scale, a rate, a variance and a precision
_PROBES: dict[Any, Any] = {(-math.inf, math.inf): (-0.7, 0.4, 1.3), (0, math.inf): (0.4, 0.9, 1.7)}
"""For the ends of a support, the values at which to compare two densities."""


def free_fields(d: Any, frozen: Frozen) -> dict[str, Bijection]:
    maps = {name: d._bijection(name) for name in d._constraints() if name not in frozen}
    return {name: bijection for name, bijection in maps.items() if bijection}


def initial_size(cls: Any) -> int | None:
    """Return the length of the vector parameters that `cls._initial` gives, or None."""
    vectors = [name for name, rule in cls._constraints().items() if rule.ndim]
    rows = jax.ShapeDtypeStruct((8,), np.float32)
    if not (vectors and cls._initial):
        return None
    return getattr(jax.eval_shape(cls._initial, rows, rows), vectors[0]).shape[-1]


def first_guess(template: Any, rows: Rows, frozen: Frozen) -> Any:
    """Return the start of the search: the family's `_initial`, or else raw parameters of 0.

    With groups, all start from one guess that is made from all the rows.
    """
    free, batch, cls = free_fields(template, frozen), template.batch_shape, type(template)
    origin = {
        k: f.to_value(jnp.zeros_like(f.to_raw(getattr(template, k)))) for k, f in free.items()
    }
    if cls._initial is None:
        return replace(template, **origin)
    weights = lax.stop_gradient(rows.frequencies())
    own = () if rows.ids is not None else batch
    lead, events = (len(weights), *own), parts_of(template, template.event_shape)
    columns = [jnp.broadcast_to(x, lead + e) for x, e in zip(rows.columns, events, strict=True)]
    columns, weights = imputed(lax.stop_gradient(columns), jnp.broadcast_to(weights, lead))
    initial = cls._initial
    for _ in own:
        initial = jax.vmap(initial, 1)
    start = initial(value_of(template, columns), weights)
    if not isinstance(start, cls):
        raise TypeError(f"_initial must return a {cls.__name__}, not a {type(start).__name__}")
    start = astype(start, dtype_of(template)).broadcast_to(batch)
    guess = {name: getattr(start, name) for name in free}
    return replace(template, **tree_where(start._valid(), guess, origin))


def _symmetries(log_prob: Callable, origin: Array, x: np.ndarray) -> tuple[Array, Array]:
    """Return which raw parameters, (*batch, P), are locations; and which power of a scale each is.

    A step of 1 in a location shifts the density by 1, whatever the other parameters are. A step of
    k ln 2 in the logarithm of a scale's k-th power makes it twice as wide.
    """
    axes = np.eye(origin.shape[-1])
    trials = [(0 * axes + 0.3, x), (axes + 0.3, x + 1), (0 * axes, x)]
    trials += [(k * math.log(2) * axes, 2 * x) for k in _POWERS]
    steps, values = (np.array(part, origin.dtype) for part in zip(*trials, strict=True))
    along_axes = jax.vmap(lambda step, x: log_prob(origin + step, x), (0, None), -1)
    found = jax.vmap(along_axes)(steps, values)  # (trials, values, *batch, P)
    misses = jnp.concatenate([found[1:2] - found[0], found[3:] + math.log(2) - found[2]])
    holds = abs(misses).max(1) < 1e-4
    return holds[0], jnp.where(holds[1:], on_new_axis(_POWERS, origin), 0).sum(0)


def scaled_to_rows(start: Any, rows: Rows, frozen: Frozen) -> Any:
    """Return `start`, a scalar at raw parameters of 0, with the rows' location and scale.

    Those are the mean and the mean deviation. The search then goes as it would in any other unit.
    A scale that is 0, or that would set a parameter beyond 1e±12 in float32, is not used.
    """
    support: Any = getattr(type(start), "support", None)
    ends = tuple(np.append(support.low, support.high)) if isinstance(support, Interval) else None
    if ends not in _PROBES or support.integer or not (free := free_fields(start, frozen)):
        return start
    d, rows = lax.stop_gradient((start, rows))
    point, held, build = as_vector(d, frozenset())
    origin, x = jnp.zeros_like(point), np.reshape(_PROBES[ends], (-1, *[1] * len(d.batch_shape)))
    is_loc, power = _symmetries(lambda raw, x: build(raw, *held).log_prob(x), origin, x)
    centre = origin[..., 0]
    if support.low < 0:
        centre = jnp.where(is_loc.any(-1), means(rows, lambda x: (x,))[1][0], 0)
    (size,) = means(rows, lambda x, centre: (abs(x - centre),), centre)[1]
    log_sizes = power * jnp.log(size)[..., None]
    # JAX's second derivative of a quotient forms the cube of the divisor, which must be a float.
    usable = (abs(log_sizes) < math.log(jnp.finfo(size.dtype).max) / 3).all(-1, keepdims=True)
    moved = build(jnp.where(is_loc, centre[..., None], jnp.where(usable, log_sizes, 0)), *held)
    return replace(start, **{name: getattr(moved, name) for name in free})


def _log_density(d: Any, *x: Array) -> Array:
    return d.log_prob(value_of(d, x))


def as_vector(start: Any, frozen: Frozen) -> tuple[Array, tuple[Array, ...], Callable[..., Any]]:
    """Return the free raw parameters as (*batch, P), the other fields, and `build(raw, *those)`."""
    free, rank, kind = free_fields(start, frozen), len(start.batch_shape), type(start)
    raw = [bijection.to_raw(getattr(start, name)) for name, bijection in free.items()]
    held = {name: getattr(start, name) for name in start._constraints() if name not in free}
    events = [x.shape[rank:] for x in held.values()]
    layout = Layout(tuple(x.shape[rank:] for x in raw))
    settings = {name: getattr(start, name) for name in static_names(kind)}

    def build(point: Array, *others: Array) -> Any:
        pairs = zip(free.items(), layout.unflatten(point), strict=True)
        fields = {name: bijection.to_value(x) for (name, bijection), x in pairs}
        for name, x, event in zip(held, others, events, strict=True):
            fields[name] = jnp.broadcast_to(x, point.shape[:-1] + event)
        return assemble(kind, **fields, **settings)

    return layout.flatten(raw), tuple(held.values()), build


def shape_penalty(d: Any, frozen: Frozen) -> np.ndarray:
    """Return a proximal penalty for each entry of `as_vector` that is a bounded scalar, (P,).

    From a start far from the data, a shape stands in for a location or a scale, and runs off to a
    limit of the family. There the likelihood is flat, and nothing else would bring it back.
    """
    free, rules, rank = free_fields(d, frozen), d._constraints(), len(d.batch_shape)
    events = (jax.eval_shape(f.to_raw, getattr(d, name)).shape[rank:] for name, f in free.items())
    bounded = [f is not IDENTITY and not rules[name].ndim for name, f in free.items()]
    return _PENALTY * np.repeat(bounded, Layout(tuple(events)).sizes)


def maximize_likelihood(
    start: Any,
    rows: Rows,
    frozen: Frozen,
    of_row: Callable = _log_density,
    *table: Array,
    penalty: np.ndarray | None = None,
) -> Estimate:
    """Return the distribution that maximises the mean of `of_row(d, *columns, *table)`.

    `table` holds arrays with an entry for each member. Each row gets a gradient and a Hessian of
    its own, so that groups and weights need only sums. `penalty` is as for `minimize_mean`.
    """
    count = means(lax.stop_gradient(rows), lambda *_: ())[0]
    if not free_fields(start, frozen):
        return Estimate(start, count)
    first, held, build = as_vector(start, frozen)
    parts, value_rank = len(rows.columns) + len(table), value_ranks(type(start))[0]

    def term(*at: Array) -> tuple[Array, ...]:
        x, (point, *others) = at[:parts], at[parts:]
        lead = np.broadcast_shapes(x[0].shape[: x[0].ndim - value_rank], point.shape[:-1])

        def loss(point: Array) -> Array:
            return -of_row(build(point, *others), *x)

        point = jnp.broadcast_to(point, lead + point.shape[-1:])
        gradient, hessian = gradient_and_hessian(loss, point)
        return loss(point), gradient, hessian, abs(gradient)

    def evaluate(point: Array, rows: Rows, table: tuple, *others: Array) -> MeanLoss:
        loss, gradient, hessian, spread = means(rows, term, *table, point, *others)[1]
        return MeanLoss(loss, gradient, hessian, spread, jnp.zeros_like(loss))

    point, at = minimize_mean(evaluate, first, (rows, table, *held), penalty)
    return estimate_at(build(point, *held), at, count)


def estimate_at(d: Any, at: MeanLoss, count: Array) -> Estimate:
    """Return the estimate of a search that has ended at `d`, on rows of this total weight."""
    converged = at.is_minimum() | (at.gap * jnp.maximum(count, 100) < _SHORTFALL)
    # Every row pulls one way if they are constant, or if the search has stuck far from them.
    unbounded = ~converged & (abs(at.gradient) > 0.99 * at.spread).any(-1)
    started = jnp.isfinite(at.loss)
    failure = jnp.where(started, Failure.SEARCH, Failure.START)
    return Estimate(mask_invalid(started & ~unbounded, d), count, converged, failure=failure)
