"""Proportions and counts along the last axis, exact even when one of them dominates."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.numerics.elementary import divide, share
from prmljax.numerics.rejection import open_uniform
from prmljax.numerics.saddle import factorial_excess, log_peak, mixing_term
from prmljax.numerics.samplers import binomial_draw, gamma_offset_draw
from prmljax.numerics.sharding import sharded_as, varying_like


def _is_largest(x: Array) -> Array:
    return jnp.arange(x.shape[-1], dtype=jnp.int32) == x.argmax(-1, keepdims=True).astype(jnp.int32)


def others(x: Array) -> Array:
    """For each entry, the sum of the rest."""
    largest = _is_largest(x)
    rest = jnp.where(largest, 0, x).sum(-1, keepdims=True)
    return jnp.where(largest, rest, x.sum(-1, keepdims=True) - x)


def shares(x: Array) -> Array:
    return divide(x, x.sum(-1, keepdims=True))


def with_last_zero(log_odds: Array) -> Array:
    """The logits of K classes, from the log odds of the first K − 1 against the last."""
    return jnp.concatenate([log_odds, jnp.zeros((*log_odds.shape[:-1], 1), log_odds.dtype)], -1)


def _split_log_sum(logits: Array) -> tuple[Array, Array]:
    largest = _is_largest(logits)
    top = jnp.where(largest, logits, 0).sum(-1, keepdims=True)
    rest = jnp.where(largest, 0, jnp.exp(logits - top))
    return top, jnp.log1p(rest.sum(-1, keepdims=True))


def log_sum_exp(logits: Array) -> Array:
    return jnp.add(*_split_log_sum(logits))[..., 0]


def log_softmax(logits: Array) -> Array:
    top, rest = _split_log_sum(logits)
    return jnp.where(_is_largest(logits), 0, logits - top) - rest


def count_entropy(counts: Array) -> Array:
    """n ln n − Σ x ln x, for n = Σ x."""
    return mixing_term(counts, others(counts)).sum(-1)


def dirichlet_log_peak(a: Array) -> Array:
    return log_peak(a).sum(-1) - log_peak(a.sum(-1))


def dirichlet_log_normalizer(a: Array) -> Array:
    """Σ ln Γ(aₖ) − ln Γ(Σ aₖ)."""
    return -dirichlet_log_peak(a) - count_entropy(a)


def choice_covariance(probs: Array) -> Array:
    """The covariance of a one-hot vector."""
    diagonal = jnp.eye(probs.shape[-1], dtype=bool)
    return probs[..., None] * jnp.where(diagonal, others(probs)[..., None], -probs[..., None, :])


def multinomial_log_peak(counts: Array) -> Array:
    """The multinomial log probability at its own best proportions."""
    total = counts.sum(-1)
    value = factorial_excess(total) - factorial_excess(counts).sum(-1)
    return jnp.where(counts.max(-1) == total, 0, value)


def dirichlet_draw(key: Array, a: Array) -> Array:
    offsets = gamma_offset_draw(key, a)
    return shares(a * jnp.exp(offsets - lax.stop_gradient(offsets.max(-1, keepdims=True))))


def pick(values: Array, classes: Array) -> Array:
    """`values[..., classes]` for each member, where `classes` broadcasts against the batch."""

    def take(values: Array, classes: Array) -> Array:
        values = lax.broadcast_to_rank(values, classes.ndim + 1)
        return jnp.take_along_axis(values, classes[..., None], -1, mode="clip")[..., 0]

    classes = classes + jnp.zeros_like(values[..., 0], classes.dtype)
    return sharded_as(classes, take)(values, classes)


@jax.jit(static_argnames="shape")
def categorical_draw(key: Array, probs: Array, shape: tuple[int, ...]) -> Array:
    """Class indices, (*shape, *batch), by descending a tree of pairwise sums.

    Each draw costs log K. A cumulative sum would do too, but would round small classes away.
    """
    depth = (probs.shape[-1] - 1).bit_length()
    levels = [jnp.pad(probs, [(0, 0)] * (probs.ndim - 1) + [(0, 2**depth - probs.shape[-1])])]
    for _ in range(depth):
        levels.append(levels[-1][..., ::2] + levels[-1][..., 1::2])
    heap = jnp.concatenate([levels[-1], *levels[::-1]], -1)  # node i has children 2i and 2i + 1

    def descend(node: Array, key: Array) -> tuple[Array, None]:
        left, right = pick(heap, 2 * node), pick(heap, 2 * node + 1)
        rare = open_uniform(key, left) <= jnp.minimum(left, right) / (left + right)
        return 2 * node + (rare == (right < left)).astype(jnp.int32), None

    root = jnp.ones(shape + probs.shape[:-1], jnp.int32) * jnp.ones_like(probs[..., 0], jnp.int32)
    root = varying_like(root, key)
    return lax.scan(descend, root, jax.random.split(key, depth))[0] - 2**depth


@jax.jit
def multinomial_draw(key: Array, total: Array, probs: Array) -> Array:
    """Each count is a binomial share of what the earlier classes left."""
    probs = jnp.moveaxis(lax.stop_gradient(probs), -1, 0)
    later = lax.cumsum(jnp.concatenate([probs[1:], jnp.zeros_like(probs[:1])]), reverse=True)

    def take(left: Array, at: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        key, own, rest = at
        count = binomial_draw(key, left, share(own, own + rest), share(rest, own + rest))
        return left - count, count

    classes = jax.random.split(key, len(probs)), probs, later
    return jnp.moveaxis(lax.scan(take, lax.stop_gradient(total), classes)[1], 0, -1)
