"""The directory of one run. It never mixes two runs, and never replaces a file that the user wrote or edited."""

import hashlib
from collections.abc import Buffer, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np

from conceptfilter import InputError
from conceptfilter.io import (
    check_outputs,
    encode_document,
    encode_matrix,
    lock_output,
    open_atomic,
    read_document,
    write_atomic,
)
from conceptfilter.runtime import compute_file_digest, log
from gcd_trainer.checkpoint import Checkpoint
from gcd_trainer.discovery import CategoryDiscovery
from gcd_trainer.run import documents
from gcd_trainer.run.documents import FORMAT_VERSION, Clusters, Config, Digests, Settings
from gcd_trainer.run.migration import migrate_document, reconstruct_digests

type FileContent = bytes | np.ndarray  # an array is encoded in blocks, as it may be larger than the memory

# Prediction and reclustering read these, so a modified one cannot stay in a run.
_STATE_FILES = {
    documents.CHECKPOINT,
    documents.CLUSTERER,
    documents.EMBEDDINGS,
    documents.EMBEDDINGS_SIDECAR,
    documents.IMAGES,
}


@dataclass(frozen=True)
class TrainedModel:
    """The part of a finished run that prediction needs."""

    config: Config
    clusters: Clusters
    checkpoint: Checkpoint | None  # None in a run from embeddings
    clusterer: CategoryDiscovery | None  # None if the student's classifier predicts


class RunDirectory:
    """Use it as a context manager to write: it is locked from the first check or write until the exit."""

    def __init__(self, path: Path, overwrite: bool = False, inputs: Iterable[Path] = ()) -> None:
        self.path = path
        self.overwrite = overwrite
        self._inputs = [name for name in inputs if name.exists()]
        self._exit_stack = ExitStack()
        self._digests: dict[str, list[str]] | None = None  # read under the lock

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._digests = None
        self._exit_stack.close()

    def read_document[Document](self, name: str, document_type: type[Document]) -> Document:
        return read_document(self.path / name, document_type, FORMAT_VERSION, migrate_document)

    def read_config(self) -> Config:
        if not (self.path / documents.CONFIG).exists():
            hint = next((f"; name one run, such as {path}" for path in sorted(self.path.glob("seed-*"))), "")
            raise InputError(f"{self.path} is not a run directory: it has no {documents.CONFIG}{hint}")
        return self.read_document(documents.CONFIG, Config)

    def read_matching_config(self, settings: Settings) -> Config | None:
        """Return the stored configuration if it has these `settings`."""
        with suppress(InputError):
            if (stored := self.read_config()).settings == settings:
                return stored
        return None

    def read_checkpoint(self) -> Checkpoint | None:
        path = self.path / documents.CHECKPOINT
        return Checkpoint.load(path) if path.exists() else None

    def read_model(self) -> TrainedModel:
        config, checkpoint = self.read_config(), self.read_checkpoint()
        is_trained = config.settings.student is None or (checkpoint is not None and checkpoint.is_finished)
        if not (is_trained and (self.path / documents.CLUSTERS).exists()):
            raise InputError(f"the run in {self.path} has not finished; repeat its gcd-train command to resume it")
        clusterer = CategoryDiscovery.load(self.path) if config.classifier == "clusterer" else None
        return TrainedModel(config, self.read_document(documents.CLUSTERS, Clusters), checkpoint, clusterer)

    def read_digests(self) -> dict[str, list[str]]:
        """Return the digests of the files that runs wrote, the latest first."""
        if (self.path / documents.DIGESTS).exists():
            return self.read_document(documents.DIGESTS, Digests).files
        return reconstruct_digests(self.path)

    def read_files(self) -> dict[str, FileContent]:
        names = *documents.RUN_FILES, documents.ANNOTATIONS
        return {name: (self.path / name).read_bytes() for name in names if (self.path / name).exists()}

    def check(self, settings: Settings, writes_selection: bool) -> None:
        """Refuse, before any slow work, a directory that a run with `settings` cannot use."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; name a directory for the run")
        names = _list_replaced_files(writes_selection)
        check_outputs([self.path / name for name in names], self._inputs, "choose another output directory")
        if self.path.exists():
            self.lock()
            if not self.read_matching_config(settings):
                self._check_replaceable(names, self._describe_difference(settings))

    def initialise_or_resume(self, config: Config, writes_selection: bool) -> Config:
        """Return the stored configuration if it equals `config`. Otherwise start a new run, and return `config`."""
        self.lock()
        stored = self.read_matching_config(config.settings)
        if stored and stored == config:
            return stored
        difference = "settings" if not stored else "concepts" if stored.data == config.data else "images or labels"
        self._clear(_list_replaced_files(writes_selection), difference)
        self.write_files({documents.CONFIG: encode_document(config, FORMAT_VERSION)})
        return config

    def replace_run(self, files: Mapping[str, FileContent]) -> None:
        """Make the directory hold the run that consists of `files`, including its configuration."""
        self.lock()
        files = dict(files)
        annotations = files.pop(documents.ANNOTATIONS, None)
        if (self.path / documents.ANNOTATIONS).exists() and not self._has_content(documents.ANNOTATIONS, annotations):
            self._raise_conflict(f"{documents.ANNOTATIONS}, the answers of a review; move that file")
        stored_names = [name for name in documents.RUN_FILES if (self.path / name).exists()]
        if not all(self._has_content(name, files.get(name)) for name in stored_names):
            names = _list_replaced_files(documents.SELECTION in files)
            self._clear([name for name in names if not self._has_content(name, files.get(name))], "results")
        if annotations is not None:
            self._write_content(documents.ANNOTATIONS, annotations)
        self.write_files(files)

    def write_files(self, files: Mapping[str, FileContent]) -> None:
        """Write the configuration first and the clusters last. A file that the user has modified is left as it is."""
        digests = self.lock()
        for name in sorted(files, key=lambda name: (name != documents.CONFIG, name == documents.CLUSTERS)):
            current = self._compute_digests(name)
            if self._is_user_modified(name, current):
                if not self._has_content(name, files[name]):
                    if name in _STATE_FILES:
                        self._raise_conflict(f"{name}, which is damaged or edited; move that file")
                    is_unread = name == documents.CORRECTIONS and not self._is_input(name)
                    hint = " gcd-review --apply reads it." if is_unread else ""
                    log.warning(f"Left {self.path / name} as it is, because you have edited it.{hint}")
                continue
            # Recorded before the write and beside the old digest, so that a kill at any point leaves a valid record.
            digests[name] = [_compute_content_digest(files[name]), *current]
            write_atomic(self.path / documents.DIGESTS, encode_document(Digests(digests), FORMAT_VERSION))
            self._write_content(name, files[name])

    def lock(self) -> dict[str, list[str]]:
        """Exclude other writers until the exit, and return the digests of the files that runs wrote."""
        if self._digests is None:
            self._exit_stack.enter_context(lock_output(self.path / "run", busy_name=str(self.path)))
            self._digests = self.read_digests()
        return self._digests

    def _write_content(self, name: str, content: FileContent) -> None:
        with open_atomic(self.path / name) as file:
            file.writelines(_encode_content(content))

    def _clear(self, names: list[str], difference: str) -> None:
        self._check_replaceable(names, difference)
        for name in [*names, documents.CORRECTIONS]:
            if not self._is_user_modified(name):
                (self.path / name).unlink(missing_ok=True)

    def _check_replaceable(self, names: list[str], difference: str) -> None:
        for name in names:
            if self._is_user_modified(name):
                self._raise_conflict(f"{name}, which you wrote or edited; move that file")
        if not self.overwrite and any((self.path / name).exists() for name in names):
            self._raise_conflict(f"a run with other {difference}; pass --overwrite (overwrite=True)")

    def _raise_conflict(self, cause_and_remedy: str) -> NoReturn:
        raise InputError(f"{self.path} contains {cause_and_remedy}, or choose another output directory")

    def _is_user_modified(self, name: str, current_digests: list[str] | None = None) -> bool:
        """Tell whether a file has content that no run wrote, or is an input of this run."""
        return any(
            digest not in self.lock().get(name, []) or self._is_input(name)
            for digest in current_digests or self._compute_digests(name)
        )

    def _is_input(self, name: str) -> bool:
        return any(map((self.path / name).samefile, self._inputs))

    def _compute_digests(self, name: str) -> list[str]:
        """Return the digest of a file, or an empty list if it does not exist."""
        return [compute_file_digest(self.path / name)] if (self.path / name).exists() else []

    def _has_content(self, name: str, content: FileContent | None) -> bool:
        return content is not None and self._compute_digests(name) == [_compute_content_digest(content)]

    def _describe_difference(self, settings: Settings) -> str:
        with suppress(InputError):
            old, new = (_flatten_settings(values) for values in (self.read_config().settings, settings))
            return f"settings ({', '.join(name for name in old if name in new and old[name] != new[name])})"
        return "settings"


def _encode_content(content: FileContent) -> Iterable[Buffer]:
    return [content] if isinstance(content, bytes) else encode_matrix(content)


def _compute_content_digest(content: FileContent) -> str:
    digest = hashlib.sha256()
    for block in _encode_content(content):
        digest.update(block)
    return digest.hexdigest()


def _list_replaced_files(writes_selection: bool) -> list[str]:
    """`corrections.csv` is retained on overwrite, and so is a selection, which may be the input of the new run."""
    retained = {documents.CORRECTIONS, *(() if writes_selection else documents.SELECTION_FILES)}
    return [name for name in documents.RUN_FILES if name not in retained]


def _flatten_settings(settings: Settings) -> dict[str, Any]:
    values = asdict(settings)
    return (values.pop("recipe") or {}) | values
