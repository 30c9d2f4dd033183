"""The benchmarks' layouts and splits."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.io
import torchvision.datasets
from helpers import create_files, read_csv
from PIL import Image
from timm.data import ImageNetInfo

from conceptfilter import InputError, list_images
from gcd_trainer import BENCHMARKS, split_classes
from gcd_trainer.cli import train_command

pytestmark = pytest.mark.usefixtures("use_narrow_heads")


def count_split_sizes(images):
    return len(images.known_classes), len(images.labelled_rows), images.labels.count(None)


def test_known_classes_are_the_published_ones(shared_data):
    for name, classes in json.loads((shared_data / "known-classes.json").read_text()).items():
        assert list(BENCHMARKS[name].known) == classes


def test_cub(shared_data):
    Path("data/CUB_200_2011").mkdir(parents=True)
    for file in (shared_data / "metadata/cub").iterdir():
        shutil.copyfile(file, f"data/CUB_200_2011/{file.name}")
    with pytest.raises(InputError, match=r"lacks .*Black_Footed_Albatross"):
        BENCHMARKS["cub"].load("data")
    create_files("data/CUB_200_2011/images", Path("data/CUB_200_2011/images.txt").read_text().split()[1::2])
    images = BENCHMARKS["cub"].load("data")
    assert count_split_sizes(images) == (100, 1498, 4496)
    assert images.truth[0] == "Black footed Albatross"


@pytest.mark.parametrize(("index", "photos"), [(".", "cars_train"), ("devkit", "cars_train/cars_train"), (None, None)])
def test_cars_layouts_give_the_standard_split(shared_data, index, photos):
    expected = read_csv(shared_data / "manifests/cars.csv")
    if index:
        Path("data", index).mkdir(parents=True)
        for file in (shared_data / "metadata/cars").iterdir():
            shutil.copyfile(file, Path("data", index, file.name))
        create_files(f"data/{photos}", [row["path"] for row in expected])
    else:
        create_files("data/car_data/train", [f"{row['truth'].replace('/', '-')}/{row['path']}" for row in expected])
        names = scipy.io.loadmat(shared_data / "metadata/cars/cars_meta.mat", squeeze_me=True)["class_names"]
        Path("data/names.csv").write_text("\r\n".join(names))
    images = BENCHMARKS["cars"].load("data")
    assert count_split_sizes(images) == (98, 2000, 6144)
    rows = zip(images.paths, images.labels, images.truth, strict=True)
    assert [{"path": path.name, "label": label or "", "truth": truth} for path, label, truth in rows] == expected


def test_aircraft_variants_are_numbered_in_sorted_order():
    variants = [f"Type {number:02}" for number in reversed(range(100))]
    create_files("fgvc-aircraft-2013b/data/images", [f"{row}.jpg" for row in range(2000)])
    Path("fgvc-aircraft-2013b/data/variants.txt").write_text("\n".join(variants))
    index = "\n".join(f"{row} {variants[row % 100]}" for row in range(2000))
    Path("fgvc-aircraft-2013b/data/images_variant_trainval.txt").write_text(index)
    images = BENCHMARKS["aircraft"].load("fgvc-aircraft-2013b")
    assert images.known_classes == [f"Type {number:02}" for number in BENCHMARKS["aircraft"].known]
    assert (images.truth[1], count_split_sizes(images)) == ("Type 98", (50, 500, 1500))


def test_imagenet100_takes_its_hundred_synsets():
    synsets = sorted(ImageNetInfo("imagenet-1k").label_names())
    create_files("data/train", [f"{synset}/{row}.JPEG" for synset in synsets for row in range(2)])
    images = BENCHMARKS["imagenet100"].load("data")
    chosen = sorted(np.random.RandomState(0).choice(synsets, 100, replace=False))
    assert [path.parent.name for path in images.paths[::2]] == chosen
    assert len(set(images.truth)) == 100
    assert len(images.labelled_rows) == 50
    assert max(images.labelled_rows) < 100


def test_cifar_by_command_with_its_published_settings(run, model, words, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(300, 32, 32, 3), dtype=np.uint8)
    archive = SimpleNamespace(data=pixels, targets=np.arange(300) % 100, classes=[f"kind_{n}" for n in range(100)])
    monkeypatch.setattr(torchvision.datasets, "CIFAR100", lambda root, download: archive)
    options = "--dict", words, "--teacher", model, "--student", model, "--recipe", "paper", "--epochs", 1
    run(train_command, "--dataset", "cifar100", "--root", "data", *options)
    settings = json.loads(Path("run/config.json").read_text())["settings"]
    assert (settings["classes"], settings["recipe"]["entropy_weight"]) == (100, 4)
    np.testing.assert_array_equal(Image.open(read_csv("run/predictions.csv")[7]["path"]), pixels[7])
    assert BENCHMARKS["cub"].get_recipe("reference").concept_prompt.endswith("a type of bird.")
    assert BENCHMARKS["cub"].get_recipe("default").training_prompt is None


def test_split_classes_on_labelled_directory():
    create_files("photos", [f"class {number}/{row}.jpg" for number in range(10) for row in range(20)])
    images = split_classes(list_images("photos"), novel_share=0.8)
    assert count_split_sizes(images) == (2, 20, 180)
    assert images.truth == [path.parent.name for path in images.paths]
    with pytest.raises(InputError, match="on each side"):
        split_classes(list_images("photos"), novel_share=80)
    create_files("photos", ["loose.jpg"])
    with pytest.raises(InputError, match=r"loose\.jpg has no label"):
        split_classes(list_images("photos"), novel_share=0.5)
