"""Files from cameras, microscopes and editors show their picture, and files that are cut short are refused."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from conceptfilter import InputError, list_images
from conceptfilter.images import decode_image

Y, X = np.mgrid[:96, :128] / 128
GREY = np.maximum(np.hypot(X - 0.3, Y - 0.3) < 0.2, 0.6 * X * (Y > 0.55)).astype("f4")
PICTURE = Image.fromarray((255 * GREY).round().astype("u1"))
COLOUR = np.dstack([GREY, 1 - GREY, X]).astype("f4")


def assert_shows(name, expected=GREY, tolerance=0.01):
    pixels = np.asarray(decode_image(Path(name), 448)) / 255
    assert np.abs(pixels - np.atleast_3d(expected)).mean() < tolerance


def replace_corner(values, value, side=1):
    values = values.copy()
    values[-side:, :side] = value
    return values


def encode_jpeg(**options):
    PICTURE.save(content := io.BytesIO(), "JPEG", quality=95, **options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("values", "options"),
    [
        *(((GREY * (2**bits - 1)).astype("u2"), {}) for bits in (8, 10, 12, 14, 16)),
        (replace_corner((GREY * 4095).astype("u2"), 65535), {}),
        ((29000 + 900 * GREY).astype("u2"), {}),
        ((3000 * GREY - 1000).astype("i2"), {}),
        ((GREY * 2**31).astype("u4"), {}),
        *((replace_corner(GREY, value), {}) for value in (np.inf, -np.inf, np.nan, 1e9, 3e38)),
        (replace_corner(GREY, -9999, side=20), {}),
        (replace_corner(GREY, [[1e5, 2e5], [4e5, 8e5]], side=2), {}),
        (30 * GREY - 40, {}),
        (1e-6 * GREY.astype("f8"), {}),
        (255 - np.asarray(PICTURE), {"photometric": "miniswhite"}),
        ((65535 * (1 - GREY)).astype("u2"), {"photometric": "miniswhite"}),
        ((4095 * (1 - GREY)).astype("u2"), {"photometric": "miniswhite"}),
        (1 - GREY, {"photometric": "miniswhite"}),
        (np.rot90(GREY), {"extratags": [(274, "H", 1, 6)]}),
        (np.dstack([GREY] * 5), {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.stack([GREY] * 13), {"photometric": "minisblack", "planarconfig": "separate", "compression": "zlib"}),
        (np.stack([GREY, 0 * GREY]), {"imagej": True, "metadata": {"axes": "TYX"}}),
    ],
)
def test_grey_tiff(values, options):
    tifffile.imwrite("a.tif", values, **options)
    assert_shows("a.tif")


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (COLOUR, {"photometric": "rgb"}),
        ((4095 * COLOUR).astype("u2"), {"photometric": "rgb"}),
        (np.dstack([COLOUR, 0 * GREY]), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        ((4095 * np.dstack([COLOUR, 1 + 0 * GREY])).astype("u2"), {"photometric": "rgb"}),
        ((4095 * np.dstack([COLOUR, 0.1 + X * Y])).astype("u2"), {"photometric": "rgb"}),
        (COLOUR.transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX", "mode": "composite"}}),
        (np.stack([COLOUR, 0 * COLOUR]).transpose(3, 0, 1, 2), {"ome": True, "metadata": {"axes": "CZYX"}}),
    ],
)
def test_colour_tiff(values, options):
    tifffile.imwrite("a.tif", values, **options)
    assert_shows("a.tif", COLOUR)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("RGB", "tiff_lzw"), ("RGB", "jpeg"), ("P", "packbits"), ("CMYK", None), ("I;16", "tiff_lzw"), ("1", "group4")],
)
def test_tiff_modes_and_compressions(mode, compression):
    PICTURE.convert(mode, dither=Image.Dither.NONE).save("a.tif", compression=compression)
    assert_shows("a.tif", GREY > 0.5 if mode == "1" else GREY, tolerance=0.02)


def test_twelve_bit_colour_png():
    imagecodecs.imwrite("a.png", (4095 * COLOUR).astype("u2"))
    assert_shows("a.png", COLOUR)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif"])
@pytest.mark.parametrize(("colour", "expected"), [("white", GREY), ("black", 1 - GREY)])
def test_art_on_transparency_contrasts_with_its_background(name, colour, expected):
    Image.merge("RGBA", [*Image.new("RGB", PICTURE.size, colour).split(), PICTURE]).save(name, lossless=True)
    assert_shows(name, expected, tolerance=0.015)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_colour_profile_is_applied(name):
    expected = 0.1 + 0.8 * COLOUR
    prophoto = imagecodecs.cms_profile(
        "rgb",
        whitepoint=[0.3457, 0.3585, 1],
        primaries=[0.7347, 0.2653, 1, 0.1596, 0.8404, 1, 0.0366, 0.0001, 1],
        gamma=1.8,
    )
    srgb = Image.fromarray((255 * expected).astype("u1"))
    wide = ImageCms.profileToProfile(srgb, ImageCms.createProfile("sRGB"), io.BytesIO(prophoto))
    assert np.abs(np.asarray(wide) / 255 - expected).mean() > 0.08
    wide.save(name, icc_profile=prophoto, **{"quality": 98, "subsampling": 0} if name == "a.jpg" else {})
    assert_shows(name, expected, tolerance=0.015)


def test_unusable_metadata_is_ignored():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "node " * 300_000, zip=True)
    PICTURE.save("text.png", pnginfo=text)
    PICTURE.save("exif.webp", exif=b"Exif\0\0not a TIFF header", lossless=True)
    PICTURE.save("profile.jpg", icc_profile=b"not a profile", quality=95)
    # Orientation 6, and an XResolution that is text instead of a rational.
    entries = b"\x02\0" + b"\x12\x01\x03\0\x01\0\0\0\x06\0\0\0" + b"\x1a\x01\x02\0\x03\0\0\0ab\0\0" + bytes(4)
    PICTURE.rotate(90, expand=True).save("tag.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + entries, quality=95)
    for name in ("text.png", "exif.webp", "profile.jpg", "tag.jpg"):
        assert_shows(name)


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_needs_no_end_marker(progressive):
    Path("a.jpg").write_bytes(encode_jpeg(progressive=progressive)[:-2])
    assert_shows("a.jpg")


@pytest.mark.parametrize("fraction", [0.3, 0.9, 0.97])
@pytest.mark.parametrize("name", ["a.jpg", "progressive.jpg", "a.png", "a.tif", "a.webp"])
def test_truncated_file_is_refused(name, fraction):
    noise = np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype="u1")
    Image.fromarray(noise).save(name, progressive=name.startswith("progressive"))
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(InputError, match="damaged"):
        decode_image(Path(name), 448)


@pytest.mark.parametrize(
    ("options", "marker"), [({"progressive": True}, b"\xff\xda"), ({"restart_marker_rows": 1}, b"\xff\xd2")]
)
def test_jpeg_cut_at_a_scan_or_restart_boundary_is_refused(options, marker):
    content = encode_jpeg(**options)
    Path("a.jpg").write_bytes(content[:-2])
    assert_shows("a.jpg")
    Path("a.jpg").write_bytes(content[: content.rindex(marker)])
    with pytest.raises(InputError, match="damaged"):
        decode_image(Path("a.jpg"), 448)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_two_hundred_megapixel_jpeg():
    Image.new("L", (16320, 12240), 77).save("a.jpg")
    assert decode_image(Path("a.jpg"), 448).resize((1, 1)).getpixel((0, 0)) == (77, 77, 77)


def test_camera_suffixes_are_listed_and_read():
    colour = PICTURE.convert("RGB")
    colour.save("a.MPO", "MPO", save_all=True, append_images=[colour], quality=95)
    colour.save("b.HIF", "HEIF", quality=95)
    assert [path.name for path in list_images(".").paths] == ["a.MPO", "b.HIF"]
    assert_shows("a.MPO")
    assert_shows("b.HIF")
