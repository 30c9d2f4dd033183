"""Directory layouts and manifests from other tools give the right classes, or an error that names the cause."""

import json
import os
import shutil
import unicodedata
from pathlib import Path

import pytest
from helpers import create_files

from conceptfilter import InputError, list_images
from gcd_trainer import export_clusters, predict, train
from gcd_trainer.cli import train_command

KNOWN = ["fox/1", "fox/2", "owl/3", "owl/4"]
EXPECTED = {"1": "fox", "2": "fox", "3": "owl", "4": "owl", "5": None, "6": None}


def read_labels(source, **options):
    images = list_images(source, **options)
    labels = {path.stem[-1]: label for path, label in zip(images.paths, images.labels, strict=True)}
    assert len(labels) == len(images)
    return labels


def write_manifest(header, template, labels=("fox", "fox", "owl", "owl", "", "")):
    rows = [template.format(index=index, label=label) for index, label in enumerate(labels, 1)]
    Path("m.csv").write_text("\n".join([header, *rows]))
    return "m.csv"


@pytest.mark.parametrize(
    "directory",
    [
        *("#recycle", "#snapshot/GMT-2026.05.01", "fox/@eaDir", "$RECYCLE.BIN/S-1-5", "$Recycle.Bin", "RECYCLER"),
        *("System Volume Information", "@Recycle", "@Recently-Snapshot", "owl/@__thumb", ".Trashes", "thumbnails"),
    ],
)
def test_system_directories_are_ignored(directory):
    create_files("photos", [f"{name}.jpg" for name in (*KNOWN, "5", "6", f"{directory}/7")])
    assert read_labels("photos") == EXPECTED


@pytest.mark.parametrize(
    "names",
    [
        ["train/fox/1", "test/fox/2", "train/owl/3", "val/owl/4", "unlabelled/5", "6"],
        [*(f"train/{name}" for name in KNOWN), "test/5", "test/6"],
        [*(f"labelled/{name}" for name in KNOWN), "unlabelled/5", "unlabelled/fox/6"],
        [*(f"images/Labeled/{name}" for name in KNOWN), "images/5", "6"],
        [*KNOWN, "unknown/5", "Unsorted/6"],
        [*KNOWN, "2024-05-01/5", "2024_05_02 holiday/6"],
        [*KNOWN, "2024/05/5", "20240502/6"],
        [*KNOWN, "DCIM/100CANON/5", "to sort/6"],
        ["seg_train/fox/1", "seg_test/fox/2", "seg_train/owl/3", "seg_test/owl/4", "seg_pred/5", "seg_pred/6"],
        [*KNOWN, "_unsorted/5", "unlabelled_1/6"],
        [*KNOWN, "2024-5-1/5", "May 2024/6"],
        [*KNOWN, "101EK113/5", "100_BTCF/6"],
    ],
)
def test_usual_layouts(names):
    create_files("photos", [f"{name}.jpg" for name in names])
    assert read_labels("photos") == EXPECTED


@pytest.mark.parametrize(
    "classes",
    [["bus", "train"], ["trash", "recycled"], ["17", "2001", "20240502"], ["invalid", "valid"], ["data", "x"]],
)
def test_classes_with_reserved_names_are_kept(classes):
    create_files("photos", [f"{name}/a.jpg" for name in classes])
    assert list_images("photos").known_classes == sorted(classes)


@pytest.mark.parametrize(
    ("names", "expected_name"),
    [
        ([*KNOWN, "train/fox/5"], "train"),
        ([*KNOWN, "test/5"], "test"),
        (["2023/1", "2024/2", "3"], "202"),
        (["2024-05-01/fox/1", "2"], "2024-05-01"),
        (["birds/gull/1", "birds/owl/2", "3"], "birds"),
        (["images/fox/1", "masks/fox/2", "3"], "images"),
    ],
)
def test_ambiguous_layout_is_refused_unless_labels_are_unused_or_declared(names, expected_name):
    create_files("photos", [f"{name}.jpg" for name in names])
    with pytest.raises(InputError, match=f"photos/{expected_name}.* looks like"):
        list_images("photos")
    assert list_images("photos", require_labels=False).labels == [None] * len(names)
    create_files("declared/labelled", ["2023/1.jpg", "2024/2.jpg"])
    assert list_images("declared").labels == ["2023", "2024"]


@pytest.mark.parametrize(("mode", "keeps_marker"), [("copy", True), ("symlink", False)])
def test_exported_directory_is_ignored(mode, keeps_marker):
    create_files("photos", [f"{name}.jpg" for name in (*KNOWN, "5", "6")])
    export_clusters([{"path": "photos/5.jpg", "cluster": 2, "name": "deer"}], "photos/clusters", mode)
    if not keeps_marker:
        Path("photos/clusters/.gcd-export").unlink()
    assert read_labels("photos") == EXPECTED


def test_unreadable_subdirectory_is_skipped_and_named(monkeypatch, caplog):
    create_files("photos", [f"{name}.jpg" for name in (*KNOWN, "5", "6", "private/7")])
    scandir = os.scandir

    def deny_private(path):
        if Path(path).name == "private":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_private)
    assert read_labels("photos") == EXPECTED
    assert "private: Permission denied" in caplog.text


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["0", "0.0", "1.0", "1", "-1.0", ""], ["0", "0", "1", "1", None, None]),
        (["0", "0", "1.00", "1", "NA", ""], ["0", "0", "1", "1", None, None]),
        (["fox", "fox", "owl", "owl", "NA", "nan"], list(EXPECTED.values())),
        (["fox", "fox", "owl", "owl", "<NA>", "unknown"], list(EXPECTED.values())),
        (["1.0", "1.0", "1.5", "1.5", "-1.0", ""], ["1.0", "1.0", "1.5", "1.5", None, None]),
        (["fox", "fox", "owl", "owl", "NA", "unknown"], list(EXPECTED.values())),
        (["1e+05", "100000", "1.000e+00", "1", "-1.000e+00", ""], ["100000", "100000", "1", "1", None, None]),
        (["EU", "EU", "NA", "NA", "", ""], ["EU", "EU", "NA", "NA", None, None]),
    ],
)
def test_labels_from_pandas_and_r(labels, expected):
    create_files(".", [f"{index}.jpg" for index in EXPECTED])
    assert list_images(write_manifest("path,label", "{index}.jpg,{label}", labels)).labels == expected


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("file_name,class", "images/café{index}.jpg,{label}"),
        ("id,Filename,category_id,category", "9,café{index}.jpg,7,{label}"),
        ("image_id,label", "café{index},{label}"),
        ("annotation_id,choice,id,image", "1,{label},9,/data/upload/3/0a1b2c3d-caf%C3%A9{index}.jpg"),
        ("annotation_id,choice,id,image", "1,{label},9,/data/local-files/?d=images/caf%C3%A9{index}.jpg"),
        ("annotation_id,image,label", '1,café{index}.jpg,"[{{""x"": 1, ""rectanglelabels"": [""{label}""]}}]"'),
    ],
)
def test_manifests_from_other_tools(header, template):
    create_files("images", [unicodedata.normalize("NFD", f"café{index}.jpg") for index in EXPECTED])
    assert read_labels(write_manifest(header, template)) == EXPECTED


def test_name_is_never_matched_to_another_directory_or_to_one_of_several_files():
    create_files(".", ["owl/1.jpg", "a/2.jpg", "b/2.png"])
    with pytest.raises(InputError, match=r"no file 'fox/1\.jpg'"):
        list_images(write_manifest("path,label", "fox/{index}.jpg,", [""]))
    with pytest.raises(InputError, match="matches both"):
        list_images(write_manifest("path,label", "{index},", ["", ""]))


@pytest.mark.parametrize("prefix", ["", "{root}/"])
def test_missing_file_is_never_replaced_by_another_of_the_same_name(tmp_path, prefix):
    create_files(".", ["fox/1.jpg", "backup/fox/2.jpg", "2.jpg"])
    with pytest.raises(InputError, match=r"line 3: no file"):
        list_images(write_manifest("path,label", prefix.format(root=tmp_path) + "fox/{index}.jpg,", ["", ""]))


def test_coco_file(caplog):
    create_files("archive/images/camera", [f"{index}.jpg" for index in EXPECTED])
    content = {
        "images": [{"id": f"id{index}", "file_name": f"camera/{index}.jpg"} for index in EXPECTED],
        "categories": [{"id": 0, "name": "fox"}, {"id": 7, "name": "owl"}],
        "annotations": [
            {"image_id": f"id{index}", "category_id": category}
            for index, category in [(1, 0), (1, 0), (2, 0), (3, 7), (4, 7), (5, 0), (5, 7)]
        ],
    }
    create_files("archive/annotations", ["all.json"])
    Path("archive/annotations/all.json").write_text(json.dumps(content))
    assert read_labels("archive/annotations/all.json") == EXPECTED
    assert "image id5 has several classes" in caplog.text
    Path("other.json").write_text("[]")
    with pytest.raises(InputError, match="not a COCO file"):
        list_images("other.json")


@pytest.mark.usefixtures("use_narrow_heads")
def test_corrections_survive_undecodable_names_and_moved_directories(run, arguments, manifest):
    Path("photos/blue0.png").rename(os.fsdecode(b"photos/caf\xe9.png"))
    Path("project").mkdir()
    shutil.move("photos", "project")
    train(**arguments | {"data": "project/photos"}, epochs=1, out="project/run")
    Path("project").rename("moved")
    expected = sorted(Path("moved/photos").absolute().glob("*.png"))
    corrections = Path("moved/run/corrections.csv")
    assert sorted(list_images(corrections).paths) == expected
    run(train_command, "--data", corrections, "--embeddings", "moved/run/embeddings.npy", "--out", "next")
    corrections.write_text(corrections.read_text(errors="replace"))  # as a spreadsheet saves it
    assert sorted(list_images(corrections).paths) == expected

    Path("moved/photos").rename("elsewhere")
    with pytest.raises(InputError, match="--image-root"):
        list_images(corrections)
    assert len(predict("moved/run", corrections, image_root="elsewhere")) == 100


def test_classes_are_printed_before_any_model_is_loaded(run, manifest):
    result = run(train_command, "--data", manifest, "--teacher", "local-dir:absent", error="cannot find")
    assert "74 unlabelled images and 2 known classes: green (13); red (13)" in result.stderr
