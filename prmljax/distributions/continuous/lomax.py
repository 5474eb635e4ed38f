"""The Lomax distribution."""

from typing import Any, ClassVar, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.censoring import Events, by_event
from prmljax.core.estimation import Estimate, at_limit, if_finite
from prmljax.core.registry import register
from prmljax.core.univariate import Univariate
from prmljax.data.averages import Range, means, solve_score
from prmljax.data.constraints import nonnegative, positive
from prmljax.data.inputs import Arrays, Frozen, Numbers
from prmljax.data.pytree import assemble, fields_of
from prmljax.data.rows import Rows
from prmljax.distributions.continuous.inverse_gamma import InverseGamma
from prmljax.numerics.elementary import divide, log_growth, log_ratio, share, times_exp
from prmljax.numerics.random.samplers import exponential_draw, keep_positive
from prmljax.numerics.special.quantiles import log_levels
from prmljax.numerics.special.saddle import deviance
from prmljax.numerics.special.tails import Tails


@register("Lomax")
@final
class Lomax(Univariate):
    """The wait for an event whose rate is an unknown Gam(a, b).

    P(X > x) = (1 + x / b)⁻ᵃ. It is the predictive of `ExponentialModel`.

    Args:
        concentration: a > 0. The smaller it is, the heavier the tail.
        scale: b > 0.

    >>> pj.Lomax(3.0, 4.0).mean
    Array(2., dtype=float32)
    """

    concentration: Array = parameter(positive)
    scale: Array = parameter(positive)
    support = nonnegative
    _limits: ClassVar = (
        at_limit("the tail is no heavier than an exponential's"),
        at_limit("rows of 0 draw the scale to 0"),
    )
    _from_scipy: ClassVar = {"lomax": lambda c, scale: Lomax(c, scale)}
    _strengths: ClassVar = ({"concentration": 1, "scale": 1},)

    def __init__(self, concentration: Numbers, scale: Numbers) -> None:
        self._store(concentration=concentration, scale=scale)

    def _mixing(self) -> InverseGamma:
        """Return the distribution of the mean of the exponential that x is drawn from."""
        return assemble(InverseGamma, **fields_of(self))

    def _at_cumulative_hazard(self, hazard: Array) -> Array:
        """Return the x at which −ln P(X > x) is `hazard`."""
        t = divide(hazard, self.concentration)
        return -times_exp(self.scale, t) * jnp.expm1(-t)

    def _sample(self, key: Array) -> Array:
        return keep_positive(self._at_cumulative_hazard(exponential_draw(key, self.scale)))

    def _log_prob(self, x: Array) -> Array:
        a = self.concentration
        return log_ratio(a, self.scale) - (a + 1) * log_growth(self.scale, x)

    def _tails(self, x: Array) -> Tails:
        return Tails(-self.concentration * log_growth(self.scale, x), jnp.array(False))

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        return self._at_cumulative_hazard(-log_levels(p, q)[1])

    @guarded
    def entropy(self) -> Array:
        return 1 + divide(1.0, self.concentration) + log_ratio(self.scale, self.concentration)

    @property
    @guarded
    def mean(self) -> Array:
        return self._mixing().mean

    @property
    @guarded
    def variance(self) -> Array:
        return self.std**2

    @property
    @guarded
    def std(self) -> Array:
        return self._mixing().std * jnp.sqrt(self.concentration)

    @property
    @guarded
    def mode(self) -> Array:
        return jnp.zeros_like(self.scale)

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        return self._maximize(rows, frozen, jnp.ones_like(self.scale))

    def _estimate_censored(self, rows: Rows, frozen: Frozen, events: Events) -> Estimate:
        return self._maximize(rows, frozen, events.share)

    def _maximize(self, rows: Rows, frozen: Frozen, event_share: Array) -> Estimate:
        """Solve the score equation for the scale b. The best a given b has a closed form."""
        count, (mean,) = means(rows, lambda x, *_: (x,))
        scale, flags = self.scale, list[Array]()
        floats = jnp.finfo(mean.dtype)
        top = jnp.minimum(divide(mean, event_share), floats.max)  # a search needs a last point
        within = Range(jnp.maximum(mean * 1e-35, floats.tiny), top)
        if "scale" not in frozen and "concentration" in frozen:
            a, start = self.concentration, top * self.concentration
            within = within._replace(scale=top + start)
            term = by_event(rows, _score_at_concentration)
            scale, *flags = solve_score(rows, term, jnp.positive, start, within, (event_share, a))
        elif "scale" not in frozen:
            # No maximum lies far under the harmonic mean of the positive events.
            term = by_event(rows, lambda x, event: (share(jnp.where(x > 0, event, 0), x),))
            start = 0.01 * event_share / means(rows, term)[1][0]
            term = _profile_terms if len(rows.columns) == 1 else _censored_profile_terms
            table = () if len(rows.columns) == 1 else (event_share,)
            scale, *flags = solve_score(
                rows, term, _score_ratio, start, within, table, _profile_loss
            )
        (hazard,) = means(rows, lambda x, *rest: (log_growth(rest[-1], x),), scale)[1]
        value = from_params(type(self), concentration=divide(event_share, hazard), scale=scale)
        return Estimate(value, if_finite(count, mean), *flags)

    def _to_scipy(self, stats: Any) -> Any:
        return stats.lomax(self.concentration, scale=self.scale)


def _score_at_concentration(
    x: Array, event: Array, event_share: Array, a: Array, scale: Array
) -> Arrays:
    """Return a row's term, whose mean is 1 at the best scale for a known a."""
    return (divide(a + event, event_share) * divide(x, x + scale),)


def _profile_terms(x: Array, scale: Array) -> Arrays:
    """Return y = x / (x + b), h = −ln(1 − y) and h − y. At the maximum, ȳ h̄ = mean(h − y)."""
    y, hazard = divide(x, x + scale), log_growth(scale, x)
    return y, hazard, deviance(jnp.ones_like(y), divide(scale, x + scale), -y, -hazard)


def _censored_profile_terms(x: Array, censored: Array, event_share: Array, scale: Array) -> Arrays:
    """Return `_profile_terms` with y averaged over the events alone; and h averaged likewise."""
    (y, hazard, excess), event = _profile_terms(x, scale), divide(1 - censored, event_share)
    return event * y, hazard, excess, event * hazard


def _score_ratio(y: Array, hazard: Array, excess: Array, *_: Array) -> Array:
    return y * divide(hazard, excess)


def _profile_loss(
    scale: Array, y: Array, hazard: Array, excess: Array, event_hazard: Array | None = None
) -> Array:
    """Return minus the log-likelihood for each event at the best a, less a constant."""
    return jnp.log(scale * hazard) + (hazard if event_hazard is None else event_hazard)
