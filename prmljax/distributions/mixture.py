"""Finite mixtures."""

import math
from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.core import constraints
from prmljax.core.batched import guarded, parameter, spoil
from prmljax.core.constraints import Composition, Each, Interval
from prmljax.core.distribution import Distribution
from prmljax.core.inputs import Numbers, Shape, common_shape, parameters
from prmljax.core.univariate import Counting, Univariate
from prmljax.distributions.multivariate_normal import MultivariateNormal
from prmljax.distributions.von_mises import VonMises
from prmljax.numerics.blocks import map_blocks
from prmljax.numerics.elementary import epsilon, log, trailing
from prmljax.numerics.matrices import outer
from prmljax.numerics.padding import stored
from prmljax.numerics.quantiles import log_levels, miss
from prmljax.numerics.roots import bracketed, implicit
from prmljax.numerics.sharding import map_rows
from prmljax.numerics.simplex import categorical_draw, shares
from prmljax.numerics.tails import Tails


def _union(support: Any, axis: int) -> Any:
    """A set that holds the support of every component. Its bounds lack their `axis`."""
    if isinstance(support, tuple):
        return tuple(_union(part, axis) for part in support)
    if isinstance(support, Each):
        return support._replace(base=_union(support.base, axis))
    if isinstance(support, Composition):
        return Each(constraints.count)
    if not isinstance(support, Interval):
        return support
    ends: dict[str, Any] = {"low": jnp.min, "high": jnp.max}
    wide = {k: f(x, axis) for k, f in ends.items() if jnp.ndim(x := getattr(support, k)) > axis}
    return support._replace(**wide) if wide else support


def normalize(joint: Array, axis: int = -1) -> tuple[Array, Array]:
    """ln Σ exp and the softmax. Where every term is −inf they are −inf and NaN."""
    top = lax.stop_gradient(joint.max(axis, keepdims=True))
    impossible = top == -jnp.inf
    terms = jnp.exp(jnp.where(impossible, 0, joint - top))
    total = terms.sum(axis, keepdims=True)
    return (top + jnp.log(total)).squeeze(axis), terms * jnp.where(impossible, jnp.nan, 1 / total)


@final
class Mixture(Univariate):
    """Σₖ πₖ pₖ(x) (PRML 2.188): `weights` is π, and the last batch axis of `components` is k.

    A mixture of scalars that have a cdf has one too, with quantiles and intervals.

    >>> d = pj.Mixture([0.25, 0.75], pj.Normal([0.0, 4.0], 1.0))
    >>> float(d.mean), [round(float(p), 3) for p in d.responsibilities(2.0)]
    (3.0, [0.25, 0.75])
    """

    components: Any
    weights: Array = parameter(constraints.simplex)

    def __init__(self, weights: Numbers, components: Distribution) -> None:
        if not isinstance(components, Distribution):
            raise TypeError(f"components must be a distribution, not {type(components).__name__}")
        (given,) = parameters(components._dtype, weights=(weights, constraints.simplex))
        if given.shape[-1:] != components.batch_shape[-1:]:
            raise ValueError(
                f"there are {given.shape[-1]} weights, but components has the batch shape "
                f"{components.batch_shape}, whose last axis must have that length"
            )
        shape = common_shape(weights=given.shape, components=components.batch_shape)
        self.weights = stored(given, shape)
        self.components = components._astype(given.dtype).broadcast_to(shape)

    @classmethod
    def fit(
        cls,
        x: Numbers,
        *,
        family: type[Distribution],
        num_components: int,
        key: Array,
        weights: Numbers = None,
        missing: str = "raise",
        restarts: int = 4,
        steps: int = 500,
        tol: float = 1e-8,
        **fixed: Numbers,
    ) -> Self:
        """The best of several runs of `pj.em` from k-means++ starts (PRML 9.2).

        It warns if a component collapses onto a point, or if EM has not converged.

        Args:
            x: `(N, *event)`. Any further axes make the components `Independent`, so `Normal` with
                `(N, D)` data gives diagonal Gaussians.
            family: A class that has `fit`.
            num_components: K.
            key: Seeds the starts.
            weights: A non-negative frequency for each row.
            missing: `"omit"` skips rows that hold a NaN. `"raise"` refuses them.
            restarts: The number of starts.
            steps: As for `pj.em`.
            tol: As for `pj.em`.
            **fixed: The components' parameters to hold, such as `df=4`.
        """
        from prmljax.distributions.em import fit_mixture  # which is built on this class

        settings = num_components, restarts, steps, tol
        return fit_mixture(family, x, weights, missing, key, fixed, *settings)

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

    def _is_separable(self) -> bool:
        return self.components._is_separable()

    def _pads_draws(self) -> bool:
        return self.components._pads_draws()

    def _valid(self) -> Array:
        return super()._valid() & self.components._valid().all(-1)

    def _spoiled(self, ok: Array) -> Self:
        return self._of(weights=spoil(ok, self.weights), components=self.components._spoiled(ok))

    def _beside(self, x: Any) -> Any:
        """A value with an axis of length 1 for the component."""
        pairs = zip(self._parts(x), self._parts(self.event_shape), strict=True)
        return self._whole([jnp.expand_dims(part, -1 - len(event)) for part, event in pairs])

    def _posterior(self, x: Any, count: Array | None = None) -> tuple[Array, Array]:
        """ln p(x) and the responsibilities. Many rows are taken in blocks, up to `count`."""
        events = self._parts(self.event_shape)
        leads = {p.shape[: p.ndim - len(e)] for p, e in zip(self._parts(x), events, strict=True)}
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
        prior = log(shares(self.weights))
        if isinstance(self.components, MultivariateNormal) and (self._axis, x.ndim) == (0, 2):
            total, each = normalize(prior[:, None] + self.components._log_prob_table(x), 0)
            return total, each.T
        return normalize(prior + self.components.log_prob(self._beside(x)))

    def _log_prob(self, x: Any) -> Array:
        return self._posterior(x)[0]

    def responsibilities(self, x: Numbers) -> Array:
        """p(k | x) (PRML 2.192), with k on the last axis. NaN where p(x) is 0."""
        d, x = self._with_value(x)
        return d._at(_responsibilities, x, light=True)

    def _average(self, values: Array) -> Array:
        weights = trailing(shares(self.weights), values.ndim - self.weights.ndim)
        unused = (weights == 0) & ~jnp.isfinite(values)
        return (weights * jnp.where(unused, 0, values)).sum(self._axis)

    def _resultant(self) -> tuple[Array, Array]:
        length, loc = 1 - self.components.variance, self.components.loc
        return self._average(length * jnp.sin(loc)), self._average(length * jnp.cos(loc))

    def _offsets(self) -> Any:
        """Each component's mean less the mixture's. An infinite mean shows in its variance."""

        def offset(own: Array, whole: Array) -> Array:
            return jnp.where(jnp.isinf(own), 0, own - jnp.expand_dims(whole, self._axis))

        return jax.tree.map(offset, self.components.mean, self.mean)

    @property
    @guarded
    def mean(self) -> Any:
        """For angles, the circular mean."""
        if isinstance(self.components, VonMises):
            return jnp.arctan2(*self._resultant())
        return jax.tree.map(self._average, self.components.mean)

    @property
    @guarded
    def variance(self) -> Any:
        """For angles, the circular variance."""
        own = self.components.variance
        if isinstance(self.components, VonMises):
            return self._average(own + 2 * (1 - own) * jnp.sin(self._offsets() / 2) ** 2)
        return jax.tree.map(lambda v, offset: self._average(v + offset**2), own, self._offsets())

    @property
    @guarded
    def covariance(self) -> Array:
        """For components that have one."""
        return self._average(self.components.covariance + outer(self._offsets()))

    def _draw(self, key: Array, shape: Shape) -> Any:
        first, second = jax.random.split(key)
        chosen = categorical_draw(first, lax.stop_gradient(shares(self.weights)), shape)
        leaves, size = jax.tree.leaves(self.components), self.weights.size
        copied = sum(x.size for x in leaves) / max(size, 1)
        drawn = self.weights.shape[-1] * math.prod(self._parts(self.event_shape)[-1])
        if copied <= drawn and all(x.shape[: self._axis + 1] == self.weights.shape for x in leaves):
            members = jnp.indices(self.batch_shape, jnp.int32, sparse=True)
            return self.components[(*members, chosen)].sample(second)

        def pick(x: Array) -> Array:
            index = trailing(chosen, x.ndim - chosen.ndim)
            return jnp.take_along_axis(x, index, chosen.ndim).squeeze(chosen.ndim)

        return jax.tree.map(pick, self.components.sample(second, shape))

    def _scalars(self) -> Any:
        if not isinstance(self.components, Univariate) or isinstance(self.components, VonMises):
            name = type(self.components).__name__
            raise NotImplementedError(f"a mixture of {name} has no cdf or quantiles")
        return self.components

    def _tails(self, x: Array) -> Tails:
        d, log_weights = self._scalars(), log(shares(self.weights))
        below, above = (normalize(log_weights + f(x[..., None]))[0] for f in (d.log_cdf, d.log_sf))
        near = jnp.where(below < above, below, above)
        return Tails(near, below < above, self._log_prob(x) - near)

    def _bounds(self) -> tuple[Numbers, Numbers]:
        low, high = (jnp.asarray(x, self._dtype) for x in self._scalars()._bounds())
        used = self.weights > 0
        return jnp.where(used, low, jnp.inf).min(-1), jnp.where(used, high, -jnp.inf).max(-1)

    def _quantile(self, p: Array, q: Array) -> Array:
        if self._scalars().support.integer:
            return Counting._quantile(self, p, q)  # type: ignore[arg-type]
        params = (self, *log_levels(p, q))
        d, *levels = lax.stop_gradient(params)
        own = d._scalars()._quantile(*lax.stop_gradient((p[..., None], q[..., None])))

        def propose(x: Array) -> tuple[Array, Array]:
            error, slope = _residual(x, d, *levels)
            return -error / slope, abs(error) < epsilon(x) ** 0.6

        low, high = own.min(-1), own.max(-1)
        root = bracketed(propose, low / 2 + high / 2, low, high)
        return implicit(_residual, root, params)


def _residual(x: Array, d: Mixture, log_p: Array, log_q: Array) -> tuple[Array, Array]:
    return miss(d._tails(x), log_p, log_q)


@jax.jit
def _responsibilities(d: Mixture, x: Any) -> Array:
    return d._spoiled(d._valid())._posterior(x)[1]


def is_angle(d: Any) -> bool:
    """Whether the values of `d` are angles."""
    return is_angle(d.components) if isinstance(d, Mixture) else isinstance(d, VonMises)
