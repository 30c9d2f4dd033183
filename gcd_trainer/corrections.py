"""Answers that reach a run without the page: from a corrections file, or from the run that it continues."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from conceptfilter import ImageList, InputError, list_images
from conceptfilter.io import casefold_name, find_unused_path
from conceptfilter.runtime import compute_file_digest, log
from gcd_trainer.annotations import Annotation
from gcd_trainer.correction_file import Corrections, read_corrections, remove_repeated_edits
from gcd_trainer.inheritance import find_corrected_run
from gcd_trainer.learner import ActiveLearner
from gcd_trainer.run import documents
from gcd_trainer.run.annotation_log import AnnotationLog
from gcd_trainer.run.corrections_table import is_corrections_file
from gcd_trainer.run.directory import RunDirectory, TrainedModel
from gcd_trainer.run.summary import RunSummary


def has_annotations(run: Path) -> bool:
    return (run / documents.ANNOTATIONS).exists()


def read_reviewed_model(run: Path) -> TrainedModel:
    """Return the model of a run, with its annotations applied."""
    if has_annotations(run) and (learner := ActiveLearner.load(run)).history.annotations and learner.run:
        return learner.run.get_model(learner.estimator_)
    return RunDirectory(run).read_model()


def inherit_annotations(images: ImageList, path: Path) -> RunSummary | None:
    """Apply to the newly trained run in `path` the edits of the run that it continues. Return None without any."""
    has_corrections, was_reviewed = is_corrections_file(images), has_annotations(path)
    if not (has_corrections or was_reviewed):
        return None
    learner = ActiveLearner.load(path)
    assert learner.run
    source = find_corrected_run(images)
    run = learner.run
    previous_log = AnnotationLog(source / documents.ANNOTATIONS, run.digests, run.paths) if source else run.history
    inherited = previous_log.annotations if source else []
    existing_annotations = learner.history.annotations
    for annotation in inherited:
        if annotation not in existing_annotations:
            learner.history.append(annotation)
    if has_corrections:
        _apply_training_manifest(learner.refresh(), images, inherited)
        if was_reviewed and _is_own_corrections_file(path, Path(images.source or "")):
            _archive_corrections(path)
    if not learner.history.annotations:
        return None
    log.info(f"Applied the {len(learner.history.annotations):,} edits of the review so far.")
    _warn_of_overridden_labels(learner)
    if unmatched_count := previous_log.count_unmatched_answers():
        log.warning(
            f"{unmatched_count:,} images with answers were removed or saved again, so those answers do not apply."
        )
    if run.was_retrained and learner.history.annotations[-1].was_correct is not None:
        learner.history.append(Annotation("train again", []))  # ends the spot check, which sampled other predictions
    return learner.save()


def apply_corrections(learner: ActiveLearner, path: Path, encoding: str) -> int:
    """Apply a manifest to the learner's run as one edit, and return the number of changes.

    In a run's `corrections.csv`, a status of "junk" marks junk, a cleared label excludes that class, and another
    suggestion throughout a cluster renames or merges it.
    """
    assert learner.run
    manifest = list_images(path, encoding, image_root=learner.run.image_root, require_files=False)
    if -1 in (rows := manifest.find_rows(learner.run.paths)):
        raise InputError(
            f"{path} lists {rows.count(-1):,} images that are not in the run, such as "
            f"{manifest.paths[rows.index(-1)]}; remove those rows, add the images with gcd-train, or give "
            "--image-root DIR if they have moved"
        )
    corrections = read_corrections(learner, manifest, rows)
    description = f"apply {path.name}"
    is_own_file = _is_own_corrections_file(learner.run.path, path)
    if not is_own_file:  # that one is replaced after each use
        remove_repeated_edits(corrections, learner, description)
    _apply_edits(learner, corrections, description)
    # A file that was only saved again counts as edited too, and would never be rewritten.
    if is_own_file and (corrections or (not corrections.ignored and _is_resaved(learner.run.path))):
        _archive_corrections(learner.run.path)
    return len(corrections)


def _apply_training_manifest(learner: ActiveLearner, manifest: ImageList, inherited: list[Annotation]) -> None:
    """Apply the edits once. Its labels are given labels already, so only those that override an answer are needed."""
    assert learner.run
    description = f"apply {documents.CORRECTIONS} ({compute_file_digest(Path(manifest.source or ''))[:8]})"
    if any(annotation.description == description for annotation in learner.history.annotations):
        return
    corrections = read_corrections(learner, manifest, manifest.find_rows(learner.run.paths))
    statements = (statement for annotation in inherited for statement in annotation.statements)
    answered_rows = {row for item in statements if item.kind in ("label", "exclude", "junk") for row in item.rows}
    labels = {row: label for row, label in corrections.labels.items() if row in answered_rows}
    _apply_edits(learner, replace(corrections, labels=labels), description)


def _apply_edits(learner: ActiveLearner, corrections: Corrections, description: str) -> None:
    assert learner.run
    for reason, row_count in Counter(corrections.ignored.values()).items():
        row = next(row for row, cause in corrections.ignored.items() if cause == reason)
        others = f" and {row_count - 1:,} more" if row_count > 1 else ""
        log.warning(f"Ignored the edit of {learner.run.paths[row]}{others}: {reason}.")
    if not corrections:
        return
    renames, new_names = corrections.renames, set(corrections.renames.values())
    # A cluster whose name is the target of another rename gets a temporary one first; otherwise the two would merge.
    temporary_names = {name: f"{name} ({description})" for name in renames if name in new_names}
    labels = [label if label in new_names else renames.get(label, label) for label in corrections.labels.values()]
    with learner.group_edits(description):
        for name in dict.fromkeys(corrections.exclusions.values()):
            learner.exclude_label([row for row, label in corrections.exclusions.items() if label == name], name)
        for name, temporary_name in temporary_names.items():
            learner.rename_cluster(name, temporary_name)
        for name, new_name in renames.items():
            log.info(f"Relabelling the cluster {name!r} as {new_name!r}.")
            learner.relabel_cluster(temporary_names.get(name, name), new_name)
        learner.add_labels(list(corrections.labels), labels)
        learner.mark_junk(sorted(corrections.junk))


def _warn_of_overridden_labels(learner: ActiveLearner) -> None:
    """The log does not tell whether an answer corrects a given label, or the label was changed after it."""
    assert learner.run
    given_labels = learner.run.images.labels
    pairs = enumerate(zip(given_labels, learner.labels_, strict=True))
    if rows := [row for row, (given, name) in pairs if given and casefold_name(given) != casefold_name(name or "")]:
        log.warning(
            f"The review overrides {len(rows):,} given labels, such as {given_labels[rows[0]]!r} of "
            f"{learner.run.paths[rows[0]]} with {learner.labels_[rows[0]] or 'junk'!r}. gcd-review can change that."
        )


def _is_own_corrections_file(run: Path, path: Path) -> bool:
    return (own_file := run / documents.CORRECTIONS).exists() and own_file.samefile(path)


def _is_resaved(run: Path) -> bool:
    written_digests = RunDirectory(run).read_digests().get(documents.CORRECTIONS, [])
    return compute_file_digest(run / documents.CORRECTIONS) not in written_digests


def _archive_corrections(run: Path) -> None:
    """Rename the run's `corrections.csv`, so that the run can write a current one."""
    path = run / documents.CORRECTIONS
    log.info(f"Your file is now {path.rename(find_unused_path(path, 'applied'))}.")
