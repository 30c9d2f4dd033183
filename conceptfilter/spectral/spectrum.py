"""From the leading eigenpairs of the covariance to scores and a selection (eq. 7-9)."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from conceptfilter.spectral.arrays import Array, get_namespace, to_device_like, to_host


def count_to_cumulative_threshold(values: np.ndarray, threshold: float) -> int:
    """Count the first values whose sum reaches `threshold`; all of them if it is never reached."""
    return min(int(np.searchsorted(np.cumsum(values), threshold * (1 - 1e-12))) + 1, len(values))


def argsort_descending(values: np.ndarray, count: int | None = None) -> np.ndarray:
    """Return the indices of the `count` largest values, or of all. Equal values keep their order."""
    if count is None or not 0 < count < len(values):
        return np.argsort(-values, kind="stable")[:count]
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[argsort_descending(values[candidates])[:count]]


def select_by_score(scores: np.ndarray, beta_c: float) -> np.ndarray:
    """Eq. 9: return the best concepts that reach `beta_c` of the total score, best first."""
    return argsort_descending(scores, count_to_cumulative_threshold(np.sort(scores)[::-1], beta_c * scores.sum()))


@dataclass(frozen=True)
class Spectrum:
    """The leading eigenpairs of G, restricted to `columns`. The other columns have negligible variance."""

    eigenvalues: np.ndarray  # (k,)
    eigenvectors: Array  # (len(columns), k), on the device of the input
    columns: np.ndarray  # by descending variance, unless they are all the columns
    variances: np.ndarray  # (n_concepts,): the diagonal of G, whose sum is the denominator of eq. 7
    solver: str
    residual: float = 0.0

    def truncate_to_variance(self, beta_e: float) -> Self:
        """Eq. 7: keep the fewest eigenpairs that explain `beta_e` of the variance."""
        rank = count_to_cumulative_threshold(self.eigenvalues, beta_e * self.variances.sum())
        if rank == len(self.eigenvalues):
            return self
        return replace(self, eigenvalues=self.eigenvalues[:rank], eigenvectors=self.eigenvectors[:, :rank])

    @cached_property
    def scores(self) -> np.ndarray:
        """Eq. 8. An omitted column gets its variance times the score-to-variance ratio of the weakest solved ones."""
        vectors, xp = self.eigenvectors, get_namespace(self.eigenvectors)
        solved = to_host(xp.einsum("ji,ji,i->j", vectors, vectors, to_device_like(self.eigenvalues, vectors)))
        weakest = slice(-max(len(solved) // 10, 1), None)
        variance = self.variances[self.columns[weakest]].sum()
        scores = self.variances * (min(solved[weakest].sum() / variance, 1) if variance else 0)
        scores[self.columns] = solved
        return scores

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the eigenvectors as a numpy array, so that loading needs neither torch nor a GPU."""
        return vars(self) | {"eigenvectors": to_host(self.eigenvectors)}
