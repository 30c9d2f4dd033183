"""What `everything.py` times. Each function prepares an input, and returns our call and the one to compare with."""

# Lazy, so that the peak memory of a feature includes only its own libraries.
__lazy_modules__ = [
    "gcd_trainer.student.token_bank",
    "gcd_trainer.student.token_cache",
    "conceptfilter.clip",
    "conceptfilter.images",
    "open_clip",
    "selection",
    "sklearn.decomposition",
    "torch",
]

import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import open_clip
import torch
from PIL import Image
from selection import softmax
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from synthetic import create_clustered_embeddings, write_photos

import conceptfilter
import gcd_trainer
from conceptfilter.clip import Clip
from conceptfilter.images import create_unaugmented_views, render_views
from conceptfilter.io import write_table
from gcd_trainer.cluster.naming import Vocabulary, name_new_clusters
from gcd_trainer.settings import BankPlan
from gcd_trainer.student.token_bank import TokenBank
from gcd_trainer.student.token_cache import TokenCache

MODEL = "ViT-B-32:openai"
WORDS = Path(__file__).parents[1] / "examples/words.txt"
logging.getLogger("conceptfilter").setLevel(logging.WARNING)


class Feature(NamedTuple):
    prepare: Callable[[int], tuple[Callable[[], object], Callable[[], object]]]
    size: int
    unit: str
    peer: str


FEATURES: dict[str, Feature] = {}


def register_feature(name: str, size: int, unit: str, peer: str):
    return lambda prepare: FEATURES.setdefault(name, Feature(prepare, size, unit, peer)).prepare


class Peak(NamedTuple):
    kibibytes: int


# A child starts with its parent's peak memory on record, so a small process stands between.
_LAUNCH = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def create_command(name: str, *arguments: object):
    """Return a call that runs a command and gives its peak memory."""
    line = [sys.executable, "-S", "-c", _LAUNCH, Path(sys.executable).with_name(name), *map(str, arguments)]
    return lambda: Peak(int(subprocess.check_output(line)))


def get_manifest(count: int, size: tuple[int, int] = (500, 375)) -> Path:
    manifest = Path(f"photos-{count}-{size[0]}/manifest.csv")
    return manifest if manifest.exists() else write_photos(manifest.parent, count, 5, size)


def use_empty_cache() -> None:
    os.environ["CONCEPTFILTER_CACHE"] = tempfile.mkdtemp(dir=".")


def read_and_hash(paths: list[Path]) -> None:
    for path in paths:
        hashlib.sha256(path.read_bytes())


def create_open_clip_peer(paths: list[Path]):
    """Return open_clip's own embedding of the photos, with its model already loaded."""
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")

    @torch.no_grad()
    def embed():
        for start in range(0, len(paths), 32):
            model.eval().encode_image(torch.stack([transform(Image.open(path)) for path in paths[start : start + 32]]))

    return embed


@register_feature("gcd-train --help", 1, "call", "bare Python")
def prepare_start_up(count):
    ours, bare = create_command("gcd-train", "--help"), create_command("python", "-c", "pass")
    return lambda: [ours() for _ in range(count)][-1], lambda: [bare() for _ in range(count)]


@register_feature("list and hash", 10_000, "files", "walk, read, SHA-256")
def prepare_listing(count):
    root, rng = Path(f"files-{count}"), np.random.default_rng(0)
    for index in range(count):
        (root / str(index % 50)).mkdir(parents=True, exist_ok=True)
        (root / f"{index % 50}/{index}.jpg").write_bytes(rng.bytes(8000))
    return lambda: create_unaugmented_views(conceptfilter.list_images(root).paths), lambda: read_and_hash(
        list(root.rglob("*.jpg"))
    )


@register_feature("decode", 3, "24-megapixel JPEGs", "open_clip's transform")
def prepare_decoding(count):
    paths = conceptfilter.list_images(get_manifest(count, (6000, 4000))).paths
    preprocessor = Clip(MODEL).encoder.preprocessor
    views, transform = create_unaugmented_views(paths), open_clip.image_transform(224, is_train=False)
    return lambda: list(render_views(views, preprocessor, {})), lambda: [transform(Image.open(path)) for path in paths]


@register_feature("embed", 20, "photos", "open_clip")
def prepare_embedding(count):
    use_empty_cache()
    clip, paths = Clip(MODEL), conceptfilter.list_images(get_manifest(count)).paths
    clip.embed_concepts(["loads the network"])
    return lambda: clip.embed_images(paths), create_open_clip_peer(paths)


@register_feature("conceptfilter embed", 20, "photos", "open_clip, loaded")
def prepare_embedding_command(count):
    ours = create_command(
        "conceptfilter", "embed", "--images", get_manifest(count), "--model", MODEL, "-o", "images.npy", "-q"
    )
    return ours, create_open_clip_peer(conceptfilter.list_images(get_manifest(count)).paths)


@register_feature("embed from the cache", 20, "photos", "read, SHA-256")
def prepare_cache_hits(count):
    clip, paths = Clip(MODEL), conceptfilter.list_images(get_manifest(count)).paths
    clip.embed_images(paths)
    return lambda: clip.embed_images(paths), lambda: read_and_hash(paths)


def create_similarities(count: int) -> np.ndarray:
    images, texts, _ = create_clustered_embeddings(count, 100)
    return images @ texts.T


def create_pca_peer(cosines: np.ndarray):
    rank = conceptfilter.SpectralConceptSelector().fit(cosines).n_components_
    return lambda: PCA(rank, svd_solver="randomized").fit(softmax(cosines))


@register_feature("select", 500, "x 20,000", "randomized PCA")
def prepare_selection(count):
    cosines, selector = create_similarities(count), conceptfilter.SpectralConceptSelector()
    return lambda: selector.fit(cosines), create_pca_peer(cosines)


@register_feature("conceptfilter select", 500, "x 20,000", "randomized PCA, loaded")
def prepare_selection_command(count):
    np.save("sims.npy", cosines := create_similarities(count))
    return create_command("conceptfilter", "select", "--sims", "sims.npy", "-q"), create_pca_peer(cosines)


@register_feature("transform", 500, "x 20,000", "numpy's take")
def prepare_transform(count):
    cosines = create_similarities(count)
    selector = conceptfilter.SpectralConceptSelector().fit(cosines)
    return lambda: selector.transform(cosines), lambda: cosines.take(np.sort(selector.selected_), axis=1)


@register_feature("token bank", 20, "photos", "open_clip")
def prepare_token_bank(count):
    clip, paths = Clip(MODEL), conceptfilter.list_images(get_manifest(count)).paths
    clip.embed_concepts([f"loads the network {count}"])
    cache = TokenCache(clip, (51, 768), BankPlan(50, 16))
    return lambda: TokenBank(cache, create_unaugmented_views(paths), 1), create_open_clip_peer(paths)


def get_training_options(count: int) -> dict:
    return {"data": get_manifest(count), "concepts": WORDS, "teacher": MODEL, "student": MODEL, "epochs": 20}


@register_feature("train, 20 steps", 20, "photos", "open_clip, loaded")
def prepare_training(count):
    use_empty_cache()
    train, options = gcd_trainer.train, get_training_options(count)
    return lambda: train(**options, out=f"run-{count}"), create_open_clip_peer(
        conceptfilter.list_images(get_manifest(count)).paths
    )


@register_feature("gcd-train, 20 steps", 20, "photos", "open_clip, loaded")
def prepare_training_command(count):
    use_empty_cache()
    options = [f"--{name}={value}" for name, value in get_training_options(count).items()]
    ours = create_command("gcd-train", *options, "--out", f"command-{count}", "-q")
    return ours, create_open_clip_peer(conceptfilter.list_images(get_manifest(count)).paths)


def create_prediction_peer(count: int):
    if not Path("run-20").exists():
        gcd_trainer.train(**get_training_options(20), out="run-20")
    use_empty_cache()
    return create_open_clip_peer(conceptfilter.list_images(get_manifest(count)).paths)


@register_feature("predict", 20, "photos", "open_clip, loaded")
def prepare_prediction(count):
    peer, predict = create_prediction_peer(count), gcd_trainer.predict
    return lambda: predict("run-20", get_manifest(count)), peer


@register_feature("gcd-predict", 20, "photos", "open_clip, loaded")
def prepare_prediction_command(count):
    return create_command("gcd-predict", "run-20", get_manifest(count), "-q"), create_prediction_peer(count)


def create_labelled_embeddings(count: int):
    """Return image and concept embeddings, the labels and the true classes of images in 200 classes."""
    images, texts, classes = create_clustered_embeddings(count, 200)
    return images, texts, np.where((classes < 100) & (np.arange(count) // 200 % 2 == 0), classes, -1), classes


def create_kmeans_peer(images: np.ndarray):
    return lambda: KMeans(200, max_iter=20, random_state=0).fit(images)


@register_feature("CategoryDiscovery.fit", 5_000, "images", "one k-means")
def prepare_clustering(count):
    images, _, labels, _ = create_labelled_embeddings(count)
    estimator = gcd_trainer.CategoryDiscovery()
    return lambda: estimator.fit(images, labels), create_kmeans_peer(images)


@register_feature("CategoryDiscovery.predict", 5_000, "images", "one k-means")
def prepare_cluster_prediction(count):
    images, _, labels, _ = create_labelled_embeddings(count)
    estimator = gcd_trainer.CategoryDiscovery(200).fit(images[:5000], labels[:5000])
    return lambda: estimator.predict(images), create_kmeans_peer(images)


@register_feature("gcd-train --embeddings", 5_000, "images", "one k-means, loaded")
def prepare_clustering_command(count):
    images, _, labels, _ = create_labelled_embeddings(count)
    paths, directory = conceptfilter.list_images(get_manifest(200)).paths, Path(f"links-{count}")
    directory.mkdir()
    for row in range(count):
        (directory / f"{row}.jpg").symlink_to(paths[row % 200])
    write_table(directory / "m.csv", [{"path": f"{row}.jpg", "label": label} for row, label in enumerate(labels)])
    np.save(directory / "x.npy", images)
    options = "--data", directory / "m.csv", "--embeddings", directory / "x.npy", "--out", directory / "run", "-q"
    return create_command("gcd-train", *options), create_kmeans_peer(images)


@register_feature("add_labels", 5_000, "images", "one k-means")
def prepare_update(count):
    images, _, labels, classes = create_labelled_embeddings(count)
    learner = gcd_trainer.ActiveLearner(images, labels)
    return lambda: learner.add_labels(rows := learner.select_queries(1), classes[rows]), create_kmeans_peer(images)


@register_feature("gcd-train, repeated", 20, "photos", "read, SHA-256")
def prepare_repeated_command(count):
    options = [f"--{name}={value}" for name, value in get_training_options(count).items()]
    (ours := create_command("gcd-train", *options, "--out", f"repeated-{count}", "-q"))()
    return ours, lambda: read_and_hash(conceptfilter.list_images(get_manifest(count)).paths)


@register_feature("name clusters", 10_000, "images", "9,600 x 20,000 cosines")
def prepare_naming(count):
    images, texts, _, classes = create_labelled_embeddings(count)
    vocabulary = Vocabulary(
        [f"word {index}" for index in range(len(texts))], texts, 1 + np.arange(len(texts)) % 4, len(texts)
    )
    members = [np.flatnonzero(classes == index) for index in range(200)]
    return lambda: name_new_clusters(
        members, vocabulary.words[:100], images, vocabulary
    ), lambda: images[:9600] @ texts.T
