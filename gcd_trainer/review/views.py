"""What the page shows of one revision of a learner, as JSON values. `static/api.js` declares the keys."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from conceptfilter import InputError
from gcd_trainer.cluster.result import ClusteringResult
from gcd_trainer.learner import ActiveLearner
from gcd_trainer.review.spot_check import estimate_accuracy
from gcd_trainer.run.reviewed import ReviewedRun

_EXAMPLE_COUNT = 4
_LIKELY_CLASS_COUNT = 6
_MAX_MERGES, _MIN_MERGE_COSINE = 4, 0.7
_MAX_SIMILAR = 500
_TARGET_ACCURACY = 0.95


class Views:
    """`is_blank` marks the photos that are known to be blank."""

    def __init__(self, learner: ActiveLearner, run: ReviewedRun, is_blank: np.ndarray) -> None:
        self.revision, self._learner, self._run, self._is_blank = learner.history.revision, learner, run, is_blank
        self._model = learner.estimator_.model_
        self._names = learner.estimator_.classes_.tolist()
        self._result = ClusteringResult.from_model(self._model)
        self._is_confirmed = learner.is_confirmed
        self._bursts = self._model.reference.bursts

    def describe_state(self) -> dict[str, Any]:
        history, is_confirmed = self._learner.history, self._is_confirmed
        accuracy = estimate_accuracy(history.annotations, is_confirmed.mean())
        clusters = self._describe_clusters()
        return {
            "revision": self.revision,
            "title": self._run.path.resolve().name,
            "total": len(is_confirmed),
            "confirmed": int(is_confirmed.sum()),
            "undo": history.annotations[-1].description if history.annotations else None,
            "redo": history.undone[-1].description if history.undone else None,
            "counts": {
                view: len(self._join_bursts(self._list_rows(view))[0]) for view in ("suspects", "odd", "bursts", "junk")
            },
            "clusters": clusters,
            "merges": self._suggest_merges(),
            "accuracy": accuracy,
            "next": dict(zip(("text", "action", "view"), self._choose_next_step(accuracy), strict=True)),
        }

    def list_photos(self, view: str, name: str, row: int, order: str, text: str) -> dict[str, Any]:
        rows = self._list_rows(view, name, row)
        if view == "cluster":  # unconfirmed photos first, each part by confidence
            confidence = self._model.confidence[rows]
            rows = rows[np.lexsort((confidence if order == "doubt" else -confidence, self._is_confirmed[rows]))]
        if text:
            paths, text = self._run.paths, text.casefold()
            rows = rows[np.array([text in os.path.basename(paths[row]).casefold() for row in rows.tolist()], bool)]
        rows, sizes = (rows, np.ones_like(rows)) if view == "frames" or text else self._join_bursts(rows)
        return {"rows": rows.tolist(), "burstSizes": sizes.tolist()} | self.describe_rows(rows)

    def describe_rows(self, rows: np.ndarray) -> dict[str, Any]:
        return {
            "names": self._learner.labels_[rows].tolist(),
            "confirmed": self._is_confirmed[rows].tolist(),
            "confidence": self._model.confidence[rows].astype(float).round(2).tolist(),
        }

    def describe_details(self, rows: np.ndarray) -> dict[str, Any]:
        """Describe the first of `rows`, and the likeliest classes of all of them."""
        probabilities = self._model.compute_fitted_probabilities(rows).mean(axis=0)
        is_own = np.arange(len(probabilities)) == self._model.clusters[rows[0]]
        order = [cluster for cluster in np.lexsort((-probabilities, ~is_own)) if len(self._result.members[cluster])]
        return {
            "file": os.path.basename(self._run.paths[rows[0]]),
            "name": self._learner.labels_[rows[0]],
            "burstSize": int(np.count_nonzero(self._bursts == self._bursts[rows[0]])),
            "likely": [
                {
                    "name": self._names[cluster],
                    "probability": float(probabilities[cluster]),
                    "examples": self._list_examples(cluster, rows[0]),
                }
                for cluster in order[:_LIKELY_CLASS_COUNT]
            ],
        }

    def find_answered_rows(self, labels: dict[int, str]) -> list[int]:
        """Return the rows that have a label, are junk, or were excluded from their entry in `labels`."""
        excluded = {(row, self._names[cluster]) for row, cluster in self._model.exclusions.tolist()}
        return [row for row, name in labels.items() if self._is_confirmed[row] or (row, name) in excluded]

    def expand_bursts(self, rows: list[int]) -> list[np.ndarray]:
        """Return for each row the frames that its cell stands for."""
        keys = self._cell_keys
        frames = np.flatnonzero(np.isin(keys, keys[rows]))
        frames = frames[np.argsort(keys[frames], kind="stable")]
        starts, stops = (np.searchsorted(keys[frames], keys[rows], side) for side in ("left", "right"))
        return [frames[start:stop] for start, stop in zip(starts, stops, strict=True)]

    @cached_property
    def _cell_keys(self) -> np.ndarray:
        """The frames of a burst share a cell unless they are in different clusters."""
        return self._bursts * (len(self._names) + 1) + self._model.clusters + 1

    def _join_bursts(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, firsts, sizes = np.unique(self._cell_keys[rows], return_index=True, return_counts=True)
        return rows[np.sort(firsts)], sizes[np.argsort(firsts)]

    def _list_rows(self, view: str, name: str = "", row: int = 0) -> np.ndarray:
        model, is_unconfirmed = self._model, ~self._is_confirmed
        match view:
            case "cluster":
                return self._result.members[self._names.index(name)] if name in self._names else np.zeros(0, int)
            case "doubtful":
                return self._learner.select_doubtful()
            case "suspects":
                return np.array(self._suspects, int)
            case "odd":
                rows = np.flatnonzero(
                    is_unconfirmed & (self._is_blank | (model.rejector.distances > model.rejector.max_distance))
                )
                return rows[np.lexsort((-model.rejector.distances[rows], ~self._is_blank[rows]))]
            case "bursts":
                sizes = np.bincount(self._bursts)[self._bursts]
                return np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 1)]
            case "frames":
                return np.flatnonzero(self._bursts == self._bursts[row])
            case "similar":
                return np.argsort(-(model.reference.features @ model.reference.features[row]))[:_MAX_SIMILAR]
            case "junk":
                return np.flatnonzero(model.clusters < 0)
            case "all":
                return np.arange(len(is_unconfirmed))
        raise InputError(f"there is no view called {view!r}")

    @cached_property
    def _suspects(self) -> list[int]:
        """The given labels that seemed wrong in training or seem so now, and that nobody has answered since."""
        pairs = [*self._run.model.clusters.suspects, *self._model.find_suspected_label_errors()]
        return [row for row in dict(pairs) if self._model.labels[row] >= 0 and not self._learner.state.is_answered[row]]

    def _describe_clusters(self) -> list[dict[str, Any]]:
        """A cluster is new unless it has a label that the run was trained with."""
        result, first_labels = self._result, self._run.clusterer.model_.labels
        is_new = np.bincount(result.labels[(first_labels >= 0) & (result.labels >= 0)], minlength=len(self._names)) == 0
        nearest = result.find_nearest_clusters(~is_new)
        guesses = self._run.get_model(self._learner.estimator_).clusters.runners_up
        clusters = [
            {
                "name": self._names[cluster],
                "size": len(rows),
                "confirmed": int(self._is_confirmed[rows].sum()),
                "isNew": bool(is_new[cluster]),
                "typical": self._list_examples(cluster),
                "nearest": self._names[other] if is_new[cluster] and (other := nearest[cluster]) is not None else None,
                "guesses": guesses[cluster],
            }
            for cluster, rows in enumerate(result.members)
            if len(rows)
        ]
        return sorted(clusters, key=lambda cluster: not cluster["isNew"])

    def _list_examples(self, cluster: int, except_row: int | None = None) -> list[int]:
        rows = self._result.members[cluster][: 10 * _EXAMPLE_COUNT]
        return self._join_bursts(rows[rows != except_row])[0][:_EXAMPLE_COUNT].tolist()

    def _suggest_merges(self) -> list[dict[str, str]]:
        """Suggest joining a cluster without labels to a very similar one."""
        cosines, is_known = self._result.centroid_cosines, self._result.is_known
        is_pair = (
            ~is_known[:, None] & (is_known | np.tri(len(cosines), k=-1, dtype=bool)) & (cosines > _MIN_MERGE_COSINE)
        )
        pairs = [
            (self._names[source], self._names[target])
            for source, target in np.argwhere(is_pair)[np.argsort(-cosines[is_pair])]
        ]
        pairs = [pair for pair in pairs if frozenset(pair) not in self._learner.state.dismissed]
        return [{"source": source, "target": target} for source, target in pairs[:_MAX_MERGES]]

    def _choose_next_step(self, accuracy: dict[str, Any] | None) -> tuple[str, str, str]:
        if self._is_confirmed.all():
            return "You have confirmed every photo.", "Export", "export"
        is_checked = accuracy is not None and accuracy["isCurrent"]
        if accuracy and is_checked and accuracy["low"] >= _TARGET_ACCURACY:
            return (
                f"The spot check shows that at least {int(100 * accuracy['low'])}% of the labels are right.",
                "Export",
                "export",
            )
        if unnamed_count := sum(
            len(rows) > 0
            for rows, is_known in zip(self._result.members, self._result.is_known, strict=True)
            if not is_known
        ):
            return (
                f"Clusters without a confirmed photo: {unnamed_count:,}. One answer about a typical photo names each.",
                "Answer questions",
                "questions",
            )
        error_count = round(float((1 - self._learner.confidence_).sum()))
        is_failing = accuracy is not None and is_checked and accuracy["estimate"] < _TARGET_ACCURACY
        if is_failing or error_count > (1 - _TARGET_ACCURACY) / 2 * len(self._is_confirmed):
            return (
                f"The model expects about {error_count:,} wrong labels, and shows the likeliest first.",
                "Review doubtful photos",
                "doubtful",
            )
        return (
            "The model has few doubts left. Random photos will show whether it is right.",
            "Run a spot check",
            "check",
        )
