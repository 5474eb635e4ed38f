"""The base of every conjugate model: what follows from a prior and the statistics together."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from jax import Array

from prmljax.conjugate import mixed, removal
from prmljax.conjugate.expectations import expected_at
from prmljax.conjugate.marginals import named_marginals
from prmljax.conjugate.state import P, S
from prmljax.conjugate.updatable import UpdatableModel
from prmljax.core.batched import astype, dtype_of, each_member, guarded
from prmljax.core.distribution import Distribution
from prmljax.data.inputs import Arrays, Numbers, among, common_shape, warn
from prmljax.data.pytree import replace
from prmljax.kernels import jit
from prmljax.mixtures.mixture import Mixture
from prmljax.numerics.elementary import mask_invalid, tree_where
from prmljax.numerics.reductions.sharding import sharded_alike

T = TypeVar("T")
NameMembers = Callable[[np.ndarray], str]
"""Turns a mask of the members into words for a message, such as " for 2 of 9 members"."""


class ConjugateModel(UpdatableModel[P, S]):
    """A prior and the statistics of the data so far, kept apart (PRML 2.4.2).

    So the evidence is known at any time, the prior can be improper or replaced, and models merge
    without counting the prior twice. The prior may also be a `Mixture` of the conjugate family,
    and the posterior, the marginals and the predictive are then mixtures too.

    This is the base of every model. To write your own, subclass `pj.extend.AdditiveModel`.

    >>> monday = pj.PoissonModel(pj.Gamma(1.0, 1.0)).update([3, 5])
    >>> isinstance(monday, pj.ConjugateModel), monday.update([4]).posterior()
    (True, Gamma(concentration=13., rate=4.))
    """

    _unknown: ClassVar[str]
    """The name of what the prior is over, or of the first part if that is a pair."""
    _needs_repeats: ClassVar = False
    """Whether a prior can be learned only from members that have more than one row."""

    @property
    def prior(self) -> P:
        """The prior, with the model's batch shape. An improper one raises."""
        self._require_proper("distribution")
        return self._prior

    def with_prior(self, prior: P | Mixture) -> Self:
        """Return the same data under another prior. The two batches broadcast."""
        self._check_prior(prior)
        if prior.event_shape != self._prior.event_shape:
            shapes = f"{self._prior.event_shape}, not {prior.event_shape}"
            raise ValueError(f"the prior must have the event shape {shapes}")
        batch = common_shape(model=self.batch_shape, prior=prior.batch_shape)
        dtype = max(dtype_of(self), dtype_of(prior))
        model = astype(self, dtype).broadcast_to(batch)
        model = replace(model, _prior=astype(prior, dtype).broadcast_to(batch), _improper=False)
        return removal.checked_under_new_prior(sharded_alike(model, len(batch)), self)

    def posterior(self) -> P:
        """Return the posterior.

        It is NaN for a member whose data do not yet make an improper prior proper, and with a
        warning for one whose rows are collinear where the prior is too weak to make up for that.
        """
        if self._improper and (message := removal.SPREAD.message(self)):
            warn(f"the posterior is NaN, as {message}")
        return self._explain_nan(self._checked_posterior())

    def is_proper(self) -> Array:
        """Return which members have a proper posterior."""
        return each_member(self._checked_posterior(), _is_valid, light=True)

    @mixed.per_component
    def marginals(self) -> dict[str, Any]:
        """Return the posterior of each unknown alone, by name, as a distribution of scalars.

        The names are such as `probability`, `rate`, `mean` and `variance`, and the first is the
        main one. The entries of a vector, or of a matrix's diagonal, are a last batch axis.
        A member whose posterior is improper is NaN.

        >>> model = pj.NormalModel.noninformative().update([1.0, 1.0, 1.0, 5.0])
        >>> list(model.marginals()), model.marginals()["mean"]
        (['mean', 'variance'], StudentT(df=3., loc=2., scale=1.))
        """
        return named_marginals(self.posterior(), self._unknown)

    def log_evidence(self, *, relative: bool = False) -> Array:
        """Return ln ∫ p(θ) ∏ p(xₙ | θ)^wₙ dθ for each member, which is 0 with no data.

        An improper prior raises.

        Args:
            relative: Whether to leave out a term that does not depend on the prior. That term grows
                with the rows, and in float32 rounds the rest away, so use this in a loss or a
                sampler over the prior. The term does depend on the rows and the known parameters.

        Returns:
            An array of the batch's shape.

        >>> clicks = pj.BinomialModel(pj.Beta([1.0, 2.0], 3.0)).update([3e6], total_count=1e7)
        >>> round(float(jnp.diff(clicks.log_evidence(relative=True))[0]), 3)
        0.182
        """
        self._require_proper("evidence")
        if relative:
            return self._explain_nan(self._checked_relative_evidence())
        if message := removal.LIKELIHOOD.message(self):
            warn(message)
        return self._explain_nan(self._checked_evidence())

    @mixed.per_component
    def expected_log_likelihood(self, x: Numbers) -> Array:
        """Return E[ln p(x | θ)] under the posterior (PRML 10.64), at `(*sample, *batch, *event)`.

        It is −inf off the support, and NaN for a member whose posterior is improper.

        >>> pj.BernoulliModel(pj.Beta(1.0, 1.0)).expected_log_likelihood([0, 1]).round(4)
        Array([-1., -1.], dtype=float32)
        """
        return expected_at(self, (x,))

    @abc.abstractmethod
    def mle(self) -> Distribution:
        """Return the likelihood, fitted from the statistics alone. It is NaN with no data."""

    # A subclass writes these formulas for valid parameters, and for a prior that is no mixture.

    @abc.abstractmethod
    def _posterior(self) -> P: ...

    @abc.abstractmethod
    def _log_evidence(self) -> Array: ...

    @abc.abstractmethod
    def _relative_evidence(self) -> Array: ...

    def _expectation(self) -> Any:
        """Return `expected_log_likelihood` as a pytree to call on valid columns, or else None."""
        return None

    def _prior_spread(self) -> Array:
        """Return what the prior and the known parameters add to the rows' spread, if it has one.

        That is the diagonal of a Gaussian model's scatter, or the total of waiting times.
        """
        raise NotImplementedError

    def _coordinates(self, *columns: Array) -> Arrays:
        """Return coordinates of the rows in which k-means can seed the components of a mixture."""
        return columns[:1]

    @property
    def _information(self) -> Array:
        """A number for each member that grows with how well its data determine its unknown."""
        return self.count

    def _valid(self) -> Array:
        # Under a proper prior, a removal that loses the spread is refused at once.
        ok = super()._valid()
        return ok & removal.SPREAD.is_kept(self) if self._improper else ok

    def _explain_nan(self, result: T, among: NameMembers = among) -> T:
        """Return a result as it is, after a warning of any NaN in it that has a hidden cause."""
        return result

    def _or_prior(self, posterior: P) -> P:
        """Return the posterior, but exactly the prior for a member with no data."""
        return posterior if self._improper else tree_where(self.count == 0, self._prior, posterior)

    def _require_proper(self, what: str) -> None:
        if self._improper:
            raise ValueError(f"an improper prior has no {what}; set a proper one with `with_prior`")

    @guarded
    def _checked_posterior(self) -> P:
        posterior: Any = mixed.posterior(self) if mixed.is_mixed(self) else self._posterior()
        return mask_invalid(posterior._valid(), posterior)

    @guarded
    def _checked_evidence(self) -> Array:
        evidence = mixed.averaged_evidence(self, type(self)._log_evidence)
        return mask_invalid(removal.LIKELIHOOD.is_kept(self), evidence)

    @guarded
    def _checked_relative_evidence(self) -> Array:
        return mixed.averaged_evidence(self, type(self)._relative_evidence)


@jit
def _is_valid(d: Distribution) -> Array:
    return d._valid()


def is_improper(model: ConjugateModel) -> bool:
    return model._improper
