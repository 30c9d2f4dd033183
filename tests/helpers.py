"""Reference formulas to test against, and tiny inputs."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (30, 40, 220), "yellow": (230, 220, 40)}
WORDS = ["apple", "grass", "sky", "sun", "fire truck", "frog", "sea, calm", "lemon", "brick", "leaf", "ink", "gold"]


def compute_reference_selection(logits, beta_e=0.95, beta_c=0.99):
    """Eq. 6-9 in float64, as printed. Returns the k eigenvalues, the scores and the kept columns."""
    q = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    q /= q.sum(axis=1, keepdims=True)
    q -= q.mean(axis=0)
    if len(q) >= q.shape[1]:
        values, vectors = np.linalg.eigh(q.T @ q / (len(q) - 1))
    else:  # G's non-zero eigenpairs, from the smaller problem
        values, vectors = np.linalg.eigh(q @ q.T / (len(q) - 1))
    k = np.argmax(np.cumsum(values[::-1]) / values.sum() >= beta_e) + 1
    values, vectors = values[::-1][:k], vectors[:, ::-1][:, :k]
    if len(q) < q.shape[1]:
        vectors = q.T @ vectors
        vectors /= np.linalg.norm(vectors, axis=0)
    scores = vectors**2 @ values
    order = np.argsort(-scores)
    return values, scores, order[: np.argmax(np.cumsum(scores[order]) / scores.sum() >= beta_c) + 1]


def normalise_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def create_clip_like_embeddings(n_images=300, n_concepts=1200, n_classes=15, noise=0.5, seed=0):
    """Unit embeddings whose cosines are as narrow as CLIP's, with images gathered around some of the concepts."""
    rng = np.random.default_rng(seed)
    texts = normalise_rows(rng.standard_normal((n_concepts, 24)))
    images = normalise_rows(
        texts[rng.integers(n_classes, size=n_images)] + noise * normalise_rows(rng.standard_normal((n_images, 24)))
    )
    images = np.c_[0.4 * images, np.ones(n_images), np.zeros(n_images)]
    texts = np.c_[0.4 * texts, np.full(n_concepts, 0.2), np.ones(n_concepts)]
    return normalise_rows(images).astype(np.float32), normalise_rows(texts).astype(np.float32)


def create_cosines(*args, **kwargs):
    images, texts = create_clip_like_embeddings(*args, **kwargs)
    return images @ texts.T


def write_tiny_model(directory, seed=0, vision=None, text=None, custom_text=False, spread=0.2):
    """Save a CLIP with random weights that depend on the seed alone, and return its name."""
    import open_clip
    import safetensors.numpy

    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 16, "patch_size": 4, "width": 16, "head_width": 8, "layers": 2} | (vision or {}),
        "text_cfg": {"context_length": 20, "width": 16, "heads": 2, "layers": 2} | (text or {}),
    }
    network = (open_clip.CustomTextCLIP if custom_text else open_clip.CLIP)(**config)
    config["custom_text"] = custom_text
    rng = np.random.RandomState(seed)
    is_norm_parameter = lambda name: ("ln_" in name and "weight" in name) or "running_var" in name  # noqa: E731
    weights = {
        name: np.asarray(spread * rng.standard_normal(tuple(value.shape)) + is_norm_parameter(name), "f4")
        for name, value in sorted(network.state_dict().items())
    }
    directory.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"local-dir:{directory}"


def write_photos(directory, per_class=25, seed=0):
    """Noisy colour patches and their manifest. Half of the red and green ones are labelled."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    rows = [("path", "label", "truth")]
    for name, colour in COLOURS.items():
        for number in range(per_class):
            pixels = np.clip(colour + rng.normal(0, 8, 3) + rng.normal(0, 15, (20, 28, 3)), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{name}{number}.png")
            rows.append((f"{name}{number}.png", name if name in ("red", "green") and number % 2 == 0 else "", name))
    with (directory / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory / "manifest.csv"


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def create_blobs(sizes, known_count, seed, noise=0.06):
    """Return unit embeddings of classes with these sizes, labels for half of each known class, and the truth."""
    rng = np.random.default_rng(seed)
    centres, truth = normalise_rows(rng.standard_normal((len(sizes), 48))), np.repeat(np.arange(len(sizes)), sizes)
    embeddings = normalise_rows(centres[truth] + noise * rng.standard_normal((len(truth), 48))).astype(np.float32)
    return embeddings, np.where((truth < known_count) & (np.arange(len(truth)) % 2 == 0), truth, -1), truth.tolist()


def create_files(directory, names):
    for name in names:
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).touch()
