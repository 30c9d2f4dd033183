"""SigLIP 2's tokenizer, read from its own file: open_clip's needs `transformers` and a file that is not published."""

from collections.abc import Sequence
from pathlib import Path

import torch
from open_clip.tokenizer import canonicalize_text
from tokenizers import Tokenizer

TOKENIZER_FILE = "tokenizer.json"


class SiglipTokenizer:
    """Like open_clip's tokenizers, it pads with zeros and truncates before the end token."""

    def __init__(self, path: Path, context_length: int) -> None:
        self._tokenizer = Tokenizer.from_file(str(path)).compile()
        self._context_length = context_length

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        rows, length = [], self._context_length
        for encoding in self._tokenizer.encode_batch([canonicalize_text(text) for text in texts]):
            *words, end = encoding.ids
            rows.append([*words[: length - 1], end, *[0] * (length - 1 - len(words))])
        return torch.tensor(rows)
