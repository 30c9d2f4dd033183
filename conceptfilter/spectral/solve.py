"""The exact solver, and the choice between it and the randomized one."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from conceptfilter.defaults import Scale, Solver
from conceptfilter.errors import InputError
from conceptfilter.runtime.memory import get_available_memory, require_memory
from conceptfilter.runtime.shards import Shard
from conceptfilter.spectral.convergence import ConvergenceStatus
from conceptfilter.spectral.randomized import iterate_subspace
from conceptfilter.spectral.softmax import Softmax
from conceptfilter.spectral.spectrum import Spectrum, count_to_cumulative_threshold

_SMALL_VALUE_COUNT = 250_000  # `full` solves this many in milliseconds
_MAX_FLOAT32_BETA_E = 0.9999  # a larger beta_e needs eigenvalues that float32 cannot resolve
_MAX_EARLY_FALLBACK_SIZE = 10_000  # a larger dense eigenproblem costs more than many further iterations
_ITERATIONS_BEFORE_FALLBACK = 6
_MAX_ITERATIONS = 30


def compute_spectrum(
    create_softmax: Callable[[bool], Softmax],
    shape: tuple[int, int],
    device: Any,
    solver: Solver,
    beta_e: float,
    beta_c: float,
    rng: np.random.Generator,
    shard: Shard,
) -> tuple[Spectrum, Scale]:
    """Return the spectrum up to `beta_e`, and the scale of the similarities. `create_softmax` takes `use_float64`."""
    byte_count = _estimate_full_solver_bytes(*shape)
    allows_full = solver == "auto" and byte_count <= min(shard.all_gather(get_available_memory(device)))
    prefers_full = shape[0] * shape[1] <= _SMALL_VALUE_COUNT or beta_e > _MAX_FLOAT32_BETA_E
    if solver != "full" and not (allows_full and prefers_full):
        softmax = create_softmax(False)
        falls_back_early = allows_full and min(shape) <= _MAX_EARLY_FALLBACK_SIZE
        iteration_count = _ITERATIONS_BEFORE_FALLBACK if falls_back_early else _MAX_ITERATIONS
        for spectrum, status in islice(iterate_subspace(softmax, beta_e, beta_c, rng), iteration_count):
            if status is ConvergenceStatus.TIED and falls_back_early:
                break
            if status in (ConvergenceStatus.CONVERGED, ConvergenceStatus.TIED):
                return spectrum, softmax.scale
        if not allows_full:
            raise InputError(
                f"solver='randomized' did not converge in {iteration_count} iterations "
                f"(residual={spectrum.residual:.2g}, beta_e={beta_e}); decrease beta_e or set solver='full'"
            )
    purpose = f"solver='full' on {shape[0]:,} x {shape[1]:,}"
    require_memory(byte_count, purpose, "set solver='randomized' or 'auto'", device)
    softmax = create_softmax(True)
    return _solve_exactly(softmax, beta_e), softmax.scale


def _solve_exactly(softmax: Softmax, beta_e: float) -> Spectrum:
    columns, target = np.arange(softmax.shape[1]), beta_e * softmax.variances.sum()
    matrix = softmax.centre_columns(columns)
    values, vectors = matrix.decompose(lambda values: count_to_cumulative_threshold(values, target))
    return Spectrum(values, vectors, columns, softmax.variances, "full")


def _estimate_full_solver_bytes(image_count: int, concept_count: int) -> int:
    """Count the Gram matrix with LAPACK's workspace and, if it is N x N, the data both in blocks and dense."""
    data_values = 2 * image_count * concept_count if image_count < concept_count else 0
    return 8 * (3 * min(image_count, concept_count) ** 2 + data_values)
