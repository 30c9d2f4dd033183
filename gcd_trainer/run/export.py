"""Clusters as directories, to browse in a file manager."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from conceptfilter import InputError
from conceptfilter.images import EXPORT_MARKER
from conceptfilter.io import write_table
from conceptfilter.runtime import log

type ExportMode = Literal["auto", "symlink", "hardlink", "copy"]

_MAX_NAME_LENGTH = 50  # characters, which fit a file name in any script


def export_clusters(
    predictions: Iterable[Mapping[str, Any]], directory: str | os.PathLike[str], mode: ExportMode = "auto"
) -> None:
    """Create `directory` with a subdirectory for each cluster, and one for rejected images. Junk is left out.

    Mode "auto" uses the first other one that works.
    """
    directory = Path(directory).resolve()
    check_export(directory)
    if mode not in (modes := get_args(ExportMode.__value__)):
        raise InputError(f"mode must be one of {', '.join(modes)}, got {mode!r}")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as temporary_directory:
        tree = Path(temporary_directory, "export")
        tree.mkdir()
        (tree / EXPORT_MARKER).touch()
        missing = []
        for position, row in enumerate(predictions, start=1):
            if int(row["cluster"]) < 0 and row.get("status") == "junk":
                continue
            # The cluster's index keeps the directories distinct, whatever is left of their names.
            name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", row["name"])[:_MAX_NAME_LENGTH]
            name = f"{int(row['cluster']):03} {name}".rstrip(". ") if int(row["cluster"]) >= 0 else "rejected"
            cluster, image = tree / name, Path(row["path"]).absolute()
            if not image.exists():
                missing.append(str(row["path"]))
                continue
            cluster.mkdir(exist_ok=True)
            link = cluster / image.name
            while os.path.lexists(link):
                link = link.with_stem(f"{position} {link.stem[:_MAX_NAME_LENGTH]}")
            _add_image(image, link, mode)
        if missing and not any(path.is_dir() for path in tree.iterdir()):
            raise InputError(
                f"cannot export {missing[0]!r}, as no image file exists; if they have moved, give --image-root DIR"
            )
        if missing:
            log.warning(
                f"Left {len(missing):,} missing images out of the export, such as {missing[0]}. "
                "If they have moved within the photos, gcd-train --overwrite finds them and keeps your answers."
            )
            write_table(tree / "missing.csv", [{"path": path} for path in missing])
        if directory.exists():
            directory.rmdir()
        tree.rename(directory)


def check_export(directory: Path, data: Path | None = None, output: Path | None = None) -> None:
    """Refuse a directory that is in use, lies among the images in `data`, or is about to hold another `output`."""
    will_fill = output and output.resolve().is_relative_to(directory.resolve())
    if will_fill or (directory.exists() and (not directory.is_dir() or any(directory.iterdir()))):
        raise InputError(f"{directory} is in use: name a new or empty directory to export to")
    if data and directory.resolve().is_relative_to(data.resolve()):
        raise InputError(f"{directory} is inside {data}, where it would look like a class; export to another directory")


def _add_image(image: Path, destination: Path, mode: ExportMode) -> None:
    """Symbolic links need a privilege on Windows, and hard links need one file system that supports them."""
    for link_mode, create_link in (("symlink", destination.symlink_to), ("hardlink", destination.hardlink_to)):
        if mode in (link_mode, "auto"):
            try:
                return create_link(image if link_mode == "symlink" else image.resolve())
            except OSError:
                if mode != "auto":
                    raise
    shutil.copy2(image, destination)
    return None
