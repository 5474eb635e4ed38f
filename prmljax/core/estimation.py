"""What an estimator is given and what it returns: a template, a table of rows, an `Estimate`."""

import enum
import inspect
from functools import cache
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import astype, dtype_of, from_keywords, keywords_of
from prmljax.core.density import parts_of, value_ranks
from prmljax.core.registry import is_builtin
from prmljax.data.constraints import Constraint
from prmljax.data.inputs import Frozen, Numbers, Shape, as_array, float_dtype
from prmljax.data.pytree import field_names, replace, static_names
from prmljax.data.rows import Schema
from prmljax.data.table import Table
from prmljax.kernels import evaluate
from prmljax.numerics.elementary import epsilon, nan_unless

T = TypeVar("T")


class Failure(enum.IntEnum):
    """Why some rows may have no estimate. `core.fit` has the messages."""

    DEGENERATE = 0
    NO_EVENTS = 1
    SPIKE = 2
    RANGE = 3
    ROUNDING = 4
    SEARCH = 5
    START = 6


class Estimate(NamedTuple):
    """What an estimator returns. Each field has the batch's shape, or broadcasts to it."""

    value: Any
    """The fitted distribution."""
    weight: Array
    """The rows' total weight: NaN after a bad row, or if a sum has overflowed."""
    converged: Any = True
    limit: Any = 0
    """0 at a maximum, and otherwise the number, from 1, of an entry of the family's `_limits`."""
    failure: Any = Failure.DEGENERATE
    """The cause to name if the value is not valid."""


def if_finite(count: Array, *sums: Array) -> Array:
    """Return `count`, or NaN for a member that has a sum that is not finite."""
    finite = [jnp.isfinite(x).all(tuple(range(count.ndim, x.ndim))) for x in sums]
    return nan_unless(jnp.stack(finite).all(0), count)


def at_limit(reason: str) -> str:
    """Return an entry for a family's `_limits`."""
    return f"the likelihood has no finite maximum, as {reason}; the result is at that limit"


def collapse_bounds(floor: Array, loc: Array, old: Array) -> tuple[Array, Array]:
    """Return the scale under which a component of EM has collapsed, and that to hold it at.

    Only rows that are all one float count as a collapse, however narrow they are beside the rest.
    The old scale is kept if it is under the floor, so that the likelihood does not fall.
    """
    rounding = epsilon(loc) * abs(loc)
    least = jnp.maximum(rounding / 16, epsilon(loc) ** 2 * floor)
    held = jnp.maximum(jnp.minimum(floor, old), jnp.maximum(rounding, least))
    return lax.stop_gradient((least, held))


@cache
def schema_of(support: Constraint | tuple[Constraint, ...]) -> Schema:
    """Return the columns of a support. It is cached, as a schema is part of a kernel's key."""
    if isinstance(support, tuple):
        return Schema(tuple((f"x[{i}]", part) for i, part in enumerate(support)))
    return Schema((("x", support),))


def with_frozen(old: T, frozen: Frozen, new: T) -> T:
    """Return `new`, with the frozen fields of `old`."""
    return replace(new, **{name: getattr(old, name) for name in frozen})


def _field_of(cls: Any, keyword: str) -> str:
    """Return the stored field that a keyword of `fit` sets."""
    known = list(inspect.signature(cls).parameters if is_builtin(cls) else field_names(cls))
    if keyword not in known:
        listed = ", ".join(known)
        raise TypeError(f"{cls.__name__} has no parameter {keyword!r} to fix; it has {listed}")
    named = (name for name in field_names(cls) if keyword in keywords_of(cls, name))
    return min(named, key=lambda name: name.lstrip("_") != keyword)


def _placeholder(rule: Constraint, shape: Shape, dtype: np.dtype) -> Any:
    """Return some element of a set, of shape `shape[1:]`.

    Its entries are the dimension `shape[0]` if they may be, which suits a Wishart's degrees of
    freedom.
    """
    if rule.ndim == 2:
        return np.eye(shape[-1], dtype=dtype)
    x = np.full(shape[1:], shape[0], dtype)
    return x if rule.contains(x) else np.broadcast_to(evaluate(rule._inner_point, x), x.shape)


def _first_column(cls: Any, x: Numbers) -> tuple[Numbers, Any]:
    """Return `x`, or the first of a pair, as it was given and as an array of checked shape."""
    ranks = value_ranks(cls)
    if len(ranks) > 1 and not (isinstance(x, tuple | list) and len(x) == len(ranks)):
        raise ValueError(f"x must be a pair of arrays, as a value of {cls.__name__} is")
    first = x[0] if len(ranks) > 1 else x
    array = as_array("x", first)
    if array.ndim <= ranks[0] or not len(array):
        wanted = ", ".join(["rows ≥ 1", "*batch", *"D" * ranks[0]])
        raise ValueError(f"x must have shape ({wanted}), but has shape {array.shape}")
    return first, array


def template_for(cls: Any, x: Numbers, fixed: dict[str, Numbers]) -> tuple[Any, Frozen]:
    """Return a distribution for `_estimate` to be called on, and the names of its frozen fields.

    It has the `fixed` parameters, placeholders for the rest, and the event shape and dtype of `x`.
    """
    if not has_fit(cls):
        raise TypeError(
            f"{cls.__name__} has no `fit`, which needs every field to be an `extend.parameter`; "
            "use `pj.maximum_likelihood`"
        )
    fixed = {keyword: value for keyword, value in fixed.items() if value is not None}
    first, array = _first_column(cls, x)
    size, rules = cls._vector_length(array, fixed), cls._constraints()
    fields = {keyword: _field_of(cls, keyword) for keyword in fixed}
    given = ((fixed[k], as_array(k, fixed[k])) for k in fixed if fields[k] in rules)
    dtype = float_dtype([(first, array), *given])
    # Of two fields that stand for each other, as `_probs` and `_logits` do, the later is fitted.
    free = {frozenset(keywords_of(cls, name)): name for name in rules}
    placeholders = {}
    for name in (name for keywords, name in free.items() if not keywords & fixed.keys()):
        if rules[name].integer or (rules[name].ndim and size is None):
            raise TypeError(f"{cls.__name__}.fit needs {name}, which it cannot estimate")
        shape = (size or 1,) * (1 + rules[name].ndim)
        placeholders[name.lstrip("_")] = _placeholder(rules[name], shape, dtype)
    template = astype(from_keywords(cls, placeholders | fixed), dtype)
    return template, frozenset(fields.values()).intersection(rules)


def has_fit(cls: Any) -> bool:
    """Return whether `cls` is a family that holds nothing but declared parameters."""
    if not (isinstance(cls, type) and hasattr(cls, "_estimate")) or "_constraints" in vars(cls):
        return False
    return set(field_names(cls)) - static_names(cls) == set(cls._constraints()) != set()  # type: ignore[attr-defined]


def table_for(template: Any, columns: tuple, schema: Schema | None = None, **options: Any) -> Table:
    """Read rows into a table with the template's event shape, batch and dtype."""
    events, batch = parts_of(template, template.event_shape), template.batch_shape
    dtypes = (dtype_of(template),)
    return Table.read(
        schema or template._schema, columns, events=events, batch=batch, dtypes=dtypes, **options
    )
