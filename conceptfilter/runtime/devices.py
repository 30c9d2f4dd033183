"""The choice of device and precision."""

import os

import numpy as np
import torch
from torch import distributed as dist

from conceptfilter.errors import InputError


def choose_device(name: str | None = None) -> torch.device:
    """Default to the accelerator if there is one. Under torchrun that excludes MPS, whose tensors gloo cannot send."""
    is_distributed = "TORCHELASTIC_RUN_ID" in os.environ or (dist.is_available() and dist.is_initialized())
    if name is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return (
            accelerator if accelerator and not (is_distributed and accelerator.type == "mps") else torch.device("cpu")
        )
    if is_distributed and name.startswith("mps"):
        raise InputError("device='mps' does not work under torchrun; use device='cpu', or a single process")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"the device {name!r} is not available on this computer") from error


def get_fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the hardware supports it natively. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return torch.bfloat16 if native and not _is_float32_requested() else torch.float32


def supports_fast_int8(device: torch.device) -> bool:
    """Return True on x86 with AVX2, except with AMX, whose bfloat16 products should be about as fast."""
    features = torch.cpu.get_capabilities()
    has_kernels = device.type == "cpu" and torch.backends.mkldnn.is_available() and bool(features.get("avx2"))
    return has_kernels and not features.get("amx_bf16") and not _is_float32_requested()


def _is_float32_requested() -> bool:
    return os.environ.get("CONCEPTFILTER_FLOAT32") == "1"


def copy_to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy `values` to `device`. On CUDA they are pinned first, which makes the copy asynchronous."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def move_for_selection(embeddings: np.ndarray, device: torch.device) -> np.ndarray | torch.Tensor:
    """Move embeddings to where the selector runs fastest: a CUDA device, or else numpy."""
    return torch.tensor(embeddings, device=device) if device.type == "cuda" else embeddings
