"""What an iterative method returns."""

from typing import Any, final

import equinox as eqx
from jax import Array

from prmljax.data.pytree import Pytree


@final
class Result(Pytree):
    """The outcome of an optimiser or a root finder.

    The manual's page "Fitting" says what `converged` promises for each method.

    >>> result = pj.minimize(lambda x: (x - 3.0) ** 2, 0.0)
    >>> round(float(result.value), 3), bool(result.converged)
    (3.0, True)
    """

    value: Any
    """The solution, laid out as the starting point. After a NaN, the last good one."""
    loss: Array
    """The loss at `value`."""
    converged: Array
    """Whether `value` is an optimum that is finite and identified. If not, the call warns."""
    steps: Array
    """The number of steps that led to `value`."""
    history: Any
    """An entry for each step allowed, on axis 0. Those of steps not taken are NaN."""
    _tracks: str = eqx.field(static=True, default="loss", repr=False, kw_only=True)
