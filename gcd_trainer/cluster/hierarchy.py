"""Agglomerative clustering in which each known class starts as one cluster, and no two of them merge."""

from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from gcd_trainer.cluster.kmeans import compute_means, quantise_rows, renumber_clusters

_MIN_GAP_RATIO = 1.5


@dataclass(frozen=True)
class Hierarchy:
    leaves: np.ndarray  # (n_rows,): the known classes have the first indices
    merges: list[tuple[int, int]]  # in order; the second leaf's cluster joins the first's
    costs: list[float]

    def compute_gaps(self, max_count: int) -> np.ndarray:
        """Return at index k how far the cost jumps when k clusters merge; 0 if barely. Needs a complete tree."""
        costs = np.array(self.costs[::-1]) + 1e-3
        ratios = np.concatenate([[1, 1], costs[:-1] / costs[1:], np.ones(max_count)])[: max_count + 1]
        return np.log((ratios / _MIN_GAP_RATIO).clip(min=1))

    def cut(self, cluster_count: int = 1) -> np.ndarray:
        """Return each row's cluster, after as many merges as leave `cluster_count`. Known classes keep their index."""
        roots = np.arange(self.leaves.max() + 1)
        for kept, removed in reversed(self.merges[: max(len(roots) - cluster_count, 0)]):
            roots[removed] = roots[kept]
        return renumber_clusters(roots)[self.leaves]


def build_hierarchy(
    features: np.ndarray, labels: np.ndarray, max_leaves: int, rng: np.random.Generator, max_cost: float | None = None
) -> Hierarchy:
    """Merge by Ward's criterion, which favours clusters of similar size.

    With `max_cost`, that criterion is divided by the entropy that the merge saves, which makes it indifferent to size,
    and merging stops at `max_cost`.
    """
    leaves, is_unlabelled = labels.copy(), labels < 0
    leaves[is_unlabelled] = labels.max() + 1 + quantise_rows(features[is_unlabelled], max_leaves, rng)
    leaves = renumber_clusters(leaves)
    known_count = len(np.unique(labels[~is_unlabelled]))
    sizes = np.bincount(leaves).astype(np.float32)
    means = compute_means(features, leaves)
    products = means @ means.T  # a merged mean's products follow from those of its parts

    def compute_costs(distances: np.ndarray, first: np.ndarray, second: np.ndarray | np.float32) -> np.ndarray:
        costs = distances.clip(min=0) * first * second / (total := first + second)
        return costs if max_cost is None else costs / -(xlogy(first, first / total) + xlogy(second, second / total))

    norms, penalties = products.diagonal().copy(), np.zeros_like(sizes)  # a penalty is infinite once a leaf is merged

    def compute_row(leaf: int) -> np.ndarray:
        costs = compute_costs(norms + norms[leaf] - 2 * products[leaf], sizes, sizes[leaf]) + penalties
        costs[leaf] = np.inf
        costs[: known_count * (leaf < known_count)] = np.inf
        return costs

    def update_nearest(leaf: int) -> np.ndarray:
        costs = compute_row(leaf)
        nearest[leaf], is_stale[leaf] = costs.argmin(), False
        nearest_costs[leaf] = costs[nearest[leaf]]
        return costs

    # A stale leaf's nearest one has merged. Its cost is then a lower bound, recomputed only when it is the least.
    nearest = np.zeros(len(sizes), int)
    nearest_costs = np.zeros_like(sizes)
    is_stale = np.ones(len(sizes), bool)
    merges, merge_costs = [], []
    while nearest_costs[leaf := int(nearest_costs.argmin())] < (max_cost or np.inf):
        if is_stale[leaf]:
            update_nearest(leaf)
            continue
        kept, removed = sorted((leaf, int(nearest[leaf])))
        merges.append((kept, removed))
        merge_costs.append(float(nearest_costs[leaf]))
        fraction = sizes[removed] / (sizes[kept] + sizes[removed])
        merged = products[kept] + fraction * (products[removed] - products[kept])
        merged[kept] = norms[kept] = merged[kept] + fraction * (merged[removed] - merged[kept])
        products[kept] = products[:, kept] = merged
        sizes[kept] += sizes[removed]
        penalties[removed] = nearest_costs[removed] = np.inf
        is_stale |= (nearest == kept) | (nearest == removed)
        costs = update_nearest(kept)
        is_closer = costs < nearest_costs
        nearest[is_closer], nearest_costs[is_closer], is_stale[is_closer] = kept, costs[is_closer], False
    return Hierarchy(leaves, merges, merge_costs)
