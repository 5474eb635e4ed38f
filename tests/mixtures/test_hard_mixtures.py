"""Plateaus, narrow components, gaps and weights of 0."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import prmljax as pj
from prmljax.numerics.solvers.fixed_point import fixed_point

pytestmark = pytest.mark.logic
KEY = jax.random.key(0)


def quantiles(count):
    return stats.norm.ppf((np.arange(count) + 0.5) / count)


Q = quantiles(300)


PLATEAU = np.r_[quantiles(1500), 1.5 + quantiles(500)]


def test_a_plateau_is_not_taken_for_the_maximum(dtype):
    result = pj.em(pj.Mixture([0.7, 0.3], pj.Normal([-0.1, 1.3], 1)), PLATEAU)
    np.testing.assert_allclose(result.value.weights, [0.764, 0.236], atol=0.01)


def plain_em(x, weights, loc, scale):
    """The loss at each step of textbook EM in float64, until a step gains under 1e-11."""
    losses = [np.inf]
    while len(losses) < 3 or losses[-2] - losses[-1] > 1e-11:
        joint = np.log(weights / scale)[:, None] - ((x - loc[:, None]) / scale[:, None]) ** 2 / 2
        losses.append(np.log(2 * np.pi) / 2 - np.logaddexp(*joint).mean())
        shares = special.softmax(joint, 0)
        weights, loc = shares.mean(1), shares @ x / shares.sum(1)
        scale = np.sqrt((shares * (x - loc[:, None]) ** 2).mean(1) / weights)
    return losses[1:]


@pytest.mark.parametrize(
    ("sizes", "gap", "width", "unit"),
    [((300, 300), 2, 1, 1), ((570, 30), 2, 0.7, 1e-12), ((200, 400), 1.5, 0.6, 1e6)],
    ids=["even", "a small shoulder", "nested"],
)
def test_momentum_reaches_the_maximum_of_plain_em_three_times_sooner(sizes, gap, width, unit):
    x = np.r_[quantiles(sizes[0]), gap + width * quantiles(sizes[1])]
    weights, loc, scale = np.array([[0.6, 0.4], [-0.5, 2], [1, 1]])
    plain = plain_em(x, weights, loc, scale)
    result = pj.em(pj.Mixture(weights, pj.Normal(unit * loc, unit * scale)), unit * x)
    assert 3 * result.steps < len(plain)
    found = jax.tree.map(np.float64, result.value)
    each = stats.norm.pdf(x[:, None], found.components.loc / unit, found.components.scale / unit)
    assert -np.log(each @ found.weights / found.weights.sum()).mean() < plain[-1] + 1e-8
    history = np.asarray(result.history)[: int(result.steps)]
    assert np.diff(history).max() <= 4 * np.spacing(abs(history[-1]))


def test_derivatives_hold_where_plain_steps_would_be_too_slow(x64):
    rates = np.array([0, 0.9, 0.9995])

    def solution(shift):
        return fixed_point(lambda x, shift: rates * x + shift, np.zeros(3), shift)

    np.testing.assert_allclose(jax.jit(jax.jacrev(solution))(0.0), 1 / (1 - rates), rtol=1e-6)


def test_a_narrow_component_has_not_collapsed(dtype):
    x = np.r_[1e-3 * Q, 1e4 + 1e3 * Q]
    starts = [(pj.Normal([0, 1e4], [1, 1e3]), x)]
    if dtype == np.float32:  # each family has its own guard, with the same bounds
        starts += [(pj.StudentT(np.inf, [0, 1e4], [0.01, 1e3]), x)]
        starts += [(pj.MultivariateNormal([[0], [1e4]], [[[1]], [[1e6]]]), x[:, None])]
    for components, rows in starts:
        frozen = ["components.df"] * isinstance(components, pj.StudentT)
        d = pj.em(pj.Mixture([0.5, 0.5], components), rows, frozen=frozen).value
        np.testing.assert_allclose(np.asarray(d.components.std).min(), 0.000998, rtol=1e-3)


@pytest.mark.parametrize("start", [1e-2, 10])
def test_a_t_collapses_onto_ties_and_not_onto_rows_far_narrower_than_its_start(start):
    def scale(narrow):
        components = pj.StudentT(np.inf, [narrow.mean() + start, 1e4], [start, 1e3])
        x = np.r_[narrow, 1e4 + 1e3 * Q]
        found = pj.em(pj.Mixture([0.5, 0.5], components), x, frozen=["components.df"]).value
        return np.asarray(found.components.scale)[0]

    for width in 1e-4, 1e-9:
        np.testing.assert_allclose(scale(width * Q), width * Q.std(), rtol=1e-5)
    for tie in 0, 0.7:
        with pytest.warns(UserWarning, match="component 0 of the mixture has collapsed"):
            assert 0 < scale(tie + 0 * Q) < 0.1


def test_a_t_collapses_onto_a_line():
    x = np.r_[np.c_[Q, 0.3 * Q + 1], 50 + np.random.default_rng(0).normal(size=(300, 2))]
    components = pj.MultivariateStudentT(np.inf, [[0, 0], [50, 50]], scale_tril=np.eye(2))
    with pytest.warns(UserWarning, match="component 0 of the mixture has collapsed"):
        pj.em(pj.Mixture([0.5, 0.5], components), x, frozen=["components.df"])


def test_restarts_part_narrow_clusters_beside_a_wide_one():
    x = np.random.default_rng(0).normal([-2, 0.5, 30], [0.3, 1, 7], (150, 3)).ravel()
    d = pj.Mixture.fit(x, family=pj.Normal, num_components=3, key=KEY)
    np.testing.assert_allclose(np.sort(d.components.scale), [0.3, 1, 7], rtol=0.2)
    x = np.r_[1e-3 * Q, 1e4 + 1e3 * Q, 2e4 + 1e3 * Q]
    d = pj.Mixture.fit(x, family=pj.Normal, num_components=3, key=KEY)
    np.testing.assert_allclose(np.asarray(d.components.scale).min(), 0.000998, rtol=1e-3)


@pytest.mark.parametrize(("loc", "scale"), [(1e6, 0.08), (1.7e9, 200)])
def test_data_at_the_rounding_of_float32_are_refused(loc, scale):
    x = loc + scale * Q
    both, centres = np.r_[x, x + 20 * scale], [loc, loc + 20 * scale]
    with pytest.raises(ValueError, match="loses its spread when cast to float32"):
        pj.em(pj.Mixture([1.0], pj.Normal([loc], scale)), x)
    with jax.enable_x64():
        result = pj.em(pj.Mixture([0.5, 0.5], pj.Normal(centres, scale)), both)
        np.testing.assert_allclose(result.value.components.scale, x.std(), rtol=1e-6)


def test_components_that_coincide_are_not_identified():
    with pytest.warns(UserWarning, match="component 1 of the mixture coincides"):
        assert not pj.em(pj.Mixture([0.3, 0.7], pj.Normal([0, 0], 1)), np.r_[Q, 9 + Q]).converged


def test_a_quantile_in_a_gap(dtype):
    for scale in 1, 1e-3:
        d = pj.Mixture([0.5, 0.5], pj.Normal([0, 100], scale))
        low, middle, high = d.quantile([0.25, 0.5, 0.5001])
        assert 5 * scale < middle < 100 - 5 * scale
        want = stats.norm.ppf([0.5, 0.0002], [0, 100], scale)
        np.testing.assert_allclose([low, high], want, rtol=2e-6, atol=1e-5 * scale)


def test_a_weight_of_zero_has_a_derivative():
    def at(first, points, make):
        d = make(jax.numpy.stack([first, 1 - first]), points)
        return d.log_prob(0), d.cdf(0)

    slopes, want = jax.jit(jax.jacrev(at), static_argnums=2), [0.648721, 0.5 - stats.norm.cdf(-1)]
    zero, one, points = np.float32(0), np.float32(1), np.float32([0, 1])
    for make in (
        lambda w, points: pj.Mixture(w, pj.Normal(points, 1)),
        lambda w, points: pj.KernelDensity(points, 1.0, weights=w),
    ):
        np.testing.assert_allclose(slopes(zero, points, make), want, rtol=2e-6)
        np.testing.assert_allclose(slopes(one, points[::-1], make), np.negative(want), rtol=2e-6)


def test_the_mean_of_independent_angles():
    d = pj.Mixture([0.5, 0.5], pj.Independent(pj.VonMises([[3, 1], [-3, 2]], 4)))
    np.testing.assert_allclose(abs(d.mean), [np.pi, 1.5], rtol=1e-6)


def test_totals_that_differ_by_row():
    k, n = np.array([1, 2, 3, 18, 35, 70]), np.array([10, 20, 30, 20, 40, 80])
    options = {"num_components": 2, "key": KEY, "total_count": n}
    d = pj.Mixture.fit(k, family=pj.Binomial, **options)
    np.testing.assert_allclose(np.sort(d.components.probs[0]), [0.1, 0.8785714], rtol=1e-5)
    want = stats.binom.pmf(k[:, None], n[:, None], [0.1, 0.8785714]).mean(1)
    np.testing.assert_allclose(d.prob(k), want, rtol=1e-4)
    vectors = pj.Mixture.fit(np.c_[k, n - k], family=pj.Multinomial, **options)
    np.testing.assert_allclose(vectors.prob(np.c_[k, n - k]), want, rtol=1e-4)
    with pytest.raises(ValueError, match=r"at most total_count, but x\[3\] is 23"):
        pj.Mixture.fit(k + 5, family=pj.Binomial, **options)


def test_components_too_narrow_for_float32_are_refused():
    x = np.r_[Q, 1e9 + 100 * Q]
    with pytest.raises(ValueError, match="component 1 is only a few roundings wide"):
        pj.em(pj.Mixture([0.5, 0.5], pj.Normal([0.0, 1e9], [1.0, 100.0])), x)
