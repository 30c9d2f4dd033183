"""Install the wheel in a fresh environment outside the checkout, and run both jobs from it. `make wheel` runs this."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

import numpy as np
from helpers import WORDS, create_cosines, write_photos, write_tiny_model


def main(directory):
    def run(program, *arguments):
        environment = os.environ | {"CONCEPTFILTER_CACHE": str(directory / "cache"), "PYTHONPATH": ""}
        command = [directory / "env/bin" / program, *arguments]
        return subprocess.check_output(command, cwd=directory, env=environment, text=True).strip()

    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", directory, Path(__file__).parents[1]], check=True)
    (wheel,) = directory.glob("*.whl")
    assert {"conceptfilter/py.typed", "gcd_trainer/py.typed"} | {"gcd_trainer/review/static/index.html"} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    venv.create(directory / "env")
    subprocess.run([*pip, "--python", directory / "env", "install", "--no-compile", wheel], check=True)

    assert run("python", "-c", "from importlib.util import find_spec; print(find_spec('torch'))") == "None"
    np.save(directory / "sims.npy", create_cosines())
    assert run("conceptfilter", "select", "--sims", "sims.npy").startswith("Kept ")

    # The training extra is gigabytes, so it is borrowed from this environment. The project itself is not.
    packages = Path(run("python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run("python", "-c", "import gcd_trainer; print(gcd_trainer.__file__)").startswith(str(packages))
    model, manifest = write_tiny_model(directory / "model"), write_photos(directory / "photos")
    (directory / "words.txt").write_text("\n".join(WORDS))
    run(
        "gcd-train", "--data", manifest, "--concepts", "words.txt", "--teacher", model, "--student", model, "--epochs=2"
    )
    assert (directory / "run/report.html").exists()
    assert len(run("gcd-predict", "run", "photos").splitlines()) == 101
    print(f"{wheel.name} works")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory).resolve())
