"""The von Mises-Fisher distribution of a direction."""

from functools import partial
from typing import Any, ClassVar, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.core.batched import from_params, guarded, parameter
from prmljax.core.bregman import BregmanFamily, MomentMatching
from prmljax.core.registry import register
from prmljax.data.constraints import nonnegative, unit_vector
from prmljax.data.inputs import Arrays, Frozen, Numbers, require
from prmljax.data.rows import Rows
from prmljax.numerics.elementary import sqrt, trailing
from prmljax.numerics.linalg.matrices import identity_like, outer, square_norm
from prmljax.numerics.random.sphere import von_mises_fisher_draw
from prmljax.numerics.special import spherical
from prmljax.numerics.special.bijections import direction


@register("VonMisesFisher")
@final
class VonMisesFisher(BregmanFamily):
    """A density on the unit sphere in proportion to exp(κ μᵀx) (Mardia and Jupp 2000, 9.3.2).

    It is per unit of the sphere's area. η = (κμ,) and u(x) = (x,). `mean` is E[x], which lies
    inside the sphere. A vector may miss the length 1 by 1e-4, and only its direction counts.

    Args:
        loc: The unit vector μ, `(*batch, D)`, for any D ≥ 2.
        concentration: κ ≥ 0. At 0 every direction is as likely.

    >>> north = jnp.eye(768)[0]
    >>> round(float(pj.VonMisesFisher(north, 10.0).log_prob(north)), 2)
    1468.66
    """

    loc: Array = parameter(unit_vector)
    concentration: Array = parameter(nonnegative)
    support = unit_vector
    _example: ClassVar = (0.6, 0.0, -0.8), 4.0
    _strengths: ClassVar = ({"concentration": 1},)
    _from_scipy: ClassVar = {"vonmises_fisher": lambda d: VonMisesFisher(d.mu, d.kappa)}

    def __init__(self, loc: Numbers, concentration: Numbers) -> None:
        self._store(loc=loc, concentration=concentration)

    @property
    def _dim(self) -> int:
        return self.loc.shape[-1]

    def _resultant(self) -> spherical.Resultant:
        return spherical.resultant(self._dim, self.concentration)

    def _spreads(self) -> tuple[Array, Array]:
        """Return the variance along μ, which is dA/dκ, and that in each direction across it."""
        kappa, resultant = self.concentration, partial(spherical.resultant, self._dim)
        value, slope = jax.jvp(resultant, (kappa,), (jnp.ones_like(kappa),))
        return -slope.complement, value.ratio

    def _log_peak(self) -> Array:
        """Return the log density at μ."""
        scale = spherical.log_scaled_mean(self._dim, self.concentration)
        return -scale - spherical.log_area(self._dim)

    def _sample(self, key: Array) -> Array:
        return von_mises_fisher_draw(key, _unit(self.loc), self.concentration)

    def _log_prob(self, x: Array) -> Array:
        return self._log_peak() - self.concentration * _versine(x, self.loc)

    @guarded
    def entropy(self) -> Array:
        return self.concentration * self._resultant().complement - self._log_peak()

    def _kl(self, other: Self) -> Array:
        turn = other.concentration * self._resultant().length * _versine(self.loc, other.loc)
        sizes = jnp.broadcast_arrays(self.concentration, other.concentration)
        return turn + spherical.concentration_divergence(self._dim, *sizes)

    @property
    @guarded
    def mean(self) -> Array:
        return self._resultant().length[..., None] * self.mode

    @property
    @guarded
    def variance(self) -> Array:
        (along, across), own = self._spreads(), self.mode**2
        # Beside an entry near 1, the others say what 1 less its square is.
        others = jnp.where(own > 0.75, 0, own).sum(-1, keepdims=True)
        return along[..., None] * own + across[..., None] * jnp.where(own > 0.75, others, 1 - own)

    @property
    @guarded
    def covariance(self) -> Array:
        """cov[x], `(*batch, D, D)`."""
        along, across = self._spreads()
        matrix = trailing(along - across, 2) * outer(self.mode)
        return jnp.where(identity_like(matrix) == 1, self.variance[..., None], matrix)

    @property
    @guarded
    def mode(self) -> Array:
        return _unit(self.loc)

    def _natural(self) -> Arrays:
        return (self.concentration[..., None] * _unit(self.loc),)

    def _from_natural(self, eta: Array) -> Self:
        return from_params(type(self), loc=direction(eta), concentration=sqrt(square_norm(eta)))

    def _log_base(self, x: Array) -> Array:
        return jnp.full_like(x[..., 0], -spherical.log_area(self._dim))

    def _log_normalizer(self, eta: Array) -> Array:
        return spherical.log_mean_of_norm(eta)

    def _from_mean(self, mean: Array) -> Self:
        return self._matching.solve((mean,), (1 - square_norm(mean),), frozenset())

    def _fisher(self) -> Array:
        return self.covariance

    @property
    def _matching(self) -> MomentMatching:
        return _Matching(self)

    def _refit(self, rows: Rows, frozen: Frozen, floor: Array, warm: Array) -> tuple[Self, Array]:
        """Report a collapse only if κ is infinite, as x always varies very little along μ."""
        new = self._estimate(rows, frozen).value
        return new, ~new._valid()

    def _to_scipy(self, stats: Any) -> Any:
        require("concentration", "positive, for SciPy", self.concentration > 0, self.concentration)
        loc = self.loc / np.linalg.norm(self.loc)
        return stats.vonmises_fisher(loc, float(self.concentration))


class _Matching(MomentMatching[VonMisesFisher]):
    """The centre is the mean of the unit vectors, of length r, and the spread is 1 − r²."""

    @staticmethod
    def point(x: Array, *known: Any) -> Arrays:
        return (_unit(x),)

    @staticmethod
    def divergence(point: Arrays, centre: Arrays) -> Arrays:
        return (square_norm(point[0] - centre[0]),)

    def summarize(self, *mu: Array) -> tuple[Arrays, Arrays]:
        return mu, (1 - square_norm(mu[0]),)

    def expected(self) -> tuple[Arrays, Arrays]:
        length, complement, _ = self.d._resultant()
        return (self.d.mean,), (complement * (1 + length),)

    def solve(self, centre: Arrays, spread: Arrays, frozen: Frozen) -> VonMisesFisher:
        d, loc, length = self.d, direction(centre[0]), sqrt(square_norm(centre[0]))
        complement = spread[0] / (1 + length)
        if "concentration" in frozen:
            return from_params(type(d), loc=loc, concentration=d.concentration)
        if "loc" in frozen:  # only the part of the resultant along `loc` counts
            turn = length * _versine(loc, d.loc)
            length, complement = jnp.maximum(0, length - turn), jnp.minimum(1, complement + turn)
        kappa = spherical.concentration_from_resultant(d._dim, length, complement)
        return from_params(type(d), loc=loc, concentration=kappa)


def _unit(x: Array) -> Array:
    return x / jnp.sqrt(square_norm(x))[..., None]


def _versine(x: Array, y: Array) -> Array:
    """Return 1 − cos θ between two directions. The cosine rounds to 1 for a large κ."""
    return square_norm(_unit(x) - _unit(y)) / 2
