"""Time each feature on a small input and one ten times larger, beside a peer or a floor. Needs no data. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import psutil
from features import FEATURES
from timing import describe_machine, measure_seconds, print_row


def measure(name: str, size: int) -> None:
    """Print the times and the peak memory, in a process that has done nothing else."""
    ours, peer = FEATURES[name].prepare(size)
    Path("/proc/self/clear_refs").write_text("5")  # preparing does not count towards the peak
    outcome = []
    time = measure_seconds(lambda: outcome.append(ours()))
    process_peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    peak = getattr(outcome[0], "kibibytes", process_peak)  # a command reports its own
    click.echo(json.dumps([time, peak / 2**20, measure_seconds(peer)]))


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(FEATURES)))
@click.option("--only-size", type=int, hidden=True)
def main(names: list[str], only_size: int | None) -> None:
    if only_size:
        return measure(names[0], only_size)
    describe_machine("torch", "scikit-learn")
    click.echo(f"{psutil.virtual_memory().total / 2**30:.0f} GiB\n")
    print_row("feature", "small", "s", "large s", "growth", "peak GiB", "beside", "its time / ours, small and large")
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"CONCEPTFILTER_CACHE": f"{directory}/cache"}
        for name in names or FEATURES:
            feature, command = FEATURES[name], [sys.executable, os.path.abspath(__file__), name, "--only-size"]
            (small, _, small_peer), (large, peak, large_peer) = (
                json.loads(subprocess.check_output([*command, str(size)], cwd=directory, env=environment))
                for size in (feature.size, 10 * feature.size)
            )
            ratios = f"{small_peer / small:.2f}, {large_peer / large:.2f}"
            size = f"{feature.size:,} {feature.unit}"
            print_row(name, size, small, large, f"{large / small:.1f}x", peak, feature.peer, ratios)
    return None


if __name__ == "__main__":
    main()
