"""The protocol that every conjugate model follows."""

import abc
from collections.abc import Hashable
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import Batched, astype, dtype_of, each_member, guarded
from prmljax.core.distribution import Distribution
from prmljax.core.registry import check_parts
from prmljax.core.result import Result
from prmljax.data.accumulator import Accumulator, statistics_of
from prmljax.data.constraints import nonnegative, unit_interval
from prmljax.data.inputs import (
    Numbers,
    Shape,
    as_array,
    as_shape,
    batch_of,
    cast,
    common_shape,
    is_traced,
    omits,
    parameters,
    warn,
)
from prmljax.data.pytree import assemble, field_names, fields_of, replace, static_names
from prmljax.data.rows import Rows, Schema
from prmljax.data.statistics import Events, Statistics
from prmljax.data.table import Table
from prmljax.data.verification import verify
from prmljax.numerics.elementary import divide, mask_invalid, nan_unless, tree_where
from prmljax.numerics.modes import jit
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.reductions.members import map_members
from prmljax.numerics.reductions.padding import Placement, lengthened, spread, stored
from prmljax.numerics.reductions.sharding import all_reduce, sharded_alike
from prmljax.numerics.reductions.summation import MAX_GROUPS

P = TypeVar("P", bound=Distribution)
S = TypeVar("S", bound=Statistics)
M = TypeVar("M", bound="ConjugateModel")


class ConjugateModel(Batched, Generic[P, S]):
    """A prior and the statistics of the data so far, kept apart (PRML 2.4.2).

    So the evidence is known at any time, the prior can be improper or replaced, and models merge
    without counting the prior twice.
    """

    _prior: P
    _stats: S
    _improper: bool = eqx.field(static=True)

    _fixed: ClassVar = ("_stats",)
    _held: ClassVar = "_prior", "_stats"
    _prior_types: ClassVar[tuple[type, ...]]
    _stats_type: ClassVar[type[Statistics]]
    _schema: ClassVar[Schema]
    _unknown: ClassVar[str]  # what the prior is over, for a plot's axis
    _needs_repeats: ClassVar = False  # whether members of one row cannot identify a prior

    @abc.abstractmethod
    def _posterior(self) -> P: ...

    @abc.abstractmethod
    def _log_evidence(self) -> Array: ...

    @abc.abstractmethod
    def mle(self) -> Distribution:
        """The likelihood, fitted from the statistics alone. NaN for a member with no data."""

    @property
    def _event_shape(self) -> Shape:
        """The shape of one observation."""
        return ()

    @property
    def _dim(self) -> int:
        """The length of the vectors in the statistics."""
        return 1

    @property
    def _events(self) -> Events:
        ranks, names = self._stats_type.ranks, field_names(self._stats_type)
        return tuple((name, (self._dim,) * ranks.get(name, 0)) for name in names)

    def _columns(self, arguments: dict[str, Any]) -> tuple:
        """The columns among the bound arguments of `update`."""
        return tuple(arguments[name] for name, _ in self._schema.columns)

    def _or_prior(self, posterior: P) -> P:
        """The posterior, but exactly the prior for a member with no data."""
        return posterior if self._improper else tree_where(self.count == 0, self._prior, posterior)

    def _check_prior(self, prior: Any) -> None:
        check_prior(self, prior, self._prior_types)

    def _start(self, prior: P, **known: Numbers) -> None:
        """Set every field, for a model that has seen no data."""
        self._check_prior(prior)
        rules = self._constraints()
        given = {name: (value, rules[name]) for name, value in known.items()}
        values = dict(zip(known, parameters(dtype_of(prior), **given), strict=True))
        own = {name: x.shape[: x.ndim - rules[name].ndim] for name, x in values.items()}
        batch = common_shape(prior=prior.batch_shape, **own)
        dtype = max([dtype_of(prior), *(x.dtype for x in values.values())])
        fields = {k: stored(x, batch + x.shape[len(own[k]) :]) for k, x in values.items()}
        vars(self).update(fields, _prior=astype(prior, dtype).broadcast_to(batch), _improper=False)
        vars(self).update(_stats=self._stats_type.empty(batch, self._events, dtype))

    def _with_improper(self, **limit: float) -> Self:
        """Replace some of the prior's parameters by the limit that makes it improper."""
        own = fields_of(self._prior)
        fields = {k: stored(value, own[k].shape, own[k].dtype) for k, value in limit.items()}
        return replace(self, _prior=replace(self._prior, **fields), _improper=True)

    @property
    def batch_shape(self) -> Shape:
        return jnp.shape(self._stats.count.value)

    def _valid(self) -> Array:
        ok = super()._valid() & (self.count >= 0)
        return ok if self._improper else ok & self._prior._valid()

    def _shown(self) -> dict[str, Any]:
        known = {name.lstrip("_"): getattr(self, name) for name in self._constraints()}
        return {
            "prior": "improper" if self._improper else self._prior,
            **known,
            "count": self.count,
        }

    def _saved_parts(self) -> dict[str, Any]:
        parts = super()._saved_parts()
        for name, total in parts.pop("stats").totals().items():
            parts |= {name: total.value, f"{name}_error": total.error}
        if parts.pop("improper"):
            parts["prior"] = "noninformative"
        return parts

    @classmethod
    def _improper_prior(cls, parts: dict[str, Any]) -> Any:
        """That of `noninformative`, for the model that was saved as these parts."""
        return cls.noninformative(**{k: parts[k] for k in cls._constraints()})._prior  # type: ignore[attr-defined]

    @classmethod
    def _from_saved(cls, parts: dict[str, Any]) -> Self:
        count, improper = parts["count"], parts["prior"] == "noninformative"
        model = assemble(cls, **{k: parts.get(k) for k in static_names(cls)})
        known = {name: parts[name.lstrip("_")] for name in cls._constraints()}
        model._start(cls._improper_prior(parts) if improper else parts["prior"], **known)
        model = astype(replace(model, _improper=improper), count.dtype).broadcast_to(count.shape)
        check_parts(cls, parts, ConjugateModel._saved_parts(model))
        totals = model._stats.totals()
        for name, (wanted, _) in totals.items():
            totals[name] = Total(parts[name], parts[f"{name}_error"])
            if any((x.shape, x.dtype) != (wanted.shape, wanted.dtype) for x in totals[name]):
                raise ValueError(f"{name} must be {wanted.dtype} of shape {wanted.shape}")
        return replace(model, _stats=model._stats.from_totals(totals))

    def _require_proper(self, what: str) -> None:
        if self._improper:
            raise ValueError(f"an improper prior has no {what}; set a proper one with `with_prior`")

    @property
    def prior(self) -> P:
        """The prior, with the model's batch shape. An improper one raises."""
        self._require_proper("distribution")
        return self._prior

    @property
    def count(self) -> Array:
        """The total weight of the rows so far."""
        return self._stats.count.value

    def with_prior(self, prior: P) -> Self:
        """The same data under another prior. The two batches broadcast."""
        self._check_prior(prior)
        if prior.event_shape != self._prior.event_shape:
            shapes = f"{self._prior.event_shape}, not {prior.event_shape}"
            raise ValueError(f"the prior must have the event shape {shapes}")
        batch = common_shape(model=self.batch_shape, prior=prior.batch_shape)
        dtype = max(dtype_of(self), dtype_of(prior))
        model = astype(self, dtype).broadcast_to(batch)
        model = replace(model, _prior=astype(prior, dtype).broadcast_to(batch), _improper=False)
        return sharded_alike(model, len(batch))

    def update(
        self,
        x: Numbers,
        *,
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
    ) -> Self:
        """A new model that has also seen these rows.

        Args:
            x: `(N, *batch, *event)`, or with `groups` a long table `(N, *event)`.
            weights: Non-negative frequencies. A row of weight 0 has no effect, whatever it holds.
            groups: Each row's integer id, in any order. The batch is then `(num_groups,)`.
            num_groups: The number of ids. A model that has that batch already does not need it,
                and one with a shorter batch grows.
            missing: `"omit"` skips rows that hold a NaN or the id −1. `"raise"` refuses them.
        """
        return self._update((x,), weights, groups, num_groups, missing)

    def observe(self, x: Numbers, *, weight: Numbers = 1, missing: str = "raise") -> Self:
        """`update` for one observation `(*batch, *event)`. The model stays a valid `scan` carry."""
        return self._observe((x,), weight, missing)

    def _update(self, columns: tuple, *options: Any) -> Self:
        table = read_table(self, columns, *options)
        stats = statistics_of(self._stats_type, self._events, table)
        return plus_groups(with_room(self, table), stats, table.ids is not None)

    def _observe(self, columns: tuple, weight: Numbers, missing: str) -> Self:
        names, batch = [name for name, _ in self._schema.columns] + ["weight"], self.batch_shape
        dtype, row = dtype_of(self), []
        for name, value in zip(names, (*columns, weight), strict=True):
            array, event = cast(as_array(name, value), dtype), self._event_shape * (name == "x")
            own = batch_of({name: array}, [event]) if event else array.shape
            if own and own != batch and common_shape(**{name: own}, model=batch) != batch:
                raise ValueError(
                    f"{name} has the batch shape {own}, but the model has {batch}; "
                    "use `update` for many rows, or `broadcast_to` for a larger batch"
                )
            row.append((array, own))
        kernel = partial(_observed, self._stats_type, self._schema, omits(missing))
        stats, finite = map_members(kernel, (self._stats, batch), *row, light=True)
        if is_traced(finite) or not finite.is_fully_addressable or not np.asarray(finite).all():
            *given, weights = (_as_row(x, batch + x.shape[len(own) :]) for x, own in row)
            table = read_table(self, tuple(given), weights, None, None, missing)
            verify(table, finite.all(), single=True)
        return replace(self, _stats=stats)

    def merge(self, other: Self) -> Self:
        """The data of both models, under this one's prior and known parameters."""
        if type(other) is not type(self):
            raise TypeError(f"cannot merge a {type(other).__name__} into a {type(self).__name__}")
        if other._event_shape != self._event_shape:
            raise ValueError(f"event shapes differ: {self._event_shape} and {other._event_shape}")
        batch = common_shape(model=self.batch_shape, other=other.batch_shape)
        for one in self, other:
            spread_out = one.batch_shape[-1:] == (1,) and batch[-1] > 1
            if spread_out and not is_traced(one.count) and np.asarray(one.count).any():
                warn(
                    f"merge gives the data of one member to all {batch[-1]}; "
                    f"if that member is group 0, call `grow({batch[-1]})` on it first"
                )
        dtype = max(dtype_of(self), dtype_of(other))
        return plus_statistics(astype(self, dtype), astype(other, dtype)._stats)

    def grow(self, size: int) -> Self:
        """With empty members at the end of the last batch axis, which then has this length.

        They get the prior and the known parameters, which the old members must share.
        """
        axis, size = len(self.batch_shape) - 1, as_shape([size])[0]
        if axis < 0 or not 0 < self.batch_shape[-1] <= size <= MAX_GROUPS:
            raise ValueError(f"a batch of shape {self.batch_shape} cannot grow to {size} members")
        shared = replace(self, _stats=None)
        xp = jnp if is_traced(shared) else np

        def same(x: Any) -> Any:
            x = xp.asarray(x)
            return (x == xp.take(x, xp.zeros(1, np.int32), axis)).all()

        alike = xp.stack([same(x) for x in jax.tree.leaves(shared)]).all() | (
            size == self.batch_shape[-1]
        )
        if xp is np and not alike:
            raise ValueError(
                f"to grow to {size}, the members must share their prior and known parameters, "
                "but those differ; set one prior with `with_prior` first"
            )
        grown = lengthened(shared, axis, size, "edge")
        if xp is jnp:
            old = jnp.arange(size, dtype=jnp.int32) < self.batch_shape[-1]
            grown = mask_invalid(
                jnp.broadcast_to(old | alike, (*self.batch_shape[:-1], size)), grown
            )
        return replace(grown, _stats=lengthened(self._stats, axis, size, "constant"))

    def all_reduce(self, axis_name: Hashable) -> Self:
        """Inside `shard_map`, the data of all the shards along a mesh axis, or a tuple of axes.

        It is `merge` over the shards, so data that they all held beforehand count once for each.
        To add to such a model, reduce one that started empty and `merge` the result.
        """
        return replace(self, _stats=all_reduce(type(self._stats).merged, self._stats, axis_name))

    def discount(self, factor: Numbers) -> Self:
        """Multiply the weight of every row so far by a factor in [0, 1]. The prior stays whole."""
        (factor,) = parameters(dtype_of(self), factor=(factor, unit_interval))
        batch = common_shape(model=self.batch_shape, factor=factor.shape)
        given = cast(factor, dtype_of(self)), factor.shape
        return each_member(self.broadcast_to(batch), _discount, given, light=True)

    @guarded
    def posterior(self) -> P:
        """The posterior. NaN for a member whose data do not yet make an improper prior proper."""
        posterior = self._posterior()
        return mask_invalid(posterior._valid(), posterior)

    def is_proper(self) -> Array:
        """Which members have a proper posterior."""
        return each_member(self, _is_proper, light=True)

    def log_evidence(self) -> Array:
        """ln ∫ p(θ) ∏ p(xₙ | θ)^wₙ dθ for each member: 0 with no data. An improper prior raises."""
        self._require_proper("evidence")
        return self._checked_evidence()

    @guarded
    def _checked_evidence(self) -> Array:
        return self._log_evidence()

    @property
    def _information(self) -> Array:
        """Grows with how well the data tell a member's unknown."""
        return self.count


class CountsModel(ConjugateModel[P, S]):
    """A model whose data are counts of classes, so that the members' form a compound's rows."""

    @abc.abstractmethod
    def _counts(self) -> tuple[Array, ...]:
        """One array with the classes on its last axis, or one for each of two classes."""

    @abc.abstractmethod
    def _prior_at(self, concentration: Array) -> P: ...

    @abc.abstractmethod
    def _log_likelihood(self) -> Array:
        """At the best chances."""

    @property
    def _information(self) -> Array:
        return sum(x.reshape(*self.batch_shape, -1).sum(-1) for x in self._counts())  # type: ignore[return-value]


class OneParameterModel(ConjugateModel[P, S]):
    """A model whose unknown is one number."""

    @abc.abstractmethod
    def _halving_count(self, posterior: P) -> Array:
        """The number of further observations that halve the variance, on average."""

    def expected_posterior_variance(self, n: Numbers) -> Array:
        """The parameter's variance after `n` more observations, averaged over them (PRML 2.24).

        For `BinomialModel`, `n` counts trials, and for `PoissonModel` it is an exposure.
        """
        (more,) = parameters(dtype_of(self), n=(n, nonnegative))
        common_shape(model=self.batch_shape, n=more.shape)
        given = more, more.shape
        return each_member(astype(self, more.dtype), _expected_variance, given, light=True)


@jit
def _is_proper(model: ConjugateModel) -> Array:
    return model.posterior()._valid()


@jit
def _expected_variance(model: OneParameterModel, more: Array) -> Array:
    posterior = model.posterior()
    half = model._halving_count(posterior)
    return nan_unless(more >= 0, posterior.variance * divide(half, half + more))


@jit
def _merge(model: ConjugateModel, stats: Statistics) -> Any:
    own = stats.count.value.shape
    batch = np.broadcast_shapes(model.batch_shape, own)
    model = model.broadcast_to(batch)
    stats = jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[len(own) :]), stats)
    model, stats = sharded_alike((model, stats), len(batch))
    return replace(model, _stats=model._stats.merged(stats))


def _as_row(x: Any, shape: Shape) -> Any:
    return (jnp if is_traced(x) else np).broadcast_to(x, (1, *shape))


@jit(static_argnums=(0, 1, 2))
def _observed(
    kind: type[Statistics], schema: Schema, omit: bool, earlier: Statistics, *row: Array
) -> tuple[Statistics, Array]:
    """The statistics with one more row, whose weight comes last; and where its own are finite."""
    batch, ranks = earlier.count.value.shape, [rule.ndim for _, rule in schema.columns] + [0]
    *columns, weights = (
        _as_row(x, batch + x.shape[x.ndim - rank :]) for x, rank in zip(row, ranks, strict=True)
    )
    stats = kind.of(Rows(tuple(columns), weights, None, schema, omit, None))
    earlier, stats = sharded_alike((earlier, stats), len(batch))
    return earlier.merged(stats), stats.is_finite()


@jit
def _discount(model: ConjugateModel, factor: Array) -> Any:
    factor = jnp.broadcast_to(factor, model.batch_shape)
    factor = mask_invalid(unit_interval.contains(factor), factor)
    return replace(model, _stats=model._stats.discounted(factor))


def read_table(
    model: ConjugateModel,
    columns: tuple,
    weights: Numbers,
    groups: Numbers,
    num_groups: int | None,
    missing: str,
) -> Table:
    table = Table.read(
        model._schema,
        columns,
        events=(model._event_shape,),
        batch=model.batch_shape,
        dtypes=(dtype_of(model),),
        weights=weights,
        groups=groups,
        num_groups=num_groups,
        missing=missing,
        for_one="; for a single observation use `observe`",
    )
    if table.ids is None:
        common_shape(model=model.batch_shape, data=table.batch_shape)
    return table


def with_room(model: M, table: Table) -> M:
    """In the table's dtype, and with a member for each of its groups."""
    model, size = astype(model, table.dtype), table.num_groups
    if size is None or not model.batch_shape or size <= model.batch_shape[-1]:
        return model
    return model.grow(size)


def plus_groups(model: M, stats: Statistics, grouped: bool) -> M:
    """`plus_statistics`. Groups that the rows do not reach get no data."""
    own, wanted = stats.count.value.shape, model.batch_shape[-1:]
    if grouped and wanted > own:
        stats = lengthened(stats, 0, wanted[0], "constant")
    return plus_statistics(model, stats)


def plus_statistics(model: M, stats: Statistics) -> M:
    """With the data that these statistics stand for."""
    batch = stats.count.value.shape
    fresh = not model.batch_shape and (place := Placement.of(model, stats)) and not place.device
    if fresh and not np.any([np.asarray(x).any() for x in jax.tree.leaves(model._stats)]):
        return replace(spread(replace(model, _stats=None), (), batch), _stats=stats)
    return each_member(model, _merge, (stats, batch), light=True)


def is_improper(model: ConjugateModel) -> bool:
    return model._improper


def accumulator_for(model: ConjugateModel, table: Table, place: Placement) -> Accumulator:
    return Accumulator(model._stats_type, model._events, table, place)


def with_data_of(other: ConjugateModel, model: M) -> M:
    """`model`, with the batch and the statistics of `other` in place of its own."""
    dtype = max(dtype_of(model), dtype_of(other))
    model = astype(model, dtype)
    if model.batch_shape and model.batch_shape[-1] < other.batch_shape[-1]:
        model = model.grow(other.batch_shape[-1])
    model = model.broadcast_to(other.batch_shape)
    return replace(model, _stats=astype(other, dtype)._stats)


def check_prior(model: ConjugateModel, prior: Any, kinds: tuple[type, ...]) -> None:
    if not isinstance(prior, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        kind = "a class" if isinstance(prior, type) else type(prior).__name__
        hint = "; pass its `value`" * isinstance(prior, Result)
        raise TypeError(f"the prior of {type(model).__name__} must be a {wanted}, not {kind}{hint}")


def statistics_in(model: ConjugateModel) -> list[Total]:
    return list(model._stats.totals().values())
