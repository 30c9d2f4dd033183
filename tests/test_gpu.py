"""The CUDA path against the CPU path."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import create_clip_like_embeddings

from conceptfilter import Embeddings, Similarities, SpectralConceptSelector
from conceptfilter.io.sidecars import Sidecar
from gcd_trainer import RECIPES, predict, train
from gcd_trainer.checkpoint import Checkpoint
from gcd_trainer.student import step

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.usefixtures("use_narrow_heads"),
]


@pytest.mark.parametrize("recipe", ["default", "reference"])
def test_cuda_graph_matches_eager_steps(arguments, recipe):
    train(**arguments, recipe=replace(RECIPES[recipe], cuda_graph=True), epochs=20, out="replayed")
    train(**arguments, recipe=recipe, epochs=20, out="plain")
    replayed, plain = (Checkpoint.load(Path(out, "checkpoint.safetensors")) for out in ("replayed", "plain"))
    torch.testing.assert_close(replayed.weights, plain.weights, rtol=1e-3, atol=1e-4)
    assert all(weight.dtype == np.float32 for weight in replayed.weights.values())


@pytest.mark.parametrize("replay", [True, False])
def test_step_does_not_synchronise_with_the_device(arguments, monkeypatch, replay):
    take_step, steps = step.TrainingStep.__call__, []

    def step_without_synchronisation(self, batch):
        steps.append(batch)
        torch.cuda.set_sync_debug_mode("error" if len(steps) > 5 else "default")  # capturing does wait
        try:
            return take_step(self, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(step.TrainingStep, "__call__", step_without_synchronisation)
    train(**arguments, recipe=replace(RECIPES["default"], tokens_per_step=8, cuda_graph=replay), epochs=10)
    assert len(steps) == 10


def test_a_run_from_the_gpu_predicts_on_the_cpu(arguments, manifest):
    result = train(**arguments)
    assert result.metrics["all"] == 100
    assert [row["name"] for row in predict("run", manifest, device="cpu")] == [
        row["name"] for row in result.predictions
    ]


def test_selection_from_embeddings():
    images, texts = (Embeddings(vectors, Sidecar()) for vectors in create_clip_like_embeddings(3000, 5000, 80))
    cpu, cuda = (Similarities.from_embeddings(images, texts, device) for device in ("cpu", "cuda"))
    assert cuda.matrix[:1].is_cuda
    np.testing.assert_array_equal(*(np.sort(one.select(SpectralConceptSelector()).selected_) for one in (cpu, cuda)))
