"""Names for the clusters, chosen from a vocabulary."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment, minimize
from scipy.special import logsumexp, softmax
from sklearn.preprocessing import StandardScaler

from conceptfilter import defaults
from conceptfilter.io import casefold_name

_IMAGES_PER_CLUSTER = 48
_MAX_CANDIDATES = 300  # a label that its own images rank lower than this is not used as a ranking example
_LIST_LENGTH = 5
_MIN_PRECISION, _MIN_RIGHT_FRACTION = 0.8, 0.25  # of the known classes: fewer could be named right by chance
_DEFAULT_MIN_PROBABILITY = 0.4


@dataclass(frozen=True)
class Vocabulary:
    """The candidate names: all concepts of a run, including those that selection drops."""

    words: list[str]
    embeddings: np.ndarray
    lengths: np.ndarray  # in tokens, offset so that the shortest is 1
    dictionary_size: int  # the words after these are the known labels


def label_to_concept(label: str) -> str:
    """Labels are often directory names, with underscores for spaces."""
    return label.replace("_", " ")


class NameGuess(NamedTuple):
    words: list[str]  # best first; no other cluster has the same first word
    is_reliable: bool


def name_new_clusters(
    members: Sequence[np.ndarray], known_classes: Sequence[str], image_embeddings: np.ndarray, vocabulary: Vocabulary
) -> dict[int, NameGuess]:
    """Guess names for the non-empty new clusters, while words last. `members` has the rows, typical first."""
    words = vocabulary.words
    columns = {_split_words(word): column for column, word in enumerate(words)}
    label_columns = {
        cluster: columns[key] for cluster, key in enumerate(map(_split_words, known_classes)) if key in columns
    }
    new_clusters = [cluster for cluster in range(len(known_classes), len(members)) if len(members[cluster])]
    unused = np.setdiff1d(list(columns.values()), list(label_columns.values())).astype(int)
    scores = _score_words(members, label_columns, image_embeddings, vocabulary)
    min_probability = _choose_min_probability(
        scores[: len(known_classes), : vocabulary.dictionary_size], known_classes, words
    )
    scores = scores[new_clusters][:, unused]

    guesses = {}
    for row, choice in zip(*linear_sum_assignment(scores, maximize=True), strict=True):
        alternatives = [other for other in np.argsort(-scores[row])[:_LIST_LENGTH] if other != choice]
        is_reliable = softmax(scores[row])[choice] >= min_probability
        guesses[new_clusters[row]] = NameGuess([words[unused[index]] for index in (choice, *alternatives)], is_reliable)
    return guesses


def _choose_min_probability(scores: np.ndarray, known_classes: Sequence[str], words: Sequence[str]) -> float:
    """Name the known classes from the dictionary, and return the least probability above which most names are right."""
    if not known_classes:
        return _DEFAULT_MIN_PROBABILITY
    probabilities = softmax(scores, axis=1).max(axis=1)
    best_words = [words[column] for column in scores.argmax(axis=1)]
    is_right = np.array(list(map(is_name_of_class, best_words, known_classes, strict=True)))
    order = np.argsort(-probabilities)
    precisions = np.cumsum(is_right[order]) / np.arange(1, len(order) + 1)
    count = np.flatnonzero(precisions >= _MIN_PRECISION).max(initial=-1) + 1
    if count < _MIN_RIGHT_FRACTION * len(order):
        return np.inf
    return min(float(probabilities[order[count - 1]]), _DEFAULT_MIN_PROBABILITY if count == len(order) else 1)


def is_name_of_class(name: str, label: str) -> bool:
    """Tell whether `name` has all the words of `label`, or differs from it only in spaces, as "SeaLake" does."""
    name_words, label_words = _split_words(name), _split_words(label)
    return set(label_words) <= set(name_words) or "".join(label_words) == "".join(name_words)


def _split_words(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[\s_-]+", casefold_name(name)))


def find_distinctive_concepts(
    members: Sequence[np.ndarray], image_embeddings: np.ndarray, concept_embeddings: np.ndarray, concepts: Sequence[str]
) -> list[list[str]]:
    """For each cluster, list the concepts whose probability is much higher inside it than outside."""
    sizes = np.array([len(rows) for rows in members])
    sums = sizes[:, None] * _compute_mean_probabilities(members, image_embeddings, concept_embeddings) + 1e-20
    inside = sums / np.maximum(sizes, 1)[:, None]
    outside = (sums.sum(axis=0) - sums).clip(min=1e-20) / np.maximum(sizes.sum() - sizes, 1)[:, None]
    gains = inside * np.log(inside / outside)
    return [[concepts[column] for column in np.argsort(-row)[:_LIST_LENGTH] if row[column] > 1e-3] for row in gains]


def _score_words(
    members: Sequence[np.ndarray], label_columns: dict[int, int], image_embeddings: np.ndarray, vocabulary: Vocabulary
) -> np.ndarray:
    """Score each word for each cluster: its mean probability, corrected towards the style of the known labels.

    CLIP prefers "armored personnel carrier" where users write "tank", but "Ford GT Coupe 2006" is right for a user
    with such labels. The weights of the correction are fitted to rank each known class's own label first.
    """
    mean_probabilities = _compute_mean_probabilities(members, image_embeddings, vocabulary.embeddings)
    log_probabilities = np.log(mean_probabilities.clip(min=1e-30))
    word_features = _compute_word_features(vocabulary, image_embeddings)

    ranking_examples = []  # for each known class, the features of its label and then of the other candidates
    for cluster, label in label_columns.items():
        top_words = np.argsort(-log_probabilities[cluster])[:_MAX_CANDIDATES]
        if label in top_words:
            candidates = [label, *top_words[top_words != label]]
            ranking_examples.append(
                np.column_stack([log_probabilities[cluster, candidates], word_features[candidates]])
            )
    if not ranking_examples:
        return log_probabilities
    examples = np.array(ranking_examples, float)
    prior = np.eye(1 + word_features.shape[1])[0]

    def compute_negative_log_posterior(weights: np.ndarray) -> float:
        scores = examples @ weights
        return np.sum(logsumexp(scores, axis=1) - scores[:, 0]) + np.sum((weights - prior) ** 2) / 2

    # The weight of the probabilities is at least 1, whatever the labels are.
    bounds = [(1, None)] + [(None, None)] * word_features.shape[1]
    weights = minimize(compute_negative_log_posterior, prior, bounds=bounds).x
    return log_probabilities + word_features @ weights[1:] / weights[0]


def _compute_mean_probabilities(members: Sequence[np.ndarray], images: np.ndarray, texts: np.ndarray) -> np.ndarray:
    """Return the mean probability of each text over the first rows of each cluster."""
    means = np.zeros((len(members), len(texts)), np.float32)
    for cluster, rows in enumerate(members):
        logits = images[rows[:_IMAGES_PER_CLUSTER]] @ texts.T / defaults.TEMPERATURE
        means[cluster] = softmax(logits, axis=1).mean(axis=0) if len(rows) else 0
    return means


def _compute_word_features(vocabulary: Vocabulary, image_embeddings: np.ndarray) -> np.ndarray:
    """Return each word's log length, and its standardised cosines to the mean word and to the mean image."""
    texts = vocabulary.embeddings
    cosines = texts @ np.column_stack([texts.mean(axis=0), image_embeddings.mean(axis=0)])
    return np.column_stack([np.log(vocabulary.lengths), StandardScaler().fit_transform(cosines)])
