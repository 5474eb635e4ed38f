"""Loop over every pair of a query and a point, a tile of pairs at a time, in derivatives too.

There are three loops: over chunks of queries, over blocks of points, and over the queries of one
chunk. The first bounds the memory that is kept between blocks. The points' loop is outside the last
because XLA fuses a slice into the kernel that reads it, which then does not vectorise.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.kernels.blocks import unless_padding
from prmljax.kernels.padding import floor_power
from prmljax.kernels.platforms import CPU, Strategy, per_platform
from prmljax.numerics.solvers.fixed_point import known_value

ALIGNMENT = 256
"""Where there are several blocks of points, their length is a multiple of this."""
_CPU_POINTS = 512  # in a block, which each query reads again, so it should fit the nearest cache
_GPU_POINTS = 2048  # the fewest in a block
_CPU_BLOCKS = 4096  # with more, their results would leave room for too few queries
_QUERIES = 128  # in a tile of a given size
UNROLLED = 16
"""The most features whose terms are combined in one kernel, without a loop."""

Tile = Callable[[Any, Array], Callable[[Any], Any]]
"""A function that takes a block of points and their row numbers, and returns one of queries."""


def _length(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def _in_blocks(rows: Any, most: int, multiple: int) -> Any:
    """Return equal blocks of about `most` rows or fewer, on a new axis 0.

    Several blocks have a length that is a `multiple`. Copies of the last row fill the last one.
    """
    count = _length(rows)
    blocks = -(-count // most)
    size = count if blocks == 1 else -(-count // (blocks * multiple)) * multiple
    blocks = -(-count // size)

    def cut(x: Array) -> Array:
        filler = jnp.broadcast_to(lax.stop_gradient(x[-1]), (blocks * size - count, *x.shape[1:]))
        return jnp.concatenate([x, filler]).reshape(blocks, size, *x.shape[1:])

    return jax.tree.map(cut, rows)


def _map_queries(f: Callable[[Any], Any], queries: Any, most: int, num_queries: Any = None) -> Any:
    """Return `f(queries)`, from blocks of at most `most`, skipping those past `num_queries`."""
    count, most = _length(queries), max(most, 1)
    if count <= most:
        return f(queries)
    cut = _in_blocks(queries, most, 16 if most >= 16 else 1)
    firsts = jnp.arange(_length(cut), dtype=jnp.int32) * jax.tree.leaves(cut)[0].shape[1]

    def block(at: tuple[Array, Any]) -> Any:
        return f(at[1]) if num_queries is None else unless_padding(at[0] < num_queries, f, at[1])

    blocks = lax.map(jax.checkpoint(block), (firsts, cut))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], blocks)


class Tiles(NamedTuple):
    """Points in blocks, with their row numbers. Numbers past the last point mark filler."""

    points: Any
    rows: Array
    pairs: int | None
    """The number of pairs in one tile. With None, a tile takes all the queries of a chunk."""
    strategy: Strategy

    @classmethod
    def of(cls, points: Any, most: int, pairs: int | None, strategy: Strategy) -> "Tiles":
        blocks = _in_blocks(points, most, ALIGNMENT)
        shape = jax.tree.leaves(blocks)[0].shape[:2]
        rows = jnp.arange(shape[0] * shape[1], dtype=jnp.int32).reshape(shape)
        return cls(blocks, rows, pairs, strategy)

    def sweep(
        self,
        tile: Tile,
        queries: Any,
        count: Array | None,
        fill: float,
        learn: Callable[[Any, Any], Any] | None = None,
    ) -> Any:
        """Return each block's results for each query, as (blocks, queries, ...).

        Points from `count` on are padding. A block of those alone may give `fill` instead.
        `learn(queries, a block's results)` gives the queries that the next block sees.
        """

        def run(queries: Any, at: tuple[Any, Array]) -> Any:
            most = _length(queries) if self.pairs is None else self.pairs // self.rows.shape[1]
            return _map_queries(tile(*at), queries, most)

        def block(queries: Any, at: tuple[Any, Array]) -> Any:
            if count is None or len(self.rows) == 1 or not self.strategy.branches:
                return run(queries, at)
            return unless_padding(at[1][0] < count, partial(run, queries), at, fill)

        def step(queries: Any, at: tuple[Any, Array]) -> tuple[Any, Any]:
            results = jax.checkpoint(block)(queries, at)
            return learn(queries, results) if learn else queries, results

        return lax.scan(step, queries, (self.points, self.rows))[1]


def _for_a_cpu(
    strategy: Strategy, queries: int, points: Any, per_query: int, least: int
) -> tuple[Tiles, int]:
    """Return tiles that fit a CPU's cache, and the most queries in a chunk."""
    pairs = max(strategy.block, least)
    most = max(_CPU_POINTS, least // _QUERIES, pairs // max(queries, 1))
    tiles = Tiles.of(points, max(most, _length(points) // _CPU_BLOCKS), pairs, strategy)
    return tiles, floor_power(8 * pairs // (per_query + len(tiles.rows)))


def _for_a_gpu(
    strategy: Strategy, queries: int, points: Any, per_query: int, pairs: int
) -> tuple[Tiles, int]:
    """Return wide tiles, and the queries in a chunk: as many as in a tile, which spares a loop."""
    room = 4 * strategy.block
    widest = pairs // min(_GPU_POINTS, _length(points))
    between_blocks = math.isqrt(room * pairs // _length(points))
    chunk = max(1, min(queries, widest, room // max(per_query, 1), between_blocks))
    return Tiles.of(points, max(pairs // chunk, 1), None, strategy), chunk


def map_tiles(
    f: Callable[[Tiles, Any], Any],
    queries: Any,
    points: Any,
    per_query: int = 0,
    num_queries: Any = None,
    *,
    search: bool = False,
    fused: Callable[[Tiles, Any], Any] | None = None,
) -> Any:
    """Return `f(tiles, chunk)` for each chunk of the queries, joined along axis 0.

    Args:
        f: Its results have the queries on axis 0.
        queries: A pytree with its rows on axis 0.
        points: Another, from which the tiles are cut.
        per_query: How many numbers `f` holds for each query, besides one for each block.
        num_queries: The queries from here on are padding, and their results may be 0.
        search: Whether `f` holds one number for each pair, and is not differentiated. Its tiles
            are then larger.
        fused: A form of `f` that holds no number for each pair, as they all go into one reduction.
            An accelerator takes the value from it, in far larger tiles, and derivatives from `f`.
    """
    count = _length(queries)

    def run(strategy: Strategy) -> Any:
        least = strategy.searched_pairs if search else 0
        if strategy.branches:
            tiles, chunk = _for_a_cpu(strategy, count, points, per_query, least)
            return _map_queries(partial(f, tiles), queries, chunk, num_queries)

        def over(f: Callable, pairs: int) -> Any:
            tiles, chunk = _for_a_gpu(strategy, count, points, per_query, pairs)
            return _map_queries(partial(f, tiles), queries, chunk)

        stored = over(f, max(strategy.block, least))
        if fused is None or count * _length(points) <= strategy.block:
            return stored
        value = lax.stop_gradient(over(fused, strategy.fused_pairs))
        return known_value(lambda same: same, value, stored)

    return per_platform(run, small=count * _length(points) <= CPU.block)


def over_features(
    term: Callable[..., Array], combine: Callable[[Array, Array], Array], *arrays: Array
) -> Array:
    """Return the `term(*features)` combined over axis 0, without an array of all the terms.

    `term` is not negative, and is 0 where its arguments are.
    """

    def unrolled(arrays: Any) -> Array:
        terms = [term(*features) for features in zip(*map(jnp.unstack, arrays), strict=True)]
        while len(terms) > 1:  # in pairs, as a CPU would wait on each link of a chain
            terms = [*terms[2:], combine(*terms[:2])]
        return terms[0]

    count = len(arrays[0])
    if count <= UNROLLED:
        return unrolled(arrays)
    steps = -(-count // UNROLLED)
    size = -(-count // steps)

    def cut(x: Array) -> Array:
        filler = [(0, steps * size - count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, filler).reshape(steps, size, *x.shape[1:])

    def step(total: Array, some: Any) -> tuple[Array, None]:
        return combine(total, jax.checkpoint(unrolled)(some)), None

    start = jnp.zeros_like(term(*(x[0] for x in arrays)))
    return lax.scan(step, start, tuple(map(cut, arrays)))[0]
