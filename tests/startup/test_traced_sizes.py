"""Budgets for what a constructor and a density add to a user's differentiated program."""

import jax
import numpy as np
import pytest

import prmljax as pj
from tests.tracing import equations

Z, X = np.ones((2, 64, 32), np.float32)

BUDGETS = {  # a term of a loss, and the most operations in its gradient and in a Hessian product
    "Normal": (lambda z, x: pj.Normal(z, z).log_prob(x), 58, 105),
    "Normal KL": (lambda z, x: pj.kl_divergence(pj.Normal(z, z), pj.Normal(0, 1)), 105, 150),
    "Beta": (lambda z, x: pj.Beta(z, z).log_prob(x), 600, 1200),
    "Gamma": (lambda z, x: pj.Gamma(z, z).log_prob(x), 215, 375),
    "Gamma in its value": (lambda z, x: pj.Gamma(x, x).log_prob(z), 155, 180),
    "Bernoulli": (lambda z, x: pj.Bernoulli(logits=z).log_prob(x), 36, 65),
    "Independent": (lambda z, x: pj.Independent(pj.Bernoulli(logits=z)).log_prob(x), 58, 92),
    "Categorical": (lambda z, x: pj.Categorical(logits=z).log_prob(x[:, 0]), 98, 168),
    "Mixture": (lambda z, x: pj.Mixture(None, pj.Normal(z, z), logits=z).log_prob(1), 135, 265),
}


def operations(f):
    """The equations that compute something. Calls and changes of shape vary with JAX's version."""
    traced = equations(jax.make_jaxpr(f)(Z, X).jaxpr)
    free = "jit", "custom_jvp_call", "broadcast_in_dim", "convert_element_type", "reshape"
    return sum(equation.primitive.name not in free for equation in traced)


@pytest.mark.parametrize(("term", "first", "second"), BUDGETS.values(), ids=BUDGETS)
def test_derivatives_keep_to_their_budget(term, first, second):
    slopes = jax.grad(lambda z, x: term(z, x).sum())
    assert operations(slopes) <= first
    assert operations(lambda z, x: jax.jvp(lambda z: slopes(z, x), (z,), (z,))) <= second


@pytest.mark.parametrize("name", ["Normal KL", "Beta", "Gamma", "Bernoulli", "Independent"])
def test_a_gradient_is_a_few_kernels(name):
    slopes = jax.jit(jax.grad(lambda z, x: BUDGETS[name][0](z, x).sum()))
    with jax.default_device(jax.devices("cpu")[0]):
        assert 0 < slopes.lower(Z, X).compile().as_text().count(" fusion(") <= 5
