"""Every kernel builds for an H100. Their results are tested through the operators, in tests/ops."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.twins import TWINS

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = 99 * 1024
"""What one block may use on every GPU since Ampere. sm_90 allows 227 kB, so two such blocks fit there."""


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


@pytest.mark.parametrize("module", ["rvq_search", "head_grouped", "head_outer", "decoder_attention"])
def test_matrix_kernels_use_warpgroup_instructions(binaries, module):
    """The first launch of attention is a prompt's."""
    assert "wgmma" in ptx_of(binaries, module)[0]


def test_a_step_streams_its_weights_and_no_warp_repeats_anothers_products(binaries):
    """Each pointer that Triton cannot prove aligned would turn into dozens of two-byte loads."""
    for ptx in ptx_of(binaries, "decoder_linear"):
        assert ptx.count("cp.async.cg") >= 36 and ptx.count("ld.global") <= 16
        assert ptx.count("mma.sync") <= 64  # Of 32 x 32 x 256, in two warps' tiles of 16 x 8 x 16.


def test_a_step_takes_six_launches_a_layer_and_one_more_to_join_split_keys(binaries):
    names = " ".join(binary["name"] for binary in binaries)
    for joined in ("", " _join"):
        layer = f"_linear _remember _attend{joined} _linear _linear _linear"
        assert f"_rms_norm {layer} {layer} _rms_norm" in names


def test_every_kernel_has_a_twin_for_the_stand_in_device():
    assert {module for module, _ in TWINS} == {path.stem for path in ROOT.glob("kernels/*.py")}


def test_the_kernels_folder_does_not_shadow_the_kernels_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()
