"""What the open_clip and timm encoders share: the device, the precision, and loading on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from conceptfilter.encoders.int8 import quantise_frozen_blocks
from conceptfilter.encoders.vision_tower import get_pooled_output
from conceptfilter.encoders.weights import Weights, get_first_line
from conceptfilter.errors import InputError, is_out_of_memory
from conceptfilter.images.preprocessing import ImagePreprocessor
from conceptfilter.runtime.devices import get_fast_dtype, supports_fast_int8


class PretrainedEncoder:
    """A frozen network in the fastest precision of `device`."""

    def __init__(self, weights: Weights, preprocessor: ImagePreprocessor, device: torch.device) -> None:
        self.weights, self.preprocessor, self.device = weights, preprocessor, device
        self.dtype, self.use_int8 = get_fast_dtype(device), supports_fast_int8(device)

    @property
    def image_cache_key(self) -> str:
        return f"{self.weights.fingerprint} {self.dtype}{' int8' * self.use_int8} {self.preprocessor.cache_key}"

    @cached_property
    def network(self) -> Any:
        return self.weights.load().to(self.device, self.dtype)

    @cached_property
    def visual(self) -> Any:
        """The image tower, quantised if `use_int8`."""
        visual = getattr(self.network, "visual", self.network)
        if self.use_int8:
            quantise_frozen_blocks(visual)
        return visual

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        with self.reject_on_failure():
            return normalise_embeddings(get_pooled_output(self.visual(pixels)))

    def adopt_network(self, network: Any) -> None:
        """Take over a result of `weights.load()` that its caller no longer needs, which saves loading another."""
        if "network" not in vars(self):
            self.network = network.requires_grad_(False).to(self.device, self.dtype)

    def unload(self) -> None:
        """Free the network's memory until its next use."""
        for attribute in ("network", "visual"):
            vars(self).pop(attribute, None)

    @contextmanager
    def reject_on_failure(self) -> Iterator[None]:
        """Report an exception of the network as an unsupported model."""
        try:
            yield
        except (RuntimeError, TypeError, AttributeError, AssertionError, IndexError, KeyError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"the model {self.weights.name} is not supported: {get_first_line(error)}") from error


def normalise_embeddings(embeddings: Tensor) -> Tensor:
    return F.normalize(embeddings.float(), dim=-1)
