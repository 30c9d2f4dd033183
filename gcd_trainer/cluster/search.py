"""Nearest rows by Euclidean distance: exact for small searches, and through a faiss index for large ones."""

__lazy_modules__ = ["faiss", "joblib.externals.loky"]

from typing import Any

import faiss
import numpy as np
from joblib.externals.loky import get_reusable_executor

_TILE_VALUES = 2**21  # scores that fit in the CPU cache
_PROBED_LIST_COUNT = 8
_QUERIES_PER_TASK = 2**17  # bounds the copies that pass between the processes


def search_exactly(features: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and squared distances of each query's `count` nearest rows of `features`, nearest first.

    scikit-learn's search takes twice as long, as it converts to float64.
    """
    offsets = np.einsum("ij,ij->i", features, features) / 2
    tile_rows = 1 + _TILE_VALUES // len(features)
    indices = np.empty((len(queries), count), int)
    best_scores = np.empty((len(queries), count), np.float32)
    for start in range(0, len(queries), tile_rows):
        scores = queries[rows := slice(start, start + tile_rows)] @ features.T
        scores -= offsets
        positions = np.arange(len(scores))
        for rank in range(count):
            indices[rows, rank] = columns = scores.argmax(axis=1)
            best_scores[rows, rank], scores[positions, columns] = scores[positions, columns], -np.inf
    return indices, (np.einsum("ij,ij->i", queries, queries)[:, None] - 2 * best_scores).clip(min=0)


def search_index(features: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Approximate `search_exactly`, in a worker process: faiss and torch can crash one process on macOS."""
    executor = get_reusable_executor(max_workers=1)
    index = executor.submit(_build_index, features).result()
    blocks = np.split(queries, range(_QUERIES_PER_TASK, len(queries), _QUERIES_PER_TASK))
    distances, indices = zip(*(executor.submit(_search, index, block, count).result() for block in blocks), strict=True)
    return np.concatenate(indices), np.concatenate(distances)


def _build_index(features: np.ndarray) -> np.ndarray:
    """Return the index serialised, so that the calling process does not import faiss to receive it."""
    index: Any = faiss.index_factory(features.shape[1], f"IVF{int(2 * len(features) ** 0.5)},Flat")
    index.cp.niter, index.cp.min_points_per_centroid, index.nprobe = 5, 1, _PROBED_LIST_COUNT
    index.train(features)
    index.add(features)
    return faiss.serialize_index(index)


def _search(serialised_index: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    index: Any = faiss.deserialize_index(serialised_index)
    distances, indices = index.search(queries, count)
    if (is_incomplete := indices[:, -1] < 0).any():  # the probed lists had fewer than `count` rows
        index.nprobe = index.nlist
        distances[is_incomplete], indices[is_incomplete] = index.search(queries[is_incomplete], count)
    return distances, indices
