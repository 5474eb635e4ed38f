"""The Wishart distribution and its inverse."""

import abc
import math
from typing import Any, ClassVar, Self, final

import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.bregman import BregmanFamily, MomentMatching
from prmljax.core.closed_form import ClosedFormFamily
from prmljax.core.registry import register
from prmljax.data.constraints import positive, positive_definite
from prmljax.data.inputs import Arrays, Frozen, Numbers, as_array, require
from prmljax.distributions.continuous.gamma import Gamma
from prmljax.distributions.continuous.inverse_gamma import InverseGamma
from prmljax.distributions.multivariate.factored import Factored
from prmljax.kernels import if_concrete
from prmljax.numerics.elementary import divide, nan_unless, over_positive, trailing
from prmljax.numerics.linalg import matrices
from prmljax.numerics.random.wishart import bartlett_draw, keep_definite
from prmljax.numerics.special import wishart
from prmljax.numerics.special.bijections import Bijection, between
from prmljax.numerics.special.shapes import df_from_mean_log_det, log_det_gap, shape_from_gap


class WishartParameters(Factored, ClosedFormFamily):
    """A family with a scale matrix, and with degrees of freedom above D − 1."""

    df: Array = parameter(positive)

    def _store_wishart(self, df: Numbers, scale: Numbers, factor: Numbers, **more: Numbers) -> None:
        self._store_factored({"scale": scale, "scale_tril": factor}, **more, df=df)
        _require_df_above(as_array("df", df), self._dim - 1)

    def _valid(self) -> Array:
        return super()._valid() & (self.df > self._dim - 1)

    @property
    @guarded
    def scale(self) -> Array:
        """The scale matrix, `scale_tril @ scale_tril.mT`."""
        return matrices.gram(self.scale_tril)

    def _bijection(self, name: str) -> Bijection | None:
        return between(self._dim - 1, math.inf) if name == "df" else super()._bijection(name)


@if_concrete
def _require_df_above(df: np.ndarray, least: int) -> None:
    require("df", f"more than D − 1 = {least}", df > least, df)


class MatrixFamily(WishartParameters, BregmanFamily):
    """A distribution over matrices X for which X^power is a Wishart."""

    support = positive_definite
    _power: ClassVar[int]
    """1 for the Wishart, and −1 for its inverse."""
    _example: ClassVar = 4.5, [[2.0, 0.6], [0.6, 1.0]]
    _vague: ClassVar = {"df": 0}

    def __init__(self, df: Numbers, scale: Numbers = None, *, scale_tril: Numbers = None) -> None:
        self._store_wishart(df, scale, scale_tril)

    def _relative(self, factor: Array, base: Array) -> Array:
        """Return base⁻¹ factor for the Wishart, and factor⁻¹ base for its inverse."""
        divisor, dividend = (base, factor)[:: self._power]
        return matrices.solve_matrix(divisor, dividend)

    def _sample(self, key: Array) -> Array:
        return keep_definite(self._root_draw(key))

    @abc.abstractmethod
    def _root_draw(self, key: Array) -> Array:
        """Return an R for which R Rᵀ is a draw."""

    def _log_prob(self, x: Array) -> Array:
        relative = self._relative(matrices.cholesky(x), self._factor)
        return wishart.log_kernel(self.df, relative) + self._log_base(x)

    def _mean_log_det(self) -> Array:
        """Return E[ln det X]."""
        return self._power * wishart.mean_log_det(self.df, self._dim) + 2 * self._half_log_det()

    @guarded
    def entropy(self) -> Array:
        volume = (self._dim + 1) / 2 * self._mean_log_det()
        return wishart.kernel_entropy(self.df, self._dim) + volume

    def _kl(self, other: Self) -> Array:
        return wishart.divergence(self.df, other.df, self._relative(self._factor, other._factor))

    def _scale_to(self, power: int) -> Array:
        """Return the scale matrix to the power ±1. That of X^power is `_scale_to(power)`."""
        return self.scale if power == 1 else matrices.inverse_gram(self.scale_tril)

    def _scatter(self) -> Array:
        """Return W⁻¹ for the Wishart, and Ψ for its inverse."""
        return self._scale_to(-self._power)

    def _with_scale_to(self, power: int, matrix: Array, df: Array) -> Self:
        """Return the member with these degrees of freedom whose `_scale_to(power)` is `matrix`."""
        factor = (matrices.cholesky if power == 1 else matrices.cholesky_of_inverse)(matrix)
        return from_params(type(self), df=df, scale_tril=factor)

    def _natural(self) -> Arrays:
        return self._power * self.df / 2, -self._scatter() / 2

    def _from_natural(self, first: Array, second: Array) -> Self:
        return self._with_scale_to(-self._power, -2 * second, 2 * self._power * first)

    def _stats(self, x: Array) -> Arrays:
        factor = matrices.cholesky(x)
        power = x if self._power == 1 else matrices.inverse_gram(factor)
        return 2 * matrices.half_log_det(factor), power

    def _log_base(self, x: Array) -> Array:
        return -(self._dim + 1) * matrices.half_log_det(matrices.cholesky(x))

    def _log_normalizer(self, first: Array, second: Array) -> Array:
        return wishart.log_normalizer(self._power * first, -second)

    def _expected_stats(self) -> Arrays:
        return self._mean_log_det(), trailing(self.df, 2) * self._scale_to(self._power)

    def _from_mean(self, *mu: Array) -> Self:
        centre, spread = self._matching.summarize(*mu)
        return self._matching.solve(centre, spread, frozenset())

    @property
    def _matching(self) -> MomentMatching:
        return (_Matching if self._power == 1 else _InverseMatching)(self)


class _Matching(MomentMatching[MatrixFamily]):
    """The centre is the mean matrix, and the spread ln det(mean) − mean(ln det)."""

    @staticmethod
    def divergence(point: Arrays, centre: Arrays) -> Arrays:
        relative = matrices.solve_matrix(*map(matrices.cholesky, (centre[0], point[0])))
        return (2 * wishart.spread_divergence(relative),)

    def summarize(self, *mu: Array) -> tuple[Arrays, Arrays]:
        mean_log_det, mean = mu
        log_det = 2 * matrices.half_log_det(matrices.cholesky(mean))
        return (mean,), (log_det - self.d._power * mean_log_det,)

    def expected(self) -> tuple[Arrays, Arrays]:
        d = self.d
        return (d._expected_stats()[1],), (log_det_gap((d.df - d._dim + 1) / 2, d._dim),)

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> MatrixFamily:
        d = self.d
        if "df" in frozen:
            df = d.df
        elif "scale_tril" in frozen:
            log_det = 2 * matrices.half_log_det(matrices.cholesky(centre[0])) - spread[0]
            df = df_from_mean_log_det(log_det - 2 * d._power * d._half_log_det(), d._dim)
        else:
            df = 2 * shape_from_gap(spread[0], d._dim) + (d._dim - 1)
        return d._with_scale_to(d._power, divide(centre[0], trailing(df, 2)), df)


class _InverseMatching(_Matching):
    """Apply the Wishart's estimator to X⁻¹."""

    @staticmethod
    def point(x: Array, *known: Any) -> Arrays:
        return (matrices.inverse_gram(matrices.cholesky(x)),)


@register("Wishart")
@final
class Wishart(MatrixFamily):
    """A distribution over precision matrices, W(Λ | W, ν), whose mean is νW (PRML 2.155).

    η = (ν / 2, −W⁻¹ / 2) and u(Λ) = (ln det Λ, Λ).

    Args:
        df: The degrees of freedom ν, any real number above D − 1.
        scale: The positive definite W, `(*batch, D, D)`.
        scale_tril: Its lower Cholesky factor, instead of `scale`. It is what is stored.

    >>> pj.Wishart(3.0, jnp.eye(2)).mean
    Array([[3., 0.],
           [0., 3.]], dtype=float32)
    """

    _power: ClassVar = 1
    _from_scipy: ClassVar = {"wishart": lambda f: Wishart(f.df, f.scale)}
    _strengths: ClassVar = ({"df": 1, "scale_tril": -0.5},)

    def _root_draw(self, key: Array) -> Array:
        return matrices.matmul(self._factor, bartlett_draw(key, self.df, self._dim))

    @property
    @guarded
    def mean(self) -> Array:
        return trailing(self.df, 2) * self.scale

    @property
    @guarded
    def variance(self) -> Array:
        scale = self.scale
        return trailing(self.df, 2) * (scale**2 + matrices.outer(matrices.diagonal(scale)))

    @property
    @guarded
    def mode(self) -> Array:
        """NaN unless df > D + 1."""
        excess = trailing(self.df - self._dim - 1, 2)
        return nan_unless(excess > 0, excess * self.scale)

    def _scalar_marginals(self) -> tuple[Any, str]:
        shape, rate = self.df[..., None] / 2, 0.5 / matrices.square_norm(self.scale_tril)
        return from_params(Gamma, concentration=shape, rate=rate), "diagonal entry"

    def _to_scipy(self, stats: Any) -> Any:
        return stats.wishart(self.df.item(), self.scale_tril @ self.scale_tril.T)


@register("InverseWishart")
@final
class InverseWishart(MatrixFamily):
    """A distribution over covariance matrices Σ, whose inverses are W(Ψ⁻¹, ν) (PRML 2.3.6).

    η = (−ν / 2, −Ψ / 2) and u(Σ) = (ln det Σ, Σ⁻¹).

    Args:
        df: The degrees of freedom ν, any real number above D − 1.
        scale: The positive definite Ψ, `(*batch, D, D)`.
        scale_tril: Its lower Cholesky factor, instead of `scale`. It is what is stored.

    >>> pj.InverseWishart(5.0, jnp.eye(2)).mean
    Array([[0.5, 0. ],
           [0. , 0.5]], dtype=float32)
    """

    _power: ClassVar = -1
    _from_scipy: ClassVar = {"invwishart": lambda f: InverseWishart(f.df, f.scale)}
    _strengths: ClassVar = ({"df": 1, "scale_tril": 0.5},)

    def _root_draw(self, key: Array) -> Array:
        bartlett = bartlett_draw(key, self.df, self._dim)
        return matrices.solve_matrix(bartlett, self._factor.mT).mT

    @property
    @guarded
    def mean(self) -> Array:
        excess = trailing(self.df - self._dim - 1, 2)
        lost = jnp.where(matrices.identity_like(self.scale_tril) == 1, jnp.inf, jnp.nan)
        return jnp.where(excess > 0, over_positive(self.scale, excess), lost)

    @property
    @guarded
    def variance(self) -> Array:
        k, mean = trailing(self.df - self._dim, 2), self.mean
        spread = (k + 1) * mean**2 + (k - 1) * matrices.outer(matrices.diagonal(mean))
        return nan_unless(k > 1, over_positive(divide(spread, k), k - 3))

    @property
    @guarded
    def mode(self) -> Array:
        return divide(self.scale, trailing(self.df + self._dim + 1, 2))

    def _scalar_marginals(self) -> tuple[Any, str]:
        shape, scale = (self.df[..., None] - self._dim + 1) / 2, matrices.diagonal(self.scale) / 2
        return from_params(InverseGamma, concentration=shape, scale=scale), "diagonal entry"

    def _to_scipy(self, stats: Any) -> Any:
        return stats.invwishart(self.df.item(), self.scale_tril @ self.scale_tril.T)
