"""The conjugate models."""

from collections.abc import Callable
from dataclasses import dataclass, field

import mpmath as mp
import numpy as np

import prmljax as pj
from tests.oracle import lg, ln
from tests.registry.arrays import gaussian, matrix, multinomial
from tests.registry.scalars import binomial, normal

ROWS = 12
SCALE = [[2, 0.5], [0.5, 1]]
VECTORS = "vector models"


@dataclass
class Model:
    cls: type
    family: type
    prior: dict
    draw: Callable
    """Makes `update`'s columns from (rng, number of rows)."""
    log_likelihood: Callable
    """Takes the unknown `theta`, the known parameters and one row, by name."""
    bad: list
    """Values of `x` that must be refused."""
    known: dict = field(default_factory=dict)
    smooth: bool = True
    """Whether `x` is continuous."""
    noninformative: dict | None = None
    """The arguments of `noninformative`, if not the known parameters."""
    name: str = ""

    def __post_init__(self):
        self.name = self.name or self.cls.__name__

    @property
    def group(self):
        """The models whose tests share a worker, as they share most of their programs."""
        return VECTORS if self.draw in (vector_rows, regression_rows) else "conjugate"

    def make(self, **changes):
        return self.cls(self.family(**self.prior | changes), **self.known)

    def rows(self, seed=0, size=ROWS):
        """Columns in float64 whose values float32 holds exactly."""
        columns = self.draw(np.random.default_rng(seed), size)
        return {k: v.astype(np.float32).astype(float) for k, v in columns.items()}


def gaussian_rows(rng, size):
    return {"x": rng.normal(3, 2, size)}


def vector_rows(rng, size):
    return {"x": rng.normal(size=(size, 2)) @ [[2, 1], [0, 1]] + [3, -1]}


def binomial_rows(rng, size):
    n = rng.integers(0, 30, size)
    return {"x": rng.binomial(n, 0.3), "total_count": n}


def poisson_rows(rng, size):
    exposure = rng.uniform(0.2, 3, size)
    return {"x": rng.poisson(2 * exposure), "exposure": exposure}


def regression_rows(rng, size):
    features = vector_rows(rng, size)["x"]
    return {"x": features @ [0.5, -1] + rng.normal(2, 1, size), "features": features}


MODELS = [
    Model(
        pj.BernoulliModel,
        pj.Beta,
        {"alpha": 1.5, "beta": 2.0},
        lambda rng, size: {"x": rng.random(size) < 0.4},
        lambda theta, x: binomial(1, theta, x),
        bad=[2, 0.5],
        smooth=False,
    ),
    Model(
        pj.BinomialModel,
        pj.Beta,
        {"alpha": 1.5, "beta": 2.0},
        binomial_rows,
        lambda theta, x, total_count: binomial(total_count, theta, x),
        bad=[31, -1, 0.5],
        smooth=False,
    ),
    Model(
        pj.PoissonModel,
        pj.Gamma,
        {"concentration": 1.5, "rate": 0.5},
        poisson_rows,
        lambda theta, x, exposure: x * ln(theta * exposure) - theta * exposure - lg(x + 1),
        bad=[-1, 0.5],
        smooth=False,
    ),
    Model(
        pj.NormalMeanModel,
        pj.Normal,
        {"loc": 1.0, "scale": 3.0},
        gaussian_rows,
        lambda theta, scale, x: normal(theta, scale, x),
        bad=[np.inf],
        known={"scale": 1.5},
    ),
    Model(
        pj.NormalPrecisionModel,
        pj.Gamma,
        {"concentration": 1.5, "rate": 2.0},
        gaussian_rows,
        lambda theta, loc, x: normal(loc, 1 / mp.sqrt(theta), x),
        bad=[np.inf],
        known={"loc": 2.5},
    ),
    Model(
        pj.NormalVarianceModel,
        pj.InverseGamma,
        {"concentration": 1.5, "scale": 2.0},
        gaussian_rows,
        lambda theta, loc, x: normal(loc, mp.sqrt(theta), x),
        bad=[-np.inf],
        known={"loc": 2.5},
    ),
    Model(
        pj.NormalModel,
        pj.NormalGamma,
        {"loc": 1.0, "count": 0.5, "concentration": 1.5, "rate": 2.0},
        gaussian_rows,
        lambda theta, x: normal(theta[0], 1 / mp.sqrt(theta[1]), x),
        bad=[np.inf],
    ),
    Model(
        pj.ExponentialModel,
        pj.Gamma,
        {"concentration": 1.5, "rate": 0.5},
        lambda rng, size: {"x": rng.exponential(2, size) + 0.01},
        lambda theta, x: ln(theta) - theta * x,
        bad=[-1],
    ),
    Model(
        pj.CategoricalModel,
        pj.Dirichlet,
        {"concentration": [1.5, 0.5, 2.0]},
        lambda rng, size: {"x": rng.integers(3, size=size)},
        lambda theta, x: ln(theta[int(x)] / sum(theta)),
        bad=[3, -1, 0.5],
        smooth=False,
        noninformative={"dim": 3},
    ),
    Model(
        pj.MultinomialModel,
        pj.Dirichlet,
        {"concentration": [1.5, 0.5, 2.0]},
        lambda rng, size: {"x": rng.poisson([3, 0.5, 8], (size, 3))},
        multinomial,
        bad=[-1, 0.5],
        smooth=False,
        noninformative={"dim": 3},
    ),
    Model(
        pj.MultivariateNormalMeanModel,
        pj.MultivariateNormal,
        {"loc": [1.0, 0.5], "covariance": SCALE},
        vector_rows,
        lambda theta, covariance, x: gaussian(theta, matrix(covariance), x),
        bad=[np.inf],
        known={"covariance": np.array([[3, -1], [-1, 2.0]])},
    ),
    Model(
        pj.MultivariateNormalPrecisionModel,
        pj.Wishart,
        {"df": 3.5, "scale": SCALE},
        vector_rows,
        lambda theta, loc, x: gaussian(loc, matrix(theta) ** -1, x),
        bad=[np.inf],
        known={"loc": np.array([2.5, -0.5])},
    ),
    Model(
        pj.MultivariateNormalCovarianceModel,
        pj.InverseWishart,
        {"df": 3.5, "scale": SCALE},
        vector_rows,
        lambda theta, loc, x: gaussian(loc, matrix(theta), x),
        bad=[np.inf],
        known={"loc": np.array([2.5, -0.5])},
    ),
    *(
        Model(
            pj.MultivariateNormalModel,
            family,
            {"loc": [1.0, 0.5], "count": 0.5, "df": 3.5, "scale": SCALE},
            vector_rows,
            lambda theta, x, power=power: gaussian(theta[0], matrix(theta[1]) ** -power, x),
            bad=[np.inf],
            noninformative={"dim": 2},
            name=f"MultivariateNormalModel-{family.__name__}",
        )
        for family, power in [(pj.NormalWishart, 1), (pj.NormalInverseWishart, -1)]
    ),
    Model(
        pj.LinearRegressionModel,
        pj.MultivariateNormalGamma,
        {
            "loc": [1.0, 0.5, -0.25],
            "concentration": 1.5,
            "rate": 2.0,
            "scale_tril": [[2, 0, 0], [0.5, 1, 0], [-0.25, 0.5, 1.5]],
        },
        regression_rows,
        lambda theta, x, features: normal(
            theta[0][0] + np.dot(theta[0][1:], features), 1 / mp.sqrt(theta[1]), x
        ),
        bad=[np.inf],
        noninformative={"dim": 2},
    ),
]


def predictive_for(model, row):
    """The predictive of one row, given its other columns."""
    others = {name: value for name, value in row.items() if name != "x"}
    if isinstance(model, pj.MultinomialModel):
        others["total_count"] = row["x"].sum(-1)
    return model.predictive(**others)


def predictive_log_prob(model, row):
    return predictive_for(model, row).log_prob(row["x"])


def summary(model):
    return model.count, model.posterior(), model.log_evidence()
