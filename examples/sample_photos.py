"""A small partly labelled image set that needs no download: crops of three photographs and five drawings."""

import csv
from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_image

KNOWN_CLASSES = ("flower", "chessboard", "rainbow")
SIDE = 400


def draw_chessboard() -> Image.Image:
    squares = np.array([(240, 217, 181), (90, 55, 30)], np.uint8)[np.indices((8, 8)).sum(axis=0) % 2]
    return Image.fromarray(squares).resize((SIDE, SIDE), Image.Resampling.NEAREST)


def draw_rings(colours: list[str], centre_y: int, width: int, background: str) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), background)
    for index, colour in enumerate(colours):
        ImageDraw.Draw(image).circle((SIDE // 2, centre_y), SIDE // 2 - 10 - index * width, colour)
    return image


def draw_smiley() -> Image.Image:
    image = draw_rings(["black", "gold"], SIDE // 2, 8, "white")
    canvas = ImageDraw.Draw(image)
    for x in (140, 260):
        canvas.circle((x, 150), 22, "black")
    canvas.arc((90, 90, 310, 310), 25, 155, "black", 14)
    return image


def draw_barcode() -> Image.Image:
    bars = np.random.default_rng(0).choice(np.array([0, 255], np.uint8), (1, 80))
    return Image.fromarray(bars).resize((SIDE, SIDE), Image.Resampling.NEAREST).convert("RGB")


def write_sample_photos(directory: Path, crops: int = 14) -> Path:
    """Write `crops` random crops of each picture and return the manifest. Half of each known class is labelled."""
    rainbow = ["red", "orange", "yellow", "green", "blue", "purple", "skyblue"]
    pictures = {
        "flower": Image.fromarray(load_sample_image("flower.jpg")),
        "pagoda": Image.fromarray(load_sample_image("china.jpg")),
        "admiral": Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)),
        "chessboard": draw_chessboard(),
        "rainbow": draw_rings(rainbow, SIDE * 2 // 3, 16, "skyblue"),
        "target": draw_rings(["red", "white"] * 3 + ["red"], SIDE // 2, 27, "white"),
        "smiley": draw_smiley(),
        "barcode": draw_barcode(),
    }
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    rows = [("path", "label", "truth")]
    for name, picture in pictures.items():
        for index in range(crops):
            side = int(min(picture.size) * rng.uniform(0.7, 1))
            left, top = (int(rng.integers(length - side + 1)) for length in picture.size)
            file_name = f"{name}-{index}.jpg"
            picture.crop((left, top, left + side, top + side)).save(directory / file_name, quality=90)
            rows.append((file_name, name if name in KNOWN_CLASSES and index % 2 == 0 else "", name))
    with (directory / "manifest.csv").open("w", newline="") as manifest:
        csv.writer(manifest).writerows(rows)
    return directory / "manifest.csv"
