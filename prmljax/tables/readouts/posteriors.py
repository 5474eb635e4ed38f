"""Compute the moments and quantiles of many scalar distributions to float64's accuracy.

Float64 kernels take many times as long as float32 ones. So where a family can, a quantile is solved
in float32 as an offset from a float64 centre, on the log or logit scale. Any other result is
computed in float64 only for the members that are too narrow for float32.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import each_member
from prmljax.core.density import at_value
from prmljax.core.univariate import Univariate, read_tail_mass
from prmljax.data.constraints import unit_interval
from prmljax.data.inputs import check
from prmljax.data.pytree import fields_of, replace
from prmljax.distributions.continuous.symmetric import Symmetric
from prmljax.kernels import jit
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.special.links import LOG
from prmljax.tables.batches import (
    float64_if,
    in_jax_precision,
    on_device,
    on_host,
    repeat_if_few,
    take_members,
)
from prmljax.tables.statistics.distinct import distinct_rows


class PosteriorMoments(NamedTuple):
    """The summaries of each member that need no solver. Each has shape (members,)."""

    valid: Any
    has_mean: Any
    """Whether the family has moments. If not, `mean` and `std` are NaN."""
    mean: Any
    std: Any
    centre: Any
    """The point on the link scale that quantiles are offsets from, if the family has one."""
    narrow: Any
    """Whether rounding to float32 could move the member by 1e-4 of its width."""


def _solves_on_link_scale(d: Any) -> bool:
    """Return whether the family gives quantiles as offsets on the log or logit scale."""
    return isinstance(d, Univariate) and d._link_scale.has_own_formulas


def _is_narrow(d: Any) -> Array:
    """Return whether each member needs float64: it is narrow for its size, or extreme."""
    if isinstance(d, Mixture):
        return _is_narrow(d.components).any(-1)
    size, width = (abs(d.loc), d.scale) if isinstance(d, Symmetric) else (abs(d.mean), d.std)
    # A positive variable is placed by its logarithm, whose rounding grows with its size.
    reach = 2 if isinstance(d, Symmetric) else 2 + abs(jnp.log(jnp.where(size > 0, size, 1)))
    extreme = (width > 0) & (width < jnp.inf) & ((width < 1e-12) | (width > 1e12))
    return (width < 1e-3 * reach * size) | extreme


@jit
def _moments(d: Any) -> PosteriorMoments:
    valid = d._valid()
    mean = std = jnp.full(d.batch_shape, jnp.nan)
    narrow = has_mean = jnp.zeros_like(valid)
    with suppress(NotImplementedError):
        mean, has_mean = d.mean, ~has_mean
        std, narrow = d.std, _is_narrow(d) & valid
    centre = d._link_scale.centre if _solves_on_link_scale(d) else None
    return PosteriorMoments(valid, has_mean, mean, std, centre, narrow)


@jit
def _quantiles(d: Univariate, outside: Array) -> Array:
    """Return the median and the interval's ends, of shape (members, 3).

    `outside` is 1 − mass. A family that solves on its link scale gives offsets from its centre.
    """
    p = jnp.stack([jnp.full_like(outside, 0.5), outside / 2, 1 - outside / 2])
    q = p[np.array([0, 2, 1])]
    if _solves_on_link_scale(d):
        return d._link_scale.cuts(p, q).T
    # A loop compiles the solver once for the three levels.
    return lax.map(lambda at: jnp.broadcast_to(d._inverse_tails(*at), d.batch_shape), (p, q)).T


def _solve_quantiles(d: Univariate, mass: float) -> np.ndarray:
    d, outside = read_tail_mass(d, mass)
    return np.asarray(at_value(d, _quantiles, outside))


def _by_public_methods(d: Any, mass: float, hdi: bool) -> np.ndarray:
    """Return the median and the interval's ends of any family, of shape (members, 3)."""
    return np.stack([d.quantile(0.5), *(d.hdi(mass) if hdi else d.interval(mass))], -1)


@dataclass(frozen=True, eq=False)
class Posteriors:
    """Scalar distributions on one batch axis, with NumPy leaves."""

    batch: Any
    in_float64: bool
    """Whether the leaves are float64, which they are if no user's code is involved."""
    moments: PosteriorMoments

    @classmethod
    def of(cls, batch: Any, in_float64: bool) -> Self:
        with float64_if(in_float64):
            return cls(batch, in_float64, on_host(each_member(batch, _moments)))

    def evaluate(self, f: Callable[..., Any], members: np.ndarray, *others: np.ndarray) -> Any:
        """Return `f(batch[members], *others)` as one float64 array.

        `members`, each of `others` and the result have shape (rows, ...). A row that has a narrow
        member is computed in float64, and the others in JAX's precision.
        """
        narrow = self.moments.narrow[members].any(tuple(range(1, members.ndim))) & self.in_float64
        found = None
        for wide in np.unique(narrow).tolist():
            rows = np.flatnonzero(narrow == wide)
            with float64_if(wide):
                batch = on_device(take_members(members[rows], self.batch))
                part = np.asarray(f(batch, *(x[rows] for x in others)))
            found = np.empty((len(members), *part.shape[1:])) if found is None else found
            found[rows] = part
        return found

    def quantiles(self, mass: float, hdi: bool = False) -> np.ndarray:
        """Return the median and the interval's ends, of shape (3, members); NaN if improper."""
        check("mass", np.asarray(mass := float(mass)), unit_interval)
        d, valid = self.batch, self.moments.valid
        if not valid.any():
            return np.full((3, len(valid)), np.nan)
        if isinstance(d, Symmetric):
            return np.where(valid, self._symmetric_quantiles(mass), np.nan)
        if hdi or mass == 1 or not isinstance(d, Univariate):
            solve = partial(_by_public_methods, mass=mass, hdi=hdi)
        elif _solves_on_link_scale(d):
            offsets = _solve_quantiles(in_jax_precision(d), mass).T
            link = self.moments.centre + np.array(offsets, float, order="C")
            link[:, ~valid] = np.nan
            is_log = d._link_scale.link is LOG
            with np.errstate(over="ignore"):
                return np.exp(link, out=link) if is_log else 1 / (1 + np.exp(-link))
        else:
            solve = partial(_solve_quantiles, mass=mass)
        found = np.full((3, len(valid)), np.nan)
        # A block waits for its slowest member, and the wide ones take the most steps.
        members = np.flatnonzero(valid)[np.argsort(self.moments.std[valid])]
        found[:, members] = self.evaluate(solve, members).T
        return found

    def _symmetric_quantiles(self, mass: float) -> np.ndarray:
        """Shift and scale the standard member's interval, solved once for each shape."""
        d = self.batch
        shapes = [x for name, x in fields_of(d).items() if name not in ("loc", "scale")]
        rows, places = distinct_rows(shapes or [np.zeros(len(d.loc))])
        rows = repeat_if_few(rows)
        standard = replace(take_members(rows, d), loc=np.zeros(len(rows)), scale=np.ones(len(rows)))
        reach = np.asarray(on_device(standard).interval(mass)[1], float)[places] * d.scale
        return np.stack([d.loc, d.loc - reach, d.loc + reach], dtype=float)
