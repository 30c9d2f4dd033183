"""Whether a matrix holds cosines, logits or probabilities. A matrix that resembles something else is refused."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from conceptfilter.defaults import Scale
from conceptfilter.errors import InputError

_UNIT_LIMIT = 1.05  # a tolerance for values that were stored as float16 or printed with a few decimals
LIMITS = {"cosines": (-_UNIT_LIMIT, _UNIT_LIMIT), "probabilities": (0, 100 * _UNIT_LIMIT), "logits": (-np.inf, np.inf)}

_MIN_WIDE_COLUMNS = 11  # the shape of a row with fewer values is no evidence
_MIN_EMBEDDING_WIDTH = 256
# CLIP's cosines between images and texts have medians of 0.1 to 0.3 and standard deviations of about 0.04.
_MAX_COSINE_MEDIAN = 0.45
_MIN_COSINE_SPREAD, _MAX_COSINE_SPREAD = 0.004, 0.12
_MAX_COSINE = 0.55
_MIN_NORM_VARIATION = 0.025  # half of the variation among the norms of ViT-B/32 image embeddings
_MIN_COSINE_MEDIAN = -0.1  # SigLIP's is slightly negative

type Describe = Callable[[int], str]


def detect_scale(sample: np.ndarray, describe_row: Describe, describe_column: Describe) -> Scale:
    """Classify a `sample` of whole rows. Log-probabilities are logits."""
    if not np.isfinite(sample).all():
        return "logits"  # the first pass reports the position
    if _is_probability_matrix(sample):
        return "probabilities"
    check_for_label_columns(sample, describe_column)
    column_sample = sample[:, :: 1 + sample.shape[1] // 2048]
    is_wide = sample.shape[1] >= _MIN_WIDE_COLUMNS
    is_in_range = np.abs(sample) <= _UNIT_LIMIT
    if is_in_range.all() and _is_uniform_noise(column_sample):
        return "cosines"
    if np.median(np.abs(column_sample)) > _MAX_COSINE_MEDIAN and np.abs(sample).max() <= 2 + _UNIT_LIMIT:
        is_compressed = column_sample.std() < _MAX_COSINE_SPREAD or (is_wide and np.ptp(sample, axis=1).max() <= 1)
        if is_compressed:
            _raise_ambiguous(sample, "distances, sigmoid scores or cosines rescaled to [0, 1]")
    if not is_in_range.all():
        _check_for_outliers(sample, is_in_range, describe_row, describe_column)
    if sample.min() >= 0 and (is_wide or is_in_range.all()) and _is_concentrated_near_zero(column_sample):
        _raise_ambiguous(sample, "sigmoid scores, thresholded values or coarsely rounded probabilities")
    if is_wide and sample.min() >= 0 and is_in_range.all() and column_sample.std() >= _MAX_COSINE_SPREAD:
        _raise_ambiguous(sample, "sigmoid scores or values rescaled to [0, 1]")
    if is_in_range.all():
        if sample.shape[1] >= _MIN_EMBEDDING_WIDTH and np.allclose(np.linalg.norm(sample, axis=1), 1, atol=0.005):
            _raise_ambiguous(sample, "embeddings, as each row has unit length")
        if np.median(column_sample) < _MIN_COSINE_MEDIAN and column_sample.std() < _MAX_COSINE_SPREAD:
            _raise_ambiguous(sample, "negated cosines")
        return "cosines"
    if is_wide:
        is_varying = np.ptp(sample, axis=0) > 0
        _check_logits(sample[:, is_varying] if is_varying.any() else sample)
    return "logits"


def check_scale(sample: np.ndarray, expected: Scale) -> None:
    """Refuse a `sample` of whole rows that clearly has another scale than the fitted matrix."""
    low, high = LIMITS[expected]
    is_other_scale = sample.min() < low or sample.max() > high
    if sample.shape[1] >= _MIN_WIDE_COLUMNS:
        sums, is_in_range = sample.sum(axis=1), np.abs(sample).max() <= _UNIT_LIMIT
        is_other_scale |= {
            "cosines": sample.min() >= 0 and np.allclose(sums, 1, atol=0.005) and _is_concentrated_near_zero(sample),
            "logits": is_in_range and sample.any(),
            "probabilities": is_in_range and sums.min() > _UNIT_LIMIT and not np.allclose(sums, 100, atol=1),
        }[expected]
    if is_other_scale:
        raise InputError(
            f"the selector was fitted on {expected}, and X (values from {sample.min():.3g} to {sample.max():.3g}) "
            "has another scale; pass the same kind of values as in fit"
        )


def check_for_label_columns(sample: np.ndarray, describe_column: Describe) -> None:
    """Refuse a column of positive whole numbers among fractions, unless chance or rounding explains it."""
    is_whole = sample == sample.round()
    is_suspect = is_whole.all(axis=0) & (sample.max(axis=0) >= 1)
    if is_suspect.any() and not is_suspect.all():
        whole_probability = max(is_whole[:, ~is_suspect].mean(), 0.01)
        if whole_probability ** len(sample) * sample.shape[1] < 1e-6:
            raise InputError(
                f"{describe_column(int(is_suspect.argmax()))} has whole numbers only, like labels or row indices, "
                "and not similarities; remove it or exclude it"
            )


def _check_logits(sample: np.ndarray) -> None:
    """Refuse wide matrices outside [-1, 1] that cosines times other factors than 100 would give as well.

    CLIP's logits, and dot products of its embeddings without unit length, both have a large positive offset and the
    same range. Only if all rows have the same mean can no image norm have scaled them.
    """
    means, spread = sample.mean(axis=1), np.median(sample.std(axis=1))
    if np.ptp(sample, axis=1).max() <= 1:
        _raise_ambiguous(sample, "distances, or logits of cosines that were not divided by the temperature")
    mean = np.median(means)
    has_offset = mean > 1.5 * spread and np.abs(means).max() < 1000
    is_scale_wrong = mean < 10 * _MAX_COSINE_MEDIAN or np.median(sample.max(axis=1)) > 100 * _MAX_COSINE
    if has_offset and (means.std() > _MIN_NORM_VARIATION * mean or is_scale_wrong):
        _raise_ambiguous(sample, "either logits (100 x cosine) or dot products of embeddings that were not normalised")


def _check_for_outliers(
    sample: np.ndarray, is_in_range: np.ndarray, describe_row: Describe, describe_column: Describe
) -> None:
    """Refuse cosines with a few columns or rows out of range, which would make all of them count as logits."""
    varying_fraction = max(np.mean(np.ptp(sample, axis=0) > 0), 1e-9)  # masked columns are constant
    for axis, min_fraction, describe in ((0, 0.5 * varying_fraction, describe_column), (1, 0.75, describe_row)):
        is_valid = is_in_range.all(axis)
        spread = sample.compress(is_valid, 1 - axis).std() if is_valid.mean() >= min_fraction else np.inf
        if _MIN_COSINE_SPREAD < spread < _MAX_COSINE_SPREAD:
            raise InputError(
                f"the matrix looks like cosines, but {describe(int(is_valid.argmin()))} has values outside "
                "[-1, 1]; correct or remove it, or set scale='logits' if they are logits"
            )


def _is_probability_matrix(sample: np.ndarray) -> bool:
    """Accept rows that sum to 1, or to 100 up to rounding, and some of the columns of rows that sum to 1."""
    if sample.min() < 0:
        return False
    sums, is_near_zero = sample.sum(axis=1), _is_concentrated_near_zero(sample)
    if np.allclose(sums, 1, atol=0.005) or (sample.min() < 1 and np.allclose(sums, 100, atol=1)):
        # Cosines differ by less than 1, so their softmax without a temperature is almost uniform.
        if (sample.max(axis=1) < np.e * sample.min(axis=1)).all() and len(sample) > 2:
            _raise_ambiguous(sample, "a softmax of cosines that were not divided by the temperature")
        return True
    is_rounded_percentage = sums.max() <= 100 * _UNIT_LIMIT and np.median(sums) >= 95
    return is_near_zero and bool(sums.max() <= _UNIT_LIMIT or (is_rounded_percentage and sample.max() > _UNIT_LIMIT))


def _is_uniform_noise(sample: np.ndarray) -> bool:
    """scikit-learn's estimator checks fit uniform values in [0, 1], which none of the mistakes above produces."""
    fractions = np.linspace(0, 1, 11)
    return bool(np.abs(np.quantile(sample, fractions) - fractions).max() < 0.07)


def _is_concentrated_near_zero(sample: np.ndarray) -> bool:
    """Probabilities span orders of magnitude, and non-negative cosines do not."""
    return bool(np.mean(sample <= 0.02 * sample.max()) > 0.25)


def _raise_ambiguous(sample: np.ndarray, description: str) -> NoReturn:
    raise InputError(
        f"the matrix (values from {sample.min():.3g} to {sample.max():.3g}) looks like {description}; pass cosine "
        "similarities or both sets of embeddings, or set scale (--scale) to 'cosines', 'logits' or 'probabilities'"
    )
