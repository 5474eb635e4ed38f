"""Empirical Bayes (PRML 3.5): the prior of greatest evidence, for all members or by segment."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.conjugate.counts import CountsModel
from prmljax.conjugate.members import flattened, with_spread_checked
from prmljax.conjugate.mixed import as_mixture, is_mixed, without_mixture
from prmljax.conjugate.model import ConjugateModel, is_improper
from prmljax.core.convergence import Cause, Diagnosis, explanation
from prmljax.core.iteration import check_counts, check_steps
from prmljax.core.result import Result
from prmljax.data.inputs import Numbers, Shape, as_array, require, warn
from prmljax.data.pytree import replace
from prmljax.data.table import ENCODE_HINT
from prmljax.fitting.count_priors import LIMITS, count_priors
from prmljax.fitting.prior_search import search_priors
from prmljax.kernels import array_namespace, if_concrete, jit, sliced, solver
from prmljax.numerics.reductions.segments import Segments
from prmljax.numerics.reductions.summation import MAX_GROUPS

_NAMED = 8  # segments in a warning


def read_segments(groups: Numbers, num_groups: Any, batch: Shape) -> tuple[Any, int]:
    """Return each member's segment as an int32, and their number. A bad traced id becomes −1."""
    if groups is None:
        if num_groups is not None:
            raise ValueError("num_groups was given without groups")
        return np.zeros(batch, np.int32), 1
    if num_groups is None:
        raise ValueError("groups needs num_groups, the number of segments")
    try:
        count = operator.index(num_groups)
    except TypeError:
        count = 0
    if not 0 < count <= MAX_GROUPS:
        rule = "a static integer from 1 to 2**30"
        raise ValueError(f"num_groups must be {rule}, but is {num_groups}")
    try:
        ids = as_array("groups", groups)
    except ValueError as error:
        raise ValueError(f"{error}{ENCODE_HINT}") from None
    if ids.shape != batch:
        raise ValueError(f"groups must have the model's batch shape {batch}, but has {ids.shape}")
    xp = array_namespace(ids)
    ids = xp.asarray(ids, np.int32 if ids.dtype.itemsize < 4 and ids.dtype.kind != "f" else None)
    known = (ids >= 0) & (ids < count) & (ids == xp.floor(ids) if ids.dtype.kind == "f" else True)
    require("groups", f"ids from 0 to {count - 1}", known, ids, ENCODE_HINT)
    return xp.where(known, ids.astype(np.int32), -1), count


def check_arguments(model: Any, num_components: int | None) -> int:
    """Return the number of the prior's components, after a check of it and of the model's type."""
    if not isinstance(model, ConjugateModel):
        raise TypeError(f"model must be a conjugate model, not {type(model).__name__}")
    components = 1 if num_components is None else num_components
    check_counts(num_components=components)
    return int(components)


def _check_frozen(model: ConjugateModel, frozen: Sequence[str]) -> None:
    if frozen and is_improper(model):
        raise ValueError("an improper prior has no parameters to freeze; set one with `with_prior`")
    if frozen and is_mixed(model):
        raise ValueError("frozen takes its values from one plain prior; set it with `with_prior`")


def require_two_members(has_data: Any) -> None:
    """Raise unless two members have data. Under a trace, only their number can be checked."""
    for most in has_data.sum(), has_data.size:
        _require_two(most)


@if_concrete
def _require_two(members: Any) -> None:
    if members < 2:
        raise ValueError(f"learning a prior needs two members with data, but there are {members}")


@jit
def _as_one_component(prior: Any, like: Array) -> Any:
    components = jax.tree.map(lambda x: x[:, None], prior)
    return as_mixture(jnp.ones_like(like)[:, None], components)


def _learn(
    model: ConjugateModel,
    groups: Numbers,
    num_groups: int | None,
    num_components: int | None,
    steps: int,
    frozen: Sequence[str],
    progress: bool,
) -> tuple[Result, Diagnosis]:
    """Return the result of `empirical_bayes`, and what it is to warn of."""
    components = check_arguments(model, num_components)
    _check_frozen(model, frozen)
    check_steps(steps)
    ids, size = read_segments(groups, num_groups, model.batch_shape)
    has_data = array_namespace(model.count).asarray(model.count) != 0
    if groups is None:
        require_two_members(has_data)
    members = without_mixture(model)
    model, real = flattened(members)
    has_counts = isinstance(model, CountsModel) and not frozen
    if has_counts and groups is None and num_components is None:
        return count_priors(model, real, None, steps, progress)

    xp = array_namespace(ids, has_data)
    # Traced ids cannot be checked, so one that is out of range leaves every segment empty.
    segments = Segments.of(xp.where(has_data & (ids >= 0).all(), ids, size).ravel(), size)
    options = steps, (frozen,) if isinstance(frozen, str) else tuple(frozen), progress
    if has_counts:
        result, found = count_priors(model, None, segments, steps, progress)
    else:
        result, found = search_priors(model, segments, None, 1, *options)
    if num_components == 1:
        result = replace(result, value=_as_one_component(result.value, result.loss))
    elif components > 1:
        result, found = search_priors(model, segments, result.value, components, *options)
    index = 0 if groups is None else slice(size)
    history = sliced(result.history, (slice(None), index))
    result, found = sliced((replace(result, history=None), found), index)
    result = replace(result, history=history)
    return with_spread_checked(result, members, lambda: result.value, ids), found


def name_segments(ids: Sequence[int]) -> str:
    """Return words for a warning, such as "segments 1, 3", that list only the first few ids."""
    named = ", ".join(map(str, ids[:_NAMED]))
    named += f" and {len(ids) - _NAMED:,} more" * (len(ids) > _NAMED)
    return f"segment{'s' * (len(ids) > 1)} {named}"


@if_concrete
def _warn(steps: Any, found: Diagnosis) -> None:
    """Warn once for each cause, and name the segments that it holds for."""
    causes, which = map(np.ravel, (found.cause, found.which))
    segments_of: dict[str, list[int]] = {}
    for i in np.flatnonzero(causes).tolist():
        what = explanation(Cause(causes[i]), steps.flat[i], found.phrases[which[i]])
        if ("narrows" in what and causes[i] == Cause.LIMIT) or what == LIMITS[0]:
            what += ". Intervals under it are too narrow; `pj.partial_pool` gives ones that cover"
        segments_of.setdefault(what, []).append(i)
    for what, segments in segments_of.items():
        where = f"in {name_segments(segments)}, " * steps.ndim
        warn(f"empirical_bayes: {where}{what}")


@solver
def segment_priors(
    model: ConjugateModel, groups: Numbers, num_groups: int, num_components: int | None = None
) -> Result:
    """Return `empirical_bayes` for each segment, with no warning."""
    return _learn(model, groups, num_groups, num_components, 200, (), False)[0]


@solver
def empirical_bayes(
    model: ConjugateModel,
    *,
    groups: Numbers = None,
    num_groups: int | None = None,
    num_components: int | None = None,
    steps: int = 200,
    frozen: Sequence[str] = (),
    progress: bool = False,
) -> Result:
    """Return the prior under which the model's members have the most evidence (PRML 3.5).

    Only the statistics are read. If the members differ no more than chance would make them, the
    best prior is a point: `value` is then very narrow, it has not `converged`, and there is a
    warning. For intervals that allow for the prior's uncertainty, use `pj.partial_pool`.

    Args:
        model: A conjugate model with a batch of members.
        groups: Each member's segment, as an integer id. Every segment then gets its own prior,
            and the result has the batch `(num_groups,)`. A segment in which fewer than two
            members have data is NaN, with a warning.
        num_groups: The number of segments.
        num_components: With K, the prior is a `Mixture` of K, the heaviest first.
        steps: The most steps from each start of the search.
        frozen: Parameters that keep the values of the model's own prior, in every component.
        progress: Whether to show a progress bar.

    Returns:
        A `Result` whose `value` is the prior, for `model.with_prior`, and whose `loss` is minus the
        total log evidence.

    >>> hits = [[1, 9, 8, 2, 0, 1, 6, 1]]
    >>> model = pj.BinomialModel.noninformative().update(hits, total_count=10)
    >>> round(float(pj.empirical_bayes(model[:4]).value.mean), 2)
    0.5
    >>> priors = pj.empirical_bayes(model, groups=[0, 0, 0, 0, 1, 1, 1, 1], num_groups=2).value
    >>> [round(float(mean), 1) for mean in priors.mean]
    [0.5, 0.2]
    """
    result, found = _learn(model, groups, num_groups, num_components, steps, frozen, progress)
    _warn(result.steps, found)
    return result
