"""The selector as a scikit-learn estimator, its inputs, and the ways to see and steer it."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import create_clip_like_embeddings, create_cosines
from scipy.special import log_softmax, softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from conceptfilter import CosineSimilarities, InputError, SpectrumDisplay, TopConceptsDisplay
from conceptfilter import SpectralConceptSelector as Selector

X = create_cosines()
NAMES = [f"concept {column}" for column in range(X.shape[1])]
KEPT = Selector().fit(X).selected_


@parametrize_with_checks([Selector(), Selector(solver="randomized")])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("solver", ["full", "randomized"])
@pytest.mark.parametrize(
    ("values", "scale"),
    [
        (X, "cosines"),
        (100 * X, "logits"),
        (log_softmax(100 * X, axis=1), "logits"),
        (softmax(100 * X, axis=1), "probabilities"),
        (0.5 * softmax(100 * X, axis=1), "probabilities"),
        (100 * softmax(100 * X, axis=1), "probabilities"),
        ((100.0 * X.astype(float) + 1e7).astype(">f8"), "logits"),
    ],
)
def test_every_scale_gives_the_same_selection(solver, values, scale):
    selector = Selector(solver=solver).fit(values)
    assert selector.scale_ == scale
    assert set(selector.selected_) == set(KEPT)


def test_scale_of_a_few_columns():
    assert Selector().fit(softmax(100 * X, axis=1)[:, :30]).scale_ == "probabilities"
    assert Selector().fit(np.random.default_rng(0).uniform(0.24, 0.26, (50, 4))).scale_ == "cosines"


@pytest.mark.parametrize("values", [X, softmax(100 * X, axis=1)])
def test_duplicate_columns_are_merged_but_homonyms_are_not(values):
    duplicates = [*range(len(NAMES)), KEPT[0], KEPT[0]]
    assert (
        Selector(concepts=[NAMES[j] for j in duplicates]).fit(values[:, duplicates]).selected_.tolist() == KEPT.tolist()
    )
    assert Selector(concepts=["crane"] * len(NAMES)).fit(values).selected_.tolist() == KEPT.tolist()


def test_a_failed_fit_leaves_no_selection():
    selector = Selector().fit(X)
    with pytest.raises(InputError, match="duplicate index 2"):
        selector.fit(X, rows=[1, 2, 2])
    with pytest.raises(NotFittedError):
        selector.transform(X)


def test_scale_and_temperature_can_be_stated():
    assert len(Selector(scale="logits").fit(X).selected_) > 5 * len(KEPT)
    assert set(Selector(temperature=0.005).fit(X / 2).selected_) == set(KEPT)


def test_memory_map_is_read_as_it_is(tmp_path):
    np.save(tmp_path / "half.npy", np.asfortranarray(X.astype(">f2")))
    expected = Selector().fit(X.astype(np.float16).astype(np.float32)).selected_
    np.testing.assert_array_equal(Selector().fit(np.load(tmp_path / "half.npy", mmap_mode="r")).selected_, expected)


@pytest.mark.parametrize("solver", ["full", "randomized"])
@pytest.mark.parametrize("values", [X, softmax(100 * X, axis=1), 100 * X.astype(float)])
@pytest.mark.parametrize("form", [np.array, pd.DataFrame, lambda values: torch.tensor(values, requires_grad=True)])
def test_transform_keeps_order_and_input_is_untouched(solver, values, form):
    given = form(values)
    selector = Selector(solver=solver).fit(given)
    result = selector.transform(given)
    assert isinstance(result, torch.Tensor) == isinstance(given, torch.Tensor)
    np.testing.assert_array_equal(result.tolist(), values[:, np.sort(KEPT)])
    np.testing.assert_array_equal(given.detach() if isinstance(given, torch.Tensor) else given, values)


def test_embeddings_need_not_be_unit():
    images, texts = create_clip_like_embeddings()
    source = CosineSimilarities(3 * images, 7 * texts)
    np.testing.assert_allclose(Selector().fit_transform(source), X[:, np.sort(KEPT)], atol=1e-6)


def test_dataframe_columns_are_the_concepts():
    frame = pd.DataFrame(X, columns=NAMES)
    selector = pickle.loads(pickle.dumps(clone(Selector()).set_output(transform="pandas").fit(frame)))
    expected = [NAMES[column] for column in np.sort(KEPT)]
    assert selector.transform(frame).columns.tolist() == selector.get_feature_names_out().tolist() == expected
    assert selector.ranking()[0]["concept"] == NAMES[KEPT[0]]


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(Selector(concepts=NAMES), StandardScaler(), LogisticRegression())
    search = GridSearchCV(pipeline, {"spectralconceptselector__max_concepts": [1, None]}, cv=2)
    search.fit(X, X[:, :15].argmax(axis=1))
    assert search.best_params_ == {"spectralconceptselector__max_concepts": None}
    assert search.best_score_ > 0.9


def test_other_thresholds_equal_a_new_fit():
    selector = Selector(0.99).fit(X)
    for row in selector.sweep([0.7, 0.9, 0.99], [0.9, 0.999]):
        fresh = Selector(row["beta_e"], row["beta_c"], "full").fit(X)
        assert (row["components"], row["concepts"]) == (fresh.n_components_, len(fresh.selected_))
    assert set(selector.with_thresholds(0.95).selected_) == set(KEPT)
    assert selector.beta_e == 0.99
    with pytest.raises(InputError, match="fit once with the largest"):
        selector.with_thresholds(0.995)


def test_ranking_and_components():
    selector = Selector(concepts=NAMES).fit(X)
    table = pd.DataFrame(selector.ranking())
    assert table["column"][table["selected"]].tolist() == KEPT.tolist()
    assert table["cumulative_share"][len(KEPT) - 2] < 0.99 <= table["cumulative_share"][len(KEPT) - 1]
    assert len(table) == len(NAMES)
    name, weight = selector.leading_concepts(2, 3)[1][0]
    assert (name, weight) == (NAMES[selector.components_[1].argmax()], np.abs(selector.components_[1]).max())


def test_keep_and_max_concepts():
    weakest = Selector().fit(X).scores_.argmin()
    selector = Selector(concepts=NAMES, keep=[NAMES[weakest].upper()], max_concepts=4).fit(X)
    assert selector.selected_.tolist() == [*KEPT[:3], weakest]


@pytest.mark.parametrize("source", [X, CosineSimilarities(*create_clip_like_embeddings()), torch.from_numpy(X)])
def test_excluded_columns_and_unchosen_rows_are_as_if_absent(source):
    rows, others = np.arange(len(X)) % 3 == 0, np.delete(np.arange(len(NAMES)), KEPT[:2])
    selector = Selector(solver="randomized", exclude=KEPT[:2]).fit(source, rows=rows)
    assert set(selector.selected_) == set(others[Selector().fit(X[rows][:, others]).selected_])


def corrupt_matrix(value):
    values = X.copy()
    values[7, 11] = value
    return values


@pytest.mark.parametrize("solver", ["full", "randomized"])
@pytest.mark.parametrize(
    ("parameters", "values", "message"),
    [
        ({}, corrupt_matrix(np.nan), "NaN or infinity at row 7, column 11"),
        ({}, corrupt_matrix(-np.inf), "NaN or infinity at row 7, column 11"),
        ({}, X[:1], "at least 2 images"),
        ({}, np.repeat(X[:1], 50, axis=0), "no variance"),
        ({}, X[0] + np.linspace(0, 0.1, 9, dtype=np.float32)[:, None], "no variance"),
        ({"beta_e": 95}, X, "write 95% as 0.95"),
        ({"beta_c": 0}, X, "beta_c must be in"),
        ({"temperature": 0}, X, "positive"),
        ({"scale": "cosines"}, 100 * X, "if they are logits"),
        ({"concepts": NAMES[1:]}, X, "1,199 concept names"),
        ({"concepts": NAMES}, X.T, "transposed"),
        ({"keep": ["typo"], "concepts": NAMES}, X, "'typo' is not among"),
        ({"keep": [3], "exclude": [3]}, X, "both kept and excluded"),
        ({"keep": [3, 4], "max_concepts": 1}, X, "must be kept"),
    ],
)
def test_errors_name_their_cause(solver, parameters, values, message):
    with pytest.raises(InputError, match=message):
        Selector(solver=solver, **parameters).fit(values)


def test_invalid_embeddings_are_rejected():
    images, texts = create_clip_like_embeddings()
    with pytest.raises(InputError, match="one model"):
        CosineSimilarities(images[:, 1:], texts)
    texts[5] = 0
    with pytest.raises(InputError, match=r"text embedding 5 .* is zero"):
        CosineSimilarities(images, texts)


def test_displays_show_the_fit():
    selector = Selector(concepts=[f"${name}_^$" for name in NAMES]).fit(X)
    curve = SpectrumDisplay.from_estimator(selector).ax_.lines[0].get_ydata()
    assert curve[-2] < 0.95 <= curve[-1]
    display = TopConceptsDisplay.from_estimator(selector, n_concepts=3)
    display.figure_.canvas.draw()
    assert [label.get_text() for label in display.ax_.get_yticklabels()] == [f"${NAMES[j]}_^$" for j in KEPT[:3]]
