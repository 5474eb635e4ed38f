from prmljax import constraints, interop, plot
from prmljax.analysis.comparison import prob_best, prob_greater
from prmljax.analysis.identity import IdentityReport, check_gradient_identity
from prmljax.analysis.moments import TotalVariance, total_variance
from prmljax.analysis.priors import FlatPrior, ScalePrior, jeffreys_log_prior
from prmljax.conjugate.bernoulli import BernoulliModel, BinomialModel
from prmljax.conjugate.categorical import CategoricalModel, MultinomialModel
from prmljax.conjugate.exponential import ExponentialModel
from prmljax.conjugate.general import ConjugatePrior
from prmljax.conjugate.model import ConjugateModel
from prmljax.conjugate.multivariate_normal import (
    MultivariateNormalCovarianceModel,
    MultivariateNormalMeanModel,
    MultivariateNormalModel,
    MultivariateNormalPrecisionModel,
)
from prmljax.conjugate.normal import (
    NormalMeanModel,
    NormalModel,
    NormalPrecisionModel,
    NormalVarianceModel,
)
from prmljax.conjugate.poisson import PoissonModel
from prmljax.core.distribution import Distribution, kl_divergence
from prmljax.core.exponential_family import ExponentialFamily
from prmljax.core.result import Result
from prmljax.distributions.bernoulli import Bernoulli
from prmljax.distributions.beta import Beta
from prmljax.distributions.beta_binomial import BetaBinomial
from prmljax.distributions.binomial import Binomial
from prmljax.distributions.categorical import Categorical
from prmljax.distributions.dirichlet import Dirichlet
from prmljax.distributions.dirichlet_multinomial import DirichletMultinomial
from prmljax.distributions.em import em
from prmljax.distributions.exponential import Exponential
from prmljax.distributions.gamma import Gamma
from prmljax.distributions.independent import Independent
from prmljax.distributions.inverse_gamma import InverseGamma
from prmljax.distributions.linear_gaussian import LinearGaussian
from prmljax.distributions.lomax import Lomax
from prmljax.distributions.mixture import Mixture
from prmljax.distributions.multinomial import Multinomial
from prmljax.distributions.multivariate_normal import MultivariateNormal
from prmljax.distributions.multivariate_student_t import MultivariateStudentT
from prmljax.distributions.negative_binomial import NegativeBinomial
from prmljax.distributions.normal import Normal
from prmljax.distributions.normal_gamma import NormalGamma
from prmljax.distributions.normal_wishart import NormalInverseWishart, NormalWishart
from prmljax.distributions.poisson import Poisson
from prmljax.distributions.student_t import StudentT
from prmljax.distributions.von_mises import VonMises
from prmljax.distributions.wishart import InverseWishart, Wishart
from prmljax.fitting.empirical_bayes import empirical_bayes
from prmljax.fitting.minimize import maximum_likelihood, minimize, natural_gradient
from prmljax.fitting.robbins_monro import PowerSchedule, robbins_monro
from prmljax.fitting.sequential import sequential_mle
from prmljax.fitting.unconstrain import unconstrain
from prmljax.nonparametric.classifier import KNNClassifier
from prmljax.nonparametric.histogram import Histogram
from prmljax.nonparametric.kernel_density import KernelDensity
from prmljax.nonparametric.neighbors import KNNDensity, nearest_neighbors
from prmljax.runtime.cache import enable_cache
from prmljax.runtime.storage import load, save
from prmljax.runtime.stream import stream

__all__ = [
    "Bernoulli",
    "BernoulliModel",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "BinomialModel",
    "Categorical",
    "CategoricalModel",
    "ConjugateModel",
    "ConjugatePrior",
    "Dirichlet",
    "DirichletMultinomial",
    "Distribution",
    "Exponential",
    "ExponentialFamily",
    "ExponentialModel",
    "FlatPrior",
    "Gamma",
    "Histogram",
    "IdentityReport",
    "Independent",
    "InverseGamma",
    "InverseWishart",
    "KNNClassifier",
    "KNNDensity",
    "KernelDensity",
    "LinearGaussian",
    "Lomax",
    "Mixture",
    "Multinomial",
    "MultinomialModel",
    "MultivariateNormal",
    "MultivariateNormalCovarianceModel",
    "MultivariateNormalMeanModel",
    "MultivariateNormalModel",
    "MultivariateNormalPrecisionModel",
    "MultivariateStudentT",
    "NegativeBinomial",
    "Normal",
    "NormalGamma",
    "NormalInverseWishart",
    "NormalMeanModel",
    "NormalModel",
    "NormalPrecisionModel",
    "NormalVarianceModel",
    "NormalWishart",
    "Poisson",
    "PoissonModel",
    "PowerSchedule",
    "Result",
    "ScalePrior",
    "StudentT",
    "TotalVariance",
    "VonMises",
    "Wishart",
    "check_gradient_identity",
    "constraints",
    "em",
    "empirical_bayes",
    "enable_cache",
    "interop",
    "jeffreys_log_prior",
    "kl_divergence",
    "load",
    "maximum_likelihood",
    "minimize",
    "natural_gradient",
    "nearest_neighbors",
    "plot",
    "prob_best",
    "prob_greater",
    "robbins_monro",
    "save",
    "sequential_mle",
    "stream",
    "total_variance",
    "unconstrain",
]
