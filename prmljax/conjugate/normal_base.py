"""The base of the models of Gaussian scalars (PRML 2.3.6)."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from prmljax.conjugate.model import ConjugateModel
from prmljax.conjugate.state import P
from prmljax.data.constraints import nonnegative, real
from prmljax.data.inputs import Numbers, as_floats
from prmljax.data.pytree import assemble
from prmljax.data.rows import Schema
from prmljax.data.statistics import Moments, pooled_mean
from prmljax.distributions.continuous.normal import Normal
from prmljax.numerics.elementary import LOG_2PI, nan_unless, share
from prmljax.numerics.reductions.compensated import Total
from prmljax.numerics.special.evidence import log_gamma_moment


class GaussianModel(ConjugateModel[P, Moments]):
    """A model whose rows are real numbers, or summaries of samples of them."""

    _stats_type: ClassVar = Moments
    _schema: ClassVar = Schema(
        (("x", real),),
        optional=Schema((("x", real), ("sample_variance", nonnegative)), summarised=True),
    )

    def update(
        self,
        x: Numbers,
        *,
        sample_variance: Numbers = None,
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
    ) -> Self:
        """Return the model after these rows. They may be summaries, as from SQL's `GROUP BY`.

        With `sample_variance`, a row stands for `weights` observations (0, or 1 and more) that
        have the mean `x` and that variance, with the divisor n − 1. Where n is 1 the variance is
        not read, so it may be missing.

        >>> model = pj.NormalModel.noninformative()  # for the samples (1, 2, 3) and (6)
        >>> model.update([2.0, 6.0], weights=[3, 1], sample_variance=[1.0, None]).posterior()
        NormalGamma(loc=3., count=4., concentration=1.5, rate=7.)
        """
        columns = self._columns({"x": x, "sample_variance": sample_variance, "weights": weights})
        return self._update(columns, weights, groups, num_groups, missing)

    def _columns(self, arguments: dict[str, Any]) -> tuple:
        if arguments.get("sample_variance") is None:
            return (arguments["x"],)
        if arguments["weights"] is None:
            raise TypeError("sample_variance needs weights, the size of each row's sample")
        return arguments["x"], arguments["sample_variance"]

    def _pooled_mean(self, loc: Array, count: Array) -> Total:
        """Return the mean of the data together with `count` earlier rows at `loc`."""
        return pooled_mean(Total.of(loc), count, self._stats.mean, self.count)

    def _added_scatter(self, loc: Array, count: Array) -> Array:
        """Return what `count` earlier rows at `loc` add to the data's scatter."""
        n, offset = self.count, self._stats.offset_from(loc)
        # Where the prior outweighs the data, the derivative of its own share would cancel.
        part = jnp.where(count > n, 1 - share(n, count + n), share(count, count + n))
        return (offset * n) * (offset * part)

    def _fitted(self, loc: Array, scale: Array) -> Normal:
        seen = self.count > 0
        return assemble(Normal, loc=nan_unless(seen, loc), scale=nan_unless(seen, scale))

    def _spread_evidence(self, a: Array, b: Array, scatter: Array) -> Array:
        """Return the log evidence of a scatter, under a Gam(a, b) prior on the precision."""
        return log_gamma_moment(a, b, self.count / 2, scatter / 2) - self.count * (LOG_2PI / 2)


def one_like(known: Numbers, name: str) -> Array:
    """Return 1 in the dtype of a known parameter, so that a placeholder prior keeps that dtype."""
    return jnp.ones((), as_floats({name: known})[0].dtype)
