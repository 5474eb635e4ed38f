"""The hierarchy of a prior of any family, in its unconstrained parameters."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from prmljax.conjugate.hierarchies.base import Hierarchy, Members
from prmljax.conjugate.members import evidence_under, most_informed, typical_prior, under_prior
from prmljax.core.unconstrain import unconstrain
from prmljax.data.pytree import replace
from prmljax.numerics.elementary import tree_where
from prmljax.numerics.linalg import matrices
from prmljax.numerics.linalg.derivatives import jacobian
from prmljax.numerics.linalg.matrices import matmul, matvec
from prmljax.numerics.reductions.segments import Segments

_MATCHING_STEPS = 13


def _unconstrained(prior: Any) -> Array:
    """Return a prior's unconstrained parameters as one vector, (R,)."""
    return ravel_pytree(unconstrain(prior)[0])[0]


def _constrained(like: Any, vector: Array) -> Any:
    """Return the prior of the same family as `like` that has these unconstrained parameters."""
    raw, constrain = unconstrain(like)
    return constrain(ravel_pytree(raw)[1](vector))


class GeneralHierarchy(Hierarchy):
    """Priors at `typical` + log strength × `growth` + `across` @ centre, unconstrained.

    A family says nothing of its strength, so that is taken to be the direction in which more data
    move a posterior.
    """

    typical: Array
    """(segments, R): the posterior of the member with the most data."""
    growth: Array
    """(segments, R): how that posterior moves as its data are multiplied by e."""
    across: Array
    """(segments, R, R − 1): an orthonormal basis of the other directions."""

    @classmethod
    def fit(cls, members: Members) -> Self:
        """Return the hierarchy whose axes follow each segment's best known member."""
        ids = jnp.where(members.weight > 0, members.segment, members.segments)
        layout = Segments.of(ids, members.segments).holding(lax.stop_gradient(members.data))
        raw, constrain = typical_prior(layout, ())
        best = under_prior(most_informed(layout), constrain(raw))
        typical = jax.vmap(lambda own: ravel_pytree(own)[0])(raw)

        def after(times: Array) -> Array:
            stats = best._stats.discounted(jnp.full_like(best.count, times))
            return jax.vmap(_unconstrained)(replace(best, _stats=stats)._posterior())

        fewer, more = jax.vmap(after)(jnp.array([1e2, 1e3], best.count.dtype))
        growth = (more - fewer) / jnp.log(10.0)
        across = jnp.linalg.qr(growth[..., None], mode="complete")[0][..., 1:]
        # The weakest prior is worth a hundredth of a row.
        bounds = jnp.stack([-jnp.log1p(100 * best.count), jnp.full_like(best.count, 8)], -1)
        return cls(jnp.zeros_like(growth[:, 1:]), bounds, typical, growth, across)

    def _vector_at(self, centre: Array, log_strength: Array) -> Array:
        """Return the prior's unconstrained parameters at one node."""
        return self.typical + log_strength * self.growth + matvec(self.across, centre)

    def prior(self, model: Any, centre: Array, log_strength: Array) -> Any:
        return _constrained(model._prior, self._vector_at(centre, log_strength))

    def likelihood(self, model: Any) -> Any:
        return model

    def log_evidence(self, likelihood: Any, centre: Array, log_strength: Array) -> Array:
        prior = self.prior(likelihood, centre, log_strength)
        return evidence_under(likelihood, prior, relative=True)

    def log_hyperprior(self, centre: Array, log_strength: Array) -> Array:
        """Return a density that is flat in strength^(−½), and in the centre until far out."""
        reach = 30 * (1 + abs(self.typical).max())
        return -(log_strength + matrices.square_norm(centre / reach)) / 2

    def nearest_prior(self, model: Any, centre: Array, log_strength: Array, weight: Array) -> Any:
        """Match the marginals' means and standard deviations by damped Gauss-Newton steps."""

        def moments(vector: Array) -> tuple[Array, Array]:
            found = under_prior(model, _constrained(model._prior, vector)).marginals().values()
            both = [(d.mean, d.variance) for d in found]
            return ravel_pytree([x for x, _ in both])[0], ravel_pytree([x for _, x in both])[0]

        vectors = jax.vmap(self._vector_at)(centre, log_strength)
        start = matvec(vectors.T, weight)
        try:
            means, variances = jax.vmap(moments)(vectors)
        except NotImplementedError:  # a user's family need not have moments
            return _constrained(model._prior, start)
        mean = matvec(means.T, weight)
        variance = matvec((variances + (means - mean) ** 2).T, weight)

        def misfit(vector: Array) -> Array:
            own = moments(vector)
            return jnp.append((own[0] - mean) / jnp.sqrt(variance), jnp.log(own[1] / variance) / 2)

        def step(state: tuple, _: None) -> tuple[tuple, None]:
            trial, best, least = state
            errors, slopes = jacobian(misfit, trial)
            gram = matmul(slopes.T, slopes) + 0.01 * matrices.identity_like(trial)
            new = trial - matrices.solve_gram(matrices.cholesky(gram), matvec(slopes.T, errors))
            size = matrices.square_norm(errors)
            return tree_where(size < least, (new, trial, size), (best, best, least)), None

        first = start, start, jnp.full_like(start[0], jnp.inf)
        return _constrained(model._prior, lax.scan(step, first, None, _MATCHING_STEPS)[0][1])
