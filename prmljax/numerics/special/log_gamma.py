"""ln Γ near its zero at 1, where the Weibull's moments and divergences are taken."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.kernels import jit
from prmljax.numerics.elementary import by_precision
from prmljax.numerics.solvers.quadrature import integrate, legendre
from prmljax.numerics.special.saddle import digamma_diff, gamma_log_normalizer


@jit
def log_gamma_excess(x: Array, gap: Array) -> Array:
    """Return ln Γ(x) + γ (x − 1), which is ln Γ less its tangent at 1. `gap` is x − 1."""

    def slope(u: Array, gap: Array) -> Array:
        return digamma_diff(jnp.ones_like(gap), u * gap)

    near = (gap > -0.5) & (gap < 1)
    small = jnp.where(near, gap, 0)
    close = small * integrate(slope, legendre(by_precision(x, 5, 11)), small)
    return jnp.where(near, close, gamma_log_normalizer(x, jnp.ones_like(x)) + np.euler_gamma * gap)
