"""The lines and bars that each plot puts on its axes agree with SciPy's distributions."""

import sys

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import prmljax as pj
from tests.user_families import InverseGaussian

plt = pytest.importorskip("matplotlib.pyplot")
FigureCanvasAgg = pytest.importorskip("matplotlib.backends.backend_agg").FigureCanvasAgg
pytestmark = pytest.mark.logic

ODD = ["$5 to $9", r"$\nonsense{$", "_hidden"]


@pytest.fixture(autouse=True)
def _every_figure_renders_with_labelled_axes():
    plt.switch_backend("agg")
    yield
    figures = list(map(plt.figure, plt.get_fignums()))
    plt.close("all")
    for figure in figures:
        figure.set_dpi(30)
        FigureCanvasAgg(figure).draw()
        assert figure.axes[0].get_xlabel()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def assert_draws(line, reference):
    x, y = line.get_xydata().T
    np.testing.assert_allclose(y, reference.pdf(x), rtol=2e-3, atol=1e-5 * y.max())
    assert np.trapezoid(y, x) > 0.99


def test_a_narrow_member_beside_wide_ones_with_labels_that_look_like_markup():
    a, b = [2.0, 3e6, 9.0], [5.0, 7e6, 3.0]
    ax = pj.plot.density(pj.Beta(a, b), labels=ODD)
    for line, *shapes in zip(ax.lines, a, b, strict=True):
        assert_draws(line, stats.beta(*shapes))
    assert legend(ax) == ODD


def test_the_view_follows_the_quantiles_and_keeps_what_was_drawn():
    ax = pj.plot.density(pj.Normal(1000.0, 0.01))
    np.testing.assert_allclose(ax.get_xlim(), [999.963, 1000.037], atol=0.005)
    assert pj.plot.density(pj.Normal(1001.0, 0.1), ax=ax) is ax
    assert ax.get_xlim()[0] < 999.97 < 1001.3 < ax.get_xlim()[1]
    assert ax.get_ylim()[1] > 39.9


def test_data_with_gaps_and_an_outlier_are_on_the_scale_of_the_density():
    x = np.append(np.random.default_rng(0).wald(1.5, 4, 999), [1e9, np.nan])
    ax = pj.plot.density(InverseGaussian(1.5, 4.0), x)
    assert ax.get_xlim()[1] < 10
    area = sum(bar.get_width() * bar.get_height() for bar in ax.patches)
    np.testing.assert_allclose(area, (x < ax.get_xlim()[1]).sum() / 1000)


def test_counts_are_marks():
    x, y = pj.plot.density(pj.Poisson(3.0)).lines[0].get_xydata().T
    np.testing.assert_allclose(np.nan_to_num(y), stats.poisson.pmf(x, 3), rtol=1e-5)
    assert np.nansum(y) > 0.995


def test_angles_are_polar_unless_too_narrow_to_see():
    ax = pj.plot.density(pj.VonMises(3.0, 2.0), [3.1, -3.1, 6.2])
    assert ax.name == "polar"
    assert_draws(ax.lines[0], stats.vonmises(2, 3))
    assert sum(bar.get_width() * bar.get_height() for bar in ax.patches) == pytest.approx(1)
    narrow = pj.plot.density(pj.VonMises(np.pi, 1e4))
    assert narrow.name == "rectilinear"
    assert np.ptp(narrow.get_xlim()) < 0.1


def test_contours_hold_their_mass():
    covariance = np.array([[2, 0.9], [0.9, 1]])
    (contours,) = pj.plot.density(pj.MultivariateNormal([1.0, -1], covariance)).collections
    for path, mass in zip(contours.get_paths(), (0.99, 0.9, 0.5), strict=True):
        z = path.vertices - [1, -1]
        inside = stats.chi2.cdf((z @ np.linalg.inv(covariance) * z).sum(1), 2)
        np.testing.assert_allclose(inside, mass, atol=4 * np.sqrt(mass * (1 - mass) / 2048))


def test_a_simplex_a_pair_and_neighbours_are_drawn_in_their_own_coordinates():
    (line,) = pj.plot.density(pj.Dirichlet([2.0, 5]), [[0.2, 0.8], [0.4, 0.6]]).lines
    assert_draws(line, stats.beta(2, 5))

    ax = pj.plot.density(pj.NormalGamma(1.0, 2.0, 9.0, 3.0), ([0.5, 1.5, 1.0], [2.0, 3.0, 4.0]))
    contours, dots = ax.collections
    mean, precision = contours.get_paths()[-1].vertices.T
    heights = stats.gamma.pdf(precision, 9, scale=1 / 3)
    heights *= stats.norm.pdf(mean, 1, (2 * precision) ** -0.5)
    np.testing.assert_allclose(heights, heights.mean(), rtol=0.01)
    np.testing.assert_array_equal(dots.get_offsets(), [[0.5, 2], [1.5, 3], [1, 4]])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("mean", "precision")

    points = np.array([0.0, 1, 3, 7])
    x, y = pj.plot.density(pj.KNNDensity(points, 2)).lines[0].get_xydata().T
    np.testing.assert_allclose(y, 2 / (4 * 2 * np.sort(abs(x[:, None] - points))[:, 1]), 1e-5)


def test_a_large_batch_is_thinned_and_says_so():
    ax = pj.plot.density(pj.Normal(np.arange(3000.0).reshape(3, -1), 1.0))
    assert (len(ax.lines), legend(ax)) == (50, ["50 of 3,000 members"])


def test_update_draws_the_posterior_and_a_proper_prior():
    ax = pj.plot.update(pj.BernoulliModel(pj.Beta(2.0, 3.0)).update([1, 1, 0, 1]))
    for line, shapes in zip(ax.lines, [(5, 4), (2, 3)], strict=True):
        assert_draws(line, stats.beta(*shapes))
    assert (legend(ax), ax.get_xlabel()) == (["posterior", "prior"], "probability")

    x = [1.0, 2, 4, 7, 3, 2, 5, 4, 9]
    model = pj.NormalModel.noninformative().update(x, groups=[0] * 8 + [1], num_groups=2)
    (line,) = pj.plot.update(model, labels=["enough", "one row"]).lines
    assert_draws(line, stats.t(7, np.mean(x[:8]), stats.sem(x[:8])))
    assert line.get_label() == "enough"


def test_update_draws_a_shared_prior_once_and_others_in_their_members_colours():
    shared = pj.BernoulliModel(pj.Beta(2.0, 3.0)).update([[1, 0, 1]])
    assert len(pj.plot.update(shared).lines) == 3 + 1
    ax = pj.plot.update(shared.with_prior(pj.Beta([2.0, 4, 6], 3.0)), labels=ODD)
    assert legend(ax) == [*ODD, "prior"]
    for posterior, prior, alpha in zip(ax.lines[:3], ax.lines[3:], [2, 4, 6], strict=True):
        assert_draws(prior, stats.beta(alpha, 3))
        assert prior.get_color() == posterior.get_color()


def bars(ax):
    return np.array(ax.collections[0].get_segments())[..., 0]


def test_intervals_are_named_or_ranked():
    ax = pj.plot.intervals(pj.Normal([3.0, 1, 2], 2.0), ODD, 0.8)
    np.testing.assert_allclose(bars(ax).T, stats.norm.interval(0.8, [3, 1, 2], 2), rtol=1e-6)
    assert [text.get_text() for text in ax.get_yticklabels()] == ODD
    loc = np.random.default_rng(0).permutation(60)
    np.testing.assert_allclose(bars(pj.plot.intervals(pj.Normal(loc, 1))).mean(1), range(60), 1e-6)


MATRIX = np.array([[2, 0.5], [0.5, 1]])


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: pj.Dirichlet([2.0, 5]), stats.dirichlet([2, 5])),
        (lambda: pj.Wishart(5.0, MATRIX), stats.wishart(5, MATRIX)),
        (lambda: pj.InverseWishart(9.0, MATRIX), stats.invwishart(9, MATRIX)),
        (
            lambda: pj.MultivariateStudentT(4.0, [9.0, 5], scale_matrix=MATRIX),
            stats.multivariate_t([9, 5], MATRIX, 4),
        ),
    ],
)
def test_arrays_are_drawn_as_their_marginals(make, draw):
    x = draw.rvs(40_000, random_state=0)
    x = x.diagonal(0, 1, 2) if x.ndim == 3 else x
    found = bars(pj.plot.intervals(make(), mass=0.5))
    np.testing.assert_allclose(found.T, np.quantile(x, [0.25, 0.75], 0), rtol=0.02)


def test_shrunken_effects_are_drawn_against_their_estimates():
    x = np.r_[30, np.nan, -20, np.random.default_rng(0).normal(size=5000)]
    shrunk = pj.adaptive_shrinkage(x, 1.0, missing="omit")
    ax, mean = pj.plot.shrinkage(shrunk, 0.9), np.asarray(shrunk.mean)[2::-2]
    assert ax.get_title().endswith("of 5,002 effects")
    assert legend(ax) == ["lfsr ≥ 0.1", "lfsr < 0.1"]
    np.testing.assert_allclose(ax.lines[-1].get_xydata().T, [[-20, 30], mean], 1e-5)
    ends = np.array(ax.collections[-1].get_segments())[..., 1].T
    np.testing.assert_allclose(ends, np.array(shrunk.interval(0.9))[:, 2::-2], 1e-5)
    ax = pj.plot.intervals(pj.adaptive_shrinkage(x[[0, 2]], 1.0), ["$a", "b"])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$a", "b"]


def test_history_ends_with_the_steps_taken_and_names_what_it_tracks():
    losses = np.array([[3, 2, 1, np.nan], [5, 4, np.nan, np.nan]])
    ax = pj.plot.history(pj.Result(None, np.array([1, 4]), True, np.array([3, 2]), losses))
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], losses[:, :3])
    assert ax.get_ylabel() == "loss"
    mean = pj.robbins_monro(
        lambda m, x: {"m": m["m"] - x}, {"m": 0.0}, [1.0, 2, 6], pj.PowerSchedule(1)
    )
    ax = pj.plot.history(mean)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1, 1], [2, 1.5], [3, 3]])
    assert ax.get_ylabel() == "estimate"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pj.plot.density(pj.Dirichlet(np.ones(4))), ValueError, "has 3"),
        (lambda: pj.plot.density(pj.Normal(0, 1), np.ones((5, 2))), ValueError, r"shape \(N,\)"),
        (lambda: pj.plot.density(pj.Normal(0, 1), [np.nan]), ValueError, "no row without a gap"),
        (lambda: pj.plot.density(InverseGaussian(1.0, 2.0)), ValueError, "pass data"),
        (lambda: pj.plot.density(pj.PoissonModel.noninformative()), TypeError, "posterior"),
        (lambda: jax.jit(pj.plot.density)(pj.Normal(0, 1)), TypeError, "traced"),
        (lambda: pj.plot.intervals(pj.Normal([0, 1], 1), ["a"]), ValueError, "labels has 1"),
        (lambda: pj.plot.intervals(pj.Categorical([0.5, 0.5])), ValueError, "quantiles"),
        (lambda: pj.plot.update(pj.NormalModel.noninformative()), ValueError, "no member"),
        (lambda: pj.plot.update(pj.Normal(0, 1)), TypeError, "conjugate model"),
        (lambda: pj.plot.history([1.0]), TypeError, "Result"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[plot\]'"):
        pj.plot.density(pj.Normal(0.0, 1.0))


def test_intervals_of_a_table_are_named_by_its_keys():
    rows = pd.DataFrame({"site": ["$a$", "$a$", "b"], "page": [1, 1, 2], "x": [1, 1, 0]})
    table = pj.KeyedModel(pj.BernoulliModel(pj.Beta(1.0, 1.0)), ["site", "page"]).update(rows, "x")
    ax = pj.plot.intervals(table, mass=0.5)
    labels = ax.get_yticklabels()
    assert [label.get_text() for label in labels] == ["$a$, 1", "b, 2"]
    assert not labels[0].get_parse_math()
    assert ax.get_xlabel() == "probability: median and 50% interval"
    np.testing.assert_allclose(ax.lines[0].get_xdata(), [0.5 ** (1 / 3), 1 - 0.5**0.5], 1e-5)
