"""The base of the distributions that are made from another."""

from typing import Any, ClassVar, Self

from jax import Array

from prmljax.core.distribution import Distribution
from prmljax.data.inputs import Shape
from prmljax.data.pytree import replace
from prmljax.numerics.elementary import mask_invalid


class Wrapper(Distribution):
    """A distribution that holds a `base`, and by default has a member for each of that one's."""

    base: Any
    _other_keywords: ClassVar = {"base": ("",)}

    @property
    def batch_shape(self) -> Shape:
        return self.base.batch_shape

    def _is_separable(self) -> bool:
        return self.base._is_separable()

    def _valid(self) -> Array:
        return super()._valid() & self.base._valid()

    def _masked(self, ok: Array) -> Self:
        own = {name: getattr(self, name) for name in self._constraints()}
        return replace(self, base=self.base._masked(ok), **mask_invalid(ok, own))
