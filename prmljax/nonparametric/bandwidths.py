"""Rules for the bandwidth of a Gaussian kernel.

Each takes (N, D) data and their `shares`, which sum to 1, and returns a (D, D) Cholesky factor.
"""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from prmljax.nonparametric.binning import linear_bins
from prmljax.nonparametric.kernel_sums import log_sums, over_weighted_pairs, whitened
from prmljax.nonparametric.kernels import GAUSSIAN
from prmljax.numerics.elementary import divide, epsilon, nan_unless, polynomial, sqrt
from prmljax.numerics.linalg.matrices import diagonal, triangularize
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.solvers.roots import bracketed, with_slope
from prmljax.numerics.special.simplex import others

_EXACT_POINTS = 4096  # above this, the Sheather-Jones sums over pairs are binned
_APART = 12.0  # points farther apart than this many scales do not interact in those sums
_HERMITE = {4: (3.0, -6.0, 1.0), 6: (15.0, -45.0, 15.0, -1.0)}  # (−1)^(r/2) Heᵣ(z), in z²


def mean_and_offsets(data: Array, shares: Array) -> tuple[Array, Array]:
    """Return the weighted mean, and offsets from it that do not carry the mean's rounding."""
    rough = lax.stop_gradient((shares[:, None] * data).sum(0))
    rest = (shares[:, None] * (data - rough)).sum(0)
    return rough + rest, (data - rough) - rest


def _effective_count(shares: Array) -> Array:
    """Return the number of equally weighted rows that would give the mean the same variance."""
    return 1 / (shares * shares).sum()


def _covariance_factor(data: Array, shares: Array) -> Array:
    """Return the unbiased covariance's Cholesky factor; NaN if a column depends on the others."""
    mean, offsets = mean_and_offsets(data, shares)
    factor = triangularize(offsets.T * sqrt(shares)) / jnp.sqrt((shares * others(shares)).sum())
    rounding = epsilon(data) * (8 * abs(factor).sum(1) + abs(mean) / 2)
    return nan_unless((diagonal(factor) > rounding).all(), jnp.tril(factor))


def scott(data: Array, shares: Array) -> Array:
    """Return the covariance's factor times n^(−1 / (D + 4))."""
    return _covariance_factor(data, shares) * _effective_count(shares) ** (-1 / (data.shape[1] + 4))


def silverman(data: Array, shares: Array) -> Array:
    """Return the bandwidth of least mean integrated square error for Gaussian data."""
    dim = data.shape[1]
    return scott(data, shares) * ((dim + 2) / 4) ** (-1 / (dim + 4))


def _falling_root(f: Callable[..., Array], params: tuple, start: Array) -> Array:
    """Return the u nearest `start` at which f(u, *params) falls through 0, by Newton's method."""
    residual = partial(with_slope, f)

    def propose(u: Array) -> tuple[Array, Array]:
        value, slope = residual(u, *lax.stop_gradient(params))
        step = jnp.clip(value / abs(slope), -0.5, 0.5)
        return step, abs(step) < epsilon(u) ** 0.5

    start = lax.stop_gradient(start)
    return implicit(residual, bracketed(propose, start, start - 40, start + 40), params)


def _loo_slope(u: Array, z: Array, shares: Array, labels: Array) -> Array:
    """Return the derivative of the mean leave-one-out log density in u, the log bandwidth."""

    def mean_log_sum(u: Array) -> Array:
        return (
            shares * log_sums(GAUSSIAN, z, shares, jnp.full(z.shape[1], jnp.exp(u)), z, labels)
        ).sum()

    return with_slope(mean_log_sum, u)[1]


def leave_one_out(data: Array, shares: Array) -> Array:
    """Return the multiple of Scott's factor under which the others best predict each point.

    A point is left out together with its copies, which would otherwise draw the bandwidth to 0.
    """
    factor = scott(data, shares)
    labels = jnp.unique(lax.stop_gradient(data), return_inverse=True, axis=0, size=len(data))[1]
    params = whitened(factor, data, data), shares, labels.ravel()
    return factor * jnp.exp(_falling_root(_loo_slope, params, jnp.zeros_like(shares[0])))


def _roughness_by_pairs(order: int, pilot: Array, x: Array, shares: Array) -> Array:
    """Estimate the integral of the square of the density's derivative of order `order` / 2.

    The estimate is a sum over all pairs of points, under a Gaussian of bandwidth `pilot`.
    """

    def term(queries: Array, points: Array, weights: Array) -> Array:
        square = jnp.minimum(jnp.square((queries - points) / pilot), 400)
        return (weights * polynomial(_HERMITE[order], square) * jnp.exp(-square / 2)).sum(-1)

    each = over_weighted_pairs(term, lambda sums: sums.sum(0), x[:, None], x[:, None], shares)
    return (shares * each).sum() / (math.sqrt(2 * math.pi) * pilot ** (order + 1))


def _spectrum(x: Array, shares: Array) -> tuple[Array, Array]:
    """Return the frequencies and the power spectrum of sorted points, after linear binning.

    Wide gaps are closed first, so that outliers cost no cells.
    """
    closed = jnp.cumulative_sum(jnp.minimum(jnp.diff(x), _APART), include_initial=True)
    cells = 1 << max((len(x) - 1).bit_length(), 16)
    period = lax.stop_gradient(closed[-1]) + _APART
    waves = jnp.fft.rfft(linear_bins([closed * (cells / period)], shares, (cells,)))
    frequencies = jnp.arange(len(waves), dtype=x.dtype) * (2 * math.pi / period)
    return frequencies, (waves.real**2 + waves.imag**2) * (2 / period)


def _roughness_by_spectrum(order: int, pilot: Array, frequencies: Array, power: Array) -> Array:
    """Return what `_roughness_by_pairs` does, from the `_spectrum`, by Parseval's theorem."""
    square = jnp.minimum(jnp.square(frequencies * pilot), 400)
    return (power * square ** (order // 2) * jnp.exp(-square / 2)).sum() / pilot**order


def _interquartile_range(x: Array, shares: Array) -> Array:
    """Return the weighted interquartile range, which is NumPy's if the shares are equal.

    The points are sorted, with any of no weight last.
    """
    middles = jnp.cumsum(shares) - shares / 2
    first, last = middles[0], jnp.where(shares > 0, middles, 0).max()
    low, high = jnp.interp(first + (last - first) * jnp.array([0.25, 0.75], x.dtype), middles, x)
    return high - low


def sheather_jones(data: Array, shares: Array) -> Array:
    """Return the solve-the-equation plug-in bandwidth of Sheather and Jones (1991), for D = 1."""
    std, count = _covariance_factor(data, shares)[0, 0], _effective_count(shares)
    x = jnp.where(shares > 0, data[:, 0], data.max())
    order = jnp.lexsort((shares == 0, x))
    x, shares = x[order], shares[order]
    robust = _interquartile_range(x, shares) / 1.349
    scale = jnp.where(robust > 0, jnp.minimum(std, robust), std)
    x = divide(x - lax.stop_gradient(x[jnp.argmax(jnp.cumsum(shares) >= 0.5)]), scale)
    exact = len(x) <= _EXACT_POINTS
    roughness: Callable[..., Array] = _roughness_by_pairs if exact else _roughness_by_spectrum
    summary = (x, shares) if exact else _spectrum(x, shares)
    second = roughness(4, 1.24 * count ** (-1 / 7), *summary)
    third = roughness(6, 1.23 * count ** (-1 / 9), *summary)

    def excess(u: Array, ratio: Array, constant: Array, *summary: Array) -> Array:
        return jnp.log(constant / roughness(4, ratio * jnp.exp(5 * u / 7), *summary)) / 5 - u

    # The sums above are means over n² pairs, where the rule divides by n (n − 1).
    constant = (shares * others(shares)).sum() / (2 * math.sqrt(math.pi) * count)
    params = 1.357 * (second / third) ** (1 / 7), constant, *summary
    return (scale * jnp.exp(_falling_root(excess, params, -jnp.log(count) / 5))).reshape(1, 1)


RULES: dict[str, Callable[[Array, Array], Array]] = {
    "scott": scott,
    "silverman": silverman,
    "sheather_jones": sheather_jones,
    "loo": leave_one_out,
}
