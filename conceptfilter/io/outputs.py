"""Atomic writes, and checks that an output replaces no input."""

__lazy_modules__ = ["filelock"]

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from conceptfilter.errors import InputError


@contextmanager
def lock_output(path: Path, busy_name: str | None = None) -> Iterator[None]:
    """Exclude other writers of `path`. Wait for them or, if `busy_name` is given, raise an error with that name."""
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        lock = FileLock(lock_path, blocking=busy_name is None).acquire()
    except Timeout as error:
        raise InputError(f"{busy_name} is in use by another process; wait for it, or name another output") from error
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, releasing the lock deletes the file
                lock_path.unlink()


@contextmanager
def open_atomic(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` when it is complete and, if `durable`, flushed to the disk."""
    check_outputs([path], [])
    path = path.resolve()
    # The name is fixed, so that the next attempt replaces the file of a killed one.
    temporary_path = path.with_name(f".{path.name}.partial")
    with lock_output(path):
        try:
            with temporary_path.open("wb") as file:
                yield file
                if durable:
                    fsync_file(file)
            temporary_path.replace(path)
        except OSError as error:
            error.filename = error.filename or str(path)
            raise
        finally:
            temporary_path.unlink(missing_ok=True)


def fsync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_atomic(path: Path, content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)


def find_unused_path(path: Path, tag: str) -> Path:
    """Return the first of `NAME-TAG-1.SUFFIX`, `NAME-TAG-2.SUFFIX` and so on that does not exist."""
    candidates = (path.with_stem(f"{path.stem}-{tag}-{index}") for index in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def encode_figure(figure: Any, suffix: str) -> bytes:
    """Render a matplotlib figure in the format of a file `suffix`, such as ".svg"."""
    figure.savefig(content := io.BytesIO(), format=suffix[1:].lower())
    return content.getvalue()


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path], remedy: str | None = None) -> None:
    """Refuse an output that is also an input, another output, or not a regular file. `remedy` ends the message."""
    existing_inputs = [path for path in inputs if path.exists()]
    seen = set()
    for output in outputs:
        if output.resolve() in seen:
            raise InputError(f"{output} is named for two outputs")
        seen.add(output.resolve())
        if output.exists() and not output.is_file():
            raise InputError(f"{output} is a directory or a device; {remedy or 'name a file to write'}")
        if output.exists() and any(map(output.samefile, existing_inputs)):
            raise InputError(f"{output} is an input of this command; {remedy or 'name another file to write'}")


def require_suffix(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: the name of this output must end in {' or '.join(suffixes)}")
