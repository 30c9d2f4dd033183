"""A frozen CLIP behind the cache: images and concepts in, unit embeddings out. Needs the extra `clip`."""

from collections.abc import Sequence

import numpy as np

from conceptfilter import defaults
from conceptfilter.encoders import EmbeddedImages, ImageEmbedder, OpenClipEncoder
from conceptfilter.encoders.text_embedder import TextEmbedder
from conceptfilter.images import ImageSource
from conceptfilter.runtime import SINGLE_PROCESS, Shard

__all__ = ["Clip"]


class Clip:
    """An open_clip model whose network is loaded only on a cache miss.

    Parameters
    ----------
    name : str
        `ARCH:PRETRAINED`, `hf-hub:REPO` or `local-dir:DIR`.
    resize : {"crop", "pad", "squash"}, optional
        How an image becomes a square. By default, as in the model's own preprocessing.
    device : str, optional
        By default CUDA or MPS if present, otherwise the CPU.
    shard : Shard, optional
        For several processes that make the same calls: each embeds a part, and all get the whole result.

    Attributes
    ----------
    encoder : OpenClipEncoder
    images : ImageEmbedder
    texts : TextEmbedder
    """

    def __init__(
        self,
        name: str = defaults.TEACHER,
        resize: defaults.Resize | None = None,
        device: str | None = None,
        shard: Shard = SINGLE_PROCESS,
    ) -> None:
        self.encoder, self.shard = OpenClipEncoder(name, resize, device), shard
        self.images = ImageEmbedder(self.encoder, shard)
        self.texts = TextEmbedder(self.encoder, shard)

    def embed_images(self, paths: Sequence[ImageSource | str]) -> EmbeddedImages:
        """Embed the readable images, and warn about the others."""
        return self.images.embed_images(paths)

    def embed_concepts(self, concepts: Sequence[str], prompt: str = defaults.PROMPT) -> np.ndarray:
        """Embed each concept inside `prompt`, where `{}` stands for it."""
        return self.texts.embed_concepts(concepts, prompt)
