"""What the benchmarks share."""

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import click
from threadpoolctl import threadpool_info

data_argument = click.argument("data", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))


def measure_seconds(function: Callable[[], object], runs: int = 1, rest: float = 0.3) -> float:
    """Return the median time of some runs. The rest before each lets the last one's BLAS threads stop spinning."""
    times = []
    for _ in range(runs):
        time.sleep(rest)
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_command_seconds(*arguments: object, runs: int = 1, directory: Path | str | None = None) -> float:
    """Time one of the project's commands, start-up included."""
    command = [str(Path(sys.executable).with_name(str(arguments[0]))), *map(str, arguments[1:])]
    return measure_seconds(lambda: subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL), runs)


def describe_machine(*packages: str) -> None:
    kernels = {
        f"{pool.get('architecture')} x {pool['num_threads']}"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    click.echo(f"{platform.machine()}, {os.cpu_count()} cores, BLAS {', '.join(kernels)}; {versions}\n")


def print_row(*cells: object) -> None:
    click.echo(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in cells)} |")
