"""Spectral filtering (eq. 6-9), under the user's constraints."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import product, starmap
from numbers import Integral, Real
from typing import Any, Self, get_args

import numpy as np

from conceptfilter import defaults, diverse
from conceptfilter.errors import InputError
from conceptfilter.indexing import (
    encode_classes,
    find_columns,
    find_duplicate_columns,
    find_moved_name,
    find_rows,
    get_headers,
    parse_sample_weight,
    resolve_column_names,
)
from conceptfilter.runtime.progress import log
from conceptfilter.runtime.shards import SINGLE_PROCESS, Shard
from conceptfilter.spectral.arrays import as_array, to_device_like, to_float64, to_host, use_float32_products
from conceptfilter.spectral.cosines import CosineSimilarities
from conceptfilter.spectral.scale import check_scale
from conceptfilter.spectral.softmax import Softmax
from conceptfilter.spectral.solve import compute_spectrum
from conceptfilter.spectral.spectrum import argsort_descending, select_by_score

_SCALE_SAMPLE_SIZE = 16


class BaseSelector:
    """The part of `SpectralConceptSelector` that needs no scikit-learn, whose import takes longer than most fits.

    The parameters and attributes are described there.
    """

    def __init__(
        self,
        beta_e: float = defaults.BETA_E,
        beta_c: float = defaults.BETA_C,
        solver: defaults.Solver = "auto",
        *,
        n_concepts: int | None = None,
        method: defaults.Method = "spectral",
        scale: defaults.Scale = "auto",
        temperature: float = defaults.TEMPERATURE,
        concepts: Sequence[str] | None = None,
        keep: Sequence[str | int] | None = None,
        exclude: Sequence[str | int] | None = None,
        exclude_similar: float | None = None,
        max_concepts: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.beta_e = beta_e
        self.beta_c = beta_c
        self.solver = solver
        self.n_concepts = n_concepts
        self.method = method
        self.scale = scale
        self.temperature = temperature
        self.concepts = concepts
        self.keep = keep
        self.exclude = exclude
        self.exclude_similar = exclude_similar
        self.max_concepts = max_concepts
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any = None, *, sample_weight: Any = None, rows: Any = None, shard: Shard = SINGLE_PROCESS
    ) -> Self:
        """Score and select the concepts.

        Parameters
        ----------
        X : array-like, memory map, tensor or CosineSimilarities of shape (n_images, n_concepts)
        y : array-like of shape (n_images,), optional
            Class labels, which only `method="diverse"` uses. None, NaN or -1 where unlabelled.
        sample_weight : array-like of shape (n_images,), optional
            The relative weight of each image. A weight of 2 counts it twice.
        rows : mask or row indices, optional
            The images to fit on, such as the labelled ones. Nothing is copied.
        shard : Shard, optional
            For several processes that make this same call: each then works on its part of the rows.
        """
        self.__dict__.pop("selected_", None)  # a failed fit must not leave the previous selection
        self.check_parameters()
        headers = get_headers(X)
        X = self._validate_matrix(X)
        self.n_features_in_ = X.shape[1]
        self.concepts_ = resolve_column_names(self.concepts, headers, X.shape)
        self._keep_mask, self._columns = self._find_kept_and_allowed_columns(X)
        labels = encode_classes(y if self.method == "diverse" else None, X.shape[0])[1]
        weights = parse_sample_weight(sample_weight, X.shape[0])
        rows = find_rows(rows, X.shape[0])
        rows = rows[weights[rows] > 0]
        shape = len(rows), len(self._columns)
        if min(shape) < 2:
            raise InputError(
                f"selection needs at least 2 images and 2 concepts; got {shape[0]} sample(s), {shape[1]} feature(s)"
            )
        scale = "cosines" if isinstance(X, CosineSimilarities) else self.scale
        shard = shard if len(rows) >= shard.world_size else SINGLE_PROCESS
        row_weights = None if sample_weight is None else weights[rows] / weights[rows].mean()
        create_softmax = partial(
            Softmax, X, scale, self.temperature, rows, row_weights, self._columns, self._describe_column, shard
        )
        rng = np.random.default_rng(self.random_state)
        with use_float32_products(first_row := X[:1]):
            self._spectrum, self.scale_ = compute_spectrum(
                create_softmax, shape, first_row.device, self.solver, self.beta_e, self.beta_c, rng, shard
            )
        self._solved_beta_e = self.beta_e
        log.info(f"Read {shape[0]:,} images x {shape[1]:,} concepts as {self.scale_}.")
        self._apply_thresholds()
        if self.method == "diverse":
            self.selected_ = self._select_diverse(X, labels, rows, row_weights, rng)
        return self

    def compute_selection_frequency(
        self, X: Any, y: Any = None, *, rows: Any = None, n_subsamples: int = 20
    ) -> np.ndarray:
        """Return the fraction of `n_subsamples` fits, each on a random half of `rows`, that keep each concept."""
        self.check_parameters()
        _check_count("n_subsamples", n_subsamples)
        rng = np.random.default_rng(self.random_state)
        other = copy.copy(self)
        rows = find_rows(rows, len(X))
        halves = (np.sort(rng.permutation(rows)[: len(rows) // 2]) for _ in range(n_subsamples))
        selected = np.concatenate([other.fit(X, y, rows=half).selected_ for half in halves])
        return np.bincount(selected, minlength=other.n_features_in_) / n_subsamples

    def compute_logits(self, X: Any, columns: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the float32 logits of some `columns` and `rows` of `X`, which has the scale of the fitted matrix."""
        matrix = BaseSelector._validate_matrix(self, X)
        if matrix.shape[1] != self.n_features_in_:
            raise InputError(f"X has {matrix.shape[1]:,} concepts, and the fitted matrix had {self.n_features_in_:,}")
        like, rows = matrix[:1], np.arange(len(matrix)) if rows is None else rows
        if isinstance(matrix, CosineSimilarities):
            values = matrix.take_columns(columns)[to_device_like(rows, like)]
        else:
            values = matrix[to_device_like(rows[:, None], like), to_device_like(columns, like)]
        values = to_float64(values)
        if self.scale_ == "probabilities":
            values = np.log(values.clip(min=np.finfo(np.float32).tiny))
        return (values / self.temperature if self.scale_ == "cosines" else values).astype(np.float32)

    def with_thresholds(self, beta_e: float | None = None, beta_c: float | None = None) -> Self:
        """Return a fitted copy with other thresholds, without solving again. `beta_e` can only be lowered.

        "randomized" converged at the fit's own thresholds, so at others a few borderline concepts may differ from
        a new fit.
        """
        self.check_fitted()
        if self.method != "spectral":
            raise InputError(f"other thresholds need a new fit with method={self.method!r}; use method='spectral'")
        other = copy.copy(self)
        other.beta_e = self.beta_e if beta_e is None else beta_e
        other.beta_c = self.beta_c if beta_c is None else beta_c
        other.check_parameters()
        if other.beta_e > self._solved_beta_e:
            raise InputError(
                f"beta_e must be at most the fitted value {self._solved_beta_e}, got {other.beta_e}; "
                "fit once with the largest value to try"
            )
        return other._apply_thresholds()

    def sweep(self, beta_e: Sequence[float], beta_c: Sequence[float]) -> list[dict[str, Any]]:
        """Count the components and kept concepts for each pair of thresholds (Figure 5), as table rows."""
        trials = starmap(self.with_thresholds, product(np.ravel(beta_e).tolist(), np.ravel(beta_c).tolist()))
        return [
            {
                "beta_e": trial.beta_e,
                "beta_c": trial.beta_c,
                "components": trial.n_components_,
                "concepts": len(trial.selected_),
            }
            for trial in trials
        ]

    def ranking(self) -> list[dict[str, Any]]:
        """List the concepts, best first (Table 17), as table rows that `pandas.DataFrame` takes."""
        self.check_fitted()
        selected = set(self.selected_.tolist())
        order = self._columns[argsort_descending(self.scores_[self._columns])]
        fractions = np.cumsum(self.scores_[order]) / self.scores_.sum()
        return [
            {
                "rank": rank,
                "concept": self.get_concept_name(column),
                "column": column,
                "score": float(self.scores_[column]),
                "cumulative_share": fraction,
                "selected": column in selected,
            }
            for rank, (column, fraction) in enumerate(zip(order.tolist(), fractions.tolist(), strict=True), start=1)
        ]

    def leading_concepts(self, n_components: int = 10, n_concepts: int = 5) -> list[list[tuple[str, float]]]:
        """For each leading component, list the concepts of largest weight with their weights (Figure 2c)."""
        self.check_fitted()
        return [
            [
                (self.get_concept_name(column), float(weights[column]))
                for column in argsort_descending(np.abs(weights))[:n_concepts]
            ]
            for weights in self._build_components(min(n_components, self.n_components_))
        ]

    @property
    def components_(self) -> np.ndarray:
        return self._build_components(self.n_components_)

    def get_concept_name(self, column: int | np.integer) -> str:
        """Return a column's concept, or its index if the columns have no names."""
        return str(column if self.concepts_ is None else self.concepts_[column])

    def check_parameters(self) -> None:
        """Raise on a parameter out of range. `fit` calls this; call it yourself before costly embedding."""
        for name, fraction in (("beta_e", self.beta_e), ("beta_c", self.beta_c)):
            if not isinstance(fraction, Real) or not 0 < fraction <= 1:
                raise InputError(f"{name} must be in (0, 1] (write 95% as 0.95), got {fraction!r}")
        for name, literal in (("solver", defaults.Solver), ("scale", defaults.Scale), ("method", defaults.Method)):
            if getattr(self, name) not in (choices := get_args(literal)):
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        if not isinstance(self.temperature, Real) or not 0 < self.temperature < np.inf:
            raise InputError(f"temperature must be a positive number, got {self.temperature!r}")
        if self.exclude_similar is not None and not (
            isinstance(self.exclude_similar, Real) and 0 < self.exclude_similar < 1
        ):
            raise InputError(f"exclude_similar must be a cosine in (0, 1), got {self.exclude_similar!r}")
        for name in ("n_concepts", "max_concepts"):
            if getattr(self, name) is not None:
                _check_count(name, getattr(self, name))
        if self.n_concepts and self.max_concepts and self.n_concepts > self.max_concepts:
            raise InputError(f"n_concepts={self.n_concepts} exceeds max_concepts={self.max_concepts}")

    def _find_kept_and_allowed_columns(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of `keep`, and the indices of the columns that are not excluded."""
        excluded = find_columns(self.exclude, self.concepts_, np.zeros(X.shape[1], bool), "exclude")
        named_columns = np.flatnonzero(excluded)
        if duplicates := find_duplicate_columns(X, self.concepts_):
            log.info(f"Merged {len(duplicates):,} duplicate columns, which would have split their softmax.")
            excluded[duplicates] = True
        kept = find_columns(self.keep, self.concepts_, excluded, "keep")
        if self.exclude_similar is not None:
            if not (isinstance(X, CosineSimilarities) and len(named_columns)):
                raise InputError(
                    "exclude_similar needs exclude, and the text embeddings: CosineSimilarities in Python, and "
                    "--images or --text-embeddings by command"
                )
            similar = X.find_similar_concepts(named_columns, self.exclude_similar) & ~kept & ~excluded
            log.info(f"Excluded {similar.sum():,} further concepts that are similar to the excluded ones.")
            excluded |= similar
        for name in ("n_concepts", "max_concepts"):
            if kept.sum() > (getattr(self, name) or np.inf):
                raise InputError(f"{name} is {getattr(self, name)}, but {kept.sum()} concepts must be kept")
        if (self.n_concepts or 0) > (allowed_count := np.count_nonzero(~excluded)):
            raise InputError(
                f"n_concepts={self.n_concepts} exceeds the {allowed_count:,} feature(s) that are available"
            )
        return kept, np.flatnonzero(~excluded)

    def _select_diverse(
        self, X: Any, labels: np.ndarray, rows: np.ndarray, weights: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        if weights is not None:  # in proportion to the weights, without the duplicates that would be neighbours
            rows = rows[rng.random(len(rows)) * np.sort(weights)[-2] <= weights]
        rows = np.sort(rng.permutation(rows)[: diverse.MAX_SAMPLE_SIZE])
        count = len(self.selected_)
        spectral_count = len(select_by_score(self.scores_, self.beta_c))
        candidates = self._rank_columns(diverse.count_candidates(count, spectral_count))
        logits = self.compute_logits(X, candidates, rows)
        return candidates[diverse.select_diverse(logits, labels[rows], count, self._keep_mask.sum())]

    def _rank_columns(self, count: int) -> np.ndarray:
        """Return the columns of `keep`, then the best others, `count` in all."""
        priorities = self.scores_ + 2 * self.scores_.max() * self._keep_mask
        return self._columns[argsort_descending(priorities[self._columns], count)]

    def _validate_matrix(self, X: Any) -> Any:
        """Check the shape. Values are checked during the solver's first pass, which saves a separate pass."""
        matrix = X if isinstance(X, CosineSimilarities) else as_array(X)
        if len(matrix.shape) != 2:
            raise InputError(f"expected a matrix of images x concepts, not shape {tuple(matrix.shape)}")
        return matrix

    def check_fitted(self) -> None:
        if not hasattr(self, "selected_"):
            raise InputError("the selector is not fitted; call fit first")

    def check_column_order(self, X: Any) -> None:
        """Raise if `X` is a DataFrame that has a concept of the fit in another column."""
        self.check_fitted()
        names: Any = getattr(self, "feature_names_in_", self.concepts_)
        if names is not None and (headers := get_headers(X)) and (moved := find_moved_name(names, headers)):
            raise InputError(
                f"X has {headers[moved[0]]!r} at column {moved[0]}, and the fitted matrix had it at {moved[1]}; "
                "the feature names must be in the same order as they were in fit"
            )

    def check_matrix_scale(self, X: Any) -> None:
        """Raise if `X` clearly has another scale than the one that the fit detected."""
        if self.scale == "auto":
            sample = BaseSelector._validate_matrix(self, X)[:_SCALE_SAMPLE_SIZE]
            check_scale(to_float64(sample)[:, self._columns], self.scale_)

    def _describe_column(self, position: int) -> str:
        column = self._columns[position]
        return f"column {column}" + ("" if self.concepts_ is None else f" ({self.concepts_[column]!r})")

    def _apply_thresholds(self) -> Self:
        spectrum = self._spectrum.truncate_to_variance(self.beta_e)
        self.solver_, self.residual_ = spectrum.solver, spectrum.residual
        self.n_components_ = len(spectrum.eigenvalues)
        self.explained_variance_ = spectrum.eigenvalues
        self.explained_variance_ratio_ = spectrum.eigenvalues / spectrum.variances.sum()
        self.scores_ = np.zeros(self.n_features_in_)
        self.scores_[self._columns] = spectrum.scores

        spectral_count = np.count_nonzero(~self._keep_mask[select_by_score(self.scores_, self.beta_c)])
        count = self.n_concepts or min(spectral_count + self._keep_mask.sum(), self.max_concepts or len(self._columns))
        selected = np.sort(self._rank_columns(count))
        self.selected_ = selected[argsort_descending(self.scores_[selected])]
        return self

    def _build_components(self, count: int) -> np.ndarray:
        """Expand the first `count` eigenvectors to all columns, each signed so that its largest weight is positive."""
        vectors = to_host(self._spectrum.eigenvectors[:, :count])
        signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])
        components = np.zeros((count, self.n_features_in_), vectors.dtype)
        components[:, self._columns[self._spectrum.columns]] = (vectors * signs).T
        return components


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be an integer of at least 1, got {value!r}")
