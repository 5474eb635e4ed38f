"""Families of classes, vectors and matrices, with their textbook formulas."""

import mpmath as mp
import numpy as np

import prmljax as pj
from tests.oracle import lbeta, lg, ln, log_uniform, psi
from tests.registry.row import Family
from tests.registry.scalars import (
    RATES,
    SHAPES,
    dirichlet_entropy,
    dirichlet_kl,
    expit,
    gamma,
    gamma_entropy,
    gamma_kl,
)


def matrix(a):
    a = mp.matrix(np.asarray(a).tolist())
    return (a + a.T) / 2


def quadratic(precision, x):
    x = mp.matrix(list(x))
    return (x.T * precision * x)[0]


def trace(a):
    return sum(a[i, i] for i in range(a.rows))


def gaussian(loc, covariance, x):
    log_det = ln(mp.det(2 * mp.pi * covariance))
    return -(quadratic(covariance**-1, x - loc) + log_det) / 2


def student(df, loc, scale_matrix, x):
    scale, half = matrix(scale_matrix), mp.mpf(len(loc)) / 2
    constant = lg(df / 2 + half) - lg(df / 2) - ln(mp.det(df * mp.pi * scale)) / 2
    return constant - (df / 2 + half) * mp.log1p(quadratic(scale**-1, x - loc) / df)


def gaussian_kl(p, q):
    ratio = matrix(q["covariance"]) ** -1 * matrix(p["covariance"])
    shift = quadratic(matrix(q["covariance"]) ** -1, p["loc"] - q["loc"])
    return (trace(ratio) - ratio.rows - ln(mp.det(ratio)) + shift) / 2


def log_b(df, w):
    """PRML B.79."""
    gammas = sum(lg((df - i) / 2) for i in range(w.rows))
    return -df / 2 * ln(mp.det(2 * w)) - w.rows * (w.rows - 1) * ln(mp.pi) / 4 - gammas


def mean_log_det(df, w):
    return sum(psi((df - i) / 2) for i in range(w.rows)) + ln(mp.det(2 * w))


def wishart(df, w, x):
    return log_b(df, w) + (df - w.rows - 1) / 2 * ln(mp.det(x)) - trace(w**-1 * x) / 2


def inverse_wishart(df, scale, x):
    return wishart(df, scale**-1, x**-1) - (x.rows + 1) * ln(mp.det(x))


def wishart_cross_entropy(df, w, other_df, other_w):
    pull = (other_df - w.rows - 1) / 2 * mean_log_det(df, w)
    return df * trace(other_w**-1 * w) / 2 - pull - log_b(other_df, other_w)


def wishart_entropy(power):
    """Of X for power 1, and of X⁻¹ for power −1."""

    def entropy(df, scale):
        w = matrix(scale) ** power
        return wishart_cross_entropy(df, w, df, w) - (power < 0) * (w.rows + 1) * mean_log_det(
            df, w
        )

    return entropy


def wishart_kl(power):
    def kl(p, q):
        own, other = ((d["df"], matrix(d["scale"]) ** power) for d in (p, q))
        return wishart_cross_entropy(*own, *other) - wishart_cross_entropy(*own, *own)

    return kl


def joint(power):
    def log_prob(loc, count, df, scale, x):
        marginal = (wishart if power > 0 else inverse_wishart)(df, matrix(scale), matrix(x[1]))
        return marginal + gaussian(loc, matrix(x[1]) ** -power / count, x[0])

    def entropy(loc, count, df, scale):
        given = len(loc) * ln(2 * mp.pi * mp.e / count) - mean_log_det(df, matrix(scale) ** power)
        return wishart_entropy(power)(df, scale) + given / 2

    def kl(p, q):
        ratio = q["count"] / p["count"]
        shift = q["count"] * p["df"] * quadratic(matrix(p["scale"]) ** power, p["loc"] - q["loc"])
        return wishart_kl(power)(p, q) + (len(p["loc"]) * (ratio - 1 - ln(ratio)) + shift) / 2

    return {"log_prob": log_prob, "entropy": entropy, "kl": kl}


def gram(factor):
    return matrix(np.tril(factor) @ np.tril(factor).T)


def normal_gamma_kl(p, q):
    """The Gaussians' divergence is linear in the precision, so its mean can stand for it."""
    mean = p["concentration"] / p["rate"]
    given = ({"loc": d["loc"], "covariance": gram(d["scale_tril"]) / mean} for d in (p, q))
    marginal = gamma_kl(p["concentration"], p["rate"], q["concentration"], q["rate"])
    return marginal + gaussian_kl(*(d | {"covariance": d["covariance"].tolist()} for d in given))


def multinomial(probs, x):
    terms = (k * ln(p / sum(probs)) - lg(k + 1) for p, k in zip(probs, x, strict=True))
    return lg(sum(x) + 1) + sum(terms)


def class_kl(p, q):
    return sum(a * ln(a / b) for a, b in zip(p / sum(p), q / sum(q), strict=True))


def weights(logits):
    return np.array([mp.exp(z) for z in logits])


def vectors(low, high, length=3):
    return lambda rng, size: log_uniform(rng, low, high, (size, length))


def proportions(rng, size):
    x = vectors(1e-6, 1)(rng, size)
    return x / x.sum(1, keepdims=True)


def definite(dim):
    def draw(rng, size):
        root = rng.normal(size=(size, dim, dim + 2)) * vectors(1e-2, 1e2, dim)(rng, size)[..., None]
        return root @ root.mT

    return draw


PROBS = [[0.2, 0.5, 0.3], [0.05, 0.05, 0.9], [0.6, 0.3, 0.1]]
ALPHAS = [[2.5, 4, 1.5], [1.2, 3, 7], [40, 9, 20]]
COUNTS = [[2, 5, 3], [0, 1, 2], [130, 50, 20]]
LOCS, POINTS = [[0.5, -1], [2, 0], [-0.3, 0.7]], [[0.1, 0.2], [1.5, -0.4], [-1, 1.1]]
MATRICES = np.array([[[2, 0.6], [0.6, 1]], [[0.5, -0.2], [-0.2, 0.8]], [[1.5, 0.1], [0.1, 3]]])
NEAR = MATRICES + 0.2 * np.eye(2)
LOPSIDED, INDEFINITE = [[1, 0.5], [0, 1]], [[1, 2], [2, 1]]
JOINT = {"loc": LOCS, "count": [1, 3, 8], "df": [14, 19.5, 30], "scale": MATRICES}
JOINT_RANGES = {
    "df": (3, 1e7),
    "loc": vectors(1e-4, 1e-2, 2),
    "count": (1e-2, 1e4),
    "scale": definite(2),
}
JOINT_BAD = {"loc": np.nan, "count": 0, "df": 0.5, "scale": INDEFINITE}


def coins(logits):
    return pj.Independent(pj.Bernoulli(logits=logits))


def bumps(weights, loc, scale):
    return pj.Mixture(weights, pj.Normal(loc, scale))


ARRAYS = [
    Family(
        pj.Categorical,
        {"logits": np.log(PROBS) + 2},
        [1, 0, 2],
        lambda logits, x: logits[int(x)] - ln(sum(weights(logits))),
        {"logits": lambda rng, size: rng.normal(0, 10, (size, 3))},
        bad={"logits": -np.inf},
        outside=[3, -1, 0.5],
        entropy=lambda logits: ln(3) - class_kl(weights(logits), np.full(3, mp.mpf(1))),
        kl=lambda p, q: class_kl(weights(p["logits"]), weights(q["logits"])),
        discrete=True,
    ),
    Family(
        pj.Multinomial,
        {"total_count": [10, 3, 200], "probs": PROBS},
        COUNTS,
        lambda total_count, probs, x: multinomial(probs, x),
        {"probs": proportions, "total_count": (1, 1e7)},
        bad={"total_count": -1, "probs": 0.5},
        outside=[[2, 2, 2], [11, -1, 0], [9.5, 0.5, 0]],
        kl=lambda p, q: p["total_count"] * class_kl(p["probs"], q["probs"]),
        fixed=("total_count",),
        discrete=True,
        lacks=("mode",),
    ),
    Family(
        pj.Dirichlet,
        {"concentration": ALPHAS},
        PROBS,
        lambda concentration, x: (
            sum((a - 1) * ln(p / sum(x)) for a, p in zip(concentration, x, strict=True))
            - lbeta(*concentration)
        ),
        {"concentration": vectors(*SHAPES)},
        bad={"concentration": 0},
        outside=[[0.5, 0.5, 0.5], [-0.1, 0.6, 0.5]],
        entropy=lambda concentration: dirichlet_entropy(*concentration),
        kl=lambda p, q: dirichlet_kl(p["concentration"], q["concentration"]),
    ),
    Family(
        pj.DirichletMultinomial,
        {"total_count": [10, 3, 200], "concentration": ALPHAS},
        COUNTS,
        lambda total_count, concentration, x: (
            lg(sum(x) + 1)
            - sum(lg(k + 1) for k in x)
            + lbeta(*(concentration + x))
            - lbeta(*concentration)
        ),
        {"concentration": vectors(*SHAPES), "total_count": (1, 1e6)},
        bad={"total_count": 0.5, "concentration": -1},
        outside=[[2, 2, 2]],
        fixed=("total_count",),
        discrete=True,
        lacks=("mode",),
    ),
    Family(
        pj.MultivariateNormal,
        {"loc": LOCS, "covariance": MATRICES},
        POINTS,
        lambda loc, covariance, x: gaussian(loc, matrix(covariance), x),
        {"covariance": definite(3), "loc": vectors(1e-2, 1e2)},
        bad={"loc": np.inf, "covariance": LOPSIDED},
        outside=[[0, np.inf]],
        entropy=lambda loc, covariance: ln(mp.det(2 * mp.pi * mp.e * matrix(covariance))) / 2,
        kl=gaussian_kl,
    ),
    Family(
        pj.MultivariateStudentT,
        {"df": [9, 30, 12.5], "loc": LOCS, "scale_matrix": MATRICES},
        POINTS,
        student,
        {"df": (0.5, 1e9), "loc": vectors(1e-2, 1e2), "scale_matrix": definite(3)},
        bad={"df": 0, "loc": np.nan, "scale_matrix": INDEFINITE},
        outside=[[np.inf, 0]],
        entropy=lambda df, loc, scale_matrix: (
            (df + len(loc)) / 2 * (psi((df + len(loc)) / 2) - psi(df / 2))
            - student(df, loc, scale_matrix, loc)
        ),
    ),
    Family(
        pj.Wishart,
        {"df": [4.5, 7, 30], "scale": MATRICES},
        NEAR * 5,
        lambda df, scale, x: wishart(df, matrix(scale), matrix(x)),
        {"df": (4, 1e8), "scale": definite(3)},
        bad={"df": 0.5, "scale": LOPSIDED},
        outside=[INDEFINITE, LOPSIDED],
        entropy=wishart_entropy(1),
        kl=wishart_kl(1),
    ),
    Family(
        pj.InverseWishart,
        {"df": [14, 19.5, 30], "scale": MATRICES},
        NEAR / 15,
        lambda df, scale, x: inverse_wishart(df, matrix(scale), matrix(x)),
        {"df": (3, 1e8), "scale": definite(2)},
        bad={"df": 1, "scale": INDEFINITE},
        outside=[INDEFINITE],
        entropy=wishart_entropy(-1),
        kl=wishart_kl(-1),
    ),
    Family(
        pj.NormalWishart,
        JOINT,
        (POINTS, NEAR * 15),
        ranges=JOINT_RANGES,
        bad=JOINT_BAD,
        outside=[([0, 0], INDEFINITE)],
        **joint(1),
    ),
    Family(
        pj.NormalInverseWishart,
        JOINT,
        (POINTS, NEAR / 15),
        ranges=JOINT_RANGES,
        bad=JOINT_BAD,
        outside=[([0, np.inf], np.eye(2))],
        **joint(-1),
    ),
    Family(
        pj.MultivariateNormalGamma,
        {
            "loc": LOCS,
            "concentration": [6, 9, 20],
            "rate": [4, 2, 9],
            "scale_tril": np.linalg.cholesky(MATRICES),
        },
        (POINTS, [1.1, 5, 2]),
        lambda loc, concentration, rate, scale_tril, x: (
            gamma(concentration, rate, x[1]) + gaussian(loc, gram(scale_tril) / x[1], x[0])
        ),
        {
            "concentration": (0.3, 1e8),
            "loc": vectors(1e-4, 1e-2, 2),
            "rate": RATES,
            "scale_tril": lambda rng, size: np.linalg.cholesky(definite(2)(rng, size)),
        },
        bad={"loc": np.nan, "concentration": -1, "rate": 0, "scale_tril": INDEFINITE},
        outside=[([0, 0], -1.0), ([np.inf, 0], 1.0)],
        entropy=lambda loc, concentration, rate, scale_tril: (
            gamma_entropy(concentration, rate)
            + ln(mp.det(2 * mp.pi * mp.e * rate * gram(scale_tril))) / 2
            - len(loc) * psi(concentration) / 2
        ),
        kl=normal_gamma_kl,
    ),
    Family(
        coins,
        {"logits": LOCS},
        [[0, 1], [1, 1], [0, 0]],
        lambda logits, x: sum(ln(expit(z if k else -z)) for z, k in zip(logits, x, strict=True)),
        {"logits": lambda rng, size: rng.normal(0, 10, (size, 4))},
        bad={"logits": np.nan},
        outside=[[0, 2]],
        entropy=lambda logits: -sum(expit(z) * ln(expit(z)) for z in [*logits, *-logits]),
        kl=lambda p, q: sum(
            class_kl(weights([a, 0]), weights([b, 0]))
            for a, b in zip(p["logits"], q["logits"], strict=True)
        ),
        discrete=True,
        name="Independent",
    ),
    Family(
        bumps,
        {
            "weights": [[0.3, 0.7], [0.5, 0.5], [0.9, 0.1]],
            "loc": LOCS,
            "scale": [[1, 2], [0.5, 0.7], [3, 1]],
        },
        [0.3, -1, 2],
        lambda weights, loc, scale, x: ln(
            sum(w * mp.npdf(x, m, s) for w, m, s in zip(weights, loc, scale, strict=True))
            / sum(weights)
        ),
        {
            "weights": lambda rng, size: rng.dirichlet(np.ones(3), size),
            "loc": lambda rng, size: rng.normal(0, 1e3, (size, 3)),
            "scale": lambda rng, size: log_uniform(rng, 1e-2, 1e4, (size, 3)),
        },
        bad={"weights": -0.5, "scale": 0},
        outside=[np.inf],
        lacks=("mode",),
        name="Mixture",
    ),
]
