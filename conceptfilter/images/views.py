"""The square views of an image that an encoder sees: one unaugmented, any number augmented."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched, chain, groupby, islice

import numpy as np

from conceptfilter.errors import InputError
from conceptfilter.images.decoding import decode_image, read_aspect_ratio
from conceptfilter.images.preprocessing import ImagePreprocessor
from conceptfilter.images.sources import ImageSource, InMemoryImage
from conceptfilter.runtime import SINGLE_PROCESS, Shard, compute_file_digest

THREAD_COUNT = min(os.cpu_count() or 1, 16)

_FILES_PER_TASK = 64
_WIDE_ASPECT_RATIO = 1.6


@dataclass(frozen=True)
class View:
    """View 0 is unaugmented. The others depend on `digest` and `index` only, so runs can share them."""

    digest: str
    index: int
    source: ImageSource = field(compare=False)

    def __repr__(self) -> str:
        """Return the cache key. Changing the text invalidates users' caches."""
        return f"View(digest={self.digest!r}, number={self.index})"


def is_mostly_wide(sources: Sequence[ImageSource]) -> bool:
    """Tell whether a centre crop would discard more of the median image than it does of a 3:2 frame."""
    rows = np.linspace(0, len(sources) - 1, min(len(sources), 200)).astype(int)
    return bool(np.median([read_aspect_ratio(sources[row]) for row in rows]) > _WIDE_ASPECT_RATIO)


def create_unaugmented_views(sources: Sequence[ImageSource], shard: Shard = SINGLE_PROCESS) -> list[View]:
    """Hash the images, on threads."""
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        tasks = batched(sources[shard.get_contiguous_slice(len(sources))], _FILES_PER_TASK, strict=False)
        digests = list(chain.from_iterable(pool.map(lambda task: list(map(_compute_digest, task)), tasks)))
    return [View(digest, 0, source) for digest, source in zip(chain(*shard.all_gather(digests)), sources, strict=True)]


def render_views(
    views: Iterable[View], preprocessor: ImagePreprocessor, errors: dict[str, str]
) -> Iterator[tuple[View, np.ndarray]]:
    """Yield uint8 pixels of shape (size, size, 3), decoded ahead on threads, once for consecutive views of an image.

    An unreadable image is skipped, and its message is added to `errors` under its digest.
    """
    return ((view, square) for view, (square,) in render_shared_views(views, [preprocessor], errors))


def render_shared_views(
    views: Iterable[View], preprocessors: Sequence[ImagePreprocessor], errors: dict[str, str]
) -> Iterator[tuple[View, list[np.ndarray]]]:
    """Like `render_views`, for several preprocessors that have the same decoding side."""

    def render_group(group: list[View]) -> list[tuple[View, list[np.ndarray]]]:
        try:
            image = decode_image(group[0].source, preprocessors[0].decoding_side)
        except InputError as error:
            errors[group[0].digest] = str(error)
            return []
        seeds = ((view, f"{view.digest} {view.index}" if view.index else None) for view in group)
        return [(view, [np.asarray(each.render(image, seed)) for each in preprocessors]) for view, seed in seeds]

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        futures = (pool.submit(render_group, list(group)) for _, group in groupby(views, lambda view: view.digest))
        pending = deque(islice(futures, 16 * THREAD_COUNT))
        while pending:
            yield from pending.popleft().result()
            pending.extend(islice(futures, 1))


def _compute_digest(source: ImageSource) -> str:
    if isinstance(source, InMemoryImage):
        return hashlib.sha256(repr(source.pixels.shape).encode() + source.pixels.tobytes()).hexdigest()
    try:
        return compute_file_digest(source)
    except OSError:  # decoding fails too, and reports the cause
        return str(source)
