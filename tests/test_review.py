"""The review of a run: its annotation log, `--apply`, retraining, the server and the page."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
from helpers import WORDS, create_blobs, read_csv, write_photos
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from conceptfilter import InputError, list_images
from gcd_trainer import ActiveLearner, SpectralGCD, predict, train
from gcd_trainer.annotations import Annotation
from gcd_trainer.cli import review_command, train_command
from gcd_trainer.inheritance import inherit_options
from gcd_trainer.review.session import Edit, ReviewSession
from gcd_trainer.review.spot_check import estimate_accuracy

X = create_blobs([25] * 4, 2, seed=0)[0]
MARKUP = "<img id=ran src=x>"


@pytest.fixture
def first_names(manifest):
    """Write `run`, and return the names of the red, green, blue and yellow clusters."""
    return [row["name"] for row in train(manifest, embeddings=X).predictions[::25]]


def read_names(run="run"):
    return {Path(row["path"]).stem: row["name"] for row in read_csv(f"{run}/predictions.csv")}


@contextmanager
def start_server():
    """Yield the URL. The server is killed, and not shut down."""
    program = "from gcd_trainer.cli import review_command; review_command(['run', '--no-browser'])"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def send_request(url, path, body=None, query=None, headers=None):
    address = urlsplit(url)
    connection = HTTPConnection(address.netloc)
    target = f"{path}?{address.query if query is None else query}"
    connection.request(
        "GET" if body is None else "POST", target, None if body is None else json.dumps(body), headers or {}
    )
    response = connection.getresponse()
    return response.status, response.read()


def test_edits_and_undo_survive_reloading_and_reach_predictions(first_names):
    ActiveLearner.load("run").rename_cluster(first_names[2], "blue").mark_junk([99]).add_labels([1], "green").undo()
    learner = ActiveLearner.load("run")
    assert learner.labels_[[1, 50, 99]].tolist() == ["red", "blue", None]
    rows = learner.redo().save().predictions
    assert (rows[99]["cluster"], rows[99]["name"], rows[99]["status"]) == (-1, "", "junk")
    assert read_names()["red1"] == "green"
    assert "<h3>blue</h3>" in Path("run/report.html").read_text()
    assert {row["name"] for row in predict("run", embeddings=X[50:75] + 0.01)} == {"blue"}


def test_two_learners_share_one_history(first_names):
    first, second = ActiveLearner.load("run"), ActiveLearner.load("run")
    first.mark_junk([98])
    assert second.mark_junk([99]).labels_[98:].tolist() == [None, None]
    assert first.undo().labels_[98:].tolist() == [None, first_names[3]]


def test_edits_follow_images_through_overwrite_reordering_and_moving(first_names, manifest):
    ActiveLearner.load("run").rename_cluster(first_names[2], "blue").rename_cluster("red", "crimson").mark_junk([99])
    pd.read_csv(manifest)[::-1].to_csv(manifest, index=False)
    train(manifest, embeddings=X[::-1], overwrite=True)
    assert [read_names()[name] for name in ("blue3", "red0", "yellow24")] == ["blue", "crimson", ""]
    Path("elsewhere").mkdir()
    shutil.move("photos", "elsewhere/moved")
    ActiveLearner.load("run", image_root="elsewhere/moved")
    assert ActiveLearner.load("run").save().predictions[0]["path"] == str(
        Path("elsewhere/moved/yellow24.png").absolute()
    )


def test_apply_takes_labels_junk_and_renames_as_one_edit(run, first_names):
    table = pd.read_csv("run/corrections.csv", dtype=str)
    assert set(table.suggestion[:2]) == set(first_names[2:])
    table.loc[table.path.str.endswith("blue3.png"), "label"] = "blue"
    table.loc[table.path.str.endswith("red1.png"), "status"] = "junk"
    table.replace({"suggestion": {first_names[3]: "yellow"}}).to_csv("run/corrections.csv", index=False)
    ActiveLearner.load("run").rename_cluster("green", "lime")  # the file still says "green"
    run(review_command, "run", "--apply", "run/corrections.csv", "--export", "sorted")
    assert [read_names()[name] for name in ("blue9", "red1", "yellow0", "green0")] == ["blue", "", "yellow", "lime"]
    assert len(list(Path("sorted").glob("*/*"))) == 99
    assert Path("run/corrections-applied-1.csv").exists()
    assert "Applied 0 changes" in run(review_command, "run", "--apply", "run/corrections.csv").stdout
    assert ActiveLearner.load("run").undo().labels_[::25].tolist() == ["red", "lime", *first_names[2:]]

    Path("other.csv").write_text("path,label\nphotos/absent.png,red\n")
    run(review_command, "run", "--apply", "other.csv", error="not in the run")


def test_retraining_keeps_models_settings_and_edits(arguments, manifest, use_narrow_heads):
    blue = train(**arguments, epochs=3, classes=4).predictions[50]["name"]
    ActiveLearner.load("run").rename_cluster(blue, "navy").mark_junk([99]).save()
    assert SpectralGCD.load("run").predict(["photos/blue3.png"]).tolist() == ["navy"]
    assert train("run/corrections.csv", out="next").metrics["epochs"] == 3
    assert [read_names("next")[name] for name in ("blue3", "yellow24")] == ["navy", ""]

    write_photos(Path("photos/more"), per_class=1, seed=1)
    manifest.write_text(manifest.read_text() + "more/blue0.png,,\n")
    assert train(manifest, overwrite=True).predictions[-1]["name"] == "navy"


def test_retraining_on_corrections_applies_swapped_names_once_and_later_edits(first_names):
    learner = ActiveLearner.load("run").rename_cluster("red", "x").rename_cluster("green", "red")
    learner.rename_cluster("x", "green")
    for junk_row in (98, 99):
        learner.mark_junk([junk_row]).save()
        train("run/corrections.csv", embeddings="run/embeddings.npy", out="next", overwrite=True)
        assert [read_names("next")[name] for name in ("red0", "green0", f"yellow{junk_row - 75}")] == [
            "green",
            "red",
            "",
        ]


def test_apply_follows_moved_photos_and_ignores_spreadsheet_numbers_and_partial_renames(run, first_names):
    ActiveLearner.load("run").rename_cluster("red", "007").save()
    table = pd.read_csv("run/corrections.csv", dtype=str).replace("007", "7")
    table.loc[table.path.str.endswith("green0.png"), "label"] = None
    table.loc[table.path.str.endswith("green2.png"), "status"] = "junk"
    table = table.replace({"suggestion": {first_names[3]: "pink"}})
    table[(table.suggestion != "pink") | table.path.str.endswith("yellow1.png")].to_csv("fixes.csv", index=False)
    Path("a/b").mkdir(parents=True)
    shutil.move("photos", "a/b/moved")
    assert "Applied 2 changes" in run(review_command, "run", "--apply", "fixes.csv", "--image-root", "a/b/moved").stdout
    assert [read_names()[name] for name in ("red0", "green2", "yellow1")] == ["007", "", first_names[3]]
    assert read_names()["green0"] != "green"


def apply_table(run, table):
    table.to_csv("run/corrections.csv", index=False)
    return run(review_command, "run", "--apply", "run/corrections.csv")


def read_table():
    return pd.read_csv("run/corrections.csv", dtype=str, keep_default_na=False)


def read_class_names(run="run"):
    return [read_names(run)[f"{colour}9"] for colour in ("red", "green", "blue", "yellow")]


@pytest.mark.parametrize("columns", [["suggestion"], ["suggestion", "label"]])
@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 1, 3, 2), (1, 2, 0, 3), (1, 1, 0, 3)])
def test_renames_in_a_file_are_simultaneous(run, first_names, order, columns):
    expected = [first_names[index] for index in order]
    renames = dict(zip(first_names, expected, strict=True))
    table = read_table()
    table[columns] = table[columns].replace(renames)
    apply_table(run, table)
    assert read_class_names() == expected
    assert read_names()["red0"] == expected[0]


@pytest.mark.parametrize("columns", [["suggestion"], ["suggestion", "label"]])
def test_confirmed_cluster_is_renamed_by_file(run, first_names, columns):
    ActiveLearner.load("run").add_labels(range(25), "red").save()
    table = read_table()
    table[columns] = table[columns].replace({"red": "green", "green": "red"})
    apply_table(run, table)
    assert read_class_names()[:2] == ["green", "red"]


def test_old_file_states_only_its_edits_and_may_reuse_a_former_name(run, first_names):
    table = read_table().replace({"suggestion": {first_names[3]: "x"}})
    table.loc[table.path.str.endswith("red0.png"), "label"] = ""
    learner = ActiveLearner.load("run").rename_cluster("red", "x").rename_cluster("green", "red")
    learner.rename_cluster("x", "green").save()
    assert "Applied 2 changes" in apply_table(run, table).stdout
    assert read_class_names() == ["green", "red", first_names[2], "x"]
    assert read_names()["red0"] != "green"


def test_rename_in_a_file_allows_for_exceptions(run, first_names):
    table = read_table().replace({"suggestion": {first_names[2]: "blue"}})
    table.loc[table.path.str.contains(r"blue2\d"), "label"] = "green"
    table.loc[table.path.str.contains(r"blue[1-3]\."), ["status", "suggestion"]] = "junk", ""
    assert "Applied 9 changes" in apply_table(run, table).stdout
    assert [read_names()[name] for name in ("blue9", "blue20", "blue1")] == ["blue", "green", ""]


@pytest.mark.parametrize("name", ["unknown", "None", "NA", "1.0", "07"])
def test_unedited_file_changes_nothing_whatever_a_class_is_called(run, first_names, name):
    ActiveLearner.load("run").add_labels([50, 51], name).add_labels([75], "7").save()
    assert "Applied 0 changes" in apply_table(run, read_table()).stdout


@pytest.mark.parametrize(
    ("file_name", "column", "value", "reason"),
    [
        ("blue9", "suggestion", "red", "type a label"),
        ("blue9", "status", "deleted", "'deleted' has no effect"),
        ("red0", "status", "deleted", "'deleted' has no effect"),
        ("yellow24", "status", "predicted", "type a label"),
    ],
)
def test_edit_without_a_meaning_is_reported(run, first_names, file_name, column, value, reason):
    ActiveLearner.load("run").mark_junk([99]).save()
    table = read_table()
    table.loc[table.path.str.endswith(f"{file_name}.png"), column] = value
    result = apply_table(run, table)
    assert "Applied 0 changes" in result.stdout
    assert re.search(f"Ignored .*{file_name}.*{reason}", result.stderr)


@pytest.mark.parametrize("columns", [["status"], ["suggestion"], ["status", "suggestion", "cluster", "confidence"]])
def test_checksum_works_without_the_other_columns(run, first_names, columns):
    table = read_table().drop(columns=columns)
    ActiveLearner.load("run").rename_cluster("red", "crimson").save()
    assert "Applied 0 changes" in apply_table(run, table).stdout


@pytest.mark.parametrize(("name", "cell"), [("1.10", "1.1"), ("1-2", "02-Jan"), ("SEPT2", "2-Sep"), ("1E3", "1000")])
def test_conversion_by_a_spreadsheet_is_no_edit(run, first_names, name, cell):
    ActiveLearner.load("run").rename_cluster("red", name).rename_cluster("green", "1.1").save()
    assert "Applied 0 changes" in apply_table(run, read_table().replace(name, cell)).stdout
    assert Path("run/corrections-applied-1.csv").exists()
    apply_table(run, read_table().replace(name, "1.2"))
    assert read_class_names()[:2] == ["1.2", "1.1"]


def test_copy_that_is_applied_again_states_only_its_new_edits(run, first_names):
    table = read_table().replace({"suggestion": {first_names[3]: "yellow"}})
    table.loc[table.path.str.endswith("blue3.png"), "label"] = "blue"
    table.loc[table.path.str.endswith("red9.png"), "status"] = "junk"

    def apply_copy():
        table.to_csv("copy.csv", index=False)
        return run(review_command, "run", "--apply", "copy.csv").stdout

    apply_copy()
    learner = ActiveLearner.load("run").rename_cluster("blue", "navy").rename_cluster("yellow", "gold")
    learner.add_labels([9], "red").save()
    table.loc[table.path.str.endswith("green1.png"), "label"] = "Junk"
    assert "Applied 1 change." in apply_copy()
    for label in ("red", "navy", "red"):
        table.loc[table.path.str.endswith("green2.png"), "label"] = label
        apply_copy()
        assert read_names()["green2"] == label
    assert read_class_names() == ["red", "green", "navy", "gold"]
    assert [read_names()[name] for name in ("blue3", "green1")] == ["navy", ""]


def test_cleared_label_counts_in_a_filtered_file_and_not_in_an_empty_column(run, first_names):
    table = read_table().assign(label="")
    assert "Applied 0 changes" in apply_table(run, table).stdout
    apply_table(run, table[table.path.str.endswith("red0.png")])
    assert read_names()["red0"] != "red"


def test_copy_of_the_corrections_is_not_matched_to_embeddings_by_order(manifest):
    first_names = [row["name"] for row in train(manifest, embeddings=X, classes=5).predictions]
    table = read_table()
    table.loc[table.path.str.endswith("yellow24.png"), "status"] = "junk"
    table.to_csv("run/copy.csv", index=False)
    table[["path", "label"]].to_csv("run/labels.csv", index=False)
    table.to_csv("elsewhere.csv", index=False)
    for name in ("run/copy.csv", "run/labels.csv"):
        predicted = {Path(row["path"]).stem: row["name"] for row in predict("run", name, embeddings=X)}
        assert [predicted[f"red{row}"] for row in range(25)] == first_names[:25]
    assert train("run/copy.csv", embeddings=X, out="next").metrics["classes_estimated"] is False
    with pytest.raises(InputError, match="not in its original order"):
        train("elsewhere.csv", embeddings=X, out="other")
    train("elsewhere.csv", embeddings="run/embeddings.npy", out="other")
    assert read_names("next")["yellow24"] == read_names("other")["yellow24"] == ""


def test_corrections_are_told_from_other_manifests(first_names, manifest):
    ActiveLearner.load("run").mark_junk([99]).save()
    read_table()[["path", "label"]].to_csv("run/corrections.csv", index=False)
    with pytest.raises(InputError, match="not in its original order"):
        train("run/corrections.csv", embeddings=2 * X, out="next")
    train("run/corrections.csv", embeddings=X, out="next")
    assert read_names("next")["yellow24"] == ""
    pd.read_csv(manifest).assign(status="new", suggestion="none", checksum="0" * 32).to_csv(manifest, index=False)
    train(manifest, embeddings=X, out="other")
    assert read_class_names("other") == first_names


def test_repeated_extension_keeps_the_inherited_options(arguments, manifest, use_narrow_heads, monkeypatch):
    train(**arguments, epochs=2, classes=5)
    write_photos(Path("photos/more"), per_class=1, seed=1)
    manifest.write_text(manifest.read_text() + "more/blue0.png,,\n")
    with monkeypatch.context() as patch:
        patch.setattr("gcd_trainer.student.loop.Trainer.fit", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            train(manifest, overwrite=True)
    for _ in range(2):
        metrics = train(manifest, overwrite=True).metrics
        assert [metrics[key] for key in ("images", "epochs", "classes")] == [101, 2, 5]


def test_set_changes_the_inherited_recipe(run, options, use_narrow_heads):
    run(train_command, *options, "--recipe", "reference", "--epochs", 1, "--set", "distillation=none")
    run(train_command, "--data", "run/corrections.csv", "--set", "entropy_weight=2", "--out", "next")
    first, second = (json.loads(Path(name, "config.json").read_text())["settings"] for name in ("run", "next"))
    assert second["recipe"] == first["recipe"] | {"entropy_weight": 2}
    assert second["student"] == first["student"]


def test_reviewed_estimator_keeps_numeric_labels_and_unreadable_rows(arguments, use_narrow_heads):
    images = list_images(arguments.pop("data"))
    Path("photos/red0.png").write_bytes(b"damaged")
    y = [{"red": 5, "green": 10}.get(label, -1) for label in images.labels]
    (fitted := SpectralGCD(4, **arguments, epochs=2).fit(images.paths, y)).save("run")
    ActiveLearner.load("run").add_labels([29], [5])
    assert SpectralGCD.load("run").labels_.tolist() == [*fitted.labels_[:30], 5, *fitted.labels_[31:]]
    ActiveLearner.load("run").rename_cluster("05", "fox")
    assert SpectralGCD.load("run").labels_[:2].tolist() == [None, "fox"]


def test_training_on_a_file_applies_its_edits_once(first_names):
    table = read_table().replace({"suggestion": {first_names[3]: "yellow"}})
    table.loc[table.path.str.contains(r"blue[0-2]\."), "label"] = "blue"
    table.to_csv("run/corrections.csv", index=False)
    options = {"embeddings": "run/embeddings.npy", "out": "next", "overwrite": True}
    train("run/corrections.csv", **options)
    assert read_class_names("next") == ["red", "green", "blue", "yellow"]
    ActiveLearner.load("next").rename_cluster("blue", "navy").rename_cluster("yellow", "gold").add_labels([0], "green")
    train("run/corrections.csv", **options)
    assert read_class_names("next")[2:] == ["navy", "gold"]


def test_renames_outlast_a_change_of_the_labelled_images(first_names, manifest):
    learner = ActiveLearner.load("run").rename_cluster("red", "crimson")
    learner.add_labels([50, 51], "blue").rename_cluster("blue", "navy")
    table = pd.read_csv(manifest)
    table.loc[:19, "label"], table.loc[60:64, "label"] = None, "blue"
    table.to_csv(manifest, index=False)
    train(manifest, embeddings=X, overwrite=True)
    assert [read_names()[name] for name in ("red0", "red24", "blue0", "blue10")] == ["crimson"] * 2 + ["navy"] * 2


def test_earlier_renames_reach_further_labels_of_their_class_only(first_names, manifest, caplog):
    learner = ActiveLearner.load("run").rename_cluster(first_names[2], "yellow").rename_cluster("yellow", "blue")
    learner.rename_cluster("red", "crimson")
    table = pd.read_csv(manifest)
    table.loc[[21, 75, 76, 77], "label"] = "red", "yellow", "yellow", "yellow"
    table.to_csv(manifest, index=False)
    train(manifest, embeddings=X, overwrite=True)
    assert read_class_names() == ["crimson", "green", "blue", "yellow"]
    assert [read_names()[name] for name in ("red21", "yellow0")] == ["crimson", "yellow"]
    assert re.search("overrides .* such as 'red' .* with 'crimson'", caplog.text)


def test_preset_keeps_the_dictionary_and_the_class_count(arguments, manifest, use_narrow_heads):
    train(**arguments, epochs=1, classes=4)
    unset = dict.fromkeys(["recipe", "classes", "selection", "concepts", "teacher", "student", "encoders", "resize"])
    options = inherit_options(unset | {"preset": "fast"}, list_images("run/corrections.csv"), Path("next"))
    assert {name for name, value in options.items() if value} == {"preset", "classes", "concepts", "is_continued"}
    assert (options["classes"], options["concepts"][: len(WORDS)]) == (4, WORDS)


def test_page_confirmation_keeps_newer_answers(first_names):
    learner = ActiveLearner.load("run").mark_junk([1]).exclude_label([3], "red")
    session = ReviewSession(learner)
    session.apply_edit(Edit("confirm", 0, rows=[1, 3, 5], names=["red"] * 3, skips_answered=True))
    session.save_results()
    assert [read_names()[f"red{row}"] == "red" for row in (1, 3, 5)] == [False, False, True]


def test_classes_known_allows_no_new_class(manifest):
    assert {row["name"] for row in train(manifest, embeddings=X, classes="known").predictions} == {"red", "green"}


def test_answer_stays_with_its_file_when_an_identical_one_is_deleted(manifest, caplog):
    table = pd.read_csv(manifest)
    shutil.copy("photos/blue3.png", "photos/copy.png")
    pd.concat([pd.DataFrame({"path": ["copy.png"]}), table]).to_csv(manifest, index=False)
    train(manifest, embeddings=X[[53, *range(100)]])
    ActiveLearner.load("run").add_labels([54], "blue").mark_junk([0, 100])
    Image.open("photos/yellow24.png").save("photos/yellow24.png", compress_level=0)
    table.to_csv(manifest, index=False)
    train(manifest, embeddings=X, overwrite=True)
    assert read_names()["blue3"] == "blue"
    assert "1 images with answers were removed or saved again" in caplog.text


def test_spot_check_is_out_of_date_after_training_on_other_images_only(first_names, manifest):
    ActiveLearner.load("run").add_labels([20], "red", was_correct=True)
    for row_count, is_current in ((100, True), (90, False)):
        pd.read_csv(manifest)[:row_count].to_csv(manifest, index=False)
        train(manifest, embeddings=X[:row_count], overwrite=True)
        assert estimate_accuracy(ActiveLearner.load("run").history.annotations, 0.5)["isCurrent"] is is_current


def test_damaged_log_names_itself(first_names):
    Path("run/annotations.sqlite").write_text("not a database, but long enough to have a header" * 9)
    with pytest.raises(InputError, match=r"annotations\.sqlite"):
        ActiveLearner.load("run")


def test_spot_check_uses_the_latest_series_and_wilsons_interval():
    history = [Annotation("", [], outcome) for outcome in [False, None, *[True] * 18, False, False]]
    accuracy = estimate_accuracy(history, confirmed_fraction=0.5)
    assert [accuracy[key] for key in ("low", "estimate", "high")] == pytest.approx([0.8495, 0.95, 0.9861], abs=1e-4)
    assert not estimate_accuracy([*history, history[1]], 0.5)["isCurrent"]


def test_server_refuses_other_hosts_tokens_files_and_stale_edits(first_names):
    Path("photos/red1.png").unlink()
    with start_server() as url:
        assert url.startswith("http://127.0.0.1:")
        for path, body in (("/", None), ("/thumbnail/0", None), ("/download/labels.csv", None), ("/api/state", {})):
            assert send_request(url, path, body)[0] == 200
            assert {send_request(url, path, body, query)[0] for query in ("", "token=wrong")} == {403}
            assert send_request(url, path, body, headers={"Host": "example.org"})[0] == 400
        for path in ("/thumbnail/1", "/thumbnail/100", "/download/config.json", "/static/../server.py"):
            assert send_request(url, path)[0] in (400, 404)
        edit = {"action": "rename", "source": "red", "name": "crimson", "isNewClass": True, "revision": 0}
        assert send_request(url, "/api/edit", edit)[0] == 200
        status, message = send_request(url, "/api/edit", {"action": "label", "rows": [3], "name": "red", "revision": 0})
        assert (status, b"Another tab" in message) == (400, True)
    assert ActiveLearner.load("run").labels_[3] == "crimson"


@contextmanager
def open_page():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium")
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def test_browser_stores_what_was_on_screen_when_a_key_was_pressed(first_names):
    with open_page() as page, start_server() as url:
        press, cells, sidebar = page.keyboard.press, page.locator(".cell"), page.locator("#sidebar")
        held_requests = []
        page.goto(f"{url}#view=cluster&name={first_names[3]}")
        expect(cells.first).to_be_visible()
        rows = cells.evaluate_all("cells => cells.map(cell => Number(cell.dataset.row))")
        page.route("**/api/details?*", lambda route: held_requests.append(route))
        for key in ("ArrowRight", "1", "ArrowRight", "m"):
            press(key)
        page.keyboard.type("jay\n")
        expect(cells.nth(2).locator(".caption")).to_have_text("→ jay")
        page.unroute_all()  # continues the held requests
        expect(page.locator(".cell.reassigned")).to_have_count(2)
        expect(sidebar).to_contain_text("28 of 100 confirmed")
        press("a")
        press("c")
        expect(sidebar).to_contain_text("51 of 100 confirmed")
        labels = ActiveLearner.load("run").labels_[rows[:4]].tolist()
        assert [label == first_names[3] for label in labels] == [True, False, False, True]

        page.goto(f"{url}#view=questions")
        expect(page.locator(".option").first).to_contain_text(first_names[2])
        press("1")
        expect(page.get_by_placeholder("Type a name")).to_be_focused()


def test_browser_keeps_the_unconfirmed_captions_on_screen(first_names):
    def move_first_photo(route):
        status = route.fetch().json()
        route.fulfill(json=status | {"names": ["green", *status["names"][1:]]})

    with open_page() as page, start_server() as url:
        page.route("**/api/status?*", move_first_photo)
        page.goto(f"{url}#view=doubtful")
        cells = page.locator(".cell")
        row, caption = int(cells.first.get_attribute("data-row")), cells.first.locator(".caption").inner_text()
        assert caption != "green"
        cells.nth(1).click()
        with page.expect_response("**/api/status?*"):
            page.keyboard.press("j")
        page.wait_for_load_state("networkidle")
        with page.expect_response("**/api/photos?*"):
            page.keyboard.press("Enter")
    learner = ActiveLearner.load("run")
    assert (learner.labels_[row], learner.is_confirmed[row]) == (caption, True)


def test_browser_takes_a_run_to_checked_and_exported_labels_across_a_kill(first_names):
    Path("photos/yellow0.png").unlink()
    Image.new("RGB", (20, 20)).save("photos/yellow1.png")
    with open_page() as page:
        press, sidebar = page.keyboard.press, page.locator("#sidebar")
        with start_server() as url:
            page.goto(url)
            page.locator("a.card", has=page.get_by_title(first_names[2], exact=True)).click()
            expect(page.locator("h1")).to_have_text(first_names[2])
            press("r")
            page.get_by_placeholder("Type a name").fill(MARKUP)
            press("Enter")
            expect(page.locator("h1")).to_have_text(MARKUP)

            cells = page.locator(".cell")
            rows = cells.evaluate_all("cells => cells.map(cell => cell.dataset.row)")
            cells.nth(0).click()
            cells.nth(2).click(modifiers=["Shift"])
            press("j")
            expect(page.locator(".cell.reassigned")).to_have_count(3)
            assert cells.evaluate_all("cells => cells.map(cell => cell.dataset.row)") == rows
            cells.nth(4).hover()
            page.locator(".suggestions").get_by_title("green").click()
            expect(cells.nth(4).locator(".caption")).to_contain_text("→ green")
            press("z")
            expect(sidebar).to_contain_text("29 of 100 confirmed")
            press("Enter")
            expect(sidebar).to_contain_text("51 of 100 confirmed")
        expect(page.get_by_role("alert")).to_contain_text("The server has stopped")

        with start_server() as url:
            page.goto(url)
            expect(sidebar).to_contain_text("51 of 100 confirmed")
            press("z")
            expect(sidebar).to_contain_text("29 of 100 confirmed")
            press("y")
            expect(sidebar).to_contain_text("51 of 100 confirmed")
            press("q")
            page.get_by_role("button", name="Type a name").click()
            page.keyboard.type("yellow\n")
            expect(sidebar).to_contain_text("52 of 100 confirmed")
            press("s")
            for count in range(1, 6):
                page.locator(".option", has_text="current label").click()
                expect(page.locator("header")).to_contain_text(f"{count} of {count} were right")

            page.get_by_role("link", name="All photos").click()
            page.get_by_label("Filter by file name").fill("yellow0")
            expect(page.locator(".cell")).to_contain_text(["Photo missing"])
            page.get_by_role("link", name="Odd photos").click()
            expect(page.locator('.cell[data-row="76"]')).to_be_visible()

            Image.new("RGB", (20, 20)).save("photos/yellow0.png")
            page.get_by_role("link", name="Export").click()
            with page.expect_download() as download:
                page.get_by_text("Download labels.csv").click()
            page.get_by_text("Create copies").click()
            expect(page.locator(".result")).to_contain_text("export-1")
        names = [row["name"] for row in read_csv(download.value.path())]
    assert dict(zip(*np.unique(names, return_counts=True), strict=True)) == {
        "": 3,
        MARKUP: 22,
        "green": 25,
        "red": 25,
        "yellow": 25,
    }
    assert len(list(Path("run/export-1").glob("*/*.png"))) == 97
