"""Directions in the unconstrained space along which an optimum can lie at infinity."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from prmljax.core.convergence import Cause
from prmljax.core.distribution import Distribution
from prmljax.core.unconstrain import Leaf, Raw
from prmljax.numerics.special.bijections import IDENTITY

MOST_PROBED = 64  # free numbers


def strengths(leaves: list[Leaf], raw: Raw) -> Iterator[tuple[str, Raw]]:
    """For each way to concentrate a distribution, its name, and its step for a factor of e."""
    for owner in {
        id(x.owner): x.owner for x in leaves if isinstance(x.owner, Distribution)
    }.values():
        for powers in owner._strengths:
            step = {path: jnp.zeros_like(x) for path, x in raw.items()}
            moved = [x for x in leaves if x.owner is owner and x.field in powers and x.bijection]
            for leaf in moved:
                # Scaling a factor moves only the logarithms of its pivots.
                matrix = owner._constraints()[leaf.field].ndim == 2
                share = (
                    np.eye(leaf.value.shape[-1])[np.tril_indices(leaf.value.shape[-1])]
                    if matrix
                    else 1
                )
                step[leaf.path] += np.asarray(powers[leaf.field] * share, step[leaf.path].dtype)
            if moved:
                yield " and ".join(leaf.path for leaf in moved), step


def probes(leaves: list[Leaf], raw: Raw, units: Raw) -> tuple[tuple[str, ...], Raw | None]:
    """Long moves in opposite pairs, in words and on a first axis.

    They run along each strength, and in a small problem along each number too.
    """
    names, steps = list[str](), list[Array]()
    flat, unravel = ravel_pytree(raw)
    for name, step in strengths(leaves, raw):
        names += [f"the distribution {way} along {name}" for way in ("narrows", "widens")]
        steps.append(4 * ravel_pytree(step)[0][None])
    if flat.size <= MOST_PROBED:
        # A logarithm's unit is 1. Any other number's is unknown, so its move is far longer.
        plain = {x.path for x in leaves if x.bijection is IDENTITY}
        reach = {k: 1e3 * (units[k] + abs(x)) if k in plain else 4 + 0 * x for k, x in raw.items()}
        steps.append(jnp.diag(ravel_pytree(reach)[0]))
        for path in sorted(raw):
            for index in np.ndindex(raw[path].shape):
                name = (path or "the parameter") + (str(list(index)) if index else "")
                names += [f"{name} grows", f"{name} falls"]
    if not steps:
        return ("",), None
    forward = jnp.concatenate(steps)
    return tuple(names), jax.vmap(unravel)(jnp.stack([forward, -forward], 1).reshape(-1, flat.size))


def verdict(rise: Array, noise: Array, travelled: Array) -> tuple[Array, Array]:
    """The `Cause`, if any, and the probe that shows it: one that has not raised the loss.

    `travelled` is how far the search has come along each probe.
    """
    rise = jnp.where(jnp.isnan(rise), jnp.inf, rise)
    # Of the moves that cost nothing, one whose opposite costs something tells most.
    opposite = rise.reshape(-1, 2)[:, ::-1].ravel()
    telling = (opposite > noise) | (travelled > 1)
    which = jnp.where(rise <= noise, 1 + telling.astype(jnp.int32), 0).argmax().astype(jnp.int32)
    cause = jnp.where(telling[which], Cause.LIMIT, Cause.FLAT)
    return jnp.where(rise[which] <= noise, cause, Cause.NONE).astype(jnp.int32), which
