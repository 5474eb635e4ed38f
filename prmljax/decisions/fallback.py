"""Run a quick kernel on every member, and an exact one on the members for which it fails.

On concrete arrays the host picks those members out, so the exact kernel is compiled only if there
are any. Under a trace the program picks them out itself. Both ways give the same values.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from prmljax.data.inputs import Shape
from prmljax.kernels import Operand, jit, map_members
from prmljax.kernels.blocks import map_blocks
from prmljax.kernels.padding import Placement
from prmljax.kernels.platforms import CPU, Strategy, per_platform
from prmljax.numerics.reductions.sharding import may_be_sharded

_WIDTH = 16  # numbers that a member takes up in a block, for each unit of its cost


class Method(NamedTuple):
    """Two kernels for one result, each of which acts on every member of a batch alone."""

    quick: Callable
    """A kernel that returns the result, and whether that holds for each member."""
    exact: Callable
    cost: int
    """The work for one member, as for `map_members`."""


def quick_or_exact(method: Method, *operands: Operand, usable: bool, separable: bool) -> Any:
    """Return the quick result where it holds, and the exact one elsewhere.

    Derivatives are those of the exact kernel, as the quick one checks only its values. The exact
    kernel also takes all the members if the quick one is not `usable`, if they are not `separable`
    from one another, or if they are sharded, as picking some out would move them between devices.
    """
    trees, shapes = zip(*operands, strict=True)
    sharded = any(isinstance(x, Array) and may_be_sharded(x) for x in jax.tree.leaves(trees))
    if sharded or not (usable and separable) or any(0 in shape for shape in shapes):
        return map_members(method.exact, *operands, cost=method.cost, separable=lambda: separable)
    if place := Placement.of(trees):
        return _picked_by_host(method, operands, place)
    return _picked_in_program(method, shapes, trees)


def _picked_by_host(method: Method, operands: tuple[Operand, ...], place: Placement) -> Any:
    """Return the result for concrete operands, whose failed members NumPy gathers."""
    with jax.debug_nans(False):  # a member that is to be done again may hold NaN
        result, holds = map_members(method.quick, *operands, cost=method.cost, stagger=True)
    if not (failed := ~np.asarray(holds)).any():
        return result
    if not failed.ndim:
        return method.exact(*(tree for tree, _ in operands))

    def picked(tree: Any, own: Shape) -> Operand:
        def pick(x: Array) -> np.ndarray:
            return np.broadcast_to(np.asarray(x), failed.shape + x.shape[len(own) :])[failed]

        return (place.put(jax.tree.map(pick, tree)), (int(failed.sum()),)) if own else (tree, own)

    def merged(old: Array, new: Array) -> np.ndarray:
        whole = np.array(old)
        whole[failed] = new
        return whole

    redone = map_members(method.exact, *(picked(*x) for x in operands), cost=method.cost)
    return place.put(jax.tree.map(merged, result, redone))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _picked_in_program(method: Method, shapes: tuple[Shape, ...], trees: tuple) -> Any:
    """Return the result for traced operands, which have the batch `shapes`."""
    return _kernel(method, shapes, trees)


def _exact_jvp(method: Method, _: tuple, primals: tuple, tangents: tuple) -> tuple:
    """Differentiate the exact kernel, in only those leaves that have a tangent."""
    leaves, structure = jax.tree.flatten(primals[0])
    changes = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}

    def exact(moved: dict[int, Array]) -> Any:
        given = [moved.get(i, x) for i, x in enumerate(leaves)]
        return method.exact(*jax.tree.unflatten(structure, given))

    return jax.jvp(exact, ({i: leaves[i] for i in changes},), (changes,))


_picked_in_program.defjvp(_exact_jvp, symbolic_zeros=True)


@jit(static_argnums=(0, 1))
def _kernel(method: Method, shapes: tuple[Shape, ...], trees: tuple) -> Any:
    """Run the quick kernel on the flattened batch in blocks, and redo the members that fail."""
    batch = np.broadcast_shapes(*shapes)
    if not batch:
        # Under `vmap` this loop is still skipped if every member holds, where a branch is not.
        first = method.quick(*trees)
        return lax.while_loop(lambda s: ~s[1], lambda s: (method.exact(*trees), ~s[1]), first)[0]

    def flat(x: Array, own: Shape) -> Array:
        event = x.shape[len(own) :]
        return jnp.broadcast_to(x, batch + event).reshape(math.prod(batch), *event)

    def on_rows(run: Callable, rows: dict[int, Any]) -> Any:
        return run(*(rows.get(i, tree) for i, tree in enumerate(trees)))

    rows = {
        i: jax.tree.map(partial(flat, own=own), trees[i]) for i, own in enumerate(shapes) if own
    }
    width = _WIDTH * method.cost
    result, holds = map_blocks(partial(on_rows, method.quick), rows, width, stagger=True)
    result = _redo(partial(on_rows, method.exact), rows, result, ~holds, width)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), result)


def _redo(f: Callable, rows: Any, result: Any, failed: Array, width: int) -> Any:
    """Return `result` with `f(rows)` in the rows that `failed`, which are gathered into blocks."""
    count = len(failed)

    def run(strategy: Strategy) -> Any:
        size = min(count, max(strategy.members // width, 1))
        (places,) = jnp.nonzero(failed, size=-(-count // size) * size, fill_value=count)

        def block(number: Array, result: Any) -> Any:
            index = places.reshape(-1, size)[number]
            new = f(jax.tree.map(lambda x: x.at[index].get(mode="clip"), rows))
            return jax.tree.map(lambda old, x: old.at[index].set(x, mode="drop"), result, new)

        blocks = (failed.sum(dtype=jnp.int32) + (size - 1)) // size
        return lax.fori_loop(jnp.int32(0), blocks, block, result)

    return per_platform(run, small=count * width <= CPU.members)
