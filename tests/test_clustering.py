"""Clustering of fixed features: the space, the class count, the shapes of real data, rejection and reclustering."""

import numpy as np
import pytest
from helpers import create_blobs, normalise_rows, read_csv
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.metrics import silhouette_score

from conceptfilter import CosineSimilarities, SpectralConceptSelector
from gcd_trainer import CategoryDiscovery, cluster_accuracy
from gcd_trainer.cluster import counting, space
from gcd_trainer.cluster.hierarchy import build_hierarchy
from gcd_trainer.cluster.kmeans import compute_centroids
from gcd_trainer.cluster.model import fit_cluster_model
from gcd_trainer.cluster.reclustering import recluster_features


def score_clusters(clusters, truth):
    return cluster_accuracy(clusters, truth, set())["all"]


def create_look_alikes(seed):
    """Return 8 groups of 3 similar classes, in which pose varies more than the classes of a group differ."""
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(24), 40)
    groups, details, pose_directions = (normalise_rows(rng.standard_normal((count, 64))) for count in (8, 24, 6))
    embeddings = (
        groups[truth // 3] + 0.4 * details[truth] + 0.25 * rng.standard_normal((len(truth), 6)) @ pose_directions
    )
    embeddings += 0.11 * rng.standard_normal(embeddings.shape)
    return embeddings, np.where((truth % 2 == 0) & (np.arange(len(truth)) % 2 == 0), truth // 2, -1), truth.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_separate_classes_are_found_and_labels_are_kept(seed):
    embeddings, labels, truth = create_blobs([20] * 12, 5, seed, noise=0.1)
    labels[0] = 4  # contradicts the embedding
    clusters = fit_cluster_model([embeddings], labels, 12, seed).clusters
    np.testing.assert_array_equal(clusters[labels >= 0], labels[labels >= 0])
    assert score_clusters(clusters[1:], truth[1:]) == 100


@pytest.mark.parametrize(("whitens", "min_score", "max_score"), [(True, 85, 100), (False, 0, 80)])
def test_look_alike_classes_need_whitening(monkeypatch, whitens, min_score, max_score):
    if not whitens:
        monkeypatch.setattr(space, "compute_whitening", lambda scatter: np.eye(len(scatter), dtype="f4"))
    scores = [
        score_clusters(fit_cluster_model([embeddings], labels, 24, 0).clusters, truth)
        for embeddings, labels, truth in map(create_look_alikes, range(5))
    ]
    assert min_score <= np.mean(scores) <= max_score


def test_more_clusters_than_distinct_images():
    embeddings = np.repeat(np.eye(2, dtype=np.float32), 5, axis=0)
    assert score_clusters(fit_cluster_model([embeddings], np.full(10, -1), 6, seed=0).clusters, "aaaaabbbbb") == 100


@pytest.mark.parametrize("sizes", [[25] * 4, [20] * 30, list(range(60, 5, -5)), list(range(6, 61, 5))])
@pytest.mark.parametrize("known", ["half", "one", "all", "none"])
def test_count_of_separate_classes_is_exact(sizes, known):
    known_count = {"half": len(sizes) // 2, "one": 1, "all": len(sizes), "none": 0}[known]
    embeddings, labels, _ = create_blobs(sizes, known_count, seed=0)
    assert fit_cluster_model([embeddings], labels, None, 0).class_count == len(sizes)


@pytest.mark.parametrize("seed", range(3))
def test_hierarchy_equals_scipys_ward(seed):
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((80, 6)).astype(np.float32)
    tree = build_hierarchy(features, np.full(80, -1), 80, rng)
    for count in (2, 7, 30):
        assert score_clusters(tree.cut(count), fcluster(ward(features), count, "maxclust").tolist()) == 100


def label_first_rows(truth, known_classes, label_count):
    labels = np.full(len(truth), -1)
    for label, known_class in enumerate(known_classes):
        labels[np.flatnonzero(np.equal(truth, known_class))[:label_count]] = label
    return labels


@pytest.mark.parametrize("label_count", [0, 1, 3])
def test_count_with_few_labels_is_within_a_class(label_count):
    embeddings, _, truth = create_blobs([30] * 20, 0, seed=0, noise=0.15)
    model = fit_cluster_model([embeddings], label_first_rows(truth, range(10), label_count), None, 0)
    assert abs(model.class_count - 20) <= 1


@pytest.mark.parametrize("known_classes", [[0, 1, 2], [1, 2], []])
@pytest.mark.parametrize("class_count", [None, 7])
def test_dominant_class_stays_whole(known_classes, class_count):
    embeddings, _, truth = create_blobs([480] + [20] * 6, 0, seed=0, noise=0.12)
    clusters = fit_cluster_model([embeddings], label_first_rows(truth, known_classes, 5), class_count, 0).clusters
    assert np.bincount(clusters[:480]).max() >= 475
    assert score_clusters(clusters, truth) >= 98


def test_distant_minority_does_not_move_the_centre():
    embeddings, labels, _ = create_blobs([40] * 10, 5, seed=0, noise=0.05)
    embeddings[:80, 0] += 3
    centre = fit_cluster_model([embeddings], labels, 10, 0).reference.fusion.centre
    np.testing.assert_allclose(centre, normalise_rows(embeddings).mean(axis=0), atol=1e-5)


def create_bursts(embeddings, frame_count):
    frames = embeddings.repeat(frame_count, axis=0)
    return frames + np.random.default_rng(0).normal(0, 0.02, frames.shape)


@pytest.mark.parametrize("labelled_frames", ["all", "first"])
@pytest.mark.parametrize("label_count", [1, 3])
def test_bursts_count_once(labelled_frames, label_count):
    embeddings, _, truth = create_blobs([8] * 6, 0, seed=0, noise=0.1)
    labels = label_first_rows(truth, range(3), label_count).repeat(4)
    labels[(np.arange(192) % 4 > 0) & (labelled_frames == "first")] = -1
    model = fit_cluster_model([create_bursts(embeddings, 4)], labels, None, 0)
    assert model.reference.bursts.tolist() == np.arange(0, 192, 4).repeat(4).tolist()
    assert (model.class_count, score_clusters(model.clusters, np.repeat(truth, 4).tolist())) == (6, 100)


def test_long_bursts_form_no_clusters():
    embeddings, labels, truth = create_blobs([40] * 20, 10, seed=0, noise=0.12)
    model = fit_cluster_model(
        [np.vstack([embeddings, create_bursts(embeddings[1::80], 40)])], np.append(labels, [-1] * 400), None, 0
    )
    assert (model.class_count, score_clusters(model.clusters, [*truth, *np.repeat(truth[1::80], 40)])) == (20, 100)


def test_rare_new_classes_are_found():
    embeddings, _, truth = create_blobs([60] * 8 + [6] * 3, 0, seed=0, noise=0.1)
    assert (
        score_clusters(fit_cluster_model([embeddings], label_first_rows(truth, range(4), 5), None, 0).clusters, truth)
        == 100
    )


def test_new_classes_that_resemble_known_ones_are_found():
    embeddings, _, truth = create_blobs([40] * 8, 0, seed=0, noise=0.1)
    embeddings += np.repeat(normalise_rows(np.random.default_rng(1).standard_normal((4, 48))), 80, axis=0).astype("f4")
    model = fit_cluster_model([embeddings], label_first_rows(truth, range(0, 8, 2), 5), None, 0)
    assert (model.class_count, score_clusters(model.clusters, truth)) == (8, 100)


def test_source_that_contradicts_the_labels_gets_less_weight():
    embeddings, labels, truth = create_blobs([30] * 8, 4, seed=0, noise=0.15)
    backgrounds = np.random.default_rng(0).permutation(create_blobs([30] * 8, 0, seed=1)[0])
    assert score_clusters(fit_cluster_model([backgrounds, embeddings], labels, 8, 0).clusters, truth) >= 99


def test_rows_of_unseen_classes_are_rejected():
    embeddings, labels, _ = create_blobs([80] * 6, 2, seed=0, noise=0.08)
    model = CategoryDiscovery().fit(embeddings[:320:2], np.where(np.arange(160) % 2, labels[:320:2], -1))
    assert np.mean(model.predict(embeddings[1:320:2]) == -1) <= 0.05
    assert set(model.predict(embeddings[320:])) == {-1}
    assert model.score_samples(embeddings[320:]).max() < model.score_samples(embeddings[1:320:2]).min()


def test_only_wrong_labels_are_suspected():
    embeddings, labels, _ = create_blobs([30] * 8, 4, seed=0, noise=0.15)
    assert fit_cluster_model([embeddings], labels, 8, 0).find_suspected_label_errors() == []
    labels[[0, 32]] = 3, 2
    assert set(fit_cluster_model([embeddings], labels, 8, 0).find_suspected_label_errors()) == {(0, 0), (32, 1)}


@pytest.mark.parametrize("seed", range(3))
def test_reclustering_splits_classes_that_only_the_student_separates(seed):
    features, labels, truth = create_blobs([30] * 8, 3, seed)
    teacher_features = np.vstack([features[:-30], features[:30]])  # the last class repeats the first
    initial = fit_cluster_model([teacher_features], labels, 8, seed)
    directions = compute_centroids(features, np.where(np.equal(truth, 7), 0, truth), 8)
    assert score_clusters((features @ directions.T).argmax(axis=1), truth) == 87.5
    assert recluster_features(initial, features, directions).tolist() == truth


def test_principal_axes_of_wide_features_span_the_exact_ones(monkeypatch):
    features = np.random.default_rng(0).standard_normal((400, 300)) * np.repeat([1, 0.1], [160, 140])
    exact = space.compute_principal_axes(features)
    monkeypatch.setattr(space, "_MAX_EXACT_SIZE", 200)
    assert np.linalg.svd(exact.T @ space.compute_principal_axes(features))[1].min() > 0.999


@pytest.mark.parametrize(
    ("labels", "expected"), [([-1, -1], 2), ([0, -1], 2), ([0, 1, -1], 2), ([0, 0, 0, -1, -1], 2), ([-1] * 9, 2)]
)
def test_count_of_identical_images_is_the_minimum(labels, expected):
    copies = np.ones((len(labels), 8), np.float32)
    assert fit_cluster_model([copies], np.array(labels), None, 0).class_count == expected


@pytest.mark.parametrize("seed", range(3))
def test_silhouette_equals_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    features, clusters = normalise_rows(rng.standard_normal((60, 5))), np.append(np.arange(59) % 4, 4)
    expected = silhouette_score(features, clusters, metric="cosine")
    assert counting.compute_silhouette(features, clusters) == pytest.approx(expected)


@pytest.mark.parametrize("uses_concepts", [False, True])
def test_count_and_accuracy_on_real_birds(shared_data, uses_concepts):
    images, tags = (np.load(shared_data / f"embeddings/{name}.l14.npy").astype("f4") for name in ("cub50", "tags"))
    logits = 100 * images @ tags[SpectralConceptSelector().fit(CosineSimilarities(images, tags)).selected_].T
    labels, truth = np.array([(row["label"], row["truth"]) for row in read_csv(shared_data / "cub50/manifest.csv")]).T
    model = CategoryDiscovery().fit(space.compute_teacher_features(images, logits) if uses_concepts else images, labels)
    assert (45 if uses_concepts else 42) <= len(model.classes_) <= 54
    assert score_clusters(model.model_.clusters[labels == ""], truth[labels == ""]) >= 80 + 3 * uses_concepts
