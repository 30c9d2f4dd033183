"""Bursts and near-duplicates: groups of rows that are much closer to each other than to any other row.

A burst is one observation of its class, however many frames it has, so the clustering counts it once.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from gcd_trainer.cluster.neighbours import SELF_DISTANCE, find_nearest_neighbours

_NEIGHBOUR_COUNT = 12
_MIN_GAP_RATIO, _MAX_GAP_RATIO = 1.7, 4  # of the distance to the nearest other row over the longest link inside
_MAX_LINK_RATIO = 0.6  # of that link over the median distance between photos
_SHORT_BURST_SIZE, _MAX_BURST_FRACTION = 8, 0.05
# With fewer or more distant groups than this, they have no classes to form, and are the classes themselves.
_MIN_GROUPS, _MIN_GROUPS_PER_CLASS, _MAX_MEDIAN_GAP = 20, 3, 0.62
_MAX_MEDIAN_GAP_IF_LONG = 0.5  # most groups are long, as tight classes would be


class _Group(NamedTuple):
    rows: list[int]
    longest_link: float
    gap: float


def find_bursts(features: np.ndarray, labels: np.ndarray, min_class_count: int) -> np.ndarray:
    """Return for each row the row that represents its burst: a labelled one if there is any, or the row itself."""
    representatives = np.arange(len(features))
    neighbours, distances = find_nearest_neighbours(features, _NEIGHBOUR_COUNT)
    groups = _find_separated_groups(features, neighbours, distances)
    is_single = np.ones(len(features), bool)
    is_single[[row for group in groups for row in group.rows]] = False
    gaps = np.concatenate([distances[is_single, 0], [group.gap for group in groups]])
    long_count = sum(len(group.rows) > _SHORT_BURST_SIZE for group in groups)
    are_classes = (
        len(gaps) < max(_MIN_GROUPS, _MIN_GROUPS_PER_CLASS * min_class_count)
        or np.median(gaps) > _MAX_MEDIAN_GAP
        or (2 * long_count > len(gaps) and (labels.max() < 0 or np.median(gaps) > _MAX_MEDIAN_GAP_IF_LONG))
    )
    for rows, longest_link, gap in () if are_classes else groups:
        is_isolated = len(rows) > _SHORT_BURST_SIZE and gap > _MAX_MEDIAN_GAP
        if longest_link < _MAX_LINK_RATIO * np.median(gaps) and not is_isolated:
            representatives[rows] = max(sorted(rows), key=lambda row: labels[row] >= 0)
    # A frame whose label differs from its burst's stands alone.
    return np.where((labels >= 0) & (labels != labels[representatives]), np.arange(len(labels)), representatives)


def is_frame_of_nearest(distances: np.ndarray) -> np.ndarray:
    """Given the distances of further rows to their nearest bursts, return a mask of those that belong to the first."""
    return _MAX_GAP_RATIO * distances[:, 0] < distances[:, :2].max(axis=1)


def _find_separated_groups(features: np.ndarray, neighbours: np.ndarray, distances: np.ndarray) -> list[_Group]:
    """Return the largest single-linkage clusters that a gap separates from all other rows."""
    row_count = len(features)
    max_size = max(_SHORT_BURST_SIZE, _MAX_BURST_FRACTION * len(features))
    offsets = neighbours.shape[1] * np.arange(row_count + 1)
    graph = sparse.csr_array((distances.ravel() + SELF_DISTANCE, neighbours.ravel(), offsets), (row_count, row_count))
    tree = minimum_spanning_tree(graph).tocoo()
    roots, members = list(range(row_count)), [[row] for row in range(row_count)]
    longest_links, found = [0.0] * row_count, dict[int, list[_Group]]()

    def record_if_separated(root: int, gap: float) -> None:
        size = len(members[root])
        # A tight class has a gap too, so a long burst needs a wider one.
        if 1 < size <= max_size and gap >= longest_links[root] * min(
            max(_MIN_GAP_RATIO, 0.8 * size**0.5), _MAX_GAP_RATIO
        ):
            found[root] = [_Group(members[root].copy(), longest_links[root], gap)]

    for length, first, second in sorted(zip(tree.data.tolist(), tree.row.tolist(), tree.col.tolist(), strict=True)):
        small, large = sorted((roots[first], roots[second]), key=lambda root: len(members[root]))
        record_if_separated(small, length)
        record_if_separated(large, length)
        for row in members[small]:
            roots[row] = large
        members[large] += members[small]
        longest_links[large] = length
        found.setdefault(large, []).extend(found.pop(small, []))
    for root in set(roots):  # the neighbours of a long burst can all lie inside it
        if len(members[root]) <= min(max_size, row_count - 1):
            record_if_separated(root, 1 - np.delete(features @ features[root], members[root]).max())
    return [group for groups in found.values() for group in groups]
