"""The paper's ablations and analyses, and the ways to hold views."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import WORDS, read_csv, write_tiny_model
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score

from conceptfilter import InputError, list_images
from conceptfilter.clip import Clip
from gcd_trainer import RECIPES, cluster_accuracy, predict, train
from gcd_trainer.checkpoint import Checkpoint
from gcd_trainer.cli import train_command
from gcd_trainer.settings import BankPlan
from gcd_trainer.student import token_cache
from gcd_trainer.student.token_bank import TokenBank
from gcd_trainer.student.token_cache import TokenCache, plan_token_bank
from gcd_trainer.student.views import OnlineAugmentedViews

pytestmark = pytest.mark.usefixtures("use_narrow_heads")


def load_weights():
    return Checkpoint.load(Path("run/checkpoint.safetensors")).weights


def assert_predicts_as_in_training(manifest):
    for again, row in zip(predict("run", manifest)[50:], read_csv("run/predictions.csv")[50:], strict=True):
        assert again["confidence"] == pytest.approx(float(row["confidence"]), abs=0.02)


@pytest.mark.parametrize("distillation", ["forward", "reverse", "none"])
def test_distillation(run, options, distillation):
    run(train_command, *options, "--epochs", 1, "--set", f"distillation={distillation}")
    columns = read_csv("run/log.csv")[0]
    assert [way for way in ("forward", "reverse") if f"{way}_distillation" in columns] == [distillation] * (
        distillation != "none"
    )


def test_simgcd_ignores_the_concepts(arguments, words):
    recipe = replace(RECIPES["reference"], head_input="image", distillation="none")
    first = train(**arguments, recipe=recipe, classes=4, epochs=3)
    words.write_text("other\nwords")
    second = train(**arguments, recipe=recipe, classes=4, epochs=3, overwrite=True)
    assert [row["confidence"] for row in first.predictions] == [row["confidence"] for row in second.predictions]


def test_selection_ablations(arguments, words, caplog):
    def select_concepts(**changes):
        recipe = replace(RECIPES["paper"], **changes)
        return train(
            **arguments | {"selection": None}, concepts=[words], recipe=recipe, epochs=1, overwrite=True
        ).concepts

    assert select_concepts(select_on="none") == WORDS
    assert len(select_concepts()) < len(select_concepts(beta_e=0.9999, beta_c=1))
    with caplog.at_level("INFO"):
        select_concepts(select_on="labelled")
    assert "Read 26 images" in caplog.text


def test_trained_text(arguments, manifest, model):
    result = train(**arguments, recipe=replace(RECIPES["default"], train_text=True), epochs=5)
    assert any(name.startswith("text.network.transformer.resblocks.1.") for name in load_weights())
    assert not np.allclose(load_weights()["concepts"], Clip(model).embed_concepts(result.concepts), atol=1e-3)
    assert_predicts_as_in_training(manifest)


@pytest.mark.parametrize(
    ("vision", "last_block"),
    [
        ({"pool_type": "avg"}, "encoder.transformer.resblocks.1."),
        ({"layers": [1, 1, 1, 1], "width": 2, "image_size": 32}, "encoder.layer4."),
        (
            {"timm_model_name": "test_vit", "timm_pool": "token", "image_size": 160},
            ("encoder.trunk.blocks.5.", "encoder.trunk.norm."),
        ),
    ],
)
def test_other_towers_train_their_last_block(arguments, manifest, tmp_path, vision, last_block):
    student = write_tiny_model(tmp_path / "student", vision=vision)
    train(**arguments | {"student": student}, recipe=replace(RECIPES["paper"], batch_size=50), epochs=1)
    learnt = [name for name in load_weights() if name.startswith("encoder")]
    assert learnt
    assert all(name.startswith(last_block) for name in learnt)
    assert_predicts_as_in_training(manifest)


@pytest.mark.parametrize(("bits", "tolerance"), [(16, 0.01), (8, 0.07)])
def test_token_bank_equals_online_views(model, manifest, bits, tolerance):
    clip = Clip(model)
    images = clip.embed_images(list_images(manifest).paths[::20]).views
    request = np.array([4, 0, 4]), np.array([2, 0, 1]), np.array([[0, 1, 5], [0, 1, 17], [0, 1, 9]])
    stored = TokenBank(TokenCache(clip, (18, 16), BankPlan(17, bits)), images, 3).gather(*request)
    fresh = OnlineAugmentedViews(clip, images, (18, 16)).gather(*request)
    torch.testing.assert_close(stored.float(), fresh.float(), rtol=tolerance, atol=0.01)


@pytest.mark.parametrize("assignment", ["fresh_views=true", "stored_tokens=5"])
def test_predictions_use_all_tokens(run, options, manifest, assignment):
    run(train_command, *options, "--epochs", 4, "--set", assignment)
    assert Path("cache/tokens.sqlite").exists() == (assignment != "fresh_views=true")
    assert_predicts_as_in_training(manifest)


def test_plan_token_bank_fits_available_disk_space(monkeypatch):
    def plan_with_free_space(gigabytes):
        monkeypatch.setattr(token_cache, "get_available_disk_bytes", lambda: gigabytes * 1e9)
        return plan_token_bank(127_000, (198, 768), RECIPES["reference"])

    assert [plan_with_free_space(200), plan_with_free_space(100), plan_with_free_space(30)] == [
        BankPlan(197, 16),
        BankPlan(197, 8),
        BankPlan(64, 8),
    ]
    with pytest.raises(InputError, match=r"needs 25\.4 GB"):
        plan_with_free_space(20)


@pytest.mark.parametrize(
    ("assignment", "error"),
    [
        ("distilation=none", "a NAME among"),
        ("distillation=half", "distillation"),
        ("batch_size=0", "batch_size must be in (0, inf), got 0"),
        ("epochs=2", "--epochs"),
        ("beta_e=95", "beta_e must be in (0, 1], got 95"),
        ("beta_e=0.9", "selected already"),
    ],
)
def test_invalid_assignments_are_rejected(run, options, assignment, error):
    run(train_command, *options, "--set", assignment, error=error)


def test_seeds_option_prints_summary_table(run, options):
    table = run(train_command, *options, "--epochs", 2, "--seed", 5, "--seeds", 2).stdout.splitlines()[-5:]
    scores = [json.loads(Path(f"run/seed-{seed}/metrics.json").read_text())["all"] for seed in (5, 6)]
    assert [row.split(",")[0] for row in table] == ["seed", "5", "6", "mean", "std"]
    expected = [*scores, np.mean(scores), np.std(scores, ddof=1)]
    assert [float(row.split(",")[1]) for row in table[1:]] == pytest.approx(expected, abs=0.051)


def test_reference_recipe_reports_the_students_classifier(arguments, manifest):
    result = train(**arguments, recipe="reference", classes=4, epochs=2)
    assert float(read_csv("run/log.csv")[-1]["all"]) == result.metrics["all"] < 100
    assert_predicts_as_in_training(manifest)


def test_holding_known_classes_counts_swapped_labels_as_wrong():
    arguments = [1, 1, 0, 0, 2], "aabbc", {"a", "b"}
    assert cluster_accuracy(*arguments)["all"] == 100
    assert cluster_accuracy(*arguments, held={0: "a", 1: "b"}) == {"all": 20, "old": 0, "new": 100}


def test_analyses_match_reference_formulas_without_torch(arguments):
    train(**arguments, epochs=20, save_features=True)
    program = "import sys, gcd_trainer.cli; gcd_trainer.cli.analyse_command(['run'], standalone_mode=False)\n"
    subprocess.run([sys.executable, "-c", program + "assert 'torch' not in sys.modules"], check=True)
    results, arrays = json.loads(Path("run/analysis.json").read_text()), np.load("run/features.npz")

    pairs = zip(arrays["student_logits"], arrays["teacher_logits"], strict=True)
    assert results["spearman"]["mean"] == pytest.approx(np.mean([spearmanr(*pair).statistic for pair in pairs]))
    cosines, truth = arrays["teacher_embeddings"] @ arrays["teacher_embeddings"].T, arrays["truth"]
    precisions = [
        average_precision_score(np.delete(truth, i) == truth[i], np.delete(cosines[i], i)) for i in range(100)
    ]
    assert results["teacher_image_features"]["mean_average_precision"] == pytest.approx(
        100 * np.mean(precisions), abs=0.1
    )
    assert results["student_zero_shot"] == pytest.approx(results["teacher_zero_shot"], abs=5)  # they are one model
    assert "<svg" in Path("run/map.svg").read_text()
