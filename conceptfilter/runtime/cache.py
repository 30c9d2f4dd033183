"""A content-addressed store on disk, shared between processes."""

import errno
import hashlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import batched
from pathlib import Path
from typing import Any

import platformdirs

from conceptfilter.runtime.shards import Shard

# Part of every key. Increment it when the same inputs give different bytes.
VERSION = 1

# A lost write costs only its recomputation, so writes are not synchronous.
_SCHEMA = """
    PRAGMA page_size = 16384;
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, checksum INTEGER, value BLOB);
"""
_KEYS_PER_QUERY = 200
_ENVIRONMENT_ERRORS = tuple(f"SQLITE_{name}" for name in ("BUSY", "CANTOPEN", "FULL", "IOERR", "PERM", "READONLY"))


def get_cache_directory() -> Path:
    return Path(os.environ.get("CONCEPTFILTER_CACHE") or platformdirs.user_cache_dir("conceptfilter"))


def list_cache_files() -> list[Path]:
    """List the stores, and nothing else that a user may keep in the same directory."""
    paths = [CacheStore(name).path for name in ("embeddings", "tokens")]
    return [path for path in paths if path.exists()]


def compute_file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # hashlib.file_digest clears a buffer far larger than a small image
        while block := file.read(2**18):
            digest.update(block)
    return digest.hexdigest()


class CacheStore:
    """Results by job, in one SQLite file. A job's `repr` and `key_prefix` must determine its result."""

    def __init__(self, name: str) -> None:
        self.path = get_cache_directory() / f"{name}.sqlite"
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def fetch[Job: Hashable](
        self, key_prefix: str, jobs: Iterable[Job], compute: Callable[[list[Job]], Iterable[Mapping[Job, bytes]]]
    ) -> Iterator[tuple[Job, bytes]]:
        """Yield each distinct job's result, computing those that are absent or damaged.

        `compute` yields batches of results and may leave jobs out. Each batch is saved as it arrives, so an
        interrupted call resumes with the same batches as an uninterrupted one.
        """
        missing = {_compute_key(key_prefix, job): job for job in jobs}
        for batch_keys in batched(list(missing), _KEYS_PER_QUERY, strict=False):
            query = f"SELECT key, checksum, value FROM entries WHERE key IN ({','.join('?' * len(batch_keys))})"
            for key, checksum, value in self._execute(query, [batch_keys]):
                if key in missing and isinstance(value, bytes) and _compute_checksum(key, value) == checksum:
                    yield missing.pop(key), value
        for batch in compute(list(missing.values())) if missing else ():
            self.put(key_prefix, batch)
            yield from batch.items()

    def find_missing[Job: Hashable](self, key_prefix: str, jobs: Iterable[Job]) -> set[Job]:
        jobs = set(jobs)
        return jobs - {job for job, _ in self.fetch(key_prefix, jobs, lambda _: ())}

    def fetch_sharded[Job: Hashable](
        self,
        key_prefix: str,
        jobs: Sequence[Job],
        compute: Callable[[list[Job]], Iterable[Mapping[Job, bytes]]],
        shard: Shard,
    ) -> dict[Job, bytes]:
        """Fetch this process's part of `jobs`, and return the results of all processes."""
        parts = shard.all_gather(dict(self.fetch(key_prefix, jobs[shard.strided_slice], compute)))
        return {job: result for part in parts for job, result in part.items()}

    def put[Job: Hashable](self, key_prefix: str, results: Mapping[Job, bytes]) -> None:
        entries = ((_compute_key(key_prefix, job), value) for job, value in results.items())
        rows = [(key, _compute_checksum(key, value), value) for key, value in entries]
        self._execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)

    def get_size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def evict(self, max_bytes: int, key_prefix: str, pinned_jobs: Iterable[Hashable]) -> None:
        """Delete the oldest entries until those outside `pinned_jobs` hold at most `max_bytes` bytes."""
        pinned_keys = {_compute_key(key_prefix, job) for job in pinned_jobs}
        evicted_keys = []
        for key, size in self._execute("SELECT key, length(value) FROM entries ORDER BY rowid DESC", [()]):
            if key not in pinned_keys:
                max_bytes -= size or 0
                if max_bytes < 0:
                    evicted_keys.append((key,))
        self._execute("DELETE FROM entries WHERE key = ?", evicted_keys)

    def _execute(self, statement: str, arguments: Iterable[Sequence[object]]) -> list[Any]:
        """Run a statement once per row of arguments, all in one transaction."""
        try:
            with closing(sqlite3.connect(self.path, timeout=600)) as database, database:
                database.executescript(_SCHEMA)
                return [row for values in arguments for row in database.execute(statement, values)]
        except (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(_ENVIRONMENT_ERRORS) and not self._has_bad_header():
                raise OSError(errno.EIO, f"cannot use the cache: {error}", str(self.path)) from error
            self.path.unlink(missing_ok=True)  # the file is damaged, and all of it can be computed again
            return []

    def _has_bad_header(self) -> bool:
        """SQLite reports an unknown write version, byte 18 of the header, as a read-only database."""
        with suppress(OSError), self.path.open("rb") as file:
            return file.read(19)[18:] > b"\x02"
        return False


def _compute_key(key_prefix: str, job: Hashable) -> bytes:
    return hashlib.sha256(f"{VERSION} {key_prefix} {job!r}".encode()).digest()


def _compute_checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))
