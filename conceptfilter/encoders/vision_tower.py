"""A vision transformer split before its last attention, which then needs one query: the class token or a probe."""

import re
from typing import Any

import torch
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from timm.layers import AttentionPoolLatent
from torch import Tensor, nn
from torch.nn import functional as F

from conceptfilter.errors import InputError


def pools_class_token(visual: Any) -> bool:
    """Tell whether `compute_frozen_tokens` followed by `OneQueryBlock` equals this tower."""
    return (
        type(visual) is VisionTransformer
        and visual.pool_type == "tok"
        and visual.attn_pool is None
        and len(visual.transformer.resblocks) > 1
        and type(visual.transformer.resblocks[-1]) is ResidualAttentionBlock
    )


def has_pooling_head(visual: Any) -> bool:
    """Tell whether the tower ends in attention pooling as SigLIP's does, so that `PoolingHead` equals that end."""
    pool: Any = getattr(getattr(visual, "trunk", None), "attn_pool", None)
    return (
        type(pool) is AttentionPoolLatent
        and (pool.latent_len, pool.pool, pool.pos_embed) == (1, "token", None)
        and pool.kv.bias is not None
        and all(type(layer) is nn.Identity for layer in (pool.k_norm, visual.trunk.fc_norm, visual.trunk.head))
        and not list(visual.head.parameters())
        and getattr(visual.trunk, "num_prefix_tokens", None) == 0
    )


def create_last_stage(visual: Any) -> nn.Module:
    """Return the module that maps `compute_frozen_tokens` to embeddings. It shares the tower's parameters."""
    return PoolingHead(visual.trunk.attn_pool) if has_pooling_head(visual) else OneQueryBlock(visual)


def compute_frozen_tokens(visual: Any, pixels: Tensor) -> Tensor:
    """Run everything before the pooling head or, in a tower without one, all blocks but the last.

    The latter returns (images, 1 + tokens, width): the raw class token, then every token after the parameter-free
    part of the last block's first LayerNorm.
    """
    if has_pooling_head(visual):
        return visual.trunk.forward_features(pixels)
    blocks = visual.transformer.resblocks
    output = visual.forward_intermediates(
        pixels, [len(blocks) - 2], stop_early=True, intermediates_only=True, output_fmt="NLC", output_extra_tokens=True
    )
    class_token = output["image_intermediates_prefix"][0]
    tokens = torch.cat([class_token, output["image_intermediates"][0]], dim=1)
    return torch.cat([class_token, F.layer_norm(tokens, tokens.shape[-1:], eps=blocks[-1].ln_1.eps)], dim=1)


def get_frozen_shape(visual: Any) -> tuple[int, int] | None:
    """Return the shape of one image's frozen tokens, or None if the tower cannot be split before its last block."""
    if has_pooling_head(visual):
        return visual.trunk.patch_embed.num_patches, visual.trunk.embed_dim
    if not pools_class_token(visual):
        return None
    token_count, width = visual.positional_embedding.shape
    return 1 + token_count, width


def get_pooled_output(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """CoCa's image tower returns its tokens too."""
    return output[0] if isinstance(output, tuple) else output


def unfreeze_last_block(tower: Any) -> Any:
    """Unfreeze the last block, which has several weight matrices. Some towers list their head as a further layer."""
    if hasattr(tower, "transformer") and hasattr(tower.transformer, "resblocks"):
        tower.transformer.resblocks[-1].requires_grad_(True)
        return tower
    names = {parameter: name for name, parameter in tower.named_parameters()}
    for group_name, members in reversed(tower.layer_groups() if hasattr(tower, "layer_groups") else []):
        parameters = [p for item in members for p in ([item] if isinstance(item, nn.Parameter) else item.parameters())]
        matrices = [p for p in parameters if p.ndim > 1 and not re.search(r"head|pool|final_conv", names[p])]
        if group_name.startswith("layer.") and len(matrices) > 1:
            for parameter in parameters:
                parameter.requires_grad_(True)
            return tower
    raise InputError(f"a {type(tower).__name__} has no last block to train; choose another student")


class OneQueryBlock(nn.Module):
    """The last block, final norm and projection: from `compute_frozen_tokens` to (images, embedding width).

    With one query for each head, the key projection folds into the query and the value projection follows the
    weighted sum, so no token is ever projected. Outputs and gradients are those of the whole block.
    """

    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.block = visual.transformer.resblocks[-1]
        self.final_norm = visual.ln_post
        self.projection = visual.proj

    def forward(self, frozen_tokens: Tensor) -> Tensor:
        block, norm, attention = self.block, self.block.ln_1, self.block.attn
        heads, head_width = attention.num_heads, attention.head_dim
        class_token = frozen_tokens[:, 0].to(norm.weight.dtype)
        to_query, to_key, to_value = attention.in_proj_weight.unflatten(0, (3, heads, head_width))
        query_bias, _, value_bias = attention.in_proj_bias.chunk(3)  # the key's bias shifts all scores equally

        query = F.linear(norm(class_token), to_query.flatten(0, 1), query_bias).unflatten(1, (heads, head_width))
        # The norm's scale and shift go into the projections, which are smaller than a batch of their results.
        probes = torch.einsum("bhd,hdw->bhw", query * head_width**-0.5, to_key * norm.weight).contiguous()
        # The raw class token gets a weight of zero: slicing it off would make each product copy all the others.
        frozen_tokens = frozen_tokens.to(query.dtype)
        pooled = F.pad((probes @ frozen_tokens.mT)[..., 1:].softmax(dim=-1), (1, 0)) @ frozen_tokens
        value = torch.einsum("bhw,hdw->bhd", pooled, to_value * norm.weight).flatten(1)
        value = value + F.linear(norm.bias, to_value.flatten(0, 1), value_bias)

        class_token = class_token + block.ls_1(attention.out_proj(value))
        class_token = class_token + block.ls_2(block.mlp(block.ln_2(class_token)))
        return self.final_norm(class_token) @ self.projection


class PoolingHead(nn.Module):
    """timm's attention pooling, folded like `OneQueryBlock`. All images share the query."""

    def __init__(self, pool: Any) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, frozen_tokens: Tensor) -> Tensor:
        pool = self.pool
        to_key, to_value = pool.kv.weight.unflatten(0, (2, pool.num_heads, pool.head_dim))
        query = pool.q_norm(pool.q(pool.latent).view(pool.num_heads, pool.head_dim))
        probes = torch.einsum("hd,hdw->hw", query * pool.scale, to_key)
        frozen_tokens = frozen_tokens.to(query.dtype)
        pooled = (frozen_tokens @ probes.T).softmax(dim=1).mT @ frozen_tokens
        output = pool.proj(torch.einsum("bhw,hdw->bhd", pooled, to_value).flatten(1) + pool.kv.bias.chunk(2)[1])
        return output if pool.mlp is None else output + pool.mlp(pool.norm(output))
