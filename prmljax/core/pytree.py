"""The base of every public object."""

import dataclasses
from typing import Any, Self

import equinox as eqx


class Pytree(eqx.Module):
    """An immutable pytree. It hashes by identity, as `jax.jit(obj.method)` needs."""

    def __init_subclass__(cls, init: bool = True) -> None:
        """`init=False` tells type checkers that a class inherits its constructor."""
        super().__init_subclass__()

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    @classmethod
    def _of(cls, **fields: Any) -> Self:
        """Build from stored fields as they are. Those not given are None."""
        new = object.__new__(cls)
        for field in dataclasses.fields(cls):
            object.__setattr__(new, field.name, fields.get(field.name))
        return new

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _replace(self, **fields: Any) -> Self:
        return self._of(**self._fields() | fields)
