"""The examples, and the whole job with real weights, which are downloaded on first use."""

import runpy
import warnings
from pathlib import Path

import nbformat
import numpy as np
import open_clip
import pytest
import torch
from nbclient import NotebookClient
from PIL import Image

from conceptfilter import list_images
from conceptfilter.clip import Clip
from gcd_trainer import train

EXAMPLES = Path(__file__).parents[1] / "examples"
REAL = "ViT-B-32:openai"


def test_concept_bottleneck(run, model, manifest, words):
    main = runpy.run_path(EXAMPLES / "concept_bottleneck.py")["main"]
    lines = run(main, manifest, "--concepts", words, "--model", model).stdout.splitlines()
    assert lines[0] == "Cross-validated accuracy: 100%"
    assert [line.split(":")[0] for line in lines[1:]] == ["green", "red"]


def test_notebook(model, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(EXAMPLES / "selecting_concepts.ipynb", as_version=4)
    notebook.cells[1].source = notebook.cells[1].source.replace(REAL, model)
    NotebookClient(notebook, resources={"metadata": {"path": EXAMPLES}}).execute()
    assert sum("image/png" in output.get("data", {}) for output in notebook.cells[4].outputs) == 2
    assert "teapot" in notebook.cells[8].outputs[-1].data["text/html"]
    assert sum("image/png" in output.get("data", {}) for output in notebook.cells[-1].outputs) == 2


def test_real_model_end_to_end(tmp_path):
    manifest = runpy.run_path(EXAMPLES / "sample_photos.py")["write_sample_photos"](tmp_path / "photos", crops=4)
    result = train(manifest, concepts=[EXAMPLES / "words.txt"], classes=8, teacher=REAL, student=REAL, epochs=60)
    assert {"admiral", "barcode"} <= set(result.concepts)
    assert "submarine" not in result.concepts
    assert result.metrics["all"] >= 80


def test_real_photos_embed_as_in_open_clip(tmp_path):
    manifest = runpy.run_path(EXAMPLES / "sample_photos.py")["write_sample_photos"](tmp_path / "photos", crops=1)
    paths = list_images(manifest).paths[:3]  # the others are drawings
    network, transform = open_clip.create_model_from_pretrained("ViT-B-32-quickgelu", "openai")
    with torch.no_grad():
        expected = network.encode_image(torch.stack([transform(Image.open(path)) for path in paths]), normalize=True)
    assert np.sum(Clip(REAL).embed_images(paths).embeddings * expected.numpy(), axis=1).min() > 0.999


def test_a_downloaded_model_works_offline(monkeypatch):
    files = Clip(REAL).encoder.weights.files
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Clip(REAL).encoder.weights.files == files
    with pytest.raises(ValueError, match="cannot find or download"):
        Clip("ViT-B-32:laion400m_e31")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_openai_weights_get_their_own_activation(dtype):
    clip = Clip(REAL)
    clip.encoder.dtype = dtype
    with warnings.catch_warnings(action="error", category=UserWarning):
        actual = clip.embed_concepts(["cat", "space shuttle"])
    tokens = open_clip.get_tokenizer("ViT-B-32")(["a photo of a cat.", "a photo of a space shuttle."])
    expected = open_clip.create_model("ViT-B-32-quickgelu", "openai").encode_text(tokens, normalize=True).detach()
    assert np.sum(actual * expected.numpy(), axis=1).min() > 0.999
