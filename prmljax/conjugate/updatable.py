"""The public methods that change a model's data, and leave its prior as it is."""

from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.conjugate.growth import grown, grown_for_table
from prmljax.conjugate.merging import merged_data, merged_models
from prmljax.conjugate.removal import checked_under_new_prior, emptied, without
from prmljax.conjugate.state import ModelState, P, S
from prmljax.conjugate.updates import plus_groups, plus_row, read_table
from prmljax.core.batched import dtype_of, each_member
from prmljax.data.accumulator import statistics_of
from prmljax.data.averages import trailing_like
from prmljax.data.constraints import unit_interval
from prmljax.data.inputs import Numbers, as_shape, cast, common_shape, parameters
from prmljax.data.pytree import replace
from prmljax.kernels import jit
from prmljax.numerics.elementary import mask_invalid
from prmljax.numerics.reductions.sharding import all_reduce


class UpdatableModel(ModelState[P, S]):
    """The base of `ConjugateModel`, with the methods that add and remove rows."""

    def update(
        self,
        x: Numbers,
        *,
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
    ) -> Self:
        """Return a new model that has also seen these rows.

        Args:
            x: `(N, *batch, *event)`, or with `groups` a long table `(N, *event)`.
            weights: Non-negative frequencies. A row of weight 0 has no effect, whatever it holds.
            groups: Each row's integer id, in any order. The batch is then `(num_groups,)`.
            num_groups: The number of ids. A model that has that batch already does not need it,
                and one with a shorter batch grows.
            missing: `"omit"` skips rows that hold a NaN or the id −1. `"raise"` refuses them.

        Returns:
            The new model. This one is unchanged.
        """
        return self._update((x,), weights, groups, num_groups, missing)

    def observe(self, x: Numbers, *, weight: Numbers = 1, missing: str = "raise") -> Self:
        """Return the model after one observation `(*batch, *event)`, as a step of a `scan` needs.

        Args:
            x: One observation for each member, or one for all.
            weight: A non-negative frequency. A member whose weight is 0 does not see `x`.
            missing: `"omit"` skips a member whose `x` holds a NaN. `"raise"` refuses it.

        Returns:
            The new model, with the same shapes and dtypes.
        """
        return plus_row(self, (x,), weight, missing)

    def remove(self, x: Numbers, **arguments: Any) -> Self:
        """Return the model without rows that it was given before. This undoes `update`.

        A member that loses its last row is exactly empty. Rows that the statistics show cannot have
        been there raise `ValueError`, or under a trace make their member NaN.

        Args:
            x: As for `update`.
            **arguments: The other arguments of `update`, such as `weights` and `groups`.

        Returns:
            The new model, with the same batch shape.

        >>> pj.BernoulliModel(pj.Beta(1.0, 1.0)).update([1, 1, 0]).remove([1, 0]).posterior()
        Beta(alpha=2., beta=1.)
        """
        return without(self, emptied(self).update(x, **arguments))

    def unobserve(self, x: Numbers, **arguments: Any) -> Self:
        """Return the model without one observation. This undoes `observe`, and is as `remove`.

        Args:
            x: One observation for each member, or one for all.
            **arguments: The other arguments of `observe`. A `weight` of 0 spares a member.

        Returns:
            The new model, with the same shapes and dtypes.
        """
        return without(self, emptied(self).observe(x, **arguments))

    def merge(self, other: Self) -> Self:
        """Return the data of both models, under this one's prior.

        Their known parameters must be equal, wherever `other` has data.
        """
        return checked_under_new_prior(merged_models(self, other), other)

    def all_reduce(self, axis_name: Hashable) -> Self:
        """Return the data of all the shards along a mesh axis, or a tuple of axes, in `shard_map`.

        It is `merge` over the shards, so data that they all held beforehand count once for each.
        To add to such a model, reduce one that started empty and `merge` the result.
        """
        stats, peaks = all_reduce(merged_data, (self._stats, self._peak_sums), axis_name)
        return replace(self, _stats=stats, _peak_sums=peaks)

    def discount(self, factor: Numbers) -> Self:
        """Multiply the weight of every row so far by a factor in [0, 1]. The prior stays whole."""
        (factor,) = parameters(dtype_of(self), factor=(factor, unit_interval))
        batch = common_shape(model=self.batch_shape, factor=factor.shape)
        given = cast(factor, dtype_of(self)), factor.shape
        return each_member(self.broadcast_to(batch), _discount, given, light=True)

    def grow(self, size: int) -> Self:
        """Add empty members to the end of the last batch axis, which then has this length.

        They get the prior and the known parameters, which the old members must share.
        """
        return grown(self, as_shape([size])[0])

    def _columns(self, arguments: dict[str, Any]) -> tuple:
        """Return the schema's columns, from a dict of the arguments of `update`."""
        return tuple(arguments[name] for name, _ in self._schema.columns)

    def _update(self, columns: tuple, *options: Any) -> Self:
        """Do the work of `update`. The options are `weights`, `groups`, `num_groups`, `missing`."""
        table = read_table(self, columns, *options)
        stats = statistics_of(self._stats_type, self._events, table)
        return plus_groups(grown_for_table(self, table), stats, table.ids is not None)


@jit
def _discount(model: ModelState, factor: Array) -> Any:
    factor = jnp.broadcast_to(factor, model.batch_shape)
    factor = mask_invalid(unit_interval.contains(factor), factor)
    peaks = jax.tree.map(lambda x: x * trailing_like(factor, x), model._peak_sums)
    return replace(model, _stats=model._stats.discounted(factor), _peak_sums=peaks)
