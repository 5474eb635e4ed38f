"""Apply a function to the rows of large arrays a block at a time, in derivatives too."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from prmljax.numerics.summation import per_platform


def map_blocks(f: Callable[[Any], Any], rows: Any, width: int) -> Any:
    """`f(rows)`, for an `f` that acts row by row and holds `width` numbers for each."""
    count = len(jax.tree.leaves(rows)[0])

    def run(numbers: int) -> Any:
        size = 1 << (max(numbers // max(width, 1), 1).bit_length() - 1)
        if count <= size:
            return f(rows)

        def cut(x: jax.Array) -> jax.Array:
            filler = [(0, -count % size)] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(x, filler, mode="edge").reshape(-1, size, *x.shape[1:])

        blocks = lax.map(jax.checkpoint(f), jax.tree.map(cut, rows))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], blocks)

    return per_platform(run, count * width)
