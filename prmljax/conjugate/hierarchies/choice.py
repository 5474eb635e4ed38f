"""Choose the hierarchy that pools a model."""

from typing import Any

from prmljax.conjugate.hierarchies.base import Hierarchy
from prmljax.conjugate.hierarchies.counts import ChanceHierarchy, RateHierarchy
from prmljax.conjugate.hierarchies.general import GeneralHierarchy
from prmljax.conjugate.hierarchies.known_noise import KnownNoiseHierarchy
from prmljax.conjugate.hierarchies.unknown_noise import MeanHierarchy, RegressionHierarchy
from prmljax.conjugate.multivariate_mean import MultivariateNormalMeanModel
from prmljax.conjugate.multivariate_normal import MultivariateNormalModel
from prmljax.conjugate.normal import NormalModel
from prmljax.conjugate.regression import LinearRegressionModel
from prmljax.conjugate.state import family_of
from prmljax.distributions.continuous.beta import Beta
from prmljax.distributions.continuous.gamma import Gamma
from prmljax.distributions.continuous.inverse_gamma import InverseGamma
from prmljax.distributions.continuous.normal import Normal
from prmljax.distributions.multivariate.dirichlet import Dirichlet

_BY_MODEL_OR_PRIOR: dict[type, type[Hierarchy]] = {
    Beta: ChanceHierarchy,
    Dirichlet: ChanceHierarchy,
    Gamma: RateHierarchy,
    InverseGamma: RateHierarchy,
    Normal: KnownNoiseHierarchy,
    MultivariateNormalMeanModel: KnownNoiseHierarchy,
    NormalModel: MeanHierarchy,
    MultivariateNormalModel: MeanHierarchy,
    LinearRegressionModel: RegressionHierarchy,
}


def hierarchy_of(model: Any) -> type[Hierarchy]:
    """Return the hierarchy of this model or of its prior's family, or else the general one."""
    by_prior = _BY_MODEL_OR_PRIOR.get(family_of(model._prior), GeneralHierarchy)
    return _BY_MODEL_OR_PRIOR.get(type(model), by_prior)
