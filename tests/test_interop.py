"""A distribution keeps its density, its shapes and its support in SciPy and in NumPyro."""

import pickle
import sys

import chex
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from prmljax.interop import from_scipy, to_numpyro, to_scipy
from tests.registry.families import FAMILIES, each
from tests.user_families import Rayleigh

pytestmark = pytest.mark.logic


@each(FAMILIES, lambda case: "_to_scipy" in vars(case.kind))
def test_scipy_gets_the_textbook_density_and_gives_it_back(case):
    first = {name: value[0] for name, value in case.params.items()}
    frozen, x = to_scipy(case.cls(**first)), case.x[0]
    found = frozen.logpmf(x) if case.discrete else frozen.logpdf(x)
    exact = {name: np.frompyfunc(mp.mpf, 1, 1)(value) for name, value in (first | {"x": x}).items()}
    np.testing.assert_allclose(found, float(case.log_prob(**exact)), rtol=1e-5, atol=1e-6)
    if case.kind is not pj.Categorical:
        back = to_scipy(from_scipy(frozen))
        np.testing.assert_allclose((back.logpmf if case.discrete else back.logpdf)(x), found, 1e-5)


def test_scipy_arguments_by_position_and_keyword_and_in_batches():
    chex.assert_trees_all_close(from_scipy(stats.t(3, 1, scale=[2, 4])), pj.StudentT(3, 1, [2, 4]))
    chex.assert_trees_all_close(from_scipy(stats.chi2(df=5, loc=[0, 0])), pj.Gamma([2.5] * 2, 0.5))
    np.testing.assert_allclose(to_scipy(pj.Exponential([2.0, 4])).mean(), [0.5, 0.25])
    assert to_scipy(pj.Histogram([0.0, 1, 4], [1, 3])).cdf(2) == 0.5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: from_scipy(stats.gamma(2, loc=1)), ValueError, "loc must be 0"),
        (lambda: from_scipy(stats.beta(2, 3, 0, [1, 5])), ValueError, r"scale\[1\] is 5"),
        (lambda: from_scipy(stats.fisk(1)), TypeError, "no family for fisk"),
        (lambda: from_scipy(stats.norm), TypeError, "frozen"),
        (lambda: to_scipy(pj.NormalGamma(0, 1, 1, 1)), TypeError, "NormalGamma"),
        (lambda: to_scipy(pj.Dirichlet(np.ones((3, 2)))), ValueError, "one Dirichlet at a time"),
        (lambda: jax.jit(to_scipy)(pj.Normal(0, 1)), TypeError, "traced"),
    ],
)
def test_what_scipy_cannot_match_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpyro", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[numpyro\]'"):
        to_numpyro(pj.Normal(0.0, 1.0))


@pytest.fixture
def numpyro():
    with jax.numpy_dtype_promotion("standard"):
        yield pytest.importorskip("numpyro")


@each(FAMILIES)
def test_numpyro_gets_the_shapes_and_the_support(case, numpyro):
    d = case.make()
    if isinstance(case.x, tuple):
        with pytest.raises(TypeError, match="pair"):
            to_numpyro(d)
        return
    wrapped = to_numpyro(d)
    assert wrapped.shape((5,)) == (5, *case.x.shape)
    assert wrapped.support.event_dim == len(d.event_shape)
    assert wrapped.is_discrete == case.discrete
    assert np.all(wrapped.support(case.x))
    # NumPyro's half-lines admit inf, and its multinomial counts admit fractions.
    for x in (x for x in case.outside if np.isfinite(x).all()):
        if not (case.discrete and d.event_shape and np.any(np.mod(x, 1))):
            assert not np.any(wrapped.support(np.array(x, float)))


def test_a_sampler_stays_within_ends_that_are_traced_or_only_partly_finite(numpyro):
    def reached(low, high):
        support = to_numpyro(pj.Truncated(pj.Normal(0.0, 1.0), low, high)).support
        return numpyro.distributions.biject_to(support)(jnp.array([[-9.0], [9.0]]))

    low, high = np.array([1, 1, -np.inf], "f4"), np.array([2, np.inf, 2], "f4")
    one_by_one = np.hstack([reached(*ends) for ends in zip(low, high, strict=True)])
    for found in one_by_one, reached(low, high), jax.jit(reached)(low, high):
        np.testing.assert_allclose(np.sort(found, 0).clip(-99, 99), [[1, 1, -99], [2, 99, 2]], 1e-3)
    support = to_numpyro(pj.Truncated(pj.Normal(0.0, 1.0), low + 0.5, high + 1)).support
    onto = numpyro.distributions.biject_to(support)
    np.testing.assert_allclose(onto(0.0), [2.25, 2.5, 2])
    for two in 2, 2.0, np.full(3, 2):
        np.testing.assert_allclose(onto.inv(two), np.log([0.5, 0.5, 1]), atol=1e-6)


def test_nuts_finds_the_conjugate_posterior(numpyro):
    def model(earlier, counts):
        rate = numpyro.sample("rate", to_numpyro(earlier))
        with numpyro.plate("rows", len(counts)):
            numpyro.sample("counts", to_numpyro(pj.Poisson(rate)), obs=counts)

    @jax.jit
    def draws(*args):
        kernel = numpyro.infer.NUTS(model)
        run = numpyro.infer.MCMC(kernel, num_warmup=300, num_samples=2000, progress_bar=False)
        run.run(*args)
        return run.get_samples()["rate"][::5]

    rates = draws(jax.random.key(0), pj.Gamma(3.0, 2.0), np.float32([4, 0, 2]))
    assert stats.kstest(rates, stats.gamma(9, scale=0.2).cdf).pvalue > 1e-3


def test_a_wrapper_is_a_pytree_that_expands_and_enumerates(numpyro):
    batch = jax.vmap(lambda scale: to_numpyro(Rayleigh(scale)))(jnp.array([1.0, 2]))
    np.testing.assert_allclose(batch.log_prob(1.5), stats.rayleigh.logpdf(1.5, 0, [1, 2]), 1e-6)
    assert len(np.unique(batch.expand((3, 2)).sample(jax.random.key(0)))) == 6
    assert batch.has_rsample
    coins = to_numpyro(pj.Binomial([2, 3], 0.5))
    assert not coins.has_rsample
    np.testing.assert_allclose(np.exp(coins.log_prob(coins.enumerate_support())).sum(0), 1, 1e-6)


def test_a_wrapper_inside_a_scan_and_plates(numpyro, dtype):
    from numpyro.contrib.control_flow import scan

    def model(y):
        def step(t, row):
            with numpyro.plate("a", 3), numpyro.plate("b", len(row)):
                numpyro.sample("y", to_numpyro(pj.Normal(t, 1)), obs=row)
            return t + 1, None

        scan(step, jnp.zeros((), dtype), y)

    for rows in 1, 2:
        y = np.arange(9 * rows, dtype=dtype).reshape(3, rows, 3)
        found = numpyro.infer.util.log_density(model, (jnp.asarray(y),), {}, {})[0]
        want = stats.norm.logpdf(y, np.arange(3)[:, None, None]).sum()
        np.testing.assert_allclose(found, want, rtol=1e-6)


def test_scipys_von_mises_has_our_cdf(dtype):
    frozen = pickle.loads(pickle.dumps(to_scipy(pj.VonMises(3, 2))))
    want = stats.vonmises(2).expect(lambda x: 1, ub=2 * np.pi - 6)
    np.testing.assert_allclose([frozen.cdf(-3), 1 - frozen.sf(-3)], want)
    np.testing.assert_allclose(frozen.ppf(want), 2 * np.pi - 3)


@pytest.mark.parametrize(
    ("name", "params", "x"),
    [
        ("Gamma", ([1.0, 2.0], 1.0), 0.7),
        ("Beta", ([1.0, 2.0], 3.0), 0.7),
        ("Exponential", ([1.0, 2.0],), 0.7),
        ("Poisson", ([1.0, 2.0],), 3),
        ("Bernoulli", ([0.1, 0.6],), 1),
    ],
)
def test_wrappers_are_components_of_numpyros_mixture(name, params, x, numpyro):
    library = numpyro.distributions

    def mixed(components):
        return library.MixtureSameFamily(library.Categorical(jnp.array([0.3, 0.7])), components)

    @jax.jit
    def run(d, key):
        ours, theirs = mixed(to_numpyro(d)), mixed(getattr(library, name)(*map(jnp.array, params)))
        inside = ours.support(ours.sample(key, (5,)))
        return (ours.log_prob(x), ours.mean), (theirs.log_prob(x), theirs.mean), inside

    got, want, inside = run(getattr(pj, name)(*params), jax.random.key(0))
    np.testing.assert_allclose(got, want, 1e-5)
    np.testing.assert_array_equal(inside, [True] * 5)


def test_a_binomial_is_enumerated_under_jit(numpyro):
    outside = to_numpyro(pj.Binomial(3, 0.5))

    @jax.jit
    def chances(p):
        inside = to_numpyro(pj.Binomial(3, p))
        return jnp.exp(inside.log_prob(inside.enumerate_support())), outside.enumerate_support()

    got, values = chances(jnp.array([0.2, 0.5]))
    np.testing.assert_array_equal(values, np.arange(4))
    np.testing.assert_allclose(got, stats.binom.pmf(np.arange(4)[:, None], 3, [0.2, 0.5]), 1e-5)
