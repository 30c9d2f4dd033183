"""A similarity matrix together with the names of its rows and columns."""

__lazy_modules__ = ["conceptfilter.images.listing", "conceptfilter.clip", "conceptfilter.runtime.devices"]

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from conceptfilter import defaults
from conceptfilter.clip import Clip
from conceptfilter.embeddings import Embeddings
from conceptfilter.errors import InputError
from conceptfilter.filtering import BaseSelector
from conceptfilter.images.listing import ImageList
from conceptfilter.indexing import reconcile_names
from conceptfilter.io.sidecars import Sidecar
from conceptfilter.io.stored_matrices import load_matrix, save_matrix
from conceptfilter.names import deduplicate_names
from conceptfilter.runtime.devices import choose_device, move_for_selection
from conceptfilter.spectral.cosines import CosineSimilarities

LABELLED_ROWS = ("labelled", "labeled")


@dataclass(frozen=True)
class Similarities:
    """Images x concepts, as an array or a `CosineSimilarities`; `about` has the names and the origin."""

    matrix: Any
    about: Sidecar

    @classmethod
    def compute(cls, model: Clip, images: ImageList, concepts: Sequence[str], prompt: str = defaults.PROMPT) -> Self:
        texts = Embeddings.of_concepts(model, concepts, prompt)  # first, so that an invalid concept fails early
        return cls.from_embeddings(Embeddings.of_images(model, images), texts, str(model.encoder.device))

    @classmethod
    def from_embeddings(cls, images: Embeddings, texts: Embeddings, device: str | None = None) -> Self:
        """With a CUDA `device`, which needs torch, similarities are computed and selected from there."""
        image_model, text_model = images.about.origin.model, texts.about.origin.model
        if image_model and text_model and image_model != text_model:
            raise InputError(f"the images were embedded with {image_model} and the concepts with {text_model}")
        origin = replace(images.about.origin, model=image_model or text_model, prompt=texts.about.origin.prompt)
        about = Sidecar("similarities", origin, concepts=texts.about.concepts, rows=images.about.rows)
        vectors: Any = images.vectors
        if device not in (None, "cpu"):
            vectors = move_for_selection(vectors, choose_device(device))
        return cls(CosineSimilarities(vectors, texts.vectors), about)

    @classmethod
    def load(cls, path: str | os.PathLike[str], encoding: str = defaults.ENCODING) -> Self:
        return cls(*load_matrix(Path(path), "similarities", encoding))

    def save(self, path: str | os.PathLike[str]) -> None:
        save_matrix(Path(path), self.matrix, self.about)

    def with_concepts(self, concepts: Sequence[str]) -> Self:
        """Name the columns. For columns that have names already, see `reconcile_names`."""
        names, width = reconcile_names(self.about.concepts, concepts), self.matrix.shape[1]
        if len(names) != width == len(deduplicate_names(names)):
            raise InputError(
                f"{len(names):,} concept names were given for {width:,} columns: the dictionary has "
                "duplicates that the matrix lacks, so pass a list with one name for each column"
            )
        return replace(self, about=replace(self.about, concepts=names))

    def select[Selector: BaseSelector](self, selector: Selector, rows: Any = None, y: Any = None) -> Selector:
        """Return a fitted copy of `selector` with the names of the concepts. `rows` may also be "labelled"."""
        fitted = copy.copy(selector)
        fitted.concepts = selector.concepts if self.about.concepts is None else self.about.concepts
        return fitted.fit(self.matrix, y, rows=self.resolve_rows(rows))

    def resolve_rows(self, rows: Any) -> Any:
        """Replace "labelled" by the indices of the labelled rows."""
        if not (isinstance(rows, str) and rows in LABELLED_ROWS):
            return rows
        if not (self.about.rows and self.about.rows.labelled):
            raise InputError(
                "nothing records which rows of this matrix are labelled, if any: pass their indices as rows"
            )
        return np.array(self.about.rows.labelled, int)
