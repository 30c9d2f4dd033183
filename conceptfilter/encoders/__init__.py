"""Image and text encoders, and the cache of their outputs. Needs the extra `clip`."""

from conceptfilter.defaults import Resize
from conceptfilter.encoders.image_embedder import EmbeddedImages, ImageEmbedder
from conceptfilter.encoders.open_clip_encoder import OpenClipEncoder
from conceptfilter.encoders.pretrained import PretrainedEncoder
from conceptfilter.encoders.protocol import ImageEncoder
from conceptfilter.encoders.rows import split_into_bytes
from conceptfilter.encoders.text_tower import encode_tokens
from conceptfilter.encoders.timm_encoder import TimmEncoder
from conceptfilter.encoders.vision_tower import (
    create_last_stage,
    get_frozen_shape,
    get_pooled_output,
    has_pooling_head,
    unfreeze_last_block,
)
from conceptfilter.io.model_names import TIMM_PREFIX

__all__ = [
    "EmbeddedImages",
    "ImageEmbedder",
    "ImageEncoder",
    "OpenClipEncoder",
    "PretrainedEncoder",
    "create_image_encoder",
    "create_last_stage",
    "encode_tokens",
    "get_frozen_shape",
    "get_pooled_output",
    "has_pooling_head",
    "split_into_bytes",
    "unfreeze_last_block",
]


def create_image_encoder(name: str, resize: Resize | None = None, device: str | None = None) -> PretrainedEncoder:
    """Return the encoder of a `timm:` name, or else that of an open_clip name."""
    return (TimmEncoder if name.startswith(TIMM_PREFIX) else OpenClipEncoder)(name, resize, device)
