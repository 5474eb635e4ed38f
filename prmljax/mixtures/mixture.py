"""Finite mixtures, fitted by EM from several starts."""

import numbers
from typing import Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.core.batched import astype, dtype_of
from prmljax.core.density import parts_of, value_ranks
from prmljax.core.distribution import Distribution
from prmljax.core.estimation import has_fit, template_for
from prmljax.core.registry import register
from prmljax.core.result import Result
from prmljax.data import constraints
from prmljax.data.inputs import (
    Frozen,
    Numbers,
    as_array,
    check_key,
    common_shape,
    is_traced,
    parameters,
    warn,
)
from prmljax.data.pytree import replace
from prmljax.distributions.wrappers.independent import Independent
from prmljax.mixtures.density import FiniteMixture
from prmljax.mixtures.em import Data, differentiable, read_data, run_em, warn_if_collapsed
from prmljax.mixtures.seeding import Seeds
from prmljax.numerics.reductions.padding import padded_size, stored

_NEARLY_CONVERGED = 1e-6  # the gain for each row under which `fit` does not warn


@register("Mixture")
@final
class Mixture(FiniteMixture):
    """Σₖ πₖ pₖ(x) (PRML 2.188): `weights` is π, and the last batch axis of `components` is k.

    A mixture of scalars that have a cdf has one too, with quantiles and intervals.

    >>> d = pj.Mixture([0.25, 0.75], pj.Normal([0.0, 4.0], 1.0))
    >>> float(d.mean), [round(float(p), 3) for p in d.responsibilities(2.0)]
    (3.0, [0.25, 0.75])
    """

    def __init__(self, weights: Numbers, components: Distribution) -> None:
        if not isinstance(components, Distribution):
            raise TypeError(f"components must be a distribution, not {type(components).__name__}")
        (given,) = parameters(dtype_of(components), weights=(weights, constraints.simplex))
        if given.shape[-1:] != components.batch_shape[-1:]:
            raise ValueError(
                f"there are {given.shape[-1]} weights, but components has the batch shape "
                f"{components.batch_shape}, whose last axis must have that length"
            )
        shape = common_shape(weights=given.shape, components=components.batch_shape)
        self.weights = stored(given, shape)
        self.components = astype(components, given.dtype).broadcast_to(shape)

    @classmethod
    def fit(  # type: ignore[override]
        cls,
        x: Numbers,
        *,
        family: type[Distribution],
        num_components: int,
        key: Array,
        weights: Numbers = None,
        missing: str = "raise",
        restarts: int = 4,
        steps: int = 500,
        tol: float = 1e-8,
        **fixed: Numbers,
    ) -> Self:
        """The best of several runs of `pj.em` from k-means++ starts (PRML 9.2).

        It warns if a component collapses onto a point, or if EM has not converged.

        Args:
            x: `(N, *event)`. Any further axes make the components `Independent`, so `Normal` with
                `(N, D)` data gives diagonal Gaussians.
            family: A class that has `fit`.
            num_components: K.
            key: Seeds the starts.
            weights: A non-negative frequency for each row.
            missing: `"omit"` skips rows that hold a NaN. `"raise"` refuses them.
            restarts: The number of starts.
            steps: As for `pj.em`.
            tol: As for `pj.em`.
            **fixed: The components' parameters to hold, such as `df=4`.
        """
        if not has_fit(family):
            raise TypeError(
                f"family must be a class that has `fit`, such as pj.Normal, not {family!r}"
            )
        for name, value in (
            ("num_components", num_components),
            ("restarts", restarts),
            ("steps", steps),
        ):
            if not isinstance(value, numbers.Integral) or value < 1:
                raise ValueError(f"{name} must be a static, positive integer, but is {value}")
        check_key(key)
        base, frozen = template_for(family, x, fixed)
        shape = as_array("x", parts_of(base, x)[0]).shape
        if shape[0] < num_components:
            counts = f"{shape[0]} rows for {num_components} components"
            raise ValueError(f"there are fewer rows than components: {counts}")
        extra = shape[1 : len(shape) - value_ranks(family)[0]]
        base = base.broadcast_to((num_components, *extra))
        components = Independent(base, len(extra)) if extra else base
        template = cls(np.full(num_components, 1 / num_components, dtype_of(base)), components)
        blank, data = read_data(template, x, weights, missing, tol, key)
        capacity = max(padded_size(num_components, cheap=0), 8)
        seeds = _seeded(data, key, int(num_components), base._circular, int(restarts), capacity)
        result, collapsed = _restarted(blank, data, seeds, frozen, int(steps), tol)
        warn_if_collapsed(collapsed)
        if not is_traced(result):
            taken = int(result.steps)
            last = np.asarray(result.history)[:taken][-11:]
            if not len(last):
                raise ValueError(
                    f"the likelihood of x is 0 or overflows {dtype_of(base)} at every start"
                )
            if (
                not result.converged
                and not last[0] - last[-1] < (len(last) - 1) * _NEARLY_CONVERGED
            ):
                warn(f"EM has not converged in {taken} steps; try more, or fewer components")
        return result.value


@jax.jit(static_argnames=("angles", "restarts", "capacity"))
def _seeded(
    data: Data, key: Array, components: int, angles: bool, restarts: int, capacity: int
) -> Seeds:
    x, weights, _, count = lax.stop_gradient(data)
    parts = (jnp.cos(x), jnp.sin(x)) if angles else jax.tree.leaves(x)
    features = jnp.concatenate([part.reshape(len(part), -1) for part in parts], 1)
    return Seeds.of(jax.random.split(key, restarts), features, weights, count, components, capacity)


@jax.jit(static_argnames=("frozen", "steps"))
def _restarted(
    template: Mixture, given: Data, seeds: Seeds, frozen: Frozen, steps: int, tol: Array
) -> tuple[Result, Array]:
    blank, data = lax.stop_gradient((template, given))

    def run(number: Array) -> Result:
        first = seeds.responsibilities(number, len(blank.weights))
        return run_em(blank, first, data, frozen, steps, tol, False)

    # One after another: side by side, all would take as many steps as the slowest.
    runs = lax.map(run, jnp.arange(len(seeds.centres), dtype=jnp.int32))
    # A collapsed run has the greatest likelihood, so it counts only if all have collapsed.
    best = jnp.lexsort((runs.loss, runs.value[1].any(1), jnp.isnan(runs.loss)))[0]
    result = jax.tree.map(lambda x: x[best], runs)
    found, collapsed = result.value
    found = differentiable(found, template, given, frozen)._masked(jnp.isfinite(result.loss))
    return replace(result, value=found), collapsed
