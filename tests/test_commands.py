"""The `conceptfilter` command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import WORDS, create_cosines, read_csv, write_tiny_model

from conceptfilter import SpectralConceptSelector, load_selection
from conceptfilter.cli import main
from gcd_trainer.cli import train_command

X = create_cosines(80, 60)
NAMES = [f"concept {column}" for column in range(60)]
KEPT = SpectralConceptSelector().fit(X).selected_


def read_lines(path="selected.txt"):
    return Path(path).read_text().splitlines()


@pytest.fixture
def matrix_without_sidecar():
    np.save("x.npy", X)
    Path("names.txt").write_text("\n".join(NAMES))


def test_three_input_forms_give_equal_selections(run, model, manifest, words):
    common = "--model", model, "--prompt", "a {}", "--resize", "pad"
    run(main, "similarities", "--images", manifest, "--concepts", words, *common)
    assert "as cosines" in run(main, "select", "--sims", "sims.npy").stderr
    run(main, "select", "--images", manifest, "--concepts", words, *common, "-o", "direct.txt")
    run(main, "embed", "--images", manifest, *common, "-o", "images.npy")
    run(main, "embed", "--concepts", words, *common, "-o", "texts.npy")
    run(main, "select", "--image-embeddings", "images.npy", "--text-embeddings", "texts.npy", "-o", "embedded.txt")

    concepts, origin = load_selection("selected.txt")
    assert load_selection("direct.txt") == load_selection("embedded.txt") == (concepts, origin)
    assert concepts == [WORDS[column] for column in SpectralConceptSelector().fit(np.load("sims.npy")).selected_]
    assert (origin.model, origin.prompt, origin.resize, origin.images) == (model, "a {}", "pad", str(manifest))
    np.testing.assert_allclose(np.load("sims.npy"), np.load("images.npy") @ np.load("texts.npy").T, atol=1e-6)

    run(main, "select", "--sims", "sims.npy", "--rows", "labelled")
    labelled = [bool(row["label"]) for row in read_csv(manifest)]
    assert read_lines() == [WORDS[j] for j in SpectralConceptSelector().fit(np.load("sims.npy")[labelled]).selected_]


def test_sidecar_mismatch_is_rejected(run, model, manifest, words, tmp_path):
    run(main, "similarities", "--images", manifest, "--concepts", words, "--model", model)
    np.save("sims.npy", np.load("sims.npy")[:, ::-1])
    run(main, "select", "--sims", "sims.npy", error="belongs to another matrix")
    Path("sims.npy.json").write_text(json.dumps({"format_version": 2}))
    run(main, "select", "--sims", "sims.npy", error="newer release")
    Path("sims.npy.json").write_text("{")
    run(main, "select", "--sims", "sims.npy", error="damaged")

    run(main, "embed", "--images", manifest, "--model", model, "-o", "a.npy")
    run(main, "embed", "--concepts", words, "--model", write_tiny_model(tmp_path / "other", seed=1), "-o", "b.npy")
    run(main, "select", "--image-embeddings", "a.npy", "--text-embeddings", "b.npy", error="were embedded with")
    run(main, "select", "--image-embeddings", "b.npy", "--text-embeddings", "a.npy", error="holds text embeddings")


def test_select_on_matrix_without_sidecar(run, matrix_without_sidecar):
    run(main, "select", "--sims", "x.npy")
    assert read_lines() == [str(column) for column in KEPT]
    run(train_command, "--dict", "selected.txt", error="column numbers")
    result = run(main, "select", "--sims", "x.npy", "--concepts", "names.txt", "--quiet", "--components", 2)
    assert read_lines() == [NAMES[column] for column in KEPT]
    assert "Component 2: concept" in result.stdout
    assert not result.stderr


def test_select_options_table_and_plot(run, matrix_without_sidecar):
    options = (
        "--keep",
        NAMES[59],
        "--exclude",
        NAMES[KEPT[0]],
        "--max-concepts",
        3,
        "--table",
        "t.csv",
        "--plot",
        "p.png",
    )
    run(main, "select", "--sims", "x.npy", "--concepts", "names.txt", *options)
    assert (len(read_lines()), read_lines()[-1]) == (3, NAMES[59])
    assert [row["concept"] for row in read_csv("t.csv") if row["selected"] == "True"] == read_lines()
    assert NAMES[KEPT[0]] not in [row["concept"] for row in read_csv("t.csv")]
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_sweep(run, matrix_without_sidecar):
    table = run(main, "sweep", "--sims", "x.npy", "--beta-e", "0.95,0.99", "--beta-c", "0.5,0.99").stdout.splitlines()
    assert table[0] == "beta_e,beta_c,components,concepts"
    assert table[2] == f"0.95,0.99,{SpectralConceptSelector().fit(X).n_components_},{len(KEPT)}"


def test_sorting_the_dictionary_does_not_rename_the_columns(run, model, manifest, words):
    run(main, "similarities", "--images", manifest, "--concepts", words, "--model", model)
    words.write_text("\n".join(sorted(WORDS)))
    run(main, "select", "--sims", "sims.npy", "--concepts", words)
    assert read_lines() == [WORDS[column] for column in SpectralConceptSelector().fit(np.load("sims.npy")).selected_]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--concepts", "names.txt", "-o", "names.txt"], "is an input"),
        (["--beta-e", 95], "write 95% as 0.95"),
        (["--concepts", "selected.txt", "-o", "other.txt"], "1 concept names"),
        (["--concepts", "typo"], "neither a file nor"),
        (["--rows", "labelled"], "nothing records"),
        (["--plot", "p.bmp"], "must end in"),
        (["--images", "."], "give one of"),
    ],
)
def test_errors_leave_files_untouched(run, matrix_without_sidecar, arguments, error):
    Path("selected.txt").write_text("earlier")
    run(main, "select", "--sims", "x.npy", *arguments, error=error)
    assert (read_lines(), read_lines("names.txt")) == (["earlier"], NAMES)


def test_full_disk_leaves_the_earlier_output(run, matrix_without_sidecar, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    Path("selected.txt").write_text("earlier")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    run(main, "select", "--sims", "x.npy", error="No space left")
    assert read_lines() == ["earlier"]
    assert not list(Path().glob(".*partial"))


def test_cache_command(run, model, words):
    run(main, "embed", "--concepts", words, "--model", model, "-o", "a.npy")
    Path("cache/mine.sqlite").touch()
    assert "MB  embeddings" in run(main, "cache").stdout
    run(main, "cache", "--clear")
    assert [path.name for path in Path("cache").iterdir()] == ["mine.sqlite"]


@pytest.mark.parametrize(
    ("call", "status", "output"),
    [
        ("main(['select', '--help'])", 0, "Usage"),
        ("train_command(['--help'])", 0, "Usage"),
        ("main(['select', '--sims', 'x.npy'])", 0, "Kept"),
        ("main(['select', '--images', 'photos'])", 1, 'pip install ".[clip]"'),
        ("train_command(['--data', 'photos'])", 1, 'pip install ".[train]"'),
    ],
)
def test_without_the_extras(matrix_without_sidecar, manifest, call, status, output):
    absent_modules = ["torch", "open_clip", "timm", "PIL", "matplotlib", "safetensors", "jinja2"]
    absent_modules += ["sklearn"] * call.startswith("main")  # `select` must start without it
    program = f"""
import sys
class MissingModuleFinder:
    def find_spec(self, name, *_):
        if name in {absent_modules}:
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, MissingModuleFinder())
from conceptfilter.cli import main
from gcd_trainer.cli import train_command
{call}
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == status
    assert output in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
