"""Matching the rows of the user's own embeddings to images."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conceptfilter import Embeddings, ImageList, InputError, defaults
from conceptfilter.io import ImageRows
from conceptfilter.runtime import log
from gcd_trainer.run import documents
from gcd_trainer.run.corrections_table import is_corrections_file

type EmbeddingsSource = str | os.PathLike[str] | np.ndarray | Embeddings


@dataclass(frozen=True)
class MatchedEmbeddings:
    images: ImageList
    vectors: np.ndarray  # one row for each of `images`
    skipped: dict[str, str]  # the images that the sidecar records as unreadable


def load_embeddings(source: EmbeddingsSource, encoding: str | None) -> Embeddings:
    if isinstance(source, str | os.PathLike):
        embeddings = Embeddings.load(source, "image", encoding or defaults.ENCODING)
    else:
        embeddings = source if isinstance(source, Embeddings) else Embeddings.of_array(source)
    squared_norms = np.einsum("ij,ij->i", embeddings.vectors, embeddings.vectors, dtype=float, casting="same_kind")
    if len(invalid_rows := np.flatnonzero(~np.isfinite(squared_norms) | (squared_norms == 0))):
        raise InputError(f"embedding {invalid_rows[0]} (counted from 0) contains NaN or infinity, or is zero")
    return embeddings


def match_embeddings(embeddings: Embeddings, images: ImageList) -> MatchedEmbeddings:
    """Match by the paths in the sidecar or, without one, by the order of the manifest."""
    recorded = embeddings.about.rows or _find_rows_in_run(embeddings.vectors, images)
    vectors = embeddings.vectors
    if recorded is None:
        if images.source and os.path.isdir(images.source):
            raise InputError(
                f"the embeddings have no sidecar with paths, and the directory {images.source} has no order; "
                "give a CSV manifest with one row for each embedding"
            )
        if len(vectors) != len(images):
            raise InputError(f"there are {len(vectors):,} embeddings for {len(images):,} distinct images")
        return MatchedEmbeddings(images, vectors, {})

    paths = [str(path) for path in images.paths]
    skipped = {path: recorded.skipped[path] for path in paths if path in recorded.skipped}
    images = images.take([index for index, path in enumerate(paths) if path not in skipped])
    rows = images.find_rows(recorded.paths)
    if -1 in rows:
        raise InputError(
            f"the sidecar of the embeddings has no row for {rows.count(-1):,} of the {len(paths):,} images, "
            f"such as {images.paths[rows.index(-1)]}; embed these images again"
        )
    if skipped:
        log.warning(f"Skipped {len(skipped):,} of {len(paths):,} images, which were unreadable when embedded.")
    is_in_order = rows == list(range(len(vectors)))  # then a memory map is not copied
    return MatchedEmbeddings(images, vectors if is_in_order else vectors[rows], skipped)


def _find_rows_in_run(vectors: np.ndarray, images: ImageList) -> ImageRows | None:
    """A run's `corrections.csv` is sorted by doubt, so embeddings without a sidecar must be that run's own."""
    source = Path(images.source or "")
    is_reordered = is_corrections_file(images)
    if source.is_file() and all(
        source.with_name(name).exists() for name in (documents.CLUSTERER, documents.EMBEDDINGS)
    ):
        stored = Embeddings.load(source.with_name(documents.EMBEDDINGS), "image")
        is_derived = is_reordered or stored.about.origin.images != images.source
        if is_derived and np.array_equal(stored.vectors, vectors):
            return stored.about.rows
    if is_reordered:
        raise InputError(
            f"{source} is not in its original order, so embeddings without a sidecar cannot be matched to it; "
            f"give the run's own {documents.EMBEDDINGS}, or use gcd-review RUN --apply {source}"
        )
    return None
