"""Memory checks that refuse a job before it allocates."""

__lazy_modules__ = ["torch"]

from typing import Any

import psutil
import torch

from conceptfilter.errors import InputError


def is_cuda(device: Any) -> bool:
    """Tell whether `device`, the attribute of a numpy array or a torch tensor, is a CUDA device."""
    return getattr(device, "type", None) == "cuda"


def get_available_memory(device: Any = "cpu") -> int:
    """Return the bytes that can still be allocated on `device`, including those in torch's allocator cache."""
    if not is_cuda(device):
        return psutil.virtual_memory().available
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def require_memory(byte_count: int, purpose: str, remedy: str, device: Any = "cpu") -> None:
    if byte_count > (available := get_available_memory(device)):
        raise InputError(
            f"{purpose} needs {byte_count / 2**30:.1f} GiB of memory on {device}, "
            f"and {available / 2**30:.1f} GiB are available; {remedy}"
        )
