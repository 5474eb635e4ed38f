"""The Dirichlet-multinomial distribution."""

from typing import ClassVar, final

import jax
from jax import Array

from prmljax.core.batched import guarded, parameter
from prmljax.core.constraints import Composition, count, positive_vector
from prmljax.core.estimation import Estimate, Frozen
from prmljax.core.inputs import Numbers, Shape
from prmljax.core.rows import Rows
from prmljax.distributions import polya
from prmljax.distributions.dirichlet import require_two_classes
from prmljax.distributions.totals import CLASSES, Totalled
from prmljax.numerics.elementary import (
    divide,
    trailing,
)
from prmljax.numerics.evidence import dirichlet_penalty
from prmljax.numerics.simplex import (
    choice_covariance,
    dirichlet_draw,
    multinomial_draw,
    multinomial_log_peak,
    others,
    shares,
)


@final
class DirichletMultinomial(Totalled):
    """A multinomial of `total_count` trials whose chances are a Dirichlet (PRML 2.2.1).

    >>> pj.DirichletMultinomial(8, [1.0, 3.0]).mean
    Array([2., 6.], dtype=float32)
    """

    total_count: Array = parameter(count)
    concentration: Array = parameter(positive_vector)
    _rank: ClassVar = 1
    _schema: ClassVar = CLASSES
    _limit: ClassVar = polya.LIMIT

    def __init__(self, total_count: Numbers, concentration: Numbers) -> None:
        self._store(total_count=total_count, concentration=concentration)
        require_two_classes(self.concentration)

    @property
    def support(self) -> Composition:
        return Composition(self.total_count)

    @property
    def event_shape(self) -> Shape:
        return self.concentration.shape[-1:]

    def _dispersion(self) -> Array:
        """The covariance over that of one trial."""
        n, total = self.total_count, self.concentration.sum(-1)
        return n * divide(total + n, total + 1)

    @property
    @guarded
    def mean(self) -> Array:
        return self.total_count[..., None] * shares(self.concentration)

    @property
    @guarded
    def variance(self) -> Array:
        probs = shares(self.concentration)
        return self._dispersion()[..., None] * probs * others(probs)

    @property
    @guarded
    def covariance(self) -> Array:
        return trailing(self._dispersion(), 2) * choice_covariance(shares(self.concentration))

    def _log_prob(self, x: Array) -> Array:
        return multinomial_log_peak(x) - dirichlet_penalty(self.concentration, x)

    def _sample(self, key: Array) -> Array:
        first, second = jax.random.split(key)
        probs = dirichlet_draw(first, jax.lax.stop_gradient(self.concentration))
        return multinomial_draw(second, self.total_count, probs)

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        found = polya.best_concentration(polya.many_classes, rows, ())
        return found._replace(value=self._replace(concentration=found.value))
