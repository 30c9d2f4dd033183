"""Sets beyond the sample size, with that size reduced: the search, the even sample, and the student's sample."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import create_blobs, normalise_rows, write_tiny_model
from sklearn.neighbors import NearestNeighbors

from gcd_trainer import RECIPES, ActiveLearner, CategoryDiscovery, cluster_accuracy, predict, train
from gcd_trainer.cluster import model, neighbours, sampling, search, space, updating


@pytest.fixture
def use_small_samples(monkeypatch):
    monkeypatch.setattr(sampling, "MIN_SAMPLE_SIZE", 500)
    monkeypatch.setattr(model, "_BLOCK_VALUES", 5000)
    monkeypatch.setattr(model, "_MAX_CACHED_ROWS", 500)
    monkeypatch.setattr(space, "_SAMPLE_SIZE", 250)


@pytest.mark.parametrize("seed", range(3))
def test_exact_search_equals_scikit_learns(monkeypatch, seed):
    monkeypatch.setattr(search, "_TILE_VALUES", 5000)
    features, queries = np.random.default_rng(seed).standard_normal((2, 300, 12), np.float32)
    distances, indices = NearestNeighbors(n_neighbors=4).fit(features).kneighbors(queries)
    actual_indices, squares = search.search_exactly(features, queries, 4)
    np.testing.assert_array_equal(actual_indices, indices)
    np.testing.assert_allclose(squares, distances**2, rtol=1e-4)


def test_indexed_search_finds_the_exact_neighbours_and_never_the_row_itself(monkeypatch):
    features = create_blobs([40] * 50, 0, seed=0)[0]
    features[1] = features[0]
    expected, _ = neighbours.find_nearest_neighbours(features, 5)
    for name in ("_MAX_EXACT_PAIRS", "_MIN_INDEXED_QUERIES"):
        monkeypatch.setattr(neighbours, name, 0)
    monkeypatch.setattr(search, "_QUERIES_PER_TASK", 700)
    actual, distances = neighbours.find_nearest_neighbours(features, 5)
    assert np.mean(actual == expected) > 0.98
    assert (actual != np.arange(len(features))[:, None]).all()
    np.testing.assert_allclose(distances, 1 - np.einsum("ij,ikj->ik", features, features[actual]), atol=1e-5)
    assert neighbours.find_nearest_neighbours(features, 600)[0].min() == 0  # more than the probed lists hold


@pytest.mark.parametrize("fraction", [0.5, 0.1, 0.01])
def test_cut_separation_equals_that_of_a_sample(fraction):
    values = np.sort(np.random.default_rng(0).standard_normal(10**6))
    low, high = np.split(values, [int(fraction * len(values))])
    expected = (high.mean() - low.mean()) / np.sqrt((low.var() + high.var()) / 2)
    assert sampling.compute_cut_separation(np.array([fraction])) == pytest.approx(expected, rel=0.01)


def test_smoothing_some_rows_equals_smoothing_all(monkeypatch):
    reference, rows = CategoryDiscovery().fit(create_blobs([30] * 3, 0, seed=0)[0]).model_.reference, [70, 3, 3]
    expected = reference.smooth_rows(np.array(rows))
    monkeypatch.setattr(model, "_MAX_CACHED_ROWS", 0)
    np.testing.assert_allclose(reference.smooth_rows(np.array(rows)), expected, atol=1e-6)


def test_even_sample_takes_small_groups_whole():
    groups = np.repeat([0, 1, 2], [3, 500, 40])
    assert np.bincount(groups[sampling.sample_evenly(groups, 43)]).tolist() == [3, 20, 20]


@pytest.mark.usefixtures("use_small_samples")
@pytest.mark.parametrize(("seed", "label_count"), [(0, 5), (1, 5), (2, 0)])
def test_class_too_rare_for_a_random_sample_gets_its_own_cluster(seed, label_count):
    sizes = [12_000, 4000, 2000, 1000, 500, 200, 100, 50, 25, 25]
    embeddings, _, truth = create_blobs(sizes, 0, seed)
    labels, starts = np.full(len(truth), -1), np.cumsum(sizes) - sizes
    for index in (1, 3, 5):
        labels[starts[index] : starts[index] + label_count] = index
    estimator = CategoryDiscovery().fit(embeddings, labels)
    assert len(estimator.model_.reference.rows) < 600
    assert (len(estimator.classes_), cluster_accuracy(estimator.labels_, truth, set())["all"]) == (10, 100)


@pytest.mark.usefixtures("use_small_samples")
def test_first_queries_are_of_the_largest_new_clusters_also_once_their_sampled_rows_are_skipped():
    embeddings, labels, truth = create_blobs([500, 500, 400, 2000, 1000], 2, seed=0)
    learner = ActiveLearner(embeddings, labels)
    for skipped_rows in ([], learner.estimator_.model_.reference.rows):
        assert [truth[row] for row in learner.select_queries(3, skip=skipped_rows)] == [3, 4, 2]


@pytest.mark.usefixtures("use_small_samples")
def test_answer_about_a_row_outside_the_sample_names_its_cluster():
    embeddings, labels, truth = create_blobs([1000] * 4, 2, seed=0)
    learner = ActiveLearner(embeddings, labels)
    row = np.setdiff1d(np.arange(3000, 4000), learner.estimator_.model_.reference.rows)[0]
    assert (learner.add_labels([row], [17]).labels_ == 17).tolist() == [index == 3 for index in truth]


@pytest.mark.usefixtures("use_small_samples")
@pytest.mark.parametrize("seed", range(2))
def test_rescoring_the_affected_rows_agrees_with_rescoring_all(monkeypatch, seed):
    embeddings, labels, truth = create_blobs([500] * 8, 2, seed, noise=0.17)
    learner, rows = ActiveLearner(embeddings, labels), np.arange(1003, 4000, 150)
    learner.add_labels(rows, np.array(truth)[rows] + 100).merge_clusters([102, 103]).exclude_label([1, 3, 5], 0)
    expected = learner.split_cluster(105).labels_
    monkeypatch.setattr(updating, "_MAX_RESCORED_VALUES", 0)
    actual = learner.undo().redo().labels_
    assert np.mean(actual == expected) > 0.995
    assert 0 not in actual[[1, 3, 5]]
    np.testing.assert_array_equal(actual[rows], expected[rows])


@pytest.mark.usefixtures("use_small_samples")
def test_frames_outside_the_sample_join_their_burst():
    photos, _, truth = create_blobs([20] * 6, 0, seed=0)
    frames = normalise_rows(photos.repeat(6, axis=0) + np.random.default_rng(0).normal(0, 0.002, (720, 48)))
    estimator = CategoryDiscovery().fit(frames)
    assert cluster_accuracy(estimator.labels_, np.repeat(truth, 6).tolist(), set())["all"] == 100
    assert len(np.unique(estimator.model_.reference.bursts)) < 130


@pytest.mark.usefixtures("use_narrow_heads")
@pytest.mark.parametrize("variant", ["one model", "further encoder", "other teacher", "student's classifier"])
def test_student_trains_on_a_sample_and_every_image_is_predicted(arguments, manifest, variant):
    recipe = replace(RECIPES["default"], max_training_images=60, regroupings=0 if "classifier" in variant else 2)
    other = write_tiny_model(Path("other").absolute(), seed=1)
    arguments |= {"further encoder": {"encoders": [other]}, "other teacher": {"teacher": other}}.get(variant, {})
    (manifest.parent / "blue3.png").write_bytes(b"")
    summary = train(**arguments, recipe=recipe, classes=4)

    assert (summary.metrics["images"], summary.metrics["skipped"]) == (99, 1)
    assert summary.metrics["all"] > 95
    with closing(sqlite3.connect("cache/tokens.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM entries").fetchone()[0] <= 80
    assert [row["name"] for row in predict("run", manifest)] == [row["name"] for row in summary.predictions]
    Path("run/clusters.json").unlink()
    assert train(**arguments, recipe=recipe, classes=4) == summary
    assert len(json.loads(Path("run/clusters.json").read_text())["assignments"]) == 99
