"""Nearest neighbours of unit features, and averaging over them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from gcd_trainer.cluster.kmeans import normalise_rows
from gcd_trainer.cluster.search import search_exactly, search_index

NEIGHBOUR_COUNT = 10
SELF_DISTANCE = 1e-3  # a cosine distance that rounding errors in the encoder stay below

_MAX_EXACT_PAIRS, _MIN_INDEXED_QUERIES = 2 * 10**8, 10_000  # below either, building an index does not pay
_MAX_DISTANCE_RATIO = 2  # over that of the third nearest neighbour
_LIGHT_SMOOTHING_COUNT = 5


@dataclass(frozen=True)
class Graph:
    features: np.ndarray
    neighbours: np.ndarray
    distances: np.ndarray

    @cached_property
    def lightly_smoothed(self) -> np.ndarray:
        """The features averaged with few enough neighbours for any class size."""
        return self.smooth_features(min(len(self.features) // 20, _LIGHT_SMOOTHING_COUNT))

    def smooth_features(self, neighbour_count: int) -> np.ndarray:
        neighbours, distances = self.neighbours[:, :neighbour_count], self.distances[:, :neighbour_count]
        averaging = build_averaging_matrix(neighbours, find_near_neighbours(distances), len(neighbours))
        return smooth_features(self.features, self.features, averaging, 1 / max(neighbour_count, 1))


def build_graph(features: np.ndarray) -> Graph:
    return Graph(features, *find_nearest_neighbours(features, NEIGHBOUR_COUNT))


def sample_rows(row_count: int, max_count: int) -> np.ndarray:
    """Return a sorted, reproducible random sample of at most `max_count` row indices."""
    return np.sort(np.random.default_rng(0).permutation(row_count)[:max_count])


def find_nearest_neighbours(
    features: np.ndarray, count: int, queries: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and cosine distances of each query's `count` nearest rows of `features`, nearest first.

    Without `queries`, the rows themselves are the queries, and none is its own neighbour.
    A large search is approximate.
    """
    count = min(count, len(features) - (queries is None))
    query_count = len(features if queries is None else queries)
    if min(count, query_count) < 1:
        return np.zeros((query_count, count), int), np.zeros((query_count, count), np.float32)
    is_large = len(features) * query_count > _MAX_EXACT_PAIRS and query_count > _MIN_INDEXED_QUERIES
    search = search_index if is_large else search_exactly
    if queries is not None:
        indices, squares = search(features, queries, count)
        return indices, squares / 2
    indices, squares = search(features, features, count + 1)
    order = np.argsort(indices == np.arange(query_count)[:, None], axis=1, kind="stable")[:, :count]
    return np.take_along_axis(indices, order, 1), np.take_along_axis(squares, order, 1) / 2


def find_near_neighbours(distances: np.ndarray) -> np.ndarray:
    """Mask out the neighbours beyond a jump in distance, so that averaging does not absorb a rare class."""
    return distances <= _MAX_DISTANCE_RATIO * distances[:, :3].max(axis=1, initial=0, keepdims=True)


def build_averaging_matrix(neighbours: np.ndarray, is_near: np.ndarray, column_count: int) -> sparse.csr_array:
    """Return the matrix that sums each row's near `neighbours`, each with a weight of 1 / their maximum number."""
    row_count, count = neighbours.shape
    weights = is_near.astype(np.float32) / max(count, 1)
    offsets = count * np.arange(row_count + 1)
    return sparse.csr_array((weights.ravel(), neighbours.ravel(), offsets), (row_count, column_count))


def smooth_features(
    queries: np.ndarray, features: np.ndarray, averaging: sparse.csr_array, own_weight: float
) -> np.ndarray:
    """Return the unit sum of each query and the mean of its neighbours in `features`."""
    sums = averaging @ features
    sums += own_weight * queries
    return normalise_rows(sums)
