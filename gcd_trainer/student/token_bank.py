"""The token bank: the student's frozen blocks run once for a few views of each image."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from conceptfilter.images import View
from conceptfilter.runtime import copy_to_device, get_available_memory, get_local_world_size, log
from gcd_trainer.student.token_cache import TokenCache, expand_views
from gcd_trainer.student.views import ViewSource

_MEMORY_FRACTION = 0.6


class TokenBank(ViewSource):
    """Tokens by image and view index. They stay on the device if they fit, else each step reads them from `cache`."""

    def __init__(self, cache: TokenCache, images: Sequence[View], view_count: int) -> None:
        super().__init__(cache.clip, len(images), cache.token_count)
        self._cache = cache
        self._view_count = view_count
        self._buffers = dict[torch.dtype, Tensor]()
        self._views = expand_views(images[self.shard.strided_slice], view_count)
        device_count = torch.cuda.device_count() if self.device.type == "cuda" else 1
        available_bytes = get_available_memory(self.device) / math.ceil(get_local_world_size() / device_count)
        byte_count = len(self._views) * cache.view_bytes
        is_resident = byte_count <= _MEMORY_FRACTION * available_bytes
        log.info(
            f"Token bank: {len(self._views):,} views of {cache.token_count - 1} tokens in {8 * cache.dtype.itemsize} "
            f"bits; {byte_count / 1e9:.1f} GB, {'held in memory' if is_resident else 'read from disk'}."
        )
        self._bytes = self._read_bytes(self._views, self.device) if is_resident else None
        if not is_resident:
            for _ in cache.fetch(self._views):
                pass

    def gather(self, images: np.ndarray, views: np.ndarray, tokens: np.ndarray | None = None) -> Tensor:
        cache, source, slots = self._cache, self._bytes, images // self.shard.world_size * self._view_count + views
        if source is None:
            source = self._read_bytes([self._views[slot] for slot in slots], torch.device("cpu")).to(self.device)
            slots = np.arange(len(slots))
        if tokens is None:
            indices, source = slots, source.flatten(1)
        else:
            indices = (slots[:, None] * cache.token_count + tokens).ravel()
            source = source.flatten(0, 1)
        buffer = self._get_buffer(torch.uint8, (len(indices), source.shape[1]))
        values = torch.index_select(source, 0, copy_to_device(indices, self.device), out=buffer).view(cache.dtype)
        if values.dtype != cache.clip.encoder.dtype:
            values = self._get_buffer(cache.clip.encoder.dtype, values.shape).copy_(values)
        return values.view(len(slots), -1, cache.width)

    def _get_buffer(self, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """Reuse memory between steps: page faults on new memory cost more than the copy."""
        if dtype not in self._buffers or len(self._buffers[dtype]) < math.prod(shape):
            self._buffers[dtype] = torch.empty(math.prod(shape), dtype=dtype, device=self.device)
        return self._buffers[dtype][: math.prod(shape)].view(*shape)

    def _read_bytes(self, views: Sequence[View], device: torch.device) -> Tensor:
        """Return the stored bytes, shape (views, tokens, bytes of a token)."""
        positions = defaultdict(list)
        for position, view in enumerate(views):
            positions[view].append(position)
        stored = torch.empty((len(views), self._cache.view_bytes), dtype=torch.uint8, device=device)
        for view, content in self._cache.fetch(views):
            for position in positions[view]:
                stored[position] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        return stored.view(len(views), self._cache.token_count, -1)
