"""The outputs of the student's frozen blocks in the disk cache, and how much of them fits."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from conceptfilter import InputError
from conceptfilter.clip import Clip
from conceptfilter.encoders import split_into_bytes
from conceptfilter.images import View
from conceptfilter.runtime import CacheStore, get_local_world_size
from gcd_trainer.settings import BankPlan, ViewSettings
from gcd_trainer.student.views import require_readable

_DISK_FRACTION = 0.5
_MAX_OTHER_RUNS_BYTES = 20 * 10**9


def get_available_disk_bytes() -> int:
    store = CacheStore("tokens")
    return int(_DISK_FRACTION * (shutil.disk_usage(store.path.parent).free + store.get_size()))


def plan_token_bank(image_count: int, token_shape: tuple[int, int], settings: ViewSettings) -> BankPlan:
    """Return the most precise storage that `settings` allow and that fits on the disk."""
    all_tokens = token_shape[0] - 1
    width = token_shape[1]
    available_bytes = get_available_disk_bytes()
    for tokens, bits in ((all_tokens, 16), (all_tokens, 8), (64, 8)):
        plan = BankPlan(min(settings.stored_tokens or tokens, all_tokens), settings.stored_bits or bits)
        if (byte_count := image_count * settings.view_count * plan.count_view_bytes(width)) <= available_bytes:
            return plan
    raise InputError(
        f"the token bank needs {byte_count / 1e9:.1f} GB, and half of the free disk space is "
        f"{available_bytes / 1e9:.1f} GB; move CONCEPTFILTER_CACHE to a larger disk, or set fresh_views=true"
    )


class TokenCache:
    """The frozen tokens of views, stored as `plan` says."""

    def __init__(self, clip: Clip, token_shape: tuple[int, int], plan: BankPlan) -> None:
        self.clip, self.token_count, self.width = clip, 1 + plan.tokens, token_shape[1]
        self.dtype = torch.bfloat16 if plan.bits == 16 else torch.float8_e4m3fn
        self.view_bytes = plan.count_view_bytes(self.width)
        self._store = CacheStore("tokens")
        self._key_prefix = f"{clip.encoder.image_cache_key} {plan.cache_key}"
        # The raw and the normalised class token, and the same random patches of every view.
        patches = 2 + np.random.RandomState(0).permutation(token_shape[0] - 2)
        self._stored_tokens = np.sort([0, 1, *patches[: plan.tokens - 1]])

    def evict_entries(self, images: Sequence[View], view_count: int) -> None:
        """Delete other runs' tokens until this machine's part of the views of `images` fits."""
        views = expand_views(images, view_count)
        byte_count = len(views) * self.view_bytes * get_local_world_size() // self.clip.shard.world_size
        self._store.evict(min(_MAX_OTHER_RUNS_BYTES, get_available_disk_bytes() - byte_count), self._key_prefix, views)

    def embed_and_store(self, views: Sequence[View], pixels: Tensor) -> Tensor:
        """Return the frozen model's embeddings and store the tokens: one pass if the teacher is the same model."""
        tokens = self.clip.encoder.encode_frozen_blocks(pixels)
        self._store.put(self._key_prefix, split_into_bytes(views, self._compress(tokens)))
        return self.clip.encoder.encode_last_block(tokens)

    def fetch(self, views: Sequence[View]) -> Iterator[tuple[View, bytes]]:
        def encode(_: Sequence[View], pixels: Tensor) -> Tensor:
            return self._compress(self.clip.encoder.encode_frozen_blocks(pixels))

        def compute(missing: list[View]) -> Iterator[dict[View, bytes]]:
            errors: dict[str, str] = {}
            yield from self.clip.images.encode_views(missing, encode, "Building the token bank", errors)
            require_readable(missing, errors)

        return self._store.fetch(self._key_prefix, views, compute)

    def _compress(self, tokens: Tensor) -> Tensor:
        limit = torch.finfo(self.dtype).max
        return tokens[:, self._stored_tokens].bfloat16().clamp(-limit, limit).to(self.dtype)


def open_token_cache(
    clip: Clip, token_shape: tuple[int, int] | None, plan: BankPlan | None, images: Sequence[View], view_count: int
) -> TokenCache | None:
    """Return a cache with room for the views of `images`, or None if the student takes pixels at every step."""
    if plan is None or token_shape is None:
        return None
    cache = TokenCache(clip, token_shape, plan)
    cache.evict_entries(images, view_count)
    return cache


def expand_views(images: Sequence[View], view_count: int) -> list[View]:
    return [replace(image, index=index) for image in images for index in range(view_count)]
