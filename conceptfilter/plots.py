"""Plots of a fitted selector, in the style of scikit-learn's displays. Needs the extra `plot`."""

__lazy_modules__ = ["conceptfilter.images", "matplotlib.pyplot"]

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from conceptfilter.errors import InputError
from conceptfilter.explanations import ConceptExplainer, WeightedConcepts
from conceptfilter.filtering import BaseSelector
from conceptfilter.images import decode_image, wrap_image
from conceptfilter.io.outputs import encode_figure, write_atomic

_THUMBNAIL_SIDE = 96


class _Display:
    ax_: Axes
    figure_: Any

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or on a new pyplot figure, and keep them as `ax_` and `figure_`."""
        if ax is None:
            _, ax = plt.subplots(layout="constrained")
        self.ax_, self.figure_ = ax, ax.figure
        ax.spines[["top", "right"]].set_visible(False)
        self._draw(ax)
        return self

    def _draw(self, ax: Axes) -> None:
        raise NotImplementedError


class SpectrumDisplay(_Display):
    """Each component's fraction of the variance, and their cumulative sum up to `beta_e` (eq. 7)."""

    def __init__(self, explained_variance_ratio: np.ndarray, beta_e: float) -> None:
        self.explained_variance_ratio = explained_variance_ratio
        self.beta_e = beta_e

    @classmethod
    def from_estimator(cls, selector: BaseSelector, ax: Axes | None = None) -> Self:
        selector.check_fitted()
        return cls(selector.explained_variance_ratio_, selector.beta_e).plot(ax)

    def _draw(self, ax: Axes) -> None:
        ratios = self.explained_variance_ratio
        components = np.arange(1, len(ratios) + 1)
        ax.plot(components, np.cumsum(ratios), marker=".", markevery=[-1], label="cumulative sum")
        ax.plot(components, ratios, marker=".", markevery=[-1], label="each component")
        ax.axhline(self.beta_e, color="grey", linestyle=":", label=f"beta_e = {self.beta_e:g}")
        ax.set(
            xlabel="Component", ylabel="Fraction of the variance", ylim=(0, 1.02), title=f"{len(ratios):,} components"
        )
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.legend(frameon=False, loc="center right")


class TopConceptsDisplay(_Display):
    """A bar for each concept: its fraction of the score (eq. 8), or its probability for an image or a class."""

    def __init__(
        self, concepts: Sequence[str], values: np.ndarray, title: str, axis_label: str = "Fraction of the score"
    ) -> None:
        self.concepts = concepts
        self.values = values
        self.title = title
        self.axis_label = axis_label

    @classmethod
    def from_explanation(cls, explanation: WeightedConcepts, title: str = "", ax: Axes | None = None) -> Self:
        """Draw a result of `ConceptExplainer.explain_image`, or one class of `explain_classes`."""
        concepts, probabilities = zip(*explanation, strict=True)
        return cls(concepts, np.array(probabilities), title, "Probability").plot(ax)

    @classmethod
    def from_estimator(cls, selector: BaseSelector, n_concepts: int = 20, ax: Axes | None = None) -> Self:
        selector.check_fitted()
        best = selector.selected_[:n_concepts]
        title = f"The best {len(best)} of {len(selector.selected_):,} concepts kept"
        names = [selector.get_concept_name(column) for column in best]
        return cls(names, selector.scores_[best] / selector.scores_.sum(), title).plot(ax)

    def _draw(self, ax: Axes) -> None:
        positions = np.arange(len(self.concepts))
        ax.barh(positions, self.values)
        _label_rows(ax, positions, self.concepts)
        ax.set_xlabel(self.axis_label)
        ax.set_title(self.title, parse_math=False)
        ax.set_ylim(len(positions) - 0.4, -0.6)
        ax.xaxis.set_major_formatter(PercentFormatter(1))


class TopImagesDisplay(_Display):
    """A row for each concept, with the images that are most similar to it. It exposes concepts that match junk."""

    def __init__(self, concepts: Sequence[str], thumbnails: np.ndarray) -> None:
        self.concepts = concepts
        self.thumbnails = thumbnails  # (concepts, images, side, side, 3)

    @classmethod
    def from_explainer(
        cls,
        explainer: ConceptExplainer,
        images: Sequence[Any],
        n_concepts: int = 10,
        n_images: int = 8,
        ax: Axes | None = None,
    ) -> Self:
        """`images` has a path, a PIL image or a uint8 array for each row of the explainer."""
        if len(images) != len(explainer.probabilities):
            raise InputError(f"images has {len(images):,} items for {len(explainer.probabilities):,} rows")
        images = getattr(images, "iloc", images)  # a pandas Series itself is indexed by label
        concepts, size = explainer.concepts[:n_concepts], (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
        thumbnails = [
            [decode_image(wrap_image(images[row], row), _THUMBNAIL_SIDE).resize(size) for row in rows.tolist()]
            for rows in (explainer.find_top_images(concept, n_images) for concept in concepts)
        ]
        return cls(concepts, np.array(thumbnails)).plot(ax)

    def _draw(self, ax: Axes) -> None:
        row_count, column_count = self.thumbnails.shape[:2]
        ax.imshow(np.vstack([np.hstack(row) for row in self.thumbnails]), extent=(0, column_count, row_count, 0))
        _label_rows(ax, np.arange(row_count) + 0.5, self.concepts)
        ax.set_xticks([])


def _label_rows(ax: Axes, positions: np.ndarray, concepts: Sequence[str]) -> None:
    ax.set_yticks(positions, [textwrap.shorten(name, 45, placeholder="...") for name in concepts], parse_math=False)


def save_top_images(path: str | os.PathLike[str], explainer: ConceptExplainer, images: Sequence[Any]) -> None:
    """Write a `TopImagesDisplay` of the 20 best concepts, in the format that the file's extension names."""
    concept_count = min(len(explainer.concepts), 20)
    figure = Figure(figsize=(9, 0.3 + 0.75 * concept_count), layout="constrained")
    TopImagesDisplay.from_explainer(explainer, images, concept_count, ax=figure.add_subplot())
    write_atomic(Path(path), encode_figure(figure, Path(path).suffix))


def save_overview(path: str | os.PathLike[str], selector: BaseSelector) -> None:
    """Write both displays side by side, in the format that the file's extension names."""
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    SpectrumDisplay.from_estimator(selector, ax=figure.add_subplot(1, 2, 1))
    TopConceptsDisplay.from_estimator(selector, ax=figure.add_subplot(1, 2, 2))
    write_atomic(Path(path), encode_figure(figure, Path(path).suffix))
