"""The JSON file beside an output that records its content and origin."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from conceptfilter import defaults
from conceptfilter.errors import InputError
from conceptfilter.io.documents import encode_document, read_document
from conceptfilter.io.outputs import fsync_file, write_atomic

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Origin:
    """The settings that reproduce some embeddings. None where unknown."""

    model: str | None = None
    prompt: str | None = None
    resize: defaults.Resize | None = None
    images: str | None = None  # the directory or manifest, absolute
    encoding: str | None = None  # the manifest's


@dataclass(frozen=True)
class ImageRows:
    """The image in each row of a matrix."""

    paths: list[str]
    labelled: list[int]
    skipped: dict[str, str]  # unreadable images, which have no row, with their errors


@dataclass(frozen=True)
class Sidecar:
    kind: str = ""
    origin: Origin = field(default_factory=Origin)
    fingerprint: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    concepts: list[str] | None = None
    rows: ImageRows | None = None


def get_sidecar_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def encode_sidecar(sidecar: Sidecar) -> bytes:
    return encode_document(sidecar, FORMAT_VERSION)


def write_sidecar(path: Path, file: BinaryIO, content: bytes) -> None:
    """Call last inside `open_atomic(path, durable=False)`: the old sidecar is replaced only once `file` is on disk."""
    fsync_file(file)
    write_atomic(get_sidecar_path(path), content)


def read_sidecar(path: Path, kind: str) -> Sidecar:
    """Read a file's sidecar; an empty one if it has none."""
    source = get_sidecar_path(path)
    if not source.exists():
        return Sidecar(kind)
    sidecar = read_document(source, Sidecar, FORMAT_VERSION)
    if sidecar.kind != kind:
        raise InputError(f"{path} holds {sidecar.kind}, not {kind}, according to {source.name}")
    return sidecar
