"""The frozen teacher's contribution: the selected concepts, and each image's logits over them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conceptfilter import CosineSimilarities, Embeddings, ImageList, InputError, SpectralConceptSelector, defaults
from conceptfilter.clip import Clip
from conceptfilter.io import deduplicate_names
from conceptfilter.runtime import log, move_for_selection
from gcd_trainer.cluster.naming import Vocabulary, label_to_concept
from gcd_trainer.labels import encode_labels
from gcd_trainer.prompts import choose_naming_prompt
from gcd_trainer.settings import ConceptSettings

_MAX_REPROMPTED_SIZE = 2000  # embedding a larger dictionary with a second prompt would take minutes


@dataclass(frozen=True)
class TeacherOutputs:
    concepts: list[str]
    image_embeddings: np.ndarray
    concept_embeddings: np.ndarray
    vocabulary: Vocabulary
    selector: SpectralConceptSelector | None = None  # if the concepts were selected here

    @cached_property
    def logits(self) -> np.ndarray:
        return self.image_embeddings @ self.concept_embeddings.T / defaults.TEMPERATURE


def compute_teacher_outputs(
    teacher: Clip,
    image_embeddings: np.ndarray,
    concepts: Sequence[str],
    images: ImageList,
    settings: ConceptSettings,
    selects_concepts: bool,
) -> TeacherOutputs:
    known_names = [label_to_concept(label) for label in images.known_classes] if settings.add_known_names else []
    prompt = settings.prompt if selects_concepts else settings.concept_prompt
    vocabulary = selected = _embed_vocabulary(teacher, concepts, known_names, prompt)
    selector = None
    if selects_concepts:
        rows = np.array(images.labelled_rows, int) if settings.select_on == "labelled" else None
        on_device = move_for_selection(image_embeddings, teacher.encoder.device)
        selector = SpectralConceptSelector(settings.beta_e, settings.beta_c, concepts=vocabulary.words)
        selector.fit(CosineSimilarities(on_device, vocabulary.embeddings), rows=rows, shard=teacher.shard)
        concepts = [selector.get_concept_name(column) for column in selector.selected_]
        log.info(f"Kept {len(concepts):,} of {len(vocabulary.words):,} concepts. Best: {'; '.join(concepts[:10])}")
        selected = _embed_vocabulary(teacher, concepts, known_names, settings.concept_prompt)
    if known_names and prompt == defaults.PROMPT and vocabulary.dictionary_size <= _MAX_REPROMPTED_SIZE:
        with suppress(InputError):  # another prompt can make a concept too long for the tokenizer
            vocabulary = _embed_with_best_prompt(teacher, vocabulary, image_embeddings, images, known_names)
    return TeacherOutputs(selected.words, image_embeddings, selected.embeddings, vocabulary, selector)


def _embed_with_best_prompt(
    teacher: Clip, vocabulary: Vocabulary, image_embeddings: np.ndarray, images: ImageList, known_names: Sequence[str]
) -> Vocabulary:
    """Only the names of new clusters use this prompt, so it changes neither the selection nor the training."""
    labels = encode_labels(images.labels)[1]
    prompt = choose_naming_prompt(teacher.embed_concepts, image_embeddings, labels, known_names, defaults.PROMPT)
    if prompt == defaults.PROMPT:
        return vocabulary
    vocabulary = _embed_vocabulary(teacher, vocabulary.words[: vocabulary.dictionary_size], known_names, prompt)
    log.info(f"New clusters are named with the prompt {prompt!r}, which matches the known classes best.")
    return vocabulary


def _embed_vocabulary(teacher: Clip, concepts: Sequence[str], known_names: Sequence[str], prompt: str) -> Vocabulary:
    texts = Embeddings.of_concepts(teacher, deduplicate_names([*concepts, *known_names]), prompt)
    words = texts.about.concepts or []
    if len(words) < 2:
        raise InputError(f"training needs at least two distinct concepts, got one concept: {words[0]!r}")
    token_ids = teacher.texts.get_token_ids(words, prompt)
    lengths = np.count_nonzero(token_ids != token_ids[:, -1:], axis=1)
    return Vocabulary(
        words, texts.vectors, 1 + lengths - lengths.min(), len(set(words) & set(deduplicate_names(concepts)))
    )
