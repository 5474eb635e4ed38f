"""Repeated sums within segments of very uneven sizes, which skip the segments that are finished.

The items are sorted by segment once, into short tiles that each belong to one segment. So a
segment is padded by less than a tile, and a pass costs what the tiles that it visits do.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.kernels.blocks import map_blocks
from prmljax.kernels.padding import padded_size
from prmljax.numerics.elementary import trailing
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.reductions.indexing import take
from prmljax.numerics.reductions.summation import sum_rows

_SHORT, _LONG = 16, 256  # items in a tile
_WORK = 64  # numbers that a pass holds for each number of an item


class Segments(NamedTuple):
    """Items sorted by segment into tiles of one width."""

    items: Any
    """Leaves of (tiles, width, ...). A segment's last item fills the spare places in its tiles."""
    filled: Array
    """How many items of each tile are real."""
    owner: Array
    """The segment of each tile, or −1 for one that is not visited."""
    rank: Array
    """The place of each tile within its segment."""
    sizes: Array
    """The number of items in each segment."""

    @classmethod
    def of(cls, ids: Any, count: int) -> "Segments":
        """Sort the positions in `ids` into `count` segments. An id of `count` belongs to none.

        With NumPy's ids, the numbers of tiles and of segments are each a `padded_size`.
        """
        xp: Any = np if isinstance(ids, np.ndarray) else jnp
        order = xp.argsort(ids.astype(np.min_scalar_type(count)), stable=True)  # by radix, if short
        edges = xp.searchsorted(ids[order], xp.arange(count + 1, dtype=np.int32))
        sizes = xp.diff(edges)
        width = _LONG if len(ids) >= 16 * _LONG * count else _SHORT
        lengths = -(-sizes // width)
        ends, tiles = xp.cumsum(lengths), len(ids) // width + min(count, len(ids))
        if xp is np:
            tiles = padded_size(int(ends[-1]), width)
            sizes = np.pad(sizes, (0, padded_size(count, _SHORT) - count))
        tile = xp.arange(tiles, dtype=np.int32)
        owner = xp.minimum(xp.searchsorted(ends, tile, side="right"), count - 1)
        rank, stride = tile - (ends - lengths)[owner], xp.maximum(lengths[owner], 1)
        first, stop = edges[owner] + rank, edges[owner + 1]
        # The items are dealt out in turn, so that any of the tiles are a fair sample.
        places = first[:, None] + stride[:, None] * xp.arange(width, dtype=np.int32)[None]
        items, used = order[xp.minimum(places, stop[:, None] - 1)], tile < ends[-1]
        filled, owner = xp.where(used, -((first - stop) // stride), 0), xp.where(used, owner, -1)
        return cls(*(x.astype(np.int32) for x in (items, filled, owner, rank, sizes)))

    @property
    def real(self) -> Array:
        """Which places of the tiles hold an item of their own, (tiles, width)."""
        width = jax.tree.leaves(self.items)[0].shape[1]
        return jnp.arange(width, dtype=jnp.int32) < self.filled[:, None]

    def holding(self, tree: Any) -> "Segments":
        """Replace each item, a position, by the entries of `tree` at that position."""
        return self._replace(items=jax.tree.map(lambda x: take(x, self.items), tree))

    def only(self, wanted: Array, most: Array | None = None) -> "Segments":
        """Restrict sums to the `wanted` segments, and to a sample of about `most` items of each."""
        kept = take(wanted, self.owner)
        if most is not None:
            kept &= self.rank % take(1 + self.sizes // most, self.owner) == 0
        return self._replace(owner=jnp.where(kept, self.owner, -1))

    def sum_tiles(self, term: Callable[..., tuple], *table: Any) -> list[Array]:
        """Sum each part of `term(real, items, *table)`, which has a value for each tile.

        `term` sees items of (tiles, width, ...), and the table's entries for those tiles.
        """
        visited, tiles = self.owner >= 0, len(self.owner)
        number, place = jnp.arange(tiles, dtype=jnp.int32), jnp.cumsum(visited, dtype=jnp.int32)
        slots, count = jnp.where(visited, place - 1, tiles), place[-1]
        order = jnp.zeros_like(number).at[slots].set(number, mode="drop")

        def block(order: Array) -> tuple:
            tiled = self.items, self.filled, self.owner
            items, filled, owner = jax.tree.map(lambda x: take(x, order), tiled)
            real = self._replace(filled=filled).real
            return term(real, items, *jax.tree.map(lambda x: take(x, owner), table))

        width = max(math.prod(x.shape[1:]) for x in jax.tree.leaves(self.items))
        values = map_blocks(block, order, _WORK * width, count)
        ids = jnp.where(number < count, take(self.owner, order), -1)
        # As the columns of one array, the parts share the trace of one sum.
        columns = [x.reshape(tiles, -1) for x in values]
        (sums,) = sum_rows(_unchanged, jnp.hstack(columns), ids=ids, num_groups=len(self.sizes))
        parts = jnp.split(sums.value, np.cumsum([x.shape[1] for x in columns[:-1]], dtype=int), 1)
        return [part.reshape(-1, *x.shape[1:]) for part, x in zip(parts, values, strict=True)]

    def sum(self, term: Callable[..., tuple], *table: Array) -> tuple[Total, ...]:
        """Sum `term(weight, *columns, *table)` in each segment, for items that are columns."""

        def summed(real: Array, columns: tuple, *table: Array) -> tuple:
            # With the tiles on the last axis, a CPU vectorises over more than one tile's width.
            items = (x.swapaxes(0, 1) for x in (real.astype(columns[0].dtype), *columns))
            parts = term(*items, *(x[None] for x in table))
            moved = (jnp.moveaxis(part, (0, 1), (-2, -1)) for part in parts)
            return tuple(jnp.moveaxis(part.sum(-2), -1, 0) for part in moved)

        return tuple(map(Total.of, self.sum_tiles(summed, *table)))

    def best(self, scores: Array, tree: Any) -> Any:
        """Return each segment's entry of `tree` with the highest score; both are (tiles, width)."""
        scores = jnp.where(self.real & ~jnp.isnan(scores), scores, -jnp.inf)
        count, highest = len(self.sizes), scores.max(1)
        top = take(jax.ops.segment_max(highest, self.owner, count), self.owner)
        places = jnp.arange(0, scores.size, scores.shape[1], jnp.int32)
        places += jax.lax.argmax(scores, 1, jnp.int32)
        chosen = jax.ops.segment_max(jnp.where(highest == top, places, 0), self.owner, count)
        return jax.tree.map(lambda x: take(x.reshape(scores.size, *x.shape[2:]), chosen), tree)

    def first(self, tree: Any) -> Any:
        """Return each segment's first tile, from leaves of (tiles, width, ...)."""
        tiles = jnp.arange(len(self.owner), dtype=jnp.int32)
        chosen = jax.ops.segment_min(tiles, self.owner, len(self.sizes))
        return jax.tree.map(lambda x: take(x, chosen), tree)

    def spread(self, table: Any) -> Any:
        """Repeat each segment's entry of `table` for its items, as (tiles, width, ...)."""

        def leaf(x: Array) -> Array:
            return jnp.broadcast_to(take(x, self.owner)[:, None], self.real.shape + x.shape[1:])

        return jax.tree.map(leaf, table)

    def mean(self, x: Array) -> Array:
        """Return each segment's mean of `x`, (tiles, width, ...), by an uncompensated sum."""
        sums = jnp.where(trailing(self.real, x.ndim - 2), x, 0).sum(1)
        sums = jax.ops.segment_sum(sums, self.owner, len(self.sizes))
        return sums / trailing(self.sizes.astype(x.dtype), x.ndim - 2)


def sum_along(x: Array, axis: int) -> Array:
    """Sum a short axis as a product with ones, which a CPU takes several times as quickly."""
    return jnp.tensordot(x, jnp.ones(x.shape[axis], x.dtype), (axis, 0), precision="highest")


def _unchanged(values: Array, _: tuple) -> tuple[Array]:
    return (values,)
