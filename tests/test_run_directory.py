"""A run replaces only its own unmodified files, and has one writer."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import create_blobs

from conceptfilter import Embeddings, InputError
from conceptfilter.io import open_atomic
from gcd_trainer import api, train
from gcd_trainer.run.documents import RUN_FILES

X = create_blobs([25] * 4, 2, seed=0)[0]


def read_files():
    return {path.name: path.read_bytes() for path in Path("run").iterdir()}


@pytest.mark.parametrize("name", [*RUN_FILES, "digests.json"])
def test_overwrite_never_touches_a_file_that_no_run_wrote(manifest, name):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    if name in ("corrections.csv", "selected.txt", "selected.txt.json"):
        train(manifest, embeddings=X, overwrite=True)
    else:
        with pytest.raises(InputError, match=name):
            train(manifest, embeddings=X, overwrite=True)
    assert read_files()[name] == b"mine"


@pytest.mark.usefixtures("use_narrow_heads")
@pytest.mark.parametrize("name", ["predictions.csv", "selected.txt", "report.html", "metrics.json", "log.csv"])
def test_edited_file_survives_a_repeated_and_an_overwriting_run(arguments, words, name):
    arguments |= {"selection": None, "concepts": words, "epochs": 1, "overwrite": True}
    train(**arguments)
    Path("run", name).write_text("edited")
    train(**arguments)
    before = read_files()
    with pytest.raises(InputError, match=f"{name}, which you wrote or edited"):
        train(**arguments, seed=1)
    assert read_files() == before
    assert before[name] == b"edited"


def test_foreign_config_with_a_format_version_does_not_make_a_run(manifest):
    Path("run").mkdir()
    Path("run/config.json").write_text('{"format_version": 1, "rate": 3}')
    with pytest.raises(InputError, match="which you wrote"):
        train(manifest, embeddings=X, overwrite=True)


def test_repeated_run_names_a_damaged_clusterer(manifest):
    train(manifest, embeddings=X)
    Path("run/clusterer.npz").write_text("damaged")
    with pytest.raises(InputError, match=r"clusterer\.npz, which is damaged"):
        train(manifest, embeddings=X)


def test_second_writer_of_a_run_is_refused(manifest, monkeypatch):
    train(manifest, embeddings=X)
    encode_run = api.encode_run

    def start_second_writer(*arguments):
        with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="in use by another process"):
            pool.submit(train, manifest, embeddings=X, classes=3, overwrite=True).result()
        return encode_run(*arguments)

    monkeypatch.setattr(api, "encode_run", start_second_writer)
    assert train(manifest, embeddings=X, classes=5, overwrite=True).metrics["classes"] == 5
    assert not [name for name in read_files() if name.startswith(".")]


def test_concurrent_writers_of_one_file_are_serialised():
    barrier, path = threading.Barrier(4), Path("sims.npy")

    def write(value):
        barrier.wait()
        with open_atomic(path) as file:
            for _ in range(50):
                file.write(bytes([value]) * 10_000)
            file.flush()
            return set(Path(file.name).read_bytes())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, range(4))) == [{0}, {1}, {2}, {3}]
    assert len(np.unique(np.fromfile(path, np.uint8))) == 1
    assert [entry.name for entry in Path().iterdir()] == ["sims.npy"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_stored_embeddings_are_float32_and_match_their_sidecar(manifest, dtype):
    train(manifest, embeddings=np.asfortranarray(X, dtype))
    stored = Embeddings.load("run/embeddings.npy", "image").vectors
    np.testing.assert_array_equal(stored, X.astype(dtype).astype(np.float32), strict=True)
