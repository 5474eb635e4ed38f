"""The same distributions in SciPy's parameters."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from prmljax.core.distribution import Distribution
from prmljax.core.extras import extra
from prmljax.core.inputs import is_traced, require
from prmljax.distributions.bernoulli import Bernoulli
from prmljax.distributions.beta import Beta
from prmljax.distributions.beta_binomial import BetaBinomial
from prmljax.distributions.binomial import Binomial
from prmljax.distributions.categorical import Categorical
from prmljax.distributions.dirichlet import Dirichlet
from prmljax.distributions.dirichlet_multinomial import DirichletMultinomial
from prmljax.distributions.exponential import Exponential
from prmljax.distributions.gamma import Gamma
from prmljax.distributions.inverse_gamma import InverseGamma
from prmljax.distributions.lomax import Lomax
from prmljax.distributions.multinomial import Multinomial
from prmljax.distributions.multivariate_normal import MultivariateNormal
from prmljax.distributions.multivariate_student_t import MultivariateStudentT
from prmljax.distributions.negative_binomial import NegativeBinomial
from prmljax.distributions.normal import Normal
from prmljax.distributions.poisson import Poisson
from prmljax.distributions.student_t import StudentT
from prmljax.distributions.von_mises import VonMises
from prmljax.distributions.wishart import InverseWishart, Wishart
from prmljax.nonparametric.histogram import Histogram


def _matrix(d: Any) -> np.ndarray:
    return d.scale_tril @ d.scale_tril.T


def _chance(d: Any) -> np.ndarray:
    return d.probs if hasattr(d, "probs") else np.exp(-np.logaddexp(0, -d.logits))


def _shares(d: Any) -> np.ndarray:
    mass = d.probs if hasattr(d, "probs") else np.exp(d.logits - d.logits.max())
    return mass / mass.sum()


def _trials(d: Any) -> np.ndarray:
    return d.total_count.astype(np.int64)


def _classes(s: Any, d: Any) -> Any:
    return s.rv_discrete(values=(np.arange(len(_shares(d))), _shares(d))).freeze()


# Each takes `scipy.stats`, and the stored parameters in float64.
_TO_SCIPY: dict[type, Callable[[Any, Any], Any]] = {
    Bernoulli: lambda s, d: s.bernoulli(_chance(d)),
    Beta: lambda s, d: s.beta(d.alpha, d.beta),
    BetaBinomial: lambda s, d: s.betabinom(_trials(d), d.alpha, d.beta),
    Binomial: lambda s, d: s.binom(_trials(d), _chance(d)),
    Categorical: _classes,
    Dirichlet: lambda s, d: s.dirichlet(d.concentration),
    DirichletMultinomial: lambda s, d: s.dirichlet_multinomial(d.concentration, _trials(d)),
    Exponential: lambda s, d: s.expon(scale=1 / d.rate),
    Gamma: lambda s, d: s.gamma(d.concentration, scale=1 / d.rate),
    Histogram: lambda s, d: s.rv_histogram((d.weights, d.edges), density=False).freeze(),
    InverseGamma: lambda s, d: s.invgamma(d.concentration, scale=d.scale),
    InverseWishart: lambda s, d: s.invwishart(d.df.item(), _matrix(d)),
    Lomax: lambda s, d: s.lomax(d.concentration, scale=d.scale),
    Multinomial: lambda s, d: s.multinomial(_trials(d), _shares(d)),
    MultivariateNormal: lambda s, d: s.multivariate_normal(
        d.loc, s.Covariance.from_cholesky(d.scale_tril)
    ),
    MultivariateStudentT: lambda s, d: s.multivariate_t(d.loc, _matrix(d), d.df.item()),
    NegativeBinomial: lambda s, d: s.nbinom(d.concentration, d.rate / (1 + d.rate)),
    Normal: lambda s, d: s.norm(d.loc, d.scale),
    Poisson: lambda s, d: s.poisson(d.rate),
    StudentT: lambda s, d: s.t(d.df, d.loc, d.scale),
    VonMises: lambda s, d: s.vonmises(d.concentration, d.loc),
    Wishart: lambda s, d: s.wishart(d.df.item(), _matrix(d)),
}

# Each takes SciPy's shapes, and those of `loc` and `scale` that our family has room for.
_FROM_SCALARS: dict[str, Callable[..., Distribution]] = {
    "bernoulli": lambda p: Bernoulli(p),
    "beta": lambda a, b: Beta(a, b),
    "betabinom": lambda n, a, b: BetaBinomial(n, a, b),
    "binom": lambda n, p: Binomial(n, p),
    "cauchy": lambda loc, scale: StudentT(1, loc, scale),
    "chi2": lambda df, scale: Gamma(df / 2, 0.5 / scale),
    "expon": lambda scale: Exponential(1 / scale),
    "gamma": lambda a, scale: Gamma(a, 1 / scale),
    "invgamma": lambda a, scale: InverseGamma(a, scale),
    "lomax": lambda c, scale: Lomax(c, scale),
    "nbinom": lambda n, p: NegativeBinomial(n, p / (1 - p)),
    "norm": lambda loc, scale: Normal(loc, scale),
    "poisson": lambda mu: Poisson(mu),
    "t": lambda df, loc, scale: StudentT(df, loc, scale),
    "vonmises": lambda kappa, loc: VonMises(loc, kappa),
}
_FROM_ARRAYS: dict[str, Callable[[Any], Distribution]] = {
    "dirichlet": lambda f: Dirichlet(f.alpha),
    "dirichlet_multinomial": lambda f: DirichletMultinomial(f.n, f.alpha),
    "invwishart": lambda f: InverseWishart(f.df, f.scale),
    "multinomial": lambda f: Multinomial(f.n, f.p),
    "multivariate_normal": lambda f: MultivariateNormal(f.mean, f.cov),
    "multivariate_t": lambda f: MultivariateStudentT(f.df, f.loc, scale_matrix=f.shape),
    "wishart": lambda f: Wishart(f.df, f.scale),
}


def to_scipy(d: Distribution) -> Any:
    """The frozen `scipy.stats` distribution that equals `d`. It needs the extra `scipy`.

    SciPy takes a batch only of its scalar families, so index any other first.

    >>> float(pj.interop.to_scipy(pj.Gamma(3.0, 2.0)).mean())
    1.5
    """
    stats, name = extra("scipy.stats", "scipy"), type(d).__name__
    if type(d) not in _TO_SCIPY or (isinstance(d, Histogram) and d.event_shape):
        raise TypeError(f"SciPy has no distribution that equals this {name}")
    if is_traced(d):
        raise TypeError("SciPy cannot hold a traced distribution; return it from jit or vmap first")
    if d.batch_shape and (d.event_shape or isinstance(d, Categorical | Histogram)):
        raise ValueError(f"SciPy holds one {name} at a time, but the batch is {d.batch_shape}")
    stored = {key: np.array(x, float) for key, x in d._shown().items()}
    return _TO_SCIPY[type(d)](stats, SimpleNamespace(**stored))


def _from_scalar(frozen: Any) -> Distribution:
    family, make = frozen.dist, _FROM_SCALARS[frozen.dist.name]
    names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    defaults = {"loc": 0, "scale": 1}
    given = defaults | dict(zip(names, frozen.args, strict=False)) | frozen.kwds
    given = {key: np.asarray(x, float) for key, x in given.items()}
    taken = inspect.signature(make).parameters
    for key in defaults.keys() - taken:
        rule = f"{defaults[key]}, as prmljax's {family.name} has no {key}"
        require(key, rule, given[key] == defaults[key], given[key])
    batch = np.broadcast_shapes(*(x.shape for x in given.values()))
    with np.errstate(divide="ignore"):
        return make(**{key: given[key] for key in taken}).broadcast_to(batch)


def from_scipy(frozen: Any) -> Distribution:
    """The distribution that equals a frozen one, such as `scipy.stats.gamma(3, scale=0.5)`.

    A `loc` or `scale` that the family has no room for raises `ValueError`.

    >>> from scipy import stats
    >>> pj.interop.from_scipy(stats.gamma(3, scale=0.5))
    Gamma(concentration=3., rate=2.)
    """
    stats, family = extra("scipy.stats", "scipy"), getattr(frozen, "dist", None)
    name = getattr(family, "name", type(frozen).__name__.removesuffix("_frozen"))
    if name in _FROM_SCALARS and type(family) is type(getattr(stats, name)):
        return _from_scalar(frozen)
    if name in _FROM_ARRAYS:
        return _FROM_ARRAYS[name](frozen)
    raise TypeError(
        f"from_scipy has no family for {name}; it takes a frozen distribution, as in "
        f"`stats.norm(0, 1)`, of {', '.join(sorted(_FROM_SCALARS | _FROM_ARRAYS))}"
    )
