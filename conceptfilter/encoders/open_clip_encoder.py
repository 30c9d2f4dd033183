"""An open_clip model as an `ImageEncoder`, with its text tower."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import open_clip
import torch
from torch import Tensor

from conceptfilter.defaults import Resize
from conceptfilter.encoders.pretrained import PretrainedEncoder, normalise_embeddings
from conceptfilter.encoders.text_tower import encode_tokens
from conceptfilter.encoders.vision_tower import compute_frozen_tokens, create_last_stage, get_frozen_shape
from conceptfilter.encoders.weights import find_weights
from conceptfilter.errors import InputError
from conceptfilter.images.preprocessing import ImagePreprocessor, create_square_preprocessor
from conceptfilter.runtime.devices import choose_device

_RESIZE_MODES: dict[str, Resize] = {"shortest": "crop", "longest": "pad", "squash": "squash"}


class OpenClipEncoder(PretrainedEncoder):
    """Both towers of an open_clip model."""

    def __init__(self, name: str, resize: Resize | None = None, device: str | None = None) -> None:
        chosen_device, weights = choose_device(device), find_weights(name)
        if "vision_cfg" not in weights.config["model_cfg"]:
            raise InputError(f"the model {name} has no image tower")
        super().__init__(weights, create_preprocessor(weights.config, resize, weights.image_size), chosen_device)

    @property
    def has_causal_text_tower(self) -> bool:
        """Any other text tower must process the padding of each prompt, which makes it about 50 times slower."""
        return not self.weights.config["model_cfg"].get("text_cfg", {}).get("no_causal_mask")

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        if get_frozen_shape(self.visual):
            return self.encode_last_block(self.encode_frozen_blocks(pixels))
        return super().encode_pixels(pixels)

    def encode_frozen_blocks(self, pixels: Tensor) -> Tensor:
        return compute_frozen_tokens(self.visual, pixels.to(self.dtype))

    def encode_last_block(self, frozen_tokens: Tensor) -> Tensor:
        return normalise_embeddings(create_last_stage(self.visual)(frozen_tokens))

    def encode_token_ids(self, token_ids: np.ndarray) -> Tensor:
        return normalise_embeddings(encode_tokens(self.network, token_ids, self.device))

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Return int32 token ids of shape (texts, context length). A text that would be truncated is an error."""
        token_ids = self._tokenizer(texts)
        # Tokenizers truncate silently. A text is too long if it fills the context and another word changes nothing.
        for row in (token_ids[:, -1] != self._tokenizer([""])[0, -1]).nonzero().flatten().tolist():
            if torch.equal(token_ids[row], self._tokenizer([f"{texts[row]} x"])[0]):
                raise InputError(f"too long for the model's {token_ids.shape[1]} tokens: {texts[row][:100]!r}...")
        return token_ids.int()

    @cached_property
    def _tokenizer(self) -> Any:
        return self.weights.load_tokenizer()


def create_preprocessor(config: dict[str, Any], resize: Resize | None, size: int | None = None) -> ImagePreprocessor:
    """Follow the preprocessing in an open_clip `config`, except for `resize` and `size` if they are given."""
    settings = config["preprocess_cfg"]
    size = size or config["model_cfg"]["vision_cfg"].get("image_size", 224)
    statistics = {
        "mean": settings.get("mean") or open_clip.OPENAI_DATASET_MEAN,
        "std": settings.get("std") or open_clip.OPENAI_DATASET_STD,
    }
    resize = resize or _RESIZE_MODES[settings.get("resize_mode", "shortest")]
    return create_square_preprocessor(size, resize, settings | statistics)
