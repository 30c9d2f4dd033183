"""The page's requests, as calls of an `ActiveLearner`. The key names are those that the page sends."""

import threading
from itertools import count, takewhile
from typing import Any, Literal

import msgspec
import numpy as np

from conceptfilter import InputError
from conceptfilter.io import encode_table
from conceptfilter.runtime import log
from gcd_trainer.cluster.result import ClusteringResult
from gcd_trainer.labels import parse_indices
from gcd_trainer.learner import ActiveLearner
from gcd_trainer.review.images import ImageStore
from gcd_trainer.review.spot_check import draw_check_row
from gcd_trainer.review.views import Views
from gcd_trainer.run.export import ExportMode, export_clusters
from gcd_trainer.run.tables import JUNK, LABELLED, build_prediction_rows

_MIN_SAVE_DELAY_SECONDS, _ROWS_PER_SECOND_OF_DELAY = 2, 10_000  # writing large tables slows the next answers


class Query(msgspec.Struct, rename="camel"):
    view: str = ""
    name: str = ""
    row: int = 0
    order: str = ""
    filter: str = ""
    rows: list[int] = []
    skipped: list[int] = []
    is_spot_check: bool = False
    mode: ExportMode = "auto"


class Edit(msgspec.Struct, rename="camel"):
    action: Literal["label", "confirm", "exclude", "junk", "rename", "split", "dismiss", "undo", "redo"]
    revision: int
    rows: list[int] = []
    name: str = ""
    names: list[str] = []  # for "confirm": the label that the page showed for each row
    source: str | None = None  # the cluster that is open
    is_new_class: bool = False
    joins_bursts: bool = True
    is_spot_check: bool = False
    skips_answered: bool = False  # for a whole page, which may be older than an answer about one of its photos


class ReviewSession:
    """Thread-safe. The run's tables are rewritten in the background once the edits pause."""

    def __init__(self, learner: ActiveLearner) -> None:
        assert learner.run
        self._learner, self._run = learner, learner.run
        self._lock = threading.RLock()
        self._save_lock = threading.Lock()
        self._save_timer = threading.Timer(0, self.save_results)
        self._saved_revision = 0  # a kill may have left the tables behind any later one
        self.images = ImageStore(self._run.paths, self._run.clusterer.model_)
        self._views = Views(learner, self._run, self.images.is_blank)
        self._schedule_save()

    def answer_query(self, kind: str, query: Query) -> Any:
        if kind == "export":
            return {"directory": self._export_directories(query.mode)}
        with self._lock:
            views, row_count = self._get_views(), len(self._run.paths)
            rows = np.array(parse_indices(query.rows, row_count), int)
            (row,) = parse_indices(query.row, row_count)
            match kind:
                case "revision":
                    return {"revision": views.revision}
                case "state":
                    return views.describe_state()
                case "photos":
                    return views.list_photos(query.view, query.name, row, query.order, query.filter)
                case "status":
                    return views.describe_rows(rows)
                case "details" if len(rows):
                    return views.describe_details(rows)
                case "question":
                    return {"row": self._choose_question(query)}
        raise InputError(f"invalid request {kind!r}")

    def apply_edit(self, edit: Edit) -> dict[str, Any]:
        """Return the new state, once the edit is on disk."""
        with self._lock:
            views, learner = self._get_views(), self._learner
            names = {edit.source, *edit.names, *[edit.name] * (not edit.is_new_class)} - {None, ""}
            if absent := names - set(learner.estimator_.classes_):
                raise InputError(f"Another tab or an undo has removed {min(map(str, absent))!r}, so nothing was saved.")
            if edit.revision != views.revision and edit.action in ("undo", "redo"):
                raise InputError("Another tab has changed this run, so nothing was saved. Look again, and repeat it.")
            rows = parse_indices(edit.rows, len(learner.labels_))
            frames = views.expand_bursts(rows) if edit.joins_bursts else [np.array([row]) for row in rows]
            rows = [row for part in frames for row in part.tolist()]
            was_correct = self._judge_prediction(edit) if edit.is_spot_check and rows else None
            match edit.action:
                case "label":
                    learner.add_labels(rows, edit.name, source=edit.source, was_correct=was_correct)
                case "confirm":
                    labels = {
                        row: name for name, part in zip(edit.names, frames, strict=False) for row in part.tolist()
                    }
                    for row in views.find_answered_rows(labels) if edit.skips_answered else ():
                        del labels[row]
                    learner.add_labels(list(labels), list(labels.values()))
                case "exclude":
                    learner.exclude_label(rows, edit.name, was_correct=was_correct)
                case "junk":
                    learner.mark_junk(rows, was_correct=was_correct)
                case "rename":
                    learner.relabel_cluster(edit.source or "", edit.name)
                case "split":
                    learner.split_cluster(edit.source or "")
                case "dismiss":
                    learner.dismiss_merge(edit.source or "", edit.name)
                case "undo":
                    learner.undo()
                case "redo":
                    learner.redo()
            self._schedule_save()
            return self._get_views().describe_state()

    def encode_download(self, file_name: str) -> bytes:
        rows = self._build_rows()
        if file_name == "manifest.csv":
            rows = [
                {"path": row["path"], "label": row["name"] * (row["status"] == LABELLED)}
                for row in rows
                if row["status"] != JUNK
            ]
        if not rows or file_name not in ("labels.csv", "manifest.csv"):
            raise InputError(f"there is nothing to download as {file_name}")
        return encode_table(rows)

    def save_results(self) -> None:
        self._save_timer.cancel()
        with self._save_lock:
            with self._lock:
                revision, estimator = self._get_views().revision, self._learner.estimator_
            try:
                if revision != self._saved_revision:
                    self._run.write_results(estimator)
                    self._saved_revision = revision
            except (InputError, OSError) as error:
                log.warning(f"Your answers are saved, but the tables were not updated: {error}")

    def _schedule_save(self) -> None:
        self._save_timer.cancel()
        delay = max(_MIN_SAVE_DELAY_SECONDS, len(self._run.paths) / _ROWS_PER_SECOND_OF_DELAY)
        self._save_timer = threading.Timer(delay, self.save_results)
        self._save_timer.start()

    def _get_views(self) -> Views:
        if self._learner.refresh().history.revision != self._views.revision:
            self._views = Views(self._learner, self._run, self.images.is_blank)
        return self._views

    def _judge_prediction(self, edit: Edit) -> bool:
        """An answer that only names the photo's cluster confirms the prediction."""
        predicted = self._learner.labels_[edit.rows[0]]
        names_cluster = edit.is_new_class and predicted not in self._learner.state.chosen_names
        return edit.action == "label" and (edit.name == predicted or names_cluster)

    def _choose_question(self, query: Query) -> int | None:
        learner = self._learner
        if not query.is_spot_check:
            return next(iter(learner.select_queries(1, skip=query.skipped).tolist()), None)
        # A photo that was answered with "not this class" has been checked, but is not confirmed.
        is_skipped = np.zeros(len(learner.labels_), bool)
        checks = takewhile(lambda annotation: annotation.was_correct is not None, reversed(learner.history.annotations))
        is_skipped[[row for check in checks for row in check.statements[-1].rows]] = True
        return draw_check_row(learner.is_confirmed, is_skipped)

    def _build_rows(self) -> list[dict[str, Any]]:
        with self._lock:
            estimator = self._learner.refresh().estimator_
        return build_prediction_rows(
            self._run.paths, ClusteringResult.from_model(estimator.model_), estimator.classes_.tolist()
        )

    def _export_directories(self, mode: ExportMode) -> str:
        directory = next(path for index in count(1) if not (path := self._run.path / f"export-{index}").exists())
        export_clusters(self._build_rows(), directory, mode)
        return (
            str(directory.resolve()) + ", without the photos in its missing.csv" * (directory / "missing.csv").exists()
        )
