"""The estimator of a family that has none of its own: Newton's method on its raw parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import astype, dtype_of
from prmljax.core.density import parts_of, value_of, value_ranks
from prmljax.core.estimation import Estimate
from prmljax.core.flatten import Layout
from prmljax.data.averages import means
from prmljax.data.inputs import Frozen
from prmljax.data.pytree import assemble, replace, static_names
from prmljax.data.rows import Rows
from prmljax.data.weighted import imputed
from prmljax.numerics.elementary import mask_invalid, tree_where
from prmljax.numerics.linalg.derivatives import gradient_and_hessian
from prmljax.numerics.solvers.marquardt import Local, marquardt
from prmljax.numerics.special.bijections import Bijection

_SHORTFALL = 0.05  # nats that a search which can go no further may leave, over all the rows


def _free(d: Any, frozen: Frozen) -> dict[str, Bijection]:
    maps = {name: d._bijection(name) for name in d._constraints() if name not in frozen}
    return {name: bijection for name, bijection in maps.items() if bijection}


def initial_size(cls: Any, dtype: Any) -> int | None:
    """The length of the vectors that the `_initial` of a family of scalars gives, if any."""
    vectors = [name for name, rule in cls._constraints().items() if rule.ndim]
    rows = jax.ShapeDtypeStruct((8,), np.float32)
    start = jax.eval_shape(cls._initial, rows, rows) if vectors else None
    return None if start is None else getattr(start, vectors[0]).shape[-1]


def first_guess(template: Any, rows: Rows, frozen: Frozen) -> Any:
    """From `_initial` where that is valid, and otherwise the origin. Groups share their start."""
    free, batch, cls = _free(template, frozen), template.batch_shape, type(template)
    origin = {
        k: f.to_value(jnp.zeros_like(f.to_raw(getattr(template, k)))) for k, f in free.items()
    }
    weights = lax.stop_gradient(rows.frequencies())
    own = () if rows.ids is not None else batch
    lead, events = (len(weights), *own), parts_of(template, template.event_shape)
    columns = [jnp.broadcast_to(x, lead + e) for x, e in zip(rows.columns, events, strict=True)]
    columns, weights = imputed(lax.stop_gradient(columns), jnp.broadcast_to(weights, lead))
    initial = cls._initial
    for _ in own:
        initial = jax.vmap(initial, 1)
    start = initial(value_of(template, columns), weights)
    if start is None:
        return replace(template, **origin)
    if not isinstance(start, cls):
        raise TypeError(f"_initial must return a {cls.__name__}, not a {type(start).__name__}")
    start = astype(start, dtype_of(template)).broadcast_to(batch)
    guess = {name: getattr(start, name) for name in free}
    return replace(template, **tree_where(start._valid(), guess, origin))


def _log_density(d: Any, *x: Array) -> Array:
    return d.log_prob(value_of(d, x))


def maximize_likelihood(
    start: Any, rows: Rows, frozen: Frozen, of_row: Callable = _log_density, *table: Array
) -> Estimate:
    """The best member for the mean of `of_row(member, *columns, *table)`.

    Each row has a gradient and a Hessian of its own, so groups and weights need only sums.
    """
    free, rank, kind = _free(start, frozen), len(start.batch_shape), type(start)
    count = means(rows, lambda *_: ())[0]
    if not free:
        return Estimate(start, count)
    raw = [bijection.to_raw(getattr(start, name)) for name, bijection in free.items()]
    held = {name: getattr(start, name) for name in start._constraints() if name not in free}
    events = [x.shape[rank:] for x in held.values()]
    layout, static = Layout(tuple(x.shape[rank:] for x in raw)), static_names(kind)
    settings, parts = (
        {name: getattr(start, name) for name in static},
        len(rows.columns) + len(table),
    )
    value_rank = value_ranks(kind)[0]

    def member(point: Array, *others: Array) -> Any:
        pairs = zip(free.items(), layout.unflatten(point), strict=True)
        fields = {name: bijection.to_value(x) for (name, bijection), x in pairs}
        for name, x, event in zip(held, others, events, strict=True):
            fields[name] = jnp.broadcast_to(x, point.shape[:-1] + event)
        return assemble(kind, **fields, **settings)

    def term(*at: Array) -> tuple[Array, ...]:
        x, (point, *others) = at[:parts], at[parts:]
        lead = np.broadcast_shapes(x[0].shape[: x[0].ndim - value_rank], point.shape[:-1])

        def loss(point: Array) -> Array:
            return -of_row(member(point, *others), *x)

        point = jnp.broadcast_to(point, lead + point.shape[-1:])
        gradient, hessian = gradient_and_hessian(loss, point)
        return loss(point), gradient, hessian, abs(gradient)

    def local(point: Array, rows: Rows, table: tuple, *others: Array) -> Local:
        return Local(*means(rows, term, *table, point, *others)[1])

    point, at = marquardt(local, layout.flatten(raw), (rows, table, *held.values()))
    converged = at.is_minimum() | (at.gap() * jnp.maximum(count, 100) < _SHORTFALL)
    # If every row pulls one way, as when they are constant, the likelihood has no maximum.
    unbounded = ~converged & (abs(at.gradient) > 0.99 * at.spread).any(-1)
    lost = ~jnp.isfinite(at.loss)
    value = mask_invalid(~unbounded & ~lost, member(point, *held.values()))
    return Estimate(value, count, converged, lost=lost)
