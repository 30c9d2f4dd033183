"""From the options that name a command's inputs to the library's objects."""

__lazy_modules__ = [
    "conceptfilter.images.listing",
    "conceptfilter.images.paths",
    "conceptfilter.clip",
    "conceptfilter.encoders",
]

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import click

from conceptfilter import defaults
from conceptfilter.clip import Clip
from conceptfilter.embeddings import Embeddings
from conceptfilter.encoders import ImageEmbedder, create_image_encoder
from conceptfilter.errors import InputError
from conceptfilter.images.listing import ImageList, list_images
from conceptfilter.images.paths import locate_files
from conceptfilter.io.dictionaries import load_dictionary, read_concepts
from conceptfilter.io.outputs import check_outputs
from conceptfilter.io.sidecars import get_sidecar_path
from conceptfilter.io.tables import read_text
from conceptfilter.names import deduplicate_names
from conceptfilter.similarities import LABELLED_ROWS, Similarities


def is_concept_file(value: str) -> bool:
    return value.casefold().endswith((".txt", ".csv"))


@dataclass(frozen=True)
class Inputs:
    images: Path | None
    concepts: Sequence[str]
    model: str | None
    prompt: str | None
    resize: defaults.Resize | None
    device: str | None
    encoding: str | None
    image_root: Path | None
    sims: Path | None = None
    image_embeddings: Path | None = None
    text_embeddings: Path | None = None
    rows: str | None = None
    labels: Path | None = None

    def require_one_matrix(self) -> None:
        embeddings = self.image_embeddings, self.text_embeddings
        if [bool(self.images), bool(self.sims), any(embeddings)].count(True) != 1 or any(embeddings) != all(embeddings):
            raise click.UsageError("give one of --images, --sims, or --image-embeddings with --text-embeddings")

    def check_output_paths(self, *outputs: Path | None, other_inputs: Iterable[str] = ()) -> None:
        """Refuse outputs that would replace an input, before any work starts."""
        sources = [self.images, self.sims, self.image_embeddings, self.text_embeddings, self.rows, *self.concepts]
        paths = [Path(name) for name in (*sources, self.labels, *other_inputs) if name]
        written = [path for path in outputs if path]
        if self.images and any(path.exists() for path in written):
            paths += [Path(str(path)) for path in self._image_list.paths]
        check_outputs(
            written + [get_sidecar_path(path) for path in written], paths + [get_sidecar_path(path) for path in paths]
        )

    def get_similarities(self, extra_concepts: Sequence[str] = ()) -> Similarities:
        """Compute or load the matrix. `extra_concepts` are added to a dictionary that is still to be embedded."""
        if self.images:
            images = self._image_list
            concepts = deduplicate_names([*self._load_dictionary(), *extra_concepts])
            return Similarities.compute(self._create_clip(), images, concepts, self.prompt or defaults.PROMPT)
        return self._apply_overrides(self._load_similarities())

    def compute_embeddings(self) -> Embeddings:
        if bool(self.images) == bool(self.concepts):
            raise click.UsageError("give either --images or --concepts")
        if self.images:
            images = self._image_list
            return Embeddings.of_images(
                ImageEmbedder(create_image_encoder(self.model or defaults.TEACHER, self.resize, self.device)), images
            )
        concepts = self._load_dictionary()
        return Embeddings.of_concepts(self._create_clip(), concepts, self.prompt or defaults.PROMPT)

    def read_concept_names(self, values: Sequence[str]) -> list[str]:
        """Replace each value that names a .txt or .csv file by the concepts in that file."""
        parts = (read_concepts(value, self._encoding) if is_concept_file(value) else [value] for value in values)
        return list(chain.from_iterable(parts))

    def read_labels(self, similarities: Similarities) -> list[str | None] | None:
        """Return the label of each row, from `labels` or `images`."""
        if not (source := self.labels or self.images):
            return None
        images = self._image_list if source is self.images else self._list_labels(source)
        if similarities.about.rows is None:
            if source.is_dir():
                raise InputError(f"the matrix has no sidecar with paths, and {source} has no order; give a manifest")
            return images.labels
        paths = similarities.about.rows.paths
        labels = dict(zip(images.find_rows(paths), images.labels, strict=True))
        if labels.keys() == {-1}:
            raise InputError(f"{source} lists none of the matrix's images, such as {paths[0]}")
        return [labels.get(row) for row in range(len(paths))]

    def locate_images(self, similarities: Similarities) -> list[Path]:
        """Return the image of each row. Those that have moved are looked for as in a manifest beside the matrix."""
        if similarities.about.rows is None:
            raise InputError("--examples needs the images' paths, and the matrix has no sidecar that records them")
        paths, matrix = similarities.about.rows.paths, self.sims or self.image_embeddings
        if matrix is None or (os.path.exists(paths[0]) and not self.image_root):
            return list(map(Path, paths))
        located = locate_files(paths, matrix.absolute().parent, self.image_root)
        return [found or Path(path) for found, path in zip(located, paths, strict=True)]

    def _list_labels(self, source: Path) -> ImageList:
        return list_images(source, self._encoding, image_root=self.image_root, require_files=False)

    def read_rows(self) -> str | list[float] | None:
        if self.rows is None or self.rows in LABELLED_ROWS:
            return self.rows
        text = read_text(Path(self.rows), self._encoding)
        lines = [re.findall(r'[^\s,;"]+', line) for line in text.splitlines()]
        if sum(len(words) == 2 for words in lines) > max(1, len(lines) / 2):
            raise InputError(f"{self.rows} has two columns; save the row indices or the mask alone, without an index")
        values = []
        for word in map(str.casefold, chain.from_iterable(lines)):
            try:
                values.append(word == "true" if word in ("true", "false") else float(word))
            except ValueError as error:
                raise InputError(f"{self.rows}: {word!r} is not a row index") from error
        if set(values) <= {0, 1}:
            return values
        if 2 * len(set(values)) < len(values):
            raise InputError(
                f"{self.rows} has {len(set(values)):,} distinct values in {len(values):,}, so they are not row indices"
            )
        return sorted(set(values))

    def _load_similarities(self) -> Similarities:
        if self.image_embeddings and self.text_embeddings:
            return Similarities.from_embeddings(
                Embeddings.load(self.image_embeddings, "image", self._encoding),
                Embeddings.load(self.text_embeddings, "text", self._encoding),
                self.device,
            )
        assert self.sims
        return Similarities.load(self.sims, self._encoding)

    def _apply_overrides(self, stored: Similarities) -> Similarities:
        """Replace what the sidecar records by the options that were given."""
        if self.concepts:
            stored = stored.with_concepts(
                [name for source in self.concepts for name in read_concepts(source, self._encoding)]
            )
        old = stored.about.origin
        origin = replace(
            old, model=self.model or old.model, prompt=self.prompt or old.prompt, resize=self.resize or old.resize
        )
        return replace(stored, about=replace(stored.about, origin=origin))

    @cached_property
    def _image_list(self) -> ImageList:
        assert self.images
        return list_images(
            self.images, self._encoding, image_root=self.image_root, require_labels=self.rows in LABELLED_ROWS
        )

    @property
    def _encoding(self) -> str:
        return self.encoding or defaults.ENCODING

    def _load_dictionary(self) -> list[str]:
        return load_dictionary(*self.concepts, encoding=self._encoding)

    def _create_clip(self) -> Clip:
        return Clip(self.model or defaults.TEACHER, self.resize, self.device)
