"""The layout holds, imports run one way, and the command line starts without the heavy libraries."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from dualcast.cli import COMMANDS, main

PACKAGE = Path(__file__).parents[1] / "dualcast"
LOOSE = {
    "errors",
    "grammar",
    "config",
    "forecaster",
    "files",
    "storage",
    "devices",
    "display",
    "distributed",
    "migrations",
    "validated",
    "words",
    "seasonality_config",
}
NATIVE = {"kernels", "_C"}
LAYERS = [
    LOOSE | NATIVE,
    {"ops"},
    {"data", "tokenizer"},
    {"features"},
    {"model"},
    {"decode"},
    {"runtime"},
    {"news", "moe"},
    {"paper"},
    {"results"},
    {"pipeline"},
    {"evaluate"},
    {"train", "serve", "integrations", "bench"},
    {"cli"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def dotted(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


@pytest.fixture(scope="module")
def trees():
    """By name, in which a package's own module ends in `.__init__`."""
    paths = {*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").glob("*.py"), PACKAGE / "_C.pyi"}
    return {dotted(path): ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def imports_of(name, trees):
    """The modules that one names in any import: also inside a function, or only for types."""
    for node in ast.walk(trees[name]):
        targets = []
        if isinstance(node, ast.Import):
            targets = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            targets = [f"{base}.{alias.name}" for alias in node.names]
        for target in targets:
            if target != "dualcast.__version__":
                parent = target.rpartition(".")[0]
                choices = target, f"{target}.__init__", parent, f"{parent}.__init__"
                yield from [choice for choice in choices if choice in trees][:1]


def part_of(name):
    return name.split(".")[1]


def wrong_imports(trees):
    """The package's own `__init__` gathers the public names from every layer, so no module may use it."""
    level = LEVEL | {"__init__": len(LAYERS)}
    return [
        f"{name} imports {other}"
        for name in sorted(trees)
        for other in imports_of(name, trees)
        if level[part_of(other)] > level[part_of(name)]
        or (part_of(other) in NATIVE and part_of(name) not in ("ops", "kernels"))
    ]


def circle(trees, group=str):
    """Some modules, or groups of them, that import each other in a ring."""
    graph = {group(name): set() for name in trees}
    for name in trees:
        graph[group(name)] |= {group(other) for other in imports_of(name, trees)} - {group(name)}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_imports_run_one_way(trees):
    assert wrong_imports(trees) == []


def test_no_modules_or_packages_import_each_other(trees):
    assert circle(trees) == circle(trees, part_of) == []


@pytest.mark.parametrize(
    "line",
    [
        "import dualcast.news.b",
        "import os, dualcast.news.b as b",
        "from dualcast.news import b",
        "from ..news.b import f",
        "def f(): from dualcast.news.b import g",
    ],
)
def test_every_kind_of_import_is_seen(line):
    def package(first):
        sources = {first: line, "dualcast.news.b": f"import {first}", "dualcast.news.__init__": ""}
        return {name: ast.parse(source) for name, source in sources.items()}

    assert wrong_imports(package("dualcast.ops.a")) == ["dualcast.ops.a imports dualcast.news.b"]
    assert set(circle(package("dualcast.news.a"))) == {"dualcast.news.a", "dualcast.news.b"}
    assert set(circle(package("dualcast.moe.a"), part_of)) == {"moe", "news"}


def test_nothing_else_lies_loose_at_the_root():
    assert {path.stem for path in PACKAGE.glob("*.py")} == LOOSE | {"__init__", "__main__"}


def test_saving_and_display_need_no_torch():
    script = "import sys, dualcast.display, dualcast.results.saving; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_nothing_heavy(command):
    words = [sys.executable, "-X", "importtime", "-m", "dualcast", *command.split(), "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("usage: dualcast")
    assert not {"torch", "pandas", "numpy"} & set(result.stderr.split())


def test_info_without_torch_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["info"]) == 0
    assert "training needs pip install 'dualcast[torch]'" in " ".join(capsys.readouterr().out.split())
    assert main(["info", "--device", "cuda"]) == 1
    assert "the device cuda needs torch" in capsys.readouterr().err


def test_info_names_each_operators_back_end(capsys):
    assert main(["info", "--device", "cpu"]) == 0
    assert "rvq_encode cpp" in " ".join(capsys.readouterr().out.split())
    assert main(["info", "--device", "cuda:99"]) == 1
