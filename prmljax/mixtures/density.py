"""Densities, moments, draws and tails of a weighted sum of distributions."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.batched import dtype_of, parameter
from prmljax.core.density import at_value, parts_of, read_value, value_of
from prmljax.core.univariate import Counting, Univariate, tail_residual
from prmljax.data import constraints
from prmljax.data.constraints import Composition, Each, Interval
from prmljax.data.inputs import Numbers, Shape, common_shape
from prmljax.data.pytree import assemble, replace
from prmljax.numerics.elementary import epsilon, mask_invalid, trailing
from prmljax.numerics.linalg.matrices import outer
from prmljax.numerics.modes import jit
from prmljax.numerics.random.simplex import categorical_draw
from prmljax.numerics.reductions.blocks import map_blocks
from prmljax.numerics.reductions.sharding import map_rows
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import bracketed
from prmljax.numerics.special.quantiles import log_levels
from prmljax.numerics.special.simplex import log_mix, shares


def _union(support: Any, axis: int) -> Any:
    """A set that holds the support of every component. Its bounds lack their `axis`."""
    if isinstance(support, tuple):
        return tuple(_union(part, axis) for part in support)
    if isinstance(support, Each):
        return replace(support, base=_union(support.base, axis))
    if isinstance(support, Composition):
        return Each(constraints.count)
    if not isinstance(support, Interval):
        return support
    ends: dict[str, Any] = {"low": jnp.min, "high": jnp.max}
    wide = {k: f(x, axis) for k, f in ends.items() if jnp.ndim(x := getattr(support, k)) > axis}
    return replace(support, **wide) if wide else support


class FiniteMixture(Univariate):
    """A `Mixture` without its constructor and its fit, which EM is written for."""

    components: Any
    weights: Array = parameter(constraints.simplex)
    _reparameterized = False

    @property
    def _axis(self) -> int:
        return self.weights.ndim - 1

    @property
    def event_shape(self) -> Any:
        return self.components.event_shape

    @property
    def support(self) -> Any:
        return _union(self.components.support, self._axis)

    @property
    def _value_dtype(self) -> Any:
        return self.components._value_dtype

    @property
    def _circular(self) -> bool:
        return self.components._circular

    def _is_separable(self) -> bool:
        return self.components._is_separable()

    def _pads_draws(self) -> bool:
        return self.components._pads_draws()

    def _valid(self) -> Array:
        return super()._valid() & self.components._valid().all(-1)

    def _masked(self, ok: Array) -> Self:
        return assemble(
            type(self),
            weights=mask_invalid(ok, self.weights),
            components=self.components._masked(ok),
        )

    def _with_component_axis(self, x: Any) -> Any:
        """A value with an axis of length 1 for the component."""
        pairs = zip(parts_of(self, x), parts_of(self, self.event_shape), strict=True)
        return value_of(self, [jnp.expand_dims(part, -1 - len(event)) for part, event in pairs])

    def _posterior(self, x: Any, count: Array | None = None) -> tuple[Array, Array]:
        """ln p(x) and the responsibilities. Many rows are taken in blocks, up to `count`."""
        events = parts_of(self, self.event_shape)
        leads = {p.shape[: p.ndim - len(e)] for p, e in zip(parts_of(self, x), events, strict=True)}
        lead = leads.pop()
        if leads or len(lead) <= self._axis:
            return self._block_posterior(x)
        width = math.prod(common_shape(x=(*lead[1:], 1), weights=self.weights.shape))
        width *= math.prod(events[-1])

        def local(x: Any, d: Self, count: Array | None) -> tuple[Array, Array]:
            # Not a bound method, which JAX's caches would compare by its traced arrays.
            return map_blocks(lambda x: d._block_posterior(x), x, width, count)

        return map_rows(local, x, self, count)

    def _block_posterior(self, x: Any) -> tuple[Array, Array]:
        weights = shares(self.weights)
        table = None if self._axis else self.components._log_prob_table(x)
        if table is not None:
            total, each = log_mix(table, weights[:, None], 0)
            return total, each.T
        return log_mix(self.components.log_prob(self._with_component_axis(x)), weights, -1)

    def _log_prob(self, x: Any) -> Array:
        return self._posterior(x)[0]

    def responsibilities(self, x: Numbers) -> Array:
        """p(k | x) (PRML 2.192), with k on the last axis. NaN where p(x) is 0."""
        d, x = read_value(self, x)
        return at_value(d, _responsibilities, x, light=True)

    def _average(self, values: Array) -> Array:
        weights = trailing(shares(self.weights), values.ndim - self.weights.ndim)
        unused = (weights == 0) & ~jnp.isfinite(values)
        return (weights * jnp.where(unused, 0, values)).sum(self._axis)

    def _resultant(self) -> tuple[Array, Array]:
        length, loc = 1 - self.components.variance, self.components.mean
        return self._average(length * jnp.sin(loc)), self._average(length * jnp.cos(loc))

    def _offsets(self) -> Any:
        """Each component's mean less the mixture's. An infinite mean shows in its variance."""

        def offset(own: Array, whole: Array) -> Array:
            return jnp.where(jnp.isinf(own), 0, own - jnp.expand_dims(whole, self._axis))

        return jax.tree.map(offset, self.components.mean, self.mean)

    @property
    def mean(self) -> Any:
        """For angles, the circular mean."""
        if self._circular:
            return jnp.arctan2(*self._resultant())
        return jax.tree.map(self._average, self.components.mean)

    @property
    def variance(self) -> Any:
        """For angles, the circular variance."""
        own = self.components.variance
        if self._circular:
            return self._average(own + 2 * (1 - own) * jnp.sin(self._offsets() / 2) ** 2)
        return jax.tree.map(lambda v, offset: self._average(v + offset**2), own, self._offsets())

    @property
    def covariance(self) -> Array:
        """For components that have one."""
        return self._average(self.components.covariance + outer(self._offsets()))

    def _draw(self, key: Array, shape: Shape) -> Any:
        first, second = jax.random.split(key)
        chosen = categorical_draw(first, lax.stop_gradient(shares(self.weights)), shape)
        leaves, size = jax.tree.leaves(self.components), self.weights.size
        copied = sum(x.size for x in leaves) / max(size, 1)
        drawn = self.weights.shape[-1] * math.prod(parts_of(self, self.event_shape)[-1])
        if copied <= drawn and all(x.shape[: self._axis + 1] == self.weights.shape for x in leaves):
            members = jnp.indices(self.batch_shape, jnp.int32, sparse=True)
            return self.components[(*members, chosen)].sample(second)

        def pick(x: Array) -> Array:
            index = trailing(chosen, x.ndim - chosen.ndim)
            return jnp.take_along_axis(x, index, chosen.ndim).squeeze(chosen.ndim)

        return jax.tree.map(pick, self.components.sample(second, shape))

    def _scalars(self) -> Any:
        if not isinstance(self.components, Univariate) or self._circular:
            name = type(self.components).__name__
            raise NotImplementedError(f"a mixture of {name} has no cdf or quantiles")
        return self.components

    def _log_cdf(self, x: Array) -> Array:
        return log_mix(self._scalars().log_cdf(x[..., None]), shares(self.weights), -1)[0]

    def _log_sf(self, x: Array) -> Array:
        return log_mix(self._scalars().log_sf(x[..., None]), shares(self.weights), -1)[0]

    def _bounds(self) -> tuple[Numbers, Numbers]:
        low, high = (jnp.asarray(x, dtype_of(self)) for x in self._scalars()._bounds())
        used = self.weights > 0
        return jnp.where(used, low, jnp.inf).min(-1), jnp.where(used, high, -jnp.inf).max(-1)

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        if self._scalars().support.integer:
            return Counting._inverse_tails(self, p, q)  # type: ignore[arg-type]
        params = (self, *log_levels(p, q))
        d, *levels = lax.stop_gradient(params)
        own = d._scalars()._inverse_tails(*lax.stop_gradient((p[..., None], q[..., None])))

        def propose(x: Array) -> tuple[Array, Array]:
            error, slope = tail_residual(x, d, *levels)
            # In a gap between components the cdf is flat: any point will do, and no step is safe.
            reached = abs(error) <= 4 * epsilon(x) * (1 - jnp.minimum(*levels))
            return jnp.where(reached, 0, -error / slope), reached

        low, high = own.min(-1), own.max(-1)
        root = bracketed(propose, low / 2 + high / 2, low, high)
        return implicit(tail_residual, root, params)


@jit
def _responsibilities(d: FiniteMixture, x: Any) -> Array:
    return d._masked(d._valid())._posterior(x)[1]
