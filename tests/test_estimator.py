import pickle
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import WORDS, read_csv
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from gcd_trainer import RECIPES, CategoryDiscovery, SpectralGCD, cluster_accuracy, predict, train

pytestmark = pytest.mark.usefixtures("use_narrow_heads")


@pytest.fixture
def estimator(model, words):
    return SpectralGCD(concepts=words, teacher=model, student=model, epochs=30)


@pytest.fixture
def photos(manifest):
    rows = read_csv(manifest)
    return (
        [manifest.parent / row["path"] for row in rows],
        [row["label"] or None for row in rows],
        [row["truth"] for row in rows],
    )


def test_text_labels(estimator, photos):
    paths, labels, truth = photos
    Path("broken.png").write_text("not a photo")
    paths, labels = [*paths, "broken.png"], [*labels, -1]
    fitted = clone(estimator).fit(paths, labels)
    assert fitted.classes_.tolist() == fitted.names_
    assert fitted.labels_[[1, 26, 100]].tolist() == ["red", "green", None]
    assert cluster_accuracy(np.unique(fitted.labels_[:100], return_inverse=True)[1], truth, set())["all"] == 100
    probabilities = fitted.predict_proba(paths)
    np.testing.assert_allclose(probabilities.sum(axis=1), [1] * 100 + [np.nan], rtol=1e-5)
    assert fitted.classes_[probabilities[:100].argmax(axis=1)].tolist() == fitted.labels_[:100].tolist()
    assert pickle.loads(pickle.dumps(fitted)).predict(paths).tolist() == fitted.labels_.tolist()


def test_numbers_and_arrays_survive_saving(estimator, photos):
    paths, labels, _ = photos
    arrays = np.stack([Image.open(path) for path in paths])
    found = estimator.fit_predict(arrays, np.array([{"red": 10, "green": 2}.get(label, -1) for label in labels]))
    assert estimator.classes_.tolist() == [2, 10, 11, 12]
    assert found[:50].tolist() == [10] * 25 + [2] * 25
    estimator.save("saved")
    loaded = SpectralGCD.load(shutil.move("saved", "moved"))
    np.testing.assert_array_equal(loaded.labels_, found)
    np.testing.assert_array_equal(loaded.predict(map(Image.open, paths)), found)
    assert len(predict("moved", "photos")) == 100


def test_load_reads_command_run_and_save_requires_overwrite(estimator, arguments, manifest):
    rows = train(**arguments, epochs=2).predictions
    header, *lines = Path("run/predictions.csv").read_text().splitlines()
    Path("run/predictions.csv").write_text("\n".join([header, *reversed(lines)]))
    assert SpectralGCD.load("run").labels_.tolist() == [row["name"] for row in rows]
    with pytest.raises(ValueError, match=r"predictions\.csv, which you wrote or edited"):
        estimator.fit(manifest).save("run", overwrite=True)
    Path("run/predictions.csv").unlink()
    with pytest.raises(ValueError, match="overwrite=True"):
        estimator.save("run")
    estimator.save("run", overwrite=True)
    assert SpectralGCD.load("run").labels_.tolist() == estimator.labels_.tolist()


def test_invalid_input_names_its_cause(estimator, photos):
    paths, labels, _ = photos
    with pytest.raises(NotFittedError):
        estimator.predict(paths)
    for images, wrong, message in [
        (paths, labels[1:], "99 labels were given for 100"),
        (paths, [0, *labels[1:]], "all text or all whole numbers"),
        (paths, [0.5] * 100, "all text or all whole numbers"),
        (["gone.png"], None, "no image file gone.png"),
        (np.zeros((4, 8, 8, 3)), None, "uint8"),
        ([], None, "no images"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.fit(images, wrong)


def test_numeric_labels_are_stable_when_a_class_is_unreadable(estimator, photos):
    paths, labels, _ = photos
    Path("broken.png").write_text("not a photo")
    found = estimator.fit_predict([*paths, "broken.png"], [*({"red": 1, "green": 2}.get(x) for x in labels), 0])
    assert (found[[0, 25, 100]].tolist(), estimator.classes_[:3].tolist()) == ([1, 2, -1], [1, 2, 3])
    assert estimator.predict(np.asarray(Image.open(paths[1]))).tolist() == [1]  # one image, and not its rows


@pytest.mark.parametrize("mode", ["I", "F", "I;16", "CMYK"])
def test_fit_takes_in_memory_images_words_and_numpy_integers_without_files(model, photos, monkeypatch, mode):
    paths, labels, _ = photos
    greys = [Image.open(path).convert("L") for path in paths]
    images = [
        Image.fromarray(np.asarray(grey, np.uint16) * 257) if mode == "I;16" else grey.convert(mode) for grey in greys
    ]
    recipe = replace(RECIPES["default"], batch_size=np.int32(64), head_rate=np.float32(0.125))
    numbers = {"classes": np.int64(4), "epochs": np.int64(2), "seed": np.uint8(1)}
    estimator = SpectralGCD(concepts=WORDS, teacher=model, student=model, recipe=recipe, **numbers)
    monkeypatch.delattr(tempfile, "mkdtemp")
    estimator.fit(X=images, y=labels)
    assert sorted(path.name for path in Path().iterdir()) == ["cache", "photos"]
    assert len(set(estimator.names_)) == 4
    np.testing.assert_array_equal(estimator.transform(images), estimator.transform(greys))


def test_transform_gives_the_features_of_the_saved_clusterer(estimator, photos):
    paths, labels, _ = photos
    Path("broken.png").write_text("not a photo")
    estimator.fit(paths, labels).save("run")
    features = estimator.transform([*paths, "broken.png"])
    assert np.isnan(features[-1]).all()
    np.testing.assert_allclose(
        features[:-1], (sources := np.split(np.load("run/embeddings.npy"), [32], axis=1))[0], atol=0.02
    )
    assert CategoryDiscovery.load("run").predict(sources).tolist() == estimator.labels_.tolist()


def test_concepts_list_is_either_words_or_dictionaries(estimator, manifest, words):
    Path("sky").mkdir()
    estimator.set_params(epochs=1, concepts=["sky", "wordnet", "St. Bernard", "grass"]).fit(manifest)
    estimator.save("run")
    assert set(Path("run/selected.txt").read_text().splitlines()) <= {
        "sky",
        "wordnet",
        "St. Bernard",
        "grass",
        "red",
        "green",
    }
    with pytest.raises(ValueError, match="either words or dictionaries"):
        estimator.set_params(concepts=[words, "fox"]).fit(manifest)
    with pytest.raises(ValueError, match=r"typo\.txt is neither a file"):
        estimator.set_params(concepts=["typo.txt"]).fit(manifest)
