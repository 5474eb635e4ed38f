"""Products of densities of one exponential family, as messages are multiplied (PRML 10.7)."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.analysis.base_measure import base_in_statistics
from prmljax.core.batched import astype, dtype_of, each_member
from prmljax.core.density import parts_of, value_of
from prmljax.core.distribution import Distribution
from prmljax.core.exponential_family import ExponentialFamily, layout_of, log_power
from prmljax.data.constraints import real, real_vector
from prmljax.data.inputs import Numbers, as_floats, check, common_shape
from prmljax.data.pytree import replace
from prmljax.distributions.wrappers.independent import Independent
from prmljax.kernels import broadcasting, if_concrete, jit
from prmljax.numerics.elementary import epsilon, mask_invalid, trailing

D = TypeVar("D", bound=Distribution)


def _common_origin(factors: Sequence[Any]) -> Array | None:
    """Return the narrowest factor's location, about which η keeps its precision; or None."""
    first = factors[0]
    on_line = any(parts_of(first, first.support)[0] is rule for rule in (real, real_vector))
    if first._scale_of_loc is None or not on_line:
        return None
    narrowest = jnp.stack([d._scale_of_loc for d in factors]).argmin(0, keepdims=True)
    return lax.stop_gradient(
        jnp.take_along_axis(jnp.stack([d.loc for d in factors]), narrowest, 0)[0]
    )


def _log_scale_terms(
    d: Any, factors: Sequence[Any], powers: Sequence[Array], x: Any
) -> list[Array]:
    """Return terms that add up to ln ∏ factor(x)^power − ln d(x), which is the same at any x."""
    logs = [f.log_prob(x) for f in factors]
    pairs = zip(powers, logs, strict=True)
    return [
        *(log_power(jnp.broadcast_to(w, log.shape), log, rank=0) for w, log in pairs),
        -d.log_prob(x),
    ]


def _central_point(d: Any, factors: Sequence[Any], powers: Sequence[Array]) -> tuple[Any, Array]:
    """Return the mean, the mode or an inner point, where the terms cancel least; and their sum."""
    dtype, events = dtype_of(d), parts_of(d, d.event_shape)
    shapes = [d.batch_shape + event for event in events]
    rules = zip(parts_of(d, d.support), shapes, strict=True)
    points = [[rule._inner_point(jnp.zeros(shape, dtype)) for rule, shape in rules]]
    for name in "mean", "mode":
        with suppress(NotImplementedError):
            points.append([x.astype(dtype) for x in parts_of(d, getattr(d, name))])
    if len(points) > 1:  # a mean may round to an end of the support, where a density is 0 or inf
        points.append([x + epsilon(x) * (inner - x) for inner, x in zip(*points[:2], strict=True)])
    stacks = [
        jnp.stack([jnp.broadcast_to(x, shape) for x in part])
        for part, shape in zip(zip(*points, strict=True), shapes, strict=True)
    ]
    terms = _log_scale_terms(d, factors, powers, value_of(d, stacks))
    sizes = sum(map(abs, terms))
    best = jnp.where(jnp.isnan(sizes), jnp.inf, sizes).argmin(0, keepdims=True)
    chosen = (
        jnp.take_along_axis(x, trailing(best, len(event)), 0)[0]
        for x, event in zip(stacks, events, strict=True)
    )
    return value_of(d, list(chosen)), jnp.take_along_axis(reduce(jnp.add, terms), best, 0)[0]


@eqx.filter_custom_jvp
def _log_scale(d: Any, factors: Sequence[Any], powers: Sequence[Array]) -> Array:
    return _central_point(d, factors, powers)[1]


def _at_central_point(d: Any, factors: Sequence[Any], powers: Sequence[Array]) -> Array:
    """Return the same from that point alone, as the others may have no derivative."""
    x = _central_point(*lax.stop_gradient((d, factors, powers)))[0]
    return reduce(jnp.add, _log_scale_terms(d, factors, powers, x))


_log_scale.def_jvp(broadcasting(partial(eqx.filter_jvp, _at_central_point)))


@jit
def _product(base: Array, *operands: Any) -> tuple[tuple[Any, Array], Array, Array]:
    """Return (d, log scale), and masks of the members with valid operands and a valid result.

    The operands are the factors and then their powers. `base` holds the coefficients of u(x) in
    ln h(x), as a flattened η.
    """
    count = len(operands) // 2
    factors, powers = operands[:count], operands[count:]
    batch = np.broadcast_shapes(*(d.batch_shape for d in factors), *(w.shape for w in powers))
    powers = tuple(jnp.broadcast_to(w, batch) for w in powers)
    valid = reduce(jnp.logical_and, [*(d._valid() for d in factors), *map(jnp.isfinite, powers)])
    if all(d._is_separable() for d in factors):
        factors = tuple(d.broadcast_to(batch) for d in factors)
    origin = _common_origin(factors)
    if origin is not None:
        factors = tuple(replace(d, loc=d.loc - origin) for d in factors)
    d = factors[0]._product(factors, powers, layout_of(factors[0]).unflatten(base))
    log_scale, ok = _log_scale(d, factors, powers), valid & d._valid()
    d = d if origin is None else replace(d, loc=d.loc + origin)
    return (d._masked(ok), mask_invalid(ok, log_scale)), valid, ok


def product(*factors: D, powers: Sequence[Numbers] | None = None) -> tuple[D, Array]:
    """Multiply densities of one exponential family: ∏ factor(x)^power = exp(log_scale) d(x).

    Base measures are included, so the family must be closed under products: ln h(x) must be a
    constant plus a combination of u(x). Poisson and Binomial are not, and raise `TypeError`.

    Args:
        *factors: Distributions of one family, or `Independent` ones. Their batches broadcast.
        powers: For each factor, a number or a batch of them; 1 by default. A power of −1 divides.

    Returns:
        `(d, log_scale)`. A product that cannot be normalised raises `ValueError`, or under a trace
        is NaN.

    >>> d, log_scale = pj.product(pj.Beta(2.0, 1.0), pj.Beta(1.0, 2.0))
    >>> d, round(float(jnp.exp(log_scale)), 4)
    (Beta(alpha=2., beta=2.), 0.6667)
    """
    arrays = _checked_powers(factors, powers)
    first: Any = factors[0]
    if type(first) is Independent:
        bases = [d.base for d in factors]  # type: ignore[attr-defined]
        d, logs = product(*bases, powers=[w[..., *[None] * first.ndims] for w in arrays])
        return replace(factors[0], base=d), logs.sum(tuple(range(-first.ndims, 0)))

    dtype = arrays[0].dtype
    kernel = partial(_product, base_in_statistics(first).astype(dtype))
    others = [(astype(d, dtype), d.batch_shape) for d in factors[1:]]
    others += [(w, w.shape) for w in arrays]
    result, valid, ok = each_member(astype(first, dtype), kernel, *others, light=True)
    _require_normalised(type(first).__name__, valid, ok)
    return result


def _checked_powers(factors: Sequence[Any], powers: Sequence[Numbers] | None) -> list[Any]:
    """Return the powers as arrays of one dtype, after a check of them and the factors."""
    if not factors or len({type(d) for d in factors}) > 1:
        kinds = " and ".join(dict.fromkeys(type(d).__name__ for d in factors)) or "none"
        raise TypeError(f"product needs distributions of one family, but got {kinds}")
    if not isinstance(first := factors[0], ExponentialFamily | Independent):
        raise TypeError(f"product needs an exponential family, which {type(first).__name__} is not")
    powers = [1] * len(factors) if powers is None else powers
    if not hasattr(powers, "__len__") or len(powers) != len(factors):
        raise ValueError(f"powers must have one entry for each of the {len(factors)} factors")
    named = {f"powers[{i}]": w for i, w in enumerate(powers)}
    arrays = as_floats(named, *map(dtype_of, factors))
    for d in factors[1:]:
        first._check_comparable(d)
    shapes = {f"factors[{i}]": d.batch_shape for i, d in enumerate(factors)}
    common_shape(**shapes, **{name: w.shape for name, w in zip(named, arrays, strict=True)})
    for name, w in zip(named, arrays, strict=True):
        check(name, w, real)
    return arrays


@if_concrete
def _require_normalised(family: str, factors_valid: Any, result_valid: Any) -> None:
    if len(bad := np.argwhere(factors_valid & ~result_valid)):
        place = f" at index {tuple(bad[0].tolist())}" * bool(bad.size)
        raise ValueError(
            f"the product{place} cannot be normalised, so it is no {family}; "
            "a divisor may be sharper than the other factors, or their supports may not meet"
        )
