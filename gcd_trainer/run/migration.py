"""Reading runs of older format versions as the current version. Reading changes no file."""

import json
import math
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from conceptfilter import InputError
from conceptfilter.io import find_table, pick_cells, read_document, read_sidecar, read_text
from conceptfilter.runtime import compute_file_digest
from gcd_trainer.run import documents

_RESULT_FILES = {
    documents.CURVES,
    documents.ESTIMATOR,
    documents.LOG,
    documents.METRICS,
    documents.REPORT,
    documents.SKIPPED,
}
_COPY_SECONDS = 2  # copying a run gives its files slightly different modification times


def migrate_document(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    if path.name == documents.CONFIG:
        if (recipe := content["settings"].get("recipe")) and recipe.get("start_from_teacher"):
            recipe["preset"] = "default"
        return {"estimated_classes": None, "classifier": "student", "has_old_defaults": True} | content
    if path.name == documents.CLUSTERS:
        no_concepts: list[list[str]] = [[] for _ in content["names"]]
        assignments = content.get("assignments") or _read_assignments(path.with_name(documents.PREDICTIONS))
        return {"runners_up": no_concepts, "distinctive": no_concepts} | content | {"assignments": assignments}
    return content


def reconstruct_digests(directory: Path) -> dict[str, list[str]]:
    """Return the digests of the files that a version 1 run in `directory` wrote and nobody has modified.

    That version recorded digests of its two tables only. A selection is compared with the lines in its sidecar, and
    any other result must not be newer than `clusters.json`, which was written last.
    """
    config, clusters, selection = (
        directory / name for name in (documents.CONFIG, documents.CLUSTERS, documents.SELECTION)
    )
    try:
        read_document(config, documents.Config, documents.FORMAT_VERSION, migrate_document)
    except OSError, InputError:
        return {}
    existing = {name for name in documents.RUN_FILES if (directory / name).is_file()}
    names = existing & {documents.CONFIG, documents.CLUSTERS, documents.CHECKPOINT, documents.SELECTION_SIDECAR}
    finish_time = clusters.stat().st_mtime + _COPY_SECONDS if documents.CLUSTERS in existing else math.inf
    names |= {name for name in existing & _RESULT_FILES if (directory / name).stat().st_mtime <= finish_time}
    if documents.FEATURES in existing and _has_student_logits(directory / documents.FEATURES):
        names |= existing & {documents.FEATURES, documents.ANALYSIS, documents.MAP}
    if documents.SELECTION in existing:
        lines = [line.encode() for line in read_sidecar(selection, "selected concepts").concepts or []]
        names |= {selection.name} if selection.read_bytes().splitlines() == lines else set()
    digests = {name: [compute_file_digest(directory / name)] for name in names}
    with suppress(OSError, ValueError, KeyError):
        digests |= {name: [digest] for name, digest in json.loads(clusters.read_bytes())["tables"].items()}
    return digests


def _has_student_logits(features: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(features) as archive:
        return "student_logits.npy" in archive.namelist()
    return False


def _read_assignments(predictions: Path) -> list[int]:
    """The earliest runs have their clusters in the table only."""
    keys, rows = find_table(predictions, read_text(predictions, "utf-8"), lambda keys: "cluster" in keys) or ([], [])
    cells = [pick_cells(predictions, keys, row, ["cluster"])[0] for row in rows]
    if not cells or not all(map(str.isdecimal, cells)):
        raise InputError(f"{predictions} must have a cluster index in each row; restore it")
    return [int(cell) for cell in cells]
