from prmljax import (
    bijectors as bijectors,
    constraints as constraints,
    extend as extend,
    interop as interop,
    metrics as metrics,
    plot as plot,
)
from prmljax.analysis.identity import (
    IdentityReport as IdentityReport,
    check_gradient_identity as check_gradient_identity,
)
from prmljax.analysis.moments import (
    TotalVariance as TotalVariance,
    total_variance as total_variance,
)
from prmljax.analysis.priors import (
    FlatPrior as FlatPrior,
    ScalePrior as ScalePrior,
    jeffreys_log_prior as jeffreys_log_prior,
)
from prmljax.analysis.product import product as product
from prmljax.conjugate.bernoulli import (
    BernoulliModel as BernoulliModel,
    BinomialModel as BinomialModel,
)
from prmljax.conjugate.categorical import (
    CategoricalModel as CategoricalModel,
    MultinomialModel as MultinomialModel,
)
from prmljax.conjugate.exponential import ExponentialModel as ExponentialModel
from prmljax.conjugate.general import ConjugatePrior as ConjugatePrior
from prmljax.conjugate.model import ConjugateModel as ConjugateModel
from prmljax.conjugate.multivariate_mean import (
    MultivariateNormalMeanModel as MultivariateNormalMeanModel,
)
from prmljax.conjugate.multivariate_normal import (
    MultivariateNormalCovarianceModel as MultivariateNormalCovarianceModel,
    MultivariateNormalModel as MultivariateNormalModel,
    MultivariateNormalPrecisionModel as MultivariateNormalPrecisionModel,
)
from prmljax.conjugate.normal import NormalMeanModel as NormalMeanModel, NormalModel as NormalModel
from prmljax.conjugate.normal_spread import (
    NormalPrecisionModel as NormalPrecisionModel,
    NormalVarianceModel as NormalVarianceModel,
)
from prmljax.conjugate.poisson import PoissonModel as PoissonModel
from prmljax.conjugate.regression import LinearRegressionModel as LinearRegressionModel
from prmljax.core.combining import concatenate as concatenate, stack as stack, where as where
from prmljax.core.distribution import Distribution as Distribution
from prmljax.core.divergence import kl_divergence as kl_divergence
from prmljax.core.exponential_family import ExponentialFamily as ExponentialFamily
from prmljax.core.head import output_head as output_head
from prmljax.core.result import Result as Result
from prmljax.core.unconstrain import unconstrain as unconstrain
from prmljax.decisions.comparison import prob_best as prob_best, prob_greater as prob_greater
from prmljax.decisions.lift import Comparison as Comparison, compare as compare
from prmljax.decisions.loss import expected_loss as expected_loss
from prmljax.distributions.continuous.beta import Beta as Beta
from prmljax.distributions.continuous.exponential import Exponential as Exponential
from prmljax.distributions.continuous.gamma import Gamma as Gamma
from prmljax.distributions.continuous.inverse_gamma import InverseGamma as InverseGamma
from prmljax.distributions.continuous.inverse_gaussian import InverseGaussian as InverseGaussian
from prmljax.distributions.continuous.laplace import Laplace as Laplace
from prmljax.distributions.continuous.log_normal import LogNormal as LogNormal
from prmljax.distributions.continuous.lomax import Lomax as Lomax
from prmljax.distributions.continuous.normal import Normal as Normal
from prmljax.distributions.continuous.pareto import Pareto as Pareto
from prmljax.distributions.continuous.student_t import StudentT as StudentT
from prmljax.distributions.continuous.uniform import Uniform as Uniform
from prmljax.distributions.continuous.von_mises import VonMises as VonMises
from prmljax.distributions.continuous.weibull import Weibull as Weibull
from prmljax.distributions.discrete.bernoulli import Bernoulli as Bernoulli
from prmljax.distributions.discrete.beta_binomial import BetaBinomial as BetaBinomial
from prmljax.distributions.discrete.binomial import Binomial as Binomial
from prmljax.distributions.discrete.categorical import Categorical as Categorical
from prmljax.distributions.discrete.dirichlet_multinomial import (
    DirichletMultinomial as DirichletMultinomial,
)
from prmljax.distributions.discrete.geometric import Geometric as Geometric
from prmljax.distributions.discrete.multinomial import Multinomial as Multinomial
from prmljax.distributions.discrete.negative_binomial import NegativeBinomial as NegativeBinomial
from prmljax.distributions.discrete.poisson import Poisson as Poisson
from prmljax.distributions.multivariate.dirichlet import Dirichlet as Dirichlet
from prmljax.distributions.multivariate.linear_gaussian import LinearGaussian as LinearGaussian
from prmljax.distributions.multivariate.multivariate_normal import (
    MultivariateNormal as MultivariateNormal,
)
from prmljax.distributions.multivariate.multivariate_normal_gamma import (
    MultivariateNormalGamma as MultivariateNormalGamma,
)
from prmljax.distributions.multivariate.multivariate_student_t import (
    MultivariateStudentT as MultivariateStudentT,
)
from prmljax.distributions.multivariate.normal_gamma import NormalGamma as NormalGamma
from prmljax.distributions.multivariate.normal_wishart import (
    NormalInverseWishart as NormalInverseWishart,
    NormalWishart as NormalWishart,
)
from prmljax.distributions.multivariate.von_mises_fisher import VonMisesFisher as VonMisesFisher
from prmljax.distributions.multivariate.wishart import (
    InverseWishart as InverseWishart,
    Wishart as Wishart,
)
from prmljax.distributions.wrappers.hurdle import Hurdle as Hurdle
from prmljax.distributions.wrappers.independent import Independent as Independent
from prmljax.distributions.wrappers.transformed import Transformed as Transformed
from prmljax.distributions.wrappers.truncated import Truncated as Truncated
from prmljax.distributions.wrappers.zero_inflated import ZeroInflated as ZeroInflated
from prmljax.experiments.readout import experiment as experiment
from prmljax.experiments.size import experiment_size as experiment_size
from prmljax.fitting.empirical_bayes import empirical_bayes as empirical_bayes
from prmljax.fitting.minimize import maximum_likelihood as maximum_likelihood, minimize as minimize
from prmljax.fitting.natural import natural_gradient as natural_gradient
from prmljax.fitting.robbins_monro import (
    PowerSchedule as PowerSchedule,
    robbins_monro as robbins_monro,
)
from prmljax.fitting.sequential import sequential_mle as sequential_mle
from prmljax.fitting.shrinkage import adaptive_shrinkage as adaptive_shrinkage
from prmljax.fitting.shrinkage_result import Shrinkage as Shrinkage
from prmljax.fitting.variational import variational_mixture as variational_mixture
from prmljax.mixtures.em import em as em
from prmljax.mixtures.mixture import Mixture as Mixture
from prmljax.nonparametric.classifier import KNNClassifier as KNNClassifier
from prmljax.nonparametric.histogram import Histogram as Histogram
from prmljax.nonparametric.kernel_density import KernelDensity as KernelDensity
from prmljax.nonparametric.neighbors import (
    KNNDensity as KNNDensity,
    nearest_neighbors as nearest_neighbors,
)
from prmljax.pooling.pooled import Pooled as Pooled, partial_pool as partial_pool
from prmljax.sequences.changepoint_filter import ChangepointFilter as ChangepointFilter
from prmljax.sequences.changepoints import (
    Changepoints as Changepoints,
    changepoints as changepoints,
)
from prmljax.sequences.hidden_markov import HiddenMarkov as HiddenMarkov
from prmljax.storage.cache import enable_cache as enable_cache
from prmljax.storage.objects import load as load, save as save
from prmljax.streaming.stream import stream as stream
from prmljax.tables.keyed import KeyedModel as KeyedModel
