"""Hold distrax's objects as ordinary pytrees.

Such an object decides which attributes are leaves by their values, so its structure changes when
JAX puts placeholders in. It also stores what it derives from its parameters, such as a scale, its
inverse and its logarithm, which an optimiser would move apart.
"""

from typing import Any

import equinox as eqx
import jax
from jax import Array

from prmljax.data.pytree import Pytree


class Flattened(Pytree):
    """The arrays of one such object, and the structure that they had when it was made."""

    arrays: tuple[Array, ...]
    structure: Any = eqx.field(static=True)


def _is_distrax(x: Any) -> bool:
    return any(cls.__module__.startswith("distrax.") for cls in type(x).__mro__)


def _is_flattened(x: Any) -> bool:
    return isinstance(x, Flattened)


def with_fixed_structure(tree: Any) -> Any:
    """Return `tree`, with a `Flattened` in place of each of distrax's objects."""

    def flattened(x: Any) -> Flattened:
        leaves, structure = jax.tree.flatten(x)
        return Flattened(tuple(leaves), structure)

    return jax.tree.map(lambda x: flattened(x) if _is_distrax(x) else x, tree, is_leaf=_is_distrax)


def restored(tree: Any) -> Any:
    """Return the tree that `with_fixed_structure` was given."""

    def whole(x: Any) -> Any:
        return jax.tree.unflatten(x.structure, x.arrays) if _is_flattened(x) else x

    return jax.tree.map(whole, tree, is_leaf=_is_flattened)
