"""The base of every public object."""

import dataclasses
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx


class Pytree(eqx.Module):
    """An immutable pytree. It hashes by identity, as `jax.jit(obj.method)` needs."""

    def __init_subclass__(cls, init: bool = True) -> None:
        """`init=False` tells type checkers that a class inherits its constructor."""
        super().__init_subclass__()

    if not TYPE_CHECKING:  # a checker would allow any attribute

        def __getattribute__(self, name: str) -> Any:
            """Equinox makes each bound method a pytree, which is slow. Private ones do without."""
            if name[0] == "_":
                return object.__getattribute__(self, name)
            return super().__getattribute__(name)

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
