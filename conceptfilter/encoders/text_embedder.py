"""Prompting, batching and caching around a text tower."""

from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np

from conceptfilter.encoders.open_clip_encoder import OpenClipEncoder
from conceptfilter.encoders.rows import split_into_bytes, stack_bytes
from conceptfilter.errors import InputError
from conceptfilter.names import require_concept_list
from conceptfilter.runtime import SINGLE_PROCESS, CacheStore, Shard, create_progress_bar


class TextEmbedder:
    """Runs the text tower on the prompts that are not cached. In `prompt`, `{}` stands for the concept."""

    def __init__(self, encoder: OpenClipEncoder, shard: Shard = SINGLE_PROCESS) -> None:
        self._encoder, self._shard, self._store = encoder, shard, CacheStore("embeddings")
        self._token_ids: dict[str, bytes] = {}  # by text: a run requests those of its dictionary several times

    def embed_concepts(self, concepts: Sequence[str], prompt: str) -> np.ndarray:
        encoder = self._encoder

        def compute(missing: list[bytes]) -> Iterator[dict[bytes, bytes]]:
            with create_progress_bar("Embedding concepts", len(missing), "concepts") as bar:
                for batch in batched(sorted(missing), 256 if encoder.device.type == "cpu" else 4096, strict=False):
                    with encoder.reject_on_failure():
                        embeddings = encoder.encode_token_ids(stack_bytes(batch, np.int32))
                    yield split_into_bytes(batch, embeddings)
                    bar.update(len(batch))

        rows = self._tokenize(concepts, prompt)
        key_prefix = f"{encoder.weights.fingerprint} {encoder.dtype} text"
        embeddings = self._store.fetch_sharded(key_prefix, rows, compute, self._shard)
        return stack_bytes([embeddings[row] for row in rows])

    def deduplicate_concepts(self, concepts: Sequence[str], prompt: str) -> list[str]:
        """Keep the first of the concepts with equal token ids: duplicates would split their softmax probability."""
        unique: dict[bytes, str] = {}
        for token_ids, concept in zip(self._tokenize(concepts, prompt), concepts, strict=True):
            unique.setdefault(token_ids, concept)
        return list(unique.values())

    def get_token_ids(self, concepts: Sequence[str], prompt: str) -> np.ndarray:
        """Return an array of shape (concepts, context length)."""
        return stack_bytes(self._tokenize(concepts, prompt), np.int32)

    def _tokenize(self, concepts: Sequence[str], prompt: str) -> list[bytes]:
        """Token ids are cached too: tokenizing a large dictionary would dominate a rerun."""
        require_concept_list(concepts)
        if "{}" not in prompt:
            raise InputError(f"prompt must contain {{}} where the concept goes, got {prompt!r}")

        def compute(missing: list[str]) -> Iterator[dict[str, bytes]]:
            for batch in batched(missing, 4096, strict=False):
                yield split_into_bytes(batch, self._encoder.tokenize(list(batch)))

        texts = [prompt.replace("{}", concept) for concept in concepts]
        new_texts = [text for text in texts if text not in self._token_ids]
        self._token_ids.update(self._store.fetch(f"{self._encoder.weights.fingerprint} tokens", new_texts, compute))
        return [self._token_ids[text] for text in texts]
