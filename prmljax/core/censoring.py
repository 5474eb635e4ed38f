"""Maximum likelihood when some values are only known to exceed what was recorded.

A row that ended, an event, adds ln p(x) to the likelihood. A censored one adds ln P(X > x).
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.estimation import Estimate, Failure, with_frozen
from prmljax.core.likelihood import maximize_likelihood
from prmljax.data.averages import largest, means
from prmljax.data.constraints import binary
from prmljax.data.inputs import Frozen
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows, Schema
from prmljax.numerics.elementary import divide, mask_invalid, tree_where


@cache
def censored_schema(schema: Schema, searched: bool = False) -> Schema:
    """Return `schema` with the column `censored`.

    A row that is censored at the lower end of the support says nothing. It is skipped if the schema
    would refuse it, or if the estimate is `searched` for, as the tail may have no derivative there.
    """
    ((_, rule),) = schema.columns
    low = getattr(rule, "low", None)

    def idle(x: Any, censored: Any) -> Any:
        return (x == low) & (censored == 1)

    skips = low is not None and math.isfinite(low) and (searched or not rule.contains(low))
    return Schema((*schema.columns, ("censored", binary)), idle=idle if skips else None)


def by_event(rows: Rows, term: Callable[..., tuple]) -> Callable[..., tuple]:
    """Adapt `term(x, event, *table)` to these rows. `event` is 0 if censored, and else 1."""
    if len(rows.columns) == 1:
        return lambda x, *table: term(x, jnp.ones_like(x), *table)
    return lambda x, censored, *table: term(x, 1 - censored, *table)


class Events(NamedTuple):
    """The summary of each member's rows that decides whether its likelihood has a maximum."""

    weight: Array
    """The total weight of the rows."""
    share: Array
    """The share of that weight that is events."""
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


def _from_ratio(ridge: tuple[str, ...], d: Any) -> Any:
    """Return `d`, whose second field of the `_ridge` was held as a ratio to the first."""
    return replace(d, **{ridge[1]: getattr(d, ridge[0]) * getattr(d, ridge[1])}) if ridge else d


def _log_likelihood(ridge: tuple[str, ...], d: Any, x: Array, *rest: Array) -> Array:
    """Return a row's log-likelihood at (x − origin) / unit, divided by the share of events.

    The mean over the rows is then a mean for each event, and keeps its size however few they are.
    """
    (*censored, origin, unit, share), d = rest, _from_ratio(ridge, d)
    x, event = divide(x - origin, unit), censored[0] == 0 if censored else jnp.array(True)
    x, event = (jnp.broadcast_to(part, d.batch_shape) for part in (x, event))
    # The part that a row does not use may be infinite, so no derivative may pass through it.
    (first, at), (second, past) = (
        tree_where(used, (d, x), lax.stop_gradient((d, x))) for used in (event, ~event)
    )
    return divide(jnp.where(event, first.log_prob(at), second.log_sf(past)), share)


def _ridge(start: Any, frozen: Frozen) -> tuple[str, ...]:
    """Return the two fields that grow together as the family concentrates, if it has such.

    The likelihood has a narrow ridge that way, so the search holds the second as a ratio to the
    first. One coordinate then runs along the ridge.
    """
    powers = start._strengths[0] if start._strengths and not frozen else {}
    return tuple(powers) if list(powers.values()) == [1, 1] else ()


def maximize_censored(start: Any, rows: Rows, frozen: Frozen, events: Events) -> Estimate:
    """Return the estimate by Newton's method from `start`, whose free fields have no derivative.

    A family that says how it scales is fitted in the units of `start`, and about its location.
    Its second derivatives then stay in range, and a location far from 0 can take fine steps.
    """
    if ridge := _ridge(start, frozen):
        start = replace(start, **{ridge[1]: divide(*(getattr(start, k) for k in ridge[::-1]))})

    zero, one = jnp.zeros_like(events.share), jnp.ones_like(events.share)
    origin, unit, standard = zero, one, {}
    if start._scaled_by:
        name, power = start._scaled_by
        size, standard[name] = getattr(start, name), one
        unit = size if power > 0 else divide(1.0, size)
        if start._scale_of_loc is not None:
            origin, standard["loc"] = start.loc, zero

    # On the way to a spike, rounding would stop the search at a false maximum.
    can_spike = bool(start._strengths) and not frozen
    hopeless = (events.share == 0) | (events.tied & can_spike)
    first = mask_invalid(~hopeless, replace(start, **standard))
    table = origin, unit, lax.stop_gradient(events.share)
    found = maximize_likelihood(first, rows, frozen, partial(_log_likelihood, ridge), *table)
    d = mask_invalid(found.converged | ~events.tied, found.value)
    fields = {k: origin + unit * d.loc if k == "loc" else size * getattr(d, k) for k in standard}
    return found._replace(value=_from_ratio(ridge, replace(d, **fields)))


def censored_start(template: Any, rows: Rows, frozen: Frozen) -> Any:
    """Return a start for the search: the estimate that takes every row for an event.

    Many rows censored at one value can draw such an estimate into a spike, if it is searched for.
    Then the point that its own search starts from is taken, if that fits better.
    """
    d, rows = lax.stop_gradient((template, rows))
    plain = rows.recast(d._schema, rows.columns[0])
    if not d._is_searched:
        return with_frozen(template, frozen, d._estimate(plain, frozen).value)

    def scores(x: Array, censored: Array, *members: Any) -> tuple[Array, ...]:
        return tuple(jnp.where(censored > 0, d.log_sf(x), d.log_prob(x)) for d in members)

    first = d._start(plain, frozen)
    found = with_frozen(d, frozen, first._search(plain, frozen).value)
    own, other = means(rows, scores, found, first)[1]
    return with_frozen(
        template, frozen, tree_where(jnp.isfinite(own) & ~(other > own), found, first)
    )


def estimate_censored(template: Any, rows: Rows, frozen: Frozen) -> Estimate:
    """Return the family's censored estimate, with the cause to name where it is not valid."""
    events = Events.of(rows)
    found = template._estimate_censored(rows, frozen, events)
    cause = jnp.where(found.failure == Failure.START, Failure.START, Failure.RANGE)
    cause = jnp.where(events.tied, Failure.SPIKE, cause)
    failure = jnp.where(events.share == 0, Failure.NO_EVENTS, cause)
    value = mask_invalid(events.share > 0, found.value)
    return found._replace(value=value, weight=found.weight + 0 * events.weight, failure=failure)
