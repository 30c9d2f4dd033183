"""8-bit products against float32 ones."""

import numpy as np
import pytest
import torch
from helpers import write_tiny_model
from torch.nn import functional as F

from conceptfilter import list_images
from conceptfilter.clip import Clip
from conceptfilter.encoders import pretrained
from conceptfilter.encoders.int8 import Int8Linear
from conceptfilter.runtime.devices import get_fast_dtype, supports_fast_int8

pytestmark = pytest.mark.skipif(not supports_fast_int8(torch.device("cpu")), reason="not used on this processor")


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    if request.param not in (torch.float32, get_fast_dtype(torch.device("cpu"))):
        pytest.skip("needs a processor with bfloat16")
    return request.param


def compute_relative_errors(inputs, weight, dtype):
    bias = torch.linspace(-0.1, 0.1, len(weight))
    expected, layer = F.linear(inputs, weight, bias), Int8Linear(weight.to(dtype), bias.to(dtype))
    return (layer(inputs.to(dtype)) - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.mark.parametrize("seed", range(3))
def test_outlier_tokens_and_channels_keep_relative_error_low(seed, dtype):
    torch.manual_seed(seed)
    inputs, weight = torch.randn(2, 9, 256), torch.randn(48, 256)
    inputs[..., 7], weight[:, 7] = 60, 0
    inputs[0, 3] *= 1000
    inputs[1, 5] = 0
    assert compute_relative_errors(inputs, weight, dtype).max() < 0.07  # twice that without the rotation


def test_the_largest_inputs_and_weights_do_not_overflow(monkeypatch, dtype):
    monkeypatch.setattr(Int8Linear, "_rotate", lambda _, values: values.clone())
    every_rounding = torch.linspace(1, 2, 129)[:, None].expand(-1, 128)
    assert compute_relative_errors(every_rounding, torch.ones(16, 128), dtype).max() < 0.01


def test_int8_tower_approximates_float32_tower(tmp_path, manifest, monkeypatch, dtype):
    name = write_tiny_model(tmp_path / "model", vision={"width": 512, "head_width": 64}, spread=0.03)
    paths = list_images(manifest).paths[::9]
    with monkeypatch.context() as patch:
        patch.setattr(pretrained, "get_fast_dtype", lambda _: dtype)
        fast = Clip(name, device="cpu").embed_images(paths).embeddings
    monkeypatch.setenv("CONCEPTFILTER_FLOAT32", "1")
    exact = Clip(name, device="cpu").embed_images(paths).embeddings
    assert not np.array_equal(fast, exact)
    assert np.sum(fast * exact, axis=1).min() > 0.999
