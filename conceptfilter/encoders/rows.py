"""Rows of tensors as the bytes that the cache stores."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def split_into_bytes[Job](jobs: Sequence[Job], results: Tensor) -> dict[Job, bytes]:
    rows = results.cpu().contiguous().view(torch.uint8).numpy()
    return {job: row.tobytes() for job, row in zip(jobs, rows, strict=True)}


def stack_bytes(rows: Sequence[bytes], dtype: type = np.float32) -> np.ndarray:
    return np.frombuffer(bytearray().join(rows), dtype).reshape(len(rows), -1)
