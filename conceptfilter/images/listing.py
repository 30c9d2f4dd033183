"""The images of a directory or a manifest, with their labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from conceptfilter import defaults
from conceptfilter.errors import InputError
from conceptfilter.images.directories import AmbiguousLayoutError, list_image_files, read_directory_labels
from conceptfilter.images.labels import merge_spellings, parse_label_columns
from conceptfilter.images.manifests import read_manifest
from conceptfilter.images.paths import locate_files
from conceptfilter.images.sources import ImageSource
from conceptfilter.io.tables import read_text
from conceptfilter.names import is_image_name


@dataclass(frozen=True)
class ImageList:
    """Absolute paths or in-memory images. A label is None for an unlabelled image. `truth` serves scoring only."""

    paths: list[ImageSource]
    labels: list[str | None]
    truth: list[str | None]
    source: str | None = None  # the directory or manifest
    encoding: str | None = None

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def known_classes(self) -> list[str]:
        return sorted({label for label in self.labels if label is not None})

    @property
    def true_classes(self) -> list[str | None]:
        """Each image's label or, without one, its truth."""
        return [label or truth for label, truth in zip(self.labels, self.truth, strict=True)]

    @property
    def labelled_rows(self) -> list[int]:
        return [row for row, label in enumerate(self.labels) if label is not None]

    def take(self, rows: Sequence[int]) -> Self:
        return replace(
            self,
            paths=[self.paths[i] for i in rows],
            labels=[self.labels[i] for i in rows],
            truth=[self.truth[i] for i in rows],
        )

    def find_rows(self, recorded_paths: Sequence[str]) -> list[int]:
        """Return each image's index in `recorded_paths`, or -1, allowing for symbolic links and a moved directory."""
        paths = [str(path) for path in self.paths]
        rows = {path: row for row, path in enumerate(recorded_paths)}
        if rows.keys() >= set(paths):
            return [rows[path] for path in paths]
        # Relative paths, from the first column of a CSV file, start where the manifest's do.
        source = Path(self.source or ".")
        root = source if source.is_dir() else source.parent
        directory = Path(paths[0]).parent if os.path.isabs(recorded_paths[0]) else root
        located = zip(recorded_paths, locate_files(recorded_paths, directory, None), strict=True)
        rows = {os.path.realpath(path or directory / name): row for row, (name, path) in enumerate(located)}
        return [rows.get(os.path.realpath(path), -1) for path in paths]


def list_images(
    source: str | os.PathLike[str],
    encoding: str = defaults.ENCODING,
    *,
    image_root: str | os.PathLike[str] | None = None,
    single: bool = False,
    require_files: bool = True,
    require_labels: bool = True,
) -> ImageList:
    """List a directory whose subdirectories are known classes, a CSV manifest `path,label[,truth]` or a COCO file.

    `image_root` is where a manifest's images are, if not where it says. `single` also accepts one image file.
    Without `require_files`, a manifest's images need not exist. Without `require_labels`, the images of a directory
    with an ambiguous layout are listed as unlabelled.
    """
    path = Path(os.path.abspath(source))
    if path.is_dir():
        if image_root:
            raise InputError(f"--image-root applies to a manifest, and {source} is a directory")
        images = _list_directory(path, require_labels)
    elif not is_image_name(path.name):
        images = _list_manifest(
            path, encoding, Path(os.path.abspath(image_root)) if image_root else None, require_files
        )
    elif single:
        images = ImageList([path], [None], [None])
    else:
        raise InputError(f"{source} is one image; name a directory of images or a manifest")
    if not images.paths:
        raise InputError(f"no images in {source}")
    return replace(images, source=str(path), encoding=encoding)


def _list_directory(root: Path, require_labels: bool) -> ImageList:
    paths = list_image_files(root)
    try:
        labels = read_directory_labels(root, paths)
    except AmbiguousLayoutError:
        if require_labels:
            raise
        labels = [""] * len(paths)
    return ImageList([*paths], merge_spellings(labels), [None] * len(paths))


def _list_manifest(manifest: Path, encoding: str, image_root: Path | None, require_files: bool) -> ImageList:
    rows = read_manifest(manifest, encoding)
    # COCO archives keep their JSON files in annotations/, beside the images.
    is_in_annotations = manifest.suffix.lower() == ".json" and manifest.parent.name == "annotations"
    directory = manifest.parents[1] if is_in_annotations else manifest.parent
    paths = locate_files([row.name for row in rows], directory, image_root)
    columns = parse_label_columns([row.label for row in rows], [row.truth for row in rows])

    merged: dict[Path, list[str | None]] = {}
    for row, path, *values in zip(rows, paths, *columns, strict=True):
        if path is None and (require_files or not row.name):
            read_text(manifest, encoding)  # a wrong encoding is the likelier cause, if this raises
            raise InputError(
                f"{row.location}: no file {row.name!r}; relative paths start at the manifest's directory, and "
                "--image-root DIR names the directory of images that are elsewhere"
            )
        earlier = merged.setdefault(path or (image_root or directory) / row.name, values)
        for index, (column, old, new) in enumerate(zip(("label", "truth"), earlier, values, strict=True)):
            if old and new and old != new:
                raise InputError(f"{row.location}: {row.name} has the {column} {new!r} here and {old!r} above")
            earlier[index] = old or new
    return ImageList([*merged], [label for label, _ in merged.values()], [truth for _, truth in merged.values()])
