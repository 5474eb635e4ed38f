"""The distribution of an invertible function of a variable."""

import functools
from typing import Any, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import astype, dtype_of, each_member, guarded
from prmljax.core.density import lacks, require_same
from prmljax.core.distribution import Distribution
from prmljax.core.divergence import by_quadrature, kl_divergence, register_kl
from prmljax.core.ends import within
from prmljax.core.link_scale import KnownLinkScale, LinkScale
from prmljax.core.registry import check_parts, register
from prmljax.core.tails import spread_quantiles, tails_anywhere
from prmljax.core.univariate import Univariate
from prmljax.data.constraints import Each, Interval, finite_arrays
from prmljax.data.inputs import Shape, common_shape
from prmljax.data.pytree import replace
from prmljax.distributions.wrappers import foreign_bijector
from prmljax.distributions.wrappers.bijectors import Affine, Bijector, with_dtype
from prmljax.distributions.wrappers.wrapper import Wrapper
from prmljax.kernels import if_concrete, jit
from prmljax.numerics.elementary import mask_invalid, nan_unless
from prmljax.numerics.linalg.matrices import outer
from prmljax.numerics.special import links
from prmljax.numerics.special.tails import Tails

_METHODS = "forward_and_log_det", "inverse_and_log_det"


@register("Transformed")
@final
class Transformed(Wrapper, Univariate):
    """y = f(x) for x from `base`, so p(y) = p(x) |dx/dy| (PRML 1.27).

    With a bijector from `pj.bijectors`, a scalar keeps its cdf and its quantiles, and a draw that
    would round onto an end of the support is moved inside. Only `Affine` keeps the moments.

    Args:
        base: A continuous distribution of numbers, or of arrays of them.
        bijector: One of `pj.bijectors`, whose parameters broadcast against the values. Or any
            pytree with distrax's `forward_and_log_det` and `inverse_and_log_det`: that is called
            on one value at a time, the whole batch shares it, and it cannot be saved.

    >>> d = pj.Transformed(pj.Normal(0.0, 1.0), pj.bijectors.Affine(1.0, -2.0))
    >>> round(float(d.quantile(0.9)), 4)
    3.5631
    """

    _bijector: Any
    _settings: Any = eqx.field(static=True)
    """The leaves of a foreign bijector that are not arrays, if it has any."""

    def __init__(self, base: Distribution, bijector: Any) -> None:
        _check_kinds(base, bijector)
        if not isinstance(bijector, Bijector):
            foreign_bijector.check_keeps_shape(bijector, base)
            self.base, (self._bijector, self._settings) = base, foreign_bijector.split(bijector)
            return
        event = base.event_shape
        shape = common_shape(values=base.batch_shape + event, bijector=bijector.batch_shape)
        batch = shape[: len(shape) - len(event)]
        if batch + event != shape:
            raise ValueError(f"a bijector of shape {shape} does not fit values of {event}")
        dtype = max([dtype_of(base), *(x.dtype for x in jax.tree.leaves(bijector))])
        self.base = astype(base, dtype).broadcast_to(batch)
        self._bijector, self._settings = with_dtype(bijector, dtype).broadcast_to(shape), None

    @property
    def bijector(self) -> Any:
        """The map f."""
        return foreign_bijector.joined(self._bijector, self._settings)

    @property
    def _foreign(self) -> bool:
        """Whether the bijector is another library's."""
        return not isinstance(self._bijector, Bijector)

    @property
    def event_shape(self) -> Shape:
        return self.base.event_shape

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.event_shape), 0))

    @property
    def _image(self) -> Interval:
        """The interval that each entry of y lies in."""
        return self._bijector._image(_entries(self.base.support))

    @property
    def support(self) -> Any:
        if self._foreign:
            return finite_arrays(len(self._axes))
        return Each(self._image, len(self._axes)) if self._axes else self._image

    @property
    def _reparameterized(self) -> bool:
        return self.base._reparameterized

    def _shown(self) -> dict[str, Any]:
        return {"base": self.base, "bijector": self.bijector}

    def _saved_parts(self) -> dict[str, Any]:
        if self._foreign:
            kind = type(self.bijector).__name__
            raise TypeError(f"cannot save a Transformed by a {kind}, only by one of pj.bijectors")
        return self._shown()

    @classmethod
    def _from_saved(cls, parts: dict[str, Any]) -> Self:
        check_parts(cls, parts, ("base", "bijector"))
        return cls(**parts)

    def _is_separable(self) -> bool:
        return not self._foreign and self.base._is_separable()

    def broadcast_to(self, shape: int | Shape) -> Self:
        """The same object, repeated over a larger batch."""
        if self._foreign:
            return replace(self, base=self.base.broadcast_to(shape))
        return super().broadcast_to(shape)

    def __getitem__(self, index: Any) -> Self:
        return replace(self, base=self.base[index]) if self._foreign else super().__getitem__(index)

    def _valid(self) -> Array:
        if self._foreign:
            floats = filter(eqx.is_inexact_array, jax.tree.leaves(self._bijector))
            known = (~jnp.isnan(x).any() for x in floats)
            return functools.reduce(jnp.logical_and, known, self.base._valid())
        ok = self._bijector._valid()
        return self.base._valid() & (ok.all(self._axes) if ok.ndim else ok)

    def _masked(self, ok: Array) -> Self:
        bijector = self._bijector if self._foreign else mask_invalid(ok, self._bijector)
        return replace(self, base=self.base._masked(ok), _bijector=bijector)

    def _inverse_in_range(self, y: Array) -> tuple[Array, Array]:
        """Return x and ln |dx/dy|, for a y in the support."""
        x, log_det = self._bijector._inverse_in_range(
            jnp.where(jnp.isinf(y), self._image._inner_point(y), y)
        )
        own = _entries(self.base.support)
        log_det = jnp.where(jnp.isinf(y), -jnp.inf, log_det)
        return within(x, own.low, own.high, own.closed), log_det.sum(self._axes)

    def _forward_in_support(self, x: Array) -> Array:
        """Return f(x), moved inside the support if it rounds onto an end."""
        image = self._image
        return within(self._bijector._forward(x)[0], image.low, image.high)

    @property
    def _is_affine(self) -> bool:
        return not self._foreign and all(isinstance(f, Affine) for f in self._bijector._steps())

    def _draw(self, key: Array, shape: Shape) -> Array:
        x = self.base.sample(key, shape)
        if self._foreign:
            forward = self.bijector.forward_and_log_det
            return foreign_bijector.on_each_value(forward, x, self.event_shape)[0]
        return self._forward_in_support(x)

    def _log_prob(self, x: Array) -> Array:
        if self._foreign:
            inner = _entries(self.base.support)._inner_point(x)
            return foreign_bijector.log_prob(self.base, self.bijector, x, inner)
        x, log_det = self._inverse_in_range(x)
        return self.base.log_prob(x) + log_det

    def _require_cdf(self) -> None:
        if self._foreign or self._axes or not isinstance(self.base, Univariate):
            raise NotImplementedError(
                "a Transformed has a cdf and quantiles only if its base is a scalar that has "
                "them, and its bijector is one of pj.bijectors"
            )

    def _is_decreasing(self) -> Array:
        """Return where f is decreasing."""
        self._require_cdf()
        signs = (f.scale < 0 for f in self._bijector._steps() if isinstance(f, Affine))
        return functools.reduce(jnp.logical_xor, signs, jnp.array(False))

    def _tails(self, x: Array) -> Tails:
        falls, image = self._is_decreasing(), self._image
        point, log_det = self._inverse_in_range(x)
        tails = tails_anywhere(self.base.support, self.base._tails, point).flipped(falls)
        tails = tails.fixed(x <= image.low, x >= image.high)
        return tails._replace(log_hazard=self.base._log_prob(point) + log_det - tails.log_near)

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        falls = self._is_decreasing()
        x = self.base._inverse_tails(jnp.where(falls, q, p), jnp.where(falls, p, q))
        return self._bijector._forward(x)[0]

    def _landmarks(self, like: Array) -> Array | None:
        self._require_cdf()
        own = self.base._landmarks(like)
        if own is not None:
            return self._forward_in_support(own)
        return None if self._is_affine else spread_quantiles(self, like, 128)

    @property
    def _link_scale(self) -> LinkScale:
        self._require_cdf()
        is_link_of_y = self._bijector._inverse_link is LinkScale(self).link
        if is_link_of_y and self.base._link_scale.link is links.IDENTITY:
            return KnownLinkScale(self, self.base)
        return LinkScale(self) if self._is_affine else _SquashedLinkScale(self)

    @guarded
    def entropy(self) -> Array:
        return jnp.log(abs(self._slope("its entropy"))).sum(self._axes) + self.base.entropy()

    @property
    def _has_moments(self) -> bool:
        return self._is_affine

    def _slope(self, what: str) -> Array:
        """Return dy/dx. If that is not constant, raise that there is no formula for `what`."""
        if not self._is_affine:
            raise lacks(self, f"{what}, unless its bijector is affine")
        return functools.reduce(jnp.multiply, (f.scale for f in self._bijector._steps()))

    @property
    @guarded
    def mean(self) -> Array:
        self._slope("its mean")
        return self._bijector._forward(self.base.mean)[0]

    @property
    @guarded
    def variance(self) -> Array:
        return self._slope("its variance") ** 2 * self.base.variance

    @property
    @guarded
    def std(self) -> Array:
        return abs(self._slope("its variance")) * self.base.std

    @property
    @guarded
    def covariance(self) -> Array:
        """cov[y], if the base has a covariance."""
        return outer(self._slope("its covariance")) * self.base.covariance

    @property
    @guarded
    def mode(self) -> Array:
        self._slope("its mode")
        return self._bijector._forward(self.base.mode)[0]


class _SquashedLinkScale(LinkScale):
    """The link scale under a map such as tanh, which rounds a tail onto an end of the support."""

    def rounded_mass(self) -> Array:
        d = self.d
        low, high = (jnp.full(d.batch_shape, end, dtype_of(d)) for end in d._bounds())
        tails = d._tails(within(jnp.stack([low, high]), low, high))
        return jnp.stack([tails.cdf()[0], tails.flipped().cdf()[1]])


def _check_kinds(base: Any, bijector: Any) -> None:
    if not isinstance(base, Distribution):
        raise TypeError(f"base must be a distribution, not {type(base).__name__}")
    entries = _entries(base.support)
    if not isinstance(entries, Interval) or entries.integer or entries.has_atom or base._circular:
        raise TypeError(
            "base must be a continuous distribution of numbers on a line, or of free arrays of "
            f"them, unlike this {type(base).__name__}"
        )
    if isinstance(bijector, type) or not all(hasattr(bijector, name) for name in _METHODS):
        raise TypeError(
            "bijector must be an instance, such as `pj.bijectors.Exp()`, with the methods "
            f"{' and '.join(_METHODS)}, not {bijector!r}"
        )


def _entries(support: Any) -> Any:
    """Return the set that each entry of a value lies in."""
    return _entries(support.base) if isinstance(support, Each) else support


@if_concrete
def _differ(first: Any, second: Any) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return any(np.any(np.not_equal(*map(np.asarray, pair))) for pair in pairs)


@jit
def _if_shared(p: Transformed, q: Transformed, value: Array) -> Array:
    """Return `value`, or NaN unless both are valid and have one bijector."""
    for same in jax.tree.leaves(jax.tree.map(jnp.equal, p._bijector, q._bijector)):
        value = nan_unless(same.all(None if p._foreign else p._axes), value)
    return nan_unless(p._valid() & q._valid(), value)


@register_kl(Transformed, Transformed)
def _divergence_of_bases(p: Transformed, q: Transformed) -> Array:
    """Return the divergence of the bases, which a shared bijector does not change."""
    ours, theirs = ((jax.tree.structure(d._bijector), d._settings) for d in (p, q))
    if ours != theirs or (not p.event_shape and _differ(p._bijector, q._bijector)):
        return by_quadrature(p, q)
    jax.tree.map(functools.partial(require_same, "bijector"), p._bijector, q._bijector)
    value = kl_divergence(p.base, q.base)
    return each_member(p, _if_shared, (q, q.batch_shape), (value, value.shape), light=True)
