"""The student's inputs: the interface, and views that are augmented at every step as in the paper."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from conceptfilter import InputError
from conceptfilter.clip import Clip
from conceptfilter.images import View, render_views
from conceptfilter.runtime import all_gather_rows


class ViewSource(ABC):
    """Gives `token_count` frozen tokens of a view, or pixels if that is None. A rank has only its own images."""

    def __init__(self, clip: Clip, image_count: int, token_count: int | None) -> None:
        self.device, self.shard = clip.encoder.device, clip.shard
        self.image_count, self.token_count = image_count, token_count

    @abstractmethod
    def gather(self, images: np.ndarray, views: np.ndarray, tokens: np.ndarray | None = None) -> Tensor:
        """Return view `views[i]` of each `images[i]`, or only its `tokens[i]`. The next call may overwrite it."""

    @torch.no_grad()
    def map_unaugmented(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to batches of unaugmented views, and return one row for each image."""
        batch_size = 64 if self.token_count is None else 1024 if self.device.type == "cuda" else 256
        local_images = np.arange(self.image_count)[self.shard.strided_slice]
        batches = np.split(local_images, range(batch_size, len(local_images), batch_size))
        results = torch.cat([function(self.gather(images, np.zeros_like(images))) for images in batches])
        return all_gather_rows(self.shard, results, self.shard.strided_slice, self.image_count)


class OnlineAugmentedViews(ViewSource):
    def __init__(self, clip: Clip, images: Sequence[View], token_shape: tuple[int, int] | None) -> None:
        super().__init__(clip, len(images), token_shape[0] if token_shape else None)
        self._clip, self._images = clip, images

    def gather(self, images: np.ndarray, views: np.ndarray, tokens: np.ndarray | None = None) -> Tensor:
        clip, errors = self._clip, dict[str, str]()
        requested = [replace(self._images[image], index=int(view)) for image, view in zip(images, views, strict=True)]
        squares = dict(render_views(sorted(requested, key=lambda view: view.digest), clip.encoder.preprocessor, errors))
        require_readable(requested, errors)
        batches = clip.images.to_pixels([squares[view] for view in requested]).split(clip.images.batch_size)
        inputs = torch.cat([compute_student_input(clip, pixels, self.token_count is not None) for pixels in batches])
        return inputs if tokens is None else inputs[torch.arange(len(tokens))[:, None], torch.from_numpy(tokens)]


def compute_student_input(clip: Clip, pixels: Tensor, takes_tokens: bool) -> Tensor:
    """If the student `takes_tokens`, run the frozen blocks and round as the token bank does."""
    return clip.encoder.encode_frozen_blocks(pixels).bfloat16() if takes_tokens else pixels


def require_readable(views: Sequence[View], errors: dict[str, str]) -> None:
    if failed := [view for view in views if view.digest in errors]:
        raise InputError(f"{failed[0].source} was readable earlier in this run, but now: {errors[failed[0].digest]}")
