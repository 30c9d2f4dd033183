"""Embeddings together with the names of their rows."""

__lazy_modules__ = ["conceptfilter.images.listing", "conceptfilter.clip", "conceptfilter.encoders"]

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from conceptfilter import defaults
from conceptfilter.clip import Clip
from conceptfilter.encoders import ImageEmbedder, PretrainedEncoder
from conceptfilter.errors import InputError
from conceptfilter.images.listing import ImageList
from conceptfilter.io.sidecars import ImageRows, Origin, Sidecar
from conceptfilter.io.stored_matrices import load_matrix, save_matrix
from conceptfilter.runtime.progress import log


@dataclass(frozen=True)
class Embeddings:
    """One row for each image or concept. `about` records which, and how they were computed."""

    vectors: np.ndarray
    about: Sidecar

    @classmethod
    def of_images(cls, model: Clip | ImageEmbedder[PretrainedEncoder], images: ImageList) -> Self:
        if not isinstance(images, ImageList):
            raise InputError(f"images must be an ImageList, as from list_images; got a {type(images).__name__}")
        embedded = model.embed_images(images.paths)
        readable = images.take(embedded.rows)
        origin = Origin(
            model.encoder.weights.name,
            resize=model.encoder.preprocessor.resize,
            images=images.source,
            encoding=images.encoding,
        )
        rows = ImageRows([str(path) for path in readable.paths], readable.labelled_rows, embedded.skipped)
        return cls(embedded.embeddings, Sidecar("image embeddings", origin, rows=rows))

    @classmethod
    def of_concepts(cls, model: Clip, concepts: Sequence[str], prompt: str = defaults.PROMPT) -> Self:
        """Embed the concepts, keeping the first of those with equal token ids."""
        unique_concepts = model.texts.deduplicate_concepts(concepts, prompt)
        if len(unique_concepts) < len(concepts):
            log.info(f"Merged {len(concepts) - len(unique_concepts):,} concepts into others that have the same tokens.")
        about = Sidecar("text embeddings", Origin(model.encoder.weights.name, prompt), concepts=unique_concepts)
        return cls(model.embed_concepts(unique_concepts, prompt), about)

    @classmethod
    def of_array(cls, vectors: Any) -> Self:
        """Wrap image embeddings of unknown origin."""
        vectors = np.asarray(vectors)
        if vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
            raise InputError(f"embeddings must be a matrix of real numbers, got {vectors.dtype} {vectors.shape}")
        return cls(vectors, Sidecar("image embeddings"))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], kind: Literal["image", "text"], encoding: str = defaults.ENCODING
    ) -> Self:
        return cls(*load_matrix(Path(path), f"{kind} embeddings", encoding))

    def save(self, path: str | os.PathLike[str]) -> None:
        save_matrix(Path(path), self.vectors, self.about)
