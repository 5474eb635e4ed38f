"""Expectation maximisation for mixtures (PRML 9.2)."""

import numbers
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.constraints import Each, nonnegative
from prmljax.core.estimation import Estimable, Frozen, schema_of
from prmljax.core.inputs import Numbers, as_array, check, check_key, is_traced, warn
from prmljax.core.iteration import iterate
from prmljax.core.result import Result
from prmljax.core.rows import Rows, Schema
from prmljax.core.verification import verify_rows
from prmljax.core.weighted import Weighted
from prmljax.distributions.independent import Independent
from prmljax.distributions.mixture import Mixture
from prmljax.distributions.seeding import Seeds, typical
from prmljax.distributions.von_mises import VonMises
from prmljax.numerics.elementary import trailing
from prmljax.numerics.fixed_point import choose, fixed_point, known_value
from prmljax.numerics.padding import padded_size
from prmljax.numerics.simplex import shares

_FLOOR = 1e-5  # the least scale of a component, over the typical spread of the data
_NEARLY_CONVERGED = 1e-6  # the gain for each row under which `Mixture.fit` does not warn


class _Data(NamedTuple):
    x: Any
    weights: Array
    """They sum to 1."""
    floor: Array
    real: Array | None
    """How many rows are real, if padding follows them."""


class _State(NamedTuple):
    mixture: Mixture
    collapsed: Array
    log_prob: Array
    responsibilities: Array


def _base(components: Any) -> Any:
    return _base(components.base) if isinstance(components, Independent) else components


def _with_base(components: Any, new: Estimable) -> Any:
    if isinstance(components, Independent):
        return components._replace(base=_with_base(components.base, new))
    return new


def _maximize(
    mixture: Mixture, data: _Data, responsibilities: Array, frozen: Frozen, warm: Any
) -> tuple[Mixture, Array]:
    """The M step, and which components have collapsed. One with no estimate stays as it was."""
    old, mass = _base(mixture.components), responsibilities * data.weights[:, None]
    own = frozen & old._constraints().keys()
    weights = mixture.weights if "weights" in frozen else shares(mass.sum(0))
    if "components" in frozen:
        return mixture._replace(weights=weights), jnp.zeros_like(weights, bool)
    columns = old._parts(mixture._beside(data.x))
    schema = schema_of(old.support) if len(columns) > 1 else old._schema
    schema = schema._replace(columns=schema.columns[: len(columns)], relation=None)
    rows = Rows(
        columns, trailing(mass, len(old.batch_shape) - 1), None, schema, False, None, data.real
    )
    new, collapsed = old._refit(rows, own, data.floor, warm)
    new = old._holding(own, new)
    usable = new._valid() & trailing(mass.sum(0) > 0, len(old.batch_shape) - 1)
    components = _with_base(mixture.components, choose(usable, new, old))
    collapsed = (collapsed | ~usable).reshape(len(weights), -1).any(1)
    return Mixture._of(weights=weights, components=components), collapsed


def _run(
    mixture: Mixture,
    first: Array | None,
    data: _Data,
    frozen: Frozen,
    steps: int,
    tol: Array,
    progress: bool,
) -> Result:
    """EM from the `first` responsibilities, or without them from the mixture.

    `value` is the mixture, and which of its components have collapsed. It has no derivative.
    """

    def step(old: _State, started: Array) -> tuple[_State, Array, Array]:
        def maximize(warm: Any) -> tuple[Mixture, Array]:
            return _maximize(old.mixture, data, old.responsibilities, frozen, warm)

        if first is None:
            found = lax.cond(started, lambda: maximize(np.True_), lambda: old[:2])
        else:
            found = maximize(started)
        new = _State(found[0], found[1] & started, *found[0]._posterior(data.x, data.real))
        # The gain is summed row by row. The change in the responsibilities is a lower bound on
        # it, which unlike the gain itself is not lost in the rounding of ln p(x).
        gain = (data.weights * (new.log_prob - old.log_prob)).sum()
        change = (jnp.sqrt(new.responsibilities) - jnp.sqrt(old.responsibilities)) ** 2
        gain = jnp.maximum(gain, (data.weights[:, None] * change).sum())
        return new, -(data.weights * new.log_prob).sum(), gain < tol

    unknown = jnp.zeros_like(data.weights)
    each = unknown[:, None] * mixture.weights if first is None else first
    start = _State(mixture, jnp.zeros_like(mixture.weights, bool), unknown, each)
    result = iterate(step, start, steps, progress, mixture._dtype)
    return result._replace(value=result.value[:2])


def _step(frozen: Frozen, mixture: Mixture, params: tuple[Mixture, _Data]) -> Mixture:
    given, data = params
    responsibilities = mixture._posterior(data.x)[1]
    own = frozen & _base(given.components)._constraints().keys()
    held = _base(given.components)._holding(own, _base(mixture.components))
    components = given.components if "components" in frozen else _with_base(given.components, held)
    start = given._replace(components=components)
    return _maximize(start, data, responsibilities, frozen, np.True_)[0]


def _differentiable(found: Mixture, given: Mixture, data: _Data, frozen: Frozen) -> Mixture:
    return fixed_point(partial(_step, frozen), found, (given, data))


def _loss(at: tuple[Mixture, _Data]) -> Array:
    mixture, data = at
    return -(data.weights * mixture._posterior(data.x)[0]).sum()


# The preparation and the seeds have programs of their own, which any number of components share.
@jax.jit
def _prepare(rows: Weighted) -> _Data:
    columns, weights, count = rows.screened()
    floor = _FLOOR * typical(columns[0], weights, count)[1]
    return _Data(columns if len(columns) > 1 else columns[0], weights / weights.sum(), floor, count)


@jax.jit(static_argnames=("frozen", "steps", "progress"))
def _em(
    mixture: Mixture, data: _Data, frozen: Frozen, steps: int, tol: Array, progress: bool
) -> tuple[Result, Array]:
    mixture = mixture._spoiled(mixture._valid())
    start, fixed = lax.stop_gradient((mixture, data))
    result = _run(start, None, fixed, frozen, steps, tol, progress)
    found, collapsed = result.value
    found = _differentiable(found, mixture, data, frozen)
    loss = known_value(_loss, result.loss, (found, data))
    return result._replace(value=found._spoiled(jnp.isfinite(loss)), loss=loss), collapsed


@jax.jit(static_argnames=("angles", "restarts", "capacity"))
def _seeded(
    data: _Data, key: Array, components: int, angles: bool, restarts: int, capacity: int
) -> Seeds:
    x, weights, _, count = lax.stop_gradient(data)
    parts = VonMises._point(x) if angles else jax.tree.leaves(x)
    features = jnp.concatenate([part.reshape(len(part), -1) for part in parts], 1)
    return Seeds.of(jax.random.split(key, restarts), features, weights, count, components, capacity)


@jax.jit(static_argnames=("frozen", "steps"))
def _restarted(
    template: Mixture, given: _Data, seeds: Seeds, frozen: Frozen, steps: int, tol: Array
) -> tuple[Result, Array]:
    blank, data = lax.stop_gradient((template, given))

    def run(number: Array) -> Result:
        first = seeds.responsibilities(number, len(blank.weights))
        return _run(blank, first, data, frozen, steps, tol, False)

    # One after another: side by side, all would take as many steps as the slowest.
    runs = lax.map(run, jnp.arange(len(seeds.centres), dtype=jnp.int32))
    # A collapsed run has the greatest likelihood, so it counts only if all have collapsed.
    best = jnp.lexsort((runs.loss, runs.value[1].any(1), jnp.isnan(runs.loss)))[0]
    result = jax.tree.map(lambda x: x[best], runs)
    found, collapsed = result.value
    found = _differentiable(found, template, given, frozen)._spoiled(jnp.isfinite(result.loss))
    return result._replace(value=found), collapsed


def _read(
    mixture: Mixture, x: Numbers, weights: Numbers, missing: str, tol: float, key: Any = None
) -> tuple[Mixture, _Data]:
    check("tol", as_array("tol", tol), nonnegative)
    mixture, table, frequencies = mixture._with_rows(x, weights, missing)
    if not is_traced(table.arrays):
        # An estimator may need more than the support: a Gamma has no estimate from a 0.
        base = _base(mixture.components)
        axes, rules = len(base.batch_shape) - 1, base._schema.columns[: len(table.columns)]
        schema = Schema(tuple((name, Each(rule, axes) if axes else rule) for name, rule in rules))
        verify_rows(replace(table, schema=schema))
        used = len(table) if frequencies is None else np.count_nonzero(frequencies)
        if used < len(mixture.weights):
            counts = f"{used} rows of positive weight for {len(mixture.weights)} components"
            raise ValueError(f"there are fewer rows than components: {counts}")
    return mixture, _prepare(Weighted.of(table, frequencies, mixture, key))


def _warn_if_collapsed(collapsed: Array) -> None:
    if not is_traced(collapsed) and np.asarray(collapsed).any():
        warn(
            f"component {', '.join(map(str, np.flatnonzero(collapsed)))} of the mixture has "
            "collapsed: its rows are too few, constant or collinear, as when it captures an "
            "outlier, so the likelihood has no finite maximum. Its spread is held at a floor. "
            "Remove such rows or columns, or use fewer components or a Student t."
        )


def _frozen_fields(base: Estimable, paths: Sequence[str]) -> Frozen:
    fields = set()
    for path in (paths,) if isinstance(paths, str) else paths:
        names = [name for name in path.split(".") if name != "base"]
        if names in (["weights"], ["components"]):
            fields.add(names[0])
        elif len(names) == 2 and names[0] == "components":
            fields.add(base._field_of(names[1]))
        else:
            raise ValueError(f"frozen takes paths like 'weights' or 'components.df', not {path!r}")
    return frozenset(fields)


def em(
    mixture: Mixture,
    x: Numbers,
    *,
    weights: Numbers = None,
    missing: str = "raise",
    steps: int = 500,
    tol: float = 1e-8,
    frozen: Sequence[str] = (),
    progress: bool = False,
) -> Result:
    """Improve a mixture by EM. The loss is the mean negative log-likelihood, and never rises.

    Args:
        mixture: The start. Its components are of a family that has `fit`, or `Independent` ones.
        x: The rows, `(N, *event)`.
        weights: A non-negative frequency for each row.
        missing: `"omit"` skips rows that hold a NaN. `"raise"` refuses them.
        steps: The most steps to take.
        tol: Stop once a step gains less than this for each row. With 0, every step is taken.
        frozen: Paths to hold fixed, such as `"weights"` or `"components.df"`.
        progress: Whether to show a progress bar.

    >>> start = pj.Mixture([0.5, 0.5], pj.Poisson([1.0, 5.0]))
    >>> pj.em(start, [1, 2, 3, 50, 70]).value.components.rate.round(2)
    Array([ 2., 60.], dtype=float32)
    """
    if not isinstance(mixture, Mixture):
        raise TypeError(f"mixture must be a Mixture, not {type(mixture).__name__}")
    base = _base(mixture.components)
    if not isinstance(base, Estimable):
        raise TypeError(f"{type(base).__name__} has no `fit`; use `pj.maximum_likelihood`")
    if mixture.batch_shape:
        raise ValueError(f"mixture has the batch shape {mixture.batch_shape}; use `jax.vmap`")
    held = _frozen_fields(base, frozen)
    result, collapsed = _em(*_read(mixture, x, weights, missing, tol), held, steps, tol, progress)
    if not is_traced(result.loss) and not np.isfinite(result.loss):
        raise ValueError("some row has probability 0 under every component, so EM cannot start")
    _warn_if_collapsed(collapsed)
    return result


def fit_mixture(
    family: Any,
    x: Numbers,
    weights: Numbers,
    missing: str,
    key: Array,
    fixed: dict[str, Numbers],
    num_components: int,
    restarts: int,
    steps: int,
    tol: float,
) -> Mixture:
    if not (isinstance(family, type) and issubclass(family, Estimable)):
        raise TypeError(f"family must be a class that has `fit`, such as pj.Normal, not {family!r}")
    for name, value in ("num_components", num_components), ("restarts", restarts), ("steps", steps):
        if not isinstance(value, numbers.Integral) or value < 1:
            raise ValueError(f"{name} must be a static, positive integer, but is {value}")
    if "total_count" in family._constraints() and "total_count" not in fixed:
        raise TypeError(f"a mixture of {family.__name__} needs total_count")
    check_key(key)
    base, frozen = family._template(x, fixed)
    shape = as_array("x", base._parts(x)[0]).shape
    if shape[0] < num_components:
        counts = f"{shape[0]} rows for {num_components} components"
        raise ValueError(f"there are fewer rows than components: {counts}")
    extra = shape[1 : len(shape) - family._rank]
    base = base.broadcast_to((num_components, *extra))
    components = Independent(base, len(extra)) if extra else base
    template = Mixture(np.full(num_components, 1 / num_components, base._dtype), components)
    template, data = _read(template, x, weights, missing, tol, key)
    capacity = max(padded_size(num_components, cheap=0), 8)
    seeds = _seeded(data, key, int(num_components), family is VonMises, int(restarts), capacity)
    result, collapsed = _restarted(template, data, seeds, frozen, int(steps), tol)
    _warn_if_collapsed(collapsed)
    if not is_traced(result):
        last = np.asarray(result.history)[: int(result.steps)][-11:]
        if not len(last):
            raise ValueError(f"the likelihood of x is 0 or overflows {base._dtype} at every start")
        if not result.converged and not last[0] - last[-1] < (len(last) - 1) * _NEARLY_CONVERGED:
            warn(
                f"EM has not converged in {int(result.steps)} steps; try more, or fewer components"
            )
    return result.value
