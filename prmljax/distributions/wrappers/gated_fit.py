"""Maximum likelihood for `ZeroInflated` and `Hurdle`, by the base family's own estimator.

The rows do not show how many zeros came from a base of counts. Given that number, the base is an
ordinary fit to the positive rows and those zeros, as in the M step of EM; and given the base, the
number is an expectation. So the maximum is at a root in one unknown, u: the logarithm of the base's
zeros for each positive row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import dtype_of
from prmljax.core.estimation import (
    Estimate,
    at_limit,
    has_fit,
    schema_of,
    table_for,
    template_for,
    with_frozen,
)
from prmljax.core.exponential_family import ExponentialFamily
from prmljax.core.fit import fit_table
from prmljax.core.registry import holds_user_code
from prmljax.data.averages import means
from prmljax.data.constraints import Interval, count, nonnegative
from prmljax.data.inputs import Frozen, Numbers, as_array
from prmljax.data.pytree import replace
from prmljax.data.rows import Rows, Schema
from prmljax.kernels import jit
from prmljax.numerics.elementary import epsilon, log, log1mexp, log_ratio, softplus, tree_where
from prmljax.numerics.reductions.sharding import Split
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import secant, with_slope

LIMITS = (
    "every row is 0, so the rows say nothing about the size of a positive value",
    at_limit("the positive counts fit best when the base has all its mass at 0"),
)
"""The warnings of a fit, which follow the base's own."""
_ONLY_ZEROS, _BASE_AT_ZERO = 1, 2


class Sample(NamedTuple):
    """The rows of a fit, with each member's total weight and its shares of zeros and the rest."""

    rows: Rows
    weight: Array
    zeros: Array
    positives: Array

    @classmethod
    def of(cls, rows: Rows) -> "Sample":
        def term(x: Array, *_: Array) -> tuple[Array, Array]:
            return (x == 0).astype(x.dtype), (x > 0).astype(x.dtype)

        weight, shares = means(rows, term)
        return cls(rows, weight, *shares)

    def positive_rows(self, schema: Schema) -> Rows:
        """Return the rows, with the weight 0 for each zero."""
        x = self.rows.columns[0]
        weights = jnp.where(x > 0, self.rows.frequencies(), 0)
        return replace(self.rows, columns=(x,), weights=weights, schema=schema)

    def with_zeros(self, u: Array) -> Rows:
        """Return the positive rows, after a row of 0 for each member, of eᵘ times their weight."""
        rows = self.positive_rows(schema_of(count))
        (x,), weights, ids = rows.columns, jnp.asarray(rows.weights), rows.ids
        added = jnp.exp(u) * self.weight * jnp.where(self.positives > 0, self.positives, 1)
        if ids is None:
            added, weights = added[None], jnp.broadcast_to(weights, (len(x), *added.shape))
        else:
            ids = jnp.concatenate([jnp.arange(len(added), dtype=ids.dtype), ids])
        x = jnp.concatenate([jnp.zeros((len(added), *x.shape[1:]), x.dtype), x])
        fields = {"weights": jnp.concatenate([added, weights]), "ids": ids, "split": Split()}
        real = None if rows.count is None else rows.count + len(added)
        return replace(rows, columns=(x,), count=real, **fields)


@jit(static_argnames="held")
def _fit_base(base: Any, rows: Rows, held: Frozen) -> Estimate:
    found = base._estimate(rows, held)
    return found._replace(value=with_frozen(base, held, found.value))


def log_chance_of_zero(base: Any) -> Array:
    """Return ln P(0) under a distribution of counts, with the digits of 1 − P(0) if that is tiny.

    The density of a mixture or a beta-binomial rounds those away, but its tail does not. A user's
    family may have no tail.
    """
    is_exact = isinstance(base, ExponentialFamily) or holds_user_code(base)
    return (base.log_prob if is_exact else base.log_cdf)(np.zeros((), dtype_of(base)))


def _log_zero(base: Any) -> Array:
    """Return ln P(0) under the base, kept off −inf and 0."""
    return log_chance_of_zero(base).clip(-1e4, -jnp.finfo(dtype_of(base)).tiny)


def _excess_if_unseen(u: Array, log_zero: Array, *_: Any) -> Array:
    """Return u less what the base expects, if nothing is known of its zeros.

    The difference is of the order of e⁻ᵘ for a large u, so it is scaled up there.
    """
    return (u - (log_zero - log1mexp(log_zero))) * (1 + jnp.exp(u))


def _excess_beside_gate(u: Array, log_zero: Array, sample: Sample, gate_logits: Array) -> Array:
    """Return u less what the base expects, if it shares the sample's zeros with a known gate."""
    return u - _observed_log_odds(sample) + softplus(gate_logits.clip(-1e4, 1e4) - log_zero)


def _observed_log_odds(sample: Sample) -> Array:
    """Return u if all the zeros are the base's, kept to where eᵘ is in range."""
    reach = -2 * math.log(epsilon(sample.zeros))
    return log_ratio(sample.zeros, sample.positives).clip(-reach, reach)


class _Equation(NamedTuple):
    """`miss(u, ln P(0), sample, *others)` = 0, for the base that fits best at u."""

    miss: Callable[..., Array]
    held: Frozen

    def excess(self, u: Array, base: Any, sample: Sample, *others: Array) -> Array:
        fitted = _fit_base(base, sample.with_zeros(u), self.held).value
        return self.miss(u, _log_zero(fitted), sample, *others)

    def root(self, start: Array, top: Array, *params: Any) -> Array:
        """Return a u up to `top` at which the likelihood has a maximum, with no derivative."""
        start, top, params = lax.stop_gradient((start, top, params))
        ends, tolerance = (_bottom(top), top), epsilon(top) ** 0.6
        return secant(lambda u: self.excess(u, *params), start, 1.0, ends, tolerance)

    def fit(self, u: Array, top: Array, base: Any, sample: Sample, *others: Array) -> Estimate:
        """Return the base's estimate at a `root`, with the derivatives of one."""
        at_end = ((u >= top) | (u <= _bottom(top))).astype(u.dtype)

        def residual(u: Array, at_end: Array, *params: Any) -> tuple[Array, Array]:
            value, slope = with_slope(lambda u: self.excess(u, *params), u)
            return jnp.where(at_end > 0, 0, value), jnp.where(at_end > 0, 1, slope)

        u = jnp.where(u >= top, top, implicit(residual, u, (at_end, base, sample, *others)))
        return _fit_base(base, sample.with_zeros(u), self.held)


def _bottom(like: Array) -> Array:
    """Return a u so low that the base's zeros have no effect."""
    return jnp.full_like(like, 2 * math.log(epsilon(like)))


def _combined(d: Any, sample: Sample, base: Estimate, logits: Array, limit: Array) -> Estimate:
    """Return the estimate of `d` with this base and gate. Its own `limit` overrides the base's."""
    some = sample.positives > 0
    limit = jnp.where(some, limit, _ONLY_ZEROS)
    return Estimate(
        replace(d, base=base.value, _gate_logits=logits),
        sample.weight + 0 * jnp.where(some, base.weight, 0),
        base.converged,
        jnp.where(limit > 0, limit + len(d.base._limits), base.limit),
        base.failure,
    )


def estimate_hurdle(d: Any, sample: Sample, frozen: Frozen, held: Frozen) -> Estimate:
    """Return the estimate of a `Hurdle`, whose base has the fields `held` fixed."""
    limit = jnp.zeros_like(sample.weight, jnp.int32)
    if d.support.integer:
        # Further out, the equation's two sides differ by less than their rounding.
        top = jnp.full_like(sample.weight, -0.6 * math.log(epsilon(sample.weight)))
        equation = _Equation(_excess_if_unseen, held)
        u = equation.root(0 * top, top, d.base, sample)
        found = equation.fit(u, top, d.base, sample)
        is_free = set(d.base._constraints()) - held
        limit = jnp.where((u >= top) & bool(is_free), _BASE_AT_ZERO, limit)
    else:
        found = _fit_base(d.base, sample.positive_rows(d.base._schema), held)
    found = found._replace(value=tree_where(sample.positives > 0, found.value, d.base))
    return _combined(d, sample, found, log_ratio(sample.zeros, sample.positives), limit)


def estimate_inflated(d: Any, sample: Sample, frozen: Frozen, held: Frozen) -> Estimate:
    """Return the estimate of a `ZeroInflated`, whose base has the fields `held` fixed."""
    top, no_limit = _observed_log_odds(sample), jnp.zeros_like(sample.weight, jnp.int32)
    if frozen:
        found = _base_for_gate(d, sample, top, held)
        return _combined(d, sample, found, d.gate_logits, no_limit)
    # With a free gate, this is a hurdle whose base may expect no more zeros than there are.
    equation = _Equation(_excess_if_unseen, held)
    u = equation.root(jnp.minimum(top, 0), top, d.base, sample)
    found = equation.fit(u, top, d.base, sample)
    log_zero = _log_zero(found.value)
    rare = sample.zeros < 0.5
    extra = jnp.where(
        rare, sample.zeros - jnp.exp(log_zero), -jnp.expm1(log_zero) - sample.positives
    )
    extra = jnp.where((u >= top) | (extra < 0), 0, extra)
    logits = jnp.where(sample.positives > 0, log(extra) - log(sample.positives), jnp.inf)
    return _combined(d, sample, found, logits, no_limit)


def _base_for_gate(d: Any, sample: Sample, top: Array, held: Frozen) -> Estimate:
    """Return the best base under a known gate.

    There may be two maxima, as the zeros are mostly the gate's or mostly the base's. So the search
    starts from each end.
    """
    equation, params = _Equation(_excess_beside_gate, held), (d.base, sample, d.gate_logits)
    fixed, rows = lax.stop_gradient((d, sample))

    def from_start(start: Array) -> tuple[Array, Array]:
        u = equation.root(start, top, *params)
        found = replace(fixed, base=_fit_base(fixed.base, rows.with_zeros(u), held).value)
        return u, means(rows.rows, lambda x, *rest: (rest[-1].log_prob(x),), found)[1][0]

    roots, scores = lax.map(from_start, lax.stop_gradient(jnp.stack([_bottom(top), top])))
    return equation.fit(jnp.where(scores[0] > scores[1], roots[0], roots[1]), top, *params)


@dataclass(frozen=True)
class _Estimator:
    """An estimator as `fit_table` calls it. Unlike partial functions, equal ones share a kernel."""

    held: Frozen

    def __call__(self, d: Any, rows: Rows, frozen: Frozen) -> Estimate:
        return d._estimate_parts(Sample.of(rows), frozen, self.held)


@cache
def _with_zero(schema: Schema) -> Schema:
    """Return a base's schema, with 0 in place of the lower end of its first column."""
    (name, rule), *others = schema.columns
    assert isinstance(rule, Interval)
    if rule.low != 0 or not rule.closed[0]:
        wider = Interval(0, rule.high, (True, rule.closed[1]), rule.integer)
        rule = wider if rule.integer or rule.high < math.inf else nonnegative
    return schema._replace(columns=((name, rule), *others))


def fit_gated(cls: Any, x: Numbers, family: Any, fixed: dict[str, Numbers], **options: Any) -> Any:
    """Return the fit of `cls` with a base of this family. `options` say how to read the rows."""
    if not has_fit(family):
        raise TypeError(
            f"family must be a class that has `fit`, such as pj.Poisson, not {family!r}"
        )
    gates = {name: fixed.pop(name, None) for name in ("gate", "gate_logits")}
    given = {name: value for name, value in gates.items() if value is not None}
    base, held = template_for(family, x, fixed)
    template = cls(base, **given or {"gate_logits": 0})
    schema = _with_zero(base._schema)
    totals = [fixed[name] for name, _ in schema.columns[1:]]
    if any(as_array("total_count", total).ndim for total in totals):
        raise ValueError(f"{cls.__name__}.fit needs total_count to be one number")
    table = table_for(template, (x, *totals), schema, **options)
    frozen = frozenset(("_gate", "_gate_logits") if given else ())
    return fit_table(template, table, frozen, _Estimator(held))
