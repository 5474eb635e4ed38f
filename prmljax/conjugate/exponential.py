"""The model of an exponential rate under a Gamma prior."""

from typing import Any, ClassVar, Self, final

import numpy as np
from jax import Array

from prmljax.conjugate.evidence import relative_gamma_moment
from prmljax.conjugate.expectations import ExpectedExponential, expected_at
from prmljax.conjugate.mixed import per_component
from prmljax.conjugate.one_parameter import OneParameterModel
from prmljax.conjugate.state import saved_total
from prmljax.conjugate.updates import plus_row
from prmljax.core.batched import guarded
from prmljax.core.registry import register
from prmljax.data.constraints import binary, nonnegative
from prmljax.data.inputs import Arrays, Numbers
from prmljax.data.pytree import assemble, replace
from prmljax.data.rows import Schema
from prmljax.data.statistics import CensoredDurations, Durations
from prmljax.distributions.continuous.exponential import Exponential
from prmljax.distributions.continuous.gamma import Gamma
from prmljax.distributions.continuous.lomax import Lomax
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import divide, nan_unless, sqrt
from prmljax.numerics.special.evidence import log_gamma_moment

_CENSORED_PARTS = "censored", "censored_error"


@register("ExponentialModel")
@final
class ExponentialModel(OneParameterModel[Gamma, Durations]):
    """Waiting times, with a Gamma prior on their rate.

    After n waits that ended, the posterior is Gam(a + n, b + Σx), where the sum includes those that
    are `censored`.

    Args:
        prior: A `Gamma`, or a `Mixture` of them. `noninformative()` has the improper Gam(0, 0).

    >>> pj.ExponentialModel(pj.Gamma(1.0, 1.0)).update([0.5, 2.0]).predictive()
    Lomax(concentration=3., scale=3.5)
    """

    _prior_types: ClassVar = (Gamma,)
    _unknown: ClassVar = "rate"
    _stats_type: ClassVar = Durations
    _schema: ClassVar = Schema(
        (("x", nonnegative),), optional=Schema((("x", nonnegative), ("censored", binary)))
    )

    def __init__(self, prior: Gamma | Mixture) -> None:
        self._start(prior)

    @classmethod
    def noninformative(cls) -> Self:
        """Return the model under the improper prior 1 / rate, which is Gamma(0, 0)."""
        return cls(Gamma(1, 1))._with_improper(concentration=0, rate=0)

    def update(
        self,
        x: Numbers,
        *,
        censored: Numbers = None,
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
    ) -> Self:
        """Return the model after these rows. `censored` is true where a wait had not ended by `x`.

        Such a row adds its time to the posterior's rate, and nothing to its concentration.
        `count` includes it.

        >>> pj.ExponentialModel.noninformative().update([1, 2, 5], censored=[0, 0, 1]).posterior()
        Gamma(concentration=2., rate=8.)
        """
        columns = self._columns({"x": x, "censored": censored})
        new = self._update(columns, weights, groups, num_groups, missing)
        return new if censored is None else replace(new, _stats=new._stats.censorable())

    def observe(
        self, x: Numbers, *, censored: Numbers = None, weight: Numbers = 1, missing: str = "raise"
    ) -> Self:
        """Return the model after one observation of each member.

        A model gains a statistic when it is first given `censored`. So as the carry of a `scan`
        that gives it, start from `model.update([], censored=[])`.
        """
        return plus_row(self, self._columns({"x": x, "censored": censored}), weight, missing)

    def _columns(self, arguments: dict[str, Any]) -> tuple:
        x, censored = arguments["x"], arguments.get("censored")
        return (x,) if censored is None else (x, censored)

    def _saved_parts(self) -> dict[str, Any]:
        """Leave out the weight of the censored rows if there are none."""
        parts = super()._saved_parts()
        if np.asarray(parts.get("censored", 0)).any():
            return parts
        return {name: x for name, x in parts.items() if name not in _CENSORED_PARTS}

    @classmethod
    def _from_saved(cls, parts: dict[str, Any]) -> Self:
        model = super()._from_saved({k: x for k, x in parts.items() if k not in _CENSORED_PARTS})
        if not parts.keys() & _CENSORED_PARTS:
            return model
        stats, censored = model._stats, saved_total(parts, "censored", model.count)
        return replace(model, _stats=CensoredDurations(stats.count, stats.total, censored))

    @per_component
    @guarded
    def predictive(self) -> Lomax:
        """Return the distribution of the next waiting time."""
        gamma = self.posterior()
        return assemble(Lomax, concentration=gamma.concentration, scale=gamma.rate)

    @guarded
    def mle(self) -> Exponential:
        events, total = self._counts()
        return assemble(Exponential, rate=nan_unless(events > 0, divide(events, total)))

    def _counts(self) -> tuple[Array, Array]:
        return self._stats.events, self._stats.total.value

    def _posterior(self) -> Gamma:
        (events, total), prior = self._counts(), self._prior
        return assemble(Gamma, concentration=prior.concentration + events, rate=prior.rate + total)

    def _log_evidence(self) -> Array:
        a, b = self._prior.concentration, self._prior.rate
        return log_gamma_moment(a, b, *self._counts())

    def _prior_spread(self) -> Array:
        return self._prior.rate

    def _relative_evidence(self) -> Array:
        return relative_gamma_moment(self._prior.concentration, self._prior.rate, *self._counts())

    @per_component
    def expected_log_likelihood(self, x: Numbers, *, censored: Numbers = None) -> Array:
        """Return E[ln p(x | θ)] under the posterior, or where `censored`, E[ln P(X > x | θ)]."""
        return expected_at(self, self._columns({"x": x, "censored": censored}))

    def _expectation(self) -> ExpectedExponential:
        gamma = self.posterior()
        return ExpectedExponential.of(gamma.concentration, gamma.rate)

    def _coordinates(self, *columns: Array) -> Arrays:
        # The fourth root of a wait is nearly Gaussian, and unlike its logarithm is finite at 0.
        return (sqrt(sqrt(columns[0])),)

    def _halving_count(self, posterior: Gamma) -> Array:
        return posterior.concentration + 1
