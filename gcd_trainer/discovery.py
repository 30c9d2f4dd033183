"""Category discovery on embeddings from any model, as a scikit-learn estimator. Needs no torch."""

import io
import json
import os
import zipfile
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, validate_data

from conceptfilter import InputError
from conceptfilter.io import write_atomic
from gcd_trainer.cluster.model import ClusterModel, Prediction, fit_cluster_model
from gcd_trainer.cluster.storage import flatten_arrays, migrate_model, restore_arrays
from gcd_trainer.labels import (
    check_class_count,
    decode_labels,
    encode_labels,
    extend_classes,
    parse_class_count,
    parse_labels,
    parse_seed,
)
from gcd_trainer.settings import CLUSTERER_FILE_NAME

FORMAT_VERSION = 2

_DTYPES = [np.float32, np.float64, np.float16]  # kept as they are, so that a memory map is not copied


class CategoryDiscovery(ClusterMixin, BaseEstimator):
    """Cluster partly labelled embeddings into known and new classes.

    `X` is an array of shape (n_images, width) from any model, or a list of such arrays with the same rows.

    Parameters
    ----------
    n_classes : int, "auto" or "known", default="auto"
        The number of known and new classes together. "known" says that there is no new class.
    random_state : int, RandomState or None, default=0

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted known labels, then the new classes: "cluster N" if labels are text, else the next free numbers.
    labels_ : ndarray of shape (n_images,)
        One of `classes_` for each row of `fit`. A labelled row keeps its label.
    confidence_ : ndarray of shape (n_images,)
        The estimated probability that each row's `labels_` is right.
    model_ : ClusterModel
        The fitted arrays, including the features of the rows of `fit`.

    Examples
    --------
    >>> noise = np.random.default_rng(0).normal(0, 0.05, (30, 8))
    >>> X = np.repeat(np.eye(3, 8), 10, axis=0) + noise
    >>> model = CategoryDiscovery().fit(X, ["fox"] * 5 + [None] * 5 + ["owl"] * 5 + [None] * 15)
    >>> model.labels_[[9, 19, 29]].tolist()
    ['fox', 'owl', 'cluster 2']
    """

    def __init__(
        self, n_classes: int | Literal["auto", "known"] = "auto", random_state: int | np.random.RandomState | None = 0
    ) -> None:
        self.n_classes = n_classes
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, *, initial_clusters: Any = None) -> Self:
        """Cluster `X`. `y` is text or whole numbers, with None, NaN or -1 where unlabelled; it may be absent.

        `initial_clusters` has an index into `classes_` for each row, from which the fit continues. It needs
        `n_classes`.
        """
        self.__dict__.pop("model_", None)  # a failed fit must not leave the previous model
        sources = self._validate_sources(X, reset=True)
        labels = parse_labels(y, len(sources[0]))
        class_count = parse_class_count(self.n_classes, "n_classes", labels)
        check_class_count(class_count, labels, "n_classes")
        known_classes, label_indices = encode_labels(labels)
        if initial_clusters is not None:
            initial_clusters = np.asarray(initial_clusters)
            if (
                initial_clusters.shape != label_indices.shape
                or not np.isin(initial_clusters, range(class_count or 0)).all()
            ):
                raise InputError(
                    f"initial_clusters needs a number as n_classes (got {self.n_classes!r}), and one index below it "
                    "for each row"
                )
            initial_clusters = np.where(label_indices >= 0, label_indices, initial_clusters.astype(int))
        model = fit_cluster_model(sources, label_indices, class_count, self._get_seed(), initial_clusters)
        return self.set_model(model, extend_classes(known_classes, model.class_count))

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X, y).labels_

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities of shape (n_images, n_classes), in the order of `classes_`."""
        return self.predict_rows(X).probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Return one of `classes_` for each row, or -1 (None among text) for a row that resembles no fitted class."""
        probabilities, is_rejected, _ = self.predict_rows(X)
        return decode_labels(self.classes_, np.where(is_rejected, -1, probabilities.argmax(axis=1)))

    def score_samples(self, X: Any) -> np.ndarray:
        """Return how typical each row is of the fitted classes. Rows of unseen classes tend to score lower."""
        return self.predict_rows(X).typicality

    def predict_rows(self, X: Any) -> Prediction:
        """Return the results behind `predict`, `predict_proba` and `score_samples` from one neighbour search."""
        check_is_fitted(self)
        return self.model_.predict_rows(self._validate_sources(X, reset=False))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one file, in numpy's `.npz` format and without pickle."""
        write_atomic(Path(path), self.encode())

    def encode(self) -> bytes:
        """Return the content that `save` writes."""
        check_is_fitted(self)
        metadata = {
            "format_version": FORMAT_VERSION,
            "n_classes": int(self.n_classes) if str(self.n_classes).isdecimal() else self.n_classes,
            "random_state": int(self.random_state) if isinstance(self.random_state, Integral) else None,
            "classes": self.classes_.tolist(),
            "feature_names": list(getattr(self, "feature_names_in_", [])),
        }
        np.savez(
            content := io.BytesIO(), metadata=json.dumps(metadata), **flatten_arrays(self.model_), allow_pickle=False
        )
        return content.getvalue()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote, or the clusterer of a run directory."""
        path = Path(path, CLUSTERER_FILE_NAME) if os.path.isdir(path) else Path(path)
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                metadata = json.loads(arrays["metadata"].item())
                if metadata["format_version"] <= FORMAT_VERSION:
                    estimator = cls(metadata["n_classes"], metadata["random_state"])
                    if metadata["format_version"] == 1:
                        return estimator.set_model(migrate_model(arrays), metadata["classes"])
                    if metadata["feature_names"]:
                        estimator.feature_names_in_ = np.array(metadata["feature_names"], object)
                    return estimator.set_model(restore_arrays(ClusterModel, arrays), metadata["classes"])
        except (ValueError, KeyError, TypeError, IndexError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is damaged, or was not written by CategoryDiscovery.save") from error
        raise InputError(f"{path} has format version {metadata['format_version']}, which needs a newer release")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _get_seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return parse_seed(self.random_state, "random_state")
        return check_random_state(self.random_state).randint(2**31)

    def set_model(self, model: ClusterModel, classes: list[Any]) -> Self:
        self.classes_ = np.array(classes, object if isinstance(classes[0], str) else np.int64)
        self.labels_ = decode_labels(self.classes_, model.clusters)
        self.confidence_ = model.confidence
        self.model_, self.n_features_in_ = model, int(model.reference.fusion.widths.sum())
        return self

    def _validate_sources(self, X: Any, reset: bool) -> list[np.ndarray]:
        options = {"dtype": _DTYPES, "ensure_min_samples": 2 if reset else 1}
        if isinstance(X, list | tuple) and X and np.ndim(X[0]) == 2:
            sources = [check_array(source, input_name=f"X[{index}]", **options) for index, source in enumerate(X)]
            if reset:
                self.__dict__.pop("feature_names_in_", None)
        else:
            sources = [validate_data(self, X, reset=reset, **options)]
        row_counts, widths = map(list, zip(*(source.shape for source in sources), strict=True))
        if len(set(row_counts)) > 1:
            raise InputError(f"the arrays in X must have the same number of rows, got {row_counts}")
        if not reset and widths != (expected := self.model_.reference.fusion.widths.tolist()):
            raise InputError(f"X must have arrays of widths {expected} as in fit, got {widths}")
        return sources
