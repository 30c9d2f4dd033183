"""Spectral filtering as a scikit-learn feature selector."""

from typing import Any

import numpy as np
from array_api_compat import is_torch_array
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

from conceptfilter.filtering import BaseSelector
from conceptfilter.spectral.cosines import CosineSimilarities


class SpectralConceptSelector(BaseSelector, SelectorMixin, BaseEstimator):
    """Keep the concepts that describe a set of images (SpectralGCD, eq. 6-9).

    Each image's similarities become a softmax over the concepts. A concept's score is the part of its variance
    that lies in the leading principal components, and the best concepts are kept.

    Parameters
    ----------
    beta_e : float in (0, 1], default=0.95
        Fraction of the variance that the components must reach.
    beta_c : float in (0, 1], default=0.99
        Fraction of the score that the kept concepts must reach.
    solver : {"auto", "full", "randomized"}, default="auto"
        "full" is exact, in float64. "randomized" finds its own rank and refines until its selection is within
        about 0.2% of the exact one. "auto" uses "full" on small inputs and when "randomized" is slow to converge.
    n_concepts : int, optional
        Select exactly this many, those in `keep` included, instead of as many as reach `beta_c`.
    method : {"spectral", "diverse"}, default="spectral"
        "spectral" takes the best scores, as in the paper. "diverse" chooses, among the well-scoring concepts, those
        that separate the classes best together. It takes the classes from `y`, or else from nearest neighbours.
    scale : {"auto", "cosines", "logits", "probabilities"}, default="auto"
        What the matrix holds. "auto" infers it from the values, and refuses a matrix that resembles none of them.
    temperature : float, default=0.01
        What cosines are divided by to give logits. With another scale it must stay at its default.
    concepts : sequence of str, optional
        The columns' names. By default a DataFrame's own. Columns with the same name and values count once.
    keep, exclude : sequence of names or column indices, or a mask, optional
        Concepts to select whatever their score, and concepts to treat as absent from the dictionary.
    exclude_similar : float in (0, 1), optional
        Also exclude the concepts whose text embedding has at least this cosine with that of a concept in `exclude`.
        Needs `CosineSimilarities`.
    max_concepts : int, optional
        The most concepts to select, those in `keep` included.
    random_state : int, RandomState or None, default=0

    Attributes
    ----------
    selected_ : ndarray of shape (n_selected,)
        The kept columns, best first; with "diverse", in the order in which they were chosen.
    scores_ : ndarray of shape (n_features_in_,)
        Eq. 8. With "randomized", estimates for the weakest concepts, which have at most 0.01% of the variance.
    n_components_ : int
    explained_variance_, explained_variance_ratio_ : ndarray of shape (n_components_,)
    components_ : ndarray of shape (n_components_, n_features_in_)
    concepts_ : ndarray of str, or None if the columns have no names
    scale_, solver_ : str
        What the matrix was taken to hold, and the solver that gave the result.
    residual_ : float
        The components' measured RMS angle to the exact subspace, in radians; 0 with "full".

    Examples
    --------
    >>> cosines = [[0.30, 0.20, 0.10], [0.20, 0.30, 0.10], [0.31, 0.21, 0.11], [0.22, 0.30, 0.10]]
    >>> selector = SpectralConceptSelector(concepts=["cat", "dog", "carburettor"]).fit(cosines)
    >>> selector.get_feature_names_out().tolist()
    ['cat', 'dog']
    >>> selector.transform(cosines).shape
    (4, 2)
    """

    def transform(self, X: Any) -> Any:
        """Return the selected columns in the input's order, with its values unchanged. A tensor stays a tensor."""
        self.check_column_order(X)
        if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind == "f":
            # scikit-learn's check of every column would take ten times as long as copying the selected ones.
            validate_data(self, X, reset=False, skip_check_array=True)
            assert_all_finite(selected := X.take(np.sort(self.selected_), axis=1), input_name="X")
            return np.asarray(selected)
        if not isinstance(X, CosineSimilarities) and not is_torch_array(X):
            return super().transform(_drop_duplicate_headers(X))
        columns = self.get_support(indices=True)
        validate_data(self, X, reset=False, skip_check_array=True)
        return X.take_columns(columns)[:] if isinstance(X, CosineSimilarities) else X[:, columns.tolist()]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the selected concepts' names, in the order of `transform`'s columns."""
        names = super().get_feature_names_out(input_features)
        return names if self.concepts_ is None else self.concepts_[self.get_support()]

    def _validate_matrix(self, X: Any) -> Any:
        if isinstance(X, CosineSimilarities | np.memmap) or is_torch_array(X):
            return validate_data(self, super()._validate_matrix(X), skip_check_array=True)
        return validate_data(self, _drop_duplicate_headers(X), ensure_all_finite=False)

    def check_fitted(self) -> None:
        check_is_fitted(self)

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return np.bincount(self.selected_, minlength=self.n_features_in_) > 0

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "selected_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32", "float16"]
        return tags


def _drop_duplicate_headers(X: Any) -> Any:
    """scikit-learn rejects a DataFrame with duplicate headers, which a dictionary with homonyms gives."""
    return np.asarray(X) if hasattr(X, "columns") and len(set(X.columns)) < len(X.columns) else X
