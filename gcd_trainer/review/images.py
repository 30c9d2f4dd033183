"""The run's photos as JPEGs that any browser shows, whatever their own format."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from conceptfilter import InputError
from conceptfilter.images import decode_image
from gcd_trainer.cluster.model import ClusterModel
from gcd_trainer.run.report import encode_jpeg

SIDES = {"thumbnail": 256, "photo": 1600}

_CACHED_THUMBNAILS = 5000  # about 50 MB
_MAX_BLANK_DEVIATION = 4  # in levels of 255
_MAX_SCANNED_PHOTOS = 2000


class ImageStore:
    def __init__(self, paths: Sequence[str], model: ClusterModel) -> None:
        self._paths, self._bursts, self._distances = paths, model.reference.bursts, model.rejector.distances
        self.is_blank = np.zeros(len(paths), bool)  # grows as photos are decoded
        self._encode_thumbnail = lru_cache(_CACHED_THUMBNAILS)(self._encode)

    def encode_image(self, row: int, size: str) -> bytes:
        if not 0 <= row < len(self._paths) or size not in SIDES:
            raise InputError(f"the run has no {size} {row}")
        return (self._encode_thumbnail if size == "thumbnail" else self._encode)(row, SIDES[size])

    def find_blank_photos(self) -> None:
        """Decode the photos that are least like their clusters, and one frame of each burst, to fill `is_blank`."""
        is_burst = np.bincount(self._bursts, minlength=len(self._bursts)) > 1
        for row in np.lexsort((-self._distances, ~is_burst))[:_MAX_SCANNED_PHOTOS].tolist():
            with suppress(InputError):
                self.encode_image(row, "thumbnail")

    def _encode(self, row: int, side: int) -> bytes:
        image = decode_image(Path(self._paths[row]), side)
        image.thumbnail((side, side))
        if np.asarray(image)[::4, ::4].std(axis=(0, 1)).max() < _MAX_BLANK_DEVIATION:
            self.is_blank[self._bursts == self._bursts[row]] = True
        return encode_jpeg(image, quality=85)
