"""A class that holds most rows, as empty camera-trap frames do. Centring and Ward's criterion would both split it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gcd_trainer.cluster import space
from gcd_trainer.cluster.counting import score_partition
from gcd_trainer.cluster.hierarchy import Hierarchy, build_hierarchy
from gcd_trainer.cluster.kmeans import normalise_rows, split_in_two
from gcd_trainer.cluster.neighbours import Graph, build_graph, find_nearest_neighbours, sample_rows

_SAMPLE_SIZE, _MAX_LEAVES = 2000, 600
_NEIGHBOURHOOD_SIZE = 4
_BALANCED_SHIFT = 0.25  # equally distinct classes move the centre by less than this, at a total variance of 1
_CLASS_COST = 0.18  # that of merging two equal clusters whose centroids have a cosine of 0.75
_MIN_CROSSING_FRACTION, _MIN_HALF_FRACTION = 0.02, 0.25  # large halves with fewer mutual neighbours are two classes
_MAX_STRUCTURE_LOSS = 1  # in nats: a cluster whose parts score this much higher is several classes


def move_centre_out_of_majority(
    fusion: space.Fusion, sources: Sequence[np.ndarray], labels: np.ndarray
) -> space.Fusion:
    """Move the centre towards the neighbourhoods far from the mean, if one cluster then holds most rows.

    Such a class contains the mean, and centring on that would scatter it in all directions. Without one, the move
    would only raise the cosines between the classes.
    """
    rows = sample_rows(len(labels), _SAMPLE_SIZE)
    centred = fusion.fuse_rows(sources, rows)
    shift = _compute_shift(centred)
    if not shift.any():
        return fusion
    shifted = centred - shift
    projected = normalise_rows(shifted @ space.compute_principal_axes(shifted))
    graph = build_graph(normalise_rows(projected @ space.compute_whitening(space.compute_neighbour_scatter(projected))))
    if not _find_majority(cluster_coarsely(graph, labels[rows], np.random.default_rng(0))).any():
        return fusion
    return replace(fusion, centre=fusion.centre + shift / np.repeat(fusion.scales, fusion.widths))


def cluster_coarsely(graph: Graph, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cluster by a linkage that is indifferent to size."""
    return build_hierarchy(graph.lightly_smoothed, labels, _MAX_LEAVES, rng, _CLASS_COST).cut()


def find_dominant_class(graph: Graph, tree: Hierarchy, coarse: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the largest cluster of `coarse` if it holds most rows and is one class, else of no row."""
    mask = _find_majority(coarse)
    if not mask.any():
        return mask
    best_score = max(score_partition(tree.cut(2**power), graph.neighbours) for power in range(8))
    has_classes = best_score - score_partition(coarse, graph.neighbours) > _MAX_STRUCTURE_LOSS

    halves = np.full(len(mask), -1)
    halves[mask] = split_in_two(graph.lightly_smoothed[mask])
    is_disconnected = halves.max() and np.mean(halves[graph.neighbours[halves == 1]] == 0) < _MIN_CROSSING_FRACTION
    has_two_classes = is_disconnected and np.mean(halves[mask]) > _MIN_HALF_FRACTION
    has_labels_in_both = len(np.unique(halves[mask & (labels >= 0)])) == 2
    return mask & (has_labels_in_both or not has_two_classes) & (not has_classes)


def _find_majority(clusters: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose cluster holds more than half of all rows."""
    return 2 * np.bincount(clusters)[clusters] > len(clusters)


def _compute_shift(centred: np.ndarray) -> np.ndarray:
    """Return a mean that favours the distant neighbourhoods, shrunk to zero if it is near the plain mean."""
    neighbours, _ = find_nearest_neighbours(centred, _NEIGHBOURHOOD_SIZE, centred)
    weights = np.linalg.norm(sum(centred[column] for column in neighbours.T) / neighbours.shape[1], axis=1) ** 6 + 1e-12
    shift = weights @ centred / weights.sum()
    return shift * np.clip(np.linalg.norm(shift) / _BALANCED_SHIFT - 1, 0, 1)
