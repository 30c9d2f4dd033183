"""The edits in a manifest of a run's images, such as its `corrections.csv`."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from conceptfilter import ImageList
from gcd_trainer.annotations import Name
from gcd_trainer.learner import ActiveLearner
from gcd_trainer.run.corrections_table import Cells, normalise_cell, read_cells
from gcd_trainer.run.tables import JUNK

_MIN_RENAMED_FRACTION = 0.8  # of a cluster's rows; some may have been reclustered since the file was written


@dataclass
class Corrections:
    """Rows are those of the run."""

    labels: dict[int, str] = field(default_factory=dict)
    junk: set[int] = field(default_factory=set)
    exclusions: dict[int, str] = field(default_factory=dict)
    renames: dict[str, str] = field(default_factory=dict)  # simultaneous, so two names can be swapped
    ignored: dict[int, str] = field(default_factory=dict)  # edits without a meaning, each with its reason

    def __len__(self) -> int:
        return len(self.labels) + len(self.junk) + len(self.exclusions) + len(self.renames)


def read_corrections(learner: ActiveLearner, manifest: ImageList, rows: list[int]) -> Corrections:
    """`rows` has the run's row of each image, or -1. An unedited cell cannot revert a later answer."""
    names, is_confirmed = learner.estimator_.classes_.tolist(), learner.is_confirmed
    spellings = {normalise_cell(name): name for name in names} | {name: name for name in names}

    def find_class(cell: str) -> str | None:
        return spellings.get(cell) or spellings.get(normalise_cell(cell))

    corrections, suggestions = Corrections(), {}
    for row, parsed_label, cells in zip(rows, manifest.labels, read_cells(manifest, names), strict=True):
        if row < 0:
            continue
        # A class may have a name that other manifests read differently, such as "unknown" or "1.0".
        label = find_class(cells.label) or find_class(parsed_label or "") or parsed_label
        current = learner.labels_[row] if is_confirmed[row] else None
        if cells.edited_status == JUNK or (cells.label.casefold() == JUNK and not find_class(JUNK)):
            if not learner.state.is_junk[row]:
                corrections.junk.add(row)
        else:
            _add_label_edit(corrections, learner, row, label, current, cells)
        if cells.suggestion and not cells.checksum.has_name(cells.suggestion):
            suggestions[row] = find_class(cells.suggestion) or cells.suggestion

    if not any(manifest.labels) and 2 * len(corrections.exclusions) > np.count_nonzero(is_confirmed):
        corrections.ignored |= dict.fromkeys(corrections.exclusions, "an empty label column excludes no class")
        corrections.exclusions.clear()
    _add_renames(corrections, learner, suggestions)
    return corrections


def remove_repeated_edits(corrections: Corrections, learner: ActiveLearner, description: str) -> None:
    """Remove the edits that the annotations with `description` have made already, as they would revert later ones."""
    statements = (
        statement
        for annotation in learner.history.annotations
        if annotation.description == description
        for statement in annotation.statements
    )
    answers: dict[int, Name | None] = {}  # None for junk
    renames: dict[int, Name | None] = {}
    for statement in statements:
        if statement.kind in ("label", "junk"):
            answers |= dict.fromkeys(statement.rows, statement.name)
        elif statement.kind == "rename":
            renames |= dict.fromkeys(statement.rows, statement.other)

    reason = "this file has applied it before; to override the answers since, save it under another name"
    for row, name in answers.items():
        if corrections.labels.get(row) == name and (name or row in corrections.junk):
            corrections.labels.pop(row, None)
            corrections.junk.discard(row)
            corrections.ignored[row] = reason
    for row, name in renames.items():
        if corrections.renames.get(learner.labels_[row]) == name:
            del corrections.renames[learner.labels_[row]]
            corrections.ignored[row] = reason


def _add_label_edit(
    corrections: Corrections, learner: ActiveLearner, row: int, label: str | None, current: str | None, cells: Cells
) -> None:
    """`label` is the file's for `row`, and `current` is the confirmed one in the run."""
    is_unedited = cells.checksum.has_name(cells.label) if cells.was_labelled else not label
    if is_unedited:
        if cells.edited_status:
            corrections.ignored[row] = f"the status {cells.status!r} has no effect; type a label, or the status 'junk'"
        elif cells.was_labelled and not (current or learner.state.is_junk[row]):
            corrections.ignored[row] = "its checksum marks the label as unedited; clear the checksum to apply it"
    elif label:
        if label != current:
            corrections.labels[row] = label
    elif current and (cells.checksum.has_name(current) or not learner.state.is_answered[row]):  # a later answer stands
        corrections.exclusions[row] = current


def _add_renames(corrections: Corrections, learner: ActiveLearner, suggestions: dict[int, str]) -> None:
    """Rename a cluster if its rows have one new suggestion, apart from those that another edit removes from it."""
    edited_rows = {*corrections.labels, *corrections.junk, *corrections.exclusions}
    removed_rows = {row for row in edited_rows if corrections.labels.get(row, "") != suggestions.get(row)}
    sizes = Counter(name for row, name in enumerate(learner.labels_) if row not in removed_rows)
    rows_by_rename = defaultdict(list)
    for row in suggestions.keys() - removed_rows:
        rows_by_rename[learner.labels_[row], suggestions[row]].append(row)
    for (name, new_name), rows in rows_by_rename.items():
        if name == new_name:
            continue
        if name and len(rows) >= _MIN_RENAMED_FRACTION * sizes[name]:
            corrections.renames[name] = new_name
        else:
            reason = "a suggestion counts only in all rows of a cluster; for single images, type a label"
            corrections.ignored |= dict.fromkeys(set(rows) - edited_rows, reason)
