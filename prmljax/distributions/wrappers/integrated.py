"""A user's continuous scalar, with every summary that a table shows."""

from functools import cache
from typing import Any

from jax import Array

from prmljax.core.batched import guarded
from prmljax.core.distribution import Distribution
from prmljax.core.panels import Panels
from prmljax.core.registry import is_builtin
from prmljax.core.univariate import Univariate, needs_quadrature
from prmljax.data.constraints import Interval
from prmljax.data.inputs import Shape
from prmljax.data.pytree import assemble, fields_of, replace
from prmljax.distributions.wrappers.wrapper import Wrapper
from prmljax.numerics.special.tails import Tails


class Summarized(Wrapper, Univariate):
    """`base`, with quadrature for the tails, the mean or the variance, if it lacks them."""

    @property
    def support(self) -> Interval:
        return self.base.support

    def _draw(self, key: Array, shape: Shape) -> Array:
        return self.base.sample(key, shape)

    def _log_prob(self, x: Array) -> Array:
        return self.base._log_prob(x)

    def _quantile(self, p: Array) -> Array | None:
        return self.base._quantile(p) if isinstance(self.base, Univariate) else None

    @guarded
    def _moments(self) -> tuple[Array, Array]:
        """Return the mean and the variance, which share their panels if both are integrated."""
        base, kind = self.base, type(self.base)
        integrated = cache(lambda: Panels.of(base).moments())
        mean = integrated()[0] if kind.mean is Distribution.mean else base.mean
        if kind.variance is not Distribution.variance:
            return mean, base.variance
        return mean, integrated()[1] if kind.std is Distribution.std else base.std**2

    @property
    def mean(self) -> Array:
        return self._moments()[0]

    @property
    def variance(self) -> Array:
        return self._moments()[1]


class _SummarizedWithCdf(Summarized):
    """A `Summarized` for a `base` that has its own cdf."""

    def _tails(self, x: Array) -> Tails:
        return self.base._tails(x)


def with_summaries(d: Any) -> Any:
    """Give a user's continuous scalar, or a mixture of such, a mean, a variance and quantiles.

    Anything else is returned as it is.
    """
    if is_builtin(type(d)):
        parts = fields_of(d).get("components")
        return d if parts is None else replace(d, components=with_summaries(parts))
    if d.event_shape != () or d.support.integer:
        return d
    has_cdf = isinstance(d, Univariate) and not needs_quadrature(d)
    return assemble(_SummarizedWithCdf if has_cdf else Summarized, base=d)
