"""Summarise the predictive distribution of a new observation for each row of a frame."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from prmljax.conjugate.mixed import as_mixture
from prmljax.conjugate.model import ConjugateModel
from prmljax.core.batched import each_member
from prmljax.data.constraints import unit_interval
from prmljax.data.inputs import check
from prmljax.kernels import jit
from prmljax.tables.batches import float64_if, on_device
from prmljax.tables.frames import Frame, row_name, to_frame
from prmljax.tables.readouts.readout import Readout
from prmljax.tables.state import TableState
from prmljax.tables.statistics.sums import ClassSums
from prmljax.tables.summing.arguments import (
    ColumnLayout,
    ColumnNames,
    is_scalar,
    name_columns,
    require_arguments,
    require_single_columns,
    vector_arguments,
)
from prmljax.tables.summing.values import read_numbers


def predict(table: TableState, frame: Frame, mass: float, arguments: dict[str, Any]) -> Frame:
    """Return the frame of `KeyedModel.predict`. `arguments` go to the model's `predictive`."""
    priors, names = table.priors, _predictor_names(table.empty_model, table.layout, arguments)
    sums, rows = table.look_up(frame, *(name for each in names.values() for name in each))
    if isinstance(sums.statistics.sums, ClassSums):
        chances = priors.readout(sums, None, table.term_names, rows)
        columns = chances.keys.series(sums.backend) | _class_summary(chances, mass)
        return to_frame(columns, sums.backend)
    where, vectors = partial(row_name, rows), vector_arguments(table.empty_model)
    values = {k: read_numbers(rows, x, k in vectors, where).astype(float) for k, x in names.items()}
    with float64_if(priors.in_float64):
        model, firsts, places, weights = priors.distinct_members(sums, rows, *values.values())
        arguments = arguments | {name: x[firsts] for name, x in values.items()}
        with _naming_rows(rows, names, firsts):
            d = _scalar_predictive(on_device(model), arguments, weights)
        name = "an observation"
        readout = Readout.of(name, d, priors.in_float64, sums.keys, places, table.term_names)
    return to_frame(readout.keys.series(sums.backend) | readout.summary(mass), sums.backend)


def _predictor_names(
    model: ConjugateModel, layout: ColumnLayout, given: Mapping[str, Any]
) -> ColumnNames:
    """Return the columns for each argument of the model's `predictive` that is not one number."""
    known, kind = inspect.signature(model.predictive).parameters, type(model).__name__  # type: ignore[attr-defined]
    if not any(p.kind == p.VAR_KEYWORD for p in known.values()):
        defaults = {name: p.default for name, p in known.items()}
        require_arguments(f"the predictive of {kind}", given, defaults)
    names = {k: layout.columns_for(k, x) for k, x in given.items() if not is_scalar(x)}
    require_single_columns(model, names)
    return names


@contextmanager
def _naming_rows(frame: nw.DataFrame, names: ColumnNames, rows: np.ndarray) -> Iterator[None]:
    """Turn an error about a model's `x[3]` into one about a column, at the frame's `rows[3]`."""
    try:
        yield
    except ValueError as error:
        name, rule, place, found = getattr(error, "offence", ("", "", (), ""))
        if name not in names or not place:
            raise
        columns = names[name][place[1] :][:1] if place[1:] and names[name][1:] else names[name]
        row = row_name(frame, int(rows[place[0]]))
        raise ValueError(f"{name_columns(columns)} must be {rule}, but {row} is {found}") from None


@jit
def _entry_marginals(d: Any) -> Any:
    return d._scalar_marginals()[0]


def _scalar_predictive(model: Any, arguments: Mapping[str, Any], weights: Any) -> Any:
    """Return the predictive of each member, with a vector's entries on a last batch axis.

    With `weights` of (members, K), each K members of the model in turn are one mixture.
    """
    d = model.predictive(**arguments)
    d = each_member(d, _entry_marginals) if d.event_shape else d
    if weights is None:
        return d
    rank = len(d.batch_shape)
    d = jax.tree.map(
        lambda x: np.moveaxis(np.asarray(x).reshape(weights.shape + x.shape[1:]), 1, rank), d
    )
    return as_mixture(np.broadcast_to(weights[:, *[None] * (rank - 1)], d.batch_shape), d)


def _class_summary(chances: Readout, mass: float) -> dict[str, np.ndarray]:
    """Summarise each class's indicator in the next outcome, given the classes' chances."""
    chances.require_quantiles(mass=mass)
    check("mass", np.asarray(float(mass)), unit_interval)
    chance, tail = chances.posteriors.moments.mean[chances.index], (1 - mass) / 2
    ends = {"median": chance > 0.5, "low": chance > 1 - tail, "high": chance > tail}
    moments = {"mean": chance, "std": np.sqrt(chance * (1 - chance))}
    return moments | {name: x.astype(float) for name, x in ends.items()}
