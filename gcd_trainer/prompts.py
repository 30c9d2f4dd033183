"""The prompt for naming new clusters: the one with which the teacher names the labelled images best."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import softmax

from conceptfilter import defaults
from gcd_trainer.cluster.kmeans import compute_means
from gcd_trainer.cluster.neighbours import sample_rows

_PROMPTS = "{}", "a close-up photo of {}.", "a satellite photo of {}.", "a microscope image of {}."
_MAX_CLASS_COUNT = 12  # a slow text tower embeds each of their names in each prompt
_MIN_GAIN = 0.2  # in nats; offsets the cost of embedding the dictionary again


def choose_naming_prompt(
    embed_concepts: Callable[[Sequence[str], str], np.ndarray],
    image_embeddings: np.ndarray,
    labels: np.ndarray,
    known_names: Sequence[str],
    default_prompt: str,
) -> str:
    """`labels` has an index into `known_names` for each image, or -1."""
    classes = sample_rows(len(known_names), _MAX_CLASS_COUNT)
    if len(classes) < 2:
        return default_prompt
    rows = np.flatnonzero(np.isin(labels, classes))
    images, targets = image_embeddings[rows], np.searchsorted(classes, labels[rows])

    def score_prompt(prompt: str) -> float:
        """Return the mean over the classes of the log of the probability that their images give their own name."""
        texts = embed_concepts([known_names[index] for index in classes], prompt)
        confusion = compute_means(softmax(images @ texts.T / defaults.TEMPERATURE, axis=1), targets)
        # Clipped at chance level, or uninformative labels would select the prompt with the most uniform probabilities.
        score = max(float(np.log(confusion.diagonal() + 1e-3).mean()), -np.log(len(classes)))
        return score + _MIN_GAIN * (prompt == default_prompt)

    return max((default_prompt, *_PROMPTS), key=score_prompt)
