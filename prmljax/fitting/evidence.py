"""The evidence of each segment's members, as a function of one vector for the segment's prior.

The prior is a mixture of K components, where K may be 1. Its vector has K logits, or none if K is
1, and then the R unconstrained parameters of each component in turn. Axis 0 is the segment.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prmljax.conjugate.members import evidence_under
from prmljax.core.unconstrain import Constrain, Raw, leaves_of
from prmljax.data.pytree import Pytree, replace
from prmljax.fitting.probes import strength_directions
from prmljax.kernels import jit
from prmljax.numerics.elementary import computed_once, epsilon, share, trailing
from prmljax.numerics.linalg.matrices import cholesky, identity_like, outer, solve_gram
from prmljax.numerics.reductions.segments import Segments, sum_along
from prmljax.numerics.solvers.bfgs import Evaluation
from prmljax.numerics.solvers.implicit import implicit
from prmljax.numerics.special.simplex import log_sum_exp


def flat(raw: Raw, lead: int) -> Array:
    """Concatenate the leaves of `raw` into vectors, and keep their first `lead` axes."""
    return jnp.concatenate([x.reshape(*x.shape[:lead], -1) for x in jax.tree.leaves(raw)], -1)


class Evidence(Pytree):
    """The loss that `search_priors` minimises, with its derivatives."""

    members: Segments
    """The model's members, sorted by segment."""
    constrain: Constrain
    """The map from raw parameters to each segment's prior. It holds the frozen parameters."""
    strengths: Array
    """(directions, R). Each row makes a component e times as concentrated."""
    strength_names: tuple[str, ...] = eqx.field(static=True)
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)
    """The path and the shape of each raw parameter of one component."""
    components: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, members: Segments, raw: Raw, constrain: Constrain, frozen: Sequence[str], count: int
    ) -> "Evidence":
        """Return the loss for `count` components, of the kind of the priors `constrain(raw)`."""
        one, prior = jax.tree.map(lambda x: x[0], (raw, constrain(raw)))
        named = {k: flat(step, 0) for k, step in strength_directions(leaves_of(prior, frozen), one)}
        strengths = jnp.stack(list(named.values())) if named else flat(raw, 1)[:0]
        shapes = tuple((k, one[k].shape) for k in sorted(one))
        return cls(members, constrain, strengths, tuple(named), shapes, count)

    def only(self, wanted: Array, most: Array | None = None) -> "Evidence":
        """Return the evidence of just the `wanted` segments, from about `most` members of each."""
        return replace(self, members=self.members.only(wanted, most))

    @property
    def num_logits(self) -> int:
        return self.components if self.components > 1 else 0

    def pack(self, logits: Array, each: Array) -> Array:
        """Return the vectors of logits, (..., K), and raw parameters, (..., K, R)."""
        return jnp.concatenate(
            [logits[..., : self.num_logits], each.reshape(*each.shape[:-2], -1)], -1
        )

    def unpack(self, x: Array) -> tuple[Array, Array]:
        """Undo `pack`."""
        each = x[..., self.num_logits :].reshape(*x.shape[:-1], self.components, -1)
        return x[..., : self.num_logits] if self.num_logits else jnp.zeros_like(x[..., :1]), each

    def raw(self, one: Array) -> Raw:
        """Split one component's parameters, (..., R), by their paths."""
        ends = np.cumsum([math.prod(shape) for _, shape in self.shapes])
        pairs = zip(self.shapes, jnp.split(one, ends[:-1], -1), strict=True)
        return {name: x.reshape(one.shape[:-1] + shape) for (name, shape), x in pairs}

    @property
    def packed_strengths(self) -> Array:
        """The `strengths` of each component in turn, as whole vectors."""
        unit = jnp.eye(self.components, dtype=self.strengths.dtype)
        return jnp.pad(jnp.kron(unit, self.strengths), ((0, 0), (self.num_logits, 0)))

    @property
    def logarithmic(self) -> Array:
        """Which entries of the vector are logarithms, and so have 1 as their natural unit."""
        some = jnp.tile((self.strengths != 0).any(0), self.components)
        return jnp.concatenate([jnp.ones(self.num_logits, bool), some])

    @property
    def ridge(self) -> Array:
        """The least curvature that counts in each logarithm: the rounding of its gradient."""
        sizes = self.members.sizes.astype(self.strengths.dtype)
        return jnp.where(self.logarithmic, 4 * epsilon(sizes) * jnp.sqrt(sizes)[:, None], 0)

    def _sum(self, term: Callable[..., tuple], x: Array, relative: bool = True) -> list[Array]:
        """Sum `term(real, log_weights, raw, log_evidence)` over the tiles of each segment.

        `raw` and `log_evidence(raw)` start with (tiles, K, width), and `real` is (tiles, width).
        """

        def tile(real: Array, model: Any, x: Array, constrain: Constrain) -> tuple:
            logits, each = self.unpack(x)
            batch = (len(x), self.components, real.shape[1])

            def full(tree: Any, new_axes: tuple[int, ...]) -> Any:
                grown = jax.tree.map(lambda x: jnp.expand_dims(x, new_axes), tree)
                return jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[3:]), grown)

            def log_evidence(raw: Raw) -> Array:
                return evidence_under(full(model, (1,)), full(constrain, (1, 2))(raw), relative)

            log_weights = jax.nn.log_softmax(logits)[..., None]
            return term(real, log_weights, full(self.raw(each), (2,)), log_evidence)

        return self.members.sum_tiles(tile, x, self.constrain)

    def _mix(self, terms: Array) -> tuple[Array, Array]:
        """Return ln Σ exp over the components, on axis 1, and the responsibilities."""
        return log_sum_exp(terms, 1) if self.components > 1 else (terms[:, 0], jnp.ones_like(terms))

    def loss(self, x: Array, relative: bool = True) -> Array:
        """Return minus each segment's log evidence, with `relative` as for `log_evidence`."""

        def term(real: Array, log_weights: Array, raw: Raw, evidence: Callable) -> tuple[Array]:
            return (-jnp.where(real, self._mix(log_weights + evidence(raw))[0], 0).sum(1),)

        return self._sum(term, x, relative)[0]

    def _scores(self, real: Array, log_weights: Array, raw: Raw, evidence: Callable) -> tuple:
        """Return each tile's loss, its terms' size, its gradient, and its sums of square scores.

        The squares are along each entry of the vector, and then along each strength.
        """
        each, transpose = jax.vjp(evidence, raw)
        each, scores = computed_once((each, *transpose(jnp.ones_like(each))))
        total, shares = self._mix(log_weights + each)
        total, shares = jnp.where(real, total, 0), jnp.where(real[:, None], shares, 0)
        expected = jnp.exp(log_weights[..., 0]) * real.sum(1, each.dtype)[:, None]

        def summed(x: Array) -> Array:
            weights = trailing(shares, x.ndim - 3)
            return sum_along(weights * jnp.where(weights == 0, 0, x), 2)

        def along(direction: Raw) -> Any:
            parts = ((scores[k] * x).reshape(*each.shape, -1) for k, x in direction.items())
            return sum(part.sum(-1) for part in parts)

        return (
            -total.sum(1),
            jnp.where(real, 1 + abs(total), 0).sum(1),
            -self.pack(shares.sum(2) - expected, flat(jax.tree.map(summed, scores), 2)),
            self.pack(expected, flat(jax.tree.map(lambda x: summed(x * x), scores), 2)),
            *(summed(along(self.raw(direction)) ** 2) for direction in self.strengths),
        )

    @jit  # so that a derivative shares the search's trace
    def evaluate(self, x: Array) -> Evaluation:
        """Return what `bfgs` needs. Its guess takes the empirical Fisher information as curvature.

        That is along each parameter, and along each strength, where the loss has a long valley.
        """
        loss, size, gradient, squares, *valleys = self._sum(self._scores, x)
        # Far out along a logarithm the loss is an exponential, whose curvature is its slope.
        squares += jnp.where(self.logarithmic, abs(gradient), 0) + self.ridge
        guess = share(jnp.sign(squares), squares)[..., None] * jnp.eye(x.shape[-1], dtype=x.dtype)
        if valleys:
            rows, curvatures = self.packed_strengths, jnp.stack(valleys, -1).reshape(len(x), -1)
            curvatures += abs((gradient[:, None] * rows).sum(-1)) + self.ridge[:, :1]
            guess += (outer(rows) / trailing(curvatures, 2)).sum(1)
        return Evaluation(loss, 8 * epsilon(size) * size, gradient, guess)

    def differentiable(self, x: Array) -> Array:
        """Return `x` unchanged, with the derivatives of a stationary point."""
        return implicit(_gradient, x, (self,), _by_hessian)


def _gradient(x: Array, evidence: Evidence) -> tuple[Array, Array]:
    """Return the gradient, and what to add to a Hessian that is singular.

    It is so along a shift of all the logits, and at a limit.
    """
    shift = outer((jnp.arange(x.shape[-1], dtype=jnp.int32) < evidence.num_logits).astype(x.dtype))
    return evidence.evaluate(x).gradient, shift + evidence.ridge[..., None] * identity_like(shift)


def _by_hessian(gradient: Callable[[Array], Array], x: Array, added: Array, b: Array) -> Array:
    """Solve for `implicit`. Segments are independent, so one `jvp` gives each Hessian a column."""

    def column(unit: Array) -> Array:
        return jax.jvp(gradient, (x,), (jnp.broadcast_to(unit, x.shape),))[1]

    hessian = lax.map(column, jnp.eye(x.shape[-1], dtype=x.dtype)).swapaxes(0, 1)
    return solve_gram(cholesky(hessian + added), b)
