"""The rules of docs/architecture.md that import-linter cannot express."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PUBLIC_MODULES = {"conceptfilter"} | {f"conceptfilter.{name}" for name in "cli clip encoders images io runtime".split()}  # noqa: SIM905


def list_imports(package):
    return [
        (path.name, node)
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]


def test_trainer_imports_only_public_names_of_conceptfilter():
    for file_name, node in list_imports("gcd_trainer"):
        names = {alias.name for alias in node.names}
        if isinstance(node, ast.Import):
            assert not any(name.startswith("conceptfilter") for name in names), file_name
        elif node.module.startswith("conceptfilter"):
            assert node.module in PUBLIC_MODULES, file_name
            assert names <= set(importlib.import_module(node.module).__all__), file_name


@pytest.mark.parametrize("package", ["conceptfilter", "gcd_trainer"])
def test_imports_are_at_module_level(package):
    assert [file_name for file_name, node in list_imports(package) if node.col_offset] == []


@pytest.mark.parametrize(
    ("statement", "unexpected"),
    [
        ("import conceptfilter.cli, gcd_trainer.cli", {"numpy", "sklearn", "torch"}),
        ("from conceptfilter import SpectralConceptSelector", {"matplotlib", "torch"}),
        ("from gcd_trainer import CategoryDiscovery", {"matplotlib", "torch"}),
    ],
)
def test_slow_modules_are_imported_lazily(statement, unexpected):
    modules = subprocess.check_output(
        [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"], text=True
    )
    assert unexpected.isdisjoint(modules.split())
