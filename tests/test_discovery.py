"""`CategoryDiscovery`, and the commands with `--embeddings`."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import create_blobs, read_csv
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from conceptfilter import InputError
from conceptfilter.cli import main
from gcd_trainer import CategoryDiscovery, SpectralGCD, cluster_accuracy, predict, train
from gcd_trainer.cli import predict_command, train_command

X, Y, TRUTH = create_blobs([25] * 4, 2, seed=0)
NAMES = [["fox", "owl", None][label] for label in Y]


@parametrize_with_checks([CategoryDiscovery()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (Y, [0, 1, 2, 3]),
        (np.where(Y >= 0, 10 * Y + 3, np.nan), [3, 13, 14, 15]),
        (pd.Series(Y).replace(-1, None).astype("Int64"), [0, 1, 2, 3]),
        (NAMES, ["fox", "owl", "cluster 2", "cluster 3"]),
        (pd.Series(NAMES, dtype="string"), ["fox", "owl", "cluster 2", "cluster 3"]),
        (np.array([name or np.nan for name in NAMES]), ["fox", "owl", "cluster 2", "cluster 3"]),
        (np.array([name or -1 for name in NAMES]), ["fox", "owl", "cluster 2", "cluster 3"]),
        (
            [[" Cluster 2", "cluster 3", ""][label] for label in Y],
            [" Cluster 2", "cluster 3", "cluster 4", "cluster 5"],
        ),
    ],
)
def test_given_labels_are_returned_and_new_labels_differ_from_them(y, expected):
    model = CategoryDiscovery()
    labels = model.fit_predict(X, y)
    assert model.classes_.tolist() == expected
    assert labels[:50].tolist() == np.repeat(expected[:2], 25).tolist()
    assert {*labels[50:75]} | {*labels[75:]} == set(expected[2:])


@pytest.mark.parametrize("y", [None, TRUTH], ids=["absent", "complete"])
def test_labels_may_be_absent_or_complete(y):
    assert cluster_accuracy(CategoryDiscovery().fit(X, y).labels_, TRUTH, set())["all"] == 100


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_predict_on_the_fitted_rows_repeats_the_fit(dtype):
    embeddings, labels, _ = create_blobs([40] * 10, 5, seed=0, noise=0.3)
    model = CategoryDiscovery(10).fit(embeddings := embeddings.astype(dtype), labels)
    probabilities = model.predict_proba(embeddings)
    np.testing.assert_allclose(probabilities[np.arange(400), model.labels_], model.confidence_, atol=1e-4)
    np.testing.assert_array_equal(model.predict(embeddings)[labels < 0], model.labels_[labels < 0])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)


def test_predict_classifies_new_rows_whatever_their_length():
    model = CategoryDiscovery().fit(X[::2], np.where(np.arange(50) % 2, Y[::2], -1))
    lengths = np.random.default_rng(0).uniform(0.1, 100, (50, 1))
    assert model.predict(X[1::2] * lengths).tolist() == model.labels_[np.array(TRUTH[1::2]) * 13].tolist()


def test_fit_continues_from_initial_clusters():
    for order in ([0, 1, 2, 3], [0, 1, 3, 2]):
        expected = np.repeat(order, 25)
        initial_clusters = np.where(np.arange(100) % 5 == 0, 0, expected)
        assert CategoryDiscovery(4).fit(X, Y, initial_clusters=initial_clusters).labels_.tolist() == expected.tolist()
    with pytest.raises(InputError, match="one index below it"):
        CategoryDiscovery(3).fit(X, Y, initial_clusters=TRUTH)


def test_sources_that_each_separate_half_of_the_classes_are_fused():
    rng, truth = np.random.default_rng(0), np.array(TRUTH)
    first, second = (np.eye(2, 8)[index] + rng.normal(0, 0.05, (100, 8)) for index in (truth // 2, truth % 2))
    model = CategoryDiscovery(4).fit([first, 1000 * second[:, :5]])
    assert cluster_accuracy(model.labels_, TRUTH, set())["all"] == 100
    assert model.predict([first, second[:, :5]]).tolist() == model.labels_.tolist()
    with pytest.raises(InputError, match=r"widths \[8, 5\]"):
        model.predict([second[:, :5], first])


@pytest.mark.parametrize("y", [Y, NAMES])
def test_saved_model_loads_with_equal_state(y):
    model = CategoryDiscovery(np.int64(4), random_state=np.int32(3)).fit(X, y)
    model.save("model")
    loaded = CategoryDiscovery.load("model")
    assert loaded.get_params() == model.get_params()
    for name in ("classes_", "labels_", "confidence_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name), strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


def test_load_names_the_cause_of_an_unusable_file():
    content = CategoryDiscovery().fit(X).encode()
    np.savez("newer.npz", metadata=json.dumps({"format_version": 3}))
    np.save(array := io.BytesIO(), X)
    for index, damaged in enumerate([b"", content[:500], b"\x80\x04N.", array.getvalue()]):
        Path(str(index)).write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            CategoryDiscovery.load(str(index))
    with pytest.raises(InputError, match="newer release"):
        CategoryDiscovery.load("newer.npz")


@pytest.mark.parametrize(
    ("parameters", "sources", "y", "message"),
    [
        ({"n_classes": 1}, X, Y, "n_classes=1 is too few"),
        ({"n_classes": 101}, X, Y, "too many"),
        ({"n_classes": 2.5}, X, Y, "whole number or 'auto'"),
        ({"random_state": -1}, X, Y, "non-negative integer"),
        ({}, [X, X[1:]], Y, r"same number of rows, got \[100, 99\]"),
        ({}, X, Y[1:], "99 labels were given for 100"),
        ({}, X, [0, *NAMES[1:]], "all text or all whole numbers"),
        ({}, X, np.eye(100), "one label for each image"),
    ],
)
def test_invalid_arguments_name_their_cause_and_leave_no_model(parameters, sources, y, message):
    model = CategoryDiscovery().fit(X).set_params(**parameters)
    with pytest.raises(InputError, match=message):
        model.fit(sources, y)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_commands_on_embeddings_write_a_whole_run_without_torch(manifest):
    np.save("x.npy", X)
    program = """import sys
from gcd_trainer.cli import predict_command, train_command
train_command(["--data", "photos/manifest.csv", "--embeddings", "x.npy"], standalone_mode=False)
predict_command(["run", "--embeddings", "x.npy", "-o", "again.csv"], standalone_mode=False)
assert "torch" not in sys.modules"""
    assert "All 100.0" in subprocess.check_output([sys.executable, "-c", program], text=True)
    names = [row["name"] for row in read_csv("run/predictions.csv")]
    assert [(row["path"], row["name"]) for row in read_csv("again.csv")] == [(str(i), n) for i, n in enumerate(names)]
    assert CategoryDiscovery.load("run").labels_.tolist() == names
    assert "data:image/jpeg;base64,/9j/" in Path("run/report.html").read_text()


def test_embeddings_are_matched_by_the_paths_in_their_sidecar(run, model, manifest):
    manifest.with_name("blue0.png").write_text("not a photo")
    run(main, "embed", "--images", "photos", "--model", model, "-o", "x.npy")  # sorted, unlike the manifest
    Path("link").symlink_to("photos")
    metrics = train(manifest, embeddings="x.npy", classes=4).metrics
    assert (metrics["all"], metrics["skipped"]) == (100, 1)
    assert predict("run", "link/red1.png", embeddings="x.npy")[0]["name"] == "red"
    manifest.write_text(manifest.read_text() + "added.png,,\n")
    run(train_command, "--data", manifest, "--embeddings", "x.npy", "--out", "other", error="such as /")


def test_corrections_recluster_a_trained_run_without_a_model(run, arguments, use_narrow_heads):
    train(**arguments, epochs=3)
    table = pd.read_csv("run/corrections.csv")
    table.loc[table.path.str.contains(r"blue[012]\.png"), "label"] = "sky blue"
    table.to_csv("run/corrections.csv", index=False)
    run(train_command, "--data", "run/corrections.csv", "--embeddings", "run/embeddings.npy", "--out", "next")
    assert {row["name"] for row in read_csv("next/predictions.csv") if Path(row["path"]).name.startswith("blue")} == {
        "sky blue"
    }
    run(predict_command, "run", "--embeddings", "run/embeddings.npy", error="trained on images")


def test_reordered_rows_are_matched_or_refused(manifest):
    paths = [row["path"] for row in read_csv(manifest)]
    pd.DataFrame(X, paths).sample(frac=1, random_state=0).to_csv("x.csv", index_label="path")
    assert train(manifest, embeddings="x.csv").metrics["all"] == 100
    pd.read_csv("run/corrections.csv")[::-1].to_csv("run/corrections.csv", index=False)
    with pytest.raises(InputError, match="not in its original order"):
        train("run/corrections.csv", embeddings=X[::-1], out="next")
    assert train("run/corrections.csv", embeddings=np.load("run/embeddings.npy"), out="own").metrics["all"] == 100
    assert train("run/corrections.csv", embeddings="run/embeddings.npy", out="next").metrics["all"] == 100


def test_misuse_of_embeddings_names_its_cause(run, manifest, words):
    for name, values in {
        "x": X,
        "short": X[1:],
        "narrow": X[:, 1:],
        "nan": np.where(Y[:, None] == 1, np.nan, X),
    }.items():
        np.save(name, values)
    for arguments, error in [
        (["--data", "photos", "--embeddings", "x.npy"], "has no order"),
        (["--embeddings", "x.npy"], "give --data"),
        (["--data", manifest, "--embeddings", "short.npy"], "99 embeddings for 100"),
        (["--data", manifest, "--embeddings", "nan.npy"], "embedding 26 (counted from 0) contains NaN"),
        (["--data", manifest, "--embeddings", "x.npy", "--dict", words], "--dict does not apply"),
        (["--data", manifest, "--embeddings", "x.npy", "--recipe", "paper"], "--recipe does not apply"),
    ]:
        run(train_command, *arguments, error=error)
    assert not Path("run").exists()
    train(manifest, embeddings=X)
    run(predict_command, "run", "photos", error="give it --embeddings")
    run(predict_command, "run", "--embeddings", "narrow.npy", error="width 47")
    run(predict_command, "run", error="give DATA")
    with pytest.raises(InputError, match=r"CategoryDiscovery\.load"):
        SpectralGCD.load("run")
