"""The expected log-likelihood E[ln p(x | θ)] under a posterior (PRML 10.64).

Each class holds the expectations that one likelihood needs. Its `of` computes them from the
posterior's parameters, and a call evaluates them at the columns of a row.

Each result is the log-likelihood at the posterior mean, less a correction for the posterior's
spread. E[η]ᵀu(x) − E[A(η)] is the same on paper, but is a difference of large terms.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import astype, dtype_of, guarded
from prmljax.core.density import nan_where_bad
from prmljax.data.inputs import as_floats, batch_of, check, common_shape
from prmljax.data.rows import Schema
from prmljax.data.statistics import all_finite
from prmljax.kernels import jit, map_members
from prmljax.numerics.elementary import (
    LOG_2PI,
    divide,
    log,
    log_growth,
    log_ratio,
    mask_invalid,
    trailing,
)
from prmljax.numerics.linalg import matrices
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.special import saddle
from prmljax.numerics.special.shapes import log_det_gap
from prmljax.numerics.special.simplex import multinomial_log_peak, others, pick, shares


class ExpectedBernoulli(NamedTuple):
    """E[ln μ] and E[ln(1 − μ)]."""

    success: Array
    failure: Array

    @classmethod
    def of(cls, a: Array, b: Array) -> Self:
        return cls(-saddle.digamma_diff(a, b), -saddle.digamma_diff(b, a))

    def __call__(self, x: Array) -> Array:
        return jnp.where(x == 1, self.success, self.failure)


class ExpectedBinomial(NamedTuple):
    """For a success and a failure: E[μ], its logarithm, and ln E[μ] − E[ln μ]."""

    chances: tuple[Array, Array]
    logs: tuple[Array, Array]
    gaps: tuple[Array, Array]

    @classmethod
    def of(cls, a: Array, b: Array) -> Self:
        chances, logs = (divide(a, a + b), divide(b, a + b)), (-log_growth(a, b), -log_growth(b, a))
        gaps = saddle.digamma_diff_excess(a, b), saddle.digamma_diff_excess(b, a)
        return cls(chances, logs, gaps)

    def __call__(self, x: Array, total_count: Array) -> Array:
        rest = total_count - x
        distance = saddle.split_deviance(x, rest, *self.chances, *self.logs)
        return saddle.binomial_log_peak(x, rest) - distance - x * self.gaps[0] - rest * self.gaps[1]


class ExpectedCategorical(NamedTuple):
    """E[ln μₖ] (PRML 10.66)."""

    logs: Array

    @classmethod
    def of(cls, concentration: Array) -> Self:
        return cls(-saddle.digamma_diff(concentration, others(concentration)))

    def __call__(self, x: Array) -> Array:
        return pick(self.logs, x.astype(jnp.int32))


class ExpectedMultinomial(NamedTuple):
    """For each class on the last axis: E[μ], its logarithm, and ln E[μ] − E[ln μ]."""

    chances: Array
    logs: Array
    gaps: Array

    @classmethod
    def of(cls, concentration: Array) -> Self:
        both = concentration, others(concentration)
        return cls(shares(concentration), -log_growth(*both), saddle.digamma_diff_excess(*both))

    def __call__(self, x: Array) -> Array:
        total = x.sum(-1, keepdims=True)
        distance = saddle.deviance(x, total * self.chances, log_m=log(total) + self.logs)
        return multinomial_log_peak(x) - (distance + x * self.gaps).sum(-1)


class ExpectedPoisson(NamedTuple):
    """E[λ], and ln E[λ] − E[ln λ]."""

    rate: Array
    gap: Array

    @classmethod
    def of(cls, a: Array, b: Array) -> Self:
        return cls(divide(a, b), saddle.digamma_gap(a))

    def __call__(self, x: Array, exposure: Array) -> Array:
        return saddle.poisson_log_pmf(x, self.rate * exposure) - x * self.gap


def _mean_log(a: Array, b: Array) -> Array:
    """Return E[ln λ] under Gam(a, b)."""
    return log_ratio(a, b) - saddle.digamma_gap(a)


class ExpectedExponential(NamedTuple):
    """E[λ] and E[ln λ]."""

    rate: Array
    log_rate: Array

    @classmethod
    def of(cls, a: Array, b: Array) -> Self:
        return cls(divide(a, b), _mean_log(a, b))

    def __call__(self, x: Array, censored: Array | int = 0) -> Array:
        return (1 - censored) * self.log_rate - self.rate * x


class ExpectedNormal(NamedTuple):
    """The terms of peak − (root × (x − centre))² / 2, where root² is the expected precision.

    The centre is a `Total`, since far from 0 it needs more digits than a float has.
    """

    centre: Total
    root: Array
    peak: Array

    @classmethod
    def of(cls, centre: Total, a: Array, b: Array, leverage: Array | float = 0) -> Self:
        """Return the terms for a Gam(a, b) precision. `leverage` is var[mean] / var[noise]."""
        root = divide(jnp.sqrt(a), jnp.sqrt(b))
        return cls(centre, root, (_mean_log(a, b) - leverage - LOG_2PI) / 2)

    @classmethod
    def of_scale(cls, centre: Total, scale: Array, leverage: Array) -> Self:
        return cls(centre, divide(1.0, scale), -jnp.log(scale) - (leverage + LOG_2PI) / 2)

    def __call__(self, x: Array, rise: Array | int = 0) -> Array:
        z = self.root * ((x - self.centre.value) - (self.centre.error + rise))
        return self.peak - z * (z / 2)


class ExpectedVector(NamedTuple):
    """The terms of peak − |root (x − centre)|² / 2, where rootᵀroot is the expected precision."""

    centre: Total
    root: Array
    peak: Array

    @classmethod
    def of(cls, centre: Total, df: Array, factor: Array, leverage: Array | float = 0) -> Self:
        """Return the terms for a Wishart precision, from the factor of W⁻¹ (PRML 10.65).

        `leverage` is the expected square of the mean's error, in units of the noise.
        """
        dim, factor = factor.shape[-1], divide(factor, trailing(jnp.sqrt(df), 2))
        return cls.of_factor(centre, factor, leverage + log_det_gap((df - (dim - 1)) / 2, dim))

    @classmethod
    def of_factor(cls, centre: Total, factor: Array, leverage: Array) -> Self:
        peak = -matrices.half_log_det(factor) - (leverage + factor.shape[-1] * LOG_2PI) / 2
        return cls(centre, matrices.invert(factor), peak)

    def __call__(self, x: Array) -> Array:
        def offset(j: int | slice) -> Array:
            return (x[..., j] - self.centre.value[..., j]) - self.centre.error[..., j]

        return self.peak - matrices.whitened_square_norm(self.root, offset) / 2


@guarded
def _expectation_of(model: Any) -> tuple[Any, Array]:
    """Return the model's expectations, and for each member 0, or NaN if it is improper."""
    found = model._expectation()
    return mask_invalid(all_finite(found, model.count.ndim), (found, jnp.zeros_like(model.count)))


@jit(static_argnums=0)
def _on_support(schema: Schema, parts: tuple[Any, Array], *columns: Array) -> Array:
    """Evaluate the expectations, with −inf off the support and NaN for a bad column."""
    (expectation, zero), (x, *given), rule = parts, columns, schema.columns[0][1]
    inside, ok = jnp.array(True), ~jnp.isnan(zero)
    for column, _, kept in schema.tests(columns, None):
        inside, ok = (inside, ok & kept) if column else (inside & kept, ok)
    size = matrices.sum_last(abs(x)) if rule.ndim else x
    harmless = jnp.where(trailing(inside, rule.ndim), x, 0)
    value = jnp.where(inside, expectation(harmless, *given), -jnp.inf)
    return nan_where_bad(ok, size, value)


def expected_at(model: Any, columns: tuple) -> Array:
    """Return the expected log-likelihood at a user's columns. All but `x` must be in range."""
    schema = model._schema.given(columns)
    given = {name: x for (name, _), x in zip(schema.columns, columns, strict=True)}
    arrays = dict(zip(given, as_floats(given, dtype_of(model)), strict=True))
    events = dict(zip(given, model._column_events, strict=False))
    own = {name: batch_of({name: x}, [events.get(name, ())]) for name, x in arrays.items()}
    common_shape(**own, model=model.batch_shape)
    for name, rule in schema.columns[1:]:
        check(name, arrays[name], rule, given[name])
    parts = _expectation_of(astype(model, arrays["x"].dtype)), model.batch_shape
    operands = ((x, own[name]) for name, x in arrays.items())
    return map_members(partial(_on_support, schema), parts, *operands, light=True)
