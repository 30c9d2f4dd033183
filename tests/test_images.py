"""Decoding and preprocessing."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from conceptfilter import InputError
from conceptfilter.encoders import ImageEmbedder
from conceptfilter.encoders.open_clip_encoder import create_preprocessor
from conceptfilter.images import sources
from conceptfilter.images.decoding import decode_image

PHOTO = Image.fromarray(load_sample_image("flower.jpg")).resize((30, 20)).resize((90, 60))
GREY = PHOTO.convert("L")


def compute_mean_difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def create_sized_preprocessor(resize, size=32):
    return create_preprocessor({"model_cfg": {"vision_cfg": {"image_size": size}}, "preprocess_cfg": {}}, resize)


def create_sideways_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("a.jpg", PHOTO.rotate(90, expand=True), {"exif": create_sideways_exif()}, PHOTO),
        ("a.jpg", PHOTO.convert("CMYK"), {}, PHOTO),
        ("a.jpg", PHOTO, {"format": "HEIF", "quality": 95}, PHOTO),
        ("a.png", GREY, {}, GREY),
        ("a.png", Image.fromarray(np.asarray(GREY, np.uint16) * 257), {}, GREY),
        ("a.tif", Image.fromarray(np.asarray(GREY, np.uint16) // 8 * 257), {}, GREY.point(lambda v: v // 8)),
        ("a.tif", Image.fromarray(np.asarray(GREY, np.float32) / 255), {}, GREY),
        ("a.png", Image.new("P", (9, 9)), {"transparency": 0}, Image.new("L", (9, 9), 255)),
        ("a.gif", PHOTO, {"save_all": True, "append_images": [ImageOps.invert(PHOTO)]}, PHOTO),
        ("a.webp", PHOTO, {}, PHOTO),
    ],
)
def test_decodes_as_a_viewer_shows(name, image, options, expected):
    image.save(name, **options)
    assert compute_mean_difference(decode_image(Path(name), 448), expected.convert("RGB")) < 5


def test_large_jpegs_are_decoded_small_and_huge_images_refused(monkeypatch):
    PHOTO.resize((3600, 2400)).save("large.jpg")
    assert decode_image(Path("large.jpg"), 448).size == (900, 600)
    monkeypatch.setattr(sources, "MAX_PIXELS", 10**6)
    with pytest.raises(InputError, match="more than 1,000,000 pixels"):
        decode_image(Path("large.jpg"), 448)


@pytest.mark.parametrize(("resize", "mode"), [("crop", "shortest"), ("squash", "squash")])
def test_unaugmented_view_equals_open_clip(resize, mode):
    actual = create_sized_preprocessor(resize)
    pixels = ImageEmbedder(SimpleNamespace(preprocessor=actual, device=torch.device("cpu"))).to_pixels(
        [actual.render(PHOTO)]
    )[0]
    expected = open_clip.image_transform(32, is_train=False, resize_mode=mode)(PHOTO)
    torch.testing.assert_close(pixels, expected, atol=1e-5, rtol=0)


def test_padding_keeps_the_whole_frame():
    square = np.asarray(create_sized_preprocessor("pad", 90).render(PHOTO))
    np.testing.assert_array_equal(square[15:75], PHOTO)
    assert (square[:15] == (123, 117, 104)).all()


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
def test_augmented_views_differ_and_repeat(resize):
    first, again, second = (create_sized_preprocessor(resize).render(PHOTO, f"x {index}") for index in (1, 1, 2))
    assert compute_mean_difference(first, again) == 0 < compute_mean_difference(first, second)
    for size in [(1, 1), (30_000, 1), (2, 5000)]:
        assert create_sized_preprocessor(resize).render(Image.new("RGB", size), "x 1").size == (32, 32)
