"""Dictionaries, manifests, directories and matrices, as people save them."""

import csv
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch

from conceptfilter import InputError, list_images, load_dictionary
from conceptfilter.io.dictionaries import read_concepts
from conceptfilter.io.matrices import read_matrix
from conceptfilter.io.tables import write_table

CONCEPTS = ["null", "NA", "ducks, geese", "crème brûlée", "name", "猫"]
MATRIX = np.array([[0.25, -0.5, 0.125], [0.5, 0.75, 0.0]], np.float32)


def write_file(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff null\r\n\r\nNA \r\nducks,  geese\r\ncre\u0300me brûlée\r\nname\r\n猫"),
        ("a.csv", 'ClassName\nnull\nNA\n"ducks, geese"\ncrème brûlée\nname\n猫\n'),
        ("a.CSV", "My words\n\nCONCEPT\nnull\nNA\nducks, geese\ncrème brûlée\nname\n猫\n"),
        ("a.csv", 'null\nNA\n"ducks, geese"\ncrème brûlée\nname\n猫\n'),
        ("a.csv", "Title;\nid;Name\n1;null\n2;NA\n;\n3;ducks, geese\n4;crème brûlée\n5;name\n6;猫\n"),
        ("a.tsv", "concept\tnote\nnull\t\nNA\tx\nducks, geese\ncrème brûlée\t\nname\t\n猫\t\n"),
    ],
)
def test_dictionary_forms(name, content):
    assert read_concepts(write_file(name, content)) == CONCEPTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("concept\ncrème".encode("cp1252"), "--encoding"),
        ("concept\ncat".encode("utf-16-le"), "--encoding"),
        ("concept\n\n", "no concepts"),
        ("id,species\n1,cat\n2,dog", "several columns"),
        ('concept\n"cat\ndog\nfox', "line 2: .*quotation mark"),
        ("concept,id\ncat,1\nducks, geese,2", "line 3: 3 cells"),
    ],
)
def test_dictionary_errors(content, message):
    with pytest.raises(InputError, match=message):
        read_concepts(write_file("a.csv", content))


def test_dictionaries_merge_but_a_file_keeps_its_duplicates():
    first = write_file("a.txt", "Cat\ncat\ncrème".encode("cp1252"))
    assert read_concepts(first, "cp1252") == ["Cat", "cat", "crème"]
    assert load_dictionary(first, write_file("b.txt", "dog\nCAT"), encoding="cp1252") == ["Cat", "crème", "dog"]


def test_built_in_dictionaries():
    concepts = load_dictionary()
    assert (len(concepts), concepts[0]) == (20_068, "organism")
    write_file("dict/data.noun", "  1 Licence text here\n001 03 n 02 sea_lion 0 seal 0\n002 03 n 01 Sea_Lion 0 003\n")
    assert load_dictionary("dict") == ["sea lion"]


@pytest.mark.parametrize("seed", range(20))
def test_any_names_round_trip_and_stay_text(seed):
    rng = random.Random(seed)
    names = ["".join(rng.choices("=+-@'\",;<é猫ab", k=rng.randint(1, 6))) for _ in range(30)]
    write_table(Path("table.csv"), [{"rank": rank, "concept": name} for rank, name in enumerate(names)])
    assert read_concepts("table.csv") == names
    with open("table.csv", encoding="utf-8") as file:
        assert not any(cell[0] in "=+-@" for row in csv.reader(file) for cell in row)


@pytest.mark.parametrize(
    "content",
    [
        'path,label,truth\nin/a.jpg,NA,NA\n"in/b, c.jpg",,Fox\n',
        "\ufeffSurvey 2\r\n\r\n Path ;LABEL;x;Truth\r\nin\\a.jpg; NA ;1;na\r\n;;;\r\nin/b, c.jpg;;2;Fox\r\n",
        "truth\tpath\tlabel\nNA\tin/a.jpg\t\nFox\tin/../in/b, c.jpg\tunlabelled\n\t./in/a.jpg\tNA\n",
    ],
)
def test_manifest_forms(tmp_path, content):
    paths = [tmp_path / write_file(f"data/in/{name}", "") for name in ("a.jpg", "b, c.jpg")]
    images = list_images(write_file("data/manifest.csv", content))
    assert (images.paths, images.labels, images.truth) == (paths, ["NA", None], ["NA", "Fox"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\na.jpg,cat\na.jpg,dog", "line 3: a.jpg has the label 'dog' here and 'cat' above"),
        ("path,label\na.jpg,cat\n\nb.jpg,", "line 4: no file 'b.jpg'"),
        ("a.jpg,cat", "needs the header"),
        ("path,species\na.jpg,cat", "no column 'label'"),
        ("path,label\na.jpg,cat, tabby", "line 2: 3 cells"),
        ("path,label\n", "no images"),
    ],
)
def test_manifest_errors(content, message):
    write_file("a.jpg", "")
    with pytest.raises(InputError, match=message):
        list_images(write_file("manifest.csv", content))


def test_directory_listing(tmp_path):
    expected = {"cat/a.JPG": "cat", "cat/day 2/b.png": "cat", "loose.webp": None, "Unlabeled/deep/c.heic": None}
    for name in [*expected, "cat/._a.JPG", ".DS_Store", "notes.txt", ".hidden/d.jpg", "__MACOSX/e.jpg", "../f.jpg"]:
        write_file(f"photos/{name}", "")
    os.symlink(tmp_path / "photos", "photos/cat/loop")
    os.symlink(tmp_path, "photos/above")
    os.symlink(tmp_path / "photos/cat", "photos/alias")
    images = list_images("photos")
    assert dict(zip(images.paths, images.labels, strict=True)) == {
        tmp_path / "photos" / name: label for name, label in expected.items()
    }


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("m.npy", lambda path: np.save(path, np.asfortranarray(MATRIX.astype(">f2")))),
        ("m.npz", lambda path: np.savez_compressed(path, sims=MATRIX)),
        ("m.safetensors", lambda path: safetensors.numpy.save_file({"sims": MATRIX}, path)),
        ("m.pt", lambda path: torch.save(torch.tensor(MATRIX).bfloat16().requires_grad_(), path)),
        ("m.csv", lambda path: pd.DataFrame(MATRIX).to_csv(path)),
        ("m.csv", lambda path: np.savetxt(path, MATRIX, delimiter=",")),
    ],
)
def test_matrix_forms(name, save):
    save(name)
    matrix, names, _ = read_matrix(Path(name), "utf-8")
    np.testing.assert_array_equal(matrix, MATRIX)
    assert names is None


@pytest.mark.parametrize(
    "options",
    [{}, {"index": False}, {"index_label": "id"}, {"sep": ";", "decimal": ","}, {"sep": "\t", "index": False}],
)
@pytest.mark.parametrize("title", ["", "Similarities\n\n"])
def test_matrix_with_names(options, title):
    text = pd.DataFrame(MATRIX, columns=CONCEPTS[:3]).to_csv(**options)
    matrix, names, _ = read_matrix(write_file("m.csv", title + text), "utf-8")
    np.testing.assert_array_equal(matrix, MATRIX)
    assert names == CONCEPTS[:3]


class PickleExecutionProbe:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("m.npy", lambda path: write_file(path, ""), "is empty"),
        ("m.npy", lambda path: (np.save(path, MATRIX), os.truncate(path, 140)), "truncated"),
        ("m.npy", lambda path: write_file(path, b"\x93NUMPY\x01\x00\x04\x00{'a("), "damaged"),
        ("m.npy", lambda path: write_file(path, pickle.dumps(PickleExecutionProbe())), "pickled"),
        ("m.npz", lambda path: np.savez(path, np.array([PickleExecutionProbe()])), "pickled"),
        ("m.pt", lambda path: torch.save(PickleExecutionProbe(), path), "pickled"),
        ("m.npz", lambda path: np.savez(path, a=MATRIX, b=MATRIX), r"2 arrays \(a, b\)"),
        ("m.npy", lambda path: np.save(path, MATRIX[0]), r"shape \(3,\)"),
        ("m.csv", lambda path: write_file(path, "a,b\n1,2\n3,x\n"), "line 3: .*'x'"),
        ("m.csv", lambda path: write_file(path, "a,b\n1,2\n3\n"), "line 3: 1 cells"),
    ],
)
def test_matrix_errors(name, save, message):
    save(name)
    with pytest.raises(InputError, match=message):
        read_matrix(Path(name), "utf-8")
    assert not Path("unpickled").exists()
