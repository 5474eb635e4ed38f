"""Four CPU devices, and what a compiled program sends between them."""

import math
import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

each_kind_of_axis = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)
_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-[a-z]+)(?:-start)?\("
)


def mesh_of(kind, **sizes):
    sizes = sizes or {"d": 4}
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def place(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(*spec)))


def resized(tree, rows):
    """Shapes and shardings as in `tree`, but with this many rows."""

    def like(x):
        return jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, sharding=x.sharding)

    return jax.tree.map(like, tree)


def traffic(compiled):
    """The number of elements in each array that a collective returns, in order of size."""
    results = "".join(_COLLECTIVE.findall(compiled.as_text()))
    shapes = re.findall(r"\w\[([\d,]*)\]", results)
    return sorted(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


def is_split(x, axis=0):
    """Whether each device holds a quarter of an axis."""
    return x.sharding.shard_shape(x.shape)[axis] * 4 == x.shape[axis]
