"""Linear regression, against statsmodels and against dense algebra in mpmath."""

from functools import partial

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy import stats

import prmljax as pj
from prmljax.data import regression_statistics
from tests.datasets import table
from tests.manual import PROGRAMS
from tests.oracle import exactly
from tests.registry.arrays import gram, student
from tests.registry.models import VECTORS
from tests.tracing import compilations

pytestmark = pytest.mark.xdist_group(VECTORS)
Model, RNG = pj.LinearRegressionModel, np.random.default_rng
YEARS, SALES = np.arange(2020, 2026), [1, 3, 2, 5, 4, 6]
ROWS, FIRMS = 24, 11


def close(got, want, rtol, **options):
    np.testing.assert_allclose(np.asarray(got, float), want, rtol, equal_nan=False, **options)


def ols(x, features, intercept=True):
    sm = pytest.importorskip("statsmodels.api")
    design = np.asarray(features, float)
    return sm.OLS(np.asarray(x, float), sm.add_constant(design) if intercept else design).fit()


def vague(size, scale=1e3):
    return pj.MultivariateNormalGamma(np.zeros(size), 2, 1, scale_tril=scale * np.eye(size))


def shop(seed=0, noise=1.0):
    """Years, prices and a flag, in numbers that float32 holds."""
    rng = RNG(seed)
    columns = rng.integers(2000, 2026, ROWS), rng.normal(3e5, 1e4, ROWS), rng.random(ROWS) < 0.5
    features = np.float32(np.stack(columns, 1)).astype(float)
    x = (features - [2012, 3e5, 0]) @ [3, 2e-3, -5] + noise * rng.normal(size=ROWS)
    return np.float32(x).astype(float), features


def exact_evidence(prior, x, design):
    """The responses are jointly a Student t (PRML exercise 3.23)."""
    loc, a, b, factor = exactly((prior.loc, prior.concentration, prior.rate, prior.scale_tril))
    design = exactly(design)
    covariance = np.eye(len(x)) + design @ np.array(gram(factor).tolist()) @ design.T
    return student(2 * a, design @ loc, covariance * (b / a), exactly(x))


def with_ones(features):
    return np.column_stack([np.ones(len(features)), features])


def test_years_as_a_feature():
    model = Model.noninformative(1).update(SALES, features=YEARS)
    for d in model.marginals()["coefficients"], model.posterior():
        close(np.asarray(d.loc)[1], 0.8857143, 3e-7)
    predictive = model.predictive(features=[2022.5, 2030])
    close(predictive.scale, [1.048809, 2.032391], 1e-6)
    close(predictive.loc, [3.5, 3.5 + 7.5 * 31 / 35], 3e-7)
    assert (predictive.df.tolist(), predictive.loc.dtype) == ([4, 4], np.float32)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.logic
def test_each_firm_has_the_intervals_of_statsmodels(intercept):
    firms, names = table("AER", "Grunfeld"), ["value", "capital", "year"]
    ids = pd.factorize(firms["firm"])[0]
    model = Model.noninformative(3, intercept)
    model = model.update(firms["invest"], features=firms[names], groups=ids, num_groups=FIRMS)
    found, queries = model.marginals(), firms[names].to_numpy()[np.arange(FIRMS) * 20 + 19]
    ends = np.stack(found["coefficients"].interval(0.95), -1)
    predicted, fitted = np.stack(model.predictive(queries).interval(0.95), -1), model.mle()
    joint = model.posterior().mean_marginal().scale_matrix
    results = joint, found["variance"].mean, fitted.offset, fitted.matrix, fitted.covariance
    joint, variance, offset, slopes, noise = jax.device_get(results)
    for i, (_, firm) in enumerate(firms.groupby(ids)):
        want = ols(firm["invest"], firm[names], intercept)
        close((ends[i] - want.conf_int()) / want.bse[:, None], 0, 0, atol=1e-4)
        halves = np.array([[0.5, 0.5], [-0.5, 0.5]])  # the centre and the reach, as an end may be 0
        close(halves @ predicted[i], halves @ want.get_prediction().conf_int(obs=True)[-1], 1e-5)
        close((joint[i] - want.cov_params()) / np.outer(want.bse, want.bse), 0, 0, atol=1e-4)
        close(variance[i], stats.invgamma.mean(want.df_resid / 2, scale=want.ssr / 2), 1e-5)
        best = np.append(offset[i, : int(intercept)], slopes[i])
        close((best - want.params) / want.bse, 0, 0, atol=1e-4)
        close(noise[i], [[want.ssr / 20]], 1e-5)


def test_the_longley_data(dtype):
    data = table("datasets", "longley").drop(columns="rownames")
    x, features = data.pop("Employed"), data
    found = Model.noninformative(6).update(x, features=features).marginals()["coefficients"]
    want, single = ols(x, features), dtype == np.float32
    close(found.loc, want.params, 1e-4 if single else 1e-9)
    close(found.scale, want.bse, 1e-5 if single else 1e-9)
    ends = np.stack(pj.interop.to_scipy(found).interval(0.95), -1)
    missed = (ends - want.conf_int()) / want.bse[:, None]
    close(missed, 0, 0, atol=1e-4 if single else 1e-9)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_evidence_is_a_multivariate_t(intercept, dtype):
    x, features = shop()
    design, size = with_ones(features) if intercept else features, 3 + intercept
    tilted = np.tril(RNG(1).normal(size=(size, size)), -1) + 2 * np.eye(size)
    for prior in (
        vague(size),
        vague(size, 1.0),
        pj.MultivariateNormalGamma(np.ones(size) / 4, 3, 2, scale_tril=tilted),
        pj.MultivariateNormalGamma(np.zeros(size), 1e7, 3e9, scale_tril=1e-7 * np.eye(size)),
    ):
        model = Model(prior, intercept=intercept).update(x, features=features)
        close(
            model.log_evidence(), float(exact_evidence(prior, x, design)), 64 * np.finfo(dtype).eps
        )


@pytest.mark.logic
def test_the_predictive_under_a_proper_prior_is_a_ratio_of_evidences():
    (x, features), prior = shop(), vague(4)
    model = Model(prior).update(x, features=features, weights=np.arange(ROWS) > 0)
    whole, rest = (exact_evidence(prior, x[i:], with_ones(features[i:])) for i in (0, 1))
    close(model.predictive(features[0]).log_prob(x[0]), float(whole - rest), 2e-5)


def by_parts(model, x, features):
    early = np.arange(ROWS) < 9
    first, second = model.update(x, features=features, weights=np.stack([early, ~early], 1))
    return first.merge(second)


def by_rows(model, x, features):
    for value, row in zip(x, features, strict=True):
        model = model.observe(value, features=row)
    return model


def discounted(model, x, features):
    model = model.update(x, features=features, weights=np.full(ROWS, 1 / 0.21))
    return model.discount(0.3).discount(0.7)


def streamed(model, x, features):
    chunks = ({"x": x[i : i + 5], "features": features[i : i + 5]} for i in range(0, ROWS, 5))
    return pj.stream(model, chunks, progress=False)


def at_once(model, x, features):
    return model.update(x, features=features)


def in_a_group(model, x, features):
    return model.update(x, features=features, groups=[1] * ROWS, num_groups=2)[1]


def sharded(model, x, features):
    rows = NamedSharding(
        jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu")), PartitionSpec("rows")
    )
    x, features = jax.device_put((np.float32(x), np.float32(features)), rows)
    return jax.device_get(model.update(x, features=features))


WAYS = [at_once, in_a_group, by_parts, by_rows, discounted, streamed, sharded]


@pytest.mark.parametrize("way", WAYS)
def test_a_close_fit_keeps_its_residuals(way):
    """R² is 1 − 1e-7, where the normal equations in float32 leave no digit of the variance."""
    x, features = shop(noise=0.01)
    found, want = way(Model.noninformative(3), x, features).marginals(), ols(x, features)
    assert 1 - want.rsquared < 2e-7
    close(found["coefficients"].scale, want.bse, 2e-4)
    close(found["coefficients"].loc, want.params, 3e-6)


@pytest.mark.parametrize("way", WAYS)
def test_collinear_features_under_a_vague_prior(way):
    x, features = shop()
    features[:, 1] = np.round(features[:, 1] / 100)
    features[:, 2] = features[:, 0] + 3 * features[:, 1]
    prior = vague(4)
    model = way(Model.noninformative(3), x, features).with_prior(prior)
    close(model.log_evidence(), float(exact_evidence(prior, x, with_ones(features))), 2e-5)
    # The data say nothing along (1, 3, −1), so the prior's own variance remains.
    factor = np.asarray(model.posterior().scale_tril, float)
    close(np.square([0, 1, 3, -1] @ factor).sum(), 11e6, 1e-4)


COLLINEAR = {
    "a multiple": lambda a, b: 0.1 * b,
    "a rounded difference": lambda a, b: (b + 0.37 * a) - b,
    "a sum": lambda a, b: 0.3 * a - 0.7 * b + 5,
    "constant": lambda a, b: 0 * a + 0.1,
}


def collinear(kind, groups):
    """A model whose group 1 is collinear, and whose groups from 3 on are empty; and its rows."""
    (x, features), ids = shop(), np.arange(ROWS) % 3
    features[:, 0] += RNG(2).random(ROWS)
    features[ids == 1, 2] = COLLINEAR[kind](*features[ids == 1, :2].T)
    model = Model.noninformative(3).update(x, features=features, groups=ids, num_groups=groups)
    return model, x, features


@pytest.mark.parametrize("kind", COLLINEAR)
def test_a_collinear_group_is_named_and_spares_the_others(kind, dtype):
    model, x, features = collinear(kind, 4)
    assert model.is_proper().tolist() == [True, False, True, False]
    with pytest.warns(UserWarning, match=r"collinear for 1 of 4 members, first \[1\]: feature 2"):
        loc = np.asarray(model.posterior().loc)
    assert np.isnan(loc).any(1).tolist() == [False, True, False, True]
    close(loc[2], ols(x[2::3], features[2::3]).params, 1e-3)


@pytest.mark.logic
@pytest.mark.parametrize("kind", COLLINEAR)
def test_every_result_names_a_collinear_group(kind):
    model, _, features = collinear(kind, FIRMS)
    for result in (
        lambda: model.marginals()["coefficients"].scale,
        lambda: model.predictive(features[:FIRMS]).loc,
        lambda: model.mle().offset,
    ):
        with pytest.warns(UserWarning, match=r"collinear for 1 of 11 members, first \[1\]"):
            seen = ~np.isnan(result()).reshape(FIRMS, -1).any(1)
        assert np.flatnonzero(seen).tolist() == [0, 2]


@pytest.mark.logic
def test_the_other_causes_of_an_improper_posterior():
    model = Model.noninformative(1)
    assert np.isnan(
        model.update(SALES, features=YEARS, weights=[1, 1, 0, 0, 0, 0]).posterior().rate
    )
    with pytest.warns(UserWarning, match="collinear: feature 0 is constant"):
        assert np.isnan(model.update(SALES, features=[7.1] * 6).posterior().rate)
    line = model.update(3 * YEARS - 6000, features=YEARS)
    with pytest.warns(UserWarning, match="fit x exactly"):
        assert np.isnan(line.posterior().rate)
    close(line.mle().matrix, [[3]], 1e-6)
    assert line.mle().scale_tril == 0


@pytest.mark.logic
def test_features_as_users_hold_them():
    polars, pyarrow = map(pytest.importorskip, ("polars", "pyarrow"))
    x, features = shop()
    columns = {
        "year": features[:, 0].astype(int),
        "price": features[:, 1],
        "on": features[:, 2] > 0,
    }
    want = Model(vague(4)).update(x, features=features)
    for frame in pd.DataFrame(columns), polars.DataFrame(columns), pyarrow.table(columns):
        model = Model(vague(4)).update(x, features=frame)
        chex.assert_trees_all_equal(model, want)
        close(model.predictive(frame).loc, want.predictive(features).loc, 0)


@pytest.mark.logic
def test_a_single_feature_needs_no_axis():
    one = Model(vague(2))
    want = one.update(SALES, features=YEARS[:, None])
    for model in (
        one.update(SALES, features=pd.Series(YEARS)),
        one.update(SALES[:5], features=list(YEARS[:5])).observe(6, features=2025),
        pj.stream(one, [{"x": SALES, "features": YEARS}], progress=False),
        one.update(np.stack([SALES] * 2, 1), features=np.stack([YEARS] * 2, 1))[1],
        one.update(np.stack([YEARS, SALES], 1), features=YEARS)[1],
    ):
        chex.assert_trees_all_close(model.statistics, want.statistics, rtol=1e-6)
    places = 2030, [2030], YEARS, YEARS[:, None]
    shapes = [jax.eval_shape(partial(want.predictive, at)).batch_shape for at in places]
    assert shapes == [(), (), (6,), (6,)]


@pytest.mark.logic
def test_a_gap_in_a_feature_is_named_or_omitted():
    (x, features), model = shop(), Model(vague(4))
    want = model.update(x, features=features, weights=np.arange(ROWS) > 0)
    features[0, 1] = np.nan
    with pytest.raises(ValueError, match=r"features\[0, 1\] is nan; pass missing='omit'"):
        model.update(x, features=features)
    got = model.update(x, features=features, missing="omit")
    chex.assert_trees_all_close(got.statistics, want.statistics, rtol=1e-6)


@pytest.mark.logic
def test_times_that_float32_cannot_hold_give_the_slopes_of_their_offsets():
    x, features = shop()
    features[:, 1] = 1.7e9 + 200 * RNG(0).normal(size=ROWS)
    far, near = (
        Model.noninformative(3).update(np.float32(x), features=f).broadcast_to(FIRMS).mle().matrix
        for f in (features, features - np.array([0, 1.7e9, 0]))
    )
    np.testing.assert_allclose(far, near, rtol=1e-4)


BAD = {
    r"features must have shape \(6, 2\), but has \(6,\)": lambda m: m.update(SALES, features=YEARS),
    r"features must end in the shape \(2,\)": lambda m: m.predictive([1, 2, 3]),
    r"features\[1\] is inf": lambda m: m.predictive([1, np.inf]),
    r"features \(3,\), model \(4,\)": lambda m: m.broadcast_to(4).predictive(np.ones((3, 2))),
    "numbers of features differ: 2 and 1": lambda m: m.merge(Model.noninformative(1)),
    "dim must be the number of features": lambda m: Model.noninformative(0),
    "none for a feature": lambda m: Model(vague(1)),
}


@pytest.mark.logic
@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        BAD[message](Model.noninformative(2))


@pytest.mark.logic
@pytest.mark.parametrize("intercept", [True, False])
def test_a_saved_model_comes_back(intercept, tmp_path):
    x, features = shop()
    for empty in (
        Model.noninformative(3, intercept),
        Model(vague(3 + intercept), intercept=intercept),
    ):
        model = empty.update(x, features=features)
        pj.save(tmp_path / "model", model)
        loaded = pj.load(tmp_path / "model")
        assert jax.tree.structure(loaded) == jax.tree.structure(model)
        assert all(map(np.array_equal, *map(jax.tree.leaves, (loaded, model))))


@pytest.mark.logic
def test_a_new_number_of_rows_or_groups_compiles_nothing():
    def run(groups):
        data, ids = RNG(0).normal(size=(10 * groups, 2)), np.arange(10 * groups) % groups
        model = Model.noninformative(1)
        model = model.update(data[:, 0], features=data[:, 1], groups=ids, num_groups=groups)
        proper = model.merge(model).with_prior(vague(2))
        found = model.marginals()["coefficients"].interval(0.9), model.predictive(data[:groups, 1])
        return found, model.mle(), proper.log_evidence(), model[0].predictive(data[:, 1])

    run(190)
    with compilations() as seen:
        run(197)
    assert not seen


def test_many_features_in_uneven_groups(monkeypatch):
    """On a CPU, these rows are sorted into runs before they are summed."""
    rng, seen, arrange = RNG(0), [], regression_statistics.in_runs
    monkeypatch.setattr(
        regression_statistics, "in_runs", lambda *a: seen.append(arrange(*a)) or seen[-1]
    )
    ids = rng.permutation(np.repeat([0, 1, 3, 4, -1], [600, 32, 1, 300, 7]))
    features = np.float32(rng.normal([2020, 3e4, 0, 0, 0, 0], size=(len(ids), 6)))
    x = np.float32(features @ np.arange(6) / 100 + ids + rng.normal(size=len(ids)))
    counts, model = rng.integers(1, 4, len(ids)) * (rng.random(len(ids)) < 0.9), Model(vague(7))
    features[counts == 0, 2] = np.nan
    options = {"features": features, "groups": ids, "num_groups": 5, "missing": "omit"}
    for weights, repeats in (counts, counts), (None, counts > 0):
        found = Model.noninformative(6).update(x, weights=weights, **options)
        assert found.count.tolist() == np.bincount(ids + 1, repeats)[1:].tolist()
        coefficients = found.marginals()["coefficients"]
        for group in 0, 1, 4:
            rows = np.repeat(np.arange(len(ids)), repeats * (ids == group))
            got, want = jax.device_get(coefficients[group]), ols(x[rows], features[rows])
            close((got.loc - want.params) / want.bse, 0, 0, atol=1e-5)
            close(got.scale, want.bse, 1e-6)
    assert [block.length > 1 for block in seen] == [True, True]
    row = np.flatnonzero((counts > 0) & (ids == 3))[0]
    with pytest.raises(ValueError, match=rf"weights\[{row}\] is -1"):
        model.update(x, weights=np.where(ids == 3, -1, counts), **options)
    with pytest.raises(ValueError, match=rf"x\[{row}\] is inf"):
        model.update(np.where(ids == 3, np.inf, x), **options)


@pytest.mark.logic
def test_a_learned_prior_has_the_most_evidence():
    """Moving a feature's origin only renames the coefficients, so the best evidence stays."""
    rng, groups = RNG(0), 250
    ids, noise = np.arange(12 * groups) % groups, rng.gamma(4, 1 / 4, groups) ** -0.5
    lines = [5, 0.5] + noise[:, None] * rng.normal(size=(groups, 2)) * [2, 0.3]
    years = rng.integers(-5, 6, len(ids))
    x = lines[ids, 0] + lines[ids, 1] * years + noise[ids] * rng.normal(size=len(ids))
    truth = pj.MultivariateNormalGamma([5, 0.5], 4, 4, scale_tril=np.diag([2, 0.3]))
    centred, moved = (
        Model.noninformative(1).update(x, features=years + shift, groups=ids, num_groups=groups)
        for shift in (0, 2020)
    )
    result = pj.empirical_bayes(moved, steps=600)  # the intercept and the slope all but coincide
    assert result.converged
    # Twice the gain over the true prior is a χ² of 7 degrees of freedom.
    assert 0 < -result.loss - centred.with_prior(truth).log_evidence().sum() < 12
    close(result.value.loc[1], 0.5, 0.1)


@pytest.mark.logic
def test_thompson_sampling_learns_the_best_arm():
    names, page = {"jax": jax, "jnp": jax.numpy, "pj": pj}, PROGRAMS["bandit.md"]
    exec(page[page.index("truth = ") :], names)
    rewards = with_ones(RNG(0).normal(size=(10_000, 2))) @ np.asarray(names["truth"]).T
    at_random = (rewards.max(1) - rewards.mean(1)).mean()
    assert 0.9 < at_random < 1.2
    assert names["regret"].mean() < at_random / 20
    assert names["regret"][1000:].mean() < 0.02


@pytest.mark.logic
def test_python_numbers_have_no_say_in_the_dtype(x64):
    prior = pj.MultivariateNormalGamma(np.zeros(2, "f4"), 2, 1, scale_tril=np.eye(2, dtype="f4"))
    model = Model(prior).update([1.0, 2.5], features=[0.5, 1.5]).observe(1.0, features=0.5)
    assert jax.eval_shape(lambda: model.predictive(2.0)).loc.dtype == np.float32
    assert jax.eval_shape(lambda: model.predictive(np.ones(1))).loc.dtype == np.float64


@pytest.mark.parametrize("size", [14, 40])
def test_fewer_rows_than_features_that_dwarf_the_prior(size):
    rng, members = np.random.default_rng(0), 24
    features, x = 1e5 * rng.normal(size=(6, members, size)), 3 * rng.normal(size=(6, members))
    unit = np.eye(size + 1)
    prior = pj.MultivariateNormalGamma(0 * unit[0], 1.0, 1.0, scale_tril=100 * unit)
    model = Model(prior).update(x[:3], features=features[:3]).update(x[3:], features=features[3:])
    design = np.concatenate([np.ones((6, members, 1)), features], -1).swapaxes(0, 1)
    shapes = np.eye(6) + 1e4 * design @ design.mT
    want = [stats.multivariate_t.logpdf(y, None, s, 2) for y, s in zip(x.T, shapes, strict=True)]
    close(model.log_evidence(), want, 2e-6)
    posterior = model.posterior()
    close(posterior.rate, np.ones(members), 1e-6)
    # Across the rows the prior's variance is whole, and along them next to none is left.
    close(np.square(posterior.scale_tril).sum((1, 2)), np.full(members, 1e4 * (size - 5)), 1e-5)
