import os
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import WORDS, write_photos, write_tiny_model

from gcd_trainer.recipes import RECIPES

# Override any inherited value: the hub's HTTP client overflows on a timeout of over 24 days.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTFILTER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared/data"
    if not directory.is_dir():
        pytest.skip("no ../shared/data")
    return directory


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def manifest(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def words(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text("\n".join(WORDS))
    return path


@pytest.fixture
def use_narrow_heads(monkeypatch):
    """Shrink the heads to match the tiny model; the recipes are otherwise the real ones."""
    for name, recipe in RECIPES.items():
        monkeypatch.setitem(RECIPES, name, replace(recipe, feature_width=32, projector_width=32, projection_width=16))


@pytest.fixture
def run():
    """Run a command. With `error`, it must fail with a last line that says so, and no traceback."""

    def invoke(command, *arguments, error=None):
        result = CliRunner().invoke(command, [str(argument) for argument in arguments], catch_exceptions=False)
        assert (result.exit_code != 0) == (error is not None), result.output
        if error is not None:
            assert error in result.stderr.splitlines()[-1]
        return result

    return invoke


@pytest.fixture
def options(model, manifest, words):
    """For `gcd-train`; `arguments` are the same for `train`."""
    return "--data", manifest, "--dict", words, "--teacher", model, "--student", model


@pytest.fixture
def arguments(model, manifest, words):
    return {"data": manifest, "selection": words, "teacher": model, "student": model}
