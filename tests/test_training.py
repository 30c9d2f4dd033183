"""`gcd-train` and `gcd-predict`, on a tiny model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_csv, write_photos

from conceptfilter import InputError
from conceptfilter.cli import main
from conceptfilter.clip import Clip
from conceptfilter.encoders import pretrained
from gcd_trainer import RECIPES, discovery, train
from gcd_trainer.checkpoint import Checkpoint
from gcd_trainer.cli import predict_command, train_command
from gcd_trainer.cluster.model import fit_cluster_model
from gcd_trainer.run.directory import RunDirectory
from gcd_trainer.student import token_bank
from gcd_trainer.student.batches import BatchSampler
from gcd_trainer.student.memory_bank import PredictionMemoryBank

pytestmark = pytest.mark.usefixtures("use_narrow_heads")


def test_the_three_commands_on_a_hundred_images(run, model, manifest, words):
    run(main, "similarities", "--images", manifest, "--concepts", words, "--model", model, "--resize", "squash")
    run(main, "select", "--sims", "sims.npy")
    Path("selected.txt").write_text(Path("selected.txt").read_text() + "added by hand\n")
    result = run(train_command, "--dict", "selected.txt", "--student", model)

    assert "Estimated 4 classes" in result.stderr
    assert "All 100.0 / Old 100.0 / New 100.0" in result.stdout
    assert json.loads(Path("run/metrics.json").read_text())["all"] == 100
    rows = read_csv("run/predictions.csv")
    assert list(rows[0]) == ["path", "cluster", "name", "known", "confidence", "status"]
    assert [row["path"] for row in rows] == [str(manifest.parent / row["path"]) for row in read_csv(manifest)]
    assert [(row["name"], row["known"]) for row in rows[:50]] == [("red", "True")] * 25 + [("green", "True")] * 25
    assert len({row["name"] for row in rows}) == 4
    config = json.loads(Path("run/config.json").read_text())
    assert config["settings"]["resize"] == "squash"
    assert config["concepts"][-3:] == ["added by hand", "green", "red"]

    shutil.move("run", "moved")
    run(predict_command, "moved", manifest, "-o", "again.csv")
    for again, row in zip(read_csv("again.csv"), rows, strict=True):
        assert again.pop("status") == "predicted"
        del row["status"]
        assert float(again.pop("confidence")) == pytest.approx(float(row.pop("confidence")), abs=0.01)
        assert again == row


@pytest.mark.parametrize(("recipe", "dtype"), [("reference", torch.bfloat16), ("paper", torch.float32)])
def test_only_the_last_block_and_the_heads_are_trained(arguments, monkeypatch, recipe, dtype):
    monkeypatch.setattr(pretrained, "get_fast_dtype", lambda _: dtype)
    result = train(**arguments, recipe=recipe, epochs=15)
    assert ("red" in result.concepts) == (recipe == "reference")
    checkpoint = Checkpoint.load(Path("run/checkpoint.safetensors"))
    visual = Clip(arguments["student"]).encoder.weights.load().visual
    for name, initial in visual.transformer.resblocks[-1].named_parameters():
        assert np.abs(checkpoint.weights[f"encoder.block.{name}"] - initial.numpy()).max() > 1e-4, name
    assert all(name.startswith("encoder.block.") for name in checkpoint.weights if name.startswith("encoder"))
    assert checkpoint.history[-1]["classification"] < checkpoint.history[0]["classification"]


def test_one_command_selects_first_and_skips_unreadable_photos(run, model, manifest, words):
    Path("photos/red").mkdir()
    Path("photos/red0.png").rename("photos/red/only.png")
    Path("photos/broken.jpg").write_text("not a photo")
    options = "--data", "photos", "--concepts", words, "--teacher", model, "--student", model, "--epochs", 1
    assert "Skipped 1 of 101" in run(train_command, *options, "--classes", 4).stderr
    for _ in range(2):  # a run inside the image directory adds no image to it
        run(train_command, *options, "--classes", 4, "--out", "photos/run")
    assert [Path(row["path"]).name for row in read_csv("run/skipped.csv")] == ["broken.jpg"]
    assert len(read_csv("run/predictions.csv")) == 100
    assert "all" not in json.loads(Path("run/metrics.json").read_text())
    kept = Path("run/selected.txt").read_text().splitlines()
    assert json.loads(Path("run/config.json").read_text())["concepts"][: len(kept)] == kept
    Path("run/selected.txt").write_text("edited\nby hand\n")
    run(train_command, *options, "--classes", 4)
    assert Path("run/selected.txt").read_text() == "edited\nby hand\n"
    run(train_command, "--dict", "run/selected.txt", "--export", "photos/sorted", error="look like a class")


def test_truth_column_changes_metrics_but_not_predictions(arguments, manifest):
    baseline_result = train(**arguments, epochs=10, out="honest")
    manifest.write_text(manifest.read_text().replace(",,blue", ",,yellow"))
    altered_truth_result = train(**arguments, epochs=10, out="misled")
    assert baseline_result.predictions == altered_truth_result.predictions
    assert baseline_result.metrics["all"] != altered_truth_result.metrics["all"]


def test_without_any_label(arguments, manifest):
    manifest.write_text(manifest.read_text().replace(",red,", ",,").replace(",green,", ",,"))
    assert train(**arguments, epochs=1, out="counted").metrics["classes"] in (2, 3, 4)  # two pairs of colours are alike
    metrics = train(**arguments, classes=4).metrics
    assert (metrics["old"], metrics["known_classes"]) == (None, 0)
    assert metrics["all"] > 70


def test_bank_on_disk_equals_bank_in_memory(arguments, monkeypatch):
    in_memory = train(**arguments, epochs=3, out="a", device="cpu")
    monkeypatch.setattr(token_bank, "get_available_memory", lambda _: 0)
    assert train(**arguments, epochs=3, out="b", device="cpu").predictions == in_memory.predictions


def test_batches():
    labels = np.array([-1] * 90 + [0] * 10)
    recipe = replace(RECIPES["reference"], tokens_per_step=5)
    batch = BatchSampler(labels, 128, 18, recipe, seed=0).draw_batch(3)
    assert (labels[batch.images] >= 0).sum() == 64
    assert set(batch.views) == {1, 2, 3}
    assert (batch.views[:128] != batch.views[128:]).all()
    assert all(row[:2] == [0, 1] and len(set(row)) == 6 for row in batch.tokens.tolist())


def test_other_run_is_not_replaced_without_overwrite(run, options, manifest):
    run(train_command, *options, "--epochs", 2)
    assert "run is up to date" in run(train_command, *options, "--epochs", 2).stderr
    assert "after epoch 2 of 2" in run(train_command, *options, "--epochs", 2, "--overwrite").stderr
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    run(train_command, *options, "--epochs", 2, "--seed", 1, error="other settings (seed)")
    write_photos(manifest.parent, seed=1)
    run(train_command, *options, "--epochs", 2, error="other images or labels")
    run(predict_command, "run", manifest, "-o", "run/predictions.csv", error="is an input")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before
    run(train_command, *options, "--epochs", 3, "--overwrite")
    assert len(read_csv("run/log.csv")) == 3
    assert "Resuming" in run(train_command, *options, "--epochs", 3, "--overwrite").stderr
    Path("run/config.json").unlink()
    run(train_command, *options, error="other settings")


def test_invalid_jobs_raise_input_error(run, options, manifest, words):
    run(train_command, *options, "--classes", 1, error="too few")
    run(train_command, *options, "--classes", 500, error="too many")
    run(train_command, *options, "--classes", "some", error="a whole number or 'auto'")
    run(train_command, "--dict", words, error="give --data")
    run(predict_command, "photos", "photos", error="not a run directory")
    words.write_text("cat")
    run(train_command, *options, "--recipe", "paper", error="one concept")
    manifest.write_text(manifest.read_text().replace(",,", ",other,"))
    run(train_command, *options, error="nothing to discover")
    assert not Path("run").exists()


@pytest.mark.parametrize("epochs", [1, 9])
def test_divergence_is_an_error(arguments, epochs):
    with pytest.raises(ValueError, match="diverged"):
        train(**arguments, recipe=replace(RECIPES["default"], block_rate=1e38), epochs=epochs)
    assert not Path("run/predictions.csv").exists()


@pytest.mark.parametrize(
    "labels",
    [["", ""], ["a", ""], ["a", "b", "c", ""], ["a", "", "", "", ""], [""] * 7],
    ids=lambda labels: "".join(label or "-" for label in labels),
)
def test_train_with_few_images(arguments, manifest, labels):
    manifest.write_text("path,label\n" + "".join(f"red{row}.png,{label}\n" for row, label in enumerate(labels)))
    rows = train(**arguments, epochs=2).predictions
    assert [row["name"] if label else "" for row, label in zip(rows, labels, strict=True)] == labels
    assert all(0 <= row["confidence"] <= 1 for row in rows)
    assert Path("run/report.html").exists()


def test_copies_of_one_image(arguments, manifest):
    for path in manifest.parent.glob("*[!0].png"):
        shutil.copy(manifest.with_name("red0.png"), path)
    rows = train(**arguments, epochs=2).predictions
    assert len({row["cluster"] for row in rows[51:60] + rows[76:85]}) == 1


def test_memory_bank_matches_ema_formula():
    rng = np.random.default_rng(0)
    memory_bank = PredictionMemoryBank(torch.tensor([1, -1, -1, -1]), np.array([[1], [2], [0], [2]]), 3)
    memory_bank.reset(np.array([1, 0, 2, 2]))
    images, cosines = torch.tensor([0, 1, 1]), torch.tensor(rng.uniform(-0.1, 0.1, (6, 3)), dtype=torch.float32)
    memory_bank.update(images, cosines)
    table = torch.eye(3)[[1, 0, 2, 2]]
    table[1] = (table[1] + (cosines[[1, 2, 4, 5]] / 0.05).softmax(dim=1).mean(dim=0)) / 2
    torch.testing.assert_close(memory_bank.table, table)
    votes = (table[1] + table[2]) ** 2
    torch.testing.assert_close(memory_bank.compute_targets(images[:2]), torch.stack([table[0], votes / votes.sum()]))


@pytest.mark.parametrize(
    ("regroupings", "epochs", "expected"), [(2, 15, {5, 10}), (0, 15, set()), (2, 1, set()), (10**12, 3, {1, 2})]
)
def test_reclustering_epochs(regroupings, epochs, expected):
    assert replace(RECIPES["default"], regroupings=regroupings).get_reclustering_epochs(epochs) == expected


def test_reclustering_splits_classes_that_the_initial_clustering_merged(arguments, monkeypatch):
    def fit_with_merged_clusters(*inputs):
        model = fit_cluster_model(*inputs)
        return replace(model, clusters=model.clusters.clip(max=2))

    monkeypatch.setattr(discovery, "fit_cluster_model", fit_with_merged_clusters)
    scores = []
    for count in (0, 1):
        recipe = replace(RECIPES["default"], head_rate=0, regroupings=count)  # only reclustering moves the classifier
        train(**arguments, classes=4, recipe=recipe, epochs=2, out=str(count))
        scores.append(float(read_csv(f"{count}/log.csv")[-1]["all"]))
    assert scores[0] < 80
    assert scores[1] > 95


def test_imbalanced_classes_are_recovered(arguments, manifest):
    rows = manifest.read_text().splitlines()
    manifest.write_text("\n".join(rows[:26] + rows[26:30] + rows[51:76] + rows[76:80]))
    assert train(**arguments, classes=4).metrics["per_class"] == 100


def test_run_created_after_the_initial_check_is_not_replaced(arguments, monkeypatch):
    train(**arguments, epochs=1)
    monkeypatch.setattr(RunDirectory, "check", lambda *_: None)  # as if the directory had been empty then
    with pytest.raises(ValueError, match="other settings"):
        train(**arguments, epochs=2)
    assert len(read_csv("run/log.csv")) == 1


def test_predict_rejects_unfinished_checkpoint(run, arguments):
    train(**arguments, epochs=1)
    path = Path("run/checkpoint.safetensors")
    path.write_bytes(replace(Checkpoint.load(path), momentum={"classifier.weight": np.zeros(1)}).encode())
    run(predict_command, "run", "photos", error="has not finished")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": replace(RECIPES["reference"], divergence="KL")}, "divergence"),
        ({"recipe": replace(RECIPES["reference"], distillation=None)}, "distillation"),
        ({"recipe": {"epochs": 1}}, "or a Recipe"),
        ({"epochs": 1.5}, "epochs"),
        ({"resize": "fit"}, "resize must be one of"),
        ({"data": ["a.png"]}, "data must be a directory"),
    ],
)
def test_invalid_arguments_are_refused_before_a_run_is_written(arguments, changes, message):
    with pytest.raises(InputError, match=message):
        train(**arguments | changes)
    assert not Path("run").exists()
