"""A first cut of a large dictionary by a fast model, for a teacher whose text tower is slow."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from conceptfilter import defaults
from conceptfilter.clip import Clip
from conceptfilter.images import View
from conceptfilter.runtime import log
from gcd_trainer.cluster.neighbours import sample_rows

# A concept costs the teacher a third of an image, so a shortlist of half as many concepts as images adds little.
_MIN_SHORTLIST_SIZE, _MAX_SHORTLIST_SIZE = 300, 1000
_SOFTENING = 2  # the teacher's best concept is often not the fast model's


def get_shortlist_size(image_count: int) -> int:
    return int(np.clip(image_count // 2, _MIN_SHORTLIST_SIZE, _MAX_SHORTLIST_SIZE))


def shortlist_concepts(clip: Clip, views: Sequence[View], concepts: Sequence[str], prompt: str) -> list[str]:
    """Return the concepts with the largest mean probability over a sample of the images, in dictionary order."""
    size = get_shortlist_size(len(views))
    images = clip.images.embed_views([views[row] for row in sample_rows(len(views), size)]).embeddings
    logits = images @ clip.embed_concepts(concepts, prompt).T / (_SOFTENING * defaults.TEMPERATURE)
    clip.encoder.unload()
    log.info(f"{clip.encoder.weights.name} shortlisted {size:,} of {len(concepts):,} concepts for the teacher.")
    return [concepts[column] for column in np.sort(np.argsort(-softmax(logits, axis=1).mean(axis=0))[:size])]
