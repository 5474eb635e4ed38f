"""What the tests of every model share. With the same shapes, they also share compiled programs."""

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from prmljax.kernels import platforms
from tests.registry.families import each
from tests.registry.models import MODELS, ROWS, summary

ONES, WEIGHTS = np.ones(ROWS), np.linspace(0.25, 3, ROWS)
IDS = np.array([2, 0, 0, 2, 1, 2, 0, 1, 2, 2, 0, 1])
GROUPED = {"groups": IDS, "num_groups": 4}


def only(*names):
    """Parametrise on some of the models. The test then runs beside their generic tests."""
    return each(MODELS, lambda case: case.name in names)


def assert_same(*models):
    """A NaN agrees with nothing."""

    def assert_close(first, *others):
        for other in others:
            assert other.shape == first.shape
            np.testing.assert_allclose(np.asarray(first), other, 1e-5, 2e-6, equal_nan=False)

    jax.tree.map(assert_close, *jax.device_get(list(map(summary, models))))


def traced(f):
    """`jax.jit(f)`, but each kernel that `f` calls is compiled alone, once for all tests."""

    def run(*args):
        jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
        return jax.tree.structure(shapes).unflatten(jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args)))

    return run


def scaled_prior(case, factor):
    """The case's model, with every parameter of its prior multiplied."""
    return case.make(**{name: np.array(x) * factor for name, x in case.prior.items()})


def moved(case, t, rows, weights=WEIGHTS):
    """The case's model after grouped rows. Its prior, weights and real columns all vary with t."""
    rng, real = np.random.default_rng(0), {"exposure", "features", "x" * case.smooth}
    weights = weights + t * rng.normal(size=ROWS)
    rows = {k: x + t * (rng.uniform(size=x.shape) * (k in real)) for k, x in rows.items()}
    with platforms.using(platforms.strategy_of(jax.default_backend())):  # or all would be traced
        return scaled_prior(case, 1 + t).update(**rows, weights=weights, **GROUPED)
