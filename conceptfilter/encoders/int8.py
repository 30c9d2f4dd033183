"""Transformer blocks whose matrix products run on 8-bit integers, for x86 processors.

A few of CLIP's tokens and channels are far larger than the rest, and under one scale the rest lose their
resolution. So each token has its own scale, and groups of channels are first mixed by a rotation. The weights get
the same rotation, which keeps the product (Ashkboos et al., 2024, QuaRot).
"""

from typing import Any

import numpy as np
import torch
from scipy.linalg import hadamard
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from conceptfilter.encoders.vision_tower import pools_class_token

_GROUP_SIZE = 64
_MIN_WIDTH = 512  # in narrower towers the conversions cost what the products save
_MAX_MAGNITUDE = 126  # one short of the limit, since bfloat16 can round a quotient up
_ZERO_POINT = 128  # oneDNN takes unsigned inputs


def quantise_frozen_blocks(visual: Any) -> None:
    """Convert the blocks that no student trains, in place. Towers of other kinds stay as they are."""
    trunk = getattr(visual, "trunk", visual)
    if type(trunk) is VisionTransformer and trunk.embed_dim >= _MIN_WIDTH:
        for name, layer in list(trunk.blocks.named_modules()):
            if type(layer) is nn.Linear and layer.bias is not None and layer.in_features % _GROUP_SIZE == 0:
                trunk.blocks.set_submodule(name, Int8Linear(layer.weight, layer.bias))
    if not pools_class_token(visual) or visual.transformer.width < _MIN_WIDTH:
        return
    for block in visual.transformer.resblocks[:-1]:
        mlp = block.mlp
        if mlp.c_fc.in_features % _GROUP_SIZE == mlp.c_fc.out_features % _GROUP_SIZE == 0:
            block.attn = Int8Attention(block.attn)
            mlp.c_fc = Int8Linear(mlp.c_fc.weight, mlp.c_fc.bias)
            mlp.c_proj = Int8Linear(mlp.c_proj.weight, mlp.c_proj.bias)


class Int8Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        # Without random signs, the rotation would concentrate a group's common offset in one channel.
        signs = np.random.RandomState(0).choice([-1, 1], (_GROUP_SIZE, 1))
        self._rotation = torch.tensor(signs * hadamard(_GROUP_SIZE) / _GROUP_SIZE**0.5)
        weight, self._bias = self._rotate(weight.float()), bias
        # AVX2 adds neighbouring products in 16 bits, so the sum of each pair of weights must be in range too.
        self._weight_scales = torch.maximum(
            _compute_scales(weight), _compute_scales(weight[:, ::2] + weight[:, 1::2])
        ).flatten()
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._packed = torch.ops.onednn.qlinear_prepack(weight.div_(self._weight_scales[:, None]).round_().char(), None)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = self._rotate(inputs)
        scales = _compute_scales(rows)
        quantised_inputs = rows.div_(scales).round_().add_(_ZERO_POINT).byte()
        products = torch.ops.onednn.qlinear_pointwise(
            quantised_inputs,
            1.0,
            _ZERO_POINT,
            self._packed,
            self._weight_scales,
            self._zero_points,
            None,
            1.0,
            0,
            inputs.dtype,
            "none",
            [],
            "",
        )
        return torch.addcmul(self._bias, products, scales, out=products).unflatten(0, inputs.shape[:-1])

    def _rotate(self, values: Tensor) -> Tensor:
        return (values.reshape(-1, _GROUP_SIZE) @ self._rotation.to(values.dtype)).view(-1, values.shape[-1])


class Int8Attention(nn.Module):
    """Replaces open_clip's self-attention, whose input projection is a parameter and not a replaceable module."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self._heads = attention.num_heads
        self.in_proj = Int8Linear(attention.in_proj_weight, attention.in_proj_bias)
        self.out_proj = Int8Linear(attention.out_proj.weight, attention.out_proj.bias)

    def forward(self, tokens: Tensor, **_: Any) -> Tensor:
        query, key, value = self.in_proj(tokens).unflatten(-1, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        if tokens.dtype == torch.bfloat16:  # where torch's fused kernel takes twice as long
            attended = ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(dim=-1) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


def _compute_scales(rows: Tensor) -> Tensor:
    """Return the quantisation scale of each row: (rows, 1)."""
    largest = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True))
    return largest.clamp(min=1e-30) / _MAX_MAGNITUDE
