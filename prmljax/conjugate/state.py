"""The fields of a conjugate model, and how they are set up and saved."""

from typing import Any, ClassVar, Generic, Self, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import Batched, astype, dtype_of
from prmljax.core.distribution import Distribution
from prmljax.core.registry import check_parts
from prmljax.core.result import Result
from prmljax.data.inputs import Numbers, Shape, common_shape, parameters
from prmljax.data.pytree import assemble, field_names, fields_of, replace, static_names
from prmljax.data.removal import Peaks
from prmljax.data.rows import Schema
from prmljax.data.statistics import EventShapes, Statistics
from prmljax.kernels import device_array, elementwise, jit
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import nan_unless
from prmljax.numerics.reductions.compensated import Total

P = TypeVar("P", bound=Distribution)
S = TypeVar("S", bound=Statistics)

PEAK_PARTS = "peak_count", "peak_size", "peak_fall"
"""The names of the `Peaks` in a file, which has them only if rows were removed."""

_nan_unless = jit(nan_unless)


class ModelState(Batched, Generic[P, S]):
    """A prior, the known parameters and the statistics, all with one batch shape."""

    _prior: P
    _stats: S
    _peak_sums: Peaks
    _improper: bool = eqx.field(static=True)
    """Whether `_prior` holds the limit of its family, such as Gamma(0, 0), and is no density."""

    _fixed: ClassVar = "_stats", "_peak_sums"
    _held: ClassVar = "_prior", "_stats", "_peak_sums"
    _prior_types: ClassVar[tuple[type, ...]]
    _stats_type: ClassVar[type[Statistics]]
    _schema: ClassVar[Schema]
    """The columns of a row, and the rules that they keep."""

    @property
    def batch_shape(self) -> Shape:
        return jnp.shape(self._stats.count.value)

    @property
    def count(self) -> Array:
        """The total weight of the rows so far."""
        return self._stats.count.value

    @property
    def statistics(self) -> dict[str, Array]:
        """The statistics of the rows so far, each `(*batch, ...)`, under their names in a file.

        >>> model = pj.NormalModel.noninformative().update([1.0, 2.0, 6.0])
        >>> {name: float(x) for name, x in model.statistics.items()}
        {'count': 3.0, 'mean': 3.0, 'scatter': 14.0}
        """
        return {name: total.value for name, total in self._stats.totals().items()}

    @property
    def _event_shape(self) -> Shape:
        """The shape of one observation."""
        return ()

    @property
    def _column_events(self) -> tuple[Shape, ...]:
        """The shape of one row of each leading column. Any further columns hold scalars."""
        return (self._event_shape,)

    @property
    def _dim(self) -> int:
        """The length of the vectors in the statistics."""
        return 1

    @property
    def _events(self) -> EventShapes:
        ranks, names = self._stats_type.ranks, field_names(self._stats_type)
        return tuple((name, (self._dim,) * ranks.get(name, 0)) for name in names)

    def _check_prior(self, prior: Any) -> None:
        check_prior(self, prior, self._prior_types)

    def _start(self, prior: P | Mixture, **known: Numbers) -> None:
        """Set every field, for a model that has seen no data. A constructor calls this."""
        self._check_prior(prior)
        rules = self._constraints()
        given = {name: (value, rules[name]) for name, value in known.items()}
        values = dict(zip(known, parameters(dtype_of(prior), **given), strict=True))
        own = {name: x.shape[: x.ndim - rules[name].ndim] for name, x in values.items()}
        batch = common_shape(prior=prior.batch_shape, **own)
        dtype = max([dtype_of(prior), *(x.dtype for x in values.values())])
        fields = {k: device_array(x, batch + x.shape[len(own[k]) :]) for k, x in values.items()}
        vars(self).update(fields, _prior=astype(prior, dtype).broadcast_to(batch), _improper=False)
        stats = self._stats_type.empty(batch, self._events, dtype)
        vars(self).update(_stats=stats, _peak_sums=Peaks.empty(stats))

    def _with_improper(self, **limit: float) -> Self:
        """Return the model under an improper prior: its own, with these parameters replaced."""
        own = fields_of(self._prior)
        fields = {k: device_array(value, own[k].shape, own[k].dtype) for k, value in limit.items()}
        return replace(self, _prior=replace(self._prior, **fields), _improper=True)

    def _valid(self) -> Array:
        ok = super()._valid() & (self.count >= 0)
        return ok if self._improper else ok & self._prior._valid()

    def _nan_unless(self, ok: Any) -> Self:
        """Return the model with a count of NaN, and so no results, for the members not `ok`."""
        count = self._stats.count._replace(value=elementwise(_nan_unless, ok, self.count))
        return replace(self, _stats=replace(self._stats, count=count))

    def _shown(self) -> dict[str, Any]:
        known = {name.lstrip("_"): getattr(self, name) for name in self._constraints()}
        prior = "improper" if self._improper else self._prior
        return {"prior": prior, **known, "count": self.count}

    def _all_parts(self) -> dict[str, Any]:
        """Return every part that a file of this model can have."""
        parts = super()._saved_parts()
        for name, total in parts.pop("stats").totals().items():
            parts |= {name: total.value, f"{name}_error": total.error}
        parts |= zip(PEAK_PARTS, parts.pop("peak_sums"), strict=True)
        if parts.pop("improper"):
            parts["prior"] = "noninformative"
        return parts

    def _saved_parts(self) -> dict[str, Any]:
        unused = () if np.asarray(self._peak_sums.weight).any() else PEAK_PARTS
        return {name: x for name, x in self._all_parts().items() if name not in unused}

    @classmethod
    def _improper_prior(cls, parts: dict[str, Any]) -> Any:
        """Return the prior of `noninformative`, for the model that was saved as these parts."""
        return cls.noninformative(**{k: parts[k] for k in cls._constraints()})._prior  # type: ignore[attr-defined]

    @classmethod
    def _from_saved(cls, parts: dict[str, Any]) -> Self:
        count, improper = parts["count"], parts["prior"] == "noninformative"
        model = assemble(cls, **{k: parts.get(k) for k in static_names(cls)})
        known = {name: parts[name.lstrip("_")] for name in cls._constraints()}
        model._start(cls._improper_prior(parts) if improper else parts["prior"], **known)
        model = astype(replace(model, _improper=improper), count.dtype).broadcast_to(count.shape)
        check_parts(cls, parts, model._all_parts())
        totals = {k: saved_total(parts, k, t.value) for k, t in model._stats.totals().items()}
        zeros = zip(PEAK_PARTS, model._peak_sums, strict=True)
        peaks = Peaks(*(_shaped_like(zero, name, parts.get(name, zero)) for name, zero in zeros))
        return replace(model, _stats=model._stats.from_totals(totals), _peak_sums=peaks)


def saved_total(parts: dict[str, Any], name: str, like: Array) -> Total:
    """Return a statistic from the parts of a file. It must have the shape and type of `like`."""
    return Total(*(_shaped_like(like, name, parts[key]) for key in (name, f"{name}_error")))


def _shaped_like(wanted: Array, name: str, x: Array) -> Array:
    if (x.shape, x.dtype) != (wanted.shape, wanted.dtype):
        raise ValueError(f"{name} must be {wanted.dtype} of shape {wanted.shape}")
    return x


def family_of(prior: Any) -> type:
    """Return the class of a prior, or that of its components if it is a mixture."""
    return type(prior.components if isinstance(prior, Mixture) else prior)


def check_prior(model: ModelState, prior: Any, kinds: tuple[type, ...]) -> None:
    """Raise unless the prior is of one of these classes, or is a mixture of one."""
    if not issubclass(family_of(prior), kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        kind = "a class" if isinstance(prior, type) else type(prior).__name__
        kind += f" of {family_of(prior).__name__}" * isinstance(prior, Mixture)
        hint = "; pass its `value`" * isinstance(prior, Result)
        raise TypeError(f"the prior of {type(model).__name__} must be a {wanted}, not {kind}{hint}")
