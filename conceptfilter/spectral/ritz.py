"""Rayleigh-Ritz: the best singular vectors within a subspace, and estimates of their error."""

from dataclasses import dataclass

import numpy as np

from conceptfilter.spectral.arrays import (
    Array,
    compute_eigenpairs,
    draw_normal,
    get_namespace,
    invert_cholesky_factor,
    to_device_like,
    to_host,
)
from conceptfilter.spectral.blocks import RowBlocks

HIGH_RANK_THRESHOLD = 500  # from this rank on, one component more or less barely changes the scores
_PROBE_COUNT = 16
_DEPENDENCE_TOLERANCE = 1e-5  # the squared distance of a unit vector from the span of the others


@dataclass(frozen=True)
class RitzPairs:
    """Approximate left singular vectors U of a matrix X. U has one row for each image, and is never stored."""

    values: np.ndarray  # squared singular values, descending
    products: Array  # X^T Y, for the basis Y
    rotation: Array  # U = Y @ rotation
    residuals: np.ndarray  # random combinations of the rows of X X^T U - U diag(values), with the same column norms

    def compute_right_vectors(self, count: int) -> Array:
        """Return the first `count` right singular vectors, X^T U / sqrt(values)."""
        return self.products @ (self.rotation[:, :count] / to_device_like(np.sqrt(self.values[:count]), self.rotation))

    def estimate_errors(self, rank: int, unexplained_variance: float) -> tuple[float, float]:
        """Estimate the RMS angle of the first `rank` vectors to the true subspace, and the variance that they miss."""
        values, residuals = self.values, self.residuals[:, :rank]
        outside_bound = min(values[: add_oversampling(rank)][-1], unexplained_variance)  # on the other eigenvalues
        angles = residuals / np.maximum(values[:rank] - outside_bound, 1e-3 * values[:rank])
        missed = np.sum(angles * residuals, axis=0)
        # The two vectors adjacent to the cut mix at second order. This term detects a near tie between them.
        is_cut_significant = rank < min(len(values), HIGH_RANK_THRESHOLD)
        gap = max(values[rank - 1] - values[rank], 1e-4 * values[rank - 1]) if is_cut_significant else np.inf
        mixing = min(0.25 * missed[-1] / gap, 1)
        return float(np.sqrt((np.sum(angles**2) + mixing**2) / rank)), float(missed.sum())


def add_oversampling(rank: int) -> int:
    """Return the basis size for `rank`. Extra vectors widen the spectral gap, which sets the rate of convergence."""
    return int(rank * 1.4) + 20


def compute_ritz_pairs(matrix: RowBlocks, basis: RowBlocks, rng: np.random.Generator) -> RitzPairs:
    """Apply Rayleigh-Ritz to the span of `basis`, in one pass over the rows.

    Random probes are appended to the basis, which measures the residual without a second pass.
    """
    size = basis.shape[1]
    basis_gram: Array = 0
    probes = draw_normal(rng, (matrix.shape[0], _PROBE_COUNT), matrix.like) * _PROBE_COUNT**-0.5

    def multiply(rows: slice, block: Array, vectors: Array) -> Array:
        nonlocal basis_gram
        vectors = get_namespace(block).concat([vectors, probes[rows]], axis=1)
        basis_gram += vectors.T @ vectors
        return block.T @ vectors

    products = matrix.sum_blocks(map(multiply, matrix.slices, matrix, basis, strict=True))
    basis_gram = matrix.shard.all_reduce_sum(basis_gram)
    product_gram = products.T @ products

    whitening = compute_orthonormaliser(basis_gram[:size, :size])
    values, rotation = compute_eigenpairs(whitening.T @ product_gram[:size, :size] @ whitening)
    values = values[values > values[0] * 1e-12]
    rotation = whitening @ get_namespace(rotation).asarray(rotation[:, : len(values)], copy=True)
    residuals = to_host(product_gram[size:, :size] @ rotation) - to_host(basis_gram[size:, :size] @ rotation) * values
    return RitzPairs(values, products[:, :size], rotation, residuals)


def compute_orthonormaliser(gram: Array) -> Array:
    """Given Y^T Y, return W such that Y W is orthonormal. W has fewer columns than Y if those are dependent."""
    xp = get_namespace(gram)
    scales = xp.clip(xp.linalg.diagonal(gram), min=1e-36) ** -0.5
    correlations = gram * scales * scales[:, None]
    whitening = invert_cholesky_factor(correlations)
    if whitening is None or not float(xp.max(xp.linalg.vector_norm(whitening, axis=1))) < _DEPENDENCE_TOLERANCE**-0.5:
        values, vectors = compute_eigenpairs(correlations)
        values = values[values > _DEPENDENCE_TOLERANCE * max(1, values[0] / 10)]
        whitening = vectors[:, : len(values)] / to_device_like(np.sqrt(values), vectors)
    return whitening * scales[:, None]
