"""The conjugate models."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import mpmath as mp
import numpy as np

import prmljax as pj
from tests.oracle import lg, ln
from tests.registry.scalars import binomial, normal

ROWS = 12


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

    def make(self, **changes):
        return self.cls(self.family(**self.prior | changes), **self.known)

    def rows(self, seed=0, size=ROWS):
        """Columns in float64 whose values float32 holds exactly."""
        columns = self.draw(np.random.default_rng(seed), size)
        return {k: v.astype(np.float32).astype(float) for k, v in columns.items()}


def gaussian_rows(rng, size):
    return {"x": rng.normal(3, 2, size)}


def binomial_rows(rng, size):
    n = rng.integers(0, 30, size)
    return {"x": rng.binomial(n, 0.3), "total_count": n}


def poisson_rows(rng, size):
    exposure = rng.uniform(0.2, 3, size)
    return {"x": rng.poisson(2 * exposure), "exposure": exposure}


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
]


def predictive_log_prob(model, row):
    """The log predictive probability of one row, given its other columns."""
    others = {name: value for name, value in row.items() if name != "x"}
    return model.predictive(**others).log_prob(row["x"])


@jax.jit
def summary(model):
    return model.count, model.posterior(), model.log_evidence()
