"""Targets for unlabelled images, from the student's recent predictions for their neighbours."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_TEMPERATURE = 0.05
_EMA_DECAY = 0.5


class PredictionMemoryBank:
    """An exponential moving average of predictions, shape (images, classes). Labelled rows are not updated."""

    def __init__(self, labels: Tensor, neighbours: np.ndarray, class_count: int) -> None:
        self.table = torch.zeros(len(labels), class_count, device=labels.device)
        self._neighbourhoods = torch.tensor(np.column_stack([np.arange(len(labels)), neighbours]), device=labels.device)
        self._is_labelled = (labels >= 0)[:, None]

    def reset(self, clusters: np.ndarray) -> None:
        self.table.zero_().scatter_(1, torch.tensor(clusters, device=self.table.device)[:, None], 1)

    def compute_targets(self, images: Tensor) -> Tensor:
        """Return the sharpened mean over each image and its neighbours, or its label if it has one: (B, classes)."""
        means = self.table[self._neighbourhoods[images]].mean(dim=1)
        return F.normalize(self.table[images].where(self._is_labelled[images], means**2), p=1, dim=1)

    @torch.no_grad()
    def update(self, images: Tensor, class_cosines: Tensor) -> None:
        """Add the `class_cosines` (2B, classes) of both views."""
        # Average over repeated images, so that the order of the writes does not matter.
        weights = F.normalize((images[:, None] == images.repeat(2)).float(), p=1, dim=1)
        previous = self.table[images]
        current = weights @ (class_cosines / _TEMPERATURE).softmax(dim=1)
        self.table[images] = previous.where(self._is_labelled[images], current.lerp(previous, _EMA_DECAY))
