"""Category discovery with a person in the loop. Needs no torch."""

__lazy_modules__ = ["gcd_trainer.run.summary", "gcd_trainer.run.reviewed", "gcd_trainer.upgrade"]

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from conceptfilter import InputError
from conceptfilter.io import casefold_name
from gcd_trainer.annotations import Annotation, AnnotationHistory, AnnotationState, Name, Statement, format_cluster_name
from gcd_trainer.cluster.kmeans import split_in_two
from gcd_trainer.cluster.queries import compute_doubt, select_queries
from gcd_trainer.cluster.updating import ModelUpdater
from gcd_trainer.discovery import CategoryDiscovery
from gcd_trainer.labels import parse_indices, parse_labels
from gcd_trainer.run.reviewed import ReviewedRun
from gcd_trainer.run.summary import RunSummary
from gcd_trainer.upgrade import upgrade_run

_ANCHOR_COUNT = 20


class ActiveLearner:
    """Improve a clustering by answering questions about it. Every edit reclusters at once, and can be undone.

    An answer spreads to similar rows, and is never overridden. Clusters keep their labels across edits. The
    parameters are those of `CategoryDiscovery` and of its `fit`.

    Attributes
    ----------
    labels_ : ndarray of shape (n_images,)
        Each row's label; None or -1 for junk.
    confidence_ : ndarray of shape (n_images,)
        The probability that it is right; 1 for a row that was labelled or marked as junk.
    estimator_ : CategoryDiscovery
        Predicts further rows with the edits so far.
    run : ReviewedRun or None
        The run of `load`.

    Examples
    --------
    >>> X = np.repeat(np.eye(3, 8), 10, axis=0) + np.random.default_rng(0).normal(0, 0.05, (30, 8))
    >>> learner = ActiveLearner(X, ["fox"] * 5 + [None] * 5 + ["owl"] * 5 + [None] * 15)
    >>> learner.add_labels(learner.select_queries(1), ["hare"]).labels_[[9, 19, 29]].tolist()
    ['fox', 'owl', 'hare']
    """

    history: AnnotationHistory

    def __init__(
        self, X: Any, y: Any = None, *, n_classes: int | Literal["auto", "known"] = "auto", random_state: int = 0
    ) -> None:
        self._initialise_state(CategoryDiscovery(n_classes, random_state).fit(X, y), AnnotationHistory(), None)

    @classmethod
    def load(
        cls,
        run_directory: str | os.PathLike[str],
        *,
        image_root: str | os.PathLike[str] | None = None,
        student: str | None = None,
    ) -> Self:
        """Continue the review of a run. Each edit is stored in it; `save` brings its tables up to date.

        `image_root` and `student` say where the images and, for a run of format 1, the pretrained student have moved.
        """
        upgrade_run(Path(run_directory), image_root, student)
        run, learner = ReviewedRun(Path(run_directory), image_root), cls.__new__(cls)
        learner._initialise_state(run.clusterer, run.history, run)
        return learner

    def save(self) -> RunSummary:
        """Rewrite the tables and the report of the run that was loaded."""
        if self.run is None:
            raise InputError("only a learner from ActiveLearner.load has a run; use estimator_.save(path)")
        self.refresh()
        return self.run.write_results(self.estimator_)

    def select_queries(self, n_queries: int = 1, *, skip: Any = ()) -> np.ndarray:
        """Return the most informative unlabelled rows, best first, other than those in `skip`."""
        if not isinstance(n_queries, Integral) or n_queries < 0:
            raise InputError(f"n_queries must be a non-negative integer, got {n_queries!r}")
        is_candidate = ~self.is_confirmed
        is_candidate[parse_indices(skip, len(is_candidate))] = False
        return select_queries(self.estimator_.model_, self._updater.parts, is_candidate, int(n_queries))

    def select_doubtful(self, page_size: int = 48) -> np.ndarray:
        """Return the unconfirmed rows: two pages of queries, then the rest by doubt. Each page is sorted by cluster."""
        rows = np.flatnonzero(~self.is_confirmed)
        rows = rows[np.argsort(-compute_doubt(self.estimator_.model_)[rows], kind="stable")]
        queries = self.select_queries(2 * page_size)
        rows = np.concatenate([queries, rows[~np.isin(rows, queries)]])
        return rows[np.lexsort((self.estimator_.model_.clusters[rows], np.arange(len(rows)) // page_size))]

    def add_labels(
        self, indices: Any, labels: Any, *, source: Name | None = None, was_correct: bool | None = None
    ) -> Self:
        """Label rows with known or new labels: one for all, or one for each.

        A new label names the whole cluster of its row, unless that is `source`, out of which the rows then move.
        `was_correct` records the outcome of a spot check.
        """
        rows = parse_indices(indices, len(self.labels_))
        values = [labels] * len(rows) if np.ndim(labels) == 0 else labels
        rows_by_name: dict[Name, list[int]] = {}
        for row, name in dict(zip(rows, self._parse_names(values, len(rows)), strict=True)).items():
            rows_by_name.setdefault(name, []).append(row)
        # A number may be a new class that only happens to equal a cluster's.
        referenced = [name for name in rows_by_name if isinstance(name, str)]
        unlabelled = set(referenced) - set(self.labels_[self.is_confirmed].tolist())
        statements = self._anchor_clusters([*unlabelled, source], except_rows=rows)
        statements += self._rename_anchored_clusters(rows_by_name, source)
        statements += [Statement("label", part, name) for name, part in rows_by_name.items()]
        target = repr(*rows_by_name) if len(rows_by_name) == 1 else f"{len(rows_by_name)} classes"
        return (
            self._record_annotation(f"label {_format_count(rows)} as {target}", statements, was_correct)
            if rows
            else self
        )

    def exclude_label(self, indices: Any, label: Name, *, was_correct: bool | None = None) -> Self:
        """State that the rows are not of the class or cluster `label`."""
        rows, name = parse_indices(indices, len(self.labels_)), self._find_name(label)
        if name not in self.labels_[np.setdiff1d(np.arange(len(self.labels_)), rows)] and name in self.labels_[rows]:
            raise InputError(f"that would exclude every image of {name!r} from it; rename or merge the cluster instead")
        statements = [*self._anchor_clusters([name], except_rows=rows), Statement("exclude", rows, name)]
        return self._record_annotation(f"exclude {_format_count(rows)} from {name!r}", statements, was_correct)

    def mark_junk(self, indices: Any, *, was_correct: bool | None = None) -> Self:
        rows = parse_indices(indices, len(self.labels_))
        return (
            self._record_annotation(f"mark {_format_count(rows)} as junk", [Statement("junk", rows)], was_correct)
            if rows
            else self
        )

    def rename_cluster(self, label: Name, new_label: Name) -> Self:
        name, (new_name,) = self._find_name(label), self._parse_names([new_label], 1)
        if new_name != name and new_name in self._get_names():
            raise InputError(f"the label {new_name!r} is in use; merge_clusters joins two clusters")
        new_name = " ".join(str(new_label).split()) if new_name == name and isinstance(name, str) else new_name
        statements = [*self._anchor_clusters([name]), self._create_rename(name, new_name)]
        return self._record_annotation(f"rename {name!r} to {new_name!r}", statements)

    def merge_clusters(self, labels: Iterable[Name], *, into: Name | None = None) -> Self:
        """Join clusters under the label `into`: by default the first that has labelled rows, or else the first."""
        names = list(dict.fromkeys(map(self._find_name, labels)))
        if len(names) < 2:
            raise InputError(f"merging needs at least two different clusters, got {names}")
        labelled_names = set(self.labels_[self.is_confirmed].tolist())
        target = max(names, key=labelled_names.__contains__) if into is None else self._find_name(into)
        renames = [self._create_rename(name, target) for name in names if name != target]
        description = f"merge {', '.join(repr(rename.name) for rename in renames)} into {target!r}"
        return self._record_annotation(description, [*self._anchor_clusters([*names, target]), *renames])

    def relabel_cluster(self, label: Name, new_label: Name) -> Self:
        """Merge a cluster into `new_label` if that is another cluster's label, or else rename it."""
        name, (new_name,) = self._find_name(label), self._parse_names([new_label], 1)
        if new_name != name and new_name in self._get_names():
            return self.merge_clusters([name, new_name], into=new_name)
        return self.rename_cluster(name, new_label)

    def split_cluster(self, label: Name) -> Self:
        """Split a cluster in two. The part with more labelled rows, or else the larger, keeps the label."""
        name, is_confirmed = self._find_name(label), self.is_confirmed
        rows = self._list_members(name)
        parts = split_in_two(self.estimator_.model_.reference.smooth_rows(rows)) if len(rows) else rows
        is_new = parts == (0 if 2 * parts[is_confirmed[rows]].sum() > is_confirmed[rows].sum() else 1)
        if is_new.all() or not (is_new & ~is_confirmed[rows]).any():
            raise InputError(f"{name!r} cannot be split: it has too few unlabelled images that differ")
        new_name = next(self._generate_unused_names(self._get_names()))
        # Anchoring every row replaces earlier anchors, which would vote for the old label in the new part.
        statements = [
            Statement("anchor", rows[~is_new].tolist(), name),
            Statement("anchor", rows[is_new & ~is_confirmed[rows]].tolist(), new_name),
            Statement("dismiss", name=name, other=new_name),
        ]
        return self._record_annotation(f"split {new_name!r} from {name!r}", statements)

    def dismiss_merge(self, label: Name, other: Name) -> Self:
        """State that two clusters are different classes, so that their merge is not suggested."""
        name, other = self._find_name(label), self._find_name(other)
        statements = [*self._anchor_clusters([name, other]), Statement("dismiss", name=name, other=other)]
        return self._record_annotation(f"keep {name!r} and {other!r} apart", statements)

    @contextmanager
    def group_edits(self, description: str) -> Iterator[None]:
        """Store the edits inside as one step of undo, or none of them if one fails."""
        history, self.history = self.history, AnnotationHistory()
        self.history.annotations = list(history.annotations)
        self.history.revision = history.revision
        try:
            yield
            edits = self.history.annotations[len(history.annotations) :]
            if edits:
                history.append(Annotation(description, [statement for edit in edits for statement in edit.statements]))
        finally:
            self.history, self._revision = history, -1
            self.refresh()

    def undo(self) -> Self:
        """Take back the last edit, if there is one."""
        self.history.refresh()
        if self.history.annotations:
            self.history.undo()
        return self.refresh()

    def redo(self) -> Self:
        self.history.refresh()
        if self.history.undone:
            self.history.redo()
        return self.refresh()

    def refresh(self) -> Self:
        """Recluster if the annotations have changed, also in another process."""
        self.history.refresh()
        if self._revision != self.history.revision:
            self._recluster()
            self._revision = self.history.revision
        return self

    @property
    def is_confirmed(self) -> np.ndarray:
        """A mask of the rows that were labelled or marked as junk."""
        return (self.estimator_.model_.labels >= 0) | self.state.is_junk

    @cached_property
    def _updater(self) -> ModelUpdater:
        return ModelUpdater(self._base.model_)

    def _initialise_state(self, base: CategoryDiscovery, history: AnnotationHistory, run: ReviewedRun | None) -> None:
        self._base, self._revision = base, -1
        self.history, self.run = history, run
        self.refresh()

    def _record_annotation(
        self, description: str, statements: list[Statement], was_correct: bool | None = None
    ) -> Self:
        self.history.append(Annotation(description, statements, was_correct))
        return self.refresh()

    def _recluster(self) -> None:
        base_names, base_model = self._base.classes_.tolist(), self._base.model_
        self.state = AnnotationState(base_names[: base_model.labels.max() + 1], base_model.labels, base_model.clusters)
        self.estimator_ = self._base
        if self.history.annotations:
            used_names, evidence = self.state.apply_annotations(self.history.annotations).get_evidence()
            model, indices = self._updater.update_model(evidence)
            names = self._name_classes(dict(zip(indices.tolist(), used_names, strict=True)), model.class_count)
            self.estimator_ = copy.copy(self._base).set_model(model, names)
        self.labels_ = self.estimator_.labels_
        self.confidence_ = np.where(self.is_confirmed, 1, self.estimator_.confidence_)

    def _name_classes(self, used_names: dict[int, Name], class_count: int) -> list[Name]:
        """A cluster without labels keeps its first name, unless a person has used that for something else."""
        first_names = self._base.classes_.tolist()
        if any(isinstance(name, str) for name in used_names.values()):
            first_names = list(map(format_cluster_name, first_names))
        taken = set(map(_normalise_name, self.state.used_names))
        unused = self._generate_unused_names(first_names)
        names = {
            index: name for index, name in enumerate(first_names) if _normalise_name(name) not in taken
        } | used_names
        return [names[index] if index in names else next(unused) for index in range(class_count)]

    def _rename_anchored_clusters(self, rows_by_name: dict[Name, list[int]], source: Name | None) -> list[Statement]:
        """Let a new label name a cluster that nobody has named, although its anchors would outvote one answer."""
        unnamed, renames = self.state.used_names - self.state.chosen_names - {source, *rows_by_name}, {}
        for name, rows in rows_by_name.items():
            old_name, *others = set(self.labels_[rows].tolist())
            if old_name in unnamed and not others and name not in self._get_names():
                renames[old_name] = self._create_rename(old_name, name)
        return list(renames.values())

    def _create_rename(self, name: Name, new_name: Name) -> Statement:
        rows = self._list_members(name)
        is_given = (self.estimator_.model_.labels[rows] >= 0) & ~self.state.is_answered[rows]
        return Statement("rename", _sample_rows(rows[is_given] if is_given.any() else rows), name, new_name)

    def _anchor_clusters(self, names: Iterable[Any], except_rows: Sequence[int] = ()) -> list[Statement]:
        """Tie each name to a sample of its cluster's more confident rows."""
        statements = []
        for name in set(names) & set(self._get_names()):
            rows = np.setdiff1d(self._list_members(name), except_rows)
            rows = rows[np.argsort(-self.confidence_[rows], kind="stable")[: 1 + 3 * len(rows) // 4]]
            statements.append(Statement("anchor", _sample_rows(rows), name))
        return sorted(statements, key=lambda statement: str(statement.name))

    def _list_members(self, name: Name) -> np.ndarray:
        return np.flatnonzero(self.estimator_.model_.clusters == self._get_names().index(name))

    def _get_names(self) -> list[Any]:
        return self.estimator_.classes_.tolist()

    def _find_name(self, label: Any) -> Name:
        names = {_normalise_name(name): name for name in self._get_names()}
        if (key := _normalise_name(label)) not in names:
            raise InputError(f"no cluster has the label {label!r}")
        return label if isinstance(label, str) and label in self._get_names() else names[key]

    def _parse_names(self, labels: Any, label_count: int) -> list[Name]:
        """Spell each label as the class that it differs from in case or spacing only."""
        spellings, names = {_normalise_name(name): name for name in self._get_names()}, []
        used_types = set(map(type, self.state.chosen_names)) | ({str} if self.run else set())
        existing_names = set(self._get_names())
        # A run stores numbers as text, padded with zeros.
        numbered_names = {int(name): name for name in existing_names if name.isdecimal()} if self.run else {}
        for label in parse_labels(labels, label_count, reads_null_text=False):
            if label is None:
                raise InputError("a label must not be None, NaN, -1 or empty; mark_junk marks images without a class")
            if self.run and isinstance(label, int):
                label = numbered_names.get(label, str(label))
            if used_types - {type(label)}:
                raise InputError(
                    f"labels must be all text or all whole numbers, and {label!r} is unlike the earlier ones"
                )
            spelling = " ".join(label.split()) if isinstance(label, str) else label
            names.append(label if label in existing_names else spellings.setdefault(_normalise_name(label), spelling))
        return names

    def _generate_unused_names(self, names: Sequence[Name]) -> Iterator[Name]:
        taken = {_normalise_name(name) for name in (*names, *self.state.used_names, *self._base.classes_.tolist())}
        uses_text = any(isinstance(name, str) for name in names)
        candidates = (
            format_cluster_name(number) if uses_text else number for number in count(len(self._base.classes_))
        )
        return (name for name in candidates if name not in taken)


def _normalise_name(name: Any) -> Any:
    return casefold_name(name) if isinstance(name, str) else name


def _sample_rows(rows: np.ndarray) -> list[int]:
    return rows[:: 1 + len(rows) // _ANCHOR_COUNT].tolist()


def _format_count(rows: Sequence[int]) -> str:
    return f"{len(rows):,} photo{'s' * (len(rows) != 1)}"
