"""Densities, moments, draws and tails of a weighted sum of distributions."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.batched import dtype_of, each_member, guarded, parameter
from prmljax.core.density import Density, at_value, parts_of, read_value, value_of, with_edges
from prmljax.core.link_scale import LinkScale
from prmljax.core.tails import count_quantile, spread_quantiles, tail_residual, tails_anywhere
from prmljax.core.univariate import Univariate
from prmljax.data import constraints
from prmljax.data.constraints import Composition, Each, Interval
from prmljax.data.inputs import Numbers, Shape, common_shape
from prmljax.data.pytree import replace
from prmljax.kernels import jit
from prmljax.kernels.blocks import map_blocks
from prmljax.mixtures.quantiles import mixture_quantile
from prmljax.numerics.elementary import log, mask_invalid, nan_unless, trailing
from prmljax.numerics.linalg.matrices import outer
from prmljax.numerics.random.simplex import categorical_draw
from prmljax.numerics.reductions.sharding import map_rows
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.special.links import Link, shifted_cuts
from prmljax.numerics.special.quantiles import log_levels
from prmljax.numerics.special.simplex import log_mix, log_shares, log_softmax, log_sum_exp, shares
from prmljax.numerics.special.tails import Tails


def _union(support: Any, axis: int) -> Any:
    """Return a set that holds the support of every component, where those lie along `axis`."""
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
    """The distribution behind `Mixture`. EM needs it, and `Mixture.fit` in turn needs EM."""

    components: Any
    _weights: Array = parameter(constraints.simplex)
    _logits: Array | None = parameter(constraints.logit_vector)
    _other_keywords: ClassVar = {"_weights": ("logits",), "_logits": ("weights",)}
    _reparameterized = False

    @property
    def _stored(self) -> Array:
        """The weights or the logits, whichever were given. The other field is None."""
        return self._weights if self._logits is None else self._logits

    def _with_stored(self, stored: Array) -> Self:
        return replace(self, **{"_weights" if self._logits is None else "_logits": stored})

    def _with_weights(self, weights: Array) -> Self:
        return self._with_stored(weights if self._logits is None else log(weights))

    def _shares(self) -> Array:
        """Return the weights, normalised."""
        return shares(self._weights) if self._logits is None else jnp.exp(log_softmax(self._logits))

    def _log_mix(self, each: Array, axis: int = -1) -> tuple[Array, Array]:
        """Return ln Σ πₖ exp(eachₖ), and each term's share. With `axis=0`, `each` is (K, N)."""
        if self._logits is None:
            return log_mix(each, trailing(self._shares(), axis + 1), axis)
        return log_sum_exp(each + trailing(log_shares(self._logits), axis + 1), axis)

    @property
    def weights(self) -> Array:
        """π. For a mixture that was built from logits, it is their softmax."""
        return self._weights if self._logits is None else each_member(self, _weights, light=True)

    @property
    def logits(self) -> Array:
        """The logarithms of the weights, up to a constant."""
        return each_member(self, _log_weights, light=True) if self._logits is None else self._logits

    @property
    def batch_shape(self) -> Shape:
        return jnp.shape(self._stored)[:-1]

    @property
    def _axis(self) -> int:
        return self._stored.ndim - 1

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

    def _valid(self) -> Array:
        rule = constraints.simplex if self._logits is None else constraints.logit_vector
        return rule.contains(self._stored) & self.components._valid().all(-1)

    def _masked(self, ok: Array) -> Self:
        masked = self._with_stored(mask_invalid(ok, self._stored))
        return replace(masked, components=self.components._masked(ok))

    def _with_component_axis(self, x: Any) -> Any:
        """Insert an axis of length 1 for the component, just before the event."""
        pairs = zip(parts_of(self, x), parts_of(self, self.event_shape), strict=True)
        return value_of(self, [jnp.expand_dims(part, -1 - len(event)) for part, event in pairs])

    def _posterior(self, x: Any, count: Array | None = None) -> tuple[Array, Array]:
        """Return ln p(x) and the responsibilities. Rows go in blocks; only `count` are real."""
        events = parts_of(self, self.event_shape)
        leads = {p.shape[: p.ndim - len(e)] for p, e in zip(parts_of(self, x), events, strict=True)}
        lead = leads.pop()
        if leads or len(lead) <= self._axis:
            return self._block_posterior(x)
        width = math.prod(common_shape(x=(*lead[1:], 1), weights=self._stored.shape))
        width *= math.prod(events[-1])

        def local(x: Any, d: Self, count: Array | None) -> tuple[Array, Array]:
            # Not a bound method, which JAX's caches would compare by its traced arrays.
            return map_blocks(lambda x: d._block_posterior(x), x, width, count)

        return map_rows(local, x, self, count)

    def _block_posterior(self, x: Any) -> tuple[Array, Array]:
        table = None if self._axis else self.components._log_prob_table(x)
        if table is not None:
            total, each = self._log_mix(table, 0)
            return total, each.T
        return self._log_mix(self.components.log_prob(self._with_component_axis(x)))

    def _log_prob(self, x: Any) -> Array:
        return self._posterior(x)[0]

    def _checked_log_prob(self, x: Any) -> Array:
        """Leave the checks to the components' `log_prob`, unless `_log_prob_table` bypasses it."""
        if not self._axis and type(self.components)._log_prob_table is not Density._log_prob_table:
            return super()._checked_log_prob(x)
        value = self._log_prob(jax.tree.map(lambda x: jnp.where(jnp.isnan(x), 1, x), x))
        if self._logits is None:
            value = nan_unless(constraints.simplex.contains(self._weights), value)
        return with_edges(self, x, value)

    def responsibilities(self, x: Numbers) -> Array:
        """Return p(k | x) (PRML 2.192), with k on the last axis. It is NaN where p(x) is 0."""
        d, x = read_value(self, x)
        return at_value(d, _responsibilities, x, light=True)

    def _average(self, values: Array) -> Array:
        weights = trailing(self._shares(), values.ndim - self._stored.ndim)
        unused = (weights == 0) & ~jnp.isfinite(values)
        return (weights * jnp.where(unused, 0, values)).sum(self._axis)

    def _resultant(self) -> tuple[Array, Array]:
        length, loc = 1 - self.components.variance, self.components.mean
        return self._average(length * jnp.sin(loc)), self._average(length * jnp.cos(loc))

    def _offsets(self) -> Any:
        """Return each component's mean less the mixture's, or 0 where that mean is infinite."""

        def offset(own: Array, whole: Array) -> Array:
            return jnp.where(jnp.isinf(own), 0, own - jnp.expand_dims(whole, self._axis))

        return jax.tree.map(offset, self.components.mean, self.mean)

    @property
    @guarded
    def mean(self) -> Any:
        """The mean, which for angles is the circular mean."""
        if self._circular:
            return jnp.arctan2(*self._resultant())
        return jax.tree.map(self._average, self.components.mean)

    @property
    @guarded
    def variance(self) -> Any:
        """The variance, which for angles is the circular variance."""
        own = self.components.variance
        if self._circular:
            return self._average(own + 2 * (1 - own) * jnp.sin(self._offsets() / 2) ** 2)
        return jax.tree.map(lambda v, offset: self._average(v + offset**2), own, self._offsets())

    @property
    @guarded
    def covariance(self) -> Array:
        """The covariance matrix, if the components have one."""
        return self._average(self.components.covariance + outer(self._offsets()))

    def _draw(self, key: Array, shape: Shape) -> Any:
        first, second = jax.random.split(key)
        chosen = categorical_draw(first, lax.stop_gradient(self._shares()), shape)
        # Either pick a component and draw from it, or draw from all and pick: whichever is smaller.
        leaves, size = jax.tree.leaves(self.components), self._stored.size
        copied = sum(x.size for x in leaves) / max(size, 1)
        drawn = self._stored.shape[-1] * math.prod(parts_of(self, self.event_shape)[-1])
        if copied <= drawn and all(x.shape[: self._axis + 1] == self._stored.shape for x in leaves):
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

    def _tails(self, x: Array) -> Tails:
        d = self._scalars()
        each = tails_anywhere(d.support, d._tails, x[..., None])
        below, above = (self._log_mix(tails.log_cdf())[0] for tails in (each, each.flipped()))
        near = jnp.where(below < above, below, above)
        return Tails(near, below < above, self._log_prob(x) - near)

    def _bounds(self) -> tuple[Numbers, Numbers]:
        low, high = (jnp.asarray(x, dtype_of(self)) for x in self._scalars()._bounds())
        used = self._stored > (0 if self._logits is None else -jnp.inf)
        return jnp.where(used, low, jnp.inf).min(-1), jnp.where(used, high, -jnp.inf).max(-1)

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        if self._scalars().support.integer:
            return count_quantile(self, p, q)
        root = mixture_quantile(*lax.stop_gradient((self.components, self._shares(), p, q)))
        return implicit(tail_residual, root, (self, *log_levels(p, q)))

    @property
    def _link_scale(self) -> LinkScale:
        return _MixtureLinkScale(self)

    def _landmarks(self, like: Array) -> Array:
        like = jnp.broadcast_to(like[..., None], (*like.shape, self._stored.shape[-1]))
        own = self._scalars()._landmarks(like)
        return _pooled(spread_quantiles(self.components, like, 33) if own is None else own)


class _MixtureLinkScale(LinkScale):
    """The mixture of the components' offsets, measured from the centre of the heaviest one."""

    @property
    def each(self) -> LinkScale:
        return self.d._scalars()._link_scale

    @property
    def link(self) -> Link:
        return self.each.link

    @property
    def centre(self) -> Array:
        heaviest = self.d._stored.argmax(-1, keepdims=True)
        return jnp.take_along_axis(self.each.centre, heaviest, -1)[..., 0]

    def _shifts(self) -> Array:
        """Return each component's centre less the mixture's, (*batch, K)."""
        return self.each.centre - self.centre[..., None]

    def log_prob(self, t: Array) -> Array:
        return self.d._log_mix(self.each.log_prob(t[..., None] - self._shifts()))[0]

    def tails(self, t: Array) -> Tails:
        each = self.each.tails(t[..., None] - self._shifts())
        below, above = ((self.d._shares() * x.cdf()).sum(-1) for x in (each, each.flipped()))
        return Tails(log(jnp.where(below < above, below, above)), below < above)

    def cuts(self, p: Array, q: Array) -> Array:
        """Return those of every component, as the mixture's quantiles would miss a light one."""
        return jnp.sort(_pooled(shifted_cuts(self.each.cuts(p, q), self._shifts())), 0)


@jit
def _weights(d: FiniteMixture) -> Array:
    return d._shares()


@jit
def _log_weights(d: FiniteMixture) -> Array:
    return log(d._shares())


def _pooled(points: Array) -> Array:
    """Reshape (points, *batch, K) to (K × points, *batch)."""
    return lax.collapse(jnp.moveaxis(points, -1, 0), 0, 2)


@jit
def _responsibilities(d: FiniteMixture, x: Any) -> Array:
    return d._masked(d._valid())._posterior(x)[1]
