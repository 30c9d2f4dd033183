"""From the names in a manifest to files, also after those were renamed by another system or moved."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from conceptfilter.errors import InputError
from conceptfilter.images.directories import list_image_files
from conceptfilter.runtime import log

_ABSOLUTE_PATH = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_RELOCATION_SAMPLE_SIZE = 100


class FileFinder:
    """Finds the file that a name refers to, relative to `root`."""

    def __init__(self, root: Path) -> None:
        self._root, self._listings = root, dict[Path, dict[str, list[str]]]()

    def find_file(self, name: str) -> Path | None:
        for spelling in (name, name.replace("\\", "/")):
            if os.path.isfile(path := os.path.join(self._root, spelling)):
                # Collapsing ".." textually would be wrong below a symbolic link.
                return Path(os.path.realpath(path) if ".." in path else path)
        return self._match_components(Path(name.replace("\\", "/"))) if name else None

    def search_file(self, name: str) -> Path | None:
        """Find the one image below `root` whose path ends with the relative `name`, with or without its suffix."""
        parts = PurePosixPath(_normalise_name(name).replace("\\", "/")).parts
        matches = [
            path
            for path in (self._images_by_name.get(parts[-1], []) if parts else [])
            if tuple(map(_normalise_name, path.parts[-len(parts) : -1])) == parts[:-1]
        ]
        if len(matches) > 1:
            raise InputError(f"{name!r} matches both {matches[0]} and {matches[1]}; give full paths, or --image-root")
        return matches[0] if matches else None

    def _match_components(self, name: Path) -> Path | None:
        path = self._root / name.anchor
        for part in name.parts[bool(name.anchor) :]:
            matches = (
                [part] if os.path.exists(path / part) else self._list_directory(path).get(_normalise_name(part), [])
            )
            if len(matches) != 1:
                return None
            path /= matches[0]
        return path if path.is_file() else None

    def _list_directory(self, directory: Path) -> dict[str, list[str]]:
        if directory not in self._listings:
            self._listings[directory] = defaultdict(list)
            for name in os.listdir(directory) if directory.is_dir() else ():
                self._listings[directory][_normalise_name(name)].append(name)
        return self._listings[directory]

    @cached_property
    def _images_by_name(self) -> dict[str, list[Path]]:
        images = defaultdict(list)
        for path in list_image_files(self._root, reports_other_files=False):
            for name in (path.name, path.stem):
                images[_normalise_name(name)].append(path)
        return images


def locate_files(names: Sequence[str], directory: Path, image_root: Path | None) -> list[Path | None]:
    """Return the file of each name in a manifest in `directory`, or None.

    Relative names start at `image_root` or `directory`, and may be anywhere below it. Absolute
    names that no longer exist are looked for under `image_root`, or else near `directory`.
    """
    finder = FileFinder(image_root or directory)
    paths = [finder.find_file(name) for name in names]
    absolute = [row for row, name in enumerate(names) if _ABSOLUTE_PATH.match(name)]
    relative = sorted(set(range(len(names))) - set(absolute))
    # If some files are where the manifest says, the others are missing, and a file of the same name is another image.
    if image_root or not any(paths[row] for row in absolute):
        roots = [image_root] if image_root else [directory, *directory.parents[:2]]
        for row, path in zip(absolute, _relocate_files([names[row] for row in absolute], roots), strict=False):
            paths[row] = path
    if not any(paths[row] for row in relative):
        for row in relative:
            paths[row] = finder.search_file(names[row])
    return paths


def _relocate_files(names: Sequence[str], roots: Iterable[Path]) -> list[Path | None]:
    """Replace the shortest common prefix of `names` for which most of them exist under one of `roots`."""
    paths = [PurePosixPath(name.replace("\\", "/")).parts for name in names]
    sample = paths[:: 1 + len(paths) // _RELOCATION_SAMPLE_SIZE]
    finders = {root: FileFinder(root) for root in roots}
    for depth in range(1, min(map(len, paths), default=0)):
        if len({parts[:depth] for parts in paths}) > 1:
            break
        for root, finder in finders.items():
            if sum(bool(finder.find_file("/".join(parts[depth:]))) for parts in sample) > 0.8 * len(sample):
                if (prefix := Path(*paths[0][:depth])) != root:
                    log.warning(f"Using {root} for the images that were listed under {prefix}.")
                return [finder.find_file("/".join(parts[depth:])) for parts in paths]
    return []


def _normalise_name(name: str) -> str:
    """macOS decomposes accents, and a spreadsheet replaces the bytes of a name that are not UTF-8."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="replace"))
