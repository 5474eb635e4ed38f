"""Rows of many members of a model, whose parameters NumPy and SciPy draw from its prior."""

import numpy as np
from scipy import stats

import prmljax as pj

GROUPS, ROWS = 256, 10  # so that no time goes on padding
_SHAPE = ROWS, GROUPS


def _gaussian_rows(case, rng):
    """Each member's covariance, and then its mean, is either known or drawn."""
    prior, known = case.prior, case.known
    if "df" in prior:
        inverse = case.family in (pj.InverseWishart, pj.NormalInverseWishart)
        drawn = (stats.invwishart if inverse else stats.wishart)(prior["df"], prior["scale"])
        covariance = np.linalg.matrix_power(drawn.rvs(GROUPS, rng), 1 if inverse else -1)
    elif "concentration" in prior:
        rate = prior["rate" if "rate" in prior else "scale"]
        covariance = rate / rng.gamma(prior["concentration"], size=(GROUPS, 1, 1))
    else:
        covariance = _covariance(known)

    def noise(covariance, shape):
        z = rng.normal(size=(*shape, covariance.shape[-1], 1))
        return (np.linalg.cholesky(covariance) @ z)[..., 0]

    mean = known.get("loc")
    if mean is None:
        spread = covariance / prior["count"] if "count" in prior else _covariance(prior)
        mean = prior["loc"] + noise(spread, (GROUPS,))
    x = mean + noise(covariance, _SHAPE)
    return x if x.shape[-1] > 1 else x[..., 0]


def _covariance(given):
    return np.atleast_2d(given["covariance"] if "covariance" in given else given["scale"] ** 2)


def simulated(case, rng):
    """Return the arguments of `update`, whose rows have the shape (ROWS, GROUPS, *event)."""
    prior = case.prior
    if case.family is pj.Beta:
        more = {"total_count": 3} if case.cls is pj.BinomialModel else {}
        chances = rng.beta(prior["alpha"], prior["beta"], GROUPS)
        return {"x": rng.binomial(more.get("total_count", 1), chances, _SHAPE)} | more
    if case.family is pj.Dirichlet:
        chances, labels = rng.dirichlet(prior["concentration"], GROUPS), pj.CategoricalModel
        x = rng.multinomial(1 if case.cls is labels else 3, chances, _SHAPE)
        return {"x": x.argmax(-1) if case.cls is labels else x}
    if case.cls in (pj.PoissonModel, pj.ExponentialModel):
        rates = rng.gamma(prior["concentration"], 1 / prior["rate"], GROUPS)
        if case.cls is pj.PoissonModel:
            return {"x": rng.poisson(3 * rates, _SHAPE), "exposure": 3}
        return {"x": rng.exponential(1 / rates, _SHAPE)}
    return {"x": _gaussian_rows(case, rng)}
