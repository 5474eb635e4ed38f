"""Variational mixtures of Gaussians."""

import jax
import numpy as np

import prmljax as pj
from benchmarks.contest import OURS, Contest, contest, largest_error, optional

ROWS = 200_000


def variational_contest(dim, size, restarts):
    """Under the same priors, to the same gain for each row. Each side has the starts it needs."""
    rng = np.random.default_rng(0)
    centres, mixing = rng.normal(0, 10 / dim**0.5, (size, dim)), rng.normal(size=(size, dim, dim))
    centres[:, 0] += 4 * np.arange(size) - centres[:, 0]
    labels = rng.choice(size, ROWS, p=rng.dirichlet(np.full(size, 10)))
    z = rng.normal(size=(ROWS, dim))
    x = centres[labels] + z + np.einsum("nij,nj->ni", mixing[labels], z) * (0.4 / dim**0.5)
    x = x.astype(np.float32)
    model = pj.MultivariateNormalModel(pj.NormalWishart(np.zeros(dim), 0.01, dim, np.eye(dim)))
    mixture, steps = optional("sklearn.mixture"), {}

    def ours():
        result = pj.variational_mixture(
            model, x, num_components=size, key=jax.random.key(0), restarts=restarts
        )
        steps[OURS] = int(result.steps)
        return result.value[1].posterior().loc

    def with_scikit_learn():
        fitted = mixture.BayesianGaussianMixture(
            n_components=size,
            weight_concentration_prior_type="dirichlet_distribution",
            mean_prior=np.zeros(dim),
            mean_precision_prior=0.01,
            covariance_prior=np.eye(dim),
            tol=1e-8 * ROWS,  # its bound is a sum over the rows
            max_iter=500,
            random_state=0,
        ).fit(x.astype(float))
        steps["scikit-learn"] = fitted.n_iter_
        return fitted.means_

    error = largest_error(np.stack([x[labels == k].mean(0, float) for k in range(size)]))
    return Contest(
        f"Variational mixture, 2e5 rows, D = {dim}, {size} full covariances, to convergence",
        4,
        {OURS: ours, "scikit-learn": mixture and with_scikit_learn},
        lambda means: error(np.asarray(means)[np.argsort(np.asarray(means)[:, 0])]),
        0.02,
        remark=lambda: "Steps: " + ", ".join(f"{name} {n}" for name, n in steps.items()),
    )


@contest
def variational_narrow():
    return variational_contest(2, 6, restarts=2)


@contest
def variational_wide():
    return variational_contest(8, 10, restarts=1)
