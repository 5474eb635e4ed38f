"""What each file in `tests/runtime/fixtures/` holds.

The files are what earlier releases wrote, so none is ever rewritten or removed. After adding a
recipe, run `python -m tests.storage.stored`, which writes only the files that are missing.
"""

from pathlib import Path

import jax
import numpy as np

import prmljax as pj

FOLDER = Path(__file__).parents[1] / "runtime" / "fixtures" / "v1"

MATRIX, VECTOR, SIZES = [[2.0, 0.6], [0.6, 1.0]], [0.5, -1.0], [1.5, 4.0]
REALS, COUNTS = [1000.1, 1002.7, 999.3, 1001.9], [3, 0, 7, 2]
POINTS = [[1.1, 2.0], [3.0, 1.3], [2.7, 6.0], [0.2, 0.9]]
CHUNKS = [{"x": [1.5, 2.25, np.nan], "missing": "omit"}, {"x": [4.0]}, {"x": [8.0, 0.5]}]


def in_float64():
    with jax.enable_x64():
        return pj.NormalModel.noninformative().update(REALS)


RECIPES = {
    "Bernoulli": lambda: pj.Bernoulli([0.0, 0.3]),
    "Bernoulli-logits": lambda: pj.Bernoulli(logits=[40.0, -np.inf]),
    "Beta": lambda: pj.Beta(SIZES, 2.0),
    "BetaBinomial": lambda: pj.BetaBinomial(10, SIZES, 2.0),
    "Binomial": lambda: pj.Binomial([10, 20], 0.3),
    "Binomial-logits": lambda: pj.Binomial(10, logits=VECTOR),
    "Categorical": lambda: pj.Categorical([0.2, 0.8]),
    "Categorical-logits": lambda: pj.Categorical(logits=MATRIX),
    "ConjugatePrior": lambda: pj.ConjugatePrior(pj.Normal(0.0, 1.0), (0.5, 3.0), 2.0),
    "Dirichlet": lambda: pj.Dirichlet(SIZES),
    "DirichletMultinomial": lambda: pj.DirichletMultinomial(10, SIZES),
    "Exponential": lambda: pj.Exponential(SIZES),
    "Gamma": lambda: pj.Gamma(SIZES, 2.0),
    "Histogram": lambda: pj.Histogram([0.0, 1.0, 4.0], MATRIX),
    "Histogram-vectors": lambda: pj.Histogram(([0.0, 1.0, 4.0], [-1.0, 0.5, 2.0]), MATRIX),
    "Independent": lambda: pj.Independent(pj.Normal(MATRIX, 3.0), 2),
    "InverseGamma": lambda: pj.InverseGamma(SIZES, 2.0),
    "InverseWishart": lambda: pj.InverseWishart(3.5, MATRIX),
    "KernelDensity": lambda: pj.KernelDensity(POINTS, SIZES, kernel="box", weights=COUNTS),
    "KernelDensity-batch": lambda: jax.vmap(pj.KernelDensity)(
        np.float32(MATRIX), np.float32(SIZES)
    ),
    "KNNClassifier": lambda: pj.KNNClassifier(POINTS, COUNTS, 2, num_classes=9),
    "KNNDensity": lambda: pj.KNNDensity(POINTS, 3),
    "KNNDensity-batch": lambda: jax.vmap(lambda x: pj.KNNDensity(x, 2))(np.float32(POINTS)),
    "LinearGaussian": lambda: pj.LinearGaussian([[1.0], [3.0]], VECTOR, covariance=MATRIX),
    "Lomax": lambda: pj.Lomax(SIZES, 2.0),
    "Mixture": lambda: pj.Mixture([0.25, 0.75], pj.Independent(pj.Poisson(MATRIX))),
    "Multinomial": lambda: pj.Multinomial(10, [0.2, 0.8]),
    "Multinomial-logits": lambda: pj.Multinomial(10, logits=VECTOR),
    "MultivariateNormal": lambda: pj.MultivariateNormal(VECTOR, MATRIX),
    "MultivariateStudentT": lambda: pj.MultivariateStudentT(3.5, VECTOR, scale_matrix=MATRIX),
    "NegativeBinomial": lambda: pj.NegativeBinomial(SIZES, 2.0),
    "Normal": lambda: pj.Normal(VECTOR, precision=3.0),
    "NormalGamma": lambda: pj.NormalGamma(VECTOR, 0.5, 1.5, 2.0),
    "NormalInverseWishart": lambda: pj.NormalInverseWishart(VECTOR, 0.5, 3.5, MATRIX),
    "NormalWishart": lambda: pj.NormalWishart(VECTOR, 0.5, 3.5, MATRIX),
    "Poisson": lambda: pj.Poisson(SIZES),
    "StudentT": lambda: pj.StudentT([3.5, np.inf], VECTOR, 2.0),
    "VonMises": lambda: pj.VonMises(VECTOR, SIZES),
    "Wishart": lambda: pj.Wishart(3.5, MATRIX),
    # Its count of 2**25 + 1 needs both of its parts.
    "BernoulliModel": lambda: pj.BernoulliModel(made("Beta")).update([1, 0], weights=[2**25, 1]),
    "BinomialModel": lambda: pj.BinomialModel(made("Beta")).update(COUNTS, total_count=10),
    "CategoricalModel": lambda: pj.CategoricalModel(made("Dirichlet")).update([1, 0, 1]),
    "ExponentialModel": lambda: pj.ExponentialModel(made("Gamma")).update(REALS),
    "MultinomialModel": lambda: pj.MultinomialModel(made("Dirichlet")).update([[3, 1], [0, 5]]),
    "MultivariateNormalCovarianceModel": lambda: pj.MultivariateNormalCovarianceModel(
        made("InverseWishart"), VECTOR
    ).update(POINTS),
    "MultivariateNormalMeanModel": lambda: pj.MultivariateNormalMeanModel(
        made("MultivariateNormal"), [[3.0, -1.0], [-1.0, 2.0]]
    ).update(POINTS),
    "MultivariateNormalModel": lambda: pj.MultivariateNormalModel(
        made("NormalInverseWishart")
    ).update(POINTS),
    "MultivariateNormalPrecisionModel": lambda: pj.MultivariateNormalPrecisionModel(
        made("Wishart"), VECTOR
    ).update(POINTS),
    "NormalMeanModel": lambda: pj.NormalMeanModel(made("Normal"), SIZES).update(REALS),
    "NormalModel": lambda: pj.NormalModel(made("NormalGamma")).update(REALS, groups=[0, 1, 1, 0]),
    "NormalModel-float64": in_float64,
    "NormalPrecisionModel": lambda: pj.NormalPrecisionModel(made("Gamma"), 990.0).update(REALS),
    "NormalVarianceModel": lambda: pj.NormalVarianceModel(made("InverseGamma"), 9.0).update(REALS),
    "PoissonModel": lambda: pj.PoissonModel(made("Gamma")).update(COUNTS, exposure=0.3),
}
IMPROPER = {
    "ExponentialModel": {},
    "MultivariateNormalCovarianceModel": {"loc": MATRIX},
    "MultivariateNormalMeanModel": {"covariance": [MATRIX, np.eye(2).tolist()]},
    "MultivariateNormalModel": {"dim": 3},
    "MultivariateNormalPrecisionModel": {"loc": VECTOR},
    "NormalMeanModel": {"scale": SIZES},
    "NormalModel": {},
    "NormalPrecisionModel": {"loc": VECTOR},
    "NormalVarianceModel": {"loc": 9.0},
    "PoissonModel": {},
}
RECIPES |= {
    f"{name}-noninformative": lambda name=name: getattr(pj, name).noninformative(**IMPROPER[name])
    for name in IMPROPER
}


def made(name):
    return RECIPES[name]()


if __name__ == "__main__":
    for name in RECIPES:
        if not (FOLDER / f"{name}.npz").exists():
            pj.save(FOLDER / f"{name}.npz", made(name))
    if not (FOLDER / "checkpoint.npz").exists():
        pj.stream(pj.NormalModel.noninformative(), CHUNKS[:2], checkpoint=FOLDER / "checkpoint.npz")
