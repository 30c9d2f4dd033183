"""TIFF and PNG files whose bit depth or channels Pillow would lose."""

import logging
import math
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from conceptfilter.images.colour import convert_array
from conceptfilter.images.sources import check_pixel_count

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it warns about metadata that is not used


def read_deep_png(path: Path, profile: bytes | None) -> Image.Image:
    pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    return convert_array(pixels, pixels.shape[2] % 2 == 0, False, profile)


def read_scientific_tiff(path: Path) -> tuple[Image.Image, Any] | None:
    """Return the first frame with all its channels, and its orientation. Return None if Pillow reads it correctly."""
    with tifffile.TiffFile(path) as file:
        series, page = file.series[0], file.pages.first
        has_alpha = page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        frame_axes = series.axes[: series.ndim - page.ndim]  # microscopes store each channel as a page
        is_ordinary = (
            page.dtype in (np.uint8, np.bool) and len(page.extrasamples) <= has_alpha and "C" not in frame_axes
        )
        if is_ordinary or page.photometric == PHOTOMETRIC.PALETTE:
            return None
        first_frame = tuple(slice(None) if axis == "C" else slice(1) for axis in frame_axes)
        page_indices = np.arange(series.size // page.size).reshape(series.shape[: len(frame_axes)])[first_frame]
        check_pixel_count(math.ceil(page.size * page_indices.size / 4))  # a pixel has four bands at most
        # Shape: pages, separate samples, depth, height, width, contiguous samples.
        values = file.asarray(key=page_indices.ravel().tolist(), series=0).reshape(-1, *page.shaped)[:, :, 0]
        pixels = values.transpose(2, 3, 0, 1, 4).reshape(page.imagelength, page.imagewidth, -1)
        if page.photometric == PHOTOMETRIC.RGB and not has_alpha and len(page_indices.ravel()) == 1:
            pixels = pixels[..., :3]
        is_cmyk, is_negative = page.photometric == PHOTOMETRIC.SEPARATED, page.photometric == PHOTOMETRIC.MINISWHITE
        image = convert_array(pixels, has_alpha, is_cmyk, page.iccprofile)
        return image.point(lambda value: 255 - value) if is_negative else image, page.tags.valueof("Orientation")
