"""From a fully labelled set to a discovery problem."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from conceptfilter import ImageList, InputError


def hide_labels(images: ImageList, known: Collection[str]) -> ImageList:
    """The standard split: a fixed random half of the known classes' images keep their labels."""
    candidates = np.flatnonzero([label in known for label in images.labels])
    labelled_rows = set(
        candidates[np.random.RandomState(0).choice(len(candidates), len(candidates) // 2, replace=False)]
    )
    labels = [label if row in labelled_rows else None for row, label in enumerate(images.labels)]
    return replace(images, labels=labels, truth=images.labels)


def split_classes(images: ImageList, novel_share: float) -> ImageList:
    """Split any fully labelled set in the standard way, with a fixed random fraction of its classes novel."""
    images = replace(images, labels=images.true_classes)
    if None in images.labels:
        raise InputError(
            f"only a fully labelled set can be split, and {images.paths[images.labels.index(None)]} has no label"
        )
    classes = images.known_classes
    novel_count = round(novel_share * len(classes)) if 0 < novel_share < 1 else 0
    if not 0 < novel_count < len(classes):
        raise InputError(f"novel_share={novel_share} must leave some of the {len(classes)} classes on each side")
    return hide_labels(images, {classes[i] for i in np.random.RandomState(0).permutation(len(classes))[novel_count:]})
