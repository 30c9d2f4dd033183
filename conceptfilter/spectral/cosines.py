"""Similarities that are computed a block of rows at a time."""

from typing import Any

import numpy as np

from conceptfilter.errors import InputError
from conceptfilter.spectral.arrays import Array, as_array, get_namespace, to_device_like, to_host


class CosineSimilarities:
    """The cosines between images and concepts, as a matrix that is never stored.

    Parameters
    ----------
    image_embeddings : array, memory map or tensor of shape (n_images, width)
    text_embeddings : array, memory map or tensor of shape (n_concepts, width)
        Neither needs unit length.

    Examples
    --------
    >>> similarities = CosineSimilarities([[2.0, 0.0], [0.0, 1.0]], [[1.0, 0.0], [0.0, 3.0], [-1.0, 0.0]])
    >>> similarities.shape
    (2, 3)
    >>> similarities[:1].tolist()
    [[1.0, 0.0, -1.0]]
    """

    def __init__(self, image_embeddings: Any, text_embeddings: Any) -> None:
        images, texts = as_array(image_embeddings), as_array(text_embeddings)
        if images.ndim != 2 or texts.ndim != 2 or images.shape[1] != texts.shape[1]:
            raise InputError(
                f"image embeddings of shape {tuple(images.shape)} and text embeddings of shape {tuple(texts.shape)} "
                "do not match: each needs one row an item, and both must come from one model"
            )
        if get_namespace(texts) is not get_namespace(images):
            texts = np.require(to_host(texts), np.float32, ["W", "C"])  # torch rejects other layouts
        self._images = _normalise_rows(images, "image")
        self._texts = _normalise_rows(get_namespace(images).asarray(texts, device=images.device), "text")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._images), len(self._texts)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, rows: Any) -> Array:
        """Compute some rows, in float32."""
        return self._images[rows] @ self._texts.T

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_host(self[:]), dtype)

    def find_similar_concepts(self, columns: np.ndarray, min_cosine: float) -> np.ndarray:
        """Return a mask of the concepts whose text embedding has at least `min_cosine` with one of `columns`."""
        cosines = self._texts @ self._texts[to_device_like(columns, self._texts)].T
        return to_host(get_namespace(cosines).any(cosines >= min_cosine, axis=1))

    def take_columns(self, columns: np.ndarray) -> CosineSimilarities:
        subset = object.__new__(CosineSimilarities)
        subset._images = self._images
        subset._texts = self._texts[to_device_like(columns, self._texts)]
        return subset


def _normalise_rows(embeddings: Array, kind: str) -> Array:
    xp = get_namespace(embeddings)
    unit = xp.asarray(embeddings, dtype=xp.float32, copy=True)
    lengths = xp.linalg.vector_norm(unit, axis=1)
    invalid_rows = np.flatnonzero(~to_host(xp.isfinite(lengths) & (lengths > 0)))
    if len(invalid_rows):
        raise InputError(f"{kind} embedding {invalid_rows[0]} (counted from 0) is zero, or contains NaN or infinity")
    unit /= lengths[:, None]
    return unit
