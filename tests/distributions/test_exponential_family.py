"""The natural and the mean parameters of every exponential family."""

import chex
import jax
import numpy as np
import pytest

import prmljax as pj
from tests.registry.families import FAMILIES, each
from tests.tracing import assert_derivatives, assert_plain_float32, between, blend

every_family = each(FAMILIES, lambda case: issubclass(case.kind, pj.ExponentialFamily))


def test_all_are_in_the_registry():
    public = {getattr(pj, name) for name in pj.__all__} - {pj.ExponentialFamily}
    families = {c for c in public if isinstance(c, type) and issubclass(c, pj.ExponentialFamily)}
    assert len(families) == 23
    assert families <= {case.cls for case in FAMILIES}


@pytest.mark.logic
@every_family
def test_the_density_is_h_times_exp_of_eta_u_less_a(case, x64):
    d = case.make()
    eta, u = d.natural_params, d.sufficient_stats(case.x)
    dot = sum((a * b).reshape(3, -1).sum(1) for a, b in zip(eta, u, strict=True))
    form = d.log_base_measure(case.x) + dot - d.log_normalizer(eta)
    np.testing.assert_allclose(form, d.log_prob(case.x), rtol=1e-11)


@pytest.mark.logic
@every_family
def test_both_maps_come_back(case):
    d, other = case.make(), case.cls(**case.others)
    for back in other.with_natural_params(d.natural_params), other.with_mean_params(d.mean_params):
        chex.assert_trees_all_equal_structs(back, d)
        chex.assert_trees_all_close(back.natural_params, d.natural_params, rtol=1e-4, atol=1e-5)
    assert_plain_float32(lambda d: (d.with_mean_params(d.mean_params), d.fisher_information()), d)


@pytest.mark.logic
@every_family
@pytest.mark.sweep
def test_the_inverse_mean_map_differentiates(case, x64):
    d = case.make()
    start, end = d.mean_params, case.cls(**case.others).mean_params
    assert_derivatives(
        lambda t: blend(d.with_mean_params(between(start, end, t))), second_order=False
    )


@pytest.mark.logic
@every_family
@pytest.mark.sweep
def test_the_fisher_information_is_the_curvature_of_kl(case, x64):
    d, step = case.make(), 1e-5
    end = case.cls(**case.others).natural_params
    way = jax.tree.map(np.subtract, end, d.natural_params)
    flat = np.concatenate(
        [x[:, *np.tril_indices(2)] if x.ndim == 3 else x.reshape(3, -1) for x in way], axis=1
    )
    fisher = d.fisher_information()
    assert (np.linalg.eigvalsh(fisher) > 0).all()
    pairs = list(zip(d.natural_params, way, strict=True))
    moved = (d.with_natural_params([eta + s * way for eta, way in pairs]) for s in (step, -step))
    kl = sum(pj.kl_divergence(d, other) for other in moved)
    np.testing.assert_allclose(
        np.einsum("bi,bij,bj->b", flat, fisher, flat), kl / step**2, rtol=2e-4
    )


def test_inverse_maps_over_the_whole_range(dtype):
    """E[u] fixes a large shape only to ε times its size, so that is the tolerance."""
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    a = (10 ** rng.uniform(-2.5, 4 if dtype == np.float32 else 10, (3, 2000))).astype(dtype)
    for d, name, size in [
        (pj.Gamma(a[0], a[0]), "concentration", a[0]),
        (pj.Beta(a[0], a[1]), "alpha", a[:2].sum(0) + 1 / a[:2].min(0)),
        (pj.Dirichlet(a.T), "concentration", (a.sum(0) + 1 / a.min(0))[:, None]),
        (pj.VonMises(0, a[0]), "concentration", a[0]),
        (pj.Wishart(a[0] + 2, np.eye(3) / (a[0] + 2)[:, None, None]), "df", a[0]),
    ]:
        ratio = np.asarray(getattr(d.with_mean_params(d.mean_params), name) / getattr(d, name))
        assert (abs(ratio - 1) <= 32 * eps * (1 + size)).all(), type(d)


@pytest.mark.logic
@pytest.mark.parametrize(
    ("family", "params", "mu"),
    [
        (pj.Gamma, (2, 1), (1.0, 2.0)),
        (pj.Beta, (2, 1), (-0.1, -0.1)),
        (pj.Normal, (0, 1), (2.0, 3.0)),
        (pj.VonMises, (0, 1), (0.8, 0.8)),
        (pj.Binomial, (5, 0.5), (6.0,)),
        (pj.Categorical, ([0.2, 0.3, 0.5],), ([0.7, 0.7],)),
        (pj.Wishart, (3, np.eye(2)), (0.5, np.eye(2))),
    ],
)
def test_an_unreachable_mean_is_bad_input(family, params, mu):
    d, mu = family(*params), tuple(map(np.float32, mu))
    for call in (
        lambda: d.with_mean_params(mu),
        lambda: jax.eval_shape(lambda: d.with_mean_params(mu)),
    ):
        with pytest.raises(
            ValueError, match=rf"mu must be E\[u\(x\)\] under some {family.__name__}"
        ):
            call()
    assert np.isnan(jax.jit(d.with_mean_params)(mu).mean).all()


def test_natural_parameters_outside_the_family():
    d = pj.Gamma(2, 1)
    with pytest.raises(ValueError, match=r"at index \(1,\) it is \(2.0, 1.0\)"):
        d.with_natural_params((2, [-1, 1]))
    with pytest.raises(ValueError, match="tuple of length 2"):
        d.log_normalizer((1.0,))
    assert np.isnan(d.log_normalizer((-0.5, -1.0)))


def test_fisher_information_where_its_terms_cancel():
    np.testing.assert_allclose(pj.Beta(1e6, 1).fisher_information()[0, 0], 1e-12, rtol=1e-5)
    np.testing.assert_allclose(pj.Bernoulli(logits=20).fisher_information(), np.exp(-20), rtol=1e-5)
    np.testing.assert_allclose(pj.VonMises(0, 0).fisher_information(), np.eye(2) / 2, atol=1e-7)
    # var[λ] = a / b², however far the mean is from 0.
    far = pj.NormalGamma(1e4, 100, 3, 2), pj.NormalWishart([1e4], 100, 6, [[0.25]])
    np.testing.assert_allclose([d.fisher_information()[1, 1] for d in far], 0.75, rtol=1e-5)
