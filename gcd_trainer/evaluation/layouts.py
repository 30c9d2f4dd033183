"""Readers of the benchmarks' training sets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import torchvision.datasets
from PIL import Image
from timm.data import ImageNetInfo

from conceptfilter import InputError, list_images
from conceptfilter.io import open_atomic, read_text


@dataclass(frozen=True)
class LabelledDataset:
    """Images in the official index order, which the standard split depends on. Classes count from 0."""

    paths: list[Path]
    classes: list[int]
    class_names: list[str]


def read_cub(root: Path) -> LabelledDataset:
    directory = _find_existing_path(root, "train_test_split.txt", "CUB_200_2011/train_test_split.txt").parent
    files, classes, in_training, names = (
        dict(line.split(maxsplit=1) for line in _read_lines(directory / f"{name}.txt"))
        for name in ("images", "image_class_labels", "train_test_split", "classes")
    )
    rows = [row for row in files if in_training[row] == "1"]
    return LabelledDataset(
        [directory / "images" / files[row] for row in rows],
        [int(classes[row]) - 1 for row in rows],
        [name.partition(".")[2].replace("_", " ") for name in names.values()],
    )


def read_cars(root: Path) -> LabelledDataset:
    index = _find_existing_path(
        root,
        "cars_train_annos.mat",
        "devkit/cars_train_annos.mat",
        "car_devkit/devkit/cars_train_annos.mat",
        "names.csv",
    )
    if index.suffix == ".csv":
        return _read_cars_in_class_directories(root, _read_lines(index))
    image_directory = _find_existing_path(root, "cars_train/cars_train", "cars_train")
    names = _read_mat(
        _find_existing_path(root, index.with_name("cars_meta.mat"), "cars_meta.mat", "devkit/cars_meta.mat"),
        "class_names",
    )
    annotations = _read_mat(index, "annotations")
    return LabelledDataset(
        [image_directory / row["fname"] for row in annotations],
        [int(row["class"]) - 1 for row in annotations],
        names.tolist(),
    )


def _read_cars_in_class_directories(root: Path, names: list[str]) -> LabelledDataset:
    """Classes are numbered by names.csv, which is not in alphabetical order."""
    class_indices: dict[str | None, int] = {
        name.replace("/", "-"): class_index for class_index, name in enumerate(names)
    }
    images = list_images(_find_existing_path(root, "train", "car_data/train", "car_data/car_data/train"))
    if unknown_classes := set(images.labels) - set(class_indices):
        raise InputError(f"{images.source}: names.csv has no class {unknown_classes.pop()!r}")
    images = images.take(sorted(range(len(images)), key=lambda row: images.paths[row].name))
    return LabelledDataset(
        [Path(str(path)) for path in images.paths], [class_indices[label] for label in images.labels], names
    )


def read_aircraft(root: Path) -> LabelledDataset:
    root = root.parent if root.name == "fgvc-aircraft-2013b" else root
    dataset = _load_torchvision_dataset("FGVCAircraft", root, split="trainval", loader=Path)
    paths, variants = zip(*((path, dataset.classes[class_index]) for path, class_index in dataset), strict=True)
    names = sorted(dataset.classes)
    return LabelledDataset(list(paths), [names.index(variant) for variant in variants], names)


def read_cifar10(root: Path) -> LabelledDataset:
    return _read_cifar("CIFAR10", root)


def read_cifar100(root: Path) -> LabelledDataset:
    return _read_cifar("CIFAR100", root)


def _read_cifar(name: str, root: Path) -> LabelledDataset:
    """Write the images out once, beside the archive, so that the run has paths for them."""
    dataset = _load_torchvision_dataset(name, root)
    paths = [root / f"{name.lower()}-train-png/{row:05}.png" for row in range(len(dataset.data))]
    for path, pixels in zip(paths, dataset.data, strict=True):
        if not path.exists():
            with open_atomic(path, durable=False) as file:
                Image.fromarray(pixels).save(file, "PNG")
    return LabelledDataset(paths, list(dataset.targets), [label.replace("_", " ") for label in dataset.classes])


def read_imagenet100(root: Path) -> LabelledDataset:
    info = ImageNetInfo("imagenet-1k")
    synsets = [sorted(info.label_names())[i] for i in sorted(np.random.RandomState(0).choice(1000, 100, replace=False))]
    directories = [_find_existing_path(root, f"train/{synset}", synset) for synset in synsets]
    members = [list_images(directory).paths for directory in directories]
    return LabelledDataset(
        [Path(str(path)) for paths in members for path in paths],
        [class_index for class_index, paths in enumerate(members) for _ in paths],
        [info.label_name_to_description(synset).partition(",")[0] for synset in synsets],
    )


def _find_existing_path(root: Path, *candidates: str | Path) -> Path:
    for candidate in candidates:
        if (root / candidate).exists():
            return root / candidate
    raise InputError(f"{root} holds none of: {', '.join(map(str, candidates))}")


def _read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path, "utf-8").split("\n") if line.strip()]


def _read_mat(path: Path, variable: str) -> Any:
    try:
        return scipy.io.loadmat(path, squeeze_me=True)[variable]
    except (scipy.io.matlab.MatReadError, ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged, or holds no {variable!r}") from error


def _load_torchvision_dataset(name: str, root: Path, **options: Any) -> Any:
    try:
        return getattr(torchvision.datasets, name)(root, download=True, **options)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{name} is not complete in {root}, and cannot be downloaded: {error}") from error
