"""What a person has said about the images, as a history that can be undone, and the state that it adds up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from gcd_trainer.cluster.updating import Evidence

type Name = str | int


def format_cluster_name(name: Name) -> str:
    return name if isinstance(name, str) else f"cluster {name}"


@dataclass(frozen=True)
class Statement:
    """The field names and kinds are stored in a run's annotation log.

    - "label", "exclude": `rows` are, or are not, of the class `name`.
    - "junk": `rows` are of no class.
    - "anchor": `rows` are typical of the cluster called `name`, which keeps that name when it is reclustered.
    - "rename": `name` becomes `other`, which merges the two if `other` exists. `rows` are a sample of the class,
      which tells it from another class that a later training was given under `name`.
    - "dismiss": `name` and `other` are different classes.
    """

    kind: Literal["label", "exclude", "junk", "anchor", "rename", "dismiss"]
    rows: list[int] = field(default_factory=list)
    name: Name | None = None
    other: Name | None = None


@dataclass(frozen=True)
class Annotation:
    """One step of undo."""

    description: str
    statements: list[Statement]
    was_correct: bool | None = None  # in a spot check: whether the model had the answer right


class AnnotationHistory:
    """The annotations in effect and those undone, in memory. `revision` grows with every change."""

    def __init__(self) -> None:
        self.annotations: list[Annotation] = []
        self.undone: list[Annotation] = []  # the last is the first to redo
        self.revision = 0

    def refresh(self) -> None:
        """Read what other processes have changed."""

    def append(self, annotation: Annotation) -> None:
        self.annotations, self.undone, self.revision = [*self.annotations, annotation], [], self.revision + 1

    def undo(self) -> None:
        self.undone.append(self.annotations.pop())
        self.revision += 1

    def redo(self) -> None:
        self.annotations.append(self.undone.pop())
        self.revision += 1


class AnnotationState:
    """The given `labels`, which index `names`, with statements applied in order. The latest about a row wins.

    `clusters` are those of the first pass, whose first indices are the given classes.
    """

    def __init__(self, names: list[Name], labels: np.ndarray, clusters: np.ndarray) -> None:
        self._indices = {name: index for index, name in enumerate(names)}
        self._index_count = len(names)
        self._labels, self._anchors = labels.copy(), np.full(len(labels), -1)
        self._given_classes = np.where(clusters < len(names), clusters, -1)
        self._exclusions: dict[int, set[int]] = {}
        self.is_junk = np.zeros(len(labels), bool)
        self.is_answered = np.zeros(len(labels), bool)  # labelled by a statement
        self.dismissed: set[frozenset[Name | None]] = set()
        self.used_names = set(names)  # also those that were renamed
        self.chosen_names = set(names)  # given by a person, and not only referred to
        self._uses_text = any(isinstance(name, str) for name in names)

    def apply_annotations(self, annotations: Iterable[Annotation]) -> Self:
        for annotation in annotations:
            for statement in annotation.statements:
                self._apply_statement(statement)
        return self

    def get_evidence(self) -> tuple[list[Name], Evidence]:
        """Return the names that have a labelled or anchored row, and the evidence with indices into them."""
        is_used = np.bincount(np.append(self._labels, self._anchors) + 1, minlength=self._index_count + 1)[1:] > 0
        indices = np.append(np.where(is_used, np.cumsum(is_used) - 1, -1), -1)
        names = sorted((name for name, index in self._indices.items() if is_used[index]), key=self._indices.__getitem__)
        pairs = [(row, indices[index]) for index, rows in self._exclusions.items() if is_used[index] for row in rows]
        exclusions = np.array(pairs, int).reshape(-1, 2)
        return names, Evidence(
            indices[self._labels], indices[self._anchors], exclusions, self.is_junk.copy(), len(names)
        )

    def _apply_statement(self, statement: Statement) -> None:
        rows = np.array(statement.rows, int)
        match statement.kind:
            case "label":
                self._labels[rows] = index = self._get_index(statement.name)
                self.chosen_names.add(self._convert_name(statement.name))
                self._anchors[rows[self._anchors[rows] != index]] = -1
                self.is_junk[rows], self.is_answered[rows] = False, True
                self._exclusions.get(index, set()).difference_update(statement.rows)
            case "exclude":
                index = self._get_index(statement.name)
                self._exclusions.setdefault(index, set()).update(statement.rows)
                for classes in (self._labels, self._anchors):
                    classes[rows[classes[rows] == index]] = -1
            case "junk":
                self._labels[rows], self._anchors[rows], self.is_junk[rows] = -1, -1, True
            case "anchor":
                self._anchors[rows] = self._get_index(statement.name)
            case "rename":
                self._rename_class(statement.name, statement.other, rows)
            case "dismiss":
                self.dismissed.add(frozenset((statement.name, statement.other)))

    def _rename_class(self, name: Name | None, new_name: Name | None, rows: np.ndarray) -> None:
        new_name, name = self._convert_name(new_name), self._convert_name(name)
        if new_name not in self._indices or name in self.chosen_names:
            self.chosen_names.add(new_name)
        index, new_index = self._get_index(name), self._get_index(new_name)
        is_renamed = self._labels == index
        is_given_class = self._given_classes == index
        if is_given_class.any() and 2 * np.count_nonzero(is_given_class[rows]) < len(rows):
            is_renamed &= self.is_answered  # the given labels are of another class, which keeps `name`
        else:
            self._given_classes[is_given_class] = new_index
            if new_index != index:
                del self._indices[name]
        self._labels[is_renamed] = new_index
        self._anchors[self._anchors == index] = new_index
        excluded_rows = self._exclusions.pop(index, set())
        self._exclusions.setdefault(new_index, set()).update(excluded_rows)
        self.dismissed = {frozenset(new_name if item == name else item for item in pair) for pair in self.dismissed}

    def _convert_name(self, name: Name | None) -> Name:
        """The first text label of an unlabelled set turns the numbers of its clusters into text."""
        assert name is not None
        if isinstance(name, str) and not self._uses_text:
            self._uses_text = True
            self._indices = {format_cluster_name(key): index for key, index in self._indices.items()}
            self.used_names = set(map(format_cluster_name, self.used_names))
        return format_cluster_name(name) if self._uses_text else name

    def _get_index(self, name: Name | None) -> int:
        name = self._convert_name(name)
        if name not in self._indices:
            self._indices[name], self._index_count = self._index_count, self._index_count + 1
            self.used_names.add(name)
        return self._indices[name]
