"""The cases of `dualcast bench`. The heads have SmolLM2-135M's shape on a CPU, and Qwen3-8B's on a GPU."""

from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
import torch

from bench.harness import toy_shape
from dualcast.bench.case import OPERATORS, REFERENCE, build
from dualcast.bench.network import EAGER

TABLE = "operators"


@dataclass(frozen=True)
class Size:
    """What differs from the operator's default, and the least speed-up wanted over each peer."""

    shape: dict = field(default_factory=dict)
    targets: dict = field(default_factory=dict)
    dtype: str | None = None


class Work(NamedTuple):
    operator: str
    title: str
    cpu: Size | None = Size()
    cuda: Size | None = Size()
    graphed: bool = False


POOL, MILLION = {"rows": 262_144}, {"rows": 1_048_576}
QWEN3 = {"width": 4096, "words": 151_936}


def sampling(rows, title="Head sampling, batch {rows}"):
    on_gpu = Size({"rows": rows, "width": 4096}, {EAGER: 3}, "bfloat16")
    return Work("head_sample", title, Size({"rows": rows}, {EAGER: 1.5}), on_gpu)


WORKS = [
    Work(
        "rvq_encode",
        "RVQ search, {rows:,} patches",
        Size(POOL, {"faiss flat search": 2}),
        Size(MILLION, {"torch addmm + argmin": 5}),
    ),
    Work(
        "codebook_stats", "Codebook statistics, {rows:,} patches", Size(POOL), Size(MILLION, {REFERENCE: 5})
    ),
    Work("afe_rebalance", "AFE rebalance, pool of {rows:,}", cuda=Size(targets={REFERENCE: 5})),
    Work(
        "head_loss",
        "Head loss and gradients, {rows:,} rows",
        Size({"rows": 1024}, {EAGER: 1.5}),
        Size({"rows": 8192, **QWEN3}, {EAGER: 1.5}, "bfloat16"),
    ),
    sampling(1),
    sampling(128),
    sampling(8, "Head sampling, batch {rows}, in a CUDA graph")._replace(cpu=None, graphed=True),
    Work("fit_step", "Tokenizer step, {rows:,} patches"),
    Work("decoder", "Decoder step, {rows} rows through {layers} layers", cuda=Size(dtype="bfloat16")),
    Work("simulate", "One-pass paths, {series} series"),
    Work("draw_paths", "Paths from trajectories, {series} series"),
    Work("rank_rewards", "Rank rewards, {rows} rollouts", Size(targets={"scipy": 5}), None),
]


def replayed(function):
    """`function` as a CUDA graph, which is how the decoder calls it."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return lambda: (graph.replay(), result)[1]


@pytest.mark.parametrize("work", WORKS, ids=lambda work: work.operator)
def test_operator(bench, work):
    operator, size = OPERATORS[work.operator], getattr(work, bench.device.type)
    if size is None:
        pytest.skip("it is timed on the other kind of device")
    shape = operator.shape | size.shape
    shape = bench.size(shape, toy=toy_shape(shape))
    case = build(work.operator, shape, size.dtype or operator.dtypes[0], bench.device)
    if work.graphed:
        # The reference has a launch for each row.
        case = case._replace(
            contenders={n: replayed(f) for n, f in case.contenders.items() if n != REFERENCE}
        )
    assert [name for name, agrees in case.check().items() if not agrees] == []
    for name, run in case.contenders.items():
        bench.time(work.title.format(**shape), name, run, target=size.targets.get(name), flops=case.flops)
