"""Whether an approximate spectrum gives the exact selection to within 0.2%."""

from enum import Enum, auto

import numpy as np

from conceptfilter.spectral.ritz import HIGH_RANK_THRESHOLD
from conceptfilter.spectral.spectrum import Spectrum, select_by_score

_SELECTION_TOLERANCE = 0.002  # concepts that may differ from the exact selection, as a fraction of its size
_ROUNDING_ERROR = 2e-5  # the smallest error that float32 reaches


class ConvergenceStatus(Enum):
    NOT_CONVERGED = auto()
    TOO_FEW_COLUMNS = auto()  # the variance of the omitted columns could move a cut
    CONVERGED = auto()
    TIED = auto()  # converged, but a cut falls between values too close for float32 to order


def check_convergence(
    spectrum: Spectrum,
    explained_variance_ratios: np.ndarray,
    missed_fraction: float,
    omitted_fraction: float,
    beta_e: float,
    beta_c: float,
) -> ConvergenceStatus:
    """Classify `spectrum`, given the `explained_variance_ratios` of all the Ritz vectors.

    The vectors in `spectrum` explain `missed_fraction` less of the variance than the true eigenvectors do.
    `omitted_fraction` of the variance is in columns outside the solve.
    """
    rank, ratios = len(spectrum.eigenvalues), explained_variance_ratios
    if ratios[:rank].sum() < beta_e - _ROUNDING_ERROR - omitted_fraction:
        return ConvergenceStatus.NOT_CONVERGED

    def is_stable(residual: float, missed: float) -> bool:
        # Ritz values are lower bounds, so the rank may be too high. One too many is accepted at a high rank.
        lower_rank = rank - 1 - (rank >= HIGH_RANK_THRESHOLD)
        if ratios[:lower_rank].sum() + missed + omitted_fraction >= beta_e:
            return False
        residual += 0.03 * omitted_fraction / ratios[rank - 1]
        return _is_selection_stable(spectrum, residual, omitted_fraction, beta_c)

    if is_stable(spectrum.residual, missed_fraction):
        is_cut_significant = rank < min(len(ratios), HIGH_RANK_THRESHOLD)
        is_tied = is_cut_significant and ratios[rank] > ratios[rank - 1] * (1 - 5 * _ROUNDING_ERROR)
        return ConvergenceStatus.TIED if is_tied else ConvergenceStatus.CONVERGED
    cannot_improve = spectrum.residual <= _ROUNDING_ERROR or ratios.sum() >= 1 - omitted_fraction - _ROUNDING_ERROR / 10
    if omitted_fraction and (cannot_improve or not is_stable(spectrum.residual / 20, 0)):
        return ConvergenceStatus.TOO_FEW_COLUMNS
    return ConvergenceStatus.TIED if cannot_improve else ConvergenceStatus.NOT_CONVERGED


def _is_selection_stable(spectrum: Spectrum, residual: float, omitted_fraction: float, beta_c: float) -> bool:
    """Apply error rates measured on CLIP similarities, with a margin.

    A residual r changes the scores near the cut by about r / 10 of their value, and about r / 20 of a large
    selection. The estimated score of the omitted columns has an error of 2% to 5% of their variance.
    """
    selected = select_by_score(spectrum.scores, beta_c)
    count, last = len(selected), selected[-10:]
    # The more of a concept's variance lies outside the subspace, the more a subspace error changes its score.
    residual *= max(np.median(spectrum.variances[last] / spectrum.scores[last]) - 1, 1)
    allowed_swaps = int(_SELECTION_TOLERANCE * count)
    if allowed_swaps >= 2:
        return residual <= 0.03 * allowed_swaps / (allowed_swaps + 1)
    # A small selection allows no swap, so the gap at the cut must exceed the error of the scores.
    scores = np.append(np.sort(spectrum.scores)[::-1], 0)
    may_swap = scores[count] > scores[count - 1] * (1 - 0.3 * residual)
    margin = np.abs(np.cumsum(scores)[max(count - 2, 0) : count] / scores.sum() - beta_c).min()
    is_count_stable = allowed_swaps == 1 or margin > 0.1 * (residual * (1 - beta_c) + omitted_fraction)
    return residual <= 0.02 and not may_swap and is_count_stable
