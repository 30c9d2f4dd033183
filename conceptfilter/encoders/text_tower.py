"""Text embedding that computes each distinct prefix once.

In a causal tower pooled at the end token, a token's state depends on its prefix alone. So prompts are packed
into prefix trees, in which every token attends to its ancestors: no padding, and "a photo of a" once for each tree.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from open_clip import CLIP
from open_clip.transformer import TextTransformer
from torch import Tensor, nn

# Larger trees share more, but attention over a tree costs the square of its size.
_TREE_SIZE = 96


def encode_tokens(network: Any, tokens: np.ndarray, device: torch.device) -> Tensor:
    """Embed (prompts, context length) token ids. Sorted rows share the most."""
    tower = getattr(network, "text", network)  # the class CLIP holds its text tower's parts itself
    if not _depends_on_prefix_alone(tower):
        return torch.cat([network.encode_text(part) for part in torch.tensor(tokens, device=device).long().split(16)])
    trees = list(_build_trees(row[: row.argmax() + 1].tolist() for row in tokens))
    return _encode_trees(tower, trees, device)


def _depends_on_prefix_alone(tower: Any) -> bool:
    if type(tower) is CLIP:
        return tower.attn_mask is not None and tower.text_pool_type == "argmax"
    is_standard = type(tower) is TextTransformer and tower.cls_emb is None
    return is_standard and tower.attn_mask is not None and tower.pool_type == "argmax"


@dataclass
class _PrefixTree:
    nodes: dict[tuple[int, int], int] = field(default_factory=dict)  # (parent, token) to the node's index
    paths: list[list[int]] = field(default_factory=list)  # each prompt's nodes

    def add(self, prompt: list[int]) -> None:
        path = [-1]
        for token in prompt:
            path.append(self.nodes.setdefault((path[-1], token), len(self.nodes)))
        self.paths.append(path[1:])


def _build_trees(prompts: Iterable[list[int]]) -> Iterator[_PrefixTree]:
    tree = _PrefixTree()
    for prompt in prompts:
        if len(tree.nodes) >= _TREE_SIZE:
            yield tree
            tree = _PrefixTree()
        tree.add(prompt)
    yield tree


def _encode_trees(tower: Any, trees: list[_PrefixTree], device: torch.device) -> Tensor:
    size = max(len(tree.nodes) for tree in trees)
    tokens = np.zeros((len(trees), size), np.int64)
    visible = np.tile(np.eye(size, dtype=bool), (len(trees), 1, 1))
    for row, tree in enumerate(trees):
        for (parent, token), node in tree.nodes.items():
            tokens[row, node] = token
            if parent >= 0:
                visible[row, node] |= visible[row, parent]
    mask = torch.tensor(visible, device=device)
    depths = mask.sum(dim=-1) - 1
    states = tower.token_embedding(torch.tensor(tokens, device=device)) + tower.positional_embedding[depths]
    heads = tower.transformer.resblocks[0].attn.num_heads
    states = tower.transformer(states, attn_mask=mask.repeat_interleave(heads, dim=0))

    ends = [row * size + path[-1] for row, tree in enumerate(trees) for path in tree.paths]
    pooled = tower.ln_final(states.flatten(0, 1)[ends])
    projection = tower.text_projection
    if projection is None:
        return pooled
    return projection(pooled) if isinstance(projection, nn.Linear) else pooled @ projection
