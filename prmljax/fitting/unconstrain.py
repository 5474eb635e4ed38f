"""The free parameters of any pytree, as unconstrained arrays."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import Batched
from prmljax.core.inputs import as_floats
from prmljax.core.pytree import Pytree
from prmljax.core.statistics import Statistics
from prmljax.distributions.wishart import WishartParameters
from prmljax.fitting import bijections
from prmljax.fitting.bijections import Bijection
from prmljax.nonparametric.histogram import Histogram

Raw = dict[str, Array]

# Constructor keywords that set one stored parameter, and so name it in `frozen`.
_SYNONYMS = (
    {"scale", "variance", "precision", "covariance", "scale_matrix", "scale_tril"},
    {"probs", "logits"},
)


class Leaf(NamedTuple):
    path: str
    value: Any
    bijection: Bijection | None
    """None if the leaf is not a parameter."""
    owner: Any


def leaves_of(node: Any, path: str = "", owner: Any = None, name: str = "") -> Iterator[Leaf]:
    """Every leaf, in the order of `jax.tree.leaves`, with the map that frees it."""
    if isinstance(node, Statistics) or (isinstance(owner, Histogram) and name == "edges"):
        yield from (Leaf(path, leaf, None, node) for leaf in jax.tree.leaves(node))
    elif not jax.tree_util.all_leaves([node]):
        for (key,), child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            field = jax.tree_util.keystr((key,), simple=True)
            shown = field.lstrip("_") if isinstance(node, Batched) else field
            yield from leaves_of(child, f"{path}.{shown}" if path else shown, node, field)
    elif isinstance(owner, WishartParameters) and name == "df":
        yield Leaf(path, node, bijections.above(owner._dim - 1), owner)
    elif isinstance(owner, Batched) and name in owner._constraints():
        yield Leaf(path, node, bijections.onto(owner._constraints()[name]), owner)
    elif isinstance(node, float) or eqx.is_inexact_array(node):
        value = jnp.asarray(as_floats({path or "the parameter": node})[0])
        yield Leaf(path, value, bijections.IDENTITY, owner)
    else:
        yield Leaf(path, node, None, owner)


def is_named(leaf: Leaf, wanted: str) -> bool:
    (parent, _, name), (other, _, asked) = leaf.path.rpartition("."), wanted.rpartition(".")
    synonym = any({name, asked} <= names for names in _SYNONYMS) and parent == other
    same = synonym and isinstance(leaf.owner, Batched) and hasattr(type(leaf.owner), asked)
    return same or f"{leaf.path}.".startswith(f"{wanted}.")


class Constrain(Pytree):
    """Rebuilds an object from its raw parameters."""

    _fixed: list[Any]
    _maps: tuple[tuple[str, Bijection] | None, ...] = eqx.field(static=True)
    _others: tuple[Any, ...] = eqx.field(static=True)
    _structure: Any = eqx.field(static=True)

    def __call__(self, raw: Raw) -> Any:
        leaves = [
            free[1].to_value(raw[free[0]]) if free else other if fixed is None else fixed
            for free, fixed, other in zip(self._maps, self._fixed, self._others, strict=True)
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def log_det_jacobian(self, raw: Raw) -> Array:
        """ln |det ∂(stored parameters)/∂raw|, summed over the batch.

        A simplex counts by its first K − 1 entries, and a matrix by the triangle of its factor.
        """
        terms = [
            bijection.log_slopes(raw[path]).sum() for path, bijection in filter(None, self._maps)
        ]
        return jnp.asarray(sum(terms))


def unconstrain(obj: Any, *, frozen: Sequence[str] = ()) -> tuple[Raw, Constrain]:
    """Split a pytree into raw parameters, and a function that builds it from any such.

    `raw` is a dict from paths, such as `"head.scale"`, to arrays. Distributions may stand beside
    ordinary floats, which are taken as they are. Integers, `total_count`, a model's statistics,
    a histogram's edges and whatever lies under a path in `frozen` stay fixed.

    >>> raw, constrain = pj.unconstrain(pj.Binomial(10, 0.5))
    >>> raw, constrain(raw)
    ({'probs': Array(0., dtype=float32)}, Binomial(total_count=10., probs=0.5))
    """
    leaves, frozen = list(leaves_of(obj)), (frozen,) if isinstance(frozen, str) else frozen
    for wanted in frozen:
        if not any(is_named(leaf, wanted) for leaf in leaves):
            known = ", ".join(leaf.path for leaf in leaves if leaf.bijection)
            raise ValueError(f"frozen names {wanted!r}, but the parameters are: {known}")
    raw: Raw = {}
    maps, fixed, others = [], [], []
    for leaf in leaves:
        free = None if any(is_named(leaf, wanted) for wanted in frozen) else leaf.bijection
        if free and leaf.path in raw:
            raise ValueError(f"two parameters have the path {leaf.path!r}")
        if free:
            raw[leaf.path] = free.to_raw(leaf.value)
        is_array = isinstance(leaf.value, Array | np.ndarray)
        maps.append((leaf.path, free) if free else None)
        fixed.append(leaf.value if is_array and not free else None)
        others.append(None if is_array else leaf.value)
    return raw, Constrain(fixed, tuple(maps), tuple(others), jax.tree.structure(obj))
