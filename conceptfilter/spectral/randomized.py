"""The `randomized` solver: subspace iteration that starts from a sketch and stops on a measured residual."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from conceptfilter.runtime.memory import require_memory
from conceptfilter.spectral.arrays import Array, create_zeros, draw_normal, to_device_like
from conceptfilter.spectral.convergence import ConvergenceStatus, check_convergence
from conceptfilter.spectral.ritz import add_oversampling, compute_ritz_pairs
from conceptfilter.spectral.sketch import compute_initial_basis
from conceptfilter.spectral.softmax import Softmax
from conceptfilter.spectral.spectrum import Spectrum, argsort_descending, count_to_cumulative_threshold


def iterate_subspace(
    softmax: Softmax, beta_e: float, beta_c: float, rng: np.random.Generator
) -> Iterator[tuple[Spectrum, ConvergenceStatus]]:
    """Yield the spectrum and its convergence status after each pass over the data."""
    total_variance = softmax.variances.sum()
    column_subsets = _generate_column_subsets(softmax.variances, beta_e, beta_c)
    columns, omitted_fraction = next(column_subsets)
    signs = rng.choice(np.array([-1, 1], np.float32), len(columns))
    matrix = softmax.centre_columns(columns, signs)
    basis = compute_initial_basis(matrix, softmax.variances[columns], beta_e * total_variance)

    for iteration in count():
        byte_count = 16 * len(columns) * basis.shape[1]
        require_memory(byte_count, f"a basis of {basis.shape[1]:,} vectors", "decrease beta_e", matrix.like.device)
        ritz = compute_ritz_pairs(matrix, basis, rng)
        rank = count_to_cumulative_threshold(ritz.values, beta_e * total_variance)
        residual, missed_variance = ritz.estimate_errors(rank, max(total_variance - ritz.values.sum(), 0))
        vectors = ritz.compute_right_vectors(rank)
        vectors *= to_device_like(signs[:, None], vectors)
        spectrum = Spectrum(ritz.values[:rank], vectors, columns, softmax.variances, "randomized", residual)
        status = check_convergence(
            spectrum, ritz.values / total_variance, missed_variance / total_variance, omitted_fraction, beta_e, beta_c
        )
        yield spectrum, status

        if status is ConvergenceStatus.TOO_FEW_COLUMNS:
            columns, omitted_fraction = next(column_subsets)
            signs = np.pad(signs, (0, len(columns) - len(signs)), constant_values=1)
            matrix = softmax.centre_columns(columns, signs)
        size = min(int(add_oversampling(rank) * 1.25**iteration), *matrix.shape)
        basis = matrix.matmul(_extend_basis(ritz.compute_right_vectors(len(ritz.values)), len(columns), size, rng))


def _generate_column_subsets(variances: np.ndarray, beta_e: float, beta_c: float) -> Iterator[tuple[np.ndarray, float]]:
    """Yield growing sets of the highest-variance columns, each with the fraction of the variance that it omits.

    Most columns usually have negligible variance. The last set reports an omitted fraction of 0.
    """
    fractions = np.sort(variances)[::-1] / variances.sum()
    # At most 1% of what the thresholds discard, and at most the variance of two concepts at the cut.
    fraction_at_cut = fractions[count_to_cumulative_threshold(fractions, beta_c) - 1]
    tolerance = min((1 - max(beta_e, beta_c)) / 100, 2 * fraction_at_cut)
    for factor in (1, 0.2, 0.04):
        column_count = count_to_cumulative_threshold(fractions, 1 - tolerance * factor)
        yield argsort_descending(variances, column_count), fractions[column_count:].sum()
    yield argsort_descending(variances, count_to_cumulative_threshold(fractions, 1 - tolerance / 200)), 0


def _extend_basis(vectors: Array, row_count: int, size: int, rng: np.random.Generator) -> Array:
    """Pad orthonormal `vectors` with zeros to `row_count` rows, and with random orthogonal columns to `size`."""
    known_count = vectors.shape[1]
    basis = create_zeros((row_count, max(size, known_count)), vectors)
    basis[: len(vectors), :known_count] = vectors
    known = basis[:, :known_count]
    random = draw_normal(rng, (row_count, basis.shape[1] - known_count), vectors)
    basis[:, known_count:] = random - known @ (known.T @ random)
    return basis
