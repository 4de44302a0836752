"""Every operator test runs on every back end, and the C++ one on every instruction set of this machine."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

import pytest
import torch

from dualcast.ops import backends


@dataclass(frozen=True)
class Runner:
    """Calls an operator on one back end and its device, with CPU tensors in and out."""

    backend: str
    device: str

    def __call__(self, operator, *tensors, **options):
        placed = [None if tensor is None else tensor.to(self.device) for tensor in tensors]
        result = operator(*placed, backend=self.backend, **options)
        return tuple(part.cpu() for part in result) if isinstance(result, tuple) else result.cpu()


@pytest.fixture(params=["torch", *(f"cpp-{isa}" for isa in backends.native().supported_isas()), "triton"])
def run(request):
    backend, _, isa = request.param.partition("-")
    if isa:
        request.getfixturevalue("select_isa")(isa)
    if backend == "triton" and find_spec("triton") is None:
        pytest.skip("triton is not installed")
    on_gpu = backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1"
    return Runner(backend, "cuda" if on_gpu else "cpu")


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    """Seeds torch, and fills fresh tensors with NaN so that an output left unwritten shows."""
    torch.manual_seed(0)
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        fresh = new_empty(*arguments, **options)
        return fresh.fill_(torch.nan if fresh.is_floating_point() else -1)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
