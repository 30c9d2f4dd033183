"""The arrays that `gcd-analyse` reads, which a run saves on request."""

__lazy_modules__ = ["conceptfilter.clip"]

import io

import numpy as np

from conceptfilter import ImageList, InputError
from conceptfilter.clip import Clip
from gcd_trainer.cluster.naming import label_to_concept


def require_true_classes(images: ImageList) -> list[str]:
    classes = images.true_classes
    if None in classes:
        raise InputError(f"--save-features needs every image's class, and {images.paths[classes.index(None)]} has none")
    return [str(name) for name in classes]


def embed_true_names(clip: Clip, images: ImageList, prompt: str) -> np.ndarray:
    """Embed the true class names in sorted order, for zero-shot classification."""
    return clip.embed_concepts([label_to_concept(name) for name in sorted(set(require_true_classes(images)))], prompt)


def encode_features(images: ImageList, **arrays: np.ndarray) -> bytes:
    """Return the content of `features.npz`: `arrays`, each with one row for each image, and the true classes."""
    truth, known_classes = require_true_classes(images), set(images.known_classes)
    np.savez(
        content := io.BytesIO(),
        allow_pickle=False,
        truth=np.unique(truth, return_inverse=True)[1],
        old=[name in known_classes for name in truth],
        unlabelled=[label is None for label in images.labels],
        **arrays,
    )
    return content.getvalue()
