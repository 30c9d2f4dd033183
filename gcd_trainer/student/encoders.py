"""The trainable parts of the student's CLIP."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conceptfilter.encoders import (
    OpenClipEncoder,
    create_last_stage,
    encode_tokens,
    get_frozen_shape,
    get_pooled_output,
    has_pooling_head,
    unfreeze_last_block,
)
from gcd_trainer.settings import ModelSettings


class TrainableTowers:
    """A float32 copy of `encoder`. `image_tower` takes frozen tokens of `token_shape`, or pixels if that is None."""

    def __init__(self, encoder: OpenClipEncoder, settings: ModelSettings) -> None:
        network = encoder.weights.load()
        visual, self.device, self.dtype = network.visual, encoder.device, encoder.dtype
        self.trains_pooling_head = has_pooling_head(visual) and settings.train_pooling_head
        if self.trains_pooling_head:
            visual.trunk.attn_pool.requires_grad_(True)
            self.token_shape = get_frozen_shape(visual)
        else:
            unfreeze_last_block(visual)
            self.token_shape = None if has_pooling_head(visual) else get_frozen_shape(visual)
        self.image_tower: nn.Module = copy.deepcopy(create_last_stage(visual)) if self.token_shape else visual
        self.network = network if settings.train_text else None
        if settings.train_text:
            unfreeze_last_block(getattr(network, "text", network))
        elif self.token_shape:
            encoder.adopt_network(network)
        if not self.token_shape:  # other architectures vary, so check that this one can be trained
            with encoder.reject_on_failure():
                get_pooled_output(visual(torch.zeros(2, 3, *[encoder.preprocessor.size] * 2))).sum().backward()


class TrainableText(nn.Module):
    """The concepts' unit embeddings, from a text tower whose last block is trained (Table 15)."""

    def __init__(self, network: Any, token_ids: np.ndarray) -> None:
        super().__init__()
        del network.visual
        self.network, self._token_ids = network, token_ids

    def forward(self, device: torch.device) -> Tensor:
        return F.normalize(encode_tokens(self.network, self._token_ids, device).float(), dim=1)
