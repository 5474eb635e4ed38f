"""Online detection of change points (Adams and MacKay 2007)."""

import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.batched import Batched, astype, dtype_of, parameter
from prmljax.core.registry import check_parts, register
from prmljax.data.constraints import Interval, count
from prmljax.data.inputs import Numbers, Shape, cast, common_shape, parameters, require
from prmljax.data.pytree import replace
from prmljax.kernels import array_namespace, broadcast_batch, device_array, jit, map_members
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import nan_unless
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.special.simplex import log_sum_exp
from prmljax.sequences.observations import require_spread_so_far, step_statistics
from prmljax.sequences.runs import Runs, advance, models_of, slot_to_free, with_new_run
from prmljax.sequences.series import Counts, over_series, scan_steps, series_in_blocks

T = TypeVar("T")
_HAZARDS = Interval(0, 1)


class RunLength(NamedTuple):
    """The posterior over the number of steps in the current segment, the last one included."""

    lengths: Array
    """`(*batch, max_run)`, in increasing order."""
    probs: Array
    """The probability of each. It is 0 for a slot that holds no run yet."""
    mode: Array
    """The most probable length."""
    mean: Array
    """The expected length."""


@register("ChangepointFilter")
@final
class ChangepointFilter(Batched):
    """The posterior over the last change of a series, step by step (Adams and MacKay 2007).

    Each step starts a new segment with the chance `hazard`, and each segment draws its parameter
    from the model's prior. The filter has a fixed size, so it is a valid `scan` carry.

    Args:
        model: Any conjugate model, with a proper prior and no data.
        hazard: The chance of a change at each step, in (0, 1). It broadcasts with the model.
        max_run: How many candidates for the current segment are kept, of any length. Beyond that,
            an improbable one is merged into the one that started nearest to it.

    >>> watch = pj.ChangepointFilter(pj.PoissonModel(pj.Gamma(1.0, 0.1)), hazard=0.01)
    >>> watch = watch.update([3, 2, 4, 3, 2, 3, 15, 14])
    >>> int(watch.run_length.mode), round(float(watch.prob_recent(3)), 2)
    (2, 1.0)
    """

    model: ConjugateModel
    """The model of one segment, with no data."""
    hazard: Array = parameter(_HAZARDS)
    """The chance of a change at each step."""
    _runs: Runs

    _fixed: ClassVar = ("_runs",)

    def __init__(self, model: ConjugateModel, hazard: Numbers, max_run: int = 256) -> None:
        _check_model(model)
        if not isinstance(max_run, numbers.Integral) or max_run < 2:
            raise ValueError(f"max_run must be a static integer, 2 or more, but is {max_run!r}")
        (chance,) = parameters(dtype_of(model), hazard=(hazard, _HAZARDS))
        batch = common_shape(model=model.batch_shape, hazard=chance.shape)
        self.model = astype(model, chance.dtype).broadcast_to(batch)
        self.hazard = device_array(chance, batch)
        self._runs = Runs.empty(self.model, int(max_run))

    @property
    def batch_shape(self) -> Shape:
        return jnp.shape(self.hazard)

    @property
    def max_run(self) -> int:
        """How many candidates for the current segment are kept."""
        return self._runs.lengths.shape[-1]

    @property
    def steps(self) -> Array:
        """The number of steps so far, gaps included."""
        return self._runs.steps

    @property
    def log_evidence(self) -> Array:
        """ln p(x) of all the steps so far."""
        return self._runs.log_evidence.value

    def update(self, x: Numbers, *, missing: str = "raise", **columns: Numbers) -> Self:
        """Return the filter after these steps.

        Args:
            x: `(T, *batch, *event)`. A filter with a smaller batch is broadcast.
            missing: `"omit"` lets a step that holds a NaN pass unseen. `"raise"` refuses it.
            **columns: The other arguments of the model's `update`, such as `total_count`.

        Returns:
            The new filter. This one is unchanged.
        """
        rows = step_statistics(self.model, x, missing, columns)
        dtype, series = dtype_of(self), rows.count.value.shape[1:]
        steps = jax.tree.map(lambda x: cast(x, dtype), rows), series
        runs = over_series(_updated, (self, self.batch_shape), steps, self.max_run)[0]
        if rows.centred:
            require_spread_so_far(rows.mean.error, runs.statistics)
        start = broadcast_batch(replace(self, _runs=None), self.batch_shape, runs.steps.shape)
        return replace(start, _runs=runs)

    def observe(self, x: Numbers, *, missing: str = "raise", **columns: Numbers) -> Self:
        """Return the filter after one step, `(*batch, *event)`, with the same shapes and dtypes."""
        row, batch = self.model.observe(x, missing=missing, **columns)._stats, self.batch_shape
        runs = map_members(_observed, (self, batch), (row, batch))
        if row.centred:
            rounding = array_namespace(row).asarray(row.mean.error)[None]
            require_spread_so_far(rounding, runs.statistics)
        return replace(self, _runs=runs)

    @property
    def run_length(self) -> RunLength:
        """The posterior over the current segment's length: `lengths`, `probs`, `mode`, `mean`."""
        return map_members(_run_length, (self._runs, self.batch_shape), light=True)

    def prob_recent(self, k: Numbers) -> Array:
        """Return the probability that one of the last `k` steps started the current segment.

        The first step of the series does not count as a change.
        """
        (window,) = parameters(dtype_of(self), k=(k, count))
        common_shape(k=window.shape, filter=self.batch_shape)
        runs = self._runs._replace(statistics=None), self.batch_shape
        return map_members(_prob_recent, runs, (window, window.shape), light=True)

    def predictive(self, *args: Any, **columns: Any) -> Mixture:
        """Return the distribution of the next observation, which may start a new segment.

        It is a mixture of the model's `predictive` over the runs, and takes the same arguments.
        """
        model: Any = self.model
        shape = model.predictive(*args, **columns).batch_shape
        statistics, probs = map_members(_next_runs, (self, self.batch_shape), light=True)
        statistics = broadcast_batch(statistics, self.batch_shape, shape)
        each = models_of(model, _move_axis(statistics, len(shape), 0)).predictive(*args, **columns)
        return Mixture(probs, _move_axis(each, 0, len(shape)))

    def _valid(self) -> Array:
        return super()._valid() & (self.model.count == 0)

    def _shown(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "hazard", "max_run", "steps")}

    def _saved_parts(self) -> dict[str, Any]:
        statistics, log_probs, lengths, steps, evidence = self._runs
        return {
            "model": self.model,
            "hazard": self.hazard,
            "runs": models_of(self.model, _move_axis(statistics, len(self.batch_shape), 0)),
            "log_probs": log_probs,
            "lengths": lengths,
            "steps": steps,
            "log_evidence": evidence.value,
            "log_evidence_error": evidence.error,
        }

    @classmethod
    def _from_saved(cls, parts: dict[str, Any]) -> Self:
        plain = "log_probs", "lengths", "steps", "log_evidence", "log_evidence_error"
        check_parts(cls, parts, ("model", "hazard", "runs", *plain))
        slots, *batch = parts["runs"].batch_shape
        new = cls(parts["model"], parts["hazard"], slots)
        if type(parts["runs"]) is not type(new.model) or tuple(batch) != new.batch_shape:
            raise ValueError("runs must be a batch of the filter's own model")
        for name, wanted in zip(plain, jax.tree.leaves(new._runs[1:]), strict=True):
            if (parts[name].shape, parts[name].dtype) != (wanted.shape, wanted.dtype):
                raise ValueError(f"{name} must be {wanted.dtype} of shape {wanted.shape}")
        *arrays, value, error = (parts[name] for name in plain)
        statistics = _move_axis(parts["runs"]._stats, 0, len(batch))
        return replace(new, _runs=Runs._make((statistics, *arrays, Total(value, error))))


def _check_model(model: Any) -> None:
    if not isinstance(model, ConjugateModel):
        kind = type(model).__name__
        raise TypeError(f"model must be a conjugate model, such as a pj.PoissonModel, not {kind}")
    try:
        _ = model.prior
    except ValueError:
        raise ValueError(
            "each segment draws its parameter from the model's prior, but that is improper; "
            "set a proper one with `with_prior`"
        ) from None
    xp = array_namespace(model.count)
    hint = "; segments start from its prior, so pass `model.discount(0)`, which has no data"
    require("model.count", "0", xp.asarray(model.count) == 0, model.count, hint)


def _move_axis(tree: Any, source: int, destination: int) -> Any:
    xp = array_namespace(tree)
    return jax.tree.map(lambda x: device_array(xp.moveaxis(x, source, destination)), tree)


def map_series(
    f: Callable[..., tuple], start: ChangepointFilter, rows: Any, copies: int, counts: Counts
) -> tuple[Any, Any]:
    """Run `f(model, hazard, runs, rows)` on each series, as a kernel of `over_series`.

    `copies` is the number of steps whose runs `f` holds at once.
    """

    def one(own: ChangepointFilter, rows: Any) -> tuple:
        return f(own.model, own.hazard, _checked_runs(own).ready_for(rows), rows)

    each = jax.vmap(one, (0 if start.batch_shape else None, 1), (0, 1))
    each_run = sum(math.prod(x.value.shape[2:]) for x in rows.totals().values())
    return series_in_blocks(each, start, rows, copies * each_run * start.max_run, counts)


def _checked_runs(own: ChangepointFilter) -> Runs:
    return own._runs._replace(log_probs=nan_unless(own._valid(), own._runs.log_probs))


def _map_batch(f: Callable[..., T], own: ChangepointFilter, *others: Any) -> T:
    """Return `f(own, *others)`, for an `f` that takes one member."""
    for _ in own.batch_shape:
        f = jax.vmap(f)
    return f(own, *others)


@jit
def _updated(start: ChangepointFilter, rows: Any, counts: Counts) -> tuple[Runs, None]:
    def filtered(model: ConjugateModel, hazard: Array, runs: Runs, rows: Any) -> tuple[Runs, None]:
        @jax.checkpoint
        def step(runs: Runs, row: Any) -> tuple[Runs, None]:
            return advance(model, hazard, runs, row, slot_to_free(runs))[0], None

        return scan_steps(step, runs, rows, counts.steps)

    return map_series(filtered, start, rows, 1, counts)


@jit
def _observed(own: ChangepointFilter, row: Any) -> Runs:
    def one(own: ChangepointFilter, row: Any) -> Runs:
        runs = _checked_runs(own)
        return advance(own.model, own.hazard, runs, row, slot_to_free(runs))[0]

    return _map_batch(one, own, row)


@jit
def _next_runs(own: ChangepointFilter) -> tuple[Any, Array]:
    """Return the statistics and the probabilities of the runs that the next step may belong to."""

    def one(own: ChangepointFilter) -> tuple[Any, Array]:
        runs = with_new_run(_checked_runs(own), own.hazard, slot_to_free(own._runs))
        return runs.statistics, log_sum_exp(runs.log_probs)[1]

    return _map_batch(one, own)


@jit
def _run_length(runs: Runs) -> RunLength:
    probs = log_sum_exp(runs.log_probs)[1]
    lengths = jnp.where(runs.log_probs == -np.inf, 0, runs.lengths)
    mode = jnp.where(probs == probs.max(-1, keepdims=True), lengths, -1).max(-1)
    mean = (probs * lengths.astype(probs.dtype)).sum(-1)
    return RunLength(*jax.lax.sort_key_val(lengths, probs), mode, mean)


@jit
def _prob_recent(runs: Runs, k: Array) -> Array:
    is_recent = runs.lengths.astype(k.dtype) <= k[..., None]
    is_change = runs.lengths < runs.steps[..., None]
    probs = log_sum_exp(runs.log_probs)[1]
    total = (probs * (is_recent & is_change).astype(probs.dtype)).sum(-1)
    return nan_unless(count.contains(k), jnp.minimum(total, 1))
