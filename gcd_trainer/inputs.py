"""The images and concepts that the arguments of `train` name."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from conceptfilter import ImageList, InputError, defaults, list_images, load_dictionary, load_selection
from conceptfilter.io import Dictionary, Origin, deduplicate_names, is_dictionary
from conceptfilter.runtime import Shard, log
from gcd_trainer.labels import check_class_count

type FilePath = str | os.PathLike[str]
type Concepts = Dictionary | Iterable[Dictionary]


def check_data_type(data: object) -> None:
    if not isinstance(data, str | os.PathLike | ImageList | None):
        raise InputError(
            f"data must be a directory, a manifest or an ImageList, got a {type(data).__name__}; "
            "SpectralGCD takes a list of images"
        )


def resolve_images(
    data: FilePath | ImageList | None,
    origin: Origin,
    encoding: str | None,
    image_root: FilePath | None,
    require_files: bool = True,
) -> ImageList:
    """List `data`, or else the images that a sidecar's `origin` names."""
    check_data_type(data)
    if isinstance(data, ImageList):
        return data
    if not data:
        if not origin.images:
            raise InputError("give --data, a directory of images or a CSV manifest; no sidecar names one")
        if not os.path.exists(origin.images):
            raise InputError(f"the sidecar names the images {origin.images}, which no longer exist; give --data")
        data, encoding = origin.images, origin.encoding or encoding
    return list_images(data, encoding or defaults.ENCODING, image_root=image_root, require_files=require_files)


def read_selection_origin(selection: FilePath | None, encoding: str | None) -> Origin:
    return load_selection(selection, encoding or defaults.ENCODING)[1] if selection else Origin()


def log_classes(images: ImageList) -> None:
    """Show how the labels were read, so that the user can stop a misread job before the slow work."""
    sizes = Counter(images.labels)
    classes = "; ".join(f"{name} ({sizes[name]:,})" for name in images.known_classes)
    log.info(
        f"Found {sizes[None]:,} unlabelled images and {len(images.known_classes):,} known classes: {classes or '-'}"
    )


def check_images(images: ImageList, class_count: int | None, shard: Shard) -> None:
    if None not in images.labels:
        raise InputError(
            f"every image in {images.source or 'the list'} is labelled, so there is nothing to discover; "
            "add images outside the class directories, in a subdirectory 'unlabelled', or with an empty label"
        )
    if len(images) < max(2, shard.world_size):
        raise InputError(f"training needs at least two images, and one for each process; got {len(images)}")
    check_class_count(class_count, images.labels, "classes")


def resolve_concepts(
    selection: FilePath | None, concepts: Concepts, encoding: str
) -> tuple[list[str], Origin, list[Path]]:
    """Return the concepts, their recorded origin, and the files that they were read from."""
    sources = [concepts] if isinstance(concepts, str | os.PathLike) else list(concepts)
    if selection and sources:
        raise InputError("give --dict (concepts already selected) or --concepts (a dictionary), not both")
    if selection:
        return *load_selection(selection, encoding), [Path(selection)]
    if not isinstance(concepts, str) and _is_word_list(sources):
        return deduplicate_names(str(word) for word in sources if str(word).strip()), Origin(), []
    return load_dictionary(*sources, encoding=encoding), Origin(), [Path(source) for source in sources]


def _is_word_list(items: Sequence[Dictionary]) -> bool:
    """Tell a list of concepts from a list of dictionaries. "wordnet" is valid in both."""
    if all(map(is_dictionary, items)):
        return False
    if paths := [item for item in items if item != "wordnet" and is_dictionary(item, check_files=False)]:
        word = next(item for item in items if not is_dictionary(item))
        raise InputError(f"concepts must list either words or dictionaries, got {word!r} and {str(paths[0])!r}")
    return True
