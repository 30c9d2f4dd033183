"""Exact counts, diverse selection, exclusion of paraphrases, weights, stability and explanations."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import create_clip_like_embeddings, create_cosines, read_csv
from scipy.special import softmax

from conceptfilter import (
    ConceptExplainer,
    CosineSimilarities,
    InputError,
    SpectralConceptSelector,
    TopConceptsDisplay,
    TopImagesDisplay,
    diverse,
)
from conceptfilter.cli import main

COSINES = create_cosines()


def create_synonyms(seed=0):
    """Return cosines of 6 classes and their labels. The frequent classes 0 and 1 have three columns each."""
    rng, labels = np.random.default_rng(seed), np.repeat(range(6), [130, 130, 10, 10, 10, 10])
    cosines = 0.2 + 0.08 * np.eye(6, 30)[labels] + rng.normal(0, 0.005, (300, 30))
    return np.hstack([cosines, cosines[:, [0, 0, 1, 1]] + rng.normal(0, 0.01, (300, 4))]), labels


@pytest.mark.parametrize("method", ["spectral", "diverse"])
@pytest.mark.parametrize("count", [2, 20, 400, 1199])
def test_n_concepts_is_exact_and_respects_keep_and_exclude(method, count):
    selected = SpectralConceptSelector(n_concepts=count, method=method, keep=[900], exclude=[3]).fit(COSINES).selected_
    assert len(set(selected)) == len(selected) == count
    assert 900 in selected
    assert 3 not in selected


def test_n_concepts_takes_the_best_scores():
    selector = SpectralConceptSelector(n_concepts=300).fit(COSINES)
    assert selector.selected_.tolist() == np.argsort(-selector.scores_, kind="stable")[:300].tolist()


@pytest.mark.parametrize("labelled_count", [0, 150, 300])
def test_diverse_skips_the_synonyms_that_the_ranking_takes(labelled_count):
    cosines, labels = create_synonyms()
    classes = np.array([*range(30), 0, 0, 1, 1])
    labels[np.random.default_rng(0).permutation(300)[labelled_count:]] = -1
    spectral, chosen = (
        SpectralConceptSelector(1, n_concepts=6, method=method).fit(cosines, labels).selected_
        for method in ("spectral", "diverse")
    )
    assert len(set(classes[spectral])) < 6
    assert set(classes[chosen]) == set(range(6))


def test_diverse_prefers_the_concepts_that_separate_the_given_labels():
    cosines, labels = create_synonyms()
    selector = SpectralConceptSelector(1, n_concepts=4, method="diverse")
    assert selector.fit(cosines, np.where(labels == 4, "rare", "other")).selected_[0] == 4


@pytest.mark.parametrize("seed", range(3))
def test_diverse_steps_equal_greedy_determinant_ratios(seed):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(size=(60, 6)) @ rng.normal(size=(6, 15)), np.arange(60) % 4
    logits += rng.normal(size=(4, 15))[labels]
    values = (logits - logits.mean(axis=0)) / logits.std(axis=0)
    residuals = values - np.array([values[labels == label].mean(axis=0) for label in labels])
    total, within = (rows.T @ rows / n + 0.05 * np.eye(15) for rows, n in ((values, 60), (residuals, 56)))
    expected = [0]
    for _ in range(7):
        blocks = {column: np.ix_(*[[*expected, column]] * 2) for column in range(15) if column not in expected}
        expected.append(max(blocks, key=lambda c: np.linalg.det(total[blocks[c]]) / np.linalg.det(within[blocks[c]])))
    assert diverse.select_diverse(logits, labels, 8, forced_count=1).tolist() == expected


def test_diverse_gives_one_selection_for_every_input_form():
    images, texts = create_clip_like_embeddings()
    forms = COSINES, torch.tensor(COSINES), CosineSimilarities(images, texts), softmax(100 * COSINES, axis=1)
    selections = {tuple(SpectralConceptSelector(n_concepts=8, method="diverse").fit(X).selected_) for X in forms[:3]}
    assert len(selections) == 1
    assert len(SpectralConceptSelector(n_concepts=8, method="diverse").fit(forms[3]).selected_) == 8


@pytest.mark.parametrize("solver", ["full", "randomized"])
def test_sample_weight_equals_repeating_rows(solver):
    weights = np.random.default_rng(0).integers(0, 4, len(COSINES))
    weighted = SpectralConceptSelector(solver=solver).fit(COSINES, sample_weight=weights / 7)
    repeated = SpectralConceptSelector(solver="full").fit(COSINES.repeat(weights, axis=0))
    assert set(weighted.selected_) == set(repeated.selected_)
    np.testing.assert_allclose(weighted.explained_variance_ratio_, repeated.explained_variance_ratio_, rtol=2e-3)


def test_exclude_similar_removes_paraphrases_but_not_kept_concepts():
    images, texts = create_clip_like_embeddings()
    similarities = CosineSimilarities(images, np.vstack([texts, texts[[4, 4, 5]] + 0.002]))
    selector = SpectralConceptSelector(exclude=[4], keep=[1201], exclude_similar=0.99).fit(similarities)
    assert (selector.scores_[[4, 1200, 1201, 1202]] > 0).tolist() == [False, False, True, True]


def test_selection_frequency_is_low_for_a_concept_of_one_image():
    cosines, _ = create_synonyms()
    cosines[0, 20] = 0.4
    frequency = SpectralConceptSelector(1, 0.999).compute_selection_frequency(cosines, n_subsamples=30)
    assert frequency[0] == 1
    assert 0.25 < frequency[20] < 0.75


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"n_concepts": 0}, {}, "at least 1"),
        ({"n_concepts": 1201}, {}, "exceeds the 1,200"),
        ({"n_concepts": 5, "max_concepts": 4}, {}, "exceeds max_concepts"),
        ({"n_concepts": 1, "keep": [5, 6]}, {}, "2 concepts must be kept"),
        ({"method": "greedy"}, {}, "spectral, diverse"),
        ({"method": "diverse"}, {"y": [0, 1]}, "2 labels for 300"),
        ({"exclude": [5], "exclude_similar": 0.9}, {}, "text embeddings"),
        ({"exclude": ["cat", "dog"]}, {}, "'cat', 'dog' are not among"),
        ({}, {"sample_weight": -np.ones(300)}, "non-negative"),
    ],
)
def test_invalid_arguments_name_their_cause(parameters, arguments, message):
    with pytest.raises(InputError, match=message):
        SpectralConceptSelector(**parameters).fit(COSINES, **arguments)


def test_explanations_name_the_concept_of_each_class():
    cosines, labels = create_synonyms()
    selector = SpectralConceptSelector(1, concepts=[f"c{index}" for index in range(30)]).fit(cosines[:, :30])
    explainer = ConceptExplainer(selector, cosines[:, :30])
    assert explainer.explain_image(299)[0] == ("c5", pytest.approx(1, abs=0.02))
    assert [concepts[0][0] for concepts in explainer.explain_classes(labels).values()] == [f"c{i}" for i in range(6)]
    assert set(labels[explainer.find_top_images("C3")]) == {3}
    with pytest.raises(InputError, match="selected concepts"):
        explainer.find_top_images("c29")

    bars = TopConceptsDisplay.from_explanation(explainer.explain_image(0, 3)).ax_.patches
    assert [bar.get_width() for bar in bars] == [value for _, value in explainer.explain_image(0, 3)]
    images = pd.Series([np.full((4, 4, 3), label, np.uint8) for label in labels], index=range(len(labels))[::-1])
    display = TopImagesDisplay.from_explainer(explainer, images, n_images=2)
    assert [f"c{row.max()}" for row in display.thumbnails] == display.concepts


def test_select_command_with_files_labels_and_pictures(run, model, manifest, words):
    Path("classes.txt").write_text("Apple\r\nsky\r\n")
    run(main, "similarities", "--images", manifest, "--concepts", words, "--model", model)
    options = "--sims", "sims.npy", "--exclude", "classes.txt", "--n-concepts", 4, "--method", "diverse"
    run(main, "select", *options, "--labels", manifest, "--examples", "top.png", "--table", "t.csv", "--stability", 4)
    selected = Path("selected.txt").read_text().splitlines()
    assert len(selected) == 4
    assert {"apple", "sky"}.isdisjoint(selected)
    assert sum(float(row["frequency"]) for row in read_csv("t.csv")) == 4
    Path("photos").rename("moved")
    run(main, "select", *options, "--labels", "moved/manifest.csv", "--examples", "moved.png", "--image-root", "moved")
    assert Path("moved.png").read_bytes() == Path("top.png").read_bytes()
    assert Path("top.png").read_bytes().startswith(b"\x89PNG")
    run(main, "select", *options, "-o", "classes.txt", error="is an input")
    run(main, "select", "--sims", "sims.npy", "--exclude", "fox", "--exclude", "owl", error="'fox', 'owl' are not")
