"""Two processes under torchrun do what one does. Run as a program, this file is those processes."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import create_cosines, read_csv

from conceptfilter import SpectralConceptSelector
from conceptfilter.encoders import pretrained
from conceptfilter.runtime.distributed import join_process_group
from conceptfilter.spectral import arrays, sketch, softmax
from gcd_trainer import RECIPES, train
from gcd_trainer.checkpoint import Checkpoint
from gcd_trainer.cli import train_command

NARROW = {"feature_width": 32, "projector_width": 32, "projection_width": 16}


def start_torchrun(*arguments, **options):
    launcher = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    )
    return subprocess.Popen([*launcher, *map(str, arguments)], text=True, **options)


def get_float32(_):
    """In bfloat16 each rank would round its own part of a gradient."""
    return torch.float32


def compute_selection_scores(shard):
    results = []
    for shape, solver in [
        ((300, 1200), "randomized"),
        ((1300, 400), "randomized"),
        ((51, 90), "full"),
        ((91, 50), "full"),
    ]:
        results.append(SpectralConceptSelector(solver=solver).fit(create_cosines(*shape), shard=shard).scores_)
    with pytest.MonkeyPatch.context() as patch:  # the paths of a large, diffuse matrix
        patch.setattr(arrays, "_CPU_BLOCK_BYTES", 2**18)
        patch.setattr(softmax, "_RESIDENT_BLOCKS", 0)
        patch.setattr(sketch, "_MAX_DIRECT_SIZE", 100)
        patch.setattr(sketch, "_COARSE_WIDTH", 80)
        results.append(
            SpectralConceptSelector(solver="randomized").fit(create_cosines(900, 700, 60), shard=shard).scores_
        )
    return np.concatenate(results)


def train_one_epoch(arguments, out):
    """A batch of 100 makes one step, after which equal weights mean equal gradients.

    In a batch of two, a rank often has no image. Over those 50 steps, heads that learn would amplify rounding.
    """
    for size, block_rate, head_rate in ((100, 0.1, 0.1), (2, 5e-5, 0)):
        recipe = replace(RECIPES["default"], **NARROW, batch_size=size, block_gradient_limit=None, augmented_views=2)
        recipe = replace(recipe, block_rate=block_rate, head_rate=head_rate)
        train(**arguments, classes=4, recipe=recipe, epochs=1, out=f"{out}{size}", device="cpu")


def train_on_a_sample(arguments, out):
    recipe = replace(RECIPES["default"], **NARROW, max_training_images=60)
    train(**arguments, classes=4, encoders=[arguments["student"]], recipe=recipe, epochs=2, out=out, device="cpu")


def test_two_ranks_match_one_process_in_selection_and_weights(arguments, monkeypatch):
    monkeypatch.setattr(pretrained, "get_fast_dtype", get_float32)
    arguments = {name: str(value) for name, value in arguments.items()}
    assert start_torchrun(__file__, json.dumps(arguments)).wait() == 0
    train_one_epoch(arguments, "alone")
    train_on_a_sample(arguments, "sampled-single-process")
    shared_clusters, expected_clusters = (
        [row["cluster"] for row in read_csv(f"sampled-{out}/predictions.csv")]
        for out in ("distributed", "single-process")
    )
    assert shared_clusters == expected_clusters
    for rank in (0, 1):
        np.testing.assert_allclose(
            np.load(f"scores{rank}.npy"), compute_selection_scores(join_process_group("cpu")), rtol=2e-3, atol=1e-9
        )
    for size in (100, 2):
        single_process, shared = (
            Checkpoint.load(Path(f"{out}{size}/checkpoint.safetensors")) for out in ("alone", "shared")
        )
        torch.testing.assert_close(shared.weights, single_process.weights, rtol=1e-3, atol=1e-4)
        assert shared.history[0] == pytest.approx(single_process.history[0], rel=1e-3)


def test_killed_two_rank_job_resumes_to_single_process_result(run, model, manifest, words):
    manifest.with_name("blue0.png").write_text("not a photo")
    options = ["--data", manifest, "--concepts", words, "--teacher", model, "--student", model, "--epochs", 40]
    options += [f"--set={name}={value}" for name, value in NARROW.items()] + ["--device=cpu"]
    Path("eager.py").write_text(
        "from gcd_trainer.student import loop\nloop._CHECKPOINT_INTERVAL_SECONDS = 0\nimport gcd_trainer.__main__"
    )
    job = start_torchrun("eager.py", *options)
    while not Path("run/checkpoint.safetensors").exists():
        assert job.poll() is None
        time.sleep(0.005)
    for process in [*psutil.Process(job.pid).children(recursive=True), job]:
        os.kill(process.pid, signal.SIGKILL)
    job.wait()

    output, messages = start_torchrun(
        "-m", "gcd_trainer", *options, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ).communicate()
    assert (output.count("Wrote 99 predictions"), messages.count("Resuming")) == (1, 1), messages
    run(train_command, *options, "--out", "alone")
    rounding = 0.02 if pretrained.get_fast_dtype(torch.device("cpu")) == torch.float32 else 0.1
    for shared, single_process in zip(read_csv("run/predictions.csv"), read_csv("alone/predictions.csv"), strict=True):
        assert float(shared.pop("confidence")) == pytest.approx(float(single_process.pop("confidence")), abs=rounding)
        assert shared == single_process


if __name__ == "__main__":
    pretrained.get_fast_dtype, ranks = get_float32, join_process_group("cpu")
    np.save(f"scores{ranks.rank}.npy", compute_selection_scores(ranks))
    train_one_epoch(json.loads(sys.argv[1]), "shared")
    train_on_a_sample(json.loads(sys.argv[1]), "sampled-distributed")
