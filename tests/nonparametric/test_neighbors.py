"""Neighbours, their density and their votes, against float64 brute force."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import prmljax as pj
from prmljax.nonparametric.kd_tree import candidates
from tests.nonparametric.references import ball_volume, neighbors, normal
from tests.tracing import assert_derivatives, blend

DATA, QUERIES = normal(0, 9001, 6), normal(1, 400, 6)  # several tiles each way
SMALL, FEW, LABELS = normal(2, 40, 2), normal(3, 30, 2), np.arange(40) % 7 % 3
TRACED = jax.jit(pj.nearest_neighbors, static_argnums=2)


def apart(x, gap):
    return x + (np.arange(len(x), dtype=np.float32) % 3 - 1)[:, None] * gap


def with_sentinel(x):
    return np.concatenate([np.full_like(x[:1], 3e38), x[1:]])


HARD = {
    "plain": lambda x: x,
    "offset": lambda x: x + 1000,
    "clusters where the product is nearly enough": lambda x: apart(x, 10),
    "clusters where it misleads": lambda x: apart(x, 300),
    "clusters far apart": lambda x: apart(x, 1e5),
    "a lattice, full of ties": np.round,
    "duplicates": lambda x: DATA[np.arange(len(x)) % 900],
    "all the same": np.ones_like,
    "tiny": lambda x: x * 1e-25,
    "huge": lambda x: x * 1e25,
    "one entry near the largest float": lambda x: with_sentinel(x) if x is DATA else x,
}


@pytest.mark.parametrize("kind", HARD)
def test_exact(kind):
    """Concrete arrays go through a k-d tree where that proves its candidates, and traced do not."""
    data, queries = HARD[kind](DATA), HARD[kind](QUERIES)
    want = neighbors(data, queries, 7)
    for search in pj.nearest_neighbors, TRACED:
        distances, indices = search(data, queries, 7)
        assert_array_equal(indices, want[1])
        assert_allclose(distances, want[0], rtol=3e-7)


def test_a_search_sorts_no_row_of_distances_in_full():
    program = TRACED.lower(DATA, QUERIES, 7).compile().as_text()
    assert not re.search(r"= \(?f32.* sort\(", program)


@pytest.mark.logic
@pytest.mark.by_platform
@pytest.mark.parametrize("dim", [6, 21])
def test_both_sides_of_the_proof_in_few_features_and_in_many(dim):
    """Far from each other, clusters defeat the matrix product, and differences take over."""
    for gap in 0, 1e4:
        data, queries = apart(normal(0, 3000, dim), gap), apart(normal(1, 200, dim), gap)
        distances, indices = pj.nearest_neighbors(data, queries, 7)
        want = neighbors(data, queries, 7)
        assert_array_equal(indices, want[1])
        assert_allclose(distances, want[0], rtol=3e-7)


@pytest.mark.logic
def test_a_tree_serves_ordinary_and_rounded_data_but_not_many_copies():
    assert candidates(DATA, QUERIES, 7).shape == (400, 9)
    assert candidates(np.round(DATA[:, :3], 1), np.round(QUERIES[:, :3], 1), 7).shape == (400, 52)
    assert candidates(np.ones_like(DATA), QUERIES, 7) is None


@pytest.mark.logic
def test_a_tree_changes_no_estimate():
    labels, queries = np.arange(3000) % 7 % 3, QUERIES[:, :2].copy()
    classifier = pj.KNNClassifier(DATA[:3000, :2], labels, 5)
    found = neighbors(DATA[:3000, :2], queries, 5)
    shares = (labels[found[1]][..., None] == np.arange(3)).mean(1)
    assert_allclose(classifier.predict_proba(queries), shares, rtol=1e-6)
    assert classifier.loo_error() == jax.jit(pj.KNNClassifier.loo_error)(classifier)
    queries[:2, 0] = np.nan, np.inf
    want = np.log(5 / 3000 / (np.pi * found[0][2:, -1] ** 2))
    got = pj.KNNDensity(DATA[:3000, :2], 5).log_prob(queries)
    assert_allclose(got, [np.nan, -np.inf, *want], atol=3e-6)


@pytest.mark.logic
@pytest.mark.parametrize(("event", "k"), [((), 40), ((21,), 3)])
def test_scalars_many_features_and_every_point(event, k):
    data, queries = normal(0, 40, *event), normal(1, 6, *event)
    got = pj.nearest_neighbors(data, queries.reshape(2, 3, *event), k)
    for ours, theirs in zip(got, neighbors(data, queries, k), strict=True):
        assert_allclose(ours, theirs.reshape(2, 3, k), rtol=3e-7)


@pytest.mark.logic
def test_a_distance_of_zero_has_a_finite_gradient():
    total = jax.jit(jax.grad(lambda *ends: pj.nearest_neighbors(*ends, 3)[0].sum(), (0, 1)))
    data, query = total(np.array([[1.0, 1], [1, 1], [4, 5], [9, 9]]), np.ones(2))
    assert_allclose(data, [[0, 0], [0, 0], [0.6, 0.8], [0, 0]], rtol=1e-6)
    assert_allclose(query, [-0.6, -0.8], rtol=1e-6)


@pytest.mark.logic
def test_derivatives_of_the_density(x64):
    data, x = SMALL.astype(float), FEW[:3].astype(float)
    assert np.diff(neighbors(data, x, 4)[0]).min() > 2e-3  # no kink within the differences

    def f(t):
        return blend(pj.KNNDensity(data + t * data[::-1], 3).log_prob(x + t))

    assert_derivatives(jax.jit(f), second_order=True)


@pytest.mark.logic
def test_the_density_is_k_over_nv():
    x = FEW.copy()
    x[:2, 0] = np.nan, np.inf
    want = np.log(4 / (40 * ball_volume(2) * neighbors(SMALL, FEW, 4)[0][:, -1] ** 2))
    assert_allclose(pj.KNNDensity(SMALL, 4).log_prob(x), [np.nan, -np.inf, *want[2:]], atol=1e-6)


def vote(labels):
    counts = np.bincount(labels)
    return next(label for label in labels if counts[label] == counts.max())


@pytest.mark.logic
def test_votes_and_their_bayes_reading():
    model = pj.KNNClassifier(SMALL, LABELS, 4, num_classes=4)
    distances, indices = neighbors(SMALL, FEW, 4)
    votes = np.array([np.bincount(row, minlength=4) for row in LABELS[indices]])
    winners = list(map(vote, LABELS[indices]))
    assert (winners != votes.argmax(1)).any()  # some ties do not go to the lowest class
    assert_array_equal(model.predict(FEW), winners)
    assert_array_equal(model.predict_proba(FEW), votes / 4)
    assert_allclose(model.class_prior, np.bincount(LABELS, minlength=4) / 40, rtol=1e-6)
    joint = np.exp(model.class_log_density(FEW)) * np.asarray(model.class_prior)
    assert_allclose(joint, votes / (40 * np.pi * distances[:, -1:] ** 2), rtol=3e-6)
    assert_allclose(joint.sum(1), pj.KNNDensity(SMALL, 4).prob(FEW), rtol=3e-6)


@pytest.mark.logic
@pytest.mark.by_platform
def test_leave_one_out_error_with_copies():
    for data in SMALL, SMALL[np.arange(40) % 5]:
        wrong = 0
        for i in range(40):
            found = neighbors(np.delete(data, i, 0), data[i : i + 1], 4)[1][0]
            wrong += vote(np.delete(LABELS, i)[found]) != LABELS[i]
        assert_allclose(pj.KNNClassifier(data, LABELS, 4).loo_error(), wrong / 40, rtol=1e-6)


@pytest.mark.logic
def test_the_error_of_one_neighbour_is_between_the_bayes_error_and_twice_it():
    labels = np.arange(10_000) % 2
    error = pj.KNNClassifier(normal(0, 10_000) + 2 * labels, labels, 1).loo_error()
    first, second, bayes = stats.norm(0).pdf, stats.norm(2).pdf, stats.norm.sf(1)
    limit = integrate.quad(lambda x: first(x) * second(x) / (first(x) + second(x)), -9, 11)[0]
    assert bayes < error < 2 * bayes
    assert_allclose(error, limit, atol=0.015)  # Cover and Hart's limit, within 3 standard errors


@pytest.mark.logic
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pj.nearest_neighbors(SMALL, FEW, 41), "k must be at most .* 40, but is 41"),
        (lambda: pj.KNNDensity(SMALL, 0), "k must be a static integer of at least 1"),
        (lambda: pj.KNNDensity(SMALL, 2.5), "k must be a static integer"),
        (lambda: pj.KNNDensity([[0, 1], [2, np.nan]], 1), r"data\[1, 1\] is nan"),
        (lambda: pj.nearest_neighbors(SMALL, [0, np.nan], 1), r"queries\[1\] is nan"),
        (lambda: pj.nearest_neighbors(SMALL, QUERIES, 1), r"queries must end in the shape \(2,\)"),
        (lambda: pj.KNNClassifier([0, 1], [0, 2], 1, num_classes=2), r"0 to 1, .*\[1\] is 2"),
        (lambda: pj.KNNClassifier([0, 1], [0, -1], 1), r"labels\[1\] is -1"),
        (lambda: pj.KNNClassifier([0, 1], [0, 0.5], 1), r"labels\[1\] is 0.5"),
        (lambda: pj.KNNClassifier([0, 1], [0, 2**40], 1), "at most 2..24 classes"),
        (lambda: pj.KNNClassifier([0, 1], ["cat", "dog"], 1), "strings.*pandas.factorize"),
        (lambda: pj.KNNClassifier([0, 1], [0], 1), "labels has shape"),
        (lambda: pj.KNNClassifier([0, 1], [0, 1], 2).loo_error(), "k below the number of points"),
        (lambda: jax.jit(lambda y: pj.KNNClassifier(SMALL, y, 1))(LABELS), "need num_classes"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
