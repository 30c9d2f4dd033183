"""The interface between an image model and the decoding, batching and caching around it."""

from typing import Protocol

import torch
from torch import Tensor

from conceptfilter.images.preprocessing import ImagePreprocessor


class ImageEncoder(Protocol):
    """A frozen image model. It should load its network in `encode_pixels`, which a warm cache never calls."""

    device: torch.device
    dtype: torch.dtype
    preprocessor: ImagePreprocessor

    @property
    def image_cache_key(self) -> str:
        """Everything that an embedding depends on besides the view: weights, precision and preprocessing."""

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Map normalised pixels (images, 3, size, size), in `dtype` and on `device`, to unit float32 embeddings."""
