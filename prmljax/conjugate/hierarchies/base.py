"""The interface between partial pooling and a model: its prior, by a centre and a strength.

The centre is the prior's mean on the scale of a link, such as the logit. The strength says how
concentrated the prior is: α + β for a Beta, and 1 / τ² for a Gaussian. Members that share a prior
form a segment. A node is one value of the centre and the strength in the quadrature over them.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from prmljax.conjugate.members import under_prior
from prmljax.data.pytree import Pytree
from prmljax.numerics.elementary import share, trailing
from prmljax.numerics.reductions.indexing import take


class Members(Pytree):
    """The members of a batch from which priors are learned, on axis 0 of every leaf."""

    data: Any
    """A model, or what `Hierarchy.likelihood` takes from it."""
    segment: Array
    """Each member's segment, from 0."""
    weight: Array
    """How many members each row stands for. It is 0 for one with no data, and for padding."""
    design: Array
    """(members, 1 + P): a 1, and then the standardised features."""
    segments: int = eqx.field(static=True)

    def sum(self, x: Array) -> Array:
        """Return the weighted sum of `x`, (members, ...), within each segment."""
        if self.segments == 1:
            return self.weighted(x).sum(0, keepdims=True)
        return jax.ops.segment_sum(self.weighted(x), self.segment, self.segments)

    def weighted(self, x: Array) -> Array:
        """Return `x`, (members, ...), times the weights. It is 0 wherever they are."""
        weight = trailing(self.weight, x.ndim - 1)
        return weight * jnp.where(weight == 0, 0, x)

    @property
    def sizes(self) -> Array:
        """The total weight of each segment."""
        return self.sum(jnp.ones_like(self.weight))

    def mean(self, x: Array) -> Array:
        """Return the weighted mean of `x` within each segment, and 0 for an empty segment."""
        return share(self.sum(x), trailing(self.sizes, x.ndim - 1))

    def centred(self, x: Array) -> Array:
        """Return `x`, (members, ...), less its segment's mean."""
        return x - self.per_member(self.mean(x))

    def per_member(self, tree: Any) -> Any:
        """Return each member's row of leaves that have a row for each segment."""
        return rows_of(tree, self.segment)

    def map(self, f: Callable, *tables: Any) -> Any:
        """Return `f(data, design, *its segment's rows of the tables)` for every member."""
        return jax.vmap(lambda x: f(x.data, x.design, *rows_of(tables, x.segment)))(self)


def rows_of(tree: Any, segment: Array) -> Any:
    """Index every leaf by these segments. A single row is broadcast, which is much quicker."""

    def leaf(x: Array) -> Array:
        if len(x) == 1:
            return jnp.broadcast_to(x.squeeze(0), segment.shape + x.shape[1:])
        return take(x, segment)

    return jax.tree.map(leaf, tree)


class Derivatives(NamedTuple):
    """Derivatives of a log density in the centre, (D,), and in the log strength."""

    gradient: Array
    """(D,)"""
    hessian: Array
    """(D, D)"""
    in_strength: Array
    """The first derivative in the log strength."""

    @classmethod
    def of(
        cls, f: Callable[[Array, Array], Array], centre: Array, log_strength: Array
    ) -> "Derivatives":
        """Differentiate `f(centre, log_strength)` in forward mode, which fuses best."""

        def slopes(x: Array) -> tuple[Array, tuple[Array, Array]]:
            both = jax.jacfwd(f, (0, 1))(x, log_strength)
            return both[0], both

        hessian, (gradient, in_strength) = jax.jacfwd(slopes, has_aux=True)(centre)
        return cls(gradient, hessian, in_strength)


class Hierarchy(Pytree):
    """A family of priors for each segment, indexed by a vector `centre` and a `log_strength`.

    Every field has a row for each segment. The methods take one segment's row, one member and one
    value of the hyperparameters, and are called under `vmap`.
    """

    start: Array
    """(segments, D): a centre from which Newton's method finds the best."""
    bounds: Array
    """(segments, 2): the least and the greatest log strength that can have posterior mass."""

    longest_step: ClassVar[float] = 2.0
    """The most that one step of Newton's method may change an entry of the centre."""
    slope_scale: ClassVar[float] = 5.0
    """The standard deviation of the Gaussian hyperprior on a standardised feature's slope."""
    requirement: ClassVar[str] = "their statistics must be finite"
    """What the members must have for a prior to be learned, for an error message."""

    @classmethod
    @abc.abstractmethod
    def fit(cls, members: Members) -> Self:
        """Return the hierarchy whose scales suit `members`, whose `data` is a model."""

    @abc.abstractmethod
    def likelihood(self, model: Any) -> Any:
        """Return the arrays of one member that `log_evidence` reads."""

    @abc.abstractmethod
    def log_evidence(self, likelihood: Any, centre: Array, log_strength: Array) -> Array:
        """Return a member's log marginal likelihood, up to a term that no prior changes."""

    def derivatives(self, likelihood: Any, centre: Array, log_strength: Array) -> Derivatives:
        """Return the derivatives of `log_evidence` in the centre and the log strength."""
        return Derivatives.of(lambda *at: self.log_evidence(likelihood, *at), centre, log_strength)

    @abc.abstractmethod
    def log_hyperprior(self, centre: Array, log_strength: Array) -> Array:
        """Return the hyperprior's log density in these coordinates, up to a constant."""

    @abc.abstractmethod
    def nearest_prior(self, model: Any, centre: Array, log_strength: Array, weight: Array) -> Any:
        """Return the prior whose posterior has the mean and variance of the mixture over nodes.

        `centre` is (nodes, D); `log_strength` and `weight`, which sums to 1, are (nodes,).
        """

    def prior(self, model: Any, centre: Array, log_strength: Array) -> Any:
        """Return the conjugate prior at one node. A hierarchy with none overrides `marginals`."""
        raise NotImplementedError

    def marginals(self, model: Any, centre: Array, log_strength: Array) -> dict[str, Any]:
        """Return the model's `marginals()` under the prior at one node."""
        return under_prior(model, self.prior(model, centre, log_strength)).marginals()

    def on_link(self, slopes: Array) -> Array:
        """Convert a change of the centre, (..., D), to the units of the model's link."""
        return slopes

    def for_clustering(self, model: Any) -> Any:
        """Return the model of one member under which a mixture of priors is fitted."""
        return model
