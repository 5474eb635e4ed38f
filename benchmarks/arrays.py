"""Multivariate densities, and inverse mean maps."""

import jax
import numpy as np
from scipy import special, stats

import prmljax as pj
from benchmarks.contest import (
    OURS,
    Contest,
    compiled,
    contest,
    in_torch,
    largest_error,
    log_uniform,
    optional,
)

npd = optional("numpyro.distributions")
tfd = optional("tensorflow_probability.substrates.jax.distributions")


def gaussians(rng, batch, dim, points):
    root = rng.normal(size=(*batch, dim, 3 * dim)) / np.sqrt(3 * dim)
    loc, x = rng.normal(size=(*batch, dim)), rng.normal(size=(points, dim))
    return [v.astype(np.float32) for v in (loc, root @ root.mT, x)]


def gaussian_sides(*arrays):
    def with_numpyro(loc, covariance, x):
        return npd.MultivariateNormal(loc, covariance, validate_args=False).log_prob(x)

    def with_jax(loc, covariance, x):
        return jax.scipy.stats.multivariate_normal.logpdf(x, loc, covariance)

    def with_torch(torch, loc, covariance, x):
        d = torch.distributions.MultivariateNormal(loc, covariance, validate_args=False)
        return d.log_prob(x)

    return {
        OURS: compiled(lambda loc, cov, x: pj.MultivariateNormal(loc, cov).log_prob(x), *arrays),
        "NumPyro": npd and compiled(with_numpyro, *arrays),
        "jax.scipy": compiled(with_jax, *arrays),
        "PyTorch": in_torch(with_torch, *arrays),
    }


@contest
def small_gaussians():
    arrays = gaussians(np.random.default_rng(0), (100_000,), 4, 100_000)

    def with_tfp(loc, covariance, x):
        return tfd.MultivariateNormalTriL(loc, jax.numpy.linalg.cholesky(covariance)).log_prob(x)

    sides = gaussian_sides(*arrays) | {"TFP": tfd and compiled(with_tfp, *arrays)}
    members = zip(*(v[:2000].astype(float) for v in arrays), strict=True)
    reference = np.array([stats.multivariate_normal.logpdf(x, m, c) for m, c, x in members])
    work = "`MultivariateNormal` from 1e5 covariances, D = 4, then `log_prob`"
    return Contest(work, 10, sides, largest_error(reference), 1e-5)


@contest
def large_gaussian():
    arrays = gaussians(np.random.default_rng(0), (), 256, 10_000)
    loc, covariance, x = (v.astype(float) for v in arrays)

    def with_scipy():
        factor = stats.Covariance.from_cholesky(np.linalg.cholesky(covariance))
        return stats.multivariate_normal.logpdf(x, loc, factor)

    sides = gaussian_sides(*arrays) | {"SciPy": with_scipy}
    error = largest_error(stats.multivariate_normal.logpdf(x, loc, covariance))
    return Contest("`MultivariateNormal.log_prob`, D = 256, 1e4 points", 0.9, sides, error, 1e-5)


# E[u] in float32 fixes a shape a to about a × 1e-6 of itself, whoever inverts it.


def efax_solver():
    """efax's Newton solver. Its default tolerance is out of float32's reach."""
    import optimistix
    from efax._src.mixins.exp_to_nat.optimistix import OptimistixRootFinder

    return OptimistixRootFinder(optimistix.Newton(rtol=1e-3, atol=1e-4), max_steps=20)


@contest
def gamma_from_mean():
    import efax

    rng = np.random.default_rng(0)
    a, b = log_uniform(rng, 0.3, 100, (2, 100_000)).astype(float)
    mu = [v.astype(np.float32) for v in (special.digamma(a) - np.log(b), a / b)]
    family, solver = pj.Gamma(1.0, 1.0), efax_solver()

    def with_efax(mean_log, mean):
        natural = efax.GammaEP(mean, mean_log, minimizer=solver).to_nat()
        return natural.shape_minus_one + 1, natural.negative_rate

    sides = {
        OURS: compiled(lambda *mu: family.with_mean_params(mu).natural_params, *mu),
        "efax": compiled(with_efax, *mu),
    }
    work = "`Gamma`, mean to natural parameters, 1e5 members"
    return Contest(work, 2, sides, largest_error((a, -b), 0), 1e-3, peer_tolerance=1e-2)


@contest
def dirichlet_from_mean():
    import efax

    a = log_uniform(np.random.default_rng(0), 0.3, 100, (100_000, 5)).astype(float)
    mu = (special.digamma(a) - special.digamma(a.sum(1, keepdims=True))).astype(np.float32)
    family, solver = pj.Dirichlet(np.ones(5)), efax_solver()
    sides = {
        OURS: compiled(lambda mu: family.with_mean_params((mu,)).natural_params, mu),
        "efax": compiled(
            lambda mu: efax.DirichletEP(mu, minimizer=solver).to_nat().alpha_minus_one + 1, mu
        ),
    }
    work = "`Dirichlet`, the same, K = 5"
    return Contest(work, 2, sides, largest_error(a, 0), 1e-3, peer_tolerance=1e-2)
