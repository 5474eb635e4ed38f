"""Invertible maps that act on each number alone."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import Batched, astype, each_member, parameter
from prmljax.core.ends import within
from prmljax.core.registry import register
from prmljax.data.constraints import Interval, real
from prmljax.data.inputs import Numbers, Shape, as_floats, common_shape
from prmljax.kernels import jit
from prmljax.numerics.elementary import divide, log, log1mexp, mask_invalid, sigmoid, softplus
from prmljax.numerics.special import links
from prmljax.numerics.special.bijections import Bijection


class Bijector(Batched):
    """A monotone y = f(x) of any real x. The methods have distrax's names."""

    _range: ClassVar[tuple[float, float]] = -math.inf, math.inf
    """The ends of the image of the whole line."""
    _inverse_link: ClassVar[links.Link | None] = None
    """The link that is its inverse, if one is."""

    @property
    def batch_shape(self) -> Shape:
        return ()

    @abc.abstractmethod
    def _forward(self, x: Array) -> tuple[Array, Array]:
        """Return f(x) and ln |dy/dx|."""

    @abc.abstractmethod
    def _inverse(self, y: Array) -> tuple[Array, Array]:
        """Return f⁻¹(y) and ln |dx/dy|."""

    def _steps(self) -> tuple["Bijector", ...]:
        """Return its simple parts, in the order in which they act."""
        return (self,)

    def _image(self, x: Interval) -> Interval:
        """Return the image of an interval. Ends that are Python numbers stay so under a trace."""

        def moved(end: Any) -> Any:
            if not isinstance(end, int | float):
                return self.forward(end)
            if math.isinf(end):
                return self._range[end > 0]
            with jax.ensure_compile_time_eval(), jax.enable_x64():
                return float(self._forward(jnp.asarray(float(end)))[0])

        return Interval(moved(x.low), moved(x.high), x.closed)

    def _inverse_in_range(self, y: Array) -> tuple[Array, Array]:
        """Return `_inverse`, at a y that only rounding can have put out of range."""
        return self._inverse(within(y, *self._range))

    def _call(self, name: str, x: Numbers) -> tuple[Array, Array]:
        (x,) = as_floats({"x": x}, *(leaf.dtype for leaf in jax.tree.leaves(self)))
        common_shape(x=x.shape, bijector=self.batch_shape)
        kernel = functools.partial(_mapped, name)
        return each_member(with_dtype(self, x.dtype), kernel, (x, x.shape), light=True)

    def forward(self, x: Numbers) -> Array:
        """f(x)."""
        return self._call("_forward", x)[0]

    def inverse(self, y: Numbers) -> Array:
        """f⁻¹(y), which is NaN out of the range of f."""
        return self._call("_inverse", y)[0]

    def forward_and_log_det(self, x: Numbers) -> tuple[Array, Array]:
        """f(x), and ln |dy/dx| for each number."""
        return self._call("_forward", x)

    def inverse_and_log_det(self, y: Numbers) -> tuple[Array, Array]:
        """f⁻¹(y), and ln |dx/dy| for each number."""
        return self._call("_inverse", y)


def with_dtype(bijector: Bijector, dtype: np.dtype) -> Bijector:
    return astype(bijector, dtype) if jax.tree.leaves(bijector) else bijector


@jit(static_argnums=0)
def _mapped(name: str, bijector: Bijector, x: Array) -> tuple[Array, Array]:
    y, log_det = jnp.broadcast_arrays(*getattr(bijector, name)(x))
    return mask_invalid(bijector._valid() & ~jnp.isnan(y), (y, log_det))


_NONZERO = Bijection(
    lambda x: x, lambda raw: raw + jnp.where(raw == 0, 1, jnp.zeros_like(raw)), jnp.zeros_like
)


class _Nonzero(Interval):
    _bijection = _NONZERO

    def contains(self, x: Any) -> Any:
        return super().contains(x) & (x != 0)

    def __str__(self) -> str:
        return "finite and not 0"


@register("Affine")
@final
class Affine(Bijector):
    """y = loc + scale × x.

    Args:
        loc: The shift.
        scale: The factor, of either sign.

    >>> pj.bijectors.Affine(1.0, -2.0).forward(3.0)
    Array(-5., dtype=float32)
    """

    loc: Array = parameter(real)
    scale: Array = parameter(_Nonzero(-math.inf, math.inf))

    def __init__(self, loc: Numbers, scale: Numbers) -> None:
        self._store(loc=loc, scale=scale)

    @property
    def batch_shape(self) -> Shape:
        return np.shape(self.loc)

    def _forward(self, x: Array) -> tuple[Array, Array]:
        return self.loc + self.scale * x, jnp.log(abs(self.scale))

    def _inverse(self, y: Array) -> tuple[Array, Array]:
        return divide(y - self.loc, self.scale), -jnp.log(abs(self.scale))

    _inverse_in_range = _inverse

    def _image(self, x: Interval) -> Interval:
        if all(isinstance(end, float) and math.isinf(end) for end in (x.low, x.high)):
            return x
        ends = as_floats({"low": x.low, "high": x.high}, self.loc.dtype)
        low, high = each_member(self, _affine_ends, *((e, e.shape) for e in ends), light=True)
        return Interval(low, high, (any(x.closed),) * 2)


@jit
def _affine_ends(f: Affine, *ends: Array) -> tuple[Array, Array]:
    first, second = (
        jnp.where(jnp.isinf(x), jnp.sign(f.scale) * x, f._forward(jnp.where(jnp.isinf(x), 0, x))[0])
        for x in ends
    )
    return jnp.where(f.scale < 0, second, first), jnp.where(f.scale < 0, first, second)


@register("Exp")
@final
class Exp(Bijector):
    """y = eˣ.

    >>> pj.bijectors.Exp().inverse(1.0)
    Array(0., dtype=float32)
    """

    _range: ClassVar = 0, math.inf
    _inverse_link: ClassVar = links.LOG

    def _forward(self, x: Array) -> tuple[Array, Array]:
        return jnp.exp(x), x

    def _inverse(self, y: Array) -> tuple[Array, Array]:
        return log(y), -log(y)


@register("Sigmoid")
@final
class Sigmoid(Bijector):
    """y = 1 / (1 + e⁻ˣ).

    >>> pj.bijectors.Sigmoid().forward(0.0)
    Array(0.5, dtype=float32)
    """

    _range: ClassVar = 0, 1
    _inverse_link: ClassVar = links.LOGIT

    def _forward(self, x: Array) -> tuple[Array, Array]:
        return sigmoid(x), -softplus(x) - softplus(-x)

    def _inverse(self, y: Array) -> tuple[Array, Array]:
        return log(y) - jnp.log1p(-y), -log(y) - jnp.log1p(-y)


@register("Softplus")
@final
class Softplus(Bijector):
    """y = ln(1 + eˣ).

    >>> pj.bijectors.Softplus().inverse(1000.0)
    Array(1000., dtype=float32)
    """

    _range: ClassVar = 0, math.inf

    def _forward(self, x: Array) -> tuple[Array, Array]:
        return softplus(x), -softplus(-x)

    def _inverse(self, y: Array) -> tuple[Array, Array]:
        return y + log1mexp(-y), -log1mexp(-y)


@register("Tanh")
@final
class Tanh(Bijector):
    """y = tanh x.

    >>> round(float(pj.bijectors.Tanh().forward_and_log_det(50.0)[1]), 3)
    -98.614
    """

    _range: ClassVar = -1, 1

    def _forward(self, x: Array) -> tuple[Array, Array]:
        # Through the sigmoid, both the value and its derivative hold next to ±1.
        y = jnp.where(abs(x) < 1, jnp.tanh(x), jnp.sign(x) * (1 - 2 * sigmoid(-2 * abs(x))))
        return y, math.log(4) - softplus(2 * x) - softplus(-2 * x)

    def _inverse(self, y: Array) -> tuple[Array, Array]:
        up, down = jnp.log1p(y), jnp.log1p(-y)
        return (up - down) / 2, -up - down


@register("Chain")
@final
class Chain(Bijector):
    """Several bijectors in turn. The last acts first, as in y = f(g(x)) and in distrax.

    Args:
        bijectors: A sequence of those in `pj.bijectors`.

    >>> pj.bijectors.Chain([pj.bijectors.Affine(1.0, 2.0), pj.bijectors.Exp()]).forward(0.0)
    Array(3., dtype=float32)
    """

    bijectors: tuple[Bijector, ...]

    def __init__(self, bijectors: Sequence[Bijector]) -> None:
        if not isinstance(bijectors, Sequence) or not bijectors:
            raise TypeError("Chain takes a list of one bijector or more")
        for part in bijectors:
            if not isinstance(part, Bijector):
                raise TypeError(
                    f"Chain takes instances of pj.bijectors, not {part!r}; "
                    "for another kind, put one Transformed inside another"
                )
        batch = common_shape(**{f"bijectors[{i}]": f.batch_shape for i, f in enumerate(bijectors)})
        dtype = max((x.dtype for x in jax.tree.leaves(bijectors)), default=np.dtype("f4"))
        self.bijectors = tuple(with_dtype(f, dtype).broadcast_to(batch) for f in bijectors)

    @property
    def batch_shape(self) -> Shape:
        return max((f.batch_shape for f in self.bijectors), key=len)

    def _is_separable(self) -> bool:
        return True

    def _valid(self) -> Array:
        return functools.reduce(jnp.logical_and, (f._valid() for f in self.bijectors))

    def _steps(self) -> tuple[Bijector, ...]:
        return tuple(step for f in self.bijectors[::-1] for step in f._steps())

    def _forward(self, x: Array) -> tuple[Array, Array]:
        return _in_turn([f._forward for f in self._steps()], x)

    def _inverse(self, y: Array) -> tuple[Array, Array]:
        return _in_turn([f._inverse for f in self._steps()[::-1]], y)

    def _inverse_in_range(self, y: Array) -> tuple[Array, Array]:
        return _in_turn([f._inverse_in_range for f in self._steps()[::-1]], y)

    def _image(self, x: Interval) -> Interval:
        return functools.reduce(lambda x, f: f._image(x), self._steps(), x)


def _in_turn(maps: list[Any], x: Array) -> tuple[Array, Array]:
    """Apply the maps in turn, and add up their log determinants."""
    total = jnp.zeros_like(x)
    for f in maps:
        x, log_det = f(x)
        total += log_det
    return x, total
