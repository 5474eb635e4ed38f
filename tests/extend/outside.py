"""A family, an exponential family and a model, written as a user would."""

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln, gammaln

import prmljax as pj
from prmljax import extend


@extend.register("tests.Kumaraswamy")
class Kumaraswamy(extend.Univariate):
    a: jax.Array = extend.parameter(pj.constraints.positive)
    b: jax.Array = extend.parameter(pj.constraints.positive)
    support = pj.constraints.unit_interval

    def _log_prob(self, x):
        a, b = self.a, self.b
        return jnp.log(a * b) + (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-(x**a))

    def _sample(self, key):
        u = jax.random.uniform(key, self.batch_shape, self.a.dtype, 1e-7)
        return (-jnp.expm1(jnp.log(u) / self.b)) ** (1 / self.a)

    def _log_cdf(self, x):
        return jnp.log(-jnp.expm1(self._log_sf(x)))

    def _log_sf(self, x):
        return self.b * jnp.log1p(-(x**self.a))


@extend.register("tests.Maxwell")
class Maxwell(pj.ExponentialFamily):
    scale: jax.Array = extend.parameter(pj.constraints.positive)
    support = pj.constraints.positive

    @property
    def natural_params(self):
        return (-0.5 / self.scale**2,)

    def with_natural_params(self, eta):
        return type(self)(jnp.sqrt(-0.5 / eta[0]))

    def sufficient_stats(self, x):
        return (x**2,)

    def log_base_measure(self, x):
        return 2 * jnp.log(x) + jnp.log(2 / jnp.pi) / 2

    def log_normalizer(self, eta):
        return -1.5 * jnp.log(-2 * eta[0])

    def _sample(self, key):
        z = jax.random.normal(key, (3, *self.batch_shape), self.scale.dtype)
        return self.scale * jnp.sqrt((z * z).sum(0))


@extend.register("tests.FailuresModel")
class FailuresModel(extend.AdditiveModel):
    """Failures before so many successes, with a Beta prior on the chance of success."""

    support = pj.constraints.count

    def _row_terms(self, x, successes=1):
        ways = gammaln(x + successes) - gammaln(successes) - gammaln(x + 1)
        return {"failures": x, "successes": successes, "ways": ways}

    def _posterior_given(self, prior, sums):
        return pj.Beta(prior.alpha + sums["successes"], prior.beta + sums["failures"])

    def _log_evidence_given(self, prior, sums):
        after = self._posterior_given(prior, sums)
        return sums["ways"] + betaln(after.alpha, after.beta) - betaln(prior.alpha, prior.beta)
