"""Counts whose total is part of the data."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.distribution import Distribution
from prmljax.data.inputs import Shape
from prmljax.data.pytree import replace


class GivenTotals(Distribution):
    """p(x | n) for pairs (x, n), where n takes the place of the `total_count` of `base`."""

    base: Any

    @property
    def batch_shape(self) -> Shape:
        return self.base.batch_shape

    @property
    def event_shape(self) -> Any:
        return self.base.event_shape, ()

    @property
    def support(self) -> Any:
        return tuple(rule for _, rule in self.base._schema.columns)

    def _valid(self) -> Array:
        return self.base._valid()

    def _log_prob(self, x: tuple[Array, Array]) -> Array:
        members = self.base.broadcast_to(np.broadcast_shapes(x[1].shape, self.batch_shape))
        totals = jnp.broadcast_to(x[1], members.batch_shape)
        return replace(members, total_count=totals).log_prob(x[0])
