"""The environment of a job: cache, devices, memory, processes and progress output."""

__lazy_modules__ = ["conceptfilter.runtime.cache", "conceptfilter.runtime.devices", "conceptfilter.runtime.distributed"]

from conceptfilter.runtime.cache import CacheStore, compute_file_digest
from conceptfilter.runtime.devices import copy_to_device, move_for_selection
from conceptfilter.runtime.distributed import all_gather_rows, get_local_world_size, join_process_group
from conceptfilter.runtime.memory import get_available_memory
from conceptfilter.runtime.progress import create_progress_bar, log
from conceptfilter.runtime.shards import SINGLE_PROCESS, Shard

__all__ = [
    "SINGLE_PROCESS",
    "CacheStore",
    "Shard",
    "all_gather_rows",
    "compute_file_digest",
    "copy_to_device",
    "create_progress_bar",
    "get_available_memory",
    "get_local_world_size",
    "join_process_group",
    "log",
    "move_for_selection",
]
