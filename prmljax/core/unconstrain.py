"""The free parameters of any pytree, as unconstrained arrays."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import Batched, keywords_of
from prmljax.core.foreign import Flattened
from prmljax.data.inputs import Frozen, as_floats
from prmljax.data.pytree import Pytree
from prmljax.kernels import broadcasting, jit
from prmljax.numerics.special.bijections import IDENTITY, LOGITS, SPHERE, Bijection, beyond

Raw = dict[str, Array]


def _refuse(_: Array) -> Array:
    raise TypeError(
        "a distrax bijector holds arrays that are derived from each other, and moving them would "
        "leave the density unnormalised; hold it with frozen=['bijector'], or build it from raw "
        "parameters inside the loss, or inside the methods of an Equinox module"
    )


_DERIVED = Bijection(_refuse, _refuse, _refuse)


class Leaf(NamedTuple):
    """One leaf of a pytree, with the map from its raw value."""

    path: str
    value: Any
    bijection: Bijection | None
    """None if the leaf is not a parameter, or is frozen."""
    owner: Any
    """The node that holds it, under the name `field`."""
    field: str
    names: set[str]
    """Every path by which `frozen` may name it."""
    frozen: bool = False


def _walk(node: Any, path: str, names: set[str], owner: Any, field: str) -> Iterator[Leaf]:
    """Yield the leaves under `node`, which is the attribute `field` of `owner`."""
    ours = isinstance(owner, Batched)
    if ours and field in owner._fixed:
        yield from (Leaf(path, x, None, owner, field, names) for x in jax.tree.leaves(node))
    elif isinstance(node, Flattened):
        for x in node.arrays:
            yield Leaf(path, x, _DERIVED if eqx.is_inexact_array(x) else None, owner, field, names)
    elif not jax.tree_util.all_leaves([node]):
        for (key,), child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            name = shown = jax.tree_util.keystr((key,), simple=True)
            steps = {name}
            if isinstance(node, Batched):
                shown, steps = name.lstrip("_"), keywords_of(type(node), name)
            longer = {_joined(start, step) for start in names for step in steps}
            yield from _walk(child, _joined(path, shown), longer, node, name)
    elif ours and field in owner._constraints():
        yield Leaf(path, node, owner._bijection(field), owner, field, names)
    elif isinstance(node, float) or eqx.is_inexact_array(node):
        value = jnp.asarray(as_floats({path or "the parameter": node})[0])
        yield Leaf(path, value, IDENTITY, owner, field, names)
    else:
        yield Leaf(path, node, None, owner, field, names)


def _joined(*steps: str) -> str:
    return ".".join(filter(None, steps))


def leaves_of(obj: Any, frozen: Sequence[str] = ()) -> list[Leaf]:
    """Return every leaf, in the order of `jax.tree.leaves`. Only this function reads `frozen`."""
    leaves, held = list(_walk(obj, "", {""}, None, "")), set[int]()
    for wanted in (frozen,) if isinstance(frozen, str) else frozen:
        names = ((i, name) for i, leaf in enumerate(leaves) for name in leaf.names)
        named = {i for i, name in names if f"{name}.".startswith(f"{wanted}.")}
        if not named:
            known = ", ".join(leaf.path for leaf in leaves if leaf.bijection)
            raise ValueError(f"frozen names {wanted!r}, but the parameters are: {known}")
        held |= named
    return [
        x._replace(bijection=None, frozen=True) if i in held else x for i, x in enumerate(leaves)
    ]


def frozen_fields(obj: Any, frozen: Sequence[str]) -> Frozen:
    """Return the names of the fields, at any depth, that these paths hold fixed."""
    return frozenset(leaf.field for leaf in leaves_of(obj, frozen) if leaf.frozen)


def free_parameters(d: Batched, held: Frozen) -> int:
    """Return how many free numbers a concrete distribution has, outside the `held` fields."""
    total = 0
    for leaf in leaves_of(d):
        if leaf.bijection and leaf.field not in held:
            raw = jax.eval_shape(leaf.bijection.to_raw, leaf.value)
            # A shift of a vector of logits changes nothing, and nor does the length of a direction.
            spare = (
                leaf.bijection in (LOGITS, SPHERE) and leaf.owner._constraints()[leaf.field].ndim
            )
            total += raw.size - (raw.size // raw.shape[-1] if spare else 0)
    return total


@jit(static_argnums=0)
def to_raw(bijection: Bijection, value: Array) -> Array:
    return bijection.to_raw(value)


def _owned(tree: Any) -> Any:
    """Return `tree` with copies of its NumPy arrays, which may change before JAX reads them."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


class Constrain(Pytree):
    """A function that rebuilds an object from its raw parameters."""

    _arrays: list[Any]
    _maps: tuple[tuple[str, Bijection] | None, ...] = eqx.field(static=True)
    _others: tuple[Any, ...] = eqx.field(static=True)
    _structure: Any = eqx.field(static=True)

    @broadcasting
    def __call__(self, raw: Raw) -> Any:
        raw = _owned(raw)
        leaves = [
            free[1].to_value(raw[free[0]]) if free else other if fixed is None else fixed
            for free, fixed, other in zip(self._maps, self._arrays, self._others, strict=True)
        ]
        for i, free in enumerate(self._maps):
            if free and free[1].follows:
                leaves[i] = beyond(leaves[i - 1], leaves[i])
        return jax.tree.unflatten(self._structure, leaves)

    @broadcasting
    def log_det_jacobian(self, raw: Raw) -> Array:
        """ln |det ∂(stored parameters)/∂raw|, summed over the batch.

        A simplex counts by its first K − 1 entries, and a matrix by the triangle of its factor.
        """
        raw = _owned(raw)
        terms = [
            bijection.log_slopes(raw[path]).sum() for path, bijection in filter(None, self._maps)
        ]
        return jnp.asarray(sum(terms))


@broadcasting
def unconstrain(obj: Any, *, frozen: Sequence[str] = ()) -> tuple[Raw, Constrain]:
    """Split a pytree into raw parameters, and a function that builds it from any such.

    A positive parameter is raw = ln value, a chance is its logit, and so on. Integers,
    `total_count`, a model's statistics and a histogram's edges stay fixed.

    Args:
        obj: Any pytree. Distributions may stand beside ordinary floats, which are taken as they
            are.
        frozen: Paths, or their beginnings, under which everything stays fixed.

    Returns:
        `(raw, constrain)`. `raw` is a dict from paths, such as `"head.scale"`, to arrays.
        `constrain(raw)` is laid out as `obj`, and `constrain.log_det_jacobian(raw)` is the term
        that a sampler adds.

    >>> raw, constrain = pj.unconstrain(pj.Binomial(10, 0.5))
    >>> raw, constrain(raw)
    ({'probs': Array(0., dtype=float32)}, Binomial(total_count=10., probs=0.5))
    """
    raw: Raw = {}
    maps, fixed, others = [], [], []
    for i, leaf in enumerate(leaves := leaves_of(obj, frozen)):
        free = leaf.bijection
        if free and leaf.path in raw:
            raise ValueError(f"two parameters have the path {leaf.path!r}")
        if free:
            value = leaf.value - leaves[i - 1].value if free.follows else leaf.value
            raw[leaf.path] = value if free is IDENTITY else to_raw(free, value)
        is_array = isinstance(leaf.value, Array | np.ndarray)
        maps.append((leaf.path, free) if free else None)
        fixed.append(leaf.value if is_array and not free else None)
        others.append(None if is_array else leaf.value)
    return raw, Constrain(_owned(fixed), tuple(maps), tuple(others), jax.tree.structure(obj))
