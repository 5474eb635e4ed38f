"""Kernel density estimates."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.batched import dtype_of, guarded
from prmljax.core.registry import register
from prmljax.core.tails import tail_residual
from prmljax.data import constraints
from prmljax.data.constraints import Constraint, Each
from prmljax.data.inputs import Numbers, Shape, as_array, cast, check
from prmljax.data.pytree import replace
from prmljax.kernels import device_array, jit
from prmljax.nonparametric.bandwidths import mean_and_offsets
from prmljax.nonparametric.estimate import DensityEstimate
from prmljax.nonparametric.grid import check_cells, grid_shape, gridded
from prmljax.nonparametric.kernel_sums import is_lower_tail, log_sums, log_tail_sums
from prmljax.nonparametric.kernels import KERNELS, Kernel
from prmljax.nonparametric.padding import with_unweighted_rows
from prmljax.nonparametric.points import read_points, read_range, scaled_points
from prmljax.nonparametric.selection import select_bandwidth
from prmljax.nonparametric.zero_weights import log_weighted_mean
from prmljax.numerics.elementary import epsilon, log, mask_invalid
from prmljax.numerics.linalg.matrices import gram, matvec
from prmljax.numerics.random.simplex import categorical_draw
from prmljax.numerics.reductions.indexing import take
from prmljax.numerics.reductions.summation import Outer, sum_rows
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import bracketed
from prmljax.numerics.special.quantiles import log_levels, miss, normal_quantile
from prmljax.numerics.special.simplex import others, shares
from prmljax.numerics.special.tails import Tails

_BANDWIDTHS = constraints.positive, constraints.positive_vector, constraints.lower_cholesky
_WEIGHTS = Each(constraints.nonnegative)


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
        self.data, self.kernel = device_array(data, dtype=dtype), kernel
        self.weights = device_array(1 if weights is None else weights, rows, dtype)
        self.bandwidth = device_array(width, width.shape or batch)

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

        Returns:
            The estimate, with the chosen `bandwidth`.
        """
        table, weights = read_points("x", x, weights, missing=missing)
        x = cast(table.columns[0], table.dtype)
        width = select_bandwidth(x, table, weights, bandwidth, _kernel_named(kernel))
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
        # One maximum shows that the points are finite, no weight is negative and some is positive.
        finite = self.support.contains(self.data) | (self.weights == 0)
        good = finite & constraints.nonnegative.contains(self.weights)
        heaviest = lax.stop_gradient(jnp.where(good, self.weights, jnp.inf)).max(-1)
        rule = self._constraints()["bandwidth"]
        return rule.contains(self.bandwidth) & constraints.positive.contains(heaviest)

    def _padded(self, cheap: int = 2**12) -> Self:
        """Return an equal estimate whose points are followed by padding of weight 0."""
        if self.batch_shape:
            return self
        data, weights = with_unweighted_rows(self.data, self.weights, cheap)
        return replace(self, data=data, weights=weights)

    @property
    def _cost(self) -> int:
        """The work for one query, capped as each block of them also passes over the points."""
        return min(max(self.data.size // 256, 1), 8)

    @property
    def _kernel(self) -> Kernel:
        return KERNELS[self.kernel]

    def _arrays(self) -> tuple[Array, Array, Array]:
        """Return one member's (N, D) points, weights up to 1, and (D,) or (D, D) bandwidth."""
        width = self.bandwidth
        width = jnp.tril(width) if width.ndim == 2 else jnp.broadcast_to(width, (self._dim,))
        return *scaled_points(self.data, self.weights), width

    def _factor(self) -> Array:
        """Return one member's bandwidth as a (D, D) Cholesky factor."""
        width = self._arrays()[2]
        return width if width.ndim == 2 else jnp.diag(width)

    def _log_mean(self, sums: Callable[..., Array], *queries: Array) -> Array:
        """Return the log of the weighted mean of one member's kernels, given their log `sums`."""
        of_kernel, width = partial(sums, self._kernel), self._arrays()[2]
        return log_weighted_mean(of_kernel, self.data, self.weights, width, *queries)

    def _log_density(self, x: Array) -> Array:
        return self._log_mean(log_sums, x)

    def _log_prob(self, x: Array) -> Array:
        return self._per_query(KernelDensity._log_density, x)

    def _loo_of_member(self) -> Array:
        data, weights, width = self._arrays()
        rows = jnp.arange(len(data), dtype=jnp.int32)
        each = log_sums(self._kernel, data, weights, width, data, rows) - log(others(weights))
        return (self.weights * jnp.where(weights == 0, 0, each)).sum()

    def loo_log_likelihood(self) -> Array:
        """Σₙ wₙ ln p₋ₙ(xₙ), where p₋ₙ is the estimate from every row but n."""
        if self.weights.shape[-1] < 2:
            raise ValueError("leaving a row out needs at least 2 rows, but data has 1")
        return self._checked_loo()

    @guarded
    def _checked_loo(self) -> Array:
        return self._per_member(KernelDensity._loo_of_member, repeats=self.weights.shape[-1])

    def _moments(self) -> tuple[Array, Array]:
        data, weights, _ = self._arrays()
        mean, offsets = mean_and_offsets(data, shares(weights))
        (scatter,) = sum_rows(_weighted_outer, (shares(weights), offsets))
        return mean, scatter.value + self._kernel.variance(self._dim) * gram(self._factor())

    def _draw_points(self, key: Array, count: int) -> Array:
        first, second = jax.random.split(key)
        data, weights, width = self._arrays()
        centres = take(data, categorical_draw(first, lax.stop_gradient(weights), (count,)))
        z = self._kernel.draw(second, centres)
        return centres + (matvec(width, z) if width.ndim == 2 else width * z)

    def _near_tail(self, x: Array) -> tuple[Array, Array]:
        """Return the log of a tail of mass at most ¾ at each value, and if it is the lower."""
        data, weights, _ = self._arrays()
        sign = jnp.where(is_lower_tail(data, weights, x)[:, None], 1, -jnp.ones_like(x))
        return self._log_mean(log_tail_sums, x, sign), sign[:, 0] > 0

    def _tails(self, x: Array) -> Tails:
        log_near, lower = self._per_query(KernelDensity._near_tail, x)
        return Tails(log_near, lower, self._log_prob(x) - log_near)

    def _past_the_data(self, reach: Numbers) -> tuple[Array, Array]:
        """Return the values that lie `reach` bandwidths below and above all the points."""
        used, margin = self.weights > 0, reach * self.bandwidth
        low, high = jnp.where(used, self.data, jnp.inf), jnp.where(used, self.data, -jnp.inf)
        return low.min(-1) - margin, high.max(-1) + margin

    def _bounds(self) -> tuple[Numbers, Numbers]:
        reach = self._kernel.reach
        return self._past_the_data(reach) if reach < math.inf else super()._bounds()

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        """Return the point with mass p below and q above, by Newton's method in a bracket."""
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
        bracket = d._past_the_data(jnp.sqrt(-2 * jnp.minimum(log_p, log_q)))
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
        sizes, cells = grid_shape(size, self._dim, self.batch_shape)
        limits = None if range is None else cast(read_range(range, self._dim), dtype_of(self))
        axes, density, widest = _on_grid(self._padded(), limits, sizes, cells)
        check_cells(widest)
        return axes if self.event_shape else axes[0], density


def _weighted_outer(rows: tuple[Array, Array], _: tuple) -> tuple[Outer]:
    return (Outer(rows[0][:, None] * rows[1], rows[1]),)


@jit(static_argnums=(2, 3))
def _on_grid(d: KernelDensity, limits: Array | None, sizes: Shape, cells: Shape) -> tuple:
    """Return what `gridded` does for each member, with NaN for a bad one."""

    def of_member(one: KernelDensity) -> tuple:
        points = one.data.reshape(-1, one._dim)
        weights = jnp.where(jnp.isfinite(points).all(1), one.weights, 0)  # with no derivative
        return gridded(one._kernel, points, weights, one._factor(), limits, sizes, cells)

    return mask_invalid(d._valid(), d._per_member(of_member))
