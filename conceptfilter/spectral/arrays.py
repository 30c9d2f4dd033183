"""The operations that differ between numpy and torch, so that the solvers have one code path for both."""

__lazy_modules__ = ["torch"]

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import array_api_compat
import numpy as np
import scipy.linalg
import torch
from threadpoolctl import ThreadpoolController

from conceptfilter.runtime.memory import is_cuda

type Array = Any

_MAX_THREADS = 8  # each thread holds one tile of similarities
_CPU_BLOCK_BYTES = 2**27
_MAX_GPU_BLOCK_BYTES = 2**29


def get_namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else array_api_compat.array_namespace(array)


def as_array(values: Any) -> Array:
    """Return memory maps and tensors without copying them. MPS tensors move to the CPU, as MPS lacks float64."""
    if not array_api_compat.is_torch_array(values):
        return values if isinstance(values, np.memmap) else np.asarray(values)
    return values.detach().cpu() if values.is_mps else values.detach()


def to_host(array: Array) -> np.ndarray:
    return np.asarray(array_api_compat.to_device(array, "cpu"))


def to_float64(array: Array) -> np.ndarray:
    xp = get_namespace(array)
    return to_host(xp.astype(array, xp.float64))


def to_device_like(values: np.ndarray, like: Array) -> Array:
    """Copy host `values` to the library and device of `like`, and to its dtype if they are floats."""
    dtype = like.dtype if values.dtype.kind == "f" else None
    return get_namespace(like).asarray(np.ascontiguousarray(values), dtype=dtype, device=like.device)


def create_empty(shape: tuple[int, ...], like: Array) -> Array:
    return get_namespace(like).empty(shape, dtype=like.dtype, device=like.device)


def create_zeros(shape: tuple[int, ...], like: Array) -> Array:
    return get_namespace(like).zeros(shape, dtype=like.dtype, device=like.device)


def draw_normal(rng: np.random.Generator, shape: tuple[int, int], like: Array) -> Array:
    """Draw standard normal float32 values on the device of `like`."""
    if isinstance(like, np.ndarray):
        return rng.standard_normal(shape, np.float32)
    generator = torch.Generator(like.device).manual_seed(int(rng.integers(2**62)))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=like.device)


def get_block_bytes(like: Array) -> int:
    """Return the size of one block of rows on the device of `like`. A solver holds about ten blocks at most."""
    if not is_cuda(like.device):
        return _CPU_BLOCK_BYTES
    return min(_MAX_GPU_BLOCK_BYTES, torch.cuda.get_device_properties(like.device).total_memory // 24)


def split_range(start: int, stop: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def map_slices[Result](function: Callable[[slice], Result], slices: Iterable[slice], like: Array) -> Iterator[Result]:
    """Map in order. numpy's element-wise loops use one core, so its slices run on as many threads as BLAS may use."""
    if not isinstance(like, np.ndarray):
        yield from map(function, slices)
        return
    blas_threads = max((library["num_threads"] for library in _get_blas().info()), default=_MAX_THREADS)
    thread_count = min(blas_threads, _MAX_THREADS)
    with _get_blas().limit(limits=blas_threads // thread_count), ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, slices)


@contextmanager
def use_float32_products(like: Array, precision: str = "ieee") -> Iterator[None]:
    """Override the caller's torch autocast and TF32 settings. `precision="tf32"` allows tensor cores."""
    if isinstance(like, np.ndarray):
        yield
        return
    backend = torch.backends.cuda.matmul
    previous, backend.fp32_precision = backend.fp32_precision, precision
    try:
        with torch.autocast(like.device.type, enabled=False):
            yield
    finally:
        backend.fp32_precision = previous


def compute_eigenpairs(symmetric: Array) -> tuple[np.ndarray, Array]:
    """Return the eigenvalues, descending and on the host, and the eigenvectors as columns. May overwrite its input."""
    if isinstance(symmetric, np.ndarray):
        with _limit_lapack_threads(len(symmetric)):
            values, vectors = scipy.linalg.eigh(symmetric.T, driver="evd", overwrite_a=True, check_finite=False)
    else:
        values, vectors = torch.linalg.eigh(symmetric)
    return to_float64(values)[::-1].clip(min=0), get_namespace(vectors).flip(vectors, axis=1)


def invert_cholesky_factor(gram: Array) -> Array | None:
    """Return the inverse of the upper triangular R with R^T R = `gram`, or None if that is not positive definite."""
    if isinstance(gram, np.ndarray):
        with _limit_lapack_threads(len(gram)):
            factor, status = scipy.linalg.lapack.spotrf(gram)
            return None if status else scipy.linalg.lapack.strtri(factor, overwrite_c=True)[0]
    factor, status = torch.linalg.cholesky_ex(gram, upper=True)
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    return None if status else torch.linalg.solve_triangular(factor, identity, upper=True)


def limit_to_one_blas_thread() -> AbstractContextManager[Any]:
    return _get_blas().limit(limits=1)


def _limit_lapack_threads(size: int) -> AbstractContextManager[Any]:
    """Solve small problems on one thread: scipy's BLAS workers would compete with numpy's, which busy-wait."""
    return limit_to_one_blas_thread() if size < 1200 else nullcontext()


@cache
def _get_blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
