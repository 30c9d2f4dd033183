"""Work that is done once: a repeated command loads no model, and all encoders share a decoded image."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import write_tiny_model

from conceptfilter import InputError, list_images
from conceptfilter.clip import Clip
from conceptfilter.images import views
from gcd_trainer import ActiveLearner, embedding_stage, train
from gcd_trainer.run.summary import RunSummary, SummaryCache

pytestmark = pytest.mark.usefixtures("use_narrow_heads")


def test_repeated_command_imports_neither_torch_nor_scikit_learn(options):
    command = [sys.executable, "-X", "importtime", "-m", "gcd_trainer", *map(str, options), "--epochs", "1"]
    first, second = (subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2))
    assert second.stdout == first.stdout
    for package in ("torch.nn", "sklearn.base"):
        assert (f" {package}" in first.stderr, f" {package}" in second.stderr) == (True, False)


def test_invalid_option_is_refused_without_importing_torch(options):
    command = [sys.executable, "-X", "importtime", "-m", "gcd_trainer", *map(str, options), "--classes", "1"]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert "classes=1 is too few" in errors
    assert " torch.nn" not in errors


@pytest.mark.parametrize("change", ["image", "label", "concepts", "option"])
def test_changed_input_is_not_answered_from_the_cache(arguments, manifest, words, change):
    train(**arguments, epochs=1)
    if change == "image":
        status = (path := manifest.parent / "red1.png").stat()
        path.write_bytes((manifest.parent / "blue1.png").read_bytes()[: status.st_size].ljust(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "label":
        manifest.write_text(manifest.read_text().replace("red1.png,,", "red1.png,red,"))
    elif change == "concepts":
        words.write_text(words.read_text() + "\nbicycle")
    with pytest.raises(InputError, match="contains a run with other"):
        train(**arguments, epochs=1 + (change == "option"))


def test_changed_resized_model_is_not_answered_from_the_cache(tmp_path, manifest, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (weights := tmp_path / "model" / "weights.safetensors").parent.mkdir()
    weights.write_bytes(b"first")
    arguments = tmp_path / "run", list_images(manifest), {"teacher": "local-dir:~/model@160px"}
    summary = SummaryCache(*arguments).write(RunSummary([], [], {}))
    assert SummaryCache(*arguments).read() == summary
    weights.write_bytes(b"second")
    assert SummaryCache(*arguments).read() is None


def test_changed_run_is_not_answered_from_the_cache(arguments):
    first = train(**arguments, epochs=1)
    Path("run/report.html").unlink()
    assert train(**arguments, epochs=1) == first
    assert Path("run/report.html").exists()
    ActiveLearner.load("run").add_labels([99], ["lemon yellow"])
    assert train(**arguments, epochs=1).predictions[99]["name"] == "lemon yellow"


def test_encoders_share_each_decoded_image(arguments, manifest, monkeypatch, caplog):
    other = write_tiny_model(Path("other").absolute(), seed=1) + "@32px"
    monkeypatch.setattr(views, "decode_image", decode := Mock(wraps=views.decode_image))
    monkeypatch.setattr(embedding_stage, "_MIN_ESTIMATED_IMAGES", 100)
    with caplog.at_level(logging.INFO, "conceptfilter"):
        train(**arguments, encoders=[other], epochs=1)
    assert decode.call_count == 100
    assert "Embedding the images will take about 1 min" in caplog.text

    monkeypatch.setenv("CONCEPTFILTER_CACHE", "other cache")
    expected = Clip(other).embed_images(list_images(manifest).paths).embeddings
    np.testing.assert_allclose(np.load("run/embeddings.npy")[:, -16:], expected, atol=1e-6)


def test_image_size_is_part_of_a_models_identity(arguments, model):
    assert Clip(f"{model}@32px").encoder.visual.positional_embedding.shape == (65, 16)
    train(**arguments, epochs=1)
    with pytest.raises(InputError, match="student_weights"):
        train(**arguments | {"student": f"{model}@32px"}, epochs=1)
    with pytest.raises(InputError, match=r"must be in \[32, 1024\] pixels"):
        Clip(f"{model}@0px")
