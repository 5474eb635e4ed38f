"""The Beta distribution."""

from typing import Any, ClassVar, Self, final

import jax.numpy as jnp
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.bregman import BregmanFamily, MomentMatching
from prmljax.core.divergence import closed_form, register_kl
from prmljax.core.estimation import schema_of
from prmljax.core.link_scale import LinkScale
from prmljax.core.registry import register
from prmljax.core.univariate import Univariate
from prmljax.data.constraints import Interval, positive, unit_interval
from prmljax.data.inputs import Arrays, Frozen, Numbers
from prmljax.distributions.continuous.link_scales import BetaLogit
from prmljax.distributions.continuous.uniform import Uniform
from prmljax.numerics.elementary import divide, share
from prmljax.numerics.random.samplers import below_one, beta_draw, keep_positive
from prmljax.numerics.special.log_densities import beta_log_prob
from prmljax.numerics.special.quantiles import beta_offset, beta_point
from prmljax.numerics.special.saddle import (
    beta_log_normalizer,
    digamma,
    digamma_diff,
    digamma_diff_excess,
    equal_mean_gamma_kl,
    gamma_entropy,
    split_deviance,
)
from prmljax.numerics.special.shapes import (
    concentration_from_logs,
    log_gap,
    mean_log_and_slack,
    shape_from_digamma_diff,
)
from prmljax.numerics.special.tails import Tails, beta_tails


@register("Beta")
@final
class Beta(Univariate, BregmanFamily):
    """A distribution over a chance or a share, between 0 and 1.

    Beta(x | a, b) ∝ xᵃ⁻¹ (1 − x)ᵇ⁻¹ (PRML 2.13), with η = (a, b) and u(x) = (ln x, ln(1 − x)).

    Args:
        alpha: a > 0. As a prior, it acts as a number of earlier successes.
        beta: b > 0, which acts as a number of earlier failures.

    >>> pj.Beta(2.0, 6.0).mean
    Array(0.25, dtype=float32)
    """

    alpha: Array = parameter(positive)
    beta: Array = parameter(positive)
    support = unit_interval
    _schema: ClassVar = schema_of(Interval(0, 1))
    _example: ClassVar = 0.7, 40.0
    _vague: ClassVar = {"alpha": 0.5, "beta": 0.5}
    _from_scipy: ClassVar = {"beta": lambda a, b: Beta(a, b)}
    _strengths: ClassVar = ({"alpha": 1, "beta": 1},)

    def __init__(self, alpha: Numbers, beta: Numbers) -> None:
        self._store(alpha=alpha, beta=beta)

    def _shares(self) -> tuple[Array, Array]:
        """Return E[x] and E[1 − x], each to full relative precision."""
        total = self.alpha + self.beta
        return divide(self.alpha, total), divide(self.beta, total)

    def _sample(self, key: Array) -> Array:
        return below_one(keep_positive(beta_draw(key, self.alpha, self.beta)[0]))

    def _log_prob(self, x: Array) -> Array:
        return beta_log_prob(self.alpha, self.beta, x)

    def _tails(self, x: Array) -> Tails:
        return beta_tails(self.alpha, self.beta, x, 1 - x)

    def _inverse_tails(self, p: Array, q: Array) -> Array:
        return beta_point(self.alpha, self.beta, beta_offset(self.alpha, self.beta, p, q))[0]

    @property
    def _link_scale(self) -> LinkScale:
        return BetaLogit(self)

    @guarded
    def entropy(self) -> Array:
        a, b = self.alpha, self.beta
        return gamma_entropy(a) + gamma_entropy(b) - gamma_entropy(a + b) - digamma(a + b)

    def _kl(self, other: Self) -> Array:
        a, b, c, d = self.alpha, self.beta, other.alpha, other.beta
        each = equal_mean_gamma_kl(a, c) + equal_mean_gamma_kl(b, d)
        return each - equal_mean_gamma_kl(a + b, c + d) + split_deviance(c, d, *self._shares())

    @property
    @guarded
    def mean(self) -> Array:
        return self._shares()[0]

    @property
    @guarded
    def variance(self) -> Array:
        p, q = self._shares()
        return divide(p * q, self.alpha + self.beta + 1)

    @property
    @guarded
    def mode(self) -> Array:
        """NaN where the density is flat, or infinite at both ends."""
        a, b = self.alpha - 1, self.beta - 1
        up, down = jnp.where(a > 0, a, 0), jnp.where(b > 0, b, 0)
        end = jnp.where((a < 0) == (b < 0), jnp.nan, jnp.where(a < 0, 0.0, 1.0))
        return jnp.where(up + down > 0, share(up, up + down), end)

    def _natural(self) -> Arrays:
        return self.alpha, self.beta

    def _from_natural(self, a: Array, b: Array) -> Self:
        return from_params(type(self), alpha=a, beta=b)

    def _stats(self, x: Array) -> Arrays:
        return jnp.log(x), jnp.log1p(-x)

    def _log_base(self, x: Array) -> Array:
        return -jnp.log(x) - jnp.log1p(-x)

    def _log_normalizer(self, a: Array, b: Array) -> Array:
        return beta_log_normalizer(a, b)

    def _expected_stats(self) -> Arrays:
        return -digamma_diff(self.alpha, self.beta), -digamma_diff(self.beta, self.alpha)

    def _from_mean(self, *mean_logs: Array) -> Self:
        shapes = concentration_from_logs(jnp.stack(mean_logs, -1))
        return self._from_natural(*jnp.unstack(shapes, axis=-1))

    @property
    def _matching(self) -> MomentMatching:
        return _Matching(self)

    def _to_scipy(self, stats: Any) -> Any:
        return stats.beta(self.alpha, self.beta)


class _Matching(MomentMatching[Beta]):
    """The centre is the mean of (x, 1 − x), and the spread ln(mean) − mean(ln) of each."""

    @staticmethod
    def point(x: Array, *known: Any) -> Arrays:
        return x, 1 - x

    @staticmethod
    def divergence(point: Arrays, centre: Arrays) -> Arrays:
        return tuple(map(log_gap, point, centre))

    def summarize(self, *mu: Array) -> tuple[Arrays, Arrays]:
        centre = self.d._shares()  # any would do, as `solve` reads only ln centre − spread
        return centre, tuple(jnp.log(c) - x for c, x in zip(centre, mu, strict=True))

    def expected(self) -> tuple[Arrays, Arrays]:
        a, b = self.d.alpha, self.d.beta
        return self.d._shares(), (digamma_diff_excess(a, b), digamma_diff_excess(b, a))

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> Beta:
        a, b = self.d.alpha, self.d.beta
        logs, slack = mean_log_and_slack(jnp.stack(centre, -1), jnp.stack(spread, -1))
        if "alpha" in frozen:
            b = shape_from_digamma_diff(-logs[..., 1], a)
        elif "beta" in frozen:
            a = shape_from_digamma_diff(-logs[..., 0], b)
        else:
            a, b = jnp.unstack(concentration_from_logs(logs, slack), axis=-1)
        return self.d._from_natural(a, b)


@register_kl(Beta, Uniform)
@closed_form
def _to_uniform(p: Beta, q: Uniform) -> Array:
    one, covered = jnp.ones_like(p.alpha), (q.low <= 0) & (q.high >= 1)
    value = p._kl(p._from_natural(one, one)) + jnp.log1p(jnp.where(covered, q.high - 1 - q.low, 0))
    return jnp.where(covered, value, jnp.inf)
