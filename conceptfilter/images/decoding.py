"""From a file, a PIL image or an array to upright 8-bit sRGB, as an image viewer shows it."""

__lazy_modules__ = ["conceptfilter.images.scientific"]

import io
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, PngImagePlugin

from conceptfilter.errors import InputError
from conceptfilter.images.colour import convert_image
from conceptfilter.images.scientific import read_deep_png, read_scientific_tiff
from conceptfilter.images.sources import MAX_PIXELS, ImageSource, InMemoryImage, check_pixel_count

pillow_heif.register_heif_opener()
# Raise Pillow's limits to those of real photos. It refuses an image at twice MAX_IMAGE_PIXELS.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

# Without a list Pillow tries every format that it knows, some of them through external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "PPM", "JPEG2000")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_JPEG_END_MARKER = b"\xff\xd9"
_IN_MEMORY_SIDE = 512  # in-memory images are downscaled to between this and twice this, which bounds their copies
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def wrap_image(image: Any, index: int) -> ImageSource:
    """Convert item `index` of a user's sequence: a path, a PIL image or a uint8 array."""
    if isinstance(image, str | os.PathLike):
        if not os.path.isfile(image):
            raise InputError(f"there is no image file {image}")
        return Path(image).absolute()
    if isinstance(image, Image.Image):
        image = np.asarray(_downscale(_convert_pillow_image(image)))
    is_uint8 = isinstance(image, np.ndarray) and image.dtype == np.uint8
    if not (is_uint8 and image.size and image.ndim > 1 and image.shape[2:] in ((), (3,), (4,))):
        actual = f"{image.dtype} of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise InputError(
            f"image {index} must be a path, a PIL image or a uint8 array (height, width[, 3 or 4]), got {actual}"
        )
    return InMemoryImage(f"image {index}", image)


def decode_image(source: ImageSource, min_side: int) -> Image.Image:
    """Read an image. A JPEG is decoded at a reduced size if its shorter side stays at least `min_side`."""
    if isinstance(source, InMemoryImage):
        return _downscale(convert_image(Image.fromarray(source.pixels)))
    try:
        return _decode_file(source, min_side)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"more than {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise InputError("not an image in a supported format") from error
    except Exception as error:  # each decoder has its own exception types
        raise InputError(getattr(error, "strerror", None) or f"damaged image: {error}") from error


def read_aspect_ratio(source: ImageSource) -> float:
    """Return the long side over the short one, without decoding the pixels; 1 if the file cannot be read."""
    size: tuple[int, ...] = (1, 1)
    with suppress(Exception):  # `decode_image` reports the cause
        if isinstance(source, InMemoryImage):
            size = source.pixels.shape[:2]
        else:
            with Image.open(source, formats=_FORMATS) as image:
                size = image.size
    return max(size) / min(size)


def _decode_file(path: Path, min_side: int) -> Image.Image:
    with path.open("rb") as file:
        header = file.read(_PNG_BIT_DEPTH_OFFSET + 1)
        if header.startswith(_TIFF_SIGNATURES) and (result := read_scientific_tiff(path)):
            return _apply_orientation(*result)
        with Image.open(file, formats=_FORMATS) as image:
            check_pixel_count(image.width * image.height)
            if image.format == "PNG" and header[_PNG_BIT_DEPTH_OFFSET] == 16:
                return _apply_orientation(read_deep_png(path, image.info.get("icc_profile")), _read_orientation(image))
            image.draft(None, (min_side, min_side))
            try:
                return _convert_pillow_image(image)
            except OSError:
                if image.format not in ("JPEG", "MPO") or not _lacks_only_end_marker(content := path.read_bytes()):
                    raise
    return _convert_pillow_image(Image.open(io.BytesIO(content + _JPEG_END_MARKER)))


def _lacks_only_end_marker(jpeg: bytes) -> bool:
    """Some phones omit the marker. The pixel data is complete if bytes appended to it do not change the pixels."""
    # The decoder skips appended bytes that lack the restart marker which it expects next.
    filler = b"".join(bytes([*range(255), 0xFF, 0xD0 + index]) for index in range(8)) + bytes(range(255))
    first, second = (Image.open(io.BytesIO(jpeg + suffix + _JPEG_END_MARKER)) for suffix in (b"", filler))
    if first.info.get("progressive") and _count_final_coefficients(jpeg) < 64 * len(first.getbands()):
        return False
    return first.tobytes() == second.tobytes()


def _count_final_coefficients(jpeg: bytes) -> int:
    """Count the coefficients whose last bit is in a scan of a progressive JPEG. A complete band has 64."""
    count = 0
    for scan in re.finditer(rb"\xff\xda\x00.([\x01-\x04])", jpeg[(start := jpeg.rfind(b"\xff\xc2")) :], re.DOTALL):
        band_count = scan[1][0]
        first, last, approximation = jpeg[start + scan.end() + 2 * band_count :][:3]
        count += band_count * (last - first + 1) * (approximation % 16 == 0)
    return count


def _convert_pillow_image(image: Image.Image) -> Image.Image:
    image.load()
    return _apply_orientation(convert_image(image, image.info.get("icc_profile")), _read_orientation(image))


def _read_orientation(image: Image.Image) -> Any:
    with suppress(Exception):  # unreadable metadata does not affect the pixels
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _apply_orientation(image: Image.Image, orientation: Any) -> Image.Image:
    return image.transpose(_TRANSPOSITIONS[orientation]) if orientation in _TRANSPOSITIONS else image


def _downscale(image: Image.Image) -> Image.Image:
    return image.reduce(max(min(image.size) // _IN_MEMORY_SIDE, 1))
