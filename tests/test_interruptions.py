"""Real kills, writes that really fail, and a cache that two processes share."""

import os
import signal
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import pytest

from conceptfilter.runtime.cache import CacheStore
from gcd_trainer import RECIPES, train
from gcd_trainer.student import loop

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="POSIX signals"),
    pytest.mark.usefixtures("use_narrow_heads"),
]


@pytest.fixture(scope="module")
def processes():
    """Children of a server that has imported torch once, but never run it."""
    context = get_context("forkserver")
    context.set_forkserver_preload(["gcd_trainer.api", "gcd_trainer.student_stage"])
    return context


@pytest.fixture
def job(arguments):
    recipe = replace(RECIPES["default"], augmented_views=1)
    return arguments | {"recipe": recipe, "epochs": 8, "device": "cpu"}


def train_until_killed(job, cache, calls):
    """Die at the given call among those that store something: into the cache, or just before a file's renaming."""
    os.environ["CONCEPTFILTER_CACHE"], loop._CHECKPOINT_INTERVAL_SECONDS = cache, 0

    def add_kill_counter(function):
        def call(*arguments):
            nonlocal calls
            if (calls := calls - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)

        return call

    CacheStore.put, Path.replace = add_kill_counter(CacheStore.put), add_kill_counter(Path.replace)
    train(**job)


def train_with_file_size_limit(job, cache, max_file_bytes):
    import resource

    os.environ["CONCEPTFILTER_CACHE"] = cache
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, resource.RLIM_INFINITY))
    return train(**job)


def assert_equals_uninterrupted_run(job, result, monkeypatch):
    monkeypatch.setenv("CONCEPTFILTER_CACHE", "fresh")
    assert train(**job, out="uninterrupted") == result
    assert sorted(os.listdir("run")) == sorted(os.listdir("uninterrupted"))
    for name in ("log.csv", "predictions.csv", "corrections.csv", "clusters.json"):
        assert Path("run", name).read_text() == Path("uninterrupted", name).read_text()


def test_resume_after_repeated_kills(job, processes, monkeypatch):
    stages = set()
    for calls in [20, 21, 20, 14, *[13] * 4, *[21] * 4]:
        process = processes.Process(target=train_until_killed, args=(job, os.environ["CONCEPTFILTER_CACHE"], calls))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        stages.add(sum(Path("run", name).exists() for name in ("config.json", "checkpoint.safetensors", "log.svg")))
    assert stages == {0, 1, 2, 3}  # in embedding, bank building, training and writing
    assert_equals_uninterrupted_run(job, train(**job), monkeypatch)


def test_resume_after_failed_write(job, processes, monkeypatch):
    with ProcessPoolExecutor(1, processes) as pool:
        for max_file_bytes, expected_name in [(60_000, "sqlite"), (10**9, None), (20_000, "checkpoint")]:
            attempt = job | {"out": "run" if expected_name else "warm-up"}
            future = pool.submit(train_with_file_size_limit, attempt, os.environ["CONCEPTFILTER_CACHE"], max_file_bytes)
            assert expected_name in future.exception().filename if expected_name else future.result()
    assert_equals_uninterrupted_run(job, train(**job), monkeypatch)


def test_two_processes_share_an_empty_cache(job, processes, monkeypatch):
    with ProcessPoolExecutor(2, processes) as pool:
        cache = os.environ["CONCEPTFILTER_CACHE"]
        futures = [
            pool.submit(train_with_file_size_limit, job | {"out": out}, cache, 10**9) for out in ("run", "other")
        ]
    monkeypatch.setenv("CONCEPTFILTER_CACHE", "fresh")
    expected = [row["cluster"] for row in train(**job, out="alone").predictions]
    for future in futures:
        assert [row["cluster"] for row in future.result().predictions] == expected
