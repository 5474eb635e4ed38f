"""The Dirichlet distribution."""

from typing import Any, ClassVar, Self, final

import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.bregman import BregmanFamily, MomentMatching
from prmljax.core.registry import register
from prmljax.data.constraints import positive_vector, simplex
from prmljax.data.inputs import Arrays, Frozen, Numbers
from prmljax.data.pytree import assemble
from prmljax.data.rows import Schema
from prmljax.distributions.continuous.beta import Beta
from prmljax.numerics.elementary import divide, log, nan_unless, trailing
from prmljax.numerics.random.samplers import keep_positive
from prmljax.numerics.random.simplex import dirichlet_draw
from prmljax.numerics.special.saddle import (
    deviance,
    digamma,
    digamma_diff,
    digamma_diff_excess,
    equal_mean_gamma_kl,
    gamma_entropy,
)
from prmljax.numerics.special.shapes import concentration_from_logs, log_gap, mean_log_and_slack
from prmljax.numerics.special.simplex import (
    choice_covariance,
    dirichlet_log_normalizer,
    dirichlet_log_peak,
    others,
    shares,
)


def require_two_classes(concentration: Array) -> None:
    if concentration.shape[-1] < 2:
        raise ValueError("concentration must have at least two entries on its last axis")


@register("Dirichlet")
@final
class Dirichlet(BregmanFamily):
    """A distribution over the chances of K classes, which sum to 1.

    Dir(μ | α) ∝ ∏ₖ μₖ^(αₖ − 1) (PRML 2.38), with η = (α,) and u(x) = (ln x,).

    Args:
        concentration: α > 0, `(*batch, K)`. As a prior, it counts like earlier rows of each class.

    >>> pj.Dirichlet([1.0, 2.0, 5.0]).marginal(1)
    Beta(alpha=2., beta=6.)
    """

    concentration: Array = parameter(positive_vector)
    support = simplex
    _schema: ClassVar = Schema((("x", simplex),), ("free of zeros", lambda x: (x > 0).all(-1)))
    _example: ClassVar = ([0.7, 3.0, 40.0],)
    _vague: ClassVar = {"concentration": 0.5}
    _from_scipy: ClassVar = {"dirichlet": lambda f: Dirichlet(f.alpha)}
    _strengths: ClassVar = ({"concentration": 1},)

    def __init__(self, concentration: Numbers) -> None:
        self._store(concentration=concentration)
        require_two_classes(self.concentration)

    def _total(self) -> Array:
        return self.concentration.sum(-1)

    @guarded
    def _marginals(self) -> Beta:
        return assemble(Beta, alpha=self.concentration, beta=others(self.concentration))

    def marginal(self, k: Numbers) -> Beta:
        """The distribution of coordinate `k`. An array of indices adds its axes to the batch."""
        return self._marginals()[..., k]

    def _sample(self, key: Array) -> Array:
        return keep_positive(dirichlet_draw(key, self.concentration))

    def _log_prob(self, x: Array) -> Array:
        # Measured from the peak by deviances, as terms in ln Γ would cancel for a large α.
        a, total = self.concentration, self._total()[..., None]
        distance = deviance(a, total * x, log_m=jnp.log(total) + log(x), extra=1)
        return dirichlet_log_peak(a) - (jnp.log(shares(a)) + distance).sum(-1)

    @guarded
    def entropy(self) -> Array:
        total, dim = self._total(), self.event_shape[0] - 1
        each = gamma_entropy(self.concentration).sum(-1)
        return each - gamma_entropy(total) - dim * digamma(total)

    def _kl(self, other: Self) -> Array:
        a, c = self.concentration, other.concentration
        each = equal_mean_gamma_kl(a, c) + deviance(c, other._total()[..., None] * shares(a))
        return each.sum(-1) - equal_mean_gamma_kl(self._total(), other._total())

    @property
    @guarded
    def mean(self) -> Array:
        return shares(self.concentration)

    @property
    @guarded
    def variance(self) -> Array:
        total = self._total()[..., None]
        return divide(self.mean * divide(others(self.concentration), total), total + 1)

    @property
    @guarded
    def covariance(self) -> Array:
        return divide(choice_covariance(self.mean), trailing(self._total() + 1, 2))

    @property
    @guarded
    def mode(self) -> Array:
        """NaN unless every α is at least 1, and one is more."""
        bounded = (self.concentration >= 1).all(-1, keepdims=True)
        return nan_unless(bounded, shares(self.concentration - 1))

    def _natural(self) -> Arrays:
        return (self.concentration,)

    def _from_natural(self, eta: Array) -> Self:
        return from_params(type(self), concentration=eta)

    def _stats(self, x: Array) -> Arrays:
        return (jnp.log(x),)

    def _log_base(self, x: Array) -> Array:
        return -jnp.log(x).sum(-1)

    def _log_normalizer(self, eta: Array) -> Array:
        return dirichlet_log_normalizer(eta)

    def _expected_stats(self) -> Arrays:
        return (-digamma_diff(self.concentration, others(self.concentration)),)

    def _from_mean(self, mean_log: Array) -> Self:
        return from_params(type(self), concentration=concentration_from_logs(mean_log))

    @property
    def _matching(self) -> MomentMatching:
        return _Matching(self)

    def _scalar_marginals(self) -> tuple[Any, str]:
        return self.marginal(np.arange(self.event_shape[0])), "probability"

    def _to_scipy(self, stats: Any) -> Any:
        return stats.dirichlet(self.concentration)


class _Matching(MomentMatching[Dirichlet]):
    """Fit α from each class's mean (the centre), and ln(mean xₖ) − mean(ln xₖ) (the spread)."""

    @staticmethod
    def point(x: Array, *known: Any) -> Arrays:
        return (shares(x),)

    @staticmethod
    def divergence(point: Arrays, centre: Arrays) -> Arrays:
        return (log_gap(point[0], centre[0]),)

    def summarize(self, *mu: Array) -> tuple[Arrays, Arrays]:
        centre = self.d.mean  # any would do, as `solve` reads only ln centre − spread
        return (centre,), (jnp.log(centre) - mu[0],)

    def expected(self) -> tuple[Arrays, Arrays]:
        a = self.d.concentration
        return (self.d.mean,), (digamma_diff_excess(a, others(a)),)

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> Dirichlet:
        mean_log, slack = mean_log_and_slack(centre[0], spread[0])
        return self.d._from_natural(concentration_from_logs(mean_log, slack))
