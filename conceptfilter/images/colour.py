"""From decoded pixels of any depth, band count, colour profile and transparency to 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_MIN_CONTRAST = 0.1  # values that span less of their white level than this are stretched
_RANGE_SAMPLE_SIZE = 2**18
_MAX_VALID_MAGNITUDE = 1e20  # larger floats mark missing data
_NEAR_WHITE = 215


def convert_array(pixels: np.ndarray, has_alpha: bool, is_cmyk: bool, profile: bytes | None) -> Image.Image:
    """Convert (height, width[, bands]) of any real dtype. Unless `is_cmyk`, further bands are averaged into RGB."""
    pixels = np.atleast_3d(pixels)
    bands, alpha = (pixels[..., :-1], _convert_alpha(pixels[..., -1])) if has_alpha else (pixels, None)
    if bands.dtype != np.uint8:
        bands = _rescale_to_uint8(bands)
    if bands.shape[2] not in (1, 3) and not is_cmyk:
        groups = [bands[..., channel::3] for channel in range(3)]
        bands = np.dstack([group.sum(axis=2) // max(group.shape[2], 1) for group in groups]).astype(np.uint8)
    mode = "CMYK" if is_cmyk else "L" if bands.shape[2] == 1 else "RGB"
    image = _apply_profile(Image.frombytes(mode, bands.shape[1::-1], np.ascontiguousarray(bands).data), profile)
    return image if alpha is None else _flatten_transparency(image, Image.fromarray(alpha))


def convert_image(image: Image.Image, profile: bytes | None = None) -> Image.Image:
    """Convert a PIL image of any mode."""
    if image.has_transparency_data:
        return convert_array(np.asarray(image.convert("RGBA")), True, False, profile)
    if image.mode.startswith(("I", "F")):
        return convert_array(np.asarray(image), False, False, profile)
    return _apply_profile(image if image.mode in ("L", "CMYK") else image.convert("RGB"), profile)


def _convert_alpha(values: np.ndarray) -> np.ndarray | None:
    """Return None for a deep band that is no mask: writers tag any fourth band, such as infrared, as alpha."""
    if values.dtype == np.uint8:
        return values
    opaque = float(values.max())
    is_mask = opaque > 0 and np.mean((values == 0) | (values == opaque)) > 0.25
    return (values * (255 / opaque)).clip(0, 255).round().astype(np.uint8) if is_mask else None


def _rescale_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale by the smallest usual white level that holds the values, as files rarely record their true bit depth.

    Values that are negative, or that would have little contrast, are stretched over their own range.
    """
    if values.dtype.kind == "u" and not (values % 257).any():  # 8 bits that were expanded to 16
        return (values // 257).clip(max=255).astype(np.uint8)
    low, high = _find_value_range(values)
    black = 0.0
    white = next((float(level) for level in _WHITE_LEVELS if high <= 1.05 * level), high)
    if high > low and (low < -_MIN_CONTRAST * high or high - low < _MIN_CONTRAST * white):
        black, white = low, high
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (values.astype(np.result_type(values, np.float32)) - black) * (255 / (white - black or 1))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _find_value_range(values: np.ndarray) -> tuple[float, float]:
    """Return the range without hot pixels and no-data markers, which lie far outside that of the other pixels."""
    step = 1 + int(np.sqrt(values.size / _RANGE_SAMPLE_SIZE))
    sample = values[::step, ::step].astype(np.float64)
    sample = sample[np.abs(sample) < _MAX_VALID_MAGNITUDE]
    if not sample.size:
        return 0, 0
    inner = sample[(sample > sample.min()) & (sample < sample.max())]  # a marker may cover much of the image
    low, high = np.quantile(inner, [0.005, 0.995], method="nearest") if inner.size else (0, 0)
    if high > low:
        sample = sample[(sample >= low - 3 * (high - low)) & (sample <= high + 3 * (high - low))]
    return float(sample.min()), float(sample.max())


def _apply_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and (transform := _build_transform(bytes(profile), image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is sRGB already, is damaged, or does not fit `mode`."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB IEC"):
            return None
        # Without its one-pixel cache, a transform can be shared between threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except OSError, ValueError, ImageCms.PyCMSError:
        return None


def _flatten_transparency(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """Composite on white, or on black if most visible pixels are nearly white themselves."""
    histogram = image.convert("L").histogram(alpha)
    is_white = sum(histogram[_NEAR_WHITE:]) > 0.75 * sum(histogram)
    return Image.composite(image, Image.new("RGB", image.size, "black" if is_white else "white"), alpha)
