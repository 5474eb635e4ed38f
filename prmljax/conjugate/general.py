"""The conjugate prior of any exponential family, over its natural parameters (PRML 2.4.2)."""

from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import Batched, parameter, spoil
from prmljax.core.constraints import positive
from prmljax.core.exponential_family import Arrays, ExponentialFamily
from prmljax.core.inputs import Numbers, Shape, check, common_shape, parameters
from prmljax.distributions.multivariate_normal import MultivariateNormal
from prmljax.numerics.elementary import divide, nan_unless, trailing
from prmljax.numerics.matrices import cholesky_of_inverse
from prmljax.numerics.quadrature import log_integral_of_peak


@final
class ConjugatePrior(Batched):
    """p(η | χ, ν) = f(χ, ν) g(η)^ν exp(ν ηᵀχ) (PRML 2.229).

    It stands for `nu` earlier observations whose u(x) averages `chi`, which is laid out as
    `mean_params` and must be a mean that the family can reach. `family` is any instance; only
    its fixed parameters matter.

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
        family, parts, shape = family._with_tuple("chi", chi)
        family._rebuilt(type(family)._from_mean, "chi", chi, "E[u(x)] under")
        (count,) = parameters(family._dtype, nu=(nu, positive))
        batch = common_shape(family=family.batch_shape, chi=shape, nu=count.shape)
        self.family = family._astype(count.dtype).broadcast_to(batch)
        self.chi = tuple(x.astype(count.dtype) for x in family._spread(parts, batch))
        self.nu = jnp.broadcast_to(count, batch)

    @property
    def batch_shape(self) -> Shape:
        return self.nu.shape

    def update(self, x: Numbers) -> Self:
        """The posterior after rows `(N, *batch, *event)` (PRML 2.230)."""
        family, x = self.family._with_samples(x, least=0)
        for part, support in zip(family._parts(x), family._parts(family.support), strict=True):
            check("x", part, support)
        return _update(self._astype(family._dtype), x)

    def unnormalized_log_prob(self, eta: Any) -> Array:
        """ν (ηᵀχ − A(η)), and −inf at an η that is outside the family."""
        family, parts, _ = self.family._with_tuple("eta", eta)
        return _exponent(self._astype(family._dtype), tuple(parts))

    @jax.jit
    def _at_mode(self) -> ExponentialFamily:
        return self.family.with_mean_params(spoil(self._valid(), self.chi))

    @property
    def mode(self) -> Arrays:
        """The η at which E[u(x)] = χ."""
        return self._at_mode().natural_params

    @jax.jit
    def laplace(self) -> MultivariateNormal:
        """The Gaussian that matches the mode and its curvature, over the flattened η."""
        peak = self._at_mode()
        factor = cholesky_of_inverse(trailing(self.nu, 2) * peak.fisher_information())
        return MultivariateNormal._unchecked(loc=peak._flat_natural(), scale_tril=factor)

    @jax.jit
    def log_normalizer(self) -> Array:
        """−ln f(χ, ν): the log integral of the unnormalised density over the flattened η.

        It comes from a closed form, or from quadrature when η is one number. Otherwise this
        raises `NotImplementedError`.
        """
        ok = self._at_mode()._valid()
        closed = self.family._conjugate_log_normalizer(self.nu, *self.chi)
        if closed is not None:
            return nan_unless(ok, closed)
        layout = self.family._layout()
        if sum(layout.sizes) != 1:
            raise NotImplementedError(
                f"the conjugate prior of {type(self.family).__name__} has no closed normaliser, "
                "and its η is not one number; `laplace()` approximates it"
            )
        guide = jax.lax.stop_gradient(self).laplace()

        def exponent(eta: Array) -> Array:
            return _exponent(self, layout.unflatten(eta[..., None]))

        return nan_unless(ok, log_integral_of_peak(exponent, guide.loc[..., 0], guide.std[..., 0]))


@jax.jit
def _update(prior: ConjugatePrior, x: Any) -> ConjugatePrior:
    family = prior.family
    pairs = zip(family._parts(family.support), family._parts(x), strict=True)
    inside = jnp.stack([support.contains(part).all(0) for support, part in pairs]).all(0)
    stats = family.sufficient_stats(x)
    nu = nan_unless(inside, prior.nu + len(stats[0]))
    chi = tuple(
        old + divide((u - old).sum(0), trailing(nu, old.ndim - nu.ndim))
        for old, u in zip(prior.chi, stats, strict=True)
    )
    return prior._replace(chi=chi, nu=nu)


@jax.jit
def _exponent(prior: ConjugatePrior, eta: Arrays) -> Array:
    pull, normalizer = prior.family._dot(eta, prior.chi), prior.family.log_normalizer(eta)
    value = jnp.where(jnp.isfinite(normalizer), prior.nu * (pull - normalizer), -jnp.inf)
    return nan_unless(prior._valid() & ~jnp.isnan(pull), value)
