"""Inputs for timing, where only their size matters."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from conceptfilter.io.tables import write_table


def write_photos(directory: Path, count: int, n_classes: int, size: tuple[int, int] = (500, 375)) -> Path:
    """Write JPEGs of a smooth pattern for each class, and a manifest. Half of half of the classes is labelled."""
    directory.mkdir(parents=True, exist_ok=True)
    patterns = np.random.default_rng(0).uniform(0, 255, (n_classes, 6, 8, 3))

    def write_photo(index: int) -> dict[str, str]:
        rng, class_index = np.random.default_rng(index), index % n_classes
        pixels = patterns[class_index].repeat(8, axis=0).repeat(8, axis=1) + rng.normal(0, 30, (48, 64, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize(size).save(directory / f"{index}.jpg", quality=90)
        labelled = 2 * class_index < n_classes and index // n_classes % 2 == 0
        return {"path": f"{index}.jpg", "label": f"class {class_index}" * labelled, "truth": f"class {class_index}"}

    with ThreadPoolExecutor() as pool:
        write_table(directory / "manifest.csv", list(pool.map(write_photo, range(count))))
    return directory / "manifest.csv"


def write_random_model(directory: Path, architecture: str = "ViT-B-16-quickgelu") -> str:
    """Save a CLIP with random weights, which costs what the real one does and needs no download."""
    import open_clip
    import safetensors.torch

    directory.mkdir(parents=True, exist_ok=True)
    config = open_clip.get_model_config(architecture)
    safetensors.torch.save_model(open_clip.CLIP(**config), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"local-dir:{directory}"


def blend_embeddings(embeddings: np.ndarray, count: int, second_weight: float = 0.1) -> np.ndarray:
    """Mix pairs of real embeddings with a little noise, so that no two are alike."""
    rng = np.random.default_rng(0)
    first, second = (embeddings[rng.integers(len(embeddings), size=count)].astype(np.float32) for _ in range(2))
    return (1 - second_weight) * first + second_weight * second + 0.002 * rng.standard_normal(first.shape, np.float32)


def create_clustered_embeddings(count: int, n_classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return unit images, 20,000 unit concepts with CLIP's narrow cosines, and the concept that each image is near."""
    rng, classes = np.random.default_rng(0), np.arange(count) % n_classes
    texts = rng.standard_normal((20_000, 512), np.float32)
    images = texts[classes] + 2 * rng.standard_normal((count, 512), np.float32)
    images[:, 0], texts[:, 1] = 60, 30  # each tower's own offset
    return *(vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in (images, texts)), classes
