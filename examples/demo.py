"""The whole job with a small CLIP, on sample pictures or on yours. `make demo` runs this."""

import sys
from itertools import count
from pathlib import Path

import click
from sample_photos import write_sample_photos

from gcd_trainer.cli import train_command


@click.command()
@click.option("--data", help="A directory or manifest of your own photos.")
@click.option("--classes", help="Known and new classes together; estimated if not given.")
def main(data: str | None, classes: str | None) -> None:
    data = data or str(write_sample_photos(Path("demo/photos")))
    out = next(path for number in count(1) if not (path := Path(f"demo/run-{number}")).exists())
    arguments = ["--data", data, "--preset", "fast", "--out", str(out)]
    arguments += ["--classes", classes] if classes else []
    click.echo(f"gcd-train {' '.join(arguments)}", err=True)
    train_command(arguments, "gcd-train", standalone_mode=False)
    click.echo(f"\nOpen the review page with: {Path(sys.executable).with_name('gcd-review')} {out}")


if __name__ == "__main__":
    main()
