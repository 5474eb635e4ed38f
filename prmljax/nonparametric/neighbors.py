"""Nearest neighbours, and the density that they estimate."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import dtype_of
from prmljax.core.registry import check_parts, register
from prmljax.data import constraints
from prmljax.data.inputs import Numbers, Shape, as_floats, cast, check, common_shape
from prmljax.data.pytree import assemble, replace
from prmljax.kernels import device_array, elementwise, jit
from prmljax.nonparametric.estimate import Estimate
from prmljax.nonparametric.kernels import log_ball_volume
from prmljax.nonparametric.padding import on_queries
from prmljax.nonparametric.points import read_points, static_count
from prmljax.nonparametric.search import Counts, k_nearest
from prmljax.numerics.elementary import log, mask_invalid, nan_unless

T = TypeVar("T")


class Neighbors(Estimate):
    """The base of the estimates that hold points, and use the `k` nearest to each query."""

    data: Array
    k: int = eqx.field(static=True)
    _event_ndim: int = eqx.field(static=True)

    def _store_points(self, data: Numbers, k: int, **others: Numbers) -> None:
        """Check and set the points and `k`. The dtypes of `others` count towards the points'."""
        table, k = read_points("data", data, **others)[0], static_count("k", k)
        data = device_array(table.columns[0], dtype=table.dtype)
        if k > len(data):
            raise ValueError(f"k must be at most the number of points, {len(data)}, but is {k}")
        for name, value in {"data": data, "k": k, "_event_ndim": data.ndim - 1}.items():
            object.__setattr__(self, name, value)

    @property
    def batch_shape(self) -> Shape:
        return self.data.shape[: -1 - self._event_ndim]

    @property
    def event_shape(self) -> Shape:
        return self.data.shape[self.data.ndim - self._event_ndim :]

    @property
    def _length(self) -> int:
        """The number of rows of `data`, which may end in padding."""
        return self.data.shape[len(self.batch_shape)]

    def _shown(self) -> dict[str, Any]:
        return {name: x for name, x in super()._shown().items() if name != "event_ndim"}

    def _valid(self) -> Array:
        return jnp.isfinite(self.data).all(tuple(range(-1 - self._event_ndim, 0)))

    def _nearest(self, queries: Array, counts: Counts) -> tuple[Array, Array]:
        """Return the distances and the indices of each query's neighbours, both (M, k)."""
        return k_nearest(self.data.reshape(self._length, self._dim), queries, self.k, counts)

    def _num_points(self, counts: Counts) -> Array:
        """Return N, the number of points that are not padding, as a float."""
        return jnp.asarray(self._length if counts.points is None else counts.points, dtype_of(self))

    def _query(
        self, kernel: Callable[..., T], x: Numbers, name: str = "x", finite: bool = True
    ) -> T:
        """Check the argument `name`, and return `kernel(estimate, queries, counts)`."""
        (queries,), event = as_floats({name: x}, dtype_of(self)), self.event_shape
        lead = queries.shape[: queries.ndim - len(event)]
        if lead + event != queries.shape:
            raise ValueError(
                f"{name} must end in the shape {event} of a point, but has shape {queries.shape}"
            )
        common_shape(**{name: lead}, estimate=self.batch_shape)
        if finite:
            check(name, queries, constraints.real, x)
        return on_queries(kernel, replace(self, data=cast(self.data, queries.dtype)), queries)

    def _log_volume(self, distances: Array) -> Array:
        """Return ln V, for the ball that reaches each query's k-th neighbour."""
        return log_ball_volume(self._dim) + self._dim * log(distances[:, -1])

    def _saved_parts(self) -> dict[str, Any]:
        return self._shown() | {"batch_ndim": len(self.batch_shape)}

    @classmethod
    def _from_saved(cls, parts: dict[str, Any]) -> Self:
        """Rebuild a saved estimate. The constructor makes one member, so `vmap` makes a batch."""
        check_parts(cls, parts, [*inspect.signature(cls).parameters, "batch_ndim"])
        static = {k: x for k, x in parts.items() if isinstance(x, int)}
        arrays, depth = {k: parts[k] for k in parts.keys() - static}, static.pop("batch_ndim")
        if not 0 <= depth < arrays["data"].ndim:
            raise ValueError(f"batch_ndim is {depth}, but data has shape {arrays['data'].shape}")
        make: Any = partial(cls, **static)
        for _ in range(depth):
            make = jax.vmap(make)
        return make(**arrays)


@jax.custom_jvp
def _zero_unless(ok: Array, x: Array) -> Array:
    """Return 0 in place of a bad query, with a derivative of NaN there."""
    return jnp.where(ok, x, 0)


_zero_unless.defjvps(None, lambda change, _, ok, x: nan_unless(ok, change))


@jit(static_argnums=0)
def for_queries(f: Callable[..., Any], d: Neighbors, x: Array, counts: Counts) -> Any:
    """Return `f(member, (M, D) queries, counts)`, with NaN or −1 for bad points or a bad query."""

    def checked(d: Neighbors, x: Array, counts: Counts) -> Any:
        ok, finite = d._valid(), jnp.isfinite(x).all(1)
        return mask_invalid(ok & finite, f(d._masked(ok), _zero_unless(finite[:, None], x), counts))

    return d._per_query(checked, x, shared=(counts,))


@register("KNNDensity")
@final
class KNNDensity(Neighbors):
    """K / (N V), where V is the volume of the ball that reaches the K-th neighbour (PRML 2.246).

    It does not integrate to 1, so it is not a `Distribution`.

    Args:
        data: The N points, `(N,)` or `(N, D)`.
        k: K, static, from 1 to N.

    >>> pj.KNNDensity([0.0, 1.0, 3.0, 9.0], 2).prob(0.0)
    Array(0.25, dtype=float32)
    """

    def __init__(self, data: Numbers, k: int) -> None:
        self._store_points(data, k)

    def _log_density(self, x: Array, counts: Counts) -> Array:
        share = jnp.log(self.k / self._num_points(counts))
        return share - self._log_volume(self._nearest(x, counts)[0])

    def log_prob(self, x: Numbers) -> Array:
        """ln K / (N V). It is inf where K points coincide with x."""
        return self._query(_log_prob, x, finite=False)

    def prob(self, x: Numbers) -> Array:
        """K / (N V)."""
        return elementwise(jnp.exp, self.log_prob(x))


@jit
def _log_prob(d: KNNDensity, x: Array, counts: Counts) -> Array:
    """Return the log density, which is −inf at an infinite query."""
    event = tuple(range(-d._event_ndim, 0))
    value = for_queries(KNNDensity._log_density, d, jnp.where(jnp.isinf(x), 0, x), counts)
    return value - jnp.where(jnp.isinf(x).any(event), jnp.array(jnp.inf, x.dtype), 0)


def nearest_neighbors(data: Numbers, queries: Numbers, k: int) -> tuple[Array, Array]:
    """The exact k nearest points by Euclidean distance, nearest first (PRML 2.5.2).

    A tie goes to the lower index. The distances are differentiable in the data and the queries.

    Args:
        data: `(N,)` or `(N, D)`.
        queries: Any leading axes, and then `(D,)` if the data have that axis.
        k: Static, from 1 to N.

    Returns:
        `(distances, indices)`, each with the queries' leading axes and then k.

    >>> pj.nearest_neighbors([[0.0, 0.0], [3.0, 4.0], [9.0, 9.0]], [0.0, 0.0], 2)
    (Array([0., 5.], dtype=float32), Array([0, 1], dtype=int32))
    """
    points = assemble(KNNDensity)
    points._store_points(data, k, queries=queries)
    return points._query(partial(for_queries, Neighbors._nearest), queries, "queries")
