"""Differentiable probability on JAX that is right in float32."""

from prmljax.conjugate.bernoulli import BernoulliModel, BinomialModel
from prmljax.conjugate.model import ConjugateModel
from prmljax.conjugate.normal import (
    NormalMeanModel,
    NormalModel,
    NormalPrecisionModel,
    NormalVarianceModel,
)
from prmljax.conjugate.poisson import PoissonModel
from prmljax.core.distribution import Distribution, kl_divergence
from prmljax.core.exponential_family import ExponentialFamily
from prmljax.distributions.bernoulli import Bernoulli
from prmljax.distributions.beta import Beta
from prmljax.distributions.beta_binomial import BetaBinomial
from prmljax.distributions.binomial import Binomial
from prmljax.distributions.gamma import Gamma
from prmljax.distributions.inverse_gamma import InverseGamma
from prmljax.distributions.negative_binomial import NegativeBinomial
from prmljax.distributions.normal import Normal
from prmljax.distributions.normal_gamma import NormalGamma
from prmljax.distributions.poisson import Poisson
from prmljax.distributions.student_t import StudentT

__all__ = [
    "Bernoulli",
    "BernoulliModel",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "BinomialModel",
    "ConjugateModel",
    "Distribution",
    "ExponentialFamily",
    "Gamma",
    "InverseGamma",
    "NegativeBinomial",
    "Normal",
    "NormalGamma",
    "NormalMeanModel",
    "NormalModel",
    "NormalPrecisionModel",
    "NormalVarianceModel",
    "Poisson",
    "PoissonModel",
    "StudentT",
    "kl_divergence",
]
