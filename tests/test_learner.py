"""`ActiveLearner` in memory."""

import numpy as np
import pytest
from helpers import create_blobs

from conceptfilter import InputError
from gcd_trainer import ActiveLearner, CategoryDiscovery, cluster_accuracy

X, Y, TRUTH = create_blobs([30] * 5, 2, seed=0)
NAMES = [["fox", "owl", None][label] for label in Y]


@pytest.fixture
def learner():
    return ActiveLearner(X, NAMES)


def list_class_labels(learner):
    """Return the label of each true class, which must be the same for all of its rows."""
    return [label for start in range(0, 150, 30) for label in set(learner.labels_[start : start + 30])]


def test_learner_starts_from_the_first_pass(learner):
    assert learner.labels_.tolist() == CategoryDiscovery().fit(X, NAMES).labels_.tolist()


def test_first_queries_name_the_new_clusters_and_others_keep_their_labels(learner):
    queries, expected = learner.select_queries(3), list_class_labels(learner)
    assert sorted(queries // 30) == [2, 3, 4]
    for row in queries:
        expected[row // 30] = f"class {row // 30}"
        assert list_class_labels(learner.add_labels([row], [expected[row // 30]])) == expected
    assert learner.estimator_.predict(X + 0.01).tolist() == learner.labels_.tolist()


def test_queries_are_distinct_and_unconfirmed(learner):
    queries = learner.mark_junk([149]).select_queries(1000)
    assert sorted(queries) == [row for row in range(149) if Y[row] < 0]
    assert learner.select_queries(0).tolist() == []


def test_numeric_label_never_equals_that_of_an_unlabelled_cluster():
    learner = ActiveLearner(X, Y)
    label = learner.labels_[149]
    labels = list_class_labels(learner.add_labels([60], [label]))
    assert labels[2] == label
    assert len(set(labels)) == 5


def test_text_labels_replace_the_numbers_of_an_unlabelled_set():
    labels = list_class_labels(ActiveLearner(X).add_labels(0, "fox"))
    assert labels[0] == "fox"
    assert all(label.startswith("cluster ") for label in labels[1:])


def test_answer_creates_a_class_inside_a_cluster():
    learner = ActiveLearner(X, NAMES, n_classes=4)
    for _ in range(8):
        rows = learner.select_queries(1)
        learner.add_labels(rows, [["fox", "owl", "a", "b", "c"][row // 30] for row in rows])
    assert list_class_labels(learner) == ["fox", "owl", "a", "b", "c"]


def test_moving_a_row_out_of_a_source_cluster_keeps_that_cluster(learner):
    source = learner.labels_[60]
    learner.add_labels([60], "hare", source=source)
    assert learner.labels_[60] == "hare"
    assert np.mean(learner.labels_[61:90] == source) > 0.9


def test_statements_are_never_overridden(learner):
    learner.add_labels([1], " OWL").exclude_label([3, 4], "fox").mark_junk([5])
    learner.add_labels([7, 9, 11], "fox").rename_cluster("fox", "vixen")
    assert (learner.labels_[1], learner.labels_[5], learner.confidence_[1]) == ("owl", None, 1)
    assert "vixen" not in learner.labels_[[3, 4]]
    assert learner.add_labels([3, 5], "vixen").labels_[[3, 5]].tolist() == ["vixen", "vixen"]


def test_row_excluded_from_every_class_has_no_label(learner):
    for label in learner.estimator_.classes_.tolist():
        learner.exclude_label([149], label)
    assert learner.labels_[149] is None


def test_rename_merge_and_split(learner):
    *_, third, fourth, fifth = list_class_labels(learner)
    assert list_class_labels(learner.rename_cluster(third, "hare")) == ["fox", "owl", "hare", fourth, fifth]
    assert list_class_labels(learner.merge_clusters([fourth, "owl"])) == ["fox", "owl", "hare", "owl", fifth]
    assert list_class_labels(learner.merge_clusters(["hare", fifth])) == ["fox", "owl", "hare", "owl", "hare"]
    labels = list_class_labels(learner.split_cluster("owl").split_cluster("hare"))
    assert labels[:2] == ["fox", "owl"]
    assert len(set(labels)) == len(labels) == 5
    assert "hare" in labels


def test_undo_and_redo_restore_every_state(learner):
    edits = [
        lambda: learner.add_labels([60], "hare"),
        lambda: learner.mark_junk([61, 62]),
        lambda: learner.merge_clusters(["fox", "hare"]),
        lambda: learner.exclude_label([63], "fox"),
        lambda: learner.split_cluster("fox"),
    ]
    states = [learner.labels_.tolist()] + [edit().labels_.tolist() for edit in edits]
    assert [learner.undo().labels_.tolist() for _ in range(6)] == [*states[-2::-1], states[0]]
    assert [learner.redo().labels_.tolist() for _ in range(6)] == [*states[1:], states[-1]]
    assert learner.undo().mark_junk([0]).redo().labels_[1:].tolist() == states[-2][1:]


@pytest.mark.parametrize("seed", range(3))
def test_true_answers_raise_the_accuracy(seed):
    embeddings, labels, truth = create_blobs([30] * 12, 6, seed, noise=0.28)
    learner, scores = ActiveLearner(embeddings, np.where(np.arange(360) % 30 < 10, labels, -1)), []
    for _ in range(9):
        scores.append(cluster_accuracy(learner.labels_, truth, set())["all"])
        learner.add_labels(rows := learner.select_queries(12), np.array(truth)[rows])
    assert scores[-1] >= max(scores[0] + 5, 90)


def test_everything_may_be_junk_or_labelled(learner):
    assert set(learner.mark_junk(range(150)).labels_) == {None}
    assert learner.select_queries(3).tolist() == []
    assert set(learner.add_labels(range(150), "fox").labels_) == {"fox"}


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_labels", ([150], ["fox"]), r"in \[0, 150\)"),
        ("add_labels", ([1.5], ["fox"]), "whole numbers"),
        ("add_labels", ([1, 3], ["fox"]), "1 labels were given for 2"),
        ("add_labels", ([1], [None]), "must not be None"),
        ("add_labels", ([1], [7]), "all text or all whole numbers"),
        ("exclude_label", ([1], "yak"), "no cluster has the label 'yak'"),
        ("rename_cluster", ("fox", "Owl"), "in use"),
        ("merge_clusters", (["fox", "fox"],), "at least two"),
        ("select_queries", (-1,), "non-negative"),
        ("save", (), "ActiveLearner.load"),
    ],
)
def test_invalid_edit_names_its_cause_and_changes_nothing(learner, method, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(learner, method)(*arguments)
    assert learner.history.annotations == []


@pytest.mark.parametrize("y", [NAMES, None])
def test_new_label_names_a_cluster_that_earlier_edits_referred_to(y):
    learner = ActiveLearner(X, y)
    learner.exclude_label([0], learner.labels_[60]).rename_cluster(learner.labels_[90], "yak")
    assert list_class_labels(learner.add_labels([65], "hare"))[2:4] == ["hare", "yak"]


def test_rows_like_junk_are_rejected(learner):
    assert set(learner.mark_junk(range(120, 150)).estimator_.predict(X[120:] + 0.01)) == {None}


def test_labels_that_differ_in_case_stay_apart_if_they_were_given():
    learner = ActiveLearner(X, [["Cat", "cat", None][label] for label in Y])
    assert list_class_labels(learner.add_labels([1], "Cat").rename_cluster("Cat", "big  cat"))[:2] == ["big cat", "cat"]


def test_answer_may_be_the_word_none(learner):
    assert list_class_labels(learner.add_labels([60], "None"))[2] == "None"
