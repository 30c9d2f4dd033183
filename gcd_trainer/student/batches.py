"""The images, views and tokens of a step. They depend on the seed and the step only, so a run can resume."""

from typing import NamedTuple

import numpy as np

from gcd_trainer.settings import ViewSettings


class Batch(NamedTuple):
    images: np.ndarray  # (B,)
    views: np.ndarray  # (2B,): first views, then second views
    tokens: np.ndarray | None  # (2B, count): the tokens to use of each view, or None for all


class BatchSampler:
    """Draws with replacement, half from the labelled images and half from the others."""

    def __init__(
        self, labels: np.ndarray, batch_size: int, token_count: int | None, settings: ViewSettings, seed: int
    ) -> None:
        self.strata = [rows for rows in (np.flatnonzero(labels >= 0), np.flatnonzero(labels < 0)) if len(rows)]
        self._batch_size, self._token_count, self._settings, self._seed = batch_size, token_count, settings, seed

    def draw_batch(self, step: int) -> Batch:
        rng = np.random.default_rng([self._seed, step])
        images = np.concatenate([rng.choice(rows, self._batch_size // len(self.strata)) for rows in self.strata])
        views = self._draw_views(len(images), rng)
        return Batch(images, views, self._draw_tokens(len(views), rng))

    def _draw_views(self, image_count: int, rng: np.random.Generator) -> np.ndarray:
        if self._settings.fresh_views or self._token_count is None:
            return rng.integers(1, 2**62, 2 * image_count)
        indices = np.arange(0 if self._settings.train_on_plain_view else 1, self._settings.view_count)
        shuffled = rng.permuted(np.tile(indices, (image_count, 1)), axis=1)
        return np.concatenate([shuffled[:, 0], shuffled[:, -1]])

    def _draw_tokens(self, view_count: int, rng: np.random.Generator) -> np.ndarray | None:
        count = self._settings.tokens_per_step
        if count is None or self._token_count is None or count + 1 >= self._token_count:
            return None
        tokens = np.tile(np.arange(self._token_count), (view_count, 1))
        tokens[:, 2:] = rng.permuted(tokens[:, 2:], axis=1)  # the raw and the normalised class token are always used
        return tokens[:, : count + 1]
