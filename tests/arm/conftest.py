"""Kernels built for 64-bit Arm and run under qemu, through small C++ drivers that need no Python there.

To test another kernel, write a driver NAME.cpp here that reads and writes as in arrays.h, and call `arm`.
"""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
COMPILERS = {"gcc": ["aarch64-linux-gnu-g++"], "clang": ["clang++", "--target=aarch64-linux-gnu"]}
FLAGS = ["-O3", "-std=c++17", "-Wall", "-Werror", "-pthread", f"-I{CSRC}"]


def write(path, value):
    """A tuple's members are named PATH.FIELD, or PATH.0 and so on. None is an empty array."""
    if isinstance(value, tuple):
        for name, member in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            write(f"{path}.{name}", member)
        return
    array = np.empty(0, np.float32) if value is None else np.asarray(value)
    header = np.array([array.itemsize, array.ndim, *array.shape], np.int64)
    Path(f"{path}.in").write_bytes(header.tobytes() + array.tobytes())


@pytest.fixture(scope="session", params=COMPILERS)
def arm(request, tmp_path_factory):
    """`arm(driver, sources, **arrays)` gives the bytes of what the driver saves, by name.

    `sources` is a tuple of patterns in csrc, and `cpu` is qemu's name for a processor.
    """
    compiler, built = COMPILERS[request.param], tmp_path_factory.mktemp("arm")
    tools = compiler[0], COMPILERS["gcc"][0], "qemu-aarch64"
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {missing[0]}")

    @cache
    def compiled(source):
        target = built / f"{source.parent.name}-{source.stem}.o"
        subprocess.run([*compiler, *FLAGS, "-c", source, "-o", target], check=True)
        return target

    @cache
    def linked(driver, sources):
        files = [HERE / f"{driver}.cpp", *(file for own in sources for file in CSRC.glob(f"{own}.cpp"))]
        # Files for x86 are empty on Arm, and a module needs Python.
        objects = [compiled(file) for file in files if not file.stem.endswith(("_avx2", "_avx512", "module"))]
        subprocess.run([*compiler, "-static", "-pthread", *objects, "-o", built / driver], check=True)
        return built / driver

    def run(driver, sources=(), cpu="neoverse-n1", **arrays):
        folder = tmp_path_factory.mktemp(driver)
        for name, value in arrays.items():
            write(folder / name, value)
        subprocess.run(["qemu-aarch64", "-cpu", cpu, linked(driver, sources)], cwd=folder, check=True)
        return {file.stem: file.read_bytes() for file in folder.glob("*.out")}

    return run
