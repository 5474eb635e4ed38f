"""Maximum likelihood when some values are only known to exceed what was recorded.

A row that ended, an event, adds ln p(x) to the likelihood. A censored one adds ln P(X > x).
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.estimation import Estimate, Flaw, with_frozen
from prmljax.core.likelihood import first_guess, maximize_likelihood
from prmljax.data.averages import largest, means
from prmljax.data.constraints import binary
from prmljax.data.inputs import Frozen
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows, Schema
from prmljax.numerics.elementary import divide, mask_invalid, tree_where


@cache
def censored_schema(schema: Schema, searched: bool = False) -> Schema:
    """With the column `censored`.

    To exceed the lower end of the values says nothing. Such a row is skipped if the schema would
    refuse it, or if the estimate is `searched` for, as the tail may have no derivative there.
    """
    ((_, rule),) = schema.columns
    low = getattr(rule, "low", None)

    def idle(x: Any, censored: Any) -> Any:
        return (x == low) & (censored == 1)

    skips = low is not None and math.isfinite(low) and (searched or not rule.contains(low))
    return Schema((*schema.columns, ("censored", binary)), idle=idle if skips else None)


def by_event(rows: Rows, term: Callable[..., tuple]) -> Callable[..., tuple]:
    """`term(x, event, *table)` as a term of these rows. `event` is 0 if censored, and else 1."""
    if len(rows.columns) == 1:
        return lambda x, *table: term(x, jnp.ones_like(x), *table)
    return lambda x, censored, *table: term(x, 1 - censored, *table)


class Events(NamedTuple):
    """What decides whether the likelihood of each member has a maximum."""

    weight: Array
    """The total weight of the rows."""
    share: Array
    """The part of it that is events."""
    last: Array
    """The largest value, without a derivative."""
    tied: Array
    """Whether every event is at that value, so that a spike there explains all the rows."""

    @classmethod
    def of(cls, rows: Rows) -> "Events":
        def term(x: Array, event: Array, last: Array) -> tuple[Array, Array]:
            return event, jnp.where(x < last, event, 0)

        last = largest(rows)
        count, (share, earlier) = means(rows, by_event(rows, term), last)
        return cls(count, share, last, earlier == 0)


def _coupled(pair: tuple[str, ...], d: Any) -> Any:
    """`d`, whose second field of the pair was held as a multiple of the first."""
    return replace(d, **{pair[1]: getattr(d, pair[0]) * getattr(d, pair[1])}) if pair else d


def _log_likelihood(pair: tuple[str, ...], d: Any, x: Array, *rest: Array) -> Array:
    """Of (x − origin) / unit, over the share of events: a mean for each event, however few."""
    (*censored, origin, unit, share), d = rest, _coupled(pair, d)
    x, event = divide(x - origin, unit), censored[0] == 0 if censored else jnp.array(True)
    x, event = (jnp.broadcast_to(part, d.batch_shape) for part in (x, event))
    # The part that a row does not use may be infinite, so no derivative may pass through it.
    (first, at), (second, past) = (
        tree_where(used, (d, x), lax.stop_gradient((d, x))) for used in (event, ~event)
    )
    return divide(jnp.where(event, first.log_prob(at), second.log_sf(past)), share)


def maximize_censored(start: Any, rows: Rows, frozen: Frozen, events: Events) -> Estimate:
    """By Newton's method from `start`, whose free parameters have no derivative.

    A family that says how it scales is fitted in the units of `start`, and about its location.
    Its second derivatives then stay in range, and a location far from 0 can take fine steps.
    """
    strength = start._strengths[0] if start._strengths and not frozen else {}
    # Two fields that grow together make a narrow ridge, so one coordinate runs along it.
    pair = tuple(strength) if list(strength.values()) == [1, 1] else ()
    if pair:
        start = replace(start, **{pair[1]: divide(*(getattr(start, k) for k in pair[::-1]))})

    zero, one = jnp.zeros_like(events.share), jnp.ones_like(events.share)
    origin, unit, standard = zero, one, {}
    if start._scaled_by:
        name, power = start._scaled_by
        size, standard[name] = getattr(start, name), one
        unit = size if power > 0 else divide(1.0, size)
        if start._loc_scale is not None:
            origin, standard["loc"] = start.loc, zero

    # Towards a spike, rounding would stop the search at a false maximum.
    hopeless = (events.share == 0) | (events.tied & bool(strength))
    first = mask_invalid(~hopeless, replace(start, **standard))
    table = origin, unit, lax.stop_gradient(events.share)
    found = maximize_likelihood(first, rows, frozen, partial(_log_likelihood, pair), *table)
    d = mask_invalid(found.converged | ~events.tied, found.value)
    fields = {k: origin + unit * d.loc if k == "loc" else size * getattr(d, k) for k in standard}
    return found._replace(value=_coupled(pair, replace(d, **fields)))


def censored_start(template: Any, rows: Rows, frozen: Frozen) -> Any:
    """The estimate that takes every row for an event.

    Many rows censored at one value can draw an estimate that is searched for into a spike, so
    that one competes with the point that its search starts from.
    """
    d, rows = lax.stop_gradient((template, rows))
    plain = rows.recast(d._schema, rows.columns[0])
    start = with_frozen(d, frozen, d._estimate(plain, frozen).value)
    if d._is_searched:
        other = first_guess(d, plain, frozen)

        def scores(x: Array, censored: Array, *members: Any) -> tuple[Array, ...]:
            return tuple(jnp.where(censored > 0, d.log_sf(x), d.log_prob(x)) for d in members)

        own, theirs = means(rows, scores, start, other)[1]
        start = tree_where(jnp.isfinite(own) & ~(theirs > own), start, other)
    return with_frozen(template, frozen, start)


def estimate_censored(template: Any, rows: Rows, frozen: Frozen) -> Estimate:
    """The family's estimate, with the cause to name wherever that is not valid."""
    events = Events.of(rows)
    found = template._estimate_censored(rows, frozen, events)
    cause = jnp.where(events.tied, Flaw.SPIKE, Flaw.RANGE)
    flaw = jnp.where(events.share == 0, Flaw.NO_EVENTS, cause)
    value = mask_invalid(events.share > 0, found.value)
    return found._replace(value=value, weight=found.weight + 0 * events.weight, flaw=flaw)
