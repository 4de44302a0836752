"""Imports run one way, and the command line starts without the heavy libraries."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from dualcast.cli import COMMANDS, main

PACKAGE = Path(__file__).parents[1] / "dualcast"
LAYERS = [
    {
        "errors",
        "grammar",
        "forecaster",
        "config",
        "files",
        "storage",
        "display",
        "distributed",
        "kernels",
        "_C",
    },
    {"ops"},
    {"data", "tokenizer", "results"},
    {"model", "decode", "slow", "moe"},
    {"pipeline"},
    {"train", "evaluate"},
    {"cli"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "dualcast" and name[1] in LEVEL)


def test_imports_run_one_way():
    for path in PACKAGE.rglob("*.py"):
        owner = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for part in () if owner.startswith("__") else imported_parts(path):
            assert LEVEL[part] <= LEVEL[owner], f"{path} imports {part}"
            assert part not in ("kernels", "_C") or owner in ("ops", "kernels"), f"{path} imports {part}"


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_nothing_heavy(command):
    words = [sys.executable, "-X", "importtime", "-m", "dualcast", *command.split(), "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("usage: dualcast")
    assert not {"torch", "pandas", "numpy"} & set(result.stderr.split())


def test_info_names_each_operators_back_end(capsys):
    assert main(["info", "--device", "cpu"]) == 0
    assert "rvq_encode cpp" in " ".join(capsys.readouterr().out.split())
    assert main(["info", "--device", "cuda:99"]) == 1
