"""The stand-in refuses what CUDA refuses. Otherwise the tests on it would show nothing."""

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in needs a CPU build of torch")


def ones(device="cuda:1"):
    return torch.ones(3, device=device)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones() + ones("cpu"),
        lambda: ones() * ones("cuda"),
        lambda: ones("cpu")[ones().long()],
        lambda: torch.cat([ones()[1:], ones("cpu")]),
        lambda: (2 * ones()).numpy(),
    ],
)
def test_devices_do_not_mix(machine, mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy"):
        mistake()


@pytest.mark.parametrize(
    "wait",
    [
        lambda own: own.sum().item(),
        lambda own: bool(own.any()),
        lambda own: own.tolist(),
        lambda own: own.cpu(),
        lambda own: own[own > 0],
        lambda own: own[[0, 2]],
        lambda own: own.nonzero(),
        lambda own: own.new_tensor([1.0]),
    ],
)
def test_a_wait_is_counted_and_breaks_a_capture(machine, wait):
    own = ones("cuda:0")
    with machine.counting() as counts:
        wait(own)
    assert counts["waits"] == 1
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(own)


def test_a_graph_runs_only_when_replayed_and_keeps_nothing_alive(machine):
    total, step, graph = ones("cuda:0"), ones("cuda:0"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += (inner := 2 * step)
    assert total.tolist() == [1] * 3
    step.fill_(5)
    graph.replay()
    assert total.tolist() == [11] * 3
    with pytest.raises(RuntimeError, match="shared pool"):
        inner.sum()
    del step
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_torchs_capture_stream_stays_on_the_first_gpu(machine):
    own = ones()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass
    with (
        pytest.raises(RuntimeError, match="missed"),
        torch.cuda.device(1),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        own += 1


def test_triton_launches_on_the_current_gpu(machine):
    from dualcast.kernels.decoder_norm import rms_norm

    with pytest.raises(RuntimeError, match="launched on cuda:0"):
        rms_norm(ones()[None], ones(), 0.1)
