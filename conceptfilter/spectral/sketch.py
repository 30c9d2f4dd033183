"""An initial basis for the leading left singular vectors of X, computed from a narrow CountSketch of X.

The columns of X are sorted by variance and have random signs. Summing the low-variance ones barely moves the
leading vectors and preserves the total variance, so the sketch also reveals the rank.
"""

from bisect import bisect_left
from itertools import cycle, islice

import numpy as np

from conceptfilter.runtime.memory import is_cuda, require_memory
from conceptfilter.spectral.arrays import Array, get_namespace, to_device_like, to_host
from conceptfilter.spectral.blocks import RowBlocks
from conceptfilter.spectral.ritz import add_oversampling, compute_orthonormaliser
from conceptfilter.spectral.spectrum import count_to_cumulative_threshold

_MAX_DIRECT_SIZE = 2400  # a dense eigensolver is cubic in the size, and beyond this slower than iterating
_COARSE_WIDTH = 1600
_SKETCH_TOLERANCE = 2e-3  # per component and relative to the last eigenvalue; leaves a residual of about 0.025
_MAX_GRAM_SIZE = 10_000  # 400 MB
_CHEBYSHEV_ROOTS = (0.8, 0.3)  # as fractions of the smallest eigenvalue in the basis
_GPU_STEP_COUNT = 4


def compute_initial_basis(matrix: RowBlocks, variances: np.ndarray, target: float) -> RowBlocks:
    """Return vectors, one row for each image, that nearly span the eigenvectors whose eigenvalues sum to `target`."""
    # The leading eigenvalues sum to at least as much as the leading variances, so this bounds the rank.
    max_rank = count_to_cumulative_threshold(variances, target)
    if is_cuda(matrix.like.device) and 2 * max_rank < min(*matrix.shape, _MAX_GRAM_SIZE):
        return _iterate_from_leading_columns(matrix, variances, target, max_rank)
    width = 3 * max_rank + 128
    if width <= _MAX_DIRECT_SIZE:
        # A wider sketch makes a second pass less likely, which pays in proportion to the cost of a pass.
        affordable_width = min(int(np.sqrt(0.4 * max_rank * matrix.shape[1])), _MAX_DIRECT_SIZE)
        return _solve_directly(matrix, variances, target, max(width, affordable_width))[0]
    if min(matrix.shape) <= _MAX_DIRECT_SIZE:
        return _solve_directly(matrix, variances, target, 2 * width)[0]
    return _iterate_from_coarse_solution(matrix, variances, target)


def _solve_directly(
    matrix: RowBlocks, variances: np.ndarray, target: float, width: int
) -> tuple[RowBlocks, np.ndarray]:
    """Return the basis and eigenvalues of a sketch of `width` columns, or a wider one if the rank is near `width`."""
    while True:
        sketch = _create_sketch(matrix, variances, width)
        byte_count = 12 * min(sketch.shape) * sketch.shape[1]
        require_memory(byte_count, f"a sketch of {sketch.shape[1]:,} columns", "decrease beta_e", matrix.like.device)
        values, vectors = sketch.decompose(
            lambda values: add_oversampling(count_to_cumulative_threshold(values, target))
        )
        if sketch is matrix or width >= 1.4 * len(values):
            return sketch.matmul(vectors / to_device_like(np.sqrt(values), vectors)), values
        width = 2 * len(values)


def _iterate_from_coarse_solution(matrix: RowBlocks, variances: np.ndarray, target: float) -> RowBlocks:
    basis, values = _solve_directly(matrix, variances, target, _COARSE_WIDTH)
    rank = count_to_cumulative_threshold(values, target)
    widths = range(2 * len(values), _get_max_width(matrix))
    if not widths or matrix.shape[0] < widths.start:
        return basis
    sketch = _create_sketch(matrix, variances, _choose_width(variances, widths, rank * values[rank - 1] ** 2))
    # Limit the iteration to about half of the cost of the Gram matrix.
    step_count = min(max(max(sketch.shape) // (4 * len(values)), 2), 6)
    if sketch.is_wide:
        return matrix.partition_like(_iterate(sketch.compute_gram(), basis.to_dense(), step_count))
    start = sketch.sum_blocks(block.T @ vectors for block, vectors in zip(sketch, basis, strict=True))
    return sketch.matmul(_iterate(sketch.compute_gram(), _orthonormalise(start), step_count))


def _iterate_from_leading_columns(matrix: RowBlocks, variances: np.ndarray, target: float, max_rank: int) -> RowBlocks:
    """Avoid the dense eigensolver, which on a GPU is far slower than the matrix products that replace it."""
    sketch = _create_sketch(matrix, variances, _get_max_width(matrix))
    gram = sketch.compute_gram("tf32")
    size = min(add_oversampling(max_rank), len(gram))
    vectors = sketch.to_dense()[:, :size] if sketch.is_wide else gram[:, :size]
    for _ in range(2):
        # Orthonormalising in column order sorts the vectors roughly by eigenvalue, which tightens the rank's bound.
        vectors = _orthonormalise(vectors)
        product = gram @ vectors
        size = add_oversampling(count_to_cumulative_threshold(_compute_rayleigh_quotients(vectors, product), target))
        vectors = product[:, :size]
    vectors = _iterate(gram, _orthonormalise(vectors), _GPU_STEP_COUNT)
    return matrix.partition_like(vectors) if sketch.is_wide else sketch.matmul(vectors)


def _get_max_width(matrix: RowBlocks) -> int:
    return min(max(_MAX_GRAM_SIZE, _MAX_GRAM_SIZE**2 // matrix.shape[0]), matrix.shape[1])


def _choose_width(variances: np.ndarray, widths: range, scale: float) -> int:
    """Return the first of `widths` whose sketch variance is at most `_SKETCH_TOLERANCE * scale`."""
    return widths.start + bisect_left(
        widths, True, key=lambda width: _estimate_sketch_variance(variances, width).min() <= _SKETCH_TOLERANCE * scale
    )


def _create_sketch(matrix: RowBlocks, variances: np.ndarray, width: int) -> RowBlocks:
    if width >= matrix.shape[1]:
        return matrix
    return matrix.apply_count_sketch(width, int(_estimate_sketch_variance(variances, width).argmin()))


def _estimate_sketch_variance(variances: np.ndarray, width: int) -> np.ndarray:
    """Sum the products of the variances that would share a column, for each number of unsketched columns."""
    tail_sums = np.cumsum(variances[::-1])[::-1]
    return tail_sums[width] * (2 * tail_sums[:width] - tail_sums[width]) / np.arange(width, 0, -1)


def _iterate(gram: Array, vectors: Array, step_count: int) -> Array:
    """Apply a Chebyshev filter to orthonormal near-eigenvectors, damping the eigenvalues below their own."""
    for step, root in enumerate(islice(cycle(_CHEBYSHEV_ROOTS), step_count)):
        vectors = _orthonormalise(vectors) if step else vectors
        product = gram @ vectors
        product -= root * float(np.percentile(_compute_rayleigh_quotients(vectors, product), 1)) * vectors
        vectors = product
    return vectors


def _compute_rayleigh_quotients(vectors: Array, product: Array) -> np.ndarray:
    return to_host(get_namespace(vectors).sum(product * vectors, axis=0))


def _orthonormalise(vectors: Array) -> Array:
    return vectors @ compute_orthonormaliser(vectors.T @ vectors)
