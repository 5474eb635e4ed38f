"""Work on every pair of a query and a point, a tile of pairs at a time, in derivatives too.

There are three loops: over chunks of queries, over blocks of points, and over the queries of
one chunk. The first bounds what is kept between blocks. The points' loop is outside the last
because XLA fuses a slice into the kernel that reads it, which then does not vectorise.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.reductions.blocks import per_platform, unless_padding

ALIGNMENT = 256
"""Where there are several blocks of points, their length is a multiple of this."""
_POINTS = 2048  # in a block, unless the queries are too few to fill a tile
_QUERIES = 256  # in a tile of a given size
_UNROLLED = 16  # features in one kernel

Tile = Callable[[Any, Array], Callable[[Any], Any]]
"""Takes a block of points and their row numbers, and gives the function of a block of queries."""


def _length(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def _cut(rows: Any, most: int, multiple: int) -> Any:
    """Equal blocks of about `most` rows or fewer, on a new axis 0. The last row fills the end."""
    count = _length(rows)
    blocks = -(-count // most)
    size = count if blocks == 1 else -(-count // (blocks * multiple)) * multiple
    blocks = -(-count // size)

    def cut(x: Array) -> Array:
        filler = jnp.broadcast_to(lax.stop_gradient(x[-1]), (blocks * size - count, *x.shape[1:]))
        return jnp.concatenate([x, filler]).reshape(blocks, size, *x.shape[1:])

    return jax.tree.map(cut, rows)


def _map_queries(f: Callable[[Any], Any], queries: Any, most: int, real: Any = None) -> Any:
    count, most = _length(queries), max(most, 1)
    if count <= most:
        return f(queries)
    cut = _cut(queries, most, 16 if most >= 16 else 1)
    firsts = jnp.arange(_length(cut), dtype=jnp.int32) * jax.tree.leaves(cut)[0].shape[1]

    def block(at: tuple[Array, Any]) -> Any:
        return f(at[1]) if real is None else unless_padding(at[0] < real, f, at[1])

    blocks = lax.map(jax.checkpoint(block), (firsts, cut))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], blocks)


class Tiles(NamedTuple):
    """Points in blocks. Row numbers past the last point mark copies of it, which fill a block."""

    points: Any
    rows: Array
    pairs: int
    """In one tile."""

    def sweep(self, tile: Tile, queries: Any, count: Array | None, fill: float) -> Any:
        """Each block's results for each query, as (blocks, queries, ...).

        Points from `count` on are padding. A block of those alone is skipped, and gives `fill`.
        """

        def run(at: tuple[Any, Array]) -> Any:
            return _map_queries(tile(*at), queries, self.pairs // self.rows.shape[1])

        def block(at: tuple[Any, Array]) -> Any:
            if count is None or len(self.rows) == 1:
                return run(at)
            return unless_padding(at[1][0] < count, run, at, fill)

        return lax.map(jax.checkpoint(block), (self.points, self.rows))


def map_tiles(
    f: Callable[[Tiles, Any], Any],
    queries: Any,
    points: Any,
    kept: int = 0,
    least: int = 0,
    real: Any = None,
) -> Any:
    """`f(tiles, chunk)` for chunks of queries, joined. Both trees have their rows on axis 0.

    `kept` is how many numbers `f` holds for each query, besides one for each block. A tile
    has `least` pairs or more, if there are so many. Queries from `real` on are padding, and their
    results may be 0.
    """
    count = _length(queries)

    def run(pairs: int) -> Any:
        pairs = max(pairs, least)
        blocks = _cut(points, max(_POINTS, least // _QUERIES, pairs // max(count, 1)), ALIGNMENT)
        shape = jax.tree.leaves(blocks)[0].shape[:2]
        rows = jnp.arange(shape[0] * shape[1], dtype=jnp.int32).reshape(shape)
        tiles = Tiles(blocks, rows, pairs)
        return _map_queries(
            lambda chunk: f(tiles, chunk), queries, 8 * pairs // (kept + len(rows)), real
        )

    return per_platform(run, count * _length(points))


def over_features(
    term: Callable[..., Array], combine: Callable[[Array, Array], Array], *arrays: Array
) -> Array:
    """Combine `term(*features)` over axis 0, without an array of all the terms.

    `term` is not negative, and is 0 where its arguments are.
    """

    def unrolled(arrays: Any) -> Array:
        total, *rest = (term(*features) for features in zip(*map(jnp.unstack, arrays), strict=True))
        for other in rest:
            total = combine(total, other)
        return total

    count = len(arrays[0])
    if count <= _UNROLLED:
        return unrolled(arrays)
    steps = -(-count // _UNROLLED)
    size = -(-count // steps)

    def cut(x: Array) -> Array:
        filler = [(0, steps * size - count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, filler).reshape(steps, size, *x.shape[1:])

    def step(total: Array, some: Any) -> tuple[Array, None]:
        return combine(total, jax.checkpoint(unrolled)(some)), None

    start = jnp.zeros_like(term(*(x[0] for x in arrays)))
    return lax.scan(step, start, tuple(map(cut, arrays)))[0]
