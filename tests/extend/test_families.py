"""What a family gets from its parameters, its density and its sampler alone."""

import functools
import inspect
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import optimize, stats

import prmljax as pj
from prmljax import extend
from tests.extend.outside import FailuresModel, Kumaraswamy, Maxwell
from tests.user_families import InverseGaussian, Rayleigh

pytestmark = pytest.mark.logic
KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SHARES = (1 - RNG.random(600) ** (1 / 3)) ** (1 / 2)
WEIGHTS, IDS = RNG.uniform(0, 2, 600), RNG.choice(3, 600, p=[0.9, 0.07, 0.03])


class Gumbel(extend.Univariate):
    loc: jax.Array = extend.parameter(pj.constraints.real)
    scale: jax.Array = extend.parameter(pj.constraints.positive)
    support = pj.constraints.real

    def _log_prob(self, x):
        z = (x - self.loc) / self.scale
        return -z - jnp.exp(-z) - jnp.log(self.scale)

    def _log_cdf(self, x):
        return -jnp.exp((self.loc - x) / self.scale)


class GuidedGumbel(Gumbel):
    @classmethod
    def _initial(cls, x, weights):
        mean = jnp.average(x, weights=weights)
        return cls(mean, jnp.sqrt(jnp.average((x - mean) ** 2, weights=weights)))

    def _quantile(self, p):
        return self.loc - self.scale * jnp.log(-jnp.log(p))


def test_each_is_under_thirty_lines():
    assert all(
        len(inspect.getsourcelines(c)[0]) < 30 for c in (Kumaraswamy, Maxwell, FailuresModel)
    )


def test_the_constructor_checks_and_broadcasts():
    d = Kumaraswamy([1, 2], b=3)
    assert (d.batch_shape, d.b.shape, d.b.dtype, d.b.weak_type) == ((2,), (2,), "float32", False)
    chex.assert_trees_all_equal(d[1], Kumaraswamy(2.0, 3.0), pickle.loads(pickle.dumps(d))[1])
    with pytest.raises(ValueError, match=r"a must be positive and finite, but a\[1\] is -2"):
        Kumaraswamy([1, -2], 3)
    found = jax.jit(lambda a: Kumaraswamy(a, 3).log_prob(jnp.array([[0.5], [1.5]])))(d.a - 1)
    np.testing.assert_allclose(found, [[np.nan, np.log(0.75)], [np.nan, -np.inf]], rtol=1e-6)
    assert Maxwell([1, 2])[1].scale == 2
    with pytest.raises(ValueError, match="scale must be positive"):
        Maxwell(-1)


def test_a_key_gives_the_same_draws_whatever_the_samplers_axes():
    d = Maxwell(np.linspace(1, 2, 37))
    np.testing.assert_allclose(d.sample(KEY, 5), jax.jit(lambda d: d.sample(KEY, 5))(d), rtol=1e-6)


def best_kumaraswamy(x, weights):
    def loss(t):
        a, b = np.exp(t)
        return -weights @ (np.log(a * b) + (a - 1) * np.log(x) + (b - 1) * np.log1p(-(x**a)))

    runs = [optimize.minimize(loss, t, method="Nelder-Mead", tol=1e-10) for t in ([0, 0], [1, 2])]
    return np.exp(min(runs, key=lambda run: run.fun).x)


def test_a_fit_with_weights_uneven_groups_and_gaps():
    x = np.where(np.arange(600) == 5, np.nan, SHARES)
    d = Kumaraswamy.fit(x, weights=WEIGHTS, groups=IDS, num_groups=3, missing="omit")
    for k in range(3):
        own = (k == IDS) & (x == x)
        want = best_kumaraswamy(x[own], WEIGHTS[own])
        np.testing.assert_allclose([d.a[k], d.b[k]], want, rtol=1e-4)


def test_a_fit_holds_a_keyword_and_has_derivatives():
    def fitted(x):
        return Kumaraswamy.fit(x, a=2).b

    b, slope = jax.value_and_grad(fitted)(SHARES.astype("f4"))
    want = -1 / np.log1p(-(SHARES**2)).mean()
    np.testing.assert_allclose(b, want, rtol=1e-5)
    np.testing.assert_allclose(slope, -(want**2) * 2 * SHARES / (1 - SHARES**2) / 600, rtol=1e-3)


@pytest.mark.parametrize(("loc", "scale"), [(0, 1), (1e3, 5), (3e5, 4e4), (2e-3, 1e-4), (-30, 2)])
def test_a_fit_finds_data_far_from_the_origin(loc, scale):
    x = stats.gumbel_r(loc, scale).rvs(500, random_state=0).astype("f4")
    d, want = Gumbel.fit(x), stats.gumbel_r.fit(x.astype(float))
    np.testing.assert_allclose([d.loc, d.scale], want, rtol=0, atol=2e-4 * scale)


class SkewLogistic(Gumbel):
    shape: jax.Array = extend.parameter(pj.constraints.positive)

    def _log_prob(self, x):
        z = (x - self.loc) / self.scale
        return jnp.log(self.shape / self.scale) - z - (self.shape + 1) * jax.nn.softplus(-z)


class Unscaled(SkewLogistic):
    """With a support that is a property, its fit starts at the origin, whatever the data."""

    support = property(lambda _: pj.constraints.real)


def shortfalls(family, scales, shapes):
    """Fit skew logistics of each scale and shape, near 0 and far from it."""
    scale, shift = (x.ravel() for x in np.meshgrid(scales, [0, 3, 30]))
    draws = [stats.genlogistic(c).rvs(200, random_state=0) for c in shapes]
    x = np.hstack([scale * (shift + z[:, None]) for z in draws])
    d = jax.device_get(family.fit(x.astype("f4")))
    found = stats.genlogistic(d.shape, d.loc, d.scale).logpdf(x).sum(0).reshape(len(shapes), -1)
    best = [
        max(-stats.genlogistic.nnlf(stats.genlogistic.fit(z, c), z) for c in (0.3, 1, 3))
        for z in draws
    ]
    return np.c_[best] - (found + 200 * np.log(scale))


def test_a_fit_finds_which_parameters_are_the_location_and_the_scale():
    np.testing.assert_allclose(
        shortfalls(SkewLogistic, 10.0 ** np.r_[-8, -3:5, 8], [0.3, 1.5, 4]), 0, atol=1e-3
    )


def test_a_shape_does_not_run_off_to_a_limit_from_a_distant_start():
    """As its shape grows, it becomes a Gumbel, and the likelihood no longer depends on that.

    From a scale that is a thousand times too small, the search may instead fail, and say so.
    """
    with warnings.catch_warnings(record=True, action="always") as warned:
        short = shortfalls(Unscaled, 10.0 ** np.arange(-3, 4), [1.5]).reshape(3, 7)
    failed = np.isnan(short) & (np.arange(7) == 6)
    assert ["needs a nearer start" in str(x.message) for x in warned] == [True] * int(failed.any())
    np.testing.assert_allclose(short[~failed], 0, atol=1e-3)


class PoweredGumbel(pj.Distribution):
    """Its `spread` is the scale to the power `way` − 2."""

    loc: jax.Array = extend.parameter(pj.constraints.real)
    spread: jax.Array = extend.parameter(pj.constraints.positive)
    way: jax.Array = extend.parameter(pj.constraints.count)
    support = pj.constraints.real

    def _log_prob(self, x):
        log_scale = jnp.log(self.spread) / (self.way - 2)
        z = (x - self.loc) * jnp.exp(-log_scale)
        return -z - jnp.exp(-z) - log_scale


def test_a_precision_a_rate_and_a_variance_start_from_the_data_too():
    x = stats.gumbel_r(-2e5, 1e4).rvs(500, random_state=0)
    d, (loc, scale) = PoweredGumbel.fit(np.c_[x, x, x], way=[0, 1, 4]), stats.gumbel_r.fit(x)
    np.testing.assert_allclose([d.loc, d.spread], [[loc] * 3, scale ** np.r_[-2, -1, 2]], 1e-4)


def test_initial_starts_a_fit_where_the_default_cannot():
    x = stats.gumbel_r(50, 3).rvs((500, 2), random_state=0).astype("f4")
    x[0, 0] = -1e4
    with pytest.warns(UserWarning, match=r"first \[0\]: the likelihood is 0 where .* `_initial`"):
        assert np.isnan(Gumbel.fit(x).loc).tolist() == [True, False]
    d, want = GuidedGumbel.fit(x), [stats.gumbel_r.fit(column.astype(float)) for column in x.T]
    np.testing.assert_allclose(np.c_[d.loc, d.scale], want, rtol=0, atol=2e-3)


def test_a_summary_that_was_left_out_is_not_said_to_have_no_formula():
    with pytest.raises(NotImplementedError, match="Gumbel does not define its mean"):
        Gumbel(0, 1).mean  # noqa: B018
    with pytest.raises(NotImplementedError, match="Binomial has no closed form for its entropy"):
        pj.Binomial(3, 0.5).entropy()


def test_constant_data_have_no_fit():
    with pytest.warns(UserWarning, match="no finite maximum"):
        assert np.isnan(Gumbel.fit(np.full(500, 3.0, "f4")).scale)


def test_a_fit_of_a_density_with_a_kink():
    class Peak(pj.Distribution):
        loc: jax.Array = extend.parameter(pj.constraints.real)
        scale: jax.Array = extend.parameter(pj.constraints.positive)
        support = pj.constraints.real

        def _log_prob(self, x):
            return -abs(x - self.loc) / self.scale - jnp.log(2 * self.scale)

    x = stats.laplace([4, -70, 0], [2, 9, 0.01]).rvs((501, 3), random_state=0)
    best = -1 - np.log(2 * abs(x - np.median(x, 0)).mean(0))
    np.testing.assert_allclose(Peak.fit(x).log_prob(x).sum(0), 501 * best, rtol=0, atol=0.05)


def test_an_exponential_family_fits_and_mixes():
    x = stats.maxwell(scale=np.resize([1, 1, 1, 8], 2000)).rvs(random_state=0)
    np.testing.assert_allclose(Maxwell.fit(x).scale, np.sqrt((x**2).mean() / 3), rtol=1e-5)
    d = pj.Mixture.fit(x, family=Maxwell, num_components=2, key=KEY)

    def loss(t):
        return -np.log(stats.maxwell(scale=t[1:]).pdf(x[:, None]) @ [t[0], 1 - t[0]]).sum()

    want = optimize.minimize(loss, [0.75, 1, 8], method="Nelder-Mead", tol=1e-9).x
    weights, scales = jax.device_get((d.weights, d.components.scale))
    np.testing.assert_allclose([weights[scales.argmin()], *np.sort(scales)], want, rtol=1e-3)


def test_a_family_mixes_and_the_mixture_is_saved(tmp_path):
    truth = pj.Mixture([0.3, 0.7], Kumaraswamy([2.0, 12.0], [30.0, 3.0]))
    x = truth.sample(KEY, 2000)
    d = pj.Mixture.fit(x, family=Kumaraswamy, num_components=2, key=KEY)
    assert 0 < d.log_prob(x).sum() - truth.log_prob(x).sum() < 10
    pj.save(tmp_path / "d", d)
    chex.assert_trees_all_equal(pj.load(tmp_path / "d"), d)


def test_tails_and_quantiles_come_from_the_log_cdf():
    p, reference = np.array([1e-30, 1e-3, 0.4, 0.995], "f4"), stats.gumbel_r(3, 2)
    for d in Gumbel(3, 2), GuidedGumbel(3, 2):
        np.testing.assert_allclose(d.quantile(p), reference.ppf(p.astype(float)), rtol=1e-5)
        np.testing.assert_allclose(d.interval(1 - 1e-12)[1], reference.isf(5e-13), rtol=1e-5)
        slope = jax.grad(lambda d: d.quantile(0.999))(d)
        np.testing.assert_allclose([slope.loc, slope.scale], [1, stats.gumbel_r.ppf(0.999)], 1e-4)
    np.testing.assert_allclose(d.log_sf(150), reference.logsf(150), rtol=1e-5)
    np.testing.assert_allclose(Kumaraswamy(2, 3).quantile([0, 0.875, 1]), [0, 0.5**0.5, 1], 1e-6)


def test_a_family_of_counts():
    class Waiting(extend.Univariate):
        chance: jax.Array = extend.parameter(pj.constraints.Interval(0, 1))
        support = pj.constraints.count

        def _log_prob(self, x):
            return jnp.log(self.chance) + x * jnp.log1p(-self.chance)

        def _log_cdf(self, x):
            return jnp.log(-jnp.expm1((x + 1) * jnp.log1p(-self.chance)))

    d, k = Waiting(0.2), np.array([0.0, 1, 7, 30])
    extend.check_family(d)
    np.testing.assert_array_equal(d.quantile(d.cdf(k)), k)
    np.testing.assert_allclose(Waiting.fit(k).chance, 1 / (1 + k.mean()), rtol=1e-5)


RANGES = {
    "Interval(-1, 1)": (pj.constraints.Interval(-1, 1), [-0.999, 0.3]),
    "Interval(2, inf)": (pj.constraints.Interval(2, np.inf), [2.5, 1e4]),
    "Interval(-inf, 0)": (pj.constraints.Interval(-np.inf, 0), [-1e-3, -40]),
    "positive_definite": (pj.constraints.positive_definite, [[2, 0.5], [0.5, 1]]),
    "positive_vector": (pj.constraints.positive_vector, [2, 0.5]),
}


@pytest.mark.parametrize(("constraint", "value"), RANGES.values(), ids=RANGES)
def test_a_parameter_in_any_set_is_unconstrained(constraint, value):
    class Holder(pj.Distribution):
        held: jax.Array = extend.parameter(constraint)
        support = pj.constraints.real

    raw, constrain = pj.unconstrain(Holder(value))
    np.testing.assert_allclose(jax.jit(constrain)(raw).held, value, rtol=1e-5)

    def free(raw):
        held = constrain({"held": raw}).held
        return held[np.tril_indices(2)] if held.ndim == 2 else held

    want = np.linalg.slogdet(jax.jit(jax.jacfwd(free))(raw["held"]))[1]
    np.testing.assert_allclose(jax.jit(constrain.log_det_jacobian)(raw), want, rtol=1e-5, atol=1e-6)
    for far in (-1e3, 1e3) if constraint.ndim < 2 else ():
        assert constraint.contains(jax.jit(constrain)({"held": raw["held"] * 0 + far}).held).all()


def test_a_family_of_vectors_with_a_setting_and_its_own_constructor(tmp_path):
    @extend.register("tests.Ball")
    class Ball(pj.Distribution):
        centre: jax.Array = extend.parameter(pj.constraints.real_vector)
        precision: jax.Array = extend.parameter(pj.constraints.positive)
        stretch: float = eqx.field(static=True, default=1.0)
        support = pj.constraints.real_vector

        def __init__(self, centre, std, stretch=1.0):
            self.centre, self.precision, self.stretch = centre, std**-2, stretch

        def _log_prob(self, x):
            precision = self.precision * self.stretch
            squares = ((x - self.centre) ** 2).sum(-1)
            return (x.shape[-1] * jnp.log(precision / (2 * jnp.pi)) - precision * squares) / 2

    x = RNG.normal([1, -20, 300], 2, (50, 3))
    d = Ball.fit(x, stretch=0.5)
    np.testing.assert_allclose([*d.centre, d.precision], [*x.mean(0), 2 / x.var(0).mean()], 1e-4)
    pj.save(tmp_path / "d", d)
    chex.assert_trees_all_equal(pj.load(tmp_path / "d"), d)
    assert Ball(np.zeros((4, 3)), 2.0).precision.shape == (4,)


def test_plots_and_numpyro_take_it():
    pytest.importorskip("matplotlib").use("Agg")
    x, y = pj.plot.density(Maxwell(2.0)).lines[0].get_data()
    np.testing.assert_allclose(y, stats.maxwell(scale=2).pdf(x), rtol=1e-4, atol=1e-7)
    assert pj.plot.intervals(Kumaraswamy([1, 2], 3)).lines[0].get_xdata()[0] == pytest.approx(
        0.2063, 1e-3
    )
    pytest.importorskip("numpyro")
    assert pj.interop.to_numpyro(Kumaraswamy(1, 3)).log_prob(0.5) == pytest.approx(np.log(0.75))


def test_a_file_names_the_class_that_a_process_lacks(tmp_path):
    pj.save(tmp_path / "d", pj.Independent(Maxwell([1, 2])))
    program = f"""
import sys, prmljax as pj
try:
    pj.load({str(tmp_path / "d")!r})
except ValueError as error:
    print(error, "tests" in sys.modules)
"""
    root = Path(__file__).parents[2]
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=root)
    assert "the class 'tests.Maxwell', which this process does not know" in run.stdout, run.stderr
    assert run.stdout.endswith("False\n")


def test_a_class_that_is_defined_again_takes_its_name(tmp_path):
    def define():
        @extend.register("tests.Again")
        class Again(Gumbel):
            pass

        return Again

    for _ in range(2):
        cls = define()
        pj.save(tmp_path / "d", cls(1, 2))
        assert type(pj.load(tmp_path / "d")) is cls


class Loose(Gumbel):
    table: jax.Array


class Whole(Gumbel):
    sides: jax.Array = extend.parameter(pj.constraints.count)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: extend.register("Beta")(Gumbel), ValueError, "needs your own prefix"),
        (lambda: extend.register("tests.Maxwell")(Gumbel), ValueError, "outside.Maxwell already"),
        (lambda: extend.register(Gumbel), TypeError, "takes a name"),
        (lambda: extend.register("tests.dict")(dict), TypeError, "not a distribution or a model"),
        (lambda: extend.parameter("positive"), TypeError, "one of pj.constraints"),
        (lambda: pj.save("unwritten", Gumbel(0, 1)), TypeError, "use `extend.register`"),
        (lambda: Loose(0, 1, jnp.ones(3)), TypeError, "the field table of Loose"),
        (lambda: Whole.fit([1.0, 2]), TypeError, "needs sides"),
        (lambda: Gumbel.fit([1.0, 2], shape=1), TypeError, "no parameter 'shape' to fix"),
        (lambda: Rayleigh.fit([1.0, 2]), TypeError, "needs every field to be an `extend.param"),
        (lambda: Kumaraswamy.fit([0.5, 2]), ValueError, r"x\[1\] is 2"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Kumaraswamy([2, 0.5], [3, 0.7]),
        lambda: Maxwell(2),
        lambda: Gumbel(1e3, 0.5),
        lambda: InverseGaussian(1.5, 4.0),
    ],
)
def test_a_right_family_passes_its_checks(make):
    assert extend.check_family(make()) is None


# In each class the parameters choose the fault, so that its cases share their programs.


class FaultyKumaraswamy(Kumaraswamy):
    """Its density and its draws are these percentages of the true ones."""

    mass: jax.Array = extend.parameter(pj.constraints.count)
    reach: jax.Array = extend.parameter(pj.constraints.count)

    def _log_prob(self, x):
        return super()._log_prob(x) + jnp.log(self.mass / 100)

    def _sample(self, key):
        return super()._sample(key) * self.reach / 100


class FaultyGumbel(Gumbel):
    """Its cdf has a power, in percent. Its quantile inverts that, unless it is `mistaken`."""

    power: jax.Array = extend.parameter(pj.constraints.count)
    mistaken: jax.Array = extend.parameter(pj.constraints.count)

    def _log_cdf(self, x):
        return super()._log_cdf(x) * self.power / 100

    def _quantile(self, p):
        height = jnp.where(self.mistaken == 1, p, -jnp.log(p) * 100 / self.power)
        return self.loc - self.scale * jnp.log(height)


def log_beta(a):
    return gammaln(a).sum(-1) - gammaln(a.sum(-1))


@functools.cache
def faulty(base):
    class Faulty(base):
        """With rising concentrations it is 5% too heavy; with others its draws lean to class 0."""

        def _rises(self):
            return self.concentration[..., 0] < self.concentration[..., -1]

        def _log_prob(self, x):
            a = self.concentration
            if base is pj.Dirichlet:
                value = ((a - 1) * jnp.log(x)).sum(-1)
            else:
                value = gammaln(x.sum(-1) + 1) - gammaln(x + 1).sum(-1) + log_beta(a + x)
            return value - log_beta(a) + jnp.where(self._rises(), jnp.log(1.05), 0)

        def _sample(self, key):
            leaning = self.concentration.at[..., 0].multiply(jnp.where(self._rises(), 1, 1.1))
            return base._sample(eqx.tree_at(lambda d: d.concentration, self, leaning), key)

    return Faulty


class LightPoisson(pj.Poisson):
    def _log_prob(self, x):
        return x * jnp.log(self.rate) - self.rate - gammaln(x + 1) + jnp.log(0.99)


class FastMaxwell(Maxwell):
    def _sample(self, key):
        return 1.1 * super()._sample(key)

    @property
    def mean(self):
        return self.scale


NORMALISED, SAMPLER = "the density is normalised", "the sampler follows the density"
IDENTITY = "−∇ln g(η) = E[u(x)]"
BROKEN = {
    "heavy": (lambda: FaultyKumaraswamy(2, 3, 101, 100), [NORMALISED]),
    "short draws": (lambda: FaultyKumaraswamy(2, 3, 100, 97), [SAMPLER]),
    "draws outside": (lambda: FaultyKumaraswamy(2, 3, 100, 200), ["draws lie in the support"]),
    "cdf": (lambda: FaultyGumbel(0, 1, 105, 0), ["the cdf is the density's"]),
    "quantile": (lambda: FaultyGumbel(0, 1, 100, 1), ["the quantiles invert the cdf"]),
    "heavy vectors": (lambda: faulty(pj.Dirichlet)([1, 2, 3]), [NORMALISED]),
    "other vectors": (lambda: faulty(pj.Dirichlet)([3, 2, 1]), [SAMPLER, IDENTITY]),
    "heavy count vectors": (lambda: faulty(pj.DirichletMultinomial)(9, [1, 2, 3.3]), [NORMALISED]),
    "other count vectors": (lambda: faulty(pj.DirichletMultinomial)(9, [3, 2, 1]), [SAMPLER]),
    "light counts": (lambda: LightPoisson(4), [NORMALISED]),
    "two faults": (lambda: FastMaxwell(2), [SAMPLER, "the mean is the density's", IDENTITY]),
}


@pytest.mark.parametrize(("make", "rules"), BROKEN.values(), ids=BROKEN)
def test_the_checks_name_the_broken_rules_and_no_others(make, rules):
    with pytest.raises(AssertionError) as caught:
        extend.check_family(make())
    assert [line[2:].split(":")[0] for line in str(caught.value).splitlines()[1:]] == rules
