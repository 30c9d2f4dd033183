"""Resizing, cropping and augmenting an image to the square that an encoder takes."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from PIL import Image, ImageOps

from conceptfilter.defaults import Resize
from conceptfilter.errors import InputError

_MAX_ASPECT_RATIO = 20
_COMMON_SIZE = 224  # smaller inputs are decoded like this one, so that models can share a decoded image
_PIXELS_VERSION = 2  # increment it when a file decodes to other pixels, so that cached embeddings are not reused


@dataclass(frozen=True)
class ImagePreprocessor:
    """Makes squares of `size` pixels. `mean` and `std` are the encoder's normalisation statistics."""

    size: int
    resize: Resize
    resample: Image.Resampling
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def decoding_side(self) -> int:
        """At twice the size, the resampling filter hides the artefacts of the decoder's own reduction."""
        return 2 * max(self.size, _COMMON_SIZE)

    @property
    def cache_key(self) -> str:
        """Omits `mean` and `std`, which the model's fingerprint covers."""
        decoding = f" from {self.decoding_side}" if self.size < _COMMON_SIZE else ""
        return f"pixels {_PIXELS_VERSION} {self.size} {self.resize} {self.resample.name}{decoding}"

    def render(self, image: Image.Image, augmentation_seed: str | None = None) -> Image.Image:
        """Return the centre square, or with `augmentation_seed` a random crop that is mirrored half of the time."""
        if augmentation_seed is None:
            return self._resize_and_crop(image, self.size, 0.5, 0.5)
        rng = random.Random(augmentation_seed)
        zoom = rng.uniform(1, 272 / 224) if self.resize == "pad" else 256 / 224
        square = self._resize_and_crop(image, round(self.size * zoom), rng.random(), rng.random())
        return ImageOps.mirror(square) if rng.random() < 0.5 else square

    def _resize_and_crop(self, image: Image.Image, side: int, x_fraction: float, y_fraction: float) -> Image.Image:
        """Resize to `side`, then crop to `size`, at these fractions of the largest possible offsets."""
        if self.resize == "pad":
            width, height = (max(1, round(side * length / max(image.size))) for length in image.size)
            square = Image.new("RGB", (side, side), tuple(round(255 * value) for value in self.mean))
            square.paste(image.resize((width, height), self.resample), ((side - width) // 2, (side - height) // 2))
            image = square
        elif self.resize == "crop" and max(image.size) > (max_length := _MAX_ASPECT_RATIO * min(image.size)):
            # Resizing a very long strip would allocate a huge image.
            left, top = (max(length - max_length, 0) // 2 for length in image.size)
            image = image.crop((left, top, image.width - left, image.height - top))
        width, height = (side * length // min(image.size) if self.resize == "crop" else side for length in image.size)
        left = round((width - self.size) * x_fraction)
        top = round((height - self.size) * y_fraction)
        return image.resize((width, height), self.resample).crop((left, top, left + self.size, top + self.size))


def create_square_preprocessor(
    size: int | Sequence[int], resize: Resize, settings: Mapping[str, Any]
) -> ImagePreprocessor:
    """`settings` has the keys `mean`, `std` and optionally `interpolation`, as in open_clip and timm."""
    height, width = (size, size) if isinstance(size, int) else size
    if height != width:
        raise InputError(f"the model takes images of {height} x {width} pixels; only square inputs are supported")
    resample = Image.Resampling.BILINEAR if settings.get("interpolation") == "bilinear" else Image.Resampling.BICUBIC
    if resize not in get_args(Resize):
        raise InputError(f"resize must be one of {', '.join(get_args(Resize))}, got {resize!r}")
    return ImagePreprocessor(height, resize, resample, tuple(settings["mean"]), tuple(settings["std"]))
