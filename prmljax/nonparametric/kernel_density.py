"""Kernel density estimates."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from prmljax.core.batched import dtype_of, guarded
from prmljax.core.registry import register
from prmljax.core.univariate import tail_residual
from prmljax.data import constraints
from prmljax.data.constraints import Constraint, Each
from prmljax.data.inputs import Numbers, Shape, as_array, cast, check, evaluate, is_traced, warn
from prmljax.data.pytree import replace
from prmljax.data.weighted import Weighted
from prmljax.nonparametric.bandwidths import RULES, centred
from prmljax.nonparametric.binning import smoothed
from prmljax.nonparametric.estimate import DensityEstimate
from prmljax.nonparametric.kernel_sums import is_lower_tail, log_sums, log_tail_sums
from prmljax.nonparametric.kernels import KERNELS, Kernel
from prmljax.nonparametric.points import (
    MAX_CELLS,
    counted_rows,
    read_points,
    read_range,
    spans,
    static_count,
    without_unused,
)
from prmljax.numerics.elementary import (
    LARGEST_EXPONENT,
    by_precision,
    divide,
    epsilon,
    log,
    mask_invalid,
    nan_unless,
)
from prmljax.numerics.linalg.matrices import gram, matvec, square_norm
from prmljax.numerics.modes import broadcasting, jit
from prmljax.numerics.random.simplex import categorical_draw
from prmljax.numerics.reductions.padding import Placement, padded_size, stored
from prmljax.numerics.reductions.summation import Outer, sum_rows, take
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import bracketed
from prmljax.numerics.special.quantiles import log_levels, miss, normal_quantile
from prmljax.numerics.special.simplex import others, shares
from prmljax.numerics.special.tails import Tails

_BANDWIDTHS = constraints.positive, constraints.positive_vector, constraints.lower_cholesky
_WEIGHTS = Each(constraints.nonnegative)
_LEAST_CELLS = {1: 2**14, 2: 2**9}  # on each axis of the grid that the FFT runs on
_WIDEST_CELL = 0.5  # in standard deviations of the kernel
_TIED = 0.1  # the share of rows with a copy, above which "loo" warns


def _kernel_named(name: str) -> Kernel:
    if not isinstance(name, str) or name not in KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(map(repr, KERNELS))}, but is {name!r}")
    return KERNELS[name]


@register("KernelDensity")
@final
class KernelDensity(DensityEstimate):
    """Σₙ wₙ k(x − xₙ) / Σₙ wₙ (PRML 2.249 and 2.250): `bandwidth` is h.

    Args:
        data: `(N,)` or `(N, D)`.
        bandwidth: In the data's units: the Gaussian's standard deviation, the box's edge, or the
            Epanechnikov's radius. A scalar, one for each feature, or a Cholesky factor.
        kernel: `"gaussian"`, `"box"` or `"epanechnikov"`.
        weights: `(N,)`, non-negative; all 1 by default. A row of weight 0 may hold anything.
            Weights of shape `(*batch, N)` make a batch, whose axes the other arguments then have.

    >>> d = pj.KernelDensity([0.0, 1.0, 4.0, 5.0], 2.0, kernel="box")
    >>> d.prob(0.5), d.mean
    (Array(0.25, dtype=float32), Array(2.5, dtype=float32))
    """

    data: Array
    bandwidth: Array
    weights: Array
    kernel: str = eqx.field(static=True)

    def __init__(
        self,
        data: Numbers,
        bandwidth: Numbers,
        *,
        kernel: str = "gaussian",
        weights: Numbers = None,
    ) -> None:
        _kernel_named(kernel)
        if isinstance(bandwidth, str):
            raise ValueError(f"for a rule, call KernelDensity.fit(data, {bandwidth!r})")
        table, weights = read_points("data", data, weights, batched=True, bandwidth=bandwidth)
        data, dtype = table.columns[0], table.dtype
        rows = data.shape[: 1 if weights is None else weights.ndim]
        batch, event = rows[:-1], data.shape[len(rows) :]
        width = cast(as_array("bandwidth", bandwidth), dtype)
        shapes = list(dict.fromkeys(batch + event * rank for rank in range(3)))
        if width.ndim and width.shape not in shapes:
            raise ValueError(
                f"bandwidth must have shape {' or '.join(map(str, shapes))} for data of shape "
                f"{data.shape}, but has shape {width.shape}"
            )
        check("bandwidth", width, _BANDWIDTHS[max(width.ndim - len(batch), 0)], bandwidth)
        self.data, self.kernel = stored(data, dtype=dtype), kernel
        self.weights = stored(1 if weights is None else weights, rows, dtype)
        self.bandwidth = stored(width, width.shape or batch)

    @classmethod
    def fit(  # type: ignore[override]
        cls,
        x: Numbers,
        bandwidth: str = "scott",
        *,
        kernel: str = "gaussian",
        weights: Numbers = None,
        missing: str = "raise",
    ) -> Self:
        """The estimate whose bandwidth a rule chooses, differentiable in the data and weights.

        Args:
            x: `(N,)`, which gives a scalar bandwidth, or `(N, D)`, which gives a Cholesky factor.
            bandwidth: `"scott"` or `"silverman"`, as in SciPy; `"sheather_jones"`, for one
                feature; or `"loo"`, the multiple of Scott's with the greatest leave-one-out
                likelihood, where a row is left out together with its exact copies.
            kernel: The rules are for a Gaussian. Another kernel gets the same covariance.
            weights: `(N,)`. The rules count (Σw)² / Σw² rows.
            missing: `"omit"` gives rows that hold a NaN the weight 0. `"raise"` refuses them.
        """
        shape = _kernel_named(kernel)
        if not isinstance(bandwidth, str) or bandwidth not in RULES:
            raise ValueError(
                f"bandwidth must be one of {', '.join(map(repr, RULES))}, but is {bandwidth!r}; "
                "for a given width, call KernelDensity(x, width)"
            )
        table, weights = read_points("x", x, weights, missing=missing)
        x = cast(table.columns[0], table.dtype)
        dim = math.prod(x.shape[1:])
        if bandwidth == "sheather_jones" and dim > 1:
            raise ValueError(f"'sheather_jones' is for one feature, but x has {dim}")
        rows = x if is_traced(x, weights) else counted_rows(x, weights)
        if len(rows) <= dim:
            raise ValueError(f"a rule needs more rows than features, but x has {len(rows)} ≤ {dim}")
        if not is_traced(x, weights):
            spans(rows, x.ndim == 1, "no rule can choose its bandwidth")
            if bandwidth == "loo":
                _warn_if_tied(rows)
        # The rules that compare every pair can afford no more padding than to a power of 2.
        padded = Weighted.of(table, weights, cheap=2**12 * (bandwidth in ("scott", "silverman")))
        width = evaluate(lambda *given: _by_rule(*given, bandwidth, shape), *padded[:2])
        if not is_traced(width) and not np.isfinite(np.asarray(width)).all():
            raise ValueError(
                f"{bandwidth!r} finds no bandwidth: within the rounding of {x.dtype}, "
                "x is constant or one of its columns is a linear function of the others"
            )
        return cls(x, width, kernel=kernel, weights=weights)

    @property
    def batch_shape(self) -> Shape:
        return self.weights.shape[:-1]

    @property
    def event_shape(self) -> Shape:
        return self.data.shape[self.weights.ndim :]

    @property
    def support(self) -> Constraint:
        return constraints.real_vector if self.event_shape else constraints.real

    def _constraints(self) -> dict[str, Constraint]:  # type: ignore[override]
        rank = self.bandwidth.ndim - len(self.batch_shape)
        return {"bandwidth": _BANDWIDTHS[rank], "weights": _WEIGHTS}

    def _valid(self) -> Array:
        finite = self.support.contains(self.data) | (self.weights == 0)
        return super()._valid() & finite.all(-1) & (self.weights > 0).any(-1)

    def _padded(self, cheap: int = 2**12) -> Self:
        """Rows of weight 0 follow."""
        rows, place = self.weights.shape[-1], Placement.of(self)
        if self.batch_shape or place is None or rows == 1:
            return self
        length = padded_size(rows, self._dim, cheap)
        data, weights = place.put(place.padded((self.data, self.weights), (rows,), length, "zeros"))
        return replace(self, data=data, weights=weights)

    @property
    def _cost(self) -> int:
        """It is capped, as each block of queries also pays for a few passes over the points."""
        return min(max(self.data.size // 256, 1), 8)

    @property
    def _kernel(self) -> Kernel:
        return KERNELS[self.kernel]

    def _arrays(self) -> tuple[Array, Array, Array]:
        """One member's (N, D) points, weights of at most 1, and (D,) or (D, D) bandwidth."""
        width = self.bandwidth
        width = jnp.tril(width) if width.ndim == 2 else jnp.broadcast_to(width, (self._dim,))
        return *_cleaned(self.data, self.weights), width

    def _factor(self) -> Array:
        width = self._arrays()[2]
        return width if width.ndim == 2 else jnp.diag(width)

    def _log_density(self, x: Array) -> Array:
        return _log_mean(_density_sums, self, x)

    def _log_prob(self, x: Array) -> Array:
        return self._rowwise(KernelDensity._log_density, x)

    def _left_out(self) -> Array:
        data, weights, width = self._arrays()
        rows = jnp.arange(len(data), dtype=jnp.int32)
        each = log_sums(self._kernel, data, weights, width, data, rows) - log(others(weights))
        return (self.weights * jnp.where(weights == 0, 0, each)).sum()

    def loo_log_likelihood(self) -> Array:
        """Σₙ wₙ ln p₋ₙ(xₙ), where p₋ₙ is the estimate from every row but n."""
        if self.weights.shape[-1] < 2:
            raise ValueError("leaving a row out needs at least 2 rows, but data has 1")
        return self._checked_left_out()

    @guarded
    def _checked_left_out(self) -> Array:
        return self._each(KernelDensity._left_out, repeats=self.weights.shape[-1])

    def _moments(self) -> tuple[Array, Array]:
        data, weights, _ = self._arrays()
        mean, offsets = centred(data, shares(weights))
        (scatter,) = sum_rows(_weighted_outer, (shares(weights), offsets))
        return mean, scatter.value + self._kernel.variance(self._dim) * gram(self._factor())

    def _points_drawn(self, key: Array, count: int) -> Array:
        first, second = jax.random.split(key)
        data, weights, width = self._arrays()
        centres = take(data, categorical_draw(first, lax.stop_gradient(weights), (count,)))
        z = self._kernel.draw(second, centres)
        return centres + (matvec(width, z) if width.ndim == 2 else width * z)

    def _near_tail(self, x: Array) -> tuple[Array, Array]:
        data, weights, _ = self._arrays()
        sign = jnp.where(is_lower_tail(data, weights, x)[:, None], 1, -jnp.ones_like(x))
        return _log_mean(_tail_sums, self, (x, sign)), sign[:, 0] > 0

    def _tails(self, x: Array) -> Tails:
        log_near, lower = self._rowwise(KernelDensity._near_tail, x)
        return Tails(log_near, lower, self._log_prob(x) - log_near)

    def _extremes(self, reach: Numbers) -> tuple[Array, Array]:
        """`reach` bandwidths past the least and the greatest point."""
        used, margin = self.weights > 0, reach * self.bandwidth
        low, high = jnp.where(used, self.data, jnp.inf), jnp.where(used, self.data, -jnp.inf)
        return low.min(-1) - margin, high.max(-1) + margin

    def _bounds(self) -> tuple[Numbers, Numbers]:
        reach = self._kernel.reach
        return self._extremes(reach) if reach < math.inf else super()._bounds()

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        params = (self, *log_levels(p, q))
        d, log_p, log_q = lax.stop_gradient(params)
        eps = epsilon(p)

        def propose(x: Array) -> tuple[Array, Array]:
            tails = d._tails(x)
            error, slope = miss(tails, log_p, log_q)
            # Where the cdf is flat, bisection looks for the least x that reaches the level.
            short = jnp.where(tails.is_lower, -error, error) > 16 * eps
            step = jnp.where(abs(slope) > 0, -error / slope, jnp.where(short, jnp.inf, -jnp.inf))
            return step, (abs(error) < eps**0.6) & (abs(step) < eps**0.6 * d.bandwidth)

        # No kernel has more than exp(−z² / 2) of its mass past z, for a z above 1.
        bracket = d._extremes(jnp.sqrt(-2 * jnp.minimum(log_p, log_q)))
        start = d.mean + d.std * normal_quantile(*lax.stop_gradient((p, q)))
        return implicit(tail_residual, bracketed(propose, start, *bracket), params)

    def on_grid(self, size: Any = 512, *, range: Numbers = None) -> tuple[Any, Array]:
        """`(axes, density)` on an even grid, by binning and FFT, for one or two features.

        Its cost is linear in N. Its error is a small share of the peak: for tails use `log_prob`.

        Args:
            size: The number of points on each axis, or one such for each.
            range: `(low, high)`, or one such for each axis. By default the grid passes the data
                by four standard deviations of the kernel. Data outside it still count.

        Returns:
            For `(N,)` data, the grid and the density on it. Otherwise a tuple of axes, and
            `density[i, j]` at `(axes[0][i], axes[1][j])`.
        """
        dim = self._dim
        if dim not in _LEAST_CELLS:
            raise ValueError(f"on_grid is for one or two features, but data has {dim}")
        sizes = tuple(size) if isinstance(size, tuple | list) else (size,) * dim
        if len(sizes) != dim:
            raise ValueError(f"size must be one integer or {dim}, but is {size}")
        sizes = tuple(static_count("size", n, 2) for n in sizes)
        cells = tuple(max(2 << (n - 1).bit_length(), _LEAST_CELLS[dim]) for n in sizes)
        if math.prod(cells) * math.prod(self.batch_shape) > MAX_CELLS:
            raise ValueError(
                f"size {size} is too large a grid: it needs "
                f"{math.prod(cells) * math.prod(self.batch_shape):,} cells of working memory, "
                f"and the limit is {MAX_CELLS:,}"
            )
        limits = None if range is None else cast(read_range(range, dim), dtype_of(self))
        axes, density, widest = _on_grid(self._padded(), limits, sizes, cells)
        if not is_traced(widest) and (np.asarray(widest) > _WIDEST_CELL).any():
            raise ValueError(
                "the bandwidth is too small for this grid, whose working cells are "
                f"{np.nanmax(np.asarray(widest)):.3g} standard deviations of the kernel, over the "
                f"limit of {_WIDEST_CELL}; narrow the range, raise the size, or use `prob`"
            )
        return axes if self.event_shape else axes[0], density

    def _gridded(self, limits: Array | None, sizes: Shape, cells: Shape) -> tuple:
        (data, weights, _), factor = self._arrays(), self._factor()
        unit = self._kernel.variance(self._dim) ** 0.5
        largest = abs(factor).max(1)
        std = unit * largest * jnp.sqrt(square_norm(divide(factor, largest[:, None])))
        if limits is None:
            limits = jnp.stack([data.min(0) - 4 * std, data.max(0) + 4 * std], 1)
        axes = [
            jnp.linspace(ends[0], ends[1], n, dtype=data.dtype)
            for ends, n in zip(limits, sizes, strict=True)
        ]
        margins = by_precision(data, 6.0, 8.5) * std
        sums, widest = smoothed(self._kernel, data, weights, factor, axes, margins, cells)
        ok = (widest <= _WIDEST_CELL * unit) & (limits[:, 0] <= limits[:, 1]).all()
        return tuple(axes), nan_unless(ok, sums / weights.sum()), widest / unit


def _cleaned(data: Array, weights: Array) -> tuple[Array, Array]:
    data, weights = without_unused(data, weights)
    return data, divide(weights, lax.stop_gradient(weights.max()))


def _density_sums(d: KernelDensity, data: Array, weights: Array, x: Array) -> Array:
    return log_sums(d._kernel, data, weights, d._arrays()[2], x)


def _tail_sums(d: KernelDensity, data: Array, weights: Array, at: tuple) -> Array:
    return log_tail_sums(d._kernel, data, weights, d._arrays()[2], *at)


def _log_mean(sums: Callable[..., Array], d: KernelDensity, at: Any) -> Array:
    """ln of the weighted mean of one member's kernels, from the logarithm of their `sums`."""
    data, weights, _ = d._arrays()
    value = sums(d, data, weights, at) - jnp.log(weights.sum())
    return _with_unused(sums, d.weights, value, d, at)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_unused(sums: Callable, weights: Array, value: Array, d: KernelDensity, at: Any) -> Array:
    """`value`, with its derivative in the weights that are 0, whose rows the sums pass over."""
    return value


def _with_unused_jvp(sums: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (weights, _, d, at), value = primals, _with_unused(sums, *primals)
    change, total = (
        jnp.zeros(t.shape, t.dtype) if type(t) is SymbolicZero else t for t in tangents[:2]
    )
    if type(tangents[0]) is SymbolicZero:
        return value, total
    data = d.data.reshape(len(weights), -1)
    unused = (weights == 0) & jnp.isfinite(data).all(1)
    data = jnp.where(unused[:, None], data, d._arrays()[0])

    def gained(marks: Array) -> Array:
        """Σ marks × (kernel / mean − 1), which is linear in the marks."""
        marks = jnp.where(unused, marks, 0)
        ratio = sums(d, data, marks, at) - jnp.where(jnp.isinf(value), jnp.inf, value)
        return jnp.exp(jnp.minimum(ratio, LARGEST_EXPONENT)) - marks.sum()

    return value, total + jax.jvp(gained, (jnp.ones_like(weights),), (change,))[1] / weights.sum()


_with_unused.defjvp(broadcasting(_with_unused_jvp), symbolic_zeros=True)


def _weighted_outer(rows: tuple[Array, Array], _: tuple) -> tuple[Outer]:
    return (Outer(rows[0][:, None] * rows[1], rows[1]),)


def _warn_if_tied(rows: np.ndarray) -> None:
    copies = np.unique(rows, axis=0, return_counts=True)[1]
    tied = copies[copies > 1].sum() / len(rows)
    if tied > _TIED:
        warn(
            f"x is heavily tied: {tied:.0%} of its rows have an exact copy. So that the bandwidth "
            "does not collapse onto the ties, 'loo' leaves a row out together with its copies."
        )


@jit(static_argnums=(2, 3))
def _by_rule(columns: tuple[Array], weights: Array, rule: str, kernel: Kernel) -> Array:
    (x,) = columns
    data, weights = _cleaned(x, weights)
    factor = RULES[rule](data, shares(weights)) / kernel.variance(data.shape[1]) ** 0.5
    return factor.reshape(x.shape[1:] * 2)


@jit(static_argnums=(2, 3))
def _on_grid(d: KernelDensity, limits: Array | None, sizes: Shape, cells: Shape) -> tuple:
    ok = d._valid()
    return mask_invalid(ok, d._masked(ok)._each(lambda one: one._gridded(limits, sizes, cells)))
