"""The multivariate Student t."""

from typing import ClassVar, Self, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import guarded, parameter
from prmljax.core.constraints import extended_positive
from prmljax.core.inputs import Numbers, Shape
from prmljax.distributions import robust
from prmljax.distributions.elliptical import Elliptical
from prmljax.distributions.student_t import mixture_draw, standard_entropy, variance_factor
from prmljax.numerics.elementary import (
    divide,
    nan_unless,
    trailing,
)
from prmljax.numerics.matrices import gram, square_norm
from prmljax.numerics.tails import finite_df, student_log_density


@final
class MultivariateStudentT(Elliptical, robust.ScaleMixture):
    """St(x | μ, Λ, ν) (PRML 2.162): `df` is ν, `loc` μ, `precision` Λ and `scale_matrix` Λ⁻¹.

    The matrix is stored as `scale_tril`, the factor of Λ⁻¹. `df=inf` is the Gaussian.

    >>> pj.MultivariateStudentT(4.0, [0.0, 0.0], scale_matrix=jnp.eye(2)).variance
    Array([2., 2.], dtype=float32)
    """

    df: Array = parameter(extended_positive)
    _rank: ClassVar = 1

    def __init__(
        self,
        df: Numbers,
        loc: Numbers,
        *,
        scale_matrix: Numbers = None,
        precision: Numbers = None,
        scale_tril: Numbers = None,
    ) -> None:
        given = {"scale_matrix": scale_matrix, "precision": precision, "scale_tril": scale_tril}
        self._store_factored(given, df=df, loc=loc)

    @property
    @guarded
    def scale_matrix(self) -> Array:
        return gram(self.scale_tril)

    @property
    @guarded
    def mean(self) -> Array:
        return nan_unless(self.df[..., None] > 1, self.loc)

    @property
    @guarded
    def variance(self) -> Array:
        return square_norm(self._factor) * variance_factor(self.df)[..., None]

    @property
    @guarded
    def covariance(self) -> Array:
        return self.scale_matrix * trailing(variance_factor(self.df), 2)

    @guarded
    def entropy(self) -> Array:
        return self._half_log_det() + standard_entropy(self.df, self._dim)

    def _standard_log_prob(self, z: Array, dim: Array) -> Array:
        return student_log_density(self.df, z, dim)

    def _given(self, z: Array, loc: Array, factor: Array) -> Self:
        df, k = finite_df(self.df), z.shape[-1]
        stretch = trailing(jnp.sqrt(divide(df + square_norm(z), df + k)), 2)
        return self._unchecked(df=self.df + k, loc=loc, scale_tril=stretch * factor)

    def _draw(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        df = jnp.broadcast_to(self.df, shape + self.batch_shape)
        return mixture_draw(first, df, self.loc, self._gaussian(second, shape))

    def _as_vector(self) -> robust.Parameters:
        return robust.Parameters(self.df, self.loc, self._factor)

    def _from_vector(self, found: robust.Parameters) -> Self:
        return self._of(df=found.df, loc=found.loc, scale_tril=found.factor)
