"""Dataclasses as versioned JSON files. Each kind of document has its own format version."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from conceptfilter.errors import InputError


def encode_json(content: Any) -> bytes:
    return json.dumps(content, indent=1).encode() + b"\n"


def encode_document(document: Any, format_version: int) -> bytes:
    return encode_json({"format_version": format_version} | asdict(document))


def read_document[Document](
    path: Path,
    document_type: type[Document],
    format_version: int,
    migrate: Callable[[Path, dict[str, Any]], dict[str, Any]] | None = None,
) -> Document:
    """Read a document of at most `format_version`. `migrate` converts the content of an older one."""
    try:
        content = json.loads(path.read_bytes())
        stored_version = content["format_version"]
        if stored_version <= format_version:
            content = migrate(path, content) if migrate and stored_version < format_version else content
            return msgspec.convert(content, document_type)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged or from another program ({error}); restore or remove it") from error
    raise InputError(f"{path} has format version {stored_version}, which needs a newer release")
