"""Independent variables, taken together as one value."""

from functools import partial
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import guarded
from prmljax.core.density import lacks, parts_of, value_of, with_edges
from prmljax.core.distribution import Distribution
from prmljax.core.divergence import closed_form, has_own_formula, kl_divergence, register_kl
from prmljax.core.registry import register
from prmljax.data.constraints import Each
from prmljax.data.inputs import Shape
from prmljax.distributions.continuous.normal import Normal
from prmljax.distributions.multivariate.multivariate_normal import MultivariateNormal
from prmljax.distributions.wrappers.wrapper import Wrapper
from prmljax.kernels import jit, map_members
from prmljax.numerics.elementary import divide
from prmljax.numerics.linalg import matrices
from prmljax.numerics.special.wishart import spread_divergence


@register("Independent")
@final
class Independent(Wrapper):
    """Independent values taken together as one array, with p(x) = ∏ᵢ pᵢ(xᵢ).

    The last batch axes of `base` become the event, so `log_prob` adds over them.

    Args:
        base: Any distribution with a batch.
        ndims: How many of its batch axes to take, from the end.

    >>> pixels = pj.Independent(pj.Bernoulli(jnp.full((10, 784), 0.5)))
    >>> pixels.batch_shape, pixels.event_shape
    ((10,), (784,))
    """

    base: Distribution
    ndims: int = eqx.field(static=True)

    def __init__(self, base: Distribution, ndims: int = 1) -> None:
        if not isinstance(base, Distribution):
            raise TypeError(f"base must be a distribution, not {type(base).__name__}")
        if ndims not in range(len(base.batch_shape) + 1):
            raise ValueError(f"ndims is {ndims}, but base has the batch shape {base.batch_shape}")
        self.base, self.ndims = base, int(ndims)

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(-self.ndims, 0))

    @property
    def batch_shape(self) -> Shape:
        return self.base.batch_shape[: len(self.base.batch_shape) - self.ndims]

    @property
    def event_shape(self) -> Any:
        own = self.base.batch_shape[len(self.batch_shape) :]
        return value_of(
            self.base, [own + event for event in parts_of(self.base, self.base.event_shape)]
        )

    @property
    def support(self) -> Any:
        return value_of(
            self.base, [Each(s, self.ndims) for s in parts_of(self.base, self.base.support)]
        )

    def _valid(self) -> Array:
        return self.base._valid().all(self._axes)

    @property
    def _circular(self) -> bool:
        return self.base._circular

    @property
    def _reparameterized(self) -> bool:
        return self.base._reparameterized

    def _draw(self, key: Array, shape: Shape) -> Any:
        return self.base.sample(key, shape)

    def _log_prob(self, x: Any) -> Array:
        return jnp.sum(self.base.log_prob(x), self._axes)

    def _checked_log_prob(self, x: Any) -> Array:
        each = self.base.log_prob(x)
        value = each.sum(self._axes)
        if not parts_of(self, self.support)[0].integer:
            # An entry off the support outweighs one of infinite density.
            clash = jnp.isnan(value) & ~jnp.isnan(abs(each).sum(self._axes))
            value = jnp.where(clash, -jnp.inf, value)
        return with_edges(self, x, value)

    @guarded
    def entropy(self) -> Array:
        return self.base.entropy().sum(self._axes)

    @property
    @guarded
    def mean(self) -> Any:
        return self.base.mean

    @property
    @guarded
    def variance(self) -> Any:
        return self.base.variance

    @property
    @guarded
    def std(self) -> Any:
        return self.base.std

    @property
    @guarded
    def covariance(self) -> Array:
        """The diagonal matrix, for a vector of scalars."""
        if self.ndims != 1 or self.base.event_shape != ():
            raise lacks(self, "the covariance of anything but a vector of scalars")
        return jnp.where(jnp.eye(self.event_shape[0], dtype=bool), self.variance[..., None], 0)

    @property
    @guarded
    def mode(self) -> Any:
        return self.base.mode

    def _scalar_marginals(self) -> tuple[Any, str]:
        return self.base._scalar_marginals()


@jit(static_argnums=0)
def _total(axes: tuple[int, ...], x: Array) -> Array:
    return x.sum(axes)


@closed_form
def _sum_in_one_kernel(p: Independent, q: Independent) -> Array:
    return p.base._kl(q.base).sum(p._axes)


@register_kl(Independent, Independent)
def _sum_of_divergences(p: Independent, q: Independent) -> Array:
    if p.ndims != q.ndims:
        raise TypeError(f"kl_divergence needs one ndims, but got {p.ndims} and {q.ndims}")
    p._check_comparable(q)
    if has_own_formula(p.base, q.base):
        p.base._check_comparable(q.base)
        return _sum_in_one_kernel(p, q)
    each = kl_divergence(p.base, q.base)
    return map_members(
        partial(_total, p._axes), (each, each.shape[: each.ndim - p.ndims]), light=True
    )


def _diagonal(d: Any, full: MultivariateNormal) -> Normal:
    """Return the base of `d`, after a check that it is a Gaussian of the same size as `full`."""
    if not isinstance(d.base, Normal):
        raise TypeError(
            "kl_divergence has a closed form for a MultivariateNormal and an Independent of "
            f"Normal, but not of {type(d.base).__name__}; give it one with `extend.register_kl`"
        )
    d._check_comparable(full)
    return d.base


@register_kl(Independent, MultivariateNormal)
@closed_form
def _from_diagonal(p: Independent, q: MultivariateNormal) -> Array:
    own = _diagonal(p, q)
    shift = matrices.square_norm(matrices.solve(q.scale_tril, own.loc - q.loc))
    return spread_divergence(matrices.invert(q.scale_tril) * own.scale[..., None, :]) + shift / 2


@register_kl(MultivariateNormal, Independent)
@closed_form
def _to_diagonal(p: MultivariateNormal, q: Independent) -> Array:
    other = _diagonal(q, p)
    shift = matrices.square_norm(other._standardize(p.loc))
    return spread_divergence(divide(p._factor, other.scale[..., None])) + shift / 2
