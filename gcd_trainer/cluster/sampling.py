"""A bounded sample of a large set, in which rare classes have about as many rows as common ones.

The rows are quantised into cells, and cells that no gap separates are merged into groups. A class then has about one
group whatever its size, so a sample that is even over the groups is nearly even over the classes.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from gcd_trainer.cluster import space
from gcd_trainer.cluster.kmeans import compute_means, find_nearest_means, group_rows, renumber_clusters
from gcd_trainer.cluster.neighbours import sample_rows
from gcd_trainer.cluster.search import search_exactly

MIN_SAMPLE_SIZE = 12_000  # a set up to this size is clustered whole

_MAX_SAMPLE_SIZE = 60_000
_ROWS_PER_GROUP, _LABELS_PER_CLASS = 40, 10
_SPACE_SAMPLE_SIZE = 4000
_ROUND_COUNT = 3
_ROWS_PER_CELL, _MIN_CELL_SIZE = 16, 4
_MIN_EXCESS_SEPARATION = 0.5  # in standard deviations, beyond that of the two parts of one Gaussian
_MERGE_CANDIDATE_COUNT, _PROBE_COUNT = 3, 32


def sample_reference_rows(sources: Sequence[np.ndarray], labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the sorted rows to cluster: at least `_ROWS_PER_GROUP` of each group, and some labels of each class."""
    if len(labels) <= max(MIN_SAMPLE_SIZE, 2 * class_count):
        return np.arange(len(labels))
    groups = find_groups(sources, labels, class_count)
    size = np.clip(np.bincount(groups).clip(max=_ROWS_PER_GROUP).sum(), MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE)
    return np.union1d(sample_evenly(groups, max(int(size), 2 * class_count)), sample_labelled_rows(labels))


def sample_labelled_rows(labels: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(labels >= 0)
    return rows[_rank_randomly(labels[rows]) < _LABELS_PER_CLASS]


def sample_evenly(groups: np.ndarray, count: int) -> np.ndarray:
    """Return `count` sorted rows, equally many from each group as far as its size allows."""
    return np.sort(np.argsort(_rank_randomly(groups), kind="stable")[:count])


def find_groups(sources: Sequence[np.ndarray], labels: np.ndarray, class_count: int = 0) -> np.ndarray:
    """Return a group for each row. Each round adds cells for the rows that are farthest from their group's mean."""
    features, rng = _project_rows(sources, labels), np.random.default_rng(0)
    cell_count = max(2 * int(len(labels) ** 0.5), class_count, 2 * int(labels.max()))
    means, priorities = compute_means(features, labels), rng.random(len(labels))
    for _ in range(_ROUND_COUNT):
        pool = features[rng.permutation(np.argsort(priorities)[: _ROWS_PER_CELL * cell_count])]
        cells, distances = search_exactly(np.vstack([means, _fit_cells(pool, cell_count)]), features, 1)
        groups = _merge_cells(features, renumber_clusters(cells.ravel()))
        means = compute_means(features, groups)
        priorities = _rank_within_groups(groups, -distances.ravel()) / np.sqrt(np.bincount(groups))[groups]
    return find_nearest_means(features, means)


def _project_rows(sources: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """The rows do not get unit length, which would scatter a large class around the centre."""
    fusion = space.fit_fusion(sources, labels)
    rows = sample_rows(len(labels), _SPACE_SAMPLE_SIZE)
    sample = fusion.fuse_rows(sources, rows := np.union1d(rows, sample_labelled_rows(labels)))
    axes = space.compute_principal_axes(sample)
    isotropic = np.eye(axes.shape[1]) / axes.shape[1]
    weight = space.compute_label_weight(labels[rows])
    projection = axes @ space.compute_whitening(space.add_label_scatter(isotropic, sample @ axes, labels[rows], weight))
    return fusion.project_rows(sources, projection)


def _fit_cells(pool: np.ndarray, cell_count: int) -> np.ndarray:
    """Run k-means from the first rows, and return the means of the cells that are not mere outliers."""
    means = pool[:cell_count]
    for _ in range(2):
        means = compute_means(pool, cells := renumber_clusters(find_nearest_means(pool, means)))
    sizes = np.bincount(cells)
    return means[sizes >= min(_MIN_CELL_SIZE, int(sizes.max()))]


def _merge_cells(features: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Merge disjoint pairs of groups, the least separated first, until every group is separated from its neighbours."""
    sizes, means = np.bincount(cells).astype(np.float32), compute_means(features, cells)
    squares = (np.bincount(cells, np.einsum("ij,ij->i", features, features)) / sizes).astype(np.float32)
    shuffled_members = group_rows(cells, len(sizes), np.random.default_rng(0).random(len(cells)))
    probes = np.array([np.resize(rows, _PROBE_COUNT) for rows in shuffled_members])
    roots = np.arange(len(sizes))
    unsettled = np.arange(len(sizes))
    rng = np.random.default_rng(0)
    deviations = features[probes] - means[:, None]
    while len(sizes) > 1 and len(unsettled):
        partners, excesses = _find_least_separated(unsettled, sizes, means, squares, deviations)
        order = np.argsort(excesses)[: np.count_nonzero(excesses < _MIN_EXCESS_SEPARATION)]
        is_merged, targets = np.zeros(len(sizes), bool), np.arange(len(sizes))
        for group, partner in zip(unsettled[order], partners[order], strict=True):
            if is_merged[group] or is_merged[partner]:
                continue
            is_merged[group] = is_merged[partner] = True
            targets[group], fraction = partner, sizes[group] / (sizes[group] + sizes[partner])
            probes[partner] = np.where(rng.random(_PROBE_COUNT) < fraction, probes[group], probes[partner])
            for values in (means, squares):
                values[partner] += fraction * (values[group] - values[partner])
            sizes[partner] += sizes[group]
            deviations[partner] = features[probes[partner]] - means[partner]
        kept, targets = np.unique(targets, return_inverse=True)
        sizes, means, squares, probes, deviations = (part[kept] for part in (sizes, means, squares, probes, deviations))
        roots, unsettled = targets[roots], np.unique(targets[unsettled[order]])
    return roots[cells]


def _find_least_separated(
    groups: np.ndarray, sizes: np.ndarray, means: np.ndarray, squares: np.ndarray, deviations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a neighbour for each of `groups`, and by how much they are farther apart than the parts of a Gaussian."""
    noise = (squares - np.einsum("ij,ij->i", means, means)) / (sizes - 1).clip(min=1)  # the squared error of a mean
    candidates = search_exactly(means, means[groups], min(1 + _MERGE_CANDIDATE_COUNT, len(means)))[0]
    excesses = []
    for others in candidates.T:
        axes = (means[groups] - means[others])[..., None]
        variances = np.mean((deviations[groups] @ axes) ** 2 + (deviations[others] @ axes) ** 2, axis=(1, 2)) / 2
        separations = (np.sum(axes**2, axis=(1, 2)) - noise[groups] - noise[others]) / np.sqrt(variances + 1e-12)
        expected = compute_cut_separation(sizes[groups] / (sizes[groups] + sizes[others]))
        excesses.append(np.where(others == groups, np.inf, separations - expected))
    return candidates[np.arange(len(groups)), np.argmin(excesses, axis=0)], np.min(excesses, axis=0)


def compute_cut_separation(fractions: np.ndarray) -> np.ndarray:
    """Cut `fractions` off a Gaussian, and return the distance of the two parts over their RMS standard deviation."""
    cuts = ndtri(fractions := fractions.astype(float).clip(1e-6, 1 - 1e-6))
    means = np.exp(-(cuts**2) / 2) / np.sqrt(2 * np.pi) / np.array([-fractions, 1 - fractions])
    return (means[1] - means[0]) / np.sqrt(np.mean(1 + cuts * means - means**2, axis=0))


def _rank_randomly(groups: np.ndarray) -> np.ndarray:
    return _rank_within_groups(groups, np.random.default_rng(0).random(len(groups)))


def _rank_within_groups(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    order, ranks = np.argsort(keys), np.empty(len(groups), int)
    order = order[np.argsort(groups[order], kind="stable")]
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
