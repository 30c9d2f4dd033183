"""The result of `train`, and its cache, which answers a repeated command without loading any model."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from conceptfilter import ImageList
from conceptfilter.io import get_local_directory
from conceptfilter.runtime import CacheStore

_KEY_PREFIX = "run summary"


@dataclass(frozen=True)
class RunSummary:
    """The result of `train`. `predictions` and `metrics` are the contents of the run's files of those names."""

    concepts: list[str]
    predictions: list[dict[str, Any]]
    metrics: dict[str, Any]


class SummaryCache:
    """Valid while the images, the options, the files that those name, and the files of the run are unchanged."""

    def __init__(self, directory: Path, images: ImageList, options: dict[str, Any]) -> None:
        self._directory, self._store = directory.absolute(), CacheStore("embeddings")
        values = [item for value in options.values() for item in (value if isinstance(value, list) else [value])]
        names = [str(value) for value in values if isinstance(value, str | os.PathLike) and str(value)]
        names = [str(get_local_directory(name) or os.path.expanduser(name)) for name in names]
        paths = [path for name in names for path in (*_list_files(Path(name)), Path(f"{name}.json"))]
        self._has_files = all(isinstance(source, Path) for source in images.paths)
        request = version("conceptfilter"), options, images.source, images.labels, images.truth
        self._request_digest = _compute_digest(request, [*paths, *images.paths] if self._has_files else [])

    def read(self) -> RunSummary | None:
        for _, content in self._store.fetch(_KEY_PREFIX, [self._directory], lambda _: ()):
            digest, _, fields = content.partition(b"\n")
            if self._has_files and digest == self._compute_state_digest().encode():
                return RunSummary(**json.loads(fields))
        return None

    def write(self, summary: RunSummary) -> RunSummary:
        content = f"{self._compute_state_digest()}\n{json.dumps(vars(summary))}"
        self._store.put(_KEY_PREFIX, {self._directory: content.encode()})
        return summary

    def _compute_state_digest(self) -> str:
        return _compute_digest(self._request_digest, _list_files(self._directory))


def _list_files(path: Path) -> list[Path]:
    """Return the visible files in a directory, or else `path` itself."""
    return sorted(filter(Path.is_file, path.glob("[!.]*"))) if os.path.isdir(path) else [path]


def _compute_digest(header: object, paths: Iterable[Any]) -> str:
    """A file counts by its metadata. Unlike the modification time, the change time cannot be restored by a copy."""
    digest = hashlib.sha256(ascii(header).encode())
    for path in paths:
        with suppress(OSError, ValueError):
            status = os.stat(path)
            digest.update(ascii((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()
