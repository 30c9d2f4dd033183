"""A `.npy` file and its sidecar."""

import hashlib
import io
from collections.abc import Buffer, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from conceptfilter.errors import InputError
from conceptfilter.io.matrices import read_matrix
from conceptfilter.io.outputs import open_atomic, require_suffix
from conceptfilter.io.sidecars import ImageRows, Sidecar, encode_sidecar, get_sidecar_path, read_sidecar, write_sidecar
from conceptfilter.names import is_image_name
from conceptfilter.spectral.arrays import split_range, to_host


def save_matrix(path: Path, matrix: Any, sidecar: Sidecar) -> None:
    require_suffix(path, ".npy")
    with open_atomic(path, durable=False) as file:
        file.writelines(encode_matrix(matrix))
        file.flush()
        write_sidecar(path, file, encode_matrix_sidecar(np.load(file.name, mmap_mode="r"), sidecar))


def encode_matrix(matrix: Any) -> Iterator[Buffer]:
    """Yield a float32 `.npy` file in blocks, so the matrix need not fit in memory."""
    fields = {"descr": "<f4", "fortran_order": False, "shape": tuple(matrix.shape)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
    yield header.getvalue()
    for rows in split_range(0, len(matrix), 2**24 // matrix.shape[1]):
        yield np.ascontiguousarray(to_host(matrix[rows]), "<f4").data


def encode_matrix_sidecar(matrix: np.ndarray, sidecar: Sidecar) -> bytes:
    return encode_sidecar(replace(sidecar, fingerprint=_compute_fingerprint(matrix)))


def load_matrix(path: Path, kind: str, encoding: str) -> tuple[np.ndarray, Sidecar]:
    matrix, header, row_names = read_matrix(path, encoding)
    sidecar = read_sidecar(path, kind)
    if sidecar.fingerprint not in (None, _compute_fingerprint(matrix)):
        raise InputError(
            f"{get_sidecar_path(path)} belongs to another matrix than {path.name}: "
            "compute both again, or delete it and name the concepts with --concepts"
        )
    are_images = row_names and (kind == "image embeddings" or is_image_name(row_names[0]))
    if row_names and are_images and sidecar.rows is None:
        sidecar = replace(sidecar, rows=ImageRows(row_names, labelled=[], skipped={}))
    concepts = {"similarities": header, "text embeddings": row_names}.get(kind)
    return matrix, replace(sidecar, concepts=concepts) if concepts else sidecar


def _compute_fingerprint(matrix: np.ndarray) -> str:
    """Hash the shape, the first column and 32 rows, which is fast at any size and detects any reordering.

    Values are hashed as float16, so a matrix that is converted to float16 keeps its sidecar.
    """
    parts = (matrix[:, 0], matrix[:: -(-len(matrix) // 32)])
    with np.errstate(over="ignore"):
        content = b"".join(part.astype("<f4").astype("<f2").tobytes() for part in parts)
    return hashlib.sha256(repr(matrix.shape).encode() + content).hexdigest()
