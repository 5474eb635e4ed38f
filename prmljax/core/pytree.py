"""The base of every public object."""

import dataclasses
from functools import cache
from types import MethodType
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax

_BOUND: dict[Any, Any] = {}
"""For each method, the structure of its bound form around the object."""


class Pytree(eqx.Module):
    """An immutable pytree. It hashes by identity, as `jax.jit(obj.method)` needs."""

    def __init_subclass__(cls, init: bool = True) -> None:
        """`init=False` tells type checkers that a class inherits its constructor."""
        super().__init_subclass__()

    if not TYPE_CHECKING:  # a checker would allow any attribute

        def __getattribute__(self, name: str) -> Any:
            """As in Equinox, a public method is bound as a pytree, but without a constructor.

            That constructor takes longer than most calls on small arrays do.
            """
            found = object.__getattribute__(self, name)
            if type(found) is not MethodType or name[0] == "_" or found.__self__ is not self:
                return found
            if found.__func__ not in _BOUND:
                bound = super().__getattribute__(name)
                _BOUND[found.__func__] = jax.tree.structure(bound, lambda x: x is self)
            return _BOUND[found.__func__].unflatten([self])

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    @classmethod
    @cache
    def _names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in dataclasses.fields(cls))

    @classmethod
    def _of(cls, **fields: Any) -> Self:
        """Build from stored fields as they are. Those not given are None."""
        new = object.__new__(cls)
        for name in cls._names():
            object.__setattr__(new, name, fields.get(name))
        return new

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names()}

    def _replace(self, **fields: Any) -> Self:
        return self._of(**self._fields() | fields)
