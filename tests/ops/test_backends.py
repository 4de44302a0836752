import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from dualcast.errors import BackendError
from dualcast.ops import backends


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    for name in ("DUALCAST_BACKEND", "DUALCAST_ISA", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    backends.native.cache_clear()
    yield
    backends.native.cache_clear()


def test_each_device_gets_its_fastest_back_end(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", {"cuda:0": (7, 5), "cuda:1": (9, 0)}.get)
    assert backends.choose("rvq_encode", "cuda:0") == "torch"
    assert backends.choose("rvq_encode", "cpu") == "cpp"
    assert backends.choose("rvq_encode", "cuda:1") == ("triton" if find_spec("triton") else "torch")
    assert backends.choose("rvq_encode", "mps") == "torch"


def test_the_argument_beats_the_environment(monkeypatch):
    monkeypatch.setenv("DUALCAST_BACKEND", "Torch")
    assert set(backends.describe("cpu").values()) == {"torch"}
    assert backends.choose("head_sample", "cpu", "cpp") == "cpp"


def test_the_environment_skips_an_operator_without_that_back_end(monkeypatch):
    monkeypatch.setenv("DUALCAST_BACKEND", "triton")
    assert backends.choose("rewards", "cpu") == "cpp"


@pytest.mark.parametrize(("device", "backend"), [("cpu", "triton"), ("cuda", "cpp"), ("cpu", "fortran")])
def test_a_back_end_that_cannot_run_is_an_error(monkeypatch, device, backend):
    with pytest.raises(BackendError, match=backend):
        backends.choose("rvq_encode", device, backend)
    monkeypatch.setenv("DUALCAST_BACKEND", backend)
    with pytest.raises(BackendError, match=backend):
        backends.choose("rvq_encode", device)


def test_a_missing_extension_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "dualcast._C", None)
    with pytest.raises(BackendError, match="did not load"):
        backends.native()


def test_the_environment_picks_the_instruction_set(monkeypatch, select_isa):
    monkeypatch.setenv("DUALCAST_ISA", "portable")
    backends.native.cache_clear()
    assert backends.describe("cpu")["rvq_encode"] == "cpp (portable)"


def test_an_absent_instruction_set_is_an_error(monkeypatch):
    monkeypatch.setenv("DUALCAST_ISA", "mmx")
    with pytest.raises(BackendError, match="this CPU has portable"):
        backends.native()


def test_the_extension_loads_without_torch():
    code = (
        "import sys; from dualcast.ops import backends; backends.native();"
        "print(backends.choose('decoder', 'cpu', 'cpp'), backends.thread_count(), 'torch' in sys.modules)"
    )
    env = os.environ | {"OMP_NUM_THREADS": "3"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["cpp", "3", "False"]


@pytest.mark.parametrize(("asked", "count"), [("5", 5), (" 4,2", 4), ("0", 7), ("", 7), ("many", 7)])
def test_threads_follow_torch_or_else_the_environment(monkeypatch, asked, count):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(7), raising=False)
    assert backends.thread_count() == torch.get_num_threads()
    monkeypatch.delitem(sys.modules, "torch")
    assert backends.thread_count() == count


def test_a_missing_torch_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(BackendError, match=r"LoRA needs peft: pip install 'dualcast\[torch\]'"):
        backends.needs_torch("LoRA")(import_module)("peft")
    with pytest.raises(ModuleNotFoundError):
        backends.needs_torch("LoRA")(import_module)("dualcast.absent")
