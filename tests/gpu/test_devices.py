"""A GPU that is present but unusable is passed over, with the reason."""

import pytest
import torch

from dualcast.errors import BackendError
from dualcast.model.backbone import pick_device
from dualcast.ops import backends
from dualcast.serve.worker import device_for


@pytest.fixture
def cards(monkeypatch):
    """A Pascal card and a Hopper card, under a build of torch for CUDA 13."""
    cuda = {
        "init": lambda: None,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_arch_list": lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"],
        "get_device_capability": {"cuda:0": (6, 1), "cuda:1": (9, 0)}.get,
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)


@pytest.fixture
def old_driver(cards, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update")

    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "current_device", init)


def test_a_card_that_torch_has_no_code_for_is_passed_over(cards, caplog):
    assert [device_for(number, ()) for number in range(2)] == ["cuda:1"] * 2
    assert pick_device(None) == torch.device("cuda:1")
    assert "cuda:0 is not used: this build of torch needs compute capability 7.5 or more" in caplog.text


def test_an_old_driver_leaves_the_cpu(old_driver, caplog):
    assert device_for(0, ()) == pick_device(None).type == "cpu"
    assert (
        "cuda:1 is not used: The NVIDIA driver on your system is too old (found version 12020)" in caplog.text
    )


@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
@pytest.mark.parametrize(("fixture", "reason"), [("cards", "capability 7.5"), ("old_driver", "too old")])
def test_one_that_is_asked_for_is_refused(request, fixture, reason, name):
    request.getfixturevalue(fixture)
    with pytest.raises(BackendError, match=f"{name} cannot be used: .*{reason}"):
        pick_device(name)


def test_rocm_runs_on_torch(cards, monkeypatch, caplog):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert pick_device("cuda:1").index == 1 and backends.choose("decoder", "cuda:1") == "torch"
    assert "built for ROCm" in caplog.text
