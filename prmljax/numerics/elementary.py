"""Elementary functions whose values and derivatives hold over the whole float range."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from prmljax.kernels import broadcasting, jit

T = TypeVar("T")

LOG_2PI = math.log(2 * math.pi)
LARGEST_EXPONENT = 70.0  # leaves float32 room for a sum of 1e8 such terms


def by_precision(x: Array, single: T, double: T) -> T:
    """Pick a constant, such as a number of terms, for the precision of `x`."""
    return double if x.dtype == jnp.float64 else single


def epsilon(x: Array) -> float:
    """Return the machine epsilon of the dtype of `x`."""
    return float(jnp.finfo(x.dtype).eps)


def nan_unless(ok: Array, x: Array) -> Array:
    """Return `x`, or NaN where not `ok`. It is a product, so derivatives are NaN there too."""
    return x * jnp.where(ok, jnp.ones((), x.dtype), jnp.nan)


def any_true(x: Array) -> Array:
    """Return `x.any()`, as a maximum of floats, for which a CPU compiles one kernel, not four."""
    return x.astype(jnp.float32).max(initial=0) > 0


@jax.custom_batching.custom_vmap
def any_in_batch(x: Array) -> Array:
    """Return `any_true(x)`, over the axes of any `vmap` too, for a `cond` that only skips work.

    With a mapped condition, JAX would run both branches. It also cannot transpose what that
    becomes inside a custom derivative, so the gradient of a mapped quantile would raise.
    """
    return any_true(x)


@any_in_batch.def_vmap
def _any_in_batch_vmap(_size: int, _mapped: list[bool], x: Array) -> tuple[Array, bool]:
    return any_in_batch(x), False


def trailing(x: Array, ndim: int) -> Array:
    """Append `ndim` axes of length 1."""
    return x.reshape(x.shape + (1,) * ndim)


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Return Σ coefficients[k] xᵏ by Horner's rule, unrolled so that it fuses."""
    if len(coefficients) > 12:  # a CPU overlaps two short chains, and must wait for a long one
        return polynomial(coefficients[::2], x * x) + x * polynomial(coefficients[1::2], x * x)
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def with_partials(*terms: Callable[..., Array]) -> Callable[[Callable[..., Array]], Any]:
    """Return a decorator that gives a function its derivative, as a sum of terms.

    `terms[i](tangent, *arguments)` is the part along argument i. Arguments past the last term count
    as constants.
    """

    def decorate(f: Callable[..., Array]) -> Any:
        g = jax.custom_jvp(jit(f))

        @broadcasting
        def rule(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
            value, pairs = g(*primals), zip(terms, tangents[: len(terms)], strict=True)
            parts = [term(t, *primals) for term, t in pairs if not isinstance(t, SymbolicZero)]
            # The terms may lack the shape or the sharding of an argument that they do not read.
            return value, reduce(jnp.add, parts) * jnp.ones_like(value)

        g.defjvp(rule, symbolic_zeros=True)
        return g

    return decorate


@jax.custom_jvp
def divide(x: ArrayLike, y: Array) -> Array:
    """Return x / y. JAX's own derivative forms y², which leaves float32 outside 1e±19."""
    return jnp.divide(x, y)


@divide.defjvp
@broadcasting
def _divide_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x, y), (dx, dy) = primals, tangents
    quotient = divide(x, y)
    return quotient, divide(dx - quotient * dy, y)


def share(part: Array, whole: Array) -> Array:
    """Return part / whole, or `part` itself, which is then 0, where the whole is 0."""
    return divide(part, jnp.where(whole == 0, 1, whole))


def relative(change: Array, x: Array) -> Array:
    """Return the change in ln x, or 0 at x = 0. The factor 1 / x alone could overflow."""
    return jnp.where(x == 0, 0, share(change, x))


def over_positive(x: Array, y: Array) -> Array:
    """Return x / y, or inf unless y > 0, as for a moment that then diverges."""
    return jnp.where(y > 0, divide(x, jnp.where(y > 0, y, 1)), jnp.inf)


def log(x: Array) -> Array:
    """Return ln x, with a zero derivative at 0, so that a branch not taken cannot spread NaN."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def sqrt(x: Array) -> Array:
    """Return √x, with a zero derivative at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def times_log(factor: Array, logarithm: Array) -> Array:
    """Return factor × logarithm, where 0 × ∞ is 0 and an infinite logarithm has no derivative."""
    infinite = jnp.isinf(logarithm)
    limit = jax.lax.stop_gradient(jnp.where(factor == 0, 0, factor * logarithm))
    return jnp.where(infinite, limit, factor * jnp.where(infinite, 0, logarithm))


@jax.custom_jvp
@jit
def log_ratio(x: Array, y: Array, log_x: Array | None = None) -> Array:
    """Return ln(x / y), even if the quotient, or `x` itself given `log_x`, is out of range."""
    moderate = (x > 1e-8 * y) & (y > 1e-8 * x)
    quotient = divide(jnp.where(moderate, x, 1), jnp.where(moderate, y, 1))
    either = log(jnp.where(moderate, quotient, y))  # one logarithm serves both branches
    return jnp.where(moderate, either, (log(x) if log_x is None else log_x) - either)


@log_ratio.defjvp
@broadcasting
def _log_ratio_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x, y, log_x), (dx, dy, dlog_x), value = primals, tangents, log_ratio(*primals)
    change = (relative(dx, x) if log_x is None else dlog_x) - relative(dy, y)
    return value, change * jnp.ones_like(value)


def log_growth(base: Array, increase: Array) -> Array:
    """Return ln(1 + increase / base), even if the quotient overflows."""
    small = increase < base
    direct = jnp.log1p(divide(jnp.where(small, increase, 0), base))
    return jnp.where(small, direct, log_ratio(base + increase, base))


def log1mexp(x: Array) -> Array:
    """Return ln(1 − eˣ), for x ≤ 0."""
    close = x > -math.log(2)
    return jnp.where(close, log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(jnp.where(close, -1, x))))


def softplus(z: Array) -> Array:
    """Return ln(1 + eᶻ). JAX's own has a second derivative of 0 once the sigmoid rounds to 1."""
    return jnp.where(z < 0, 0, z) + jnp.log1p(jnp.exp(jnp.where(z < 0, z, -z)))


def sigmoid(z: Array) -> Array:
    """Return 1 / (1 + e⁻ᶻ), with a derivative that holds where the value rounds to 1."""
    small = jax.nn.sigmoid(jnp.where(z < 0, z, -z))
    return jnp.where(z < 0, small, 1 - small)


def times_exp(x: Array, t: Array) -> Array:
    """Return x eᵗ, even if eᵗ alone leaves the float range."""
    root = jnp.exp(t / 2)
    return x * root * root


def exp_excess(x: Array) -> Array:
    """Return eˣ − 1 − x, by its Taylor series near 0."""
    small = abs(x) < 1
    s = jnp.where(small, x, 0)
    series = [1 / math.factorial(k) for k in range(2, by_precision(x, 11, 19))]
    return jnp.where(small, s * s * polynomial(series, s), jnp.exp(x) - 1 - x)


@with_partials(lambda t, v: t * (2 * v * v / (1 - v * v)))
def atanh_excess(v: Array) -> Array:
    """Return 2 (atanh v − v) for |v| ≤ ⅓, by its Taylor series."""
    series = [2 / k for k in range(3, by_precision(v, 17, 35), 2)]
    return v * v * v * polynomial(series, v * v)


def _log_deficit_slope(x: Array) -> Array:
    """Return x / (1 + x), in a form whose own slope does not cancel for a large x."""
    rest = divide(1.0, 1 + x)
    return jnp.where(x < 1, x * rest, 1 - rest)


@with_partials(lambda t, x: t * _log_deficit_slope(x))
def log_deficit(x: Array) -> Array:
    """Return x − ln(1 + x), to full relative precision near 0."""
    v = x / (2 + x)
    return jnp.where(abs(v) < 1 / 3, x * v - atanh_excess(v), x - jnp.log(1 + x))


def tree_where(condition: Array, new: T, old: T) -> T:
    """Return `where` of two pytrees. The condition covers the leading axes of every leaf."""

    def leaf(x: Array, y: Array) -> Array:
        return jnp.where(trailing(condition, jnp.ndim(x) - condition.ndim), x, y)

    return jax.tree.map(leaf, new, old)


def mask_invalid(ok: Array, tree: T) -> T:
    """Return `tree` with NaN, or −1 for integers, where not `ok`, which covers leading axes."""

    def leaf(x: Array) -> Array:
        mask = trailing(ok, x.ndim - ok.ndim)
        return nan_unless(mask, x) if x.dtype.kind == "f" else jnp.where(mask, x, -1)

    return jax.tree.map(leaf, tree)


def as_pivot(x: Array) -> Array:
    """Return `x` as a point to measure from: with no derivative, and rounded once for all uses.

    XLA may otherwise fuse the product that gave it into some subtractions, and not into others. A
    selection in between prevents that, where a barrier does not on every version.
    """
    return jax.lax.stop_gradient(jnp.where(x == 0, 0, x))


def computed_once(tree: T) -> T:
    """Return floats unchanged, in a form that XLA stores for all the kernels that read it.

    It would otherwise compile a long formula again inside each of them. It never repeats a
    quotient, where a barrier does not hold on every version. A part that is repeated outside may
    round differently, so nothing may be subtracted from the result that is meant to cancel it.
    """
    return jax.tree.map(lambda x: x / jnp.where(x == x, jnp.ones_like(x), 2), tree)
