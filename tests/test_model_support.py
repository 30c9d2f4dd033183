"""A model works or is refused before any slow work, and the hub and the device fail with their real cause."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import open_clip
import pytest
import safetensors.torch
import timm
import torch
from helpers import write_tiny_model
from huggingface_hub.errors import LocalEntryNotFoundError

from conceptfilter import Embeddings, InputError, list_images
from conceptfilter.cli import main
from conceptfilter.clip import Clip
from conceptfilter.encoders import ImageEmbedder, OpenClipEncoder, create_image_encoder, unfreeze_last_block
from conceptfilter.encoders.siglip_tokenizer import SiglipTokenizer
from conceptfilter.encoders.vision_tower import PoolingHead
from conceptfilter.runtime.devices import choose_device
from gcd_trainer import RECIPES, CategoryDiscovery, predict, train
from gcd_trainer.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("use_narrow_heads")


def edit_config(directory, tower, **changes):
    config = json.loads((path := Path(directory, "open_clip_config.json")).read_text())
    config["model_cfg"][tower] |= changes
    path.write_text(json.dumps(config))


@pytest.mark.parametrize("architecture", ["EVA02-B-16", "MobileCLIP-B", "ViT-B-16-SigLIP"])
def test_last_block_of_a_timm_tower_is_unfrozen(architecture):
    config = open_clip.get_model_config(architecture)
    with torch.device("meta"):
        visual = open_clip.CustomTextCLIP(config["embed_dim"], config["vision_cfg"], config["text_cfg"]).visual
    unfreeze_last_block(visual.requires_grad_(False))
    trainable = {
        name for name, parameter in visual.named_parameters() if parameter.requires_grad and parameter.ndim > 1
    }
    assert len(trainable) >= 4
    assert all(name.startswith("trunk.blocks.11.") for name in trainable)


def test_coca_works_as_teacher_and_student(arguments, manifest):
    tower = {"width": 16, "layers": 2}
    text = tower | {"context_length": 20, "heads": 2}
    pooling = {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 4, "output_tokens": True}
    config = {
        "embed_dim": 16,
        "vision_cfg": tower | pooling | {"image_size": 16, "patch_size": 4, "head_width": 8},
        "text_cfg": text | {"embed_cls": True, "output_tokens": True},
        "multimodal_cfg": text,
    }
    torch.manual_seed(0)
    Path("coca").mkdir()
    safetensors.torch.save_model(open_clip.CoCa(**config), "coca/open_clip_model.safetensors")
    Path("coca/open_clip_config.json").write_text(json.dumps({"model_cfg": config | {"custom_text": True}}))
    models = {"teacher": "local-dir:coca", "student": "local-dir:coca"}
    result = train(**arguments | models, recipe=replace(RECIPES["default"], batch_size=50), classes=4, epochs=2)
    assert any("resblocks.1." in name for name in Checkpoint.load(Path("run/checkpoint.safetensors")).weights)
    assert predict("run", manifest)[50:] == [pytest.approx(row, abs=0.02) for row in result.predictions[50:]]


@pytest.mark.parametrize("role", ["teacher", "student"])
@pytest.mark.parametrize(
    ("tower", "changes", "message"),
    [
        ("vision_cfg", {"image_size": [32, 8]}, "only square inputs"),
        ("text_cfg", {"hf_tokenizer_name": "some/tokenizer"}, "needs the Python package transformers"),
    ],
)
def test_unsupported_model_is_refused_before_embedding(arguments, monkeypatch, role, tower, changes, message):
    name = write_tiny_model(Path("other"))
    edit_config("other", tower, **changes)
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delattr(ImageEmbedder, "encode_views")
    with pytest.raises(InputError, match=message):
        train(**arguments | {role: name})


def test_embedding_halves_its_batch_when_memory_runs_out(run, model, manifest, monkeypatch):
    paths, encode_pixels = list_images(manifest).paths[:9], OpenClipEncoder.encode_pixels
    expected = Clip(model).embed_images(paths).embeddings

    def encode_within_limit(self, pixels):
        if len(pixels) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")
        return encode_pixels(self, pixels)

    monkeypatch.setattr(OpenClipEncoder, "encode_pixels", encode_within_limit)
    monkeypatch.setenv("CONCEPTFILTER_CACHE", "empty")
    max_batch_size = 1
    np.testing.assert_allclose(Clip(model).embed_images(paths).embeddings, expected, atol=0.01)
    max_batch_size = 0
    run(main, "embed", "--images", manifest, "--model", model, "-o", "a.npy", error="out of memory")


def test_torchrun_never_uses_mps(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert choose_device().type == "mps"
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert choose_device().type == "cpu"
    with pytest.raises(InputError, match="does not work under torchrun"):
        choose_device("mps")


@pytest.mark.parametrize("name", ["hf-hub:some/model", "ViT-B-16:openai"])
@pytest.mark.parametrize(("status_code", "message"), [(429, "rate-limiting"), (None, "cannot find or download")])
def test_failed_download_names_its_cause(monkeypatch, name, status_code, message):
    error, cause = LocalEntryNotFoundError("check your connection"), OSError()
    cause.response, error.__cause__ = SimpleNamespace(status_code=status_code), cause
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", Mock(return_value=None))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=message):
        Clip(name)


def test_downloaded_model_makes_no_request(model, monkeypatch):
    repository, revision = Path("hub/models--some--model").absolute(), "0" * 40
    shutil.copytree(model.removeprefix("local-dir:"), repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("socket.getaddrinfo", resolve_host := Mock(side_effect=OSError))
    monkeypatch.setattr("socket.socket.connect", resolve_host)
    assert Clip("hf-hub:some/model").embed_concepts(["cat"]).shape == (1, 16)
    resolve_host.assert_not_called()


def write_tiny_timm_model(directory):
    torch.manual_seed(0)
    arguments = {"img_size": 16, "patch_size": 4, "embed_dim": 12, "depth": 1}
    network = timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments).eval()
    directory.mkdir()
    safetensors.torch.save_model(network, directory / "model.safetensors")
    settings = {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {
        "architecture": "vit_tiny_patch16_224",
        "num_classes": 0,
        "model_args": arguments,
        "pretrained_cfg": settings,
    }
    (directory / "config.json").write_text(json.dumps(config))
    return network


def test_timm_encoder_joins_the_clustering_and_the_prediction(arguments, manifest):
    network, pixels = write_tiny_timm_model(Path("tiny")), torch.randn(2, 3, 16, 16)
    encoder = create_image_encoder("timm:local-dir:tiny", device="cpu")
    expected = torch.nn.functional.normalize(network(pixels))
    torch.testing.assert_close(encoder.encode_pixels(pixels.to(encoder.dtype)), expected, atol=0.03, rtol=0)
    result = train(**arguments, encoders=["timm:local-dir:tiny"], classes=4, epochs=2)
    assert CategoryDiscovery.load("run").model_.reference.fusion.widths.tolist() == [32, 16, 12]
    assert predict("run", manifest)[50:] == [pytest.approx(row, abs=0.02) for row in result.predictions[50:]]


@pytest.mark.parametrize(
    ("name", "message"), [("timm:absent", "no pretrained model"), ("timm:local-dir:.", "cannot find")]
)
def test_unknown_timm_encoder_is_refused(arguments, name, message):
    with pytest.raises(InputError, match=message):
        train(**arguments, encoders=[name])


def test_pooling_head_equals_timms_in_outputs_and_gradients():
    torch.manual_seed(0)
    pool = timm.layers.AttentionPoolLatent(16, num_heads=2, norm_layer=torch.nn.LayerNorm)
    tokens = torch.randn(3, 9, 16)
    outputs = pool(tokens), PoolingHead(pool)(tokens)
    gradients = [torch.autograd.grad(output.square().sum(), list(pool.parameters())) for output in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_slow_text_tower_gets_a_shortlist_in_the_default_recipe_only(model, manifest, monkeypatch):
    teacher = write_tiny_model(Path("slow"), text={"no_causal_mask": True})
    monkeypatch.setattr("gcd_trainer.preparation.FAST_CLIP", model)
    monkeypatch.setattr("gcd_trainer.shortlist._MIN_SHORTLIST_SIZE", 10)
    sizes, embed_concepts = [], Embeddings.of_concepts
    monkeypatch.setattr(Embeddings, "of_concepts", lambda *args: sizes.append(len(args[1])) or embed_concepts(*args))
    for recipe, expected in (("default", 52), ("reference", 152)):
        sizes.clear()
        train(
            manifest,
            concepts=[f"w{n}" for n in range(150)],
            teacher=teacher,
            student=model,
            recipe=recipe,
            epochs=1,
            out=recipe,
        )
        assert sizes[0] == expected


def test_siglip_tokenizer_pads_and_keeps_the_end_token():
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"<pad>": 0, "<eos>": 1, "red": 2, "fox": 3}, "unk_token": "<pad>"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<eos>", "type_id": 0}}],
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<eos>": {"id": "<eos>", "ids": [1], "tokens": ["<eos>"]}},
        },
    }
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
    token_ids = SiglipTokenizer(Path("tokenizer.json"), 4)(["Red_fox.", "fox fox fox red"])
    assert token_ids.tolist() == [[2, 3, 1, 0], [3, 3, 3, 1]]
