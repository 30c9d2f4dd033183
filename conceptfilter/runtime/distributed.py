"""The processes that torchrun starts, coordinated through torch.distributed."""

__lazy_modules__ = ["conceptfilter.runtime.devices", "torch"]

import atexit
import logging
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from conceptfilter.errors import InputError
from conceptfilter.runtime.devices import choose_device
from conceptfilter.runtime.progress import log
from conceptfilter.runtime.shards import SINGLE_PROCESS, Shard

_TIMEOUT = timedelta(hours=24)  # a rank whose images are cached waits for the ranks that embed theirs


class DistributedShard(Shard):
    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()

    def all_reduce_sum(self, array: Any) -> Any:
        tensor = torch.as_tensor(array).contiguous()
        tensor = tensor.cuda() if dist.get_backend() == "nccl" and not tensor.is_cuda else tensor
        dist.all_reduce(tensor)
        return tensor.cpu().numpy() if isinstance(array, np.ndarray) else tensor

    def all_gather[Item](self, item: Item) -> list[Item]:
        items: list[Any] = [None] * self.world_size
        dist.all_gather_object(items, item)
        return items

    def broadcast_from_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = function()
            except (InputError, OSError) as error:  # the other ranks must raise the same error
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]


def join_process_group(device: str | None) -> Shard:
    """Join torchrun's processes or the caller's process group. Without either, torch is not imported."""
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ
    if not (is_launched or "torch" in sys.modules) or not dist.is_available():
        return SINGLE_PROCESS
    if is_launched and not dist.is_initialized():
        backend = "gloo"
        if choose_device(device).type == "cuda":
            if device not in (None, "cuda"):
                raise InputError(f"device={device!r} is invalid under torchrun; choose GPUs with CUDA_VISIBLE_DEVICES")
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            if get_local_world_size() <= torch.cuda.device_count():  # NCCL needs one GPU for each rank
                backend = "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, timeout=_TIMEOUT)
        atexit.register(dist.destroy_process_group)
    if not dist.is_initialized():
        return SINGLE_PROCESS
    if dist.get_rank():
        log.setLevel(logging.ERROR)
    return DistributedShard()


def get_local_world_size() -> int:
    """Count the processes that share this machine's memory and disk."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def all_gather_rows(shard: Shard, local_values: Tensor, rows: slice | Tensor, row_count: int) -> Tensor:
    """Combine each rank's `local_values`, at its `rows`, in one tensor. Gradients flow to the local rows only."""
    if shard.world_size == 1:
        return local_values
    combined = local_values.new_zeros((row_count, *local_values.shape[1:]))
    combined[rows] = local_values.detach()
    combined = shard.all_reduce_sum(combined)
    combined[rows] = local_values
    return combined
