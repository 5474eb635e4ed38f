"""Budgets for the size of the main programs. XLA takes about as long to compile each fusion."""

import jax
import numpy as np
import pytest

import prmljax as pj
from prmljax.conjugate import updates
from prmljax.core import fit, tails
from prmljax.data import accumulator
from prmljax.fitting import empirical_bayes
from prmljax.mixtures import restarts

RNG = np.random.default_rng(0)
IDS = RNG.integers(70_000, size=300_000)
X = RNG.standard_normal(len(IDS), np.float32)
GROUPED = {"groups": IDS, "num_groups": 70_000}
SHAPES = np.full(70_000, 3, np.float32)


def clicks():
    return pj.BernoulliModel.noninformative().update(X > 1, **GROUPED)


def mixture():
    x = X.reshape(-1, 4) + np.float32(9) * (np.arange(len(X) // 4) % 3)[:, None]
    options = {"num_components": 3, "key": jax.random.key(0)}
    return pj.Mixture.fit(x, family=pj.MultivariateNormal, **options)


BUDGETS = {  # the kernel, a call that runs it, and the most fusions on any supported jax
    "BernoulliModel.update": (accumulator, "_of_block", clicks, 20),
    "NormalModel.update": (
        accumulator,
        "_of_block",
        lambda: pj.NormalModel.noninformative().update(X, **GROUPED),
        45,
    ),
    "observe": (updates, "_observed", lambda: clicks().observe(1), 15),
    "empirical_bayes": (
        empirical_bayes,
        "count_priors",
        lambda: pj.empirical_bayes(clicks()),
        140,
    ),
    "Beta.interval": (tails, "interval", lambda: pj.Beta(SHAPES, 2.0).interval(), 83),
    "StudentT.interval": (tails, "interval", lambda: pj.StudentT(SHAPES).interval(), 78),
    "Gamma.fit": (fit, "_fitted", lambda: pj.Gamma.fit(np.exp(X)), 78),
    "Mixture.fit": (restarts, "_best_of_starts", mixture, 180),
}


class Lowered(BaseException):
    """Ends a call at the kernel, so that it is compiled only once."""


@pytest.mark.parametrize(("module", "name", "call", "budget"), BUDGETS.values(), ids=BUDGETS)
def test_a_kernel_keeps_to_its_budget(module, name, call, budget, monkeypatch):
    kernel = getattr(module, name)

    def lower(*args, **options):
        raise Lowered(kernel.lower(*args, **options))

    monkeypatch.setattr(module, name, lower)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Lowered) as stop:
        call()
    assert 0 < stop.value.args[0].compile().as_text().count(" fusion(") <= budget
