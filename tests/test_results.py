"""Names, the report, exports and corrections."""

import csv
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import read_csv, write_photos
from PIL import Image

from conceptfilter import ImageList, defaults
from conceptfilter.encoders import ImageEmbedder
from gcd_trainer import RECIPES, export_clusters, pipeline, teacher, train
from gcd_trainer.cli import predict_command, train_command
from gcd_trainer.cluster.naming import Vocabulary, find_distinctive_concepts, is_name_of_class, name_new_clusters
from gcd_trainer.cluster.result import ClusteringResult
from gcd_trainer.prompts import choose_naming_prompt
from gcd_trainer.run import report
from gcd_trainer.scoring import Scorer

pytestmark = pytest.mark.usefixtures("use_narrow_heads")

MARKUP = "</title><script>document.title='ran'</script><img src=x onerror=alert(1)>"


def write_spreadsheet_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8-sig") as file:  # as a spreadsheet saves it
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


def name_synthetic_clusters(known_classes, rows=slice(None)):
    """Name 12 classes, each with a short word and a long one that scores slightly higher, and an empty cluster."""
    words = [f"{kind}{index}" for kind in ("short", "long") for index in range(12)]
    images = np.repeat((0.2 + np.hstack([0.09 * np.eye(12), 0.1 * np.eye(12)]))[rows], 3, axis=0)
    members = [*np.arange(36).reshape(12, 3), np.arange(0)]
    vocabulary = Vocabulary(words, np.eye(24), np.repeat([1, 5], 12), 24)
    names = name_new_clusters(members, known_classes, images, vocabulary)
    return names, find_distinctive_concepts(members, images, np.eye(len(words)), words)


@pytest.mark.parametrize(("label", "expected"), [("Short", "short"), ("long", "long"), ("code_", "long")])
def test_new_names_follow_the_style_of_the_labels(label, expected):
    names, distinctive = name_synthetic_clusters([f"{label}{index}" for index in range(9)])
    assert {cluster: guess.words[0] for cluster, guess in names.items()} == {i: f"{expected}{i}" for i in (9, 10, 11)}
    assert [guess.is_reliable for guess in names.values()] == [label != "code_"] * 3
    assert names[9].words[1] == ("long9" if expected == "short" else "short9")
    assert distinctive[9] == ["long9", "short9"]


@pytest.mark.parametrize(
    ("name", "label", "expected"),
    [("sea lake", "SeaLake", True), ("common red fox", "Red_fox", True), ("fox", "red fox", False)],
)
def test_name_matches_a_label_whatever_its_spacing(name, label, expected):
    assert is_name_of_class(name, label) == expected


@pytest.mark.parametrize(
    ("default_cosine", "other_cosine", "expected"), [(0, 0.05, "{}"), (0.04, 0.05, "a {}"), (-0.05, 0, "a {}")]
)
def test_another_prompt_is_chosen_only_if_it_names_the_known_classes_better(default_cosine, other_cosine, expected):
    def embed_concepts(concepts, prompt):
        return np.eye(len(concepts)) * (other_cosine if prompt == "{}" else default_cosine)

    images, labels = np.eye(3)[[0, 1, 2, 0]], np.array([0, 1, 2, -1])
    assert choose_naming_prompt(embed_concepts, images, labels, ["fox", "owl", "elk"], "a {}") == expected


@pytest.mark.parametrize(
    ("chosen_prompt", "given_prompt", "is_used"),
    [("{} {}", None, True), ("{} {}", "my {}", False), ("{}" + " long" * 20, None, False)],
)
def test_naming_prompt_changes_neither_the_concepts_nor_the_training(
    arguments, monkeypatch, chosen_prompt, given_prompt, is_used
):
    vocabularies, name_clusters = [], pipeline.name_new_clusters
    monkeypatch.setattr(
        pipeline, "name_new_clusters", lambda *args: vocabularies.append(args[-1]) or name_clusters(*args)
    )
    monkeypatch.setattr(teacher, "choose_naming_prompt", Mock(side_effect=[defaults.PROMPT, chosen_prompt]))
    expected, summary = (train(**arguments, epochs=1, prompt=given_prompt, out=out) for out in ("first", "second"))
    assert (summary.concepts, summary.metrics) == (expected.concepts, expected.metrics)
    assert np.allclose(vocabularies[0].embeddings, vocabularies[1].embeddings) != is_used


def test_names_are_distinct_when_clusters_agree():
    names, _ = name_synthetic_clusters([], rows=[0] * 12)
    assert len({guess.words[0] for guess in names.values()}) == 12


def test_scores_by_class_and_by_confidence():
    images = ImageList([Path()] * 6, ["a", *[None] * 5], [*"aaaab", None])
    probabilities = np.eye(3)[[0, 0, 0, 2, 1, 1]] * np.array([1, 1, 0.98, 0.3, 0.4, 0.8])[:, None]
    metrics = Scorer(images).compute_metrics(
        ClusteringResult(None, probabilities.argmax(axis=1), probabilities.max(axis=1))
    )
    assert (metrics["all"], metrics["per_class"]) == pytest.approx((75, 250 / 3))
    bands = [(band["images"], band["accuracy"]) for band in metrics["confidence_bands"]]
    assert bands == [(0, None), (2, 50), (0, None), (1, None), (2, 100)]


def test_report_in_a_browser(arguments, manifest, words):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium")
    from playwright.sync_api import sync_playwright

    rows = [row | {"label": MARKUP if row["label"] == "red" else row["label"]} for row in read_csv(manifest)]
    rows[1] |= {"label": "green", "path": Path("photos/red1.png").rename('photos/"><b id=ran>.png').name}
    write_spreadsheet_csv(manifest, rows)
    words.write_text("<i id=ran>\n=1+1\nsky")
    train(**arguments, classes=4, epochs=30, recipe=replace(RECIPES["default"], add_known_names=False))
    page_file = Path(shutil.move("run/report.html", "alone.html")).absolute()
    assert str(manifest.parent) not in page_file.read_text()
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(page_file.as_uri())
        assert page.title() == "2 new clusters"
        names = page.locator("h3").all_text_contents()
        assert all(name.startswith("new ") for name in names[:2])
        assert "<i id=ran>" in page.locator("article").first.text_content()
        assert names[2:] == ["green", MARKUP]
        assert page.locator("script, #ran").count() == 0
        assert '"><b id=ran>.png' in page.locator(".dispute").text_content()
        page.evaluate("Promise.all([...document.images].map(image => (image.loading = 'eager', image.decode())))")
        page.locator("svg text").last.click()
        assert "#cluster-" in page.url
        assert [url for url in requests if not url.startswith("data:")] == [page_file.as_uri()]


def test_report_keeps_users_text_as_text(arguments, words):
    words.write_text("<script>\n<b id=ran>")
    train(**arguments, classes=4, epochs=1)
    page = Path("run/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "<b id" not in page


def test_export_writes_only_inside_its_directory(tmp_path, manifest):
    twin = write_photos(tmp_path / "twin", per_class=1).with_name("red0.png")
    names = ["../../escaped", "/absolute", "..", "=1+1", "長" * 200, "a\\b"]
    rows = [
        {"path": path, "cluster": cluster, "name": name}
        for cluster, name in enumerate(names)
        for path in (manifest.with_name("red0.png"), twin)
    ]
    before = set(tmp_path.rglob("*"))
    export_clusters(rows, "out")
    made = set(tmp_path.rglob("*")) - before
    assert all(path.is_relative_to(tmp_path / "out") for path in made)
    assert sorted(os.readlink(path) for path in made if path.is_symlink()) == sorted(str(row["path"]) for row in rows)
    assert len(list(Path("out").glob("[!.]*"))) == len(names)


@pytest.mark.parametrize(
    ("mode", "unavailable", "expected"),
    [
        ("auto", ["symlink_to"], "hardlink"),
        ("auto", ["symlink_to", "hardlink_to"], "copy"),
        ("hardlink", [], "hardlink"),
        ("copy", [], "copy"),
    ],
)
def test_export_makes_hard_links_or_copies(manifest, monkeypatch, mode, unavailable, expected):
    for name in unavailable:
        monkeypatch.setattr(Path, name, Mock(side_effect=OSError(1314, "A required privilege is not held")))
    original, exported = manifest.with_name("red0.png"), Path("out/000 red/red0.png")
    export_clusters([{"path": original, "cluster": 0, "name": "red"}], "out", mode)
    assert (exported.is_symlink(), exported.read_bytes()) == (False, original.read_bytes())
    assert exported.samefile(original) == (expected == "hardlink")


def test_report_names_files_on_several_drives():
    paths = [PureWindowsPath("C:/a/1.png"), PureWindowsPath("D:/b/2.png")]
    assert report._count_common_parts(paths) == 0
    assert report._count_common_parts([paths[0], PureWindowsPath("C:/a/b/3.png")]) == 2


def test_export_by_command(run, options, manifest):
    run(train_command, *options, "--epochs", 5, "--export", "sorted")
    assert len(list(Path("sorted").glob("*/*.png"))) == 100
    assert Path("sorted/001 red/red0.png").samefile(manifest.with_name("red0.png"))
    run(predict_command, "run", "photos", "--export", "sorted", error="in use")
    run(predict_command, "run", "photos", "--export", "photos/sorted", error="look like a class")
    assert "red0.png" in run(predict_command, "run", "photos/red0.png", "--export", "one").stdout
    assert len(list(Path("one").glob("*/*"))) == 1


def test_corrections_are_a_valid_manifest_and_are_preserved(run, model, manifest, words):
    options = "--dict", words, "--teacher", model, "--student", model, "--epochs", 5
    run(train_command, *options, "--data", manifest)
    run(train_command, *options, "--data", "run/predictions.csv", "--out", "next", error="corrections.csv")
    rows = read_csv("run/corrections.csv")
    assert {Path(row["path"]).name: row["label"] for row in rows} == {
        row["path"]: row["label"] for row in read_csv(manifest)
    }
    rows.sort(key=lambda row: not Path(row["path"]).name.startswith("blue"))
    write_spreadsheet_csv(
        "run/corrections.csv", [row | {"label": "sky blue"} if i < 10 else row for i, row in enumerate(rows)]
    )
    Path("run/predictions.csv").write_text("edited")
    edited = Path("run/corrections.csv").read_bytes()

    assert "you have edited it" in run(train_command, *options, "--data", manifest).stderr
    assert Path("run/predictions.csv").read_text() == "edited"
    run(train_command, *options, "--data", "run/corrections.csv", "--overwrite", error="predictions.csv, which you")
    Path("run/predictions.csv").rename("mine.csv")
    run(train_command, *options, "--data", "run/corrections.csv", "--overwrite")
    assert Path("run/corrections.csv").read_bytes() == edited
    assert {row["name"] for row in read_csv("run/predictions.csv")[:25]} == {"sky blue"}


def test_train_encodes_each_image_once_when_teacher_equals_student(arguments, monkeypatch):
    seen, encode_views = [], ImageEmbedder.encode_views

    def record_views(self, views, *rest):
        seen.extend(view.source.name for view in views)
        return encode_views(self, views, *rest)

    monkeypatch.setattr(ImageEmbedder, "encode_views", record_views)
    train(**arguments | {"data": "photos"}, epochs=1)  # the teacher is the student
    assert len(seen) == 100
    Image.new("RGB", (20, 20), "purple").save("photos/added.png")
    train(**arguments | {"data": "photos"}, epochs=1, overwrite=True)
    assert seen[100:] == ["added.png"]


@pytest.mark.parametrize(("recipe", "resize"), [("default", "pad"), ("reference", "crop")])
def test_wide_images_are_padded_in_default_recipe_only(arguments, recipe, resize):
    for path in Path("photos").glob("*.png"):
        Image.open(path).resize((32, 18)).save(path)
    train(**arguments, recipe=recipe, epochs=1)
    assert json.loads(Path("run/config.json").read_text())["settings"]["resize"] == resize
