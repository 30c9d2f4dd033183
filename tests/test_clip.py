"""Loading models, the fast towers against open_clip's own, and the cache."""

import copy
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from helpers import WORDS, write_tiny_model
from PIL import Image

from conceptfilter import InputError, list_images
from conceptfilter.clip import Clip
from conceptfilter.encoders import pretrained
from conceptfilter.encoders.vision_tower import OneQueryBlock, compute_frozen_tokens
from conceptfilter.encoders.weights import Weights, find_weights
from conceptfilter.runtime.cache import CacheStore


@pytest.mark.parametrize("vision", [{}, {"ls_init_value": 0.5, "layers": 3}])
def test_one_query_block_has_the_whole_blocks_outputs_and_gradients(tmp_path, vision):
    whole = find_weights(write_tiny_model(tmp_path / "model", vision=vision)).load().visual
    whole.transformer.resblocks[-1].requires_grad_(True)
    fast = OneQueryBlock(copy.deepcopy(whole))
    torch.manual_seed(0)
    pixels, direction = torch.randn(5, 3, 16, 16), torch.randn(5, 16)
    expected, actual = whole(pixels), fast(compute_frozen_tokens(whole, pixels))
    torch.testing.assert_close(actual, expected)
    ((expected + actual) * direction).sum().backward()
    for name, parameter in whole.transformer.resblocks[-1].named_parameters():
        torch.testing.assert_close(fast.block.get_parameter(name).grad, parameter.grad, atol=1e-5, rtol=1e-4)


def test_only_downloaded_weights_are_mapped_from_their_file(tmp_path):
    weights = find_weights(write_tiny_model(tmp_path / "model"))
    copied, mapped = weights.load(), replace(weights, name="hf-hub:tiny").load()
    torch.testing.assert_close(mapped.state_dict(), copied.state_dict(), rtol=0, atol=0)
    assert [network.visual.proj.untyped_storage().resizable() for network in (copied, mapped)] == [True, False]


@pytest.mark.parametrize("text", [{}, {"proj_bias": True}, {"no_causal_mask": True}, {"pool_type": "last"}])
@pytest.mark.parametrize("custom_text", [False, True])
def test_text_equals_open_clips_padded_text(tmp_path, text, custom_text):
    name = write_tiny_model(tmp_path / "model", text=text, custom_text=custom_text)
    concepts = [f"{first} {second}" for first in WORDS for second in ["", "!", *WORDS]]
    tokens = open_clip.get_tokenizer(name)([f"a photo of a {concept}." for concept in concepts])
    expected = open_clip.create_model(name).eval().encode_text(tokens, normalize=True).detach()
    clip = Clip(name, device="cpu")
    clip.encoder.dtype = torch.float32
    np.testing.assert_allclose(clip.embed_concepts(concepts), expected, atol=1e-5)


@pytest.mark.parametrize("vision", [{}, {"pool_type": "avg"}, {"layers": 1}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_images_equal_open_clips(tmp_path, manifest, monkeypatch, vision, dtype):
    monkeypatch.setattr(pretrained, "get_fast_dtype", lambda _: dtype)
    name, paths = write_tiny_model(tmp_path / "model", vision=vision), list_images(manifest).paths[::9]
    network, transform = open_clip.create_model_from_pretrained(name)
    pixels = torch.stack([transform(Image.open(path)) for path in paths])
    expected = network.eval().encode_image(pixels, normalize=True).detach().numpy()
    assert (Clip(name).embed_images(paths).embeddings * expected).sum(axis=1).min() > 0.999


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ViT-B-16", "names no weights"),
        ("ViT-B-16:typo", "no weights called 'typo'.*openai"),
        ("ViT-X:openai", "no architecture"),
        ("local-dir:nowhere", "cannot find"),
        ("local-dir:empty", "no weights file"),
        ("local-dir:damaged", "cannot load"),
    ],
)
def test_model_without_pretrained_weights_is_rejected(name, message):
    for directory in ("empty", "damaged"):
        write_tiny_model(Path(directory))
    Path("empty/open_clip_model.safetensors").unlink()
    Path("damaged/open_clip_model.safetensors").write_bytes(b"not weights")
    with pytest.raises(InputError, match=message):
        find_weights(name).load()


def test_fingerprint_changes_with_weights_file():
    name, file = write_tiny_model(Path("own")), Path("own/open_clip_model.safetensors")
    before = find_weights(name).fingerprint
    file.write_bytes(file.read_bytes() * 2)
    assert find_weights(name).fingerprint != before


def test_duplicate_concepts_are_merged_and_long_ones_rejected(model):
    clip = Clip(model)
    assert clip.texts.deduplicate_concepts(["t-shirt", "dog", "T - shirt", "r&amp;b", "r&b"], "{}") == [
        "t-shirt",
        "dog",
        "r&amp;b",
    ]
    with pytest.raises(InputError, match=r"too long.*very very"):
        clip.embed_concepts(["cat", "very " * 20])
    with pytest.raises(InputError, match="where the concept goes"):
        clip.embed_concepts(["cat"], "a photo")


def test_unreadable_images_are_skipped_and_rows_stay_aligned(model, manifest):
    paths = list_images(manifest).paths[::20]
    clean = Clip(model).embed_images(paths).embeddings
    paths[1].write_bytes(paths[1].read_bytes()[:200])
    paths[3].unlink()
    result = Clip(model).embed_images([*paths, paths[0]])
    assert (result.rows, list(result.skipped)) == ([0, 2, 4, 5], [str(paths[1]), str(paths[3])])
    np.testing.assert_array_equal(result.embeddings, clean[[0, 2, 4, 0]])


def test_warm_cache_loads_no_model_and_is_keyed_by_content(model, manifest, monkeypatch):
    paths = list_images(manifest).paths[::25]
    images, texts = Clip(model).embed_images(paths).embeddings, Clip(model).embed_concepts(WORDS)
    monkeypatch.delattr(Weights, "load")
    paths[0].write_bytes(paths[1].read_bytes())
    np.testing.assert_array_equal(Clip(model).embed_images(paths).embeddings, images[[1, 1, 2, 3]])
    np.testing.assert_array_equal(Clip(model).embed_concepts(WORDS[::-1]), texts[::-1])


def test_other_settings_never_reuse_an_entry(tmp_path, manifest):
    name, paths = write_tiny_model(tmp_path / "model"), list_images(manifest).paths[:1]
    images, texts = Clip(name).embed_images(paths).embeddings, Clip(name).embed_concepts(WORDS)
    assert not np.allclose(Clip(name, "pad").embed_images(paths).embeddings, images)
    assert not np.allclose(Clip(name).embed_concepts(WORDS, "a sketch of {}"), texts)
    write_tiny_model(tmp_path / "model", seed=1)
    assert not np.allclose(Clip(name).embed_images(paths).embeddings, images)
    assert not np.allclose(Clip(name).embed_concepts(WORDS), texts)


def list_computed_jobs(store, jobs):
    computed = []

    def compute(missing):
        computed.extend(missing)
        return ({job: bytes([job]) * 100} for job in missing)

    assert dict(store.fetch("", jobs, compute)) == {job: bytes([job]) * 100 for job in jobs}
    return computed


def test_damaged_cache_entries_are_recomputed():
    store = CacheStore("embeddings")
    list_computed_jobs(store, [1, 2, 3])
    with closing(sqlite3.connect(store.path)) as database, database:
        database.execute("UPDATE entries SET value = zeroblob(100) WHERE rowid = 2")
    assert list_computed_jobs(store, [1, 2, 3]) == [2]
    store.path.write_bytes(b"junk" * 1000)
    assert list_computed_jobs(store, [1, 2, 3]) == [1, 2, 3]
    assert list_computed_jobs(store, [1, 2, 3]) == []


@pytest.mark.parametrize("seed", range(4))
def test_any_damage_to_the_database_file_is_repaired(seed):
    store, rng = CacheStore("embeddings"), np.random.default_rng(seed)
    list_computed_jobs(store, [1, 2, 3])
    content = np.frombuffer(store.path.read_bytes(), np.uint8)
    for position in np.r_[16:108, np.flatnonzero(content)[30:]][seed::4]:
        damaged = content.copy()
        damaged[position] = rng.integers(256)
        store.path.write_bytes(damaged.tobytes())
        list_computed_jobs(store, [1, 2, 3, 4])


def test_evict_deletes_oldest_unpinned_entries():
    store = CacheStore("tokens")
    list_computed_jobs(store, [1, 2, 3, 4, 5])
    store.evict(250, "", pinned_jobs=[1])
    assert list_computed_jobs(store, [1, 2, 3, 4, 5]) == [2, 3]
