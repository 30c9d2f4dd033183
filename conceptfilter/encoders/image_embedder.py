"""Decoding, batching and caching around any `ImageEncoder`."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conceptfilter.encoders.protocol import ImageEncoder
from conceptfilter.encoders.rows import split_into_bytes, stack_bytes
from conceptfilter.errors import InputError, is_out_of_memory
from conceptfilter.images import ImageSource, View, create_unaugmented_views
from conceptfilter.images.views import render_shared_views
from conceptfilter.runtime import SINGLE_PROCESS, CacheStore, Shard, copy_to_device, create_progress_bar, log

type BatchFunction = Callable[[Sequence[View], Tensor], Tensor]  # from views and their pixels to one row for each


@dataclass(frozen=True)
class EmbeddedImages:
    """Row i of `embeddings` and `views` belongs to input `rows[i]`. `skipped` maps the other paths to their errors."""

    embeddings: np.ndarray
    views: list[View]
    rows: list[int]
    skipped: dict[str, str]


class ImageEmbedder[Encoder: ImageEncoder]:
    """Runs `encoder` on the views that are not cached. With `shard`, each process encodes a part and gets all."""

    def __init__(self, encoder: Encoder, shard: Shard = SINGLE_PROCESS) -> None:
        self.encoder, self.shard = encoder, shard
        # On a CPU, larger batches exceed the allocator's reusable blocks and run slower.
        self.batch_size = 4 if encoder.device.type == "cpu" else 128
        self._store = CacheStore("embeddings")
        statistics = np.array([encoder.preprocessor.mean, encoder.preprocessor.std], np.float32)
        self._mean, self._std = copy_to_device(statistics, encoder.device)

    def embed_images(self, paths: Sequence[ImageSource | str]) -> EmbeddedImages:
        """Embed the readable images, and warn about the others."""
        sources = [Path(path) if isinstance(path, str) else path for path in paths]
        return self.embed_views(create_unaugmented_views(sources, self.shard))

    def embed_views(
        self,
        views: Sequence[View],
        function: BatchFunction | None = None,
        key_suffix: str = "",
        companions: Sequence[ImageEmbedder[Any]] = (),
    ) -> EmbeddedImages:
        """Embed the readable views, and warn about the others.

        `function` replaces the encoder's own. If it gives other float32 vectors, `key_suffix` must identify it.
        `companions` fill their own caches from the same decoded images.
        """
        errors: dict[str, str] = {}
        encode = function or self._apply_encoder
        results = self._store.fetch_sharded(
            self.encoder.image_cache_key + key_suffix,
            views,
            lambda missing: self.encode_views(missing, encode, "Embedding images", errors, companions),
            self.shard,
        )
        errors = {digest: error for part in self.shard.all_gather(errors) for digest, error in part.items()}
        rows = [row for row, view in enumerate(views) if view in results]
        skipped = {str(view.source): errors[view.digest] for view in views if view not in results}
        for path, reason in skipped.items():
            log.warning(f"Skipped {path}: {reason}")
        if not rows:
            raise InputError(f"none of the {len(views):,} images could be read")
        if skipped:
            log.warning(f"Skipped {len(skipped):,} of {len(views):,} images.")
        readable = [views[row] for row in rows]
        return EmbeddedImages(stack_bytes([results[view] for view in readable]), readable, rows, skipped)

    def find_uncached_views(self, views: Sequence[View]) -> set[View]:
        return self._store.find_missing(self.encoder.image_cache_key, views)

    def measure_rate(self) -> float:
        """Return the images a second of the second of two batches, without decoding."""
        squares = [np.zeros((self.encoder.preprocessor.size,) * 2 + (3,), np.uint8)] * self.batch_size
        for _ in range(2):
            start = time.perf_counter()
            self._encode_squares([View("", 0, Path())] * len(squares), squares, self._apply_encoder).cpu()
        return len(squares) / (time.perf_counter() - start)

    def encode_views(
        self,
        views: Sequence[View],
        function: BatchFunction,
        description: str,
        errors: dict[str, str],
        companions: Sequence[ImageEmbedder[Any]] = (),
    ) -> Iterator[dict[View, bytes]]:
        """Apply `function` to the views' pixels and yield cache entries. For `errors`, see `render_views`."""
        side = self.encoder.preprocessor.decoding_side
        companions = [other for other in companions if other.encoder.preprocessor.decoding_side == side]
        uncached = {other: missing for other in companions if (missing := other.find_uncached_views(views))}
        rendered = render_shared_views(views, [each.encoder.preprocessor for each in (self, *uncached)], errors)
        pending: list[tuple[Sequence[View], Tensor]] = []
        with create_progress_bar(description, len(views), "images") as bar:
            for batch in batched(rendered, self.batch_size, strict=False):
                for index, (other, missing) in enumerate(uncached.items(), start=1):
                    other._store_embeddings({view: squares[index] for view, squares in batch if view in missing})
                batch_views, own_squares = zip(*((view, squares[0]) for view, squares in batch), strict=True)
                # Queue this batch before yielding the previous one, so that a GPU works while the caller stores that.
                finished = [split_into_bytes(*entry) for entry in pending]
                pending = [(batch_views, self._encode_squares(batch_views, own_squares, function))]
                yield from finished
                bar.update(len(batch))
            yield from (split_into_bytes(*entry) for entry in pending)

    def _apply_encoder(self, _: Sequence[View], pixels: Tensor) -> Tensor:
        return self.encoder.encode_pixels(pixels)

    def _store_embeddings(self, squares: dict[View, np.ndarray]) -> None:
        if views := list(squares):
            embeddings = self._encode_squares(views, list(squares.values()), self._apply_encoder)
            self._store.put(self.encoder.image_cache_key, split_into_bytes(views, embeddings))

    def _encode_squares(self, views: Sequence[View], squares: Sequence[np.ndarray], function: BatchFunction) -> Tensor:
        """Apply `function` to at most `batch_size` views at a time, halving that whenever memory runs out."""
        pixels = self.to_pixels(squares).to(self.encoder.dtype)
        while True:
            try:
                parts = zip(batched(views, self.batch_size, strict=False), pixels.split(self.batch_size), strict=True)
                return torch.cat([function(*part) for part in parts])
            except RuntimeError as error:
                if self.batch_size == 1 or not is_out_of_memory(error):
                    raise
            self.batch_size //= 2
            log.info(f"Out of memory; continuing with batches of {self.batch_size} images.")

    def to_pixels(self, squares: Sequence[np.ndarray]) -> Tensor:
        """Return normalised float32 pixels of shape (images, 3, size, size), on the encoder's device."""
        pixels = copy_to_device(np.stack(squares), self.encoder.device) / 255
        return ((pixels - self._mean) / self._std).permute(0, 3, 1, 2)
