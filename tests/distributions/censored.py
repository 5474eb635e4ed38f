"""Censored fits by the textbook densities and Nelder-Mead, in float64, from several starts."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats

import prmljax as pj
from prmljax import extend


class _Fisk(type(stats.fisk)):
    def _logsf(self, x, c):  # SciPy's own loses its digits far out
        return -np.logaddexp(0, c * np.log(x))


FISK = _Fisk(a=0.0, name="fisk")


class LogLogistic(extend.Univariate):
    """As a user would write it: no start, and an upper tail that ends early."""

    shape: jax.Array = extend.parameter(pj.constraints.positive)
    scale: jax.Array = extend.parameter(pj.constraints.positive)
    support = pj.constraints.positive

    def _log_cdf(self, x):
        return jax.nn.log_sigmoid(self.shape * jnp.log(x / self.scale))

    def _log_prob(self, x):
        z = self.shape * jnp.log(x / self.scale)
        return jnp.log(self.shape / x) + jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z)

    def _to_scipy(self, stats):
        return FISK(self.shape, scale=self.scale)


SCIPY = {
    pj.Exponential: stats.expon,
    pj.Weibull: stats.weibull_min,
    pj.LogNormal: stats.lognorm,
    pj.Gamma: stats.gamma,
    pj.InverseGamma: stats.invgamma,
    pj.Lomax: stats.lomax,
    pj.Normal: stats.norm,
    LogLogistic: FISK,
}
# ln p(z) and ln P(X > z), at the shape a and a scale of 1. SciPy's classes are slow to call.
STANDARD = {
    pj.Exponential: lambda a, z: (-z, -z),
    pj.Weibull: lambda a, z: (np.log(a) + (a - 1) * np.log(z) - z**a, -(z**a)),
    pj.LogNormal: lambda a, z: gaussian(np.log(z) / a, a * z),
    pj.Gamma: lambda a, z: (gamma(a, z) - np.log(z), np.log(special.gammaincc(a, z))),
    pj.InverseGamma: lambda a, z: (gamma(a, 1 / z) - np.log(z), np.log(special.gammainc(a, 1 / z))),
    pj.Lomax: lambda a, z: (np.log(a) - (a + 1) * np.log1p(z), -a * np.log1p(z)),
    pj.Normal: lambda a, z: gaussian(z, 1),
    LogLogistic: lambda a, z: logistic(a * np.log(z), z / a),
}


def gaussian(z, unit):
    return -z * z / 2 - np.log(np.sqrt(2 * np.pi) * unit), special.log_ndtr(-z)


def logistic(z, unit):
    return special.log_expit(z) + special.log_expit(-z) - np.log(unit), special.log_expit(-z)


def gamma(a, z):
    return a * np.log(z) - z - special.gammaln(a)


def log_likelihood(d, x, censored):
    frozen = pj.interop.to_scipy(d)
    return frozen.logpdf(x[~censored]).sum() + frozen.logsf(x[censored]).sum()


def best_log_likelihood(family, x, censored):
    """The search is on the distinct rows, in the units of their median."""
    rows, weights = np.unique(np.c_[x, censored], axis=0, return_counts=True)
    past, origin = rows[:, 1] > 0, x.mean() * (family is pj.Normal)
    unit = x.std() if family is pj.Normal else np.median(x)
    y = (rows[:, 0] - origin) / unit

    def loss(t):
        if family in (pj.Gamma, pj.InverseGamma, pj.Lomax):  # so that the shape moves no mean
            t = t[0], t[1] + (-t[0] if family is pj.Gamma else t[0])
        z = (y - t[0] * (family is pj.Normal)) / np.exp(t[1])
        log_prob, log_sf = STANDARD[family](np.exp(t[0]), z)
        value = weights @ np.where(past, log_sf, log_prob - t[1])
        return -value if np.isfinite(value) else 1e300

    options = {"method": "Nelder-Mead", "options": {"xatol": 1e-4, "fatol": 1e-6}}
    with np.errstate(all="ignore"):
        grid = sorted(itertools.product((-2.0, 0.5, 3.0, 8.0), (-12.0, -4.0, 0.1, 4.0)), key=loss)
        least = min(optimize.minimize(loss, start, **options).fun for start in grid[:2])
    return -least - (~censored).sum() * np.log(unit)
