"""Objects whose every leaf is (*batch, *its own event): indexing, broadcasting and validity."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.constraints import Constraint
from prmljax.core.inputs import Numbers, Shape, as_shape, cast, common_shape, is_traced, parameters
from prmljax.core.pytree import Pytree
from prmljax.numerics.elementary import nan_unless, trailing
from prmljax.numerics.members import Operand, map_members
from prmljax.numerics.padding import Placement, spread, stored

T = TypeVar("T")
B = TypeVar("B", bound="Batched")


def parameter(constraint: Constraint) -> Any:
    """Declare a field that holds a parameter, and the set that it must lie in."""
    return eqx.field(metadata={"constraint": constraint})


def spoil(ok: Array, tree: T) -> T:
    """NaN, or −1 for integers, where not `ok`. `ok` covers the leading axes of every leaf."""

    def leaf(x: Array) -> Array:
        mask = trailing(ok, x.ndim - ok.ndim)
        return nan_unless(mask, x) if x.dtype.kind == "f" else jnp.where(mask, x, -1)

    return jax.tree.map(leaf, tree)


def guarded(method: Callable[[B], T]) -> Callable[[B], T]:
    """Compile a method of no arguments. A bad parameter gives NaN, in derivatives too."""

    @jax.jit
    @functools.wraps(method)
    def kernel(self: B) -> T:
        ok = self._valid()
        return spoil(ok, method(self._spoiled(ok)))

    @functools.wraps(method)
    def run(self: B) -> T:
        return self._each_member(kernel, light=True)

    return run


class Batched(Pytree):
    """A batch of distributions or models."""

    @property
    @abc.abstractmethod
    def batch_shape(self) -> Shape:
        """The shape of the batch."""

    @classmethod
    @functools.cache
    def _constraints(cls) -> dict[str, Constraint]:
        fields = dataclasses.fields(cls)
        return {f.name: f.metadata["constraint"] for f in fields if "constraint" in f.metadata}

    def _store(self, **values: Numbers) -> None:
        """Check, broadcast and set declared parameters. Those not given are None."""
        declared = self._constraints()
        given = {name.lstrip("_"): (value, declared[name]) for name, value in values.items()}
        checked = dict(zip(values, parameters(**given), strict=True))
        for name in declared:
            object.__setattr__(self, name, checked.get(name))

    @classmethod
    def _unchecked(cls, **fields: Array) -> Self:
        """Build from computed parameters, which are broadcast. A bad one gives NaN on use."""
        ranks = {name: constraint.ndim for name, constraint in cls._constraints().items()}
        cuts = {name: x.ndim - ranks[name] for name, x in fields.items()}
        batch = common_shape(
            **{name.lstrip("_"): x.shape[: cuts[name]] for name, x in fields.items()}
        )
        return cls._of(
            **{name: stored(x, batch + x.shape[cuts[name] :]) for name, x in fields.items()}
        )

    def _is_separable(self) -> bool:
        """Whether the members can be cut apart. A user's own fields may have any shapes."""
        batch = self.batch_shape
        return all(
            isinstance(x, Array | np.ndarray) and x.shape[: len(batch)] == batch
            for x in jax.tree.leaves(self)
        )

    def _padded(self, cheap: int = 2**12) -> Self:
        """An equal object whose own rows, if it holds any, have a `padded_size`."""
        return self

    @property
    def _cost(self) -> int:
        """The work for one value, as for `map_members`."""
        return 1

    def _each_member(
        self, kernel: Callable[..., T], *others: Operand, cost: int = 1, light: bool = False
    ) -> T:
        """`map_members` of `kernel(self, *others)`. Other `Batched` objects may be among them."""
        operands = [(self, self.batch_shape), *others]
        operands = [(x._padded() if isinstance(x, Batched) else x, own) for x, own in operands]

        def separable() -> bool:
            return all(x._is_separable() for x, own in operands if own and isinstance(x, Batched))

        return map_members(kernel, *operands, cost=cost * self._cost, light=light, given=separable)

    def _valid(self) -> Array:
        """Which members have good parameters. Optimisers and `tree.map` bypass constructors."""
        ok = jnp.ones(self.batch_shape, bool)
        for name, constraint in self._constraints().items():
            if getattr(self, name) is not None:
                ok &= constraint.contains(getattr(self, name))
        return ok

    def _spoiled(self, ok: Array) -> Self:
        return spoil(ok, self)

    @property
    def _dtype(self) -> np.dtype:
        first = jax.tree.leaves(self)[0]
        if isinstance(first, Array) and first.dtype == np.float32 and not first.weak_type:
            return first.dtype
        return jnp.result_type(first, float)

    def _astype(self, dtype: np.dtype) -> Self:
        return self if dtype == self._dtype else jax.tree.map(lambda x: cast(x, dtype), self)

    def broadcast_to(self, shape: int | Shape) -> Self:
        """The same object, repeated over a larger batch."""
        shape, own = as_shape(shape), self.batch_shape
        if shape == own:
            return self
        pairs = zip(own[::-1], shape[::-1], strict=False)
        if len(shape) < len(own) or any(old not in (1, new) for old, new in pairs):
            raise ValueError(f"cannot broadcast a batch of shape {own} to {shape}")
        return spread(self, own, shape)

    def __getitem__(self, index: Any) -> Self:
        """Index the batch as NumPy would. A traced index that is out of range gives NaN."""

        def plain(item: Any) -> Any:
            if isinstance(item, Array | slice | int) or item is None or item is Ellipsis:
                return item
            return np.asarray(item, None if np.size(item) else int)

        def concrete(item: Any) -> Any:
            return np.zeros(item.shape, item.dtype) if is_traced(item) else item

        items = tuple(map(plain, index if isinstance(index, tuple) else (index,)))
        batch = self.batch_shape
        np.broadcast_to(False, batch)[tuple(map(concrete, items))]  # raises IndexError

        place = Placement.of(self, items)

        def pick(x: Array) -> Array:
            if jnp.shape(x)[: len(batch)] != batch:
                raise TypeError(
                    f"to be indexed, every field must start with the batch shape {batch}"
                )
            whole_event = (slice(None),) * (jnp.ndim(x) - len(batch))
            if place and place.on_host:
                return place.put(np.array(np.asarray(x)[tuple(map(concrete, items)) + whole_event]))
            return jnp.asarray(x).at[items + whole_event].get(mode="fill")

        return jax.tree.map(pick, self)

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError(f"cannot iterate over a {type(self).__name__} with no batch axis")
        return (self[i] for i in range(self.batch_shape[0]))

    def _shown(self) -> dict[str, Any]:
        """The stored fields, in the order of the constructor's arguments."""
        held = {name.lstrip("_"): x for name, x in self._fields().items() if x is not None}
        order = inspect.signature(type(self).__init__).parameters
        return {name: held[name] for name in order if name in held} | held

    def __repr__(self) -> str:
        def show(x: Any) -> str:
            if not isinstance(x, Array | np.ndarray) or is_traced(x):
                return repr(x)
            return np.array2string(np.asarray(x), threshold=6, edgeitems=2, separator=", ")

        listed = ", ".join(f"{name}={show(x)}" for name, x in self._shown().items())
        return f"{type(self).__name__}({listed})"
