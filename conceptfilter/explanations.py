"""What the selected concepts say about an image or a class, and which images a concept responds to."""

from typing import Any

import numpy as np
from scipy.special import softmax

from conceptfilter.errors import InputError
from conceptfilter.filtering import BaseSelector
from conceptfilter.indexing import encode_classes, find_columns, find_rows
from conceptfilter.spectral.spectrum import argsort_descending

type WeightedConcepts = list[tuple[str, float]]


class ConceptExplainer:
    """Explain the rows of `X` by the concepts of a fitted `selector`. `X` may have other rows than the fit had.

    Attributes
    ----------
    concepts : list of str
        The selected concepts, best first.
    probabilities : ndarray of shape (n_images, n_selected)
        Each image's softmax over them.

    Examples
    --------
    >>> from conceptfilter import SpectralConceptSelector
    >>> cosines = [[0.30, 0.20, 0.10], [0.20, 0.30, 0.10], [0.31, 0.21, 0.11], [0.22, 0.29, 0.10]]
    >>> selector = SpectralConceptSelector(concepts=["cat", "dog", "carburettor"]).fit(cosines)
    >>> explainer = ConceptExplainer(selector, cosines)
    >>> [name for name, probability in explainer.explain_image(1)]
    ['dog', 'cat']
    >>> explainer.find_top_images("dog", 2).tolist()
    [1, 3]
    """

    def __init__(self, selector: BaseSelector, X: Any) -> None:
        selector.check_column_order(X)
        self._selector = selector
        self._logits = selector.compute_logits(X, selector.selected_)
        selector.check_matrix_scale(X)
        self.concepts = [selector.get_concept_name(column) for column in selector.selected_]
        if len(cells := np.argwhere(np.isnan(self._logits))):
            raise InputError(f"X has NaN in row {cells[0, 0]}, for the concept {self.concepts[cells[0, 1]]!r}")
        self.probabilities = softmax(self._logits, axis=1)

    def explain_image(self, row: int, n_concepts: int = 5) -> WeightedConcepts:
        """Return the most probable concepts of one image, with their probabilities."""
        return self._list_best(self.probabilities[find_rows([row], len(self._logits))[0]], n_concepts)

    def explain_classes(self, y: Any, n_concepts: int = 5) -> dict[Any, WeightedConcepts]:
        """Map each label of `y` to the concepts with the largest mean probability among its images."""
        classes, indices = encode_classes(y, len(self._logits))
        return {
            label: self._list_best(self.probabilities[indices == index].mean(axis=0), n_concepts)
            for index, label in enumerate(classes)
        }

    def find_top_images(self, concept: str | int, n_images: int = 8) -> np.ndarray:
        """Return the rows that are most similar to a selected `concept`, given by name or column."""
        selector = self._selector
        mask = find_columns([concept], selector.concepts_, np.zeros(selector.n_features_in_, bool), "concept")
        if not mask[selector.selected_].any():
            raise InputError(f"concept {concept!r} is not among the {len(self.concepts):,} selected concepts")
        return argsort_descending(self._logits[:, mask[selector.selected_].argmax()], n_images)

    def _list_best(self, values: np.ndarray, count: int) -> WeightedConcepts:
        return [(self.concepts[index], float(values[index])) for index in argsort_descending(values, count)]
