"""Every kernel builds for an H100. Their results are tested through the operators, in tests/ops."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = 227 * 1024  # The most that one block may use on sm_90.


@pytest.fixture(scope="module")
def binaries():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.launches"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def ptx_of(binaries, module):
    found = [binary["ptx"] for binary in binaries if binary["module"] == module]
    assert found, f"add a launch of {module} to tests/kernels/launches.py"
    return found


@pytest.mark.parametrize("module", sorted(path.stem for path in ROOT.glob("kernels/*.py")))
def test_builds_for_sm_90_within_its_shared_memory(binaries, module):
    assert all(".target sm_90" in ptx for ptx in ptx_of(binaries, module))
    assert max(binary["shared"] for binary in binaries if binary["module"] == module) <= SHARED_MEMORY


@pytest.mark.parametrize("module", ["rvq_search", "head_grouped", "head_outer"])
def test_matrix_kernels_use_warpgroup_instructions(binaries, module):
    assert "wgmma" in ptx_of(binaries, module)[0]


def test_the_kernels_folder_does_not_shadow_the_kernels_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()
