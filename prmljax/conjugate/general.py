"""The conjugate prior of any exponential family, over its natural parameters (PRML 2.4.2)."""

from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import Batched, astype, dtype_of, from_params, parameter
from prmljax.core.density import parts_of, value_of
from prmljax.core.exponential_family import (
    ExponentialFamily,
    broadcast_tuple,
    flat_natural,
    layout_of,
    natural_dot,
    read_tuple,
    rebuilt,
)
from prmljax.core.registry import register
from prmljax.core.rows import read_rows
from prmljax.core.univariate import Univariate
from prmljax.data.averages import trailing_like, weighted
from prmljax.data.constraints import positive, real
from prmljax.data.inputs import Arrays, Numbers, Shape, common_shape, parameters
from prmljax.data.pytree import assemble, replace
from prmljax.data.weighted import Weighted
from prmljax.distributions.multivariate.multivariate_normal import MultivariateNormal
from prmljax.kernels import jit
from prmljax.numerics.elementary import divide, mask_invalid, nan_unless, trailing
from prmljax.numerics.linalg.matrices import cholesky_of_inverse
from prmljax.numerics.solvers.quadrature import log_integral_of_peak


@register("ConjugatePrior")
@final
class ConjugatePrior(Batched):
    """The conjugate prior of any exponential family, over its natural parameters.

    p(η | χ, ν) = f(χ, ν) g(η)^ν exp(ν ηᵀχ) (PRML 2.229). It stands for ν earlier observations whose
    u(x) averages χ.

    Args:
        family: Any instance of the family. Only its fixed parameters matter.
        chi: χ, laid out as `mean_params`. It must be a mean that the family can reach.
        nu: ν > 0.

    >>> prior = pj.ConjugatePrior(pj.Poisson(1.0), chi=(2.0,), nu=1.0).update([3, 7])
    >>> prior.chi, prior.nu
    ((Array(4., dtype=float32),), Array(3., dtype=float32))
    """

    family: ExponentialFamily
    chi: Arrays
    nu: Array = parameter(positive)

    def __init__(self, family: ExponentialFamily, chi: Any, nu: Numbers) -> None:
        if not isinstance(family, ExponentialFamily):
            raise TypeError(f"{type(family).__name__} is not an exponential family")
        family, parts, shape = read_tuple(family, "chi", chi)
        rebuilt(family, type(family)._from_mean, "chi", chi, "E[u(x)] under")
        (count,) = parameters(dtype_of(family), nu=(nu, positive))
        batch = common_shape(family=family.batch_shape, chi=shape, nu=count.shape)
        self.family = astype(family, count.dtype).broadcast_to(batch)
        self.chi = tuple(x.astype(count.dtype) for x in broadcast_tuple(family, parts, batch))
        self.nu = jnp.broadcast_to(count, batch)

    @property
    def batch_shape(self) -> Shape:
        return self.nu.shape

    def update(self, x: Numbers, *, weights: Numbers = None, missing: str = "raise") -> Self:
        """Return the posterior after rows `(N, *batch, *event)` (PRML 2.230).

        `weights` and `missing` are as for a conjugate model.
        """
        family, table, frequencies = read_rows(self.family, x, weights, missing, least=0)
        prior = astype(self, dtype_of(family))
        return _update(prior, Weighted.of(table, frequencies, self)) if len(table) else prior

    def unnormalized_log_prob(self, eta: Any) -> Array:
        """Return ν (ηᵀχ − A(η)), or −inf at an η that is outside the family."""
        family, parts, _ = read_tuple(self.family, "eta", eta)
        return _exponent(astype(self, dtype_of(family)), tuple(parts))

    @jit
    def _at_mode(self) -> ExponentialFamily:
        return self.family.with_mean_params(mask_invalid(self._valid(), self.chi))

    @property
    def mode(self) -> Arrays:
        """The η at which E[u(x)] = χ."""
        return self._at_mode().natural_params

    @jit
    def laplace(self) -> MultivariateNormal:
        """Return the Gaussian that matches the mode and its curvature, over the flattened η."""
        peak = self._at_mode()
        factor = cholesky_of_inverse(trailing(self.nu, 2) * peak.fisher_information())
        return from_params(MultivariateNormal, loc=flat_natural(peak), scale_tril=factor)

    @jit
    def log_normalizer(self) -> Array:
        """Return −ln f(χ, ν), the log integral of the unnormalised density over the flattened η.

        It comes from a closed form, or from quadrature when η is one number. Otherwise this
        raises `NotImplementedError`.
        """
        ok = self._at_mode()._valid()
        closed = self.family._conjugate_log_normalizer(self.nu, *self.chi)
        if closed is not None:
            return nan_unless(ok, closed)
        layout = layout_of(self.family)
        if sum(layout.sizes) != 1:
            raise NotImplementedError(
                f"the conjugate prior of {type(self.family).__name__} has no closed normaliser, "
                "and its η is not one number; `laplace()` approximates it"
            )
        guide = jax.lax.stop_gradient(self).laplace()

        def exponent(eta: Array) -> Array:
            return _exponent(self, layout.unflatten(eta[..., None]))

        return nan_unless(ok, log_integral_of_peak(exponent, guide.loc[..., 0], guide.std[..., 0]))

    def _scalar(self) -> Univariate:
        if sum(layout_of(self.family).sizes) != 1:
            name = type(self.family).__name__
            raise NotImplementedError(f"the η of {name} is not one number, so it has no quantiles")
        return assemble(_OverEta, prior=self, log_normalizer=self.log_normalizer())

    def cdf(self, eta: Numbers) -> Array:
        """Return the probability that η is at most `eta`, by quadrature, when η is one number."""
        return self._scalar().cdf(eta)

    def quantile(self, p: Numbers) -> Array:
        """Return the inverse of `cdf`."""
        return self._scalar().quantile(p)

    def interval(self, mass: Numbers = 0.95) -> tuple[Array, Array]:
        """Return the central (low, high) of η that leaves (1 − mass) / 2 on each side."""
        return self._scalar().interval(mass)


class _OverEta(Univariate):
    """A `ConjugatePrior` whose η is one number, as a distribution."""

    prior: ConjugatePrior
    log_normalizer: Array
    support = real

    @property
    def batch_shape(self) -> Shape:
        return self.prior.batch_shape

    def _valid(self) -> Array:
        return jnp.isfinite(self.log_normalizer)

    def _log_prob(self, x: Array) -> Array:
        eta = layout_of(self.prior.family).unflatten(x[..., None])
        return _exponent(self.prior, eta) - self.log_normalizer


@jit
def _update(prior: ConjugatePrior, rows: Weighted) -> ConjugatePrior:
    """Return the posterior: ν gains the rows' weight, and χ moves towards their mean of u(x)."""
    family, (columns, weights, _) = prior.family, rows.imputed()
    weights = trailing(weights, 1 + prior.nu.ndim - weights.ndim)
    pairs = zip(parts_of(family, family.support), columns, strict=True)
    inside = jnp.stack([(rule.contains(x) | (weights == 0)).all(0) for rule, x in pairs]).all(0)
    nu = nan_unless(inside, prior.nu + weights.sum(0))

    def moved(old: Array, u: Array) -> Array:
        return old + divide(weighted(weights, u - old).sum(0), trailing_like(nu, old))

    chi = tuple(map(moved, prior.chi, family.sufficient_stats(value_of(family, columns))))
    return replace(prior, chi=chi, nu=nu)


@jit
def _exponent(prior: ConjugatePrior, eta: Arrays) -> Array:
    """Return ν (ηᵀχ − A(η))."""
    dot, normalizer = natural_dot(prior.family, eta, prior.chi), prior.family.log_normalizer(eta)
    value = jnp.where(jnp.isfinite(normalizer), prior.nu * (dot - normalizer), -jnp.inf)
    return nan_unless(prior._valid() & ~jnp.isnan(dot), value)
