"""The classes that a file may hold, and the names that their parts go by there.

These names are the format, so none is ever changed or removed, whatever becomes of the fields.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from prmljax.conjugate.bernoulli import BernoulliModel, BinomialModel
from prmljax.conjugate.categorical import CategoricalModel, MultinomialModel
from prmljax.conjugate.exponential import ExponentialModel
from prmljax.conjugate.general import ConjugatePrior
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
from prmljax.distributions.bernoulli import Bernoulli
from prmljax.distributions.beta import Beta
from prmljax.distributions.beta_binomial import BetaBinomial
from prmljax.distributions.binomial import Binomial
from prmljax.distributions.categorical import Categorical
from prmljax.distributions.dirichlet import Dirichlet
from prmljax.distributions.dirichlet_multinomial import DirichletMultinomial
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
from prmljax.nonparametric.classifier import KNNClassifier
from prmljax.nonparametric.histogram import Histogram
from prmljax.nonparametric.kernel_density import KernelDensity
from prmljax.nonparametric.neighbors import KNNDensity
from prmljax.numerics.compensated import Total
from prmljax.numerics.matrices import identity_like


class Plain(NamedTuple):
    """A class that is stored as the keywords of its constructor."""

    cls: Any
    keywords: str

    @property
    def names(self) -> list[str]:
        return self.keywords.split()

    def parts(self, obj: Any) -> dict[str, Any]:
        """A private field of the keyword's name holds what was given, or None if nothing was."""
        fields = obj._fields()
        found = {k: fields[f"_{k}"] if f"_{k}" in fields else getattr(obj, k) for k in self.names}
        return {name: part for name, part in found.items() if part is not None}

    def build(self, parts: dict[str, Any]) -> Any:
        return self.cls(**parts)


class Points(Plain):
    """A class whose constructor takes one member, so that a batch is built by `vmap`."""

    @property
    def names(self) -> list[str]:
        return [*super().names, "batch_ndim"]

    def parts(self, obj: Any) -> dict[str, Any]:
        return Plain(*self).parts(obj) | {"batch_ndim": len(obj.batch_shape)}

    def build(self, parts: dict[str, Any]) -> Any:
        static = {k: x for k, x in parts.items() if isinstance(x, int)}
        arrays = {k: x for k, x in parts.items() if k not in static}
        depth = static.pop("batch_ndim")
        if not 0 <= depth < arrays["data"].ndim:
            raise ValueError(f"batch_ndim is {depth}, but data has shape {arrays['data'].shape}")
        make: Any = partial(self.cls, **static)
        for _ in range(depth):
            make = jax.vmap(make)
        return make(**arrays)


class Model(NamedTuple):
    """A conjugate model: its prior, its known parameter if it has one, and its statistics."""

    cls: Any
    statistics: str
    known: str = ""

    @property
    def names(self) -> list[str]:
        totals = [name + end for name in self.statistics.split() for end in ("", "_error")]
        return ["prior", *self.known.split(), *totals]

    def parts(self, model: Any) -> dict[str, Any]:
        known = [getattr(model, field) for field in model._constraints()]
        totals = [x for name in self.statistics.split() for x in getattr(model._stats, name)]
        prior = "noninformative" if model._improper else model.prior
        return dict(zip(self.names, [prior, *known, *totals], strict=True))

    def _without_data(self, parts: dict[str, Any]) -> Any:
        known = {name: parts[name] for name in self.known.split()}
        # The constructor takes a covariance, and forming that would round the factor.
        if (factor := known.pop("scale_tril", None)) is not None:
            known["covariance"] = jnp.broadcast_to(identity_like(factor), factor.shape)
        if parts["prior"] != "noninformative":
            model = self.cls(parts["prior"], **known)
        elif self.cls is MultivariateNormalModel:
            model = self.cls.noninformative(dim=parts["mean"].shape[-1])
        else:
            model = self.cls.noninformative(**known)
        return model if factor is None else model._replace(_factor=factor)

    def build(self, parts: dict[str, Any]) -> Any:
        count = parts["count"]
        model = self._without_data(parts)._astype(count.dtype).broadcast_to(count.shape)
        totals = {k: Total(parts[k], parts[f"{k}_error"]) for k in self.statistics.split()}
        for name, total in totals.items():
            wanted = getattr(model._stats, name).value
            if any((x.shape, x.dtype) != (wanted.shape, wanted.dtype) for x in total):
                raise ValueError(f"{name} must be {wanted.dtype} of shape {wanted.shape}")
        return model._replace(_stats=model._stats._of(**totals))


_MOMENTS = "count mean scatter"
_ENTRIES: list[Plain | Model] = [
    Plain(Bernoulli, "probs logits"),
    Plain(Beta, "alpha beta"),
    Plain(BetaBinomial, "total_count alpha beta"),
    Plain(Binomial, "total_count probs logits"),
    Plain(Categorical, "probs logits"),
    Plain(ConjugatePrior, "family chi nu"),
    Plain(Dirichlet, "concentration"),
    Plain(DirichletMultinomial, "total_count concentration"),
    Plain(Exponential, "rate"),
    Plain(Gamma, "concentration rate"),
    Plain(Histogram, "edges weights"),
    Plain(Independent, "base ndims"),
    Plain(InverseGamma, "concentration scale"),
    Plain(InverseWishart, "df scale_tril"),
    Plain(KernelDensity, "data bandwidth kernel weights"),
    Plain(LinearGaussian, "matrix offset scale_tril"),
    Plain(Lomax, "concentration scale"),
    Plain(Mixture, "weights components"),
    Plain(Multinomial, "total_count probs logits"),
    Plain(MultivariateNormal, "loc scale_tril"),
    Plain(MultivariateStudentT, "df loc scale_tril"),
    Plain(NegativeBinomial, "concentration rate"),
    Plain(Normal, "loc scale"),
    Plain(NormalGamma, "loc count concentration rate"),
    Plain(NormalInverseWishart, "loc count df scale_tril"),
    Plain(NormalWishart, "loc count df scale_tril"),
    Plain(Poisson, "rate"),
    Plain(StudentT, "df loc scale"),
    Plain(VonMises, "loc concentration"),
    Plain(Wishart, "df scale_tril"),
    Points(KNNClassifier, "data labels k num_classes"),
    Points(KNNDensity, "data k"),
    Model(BernoulliModel, "count successes failures"),
    Model(BinomialModel, "count successes failures log_likelihood"),
    Model(CategoricalModel, "count counts"),
    Model(ExponentialModel, "count total"),
    Model(MultinomialModel, "count counts log_likelihood"),
    Model(MultivariateNormalCovarianceModel, _MOMENTS, known="loc"),
    Model(MultivariateNormalMeanModel, _MOMENTS, known="scale_tril"),
    Model(MultivariateNormalModel, _MOMENTS),
    Model(MultivariateNormalPrecisionModel, _MOMENTS, known="loc"),
    Model(NormalMeanModel, _MOMENTS, known="scale"),
    Model(NormalModel, _MOMENTS),
    Model(NormalPrecisionModel, _MOMENTS, known="loc"),
    Model(NormalVarianceModel, _MOMENTS, known="loc"),
    Model(PoissonModel, "count events exposure log_likelihood"),
]
CATALOGUE = {entry.cls.__name__: entry for entry in _ENTRIES}
