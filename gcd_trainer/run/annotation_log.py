"""A run's annotations in SQLite. Each is on disk before its call returns, and names its images by content."""

import json
import sqlite3
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from conceptfilter import InputError
from gcd_trainer.annotations import Annotation, AnnotationHistory, Statement

_FORMAT_VERSION = 1
# Rows are never deleted: an undone annotation that a later one supersedes becomes "discarded".
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS annotations (
    id INTEGER PRIMARY KEY, state TEXT NOT NULL, revision INTEGER NOT NULL, time TEXT DEFAULT CURRENT_TIMESTAMP,
    description TEXT NOT NULL, statements TEXT NOT NULL, was_correct INTEGER
);
CREATE INDEX IF NOT EXISTS by_revision ON annotations (revision);
PRAGMA user_version = {_FORMAT_VERSION};
"""
_NEXT_REVISION = "(SELECT 1 + coalesce(max(revision), 0) FROM annotations)"


class AnnotationLog(AnnotationHistory):
    """Statements about images that are not among `digests` stay in the file, and apply again when those return."""

    def __init__(self, path: Path, digests: Sequence[str], image_paths: Sequence[str]) -> None:
        super().__init__()
        self._path, self._digests, self._image_paths = path, digests, image_paths
        self._entries: dict[int, tuple[str, Annotation]] = {}
        self.refresh()

    def refresh(self) -> None:
        if not self._path.exists():
            return
        with self._connect() as database:
            columns = "id, state, revision, description, statements, was_correct"
            changes = database.execute(
                f"SELECT {columns} FROM annotations WHERE revision > ?", [self.revision]
            ).fetchall()
        for identifier, state, revision, description, statements, was_correct in changes:
            decoded = [self._decode_statement(**statement) for statement in json.loads(statements)]
            self._entries[identifier] = (
                state,
                Annotation(description, decoded, None if was_correct is None else bool(was_correct)),
            )
            self.revision = max(self.revision, revision)
        if changes:
            entries = [self._entries[identifier] for identifier in sorted(self._entries)]
            self.annotations = [annotation for state, annotation in entries if state == "active"]
            self.undone = [annotation for state, annotation in reversed(entries) if state == "undone"]

    def append(self, annotation: Annotation) -> None:
        statements = [
            asdict(statement) | {"rows": list(map(self._encode_row, statement.rows))}
            for statement in annotation.statements
        ]
        with self._connect() as database:
            database.execute(
                f"UPDATE annotations SET state = 'discarded', revision = {_NEXT_REVISION} WHERE state = 'undone'"
            )
            database.execute(
                "INSERT INTO annotations (state, revision, description, statements, was_correct) "
                f"VALUES ('active', {_NEXT_REVISION}, ?, ?, ?)",
                [annotation.description, json.dumps(statements), annotation.was_correct],
            )

    def undo(self) -> None:
        self._set_state("undone", "SELECT max(id) FROM annotations WHERE state = 'active'")

    def redo(self) -> None:
        self._set_state("active", "SELECT min(id) FROM annotations WHERE state = 'undone'")

    def count_unmatched_answers(self) -> int:
        """Count the images with a label or a junk mark in effect whose content is not among `digests`."""
        if not self.annotations:
            return 0
        with self._connect() as database:
            entries = database.execute("SELECT statements FROM annotations WHERE state = 'active'").fetchall()
        statements = (statement for (content,) in entries for statement in json.loads(content))
        keys = (key for statement in statements if statement["kind"] in ("label", "junk") for key in statement["rows"])
        return len({key.partition(" ")[0] for key in keys} - self._rows_by_digest.keys())

    @cached_property
    def _rows_by_digest(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, digest in enumerate(self._digests):
            rows[digest].append(row)
        return dict(rows)

    def _encode_row(self, row: int) -> str:
        """Return the digest and, if the file has identical copies, its index among them, their number and its path."""
        copies = self._rows_by_digest[digest := self._digests[row]]
        return (
            digest
            if len(copies) == 1
            else f"{digest} {bisect_left(copies, row)} {len(copies)} {self._image_paths[row]}"
        )

    def _decode_row(self, key: str) -> int | None:
        """Once copies were added or deleted, only the path tells which one an answer is about."""
        digest, *details = key.split(" ", 3)
        copies, index = self._rows_by_digest.get(digest, []), int(details[0]) if details else 0
        if len(details) == 3:
            if (row := self._rows_by_path.get(details[2])) is not None and self._digests[row] == digest:
                return row
            if len(copies) != int(details[1]):
                return None
        return copies[index] if index < len(copies) else None

    @cached_property
    def _rows_by_path(self) -> dict[str, int]:
        return {path: row for row, path in enumerate(self._image_paths)}

    def _set_state(self, state: str, id_query: str) -> None:
        with self._connect() as database:
            database.execute(
                f"UPDATE annotations SET state = ?, revision = {_NEXT_REVISION} WHERE id = ({id_query})", [state]
            )

    def _decode_statement(self, rows: list[str], **fields: Any) -> Statement:
        return Statement(rows=[row for row in map(self._decode_row, rows) if row is not None], **fields)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection whose changes are committed together."""
        try:
            with closing(sqlite3.connect(self._path, timeout=30)) as database, database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > _FORMAT_VERSION:
                    raise InputError(f"{self._path} has format version {version}, which needs a newer release")
                if not version:
                    database.executescript(_SCHEMA)
                yield database
        except sqlite3.Error as error:
            raise InputError(f"cannot use the annotations in {self._path}: {error}") from error
