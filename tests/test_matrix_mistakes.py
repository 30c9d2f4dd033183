"""Matrices, names and masks as users really pass them: the right selection, or an error that names the cause."""

import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import WORDS, create_clip_like_embeddings, create_cosines, normalise_rows
from scipy.special import expit, log_softmax, softmax

from conceptfilter import ConceptExplainer, InputError, Similarities, list_images, load_dictionary
from conceptfilter import SpectralConceptSelector as Selector
from conceptfilter.cli import main
from conceptfilter.clip import Clip

X = create_cosines().astype(float)
NAMES = [f"concept {column}" for column in range(X.shape[1])]
EXPECTED = Selector().fit(X).selected_.tolist()
ROW_MASK, COLUMN_MASK = np.arange(len(X)) % 3 == 0, np.isin(np.arange(X.shape[1]), EXPECTED[:2])


def replace_values(index, values):
    matrix = X.copy()
    matrix[index] = values
    return matrix


def create_misreadable_matrices(similarities):
    rng, (row_count, column_count) = np.random.default_rng(0), similarities.shape
    norms = rng.uniform(8, 12, (row_count, 1)) * rng.uniform(8, 12, column_count)
    return [
        (1 - similarities, "distances"),
        (np.sqrt(2 - 2 * similarities), "distances"),
        (similarities - 1, "distances"),
        ((similarities + 1) / 2, "rescaled"),
        ((similarities - similarities.min()) / np.ptp(similarities), "rescaled"),
        (similarities * norms, "not normalised"),
        (similarities * rng.normal(10, 0.4, (row_count, 1)) * rng.normal(9, 1, column_count), "not normalised"),
        (similarities * rng.normal(9, 1, column_count), "not normalised"),
        (np.log(softmax(similarities, axis=1)), "not divided by the temperature"),
        (-similarities, "negated"),
        (np.where(np.arange(column_count) % 5 < 3, -1e4, similarities), "column 0 has values outside"),
        (similarities * 250, "not normalised"),
        (softmax(similarities, axis=1), "not divided by the temperature"),
        (expit(similarities), "sigmoid"),
        (expit(100 * (similarities - np.quantile(similarities, 0.99))), "sigmoid"),
        (expit(100 * (similarities - np.median(similarities))), "sigmoid"),
        (np.c_[similarities, np.arange(row_count) % 5], f"column {column_count} has whole numbers"),
        (np.c_[similarities, np.arange(row_count) % 2], f"column {column_count} has whole numbers"),
        (np.c_[np.arange(row_count), 100 * similarities], "column 0 has whole numbers"),
    ]


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        *(case for case in create_misreadable_matrices(X + 0.1)),
        (replace_values(np.s_[:, 39], -1e4), "column 39 has values outside"),
        (normalise_rows(np.random.default_rng(0).normal(size=(30, 512))), "each row has unit length"),
        (replace_values(0, 10 * X[0]), "row 0 has values outside"),
        (replace_values(1, 10 * X[1]), "row 1 does not"),
        (pd.DataFrame(X, columns=NAMES).reset_index(names="Unnamed: 0"), "'Unnamed: 0'"),
    ],
)
def test_auto_scale_refuses_what_it_would_misread(matrix, message):
    with pytest.raises(InputError, match=message):
        Selector().fit(matrix)


@pytest.mark.parametrize("name", ["cub50.l14", "cub50.b16", "cars.b16", "cifar100.b16"])
def test_auto_scale_on_real_similarities(shared_data, name):
    images, texts = (
        np.load(shared_data / f"embeddings/{part}.npy").astype("f4") for part in (name, f"tags.{name[-3:]}")
    )
    similarities, rng = images[::20] @ texts[::4].T, np.random.default_rng(0)
    for matrix, message in create_misreadable_matrices(similarities):
        with pytest.raises(InputError, match=message):
            Selector().fit(matrix)
    percentages = (100 * softmax(100 * similarities, axis=1)).round(2)
    assert [Selector().fit(matrix).scale_ for matrix in (log_softmax(100 * similarities, axis=1), percentages)] == [
        "logits",
        "probabilities",
    ]
    for columns in rng.integers(similarities.shape[1], size=(50, 4)):
        assert Selector().fit(similarities[:, columns]).scale_ == "cosines"


@pytest.mark.parametrize("seed", range(10))
def test_four_small_cosines_are_not_probabilities(seed):
    assert Selector().fit(np.random.default_rng(seed).uniform(0.01, 0.25, (50, 4))).scale_ == "cosines"


def test_rounded_percentages_are_probabilities():
    selector = Selector(beta_c=0.9).fit((100 * softmax(100 * X, axis=1)).round(1))
    assert set(selector.selected_) == set(Selector(beta_c=0.9).fit(X).selected_)


def test_masked_logits_and_an_explicit_scale_are_accepted():
    assert Selector().fit(100 * replace_values(np.s_[:, 39], -100)).selected_.tolist() == EXPECTED
    assert Selector(scale="cosines", temperature=0.005).fit((X + 1) / 2).selected_.tolist() == EXPECTED


def test_temperature_is_refused_and_not_recorded_for_logits(run):
    np.save("x.npy", 100 * X)
    run(main, "select", "--sims", "x.npy", "--temperature", 0.02, error="applies to cosines only")
    run(main, "select", "--sims", "x.npy")
    assert json.loads(Path("selected.txt.json").read_text())["settings"]["temperature"] is None


@pytest.mark.parametrize("dtype", [np.uint64, np.int64, np.uint8])
def test_integer_logits_equal_their_floats(dtype):
    logits = (100 * X).round()
    np.testing.assert_allclose(Selector().fit(logits.astype(dtype)).scores_, Selector().fit(logits).scores_)


def test_edited_dictionary_cannot_shift_recorded_names(run, model, manifest, words):
    run(main, "similarities", "--images", manifest, "--concepts", words, "--model", model)
    words.write_text("\n".join([*WORDS[1:], "added"]))
    run(main, "select", "--sims", "sims.npy", "--concepts", words, error="records it at column 1")
    words.write_text("\n".join(f"my {word}" for word in WORDS))
    run(main, "select", "--sims", "sims.npy", "--concepts", words)
    assert Path("selected.txt").read_text().startswith("my ")


def test_headers_take_precedence_over_the_same_names_in_another_order():
    selector = Selector(concepts=NAMES[::-1]).fit(pd.DataFrame(X, columns=NAMES))
    assert selector.get_feature_names_out().tolist() == [NAMES[column] for column in sorted(EXPECTED)]


def test_duplicate_headers_are_merged():
    columns = [*range(len(NAMES)), EXPECTED[0]]
    frame = pd.DataFrame(X[:, columns], columns=[NAMES[column] for column in columns])
    result = Selector().set_output(transform="pandas").fit_transform(frame)
    assert result.columns.tolist() == [NAMES[column] for column in sorted(EXPECTED)]


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        list,
        np.int64,
        np.float32,
        np.argwhere,
        np.nonzero,
        torch.tensor,
        pd.Series,
        lambda m: {*np.flatnonzero(m)},
    ],
)
def test_every_form_of_a_mask_selects_the_same(convert):
    expected = Selector(exclude=EXPECTED[:2]).fit(X[ROW_MASK]).selected_
    assert set(Selector(exclude=convert(COLUMN_MASK)).fit(X, rows=convert(ROW_MASK)).selected_) == set(expected)


@pytest.mark.parametrize("number_format", ["%d", "%.18e", "%s", '"%d"'])
def test_rows_file_may_be_a_mask(run, number_format):
    np.save("x.npy", X)
    np.savetxt("mask.txt", ROW_MASK, number_format)
    assert "Read 100 images" in run(main, "select", "--sims", "x.npy", "--rows", "mask.txt").stderr
    np.savetxt("mask.txt", ROW_MASK[1:], number_format)
    run(main, "select", "--sims", "x.npy", "--rows", "mask.txt", error="mask of length 299")


def test_keep_takes_one_numpy_integer():
    assert set(Selector(keep=np.int64(999)).fit(X).selected_) == {*EXPECTED, 999}


@pytest.mark.parametrize(("option", "name"), [("--table", "manifest.csv"), ("--plot", "red0.png")])
def test_outputs_do_not_replace_the_sources_of_a_stored_matrix(run, model, manifest, words, option, name):
    run(main, "similarities", "--images", manifest, "--concepts", words, "--model", model)
    content = (path := manifest.with_name(name)).read_bytes()
    run(main, "select", "--sims", "sims.npy", option, path, error="is an input of this command")
    assert path.read_bytes() == content


@pytest.mark.parametrize("names", [NAMES, None])
def test_edited_selection_and_other_text_are_copied_before_they_are_replaced(run, names):
    pd.DataFrame(X, columns=names).to_csv("x.csv")
    for count, content in [(3, "my dictionary\n"), (4, None), (5, "my edit\n")]:
        if content:
            Path("selected.txt").write_text(content)
        run(main, "select", "--sims", "x.csv", "--n-concepts", count)
        assert len(Path("selected.txt").read_text().splitlines()) == count
    assert [path.read_text() for path in sorted(Path().glob("selected-*"))] == ["my dictionary\n", "my edit\n"]


@pytest.mark.parametrize("apply", [Selector.transform, ConceptExplainer])
@pytest.mark.parametrize("names", [NAMES, [NAMES[1], *NAMES[1:]]])
def test_reordered_frame_is_refused(apply, names):
    frame = pd.DataFrame(X, columns=names)
    for selector in (Selector().fit(frame), Selector(concepts=names).fit(X)):
        with pytest.raises(InputError, match="has 'concept 1199' at column 0"):
            apply(selector, frame.iloc[:, ::-1])


def test_explainer_refuses_another_scale_and_nan():
    matrices = X, log_softmax(100 * X, axis=1), softmax(100 * X, axis=1)
    for fitted, other in permutations(matrices, 2):
        with pytest.raises(InputError, match="has another scale"):
            ConceptExplainer(Selector().fit(fitted), other)
    for matrix in matrices:
        selector = Selector().fit(matrix)
        assert ConceptExplainer(selector, matrix[:1]).explain_image(0) == ConceptExplainer(
            selector, matrix
        ).explain_image(0)
    sums_to_100 = np.random.default_rng(0).normal(0.2, 0.03, (40, 500))
    assert len(ConceptExplainer(Selector().fit(sums_to_100), sums_to_100[:1]).explain_image(0)) == 5
    with pytest.raises(InputError, match="NaN in row 50"):
        ConceptExplainer(Selector().fit(X), replace_values((50, EXPECTED[0]), np.nan))


@pytest.mark.parametrize("has_paths", [True, False])
def test_labels_are_matched_to_the_paths_in_a_csv_or_else_by_order(run, has_paths):
    Path("data").mkdir()
    labels = pd.Series(np.arange(len(X)) % 15, [f"{row}.png" for row in range(len(X))], name="label")
    pd.DataFrame(X, labels.index if has_paths else "id " + labels.index.str[:-4], NAMES).to_csv("data/x.csv")
    (labels[::-1] if has_paths else labels).to_csv("data/labels.csv", index_label="path")
    run(main, "select", "--sims", "data/x.csv", "--method", "diverse", "--n-concepts", 8, "--labels", "data/labels.csv")
    expected = Selector(method="diverse", n_concepts=8).fit(X, labels).selected_
    assert Path("selected.txt").read_text().splitlines() == [NAMES[column] for column in expected]


def test_row_names_of_text_embeddings_are_the_concepts(run):
    images, texts = create_clip_like_embeddings()
    np.save("images.npy", images)
    pd.DataFrame(texts, NAMES).to_csv("texts.csv")
    Path("words.txt").write_text("\n".join(NAMES[::-1]))
    for options in ([], ["--concepts", "words.txt"]):
        run(main, "select", "--image-embeddings", "images.npy", "--text-embeddings", "texts.csv", *options)
        assert Path("selected.txt").read_text().splitlines() == [NAMES[column] for column in EXPECTED]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (pd.Series(ROW_MASK).to_csv(header=False), "has two columns"),
        (pd.Series(range(200, 300)).to_csv(), "has two columns"),
        ("\n".join(str(row % 10) for row in range(len(X))), "10 distinct values in 300"),
    ],
    ids=["mask", "indices", "classes"],
)
def test_rows_file_with_other_numbers_is_refused(run, text, message):
    np.save("x.npy", X)
    Path("rows.csv").write_text(text)
    run(main, "select", "--sims", "x.npy", "--rows", "rows.csv", error=message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.1 0.2\n0.3 0.2\n0.2 0.1\n", "needs a column of numbers"),
        ("path,concept,score\na.png,fox,0.2\na.png,owl,0.3\n", "needs a column of numbers"),
        ("fox,,owl\n0.1,0.2,0.3\n0.3,0.2,0.1\n", "column 2 has no name"),
        (",a.png,b.JPG\nfox,0.2,0.3\nowl,0.3,0.2\n", "seems transposed"),
    ],
)
def test_csv_in_another_layout_is_refused(run, text, message):
    Path("x.csv").write_text(text)
    run(main, "select", "--sims", "x.csv", error=message)


def test_headers_that_numpy_pandas_and_excel_add_are_not_concepts():
    np.savetxt("x.csv", X[:3, :2], delimiter=",", header="fox,owl")
    pd.Series(["fox", "owl"]).to_csv("words.csv", index=False)
    assert Similarities.load("x.csv").about.concepts == load_dictionary("words.csv") == ["fox", "owl"]
    Path("words.csv").write_text("sep=,\nfox\nowl\n")
    assert load_dictionary("words.csv") == ["fox", "owl"]


def test_duplicate_header_that_pandas_renamed_is_merged():
    frame = pd.DataFrame(X, columns=NAMES).assign(**{f"{NAMES[EXPECTED[0]]}.1": X[:, EXPECTED[0]]})
    assert Selector().fit(frame).selected_.tolist() == EXPECTED


def test_concepts_may_be_a_frame_with_one_column():
    for concepts in (frame := pd.DataFrame({"concept": NAMES}), frame.to_numpy()):
        assert Selector(concepts=concepts).fit(X).concepts_.tolist() == NAMES


def test_missing_labels_as_text_are_not_a_class():
    labels = np.where(ROW_MASK, np.arange(len(X)) % 15, -1)
    numbers, text = (Selector(method="diverse", n_concepts=8).fit(X, y).selected_ for y in (labels, labels.astype(str)))
    np.testing.assert_array_equal(text, numbers)


def test_failed_diverse_fit_leaves_no_selection():
    selector = Selector(method="diverse", n_concepts=8)
    with pytest.raises(InputError, match="10 labels for 300"):
        selector.fit(X, range(10))
    assert not hasattr(selector, "selected_")


def test_file_names_in_place_of_lists_are_refused(model, manifest):
    clip = Clip(model)
    for call, message in [
        (lambda: Similarities.compute(clip, list_images(manifest), "words.txt"), "must be a list of names"),
        (lambda: Similarities.compute(clip, manifest, WORDS), "must be an ImageList"),
        (lambda: Selector(concepts=Path("words.txt")).fit(X), "must be a list of names"),
        (lambda: load_dictionary(WORDS), "must be a path or a name"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
