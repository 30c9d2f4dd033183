"""Files of each format version must keep opening. The samples under `stored/` are never rewritten."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import WORDS, read_csv

from conceptfilter import InputError, Similarities, SpectralConceptSelector, load_selection
from conceptfilter.encoders.weights import find_weights
from gcd_trainer import RECIPES, ActiveLearner, CategoryDiscovery, SpectralGCD, predict, train

STORED = Path(__file__).parent / "stored"
MANIFEST = STORED / "v1/photos/manifest.csv"


@pytest.fixture
def copy_run(model):
    def copy(name):
        shutil.copytree(STORED / name, "run")
        # The tiny model is written again for each test session, and safetensors may order its bytes differently.
        config, digests = json.loads(Path("run/config.json").read_text()), find_weights(model).digests
        config["settings"] |= {"student_weights": digests, "teacher_weights": digests}
        Path("run/config.json").write_text(json.dumps(config))

    return copy


@pytest.fixture
def stored_arguments(model):
    """The arguments that the samples other than `v1/run` were trained with."""
    recipe = replace(RECIPES["default"], feature_width=16, projector_width=8, projection_width=4)
    return {"concepts": WORDS, "teacher": model, "student": model, "recipe": recipe, "epochs": 30, "classes": 4}


def assert_predictions_equal(rows, stored_run, keys=("cluster", "name", "confidence")):
    for row, stored in zip(rows, read_csv(STORED / stored_run / "predictions.csv"), strict=True):
        expected = {
            "cluster": int(stored["cluster"]),
            "name": stored["name"],
            "confidence": float(stored["confidence"]),
        }
        assert [row[key] for key in keys] == pytest.approx([expected[key] for key in keys], abs=0.02)


def test_similarities_and_selection():
    similarities = Similarities.load(STORED / "v1/sims.npy")
    selector = similarities.select(SpectralConceptSelector())
    concepts, origin = load_selection(STORED / "v1/selected.txt")
    assert [selector.get_concept_name(column) for column in selector.selected_] == concepts
    assert origin == similarities.about.origin
    assert (origin.resize, len(similarities.about.rows.labelled)) == ("crop", 4)


@pytest.mark.parametrize("name", ["v1/run", "v1/finished", "v2/finished"])
def test_run_predicts_as_before_and_is_saved_whole(copy_run, model, name):
    copy_run(name)
    rows = predict("run", MANIFEST, student=model)
    # A version 2 clusterer gets the current calibration.
    assert_predictions_equal(rows, name, ("cluster", "name", "confidence")[: 2 if name == "v2/finished" else 3])
    estimator = SpectralGCD.load("run")
    assert estimator.labels_.tolist() == [row["name"] for row in rows]
    estimator.save("copy")
    for path in Path("run").iterdir():
        assert path.name == "digests.json" or Path("copy", path.name).read_bytes() == path.read_bytes()


def test_estimator_keeps_its_numbers(copy_run, model):
    copy_run("v1/estimator")
    estimator = SpectralGCD.load("run", student=model)
    assert estimator.classes_.tolist() == [3, 7, 8, 9]
    assert estimator.labels_[:6].tolist() == [7, 7, 7, 3, 3, 3]
    np.testing.assert_array_equal(estimator.predict(MANIFEST), estimator.labels_)


def test_unfinished_run_resumes_to_the_result_of_its_version(copy_run, stored_arguments, caplog):
    copy_run("v1/unfinished")
    with caplog.at_level("INFO"):
        rows = train(MANIFEST, **stored_arguments, device="cpu").predictions
    assert "Resuming after epoch 25 of 30" in caplog.text
    for predictions in (rows, predict("run", MANIFEST, student=stored_arguments["student"])):
        assert_predictions_equal(predictions, "v1/finished", ("cluster", "confidence"))


@pytest.mark.parametrize("name", ["predictions.csv", "selected.txt", "report.html", "features.npz"])
def test_overwrite_detects_edits_in_a_version_1_run(copy_run, stored_arguments, name):
    copy_run("v1/finished")
    for path in Path("run").iterdir():
        os.utime(path, (0, 0))
    Path("run", name).write_text("edited\n")
    with pytest.raises(InputError, match=f"{name}, which you wrote or edited"):
        train(MANIFEST, **stored_arguments, seed=1, overwrite=True)
    Path("run", name).unlink()
    train(MANIFEST, **stored_arguments, seed=1, overwrite=True)
    assert json.loads(Path("run/config.json").read_text())["format_version"] == 3


def test_clusterer_predicts_as_before():
    clusterer, run = CategoryDiscovery.load(STORED / "v2/finished"), STORED / "v2/finished"
    expected = [row["name"] for row in read_csv(run / "predictions.csv")]
    assert clusterer.labels_.tolist() == clusterer.predict(np.load(run / "embeddings.npy")).tolist() == expected


@pytest.mark.parametrize("name", ["v1/run", "v1/finished", "v2/finished"])
def test_older_run_is_reviewed_after_computing_what_it_lacks(copy_run, model, name):
    copy_run(name)
    stored = read_csv("run/predictions.csv")
    learner = ActiveLearner.load("run", image_root=MANIFEST.parent, student=model)
    assert learner.labels_.tolist() == [row["name"] for row in stored]
    assert read_csv("run/predictions.csv") == stored
    learner.add_labels([len(stored) - 1], "renamed").save()
    for rows in (read_csv("run/predictions.csv"), predict("run", MANIFEST, student=model)):
        assert "renamed" in [row["name"] for row in rows]


def test_reviewed_run_keeps_its_edits_and_its_redo(copy_run, model):
    copy_run("v3/reviewed")
    expected = [row["name"] for row in read_csv("run/predictions.csv")]
    assert expected[6:] == ["navy"] * 3 + ["gold"] * 3
    assert [row["name"] for row in predict("run", MANIFEST, student=model)] == expected
    assert ActiveLearner.load("run").redo().labels_.tolist() == [*expected[:-1], None]
