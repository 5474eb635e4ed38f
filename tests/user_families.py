"""Exponential families that the library lacks, written as a user would."""

import jax
import jax.numpy as jnp

import prmljax as pj


class Rayleigh(pj.ExponentialFamily):
    scale: jax.Array
    support = pj.constraints.positive

    @property
    def natural_params(self):
        return (-0.5 / self.scale**2,)

    def with_natural_params(self, eta):
        return type(self)(jnp.sqrt(-0.5 / eta[0]))

    def sufficient_stats(self, x):
        return (x**2,)

    def log_base_measure(self, x):
        return jnp.log(x)

    def log_normalizer(self, eta):
        return -jnp.log(-2 * eta[0])

    def sample(self, key, shape=()):
        return jax.random.rayleigh(key, self.scale, shape + self.batch_shape)


class InverseGaussian(pj.ExponentialFamily):
    loc: jax.Array
    shape: jax.Array
    support = pj.constraints.positive

    @property
    def natural_params(self):
        return -self.shape / (2 * self.loc**2), -self.shape / 2

    def with_natural_params(self, eta):
        return InverseGaussian(jnp.sqrt(eta[1] / eta[0]), -2 * eta[1])

    def sufficient_stats(self, x):
        return x, 1 / x

    def log_base_measure(self, x):
        return -jnp.log(2 * jnp.pi * x**3) / 2

    def log_normalizer(self, eta):
        return -2 * jnp.sqrt(eta[0] * eta[1]) - jnp.log(-2 * eta[1]) / 2
