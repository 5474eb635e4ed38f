"""The rules that every distribution keeps."""

import pickle
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prmljax as pj
from prmljax import extend
from tests.oracle import member
from tests.registry.families import FAMILIES, each
from tests.tracing import assert_derivatives, assert_plain_float32, between, blend, compilations

pytestmark = pytest.mark.logic
KEY = jax.random.key(0)


def moments(case, d, x, other):
    out = {name: getattr(d, name) for name in ("mean", "variance", "std") if name not in case.lacks}
    out["log_prob"] = d.log_prob(x)
    if case.entropy:
        out["entropy"] = d.entropy()
    if case.kl:
        out["kl"] = pj.kl_divergence(d, other)
    if isinstance(d, pj.ExponentialFamily):
        out["natural"], out["expected"] = d.natural_params, d.mean_params
        out["normalizer"] = d.log_normalizer(d.natural_params)
    return out


def tails(case, d, x):
    if not case.has("cdf"):
        return {}
    return {"log_sf": d.log_sf(x), "quantile": d.quantile(0.3)}


def everything(case, d, x, other):
    mode = {} if "mode" in case.lacks else {"mode": d.mode}
    return moments(case, d, x, other) | tails(case, d, x) | mode


def arguments(case):
    return case.make(), case.x, case.cls(**case.others)


@each(FAMILIES)
@pytest.mark.sweep
def test_the_checks_that_users_run(case):
    extend.check_family(case.make())


@each(FAMILIES)
@pytest.mark.sweep
def test_jit_and_vmap_agree_with_the_batch(case):
    def one(params, x, others):
        d = case.cls(**params)
        return d, everything(case, d, x, case.cls(**others))

    d, mapped = jax.jit(jax.vmap(one))(case.params, case.x, case.others)
    assert d.batch_shape == (3,)
    chex.assert_trees_all_equal_structs(d, case.make())
    chex.assert_trees_all_close(mapped, everything(case, *arguments(case)), rtol=2e-5, atol=2e-6)
    inward = jax.vmap(lambda d, x: d.log_prob(x))(d, case.x)
    chex.assert_trees_all_close(inward, mapped["log_prob"], rtol=2e-5)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_bound_methods_and_values_off_the_support(self):
        for case in FAMILIES:
            log_prob = self.variant(case.make().log_prob)
            for x in case.outside:
                x = tuple(map(np.array, x)) if isinstance(x, tuple) else np.array(x)
                x = jax.tree.map(np.full_like, case.x, x)
                np.testing.assert_array_equal(log_prob(x), -np.inf, err_msg=case.name)


@each(FAMILIES)
def test_is_a_scan_carry_and_pickles(case):
    d = case.make()
    last, stacked = jax.lax.scan(lambda d, _: (d[::-1], d), d, length=2)
    chex.assert_trees_all_equal(last, d, pickle.loads(pickle.dumps(d)), stacked[0])
    assert stacked.batch_shape == (2, 3)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(d))
    assert d != case.make()
    with pytest.raises(AttributeError):
        setattr(d, next(iter(vars(d))), 1.0)


@each(FAMILIES)
def test_keywords_are_attributes(case):
    d = case.make()
    for name, value in case.params.items():
        parts = (getattr(d, part, None) for part in ("base", "bijector", "components"))
        owner = next(x for x in (d, *parts) if hasattr(x, name))
        np.testing.assert_allclose(getattr(owner, name), value, rtol=1e-5, atol=1e-6)


@each(FAMILIES)
def test_indexing_acts_on_the_batch(case):
    d = case.make()
    chex.assert_trees_all_close(list(d)[2], d[-1], case.cls(**member(case.params, 2)), rtol=1e-6)
    wide = d.broadcast_to((4, 3))
    for index in (1, (..., 0), (None, slice(1, 3)), ([0, 2], [1, 1]), np.arange(4) < 2):
        assert wide[index].batch_shape == np.zeros((4, 3))[index].shape
        assert wide[index].event_shape == d.event_shape
    for index in (3, -4, (0, 0), jnp.array([5])):
        with pytest.raises(IndexError):
            d[index]
    assert np.isnan(jax.jit(lambda i: d[i].log_prob(member(case.x, 0)))(3))


@each(FAMILIES)
def test_shapes(case):
    d = case.make()
    draws = jax.eval_shape(lambda: d.sample(KEY, (5, 2)))
    assert jax.tree.map(np.shape, draws) == jax.tree.map(lambda x: (5, 2, *x.shape), case.x)
    assert jax.tree.map(lambda x: x.shape[1:], case.x) == d.event_shape
    assert jax.eval_shape(d.log_prob, draws).shape == (5, 2, 3)
    with pytest.raises(ValueError, match="do not broadcast"):
        d.log_prob(member(case.x, [0, 1]))


@each(FAMILIES)
def test_float32_stays_plain_float32(case):
    def run(params, x):
        d = case.cls(**params)
        return everything(case, d, x, d), d.sample(KEY, 2)

    assert_plain_float32(run, case.params, case.x)


@each(FAMILIES)
def test_a_second_call_does_not_compile(case):
    everything(case, *arguments(case))
    with compilations() as seen:
        everything(case, case.cls(**case.others), case.x, case.make())
    assert not seen


def test_compilations_are_noticed():
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(1.0)
    assert seen


@each(FAMILIES)
@pytest.mark.sweep
def test_derivatives_match_differences(case, x64):
    def at(t):
        d = case.cls(**case.placed(between(case.params, case.others, t)))
        x = case.x if case.discrete else between(case.x, member(case.x, [2, 0, 1]), t)
        return d, case.placed(x)

    def log_prob(t):
        d, x = at(t)
        return blend(d.log_prob(x))

    assert_derivatives(log_prob, second_order=True)
    assert_derivatives(lambda t: blend(moments(case, *at(t), case.make())), second_order=False)
    if case.has("cdf"):
        smooth = (lambda d, x: d.cdf(x)) if case.discrete else partial(tails, case)
        assert_derivatives(lambda t: blend(smooth(*at(t))), second_order=False)


def with_bad(case, name):
    value = case.params[name].copy()
    value[1] = case.bad[name]
    return case.params | {name: value}


@each(FAMILIES)
def test_a_concrete_bad_parameter_raises(case):
    for name in case.bad:
        params = with_bad(case, name)
        message = rf"{name} must be .* but {name}\[1"
        with pytest.raises(ValueError, match=message):
            case.cls(**params)
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(lambda params=params: case.cls(**params))


@each(FAMILIES)
@pytest.mark.sweep
def test_a_traced_bad_parameter_gives_nan_for_its_member_alone(case):
    build = jax.jit(lambda params: case.cls(**params))
    slope = jax.jit(jax.grad(lambda params: case.cls(**params).log_prob(case.x).sum()))
    for name in case.bad:
        params = with_bad(case, name)
        d = build(params)
        results = everything(case, d, case.x, d if case.fixed else case.make()), d.sample(KEY)
        results += ({k: v for k, v in slope(params).items() if k != "total_count"},)
        for leaf in map(np.asarray, jax.tree.leaves(results)):
            spoiled = np.isnan(leaf) if leaf.dtype.kind == "f" else leaf == -1
            assert spoiled[1].any()
            assert (spoiled[1] | (leaf[1] == 0)).all()  # a factor's upper triangle has no slope
            assert not spoiled[::2].any()


@each(FAMILIES)
def test_nan_values_give_nan(case):
    assert np.isnan(case.make().log_prob(jax.tree.map(lambda x: x * np.nan, case.x))).all()
